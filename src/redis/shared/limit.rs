//! A named limit in Redis, from one load of its rules to the next.

use std::sync::Arc;
use std::time::Duration;

use super::limiter::SharedLimiter;
use super::node::{Node, NodePlan, PlanSelection};
use crate::engine::TableSet;
use crate::memory::{Live, pin};
use crate::redis::fallback::{FallbackState, FallbackTables};
use crate::{Fallback, Rule, Store};

/// One named limit's state in this process, as of one load. Clones are the same limit.
#[derive(Clone)]
pub(crate) struct SharedLimit {
    node: Arc<Node>,
    /// The tables at load time. A forked child's mirror has the same rate counters and lock-outs.
    tables: Arc<FallbackTables>,
}

impl SharedLimit {
    /// Returns the limit and a limiter for each of `plans`, whose first is the default plan. `old`
    /// is the previous load if that was in Redis. `local_tables` are its tables if it was local,
    /// and each key's usage in them is charged with its next call. With no `fallback`, the limit
    /// has the store's.
    pub(crate) fn load(
        old: Option<&Self>,
        local_tables: Option<&TableSet>,
        store: &Store,
        name: &str,
        plans: &[Vec<Rule>],
        max_keys: usize,
        fallback: Option<Fallback>,
    ) -> (Self, Vec<SharedLimiter>) {
        let old_state = old.map(|old| old.node.get_state(&pin()).clone());
        let state = match old_state {
            Some(old_state) => {
                store.get_cache().remove(name);
                old_state.reload(plans, max_keys)
            }
            None if local_tables.is_some_and(|tables| tables.get_key_count() > 0) => {
                FallbackState::new(local_tables, plans, store.get_clock(), max_keys)
            }
            // Limits that are made in code with one name have one share.
            None => store
                .get_cache()
                .get_or_create(name, plans, store.get_clock(), max_keys)
                .get(&pin())
                .clone(),
        };
        let tables = state.tables.clone();
        let node = Arc::new(Node::new(store, name, Arc::new(Live::new(state)), fallback));
        let create_limiter = |plan_index| SharedLimiter {
            plan: NodePlan {
                node: node.clone(),
                selection: PlanSelection::Index(plan_index),
            },
        };
        let limiters = (0..plans.len()).map(create_limiter).collect();
        (Self { node, tables }, limiters)
    }

    /// Makes this process one of the nodes that divide the limit, as the limit's first call also
    /// does.
    pub(crate) fn join_fleet(&self) {
        self.node.join_fleet();
    }

    /// Returns a limiter on this limit under custom `rules`. The caller must exclude reloads.
    pub(crate) fn with_custom_rules(&self, rules: &[Rule]) -> SharedLimiter {
        let plan = NodePlan {
            node: self.node.clone(),
            selection: PlanSelection::Custom(rules.into()),
        };
        // This adds the fallback's tables now, so that no reload can miss them.
        plan.get_plan();
        SharedLimiter { plan }
    }

    /// Returns a limiter on this limit under a rule that nothing is charged to.
    pub(crate) fn with_unused_rule(&self) -> SharedLimiter {
        let rule = Rule::token_bucket(1, Duration::from_secs(1)).expect("the rule is in range");
        self.with_custom_rules(&[rule])
    }

    pub(crate) fn get_store(&self) -> &Store {
        &self.node.store
    }

    /// Returns the usage that this process knows of.
    pub(crate) fn get_mirror(&self) -> &TableSet {
        &self.tables.mirror
    }

    pub(crate) fn get_memory_bytes(&self) -> usize {
        self.node.get_state(&pin()).tables.get_memory_bytes()
    }
}
