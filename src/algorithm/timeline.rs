//! Maps time to ticks and back. A tick is a fraction of a token, a window or a slice.
//!
//! A calendar's windows differ in length. A calendar's timeline spans only the window in which it
//! was created, so a check needs no calendar arithmetic.

use crate::ratio::Ratio;
use crate::rule::Calendar;

/// 73 years. Far enough below 2^64 that a time before the origin, which wraps, is never in the
/// span.
const MAX_SPAN_NANOS: u64 = 1 << 61;

/// Counts whole ticks from an origin at or just before `created_at`. The conversions between time
/// and ticks are exact in both directions, so rounding errors never accumulate.
#[derive(Clone, Copy, Default)]
pub(super) struct Timeline {
    /// The time at which tick 0 began. Wraps if that was before the Unix epoch.
    origin: u64,
    /// The time from the origin to the start of the last tick that fits in a state's value.
    span_nanos: u64,
    ticks_per_nanosecond: Ratio,
    nanoseconds_per_tick: Ratio,
    created_at: u64,
    calendar: Option<&'static Calendar>,
    /// The calendar's time minus this timeline's time, in nanoseconds.
    skew: i64,
}

impl Timeline {
    /// Creates a timeline with `ticks` ticks in each `period` nanoseconds. It starts `phase_nanos`
    /// before `created_at`, and ends at `last_tick`.
    pub(super) fn new(
        ticks: u64,
        period: u64,
        created_at: u64,
        phase_nanos: u64,
        last_tick: u64,
    ) -> Self {
        let nanoseconds_per_tick = Ratio::new(period, ticks);
        let span_nanos = nanoseconds_per_tick
            .ceil(last_tick)
            .min(MAX_SPAN_NANOS.into()) as u64;
        Self {
            origin: created_at.wrapping_sub(phase_nanos),
            span_nanos,
            ticks_per_nanosecond: Ratio::new(ticks, period),
            nanoseconds_per_tick,
            created_at,
            calendar: None,
            skew: 0,
        }
    }

    /// Creates a timeline that spans the window of `calendar` that contains `created_at + skew`.
    pub(super) fn from_calendar(calendar: &'static Calendar, created_at: u64, skew: i64) -> Self {
        let calendar_time = created_at.saturating_add_signed(skew);
        let window = calendar.get_window_index(calendar_time);
        let start = calendar.get_window_start(window);
        let length = (calendar.get_window_start(window + 1) - start) as u64;
        let uniform = Self::new(
            1,
            length,
            created_at,
            (i128::from(calendar_time) - start) as u64,
            1,
        );
        Self {
            span_nanos: length - 1,
            calendar: Some(calendar),
            skew,
            ..uniform
        }
    }

    /// Returns the index of the window of `calendar` that contains `time`.
    fn get_window(&self, calendar: &Calendar, time: u64) -> i64 {
        calendar.get_window_index(time.saturating_add_signed(self.skew))
    }

    /// Returns this timeline with a span that ends no later than the start of `last_tick`.
    pub(super) fn truncate(self, last_tick: u64) -> Self {
        let span_nanos = self
            .ticks_to_nanos(last_tick)
            .max(self.created_at.wrapping_sub(self.origin));
        Self {
            span_nanos: self.span_nanos.min(span_nanos),
            ..self
        }
    }

    pub(super) fn has_calendar(&self) -> bool {
        self.calendar.is_some()
    }

    /// Returns the nanoseconds from the start of the current period to `time`, where periods start
    /// `offset` before the multiples of `period`.
    pub(super) fn get_phase(time: u64, period: u64, offset: i64) -> u64 {
        (i128::from(time) + i128::from(offset)).rem_euclid(period.into()) as u64
    }

    /// Returns whether `time` is in the span.
    #[inline(always)]
    pub(super) fn covers(&self, time: u64) -> bool {
        time.wrapping_sub(self.origin) <= self.span_nanos
    }

    #[inline(always)]
    pub(super) fn created_at(&self) -> u64 {
        self.created_at
    }

    /// Returns the time at which `tick` begins, even past the span. Saturates at `u64::MAX`.
    pub(super) fn get_tick_start(&self, tick: u64) -> u64 {
        if let Some(calendar) = self.calendar {
            let window = self
                .get_window(calendar, self.created_at)
                .saturating_add_unsigned(tick);
            let start = calendar
                .get_window_start(window)
                .saturating_sub(self.skew.into());
            return start.max(0).try_into().unwrap_or(u64::MAX);
        }
        let phase_nanos = u128::from(self.created_at.wrapping_sub(self.origin));
        let time = (u128::from(self.created_at) + self.nanoseconds_per_tick.ceil(tick))
            .saturating_sub(phase_nanos);
        time.try_into().unwrap_or(u64::MAX)
    }

    /// Returns the nanoseconds from the origin to `time`, which are negative for an earlier time.
    pub(super) fn get_offset(&self, time: u64) -> i128 {
        i128::from(time) - i128::from(self.created_at)
            + i128::from(self.created_at.wrapping_sub(self.origin))
    }

    /// Returns the nanoseconds from the origin to the later of `time` and `created_at`.
    #[inline(always)]
    fn get_elapsed_nanos(&self, time: u64) -> u64 {
        time.saturating_sub(self.created_at)
            .saturating_add(self.created_at.wrapping_sub(self.origin))
    }

    /// Returns the nearest time to `time` that is neither before `created_at` nor past the span.
    pub(super) fn clamp_time(&self, time: u64) -> u64 {
        self.origin
            .wrapping_add(self.get_elapsed_nanos(time).min(self.span_nanos))
    }

    /// Returns the tick at `time`, which this timeline must [cover](Self::covers).
    #[inline(always)]
    pub(super) fn get_tick(&self, time: u64) -> u64 {
        self.ticks_per_nanosecond
            .floor_wrapping(time.wrapping_sub(self.origin))
    }

    /// Returns the tick at `time`, even past the span. Saturates at `u64::MAX`.
    #[inline(always)]
    pub(super) fn get_saturating_tick(&self, time: u64) -> u64 {
        match self.calendar {
            Some(calendar) if self.get_elapsed_nanos(time) > self.span_nanos => self
                .get_window(calendar, time)
                .abs_diff(self.get_window(calendar, self.created_at)),
            _ => self.get_uniform_tick(time),
        }
    }

    /// Returns the tick at `time` as if all ticks had equal length. Saturates at `u64::MAX`.
    #[inline(always)]
    fn get_uniform_tick(&self, time: u64) -> u64 {
        u64::try_from(
            self.ticks_per_nanosecond
                .floor(self.get_elapsed_nanos(time)),
        )
        .unwrap_or(u64::MAX)
    }

    /// Returns the nanoseconds from `now`, which this timeline covers, to the start of a later
    /// `tick`. Saturates at `u64::MAX`.
    #[inline(always)]
    pub(super) fn get_wait_nanos(&self, tick: u64, now: u64) -> u64 {
        match self.calendar {
            Some(_) if tick > 1 => self.get_tick_start(tick).saturating_sub(now),
            _ => self.get_uniform_wait_nanos(tick, now),
        }
    }

    /// [`get_wait_nanos`](Self::get_wait_nanos) as if all ticks had equal length, with no function
    /// call. With a calendar, the result is correct only if `tick` is the next tick.
    #[inline(always)]
    pub(super) fn get_uniform_wait_nanos(&self, tick: u64, now: u64) -> u64 {
        let start = u64::try_from(self.nanoseconds_per_tick.ceil(tick));
        start.map_or(u64::MAX, |start| start - now.wrapping_sub(self.origin))
    }

    /// Returns the duration of `ticks` ticks, rounded up. Saturates at `u64::MAX`.
    #[inline(always)]
    pub(super) fn ticks_to_nanos(&self, ticks: u64) -> u64 {
        self.nanoseconds_per_tick
            .ceil(ticks)
            .try_into()
            .unwrap_or(u64::MAX)
    }

    /// Returns the nanoseconds from `time`, which may be past the span, to the start of the tick
    /// that is `ticks` after the current one.
    #[inline(always)]
    pub(super) fn get_wait_nanos_for_later_tick(&self, ticks: u64, time: u64) -> u64 {
        self.ticks_to_nanos(self.get_uniform_tick(time).saturating_add(ticks))
            .saturating_sub(self.get_elapsed_nanos(time))
    }

    /// Returns the number of ticks from the origin of `other`, which has the same tick boundaries,
    /// to this timeline's origin. Wraps if this origin is the earlier one.
    pub(super) fn get_origin_shift(&self, other: &Self) -> u64 {
        let time = self.created_at.max(other.created_at);
        other
            .get_saturating_tick(time)
            .wrapping_sub(self.get_saturating_tick(time))
    }
}
