//! An outgoing call's wait under a limit, for its tokens and for a permit. The result is that of an
//! [`Operation::Enter`].
//!
//! With no in-flight rule, the call reserves its tokens. With one it cannot, since the time of the
//! next release is unknown, and calls whose scheduled times had passed meanwhile would start
//! together. So the call peeks, and enters if every rule would admit it.
//!
//! A call that must retry joins the limit's [`WaitQueue`], as does any call that arrives after it.
//! Only the head of the queue retries: when this process releases a permit, or when its tokens are
//! due. A release by another process sends no notification, so in a host file or Redis the head
//! also retries at the denial's retry time.
//!
//! A call that has slept until its scheduled time peeks once more, and starts again if its key has
//! been paused meanwhile.

use std::ops::ControlFlow;
use std::task::Waker;
use std::time::Duration;

use super::deadline_check::DeadlineCheck;
use crate::algorithm::evaluate_in_flight;
use crate::clock::to_nanos;
use crate::key::KeyHash;
use crate::limiter::query::{Holdings, PendingCall, Progress};
use crate::limiter::reservation::SharedOwner;
use crate::memory::pin;
use crate::registry::state::backend::Backend;
use crate::registry::state::entry::Entry;
use crate::registry::state::outcome_counters::CallOutcome;
use crate::wait_queue::{WaitQueue, WaitRequest, WaitStatus, Waiter};
use crate::{
    Decision, Headers, Key, Limit, Operation, Query, Reason, Reservation, Source, Verdict,
};

/// The maximum time between retries, since a refund, a reset or Redis's recovery can end a rate
/// rule's denial early.
const MAX_RETRY_NANOS: u64 = 1_000_000_000;

pub(crate) struct LimitWait {
    limit: Limit,
    /// For `Key::Bytes`, a placeholder whose contents are in `key_bytes`.
    key: Key<'static>,
    key_bytes: Box<[u8]>,
    cost: u64,
    arrived_at: u64,
    deadline: u64,
    stage: Stage,
    /// The call's position in the limit's queue.
    waiter: Option<Waiter<KeyHash>>,
    /// The call's position among those that are still waiting for a bulkhead.
    guard_waiter: Option<Waiter<KeyHash>>,
    deadline_check: Option<Box<DeadlineCheck>>,
    /// Whether the current attempt may have been admitted with a delay.
    was_delayed: bool,
}

enum Stage {
    New,
    Queued,
    Peeking(Query),
    Entering {
        query: Query,
        is_first_step: bool,
    },
    Reserving(Query),
    Delayed(Reservation),
    /// The first query is an admission, and the second looks for a pause.
    Confirming(Box<[Query; 2]>),
}

/// The properties of the active policy that affect one call.
struct Conditions {
    key_hash: KeyHash,
    is_enforced: bool,
    has_in_flight_rule: bool,
    can_delay: bool,
    is_local: bool,
    is_in_process: bool,
}

impl Limit {
    /// For the client adapters: starts a wait of up to `max_wait` for `cost` tokens of `key`, and
    /// for any permit. Dropping the query before it has ended cancels its reservation.
    #[doc(hidden)]
    pub fn wait_to_enter(&self, key: Key<'_>, cost: u64, max_wait: Duration) -> Query {
        Query::start(LimitWait::new(self, key, cost, max_wait))
    }
}

impl SharedOwner for Entry {
    fn get_permit_waiters(&self) -> &WaitQueue<KeyHash> {
        &self.permit_waiters
    }
}

impl SharedOwner for Limit {
    fn get_permit_waiters(&self) -> &WaitQueue<KeyHash> {
        &self.entry.permit_waiters
    }
}

impl LimitWait {
    pub(crate) fn new(limit: &Limit, key: Key<'_>, cost: u64, max_wait: Duration) -> Self {
        let (key, key_bytes) = match key {
            Key::Bytes(bytes) => (Key::Bytes(&[]), bytes.into()),
            Key::Integer(number) => (Key::Integer(number), Box::default()),
            Key::Address(address) => (Key::Address(address), Box::default()),
        };
        let arrived_at = limit.catalog.clock.exact_now();
        Self {
            limit: limit.clone(),
            key,
            key_bytes,
            cost,
            arrived_at,
            deadline: arrived_at.saturating_add(to_nanos(max_wait)),
            stage: Stage::New,
            waiter: None,
            guard_waiter: None,
            deadline_check: None,
            was_delayed: false,
        }
    }

    /// Advances a call that is waiting for a bulkhead. Consumes nothing, and breaks only if the
    /// call cannot be admitted.
    pub(crate) fn step_without_permit(
        &mut self,
        waker: &Waker,
        may_block: bool,
    ) -> Progress<'static> {
        if self.guard_waiter.is_none() {
            let entry = &self.limit.entry;
            let key_hash = self.get_conditions().key_hash;
            let waiter = entry.guard_waiters.join(self.to_request(key_hash));
            let queued_cost = entry.permit_waiters.get_total_cost(key_hash);
            self.start_deadline_check(waiter.get_cost_ahead().saturating_add(queued_cost));
            self.guard_waiter = Some(waiter);
        }
        self.poll_deadline_check(waker, may_block)
            .unwrap_or(Progress::Continue(Duration::MAX))
    }

    fn get_key(&self) -> Key<'_> {
        if let Key::Bytes(_) = self.key {
            Key::Bytes(&self.key_bytes)
        } else {
            self.key
        }
    }

    fn get_now_nanos(&self) -> u64 {
        self.limit.catalog.clock.exact_now()
    }

    fn get_remaining_nanos(&self) -> u64 {
        self.deadline.saturating_sub(self.get_now_nanos())
    }

    fn get_conditions(&self) -> Conditions {
        let pin = pin();
        let request = self.limit.resolve_request(self.get_key(), &pin);
        let backend = &request.current.policy.backend;
        Conditions {
            key_hash: request.key_hash,
            is_enforced: request.is_enforced(),
            has_in_flight_rule: request.plan.has_in_flight_rule,
            can_delay: request.plan.can_delay,
            is_local: backend.is_local(),
            is_in_process: matches!(backend, Backend::Process(_)),
        }
    }

    fn to_request(&self, key: KeyHash) -> WaitRequest<KeyHash> {
        // Ranking by arrival keeps the order of calls whose first attempts overlap, and of one that
        // joins again.
        WaitRequest {
            key,
            rank: self.arrived_at,
            cost: self.cost,
            deadline: self.deadline,
        }
    }

    fn start_deadline_check(&mut self, cost_ahead: u64) {
        let remaining_nanos = (self.deadline != u64::MAX).then(|| self.get_remaining_nanos());
        self.deadline_check = DeadlineCheck::start(
            &self.limit,
            self.get_key(),
            self.cost,
            cost_ahead,
            remaining_nanos,
        )
        .map(Box::new);
    }

    /// Returns `None` unless a deadline check is pending or has denied the call.
    fn poll_deadline_check(&mut self, waker: &Waker, may_block: bool) -> Option<Progress<'static>> {
        match self.deadline_check.as_mut()?.poll(waker, may_block) {
            ControlFlow::Continue(sleep_duration) => Some(Progress::Continue(sleep_duration)),
            ControlFlow::Break(denial) => {
                self.deadline_check = None;
                denial.map(|denial| self.finish_with_denial(denial))
            }
        }
    }

    /// Ends the call with a `denial` that no operation has counted.
    fn finish_with_denial(&self, denial: Decision) -> Progress<'static> {
        self.limit
            .count_outcome(self.get_key(), CallOutcome::from_decision(denial, false));
        Progress::Break(Query::ready(denial))
    }

    /// Joins the queue, unless the call is in it.
    fn join_queue(&mut self, key_hash: KeyHash) -> &mut Waiter<KeyHash> {
        self.stage = Stage::Queued;
        // A reload can change the key's hash, and releases notify only the waiters for the new one.
        let waiter = self
            .waiter
            .take()
            .filter(|waiter| waiter.get_key() == key_hash);
        let waiter = waiter.unwrap_or_else(|| {
            let waiter = self
                .limit
                .entry
                .permit_waiters
                .join(self.to_request(key_hash));
            self.start_deadline_check(waiter.get_cost_ahead());
            waiter
        });
        self.waiter.insert(waiter)
    }

    fn start_attempt(&mut self, conditions: &Conditions) {
        let key = self.get_key();
        let cost = self.cost;
        self.stage = if conditions.has_in_flight_rule {
            Stage::Peeking(self.limit.start(key, Operation::Peek(cost)))
        } else {
            let max_wait = Duration::from_nanos(self.get_remaining_nanos());
            Stage::Reserving(self.limit.start(key, Operation::Reserve { cost, max_wait }))
        };
    }

    fn start_wait(&mut self) {
        self.guard_waiter = None;
        self.deadline_check = None;
        let conditions = self.get_conditions();
        // Concurrent peeks in Redis would all see the same delay, and their calls could then miss
        // the deadline.
        let must_peek_in_order = !conditions.is_local
            && conditions.has_in_flight_rule
            && conditions.can_delay
            && self.deadline != u64::MAX;
        if conditions.is_enforced
            && (must_peek_in_order
                || self
                    .limit
                    .entry
                    .permit_waiters
                    .has_waiters_for(conditions.key_hash))
        {
            self.join_queue(conditions.key_hash);
        } else {
            self.start_attempt(&conditions);
        }
    }

    /// Queues the call if the `denial` of a peek or an entry can end before the deadline, and
    /// returns whether it did.
    fn queue_after_denial(&mut self, denial: Decision) -> bool {
        let lacks_permit = denial.reason() == Some(Reason::InFlight);
        let min_wait = if lacks_permit { 1 } else { denial.wait };
        if !denial.has_verdict(Verdict::Deny) || min_wait > self.get_remaining_nanos() {
            return false;
        }
        let conditions = self.get_conditions();
        let retry_at = if lacks_permit && conditions.is_in_process {
            u64::MAX
        } else {
            self.get_retry_time(denial)
        };
        self.join_queue(conditions.key_hash)
            .set_retry_time(retry_at);
        true
    }

    /// Queues the call if the `denial` of `reservation` may be retryable, and returns whether it
    /// did. Any other denial has the time by which the call would be late, not the time until it
    /// would be admitted.
    fn queue_after_reservation(&mut self, denial: Decision, reservation: &Reservation) -> bool {
        let may_retry = match denial.source() {
            Source::Local => reservation.is_pending(),
            Source::Redis => denial.reason() == Some(Reason::LockedOut),
            Source::Fallback => true,
        };
        if !may_retry
            || !denial.has_verdict(Verdict::Deny)
            || denial.wait > self.get_remaining_nanos()
        {
            return false;
        }
        if self.waiter.is_some() {
            self.start_deadline_check(0);
        }
        let now = self.get_now_nanos();
        let retry_at = self.get_retry_time(denial);
        let waiter = self.join_queue(self.get_conditions().key_hash);
        // The call needs no permit, so the notification for joining would only repeat the denial.
        waiter.poll(Waker::noop(), now);
        waiter.set_retry_time(retry_at);
        true
    }

    fn get_retry_time(&self, denial: Decision) -> u64 {
        self.get_now_nanos()
            .saturating_add(denial.wait.clamp(1, MAX_RETRY_NANOS))
    }

    fn poll_queue(&mut self, waker: &Waker, may_block: bool) -> Option<Progress<'static>> {
        if let Some(progress) = self.poll_deadline_check(waker, may_block) {
            return Some(progress);
        }
        let now = self.get_now_nanos();
        match self
            .waiter
            .as_mut()
            .expect("a queued call has a waiter")
            .poll(waker, now)
        {
            WaitStatus::Ready => {
                self.start_attempt(&self.get_conditions());
                None
            }
            WaitStatus::Pending { sleep_nanos } => Some(Progress::Continue(
                self.limit.catalog.clock.get_sleep_duration(sleep_nanos),
            )),
            WaitStatus::Expired => {
                let denial = if self.get_conditions().has_in_flight_rule {
                    evaluate_in_flight(1, 1).with_finite_denial()
                } else {
                    Decision::denied(0, Some(0))
                };
                Some(self.finish_with_denial(denial.with_default_index()))
            }
        }
    }

    fn handle_peek(&mut self, peeked: Decision) -> Option<Progress<'static>> {
        if peeked.is_allowed() && peeked.wait > self.get_remaining_nanos() {
            let denial = Decision::denied(0, Some(peeked.wait)).with_index(peeked.rule_index());
            return Some(self.finish_with_denial(denial.with_source(peeked.source())));
        }
        // A final denial is made again by the entry, which counts it and starts any lock-out.
        if !self.queue_after_denial(peeked) {
            let query = self
                .limit
                .start(self.get_key(), Operation::Enter(self.cost));
            self.stage = Stage::Entering {
                query,
                is_first_step: true,
            };
        }
        None
    }

    /// Handles an entry that has been admitted with a delay, or sent to Redis. Either way, the next
    /// waiter's peek will see it.
    fn handle_pending_entry(&mut self, sleep_duration: Duration) -> Progress<'static> {
        self.waiter = None;
        self.was_delayed = self.get_conditions().can_delay;
        // Another call may have lengthened the delay since the peek.
        if to_nanos(sleep_duration) > self.get_remaining_nanos() && self.get_conditions().is_local {
            let denial = Decision::denied(0, Some(to_nanos(sleep_duration)));
            return Progress::Break(Query::ready(denial.with_default_index()));
        }
        Progress::Continue(sleep_duration)
    }

    /// Ends the call with `admission`, unless that has to be confirmed first.
    fn finish_with_admission(&mut self, admission: Query) -> Option<Progress<'static>> {
        if !self.was_delayed {
            return Some(Progress::Break(admission));
        }
        let peek = self.limit.start(self.get_key(), Operation::Peek(0));
        self.stage = Stage::Confirming(Box::new([admission, peek]));
        None
    }

    /// Returns `None` if the call has moved to another stage.
    fn step_stage(&mut self, waker: &Waker, may_block: bool) -> Option<Progress<'static>> {
        match &mut self.stage {
            Stage::New => {
                self.start_wait();
                None
            }
            Stage::Queued => self.poll_queue(waker, may_block),
            Stage::Peeking(query) => match query.step(waker, may_block) {
                ControlFlow::Continue(sleep_duration) => Some(Progress::Continue(sleep_duration)),
                ControlFlow::Break(peeked) => self.handle_peek(peeked),
            },
            Stage::Entering {
                query,
                is_first_step,
            } => match query.step(waker, may_block) {
                ControlFlow::Continue(sleep_duration) if *is_first_step => {
                    *is_first_step = false;
                    Some(self.handle_pending_entry(sleep_duration))
                }
                ControlFlow::Continue(sleep_duration) => Some(Progress::Continue(sleep_duration)),
                ControlFlow::Break(decision) => {
                    let query = std::mem::replace(query, Query::ready(decision));
                    if decision.is_allowed() {
                        return self.finish_with_admission(query);
                    }
                    (!self.queue_after_denial(decision)).then_some(Progress::Break(query))
                }
            },
            Stage::Reserving(query) => match query.step(waker, may_block) {
                ControlFlow::Continue(sleep_duration) => Some(Progress::Continue(sleep_duration)),
                ControlFlow::Break(decision) => {
                    let reservation = query.reservation();
                    if decision.is_allowed() {
                        self.was_delayed = decision.wait > 0;
                        self.stage = Stage::Delayed(reservation);
                        self.waiter = None;
                        return None;
                    }
                    let is_queued = self.queue_after_reservation(decision, &reservation);
                    (!is_queued).then(|| Progress::Break(Query::ready(decision)))
                }
            },
            Stage::Delayed(reservation) => {
                if let Some(sleep_duration) = self.limit.poll(reservation) {
                    return Some(Progress::Continue(sleep_duration));
                }
                let empty = Reservation::empty(reservation.decision());
                let holdings = Holdings {
                    owner: Some(self.limit.get_shared_owner()),
                    ..Holdings::new(std::mem::replace(reservation, empty))
                };
                self.finish_with_admission(Query::from_holdings(holdings, Headers::default()))
            }
            Stage::Confirming(queries) => {
                let [admission, peek] = &mut **queries;
                let peeked = match peek.step(waker, may_block) {
                    ControlFlow::Continue(duration) => return Some(Progress::Continue(duration)),
                    ControlFlow::Break(peeked) => peeked,
                };
                let mut admission = std::mem::replace(admission, Query::ready(peeked));
                self.stage = Stage::New;
                if peeked.reason() != Some(Reason::LockedOut) {
                    return Some(Progress::Break(admission));
                }
                admission.cancel_admission();
                drop(admission);
                (!self.queue_after_denial(peeked)).then(|| self.finish_with_denial(peeked))
            }
        }
    }
}

impl PendingCall<'static> for LimitWait {
    fn step(&mut self, waker: &Waker, may_block: bool) -> Progress<'static> {
        loop {
            if let Some(progress) = self.step_stage(waker, may_block) {
                return progress;
            }
        }
    }

    fn needs_waker(&self) -> bool {
        self.waiter.is_some()
    }
}

impl Drop for LimitWait {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.stage, Stage::New) {
            Stage::Delayed(reservation) => self.limit.cancel(reservation),
            Stage::Confirming(mut queries) => queries[0].cancel_admission(),
            _ => {}
        }
    }
}
