//! Points in a key's queue of reservations, in terms that stay valid when the rule changes.

use super::{Level, START_POSITION, apply_mark, clear_mark, is_marked};
use crate::algorithm::timeline::Timeline;

/// A point in a queue. Later points compare higher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::algorithm) struct QueuePoint {
    /// For a bucket, when a call that ends here may run, or 0 if that was before the meter existed.
    /// For a window, its start.
    pub(in crate::algorithm) time: u64,
    /// Orders the points that have equal times. In a window, this is the units in use before the
    /// point.
    pub(in crate::algorithm) offset: u64,
}

/// The queue arithmetic of one meter.
#[derive(Clone, Copy)]
pub(in crate::algorithm) struct Queue<'a> {
    pub(in crate::algorithm) level: &'a Level,
    pub(in crate::algorithm) timeline: &'a Timeline,
}

impl Queue<'_> {
    /// Returns the units that a key can have in use before a call has to wait.
    fn get_burst_units(self) -> u64 {
        if self.level.is_paced {
            0
        } else {
            self.level.capacity
        }
    }

    pub(in crate::algorithm) fn to_units(self, tokens: u64) -> u64 {
        tokens.saturating_mul(self.level.units_per_token)
    }

    /// Returns whether a key at `value` may have an admitted call whose scheduled time is after
    /// `now`.
    pub(in crate::algorithm) fn has_waiters(self, value: u64, now: u64) -> bool {
        let is_ahead = value > self.level.get_position(self.timeline, now) + self.get_burst_units();
        is_ahead && (self.level.is_paced || is_marked(value))
    }

    /// Returns whether the waiters of a key at `value` may include reservations, and not only
    /// checks that a leaky bucket has delayed.
    pub(in crate::algorithm) fn has_reservations(self, value: u64, now: u64) -> bool {
        is_marked(value) && self.has_waiters(value, now)
    }

    pub(in crate::algorithm) fn is_paced(self) -> bool {
        self.level.is_paced
    }

    /// Returns the point at which the queue of a key at `value` ends.
    pub(in crate::algorithm) fn get_point(self, value: u64) -> QueuePoint {
        let Self { level, timeline } = self;
        let units = clear_mark(value) - START_POSITION;
        if level.is_window() {
            let window = units.saturating_sub(1) / level.units_per_tick.max(1);
            return QueuePoint {
                time: timeline.get_tick_start(window),
                offset: units - window * level.units_per_tick,
            };
        }
        let Some(scheduled_units) = units.checked_sub(self.get_burst_units()) else {
            return QueuePoint {
                time: 0,
                offset: units,
            };
        };
        let tick = scheduled_units / 2;
        let time = timeline.get_tick_start(tick);
        // If one nanosecond refills a token or more, the time alone does not distinguish two calls.
        let is_dense = timeline.get_saturating_tick(timeline.created_at() + 1) + 1
            >= level.units_per_token / 2;
        let ticks_to_time = if is_dense {
            timeline.get_saturating_tick(time).saturating_sub(tick)
        } else {
            0
        };
        // The offset counts down, so that at time 0 the point is after those within the burst.
        QueuePoint {
            time,
            offset: u64::MAX - ticks_to_time,
        }
    }

    /// Returns the `value` of a key after its queue has been truncated at `point`. `exact_value` is
    /// the value at that point, if it is known under this meter. Without `exact_value`, a bucket
    /// refunds only the scheduled times after `now`.
    pub(in crate::algorithm) fn truncate(
        self,
        value: u64,
        point: QueuePoint,
        exact_value: Option<u64>,
        now: u64,
    ) -> u64 {
        let Self { level, timeline } = self;
        let position = level.get_position(timeline, now);
        let burst_end = position + self.get_burst_units();
        let point_position = level.get_saturating_position(timeline, point.time);
        let target = match exact_value {
            _ if level.is_window() && timeline.get_offset(point.time) < 0 => position,
            _ if level.is_window() => point_position.saturating_add(point.offset),
            Some(exact_value) => clear_mark(exact_value),
            None if point.time <= now => burst_end,
            None => point_position.saturating_add(self.get_burst_units()),
        };
        let end = clear_mark(value);
        // The remaining level may be debt, or checks that a leaky bucket has delayed.
        let has_reservations = is_marked(value) && exact_value.is_none_or(is_marked);
        let target = target.max(position);
        if target >= end {
            value
        } else {
            apply_mark(target, has_reservations && target > burst_end)
        }
    }
}
