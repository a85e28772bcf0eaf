//! One plan of a limit on the fallback's tables: it mirrors Redis's replies, and decides without
//! Redis.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use super::denials::{Check, DenialCache};
use super::share::{RateCounters, Share, deny_as_unavailable, get_overrun_rules};
use super::tables::{FallbackTables, get_rate_rules, get_unscaled_rules};
use crate::algorithm::{LockoutCause, evaluate_in_flight};
use crate::engine::pause::create_pause_denial;
use crate::engine::update::{Request, apply};
use crate::engine::{CounterList, PlanCounter, TableSet, general};
use crate::key::KeyHash;
use crate::limiter::reservation::allocate_owner_id;
use crate::redis::script::{
    CallResult, FallbackCharge, FallbackSettlement, Reply, RuleList, ScriptOperation,
};
use crate::store::Counter;
use crate::store::table::{Table, release_permit};
use crate::sync::Relaxed;
use crate::{Decision, Fallback, Headers, Reason, Rule, Source, Verdict};

/// When a request was sent to Redis.
#[derive(Clone, Copy)]
pub(in crate::redis) struct SendTime {
    /// The time on the store's clock.
    pub(in crate::redis) sent_at: u64,
    /// Whether Redis may have lacked other nodes' usage from an outage. Its balances are then too
    /// high, and a share of them would admit the same tokens again in a second outage.
    pub(in crate::redis) is_fleet_syncing: bool,
}

/// One plan, as of one load of its limit.
pub(in crate::redis) struct FallbackPlan {
    /// Equal only for the same plan, or the same custom rules, in the same load.
    pub(in crate::redis) id: u64,
    pub(in crate::redis) tables: Arc<FallbackTables>,
    pub(in crate::redis) rules: Vec<Rule>,
    /// The rules as they are sent to Redis.
    pub(in crate::redis) rule_list: RuleList,
    /// The mirror's counter for each of `rules`.
    counters: CounterList<PlanCounter>,
    pub(super) rates: Box<[RateCounters]>,
}

/// Counts one of this node's permits in the mirror, until it is dropped.
pub(in crate::redis) struct NodePermit {
    table: Arc<Table>,
    key: KeyHash,
}

impl Drop for NodePermit {
    fn drop(&mut self) {
        release_permit(&*self.table, self.key);
    }
}

impl FallbackPlan {
    /// `rules` are one of the plans that `tables` were loaded with.
    pub(super) fn new(tables: &Arc<FallbackTables>, rules: &[Rule], is_default_plan: bool) -> Self {
        Self::bind(allocate_owner_id(), tables, rules, |set, rules| {
            set.bind_plan(rules, is_default_plan)
        })
    }

    /// Returns custom `rules` on the tables of this plan.
    pub(in crate::redis) fn with_custom_rules(&self, rules: &[Rule]) -> Self {
        let tables = &self.tables;
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one((self.id, rules));
        let create_table = |rule| Table::new_shared(rule, &tables.clock, tables.max_keys);
        Self::bind(id, tables, rules, |set, rules| {
            set.bind_custom_plan(rules, create_table)
        })
    }

    /// `bind_rules` returns the counters of some rules in one of the sets of `tables`.
    fn bind(
        id: u64,
        tables: &Arc<FallbackTables>,
        rules: &[Rule],
        bind_rules: impl Fn(&TableSet, &[Rule]) -> CounterList<PlanCounter>,
    ) -> Self {
        let rate_rules = get_rate_rules(rules);
        let mirrors = bind_rules(&tables.mirror, &rate_rules);
        let ledgers = bind_rules(&tables.ledger, &rate_rules);
        let overruns = bind_rules(&tables.overruns, &get_overrun_rules(rules));
        let unscaled = bind_rules(&tables.unscaled, &get_unscaled_rules(rules));
        let mut overruns = overruns.iter().cloned();
        let bind_rate = |(index, &rule): (usize, &Rule)| RateCounters {
            rule,
            mirror: mirrors[index].clone(),
            overrun: if rule.is_sliding() {
                overruns.next()
            } else {
                None
            },
            unscaled: unscaled.get(index).cloned(),
            ledger: ledgers[index].clone(),
        };
        Self {
            id,
            tables: tables.clone(),
            rules: rules.into(),
            rule_list: RuleList::new(
                rules,
                tables.mirror.get_counter_set(),
                tables.has_permit_sets || RuleList::needs_permit_set(rules),
            ),
            counters: bind_rules(&tables.mirror, rules),
            rates: rate_rules.iter().enumerate().map(bind_rate).collect(),
        }
    }

    pub(in crate::redis) fn get_rate_count(&self) -> usize {
        self.rates.len()
    }

    pub(in crate::redis) fn get_headers(&self, decision: Decision) -> Headers {
        general::get_headers(&self.counters, decision)
    }

    fn get_lockout(&self) -> Option<&PlanCounter> {
        Some(&self.counters[self.rule_list.get_lockout_index()?])
    }

    /// Returns what is left of the lock-out of `key` in the mirror.
    pub(super) fn get_lockout_nanos(&self, key: KeyHash) -> u64 {
        self.get_lockout().map_or(0, |lockout| {
            apply(lockout, key, Request::Peek(0)).decision.wait
        })
    }

    /// Counts a permit of `key`, whether or not the in-flight rule has capacity for it.
    pub(in crate::redis) fn count_permit(&self, key: KeyHash) -> Option<NodePermit> {
        let counter = &self.counters[self.rule_list.in_flight?.0];
        counter.acquire_permit(key, u64::MAX).ok()??;
        Some(NodePermit {
            table: counter.0.table.clone(),
            key,
        })
    }

    /// Returns Redis's denial of `cost` for `key` under this plan, if that still applies.
    #[inline]
    pub(in crate::redis) fn get_cached_denial(&self, key: KeyHash, cost: u64) -> Option<Decision> {
        let check = Check {
            plan_id: self.id,
            cost,
        };
        self.tables
            .lock_stripe(key)
            .denials
            .get(key, check, self.tables.clock.now())
    }
}

/// Redis's replies.
impl FallbackPlan {
    /// Records the `reply` to `operation`, which was sent at `send_time`. A key's replies must be
    /// recorded in order, and only the last of a batch, with `is_last`, sets the mirror's balances.
    pub(in crate::redis) fn record_reply(
        &self,
        key: KeyHash,
        operation: &ScriptOperation,
        reply: &Reply<'_>,
        send_time: SendTime,
        is_last: bool,
    ) {
        let sent_at = send_time.sent_at;
        let mut stripe = self.tables.lock_stripe(key);
        let result = reply.to_result(operation, &self.rule_list);
        if !result.should_retry {
            self.mirror_lockout(key, operation, reply);
        }
        self.tables.set_pause(key, result.pause_nanos);
        self.update_denials(&mut stripe.denials, key, operation, reply, &result, sent_at);
        if is_last {
            self.mirror_balances(key, reply, send_time, stripe.last_fallback_at);
            drop(stripe);
            self.tables.run_maintenance();
        }
    }

    fn update_denials(
        &self,
        denials: &mut DenialCache,
        key: KeyHash,
        operation: &ScriptOperation,
        reply: &Reply<'_>,
        result: &CallResult,
        sent_at: u64,
    ) {
        // A denial that has started a lock-out is followed by the lock-out's own.
        let next_decision = self.rule_list.attribute_to_lockout(result.decision);
        let may_start_lockout = self.get_lockout().is_some() && !reply.is_locked_out();
        // A permit can be released at any time.
        let will_repeat = !result.decision.is_allowed()
            && !result.should_retry
            && !may_start_lockout
            && next_decision.reason() != Some(Reason::InFlight);
        match operation.get_cacheable_cost() {
            Some(cost) if will_repeat => {
                let check = Check {
                    plan_id: self.id,
                    cost,
                };
                let now = self.tables.clock.now();
                // A rate rule's wait may be longer than the lock-out, and the next denial then
                // starts another.
                let max_age_nanos = self.get_lockout().map_or(u64::MAX, |lockout| {
                    apply(lockout, key, Request::Peek(0)).decision.wait
                });
                denials.insert(key, check, next_decision, sent_at, now, max_age_nanos);
            }
            _ if matches!(
                operation,
                ScriptOperation::Peek(_) | ScriptOperation::GetUsage
            ) || operation.is_lease_update() => {}
            // Even a denial can convert the key to another plan's rate, or start a lock-out.
            _ => denials.remove(key),
        }
    }

    fn mirror_lockout(&self, key: KeyHash, operation: &ScriptOperation, reply: &Reply<'_>) {
        let Some(lockout) = self.get_lockout() else {
            return;
        };
        let shows_lockout = operation.get_cacheable_cost().is_some()
            || matches!(
                operation,
                ScriptOperation::Reserve { .. }
                    | ScriptOperation::TakeUpTo(_)
                    | ScriptOperation::Reset
            );
        if !shows_lockout {
            return;
        }
        let request = if reply.is_locked_out() {
            Request::StartLockout(LockoutCause {
                shortfall: 1,
                ..LockoutCause::default()
            })
        } else {
            Request::Clear
        };
        apply(lockout, key, request);
    }

    /// Sets the balances of `key` to those in `reply`, whose request was sent at `send_time`. A
    /// balance increases only if Redis's can include the usage of the last outage.
    fn mirror_balances(
        &self,
        key: KeyHash,
        reply: &Reply<'_>,
        send_time: SendTime,
        last_fallback_at: Option<u64>,
    ) {
        let has_own_usage = last_fallback_at.is_none_or(|time| time < send_time.sent_at);
        let has_fleet_usage =
            last_fallback_at.is_none() || has_own_usage && !send_time.is_fleet_syncing;
        for (rate, balance) in self.rates.iter().zip(reply.iter_balances()) {
            set_balance(&rate.mirror, key, balance, has_fleet_usage);
            if let Some(unscaled) = &rate.unscaled {
                set_balance(unscaled, key, balance, has_own_usage);
            }
        }
    }
}

/// Lowers the balance of `key` in `counter` to `balance`, or raises it if `may_increase` is set.
fn set_balance(counter: &PlanCounter, key: KeyHash, balance: u64, may_increase: bool) {
    let mut available = apply(counter, key, Request::Peek(0)).decision.remaining;
    if available < balance && may_increase {
        available = apply(counter, key, Request::Clear).decision.remaining;
    }
    if available > balance {
        apply(counter, key, Request::Charge(available - balance));
    }
}

/// Decisions without Redis.
impl FallbackPlan {
    fn get_share(&self, key: KeyHash, fallback: Fallback, node_count: u64) -> Share<'_> {
        Share {
            key,
            node_count,
            fallback,
            rates: &self.rates,
            lockout: self.get_lockout(),
        }
    }

    /// Decides `operation` as one of `node_count` nodes. With `is_in_doubt`, Redis may have counted
    /// it, so it cannot be sent again.
    pub(in crate::redis) fn decide(
        &self,
        key: KeyHash,
        operation: &ScriptOperation,
        fallback: Fallback,
        node_count: u64,
        is_in_doubt: bool,
    ) -> CallResult {
        if self.tables.node_count.load(Relaxed) != node_count {
            self.tables.node_count.store(node_count, Relaxed);
        }
        let mut stripe = self.tables.lock_stripe(key);
        let now = self.tables.clock.now();
        stripe.last_fallback_at = Some(now);
        let share = self.get_share(key, fallback, node_count);
        let report_balance = || CallResult::from(Decision::admitted(share.peek(0).remaining, 0));
        let mut result = match *operation {
            ScriptOperation::Check(_)
            | ScriptOperation::Admit(_)
            | ScriptOperation::Enter { .. }
            | ScriptOperation::Claim(_)
            | ScriptOperation::TakeUpTo(_)
            | ScriptOperation::Wait { .. }
            | ScriptOperation::Reserve { .. } => self.consume(&share, operation, now, is_in_doubt),
            ScriptOperation::Acquire { .. } => self
                .evaluate_permit(&share, true)
                .with_finite_denial()
                .into(),
            ScriptOperation::Peek(cost) => self.peek(&share, cost).into(),
            // This node's share says little about the fleet's usage.
            ScriptOperation::GetUsage => deny_as_unavailable(0).into(),
            ScriptOperation::Charge(amount) | ScriptOperation::Overrun { amount, .. } => {
                stripe.denials.remove(key);
                match share.charge(amount) {
                    Ok(()) => CallResult {
                        consumed: amount,
                        ..report_balance()
                    },
                    Err(denial) => self.rule_list.to_plan_index(denial).into(),
                }
            }
            ScriptOperation::Refund(amount) => {
                stripe.denials.remove(key);
                share.refund(amount);
                report_balance()
            }
            // The key was reset in these tables when the call started.
            ScriptOperation::Reset => report_balance(),
            ScriptOperation::Pause(pause) => {
                stripe.denials.remove(key);
                let duration_nanos = pause.ends_at.saturating_sub(now);
                self.tables.extend_pause(key, duration_nanos).into()
            }
            ScriptOperation::Renew(_)
            | ScriptOperation::Release(_)
            | ScriptOperation::Cancel(_)
            | ScriptOperation::Start(_)
            | ScriptOperation::Undo(..)
            | ScriptOperation::Settle(..)
            | ScriptOperation::Sync(_)
            | ScriptOperation::SettleSynced(..)
            | ScriptOperation::SyncReset { .. }
            | ScriptOperation::SyncPause(_)
            | ScriptOperation::SyncRefund { .. } => {
                unreachable!("no caller waits for a correction")
            }
        };
        result.decision = result.decision.with_source(Source::Fallback);
        result
    }

    /// Evaluates the share of the in-flight rule. With `is_counted`, the mirror already has the
    /// caller's own permit.
    fn evaluate_permit(&self, share: &Share<'_>, is_counted: bool) -> Decision {
        let Some((index, rule)) = self.rule_list.in_flight else {
            return Decision::UNLIMITED;
        };
        let decision = match share.fallback {
            Fallback::Allow => return Decision::UNLIMITED,
            Fallback::Refuse => deny_as_unavailable(0),
            Fallback::Local => {
                let permit_count = apply(&self.counters[index], share.key, Request::Peek(0)).usage;
                let max_permits = (rule.count / share.node_count.max(1)).max(rule.count.min(1));
                evaluate_in_flight(permit_count.saturating_sub(is_counted.into()), max_permits)
            }
        };
        decision.with_index(index)
    }

    /// Evaluates the in-flight rule, the lock-out and any pause.
    fn evaluate_permit_and_lockout(&self, share: &Share<'_>, is_counted: bool) -> Decision {
        let mut decision = self.evaluate_permit(share, is_counted);
        let pause_nanos = self.tables.get_pause_nanos(share.key);
        if pause_nanos > 0 {
            decision = decision.combine(create_pause_denial(pause_nanos).with_index(0));
        }
        match self.rule_list.get_lockout_index() {
            Some(index) if share.fallback == Fallback::Local => {
                let lockout = apply(&self.counters[index], share.key, Request::Peek(0));
                decision.combine(lockout.decision.with_index(index))
            }
            _ => decision,
        }
    }

    fn combine_with_rates(
        &self,
        share: &Share<'_>,
        cost: u64,
        permit_decision: Decision,
    ) -> Decision {
        self.rule_list
            .to_plan_index(share.peek(cost))
            .combine(permit_decision)
            .with_finite_denial()
    }

    fn peek(&self, share: &Share<'_>, cost: u64) -> Decision {
        self.combine_with_rates(share, cost, self.evaluate_permit_and_lockout(share, false))
    }

    /// Consumes the cost of `operation` under every rule, or under none. The fallback has no queue,
    /// so a waiter retries.
    fn consume(
        &self,
        share: &Share<'_>,
        operation: &ScriptOperation,
        now: u64,
        is_in_doubt: bool,
    ) -> CallResult {
        let cost = match *operation {
            ScriptOperation::TakeUpTo(max_cost) => max_cost.min(share.peek(0).remaining.max(1)),
            _ => operation.get_cost(),
        };
        let permit_decision = self
            .evaluate_permit_and_lockout(share, matches!(operation, ScriptOperation::Enter { .. }));
        let mut decision = self.combine_with_rates(share, cost, permit_decision);
        if let ScriptOperation::Wait { max_wait, .. } | ScriptOperation::Reserve { max_wait, .. } =
            *operation
        {
            if decision.wait > max_wait {
                let denial = Decision::denied(decision.remaining, Some(decision.wait - max_wait));
                decision = denial.with_cause_of(decision);
            } else if decision.retry_after().is_some()
                && (!is_in_doubt || share.can_admit_later(cost))
            {
                return CallResult {
                    should_retry: true,
                    ..decision.into()
                };
            }
        }
        if !decision.is_allowed() {
            let is_rate_denial =
                permit_decision.is_allowed() && decision.reason() == Some(Reason::OverLimit);
            let lockout_nanos = if is_rate_denial {
                share.start_lockout(cost)
            } else {
                0
            };
            if decision.has_verdict(Verdict::Deny) {
                decision.wait = decision.wait.max(lockout_nanos);
            }
            return CallResult {
                starts_lockout: lockout_nanos > 0,
                ..decision.into()
            };
        }

        let charges = share.prepare_charge(now);
        if let Err(denial) = share.charge(cost) {
            return self.rule_list.to_plan_index(denial).into();
        }
        if !self.rates.is_empty() {
            decision.remaining = decision.remaining.saturating_sub(cost);
        }
        let charge = FallbackCharge {
            charges,
            fallback: share.fallback,
            node_count: share.node_count,
        };
        CallResult {
            consumed: cost,
            fallback_charge: Some(charge),
            ..decision.into()
        }
    }

    /// Returns the tokens of `settlement` to this node's share.
    pub(super) fn settle_share(&self, key: KeyHash, settlement: FallbackSettlement) {
        let FallbackSettlement {
            charge,
            cost,
            amount,
        } = settlement;
        let _stripe = self.tables.lock_stripe(key);
        self.get_share(key, charge.fallback, charge.node_count)
            .settle(charge.charges, cost, amount);
    }
}
