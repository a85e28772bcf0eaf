//! A key's usage under one rule.

use std::time::Duration;

use crate::Rule;
use crate::algorithm::Meter;

/// What a key has used under one rule, for a dashboard or an invoice.
///
/// For an `in-flight` rule, the numbers count permits. A `lockout` has a limit of 1, which is used
/// while the key is locked out.
///
/// ```
/// let quota = limitry::KeyedLimiter::new("fixed-window 1000/day".parse()?);
/// let _ = quota.charge("alice", 1200);
/// let usage = &quota.usage("alice")[0];
/// assert_eq!((usage.limit, usage.used, usage.remaining), (1000, 1200, 0));
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleUsage {
    /// The rule that the other fields are about.
    pub rule: Rule,
    /// A window's count, or a bucket's burst or queue.
    pub limit: u64,
    /// The tokens in use, with open reservations at their estimates. After an overrun or a change
    /// to a smaller rule, this exceeds `limit`.
    pub used: u64,
    /// The tokens that a check could consume now.
    pub remaining: u64,
    /// For a fixed window, the time until the window ends. For another rule, the time until nothing
    /// is in use, or `None` if the rule never refills. An `in-flight` rule has `None`.
    pub reset_after: Option<Duration>,
    /// The time until the balance is full, which after a debt is later than a window's end.
    pub(crate) full_after: Option<Duration>,
}

impl RuleUsage {
    /// Returns the usage under a rate rule. `get_meter` returns a meter for `rule`, and the current
    /// time as that meter counts it.
    pub(crate) fn for_rate(
        rule: Rule,
        used: u64,
        remaining: u64,
        nanos_until_full: Option<u64>,
        get_meter: impl FnOnce() -> Option<(Meter, u64)>,
    ) -> Self {
        let full_after = nanos_until_full.map(Duration::from_nanos);
        let reset_after = if rule.is_fixed_window() {
            get_meter().map(|(meter, now)| {
                Duration::from_nanos(meter.get_refund_deadline(now).saturating_sub(now))
            })
        } else {
            full_after
        };
        Self {
            rule,
            limit: rule.size(),
            used,
            remaining,
            reset_after,
            full_after,
        }
    }

    /// Returns the usage of a key that holds `permit_count` permits under an in-flight `rule`.
    pub(crate) fn for_in_flight(rule: Rule, permit_count: u64) -> Self {
        Self {
            rule,
            limit: rule.count,
            used: permit_count,
            remaining: rule.count.saturating_sub(permit_count),
            reset_after: None,
            full_after: None,
        }
    }

    /// Shows in a plan's `usage` that the key has a pause with `pause_nanos` left. It appears as the
    /// plan's lock-out, or if there is none, as an additional one.
    pub(crate) fn add_pause(usage: &mut Vec<Self>, pause_nanos: u64) {
        let pause = Duration::from_nanos(pause_nanos);
        match usage.iter_mut().find(|entry| entry.rule.is_lockout()) {
            Some(entry) if entry.reset_after >= Some(pause) => {}
            Some(entry) => *entry = Self::for_lockout(entry.rule, pause_nanos),
            None => {
                let seconds = Duration::from_secs(pause_nanos.div_ceil(1_000_000_000));
                let rule = Rule::lockout(seconds).ok();
                usage.extend(rule.map(|rule| Self::for_lockout(rule, pause_nanos)));
            }
        }
    }

    /// Returns the usage of a key whose lock-out under `rule` ends in `remaining_nanos`.
    pub(crate) fn for_lockout(rule: Rule, remaining_nanos: u64) -> Self {
        let used = u64::from(remaining_nanos > 0);
        let reset_after = Some(Duration::from_nanos(remaining_nanos));
        Self {
            rule,
            limit: 1,
            used,
            remaining: 1 - used,
            reset_after,
            full_after: reset_after,
        }
    }
}
