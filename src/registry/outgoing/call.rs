//! A call to a dependency, under a guard and any limit.
//!
//! The call takes its bulkhead permit before it consumes from the limit. In the other order, calls
//! whose scheduled times had passed while the bulkhead was full would then start together, faster
//! than the limit allows.

use std::fmt;
use std::ops::ControlFlow;
use std::task::Waker;
use std::time::Duration;

use super::limit_wait::LimitWait;
use crate::guard::GuardWait;
use crate::limiter::query::{PendingCall, block_until_ready};
use crate::{AsKey, Decision, Guard, Limit, LimitPermit, Outcome, Permit, Query, Reason};

/// A call to a dependency that waits, in order of arrival, for a permit in a [`Guard`]'s bulkhead
/// and then for a [`Limit`]. The HTTP client adapters are built on this type, which works for any
/// other protocol too.
///
/// The wait ends immediately if the breaker is open or opens, or if the limit cannot admit the call
/// within `max_wait`. A call that is denied, or dropped before it has entered, consumes nothing.
///
/// ```
/// use limitry::{OutgoingCall, Outcome};
/// use std::time::Duration;
///
/// let registry = limitry::Registry::new("limit.smtp.rules = 'leaky-bucket 100/s'")?;
/// let mut call = OutgoingCall::new(&registry.guard("smtp"), "mx1:25", Duration::from_secs(5))
///     .with_limit(&registry.limit("smtp"), "mx1", 1);
/// let permit = call.enter().expect("the breaker is closed, and the limit has capacity");
/// // Send the message here, within permit.call().time_left().
/// permit.leave(Outcome::Success);
/// # Ok::<(), limitry::RegistryError>(())
/// ```
#[must_use = "the call waits only while it is polled or finished"]
pub struct OutgoingCall {
    guard_wait: GuardWait,
    max_wait: Duration,
    limit_wait: Option<LimitWait>,
    /// The limit's completed query, with its reservation and permit. `None` until the wait has
    /// ended.
    result: Option<Query>,
    has_entered: bool,
}

impl OutgoingCall {
    /// Starts a call that waits for up to `max_wait`. Each `host` has its own breaker and bulkhead,
    /// with the settings of `guard`. The empty name selects the guard's own, which [`Guard::call`]
    /// uses.
    pub fn new(guard: &Guard, host: &str, max_wait: Duration) -> Self {
        let guard_wait = GuardWait::new(guard, host, max_wait);
        Self {
            guard_wait,
            max_wait,
            limit_wait: None,
            result: None,
            has_entered: false,
        }
    }

    /// Makes the call also wait for `cost` tokens of `key` under `limit`, and for a permit if that
    /// has an `in-flight` rule. Call it before the first poll.
    pub fn with_limit(mut self, limit: &Limit, key: impl AsKey, cost: u64) -> Self {
        self.limit_wait = Some(LimitWait::new(limit, key.as_key(), cost, self.max_wait));
        self
    }

    /// Advances the wait without blocking, as [`ScopedQuery::poll`](crate::ScopedQuery::poll) does,
    /// and breaks with the limit's decision. If the guard has rejected the call, the decision is a
    /// denial, and [`enter`](Self::enter) returns the cause.
    pub fn poll(&mut self, waker: &Waker) -> ControlFlow<Decision, Duration> {
        self.step(waker, false)
    }

    /// Blocks until the wait has ended, and returns the decision that [`poll`](Self::poll) would.
    pub fn finish(&mut self) -> Decision {
        self.get_decision()
            .unwrap_or_else(|| block_until_ready(|waker| self.step(waker, true)))
    }

    /// [`finish`](Self::finish) on tokio.
    #[cfg(feature = "tokio")]
    pub async fn finish_async(&mut self) -> Decision {
        crate::limiter::wait_until_ready(|waker| self.poll(waker)).await
    }

    /// Blocks until the wait has ended, checks the breaker and starts the guard's timeout. Call
    /// this method once.
    ///
    /// The error is [`Outcome::ShortCircuited`] if the breaker is open, [`Outcome::Rejected`] if
    /// the bulkhead had no permit within `max_wait`, or [`Outcome::Cancelled`] if the limit has
    /// denied the call.
    pub fn enter(&mut self) -> Result<Permit<'_>, Outcome> {
        let _ = self.finish();
        let permit = self.guard_wait.enter();
        if permit.is_ok() {
            self.has_entered = true;
        } else if let Some(result) = self.result.as_mut().filter(|_| !self.has_entered) {
            result.cancel_admission();
            drop(result.take_holdings());
        }
        permit
    }

    /// Returns the call's permit under an `in-flight` rule, which is otherwise released when this
    /// is dropped.
    pub fn into_limit_permit(mut self) -> Option<LimitPermit<'static>> {
        self.result.take_if(|_| self.has_entered)?.permit().ok()
    }

    /// For the C interface: cancels what the call has consumed of its limit.
    #[doc(hidden)]
    pub fn cancel_admission(&mut self) {
        if let Some(result) = &mut self.result {
            result.cancel_admission();
        }
    }

    fn get_decision(&self) -> Option<Decision> {
        self.result.as_ref()?.decision()
    }

    fn step(&mut self, waker: &Waker, may_block: bool) -> ControlFlow<Decision, Duration> {
        if let Some(decision) = self.get_decision() {
            return ControlFlow::Break(decision);
        }
        let mut result = match self.poll_waits(waker, may_block) {
            ControlFlow::Continue(sleep_duration) => return ControlFlow::Continue(sleep_duration),
            ControlFlow::Break(Ok(result)) => {
                if !result
                    .decision()
                    .is_some_and(|decision| decision.is_allowed())
                {
                    self.guard_wait.cancel();
                }
                result
            }
            ControlFlow::Break(Err(outcome)) => {
                let is_full = outcome == Outcome::Rejected;
                let reason = if is_full {
                    Reason::InFlight
                } else {
                    Reason::Unavailable
                };
                Query::ready(Decision::denied(0, Some(0)).with_reason(reason))
            }
        };
        let decision = result.finish();
        self.limit_wait = None;
        self.result = Some(result);
        ControlFlow::Break(decision)
    }

    /// Breaks with the limit's ready query, or with the guard's rejection.
    fn poll_waits(
        &mut self,
        waker: &Waker,
        may_block: bool,
    ) -> ControlFlow<Result<Query, Outcome>, Duration> {
        let progress = match (self.guard_wait.poll(waker), &mut self.limit_wait) {
            (ControlFlow::Break(Err(outcome)), _) => return ControlFlow::Break(Err(outcome)),
            (ControlFlow::Continue(sleep_duration), None) => {
                return ControlFlow::Continue(sleep_duration);
            }
            (ControlFlow::Continue(sleep_duration), Some(limit_wait)) => {
                let progress = limit_wait.step_without_permit(waker, may_block);
                return progress
                    .map_break(Ok)
                    .map_continue(|other| other.min(sleep_duration));
            }
            (ControlFlow::Break(Ok(())), Some(limit_wait)) => limit_wait.step(waker, may_block),
            (ControlFlow::Break(Ok(())), None) => {
                ControlFlow::Break(Query::ready(Decision::UNLIMITED))
            }
        };
        self.guard_wait.leave_queue();
        if progress.is_continue()
            && let Err(outcome) = self.guard_wait.watch_breaker(waker)
        {
            return ControlFlow::Break(Err(outcome));
        }
        progress.map_break(Ok)
    }
}

impl Drop for OutgoingCall {
    /// The tokens are returned first, so that the call that gets this one's permit can have them.
    fn drop(&mut self) {
        self.limit_wait = None;
        if !self.has_entered {
            self.cancel_admission();
        }
    }
}

impl fmt::Debug for OutgoingCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OutgoingCall")
            .field(&self.get_decision())
            .finish()
    }
}
