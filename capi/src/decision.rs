//! The C form of a decision.

use limitry::{Decision, Headers, Reason, Rollback, ScopedQuery, Source, Verdict};

use crate::status::Status;

/// The result of a rate-limit check.
#[repr(u32)]
#[derive(Clone, Copy, Default)]
pub enum limitry_verdict {
    /// Denied because the call failed. The returned `limitry_status` has the cause.
    #[default]
    Invalid = 0,
    /// Admitted with no delay.
    Allow = 1,
    /// Admitted. The caller must wait `wait_ns` before it proceeds.
    Delay = 2,
    /// Denied. A retry after `wait_ns` is admitted, unless other callers consume the tokens first.
    Deny = 3,
    /// Denied permanently: the cost exceeds the limit, or the rule never refills.
    Never = 4,
    /// Denied because the key table has no slot for the key, and the overflow bucket that such keys
    /// share is empty. If `wait_ns` is not 0, a retry after that time is admitted.
    Full = 5,
}

/// The component that made a decision.
#[repr(u8)]
#[derive(Clone, Copy, Default)]
pub enum limitry_source {
    /// This process, for a local limit.
    #[default]
    Local = 0,
    /// Redis, either in this call or in a cached denial.
    Redis = 1,
    /// This process, for a shared limit, because Redis did not respond.
    Fallback = 2,
}

/// The cause of a denial.
#[repr(u8)]
#[derive(Clone, Copy, Default)]
pub enum limitry_reason {
    /// The request was admitted, or the call failed.
    #[default]
    None = 0,
    /// A rule has too few tokens left.
    OverLimit = 1,
    /// The key has reached its maximum number of calls in flight.
    InFlight = 2,
    /// An earlier refusal has locked the key out.
    LockedOut = 3,
    /// The key is listed as blocked, or the limit's mode is "block".
    Blocked = 4,
    /// Redis did not respond, and the fallback cannot admit the request.
    Unavailable = 5,
    /// The key table is full, and its overflow bucket is empty.
    Full = 6,
}

/// The result of an operation on a limit. A denial consumes no tokens. An all-zero value is a
/// denial.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct limitry_decision {
    /// The number of tokens left, rounded down and never below 0, or UINT64_MAX if no rule counts
    /// tokens. If `has_limit` is set, this is the value of X-RateLimit-Remaining, which is 0 in a
    /// denial by an in-flight rule.
    pub remaining: u64,
    /// For LIMITRY_VERDICT_DELAY, the delay. For a denial that a retry can overcome, the time until
    /// that retry. Otherwise 0.
    pub wait_ns: u64,
    pub verdict: limitry_verdict,
    /// Whether the verdict is LIMITRY_VERDICT_ALLOW or LIMITRY_VERDICT_DELAY.
    pub allowed: bool,
    /// For a refusal by several claims or rules, the index of the one that this decision describes.
    /// Otherwise 0.
    pub refused_by: u8,
    pub source: limitry_source,
    /// Whether to send X-RateLimit-Limit and X-RateLimit-Remaining. `has_limit`, `limit`, `reset_s`
    /// and `retry_after_s` are set only by LIMITRY_OPERATION_ADMIT and LIMITRY_OPERATION_ENTER.
    /// They describe the rule that denied the request, or else the rule with the minimum remaining
    /// tokens.
    pub has_limit: bool,
    /// X-RateLimit-Limit: a window's count, or a bucket's burst or queue.
    pub limit: u64,
    /// The value of X-RateLimit-Reset, or 0 to omit it: the seconds until the balance is full
    /// again. In a denial, it equals `retry_after_s`.
    pub reset_s: u32,
    /// The value of Retry-After in seconds, rounded up, or 0 to omit it. The value is 0 for an
    /// admission and for a permanent denial.
    pub retry_after_s: u32,
    /// For LIMITRY_OPERATION_TAKE_UP_TO, the number of tokens consumed.
    pub granted: u64,
    /// The cause of the denial, or of the denial that shadow mode suppressed.
    pub reason: limitry_reason,
    /// For a refusal by a rule, that rule's index in its limit. Otherwise 0.
    pub refusing_rule: u8,
    /// Whether the request was admitted only because its limit is in shadow mode.
    pub would_refuse: bool,
    /// Reserved. Always zeros.
    pub reserved: [u8; 5],
}

impl limitry_decision {
    /// Returns an admission by this process, with no delay and no header values.
    #[inline(always)]
    pub(crate) fn new_admission(remaining: u64) -> Self {
        Self {
            remaining,
            verdict: limitry_verdict::Allow,
            allowed: true,
            ..Self::default()
        }
    }

    /// Converts `decision`, or returns `Status::UnknownLimit` if the rules file does not define its
    /// limit.
    #[inline(always)]
    pub(crate) fn from_decision(decision: Decision) -> Result<Self, Status> {
        if decision.is_unknown_limit() {
            Err(Status::UnknownLimit)
        } else {
            Ok(decision.into())
        }
    }

    /// Converts the final `decision` of `query`, and adds the query's header values and granted
    /// tokens.
    #[inline(always)]
    pub(crate) fn from_finished_query(
        decision: Decision,
        query: &ScopedQuery<'_>,
    ) -> Result<Self, Status> {
        Self::from_decision(decision)?;
        Ok(Self {
            granted: query.granted(),
            ..(decision, query.headers()).into()
        })
    }

    /// Blocks until `query` has a final decision, and converts that decision.
    #[inline(always)]
    pub(crate) fn finish_query(query: &mut ScopedQuery<'_>) -> Result<Self, Status> {
        Self::from_finished_query(query.finish(), query)
    }

    /// Returns a decision with an invalid verdict, whose numbers are those of `rollback`.
    #[inline(always)]
    pub(crate) fn from_rollback(rollback: Rollback) -> Self {
        let Rollback([remaining, wait_ns, limit]) = rollback;
        Self {
            remaining,
            wait_ns,
            limit,
            ..Self::default()
        }
    }

    /// Returns the rollback that [`from_rollback`](Self::from_rollback) encoded, or `None` for any
    /// other decision.
    pub(crate) fn to_rollback(self) -> Option<Rollback> {
        let has_rollback = matches!(self.verdict, limitry_verdict::Invalid) && self.limit != 0;
        has_rollback.then_some(Rollback([self.remaining, self.wait_ns, self.limit]))
    }
}

impl From<(Decision, Headers)> for limitry_decision {
    #[inline(always)]
    fn from((decision, headers): (Decision, Headers)) -> Self {
        Self {
            remaining: headers.remaining().unwrap_or(decision.remaining()),
            has_limit: headers.limit().is_some(),
            limit: headers.limit().unwrap_or(0),
            reset_s: headers.reset().unwrap_or(0),
            retry_after_s: headers.retry_after().unwrap_or(0),
            ..decision.into()
        }
    }
}

impl From<Decision> for limitry_decision {
    #[inline(always)]
    fn from(decision: Decision) -> Self {
        // A `match` would compile to an indirect jump, which a leaf function may not have.
        const VERDICTS: [limitry_verdict; 5] = {
            let mut verdicts = [limitry_verdict::Invalid; _];
            verdicts[Verdict::Allow as usize] = limitry_verdict::Allow;
            verdicts[Verdict::Delay as usize] = limitry_verdict::Delay;
            verdicts[Verdict::Deny as usize] = limitry_verdict::Deny;
            verdicts[Verdict::Never as usize] = limitry_verdict::Never;
            verdicts[Verdict::Full as usize] = limitry_verdict::Full;
            verdicts
        };
        if decision.is_immediate_local_admission() {
            return Self::new_admission(decision.remaining());
        }
        Self {
            remaining: decision.remaining(),
            wait_ns: decision.wait_nanos(),
            verdict: VERDICTS[decision.verdict() as usize],
            allowed: decision.is_allowed(),
            refused_by: decision.refused_by().unwrap_or(0) as u8,
            source: match decision.source() {
                Source::Local => limitry_source::Local,
                Source::Redis => limitry_source::Redis,
                Source::Fallback => limitry_source::Fallback,
            },
            reason: match decision.reason() {
                Some(Reason::OverLimit) => limitry_reason::OverLimit,
                Some(Reason::InFlight) => limitry_reason::InFlight,
                Some(Reason::LockedOut) => limitry_reason::LockedOut,
                Some(Reason::Blocked) => limitry_reason::Blocked,
                Some(Reason::Unavailable) => limitry_reason::Unavailable,
                Some(Reason::Full) => limitry_reason::Full,
                _ => limitry_reason::None,
            },
            refusing_rule: decision.refusing_rule().unwrap_or(0) as u8,
            would_refuse: decision.would_refuse(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;

    use super::*;
    use crate::status::write_result;

    #[test]
    fn panic_returns_internal_status_and_denial() {
        let mut decision = MaybeUninit::new(limitry_decision {
            allowed: true,
            ..Default::default()
        });
        assert_eq!(
            write_result(Some(&mut decision), || panic!("injected panic")),
            Status::Internal
        );
        // SAFETY: `decision` was created initialised.
        assert!(!unsafe { decision.assume_init() }.allowed);
    }
}
