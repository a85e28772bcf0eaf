//! Converts a counter's records to states, and states to records.

use super::{HostCounter, HostEntry, RecordSnapshot};
use crate::algorithm::{Conversion, QueuePosition, RecordWords, Settlement, State};
use crate::memory::{Pin, pin};
use crate::store::CounterError;
use crate::store::host::bodies::Words;
use crate::store::host::catalog::GenerationError;
use crate::store::host::generation::Generation;
use crate::store::host::map::{Entry, Record};
use crate::store::host::placement::Occupant;
use crate::sync::Relaxed;

impl HostCounter {
    /// Decodes the record of `entry`, whose remaining words are `words`, into `state`. Returns the
    /// generation of this counter's rule. An unreadable record counts as fully consumed.
    pub(super) fn read_state<'a>(
        &'a self,
        entry: Entry<'_>,
        words: &[u64],
        state: &mut State,
        pin: &'a Pin,
    ) -> Result<&'a Generation, CounterError> {
        let (generation, now) = self.get_generation(pin)?;
        state.set_idle(&generation.meter, now);
        let is_readable = match entry.get_label_and_word() {
            None => !entry.is_damaged(now),
            Some((label, value)) if label == generation.number => state
                .read_record(&generation.meter, value, words, now)
                .is_some(),
            Some((label, value)) => match self.file.get_cached_generation(label, now, pin) {
                Ok(stored) if stored.meter.created_at() > now => return Err(CounterError::Raced),
                Ok(stored) => {
                    stored.meter.rule.has_same_algorithm(self.rule)
                        && state
                            .read_record(&stored.meter, value, words, now)
                            .is_some()
                }
                Err(GenerationError::Expired) => true,
                Err(GenerationError::Unreadable) => false,
            },
        };
        if !is_readable {
            state.set_idle(&generation.meter, now);
            state.charge(self.rule.size());
        } else if state.meter.rule != self.rule && state.get_expiry_time() <= now {
            state.set_idle(&generation.meter, now);
        } else if !state.meter.covers(now) {
            let is_own_rule = state.meter.rule == self.rule;
            let meter = if is_own_rule {
                generation.meter
            } else {
                self.file.get_or_create_generation(state.meter.rule)?.meter
            };
            if meter.created_at() > now {
                return Err(CounterError::Raced);
            }
            state.convert(&meter, Conversion::KeepUsage);
        }
        Ok(generation)
    }

    /// Loads the record with that `key` into `state`.
    fn load_record(
        &self,
        key: u64,
        state: &mut State,
        pin: &Pin,
    ) -> Result<RecordSnapshot<'_>, CounterError> {
        let map = self.file.get_key_map();
        let mut words = Words::new();
        loop {
            let entry = map.read(key, &mut words);
            match self.read_state(entry, &words, state, pin) {
                Err(CounterError::Raced) => {}
                result => return result.map(|_| RecordSnapshot { map, key, entry }),
            }
        }
    }

    /// Returns what the record with that `key` holds, if it is in use. Overwrites `scratch`.
    pub(super) fn read_occupant(
        &self,
        key: u64,
        scratch: &mut State,
        pin: &Pin,
    ) -> Option<Occupant> {
        if !self.file.get_key_map().contains(key) {
            return None;
        }
        self.load_record(key, scratch, pin).ok()?;
        let is_in_use = scratch.get_expiry_time() > scratch.now;
        is_in_use.then(|| Occupant {
            kind: scratch.meter.rule.get_counter_kind(),
            usage: scratch.get_total_usage(),
        })
    }

    /// Returns whether `snapshot` is a record that is in use.
    pub(super) fn is_in_use(&self, snapshot: RecordSnapshot<'_>, pin: &Pin) -> bool {
        snapshot.entry.get_label_and_word().is_some()
            && self
                .read_occupant(snapshot.key, &mut State::default(), pin)
                .is_some()
    }

    /// Returns whether `entry` was left by another counter with the same home. Such an entry does
    /// not reflect this counter's usage.
    pub(super) fn is_of_another_counter(&self, entry: Entry<'_>, pin: &Pin) -> bool {
        let Some((label, _)) = entry
            .get_label_and_word()
            .filter(|_| self.placement.shares_home)
        else {
            return false;
        };
        let stored = self.file.get_cached_generation(label, self.file.now(), pin);
        stored.is_ok_and(|stored| {
            stored.meter.rule.get_counter_kind() != self.rule.get_counter_kind()
        })
    }

    /// Replaces the record that was read as `snapshot` with `state`. `own_generation` is that of
    /// this counter's rule.
    pub(super) fn write_state(
        &self,
        snapshot: RecordSnapshot<'_>,
        own_generation: &Generation,
        state: &mut State,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let file = &*self.file;
        let mut old_words = Words::new();
        if !snapshot
            .map
            .read(snapshot.key, &mut old_words)
            .is_same_as(snapshot.entry)
        {
            return Err(CounterError::Raced);
        }
        let is_generation_of = |generation: &Generation, state: &State| {
            generation.meter.rule == state.meter.rule
                && generation.meter.created_at() == state.meter.created_at()
        };
        let other_generation;
        let generation = if is_generation_of(own_generation, state) {
            own_generation
        } else {
            other_generation = file.get_or_create_generation(state.meter.rule)?;
            if other_generation.meter.created_at() > state.now {
                return Err(CounterError::Raced);
            }
            if !is_generation_of(&other_generation, state) {
                state.convert(&other_generation.meter, Conversion::KeepUsage);
            }
            &other_generation
        };

        let mut words = RecordWords::new();
        loop {
            let mut expires_at = state.get_expiry_time();
            if !state.ring.is_empty() {
                // The fast path charges a sliding window's current slice in place, and does not
                // extend the record.
                expires_at = expires_at.max(state.meter.get_idle_time(state.value));
            }
            if !file.extend_generation(generation, expires_at, state.now)? {
                generation.next_extension_at.store(0, Relaxed);
                return Err(CounterError::Raced);
            }
            state.write_record(&mut words);
            let record = Record {
                label: generation.number,
                first: state.value,
                rest: &words,
                expires_at,
            };
            let is_idle = |label, value, time| file.is_idle((label, value), time, pin);
            match snapshot
                .map
                .store((snapshot.entry, &old_words), record, state.now, is_idle)
            {
                Err(CounterError::NoCapacity)
                    if !words.is_empty() && !snapshot.entry.is_absent() =>
                {
                    file.raise_unmarked_reset_number(state.get_reset_number());
                    state.flatten();
                }
                result => return result,
            }
        }
    }

    /// Replaces the record with that `key` with its state after `change`, unless there is no space.
    fn update_record(
        &self,
        key: u64,
        pin: &Pin,
        mut change: impl FnMut(&mut State),
    ) -> Result<(), CounterError> {
        let mut state = State::default();
        loop {
            let snapshot = self.load_record(key, &mut state, pin)?;
            change(&mut state);
            match self.write_state(snapshot, self.get_generation(pin)?.0, &mut state, pin) {
                Err(CounterError::Raced) => {}
                result => return result,
            }
        }
    }

    /// Copies the record of `source` to the key `target_key`. Fails with `Raced` if that record has
    /// changed since it was read.
    pub(super) fn copy_record(
        &self,
        source: RecordSnapshot<'_>,
        target_key: u64,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let mut state = State::default();
        loop {
            // The target is read first, so a copy that has gone stale fails its swap.
            let target = self.load_record(target_key, &mut state, pin)?;
            let current_source = self.load_record(source.key, &mut state, pin)?;
            if !current_source.entry.is_same_as(source.entry) {
                return Err(CounterError::Raced);
            }
            match self.write_state(target, self.get_generation(pin)?.0, &mut state, pin) {
                Err(CounterError::Raced) => {}
                result => return result,
            }
        }
    }

    /// Makes the record of `snapshot` idle, unless it has changed since it was read.
    pub(super) fn clear_record(&self, snapshot: RecordSnapshot<'_>, pin: &Pin) {
        let Ok((generation, now)) = self.get_generation(pin) else {
            return;
        };
        let mut state = State::default();
        state.set_idle(&generation.meter, now);
        let _ = self.write_state(snapshot, generation, &mut state, pin);
    }

    /// Moves a key's usage from the private salt to the shared `salt`. Returns the error that
    /// `load` reports, which is `Raced` after a successful merge. The usage is added before it is
    /// removed, so a thread that stops in between leaves the key only stricter.
    #[cold]
    pub(super) fn merge_private_usage(
        &self,
        fingerprint: u64,
        salt: u64,
        pin: &Pin,
    ) -> CounterError {
        let mut private = State::default();
        let mut merge = || {
            let snapshot =
                self.load_record(fingerprint ^ self.placement.private_salt, &mut private, pin)?;
            let usage = private.get_total_usage();
            let mut rollback = Settlement {
                cost: usage,
                amount: usage,
                charged_at: 0,
                reset_number: self.file.get_serial_count(),
                had_excess: false,
                position: QueuePosition::default(),
            };
            self.update_record(fingerprint ^ salt, pin, |state| {
                rollback.charged_at = state.now;
                rollback.had_excess = state.has_excess();
                state.charge(usage);
            })?;
            private.clear_usage();
            let cleared =
                self.write_state(snapshot, self.get_generation(pin)?.0, &mut private, pin);
            if cleared.is_err() {
                self.update_record(fingerprint ^ salt, pin, |state| _ = state.settle(&rollback))?;
            }
            cleared
        };
        merge().err().unwrap_or(CounterError::Raced)
    }

    /// After a rollback to this counter, replaces `state` with the counter's retired state, if that
    /// has more usage.
    #[cold]
    pub(super) fn restore_retired_state(&self, entry: &HostEntry<'_>, state: &mut State) {
        let key = entry.fingerprint ^ self.placement.retired_salt;
        let pin = pin();
        let mut retired = State::default();
        let has_more_usage = self
            .read_occupant(key, &mut retired, &pin)
            .is_some_and(|occupant| occupant.usage > state.get_total_usage());
        if has_more_usage && entry.generation.meter.covers(retired.now) {
            retired.convert(&entry.generation.meter, Conversion::KeepUsage);
            *state = retired;
        }
    }
}
