//! One list of rules with its counters: a limit's default plan, a named plan or an override.

use std::sync::Arc;

use super::layouts::NO_LAYOUT;
#[cfg(feature = "redis")]
use crate::SharedLimiter;
use crate::engine::update::Request;
use crate::engine::{CounterList, PlanCounter, general};
use crate::key::KeyHash;
use crate::store::host::HostCounter;
use crate::{Decision, Headers, Rule, RuleUsage};

/// A plan's counters in its limit's backend.
#[derive(Clone)]
pub(crate) enum PlanCounters {
    Process(CounterList<PlanCounter>),
    Host(Arc<CounterList<HostCounter>>),
    /// The in-process counters of a [template](super::custom_rules). They can settle any
    /// reservation of their layout, and a decision needs its handle's numbers.
    Template(CounterList<PlanCounter>),
    #[cfg(feature = "redis")]
    Redis(SharedLimiter),
    /// The plan has no rules.
    Unlimited,
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) counters: PlanCounters,
    /// Identifies the plan's list of counters, if they are on this machine. See
    /// [`Layouts`](super::layouts::Layouts).
    pub(crate) layout_id: u32,
    pub(crate) has_in_flight_rule: bool,
    pub(crate) has_lockout: bool,
    pub(crate) can_delay: bool,
    pub(crate) rules: Arc<[Rule]>,
    pub(crate) rate_rules: Arc<[Rule]>,
}

/// Evaluates to `Some($body)` with `$counters` bound to the counters of `$plan`, or to `None` if it
/// has none on this machine.
macro_rules! with_local_counters {
    ($plan:expr, $counters:ident => $body:expr) => {
        match &$plan.counters {
            $crate::registry::state::plan::PlanCounters::Process($counters)
            | $crate::registry::state::plan::PlanCounters::Template($counters) => Some($body),
            $crate::registry::state::plan::PlanCounters::Host(shared) => {
                let $counters = &**shared;
                Some($body)
            }
            _ => None,
        }
    };
}

pub(crate) use with_local_counters;

impl Plan {
    pub(crate) fn new(rules: &[Rule], counters: PlanCounters) -> Self {
        Self {
            counters: if rules.is_empty() {
                PlanCounters::Unlimited
            } else {
                counters
            },
            layout_id: NO_LAYOUT,
            has_in_flight_rule: rules.iter().any(|rule| rule.is_in_flight()),
            has_lockout: rules.iter().any(|rule| rule.is_lockout()),
            can_delay: rules.iter().any(|rule| rule.is_leaky()),
            rules: rules.into(),
            rate_rules: rules
                .iter()
                .copied()
                .filter(|rule| rule.is_rate())
                .collect(),
        }
    }

    /// Returns this template with `custom_rules` in place of its own. It keeps a last rule that they
    /// lack, which is the limit's lock-out.
    pub(crate) fn with_rules(&self, custom_rules: &[Rule]) -> Self {
        let rules: Arc<[Rule]> = custom_rules
            .iter()
            .chain(&self.rules[custom_rules.len()..])
            .copied()
            .collect();
        let counters = match &self.counters {
            PlanCounters::Template(counters) => {
                let pairs = counters.iter().zip(&*rules);
                PlanCounters::Process(
                    pairs
                        .map(|(counter, &rule)| counter.with_rule(rule))
                        .collect(),
                )
            }
            #[cfg(feature = "redis")]
            PlanCounters::Redis(limiter) => {
                PlanCounters::Redis(limiter.with_custom_rules(rules.clone()))
            }
            counters => counters.clone(),
        };
        let has_only_rates = self.rate_rules.len() == rules.len();
        Self {
            counters,
            rate_rules: if has_only_rates {
                rules.clone()
            } else {
                rules
                    .iter()
                    .copied()
                    .filter(|rule| rule.is_rate())
                    .collect()
            },
            rules,
            ..*self
        }
    }

    /// Resets `key_hash` on this plan's counters, if they are on this machine.
    pub(crate) fn reset_local_key(&self, key_hash: KeyHash) {
        let _ = with_local_counters!(self, counters => {
            general::apply_to_all(counters, key_hash, Request::Reset)
        });
    }

    /// Returns the usage of `key_hash` under each rule, or an empty list if the plan has no counters
    /// on this machine.
    pub(crate) fn get_local_usage(&self, key_hash: KeyHash) -> Vec<RuleUsage> {
        let mut usage =
            with_local_counters!(self, counters => general::get_usage(counters, key_hash))
                .unwrap_or_default();
        // A host file's counter may have another spelling of the same anchor.
        for (rule_usage, &rule) in usage.iter_mut().zip(&*self.rules) {
            rule_usage.rule = rule;
        }
        usage
    }

    /// Returns whether the plan has counters on this machine.
    pub(crate) fn is_local(&self) -> bool {
        matches!(
            self.counters,
            PlanCounters::Process(_) | PlanCounters::Host(_) | PlanCounters::Template(_)
        )
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        matches!(self.counters, PlanCounters::Unlimited)
    }

    #[cfg(feature = "redis")]
    pub(crate) fn as_shared(&self) -> Option<&SharedLimiter> {
        if let PlanCounters::Redis(limiter) = &self.counters {
            Some(limiter)
        } else {
            None
        }
    }

    /// Returns the header values for a `decision` that this plan has just made.
    pub(crate) fn get_headers(&self, decision: Decision) -> Headers {
        #[cfg(feature = "redis")]
        if let Some(limiter) = self.as_shared() {
            return limiter.get_plan_headers(decision);
        }
        with_local_counters!(self, counters => general::get_headers(counters, decision))
            .unwrap_or_default()
    }
}
