//! Exposes to the models a limit with several plans. The shipped crate has those only by way of a
//! rules file.

use crate::clock::Clock;
use crate::engine::pause::{self, PauseTable};
use crate::engine::{self, CounterList, PlanCounter, TableSet};
use crate::key::Secret;
use crate::{Decision, Key, ManualClock, Operation, Rule};

const MAX_KEYS: usize = 100;

/// One load of a limit's plans.
pub struct Plans {
    tables: TableSet,
    plans: Vec<CounterList<PlanCounter>>,
    clock: Clock,
}

impl Plans {
    /// Each of `plans` is a list of rules. The first is the default plan.
    pub fn new(plans: &[&str], clock: &ManualClock) -> Self {
        Self {
            tables: TableSet::default(),
            plans: Vec::new(),
            clock: Clock::manual(clock),
        }
        .reload(plans)
    }

    /// Returns the next load. Calls may still use this one.
    pub fn reload(&self, plans: &[&str]) -> Self {
        let rules: Vec<_> = plans
            .iter()
            .map(|text| Rule::parse_list(text).unwrap())
            .collect();
        let tables = self.tables.reload(&rules, &self.clock, MAX_KEYS, |_| None);
        let plans = rules.iter().enumerate();
        let plans = plans
            .map(|(index, rules)| tables.bind_plan(rules, index == 0))
            .collect();
        Self {
            tables,
            plans,
            clock: self.clock.clone(),
        }
    }

    pub fn run(&self, plan_index: usize, key: u64, operation: Operation) -> Decision {
        let key = Secret::get_global().hash_key(Key::Integer(key));
        engine::run(&self.plans[plan_index], key, operation).decision
    }

    pub fn get_key_count(&self) -> usize {
        self.tables.get_key_count()
    }
}

/// One key's pause.
pub struct Pause(PlanCounter);

impl Pause {
    pub fn new(clock: &ManualClock) -> Self {
        let table = PauseTable::default();
        Self(table.get_or_create(&Clock::manual(clock), MAX_KEYS).clone())
    }

    pub fn extend(&self, duration_nanos: u64) {
        let key = Secret::get_global().hash_key(Key::Integer(0));
        assert!(pause::extend_pause(&self.0, key, duration_nanos).is_allowed());
    }

    pub fn get_remaining_nanos(&self) -> u64 {
        pause::get_pause_nanos(&self.0, Secret::get_global().hash_key(Key::Integer(0)))
    }
}
