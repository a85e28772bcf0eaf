//! The outcomes, states and events that a guard reports.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

/// How a call, or its fallback, ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The work succeeded in time.
    Success,
    /// The work failed or panicked. It counts against the breaker.
    Failure,
    /// The work did not end in time. It counts against the breaker.
    Timeout,
    /// The bulkhead had no permit. It counts against the breaker only if every call in the bulkhead
    /// has hung.
    Rejected,
    /// The breaker was open.
    ShortCircuited,
    /// The request itself was invalid. The breaker ignores the call, and it gets no fallback.
    BadRequest,
    /// The caller cancelled the call. The breaker ignores the call, and it gets no fallback.
    Cancelled,
    /// A fallback returned a result. The error that preceded it still counts.
    FallbackSuccess,
    /// A fallback failed or panicked.
    FallbackFailure,
    /// Too many fallbacks were running.
    FallbackRejected,
    /// The caller's own deadline ended the call. Callers report this outcome, but it is counted as
    /// another: [`Timeout`](Self::Timeout) if the call had run far longer than a healthy one, and
    /// otherwise [`Cancelled`](Self::Cancelled).
    CallerDeadline,
}

impl Outcome {
    /// The number of outcomes that have a counter.
    pub(super) const COUNT: usize = Self::FallbackRejected as usize + 1;
    pub(crate) const LABELS: [(&str, Self); Self::COUNT] = [
        ("success", Self::Success),
        ("failure", Self::Failure),
        ("timeout", Self::Timeout),
        ("rejected", Self::Rejected),
        ("short_circuited", Self::ShortCircuited),
        ("bad_request", Self::BadRequest),
        ("cancelled", Self::Cancelled),
        ("fallback_success", Self::FallbackSuccess),
        ("fallback_failure", Self::FallbackFailure),
        ("fallback_rejected", Self::FallbackRejected),
    ];

    pub(super) fn allows_fallback(self) -> bool {
        matches!(
            self,
            Self::Failure | Self::Timeout | Self::Rejected | Self::ShortCircuited
        )
    }
}

/// The state of a circuit breaker, which determines whether it admits calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BreakerState {
    /// The breaker admits calls.
    Closed,
    /// The breaker denies calls, until the first call after its open time.
    Open,
    /// The breaker admits a limited number of calls as probes.
    HalfOpen,
    /// The breaker denies every call, because `force_open` is set.
    ForcedOpen,
    /// The breaker admits every call, because `force_closed` is set. Outcomes are still counted.
    ForcedClosed,
}

impl BreakerState {
    pub(crate) const ALL: [Self; 5] = [
        Self::Closed,
        Self::Open,
        Self::HalfOpen,
        Self::ForcedOpen,
        Self::ForcedClosed,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half_open",
            Self::ForcedOpen => "forced_open",
            Self::ForcedClosed => "forced_closed",
        }
    }

    /// Returns whichever of the two states is further from closed.
    pub(super) fn select_worse(self, other: Self) -> Self {
        if self == Self::Closed || other == Self::Open {
            other
        } else {
            self
        }
    }

    #[inline(always)]
    pub(crate) fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::ForcedOpen)
    }
}

/// An event that is passed to the listener of a guard or a breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A guard's call or fallback ended. The latency is zero for one that never began.
    Ended {
        /// The outcome of the call or fallback.
        outcome: Outcome,
        /// The time since admission, including any time in the queue.
        latency: Duration,
    },
    /// The breaker changed its state. Changes by different threads can be delivered out of order.
    StateChanged {
        /// The previous state.
        from: BreakerState,
        /// The new state.
        to: BreakerState,
    },
}

/// A listener function. Its second argument is the host that the event concerns, if any.
type Callback = dyn Fn(Event, Option<&str>) + Send + Sync;

#[derive(Default)]
pub(super) struct Listener {
    callback: Option<Arc<Callback>>,
    host: Option<Arc<str>>,
}

impl Listener {
    pub(super) fn new(callback: impl Fn(Event, Option<&str>) + Send + Sync + 'static) -> Self {
        Self {
            callback: Some(Arc::new(callback)),
            host: None,
        }
    }

    pub(super) fn clone_for_host(&self, host: Arc<str>) -> Self {
        Self {
            callback: self.callback.clone(),
            host: Some(host),
        }
    }

    /// Passes the result of `event` to the callback, if one is set. The calling thread must not be
    /// pinned, because a callback may run for any time and a pin blocks memory reclamation.
    #[inline(always)]
    pub(super) fn notify(&self, event: impl FnOnce() -> Event) {
        if let Some(callback) = &self.callback {
            // The panic hook has printed a listener's panic, which must not discard the caller's
            // result.
            let _ = catch_unwind(AssertUnwindSafe(|| callback(event(), self.host.as_deref())));
        }
    }
}
