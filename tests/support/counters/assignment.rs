//! The counters of a limit's plans, and the predecessors that each starts from.

use std::collections::{BTreeMap, BTreeSet};

use super::fraction::Fraction;
use super::rule::{CounterId, Plan};

#[derive(Clone, Debug, Default)]
pub struct Assignment {
    /// Each counter in use, with its predecessors, the most recent first.
    predecessors: BTreeMap<CounterId, Vec<CounterId>>,
    removed: BTreeSet<CounterId>,
    /// The counters that have ever had a predecessor, or been one.
    successions: BTreeSet<CounterId>,
    in_flight: Presence,
    lockout: Presence,
}

/// Whether any plan has, or has had, a rule of one algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Presence {
    #[default]
    NotYetUsed,
    InUse,
    Removed,
}

impl Presence {
    /// Returns the presence after a reload in which the rule `is_used` or not, or `None` if a
    /// removed rule is added again.
    fn reload(self, is_used: bool) -> Option<Self> {
        match (self, is_used) {
            (Self::Removed, true) => None,
            (_, true) => Some(Self::InUse),
            (Self::NotYetUsed, false) => Some(Self::NotYetUsed),
            (_, false) => Some(Self::Removed),
        }
    }
}

impl Assignment {
    /// Returns the assignment after a reload to `plans`. Returns `None` if the result is not
    /// specified: a removed counter is added again, or the choice of a predecessor depends on the
    /// order of the plans.
    pub fn reload(&self, plans: &[&Plan]) -> Option<Self> {
        let used: BTreeSet<_> = plans
            .iter()
            .flat_map(|plan| plan.get_counter_ids())
            .collect();
        if !used.is_disjoint(&self.removed) {
            return None;
        }
        let mut next = self.clone();
        next.in_flight = self
            .in_flight
            .reload(plans.iter().any(|plan| plan.max_in_flight.is_some()))?;
        next.lockout = self
            .lockout
            .reload(plans.iter().any(|plan| plan.lockout_duration.is_some()))?;

        let previous: BTreeSet<_> = self.predecessors.keys().copied().collect();
        let mut pairs_by_algorithm = BTreeMap::<_, Vec<_>>::new();
        for &added in used.difference(&previous) {
            next.predecessors.insert(added, Vec::new());
            for &removed in previous.difference(&used) {
                if added.algorithm.get_name() == removed.algorithm.get_name() {
                    let pairs = pairs_by_algorithm
                        .entry(added.algorithm.get_name())
                        .or_default();
                    pairs.push((get_distance(added, removed), added, removed));
                }
            }
        }
        for mut pairs in pairs_by_algorithm.into_values() {
            pairs.sort();
            let (distance, added, removed) = pairs[0];
            for &(other_distance, other_added, other_removed) in &pairs[1..] {
                if other_distance == distance || (other_added != added && other_removed != removed)
                {
                    return None;
                }
            }
            next.successions.extend([added, removed]);
            next.predecessors.insert(
                added,
                [&[removed], &self.predecessors[&removed][..]].concat(),
            );
        }
        for removed in previous.difference(&used) {
            next.predecessors.remove(removed);
            next.removed.insert(*removed);
        }
        Some(next)
    }

    pub(super) fn get_predecessors(&self, id: CounterId) -> &[CounterId] {
        self.predecessors.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Returns whether `plan` would add a removed counter again, whose result is not specified.
    pub fn has_removed_counter(&self, plan: &Plan) -> bool {
        plan.get_counter_ids()
            .iter()
            .any(|id| self.removed.contains(id))
    }

    /// Returns whether the results of calls under the custom rules of `plan` are specified. They
    /// are not if one of its counters starts from another, or another starts from it.
    pub fn is_specified_for(&self, plan: &Plan) -> bool {
        let is_in_succession = |id: &CounterId| self.successions.contains(id);
        !plan.get_counter_ids().iter().any(is_in_succession)
            && (plan.max_in_flight.is_none() || self.in_flight != Presence::Removed)
            && (plan.lockout_duration.is_none() || self.lockout != Presence::Removed)
    }
}

/// Returns the ratio of the periods, and the difference of the ranks.
fn get_distance(first: CounterId, second: CounterId) -> (Fraction, usize) {
    let ratio = Fraction::new(
        first.period.max(second.period),
        first.period.min(second.period),
    );
    (ratio, first.rank.abs_diff(second.rank))
}
