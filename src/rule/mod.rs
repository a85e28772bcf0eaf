//! The `Rule` type, its constructors, and the valid ranges of its parameters.

mod algorithm;
#[cfg(feature = "calendar")]
mod anchor;
#[cfg_attr(not(feature = "calendar"), path = "no_calendar.rs")]
mod calendar;
mod count;
mod counter;
mod error;
mod error_kind;
mod format;
mod list;
mod parse;
mod period;
mod properties;

use std::time::Duration;

pub(crate) use algorithm::Algorithm;
pub(crate) use calendar::Calendar;
#[cfg(feature = "rules")]
pub(crate) use counter::is_as_strict_as;
pub(crate) use counter::{
    ActiveCounter, CounterKey, CounterKind, CounterSet, get_counter_key, get_counter_keys,
};
pub use error::RuleError;
pub(crate) use error::quote;
pub use error_kind::RuleErrorKind;
pub(crate) use list::MAX_RULES;
pub(crate) use parse::{describe_ambiguous_duration, parse_duration};

use algorithm::DEFAULT_SLICES;
use error_kind::Violation;
use period::{NANOS_PER_DAY, NANOS_PER_MILLISECOND};

/// This bound leaves nine bits of a key's value for fractions of a token.
const MAX_COUNT: u64 = 1_000_000_000_000_000;
/// A slice's count is a 31-bit field.
const MAX_SLIDING_COUNT: u64 = 1_000_000_000;
/// At 10^12 tokens per second, the range of a key's value still lasts for days.
const MAX_TOKENS_PER_NANOSECOND: u128 = 1000;
const MAX_PERIOD_NANOS: u64 = 3660 * NANOS_PER_DAY;
/// In a much shorter window, the clock's error would dominate the decisions.
const MIN_WINDOW_NANOS: u64 = NANOS_PER_MILLISECOND;
/// The depth of a sliding window's history is a 7-bit field, and each slice costs a key 8 bytes.
pub(crate) const MAX_SLICES: u64 = 120;
const MAX_OFFSET_MINUTES: u32 = 24 * 60 - 1;
/// In Redis, each call in flight takes 16 bytes of its key's value.
const MAX_IN_FLIGHT: u64 = 100_000;
const DEFAULT_HOLD_NANOS: u64 = 30_000 * NANOS_PER_MILLISECOND;
/// A lease is renewed three times per hold period.
const MIN_HOLD_NANOS: u64 = 100 * NANOS_PER_MILLISECOND;

/// A limit: an algorithm, a count and a period. Parse one from text, or use a constructor.
///
/// | Rule | Meaning |
/// |---|---|
/// | `token-bucket 50/s burst 100` | Starts with `burst` tokens and refills evenly |
/// | `leaky-bucket 50/s queue 100` | Admits while the queue has capacity, with delays that space callers evenly |
/// | `fixed-window 1000/day offset +08:00` | A counter per window, aligned to Unix time |
/// | `sliding-window 2/5s slices 10` | Never more than the count in any span of the period |
/// | `fixed-window 10k/month zone Europe/Paris` | A counter per calendar window. It needs the `calendar` feature |
/// | `fixed-window 1M/month anchor 2026-08-15 debt expires` | Windows that start on a billing day. An overrun ends with its window |
/// | `in-flight 5 hold 30s` | At most 5 concurrent calls that use [`enter`](crate::Limiter::enter) |
/// | `lockout 15min` | A key that another rule denies is then denied for that long |
///
/// ```
/// use limitry::Rule;
/// use std::time::Duration;
///
/// let typed = Rule::token_bucket(5, Duration::from_secs(60))?.with_burst(1000)?;
/// assert_eq!(typed, "Token-Bucket 5 / minute burst 1_000".parse()?);
/// assert_eq!(typed.to_string(), "token-bucket 5/min burst 1000");
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rule {
    pub(crate) algorithm: Algorithm,
    pub(crate) count: u64,
    /// In nanoseconds.
    pub(crate) period: u64,
}

/// One parameter of a rule.
#[derive(Clone, Copy)]
enum RulePart {
    Count,
    Period,
    Option,
}

/// A parameter of a rule that is out of range.
struct RangeViolation {
    part: RulePart,
    /// The part of the error message that follows the parameter's quoted value.
    description: &'static str,
}

impl Rule {
    /// Returns a bucket that refills `count` tokens per `period`, evenly, and holds up to `count`
    /// tokens.
    ///
    /// Like the other constructors, this fails if `count` is above 10^15 or above 10^12 per second,
    /// or if `period` is zero or longer than 3,660 days.
    pub fn token_bucket(count: u64, period: Duration) -> Result<Self, RuleError> {
        Self::new(Algorithm::TokenBucket { burst: count }, count, period)
    }

    /// Returns a queue with capacity `count` that releases `count` calls per `period`, evenly.
    /// `count` must be at least 1.
    pub fn leaky_bucket(count: u64, period: Duration) -> Result<Self, RuleError> {
        Self::new(Algorithm::LeakyBucket { queue: count }, count, period)
    }

    /// Returns a rule that admits at most `count` tokens in each `period` since the Unix epoch.
    /// `period` must be at least 1 ms. A period of whole weeks begins on a Monday.
    pub fn fixed_window(count: u64, period: Duration) -> Result<Self, RuleError> {
        Self::new(Algorithm::FIXED_WINDOW, count, period)
    }

    /// Returns a rule that admits at most `count` tokens in any span of `period`. `count` must be
    /// at most 10^9, and `period` at least 1 ms.
    pub fn sliding_window(count: u64, period: Duration) -> Result<Self, RuleError> {
        Self::new(
            Algorithm::SlidingWindow {
                slices: DEFAULT_SLICES,
            },
            count,
            period,
        )
    }

    /// Returns a rule that admits at most `count` concurrent calls per key, up to 100,000. In
    /// Redis, the permits of a node that has crashed expire after `hold`, which must be at least
    /// 100 ms.
    pub fn in_flight(count: u64, hold: Duration) -> Result<Self, RuleError> {
        Self::new(Algorithm::InFlight, count, hold)
    }

    /// Returns a rule that denies a key for `time` after another rule in the same list has denied
    /// it.
    pub fn lockout(time: Duration) -> Result<Self, RuleError> {
        Self::new(Algorithm::Lockout, 1, time)
    }

    /// A longer pause lasts this long.
    pub(crate) const MAX_PAUSE: Duration = Duration::from_secs(365 * 86_400);

    /// Returns the rule of the counter that stores a limit's pauses.
    pub(crate) fn for_pauses() -> Self {
        Self::lockout(Self::MAX_PAUSE).expect("MAX_PAUSE is a valid period")
    }

    /// Sets how many tokens a token bucket holds, up to 10^15.
    pub fn with_burst(self, burst: u64) -> Result<Self, RuleError> {
        self.with_option(Algorithm::TokenBucket { burst })
    }

    /// Sets the capacity of a leaky bucket's queue, including the call being served, up to 10^15.
    pub fn with_queue(self, queue: u64) -> Result<Self, RuleError> {
        self.with_option(Algorithm::LeakyBucket { queue })
    }

    /// Aligns a fixed window to the time zone that is `minutes` ahead of UTC, less than a day
    /// either way.
    pub fn with_offset_minutes(self, minutes: i32) -> Result<Self, RuleError> {
        let rule = self.with_option(Algorithm::FixedWindow {
            offset_minutes: minutes,
            calendar: None,
            anchor: self.get_anchor(),
            has_expiring_debt: self.has_expiring_debt(),
        })?;
        rule.with_calendar(None, self.is_monthly())
            .map_err(|violation| {
                RuleError::for_value(
                    violation.kind,
                    "month",
                    violation.description,
                    self.algorithm,
                )
            })
    }

    /// Sets the number of slices in a sliding window, from 1 to 120. Tokens become available again
    /// at most one slice late.
    pub fn with_slices(self, slices: u64) -> Result<Self, RuleError> {
        self.with_option(Algorithm::SlidingWindow { slices })
    }

    /// Returns this rule, which must be in range, with a calendar if it is a fixed window that has
    /// a `zone` or an anchor, or `is_monthly`.
    fn with_calendar(mut self, zone: Option<&str>, is_monthly: bool) -> Result<Self, Violation> {
        let Algorithm::FixedWindow {
            offset_minutes,
            anchor,
            ref mut calendar,
            ..
        } = self.algorithm
        else {
            return Ok(self);
        };
        let zone = zone.filter(|zone| !zone.eq_ignore_ascii_case("UTC"));
        let needs_whole_days = zone.is_some() || anchor.is_some();
        if needs_whole_days && !self.period.is_multiple_of(NANOS_PER_DAY) {
            return Err(Violation {
                kind: RuleErrorKind::Incompatible,
                description: if zone.is_some() {
                    "is a zone, which needs a period of whole days, weeks, months or years: give a \
                     shorter window an offset"
                } else {
                    "has an anchor, which needs a period of whole days, weeks, months or years"
                },
            });
        }
        if needs_whole_days || is_monthly {
            *calendar = Calendar::intern(zone, offset_minutes, self.period, is_monthly, anchor)?;
        }
        Ok(self)
    }

    pub(crate) fn is_monthly(self) -> bool {
        self.calendar().is_some_and(|calendar| calendar.months > 0)
    }

    /// Checks that this rule has the algorithm of `old`, the rule that it replaces. A key's usage
    /// has no meaning under another algorithm.
    pub(crate) fn check_replacement(self, old: Self) -> Result<(), RuleError> {
        if self.has_same_algorithm(old) {
            return Ok(());
        }
        let old_name = old.algorithm.name();
        let description =
            format!("cannot replace {old_name}: another algorithm needs a new limiter");
        Err(RuleError::for_value(
            RuleErrorKind::Incompatible,
            self.algorithm.name(),
            &description,
            old.algorithm,
        ))
    }

    /// Checks that this rule is a token bucket, the only algorithm whose available tokens a rule
    /// change can keep.
    pub(crate) fn check_keep_available(self) -> Result<(), RuleError> {
        if matches!(self.algorithm, Algorithm::TokenBucket { .. }) {
            return Ok(());
        }
        Err(RuleError::for_value(
            RuleErrorKind::Incompatible,
            self.algorithm.name(),
            "cannot keep its available tokens: expected token-bucket",
            Algorithm::TokenBucket { burst: 0 },
        ))
    }

    fn new(algorithm: Algorithm, count: u64, period: Duration) -> Result<Self, RuleError> {
        let period = crate::clock::to_nanos(period);
        Self {
            algorithm,
            count,
            period,
        }
        .validate()
    }

    /// Returns this rule with the option of `algorithm`, which must be the same variant as its own.
    fn with_option(self, algorithm: Algorithm) -> Result<Self, RuleError> {
        if algorithm.name() != self.algorithm.name() {
            return Err(RuleError::for_invalid_option(
                algorithm.option_name(),
                self.algorithm,
            ));
        }
        Self { algorithm, ..self }.validate()
    }

    /// Returns this rule, or an error if a parameter is out of range.
    fn validate(self) -> Result<Self, RuleError> {
        let Some(RangeViolation { part, description }) = self.find_range_violation() else {
            return Ok(self);
        };
        Err(RuleError::for_value(
            RuleErrorKind::OutOfRange,
            &self.format_part(part),
            description,
            self.algorithm,
        ))
    }

    /// Returns the first parameter of this rule that is out of range.
    fn find_range_violation(&self) -> Option<RangeViolation> {
        use Algorithm::{FixedWindow, InFlight, LeakyBucket, SlidingWindow, TokenBucket};
        let Self {
            algorithm,
            count,
            period,
        } = *self;
        let (part, description) = match algorithm {
            _ if period == 0 => (
                RulePart::Period,
                "is not a valid period: expected more than zero",
            ),
            _ if period > MAX_PERIOD_NANOS => {
                (RulePart::Period, "is above the maximum period, 3660 days")
            }
            FixedWindow { .. } | SlidingWindow { .. } if period < MIN_WINDOW_NANOS => (
                RulePart::Period,
                "is below the minimum period of a window, 1 ms",
            ),
            InFlight if count > MAX_IN_FLIGHT => (
                RulePart::Count,
                "is above the maximum in-flight count, 100000",
            ),
            InFlight if period < MIN_HOLD_NANOS => {
                (RulePart::Period, "is below the minimum hold, 100 ms")
            }
            SlidingWindow { .. } if count > MAX_SLIDING_COUNT => (
                RulePart::Count,
                "is above the maximum count of a sliding window, 10^9",
            ),
            _ if count > MAX_COUNT => (RulePart::Count, "is above the maximum count, 10^15"),
            _ if u128::from(count) > u128::from(period) * MAX_TOKENS_PER_NANOSECOND => (
                RulePart::Count,
                "in this period is above the maximum rate, 10^12 per second",
            ),
            LeakyBucket { .. } if count == 0 => (
                RulePart::Count,
                "would never drain: a leaky bucket's count must be at least 1",
            ),
            TokenBucket { burst } if burst > MAX_COUNT => {
                (RulePart::Option, "is above the maximum burst, 10^15")
            }
            LeakyBucket { queue } if queue > MAX_COUNT => {
                (RulePart::Option, "is above the maximum queue, 10^15")
            }
            FixedWindow { offset_minutes, .. }
                if offset_minutes.unsigned_abs() > MAX_OFFSET_MINUTES =>
            {
                (
                    RulePart::Option,
                    "is not an offset between -23:59 and +23:59",
                )
            }
            SlidingWindow { slices } if !(1..=MAX_SLICES).contains(&slices) => {
                (RulePart::Option, "is not a number of slices from 1 to 120")
            }
            _ => return None,
        };
        Some(RangeViolation { part, description })
    }
}
