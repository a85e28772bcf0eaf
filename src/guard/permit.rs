//! Admits calls and reports their outcomes. Every way of calling through a guard uses this module.
//!
//! **States.** An admitted call has its outcome *reported* and its permit *released*, each once.
//! The work does both when it ends. A caller that stops waiting only reports, so work that is still
//! running keeps its permit. The thread that first sets a step's flag performs that step.
//!
//! **Progress.** Nothing is allocated. Admission and reporting are lock-free, except that a release
//! wakes any outgoing call or submitted work that is waiting for the permit.

use std::fmt;
use std::time::Duration;

use super::circuit::{CallResult, PhaseToken};
use super::error::Cause;
use super::guard_core::GuardCore;
use super::outcome::{Event, Outcome};
use super::settings::GuardSettings;
use crate::clock::to_nanos;
use crate::memory::pin;
use crate::sync::{AcqRel, AtomicU64, Relaxed};

const REPORTED: u64 = 1;
const RELEASED: u64 = 2;
/// `BAD_REQUEST`, `CANCELLED` and `CALLER_DEADLINE` are set by the work, to classify the error that
/// it returns.
const BAD_REQUEST: u64 = 4;
const CANCELLED: u64 = 8;
const CALLER_DEADLINE: u64 = 16;

/// The state of one admitted call. Times are in nanoseconds, and a `deadline` of `u64::MAX` means
/// no timeout.
pub(super) struct Admission {
    /// `None` for a fallback.
    phase_token: Option<PhaseToken>,
    started_at: u64,
    deadline: u64,
    flags: AtomicU64,
}

impl Admission {
    #[inline(always)]
    fn new(phase_token: PhaseToken, started_at: u64, timeout: Option<Duration>) -> Self {
        let deadline = timeout.map_or(u64::MAX, |timeout| {
            started_at.saturating_add(to_nanos(timeout))
        });
        Self {
            phase_token: Some(phase_token),
            started_at,
            deadline,
            flags: AtomicU64::new(0),
        }
    }

    fn get_timeout(&self) -> Option<Duration> {
        (self.deadline != u64::MAX).then(|| Duration::from_nanos(self.deadline - self.started_at))
    }
}

impl GuardCore {
    /// Checks the breaker and acquires a permit. With `may_queue`, the call may use one of the
    /// queue's additional permits.
    #[inline(always)]
    pub(super) fn admit(&self, may_queue: bool) -> Result<Admission, Outcome> {
        let pin = pin();
        let config = self.circuit.config.get(&pin);
        let admitted = self.circuit.admit(config);
        let thread_number = pin.get_thread_number();
        let GuardSettings { queue, timeout, .. } = config.owner_settings;
        drop(pin);
        let Some((phase_token, transition)) = admitted else {
            return Err(self.record_outcome(thread_number, Outcome::ShortCircuited, 0));
        };
        self.circuit.notify_listener(transition);
        let started_at = self.circuit.clock.now();
        let extra_permits = if may_queue { queue } else { 0 };
        // A permit that is free while outgoing calls wait is for the first of them.
        if self.permit_waiters.has_waiters()
            || !self
                .permits
                .try_acquire_with(extra_permits, || self.stall.record_start(started_at))
        {
            if let Some(limit) = self.get_adaptive_limit() {
                limit.record_rejection(started_at);
            }
            return Err(self.record_call(
                phase_token,
                Outcome::Rejected,
                self.evaluate_rejection(started_at),
                0,
                started_at,
            ));
        }
        self.retry_budget.record_attempt();
        Ok(Admission::new(phase_token, started_at, timeout))
    }

    /// Admits a call that runs on its caller's thread or task.
    #[inline(always)]
    pub(super) fn enter(&self) -> Result<Permit<'_>, Outcome> {
        self.admit(false).map(|admission| Permit {
            core: self,
            admission,
        })
    }

    /// Acquires a permit for the fallback of a call that ended with `outcome`.
    pub(super) fn enter_fallback(&self, outcome: Outcome) -> Result<Permit<'_>, Outcome> {
        if !outcome.allows_fallback() {
            return Err(outcome);
        }
        if !self.fallback_permits.try_acquire(0) {
            let thread_number = pin().get_thread_number();
            return Err(self.record_outcome(thread_number, Outcome::FallbackRejected, 0));
        }
        let admission = Admission {
            phase_token: None,
            started_at: self.circuit.clock.now(),
            deadline: u64::MAX,
            flags: AtomicU64::new(0),
        };
        Ok(Permit {
            core: self,
            admission,
        })
    }

    /// Checks the breaker for a call that has already reserved a permit. Releases the permit if the
    /// breaker denies the call.
    pub(super) fn enter_reserved(&self) -> Result<Permit<'_>, Outcome> {
        let pin = pin();
        let config = self.circuit.config.get(&pin);
        let admitted = self.circuit.admit(config);
        let timeout = config.owner_settings.timeout;
        drop(pin);
        let Some((phase_token, transition)) = admitted else {
            self.release_permit();
            self.stall.remove_reservation();
            return Err(self.count_refusal(Outcome::ShortCircuited));
        };
        self.circuit.notify_listener(transition);
        let started_at = self.circuit.clock.now();
        self.retry_budget.record_attempt();
        self.stall.record_start(started_at);
        self.stall.remove_reservation();
        Ok(Permit {
            core: self,
            admission: Admission::new(phase_token, started_at, timeout),
        })
    }

    /// Counts the `outcome` of a call that was denied before the breaker admitted it.
    pub(super) fn count_refusal(&self, outcome: Outcome) -> Outcome {
        let pin = pin();
        let phase_token = self
            .circuit
            .admit_while_closed(self.circuit.config.get(&pin));
        let thread_number = pin.get_thread_number();
        drop(pin);
        match phase_token {
            Some(phase_token) if outcome == Outcome::Rejected => {
                let now = self.circuit.clock.now();
                self.record_call(phase_token, outcome, self.evaluate_rejection(now), 0, now)
            }
            _ => self.record_outcome(thread_number, outcome, 0),
        }
    }

    /// Returns what a rejection at the time `now` indicates about the dependency's health.
    #[cold]
    fn evaluate_rejection(&self, now: u64) -> CallResult {
        let settings = self.get_settings();
        let threshold_nanos = settings.timeout.map_or_else(
            || self.circuit.get_hang_threshold(&settings.breaker),
            to_nanos,
        );
        // With a free permit, the call was rejected in favour of a waiter, and nothing shows that
        // the holders have hung.
        let is_full = !self.permits.has_capacity_to_start(0);
        if is_full && self.stall.is_stalled(now, threshold_nanos) {
            CallResult::Rejection
        } else {
            CallResult::Neutral
        }
    }

    #[inline(always)]
    pub(super) fn release_permit(&self) {
        if self.permits.release_permit() {
            self.queue.wake();
        }
        if self.permit_waiters.has_waiters_after_release() {
            self.permit_waiters.notify(());
        }
    }

    /// Records a call that ended at `now` in the breaker and in the statistics, and returns
    /// `outcome`.
    #[inline(always)]
    fn record_call(
        &self,
        phase_token: PhaseToken,
        outcome: Outcome,
        call_result: CallResult,
        latency_nanos: u64,
        now: u64,
    ) -> Outcome {
        let pin = pin();
        let transition =
            self.circuit
                .report(&pin, phase_token, call_result, Some(latency_nanos), now);
        self.statistics
            .rotate_window_if_due(now, self.circuit.config.get(&pin).settings.window);
        let thread_number = pin.get_thread_number();
        drop(pin);
        self.report_transition(transition);
        self.record_outcome(thread_number, outcome, latency_nanos)
    }

    /// Counts `outcome` in the statistics, notifies the listener, and returns `outcome`. The
    /// calling thread must not be pinned.
    #[inline(always)]
    fn record_outcome(
        &self,
        thread_number: usize,
        outcome: Outcome,
        latency_nanos: u64,
    ) -> Outcome {
        self.statistics
            .count_outcome(thread_number, outcome, latency_nanos);
        self.circuit.listener.notify(|| Event::Ended {
            outcome,
            latency: Duration::from_nanos(latency_nanos),
        });
        outcome
    }

    /// Records the end of `admission`, and returns the outcome that was counted, which differs from
    /// `reported_outcome` after a timeout.
    #[inline(always)]
    fn report(&self, admission: &Admission, reported_outcome: Outcome) -> Outcome {
        let now = self.circuit.clock.now();
        let latency_nanos = now.saturating_sub(admission.started_at);
        let Some(phase_token) = admission.phase_token else {
            let has_succeeded = matches!(
                reported_outcome,
                Outcome::Success | Outcome::FallbackSuccess
            );
            let thread_number = pin().get_thread_number();
            return self.record_outcome(
                thread_number,
                if has_succeeded {
                    Outcome::FallbackSuccess
                } else {
                    Outcome::FallbackFailure
                },
                latency_nanos,
            );
        };
        let (outcome, call_result) = match reported_outcome {
            Outcome::Cancelled if admission.flags.load(Relaxed) & CALLER_DEADLINE == 0 => {
                (reported_outcome, CallResult::Neutral)
            }
            _ if now >= admission.deadline => (Outcome::Timeout, CallResult::Error),
            Outcome::Success => (reported_outcome, CallResult::Success),
            Outcome::BadRequest => (reported_outcome, CallResult::Neutral),
            Outcome::Timeout => (reported_outcome, CallResult::Error),
            Outcome::Rejected => (reported_outcome, self.evaluate_rejection(now)),
            Outcome::Cancelled | Outcome::CallerDeadline => {
                match self.circuit.classify_caller_deadline(
                    Some(latency_nanos),
                    admission.get_timeout(),
                    now,
                ) {
                    CallResult::Error => (Outcome::Timeout, CallResult::Error),
                    _ => (Outcome::Cancelled, CallResult::Neutral),
                }
            }
            _ => (Outcome::Failure, CallResult::Error),
        };
        if let Some(limit) = self.get_adaptive_limit() {
            self.adapt_size(limit, call_result, latency_nanos, now);
        }
        self.record_call(phase_token, outcome, call_result, latency_nanos, now)
    }

    /// Performs each of `steps` (`REPORTED`, `RELEASED`) that is not in `completed_steps`. Returns
    /// the counted outcome if this call reported it.
    #[inline(always)]
    fn complete_steps(
        &self,
        admission: &Admission,
        steps: u64,
        completed_steps: u64,
        reported_outcome: Outcome,
    ) -> Option<Outcome> {
        if steps & !completed_steps & RELEASED != 0 {
            if admission.phase_token.is_none() {
                self.fallback_permits.release_permit();
            } else {
                self.release_permit();
            }
        }
        (completed_steps & REPORTED == 0).then(|| self.report(admission, reported_outcome))
    }

    pub(super) fn finish(
        &self,
        admission: &Admission,
        reported_outcome: Outcome,
    ) -> Option<Outcome> {
        let completed_steps = admission.flags.fetch_or(REPORTED | RELEASED, AcqRel);
        self.complete_steps(
            admission,
            REPORTED | RELEASED,
            completed_steps,
            reported_outcome,
        )
    }

    /// Releases the permit of a submitted call that will not run in this process. No outcome is
    /// counted, and the caller must wake the pool.
    pub(super) fn release_unreported(&self, admission: &Admission) {
        if admission.flags.fetch_or(REPORTED | RELEASED, AcqRel) & RELEASED == 0 {
            self.permits.release_permit();
            self.permit_waiters.notify(());
        }
    }

    pub(super) fn report_abandoned(
        &self,
        admission: &Admission,
        reported_outcome: Outcome,
    ) -> Option<Outcome> {
        let completed_steps = admission.flags.fetch_or(REPORTED, AcqRel);
        self.complete_steps(admission, REPORTED, completed_steps, reported_outcome)
    }
}

/// A permit for one call or fallback. Dropping it releases the permit and counts as
/// [`Outcome::Cancelled`], or during a panic, as [`Outcome::Failure`].
#[must_use = "the permit is released when this is dropped"]
pub struct Permit<'a> {
    core: &'a GuardCore,
    admission: Admission,
}

impl Permit<'_> {
    /// Reports `outcome` and releases the permit. Returns the outcome that was counted: after the
    /// timeout, anything but a cancellation counts as [`Outcome::Timeout`]. Returns `None` if an
    /// outcome had already been counted.
    pub fn leave(&self, outcome: Outcome) -> Option<Outcome> {
        self.core.finish(&self.admission, outcome)
    }

    /// Reports `outcome` for a caller that stops waiting, and keeps the permit until the work
    /// finishes. If this races with [`leave`](Self::leave), exactly one of the two returns an
    /// outcome.
    pub fn give_up(&self, outcome: Outcome) -> Option<Outcome> {
        self.core.report_abandoned(&self.admission, outcome)
    }

    /// Returns the context to pass to the work.
    #[inline(always)]
    pub fn call(&self) -> Call<'_> {
        Call {
            core: self.core,
            admission: &self.admission,
        }
    }

    /// [`leave`](Self::leave) for a permit that was never shared, which needs no atomic operation.
    #[inline(always)]
    pub(super) fn leave_unshared(self, outcome: Outcome) -> Option<Outcome> {
        let permit = std::mem::ManuallyDrop::new(self);
        permit
            .core
            .complete_steps(&permit.admission, REPORTED | RELEASED, 0, outcome)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.leave(if std::thread::panicking() {
            Outcome::Failure
        } else {
            Outcome::Cancelled
        });
    }
}

impl fmt::Debug for Permit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.call()).finish()
    }
}

/// The context of a guarded call, through which the work reads its remaining time and classifies
/// its error.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub(super) core: &'a GuardCore,
    pub(super) admission: &'a Admission,
}

// The error classification flags are read by the thread that ran the work, after it, so relaxed is
// enough.
impl Call<'_> {
    /// Returns the time until the call's timeout: zero once the caller has stopped waiting, and
    /// [`Duration::MAX`] if there is no timeout. Pass it to any blocking operation in the work,
    /// because a thread cannot be interrupted.
    pub fn time_left(&self) -> Duration {
        match self.admission.deadline {
            _ if self.admission.flags.load(Relaxed) & REPORTED != 0 => Duration::ZERO,
            u64::MAX => Duration::MAX,
            deadline => {
                Duration::from_nanos(deadline.saturating_sub(self.core.circuit.clock.now()))
            }
        }
    }

    /// Marks `error`, which the work is about to return, as caused by an invalid request. The error
    /// reaches the caller with no fallback, and the breaker ignores the call.
    pub fn bad_request<E>(&self, error: E) -> E {
        self.admission.flags.fetch_or(BAD_REQUEST, Relaxed);
        error
    }

    /// Marks `error`, which the work is about to return, as a cancellation. The error reaches the
    /// caller with no fallback, and the breaker ignores the call. Also use this when a limit of
    /// your own denies the work, because that does not reflect the dependency's health.
    pub fn cancelled<E>(&self, error: E) -> E {
        self.admission.flags.fetch_or(CANCELLED, Relaxed);
        error
    }

    /// Marks `error`, which the work is about to return, as caused by the caller's own deadline.
    /// The call counts as a timeout or a cancellation: see [`Outcome::CallerDeadline`].
    pub fn caller_deadline<E>(&self, error: E) -> E {
        self.admission
            .flags
            .fetch_or(CANCELLED | CALLER_DEADLINE, Relaxed);
        error
    }

    pub(super) fn classify_error<E>(&self, error: E) -> Cause<E> {
        match self.admission.flags.load(Relaxed) {
            flags if flags & CANCELLED != 0 => Cause::Cancelled(error),
            flags if flags & BAD_REQUEST != 0 => Cause::BadRequest(error),
            _ => Cause::Failure(error),
        }
    }

    /// Returns how long to sleep before checking the timeout again, or `None` if it has expired.
    pub(super) fn get_sleep_duration(&self) -> Option<Duration> {
        let time_left = self.time_left();
        (!time_left.is_zero()).then(|| {
            self.core
                .circuit
                .clock
                .get_sleep_duration(to_nanos(time_left))
        })
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("time_left", &self.time_left())
            .finish()
    }
}
