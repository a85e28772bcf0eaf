//! The operations that can be run on a key.

use std::time::Duration;

/// The operation that a [`Query`](crate::Query) runs on a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Consumes this many tokens if all are available, and otherwise none.
    Check(u64),
    /// A [`Check`](Self::Check) for an HTTP request. The query completes only when a leaky bucket's
    /// delay has passed, and [`Query::headers`](crate::Query::headers) then returns the response
    /// headers.
    Admit(u64),
    /// An [`Admit`](Self::Admit) that also counts against an `in-flight` rule until its query is
    /// dropped. To refund its tokens, cancel [`Query::reservation`](crate::Query::reservation).
    Enter(u64),
    /// Returns the decision that a [`Check`](Self::Check) of this many tokens would, and consumes
    /// nothing.
    Peek(u64),
    /// Consumes the available tokens, up to this many. [`Query::granted`](crate::Query::granted)
    /// returns the number consumed.
    TakeUpTo(u64),
    /// Consumes `cost` at the earliest available time, and completes at that time. If that time is
    /// more than `max_wait` away, the request is denied immediately.
    Wait {
        /// The tokens to consume.
        cost: u64,
        /// The maximum wait for the scheduled time.
        max_wait: Duration,
    },
    /// A [`Wait`](Self::Wait) that completes as soon as the tokens are reserved.
    /// [`Query::reservation`](crate::Query::reservation) then returns the reservation to settle or
    /// cancel.
    Reserve {
        /// The tokens to consume, or an estimate of them.
        cost: u64,
        /// The maximum wait for the scheduled time.
        max_wait: Duration,
    },
    /// Consumes this many tokens, whether or not they are available.
    Charge(u64),
    /// Refunds up to this many of the tokens in use.
    Refund(u64),
    /// Restores the full balance.
    Reset,
    /// Reads the usage under each rule, and consumes nothing. [`Query::usage`](crate::Query::usage)
    /// returns it. The decision is a denial if the usage is not known.
    Usage,
}
