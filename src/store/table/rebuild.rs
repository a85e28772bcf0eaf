//! Moves a shard's keys to its next array.
//!
//! To *forward* a slot is to seal it if it is empty, or else to freeze its word and deliver the
//! value. Whether a value is dropped depends only on the frozen word and on the next array, so
//! every thread makes the same decision. Delivery sets a word only if it is unset, so a late thread
//! changes nothing.
//!
//! The next array is sized from a sample and may fill up, or be replaced, before the rebuild ends.
//! That array then gets a next array of its own, and values that find their slot closed are
//! forwarded to that one.

use std::ptr;

use super::array::{self, Array, IdleBound, Layout, Probe};
use super::record::Record;
use super::slot::get_record;
use super::word::{self, Content, FROZEN, HELD, UNSET};
use super::{MAX_SHARDS, Table};
use crate::memory::{Block, Pin, pin};
use crate::store::CounterError;
use crate::sync::{AcqRel, Acquire, AtomicPtr, Relaxed};

impl Table {
    /// Creates the first array of the empty `shard`.
    pub(super) fn open_shard(&self, shard: usize, pin: &Pin) -> Result<(), CounterError> {
        let layout = Layout {
            lines: 1,
            ..Layout::default()
        };
        self.link_array(
            self.get_shard_link(shard),
            Array::new(self.share_generation(pin), layout).ok_or(CounterError::NoCapacity)?,
        );
        Ok(())
    }

    /// Rebuilds one shard after another, until each one's generation has `version` or a later one.
    pub(super) fn rebuild_up_to(&self, version: u64) -> Result<(), CounterError> {
        for shard in 0..MAX_SHARDS {
            // This is a read-modify-write and not a load, so that a thread that opens an empty
            // shard after it acquires the current generation. If the shard's array has an older
            // generation, the loop below rebuilds it.
            let _ = self.get_shard_link(shard).compare_exchange(
                ptr::null_mut(),
                ptr::null_mut(),
                AcqRel,
                Relaxed,
            );
            loop {
                let pin = pin();
                let Some(head) = self
                    .get_head_array(shard, &pin)
                    .filter(|head| head.generation.version < version)
                else {
                    break;
                };
                self.get_or_create_next(head, &pin)?;
                self.help_rebuild(shard, head, &pin)?;
            }
            self.collect_if_worthwhile();
        }
        Ok(())
    }

    /// Returns the array after `array`, and creates it if there is none.
    #[inline(always)]
    pub(super) fn get_or_create_next<'a>(
        &self,
        array: &'a Array,
        pin: &Pin,
    ) -> Result<&'a Array, CounterError> {
        array
            .next()
            .map_or_else(|| self.create_next(array, pin), Ok)
    }

    #[cold]
    fn create_next<'a>(&self, array: &'a Array, pin: &Pin) -> Result<&'a Array, CounterError> {
        loop {
            if let Some(next) = array.next() {
                return Ok(next);
            }
            let generation = self.share_generation(pin);
            let time = self
                .sweep
                .get_idle_cutoff(self.clock.now())
                .max(array.drop_bound.time);
            let mut drop_bound = array.get_idle_bound(time);
            if generation.reset_number > array.generation.reset_number {
                drop_bound.max_first_value = u64::MAX;
            }
            // One more for the key whose insert caused the rebuild.
            let lines = array::compute_line_count(
                array.estimate_surviving_keys(drop_bound) + 1,
                generation.ring_len(),
            );
            let overflow_buckets = self
                .overflow_buckets
                .load(Relaxed)
                .max(array.overflow_buckets);
            let layout = Layout {
                lines,
                drop_bound,
                overflow_buckets,
            };
            self.link_array(
                &array.next,
                Array::new(generation, layout).ok_or(CounterError::NoCapacity)?,
            );
        }
    }

    /// Stores `array` in `link`, unless another thread has stored one there.
    fn link_array(&self, link: &AtomicPtr<Array>, array: Block<Array>) {
        self.sweep.mark_dirty();
        let bytes = array.get_byte_count();
        let array = array.into_raw();
        self.counts.bytes.fetch_add(bytes, Relaxed);
        // The release publishes the array.
        if link
            .compare_exchange(ptr::null_mut(), array, AcqRel, Acquire)
            .is_err()
        {
            self.counts.bytes.fetch_sub(bytes, Relaxed);
            // SAFETY: the array was never shared.
            drop(unsafe { Block::from_raw(array) });
        }
    }

    /// Closes one key's slot in an array that has a next one.
    pub(super) fn forward_key(
        &self,
        array: &Array,
        fingerprint: u64,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        loop {
            match array.probe(fingerprint) {
                Probe::Found(slot, _) => return self.forward_slot(array, slot, fingerprint, pin),
                Probe::Vacant(slot) => _ = array.seal(slot),
                Probe::Closed => return Ok(()),
            }
        }
    }

    /// If the shard's first array, `head`, is being rebuilt, forwards its next chunk, and after the
    /// last one unlinks it. Returns whether there was anything to do.
    ///
    /// Concurrent threads forward the same chunk, so none depends on another to finish.
    #[inline(always)]
    pub(super) fn help_rebuild(
        &self,
        shard: usize,
        head: &Array,
        pin: &Pin,
    ) -> Result<bool, CounterError> {
        if head.next().is_none() {
            return Ok(false);
        }
        self.forward_chunk(shard, head, pin).map(|()| true)
    }

    fn forward_chunk(&self, shard: usize, head: &Array, pin: &Pin) -> Result<(), CounterError> {
        // Acquire and release on `forwarded_chunk_count` order every delivery before the promotion.
        let chunk = head.forwarded_chunk_count.load(Acquire);
        for slot in head.get_chunk_slots(chunk) {
            if let Some(fingerprint) = head.seal(slot) {
                self.forward_slot(head, slot, fingerprint, pin)?;
            }
        }
        head.forwarded_chunk_count.fetch_max(chunk + 1, AcqRel);
        if chunk + 1 >= head.get_chunk_count() {
            self.promote_next_array(shard, head);
        }
        Ok(())
    }

    /// Makes the array after `head` the first of `shard`, and retires `head`.
    fn promote_next_array(&self, shard: usize, head: &Array) {
        let old = ptr::from_ref(head).cast_mut();
        let next = head.next.load(Acquire);
        debug_assert!(
            !next.is_null(),
            "shard {shard} has no next array to promote"
        );
        if let Ok(old) = self
            .get_shard_link(shard)
            .compare_exchange(old, next, AcqRel, Relaxed)
        {
            self.counts.bytes.fetch_sub(head.get_byte_count(), Relaxed);
            // The count can be below zero for a moment, between a swap and the updates of it.
            let record_bytes = head.record_bytes.load(Relaxed).cast_signed().max(0) as usize;
            // SAFETY: `link_array` received the array as a `Block`, and this thread alone has just
            // unlinked it.
            unsafe { self.retire(old, head.get_byte_count() + record_bytes) };
        }
    }

    /// Freezes the word in `slot` of `from`, and delivers it to a later array unless its key is
    /// dropped.
    #[inline(always)]
    fn forward_slot(
        &self,
        from: &Array,
        slot: usize,
        fingerprint: u64,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let mut to = self.get_or_create_next(from, pin)?;
        // The acquire gets the ring and any record, and the release publishes the next array.
        let word = from.get_state_word(slot).fetch_or(FROZEN, AcqRel);
        if word & !FROZEN == UNSET {
            return Ok(());
        }
        // SAFETY: the word was acquired under `pin`.
        if unsafe { from.is_dropped(word, to.drop_bound) } {
            // Only the thread that froze the word sees it as counted.
            if word::is_counted(word) {
                self.counts.keys.fetch_sub(1, Relaxed);
            }
            return Ok(());
        }
        loop {
            let target = match to.probe(fingerprint) {
                Probe::Found(target, _) => target,
                Probe::Vacant(target) if to.has_capacity() => {
                    if !to.claim(target, fingerprint) {
                        continue;
                    }
                    target
                }
                Probe::Vacant(target) => {
                    self.get_or_create_next(to, pin)?;
                    to.seal(target);
                    continue;
                }
                Probe::Closed => {
                    to = self.get_or_create_next(to, pin)?;
                    continue;
                }
            };
            let mut found = to.get_state_word(target).load(Acquire);
            if found == UNSET {
                // SAFETY: the word was acquired from that slot under `pin`.
                found = unsafe { self.deliver_word(from, slot, word, to, target) }?;
            }
            if found != FROZEN | UNSET {
                return Ok(());
            }
            to = self.get_or_create_next(to, pin)?;
        }
    }

    /// Sets the word of the slot `target` from a frozen `word`, unless it is set. Returns the word
    /// that was in that slot.
    ///
    /// # Safety
    /// `word` was acquired from that `slot` of `from`, under a pin that still lasts.
    #[inline]
    unsafe fn deliver_word(
        &self,
        from: &Array,
        slot: usize,
        word: u64,
        to: &Array,
        target: usize,
    ) -> Result<u64, CounterError> {
        let delivered = if word::has_content(word) {
            // SAFETY: the caller upholds this function's safety contract.
            unsafe {
                to.get_slot(target)
                    .migrate(from.get_slot(slot), word, || self.clock.now())
            }?
        } else {
            word & !FROZEN
        };
        // SAFETY: this thread has created the word, and has not shared it.
        let record_bytes = unsafe { get_record(delivered) }.map(Record::get_byte_count);
        let delivery = to
            .get_state_word(target)
            .compare_exchange(UNSET, delivered, AcqRel, Acquire);
        match (delivery, record_bytes) {
            (Ok(_), Some(bytes)) => _ = to.record_bytes.fetch_add(bytes, Relaxed),
            // SAFETY: the record was never shared.
            (Err(_), Some(_)) => unsafe { Record::free(delivered) },
            (_, None) => {}
        }
        Ok(delivery.unwrap_or_else(|found| found))
    }
}

impl Array {
    pub(super) fn get_idle_bound(&self, time: u64) -> IdleBound {
        // The value saturates long after the meter's span, and `u64::MAX` would drop keys that are
        // still in use.
        let max_first_value = self
            .generation
            .first_meter
            .get_max_idle_value(time)
            .min(u64::MAX - 1);
        IdleBound {
            time,
            max_first_value,
        }
    }

    /// Returns whether the key of `word` was idle at the time of `bound`.
    ///
    /// # Safety
    /// `word` has content, and was acquired from this array under a pin that still lasts.
    #[inline]
    pub(super) unsafe fn is_idle(&self, word: u64, bound: IdleBound) -> bool {
        match word::decode(word) {
            Content::Value {
                meter_index: 0,
                value,
            } => value <= bound.max_first_value,
            Content::Value { meter_index, value } => {
                let meter = self.generation.get_meter(meter_index);
                meter.is_some_and(|meter| value <= meter.get_max_idle_value(bound.time))
            }
            Content::Record { .. } => {
                // SAFETY: the caller upholds this function's safety contract.
                unsafe { get_record(word) }.is_some_and(|record| record.expires_at <= bound.time)
            }
        }
    }

    /// Returns whether a rebuild with that `bound` drops the key of `word`.
    ///
    /// # Safety
    /// `word` is set, and was acquired from this array under a pin that still lasts.
    #[inline]
    unsafe fn is_dropped(&self, word: u64, bound: IdleBound) -> bool {
        if bound.max_first_value == u64::MAX {
            return true;
        }
        // A value with no time in it cannot say that its key was used lately, so only the sweep
        // releases it. Otherwise keys would evict each other from a table that never grew.
        let awaits_sweep = word & HELD != 0 && self.generation.is_timeless();
        // SAFETY: the caller upholds this function's safety contract.
        word::has_content(word) && !awaits_sweep && unsafe { self.is_idle(word, bound) }
    }

    /// Estimates how many keys a rebuild with `bound` keeps. Keys are distributed randomly, so the
    /// first chunk is a fair sample, and a wrong estimate costs only another rebuild. The caller is
    /// pinned.
    pub(super) fn estimate_surviving_keys(&self, bound: IdleBound) -> usize {
        let mut sampled_count = 0;
        let mut kept_count = 0;
        for slot in self.get_chunk_slots(0) {
            let word = self.get_state_word(slot).load(Acquire);
            sampled_count += usize::from(word != UNSET);
            // SAFETY: the word is set, and the caller's reference to the array lasts as long as its
            // pin.
            kept_count += usize::from(
                word != UNSET && !word::is_frozen(word) && !unsafe { self.is_dropped(word, bound) },
            );
        }
        if self.get_chunk_count() == 1 {
            return kept_count;
        }
        self.claimed_slot_count.load(Relaxed) * (kept_count + 1) / (sampled_count + 1)
    }
}
