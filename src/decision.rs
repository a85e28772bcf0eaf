//! The result of a rate-limit request.

use std::fmt;
use std::time::Duration;

/// Whether a [`Decision`] admits or denies the request, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u16)]
pub enum Verdict {
    /// Admitted. The request may proceed now.
    Allow,
    /// Admitted. The request may proceed after [`Decision::delay`].
    Delay,
    /// Denied. An equal request is admitted after [`Decision::retry_after`], unless other requests
    /// consume the tokens first.
    Deny,
    /// Denied, however long the caller waits: the cost is above the limit, or the rule never
    /// refills.
    Never,
    /// Denied because the key table has no slot for the key, and the overflow bucket that such keys
    /// share has too few tokens. [`Decision::retry_after`] gives the wait, if a retry can succeed.
    Full,
}

/// The component that made a [`Decision`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u16)]
pub enum Source {
    /// This process, for a limit that is local or in a host file.
    Local,
    /// Redis, either for this request or in a cached denial.
    Redis,
    /// This process, for a shared limit, because Redis did not respond.
    Fallback,
}

/// Why a request was denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// A rule has too few tokens left.
    OverLimit,
    /// The key has its maximum number of calls in flight.
    InFlight,
    /// An earlier denial has locked the key out.
    LockedOut,
    /// The key is listed as blocked, or the limit's mode is to block.
    Blocked,
    /// Redis did not respond, and the fallback cannot admit the request.
    Unavailable,
    /// See [`Verdict::Full`].
    Full,
    /// The rules file has no such limit.
    UnknownLimit,
}

/// The result of a request to a limiter. A denial consumes no tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use = "a request is limited only if the decision is acted on"]
pub struct Decision {
    pub(crate) remaining: u64,
    /// The delay or the retry time, in nanoseconds. Zero unless the verdict is `Delay`, `Deny` or
    /// `Full`.
    pub(crate) wait: u64,
    /// Bit fields, selected by the `*_MASK` constants. As separate fields they would be stored and
    /// loaded in overlapping parts, which stalls the processor.
    pub(crate) flags: u64,
}

/// A [`Verdict`]. `Delay` is stored as `Allow`, so that a caller that never reads the delay does
/// not compute it.
const VERDICT_MASK: u64 = 7;
/// The 1-based index of the claim or rule that the decision refers to, or 0 for none.
const INDEX_MASK: u64 = 0x7f << INDEX_SHIFT;
const INDEX_SHIFT: u32 = 3;
/// A [`Reason`].
const REASON_MASK: u64 = 7 << REASON_SHIFT;
const REASON_SHIFT: u32 = 10;
/// If [`INDEX_MASK`] selects a claim: the 1-based index of that claim's rule.
const RULE_MASK: u64 = 0x1f << RULE_SHIFT;
const RULE_SHIFT: u32 = 13;
/// The admission replaces a denial, in shadow mode.
const WOULD_REFUSE: u64 = 1 << 18;
/// A [`Source`].
const SOURCE_MASK: u64 = 3 << SOURCE_SHIFT;
const SOURCE_SHIFT: u32 = 19;
/// The fields that identify the deciding rule and the reason.
const CAUSE_MASK: u64 = INDEX_MASK | REASON_MASK | RULE_MASK | WOULD_REFUSE;

impl fmt::Debug for Decision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Decision")
            .field("verdict", &self.verdict())
            .field("remaining", &self.remaining)
            .field("wait", &Duration::from_nanos(self.wait))
            .field("reason", &self.reason())
            .field("refused_by", &self.refused_by())
            .field("refusing_rule", &self.refusing_rule())
            .field("source", &self.source())
            .finish()
    }
}

impl Decision {
    pub(crate) const UNKNOWN_LIMIT: Self =
        Self::new(Verdict::Never, 0, 0).with_reason(Reason::UnknownLimit);
    pub(crate) const BLOCKED: Self = Self::new(Verdict::Never, 0, 0).with_reason(Reason::Blocked);
    pub(crate) const FULL: Self = Self::new(Verdict::Full, 0, 0);
    /// The decision when no rule applies.
    pub(crate) const UNLIMITED: Self = Self::admitted(u64::MAX, 0);

    #[inline]
    const fn new(verdict: Verdict, remaining: u64, wait: u64) -> Self {
        Self {
            remaining,
            wait,
            flags: verdict as u64,
        }
    }

    /// Returns this decision with the flags in `mask` replaced by `bits`.
    #[inline(always)]
    const fn with_flags(self, mask: u64, bits: u64) -> Self {
        Self {
            flags: self.flags & !mask | bits & mask,
            ..self
        }
    }

    /// Returns whether the stored verdict is `verdict`. For any admission, that is `Allow`.
    #[inline(always)]
    pub(crate) fn has_verdict(&self, verdict: Verdict) -> bool {
        self.flags & VERDICT_MASK == verdict as u64
    }

    #[inline]
    pub(crate) fn with_verdict(self, verdict: Verdict) -> Self {
        self.with_flags(VERDICT_MASK, verdict as u64)
    }

    #[inline]
    pub(crate) fn with_source(self, source: Source) -> Self {
        self.with_flags(SOURCE_MASK, (source as u64) << SOURCE_SHIFT)
    }

    /// Returns this decision with the rule and the reason of `other`.
    #[inline(always)]
    pub(crate) fn with_cause_of(self, other: Self) -> Self {
        self.with_flags(CAUSE_MASK, other.flags)
    }

    #[inline]
    pub(crate) const fn admitted(remaining: u64, delay: u64) -> Self {
        Self::new(Verdict::Allow, remaining, delay)
    }

    /// Returns a denial with a retry time of `wait` nanoseconds, or a permanent denial if `wait` is
    /// `None`.
    #[inline]
    pub(crate) fn denied(remaining: u64, wait: Option<u64>) -> Self {
        match wait {
            Some(wait) => Self::new(Verdict::Deny, remaining, wait),
            None => Self::new(Verdict::Never, remaining, 0),
        }
    }

    /// Returns a decision that no limiter has made, for a test of the code that reads it. `wait` is
    /// the delay or the retry time, which only [`Verdict::Delay`], [`Verdict::Deny`] and
    /// [`Verdict::Full`] have. An admission ignores `reason`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use limitry::{Decision, Reason, Verdict};
    ///
    /// let wait = Duration::from_secs(3);
    /// let denial = Decision::from_parts(Verdict::Deny, 0, wait, Reason::LockedOut);
    /// assert_eq!((denial.retry_after(), denial.reason()), (Some(wait), Some(Reason::LockedOut)));
    /// assert!(Decision::from_parts(Verdict::Allow, 7, Duration::ZERO, Reason::OverLimit).reason().is_none());
    /// ```
    pub fn from_parts(verdict: Verdict, remaining: u64, wait: Duration, reason: Reason) -> Self {
        let has_wait = matches!(verdict, Verdict::Delay | Verdict::Deny | Verdict::Full);
        let wait = if has_wait {
            crate::clock::to_nanos(wait)
        } else {
            0
        };
        let decision = Self::admitted(remaining, wait).with_verdict(verdict);
        if decision.is_allowed() {
            decision
        } else {
            decision.with_reason(reason)
        }
    }

    /// Returns whether the request was admitted, delayed or denied.
    #[inline(always)]
    pub fn verdict(&self) -> Verdict {
        match self.flags & VERDICT_MASK {
            0 if self.wait == 0 => Verdict::Allow,
            0 | 1 => Verdict::Delay,
            2 => Verdict::Deny,
            3 => Verdict::Never,
            _ => Verdict::Full,
        }
    }

    /// For the C interface: whether this is an admission by this process, with no delay, that
    /// replaces no denial.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_immediate_local_admission(&self) -> bool {
        self.flags & (VERDICT_MASK | WOULD_REFUSE | SOURCE_MASK) == 0 && self.wait == 0
    }

    /// Returns whether the request was admitted, to proceed now or after [`delay`](Self::delay).
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.has_verdict(Verdict::Allow)
    }

    /// Returns the whole tokens that remain after this decision: 0 for a key in debt, and
    /// `u64::MAX` if no rule counts tokens.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// Returns how long an admitted caller should wait before proceeding. Zero unless the verdict
    /// is [`Verdict::Delay`].
    #[inline]
    pub fn delay(&self) -> Duration {
        Duration::from_nanos(if self.is_allowed() { self.wait } else { 0 })
    }

    /// Returns the time until an equal request is admitted. `None` if this request was admitted, or
    /// if no wait is known to be enough.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        (!self.is_allowed() && self.wait > 0 || self.has_verdict(Verdict::Deny))
            .then(|| Duration::from_nanos(self.wait))
    }

    /// For the C interface: the delay or the time until a retry, in nanoseconds, or else 0.
    #[doc(hidden)]
    #[inline]
    pub fn wait_nanos(&self) -> u64 {
        self.wait
    }

    /// For a denial under several claims or rules, returns the index of the claim or rule that
    /// denied the request.
    #[inline]
    pub fn refused_by(&self) -> Option<usize> {
        (((self.flags & INDEX_MASK) >> INDEX_SHIFT) as usize)
            .checked_sub(1)
            .filter(|_| self.is_or_would_be_denied())
    }

    /// For a denial by a rule, returns the rule's index in its limit. Under
    /// [`check_all`](crate::check_all), that is the limit of the claim that
    /// [`refused_by`](Self::refused_by) returns.
    #[inline(always)]
    pub fn refusing_rule(&self) -> Option<usize> {
        let is_denied_by_rule = self.is_or_would_be_denied()
            && !(self.has_reason(Reason::Blocked) || self.has_reason(Reason::UnknownLimit));
        let rule = ((self.flags & RULE_MASK) >> RULE_SHIFT).checked_sub(1);
        is_denied_by_rule.then(|| rule.map_or(self.rule_index(), |rule| rule as usize))
    }

    /// Returns why the request was denied or, in shadow mode, why it would have been.
    #[inline(always)]
    pub fn reason(&self) -> Option<Reason> {
        let reason = match (self.flags & REASON_MASK) >> REASON_SHIFT {
            0 => Reason::OverLimit,
            1 => Reason::InFlight,
            2 => Reason::LockedOut,
            3 => Reason::Blocked,
            4 => Reason::Unavailable,
            5 => Reason::Full,
            _ => Reason::UnknownLimit,
        };
        let reason = if self.has_verdict(Verdict::Full) {
            Reason::Full
        } else {
            reason
        };
        self.is_or_would_be_denied().then_some(reason)
    }

    /// Returns whether the request was admitted only because its limit is in shadow mode.
    /// [`reason`](Self::reason) and [`refusing_rule`](Self::refusing_rule) then describe the
    /// denial.
    #[inline]
    pub fn would_refuse(&self) -> bool {
        self.flags & WOULD_REFUSE != 0
    }

    #[inline]
    fn is_or_would_be_denied(&self) -> bool {
        !self.is_allowed() || self.would_refuse()
    }

    #[inline(always)]
    pub(crate) fn has_reason(&self, reason: Reason) -> bool {
        self.flags & REASON_MASK == (reason as u64) << REASON_SHIFT
    }

    #[inline]
    pub(crate) const fn with_reason(self, reason: Reason) -> Self {
        self.with_flags(REASON_MASK, (reason as u64) << REASON_SHIFT)
    }

    /// Returns this decision with a balance of 0, if it is a denial and no rule counts tokens.
    #[inline(always)]
    pub(crate) fn with_finite_denial(self) -> Self {
        let has_no_balance = !self.is_allowed() && self.remaining == Self::UNLIMITED.remaining;
        Self {
            remaining: if has_no_balance { 0 } else { self.remaining },
            ..self
        }
    }

    /// Combines the decisions of two limits. Their tokens may be of different units, so a denial
    /// keeps its own balance.
    #[inline(always)]
    pub(crate) fn combine_other_limit(self, other: Self) -> Self {
        let combined = self.combine(other);
        if combined.is_allowed() {
            return combined;
        }
        let is_caused_by_self =
            !self.is_allowed() && (combined.flags ^ self.flags) & CAUSE_MASK == 0;
        Self {
            remaining: if is_caused_by_self {
                self.remaining
            } else {
                other.remaining
            },
            ..combined
        }
    }

    /// Returns this admission with the cause of `shadow`, an admission that replaces a denial.
    pub(crate) fn with_shadow_cause(self, shadow: Self) -> Self {
        self.with_flags(CAUSE_MASK, shadow.flags)
    }

    /// Returns the admission that replaces this decision in shadow mode. It keeps a denial's cause.
    pub(crate) fn to_shadow(self) -> Self {
        let cause = self
            .reason()
            .map_or(0, |reason| self.with_reason(reason).flags | WOULD_REFUSE);
        Self::UNLIMITED
            .with_flags(CAUSE_MASK, cause)
            .with_flags(SOURCE_MASK, self.flags)
    }

    /// Returns whether the call failed because it was made on a named limit that is not in the
    /// rules file. The verdict is then [`Verdict::Never`].
    #[inline]
    pub fn is_unknown_limit(&self) -> bool {
        self.has_reason(Reason::UnknownLimit)
    }

    /// Returns the component that made this decision.
    #[inline]
    pub fn source(&self) -> Source {
        match (self.flags & SOURCE_MASK) >> SOURCE_SHIFT {
            0 => Source::Local,
            1 => Source::Redis,
            _ => Source::Fallback,
        }
    }

    #[inline]
    pub(crate) fn with_index(self, index: usize) -> Self {
        self.with_flags(INDEX_MASK, (index as u64 + 1) << INDEX_SHIFT)
    }

    /// Returns this decision as that of a limit with one rule.
    #[inline]
    pub(crate) fn without_index(self) -> Self {
        self.with_flags(INDEX_MASK, 0)
    }

    /// For a decision that refers to a claim, sets the index of that claim's rule to `rule`.
    #[inline]
    pub(crate) fn with_rule_index(self, rule: usize) -> Self {
        self.with_flags(RULE_MASK, (rule as u64 + 1) << RULE_SHIFT)
    }

    /// Converts one limit's decision to the decision of the claim at `index`. The previous index
    /// becomes the rule index.
    pub(crate) fn with_claim_index(self, index: usize) -> Self {
        self.with_rule_index(self.rule_index()).with_index(index)
    }

    /// Reverses [`with_claim_index`](Self::with_claim_index).
    pub(crate) fn without_claim_index(self) -> Self {
        self.with_index((((self.flags & RULE_MASK) >> RULE_SHIFT) as usize).saturating_sub(1))
    }

    /// Returns this decision with the index 0, if it is a denial that has no index.
    #[inline(always)]
    pub(crate) fn with_default_index(self) -> Self {
        if self.is_allowed() {
            self
        } else {
            self.with_index(self.rule_index())
        }
    }

    /// Returns the 0-based index of the rule or claim, or 0 if the decision has no index.
    #[inline]
    pub(crate) fn rule_index(self) -> usize {
        ((self.flags & INDEX_MASK) >> INDEX_SHIFT).saturating_sub(1) as usize
    }

    /// Copies, field by field, a decision that a function has returned through memory, so that
    /// paths with no call can keep the decision in registers.
    #[cfg(feature = "rules")]
    #[inline(always)]
    pub(crate) fn copy_to_registers(self) -> Self {
        let Self {
            remaining,
            wait,
            flags,
        } = self;
        Self {
            remaining,
            wait,
            flags,
        }
    }

    /// [`combine`](Self::combine) for two admissions.
    #[inline(always)]
    pub(crate) fn combine_admitted(self, other: Self) -> Self {
        let lowest_balance = if other.remaining < self.remaining {
            other
        } else {
            self
        };
        Self {
            wait: self.wait.max(other.wait),
            ..lowest_balance
        }
    }

    /// Returns the more severe of this decision and `other`, with the lower balance. A combined
    /// admission refers to the rule with the lower balance.
    #[inline(always)]
    pub(crate) fn combine(self, other: Self) -> Self {
        let get_severity = |decision: Self| {
            // Indexed by `Verdict`. A `match` would compile to an indirect jump, which Go's leaf
            // functions must not contain.
            const RANKS: [u8; VERDICT_MASK as usize + 1] = [0, 0, 1, 3, 2, 2, 2, 2];
            // An overflow bucket's denial has the rank of `Deny` if it has a retry time.
            let has_retry_time = decision.has_verdict(Verdict::Full) && decision.wait > 0;
            let rank = RANKS[(decision.flags & VERDICT_MASK) as usize] - u8::from(has_retry_time);
            (rank, decision.wait)
        };
        let most_severe = if get_severity(other) > get_severity(self) {
            other
        } else {
            self
        };
        let lowest_balance = if other.remaining < self.remaining {
            other
        } else {
            self
        };
        // A lock-out is the reason even if a rule's wait is longer.
        let cause = if most_severe.is_allowed() {
            lowest_balance
        } else if most_severe.has_verdict(Verdict::Never)
            && !most_severe.has_reason(Reason::OverLimit)
        {
            most_severe
        } else if self.has_reason(Reason::LockedOut) {
            self
        } else if other.has_reason(Reason::LockedOut) {
            other
        } else {
            most_severe
        };
        Self {
            remaining: lowest_balance.remaining,
            ..most_severe.with_cause_of(cause)
        }
    }
}

/// A decision in two words, which a function returns in registers. A [`Decision`] is returned
/// through memory, and the compiler must then store every field even on paths that make no call.
/// The only flags that are packed are the verdict, the index and the reason.
#[derive(Clone, Copy)]
pub(crate) struct PackedDecision(u64, u64);

const PACKED_FLAGS_MASK: u64 = VERDICT_MASK | INDEX_MASK | REASON_MASK;
const PACKED_FLAG_BITS: u32 = PACKED_FLAGS_MASK.count_ones();

impl Decision {
    #[inline(always)]
    pub(crate) fn pack(self) -> PackedDecision {
        debug_assert!(self.flags <= PACKED_FLAGS_MASK);
        PackedDecision(self.remaining << PACKED_FLAG_BITS | self.flags, self.wait)
    }
}

impl PackedDecision {
    #[inline(always)]
    pub(crate) fn unpack(self) -> Decision {
        // Sign extension restores an unlimited balance.
        let remaining = (self.0.cast_signed() >> PACKED_FLAG_BITS).cast_unsigned();
        Decision {
            remaining,
            wait: self.1,
            flags: self.0 & PACKED_FLAGS_MASK,
        }
    }
}
