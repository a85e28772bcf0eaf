//! The one compare-and-swap loop of the general path: load a key's state, change it, and store it.
//!
//! The time is read after the key, on every attempt, so a thread that was delayed never evaluates a
//! new state at an old time.

use crate::algorithm::{
    Conversion, LockoutCause, QueuePosition, Settlement, State, evaluate_in_flight,
};
use crate::clock::MAX_LAG_NANOS;
use crate::key::KeyHash;
use crate::memory::{Pin, pin};
use crate::store::{ChargeStatus, Counter, CounterError, Location, Role, Target};
use crate::sync::select_size;
use crate::{Decision, Verdict};

/// An operation on one key under one counter.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    /// Evaluates this cost, and stores nothing.
    Peek(u64),
    /// Evaluates this cost for a call that is about to consume. Unless the cost is 0, stores the
    /// state's conversion to the counter's rule.
    Probe(u64),
    /// Consumes `cost` if it fits, or can be queued within `max_wait_nanos`.
    Consume {
        cost: u64,
        max_wait_nanos: Option<u64>,
    },
    /// Consumes this amount whether or not it fits.
    Charge(u64),
    Refund(u64),
    /// Restores the full balance, and voids earlier admissions' settlements.
    Reset,
    /// Restores the full balance, and voids nothing.
    Clear,
    Settle(Settlement, Target),
    /// Starts a lock-out, unless there is one.
    StartLockout(LockoutCause),
    /// Makes a lock-out last for at least this many nanoseconds from now.
    ExtendLockout(u64),
    /// See [`State::may_be_caused_by`] and [`State::shorten_lockout`].
    ShortenLockout {
        amount: u64,
        counter_id: u64,
        reset_number: u64,
        refund_deadline: u64,
    },
}

/// The result of a [`Request`].
#[derive(Clone, Copy)]
pub(crate) struct Update {
    /// The decision under the counter's own rule.
    pub(crate) decision: Decision,
    /// The tokens that the key has in use afterwards under that rule, rounded up, with debt and
    /// without excess.
    pub(crate) usage: u64,
    /// The tokens that the key has in use afterwards, including the excess.
    pub(crate) total_usage: u64,
    /// The time of the decision.
    pub(crate) now: u64,
    pub(crate) position: QueuePosition,
    /// The number of the key's last reset, or 0.
    pub(crate) reset_number: u64,
    pub(crate) is_changed: bool,
    /// For a settlement: whether a reset has voided it.
    pub(crate) is_voided_by_reset: bool,
    pub(crate) is_in_overflow: bool,
    /// Whether the usage may include other keys'.
    pub(crate) is_shared: bool,
    pub(crate) has_excess: bool,
    /// Whether a reservation could have been given a later time.
    pub(crate) can_queue: bool,
}

impl Update {
    fn new(decision: Decision) -> Self {
        Self {
            decision,
            usage: 0,
            total_usage: 0,
            now: 0,
            position: QueuePosition::default(),
            reset_number: 0,
            is_changed: false,
            is_voided_by_reset: false,
            is_in_overflow: false,
            is_shared: false,
            has_excess: false,
            can_queue: false,
        }
    }
}

/// Pauses for some hundreds of nanoseconds after a lost race, and longer after `earlier_losses`. A
/// cache line takes that long to cross between cores, so callers that run in bursts have higher
/// throughput than callers that alternate.
#[inline(always)]
pub(super) fn back_off(earlier_losses: usize) {
    for _ in 0..select_size(if earlier_losses == 0 { 31 } else { 288 }, 0) {
        std::hint::spin_loop();
    }
}

/// Applies `request` to `key` under `counter`.
pub(crate) fn apply<C: Counter>(counter: &C, key: KeyHash, request: Request) -> Update {
    apply_in_plan(counter, key, request, false)
}

/// [`apply`] for a counter of a plan that has a lock-out if `has_lockout`. A key then records any
/// usage that it inherits from an overflow bucket, so that it is not locked out for that.
pub(super) fn apply_in_plan<C: Counter>(
    counter: &C,
    key: KeyHash,
    request: Request,
    has_lockout: bool,
) -> Update {
    if counter.get_role() == Role::InFlight {
        return peek_permits(counter, key);
    }
    let mut call = Call {
        counter,
        key,
        request,
        has_lockout,
        is_exact: false,
    };
    let mut state = State::default();
    let mut loss_count = 0;
    let update = loop {
        match call.run_attempt(&mut state, &pin()) {
            Attempt::Done(update) => break update,
            Attempt::Repeat => {}
            Attempt::LostRace => {
                back_off(loss_count);
                loss_count += 1;
            }
            Attempt::Failed => {
                break Update {
                    now: state.now,
                    ..Update::new(Decision::FULL)
                };
            }
        }
    };
    counter.run_maintenance(update.now);
    update
}

fn peek_permits<C: Counter>(counter: &C, key: KeyHash) -> Update {
    counter.run_maintenance(counter.get_clock().now());
    match counter.count_permits(key) {
        Ok(count) => Update {
            usage: count,
            ..Update::new(evaluate_in_flight(count, counter.get_rule().count))
        },
        Err(_) => Update::new(Decision::FULL),
    }
}

enum Attempt {
    Done(Update),
    /// The attempt made progress, or observed another thread's progress, and must be repeated at
    /// once.
    Repeat,
    LostRace,
    /// The store has no capacity.
    Failed,
}

/// The state of one request across its attempts.
struct Call<'a, C> {
    counter: &'a C,
    key: KeyHash,
    request: Request,
    has_lockout: bool,
    /// Whether to read the slower clock, which does not lag.
    is_exact: bool,
}

impl<C: Counter> Call<'_, C> {
    fn run_attempt(&mut self, state: &mut State, pin: &Pin) -> Attempt {
        let counter = self.counter;
        let target = if let Request::Settle(_, target) = self.request {
            target
        } else {
            Target::Key
        };
        let (entry, location) = match counter.load(self.key, target, self.is_exact, state, pin) {
            Ok(loaded) => loaded,
            Err(CounterError::Raced) => return Attempt::Repeat,
            Err(CounterError::NoCapacity) => return Attempt::Failed,
        };
        if location == Location::Inserting {
            state.inherit(self.has_lockout && counter.get_role() == Role::Rate);
        }
        // A lock-out's overflow record is the key's alone.
        let is_shared_bucket = location == Location::Overflow && counter.get_role() == Role::Rate;
        let other_keys_meter = (is_shared_bucket && !state.is_empty()).then_some(state.meter);
        let mut update = self.apply_request(&entry, state, is_shared_bucket);
        // A denial this close may be due only to the fast clock's lag.
        if update.decision.has_verdict(Verdict::Deny)
            && update.decision.wait <= MAX_LAG_NANOS
            && !self.is_exact
        {
            self.is_exact = true;
            return Attempt::Repeat;
        }

        let is_charging = update.decision.is_allowed()
            && matches!(
                self.request,
                Request::Consume { .. }
                    | Request::Charge(_)
                    | Request::StartLockout(_)
                    | Request::ExtendLockout(_)
            );
        let is_reset = matches!(self.request, Request::Reset) && is_shared_bucket;
        if location == Location::Overflow && update.is_changed && (is_charging || is_reset) {
            match counter.begin_insert(&entry, state.now, is_reset, pin) {
                Ok(()) | Err(CounterError::Raced) => return Attempt::Repeat,
                Err(CounterError::NoCapacity) => {}
            }
            // The bucket holds other keys' usage too, so one key can neither clear it nor leave a
            // debt in it.
            if is_reset {
                self.request = Request::Refund(0);
                return Attempt::Repeat;
            }
            if is_shared_bucket && update.usage > state.meter.rule.size() {
                self.request = Request::Peek(0);
                return match self.run_attempt(state, pin) {
                    Attempt::Done(peek) => Attempt::Done(Update::new(Decision {
                        remaining: peek.decision.remaining,
                        ..Decision::FULL
                    })),
                    _ => Attempt::Failed,
                };
            }
        }

        // A key must not be left inserting, since nothing else would release its slot.
        let completes_insert =
            location == Location::Inserting && !matches!(self.request, Request::Peek(_));
        if update.is_changed || completes_insert {
            // A key under a faster plan must not refill what other keys have consumed.
            if let Some(meter) = other_keys_meter
                && meter.is_slower_than(&state.meter)
            {
                state.convert(&meter, Conversion::KeepUsage);
            }
            match counter.store(&entry, state, pin) {
                Ok(()) => {}
                Err(CounterError::Raced) if location == Location::Own && update.usage > 1 => {
                    return Attempt::LostRace;
                }
                Err(CounterError::Raced) => return Attempt::Repeat,
                Err(CounterError::NoCapacity) => return Attempt::Failed,
            }
        }
        update.is_in_overflow = location == Location::Overflow;
        // A host file loads every new key from its overflow bucket, which is usually empty.
        update.is_shared = (is_shared_bucket && !state.is_empty()) || state.is_inherited();
        if is_charging && update.is_changed {
            let status = counter.verify_charge(&entry, pin);
            if status == ChargeStatus::Uncertain {
                self.roll_back_charge(&update);
            }
            if status != ChargeStatus::Counted {
                return Attempt::Repeat;
            }
        }

        // A correction is made under the state's own rule, and is reported under the counter's.
        if matches!(
            self.request,
            Request::Refund(_) | Request::Reset | Request::Clear
        ) {
            counter.convert(&entry, state);
            update.decision = self.report_balance(state);
        }
        if is_shared_bucket
            && !update.decision.is_allowed()
            && self.get_cost() <= state.meter.rule.size()
        {
            update.decision = update.decision.with_verdict(Verdict::Full);
        }
        Attempt::Done(update)
    }

    /// Applies the request to a loaded `state`. `is_shared_bucket` if other keys have that state
    /// too.
    fn apply_request(
        &self,
        entry: &C::Entry<'_>,
        state: &mut State,
        is_shared_bucket: bool,
    ) -> Update {
        let counter = self.counter;
        let mut update = Update::new(Decision::UNLIMITED);
        let was_empty = state.is_empty();
        // An empty state means the same under every rule, and a shared one keeps its rule until it
        // is charged. So their conversions need not be stored.
        let convert =
            |state: &mut State| counter.convert(entry, state) && !was_empty && !is_shared_bucket;
        match self.request {
            Request::Peek(_) | Request::Probe(_) if counter.get_role() == Role::Lockout => {
                update.decision = state.meter.evaluate_lockout(state.value, state.now);
            }
            Request::Peek(cost) => {
                convert(state);
                update.decision = state.peek(cost);
            }
            Request::Probe(cost) => {
                update.is_changed = convert(state) && cost > 0;
                update.decision = state.peek(cost);
            }
            Request::Consume {
                cost,
                max_wait_nanos,
            } => {
                update.is_changed = convert(state) && cost > 0;
                update.can_queue = state.meter.can_queue() && !is_shared_bucket;
                (update.decision, update.position) = match max_wait_nanos {
                    // Other keys would have to wait in this key's queue.
                    Some(_) if is_shared_bucket => state.consume(cost, Some(0)),
                    _ => state.consume(cost, max_wait_nanos),
                };
                update.is_changed |= update.decision.is_allowed() && cost > 0;
            }
            Request::Charge(amount) => {
                convert(state);
                update.is_changed = amount > 0;
                if counter.get_rule().has_expiring_debt() {
                    state.charge_within_window(amount);
                } else {
                    state.charge(amount);
                }
                update.decision = self.report_balance(state);
            }
            Request::Refund(_) | Request::Clear if is_shared_bucket => {}
            Request::Refund(_) | Request::Clear | Request::Reset if was_empty => {}
            Request::Refund(amount) => {
                state.refund(amount);
                update.is_changed = amount > 0;
            }
            Request::Reset if counter.get_role() == Role::Rate => {
                state.reset(counter.allocate_reset_number());
                update.is_changed = true;
            }
            Request::Reset | Request::Clear => {
                state.clear_usage();
                update.is_changed = true;
            }
            Request::Settle(settlement, target) => {
                update.is_voided_by_reset = state.is_reset_since(&settlement)
                    || counter.is_reset_since(entry, settlement.reset_number);
                // Under another period, the tokens cannot be identified any more.
                let is_void = was_empty
                    || (target == Target::OverflowBucket) != is_shared_bucket
                    || state.meter.rule.get_counter_kind() != counter.get_rule().get_counter_kind()
                    || update.is_voided_by_reset;
                update.is_changed = if is_void {
                    false
                } else if counter.is_period_changed_since(entry, settlement.reset_number) {
                    state.settle_after_period_change(&settlement)
                } else {
                    state.settle(&settlement)
                };
            }
            Request::StartLockout(cause) => {
                if was_empty {
                    convert(state);
                    state.start_lockout(cause);
                    update.is_changed = true;
                }
            }
            Request::ExtendLockout(duration_nanos) => {
                convert(state);
                update.is_changed = state.extend_lockout(duration_nanos);
            }
            Request::ShortenLockout {
                amount,
                counter_id,
                reset_number,
                refund_deadline,
            } => {
                update.is_changed = state.may_be_caused_by(counter_id, reset_number)
                    && state.shorten_lockout(amount, refund_deadline);
            }
        }
        update.usage = state.get_usage().ceil() as u64;
        update.has_excess = state.has_excess();
        update.total_usage = if update.has_excess {
            state.get_total_usage()
        } else {
            update.usage
        };
        update.now = state.now;
        update.reset_number = state.get_reset_number();
        update
    }

    fn report_balance(&self, state: &State) -> Decision {
        match self.counter.get_role() {
            Role::Rate => Decision::admitted(state.get_remaining(), 0),
            _ => Decision::UNLIMITED,
        }
    }

    /// Returns the cost that a denial may be about.
    fn get_cost(&self) -> u64 {
        match self.request {
            Request::Peek(cost) | Request::Probe(cost) | Request::Consume { cost, .. } => cost,
            _ => 0,
        }
    }

    /// Rolls back a charge that was stored while its key moved.
    #[cold]
    fn roll_back_charge(&self, update: &Update) {
        let (Request::Consume { cost, .. } | Request::Charge(cost)) = self.request else {
            return;
        };
        let settlement = Settlement {
            cost,
            amount: cost,
            charged_at: update.now,
            reset_number: self.counter.get_reset_number(),
            had_excess: update.has_excess,
            position: update.position,
        };
        let target = if update.is_in_overflow {
            Target::OverflowBucket
        } else {
            Target::Key
        };
        apply(self.counter, self.key, Request::Settle(settlement, target));
    }
}
