//! One model per race, through the public API of the shipped code.
//!
//! Under loom a keyed limiter has one shard, whose first array holds two keys, and a chunk is two
//! slots. So a third key starts a rebuild, and a fifth starts one of two chunks.

mod append_map;
mod cell;
mod containers;
mod corrections;
mod guard;
mod host;
mod in_flight;
mod insert;
mod lockout;
mod placement;
mod plans;
mod pool;
mod records;
mod restoring;
mod ring;
mod rollback;
mod shedder;
mod skew;
mod stopped;
mod table;
mod waiters;

/// For the pool, its runs and the append-only map, which are private to the crate, and so are compiled here.
mod sync {
    pub use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

    pub use loom_shim::{AtomicPtr, AtomicU64, AtomicUsize};

    pub use crate::append_map::OnceBox;

    pub mod hint {
        pub use std::sync::atomic::AtomicUsize;
    }

    pub const fn select_size(_shipped: usize, under_loom: usize) -> usize {
        under_loom
    }
}

use std::sync::Arc;
use std::time::Duration;

use limitry_loom::{KeyedLimiter, Limiter, ManualClock, Rule};
use loom::thread::{self, JoinHandle};

/// Explores every schedule with up to `preemptions` switches away from a thread that could
/// continue.
fn check_model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 20_000;
    let body = Arc::new(body);
    // The size of the first thread's stack cannot be set.
    builder.check(move || {
        let body = body.clone();
        spawn_thread(move || body()).join().unwrap();
    });
}

/// [`check_model`] for a protocol that has fences of its own. A shipped pin usually has no fence,
/// so those of loom's pins would hide a missing one.
fn check_without_pin_fences(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    loom_shim::HAS_PIN_FENCES.set(false);
    check_model(preemptions, body);
    loom_shim::HAS_PIN_FENCES.set(true);
}

/// Loom's default stack of 32 KB is too small for the general path on a host file.
fn spawn_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    const STACK_WORDS: usize = 1 << 15;
    thread::Builder::new()
        .stack_size(STACK_WORDS)
        .spawn(work)
        .unwrap()
}

/// Returns the preemption bound for a model that takes minutes at `preemptions`. The bound is one
/// lower unless `LOOM_DEEP` is set, as it is in the soak and for the mutants.
fn get_deep_bound(preemptions: usize) -> usize {
    preemptions - usize::from(std::env::var_os("LOOM_DEEP").is_none())
}

struct Fixture<L> {
    limiter: L,
    clock: ManualClock,
}

fn create_fixture<L>(create_limiter: impl FnOnce(&ManualClock) -> L) -> Arc<Fixture<L>> {
    let clock = ManualClock::new();
    Arc::new(Fixture {
        limiter: create_limiter(&clock),
        clock,
    })
}

fn create_single(rule: &str) -> Arc<Fixture<Limiter>> {
    create_fixture(|clock| Limiter::with_clock(rule.parse().unwrap(), clock))
}

/// Keys 0 to `keys - 1` have consumed one token each.
fn create_keyed(rule: &str, keys: u64) -> Arc<Fixture<KeyedLimiter>> {
    let fixture = create_fixture(|clock| KeyedLimiter::with_clock(rule.parse().unwrap(), clock));
    for key in 0..keys {
        assert_eq!(fixture.try_consume(key), 1);
    }
    fixture
}

/// `rules` is a list, and no key has been used.
fn create_with_rules(rules: &str) -> Arc<Fixture<KeyedLimiter>> {
    create_fixture(|clock| {
        KeyedLimiter::with_rules(&Rule::parse_list(rules).unwrap(), Some(clock)).unwrap()
    })
}

impl<L: Send + Sync + 'static> Fixture<L> {
    fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let fixture = self.clone();
        spawn_thread(move || work(&fixture))
    }

    fn set_time(&self, millis: u64) -> &Self {
        self.clock.set(Duration::from_millis(millis));
        self
    }
}

impl Fixture<Limiter> {
    /// Returns 1 if a token was granted.
    fn try_consume(&self) -> u64 {
        self.limiter.check().is_allowed().into()
    }

    fn get_remaining(&self) -> u64 {
        self.limiter.check_n(0).remaining()
    }
}

impl Fixture<KeyedLimiter> {
    fn try_consume(&self, key: u64) -> u64 {
        self.limiter.check(key).is_allowed().into()
    }

    /// Consumes a token for a new key, which starts a rebuild, and makes the call that carries it
    /// out.
    fn grow_table(&self, key: u64) -> u64 {
        let taken = self.try_consume(key);
        self.get_remaining(key);
        taken
    }

    fn get_remaining(&self, key: u64) -> u64 {
        self.limiter.check_n(key, 0).remaining()
    }
}
