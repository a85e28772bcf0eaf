//! A lock-free table from key hashes to words. A [`Single`] word has the same [interface](WordMap)
//! with no table.
//!
//! Each shard is a chain of open-addressed [arrays](array), usually of length one. To grow, shrink,
//! drop idle keys or change its [`generation`], a shard gets a next array and its slots are
//! [forwarded](rebuild) there, a chunk at a time, by any thread that accesses the shard.
//!
//! **States.** A slot's key goes from empty to a fingerprint or to *sealed*, once. Its [state
//! word](word) goes from *unset* to a value that is *held* (counted against `max_keys`) or
//! *released* (idle and not counted), back and forth, and ends *frozen*. Once a shard has had to
//! use [overflow buckets](overflow), a key is *inserting* on its way to being held.
//!
//! **Invariant.** A key has at most one word that is set and not frozen. A thread touches the key
//! in a later array only after closing its slot in every earlier one, and delivering any value
//! there. A key with no word is read as a value that is idle at a time no earlier than any at which
//! a key was dropped. So dropping a key is never observable, even to a caller with a stale time.
//!
//! **Linearisation.** A change takes effect at its compare-and-swap of the state word, and a call
//! that changes nothing, at its load.
//!
//! **Progress.** Lock-free. Every step of a rebuild is idempotent, and no thread owns one.

#![allow(unsafe_code)]

mod array;
mod counter;
mod entry;
mod generation;
mod insert;
mod line;
mod map;
mod overflow;
mod permits;
mod rebuild;
mod recent;
mod record;
mod resized;
mod rules;
mod single;
mod slot;
mod sweep;
mod word;
#[cfg_attr(limitry_loom, path = "../../../loom-tests/shim/words.rs")]
mod words;

use std::marker::PhantomData;
use std::ptr;

use crossbeam_utils::CachePadded;

pub(crate) use counter::{OwnRule, PlanRule, TableCounter, WordSwap};
pub(crate) use map::WordMap;
pub(crate) use permits::{release_permit, try_release_permit};
pub(crate) use single::Single;

use crate::Rule;
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::{self, Block, Garbage, Pin, PoolArc};
use crate::store::CounterError;
use crate::sync::{AcqRel, Acquire, AtomicPtr, AtomicUsize, Relaxed, hint, select_size};
use array::Array;
use generation::Generation;
use sweep::Sweep;

/// A shard's index is 8 bits of a key's hash.
const MAX_SHARDS: usize = select_size(256, 1);
pub(crate) const DEFAULT_MAX_KEYS: usize = 16_000_000;

/// The keys of one counter.
pub(crate) struct Table {
    /// The current generation, from `PoolArc::into_raw`. Each array holds a reference to the
    /// generation that it was created for.
    generation: AtomicPtr<Generation>,
    clock: Clock,
    /// The capacity. It guards no memory, so relaxed is enough.
    max_keys: hint::AtomicUsize,
    /// How many overflow buckets a shard has, or 0 until one is needed. The count is set once, and
    /// guards no memory.
    overflow_buckets: hint::AtomicUsize,
    /// How many resets of all keys and changes of period are in progress. See
    /// [`Table::get_reset_number`].
    running_resets: AtomicUsize,
    sweep: Sweep,
    /// Written by every insert, so kept off the line that every call reads.
    counts: CachePadded<Counts>,
    ownership: PhantomData<PoolArc<Generation>>,
    /// The first array of each shard, or null until the shard has had a key.
    shards: [AtomicPtr<Array>; MAX_SHARDS],
}

/// The two counts guard no memory, so relaxed is enough.
struct Counts {
    /// The number of held keys, and of those about to be held.
    keys: AtomicUsize,
    /// The total size of the arrays that are linked.
    bytes: hint::AtomicUsize,
    garbage: Garbage,
}

impl Table {
    /// Returns an empty table whose first meter is for `rule`.
    pub(crate) fn new(rule: Rule, clock: &Clock, max_keys: usize) -> Self {
        memory::register_current_thread();
        let table = Self {
            shards: std::array::from_fn(|_| AtomicPtr::new(ptr::null_mut())),
            sweep: Sweep::new(clock.now()),
            generation: AtomicPtr::new(
                PoolArc::new(Generation::new(rule, clock.exact_now())).into_raw(),
            ),
            clock: clock.clone(),
            max_keys: hint::AtomicUsize::new(0),
            overflow_buckets: hint::AtomicUsize::new(0),
            running_resets: AtomicUsize::new(0),
            counts: CachePadded::new(Counts {
                keys: AtomicUsize::new(0),
                bytes: hint::AtomicUsize::new(0),
                garbage: Garbage::new(),
            }),
            ownership: PhantomData,
        };
        table.set_max_keys(max_keys);
        table
    }

    /// Sets the capacity to `max_keys`, except in a table of permits, which has no limit. Permits
    /// cannot share an overflow bucket, and their number bounds that of their keys.
    pub(crate) fn set_max_keys(&self, max_keys: usize) {
        let counts_permits = self.get_generation(&memory::pin()).is_timeless();
        self.max_keys
            .store(if counts_permits { usize::MAX } else { max_keys }, Relaxed);
    }

    /// Returns how many keys count against `max_keys`.
    pub(crate) fn len(&self) -> usize {
        self.counts.keys.load(Relaxed)
    }

    /// Returns how many keys may count before a rule with that `capacity_factor` gets no slot for
    /// another.
    #[inline(always)]
    fn get_max_keys(&self, capacity_factor: usize) -> usize {
        self.max_keys.load(Relaxed).saturating_mul(capacity_factor)
    }

    /// Counts one more key, unless there are `max_keys` already.
    #[inline(always)]
    fn try_count_key(&self, max_keys: usize) -> bool {
        let increment = |keys: usize| (keys < max_keys).then_some(keys + 1);
        self.counts
            .keys
            .try_update(Relaxed, Relaxed, increment)
            .is_ok()
    }

    /// Returns the reset number for an admission. During a reset of all keys or a change of period
    /// it is 0, which invalidates the settlement, because the charge may be in an array that is
    /// about to be dropped or converted.
    #[inline(always)]
    fn get_reset_number(&self) -> u64 {
        let reset_number = generation::get_reset_number();
        if self.running_resets.load(Acquire) == 0 {
            reset_number
        } else {
            0
        }
    }

    /// Runs `change`, which resets all keys of this table and of the others in its plan, or changes
    /// their period.
    pub(crate) fn void_admissions_during<T>(&self, change: impl FnOnce() -> T) -> T {
        self.running_resets.fetch_add(1, AcqRel);
        let result = change();
        self.running_resets.fetch_sub(1, AcqRel);
        result
    }

    /// Returns a counted reference to the current generation.
    fn share_generation(&self, _: &Pin) -> PoolArc<Generation> {
        // SAFETY: the table's reference is not dropped while the caller is pinned.
        unsafe { PoolArc::share(self.generation.load(Acquire)) }
    }

    /// Replaces the generation `old` with `new`. Fails with `Raced` if `old` has been replaced
    /// already.
    fn swap_generation(&self, old: &Generation, new: Generation) -> Result<(), CounterError> {
        let new = PoolArc::try_new(new)
            .ok_or(CounterError::NoCapacity)?
            .into_raw();
        let bytes = old.get_byte_count();
        let swap =
            self.generation
                .compare_exchange(ptr::from_ref(old).cast_mut(), new, AcqRel, Acquire);
        // SAFETY: either pointer came from `into_raw`, and this thread now owns its reference. The
        // old one is unlinked, and the block keeps it until no pinned thread can reach it.
        unsafe {
            match swap {
                Ok(old) => self.retire(Block::new(PoolArc::from_raw(old)).into_raw(), bytes),
                Err(_) => drop(PoolArc::from_raw(new)),
            }
        }
        self.sweep.mark_dirty();
        swap.map(drop).map_err(|_| CounterError::Raced)
    }

    /// Starts to load the line where `key` probably is.
    #[inline(always)]
    pub(crate) fn prefetch(&self, key: KeyHash, pin: &Pin) {
        if let Some(array) = self.get_head_array(key.shard(), pin) {
            array.prefetch(key.fingerprint());
        }
    }

    #[inline(always)]
    fn get_shard_link(&self, index: usize) -> &AtomicPtr<Array> {
        &self.shards[index % self.shards.len()]
    }

    /// Returns the first array of `shard`.
    #[inline(always)]
    fn get_head_array<'a>(&'a self, shard: usize, _: &'a Pin) -> Option<&'a Array> {
        // SAFETY: an unlinked array is retired, so it outlives the pin. The acquire pairs with the
        // releases in `link_array` and `promote_next_array`.
        unsafe { self.get_shard_link(shard).load(Acquire).as_ref() }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        for shard in &self.shards {
            let mut next = shard.load(Relaxed);
            while !next.is_null() {
                // SAFETY: nothing else uses the table, and an array that is linked was not retired.
                next = unsafe { Block::from_raw(next) }.next.load(Relaxed);
            }
        }
        // SAFETY: this is the table's own reference to its generation.
        drop(unsafe { PoolArc::from_raw(self.generation.load(Relaxed)) });
    }
}
