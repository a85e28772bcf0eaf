//! A store's limits by name, so that a node has one share of each limit however many limiters refer
//! to it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use super::state::FallbackState;
use crate::Rule;
use crate::clock::Clock;
use crate::memory::{Live, pin};
use crate::rule::CounterKind;
use crate::sync::lock;

/// A limit's fallback state, through its changes of rules.
pub(in crate::redis) type LiveState = Arc<Live<FallbackState>>;

/// The maximum number of lists of plans that one name keeps a state for.
const MAX_VARIANTS: usize = 16;

/// For each name, a state for each list of plans that it has been made with, from the oldest.
#[derive(Default)]
pub(in crate::redis) struct Cache(Mutex<HashMap<String, Vec<LiveState>>>);

impl Cache {
    /// Returns the state of the limit `name` with those `plans`. `max_keys` is only for a new one.
    pub(in crate::redis) fn get_or_create(
        &self,
        name: &str,
        plans: &[Vec<Rule>],
        clock: &Clock,
        max_keys: usize,
    ) -> LiveState {
        let mut by_name = lock(&self.0);
        let pin = pin();
        let mut old_variants = by_name.get(name).into_iter().flatten();
        if let Some(live) = old_variants.find(|old| old.get(&pin).has_plans(plans)) {
            return live.clone();
        }
        let is_needed = |old: &LiveState| {
            Arc::strong_count(old) > 1 || old.get(&pin).tables.has_unsynced_usage()
        };
        purge_if_full(&mut by_name, |variants| variants.iter().any(is_needed));
        let variants = by_name.entry(name.into()).or_default();
        // Redis carries usage over to the period that was loaded last, so going back to an earlier
        // one must be a new load.
        variants.retain(|old| !changes_period(old.get(&pin), plans));
        if variants.len() == MAX_VARIANTS {
            variants.remove(0);
        }
        let live = Arc::new(Live::new(FallbackState::new(None, plans, clock, max_keys)));
        variants.push(live.clone());
        live
    }

    /// Removes the limit `name`, whose tables a reload has taken over.
    pub(in crate::redis) fn remove(&self, name: &str) {
        lock(&self.0).remove(name);
    }
}

/// Returns whether `plans` and those of `old` have rules of one algorithm and of different
/// counters.
fn changes_period(old: &FallbackState, plans: &[Vec<Rule>]) -> bool {
    let old_kinds: HashSet<_> = old
        .plans
        .iter()
        .flat_map(|plan| &plan.rules)
        .map(|rule| rule.get_counter_kind())
        .collect();
    let new_kinds: HashSet<_> = plans
        .iter()
        .flatten()
        .map(|rule| rule.get_counter_kind())
        .collect();
    let has_algorithm = |kinds: &HashSet<CounterKind>, kind| {
        kinds.iter().any(|other| other.has_same_algorithm(kind))
    };
    old_kinds
        .symmetric_difference(&new_kinds)
        .any(|&kind| has_algorithm(&old_kinds, kind) && has_algorithm(&new_kinds, kind))
}

/// If `map` would grow on its next insert, removes the values that fail `is_needed`. This costs
/// amortized constant time for each insert.
pub(in crate::redis) fn purge_if_full<K: Eq + Hash, V>(
    map: &mut HashMap<K, V>,
    is_needed: impl Fn(&V) -> bool,
) {
    if map.len() == map.capacity() {
        map.retain(|_, value| is_needed(value));
        map.reserve(map.len());
    }
}
