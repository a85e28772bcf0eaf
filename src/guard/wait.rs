//! A call that waits for a permit in a guard's bulkhead, and holds it until the call starts.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::guard_core::GuardCore;
use super::handle::Guard;
use super::outcome::Outcome;
use super::permit::Permit;
use crate::clock::to_nanos;
use crate::wait_queue::{WaitRequest, WaitStatus, Waiter};

/// One call's wait for a bulkhead permit. Dropping it leaves the queue, and releases the permit if
/// the call has not started.
pub(crate) struct GuardWait {
    core: Arc<GuardCore>,
    request: WaitRequest<()>,
    state: State,
    permit_waiter: Option<Waiter<()>>,
    breaker_waiter: Option<Waiter<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    /// The call holds a permit and has not started.
    Reserved,
    /// The call was denied. [`GuardWait::enter`] counts the outcome, so that no other method calls
    /// the listener.
    Denied(Outcome),
    Ended,
}

impl Guard {
    /// Returns the `max_wait` for an outgoing call to `host` whose wait and work together must end
    /// within `time_left`.
    ///
    /// The result leaves the work twice the mean latency of that host's successes. If `time_left`
    /// is less than three times that mean, the wait gets half of what exceeds the mean. Under
    /// overload, calls that waited for all of `time_left` would each start too late to succeed.
    pub fn get_max_wait(&self, host: &str, time_left: Duration) -> Duration {
        let core = self.get_host_core(host, self.core.circuit.clock.now());
        let mean_latency = Duration::from_nanos(core.circuit.get_mean_latency());
        let slack = time_left.saturating_sub(mean_latency);
        slack - mean_latency.min(slack / 2)
    }

    /// Returns the breaker and the bulkhead of `host`, or the guard's own if that is empty.
    pub(super) fn get_host_core(&self, host: &str, now: u64) -> Arc<GuardCore> {
        self.refresh_after_fork();
        if host.is_empty() {
            self.core.clone()
        } else {
            self.hosts.get_or_insert(&self.core, host, now)
        }
    }
}

impl GuardWait {
    /// Starts a wait of up to `max_wait` under the breaker and the bulkhead of `host`, or the
    /// guard's own if that is empty.
    pub(crate) fn new(guard: &Guard, host: &str, max_wait: Duration) -> Self {
        let now = guard.core.circuit.clock.exact_now();
        let core = guard.get_host_core(host, now);
        let state = if core.circuit.would_admit() {
            State::Waiting
        } else {
            State::Denied(Outcome::ShortCircuited)
        };
        let deadline = now.saturating_add(to_nanos(max_wait));
        let request = WaitRequest {
            key: (),
            rank: 0,
            cost: 0,
            deadline,
        };
        Self {
            core,
            request,
            state,
            permit_waiter: None,
            breaker_waiter: None,
        }
    }

    /// Breaks once the call holds a permit or is denied. A call that had to queue stays first in
    /// the queue until [`leave_queue`](Self::leave_queue), so that its next step comes before those
    /// of later calls.
    pub(crate) fn poll(&mut self, waker: &Waker) -> ControlFlow<Result<(), Outcome>, Duration> {
        if self.state == State::Waiting
            && self.permit_waiter.is_none()
            && !self.core.permit_waiters.has_waiters()
        {
            self.try_reserve();
        }
        if self.state == State::Waiting
            && self.permit_waiter.is_none()
            && let Some(limit) = self.core.get_adaptive_limit()
        {
            limit.record_contention(self.core.circuit.clock.now());
        }
        while self.state == State::Waiting {
            let GuardCore {
                circuit,
                permit_waiters,
                ..
            } = &*self.core;
            let waiter = self
                .permit_waiter
                .get_or_insert_with(|| permit_waiters.join(self.request));
            let status = waiter.poll(waker, circuit.clock.exact_now());
            match status {
                _ if circuit.is_open() => self.deny(Outcome::ShortCircuited),
                WaitStatus::Ready => self.try_reserve(),
                WaitStatus::Expired => self.deny(Outcome::Rejected),
                WaitStatus::Pending { sleep_nanos } => {
                    return ControlFlow::Continue(circuit.clock.get_sleep_duration(sleep_nanos));
                }
            }
        }
        ControlFlow::Break(match self.state {
            State::Denied(outcome) => Err(outcome),
            _ => Ok(()),
        })
    }

    fn try_reserve(&mut self) {
        self.core.stall.add_reservation();
        if self.core.permits.try_acquire(0) {
            self.state = State::Reserved;
        } else {
            self.core.stall.remove_reservation();
        }
    }

    pub(crate) fn leave_queue(&mut self) {
        self.permit_waiter = None;
    }

    /// For a call that holds a permit and waits for a rate limit: denies the call if the breaker is
    /// open, and otherwise registers `waker` to be woken when the breaker opens.
    pub(crate) fn watch_breaker(&mut self, waker: &Waker) -> Result<(), Outcome> {
        let GuardCore {
            circuit,
            breaker_waiters,
            ..
        } = &*self.core;
        let waiter = self
            .breaker_waiter
            .get_or_insert_with(|| breaker_waiters.join(self.request));
        waiter.poll(waker, 0);
        if circuit.is_open() {
            self.deny(Outcome::ShortCircuited);
            return Err(Outcome::ShortCircuited);
        }
        Ok(())
    }

    fn deny(&mut self, outcome: Outcome) {
        self.cancel();
        self.state = State::Denied(outcome);
    }

    /// Ends the wait and releases any permit, without counting an outcome.
    pub(crate) fn cancel(&mut self) {
        if self.state == State::Reserved {
            self.core.release_permit();
            self.core.stall.remove_reservation();
        }
        self.state = State::Ended;
        self.permit_waiter = None;
        self.breaker_waiter = None;
    }

    /// Checks the breaker and starts the timeout, or counts the denial. A wait that was cancelled,
    /// has not ended or has entered already gives [`Outcome::Cancelled`].
    pub(crate) fn enter(&mut self) -> Result<Permit<'_>, Outcome> {
        let state = std::mem::replace(&mut self.state, State::Ended);
        self.permit_waiter = None;
        self.breaker_waiter = None;
        match state {
            State::Reserved => self.core.enter_reserved(),
            State::Denied(outcome) => Err(self.core.count_refusal(outcome)),
            State::Waiting | State::Ended => Err(Outcome::Cancelled),
        }
    }
}

impl Drop for GuardWait {
    fn drop(&mut self) {
        self.cancel();
    }
}
