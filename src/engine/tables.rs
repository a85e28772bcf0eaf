//! The tables of one limit's counters in this process, from one reload to the next.

use std::collections::HashMap;
use std::sync::Arc;

use super::CounterList;
use crate::Rule;
use crate::append_map::AppendMap;
use crate::clock::Clock;
use crate::rule::{CounterKey, CounterSet, get_counter_keys};
use crate::store::table::{PlanRule, Table, TableCounter, WordMap};
use crate::store::{Counter, FastCounter};
use crate::sync::Relaxed;
use crate::sync::hint::{AtomicBool, AtomicUsize};

/// One plan's rule on one of its limit's tables.
pub(crate) type PlanCounter = TableCounter<PlanRule>;

/// A counter's table, with one of the rules that use it or last did.
#[derive(Clone)]
struct CounterTable {
    counter: PlanCounter,
    /// How long after its last call a key has nothing in use under any of those rules, or longer.
    retention_nanos: u64,
    /// For a counter that no plan uses: when its keys are all idle. Until then, a reload can
    /// restore the counter.
    expires_at: Option<u64>,
}

/// The table of a counter that custom rules use. A plan may use it too.
struct CustomTable {
    key: CounterKey,
    counter: PlanCounter,
    /// Whether custom rules have been bound to the table since the last reload. Binding and
    /// reloading are ordered by their callers' locks, so relaxed is enough.
    is_bound: AtomicBool,
}

/// One table for each counter of a limit. The set stores nothing per rule, however many different
/// rules the plans have.
#[derive(Default)]
pub(crate) struct TableSet {
    counters: CounterSet,
    indexes: HashMap<CounterKey, usize>,
    tables: Vec<CounterTable>,
    custom_tables: AppendMap<CustomTable>,
    /// The table that the next maintenance step is for. The index is a hint, so relaxed is enough.
    maintenance_cursor: AtomicUsize,
}

impl TableSet {
    /// Returns the tables for `plans`, whose first is the default plan. A counter keeps its table,
    /// and a new one takes over that of its predecessor, so a call that is still on the old plans
    /// counts. `permit_table` serves any in-flight rule.
    pub(crate) fn reload(
        &self,
        plans: &[Vec<Rule>],
        clock: &Clock,
        max_keys: usize,
        permit_table: impl Fn(Rule) -> Option<Arc<Table>>,
    ) -> Self {
        let now = clock.now();
        let mut next = Self::default();
        for custom in self.custom_tables.iter() {
            let table = &custom.counter.0.table;
            if custom.is_bound.load(Relaxed) || table.len() > 0 {
                table.set_max_keys(max_keys);
                let rule = custom.counter.get_rule();
                // An in-flight rule that is given its table gets it again when it is bound.
                if !rule.is_in_flight() || permit_table(rule).is_none() {
                    next.insert_custom_table(custom.key, custom.counter.clone());
                }
            }
        }
        next.counters = self
            .counters
            .reload_beside_custom_rules(plans, now, |key| next.find_custom_table(key).is_some());
        let mut rules_by_counter: HashMap<CounterKey, Vec<Rule>> = HashMap::new();
        for rules in plans {
            for (&rule, key) in rules.iter().zip(get_counter_keys(rules)) {
                rules_by_counter.entry(key).or_default().push(rule);
            }
        }

        let mut unused = self.indexes.clone();
        for counter in next.counters.iter() {
            let key = counter.key;
            let rules = &rules_by_counter[&key];
            let predecessor = counter.predecessors.first().filter(|_| {
                self.counters.get(key).is_none() && self.find_custom_table(key).is_none()
            });
            let old_index = unused.remove(&key).or_else(|| unused.remove(predecessor?));
            let old_counter = match self.find_custom_table(key) {
                Some(custom) => Some(&custom.counter),
                None => old_index.map(|index| &self.tables[index].counter),
            };
            let old_table = old_counter.map(|counter| counter.0.table.clone());
            let given_table = rules[0]
                .is_in_flight()
                .then(|| permit_table(rules[0]))
                .flatten();
            let table = given_table
                .or(old_table)
                .unwrap_or_else(|| Table::new_shared(rules[0], clock, max_keys));
            table.set_max_keys(max_keys);
            table.set_shared_rules(rules);
            next.indexes.insert(key, next.tables.len());
            next.tables.push(CounterTable {
                counter: PlanCounter::for_plan(table, rules[0], false),
                retention_nanos: rules
                    .iter()
                    .map(|rule| rule.get_retention_nanos())
                    .max()
                    .unwrap_or(0),
                expires_at: None,
            });
        }
        for (key, index) in unused {
            let mut removed = self.tables[index].clone();
            let expires_at = *removed
                .expires_at
                .get_or_insert(now.saturating_add(removed.retention_nanos));
            if now < expires_at && removed.counter.0.table.len() > 0 {
                next.indexes.insert(key, next.tables.len());
                next.tables.push(removed);
            }
        }
        next
    }

    /// Returns the counters of a plan with those `rules`, each of which has a counter in this set.
    pub(crate) fn bind_plan(
        &self,
        rules: &[Rule],
        is_default_plan: bool,
    ) -> CounterList<PlanCounter> {
        let bind = |(&rule, key): (&Rule, CounterKey)| {
            let table = self.tables[self.indexes[&key]].counter.0.table.clone();
            PlanCounter::for_plan(table, rule, is_default_plan)
        };
        rules
            .iter()
            .zip(get_counter_keys(rules))
            .map(bind)
            .collect()
    }

    fn find_custom_table(&self, key: CounterKey) -> Option<&CustomTable> {
        self.custom_tables
            .find(key.get_hash(), |custom| custom.key == key)
    }

    fn insert_custom_table(&self, key: CounterKey, counter: PlanCounter) -> &CustomTable {
        let custom = CustomTable {
            key,
            counter,
            is_bound: false.into(),
        };
        self.custom_tables
            .get_or_insert(key.get_hash(), |custom| custom.key == key, custom)
    }

    /// Returns the counters of custom `rules`. For a counter that this set lacks, it adds the table
    /// that `create_table` returns for the rule.
    pub(crate) fn bind_custom_plan(
        &self,
        rules: &[Rule],
        create_table: impl Fn(Rule) -> Arc<Table>,
    ) -> CounterList<PlanCounter> {
        let bind = |(&rule, key): (&Rule, CounterKey)| {
            let custom = self.find_custom_table(key).unwrap_or_else(|| {
                let table = match self.indexes.get(&key) {
                    Some(&index) => self.tables[index].counter.0.table.clone(),
                    None => create_table(rule),
                };
                self.insert_custom_table(key, PlanCounter::for_plan(table, rule, false))
            });
            if !custom.is_bound.load(Relaxed) {
                custom.is_bound.store(true, Relaxed);
            }
            custom.counter.with_rule(rule)
        };
        rules
            .iter()
            .zip(get_counter_keys(rules))
            .map(bind)
            .collect()
    }

    pub(crate) fn has_custom_tables(&self) -> bool {
        !self.custom_tables.is_empty()
    }

    /// Returns the counters of the plans that this set was loaded with.
    pub(crate) fn get_counter_set(&self) -> &CounterSet {
        &self.counters
    }

    /// Returns a counter on each table, those that no plan uses any more included.
    pub(crate) fn iter_counters(&self) -> impl Iterator<Item = &PlanCounter> + Clone {
        let custom_counters = self
            .custom_tables
            .iter()
            .filter(|custom| !self.indexes.contains_key(&custom.key))
            .map(|custom| &custom.counter);
        self.tables
            .iter()
            .map(|table| &table.counter)
            .chain(custom_counters)
    }

    /// Does a step of maintenance on the next table, so that those which get no calls free their
    /// idle keys too.
    pub(crate) fn run_maintenance(&self) {
        if self.tables.len() <= 1 && !self.has_custom_tables() {
            return;
        }
        let cursor = self.maintenance_cursor.load(Relaxed);
        self.maintenance_cursor
            .store(cursor.wrapping_add(1), Relaxed);
        let table = cursor
            .checked_rem(self.tables.len())
            .map(|index| &self.tables[index]);
        let custom_tables = self.custom_tables.iter_path(cursor as u64);
        let custom_counters = custom_tables.map(|custom| &custom.counter);
        for counter in custom_counters.chain(table.map(|table| &table.counter)) {
            counter.run_maintenance(counter.get_clock().now());
        }
    }

    /// Returns the keys of the fullest table.
    pub(crate) fn get_key_count(&self) -> usize {
        self.iter_counters()
            .map(|counter| counter.0.table.len())
            .max()
            .unwrap_or(0)
    }

    pub(crate) fn get_memory_bytes(&self) -> usize {
        self.iter_counters()
            .map(|counter| size_of::<Table>() + counter.0.table.get_heap_bytes())
            .sum()
    }
}
