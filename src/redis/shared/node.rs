//! This node's state for one limit, under all of its plans.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use crate::key::Secret;
use crate::memory::{Pin, pin};
use crate::redis::fallback::{Cause, FallbackPlan, FallbackState, LiveState, SharedRequest};
use crate::redis::script::{CallResult, ScriptOperation, get_limit_prefix};
use crate::redis::store::NodeCount;
use crate::{Fallback, Rule, Store};

/// One plan of a limit on this node. Each use sees the plan's current rules.
#[derive(Clone)]
pub(super) struct NodePlan {
    pub(super) node: Arc<Node>,
    pub(super) selection: PlanSelection,
}

#[derive(Clone)]
pub(super) enum PlanSelection {
    /// An index among the limit's plans. Only a named limit has more than one.
    Index(usize),
    /// Custom rules, for which the node keeps nothing between calls.
    Custom(Arc<[Rule]>),
}

impl NodePlan {
    pub(super) fn get_plan(&self) -> Arc<FallbackPlan> {
        self.get_plan_under(&pin()).into_owned()
    }

    /// [`get_plan`](Self::get_plan) for a caller that holds `pin`, and may not keep the plan.
    #[inline]
    pub(super) fn get_plan_under<'a>(&'a self, pin: &'a Pin) -> Cow<'a, Arc<FallbackPlan>> {
        let plans = &self.node.get_state(pin).plans;
        match &self.selection {
            PlanSelection::Index(index) => Cow::Borrowed(&plans[*index]),
            PlanSelection::Custom(rules) => Cow::Owned(plans[0].with_custom_rules(rules).into()),
        }
    }
}

pub(super) struct Node {
    pub(super) store: Store,
    /// The start of the limit's stored keys.
    pub(super) prefix: Vec<u8>,
    pub(super) state: LiveState,
    pub(super) secret: &'static Secret,
    fallback: Fallback,
    /// The nodes that divide the limit, once this one has joined them.
    fleet: OnceLock<Arc<NodeCount>>,
}

impl Node {
    pub(super) fn new(
        store: &Store,
        name: &str,
        state: LiveState,
        fallback: Option<Fallback>,
    ) -> Self {
        Self {
            store: store.clone(),
            prefix: get_limit_prefix(store.get_prefix(), name.as_bytes()),
            state,
            secret: Secret::get_global(),
            fallback: fallback.unwrap_or(store.get_fallback()),
            fleet: OnceLock::new(),
        }
    }

    /// Makes this process one of the nodes that divide the limit, and returns their count.
    #[inline]
    pub(super) fn join_fleet(&self) -> &NodeCount {
        self.fleet
            .get_or_init(|| self.store.join_fleet(&self.prefix))
    }

    #[inline]
    pub(super) fn get_state<'a>(&'a self, pin: &'a Pin) -> &'a FallbackState {
        if self.state.get(pin).is_inherited() {
            self.state.replace(FallbackState::create_for_this_process);
        }
        self.state.get(pin)
    }

    /// Decides `operation` without Redis. `request` is the last attempt to send it.
    pub(super) fn fall_back(
        &self,
        request: &SharedRequest,
        operation: &ScriptOperation,
        cause: Cause,
    ) -> CallResult {
        self.store.count_fallback_decision(cause);
        let node_count = self.store.get_divisor(self.join_fleet().get());
        let result = request.plan.decide(
            request.key,
            operation,
            self.fallback,
            node_count,
            request.may_have_run(),
        );
        request.record_fallback_result(&result, &self.store.get_unsynced_queue());
        result
    }

    /// Sends a `correction` of the result of `request`, under the same plan. No caller waits for
    /// it.
    pub(super) fn send_correction(&self, request: &SharedRequest, correction: ScriptOperation) {
        // The key's next call must not overtake the correction.
        request.plan.tables.remove_denial(request.key);
        self.store.submit_correction(request, correction);
    }
}
