//! The properties of a rule that the engine and the stores read, and the rules that they derive
//! from it.

use super::calendar::AnchorDate;
use super::{Algorithm, Calendar, MAX_PERIOD_NANOS, Rule, period};

impl Rule {
    /// Returns the maximum cost of one call: a bucket's burst or queue, or else the count.
    #[inline]
    pub(crate) fn size(self) -> u64 {
        match self.algorithm {
            Algorithm::TokenBucket { burst: size } | Algorithm::LeakyBucket { queue: size } => size,
            _ => self.count,
        }
    }

    #[inline]
    pub(crate) fn is_leaky(self) -> bool {
        matches!(self.algorithm, Algorithm::LeakyBucket { .. })
    }

    #[inline]
    pub(crate) fn is_in_flight(self) -> bool {
        matches!(self.algorithm, Algorithm::InFlight)
    }

    pub(crate) fn is_lockout(self) -> bool {
        matches!(self.algorithm, Algorithm::Lockout)
    }

    /// Returns whether this rule counts tokens, as opposed to an in-flight rule or a lock-out.
    pub(crate) fn is_rate(self) -> bool {
        !self.is_in_flight() && !self.is_lockout()
    }

    pub(crate) fn calendar(self) -> Option<&'static Calendar> {
        if let Algorithm::FixedWindow { calendar, .. } = self.algorithm {
            calendar
        } else {
            None
        }
    }

    #[inline]
    pub(crate) fn is_fixed_window(self) -> bool {
        matches!(self.algorithm, Algorithm::FixedWindow { .. })
    }

    pub(super) fn get_anchor(self) -> Option<AnchorDate> {
        if let Algorithm::FixedWindow { anchor, .. } = self.algorithm {
            anchor
        } else {
            None
        }
    }

    /// Returns whether this is a fixed window whose usage above the count ends with the window.
    #[inline]
    pub(crate) fn has_expiring_debt(self) -> bool {
        matches!(
            self.algorithm,
            Algorithm::FixedWindow {
                has_expiring_debt: true,
                ..
            }
        )
    }

    /// Returns this rule without the options that a stored state does not depend on: the anchor's
    /// spelling, and whether debt expires.
    #[inline]
    pub(crate) fn to_stored_rule(mut self) -> Self {
        if let Algorithm::FixedWindow {
            anchor,
            has_expiring_debt,
            ..
        } = &mut self.algorithm
        {
            *anchor = None;
            *has_expiring_debt = false;
        }
        self
    }

    /// Returns how many minutes before the Unix epoch a fixed window's first window began, or 0 for
    /// another algorithm.
    pub(crate) fn lead_minutes(self) -> i32 {
        let Algorithm::FixedWindow { offset_minutes, .. } = self.algorithm else {
            return 0;
        };
        let days = if self.is_monthly() {
            0
        } else {
            period::get_lead_days(self.period)
        };
        offset_minutes + days as i32 * 24 * 60
    }

    /// Returns an upper bound on the time from a key's last call until it has no tokens in use, if
    /// the key has no debt.
    pub(crate) fn get_retention_nanos(self) -> u64 {
        let periods = self
            .size()
            .checked_div(self.count)
            .map_or(u64::MAX, |refill_periods| refill_periods + 2);
        self.period.saturating_mul(periods)
    }

    pub(crate) fn has_same_algorithm(self, other: Self) -> bool {
        self.algorithm.name() == other.algorithm.name()
    }

    pub(crate) fn is_sliding(self) -> bool {
        matches!(self.algorithm, Algorithm::SlidingWindow { .. })
    }

    /// Returns a token bucket with this rule's count and period.
    pub(crate) fn to_token_bucket(self) -> Self {
        Self {
            algorithm: Algorithm::TokenBucket { burst: self.count },
            ..self
        }
    }

    pub(crate) fn is_bucket(self) -> bool {
        matches!(
            self.algorithm,
            Algorithm::TokenBucket { .. } | Algorithm::LeakyBucket { .. }
        )
    }

    /// Returns whether a key's queue under the `old` rule ends at the same scheduled time under
    /// this rule.
    pub(crate) fn preserves_queue_of(self, old: Self) -> bool {
        if self.is_bucket() {
            return self.count > 0 && old.count > 0;
        }
        self.count >= old.count && self.get_counter_kind() == old.get_counter_kind()
    }

    /// Returns a bucket with its period multiplied by `factor`, up to the maximum period. A window
    /// is returned unchanged.
    pub(crate) fn with_period_multiplied(self, factor: u64) -> Self {
        let factor = if self.is_bucket() { factor } else { 1 };
        Self {
            period: self.period.saturating_mul(factor).min(MAX_PERIOD_NANOS),
            ..self
        }
    }
}
