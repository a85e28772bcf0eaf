//! Frees the slots and the memory of idle keys, incrementally during calls, with no thread of its
//! own.
//!
//! A *round* visits every shard, including those that get no calls. It shrinks an array that has
//! become too large, and in any other array it releases the idle keys in place, which frees
//! capacity under `max_keys` without a rebuild. A full table runs the same steps to find capacity
//! for a new key.
//!
//! Under heavy traffic a call does one small step. The rarer the calls, the more each one does, up
//! to about a millisecond's work and only while it finds keys to free. So memory is freed under
//! light traffic too.
//!
//! A round records the earliest time at which a key can be idle. No other round runs before then
//! unless the table is marked *dirty*, which any change does except consuming from a held key. So a
//! quiet table's few callers do not run rounds that would free nothing.
//!
//! Everything in [`Sweep`] is a hint about what to do next and when. A lost or repeated step is
//! harmless, so all its accesses are relaxed.

use std::ptr;

use super::array::{self, Array, IdleBound};
use super::map::WordMap;
use super::record::Record;
use super::word::{self, Content, HELD};
use super::{MAX_SHARDS, Table};
use crate::algorithm::{Meter, UNUSED_PERMIT_VALUE};
use crate::memory::{Backlog, COLLECT_BYTES, Pin, pin};
use crate::sync::hint::{AtomicU64, AtomicUsize};
use crate::sync::{Acquire, Relaxed, select_size};

const MILLISECOND_NANOS: u64 = 1_000_000;
/// An idle key stays this long unless its capacity is needed, so that busy keys under a generous
/// rule are not dropped and inserted again between calls.
const GRACE_NANOS: u64 = 1000 * MILLISECOND_NANOS;
/// Rounds are this far apart, plus `INTERVAL_NANOS_PER_BYTE` nanoseconds for each byte of the
/// table. That keeps them to about 1% of one core.
const ROUND_INTERVAL_NANOS: u64 = 1000 * MILLISECOND_NANOS;
const INTERVAL_NANOS_PER_BYTE: u64 = 10;
/// A race can lose a dirty mark, and a settlement or a refund on the fast path sets none. So a
/// round runs at least this often.
const MAX_ROUND_INTERVAL_NANOS: u64 = 60 * ROUND_INTERVAL_NANOS;
/// The pause between steps, as a multiple of the duration of the last step.
const PAUSE_TO_WORK_RATIO: u64 = 4;
/// How long other threads skip maintenance after one has begun a step, and how long before an
/// unsuccessful search or collection is retried.
const RETRY_INTERVAL_NANOS: u64 = MILLISECOND_NANOS;
/// The slots that one call scans, in a round and in a search for capacity. An empty shard counts as
/// one.
const STEP_SLOTS: usize = select_size(512, 1);
const SEARCH_SLOTS: usize = select_size(16_384, 4);
/// A call may work for this fraction of the time that the round has waited for it, up to
/// `MAX_WORK_NANOS`.
const WAIT_TO_WORK_RATIO: u64 = 20;
const MAX_WORK_NANOS: u64 = select_size(1_200_000, 1) as u64;
/// The estimated durations of the sweep's operations, in nanoseconds. A manual clock does not
/// advance during a step, so work is bounded by these estimates as well as by the clock.
const SCAN_COST_NANOS: usize = 2;
const UPDATE_COST_NANOS: usize = 8;
const DELIVERY_COST_NANOS: usize = 40;
const BYTES_FREED_PER_NANOSECOND: usize = 10;
/// An array shrinks when it would lose a ninth of its lines and this many more.
const SHRINK_SLACK_LINES: usize = select_size(4, 0);
/// The estimated duration of replacing a record.
const RECORD_COST_NANOS: usize = 200;

pub(super) struct Sweep {
    /// When a call should next [run maintenance](Table::run_maintenance).
    due_at: AtomicU64,
    next_round_at: AtomicU64,
    /// No key that the last round saw is idle before this. The value is 0 once the table is marked
    /// dirty.
    quiet_until: AtomicU64,
    /// When a call last finished maintenance.
    last_maintenance_at: AtomicU64,
    next_search_at: AtomicU64,
    /// The time of the last search for capacity. Keys that were idle by then get no grace period.
    last_search_at: AtomicU64,
    /// The next chunk times the number of shards, plus the shard.
    cursor: AtomicUsize,
}

/// Why a step is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Round,
    /// A new key needs a slot. Live records are not refreshed, since storing thousands again would
    /// take milliseconds.
    Search,
}

/// What one step did.
struct StepResult {
    /// The slots that were scanned. A slot that was forwarded counts as several.
    slot_count: usize,
    /// The estimated duration of the step.
    cost_nanos: usize,
    /// Whether the step released keys or continued a rebuild.
    has_progressed: bool,
    ends_round: bool,
}

impl Sweep {
    pub(super) fn new(now: u64) -> Self {
        Self {
            due_at: AtomicU64::new(now.saturating_add(ROUND_INTERVAL_NANOS)),
            next_round_at: AtomicU64::new(now.saturating_add(ROUND_INTERVAL_NANOS)),
            quiet_until: AtomicU64::new(0),
            last_maintenance_at: AtomicU64::new(now),
            next_search_at: AtomicU64::new(0),
            last_search_at: AtomicU64::new(0),
            cursor: AtomicUsize::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn is_due(&self, now: u64) -> bool {
        now >= self.due_at.load(Relaxed)
    }

    /// Records that a key may become idle sooner than the last round found.
    #[inline]
    pub(super) fn mark_dirty(&self) {
        if self.quiet_until.load(Relaxed) != 0 {
            self.quiet_until.store(0, Relaxed);
        }
    }

    /// Returns the cutoff for `now`: keys that were idle at that time may be released.
    pub(super) fn get_idle_cutoff(&self, now: u64) -> u64 {
        now.saturating_sub(GRACE_NANOS)
            .max(self.last_search_at.load(Relaxed))
    }
}

impl Table {
    /// Does a step of the round and frees garbage, if either is due. The caller should not be
    /// pinned.
    pub(crate) fn run_maintenance(&self, now: u64) {
        let sweep = &self.sweep;
        let retry_at = now.saturating_add(RETRY_INTERVAL_NANOS);
        if sweep
            .due_at
            .try_update(Relaxed, Relaxed, |due_at| {
                (due_at <= now).then_some(retry_at)
            })
            .is_err()
        {
            return;
        }
        let mut due_at = sweep.next_round_at.load(Relaxed);
        let waited_nanos = now.saturating_sub(due_at.max(sweep.last_maintenance_at.load(Relaxed)));
        let budget_nanos = (waited_nanos / WAIT_TO_WORK_RATIO).min(MAX_WORK_NANOS);
        if due_at <= now && self.continue_round(now, budget_nanos) {
            let interval_nanos = ROUND_INTERVAL_NANOS
                + self.counts.bytes.load(Relaxed) as u64 * INTERVAL_NANOS_PER_BYTE;
            due_at = now.saturating_add(interval_nanos);
            sweep.next_round_at.store(due_at, Relaxed);
        }
        if due_at > now || self.counts.garbage.get_byte_count() > COLLECT_BYTES {
            match self
                .counts
                .garbage
                .collect_up_to(budget_nanos as usize * BYTES_FREED_PER_NANOSECOND)
            {
                Backlog::None => {}
                Backlog::Ready => due_at = now,
                Backlog::Blocked => due_at = due_at.min(retry_at),
            }
        }
        let end = self.clock.now();
        sweep.last_maintenance_at.store(end, Relaxed);
        let pause_nanos = end.saturating_sub(now).min(RETRY_INTERVAL_NANOS) * PAUSE_TO_WORK_RATIO;
        sweep
            .due_at
            .store(due_at.max(end.saturating_add(pause_nanos)), Relaxed);
    }

    /// Scans `STEP_SLOTS` slots, and continues while that makes progress and `budget_nanos` is not
    /// used up. Returns whether the round is over.
    fn continue_round(&self, now: u64, budget_nanos: u64) -> bool {
        let sweep = &self.sweep;
        if sweep.cursor.load(Relaxed) == 0 {
            if sweep.get_idle_cutoff(now) < sweep.quiet_until.load(Relaxed) {
                return true;
            }
            sweep
                .quiet_until
                .store(now.saturating_add(MAX_ROUND_INTERVAL_NANOS), Relaxed);
        }
        let pin = pin();
        let mut slot_count = 0;
        let mut slots_without_progress = 0;
        let mut cost_nanos = 0;
        let has_time = |cost_nanos: usize| {
            let freeing_nanos =
                (self.counts.garbage.get_byte_count() / BYTES_FREED_PER_NANOSECOND) as u64;
            let elapsed = || self.clock.now().saturating_sub(now);
            cost_nanos as u64 + freeing_nanos < budget_nanos
                && elapsed() + freeing_nanos < budget_nanos
        };
        while slot_count < STEP_SLOTS
            || (slots_without_progress < STEP_SLOTS && has_time(cost_nanos))
        {
            let step = self.run_step(now, Purpose::Round, &pin);
            if step.ends_round {
                return true;
            }
            slot_count += step.slot_count;
            cost_nanos += step.cost_nanos;
            slots_without_progress = if step.has_progressed {
                0
            } else {
                slots_without_progress + step.slot_count
            };
        }
        false
    }

    /// Returns whether a rule with that `capacity_factor` has no slot for a new key, and no search
    /// for one is due at `now`.
    #[inline(always)]
    pub(super) fn is_known_full(&self, capacity_factor: usize, now: u64) -> bool {
        self.len() >= self.get_max_keys(capacity_factor)
            && now < self.sweep.next_search_at.load(Relaxed)
    }

    /// Releases idle keys in a full table, and returns whether it then has fewer than `max_keys`. A
    /// table of a few thousand keys is searched entirely. After an unsuccessful search, there is
    /// none for a millisecond.
    pub(super) fn free_capacity(&self, max_keys: usize, now: u64, pin: &Pin) -> bool {
        let is_full = || self.len() >= max_keys;
        if !is_full() || now < self.sweep.next_search_at.load(Relaxed) {
            return !is_full();
        }
        self.sweep.last_search_at.fetch_max(now, Relaxed);
        let mut slot_count = 0;
        while is_full() {
            if slot_count >= SEARCH_SLOTS {
                self.sweep
                    .next_search_at
                    .store(now.saturating_add(RETRY_INTERVAL_NANOS), Relaxed);
                return false;
            }
            slot_count += self.run_step(now, Purpose::Search, pin).slot_count;
        }
        true
    }

    /// Works on the chunk at the cursor.
    fn run_step(&self, now: u64, purpose: Purpose, pin: &Pin) -> StepResult {
        let shard_count = MAX_SHARDS;
        let cursor = self.sweep.cursor.load(Relaxed);
        let chunk = cursor / shard_count;
        let shard = cursor % shard_count;
        let mut step = StepResult {
            slot_count: 1,
            cost_nanos: SCAN_COST_NANOS,
            has_progressed: false,
            ends_round: false,
        };
        if let Some(array) = self.get_head_array(shard, pin) {
            let idle_bound = array.get_idle_bound(self.sweep.get_idle_cutoff(now));
            if chunk == 0 && self.is_outdated(array, idle_bound, purpose, pin) {
                // With no memory for a rebuild, the keys are released in place.
                let _ = self.get_or_create_next(array, pin);
            }
            let get_delivered_count = || {
                array
                    .next()
                    .map_or(0, |next| next.claimed_slot_count.load(Relaxed))
            };
            let old_delivered_count = get_delivered_count();
            if let Ok(true) = self.help_rebuild(shard, array, pin) {
                self.sweep.mark_dirty();
                self.sweep.cursor.store(shard, Relaxed);
                let slot_count = array.get_chunk_slots(0).len();
                let key_count = get_delivered_count().saturating_sub(old_delivered_count);
                let nanos_per_key =
                    DELIVERY_COST_NANOS + array.generation.ring_len() * UPDATE_COST_NANOS;
                let cost_nanos = slot_count * UPDATE_COST_NANOS + key_count * nanos_per_key;
                return StepResult {
                    slot_count: 4 * slot_count,
                    cost_nanos,
                    has_progressed: true,
                    ends_round: false,
                };
            }
            let key_count = self.release_idle_keys(array, chunk, idle_bound, purpose, pin);
            step.slot_count += array.get_chunk_slots(chunk).len();
            let has_records = array.record_bytes.load(Relaxed) != 0;
            let nanos_per_key = if has_records {
                RECORD_COST_NANOS
            } else {
                UPDATE_COST_NANOS
            };
            step.cost_nanos = step.slot_count * SCAN_COST_NANOS + key_count * nanos_per_key;
            step.has_progressed = key_count > 0;
            if chunk + 1 < array.get_chunk_count() {
                self.sweep.cursor.store(cursor + shard_count, Relaxed);
                return step;
            }
        }
        self.sweep.cursor.store((shard + 1) % shard_count, Relaxed);
        StepResult {
            ends_round: shard + 1 == shard_count,
            ..step
        }
    }

    /// Returns whether `array` is too large, or is of a generation that has been replaced. A search
    /// frees slots without shrinking arrays.
    fn is_outdated(
        &self,
        array: &Array,
        idle_bound: IdleBound,
        purpose: Purpose,
        pin: &Pin,
    ) -> bool {
        let is_too_large = || {
            let lines = array::compute_line_count(
                array.estimate_surviving_keys(idle_bound) + 1,
                array.generation.ring_len(),
            );
            lines + lines / 8 + SHRINK_SLACK_LINES < array.lines
        };
        array.next().is_none()
            && (!ptr::eq(self.get_generation(pin), &*array.generation)
                || purpose == Purpose::Round && is_too_large())
    }

    /// Releases the idle keys of `chunk` in `array`, and returns how many there were.
    fn release_idle_keys(
        &self,
        array: &Array,
        chunk: usize,
        idle_bound: IdleBound,
        purpose: Purpose,
        pin: &Pin,
    ) -> usize {
        let first_meter = &array.generation.first_meter;
        let mut released_count = 0;
        let mut lowest_value = u64::MAX;
        let mut has_other_words = false;
        for slot in array.get_chunk_slots(chunk) {
            let word = array.get_state_word(slot).load(Acquire);
            if !word::is_held(word) {
                continue;
            }
            if array.generation.is_timeless() && word == Meter::get_permit_value(0) {
                // The key has been used since the last round, so it is kept for another round
                // before its slot is released.
                word::compare_and_swap(array.get_state_word(slot), word, UNUSED_PERMIT_VALUE);
                has_other_words = true;
                continue;
            }
            // SAFETY: the word has content, and was acquired under `pin`.
            if unsafe { array.is_idle(word, idle_bound) } {
                // A value stays as it is. A record is replaced by an idle value.
                let is_record = Record::from_word(word).is_some();
                let idle_word = if is_record {
                    first_meter.get_idle_value(idle_bound.time)
                } else {
                    word
                };
                let released = idle_word & !HELD;
                // SAFETY: the word was acquired from that slot under `pin`.
                released_count +=
                    usize::from(unsafe { self.swap_word(array, slot, word, released) });
                continue;
            }
            match word::decode(word) {
                Content::Value {
                    meter_index: 0,
                    value,
                } => lowest_value = lowest_value.min(value),
                Content::Value { .. } => has_other_words = true,
                Content::Record { .. } => {
                    has_other_words = true;
                    if purpose == Purpose::Round {
                        self.refresh_record(array, slot, word, pin);
                    }
                }
            }
        }
        if released_count > 0 {
            self.counts.keys.fetch_sub(released_count, Relaxed);
        }
        if released_count > 0 || has_other_words {
            self.sweep.mark_dirty();
        } else if lowest_value < u64::MAX {
            self.sweep
                .quiet_until
                .fetch_min(first_meter.get_idle_time(lowest_value), Relaxed);
        }
        released_count
    }

    /// Stores a key's record again, which drops the parts that have expired. This also keeps a
    /// long-lived record from holding a page of the pool to itself.
    fn refresh_record(&self, array: &Array, slot: usize, word: u64, _: &Pin) {
        let storage = array.get_slot(slot);
        // SAFETY: the caller has acquired the word from that slot, under its pin.
        unsafe {
            if let Ok(next) = storage.migrate(storage, word, || self.clock.now()) {
                self.swap_word(array, slot, word, next);
            }
        }
    }

    /// Collects garbage while there is enough of it, for a caller that creates much garbage and may
    /// block. The caller should not be pinned.
    pub(super) fn collect_if_worthwhile(&self) {
        let garbage = &self.counts.garbage;
        while garbage.get_byte_count() > COLLECT_BYTES && garbage.collect() == Backlog::Ready {}
    }

    /// Retires `object`, whose size is `bytes`, and schedules a collection if there is enough
    /// garbage.
    ///
    /// # Safety
    /// `object` must have come from `Block::into_raw`, be retired only once, and be unreachable for
    /// a thread that pins now.
    pub(super) unsafe fn retire<T: Send + 'static>(&self, object: *mut T, bytes: usize) {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { self.counts.garbage.retire(object, bytes) };
        if self.counts.garbage.get_byte_count() > COLLECT_BYTES {
            self.sweep.due_at.store(0, Relaxed);
        }
    }
}
