//! Exposes a host file to the models. The shipped crate has one only by way of a named limit.

use std::time::Duration;

use super::counter::HostCounter;
use super::file::HostFile;
use super::layout::Layout;
use super::limit::{Host, HostLimit};
use super::map::{Entry, Record};
use super::memory::Memory;
use crate::clock::{Clock, to_nanos};
use crate::engine::fast::AnyClock;
use crate::engine::{self, Admission, CounterList, UndoToken};
use crate::key::KeyHash;
use crate::memory::pin;
use crate::{Decision, Key, ManualClock, Operation, Rule};

/// One process's load of a limit.
pub struct Process {
    host: Host,
    limit: HostLimit,
    plans: Vec<CounterList<HostCounter>>,
}

/// A reservation under a process's default plan.
pub struct HostReservation {
    key: KeyHash,
    undo: UndoToken,
}

impl Process {
    /// Returns the first process on a new file. With a `max_keys` of 3, the file has two slots, and
    /// each key may be in either.
    pub fn new(plans: &[&str], max_keys: usize, clock: &ManualClock) -> Self {
        let memory = Memory::zeroed(Layout::new(max_keys).get_cell_count());
        let file = HostFile::new(memory, max_keys, (0, 0), Clock::manual(clock), 0);
        Self::load(file, &HostLimit::default(), plans)
    }

    /// Returns another process on the same file.
    pub fn start_another(&self, plans: &[&str]) -> Self {
        Self::load(self.map_file(), &HostLimit::default(), plans)
    }

    /// Returns this process after a reload. `self` represents one that has not reloaded yet.
    pub fn reload(&self, plans: &[&str]) -> Self {
        Self::load(self.map_file(), &self.limit, plans)
    }

    fn map_file(&self) -> HostFile {
        self.open_file(self.host.get_file().memory.clone())
    }

    fn open_file(&self, memory: Memory) -> HostFile {
        let file = self.host.get_file();
        let opened = HostFile::new(memory, file.max_keys, (0, 0), file.clock.clone(), 0);
        HostFile {
            has_real_clock: file.has_real_clock,
            ..opened
        }
    }

    /// [`new`](Self::new) for a file whose fixed windows follow its skew.
    pub fn with_skew(plans: &[&str], max_keys: usize, clock: &ManualClock) -> Self {
        let memory = Memory::zeroed(Layout::new(max_keys).get_cell_count());
        let file = HostFile::new(memory, max_keys, (0, 0), Clock::manual(clock), 0);
        Self::load(
            HostFile {
                has_real_clock: true,
                ..file
            },
            &HostLimit::default(),
            plans,
        )
    }

    /// `read_skew` returns how far the wall clock is ahead of the file's time.
    pub fn correct_skew(&self, read_skew: impl Fn() -> Duration) {
        let file = self.host.get_file();
        file.store_skew(|| file.now() + to_nanos(read_skew()));
    }

    /// Returns a process on a copy of the file, as after that has been deleted and restored.
    pub fn start_on_copy(&self, plans: &[&str]) -> Self {
        let file = self.host.get_file();
        let copy = self.open_file(Memory::map_anonymous(file.memory.len()));
        file.copy_to(&copy);
        Self::load(copy, &HostLimit::default(), plans)
    }

    /// Stores `word` as the record of a name, as a process does that finds no slot for the name's
    /// first key.
    pub fn write_under_second_key(&self, name_key: u64, word: u64) {
        let file = self.host.get_file();
        let record = Record {
            label: 0,
            first: word,
            rest: &[],
            expires_at: 0,
        };
        file.update_catalog_record(
            file.get_name_map(),
            file.hash_to_map_key(Key::Integer(name_key)),
            |_| Some(record),
        )
        .ok()
        .unwrap();
    }

    /// Claims a slot for a name's first key and stores no record, as a process does that is killed
    /// in between.
    pub fn abandon_insert(&self, name_key: u64) {
        let file = self.host.get_file();
        file.get_name_map()
            .begin_insert(name_key, file.now(), |_, _, _| false);
    }

    /// Adds one to the word of a name's record, and returns the word that is then read.
    pub fn increment_name_record(&self, name_key: u64) -> Option<u64> {
        let file = self.host.get_file();
        let increment = |entry: Entry<'_>| {
            let first = entry.get_label_and_word().map_or(0, |(_, word)| word) + 1;
            Some(Record {
                label: 0,
                first,
                rest: &[],
                expires_at: 0,
            })
        };
        file.update_named_record(file.get_name_map(), name_key, increment)
            .ok()?;
        Some(file.read_named_record(file.get_name_map(), name_key)?.1)
    }

    fn load(file: HostFile, old: &HostLimit, plans: &[&str]) -> Self {
        let rules: Vec<_> = plans
            .iter()
            .map(|text| Rule::parse_list(text).unwrap())
            .collect();
        let host = Host::new(file);
        let (limit, plans) = host
            .load_limit("a", old, &rules)
            .ok()
            .expect("the rules fit");
        Self {
            host,
            limit,
            plans: plans.into_iter().map(CounterList::from_iter).collect(),
        }
    }

    fn hash_key(&self, key: u64) -> KeyHash {
        self.host.first_secret.hash_key(Key::Integer(key))
    }

    /// A permit that `operation` acquires is neither renewed nor released.
    pub fn run(&self, plan_index: usize, key: u64, operation: Operation) -> Decision {
        engine::run(&self.plans[plan_index], self.hash_key(key), operation).decision
    }

    /// Panics unless `cost` fits now.
    pub fn reserve(&self, key: u64, cost: u64) -> HostReservation {
        let key = self.hash_key(key);
        let max_wait = Duration::ZERO;
        let Admission { decision, undo, .. } =
            engine::run(&self.plans[0], key, Operation::Reserve { cost, max_wait });
        assert!(decision.is_allowed(), "{decision:?}");
        HostReservation { key, undo }
    }

    pub fn cancel(&self, HostReservation { key, mut undo }: HostReservation) {
        let counters = &self.plans[0];
        let amount = undo.cost;
        if !engine::try_settle(counters, key, &mut undo, amount, AnyClock(&pin())) {
            engine::settle(counters, key, &undo, amount);
        }
    }
}
