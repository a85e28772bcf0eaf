//! The general path: any operation on a plan of any size, for a key in any state.

use super::admission::{Admission, Mode, UndoToken};
use super::fast::AnyClock;
use super::settle::{get_counter_id, settle, try_refund};
use super::update::{Request, Update, apply, apply_in_plan};
use crate::algorithm::Meter;
use crate::algorithm::{LockoutCause, evaluate_in_flight};
use crate::key::KeyHash;
use crate::memory::pin;
use crate::store::{Counter, Role};
use crate::sync::{SeqCst, fence};
use crate::{Decision, Headers, Reason, Rule, RuleUsage, Verdict};

/// The decisions of a plan's counters on one cost, combined.
struct Evaluation {
    decision: Decision,
    /// Whether an in-flight rule or a lock-out denies.
    is_denied_by_non_rate: bool,
    /// The maximum number of tokens that a rate rule lacks, counting only usage that is the key's
    /// own. 0 if none denies.
    shortfall: u64,
    /// When the rate rule with the longest wait would admit, as its meter counts time. 0 if none
    /// denies.
    admits_at: u64,
    /// The index of the first rate rule that lacks tokens, and the number of the key's last reset
    /// under it.
    first_shortage: Option<(usize, u64)>,
}

impl Evaluation {
    fn new() -> Self {
        Self {
            decision: Decision::UNLIMITED,
            is_denied_by_non_rate: false,
            shortfall: 0,
            admits_at: 0,
            first_shortage: None,
        }
    }

    /// Adds the `decision` of the counter with that `index`, in a plan of `counter_count`.
    fn add_decision(&mut self, counter_count: usize, index: usize, decision: Decision) {
        self.decision = self.decision.combine(if counter_count > 1 {
            decision.with_index(index)
        } else {
            decision
        });
    }

    /// Adds the `update` of the counter with that `index` in `counters`, for a request of `cost`.
    fn add_update<C: Counter>(&mut self, counters: &[C], index: usize, update: &Update, cost: u64) {
        let decision = update.decision;
        self.add_decision(counters.len(), index, decision);
        if decision.is_allowed() {
            return;
        }
        if counters[index].get_role() != Role::Rate {
            self.is_denied_by_non_rate = true;
        } else if !decision.has_verdict(Verdict::Full) && !update.is_shared {
            let shortfall = update
                .usage
                .saturating_add(cost)
                .saturating_sub(counters[index].get_rule().size());
            self.shortfall = self.shortfall.max(shortfall).max(1);
            self.first_shortage
                .get_or_insert((index, update.reset_number));
            let wait = if decision.has_verdict(Verdict::Deny) {
                decision.wait
            } else {
                u64::MAX
            };
            self.admits_at = self.admits_at.max(update.now.saturating_add(wait));
        }
    }
}

fn iter_indexes<C: Counter>(counters: &[C], role: Role) -> impl Iterator<Item = usize> + Clone {
    (0..counters.len()).filter(move |&index| counters[index].get_role() == role)
}

fn find_role<C: Counter>(counters: &[C], role: Role) -> Option<usize> {
    iter_indexes(counters, role).next()
}

/// Evaluates the in-flight rule and the lock-out.
fn evaluate_non_rate_rules<C: Counter>(counters: &[C], key: KeyHash) -> Evaluation {
    let mut evaluation = Evaluation::new();
    for (index, counter) in counters
        .iter()
        .enumerate()
        .filter(|(_, counter)| counter.get_role() != Role::Rate)
    {
        evaluation.add_update(counters, index, &apply(counter, key, Request::Peek(0)), 0);
    }
    evaluation
}

/// Adds each rate rule's evaluation of `cost` to `evaluation`. With `is_charging`, the key is
/// converted to these rules.
fn evaluate_rates<C: Counter>(
    counters: &[C],
    key: KeyHash,
    cost: u64,
    is_charging: bool,
    evaluation: &mut Evaluation,
) {
    let request = if is_charging && !evaluation.is_denied_by_non_rate {
        Request::Probe(cost)
    } else {
        Request::Peek(cost)
    };
    let has_lockout = find_role(counters, Role::Lockout).is_some();
    for index in iter_indexes(counters, Role::Rate) {
        evaluation.add_update(
            counters,
            index,
            &apply_in_plan(&counters[index], key, request, has_lockout),
            cost,
        );
    }
}

fn evaluate<C: Counter>(counters: &[C], key: KeyHash, cost: u64, is_charging: bool) -> Evaluation {
    let mut evaluation = evaluate_non_rate_rules(counters, key);
    evaluate_rates(counters, key, cost, is_charging, &mut evaluation);
    evaluation
}

/// Returns what a check of `cost` would decide, with the balance before that cost. Stores nothing.
pub(crate) fn peek<C: Counter>(counters: &[C], key: KeyHash, cost: u64) -> Decision {
    evaluate(counters, key, cost, false)
        .decision
        .with_finite_denial()
}

/// [`peek`] for a call that will consume `cost` if other limits admit it too. A denial is final,
/// and starts any lock-out.
pub(crate) fn forecast<C: Counter>(counters: &[C], key: KeyHash, cost: u64) -> Decision {
    let evaluation = evaluate(counters, key, cost, true);
    if evaluation.decision.is_allowed() {
        evaluation.decision
    } else {
        finalize_denial(counters, key, cost, &evaluation)
    }
}

/// Consumes `cost` under every counter, or under none.
pub(crate) fn consume<C: Counter>(
    counters: &[C],
    key: KeyHash,
    cost: u64,
    mode: Mode,
) -> Admission {
    let max_wait_nanos = if let Mode::Reserve { max_wait_nanos } = mode {
        Some(max_wait_nanos)
    } else {
        None
    };
    // Several counters' queues need not agree on a time, so their callers wait until all have
    // capacity, and retry.
    let has_one_rate = iter_indexes(counters, Role::Rate).count() == 1;
    let mut evaluation = evaluate_non_rate_rules(counters, key);
    if !has_one_rate || evaluation.is_denied_by_non_rate {
        evaluate_rates(counters, key, cost, true, &mut evaluation);
    }

    let mut is_queued = false;
    if evaluation.decision.is_allowed()
        && max_wait_nanos.is_none_or(|max_wait| evaluation.decision.wait <= max_wait)
    {
        let mut admission = Admission::new(Decision::UNLIMITED, cost);
        let queue_wait_nanos = max_wait_nanos.filter(|_| has_one_rate);
        (evaluation, is_queued) =
            charge_rates(counters, key, queue_wait_nanos, &mut admission.undo);
        let is_in_time = max_wait_nanos.is_none_or(|max_wait| evaluation.decision.wait <= max_wait);
        if mode == Mode::Enter && evaluation.decision.is_allowed() {
            acquire_permit(counters, key, &mut evaluation, &mut admission);
        }
        if evaluation.decision.is_allowed() && is_in_time {
            admission.decision = evaluation.decision;
            return admission;
        }
        if admission.undo.charged != 0 {
            settle(counters, key, &admission.undo, cost);
            // Trying again could let two callers roll back for each other without end. This only
            // finds the longest wait.
            let reevaluation = evaluate(counters, key, cost, false);
            if !reevaluation.decision.is_allowed() {
                evaluation = reevaluation;
            } else if !evaluation.decision.is_allowed() {
                evaluation.decision.remaining = reevaluation.decision.remaining;
                evaluation.shortfall = 0;
            }
        }
    }

    if let Some(max_wait) =
        max_wait_nanos.filter(|_| !is_queued && !evaluation.is_denied_by_non_rate)
    {
        add_delays(counters, key, max_wait, &mut evaluation);
    }
    let decision = &mut evaluation.decision;
    match max_wait_nanos.filter(|_| !is_queued && decision.wait > 0) {
        // A denial reports when the same call would succeed.
        Some(max_wait) if decision.wait > max_wait => {
            decision.wait -= max_wait;
            if decision.is_allowed() {
                *decision = decision.with_verdict(Verdict::Deny);
                evaluation.shortfall = 1;
            }
        }
        Some(_) => {
            return Admission {
                should_retry: true,
                ..Admission::new(decision.with_finite_denial(), cost)
            };
        }
        None => {}
    }
    Admission::new(finalize_denial(counters, key, cost, &evaluation), cost)
}

/// For a reservation that has not been admitted: a leaky bucket would delay it until that is empty,
/// which can be later than when it has capacity. If the longest such delay is beyond
/// `max_wait_nanos`, it becomes the wait of `evaluation`.
fn add_delays<C: Counter>(
    counters: &[C],
    key: KeyHash,
    max_wait_nanos: u64,
    evaluation: &mut Evaluation,
) {
    let decision = &mut evaluation.decision;
    if !decision.is_allowed() && !decision.has_verdict(Verdict::Deny) {
        return;
    }
    // An admission is about the rule with the least balance, which need not have the delay.
    let mut max_delay = if decision.is_allowed() {
        None
    } else {
        Some((decision.wait, decision.rule_index()))
    };
    for (index, counter) in counters
        .iter()
        .enumerate()
        .filter(|(_, counter)| counter.get_rule().is_leaky())
    {
        let delay = apply(counter, key, Request::Peek(counter.get_rule().size()))
            .decision
            .wait;
        if max_delay.is_none_or(|(wait, other)| delay > wait || (delay == wait && index < other)) {
            max_delay = Some((delay, index));
        }
    }
    if let Some((wait, index)) = max_delay.filter(|&(wait, _)| wait > max_wait_nanos) {
        decision.wait = wait;
        if counters.len() > 1 {
            *decision = decision.with_index(index);
        }
    }
}

/// Charges the cost of `undo` to each rate rule until one denies, and records the charges in
/// `undo`. Also returns whether a queue applied `max_wait_nanos`.
fn charge_rates<C: Counter>(
    counters: &[C],
    key: KeyHash,
    max_wait_nanos: Option<u64>,
    undo: &mut UndoToken,
) -> (Evaluation, bool) {
    let cost = undo.cost;
    let has_lockout = find_role(counters, Role::Lockout).is_some();
    let mut evaluation = Evaluation::new();
    let mut is_queued = false;
    undo.reset_number = counters
        .first()
        .map_or(0, |counter| counter.get_reset_number());
    for index in iter_indexes(counters, Role::Rate) {
        let update = apply_in_plan(
            &counters[index],
            key,
            Request::Consume {
                cost,
                max_wait_nanos,
            },
            has_lockout,
        );
        evaluation.add_update(counters, index, &update, cost);
        is_queued = max_wait_nanos.is_some() && update.can_queue;
        if !update.decision.is_allowed() {
            break;
        }
        if undo.charged == 0 {
            undo.charged_at = update.now;
        }
        if undo.charged == 0 || update.position.delay() > undo.position.delay() {
            undo.queue_index = index as u8;
            undo.position = update.position;
        }
        undo.charged |= 1 << index;
        undo.in_overflow |= u16::from(update.is_in_overflow) << index;
        undo.with_excess |= u16::from(update.has_excess) << index;
    }
    (evaluation, is_queued)
}

/// Takes a permit for `admission`, if there is an in-flight rule. A denial is added to
/// `evaluation`.
fn acquire_permit<C: Counter>(
    counters: &[C],
    key: KeyHash,
    evaluation: &mut Evaluation,
    admission: &mut Admission,
) {
    let Some(index) = find_role(counters, Role::InFlight) else {
        return;
    };
    let max_permits = counters[index].get_rule().count;
    let denial = match counters[index].acquire_permit(key, max_permits) {
        Ok(Some(lease)) => {
            admission.permit = Some(lease);
            return;
        }
        Ok(None) => evaluate_in_flight(max_permits, max_permits),
        Err(_) => Decision::FULL,
    };
    evaluation.add_decision(counters.len(), index, denial);
    evaluation.is_denied_by_non_rate = true;
}

/// Returns the final denial for an `evaluation` of `cost`. If that is by a rate rule, it starts the
/// plan's lock-out.
fn finalize_denial<C: Counter>(
    counters: &[C],
    key: KeyHash,
    cost: u64,
    evaluation: &Evaluation,
) -> Decision {
    let denial = evaluation.decision.with_finite_denial();
    let is_by_a_rate = !evaluation.is_denied_by_non_rate && evaluation.shortfall > 0;
    let Some(lockout) = find_role(counters, Role::Lockout)
        .filter(|_| is_by_a_rate)
        .map(|index| &counters[index])
    else {
        return denial;
    };
    let mut cause = LockoutCause {
        shortfall: evaluation.shortfall,
        ..LockoutCause::default()
    };
    if let Some((index, reset_number)) = evaluation.first_shortage {
        cause.reset_number = reset_number;
        // With an identifier, the lock-out needs a record, and its denials the general path.
        if iter_indexes(counters, Role::Rate).count() > 1 {
            cause.counter_id = get_counter_id(counters, index);
        }
    }
    let is_started = apply(lockout, key, Request::StartLockout(cause)).is_changed;
    if is_started {
        // A settlement may have returned the missing tokens before it could see this lock-out. A
        // settlement has a fence between its swap and its reading of the lock-out, so one of the
        // two sees the other.
        fence(SeqCst);
        let mut rates = Evaluation::new();
        evaluate_rates(counters, key, cost, false, &mut rates);
        let fits_now = rates.decision.is_allowed() && rates.decision.wait == 0;
        // Tokens that have refilled meanwhile are no reason to end the lock-out.
        if fits_now
            && lockout
                .get_clock()
                .exact_now()
                .wrapping_add(lockout.get_time_offset())
                < evaluation.admits_at
        {
            apply(lockout, key, Request::Clear);
        } else if (1..evaluation.shortfall).contains(&rates.shortfall) {
            // A settlement returned a part of the missing tokens, so later settlements need to
            // return only the rest.
            let amount = evaluation.shortfall - rates.shortfall;
            let LockoutCause {
                counter_id,
                reset_number,
                ..
            } = cause;
            apply(
                lockout,
                key,
                Request::ShortenLockout {
                    amount,
                    counter_id,
                    reset_number,
                    refund_deadline: u64::MAX,
                },
            );
        }
    }
    let lockout_wait = apply(lockout, key, Request::Peek(0)).decision.wait;
    if denial.has_verdict(Verdict::Deny) {
        Decision {
            wait: denial.wait.max(lockout_wait),
            ..denial
        }
    } else {
        denial
    }
}

/// Consumes as many tokens as there are, up to `max_cost`, and returns how many. With none, the
/// decision is the denial of one.
pub(crate) fn take_up_to<C: Counter>(
    counters: &[C],
    key: KeyHash,
    max_cost: u64,
) -> (u64, Decision) {
    loop {
        let cost = max_cost.min(peek(counters, key, 0).remaining.max(1));
        let decision = consume(counters, key, cost, Mode::Check).decision;
        if decision.is_allowed() {
            return (cost, decision);
        }
        let has_lost_race = decision.reason() == Some(Reason::OverLimit)
            || decision.has_verdict(Verdict::Full) && decision.wait > 0;
        if cost <= 1 || !has_lost_race {
            return (0, decision);
        }
    }
}

/// Applies a `request` that needs no agreement between the counters: a charge, a refund or a reset.
/// The decision has the least balance. Only a reset concerns a lock-out.
pub(crate) fn apply_to_all<C: Counter>(counters: &[C], key: KeyHash, request: Request) -> Decision {
    let has_lockout = find_role(counters, Role::Lockout).is_some();
    let mut evaluation = Evaluation::new();
    for (index, counter) in counters.iter().enumerate() {
        let role = counter.get_role();
        if let (Role::Rate, Request::Refund(amount)) = (role, request)
            && let Some(decision) = try_refund(counter, key, amount, AnyClock(&pin()))
        {
            evaluation.add_decision(counters.len(), index, decision);
        } else if role == Role::Rate || (role == Role::Lockout && matches!(request, Request::Reset))
        {
            evaluation.add_update(
                counters,
                index,
                &apply_in_plan(counter, key, request, has_lockout),
                0,
            );
        }
    }
    evaluation.decision
}

/// Charges `amount` beyond the cost of the admission that `undo` is for. A window whose debt has
/// expired since is not charged.
pub(crate) fn charge_overrun<C: Counter>(
    counters: &[C],
    key: KeyHash,
    amount: u64,
    undo: &UndoToken,
) {
    let has_lockout = find_role(counters, Role::Lockout).is_some();
    // An admission that charged nothing may have no time.
    let scheduled_at = (undo.charged_at != 0).then(|| {
        undo.to_settlement(undo.queue_index.into(), 0)
            .get_scheduled_time()
    });
    for counter in counters
        .iter()
        .filter(|counter| counter.get_role() == Role::Rate)
    {
        let get_time = || {
            counter
                .get_clock()
                .now()
                .wrapping_add(counter.get_time_offset())
        };
        let is_expired =
            scheduled_at.is_some_and(|time| has_debt_expired(counter.get_rule(), time, get_time));
        // A probe stores the state's conversion, as every call with a cost does.
        let request = if is_expired {
            Request::Probe(amount)
        } else {
            Request::Charge(amount)
        };
        let _ = apply_in_plan(counter, key, request, has_lockout);
    }
}

/// Returns whether `rule` is a window whose debt expires, and the one that contains `scheduled_at`
/// has ended by the time that `get_time` returns.
pub(crate) fn has_debt_expired(
    rule: Rule,
    scheduled_at: u64,
    get_time: impl FnOnce() -> u64,
) -> bool {
    rule.has_expiring_debt()
        && Meter::new(rule, scheduled_at).get_refund_deadline(scheduled_at) <= get_time()
}

/// Returns the header values for a `decision` that these counters have just made.
pub(crate) fn get_headers<C: Counter>(counters: &[C], decision: Decision) -> Headers {
    let counter = counters.get(decision.rule_index()).or(counters.last());
    let Some(counter) = counter.filter(|_| decision.remaining != Decision::UNLIMITED.remaining)
    else {
        return Headers::default();
    };
    let size = counter.get_rule().size();
    if !decision.is_allowed() {
        return Headers::for_denial(decision, size);
    }
    let Some(meter) = counter.get_current_meter() else {
        return Headers::default();
    };
    meter.get_headers(
        decision,
        size,
        counter
            .get_clock()
            .now()
            .wrapping_add(counter.get_time_offset()),
    )
}

/// Returns the usage of `key` under each counter. Stores nothing.
pub(crate) fn get_usage<C: Counter>(counters: &[C], key: KeyHash) -> Vec<RuleUsage> {
    let get_rule_usage = |counter: &C| {
        let rule = counter.get_rule();
        let update = apply(counter, key, Request::Peek(rule.size()));
        let decision = update.decision;
        match counter.get_role() {
            Role::InFlight => RuleUsage::for_in_flight(rule, update.usage),
            Role::Lockout => RuleUsage::for_lockout(rule, decision.wait),
            Role::Rate => RuleUsage::for_rate(
                rule,
                update.total_usage,
                decision.remaining,
                (decision.is_allowed() || decision.wait > 0).then_some(decision.wait),
                || Some((counter.get_current_meter()?, update.now)),
            ),
        }
    };
    counters.iter().map(get_rule_usage).collect()
}
