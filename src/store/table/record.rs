//! An immutable copy of a state that does not fit in a word.
//!
//! **Ownership.** A record belongs to the one slot whose word points to it. The thread that
//! replaces that word retires it. A frozen word is never replaced, so its record is freed with its
//! array, and a rebuild gives the next array a copy.

use std::ptr;

use super::word::{self, Content};
use super::words::Words;
use crate::Rule;
use crate::algorithm::{Meter, RecordWords, State};
use crate::memory::Block;
use crate::sync::Relaxed;

pub(super) struct Record {
    /// The state's rule. With `meter_created_at`, it determines the state's meter, so the table's
    /// generation need not have the rule.
    pub(super) rule: Rule,
    pub(super) meter_created_at: u64,
    /// The time from which the key is idle.
    pub(super) expires_at: u64,
    /// The value, and then the state's other words. They are written before the record is shared,
    /// so relaxed is enough.
    words: Words,
}

impl Record {
    /// Returns a copy of `state`, or `None` if there is no memory.
    pub(super) fn new(state: &State) -> Option<Block<Self>> {
        let mut other_words = RecordWords::new();
        state.write_record(&mut other_words);
        let words = Words::zeroed(1 + other_words.len())?;
        for (stored, &word) in words
            .iter()
            .zip([&state.value].into_iter().chain(&other_words))
        {
            stored.store(word, Relaxed);
        }
        let rule = state.meter.rule;
        let meter_created_at = state.meter.created_at();
        Block::try_new(Self {
            rule,
            meter_created_at,
            expires_at: state.get_expiry_time(),
            words,
        })
    }

    /// Returns the word that points to `record`, and then owns it.
    pub(super) fn into_word(record: Block<Self>) -> u64 {
        word::encode_record(record.into_raw().expose_provenance())
    }

    /// Returns the record that `word` points to, if it points to one.
    #[inline(always)]
    pub(super) fn from_word(word: u64) -> Option<*mut Self> {
        match word::decode(word) {
            Content::Record { address } if word::has_content(word) => {
                Some(ptr::with_exposed_provenance_mut(address))
            }
            _ => None,
        }
    }

    /// Frees the record that `word` points to, if it points to one.
    ///
    /// # Safety
    /// The word owns its record, and no other thread can reach that.
    pub(super) unsafe fn free(word: u64) {
        if let Some(record) = Self::from_word(word) {
            // SAFETY: the caller upholds this function's safety contract. `into_word` made the
            // pointer from a block.
            drop(unsafe { Block::from_raw(record) });
        }
    }

    /// Makes `state` a copy of this record as of `now`. `meter` is the record's.
    pub(super) fn read(&self, meter: &Meter, now: u64, state: &mut State) {
        let mut other_words = RecordWords::new();
        other_words.extend(self.words[1..].iter().map(|word| word.load(Relaxed)));
        let read = state.read_record(meter, self.words[0].load(Relaxed), &other_words, now);
        debug_assert!(read.is_some(), "a record in this process is never damaged");
    }

    pub(super) fn get_byte_count(&self) -> usize {
        size_of::<Self>() + self.words.get_byte_count()
    }
}
