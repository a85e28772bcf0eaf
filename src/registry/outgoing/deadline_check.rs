//! Detects that a queued call is certain to miss its deadline, so that it can fail immediately.
//!
//! The calls ahead in the queue have consumed nothing yet, so no decision covers them. A peek gives
//! the time until the key has as many of their tokens as a rule can hold, and the rule's rate gives
//! the time for the rest. The sum is a lower bound unless calls ahead are cancelled.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::memory::pin;
use crate::rule::Algorithm;
use crate::{Decision, Key, Limit, Operation, Query, Reason, Rule, Verdict};

pub(crate) struct DeadlineCheck {
    peek: Query,
    rate_rules: Arc<[Rule]>,
    cost: u64,
    cost_ahead: u64,
    remaining_nanos: u64,
}

impl DeadlineCheck {
    /// Starts the check for a call of `cost` behind calls that cost `cost_ahead`, or returns `None`
    /// if the check could not deny the call. `remaining_nanos` is `None` for a call with no
    /// deadline.
    pub(crate) fn start(
        limit: &Limit,
        key: Key<'_>,
        cost: u64,
        cost_ahead: u64,
        remaining_nanos: Option<u64>,
    ) -> Option<Self> {
        let pin = pin();
        let request = limit.resolve_request(key, &pin);
        let rate_rules = request
            .is_enforced()
            .then(|| request.plan.rate_rules.clone())?;
        drop(pin);
        // A leaky bucket's denial of its full size gives its delay, even beside a denial by an
        // in-flight rule.
        let total_cost = cost.saturating_add(cost_ahead);
        let get_peek_cost = |rule: &Rule| {
            if rule.is_leaky() {
                rule.size()
            } else {
                rule.size().min(total_cost)
            }
        };
        let mut peek_cost = rate_rules.iter().map(get_peek_cost).min()?;
        if rate_rules
            .iter()
            .any(|rule| !rule.is_leaky() && cost > rule.size())
        {
            peek_cost = cost;
        } else if remaining_nanos.is_none() {
            return None;
        }
        let peek = limit.start(key, Operation::Peek(peek_cost));
        Some(Self {
            peek,
            rate_rules,
            cost,
            cost_ahead,
            remaining_nanos: remaining_nanos.unwrap_or(u64::MAX),
        })
    }

    /// Breaks with the call's denial, or with `None` if the call may be admitted in time.
    pub(crate) fn poll(
        &mut self,
        waker: &Waker,
        may_block: bool,
    ) -> ControlFlow<Option<Decision>, Duration> {
        self.peek
            .step(waker, may_block)
            .map_break(|peeked| self.evaluate_peek(peeked))
    }

    fn evaluate_peek(&self, peeked: Decision) -> Option<Decision> {
        if peeked.has_verdict(Verdict::Never) {
            // A fallback's share may never hold the peeked cost, though it admits this call's.
            let is_too_large = self.rate_rules.iter().any(|rule| self.cost > rule.size());
            return is_too_large.then_some(peeked);
        }
        let peeked_wait = if peeked.reason() == Some(Reason::InFlight) {
            0
        } else {
            peeked.wait
        };
        let rule_waits = self
            .rate_rules
            .iter()
            .map(|&rule| self.get_extra_wait_nanos(rule));
        let extra_wait = rule_waits.max().unwrap_or(0);
        // With several rules, the two waits may be for different ones.
        let wait = if self.rate_rules.len() == 1 {
            peeked_wait.saturating_add(extra_wait)
        } else {
            peeked_wait.max(extra_wait)
        };
        let denial = Decision::denied(0, Some(wait)).with_source(peeked.source());
        let denial = if peeked.is_allowed() || peeked_wait == 0 {
            denial.with_default_index()
        } else {
            denial.with_cause_of(peeked)
        };
        (wait > self.remaining_nanos).then_some(denial)
    }

    /// Returns the minimum time from when `rule` has its full balance until it admits the call, in
    /// nanoseconds.
    fn get_extra_wait_nanos(&self, rule: Rule) -> u64 {
        let excess = self
            .cost
            .saturating_add(self.cost_ahead)
            .saturating_sub(rule.size());
        let count = u128::from(rule.count.max(1));
        let period = u128::from(rule.period);
        let wait = match rule.algorithm {
            Algorithm::LeakyBucket { .. } => u128::from(self.cost_ahead) * period / count,
            Algorithm::TokenBucket { .. } => u128::from(excess) * period / count,
            _ => u128::from(excess).div_ceil(count).saturating_sub(1) * period,
        };
        u64::try_from(wait).unwrap_or(u64::MAX)
    }
}
