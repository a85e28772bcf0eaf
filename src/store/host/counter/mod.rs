//! The counter that stores one rule's usage for each key in a host file.
//!
//! **Invariant.** All of a key's usage is in its own record if it has one, and otherwise in the
//! overflow bucket that its hash selects, as in a [table](crate::store::table). A lock-out's
//! overflow record is the key's alone, since a shared one would deny keys for what other keys did.

mod fast;
mod records;

use std::sync::Arc;

use super::bodies::Words;
use super::file::HostFile;
use super::generation::Generation;
use super::header::raise_time_watermark;
use super::map::{Entry, Map};
use super::permits::HostPermits;
use super::placement::{Address, Placement};
use super::process_leases::ProcessLeases;
use crate::algorithm::{Conversion, Meter, State};
use crate::key::KeyHash;
use crate::memory::{Latest, Pin, pin};
use crate::store::{ChargeStatus, Counter, CounterError, Lease, Location, Role, Target};
use crate::sync::{Relaxed, SeqCst, fence};
use crate::{Key, Rule};

/// How often a busy counter raises the file's time high-water mark and extends its generation.
const EXTENSION_INTERVAL_NANOS: u64 = 1_000_000_000;

pub(crate) struct HostCounter {
    file: Arc<HostFile>,
    /// A copy of `placement.home_salt`, which saves the fast path a load.
    home_salt: u64,
    /// The placement's private salt, if the counter shares its home.
    contested_salt: Option<u64>,
    generation: Latest<Generation>,
    role: Role,
    rule: Rule,
    placement: Arc<Placement>,
    /// The process's leases, if `rule` is an in-flight rule.
    leases: Option<Arc<ProcessLeases>>,
}

/// A record as it was read.
#[derive(Clone, Copy)]
struct RecordSnapshot<'a> {
    map: Map<'a>,
    key: u64,
    entry: Entry<'a>,
}

/// The records that `load` read, which `store` compares and replaces.
pub(crate) struct HostEntry<'a> {
    fingerprint: u64,
    generation: &'a Generation,
    /// Where the key's state is, or `None` if the target was the overflow bucket.
    address: Option<Address>,
    /// The key's record at `address`.
    own: RecordSnapshot<'a>,
    /// Where the state came from, if that is another record.
    source: Option<RecordSnapshot<'a>>,
    location: Location,
}

impl HostCounter {
    pub(super) fn new(
        file: Arc<HostFile>,
        rule: Rule,
        placement: Arc<Placement>,
        leases: Option<Arc<ProcessLeases>>,
    ) -> Self {
        Self {
            file,
            home_salt: placement.home_salt,
            contested_salt: placement.shares_home.then_some(placement.private_salt),
            generation: Latest::new(),
            role: Role::from_rule(rule),
            rule,
            placement,
            leases,
        }
    }

    /// Returns the rule's generation, which it adds to the catalog if necessary, and a time that
    /// the generation covers.
    pub(super) fn get_generation<'a>(
        &'a self,
        pin: &'a Pin,
    ) -> Result<(&'a Generation, u64), CounterError> {
        let file = &self.file;
        loop {
            let generation = self.generation.get(pin);
            let now = file.now();
            if let Some(generation) = generation.filter(|generation| generation.meter.covers(now)) {
                if now < generation.next_extension_at.load(Relaxed) {
                    return Ok((generation, now));
                }
                raise_time_watermark(&file.memory, now);
                // No check that comes before the next extension leaves a key in use for longer.
                let expires_at = generation.meter.get_calendar_window_end(now);
                let expires_at = expires_at.unwrap_or(
                    (now + EXTENSION_INTERVAL_NANOS)
                        .saturating_add(self.rule.get_retention_nanos()),
                );
                if generation.skew == file.get_skew(self.rule)
                    && file.extend_generation(generation, expires_at, now)?
                {
                    generation
                        .next_extension_at
                        .store(now + EXTENSION_INTERVAL_NANOS, Relaxed);
                    return Ok((generation, now));
                }
            }
            self.generation
                .set(file.get_or_create_generation(self.rule)?, pin)
                .ok_or(CounterError::NoCapacity)?;
        }
    }

    /// Returns the map and the key of the overflow record for a key with that `fingerprint`.
    fn get_overflow_key(&self, fingerprint: u64) -> (Map<'_>, u64) {
        let file = &self.file;
        let salt = self.placement.overflow_salt;
        if self.role == Role::Lockout {
            return (file.get_lockout_map(), fingerprint ^ salt);
        }
        let bucket_index = (fingerprint ^ salt) % file.layout.overflow_bucket_count as u64;
        (
            file.get_overflow_map(),
            file.hash_to_map_key(Key::Integer(bucket_index)) ^ salt,
        )
    }

    /// Returns where the state of the key with that `fingerprint` is. Overwrites `scratch`.
    fn find_address(&self, fingerprint: u64, scratch: &mut State, pin: &Pin) -> Address {
        if self.role != Role::Rate {
            return Address::Own(self.home_salt);
        }
        self.placement.find_address(&self.file, |salt| {
            self.read_occupant(fingerprint ^ salt, scratch, pin)
        })
    }

    /// For an in-flight rule: returns the handle that releases its permits. The handle serves every
    /// in-flight rule that the limit ever has.
    pub(crate) fn get_permit_store(&self) -> Option<HostPermits> {
        Some(HostPermits::new(self.leases.clone()?, self.home_salt))
    }

    fn get_leases(&self) -> Result<&ProcessLeases, CounterError> {
        self.leases.as_deref().ok_or(CounterError::NoCapacity)
    }
}

impl Counter for HostCounter {
    type Entry<'a> = HostEntry<'a>;

    fn get_rule(&self) -> Rule {
        self.rule
    }

    fn get_current_meter(&self) -> Option<Meter> {
        self.get_generation(&pin())
            .ok()
            .map(|(generation, _)| generation.meter)
    }

    fn load<'a>(
        &'a self,
        key: KeyHash,
        target: Target,
        _: bool,
        state: &mut State,
        pin: &'a Pin,
    ) -> Result<(HostEntry<'a>, Location), CounterError> {
        let fingerprint = key.fingerprint();
        let keys = self.file.get_key_map();
        let mut words = Words::new();
        let address = (target == Target::Key).then(|| self.find_address(fingerprint, state, pin));
        let mut read = |(map, key): (Map<'a>, u64)| RecordSnapshot {
            map,
            key,
            entry: map.read(key, &mut words),
        };
        let (own, source, location) = match address {
            None => (
                read(self.get_overflow_key(fingerprint)),
                None,
                Location::Overflow,
            ),
            Some(Address::Split(salt)) => {
                return Err(self.merge_private_usage(fingerprint, salt, pin));
            }
            Some(Address::Predecessor {
                source_salt, salt, ..
            }) => {
                let own = read((keys, fingerprint ^ salt));
                (
                    own,
                    (source_salt != salt).then(|| read((keys, fingerprint ^ source_salt))),
                    Location::Own,
                )
            }
            Some(Address::Own(salt)) => {
                let own = read((keys, fingerprint ^ salt));
                if own.entry.is_absent() {
                    (
                        own,
                        Some(read(self.get_overflow_key(fingerprint))),
                        Location::Overflow,
                    )
                } else if own.entry.is_inserting()
                    || (self.placement.is_shared(salt)
                        && self.is_of_another_counter(own.entry, pin)
                        && !self.is_in_use(own, pin))
                {
                    (
                        own,
                        Some(read(self.get_overflow_key(fingerprint))),
                        Location::Inserting,
                    )
                } else {
                    (own, None, Location::Own)
                }
            }
        };
        let generation = self.read_state(source.unwrap_or(own).entry, &words, state, pin)?;
        let kind = state.meter.rule.get_counter_kind();
        let is_unexpected = match (address, location) {
            (Some(Address::Own(_)), Location::Own) => kind != self.rule.get_counter_kind(),
            (Some(Address::Own(_)), Location::Inserting) => self.is_in_use(own, pin),
            (Some(Address::Predecessor { key, .. }), _) => {
                kind != key.kind || (source.is_some() && self.is_in_use(own, pin))
            }
            _ => false,
        };
        // Another process may have stored a record since the address was found. If the address is
        // still the same, the record is damaged, and loading it again would never end.
        if is_unexpected
            && Some(self.find_address(fingerprint, &mut State::default(), pin)) != address
        {
            return Err(CounterError::Raced);
        }
        Ok((
            HostEntry {
                fingerprint,
                generation,
                address,
                own,
                source,
                location,
            },
            location,
        ))
    }

    fn convert(&self, entry: &HostEntry<'_>, state: &mut State) -> bool {
        let meter = &entry.generation.meter;
        if state.meter.rule == meter.rule && state.meter.created_at() == meter.created_at() {
            return false;
        }
        state.convert(meter, Conversion::KeepUsage);
        if let Some(Address::Predecessor { .. }) = entry.address {
            self.restore_retired_state(entry, state);
        }
        true
    }

    fn is_reset_since(&self, _: &HostEntry<'_>, reset_number: u64) -> bool {
        self.file.get_unmarked_reset_number() > reset_number
    }

    fn begin_insert(
        &self,
        entry: &HostEntry<'_>,
        now: u64,
        is_urgent: bool,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let file = &self.file;
        if !is_urgent && file.is_flooding(entry.generation, now, pin) {
            return Err(CounterError::NoCapacity);
        }
        match file
            .get_key_map()
            .begin_insert(entry.own.key, now, |label, value, time| {
                file.is_idle((label, value), time, pin)
            }) {
            CounterError::Raced => Ok(()),
            error => Err(error),
        }
    }

    fn store(
        &self,
        entry: &HostEntry<'_>,
        state: &mut State,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        let source = entry.source.unwrap_or(entry.own);
        match entry.address {
            Some(Address::Predecessor { key, .. })
                if state.meter.rule.get_counter_kind() != key.kind =>
            {
                let retired_key =
                    entry.fingerprint ^ self.placement.get_retired_salt(&self.file, key);
                // With no space for the copy, the conversion goes ahead.
                if self.copy_record(source, retired_key, pin) == Err(CounterError::Raced) {
                    return Err(CounterError::Raced);
                }
                self.write_state(entry.own, entry.generation, state, pin)?;
                if entry.source.is_some() {
                    self.clear_record(source, pin);
                }
                Ok(())
            }
            _ if entry.location == Location::Inserting => {
                self.write_state(entry.own, entry.generation, state, pin)
            }
            _ => self.write_state(source, entry.generation, state, pin),
        }
    }

    fn verify_charge(&self, entry: &HostEntry<'_>, pin: &Pin) -> ChargeStatus {
        let Some(Address::Own(salt) | Address::Predecessor { salt, .. }) = entry.address else {
            return ChargeStatus::Counted;
        };
        if entry.location == Location::Overflow
            && !self.file.get_key_map().is_still_absent(entry.own.key)
        {
            return ChargeStatus::Uncertain;
        }
        // Pairs with this fence in a call that stores the key's state at another salt.
        fence(SeqCst);
        let has_moved = match self.find_address(entry.fingerprint, &mut State::default(), pin) {
            Address::Split(_) => true,
            Address::Own(current_salt) => {
                current_salt != salt
                    && self
                        .file
                        .get_key_map()
                        .contains(entry.fingerprint ^ current_salt)
            }
            // A newer counter's process has the state now, and this counter's own record has
            // expired already.
            Address::Predecessor { .. } => false,
        };
        if !has_moved {
            ChargeStatus::Counted
        } else if salt == self.placement.retired_salt && entry.location != Location::Overflow {
            // Nothing merges a retired record into another.
            ChargeStatus::Lost
        } else {
            ChargeStatus::Uncertain
        }
    }

    fn allocate_reset_number(&self) -> u64 {
        self.file.allocate_serial().wrapping_add(1)
    }

    fn count_permits(&self, key: KeyHash) -> Result<u64, CounterError> {
        self.get_leases()?
            .get_permit_count(key.fingerprint() ^ self.home_salt)
    }

    fn acquire_permit(
        &self,
        key: KeyHash,
        max_permits: u64,
    ) -> Result<Option<Lease>, CounterError> {
        self.get_leases()?.acquire_permit(
            key.fingerprint() ^ self.home_salt,
            max_permits,
            self.rule.period,
        )
    }

    fn run_maintenance(&self, _: u64) {}
}
