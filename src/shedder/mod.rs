//! A load shedder, which finds the concurrency that a server can sustain, and sheds the excess.
//!
//! | Module | Job |
//! |---|---|
//! | [`state`] | Admits, queues and releases calls, under an [adaptive limit](crate::adaptive) |
//! | [`overload`], [`tenants`] | Decide who waits, and for how long |
//! | [`long_calls`] | Adds permits in place of those that are held for very long |
//! | [`request`], [`query`], [`permit`] | The public types of one call |

mod long_calls;
mod overload;
mod permit;
mod query;
mod request;
mod state;
mod tenants;

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

pub use permit::ShedderPermit;
pub use query::{Acquisition, PermitQuery};
pub use request::{Overloaded, PermitRequest, Priority};
pub(crate) use state::CallResult;
use state::ShedderState;

use crate::ManualClock;
use crate::clock::Clock;
use crate::sync::Relaxed;

/// For calls that take at least this long, yielding to a scheduler costs about 1% or less.
const MIN_YIELD_LATENCY_NANOS: u64 = 100_000;

/// Limits how many calls run at once, to the number that gives the most throughput. It needs no
/// settings, starts no thread, and follows the server as that changes. Clones are one shedder.
///
/// Calls beyond the limit wait in a queue, by priority and then fairly among tenants. A burst may
/// wait for a second, or longer on a slow server. Under a lasting overload the excess is shed after
/// about one latency, so that the calls that are served stay fast.
///
/// ```
/// use limitry::{LoadShedder, PermitRequest, Priority};
///
/// let shedder = LoadShedder::new();
/// let request = PermitRequest { priority: Priority::High, ..Default::default() };
/// match shedder.acquire(request) {
///     Ok(_permit) => assert_eq!(shedder.snapshot().in_flight, 1), // Serve the call here.
///     Err(overloaded) => println!("503, retry after {:?}", overloaded.retry_after()),
/// }
/// ```
#[derive(Clone)]
pub struct LoadShedder(Arc<ShedderState>);

/// A [`LoadShedder`]'s state and counts. The fields are read one after another while calls continue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ShedderSnapshot {
    /// The current limit on calls in flight.
    pub limit: u32,
    /// The calls that hold a permit.
    pub in_flight: u32,
    /// The calls that are waiting for a permit.
    pub queue_length: u32,
    /// The estimate of a call's mean latency without overload. It is 0 until calls have been measured.
    pub baseline_latency: Duration,
    /// How long the client of a call that is shed should wait before it retries.
    pub retry_after: Duration,
    /// The calls that have been admitted since the shedder was created.
    pub admitted_count: u64,
    /// The calls that have been shed since then.
    pub shed_count: u64,
}

impl LoadShedder {
    /// Creates a load shedder.
    pub fn new() -> Self {
        Self::with_any_clock(Clock::real())
    }

    /// Creates a load shedder that reads the time from `clock`.
    pub fn with_clock(clock: &ManualClock) -> Self {
        Self::with_any_clock(Clock::manual(clock))
    }

    pub(crate) fn with_any_clock(clock: Clock) -> Self {
        Self(Arc::new(ShedderState::new(clock)))
    }

    /// Returns whether the shedder has another handle than this one.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Returns whether `other` is a handle on the same shedder.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// For the C interface: returns a permit if there is no contention, without allocating, locking
    /// or calling the OS.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_acquire_fast(&self) -> Option<ShedderPermit<'_>> {
        let now = self.0.clock.try_now()?;
        if !self.0.try_admit(now) {
            return None;
        }
        Some(ShedderPermit::new(self, now, None))
    }

    /// Admits the call, sheds it or queues it, without blocking.
    #[inline]
    pub fn start_acquiring(&self, request: PermitRequest<'_>) -> Acquisition<'_> {
        let now = self.0.clock.now();
        if self.0.try_admit(now) {
            return Acquisition::Ready(Ok(ShedderPermit::new(self, now, None)));
        }
        self.start_contended(&request, now)
    }

    #[inline(never)]
    fn start_contended(&self, request: &PermitRequest<'_>, now: u64) -> Acquisition<'_> {
        match self.0.start_contended(request, now) {
            ControlFlow::Break(result) => Acquisition::Ready(result.map(|admission| {
                ShedderPermit::new(self, admission.started_at, Some(admission.charge))
            })),
            ControlFlow::Continue(call) => Acquisition::Waiting(PermitQuery {
                shedder: self,
                call: Some(call),
            }),
        }
    }

    /// Returns a permit for one call, and blocks while the call is in the queue.
    #[inline]
    pub fn acquire(&self, request: PermitRequest<'_>) -> Result<ShedderPermit<'_>, Overloaded> {
        match self.start_acquiring(request) {
            Acquisition::Ready(result) => result,
            Acquisition::Waiting(query) => query.finish(),
        }
    }

    /// [`acquire`](Self::acquire) on tokio. Dropping the future leaves the queue. An admitted call
    /// [yields](Self::should_yield) once.
    #[cfg(feature = "tokio")]
    pub async fn acquire_async(
        &self,
        request: PermitRequest<'_>,
    ) -> Result<ShedderPermit<'_>, Overloaded> {
        let mut permit = match self.start_acquiring(request) {
            Acquisition::Ready(result) => result?,
            Acquisition::Waiting(mut query) => {
                crate::limiter::wait_until_ready(|waker| query.step(waker)).await?
            }
        };
        if self.should_yield() {
            // A call that is dropped here has not succeeded.
            permit.set_drop_result(CallResult::Failure);
            tokio::task::yield_now().await;
            permit.set_drop_result(CallResult::Success);
        }
        Ok(permit)
    }

    /// Returns whether an admitted call should let its scheduler's other tasks run before it starts
    /// its work.
    ///
    /// When a cooperative scheduler runs out of CPU time, requests wait in its run queue, where the
    /// shedder cannot see them. If each admitted call yields once, those requests reach the shedder,
    /// and the time in the run queue is part of a call's latency.
    #[inline(always)]
    pub fn should_yield(&self) -> bool {
        self.0.overload.get_baseline_nanos() >= MIN_YIELD_LATENCY_NANOS
    }

    /// Returns the current limit, the load and the counts.
    pub fn snapshot(&self) -> ShedderSnapshot {
        let state = &*self.0;
        ShedderSnapshot {
            limit: state.permits.size(),
            in_flight: state.permits.in_flight(),
            queue_length: state.waiters.get_waiter_count() as u32,
            baseline_latency: Duration::from_nanos(state.overload.get_baseline_nanos()),
            retry_after: state.get_retry_after(),
            admitted_count: state.counts.admitted.load(Relaxed),
            shed_count: state.counts.shed.load(Relaxed),
        }
    }
}

impl Default for LoadShedder {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for LoadShedder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("LoadShedder")
            .field(&self.snapshot())
            .finish()
    }
}
