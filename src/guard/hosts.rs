//! A breaker and a bulkhead for each host that a guard's outgoing calls go to.
//!
//! **Invariant.** A host has one [`GuardCore`] at a time. A lookup upgrades a weak reference, and a
//! host is removed only by [`Arc::try_unwrap`], so a host that any call refers to stays.
//!
//! **Progress.** Looking up a host that is in the index is lock-free. Any other lookup takes a
//! lock. The index is rebuilt, and hosts are evicted, in batches whose size follows the number of
//! hosts, so a lookup takes amortised logarithmic time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::guard_core::GuardCore;
use crate::clock::to_nanos;
use crate::memory::{Live, pin};
use crate::sync::hint::AtomicU64;
use crate::sync::{Relaxed, lock};

/// Beyond this many hosts, the least recently used of those with no call in progress are removed.
/// Each takes about 6 KB.
const MAX_HOSTS: usize = 1024;
/// A pass over all hosts is made once for a batch of operations, whose size is the host count
/// divided by this.
const BATCH_DIVISOR: usize = 8;
/// A host is removed after this long with no call, or after the breaker's window or open time if
/// that is longer.
const MIN_IDLE_NANOS: u64 = 300 * 1_000_000_000;
const SWEEP_INTERVAL_NANOS: u64 = 60 * 1_000_000_000;
/// A host's time of last use is updated only in steps this large, so that most lookups do not write
/// it.
const LAST_USE_STEP_NANOS: u64 = 1_000_000;

pub(super) struct Hosts {
    /// A copy of the map, which may lack the newest hosts.
    index: Live<HashMap<Arc<str>, Weak<GuardCore>>>,
    /// Also held while the guard's settings change, so that a new host starts with the current
    /// settings.
    map: Mutex<HostMap>,
    next_sweep_at: AtomicU64,
}

#[derive(Default)]
pub(super) struct HostMap {
    pub(super) cores: HashMap<Arc<str>, Arc<GuardCore>>,
    /// The lookups that have missed the index since it was built.
    miss_count: usize,
    /// The number of hosts after the last eviction. Calls in progress can keep it above
    /// [`MAX_HOSTS`].
    retained_count: usize,
}

impl Hosts {
    pub(super) fn new() -> Self {
        Self {
            index: Live::new(HashMap::new()),
            map: Mutex::default(),
            next_sweep_at: AtomicU64::new(0),
        }
    }

    /// Returns the breaker and the bulkhead of the host `name`, and creates them if needed.
    /// `parent` is the guard's own core.
    pub(super) fn get_or_insert(&self, parent: &GuardCore, name: &str, now: u64) -> Arc<GuardCore> {
        let known_core = self.index.get(&pin()).get(name).and_then(Weak::upgrade);
        let core = known_core.unwrap_or_else(|| self.handle_miss(parent, name));
        if now
            >= core
                .last_used_at
                .load(Relaxed)
                .saturating_add(LAST_USE_STEP_NANOS)
        {
            core.last_used_at.store(now, Relaxed);
        }
        if now >= self.next_sweep_at.load(Relaxed) {
            drop(self.lock(parent));
        }
        core
    }

    #[cold]
    fn handle_miss(&self, parent: &GuardCore, name: &str) -> Arc<GuardCore> {
        let mut map = self.lock(parent);
        let core = map.cores.get(name).cloned().unwrap_or_else(|| {
            let name = Arc::<str>::from(name);
            let core = Arc::new(parent.create_for_host(name.clone()));
            map.cores.insert(name, core.clone());
            core
        });
        map.miss_count += 1;
        if map.cores.len() > MAX_HOSTS.max(map.retained_count + map.retained_count / BATCH_DIVISOR)
        {
            map.evict(MAX_HOSTS - MAX_HOSTS / BATCH_DIVISOR, 0);
            self.rebuild_index(&mut map);
        } else if map.miss_count > map.cores.len() / BATCH_DIVISOR {
            self.rebuild_index(&mut map);
        }
        core
    }

    /// Locks the map of hosts. If a sweep is due, it removes the idle ones, and any beyond
    /// [`MAX_HOSTS`].
    pub(super) fn lock(&self, parent: &GuardCore) -> MutexGuard<'_, HostMap> {
        let mut map = lock(&self.map);
        let now = parent.circuit.clock.now();
        if now >= self.next_sweep_at.load(Relaxed) {
            self.next_sweep_at
                .store(now.saturating_add(SWEEP_INTERVAL_NANOS), Relaxed);
            let settings = parent.get_settings().breaker;
            let idle_nanos = to_nanos(settings.window.max(settings.open_time)).max(MIN_IDLE_NANOS);
            let host_count = map.cores.len();
            map.evict(MAX_HOSTS, now.saturating_sub(idle_nanos));
            if map.cores.len() < host_count {
                map.cores.shrink_to_fit();
                self.rebuild_index(&mut map);
            }
        }
        map
    }

    fn rebuild_index(&self, map: &mut HostMap) {
        let entries = map
            .cores
            .iter()
            .map(|(name, core)| (name.clone(), Arc::downgrade(core)));
        self.index.replace(|_| entries.collect());
        map.miss_count = 0;
    }
}

impl HostMap {
    /// Of the hosts that no call refers to, removes those that were last used before `used_before`,
    /// and then the least recently used until at most `max_count` hosts are left.
    fn evict(&mut self, max_count: usize, used_before: u64) {
        let mut hosts: Vec<_> = (self.cores.drain())
            .map(|(name, core)| (core.last_used_at.load(Relaxed), name, core))
            .collect();
        hosts.sort_unstable_by_key(|&(last_used_at, ..)| last_used_at);
        let mut host_count = hosts.len();
        for (last_used_at, name, core) in hosts {
            if host_count <= max_count && last_used_at >= used_before {
                self.cores.insert(name, core);
            } else if let Err(core) = Arc::try_unwrap(core) {
                self.cores.insert(name, core);
            } else {
                host_count -= 1;
            }
        }
        self.retained_count = host_count;
    }
}
