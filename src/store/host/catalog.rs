//! The catalog, which stores the rules of a host file. The catalog has three kinds of record.
//!
//! | Key | Record |
//! |---|---|
//! | A generation's number | Its creation time, and its rule as text. The record lasts as long as any key may be in use under it |
//! | A rule | The number of its latest generation, as the label |
//! | A generation's number and creation time | Its [skew](super::skew), unless that is 0, with its number as the label |

use std::fmt::Write;

use arrayvec::{ArrayString, ArrayVec};

use super::bodies::Words;
use super::file::HostFile;
use super::generation::{FloodCheck, Generation};
use super::header::{GENERATION_COUNT_CELL, SKEW_CELL, fetch_increment, raise_time_watermark};
use super::map::{Entry, LABEL_COUNT, Map, Record};
use super::skew::MAX_SKEW_NANOS;
use crate::algorithm::Meter;
use crate::memory::Pin;
use crate::store::CounterError;
use crate::sync::{Relaxed, hint};
use crate::{Key, Rule};

const MINUTE_NANOS: u64 = 60_000_000_000;
/// The maximum length of a rule's text. The longest rule has about half as many bytes.
const MAX_TEXT_BYTES: usize = 192;
/// How many generation numbers to try. Numbers wrap around, so one may still be in use.
const MAX_ATTEMPTS: usize = 64;

/// Why a generation could not be read from the catalog.
pub(super) enum GenerationError {
    /// The generation has expired, so no key is in use under it.
    Expired,
    /// The generation's record is damaged, or names a time zone that this process lacks.
    Unreadable,
}

fn encode_rule(rule: Rule) -> Result<ArrayString<MAX_TEXT_BYTES>, CounterError> {
    let mut text = ArrayString::new();
    write!(text, "{rule:#}").map_err(|_| CounterError::NoCapacity)?;
    Ok(text)
}

/// Parses the rule whose NUL-padded text is in `words`.
fn decode_rule(words: &[u64]) -> Option<Rule> {
    let bytes: ArrayVec<_, MAX_TEXT_BYTES> = words
        .iter()
        .flat_map(|word| word.to_le_bytes())
        .take(MAX_TEXT_BYTES)
        .collect();
    let text = str::from_utf8(&bytes).ok()?.trim_end_matches('\0');
    Rule::parse_stored(text).ok()
}

impl HostFile {
    pub(super) fn get_catalog_map(&self) -> Map<'_> {
        self.get_map(&self.layout.catalog, &self.layout.catalog_bodies)
    }

    /// Returns the fingerprint of `key` under this file's secret.
    pub(super) fn hash_to_map_key(&self, key: Key<'_>) -> u64 {
        self.secret.hash_key(key).fingerprint()
    }

    /// Replaces the record of `key` in `map` with the result of `change`, unless that is `None`.
    /// Returns whether the record was replaced.
    pub(super) fn update_catalog_record<'a>(
        &self,
        map: Map<'_>,
        key: u64,
        change: impl Fn(Entry<'_>) -> Option<Record<'a>>,
    ) -> Result<bool, CounterError> {
        let mut rest = Words::new();
        loop {
            let entry = map.read(key, &mut rest);
            let Some(record) = change(entry) else {
                return Ok(false);
            };
            let is_idle = |label, _, _| self.is_label_expired(label);
            match map.store((entry, &rest), record, self.now(), is_idle) {
                Ok(()) => return Ok(true),
                Err(CounterError::NoCapacity) => return Err(CounterError::NoCapacity),
                Err(CounterError::Raced) => {}
            }
        }
    }

    /// Returns the label and the word of the record that
    /// [`update_named_record`](Self::update_named_record) stores for `key`.
    pub(super) fn read_named_record(&self, map: Map<'_>, key: u64) -> Option<(u64, u64)> {
        let read = |key| map.read(key, &mut Words::new()).get_label_and_word();
        read(key).or_else(|| read(self.hash_to_map_key(Key::Integer(key))))
    }

    /// [`update_catalog_record`](Self::update_catalog_record) for a record whose `key` is the hash
    /// of a rule or a name, and so cannot be chosen again. A few keys probe only one or two lines,
    /// which can be full in a map that is half empty. The record then goes under a second key. If a
    /// race stores it under both, the first key takes precedence.
    pub(super) fn update_named_record<'a>(
        &self,
        map: Map<'_>,
        key: u64,
        change: impl Fn(Entry<'_>) -> Option<Record<'a>>,
    ) -> Result<bool, CounterError> {
        let second_key = self.hash_to_map_key(Key::Integer(key));
        // A slot in which a key is being inserted has no record, and stays so if its process was
        // killed.
        let has_record = |key| {
            map.read(key, &mut Words::new())
                .get_label_and_word()
                .is_some()
        };
        if (has_record(key) || !has_record(second_key))
            && let Ok(is_changed) = self.update_catalog_record(map, key, &change)
        {
            return Ok(is_changed);
        }
        self.update_catalog_record(map, second_key, change)
    }

    /// Returns whether an inline record of the catalog or the names is idle. A record whose `label`
    /// is 0 never is.
    pub(super) fn is_label_expired(&self, label: u64) -> bool {
        label != 0 && matches!(self.read_generation(label), Err(GenerationError::Expired))
    }

    fn read_generation(&self, number: u64) -> Result<Generation, GenerationError> {
        let mut words = Words::new();
        let entry = self
            .get_catalog_map()
            .read(self.hash_to_map_key(Key::Integer(number)), &mut words);
        let now = self.now();
        if now >= entry.get_expiry_time() {
            return Err(GenerationError::Expired);
        }
        let Some((_, created_at)) = entry
            .get_label_and_word()
            .filter(|&(_, created_at)| created_at <= now)
        else {
            return Err(GenerationError::Unreadable);
        };
        let rule = decode_rule(&words).ok_or(GenerationError::Unreadable)?;
        let skew = self.read_generation_skew(number, created_at);
        Ok(Generation {
            meter: Meter::with_skew(rule, created_at, skew),
            number,
            skew,
            next_extension_at: hint::AtomicU64::new(0),
            known_expiry_time: hint::AtomicU64::new(entry.get_expiry_time()),
            flood_check: FloodCheck::default(),
        })
    }

    /// Returns the generation with `number`, from the cache if the cached one is known to be
    /// unexpired at the recent `time`.
    pub(super) fn get_cached_generation<'a>(
        &'a self,
        number: u64,
        time: u64,
        pin: &'a Pin,
    ) -> Result<&'a Generation, GenerationError> {
        let cache_entry = &self.generation_cache[number as usize % self.generation_cache.len()];
        match cache_entry.get(pin) {
            Some(cached)
                if cached.number == number && time < cached.known_expiry_time.load(Relaxed) =>
            {
                Ok(cached)
            }
            _ => cache_entry
                .set(self.read_generation(number)?, pin)
                .ok_or(GenerationError::Unreadable),
        }
    }

    /// Returns whether an inline record with `label` and `value` is idle at `time`.
    pub(super) fn is_idle(&self, (label, value): (u64, u64), time: u64, pin: &Pin) -> bool {
        match self.get_cached_generation(label, time, pin) {
            Ok(generation) => value <= generation.meter.get_max_idle_value(time),
            Err(error) => matches!(error, GenerationError::Expired),
        }
    }

    /// Returns whether the catalog has a generation of `rule` that has not expired.
    pub(super) fn contains_rule(&self, rule: Rule) -> bool {
        encode_rule(rule.to_stored_rule()).is_ok_and(|text| {
            let key = self.hash_to_map_key(Key::Bytes(text.as_bytes()));
            self.read_named_record(self.get_catalog_map(), key)
                .is_some_and(|(number, _)| self.read_generation(number).is_ok())
        })
    }

    /// Returns the generation of `rule` that covers the current time, and creates it if there is
    /// none.
    pub(super) fn get_or_create_generation(&self, rule: Rule) -> Result<Generation, CounterError> {
        let rule = rule.to_stored_rule();
        let text = encode_rule(rule)?;
        let pack_word = |bytes: &[u8]| {
            bytes
                .iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte))
        };
        let words: ArrayVec<_, { MAX_TEXT_BYTES / 8 }> =
            text.as_bytes().chunks(8).map(pack_word).collect();
        let key = self.hash_to_map_key(Key::Bytes(text.as_bytes()));
        let get_label = |entry: Entry<'_>| entry.get_label_and_word().map(|(label, _)| label);
        for _ in 0..MAX_ATTEMPTS {
            let latest_number = self
                .read_named_record(self.get_catalog_map(), key)
                .map(|(label, _)| label);
            let skew = self.get_skew(rule);
            if let Some(Ok(generation)) = latest_number.map(|number| self.read_generation(number))
                && generation.meter.rule == rule
                && generation.skew == skew
                && generation.meter.covers(self.now())
            {
                return Ok(generation);
            }
            let number =
                fetch_increment(&self.memory[GENERATION_COUNT_CELL]) % (LABEL_COUNT - 1) + 1;
            let created_at = self.now();
            // The record expires soon unless it is extended, so a process that dies here leaks
            // little.
            let generation_record = Record {
                label: 0,
                first: created_at,
                rest: &words,
                expires_at: created_at + MINUTE_NANOS,
            };
            let rule_record = Record {
                label: number,
                first: 0,
                rest: &[],
                expires_at: 0,
            };
            raise_time_watermark(&self.memory, created_at);
            let is_created = self.update_catalog_record(
                self.get_catalog_map(),
                self.hash_to_map_key(Key::Integer(number)),
                |entry| (entry.get_expiry_time() <= created_at).then_some(generation_record),
            );
            // If every slot of this number is in use, the next number has others.
            if is_created == Ok(true)
                && self.write_generation_skew(number, created_at, skew).is_ok()
            {
                self.update_named_record(self.get_catalog_map(), key, |entry| {
                    (get_label(entry) == latest_number).then_some(rule_record)
                })?;
            }
        }
        Err(CounterError::NoCapacity)
    }

    /// Extends the lifetime of `generation` to at least `expires_at`. Call it before storing a key
    /// that is in use until then. Returns false if the generation has expired.
    pub(super) fn extend_generation(
        &self,
        generation: &Generation,
        expires_at: u64,
        now: u64,
    ) -> Result<bool, CounterError> {
        let is_late_enough =
            |known_expiry_time: u64| known_expiry_time >= expires_at && known_expiry_time > now;
        let key = self.hash_to_map_key(Key::Integer(generation.number));
        let mut words = Words::new();
        while !is_late_enough(generation.known_expiry_time.load(Relaxed)) {
            let entry = self.get_catalog_map().read(key, &mut words);
            if entry
                .get_label_and_word()
                .is_none_or(|(_, created_at)| created_at != generation.meter.created_at())
                || entry.get_expiry_time() <= now
            {
                generation.known_expiry_time.store(0, Relaxed);
                return Ok(false);
            }
            generation
                .known_expiry_time
                .fetch_max(entry.get_expiry_time(), Relaxed);
            let last_use = expires_at.saturating_sub(1).max(now);
            let extended_until = match generation.meter.get_calendar_window_end(last_use) {
                // Each window has its own generation, which must free its cells at the moment when
                // the next one needs them.
                Some(window_end) => window_end.saturating_sub(1).max(last_use),
                // Doubling the remaining lifetime makes rewrites rare.
                None => expires_at.saturating_add(expires_at.saturating_sub(now).max(MINUTE_NANOS)),
            };
            let record = Record {
                label: 0,
                first: generation.meter.created_at(),
                rest: &words,
                expires_at: extended_until,
            };
            if !is_late_enough(entry.get_expiry_time())
                && self.get_catalog_map().commit((entry, &words), record, now)
                    == Err(CounterError::NoCapacity)
            {
                return Err(CounterError::NoCapacity);
            }
        }
        Ok(true)
    }

    /// Waits until the catalog is on the disk, so that a power cut cannot leave keys without their
    /// rules. This function blocks, so it is for loading rules, and never for a decision.
    pub(super) fn flush_catalog(&self) {
        self.memory.flush(self.layout.get_rule_cell_count());
    }

    fn get_skew_key(&self, generation_number: u64, created_at: u64) -> u64 {
        let words = [
            *b"skew of ",
            generation_number.to_le_bytes(),
            created_at.to_le_bytes(),
        ];
        self.hash_to_map_key(Key::Bytes(words.as_flattened()))
    }

    fn read_generation_skew(&self, generation_number: u64, created_at: u64) -> i64 {
        if !self.has_real_clock || self.memory[SKEW_CELL].load_tag() == 0 {
            return 0;
        }
        let entry = self.get_catalog_map().read(
            self.get_skew_key(generation_number, created_at),
            &mut Words::new(),
        );
        entry.get_label_and_word().map_or(0, |(_, word)| {
            (word.cast_signed() - MAX_SKEW_NANOS).min(MAX_SKEW_NANOS)
        })
    }

    /// Stores the `skew` of a generation that has just been created, before any other record refers
    /// to the generation.
    fn write_generation_skew(
        &self,
        generation_number: u64,
        created_at: u64,
        skew: i64,
    ) -> Result<(), CounterError> {
        if skew != 0 {
            let first = (skew + MAX_SKEW_NANOS).cast_unsigned();
            let record = Record {
                label: generation_number,
                first,
                rest: &[],
                expires_at: 0,
            };
            self.update_catalog_record(
                self.get_catalog_map(),
                self.get_skew_key(generation_number, created_at),
                |_| Some(record),
            )?;
        }
        Ok(())
    }
}
