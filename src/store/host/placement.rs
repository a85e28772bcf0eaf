//! Which of a key's records holds a counter's state.
//!
//! A record is stored under the key's fingerprint XOR a *salt*, and its label says which rule it is
//! under. Format 1 gives a limit numbered *shared* salts for each algorithm, and several counters
//! may have one of those as their *home*. So a counter's state for a key is in one of these:
//!
//! | Salt | Holds the state |
//! |---|---|
//! | A shared one | Usually. A new state goes to the counter's home, where every release of this format looks for it |
//! | The counter's *private* one | If the home was in use by another counter of the key when the state was new, or only custom rules had the counter |
//! | The counter's *retired* one | For processes that still have the counter, after a newer one has started from it |
//!
//! **Invariant.** A state is charged at one address. A call that stores a state looks the address
//! up again afterwards, and rolls back its charge if the address has changed. If a race leaves
//! usage both at a shared salt and at the private one, the next call adds the private usage to the
//! other.
//!
//! The file's region of names has a record for each shared salt, with the period of the latest rule
//! that has it as its home. The region also has a record for each counter, with its home and its
//! *activation*: the serial number that was allocated when a process last began to use the counter.
//! A label does not distinguish two ranks of one kind, so those never have the same home, and keep
//! theirs in every process.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;

use arrayvec::ArrayString;

use super::file::HostFile;
use super::map::{Entry, Map, Record};
use crate::rule::{
    ActiveCounter, CounterKey, CounterKind, CounterSet, MAX_RULES, get_counter_keys,
};
use crate::store::CounterError;
use crate::{Key, Rule};

/// A home with a higher index is a damaged record.
const MAX_SHARED_SALTS: u64 = 256;
/// A counter's record has its home in these low bits, and its activation above them.
const HOME_BITS: u32 = 9;
const HOME_MASK: u64 = (1 << HOME_BITS) - 1;

/// The salts of one counter, and the predecessors from which it may inherit a state.
#[derive(Clone)]
pub(super) struct Placement {
    pub(super) counter: ActiveCounter,
    /// The hash of the limit's name.
    limit_hash: u64,
    pub(super) home_salt: u64,
    /// The limit's other shared salts of this algorithm, at which a state of this counter may be.
    other_salts: Vec<u64>,
    /// Each of the counter's predecessors, with the salts at which a state of that may be.
    predecessor_salts: Vec<(CounterKey, Vec<u64>)>,
    pub(super) private_salt: u64,
    pub(super) retired_salt: u64,
    /// Whether another counter of the limit has the same home.
    pub(super) shares_home: bool,
    /// The salt of the overflow buckets: the home salt, or the private salt if an earlier counter
    /// has the same home.
    pub(super) overflow_salt: u64,
    /// Every kind of counter that the limit has had in this process.
    known_kinds: Arc<HashSet<CounterKind>>,
    /// What the last [reset of the whole limit](super::limit_reset) has XORed into the salts.
    reset_salt: u64,
}

/// The counter kind and the usage of a record that is in use.
#[derive(Clone, Copy)]
pub(super) struct Occupant {
    pub(super) kind: CounterKind,
    pub(super) usage: u64,
}

/// Where a key's state under a counter is loaded from, and where it is stored once it is under the
/// counter's rule.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Address {
    /// The state is at this salt, and may be empty.
    Own(u64),
    /// The usage is split between this shared salt and the private salt.
    Split(u64),
    /// The state must be migrated from that of the counter `key` at `source_salt`, and stored at
    /// `salt`.
    Predecessor {
        key: CounterKey,
        source_salt: u64,
        salt: u64,
    },
}

impl Placement {
    /// Returns where a key's state is. `get_occupant` reads the key's record at a salt.
    pub(super) fn find_address(
        &self,
        file: &HostFile,
        mut get_occupant: impl FnMut(u64) -> Option<Occupant>,
    ) -> Address {
        let CounterKey { kind, rank } = self.counter.key;
        // The usage and the salt of this counter's state at a shared salt.
        let mut shared_state: Option<(u64, u64)> = None;
        let mut home_kind = None;
        let shared_home = Some(&self.home_salt).filter(|&&salt| self.is_shared(salt));
        for &salt in shared_home.into_iter().chain(&self.other_salts) {
            let Some(occupant) = get_occupant(salt) else {
                continue;
            };
            if salt == self.home_salt {
                home_kind = Some(occupant.kind);
            }
            if occupant.kind == kind {
                // A release that matched rules by plan may have left two states. The one with more
                // usage is the stricter.
                shared_state = shared_state.max(Some((occupant.usage, salt)));
            }
        }
        let private = get_occupant(self.private_salt);
        match (shared_state, private) {
            (Some((_, salt)), Some(Occupant { usage: 1.., .. })) => return Address::Split(salt),
            (Some((_, salt)), _) => return Address::Own(salt),
            (None, Some(_)) => return Address::Own(self.private_salt),
            (None, None) => {}
        }
        let free_salt = if home_kind.is_none() {
            self.home_salt
        } else {
            self.private_salt
        };
        for &(key, ref salts) in &self.predecessor_salts {
            let has_state = |&&salt: &&u64| {
                get_occupant(salt).is_some_and(|occupant| occupant.kind == key.kind)
            };
            if let Some(&source_salt) = salts.iter().find(has_state)
                && self.may_inherit_from(file, key)
            {
                let is_in_place =
                    source_salt == self.home_salt || self.other_salts.contains(&source_salt);
                let salt = if is_in_place { source_salt } else { free_salt };
                return Address::Predecessor {
                    key,
                    source_salt,
                    salt,
                };
            }
        }
        // An earlier run of the program may have left a counter that this process has never had.
        if let Some(kind) = home_kind
            && self.counter.is_from_first_load
            && !self.known_kinds.contains(&kind)
            && self.may_inherit_from(file, CounterKey { kind, rank })
        {
            let key = CounterKey { kind, rank };
            let salt = self.home_salt;
            return Address::Predecessor {
                key,
                source_salt: salt,
                salt,
            };
        }
        Address::Own(if get_occupant(self.retired_salt).is_some() {
            self.retired_salt
        } else {
            free_salt
        })
    }

    /// Returns whether this counter may inherit a state of the counter `key`. A counter never
    /// inherits from one with a later activation, so two versions of the rules do not convert a
    /// state back and forth.
    fn may_inherit_from(&self, file: &HostFile, key: CounterKey) -> bool {
        key.kind.has_same_algorithm(self.counter.key.kind)
            && self.get_activation(file, key) <= self.get_activation(file, self.counter.key)
    }

    /// Returns whether another counter may store a state at `salt`. At any other salt, a state is
    /// this counter's regardless of its label.
    pub(super) fn is_shared(&self, salt: u64) -> bool {
        salt != self.private_salt && salt != self.retired_salt
    }

    fn get_activation(&self, file: &HostFile, key: CounterKey) -> u64 {
        let record = file.read_named_record(file.get_name_map(), self.get_salt(file, "home", key));
        record.map_or(0, |(_, word)| word >> HOME_BITS)
    }

    /// Returns the retired salt of another of the limit's counters, `key`.
    pub(super) fn get_retired_salt(&self, file: &HostFile, key: CounterKey) -> u64 {
        self.get_salt(file, "retired", key) ^ self.reset_salt
    }

    /// Returns this placement with the salts that follow from the limit's `reset_salt`.
    pub(super) fn after_reset(self: Arc<Self>, reset_salt: u64) -> Arc<Self> {
        if self.counter.key.kind.to_rule().is_in_flight() {
            return self;
        }
        let mut placement = Arc::unwrap_or_clone(self);
        let predecessors = placement.predecessor_salts.iter_mut();
        let salts = predecessors
            .flat_map(|(_, salts)| salts)
            .chain(&mut placement.other_salts)
            .chain([
                &mut placement.home_salt,
                &mut placement.private_salt,
                &mut placement.retired_salt,
                &mut placement.overflow_salt,
            ]);
        for salt in salts {
            *salt ^= reset_salt;
        }
        Arc::new(Self {
            reset_salt,
            ..placement
        })
    }

    fn get_salt(&self, file: &HostFile, purpose: &str, key: CounterKey) -> u64 {
        file.get_counter_salt(self.limit_hash, purpose, key)
    }
}

/// The shared salts of one of a limit's algorithms, while homes are being assigned.
#[derive(Default)]
struct SharedSalts {
    /// The period of each, as in the file or as it has been assigned since.
    periods: Vec<u64>,
    /// For each, the counters whose home it is, in order.
    counters_by_home: Vec<Vec<CounterKey>>,
}

/// Returns the counters of the kind of `key` that have another rank.
fn iter_other_ranks(key: CounterKey) -> impl Iterator<Item = CounterKey> {
    (0..MAX_RULES as u8)
        .filter(move |&rank| rank != key.rank)
        .map(move |rank| CounterKey { rank, ..key })
}

impl SharedSalts {
    /// Gives a home to each of one plan's `counters` that has none. The counters are of one
    /// algorithm, and in order of period and rank. `read_home` returns a counter's home in the
    /// file.
    fn assign_homes(
        &mut self,
        counters: &[CounterKey],
        homes: &mut HashMap<CounterKey, usize>,
        read_home: impl Fn(CounterKey) -> Option<usize>,
    ) {
        let template = counters[0].kind.to_rule();
        let with_period = |period: u64| Rule {
            period: period.max(1),
            ..template
        };
        let old: Vec<_> = self.periods.iter().copied().map(with_period).collect();
        let new: Vec<_> = counters
            .iter()
            .map(|key| with_period(key.kind.to_rule().period))
            .collect();
        let is_taken = |homes: &HashMap<_, _>, index| {
            counters.iter().any(|key| homes.get(key) == Some(&index))
        };
        for &key in counters {
            let Some(index) = read_home(key).filter(|_| !homes.contains_key(&key)) else {
                continue;
            };
            // Two counters of one plan would contend for their home on every key. One with no other
            // rank can move.
            if !is_taken(homes, index)
                || iter_other_ranks(key).any(|other| read_home(other).is_some())
            {
                self.assign_home(key, index, homes);
            }
        }
        for (&key, nearest) in counters.iter().zip(Rule::find_predecessors(&old, &new)) {
            if homes.contains_key(&key) {
                continue;
            }
            let can_share = |&index: &usize| {
                !is_taken(homes, index)
                    && iter_other_ranks(key).all(|other| read_home(other) != Some(index))
            };
            let index = nearest.filter(can_share).unwrap_or(self.periods.len());
            self.assign_home(key, index, homes);
        }
    }

    fn assign_home(
        &mut self,
        key: CounterKey,
        index: usize,
        homes: &mut HashMap<CounterKey, usize>,
    ) {
        let period = key.kind.to_rule().period;
        // Another process may have written its homes and not yet their periods.
        if index >= self.periods.len() {
            self.periods.resize(index + 1, period);
            self.counters_by_home.resize_with(index + 1, Vec::new);
        }
        if self.counters_by_home[index].is_empty() {
            self.periods[index] = period;
        }
        self.counters_by_home[index].push(key);
        homes.insert(key, index);
    }
}

impl HostFile {
    pub(super) fn get_name_map(&self) -> Map<'_> {
        self.get_map(&self.layout.names, &self.layout.catalog_bodies)
    }

    /// Returns the shared salt with that `index` for the `algorithm` of the limit `name`.
    pub(super) fn get_shared_salt(&self, name: &str, algorithm: &str, index: usize) -> u64 {
        self.hash_to_map_key(Key::Bytes(
            format!("{index} {algorithm} of {name}").as_bytes(),
        ))
    }

    /// Returns the salt for `purpose` of the counter `key` in the limit with `limit_hash`. Does not
    /// allocate.
    fn get_counter_salt(&self, limit_hash: u64, purpose: &str, key: CounterKey) -> u64 {
        let mut text = ArrayString::<256>::new();
        // The catalog has accepted a longer text for this kind of rule, so this one fits.
        let _ = write!(
            text,
            "{purpose} {limit_hash:x} {} {}",
            key.rank,
            key.kind.to_rule()
        );
        self.hash_to_map_key(Key::Bytes(text.as_bytes()))
    }

    /// Replaces the word of the record with `key` in the names region with the result of `update`,
    /// unless the file is open for inspection. A missing record's word is 0.
    fn update_name_record(
        &self,
        key: u64,
        update: impl Fn(u64) -> u64,
    ) -> Result<(), CounterError> {
        let change = |entry: Entry<'_>| {
            let first =
                update(entry.get_label_and_word().map_or(0, |(_, word)| word)) & u64::MAX >> 1;
            let record = Record {
                label: 0,
                first,
                rest: &[],
                expires_at: 0,
            };
            (entry.get_label_and_word() != Some((0, first)) && !self.is_inspection)
                .then_some(record)
        };
        self.update_named_record(self.get_name_map(), key, change)
            .map(drop)
    }

    /// Returns the placement of each of the `counters` of the limit `name`, and records them in the
    /// file. `plans` has its default plan first. `old_counters` are those that this process had
    /// before.
    pub(super) fn assign_placements(
        &self,
        name: &str,
        plans: &[Vec<Rule>],
        counters: &CounterSet,
        old_counters: &CounterSet,
        known_kinds: &Arc<HashSet<CounterKind>>,
    ) -> Result<HashMap<CounterKey, Arc<Placement>>, CounterError> {
        let get_algorithm = |key: &CounterKey| key.kind.to_rule().algorithm.name();
        let limit_hash = self.hash_to_map_key(Key::Bytes(name.as_bytes()));
        let get_home_record_key = |key| self.get_counter_salt(limit_hash, "home", key);
        let read_home = |key| self.read_home(limit_hash, key);
        let mut salts_by_algorithm = HashMap::new();
        let mut homes = HashMap::new();
        for rules in plans {
            let mut keys = get_counter_keys(rules);
            keys.sort_by_key(|key| (get_algorithm(key), key.kind.to_rule().period, key.rank));
            for group in keys.chunk_by(|first, second| first.kind.has_same_algorithm(second.kind)) {
                let algorithm = get_algorithm(&group[0]);
                let salts = salts_by_algorithm
                    .entry(algorithm)
                    .or_insert_with(|| self.read_shared_salts(name, algorithm));
                salts.assign_homes(group, &mut homes, read_home);
            }
        }

        // The homes are written before the periods, from which another process would derive other
        // homes.
        for counter in counters
            .iter()
            .filter(|counter| counter.key.kind.to_rule().is_rate())
        {
            let home = (homes[&counter.key] as u64).min(HOME_MASK);
            self.update_name_record(get_home_record_key(counter.key), |word| {
                word & !HOME_MASK | home
            })?;
        }

        let find_home = |key| homes.get(&key).copied().or_else(|| read_home(key));
        // A release that matched rules by plan may have left a state at any salt. Such a state is
        // attributed to the lowest rank.
        let list_other_salts = |key: CounterKey| -> Vec<u64> {
            let algorithm = get_algorithm(&key);
            let rank_homes: Vec<_> = iter_other_ranks(key)
                .chain([key])
                .filter_map(find_home)
                .collect();
            let salt_count = if key.rank == 0 {
                salts_by_algorithm[algorithm].periods.len()
            } else {
                0
            };
            let indexes = (0..salt_count).filter(|index| !rank_homes.contains(index));
            indexes
                .map(|index| self.get_shared_salt(name, algorithm, index))
                .collect()
        };
        let list_all_salts = |&key: &CounterKey| {
            let home_salt =
                find_home(key).map(|index| self.get_shared_salt(name, get_algorithm(&key), index));
            let private_salt = self.get_counter_salt(limit_hash, "private", key);
            (
                key,
                home_salt
                    .into_iter()
                    .chain(list_other_salts(key))
                    .chain([private_salt])
                    .collect(),
            )
        };
        let mut placements = HashMap::new();
        for counter in counters.iter() {
            let key = counter.key;
            let algorithm = get_algorithm(&key);
            let salts: &SharedSalts = &salts_by_algorithm[algorithm];
            let home = homes[&key];
            let home_salt = self.get_shared_salt(name, algorithm, home);
            let private_salt = self.get_counter_salt(limit_hash, "private", key);
            let is_first_at_home = salts.counters_by_home[home][0] == key;
            if is_first_at_home {
                self.update_name_record(home_salt, |_| salts.periods[home])?;
            }
            if old_counters.get(key).is_none() && key.kind.to_rule().is_rate() {
                let activation = self.allocate_serial() + 1;
                self.update_name_record(get_home_record_key(key), |word| {
                    activation << HOME_BITS | word & HOME_MASK
                })?;
            }
            let placement = Placement {
                counter: counter.clone(),
                limit_hash,
                home_salt,
                other_salts: list_other_salts(key),
                predecessor_salts: counter.predecessors.iter().map(list_all_salts).collect(),
                private_salt,
                retired_salt: self.get_counter_salt(limit_hash, "retired", key),
                shares_home: salts.counters_by_home[home].len() > 1,
                overflow_salt: if is_first_at_home {
                    home_salt
                } else {
                    private_salt
                },
                known_kinds: known_kinds.clone(),
                reset_salt: 0,
            };
            placements.insert(key, Arc::new(placement));
        }
        Ok(placements)
    }

    /// Returns the placement of the counter `key` of the limit `name`, which only custom rules use.
    /// A rate rule's home is its private salt, so the file records nothing about it, and no counter
    /// of a rules file starts from it.
    pub(super) fn create_custom_placement(
        &self,
        name: &str,
        key: CounterKey,
    ) -> Result<Arc<Placement>, CounterError> {
        let rule = key.kind.to_rule();
        if !rule.is_rate() {
            let plans = [vec![rule]];
            let counters = CounterSet::default().reload(&plans, self.now());
            let placements =
                self.assign_placements(name, &plans, &counters, &counters, &Arc::default())?;
            return Ok(placements[&key].clone());
        }
        let limit_hash = self.hash_to_map_key(Key::Bytes(name.as_bytes()));
        let get_salt = |purpose| self.get_counter_salt(limit_hash, purpose, key);
        // An earlier rules file may have given the counter a shared home.
        let old_home_salt = self
            .read_home(limit_hash, key)
            .map(|index| self.get_shared_salt(name, rule.algorithm.name(), index));
        let private_salt = get_salt("private");
        Ok(Arc::new(Placement {
            counter: ActiveCounter::for_custom_rules(key),
            limit_hash,
            home_salt: private_salt,
            other_salts: Vec::from_iter(old_home_salt),
            predecessor_salts: Vec::new(),
            private_salt,
            retired_salt: get_salt("retired"),
            shares_home: false,
            overflow_salt: private_salt,
            known_kinds: Arc::default(),
            reset_salt: 0,
        }))
    }

    /// Returns the placement of the pauses of the limit with `limit_hash`, which are stored under the
    /// lock-out `rule`.
    pub(super) fn create_pause_placement(&self, limit_hash: u64, rule: Rule) -> Arc<Placement> {
        let key = get_counter_keys(&[rule])[0];
        let salt = self.get_counter_salt(limit_hash, "pause", key);
        Arc::new(Placement {
            counter: ActiveCounter::for_custom_rules(key),
            limit_hash,
            home_salt: salt,
            other_salts: Vec::new(),
            predecessor_salts: Vec::new(),
            private_salt: salt,
            retired_salt: salt,
            shares_home: false,
            overflow_salt: salt,
            known_kinds: Arc::default(),
            reset_salt: 0,
        })
    }

    /// Returns the index of the home that the file records for the counter `key` of the limit with
    /// `limit_hash`.
    fn read_home(&self, limit_hash: u64, key: CounterKey) -> Option<usize> {
        let record_key = self.get_counter_salt(limit_hash, "home", key);
        let (_, word) = self.read_named_record(self.get_name_map(), record_key)?;
        let index = word & HOME_MASK;
        (index < MAX_SHARED_SALTS).then_some(index as usize)
    }

    fn read_shared_salts(&self, name: &str, algorithm: &str) -> SharedSalts {
        let read = |index| {
            self.read_named_record(
                self.get_name_map(),
                self.get_shared_salt(name, algorithm, index),
            )
        };
        let periods: Vec<_> = (0..).map_while(read).map(|(_, period)| period).collect();
        SharedSalts {
            counters_by_home: vec![Vec::new(); periods.len()],
            periods,
        }
    }
}
