//! A limit's fallback, from one load of its rules to the next.

use std::sync::Arc;

use super::{FallbackPlan, FallbackTables};
use crate::Rule;
use crate::clock::Clock;
use crate::engine::TableSet;
use crate::memory::get_fork_count;

/// One limit's tables and plans, as of one load of its rules.
#[derive(Clone)]
pub(in crate::redis) struct FallbackState {
    pub(in crate::redis) tables: Arc<FallbackTables>,
    /// The first is the default plan.
    pub(in crate::redis) plans: Arc<[Arc<FallbackPlan>]>,
}

impl FallbackState {
    /// Returns the first state for `plans`. Each key's usage in `local_tables` is charged to Redis
    /// with its next call.
    pub(in crate::redis) fn new(
        local_tables: Option<&TableSet>,
        plans: &[Vec<Rule>],
        clock: &Clock,
        max_keys: usize,
    ) -> Self {
        Self::bind_plans(
            FallbackTables::new(local_tables, plans, clock, max_keys),
            plans,
        )
    }

    /// Every plan is bound again, because its rule list depends on the counters of the other plans.
    fn bind_plans(tables: FallbackTables, plans: &[Vec<Rule>]) -> Self {
        let tables = Arc::new(tables);
        let bind_plan = |(index, rules): (usize, &Vec<Rule>)| {
            Arc::new(FallbackPlan::new(&tables, rules, index == 0))
        };
        Self {
            plans: plans.iter().enumerate().map(bind_plan).collect(),
            tables,
        }
    }

    /// Returns the state for `plans`, which keeps the usage in this one.
    pub(in crate::redis) fn reload(&self, plans: &[Vec<Rule>], max_keys: usize) -> Self {
        if self.has_plans(plans)
            && self.tables.max_keys == max_keys
            && !self.tables.mirror.has_custom_tables()
        {
            return self.clone();
        }
        Self::bind_plans(self.tables.reload(plans, max_keys), plans)
    }

    pub(super) fn has_plans(&self, plans: &[Vec<Rule>]) -> bool {
        self.plans.iter().map(|plan| &plan.rules).eq(plans)
    }

    /// Returns whether this state was inherited through `fork`.
    #[inline]
    pub(in crate::redis) fn is_inherited(&self) -> bool {
        self.tables.fork_count != get_fork_count()
    }

    /// Returns this state, or a forked child's successor of it.
    #[cold]
    pub(in crate::redis) fn create_for_this_process(&self) -> Self {
        if !self.is_inherited() {
            return self.clone();
        }
        let plans: Vec<_> = self.plans.iter().map(|plan| plan.rules.clone()).collect();
        Self::bind_plans(self.tables.create_for_child(&plans), &plans)
    }
}
