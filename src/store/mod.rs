//! Where keys' states are stored on this machine: in the process's [`table`]s, or in a [`host`]
//! file.
//!
//! A store makes no decisions. It exposes a key's single *word* to the engine's fast path, or loads
//! the key's entire [`State`] and replaces it. Both stores do so through the traits here.

#[cfg(any(feature = "rules", limitry_loom))]
pub(crate) mod host;
pub(crate) mod table;

use crate::Rule;
use crate::algorithm::{Meter, Ring, State, get_ring_index};
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::sync::{Acquire, AtomicU64};

/// What a rule counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Rate,
    InFlight,
    Lockout,
}

impl Role {
    #[inline(always)]
    pub(crate) fn from_rule(rule: Rule) -> Self {
        if rule.is_in_flight() {
            Self::InFlight
        } else if rule.is_lockout() {
            Self::Lockout
        } else {
            Self::Rate
        }
    }
}

/// Why an operation on a store failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CounterError {
    /// The key changed or moved after it was loaded. Load it again.
    Raced,
    /// The store has no slot, or the OS has no memory.
    NoCapacity,
}

/// Which state to load for a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    /// The state that holds the key's usage now.
    Key,
    /// The key's overflow bucket, even if the key has a slot by now.
    OverflowBucket,
}

/// Where a loaded state came from, and where it would be stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Location {
    /// The key's own slot, which it may not have yet.
    Own,
    /// The state is the overflow bucket's, and would be stored in the slot that the key is being
    /// given.
    Inserting,
    /// The overflow bucket that the key shares with other keys that have no slot.
    Overflow,
}

/// Whether a charge counts, after another thread may have moved its key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ChargeStatus {
    Counted,
    /// The charge may or may not have moved with the key. The caller must roll it back and repeat
    /// it.
    Uncertain,
    /// The charge is in a record that is no longer read. The caller must repeat it.
    #[cfg_attr(not(any(feature = "rules", limitry_loom)), expect(dead_code))]
    Lost,
}

/// A key's word as the fast path sees it.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(crate) meter: &'a Meter,
    pub(crate) value: u64,
    /// The size of the caller's rule, which for a window may be below the meter's.
    pub(crate) size: u64,
    /// Whether the value was converted from usage under another rule, so that even a denial must
    /// store it.
    pub(crate) is_converted: bool,
}

/// The word of the overflow bucket that has the usage of a key with no slot.
pub(crate) struct OverflowWord<'a, C: Counter + ?Sized + 'a> {
    pub(crate) word: C::Word<'a>,
    pub(crate) view: View<'a>,
    entry: C::Entry<'a>,
}

/// One rule and its counter's storage, as the fast path uses them.
///
/// No function here panics, allocates or calls the OS, so that Go can run them on a goroutine's
/// stack.
pub(crate) trait FastCounter {
    /// A key's word as it was read, or the fact that it has none.
    type Word<'a>: Copy
    where
        Self: 'a;

    /// A compare-and-swap of a word that is ready to be executed.
    type Swap<'a>: Copy
    where
        Self: 'a;

    fn get_role(&self) -> Role;

    fn get_clock(&self) -> &Clock;

    /// Returns what to add to the clock's time, wrapping, for the time that this counter's meters
    /// use.
    fn get_time_offset(&self) -> u64;

    /// Returns the last number that was allocated to a reset. See
    /// [`Settlement`](crate::algorithm::Settlement).
    fn get_reset_number(&self) -> u64;

    /// Starts to load the cache line where `key` probably is.
    #[inline(always)]
    fn prefetch(&self, _key: KeyHash, _pin: &Pin) {}

    /// Reads the word of `key`. Returns `None` if the key may have more state than a word, or is
    /// being moved.
    fn read_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<Self::Word<'a>>;

    /// [`read_word`](Self::read_word), except that it may return `None` for a key that is absent.
    #[inline(always)]
    fn read_present_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<Self::Word<'a>> {
        self.read_word(key, pin)
    }

    /// Returns whether the store of `word` has work for the general path at `now`.
    fn is_maintenance_due<'a>(&'a self, word: Self::Word<'a>, now: u64) -> bool;

    /// Returns whether the key has no word of its own, and so nothing in use.
    fn is_absent<'a>(&'a self, word: Self::Word<'a>) -> bool;

    /// Returns `word` as it is stored, if that is a value under this rule.
    fn view_stored<'a>(&'a self, word: Self::Word<'a>) -> Option<View<'a>>;

    /// Returns a `word` that has no [stored view](Self::view_stored) under this rule at `now`: that
    /// of an absent key, or one that another plan has stored. Returns `None` if that needs a
    /// [`State`].
    fn view_derived<'a>(&'a self, word: Self::Word<'a>, now: u64) -> Option<View<'a>>;

    /// Returns `word` under this rule at `now`, or `None` if that needs a [`State`].
    #[inline(always)]
    fn view<'a>(&'a self, word: Self::Word<'a>, now: u64) -> Option<View<'a>> {
        if let Some(view) = self.view_stored(word) {
            return Some(view);
        }
        std::hint::cold_path();
        self.view_derived(word, now)
    }

    /// Returns the past slices of a sliding window's `word`, or none if the store cannot expose
    /// them.
    fn get_ring<'a>(word: Self::Word<'a>) -> &'a [AtomicU64]
    where
        Self: 'a;

    /// Returns `word` under the rule that it was stored with, for a settlement that saw
    /// `reset_number`. Returns `None` if there may have been a reset since.
    fn view_for_settlement<'a>(
        &'a self,
        word: Self::Word<'a>,
        now: u64,
        reset_number: u64,
    ) -> Option<View<'a>>;

    /// Returns the swap of `word` for `next_value`, which is under the meter of its view. Returns
    /// `None` if the key is absent, or the value needs more than a word.
    fn prepare_swap<'a>(&'a self, word: Self::Word<'a>, next_value: u64) -> Option<Self::Swap<'a>>;

    /// Executes `swap`, and returns false if its word has changed since it was read.
    fn commit_swap(swap: Self::Swap<'_>) -> bool;

    /// Returns whether [`store_value`](Self::store_value) is likely to have a slot for the key of
    /// an absent `word`.
    #[inline(always)]
    fn can_insert<'a>(&'a self, _word: Self::Word<'a>) -> bool {
        false
    }

    /// Replaces the `word` of `key` with `next_value`, which was evaluated at `now`. Unlike a swap,
    /// it inserts a key that is absent if it can, and it lets a sliding window's head move to a
    /// later slice if the store exposes its ring.
    #[inline(always)]
    fn store_value<'a>(
        &'a self,
        _key: KeyHash,
        word: Self::Word<'a>,
        next_value: u64,
        _now: u64,
        _pin: &Pin,
    ) -> Result<(), CounterError> {
        let swap = self
            .prepare_swap(word, next_value)
            .ok_or(CounterError::NoCapacity)?;
        Self::commit_swap(swap)
            .then_some(())
            .ok_or(CounterError::Raced)
    }

    /// Returns whether `word` is still current, and with it any ring entries that were read since.
    fn is_current<'a>(&'a self, word: Self::Word<'a>) -> bool;
}

/// One rule and its counter's storage. Other rules, of other plans, may use the same storage.
pub(crate) trait Counter: FastCounter + Send + Sync {
    /// The result of a `load` that `store` needs to detect a concurrent change.
    type Entry<'a>
    where
        Self: 'a;

    fn get_rule(&self) -> Rule;

    /// Returns a meter for this rule that covers the current time.
    fn get_current_meter(&self) -> Option<Meter>;

    /// Loads a state of `key` under the rule that it was stored with, or under this one if it is
    /// empty. The time is read after the key, from the clock that does not lag if `is_exact`, and
    /// the state's meter covers it.
    fn load<'a>(
        &'a self,
        key: KeyHash,
        target: Target,
        is_exact: bool,
        state: &mut State,
        pin: &'a Pin,
    ) -> Result<(Self::Entry<'a>, Location), CounterError>;

    /// Converts a loaded `state` to this rule, and returns whether it was under another.
    fn convert(&self, entry: &Self::Entry<'_>, state: &mut State) -> bool;

    /// Returns whether every key was reset, up to `entry`, after `reset_number` was allocated.
    fn is_reset_since(&self, entry: &Self::Entry<'_>, reset_number: u64) -> bool;

    /// Returns whether every key was converted to another period, up to `entry`, after
    /// `reset_number` was allocated. Only a limiter that owns its counters converts them so.
    fn is_period_changed_since(&self, _entry: &Self::Entry<'_>, _reset_number: u64) -> bool {
        false
    }

    /// Begins to give a slot to a key that was loaded from its overflow bucket. The key must then
    /// be loaded again. With `is_urgent`, it may take a slot that is kept for other limits.
    fn begin_insert(
        &self,
        entry: &Self::Entry<'_>,
        now: u64,
        is_urgent: bool,
        pin: &Pin,
    ) -> Result<(), CounterError>;

    /// Replaces what `entry` loaded with `state`.
    fn store(
        &self,
        entry: &Self::Entry<'_>,
        state: &mut State,
        pin: &Pin,
    ) -> Result<(), CounterError>;

    /// Returns whether the charge that has just been stored for `entry` is where the key's usage is
    /// read from.
    fn verify_charge(&self, entry: &Self::Entry<'_>, pin: &Pin) -> ChargeStatus;

    /// Reads the overflow bucket of `key`, if the key has no slot and the bucket's word is a value
    /// under this rule.
    fn read_overflow_word<'a>(
        &'a self,
        _key: KeyHash,
        _pin: &'a Pin,
    ) -> Option<OverflowWord<'a, Self>> {
        None
    }

    /// Replaces the word of `bucket` with `next_value`, and [verifies](Self::verify_charge) that
    /// charge. Fails if the key could have a slot at `now`.
    fn charge_overflow_word<'a>(
        &'a self,
        _bucket: &OverflowWord<'a, Self>,
        _next_value: u64,
        _now: u64,
        _pin: &Pin,
    ) -> Result<ChargeStatus, CounterError> {
        Err(CounterError::NoCapacity)
    }

    /// Allocates the number for a reset. Call it after loading the state to reset.
    fn allocate_reset_number(&self) -> u64;

    /// For an in-flight rule: returns the permits that `key` holds.
    fn count_permits(&self, key: KeyHash) -> Result<u64, CounterError>;

    /// For an in-flight rule: acquires a permit unless `key` holds `max_permits`.
    fn acquire_permit(&self, key: KeyHash, max_permits: u64)
    -> Result<Option<Lease>, CounterError>;

    /// Does a bounded step of background work, if any is due at `now`. The caller should not be
    /// pinned.
    fn run_maintenance(&self, now: u64);
}

/// Identifies a permit to the store that issued it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lease(pub(crate) u64);

impl Lease {
    /// A table only counts its permits. A host file's leases have other numbers.
    pub(crate) const IN_PROCESS: Self = Self(0);
}

/// A ring in a table. An entry is written before a releasing swap of its key's word. The acquire
/// orders a later load of that word after the load of the entry.
impl Ring for [AtomicU64] {
    #[inline(always)]
    fn get_entry(&self, slice: u64) -> Option<u64> {
        Some(self.get(get_ring_index(slice, self.len())?)?.load(Acquire))
    }
}
