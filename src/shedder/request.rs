//! What a caller says about its call, and the error for a call that is shed.

use std::fmt;
use std::time::Duration;

use crate::clock::to_nanos;
use crate::{Decision, Key, Reason};

/// Under an overload, a call is served before those of a lower priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// For calls such as health checks and payments.
    High,
    /// The default.
    #[default]
    Normal,
    /// For calls that can be repeated later, such as prefetches.
    Low,
}

impl Priority {
    pub(super) const COUNT: usize = 3;
}

/// A request for a permit of a [`LoadShedder`](crate::LoadShedder).
#[derive(Clone, Copy, Debug, Default)]
pub struct PermitRequest<'a> {
    /// Within a priority, the tenant that has recently held permits for the least time is served
    /// first. Calls with no tenant count as one tenant.
    pub tenant: Option<Key<'a>>,
    /// The call's priority.
    pub priority: Priority,
    /// The time until the call's deadline, if it has one. The call does not wait so long that it
    /// would then miss the deadline.
    pub timeout: Option<Duration>,
}

/// The error for a call that was shed. Respond with 503, or gRPC's `UNAVAILABLE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overloaded {
    pub(super) retry_after: Duration,
}

impl Overloaded {
    /// Returns how long a client should wait before it retries.
    pub fn retry_after(&self) -> Duration {
        self.retry_after
    }

    /// For the C interface: returns the decision of a call that has ended with `error`, or has been
    /// admitted.
    #[doc(hidden)]
    pub fn to_decision(error: Option<&Self>) -> Decision {
        error.map_or(Decision::UNLIMITED, |error| {
            Decision::denied(0, Some(to_nanos(error.retry_after))).with_reason(Reason::InFlight)
        })
    }
}

impl fmt::Display for Overloaded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "the service is overloaded; retry after {:?}",
            self.retry_after
        )
    }
}

impl std::error::Error for Overloaded {}
