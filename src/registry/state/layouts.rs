//! Finds the counters that a reservation was charged to, after any change of plan or rules.
//!
//! A *layout* is a list of counters. Plans whose rules differ only in their numbers have the same
//! layout, and any of them can settle the others' reservations. So a reservation stores only its
//! layout's ID, and owns nothing.

use std::collections::{BTreeMap, HashMap};

use super::plan::Plan;
use crate::Rule;
use crate::rule::{CounterKey, get_counter_keys};

/// The layout of a plan that has no counters on this machine.
pub(crate) const NO_LAYOUT: u32 = 0;
/// Beyond this count, the oldest layouts that no plan uses are discarded, and their reservations
/// refund nothing.
const MAX_REMOVED_LAYOUTS: usize = 4096;

#[derive(Clone)]
struct Layout {
    /// One of the plans that have this layout, or last had it.
    plan: Plan,
    /// An upper bound on how long a reservation with this layout can refund tokens.
    retention_nanos: u64,
    /// For a layout that no plan uses: the time at which it can be discarded.
    expires_at: Option<u64>,
}

/// One limit's layouts, as of one load of its rules.
#[derive(Default)]
pub(crate) struct Layouts {
    by_id: BTreeMap<u32, Layout>,
    /// The layouts that a plan has now.
    active_ids: HashMap<Vec<CounterKey>, u32>,
    last_id: u32,
}

impl Layouts {
    /// Sets the `layout_id` of each of `plans`, which have those `rules`, and returns the layouts
    /// from now on. Unless `is_same_backend`, equal lists of counters are new layouts.
    pub(crate) fn reload(
        &self,
        plans: &mut [Plan],
        rules: &[Vec<Rule>],
        is_same_backend: bool,
        now: u64,
    ) -> Self {
        let mut next = Self {
            last_id: self.last_id,
            ..Self::default()
        };
        for (plan, rules) in plans
            .iter_mut()
            .zip(rules)
            .filter(|(plan, _)| plan.is_local())
        {
            debug_assert!(!rules.is_empty(), "a plan with counters has rules");
            let keys = Vec::from_iter(get_counter_keys(rules));
            let kept_id = self
                .active_ids
                .get(&keys)
                .copied()
                .filter(|_| is_same_backend);
            plan.layout_id = *next.active_ids.entry(keys).or_insert_with(|| {
                kept_id.unwrap_or_else(|| {
                    next.last_id += 1;
                    next.last_id
                })
            });
            let layout = next.by_id.entry(plan.layout_id).or_insert_with(|| Layout {
                plan: plan.clone(),
                retention_nanos: self
                    .by_id
                    .get(&plan.layout_id)
                    .map_or(0, |old| old.retention_nanos),
                expires_at: None,
            });
            layout.retention_nanos = rules
                .iter()
                .map(|rule| rule.get_retention_nanos())
                .fold(layout.retention_nanos, u64::max);
        }

        let removed = self
            .by_id
            .iter()
            .rev()
            .filter(|(id, _)| !next.by_id.contains_key(id))
            .filter_map(|(&id, layout)| {
                let expires_at = layout
                    .expires_at
                    .unwrap_or(now.saturating_add(layout.retention_nanos));
                (now < expires_at).then(|| {
                    (
                        id,
                        Layout {
                            expires_at: Some(expires_at),
                            ..layout.clone()
                        },
                    )
                })
            });
        let removed: Vec<_> = removed.take(MAX_REMOVED_LAYOUTS).collect();
        next.by_id.extend(removed);
        next
    }

    /// Returns a plan that has, or had, the layout with that `id`.
    pub(crate) fn get_plan(&self, id: u32) -> Option<&Plan> {
        self.by_id.get(&id).map(|layout| &layout.plan)
    }

    /// Returns one plan for each layout that is in use.
    pub(crate) fn iter_active_plans(&self) -> impl Iterator<Item = &Plan> {
        self.by_id
            .values()
            .filter(|layout| layout.expires_at.is_none())
            .map(|layout| &layout.plan)
    }
}
