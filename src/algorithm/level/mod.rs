//! Token bucket, leaky bucket and fixed window: one value per key, counted in tokens, not in time.
//!
//! The *position* is the amount that the rule has produced so far, in *units*, each a fraction of a
//! token. The position increases linearly for a bucket, and in one step per window for a fixed
//! window. A key's value is the position at which the key has its full balance again. So its
//! *level*, the units in use, is the value minus the current position. A request fits while level
//! plus cost is within the capacity.
//!
//! Most buckets are exact: a nanosecond is a whole number of ticks, and so is a token. In the other
//! buckets, a tick is at most a nanosecond and consumption starts from the last whole tick. So a
//! token is refilled less than a nanosecond early, and the error does not accumulate. Only a bucket
//! that takes over 9 years to refill has longer ticks: up to 2^-58 of that time.
//!
//! Debt and reservations are a level above the capacity. Positions are even, and a value is
//! *marked*, by storing it one lower, while it may have reservations. The mark changes no
//! comparison in this module, so a check ignores it.

mod convert;
mod queue;
mod reserve;

use std::ops::Range;

use super::timeline::Timeline;
use super::value::{MIN_VALUE, Step};
use crate::Decision;
use crate::clock::MAX_LAG_NANOS;
use crate::ratio::{Ratio, gcd};
use crate::rule::Calendar;
pub(super) use convert::SourceLevel;
pub(super) use queue::{Queue, QueuePoint};

/// The position at tick 0.
pub(super) const START_POSITION: u64 = MIN_VALUE + 2;
/// The maximum advance of the position, and the maximum capacity. Position, capacity and debt share
/// 62 bits.
const SPAN_UNITS: u64 = 1 << 60;
/// The cap on a level with its debt: twice the largest capacity, and for most rules, decades of
/// refill.
const MAX_LEVEL: u64 = 2 * SPAN_UNITS;
/// With finer ticks, [`MAX_LEVEL`] would be less than a year of debt.
const MAX_EXACT_TICKS_PER_NANOSECOND: u64 = 32;

/// Every value of a level is below this bound. The last position may be one window past the span.
pub(crate) const MAX_LEVEL_VALUE: u64 = START_POSITION + SPAN_UNITS + MAX_LEVEL + SPAN_UNITS / 2;

/// The parameters of a bucket or a fixed window, in units.
#[derive(Clone, Copy)]
pub(super) struct Level {
    /// Zero if the rule never refills.
    units_per_tick: u64,
    units_per_token: u64,
    tokens_per_unit: Ratio,
    /// The capacity in tokens.
    size: u64,
    /// The capacity in units.
    capacity: u64,
    /// A request that lacks more units than this has a wait above [`MAX_LAG_NANOS`]. `u64::MAX` for a
    /// window, which has no such bound.
    max_lag_units: u64,
    /// Whether an admitted caller is delayed by the level ahead of it.
    is_paced: bool,
}

impl Level {
    pub(super) const VALUES: Range<u64> = START_POSITION..MAX_LEVEL_VALUE;

    /// Compiles a bucket of `size` tokens that refills `count` tokens per `period` nanoseconds,
    /// starting at `now`.
    pub(super) fn new_bucket(
        count: u64,
        period: u64,
        size: u64,
        is_paced: bool,
        now: u64,
    ) -> (Timeline, Self) {
        let units_per_tick = if count == 0 { 0 } else { 2 };
        let rate = count.max(1);
        let common_divisor = gcd(rate, period);
        let target_ticks_per_token = if rate / common_divisor <= MAX_EXACT_TICKS_PER_NANOSECOND {
            period / common_divisor
        } else {
            period.div_ceil(rate)
        };
        let ticks_per_token = target_ticks_per_token.min(SPAN_UNITS / 2 / size.max(1));
        let last_tick = if count == 0 { u64::MAX } else { SPAN_UNITS / 2 };
        debug_assert!(size * 2 * ticks_per_token <= SPAN_UNITS);
        let timeline = Timeline::new(rate * ticks_per_token, period, now, 0, last_tick);
        let max_lag_units =
            2 * (timeline.get_saturating_tick(now.saturating_add(MAX_LAG_NANOS)) + 1);
        (
            timeline,
            Self {
                max_lag_units,
                ..Self::new(units_per_tick, 2 * ticks_per_token, size, is_paced)
            },
        )
    }

    /// Compiles a fixed window of `count` tokens per `period` nanoseconds, starting at `now`.
    /// Windows are aligned to `lead_minutes` before the Unix epoch, on a clock that is `skew`
    /// nanoseconds ahead of `now`.
    pub(super) fn new_window(
        count: u64,
        period: u64,
        lead_minutes: i32,
        calendar: Option<&'static Calendar>,
        now: u64,
        skew: i64,
    ) -> (Timeline, Self) {
        let phase_nanos = Timeline::get_phase(
            now.saturating_add_signed(skew),
            period,
            i64::from(lead_minutes) * 60_000_000_000,
        );
        let units_per_tick = count * 2;
        let timeline = match calendar {
            Some(calendar) => Timeline::from_calendar(calendar, now, skew),
            None => Timeline::new(
                1,
                period,
                now,
                phase_nanos,
                SPAN_UNITS / units_per_tick.max(1),
            ),
        };
        (timeline, Self::new(units_per_tick, 2, count, false))
    }

    fn new(units_per_tick: u64, units_per_token: u64, size: u64, is_paced: bool) -> Self {
        Self {
            units_per_tick,
            units_per_token,
            tokens_per_unit: Ratio::new(1, units_per_token),
            size,
            capacity: size * units_per_token,
            max_lag_units: u64::MAX,
            is_paced,
        }
    }

    /// Returns this window with another `count`.
    pub(super) fn with_window_count(self, count: u64) -> Self {
        debug_assert!(self.is_window());
        Self {
            units_per_tick: count * self.units_per_token,
            size: count,
            capacity: count * self.units_per_token,
            ..self
        }
    }

    /// Returns the last tick whose position is at most `max_position`.
    pub(super) fn get_last_tick(&self, max_position: u64) -> u64 {
        (max_position - START_POSITION)
            .checked_div(self.units_per_tick)
            .unwrap_or(u64::MAX)
    }

    /// Returns the units that a key at `value` has in use at `now`, which the timeline covers.
    #[inline(always)]
    pub(super) fn get_level(&self, timeline: &Timeline, value: u64, now: u64) -> u64 {
        clear_mark(value).saturating_sub(self.get_position(timeline, now))
    }

    /// Returns the position at `now`, which `timeline` covers.
    #[inline(always)]
    pub(super) fn get_position(&self, timeline: &Timeline, now: u64) -> u64 {
        START_POSITION + timeline.get_tick(now) * self.units_per_tick
    }

    /// Returns the position at `time`, even past the span. Saturates at `u64::MAX`.
    pub(super) fn get_saturating_position(&self, timeline: &Timeline, time: u64) -> u64 {
        timeline
            .get_saturating_tick(time)
            .saturating_mul(self.units_per_tick)
            .saturating_add(START_POSITION)
    }

    /// Returns when a key at `value` has its full balance again, or `u64::MAX` if the rule never
    /// refills.
    pub(super) fn get_idle_time(&self, timeline: &Timeline, value: u64) -> u64 {
        match self.units_per_tick {
            0 => u64::MAX,
            units_per_tick => timeline.get_tick_start(
                value
                    .saturating_sub(START_POSITION)
                    .div_ceil(units_per_tick),
            ),
        }
    }

    /// Returns the nanoseconds from `now` until `in_use` tokens have been refilled, or `None` if
    /// the rule never refills.
    #[inline(always)]
    pub(super) fn get_time_until_idle(
        &self,
        timeline: &Timeline,
        in_use: u64,
        now: u64,
    ) -> Option<u64> {
        match self.units_per_tick {
            0 => None,
            _ if self.is_window() => Some(timeline.get_wait_nanos_for_later_tick(1, now)),
            _ => Some(timeline.ticks_to_nanos(in_use * (self.units_per_token / 2))),
        }
    }

    #[inline(always)]
    pub(super) fn is_window(&self) -> bool {
        self.max_lag_units == u64::MAX
    }

    /// Converts `units` to tokens, rounding down.
    #[inline(always)]
    fn units_to_whole_tokens(&self, units: u64) -> u64 {
        self.tokens_per_unit.floor_of_proper(units)
    }

    /// Returns the nanoseconds from `now` until `position` is reached, or `None` if the rule never
    /// refills.
    fn get_wait_nanos(&self, timeline: &Timeline, position: u64, now: u64) -> Option<u64> {
        Some(timeline.get_wait_nanos(self.get_tick_at_position(position)?, now))
    }

    /// Returns the first tick at which `position` has been reached, or `None` if the rule never
    /// refills.
    #[inline(always)]
    fn get_tick_at_position(&self, position: u64) -> Option<u64> {
        match self.units_per_tick {
            0 => None,
            2 => Some((position - START_POSITION).div_ceil(2)),
            units_per_tick => Some((position - START_POSITION).div_ceil(units_per_tick)),
        }
    }

    /// Returns the denial of a `cost` that does not fit in `size` tokens. Returns `None` if the
    /// wait may be within the clock's error or, for a window, extends past the next window.
    #[inline(always)]
    pub(super) fn try_deny(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<Decision> {
        let shortfall = self.try_admit(timeline, value, now, cost, size).err()?;
        let tick = timeline.get_tick(now);
        let wait = match shortfall.units {
            None => None,
            Some(_) if self.units_per_tick == 0 => None,
            Some(units) if self.is_window() => {
                let wait = timeline.get_uniform_wait_nanos(tick + 1, now);
                // Usage above a smaller plan's `size` is not debt, so the slow path may admit a
                // cost of 0.
                if units > self.units_per_tick || wait <= MAX_LAG_NANOS || cost == 0 {
                    return None;
                }
                Some(wait)
            }
            Some(units) if units <= self.max_lag_units => return None,
            Some(units) => Some(timeline.get_uniform_wait_nanos(tick + units.div_ceil(2), now)),
        };
        Some(Decision::denied(shortfall.remaining, wait))
    }

    /// Checks `cost` against a key at `value`, and computes the exact wait of a denial.
    pub(super) fn check(&self, timeline: &Timeline, value: u64, now: u64, cost: u64) -> Step {
        self.try_admit(timeline, value, now, cost, self.size)
            .unwrap_or_else(|shortfall| {
                let position = self.get_position(timeline, now);
                let wait = shortfall
                    .units
                    .and_then(|units| self.get_wait_nanos(timeline, position + units, now));
                Step::Keep(Decision::denied(shortfall.remaining, wait))
            })
    }

    /// Admits `cost` if it fits in `size` tokens.
    #[inline(always)]
    pub(super) fn try_admit(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
        cost: u64,
        size: u64,
    ) -> Result<Step, Shortfall> {
        let position = self.get_position(timeline, now);
        let start = value.max(position);
        let max_end = position + size * self.units_per_token;
        let deny = |units| Shortfall {
            units,
            remaining: self.units_to_whole_tokens(max_end.saturating_sub(start)),
        };
        // A large cost would overflow below. For a cost of 1, this compiles to nothing.
        if cost > 1 && cost > size {
            return Err(deny(None));
        }
        let end = start + cost * self.units_per_token;
        if end > max_end {
            return Err(deny((cost <= size).then_some(end - max_end)));
        }
        let delay = if self.is_paced && start > position {
            timeline.get_uniform_wait_nanos((start - START_POSITION).div_ceil(2), now)
        } else {
            0
        };
        let decision = Decision::admitted(self.units_to_whole_tokens(max_end - end), delay);
        Ok(if cost > 0 {
            Step::Write(decision, end)
        } else {
            Step::Keep(decision)
        })
    }
}

/// Why a cost does not fit.
pub(super) struct Shortfall {
    /// The units that are missing, or `None` if the cost is above the size.
    units: Option<u64>,
    /// The whole tokens that are available.
    remaining: u64,
}

/// Returns `value` without its reservation mark.
#[inline(always)]
fn clear_mark(value: u64) -> u64 {
    value + value % 2
}

/// Returns whether `value` is marked as possibly having reservations.
#[inline(always)]
fn is_marked(value: u64) -> bool {
    value % 2 == 1
}

/// Returns the unmarked `value`, with the reservation mark if `has_reservations` is true.
fn apply_mark(value: u64, has_reservations: bool) -> u64 {
    value - u64::from(has_reservations)
}
