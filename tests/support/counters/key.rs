//! One key's counters, reservations, permits and lock-out, and the outcome of each call.

use std::collections::BTreeMap;

use limitry::{Decision, Reason, Verdict};

use super::MILLISECOND;
use super::assignment::Assignment;
use super::fraction::Fraction;
use super::rule::{Algorithm, CounterId, Plan};
use super::state::CounterState;

/// The wait that a denial by an in-flight rule reports.
const IN_FLIGHT_RETRY_NANOS: i128 = 10 * MILLISECOND;
/// Every backend stores a level exactly if it is a multiple of `1 / LEVEL_RESOLUTION` tokens.
const LEVEL_RESOLUTION: i128 = 512;

/// The observable parts of a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub verdict: Verdict,
    pub remaining: u64,
    pub wait: i128,
    pub reason: Option<Reason>,
    pub refusing_rule: Option<usize>,
}

impl Outcome {
    fn admit(remaining: u64, delay: i128) -> Self {
        let verdict = if delay > 0 {
            Verdict::Delay
        } else {
            Verdict::Allow
        };
        Self {
            verdict,
            remaining,
            wait: delay,
            reason: None,
            refusing_rule: None,
        }
    }

    /// Returns a denial by the rule at `rule_index`. `wait` is `None` if no wait is enough.
    fn deny(remaining: u64, wait: Option<i128>, reason: Reason, rule_index: usize) -> Self {
        Self {
            verdict: if wait.is_some() {
                Verdict::Deny
            } else {
                Verdict::Never
            },
            remaining,
            wait: wait.unwrap_or(0),
            reason: Some(reason),
            refusing_rule: Some(rule_index),
        }
    }

    pub fn is_allowed(self) -> bool {
        self.reason.is_none()
    }

    fn extend_wait(&mut self, wait: i128) {
        if self.verdict != Verdict::Never {
            self.wait = self.wait.max(wait);
        }
    }
}

impl From<Decision> for Outcome {
    fn from(decision: Decision) -> Self {
        Self {
            verdict: decision.verdict(),
            remaining: decision.remaining(),
            wait: decision
                .retry_after()
                .unwrap_or(decision.delay())
                .as_nanos() as i128,
            reason: decision.reason(),
            refusing_rule: decision.refusing_rule(),
        }
    }
}

/// Identifies a reservation of a key. Later reservations have higher ids.
pub type ReservationId = u64;

#[derive(Clone, Debug)]
struct OpenReservation {
    cost: u64,
    reserved_at: i128,
    /// Each counter that was charged, and whether it had an excess.
    counters: Vec<(CounterId, bool)>,
    /// Whether the reservation was refundable when the key's last lock-out began.
    lowers_shortfall: bool,
    /// False once a counter has been converted or reset, or the rules have been reloaded, and if
    /// the reservation was made during a lock-out.
    has_unchanged_rules: bool,
}

/// Reservations with an id below `first_valid_id` refund nothing to the counter until `expires_at`.
#[derive(Clone, Copy, Debug)]
struct ResetMarker {
    first_valid_id: ReservationId,
    expires_at: i128,
}

#[derive(Clone, Copy, Debug)]
struct Lockout {
    ends_at: i128,
    shortfall: i128,
}

#[derive(Clone, Debug, Default)]
pub struct KeyState {
    now: i128,
    assignment: Assignment,
    counters: BTreeMap<CounterId, CounterState>,
    reset_markers: BTreeMap<CounterId, ResetMarker>,
    reservations: BTreeMap<ReservationId, OpenReservation>,
    next_reservation_id: ReservationId,
    lockout: Option<Lockout>,
    permit_count: u64,
}

impl KeyState {
    pub fn advance(&mut self, now: i128) {
        self.now = now;
        for state in self.counters.values_mut() {
            state.advance(now);
        }
        self.reset_markers
            .retain(|_, marker| marker.expires_at > now);
        self.lockout.take_if(|lockout| lockout.ends_at <= now);
    }

    /// A reload changes no counter until the key's next charging call.
    pub fn reload(&mut self, assignment: &Assignment) {
        self.assignment = assignment.clone();
        self.mark_rules_changed();
    }

    fn mark_rules_changed(&mut self) {
        for reservation in self.reservations.values_mut() {
            reservation.has_unchanged_rules = false;
        }
    }

    /// Returns the counter that has the usage of `id`: itself, or a predecessor that it has yet to
    /// start from.
    fn find_source(&self, id: CounterId) -> Option<CounterId> {
        let mut candidates = [&id]
            .into_iter()
            .chain(self.assignment.get_predecessors(id))
            .copied();
        candidates.find(|id| self.counters.get(id).is_some_and(|state| !state.is_empty()))
    }

    /// Returns the state of each of the counters of `plan`, converted to its rule.
    fn get_converted_states(&self, plan: &Plan) -> Vec<CounterState> {
        let mut states = Vec::new();
        for (id, &rule) in plan.get_counter_ids().into_iter().zip(&plan.rates) {
            states.push(match self.find_source(id) {
                Some(source) => self.counters[&source].convert(rule),
                None => CounterState::new(rule, self.now),
            });
        }
        states
    }

    /// Stores the counters of `plan` under its rules, and charges each `amount`.
    fn convert_and_charge(&mut self, plan: &Plan, amount: u64) {
        self.convert_and_charge_except(plan, amount, |_| false);
    }

    fn convert_and_charge_except(
        &mut self,
        plan: &Plan,
        amount: u64,
        is_omitted: impl Fn(&CounterState) -> bool,
    ) {
        for (id, mut state) in plan
            .get_counter_ids()
            .into_iter()
            .zip(self.get_converted_states(plan))
        {
            let source = self.find_source(id).unwrap_or(id);
            if self
                .counters
                .remove(&source)
                .is_some_and(|old| old.rule != state.rule)
            {
                self.mark_rules_changed();
            }
            if !is_omitted(&state) {
                state.charge_overrun(amount);
            }
            self.counters.insert(id, state);
        }
    }

    /// Returns whether no backend has to round a level, either as stored or converted to `plan`.
    pub fn is_exact(&self, plan: &Plan) -> bool {
        let states = self.get_converted_states(plan);
        let unit = Fraction::new(1, LEVEL_RESOLUTION);
        self.counters
            .values()
            .chain(&states)
            .all(|state| state.level.is_multiple_of(unit))
    }

    fn get_remaining(&self, plan: &Plan) -> u64 {
        self.get_converted_states(plan)
            .iter()
            .map(CounterState::get_remaining)
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Evaluates the rate rules of `plan` for `cost`. If `accepts_delay` is false, a leaky bucket's
    /// delay is a denial.
    fn evaluate_rates(&self, plan: &Plan, cost: u64, accepts_delay: bool) -> Outcome {
        let remaining = self.get_remaining(plan);
        let mut wait = 0;
        let mut refusing_rule = 0;
        let mut delay = 0;
        for (index, state) in self.get_converted_states(plan).iter().enumerate() {
            let Some(max_level) = state.rule.size.checked_sub(cost) else {
                return Outcome::deny(remaining, None, Reason::OverLimit, index);
            };
            let mut rule_wait = state.get_time_of_level(max_level.into()) - self.now;
            if state.rule.algorithm == Algorithm::LeakyBucket {
                let rule_delay = state.get_time_of_level(Fraction::ZERO) - self.now;
                delay = delay.max(rule_delay);
                if !accepts_delay {
                    rule_wait = rule_delay;
                }
            }
            if rule_wait > wait {
                wait = rule_wait;
                refusing_rule = index;
            }
        }
        if wait > 0 {
            return Outcome::deny(remaining, Some(wait), Reason::OverLimit, refusing_rule);
        }
        Outcome::admit(remaining, delay)
    }

    fn is_in_flight_full(&self, plan: &Plan) -> bool {
        plan.max_in_flight
            .is_some_and(|max_in_flight| self.permit_count >= max_in_flight)
    }

    /// Returns the limit, the used and the remaining count under each rule of `plan`.
    pub fn get_usage(&self, plan: &Plan) -> Vec<[u64; 3]> {
        let states = self.get_converted_states(plan);
        let rates = states
            .iter()
            .map(|state| [state.rule.size, state.get_used(), state.get_remaining()]);
        let permits = plan.max_in_flight.map(|max| {
            [
                max,
                self.permit_count,
                max.saturating_sub(self.permit_count),
            ]
        });
        let is_locked_out = u64::from(self.is_locked_out());
        let lockout = plan
            .lockout_duration
            .map(|_| [1, is_locked_out, 1 - is_locked_out]);
        rates.chain(permits).chain(lockout).collect()
    }

    pub fn is_locked_out(&self) -> bool {
        self.lockout.is_some()
    }

    fn get_lockout(&self, plan: &Plan) -> Option<Lockout> {
        self.lockout.filter(|_| plan.lockout_duration.is_some())
    }

    pub fn peek(&self, plan: &Plan, cost: u64) -> Outcome {
        let mut outcome = self.evaluate_rates(plan, cost, true);
        let mut rule_index = plan.rates.len();
        let has_shorter_wait =
            outcome.verdict == Verdict::Deny && outcome.wait < IN_FLIGHT_RETRY_NANOS;
        if self.is_in_flight_full(plan) && (outcome.is_allowed() || has_shorter_wait) {
            let remaining = if plan.rates.is_empty() {
                0
            } else {
                outcome.remaining
            };
            outcome = Outcome::deny(
                remaining,
                Some(IN_FLIGHT_RETRY_NANOS),
                Reason::InFlight,
                rule_index,
            );
        }
        rule_index += usize::from(plan.max_in_flight.is_some());
        if let Some(lockout) = self.get_lockout(plan) {
            let other_wait = if outcome.is_allowed() {
                0
            } else {
                outcome.wait
            };
            let wait = other_wait.max(lockout.ends_at - self.now);
            let wait = (outcome.verdict != Verdict::Never).then_some(wait);
            outcome = Outcome::deny(0, wait, Reason::LockedOut, rule_index);
        }
        outcome
    }

    fn decide(&mut self, plan: &Plan, cost: u64, accepts_delay: bool) -> Outcome {
        if self.is_in_flight_full(plan) || self.get_lockout(plan).is_some() {
            return self.peek(plan, cost);
        }
        let mut outcome = self.evaluate_rates(plan, cost, accepts_delay);
        if cost > 0 {
            self.convert_and_charge(plan, if outcome.is_allowed() { cost } else { 0 });
        }
        if outcome.is_allowed() {
            return Outcome {
                remaining: self.get_remaining(plan),
                ..outcome
            };
        }
        if let Some(duration) = plan.lockout_duration {
            self.start_lockout(plan, cost, duration);
            outcome.extend_wait(duration);
        }
        outcome
    }

    fn start_lockout(&mut self, plan: &Plan, cost: u64, duration: i128) {
        let mut shortfall = 1;
        let mut cause = None;
        for (id, state) in plan
            .get_counter_ids()
            .into_iter()
            .zip(self.get_converted_states(plan))
        {
            let own_shortfall = (state.level + cost.into() - state.rule.size.into()).ceil();
            shortfall = shortfall.max(own_shortfall);
            if own_shortfall > 0 && plan.rates.len() > 1 {
                cause.get_or_insert(id);
            }
        }
        self.lockout = Some(Lockout {
            ends_at: self.now + duration,
            shortfall,
        });
        let mut reservations = std::mem::take(&mut self.reservations);
        for (&id, reservation) in &mut reservations {
            reservation.lowers_shortfall = reservation
                .counters
                .iter()
                .filter(|&&(counter, _)| cause.is_none_or(|cause| counter == cause))
                .any(|&(counter, _)| self.is_refundable(id, reservation.reserved_at, counter));
        }
        self.reservations = reservations;
    }

    pub fn check(&mut self, plan: &Plan, cost: u64) -> Outcome {
        self.decide(plan, cost, true)
    }

    /// Returns the tokens that were granted, and the outcome.
    pub fn take_up_to(&mut self, plan: &Plan, max_cost: u64) -> (u64, Outcome) {
        let cost = max_cost.min(self.get_remaining(plan).max(1));
        let outcome = self.check(plan, cost);
        (if outcome.is_allowed() { cost } else { 0 }, outcome)
    }

    /// Checks `cost`. An admission takes a permit if `plan` has an in-flight rule.
    pub fn enter(&mut self, plan: &Plan, cost: u64) -> Outcome {
        let outcome = self.check(plan, cost);
        self.permit_count += u64::from(outcome.is_allowed() && plan.max_in_flight.is_some());
        outcome
    }

    pub fn release_permit(&mut self) {
        self.permit_count -= 1;
    }

    pub fn charge(&mut self, plan: &Plan, amount: u64) -> Outcome {
        if amount > 0 {
            self.convert_and_charge(plan, amount);
        }
        Outcome::admit(self.get_remaining(plan), 0)
    }

    pub fn refund(&mut self, plan: &Plan, amount: u64) -> Outcome {
        for id in plan.get_counter_ids() {
            if let Some(state) = self
                .find_source(id)
                .and_then(|id| self.counters.get_mut(&id))
            {
                state.refund(amount.into());
            }
        }
        Outcome::admit(self.get_remaining(plan), 0)
    }

    pub fn reset(&mut self, plan: &Plan) -> Outcome {
        for (id, state) in std::mem::take(&mut self.counters) {
            if state.is_empty() {
                continue;
            }
            let mut expires_at = state.get_empty_time();
            if state.rule.algorithm.is_bucket() {
                expires_at = expires_at.max(self.now + state.rule.get_refill_duration());
            }
            if let Some(earlier) = self.reset_markers.get(&id) {
                expires_at = expires_at.max(earlier.expires_at);
            }
            let first_valid_id = self.next_reservation_id;
            self.reset_markers.insert(
                id,
                ResetMarker {
                    first_valid_id,
                    expires_at,
                },
            );
        }
        self.lockout = None;
        self.mark_rules_changed();
        Outcome::admit(self.get_remaining(plan), 0)
    }

    /// Reserves `cost` with a maximum wait of 0. The id is `None` after a denial.
    pub fn reserve(&mut self, plan: &Plan, cost: u64) -> (Outcome, Option<ReservationId>) {
        let outcome = self.decide(plan, cost, false);
        if !outcome.is_allowed() {
            return (outcome, None);
        }
        let ids = plan.get_counter_ids().into_iter();
        let reservation = OpenReservation {
            cost,
            reserved_at: self.now,
            counters: ids
                .map(|id| {
                    (
                        id,
                        self.counters.get(&id).is_some_and(CounterState::has_excess),
                    )
                })
                .collect(),
            lowers_shortfall: false,
            has_unchanged_rules: self.lockout.is_none(),
        };
        let id = self.next_reservation_id;
        self.next_reservation_id += 1;
        self.reservations.insert(id, reservation);
        (outcome, Some(id))
    }

    fn is_refundable(&self, id: ReservationId, reserved_at: i128, counter: CounterId) -> bool {
        let marker = self.reset_markers.get(&counter);
        let state = self.counters.get(&counter);
        marker.is_none_or(|marker| id >= marker.first_valid_id)
            && state.is_some_and(|state| self.now < state.get_refund_deadline(reserved_at))
    }

    /// Returns whether all backends must agree on the settlement of `id`. During a lock-out they
    /// need not once the rules have changed, because none of them records which reservations were
    /// refundable when the lock-out began. Nor need they for a fixed window that had an excess from
    /// an earlier window: the process stores the sum, so it refunds the excess first.
    /// A reservation under no rate rule may not know its time, and so whether its debt has expired.
    pub fn is_settlement_specified(&self, plan: &Plan, id: ReservationId) -> bool {
        let reservation = &self.reservations[&id];
        let has_carried_excess = reservation.counters.iter().any(|&(counter, had_excess)| {
            had_excess && counter.algorithm == Algorithm::FixedWindow
        });
        let needs_unknown_time =
            reservation.counters.is_empty() && plan.rates.iter().any(|rule| rule.has_expiring_debt);
        (self.lockout.is_none() || reservation.has_unchanged_rules)
            && !has_carried_excess
            && !needs_unknown_time
    }

    /// Settles a reservation at `actual_cost`. An overrun is charged under `plan`.
    pub fn settle(&mut self, plan: &Plan, id: ReservationId, actual_cost: u64) {
        let reservation = self
            .reservations
            .remove(&id)
            .expect("the reservation is open");
        let Some(amount) = reservation.cost.checked_sub(actual_cost) else {
            let now = self.now;
            let has_debt_expired = |state: &CounterState| {
                state.rule.has_expiring_debt
                    && state.get_refund_deadline(reservation.reserved_at) <= now
            };
            self.convert_and_charge_except(plan, actual_cost - reservation.cost, has_debt_expired);
            return;
        };
        for (counter, had_excess) in reservation.counters {
            if self.is_refundable(id, reservation.reserved_at, counter) {
                let state = self
                    .counters
                    .get_mut(&counter)
                    .expect("the counter is stored");
                state.settle(amount.into(), reservation.reserved_at, had_excess);
            }
        }
        if let Some(lockout) = &mut self.lockout
            && reservation.lowers_shortfall
        {
            lockout.shortfall -= i128::from(amount);
        }
        self.lockout.take_if(|lockout| lockout.shortfall <= 0);
    }

    /// Reserves each of `costs` with no maximum wait, and then cancels them all. `plan` has one
    /// rule, which is a bucket or a fixed window, and no cost is above its size.
    pub fn queue_and_cancel(&mut self, plan: &Plan, costs: &[u64]) -> Vec<Outcome> {
        self.convert_and_charge(plan, 0);
        let mut state = self.get_converted_states(plan).remove(0);
        let mut outcomes = Vec::new();
        for &cost in costs {
            let charge_time = state.get_time_of_level((state.rule.size - cost).into());
            let start_time = match state.rule.algorithm {
                Algorithm::LeakyBucket => state.get_time_of_level(Fraction::ZERO),
                _ => charge_time,
            };
            state.advance(charge_time);
            state.charge(cost.into());
            let remaining = if charge_time > self.now {
                0
            } else {
                state.get_remaining()
            };
            outcomes.push(Outcome::admit(remaining, start_time - self.now));
        }
        outcomes
    }
}
