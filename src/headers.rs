//! The values of the response headers.

use crate::{Decision, Reason, Verdict};

const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// The retry time when memory is exhausted, or an overflow bucket never refills. A key that becomes
/// idle may free a slot.
const RETRY_SECONDS_WHEN_FULL: u32 = 1;
/// The retry time for a blocked key. A block never expires, but an operator may remove it.
const RETRY_SECONDS_WHEN_BLOCKED: u32 = 60;
/// The `limit` that means no headers. No rule is this large.
const NO_LIMIT: u64 = u64::MAX;

/// The rate-limit response headers for an HTTP client, after
/// [`Operation::Admit`](crate::Operation::Admit). Under several rules, the values describe the rule
/// that denied the request, or else the rule with the lowest balance. Each value is `None` if its
/// header should not be sent, as for a request that no rule evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    limit: u64,
    remaining: u64,
    /// In seconds, or 0 for no header.
    reset: u32,
    /// In seconds, or 0 for no header.
    retry_after: u32,
}

impl Default for Headers {
    #[inline]
    fn default() -> Self {
        Self {
            limit: NO_LIMIT,
            remaining: 0,
            reset: 0,
            retry_after: 0,
        }
    }
}

#[inline(always)]
fn round_up_to_seconds(nanos: u64) -> u32 {
    nanos.div_ceil(NANOS_PER_SECOND).clamp(1, u32::MAX.into()) as u32
}

impl Headers {
    pub(crate) const BLOCKED: Self = Self {
        limit: 0,
        remaining: 0,
        reset: RETRY_SECONDS_WHEN_BLOCKED,
        retry_after: RETRY_SECONDS_WHEN_BLOCKED,
    };

    /// For the C interface: returns headers with these values. A `reset_seconds` of 0 is none.
    #[doc(hidden)]
    pub fn from_values(limit: u64, remaining: u64, reset_seconds: u32) -> Self {
        Self {
            limit,
            remaining,
            reset: reset_seconds,
            retry_after: 0,
        }
    }

    /// Returns these headers with only `Retry-After`.
    pub(crate) fn without_limit(self) -> Self {
        Self {
            retry_after: self.retry_after,
            ..Self::default()
        }
    }

    /// Returns the headers of an admission by a rule of the given `size`. `nanos_until_idle` is
    /// `None` if the rule never refills.
    #[inline(always)]
    pub(crate) fn for_admission(
        decision: Decision,
        size: u64,
        nanos_until_idle: Option<u64>,
    ) -> Self {
        let reset = match nanos_until_idle {
            Some(nanos) => round_up_to_seconds(nanos),
            None => 0,
        };
        Self {
            limit: size,
            remaining: decision.remaining,
            reset,
            retry_after: 0,
        }
    }

    /// Returns the headers of a denial by a rule of that `size`.
    #[inline(always)]
    pub(crate) fn for_denial(decision: Decision, size: u64) -> Self {
        let seconds = match decision.verdict() {
            Verdict::Never => 0,
            Verdict::Full if decision.wait == 0 => RETRY_SECONDS_WHEN_FULL,
            _ => round_up_to_seconds(decision.wait),
        };
        // The decision's balance is in tokens, and an in-flight rule's size is in permits.
        let remaining = if decision.has_reason(Reason::InFlight) {
            0
        } else {
            decision.remaining
        };
        let limit = if decision.has_reason(Reason::LockedOut) {
            0
        } else {
            size
        };
        Self {
            limit,
            remaining,
            reset: seconds,
            retry_after: seconds,
        }
    }

    /// `X-RateLimit-Limit`: a window's count, or a bucket's burst or queue.
    #[inline]
    pub fn limit(&self) -> Option<u64> {
        (self.limit != NO_LIMIT).then_some(self.limit)
    }

    /// `X-RateLimit-Remaining`.
    #[inline]
    pub fn remaining(&self) -> Option<u64> {
        self.limit().and(Some(self.remaining))
    }

    /// `X-RateLimit-Reset`: the seconds from now by which the balance is full again. For a denial,
    /// equal to [`retry_after`](Self::retry_after). `None` for an admission under a rule that never
    /// refills.
    #[inline]
    pub fn reset(&self) -> Option<u32> {
        (self.reset > 0).then_some(self.reset)
    }

    /// `Retry-After`, for a denial after which a retry may succeed: seconds, rounded up, and at
    /// least 1.
    #[inline]
    pub fn retry_after(&self) -> Option<u32> {
        (self.retry_after > 0).then_some(self.retry_after)
    }
}
