//! One node's part of one key's rate rules. This module only scales costs, and the engine does the
//! rest.
//!
//! With `n` nodes, a token costs `n` in the mirror. A cost that is larger than the share needs the
//! mirror's full balance, and leaves the rest as debt, so that the rate is still divided. A sliding
//! window's debt would end with its window, so it is also kept in a bucket of the same rate, its
//! *overrun*.

use std::slice;

use crate::engine::update::{Request, apply};
use crate::engine::{PartialCharges, PlanCounter, general, settle};
use crate::key::KeyHash;
use crate::store::FastCounter;
use crate::{Decision, Fallback, Reason, Rule, Verdict};

/// When to retry a call that only Redis could admit.
const RETRY_NANOS: u64 = 1_000_000_000;

/// One rate rule's counters in each of a limit's table sets.
pub(super) struct RateCounters {
    pub(super) rule: Rule,
    pub(super) mirror: PlanCounter,
    /// Only a sliding window has one.
    pub(super) overrun: Option<PlanCounter>,
    /// Only a plan with a lock-out has one.
    pub(super) unscaled: Option<PlanCounter>,
    pub(super) ledger: PlanCounter,
}

pub(super) struct Share<'a> {
    pub(super) key: KeyHash,
    pub(super) node_count: u64,
    pub(super) fallback: Fallback,
    pub(super) rates: &'a [RateCounters],
    pub(super) lockout: Option<&'a PlanCounter>,
}

pub(super) fn deny_as_unavailable(remaining: u64) -> Decision {
    Decision::denied(remaining, Some(RETRY_NANOS)).with_reason(Reason::Unavailable)
}

/// Returns the rule of an overrun for each sliding window in `rules`.
pub(super) fn get_overrun_rules(rules: &[Rule]) -> Vec<Rule> {
    rules
        .iter()
        .filter(|rule| rule.is_sliding())
        .map(|rule| rule.to_token_bucket())
        .collect()
}

impl Share<'_> {
    /// Returns the tokens that must be available in the mirror for each token of a cost.
    fn get_scale_factor(&self, rule: Rule) -> u64 {
        self.node_count.min(rule.size()).max(1)
    }

    /// Returns the tokens that `amount` takes from the mirror. If the size of `rule` is below the
    /// number of nodes, one token takes all of it, and a bucket keeps the rest as debt.
    fn scale_amount(&self, rule: Rule, amount: u64) -> u64 {
        let weight = if rule.is_bucket() {
            self.node_count
        } else {
            self.get_scale_factor(rule)
        };
        amount.saturating_mul(weight)
    }

    /// Returns the tokens that must be available in the mirror to admit `cost`. That exceeds the
    /// size of `rule` only if `cost` does.
    fn get_required_tokens(&self, rule: Rule, cost: u64) -> u64 {
        cost.saturating_mul(self.get_scale_factor(rule))
            .min(rule.size())
            .max(cost)
    }

    /// Returns the counters of `rate` that an admission of `cost` is charged to.
    fn iter_charged<'a>(
        &self,
        rate: &'a RateCounters,
        cost: u64,
    ) -> impl Iterator<Item = &'a PlanCounter> + use<'a> {
        let leaves_debt = self.scale_amount(rate.rule, cost) > rate.rule.size();
        [&rate.mirror]
            .into_iter()
            .chain(rate.overrun.as_ref().filter(|_| leaves_debt))
    }

    fn peek_rate(&self, rate: &RateCounters, cost: u64) -> Decision {
        let required_tokens = self.get_required_tokens(rate.rule, cost);
        let mut decision = apply(&rate.mirror, self.key, Request::Peek(required_tokens)).decision;
        if let Some(overrun) = &rate.overrun {
            let repayment = apply(overrun, self.key, Request::Peek(rate.rule.size())).decision;
            if !repayment.is_allowed() {
                decision = decision.combine(Decision {
                    remaining: 0,
                    ..repayment
                });
            }
        }
        Decision {
            remaining: decision.remaining / self.get_scale_factor(rate.rule),
            ..decision
        }
    }

    /// Returns the decision on `cost`, whose rule index is an index in `rates`. Consumes nothing.
    pub(super) fn peek(&self, cost: u64) -> Decision {
        let evaluate_rate = |(index, rate): (usize, &RateCounters)| {
            let size = rate.rule.size();
            let local = self.peek_rate(rate, cost);
            let decision = match self.fallback {
                _ if cost > size => Decision::denied(local.remaining, None),
                Fallback::Allow => Decision::admitted(size, 0),
                Fallback::Refuse => deny_as_unavailable(0),
                // The rule never refills, and Redis may have more than this node's share.
                Fallback::Local if local.has_verdict(Verdict::Never) => {
                    deny_as_unavailable(local.remaining)
                }
                Fallback::Local => local,
            };
            decision.with_index(index)
        };
        let decisions = self.rates.iter().enumerate().map(evaluate_rate);
        decisions
            .reduce(Decision::combine)
            .unwrap_or(Decision::UNLIMITED)
    }

    /// Returns whether some wait is enough to admit `cost` without Redis.
    pub(super) fn can_admit_later(&self, cost: u64) -> bool {
        self.fallback == Fallback::Local
            && self
                .rates
                .iter()
                .all(|rate| !self.peek_rate(rate, cost).has_verdict(Verdict::Never))
    }

    /// Charges `cost` under every rule, whether or not it fits. If a table has no capacity, it
    /// charges none and returns that denial.
    pub(super) fn charge(&self, cost: u64) -> Result<(), Decision> {
        if self.fallback != Fallback::Local {
            return Ok(());
        }
        let iter_charges = || {
            self.rates
                .iter()
                .enumerate()
                .flat_map(move |(index, rate)| {
                    let amount = self.scale_amount(rate.rule, cost);
                    let scaled = self
                        .iter_charged(rate, cost)
                        .map(move |counter| (index, counter, amount));
                    scaled.chain(
                        rate.unscaled
                            .iter()
                            .map(move |counter| (index, counter, cost)),
                    )
                })
        };
        for (charged_count, (index, counter, amount)) in iter_charges().enumerate() {
            let decision = apply(counter, self.key, Request::Charge(amount)).decision;
            if !decision.is_allowed() {
                for (_, counter, amount) in iter_charges().take(charged_count) {
                    apply(counter, self.key, Request::Refund(amount));
                }
                return Err(decision.with_index(index));
            }
        }
        Ok(())
    }

    /// Lets the engine start the plan's lock-out after a final denial of `cost`, if the whole limit
    /// would deny that too. It returns the length of a lock-out that has started, or 0.
    pub(super) fn start_lockout(&self, cost: u64) -> u64 {
        let Some(lockout) = self.lockout.filter(|_| self.fallback == Fallback::Local) else {
            return 0;
        };
        for unscaled in self.rates.iter().filter_map(|rate| rate.unscaled.as_ref()) {
            let _ = general::forecast(&[unscaled.clone(), lockout.clone()], self.key, cost);
        }
        apply(lockout, self.key, Request::Peek(0)).decision.wait
    }

    /// Returns what identifies, to [`settle`](Self::settle), a charge that is about to be made at
    /// `now`.
    pub(super) fn prepare_charge(&self, now: u64) -> PartialCharges {
        let reset_number = self
            .rates
            .first()
            .map_or(0, |rate| rate.mirror.get_reset_number());
        // Amounts differ between counters, so each is settled as the first of a plan.
        PartialCharges {
            charged_at: now,
            reset_number,
            charged: 1,
        }
    }

    /// Returns `amount` of the `cost` of `charges` to the mirror.
    pub(super) fn settle(&self, charges: PartialCharges, cost: u64, amount: u64) {
        if self.fallback != Fallback::Local {
            return;
        }
        // The returned tokens count against a lock-out once.
        let mut lockout = self.lockout;
        for rate in self.rates {
            let scaled_undo = charges.to_undo_token(self.scale_amount(rate.rule, cost));
            for counter in self.iter_charged(rate, cost) {
                settle(
                    slice::from_ref(counter),
                    self.key,
                    &scaled_undo,
                    self.scale_amount(rate.rule, amount),
                );
            }
            if let Some(unscaled) = &rate.unscaled {
                let counters: Vec<_> = [unscaled]
                    .into_iter()
                    .chain(lockout.take())
                    .cloned()
                    .collect();
                settle(&counters, self.key, &charges.to_undo_token(cost), amount);
            }
        }
    }

    pub(super) fn refund(&self, amount: u64) {
        for rate in self.rates {
            let refund = Request::Refund(self.scale_amount(rate.rule, amount));
            for counter in [&rate.mirror].into_iter().chain(&rate.overrun) {
                apply(counter, self.key, refund);
            }
            if let Some(unscaled) = &rate.unscaled {
                apply(unscaled, self.key, Request::Refund(amount));
            }
        }
    }
}
