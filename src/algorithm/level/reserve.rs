//! The operations on a level other than a check: reservations and debt above the capacity, and
//! refunds.

use super::{Level, MAX_LEVEL, START_POSITION, apply_mark, clear_mark, is_marked};
use crate::Decision;
use crate::algorithm::timeline::Timeline;
use crate::algorithm::value::Step;

impl Level {
    /// Returns the position at which a request that occupies the units from `start` to `end` may
    /// run. The result is at least the current `position`.
    fn get_scheduled_position(&self, position: u64, start: u64, end: u64) -> u64 {
        let scheduled_position = if self.is_paced {
            start
        } else {
            end.saturating_sub(self.capacity)
        };
        if scheduled_position <= position {
            position
        } else {
            START_POSITION
                + (scheduled_position - START_POSITION).next_multiple_of(self.units_per_tick.max(1))
        }
    }

    /// Returns the whole tokens that a key at `value` has available.
    fn get_remaining(&self, position: u64, value: u64) -> u64 {
        self.units_to_whole_tokens((position + self.capacity).saturating_sub(value.max(position)))
    }

    /// Reserves `cost` at the earliest available time. The delay is bounded only by `max_wait`
    /// nanoseconds, and not by a leaky bucket's queue size.
    pub(in crate::algorithm) fn reserve(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
        cost: u64,
        max_wait: u64,
    ) -> Step {
        let position = self.get_position(timeline, now);
        let deny = |wait| Step::Keep(Decision::denied(self.get_remaining(position, value), wait));
        if cost > self.size {
            return deny(None);
        }
        let get_wait_nanos = |scheduled_position: u64| {
            if scheduled_position > position {
                self.get_wait_nanos(timeline, scheduled_position, now)
            } else {
                Some(0)
            }
        };
        let start = clear_mark(value).max(position);
        let scheduled_position =
            self.get_scheduled_position(position, start, start + cost * self.units_per_token);
        // A reservation counts entirely in the window in which it runs. In a bucket,
        // `scheduled_position` is never after `start`.
        let end = start.max(scheduled_position) + cost * self.units_per_token;
        let Some(delay) = get_wait_nanos(scheduled_position) else {
            return deny(None);
        };
        let retry_nanos = delay
            .saturating_sub(max_wait)
            .max(get_wait_nanos(end - MAX_LEVEL).unwrap_or(0));
        if retry_nanos > 0 {
            return deny(Some(retry_nanos));
        }
        let decision = Decision::admitted(self.get_remaining(position, end), delay);
        if cost == 0 {
            Step::Keep(decision)
        } else {
            Step::Write(decision, apply_mark(end, scheduled_position > position))
        }
    }

    /// Returns `value` minus `amount` tokens, down to a full balance.
    #[inline(always)]
    pub(in crate::algorithm) fn refund(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
        amount: u64,
    ) -> u64 {
        let position = self.get_position(timeline, now);
        value
            .saturating_sub(amount.saturating_mul(self.units_per_token))
            .max(position.min(value))
    }

    /// Returns `value` plus `amount` tokens, up to the maximum debt.
    pub(in crate::algorithm) fn charge(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
        amount: u64,
    ) -> u64 {
        let position = self.get_position(timeline, now);
        let marked_start = value.max(position);
        let start = clear_mark(marked_start);
        let has_reservations = is_marked(marked_start);
        let end = start
            .saturating_add(amount.saturating_mul(self.units_per_token))
            .min(position + MAX_LEVEL);
        if end <= start {
            return value;
        }
        apply_mark(
            end,
            has_reservations && (self.is_paced || start > position + self.capacity),
        )
    }

    /// Returns the time from which tokens that were scheduled for `scheduled_at` can no longer be
    /// refunded: the end of their window, or when a bucket could have refilled from empty.
    pub(in crate::algorithm) fn get_refund_deadline(
        &self,
        timeline: &Timeline,
        scheduled_at: u64,
    ) -> u64 {
        if !self.is_window() {
            return scheduled_at.saturating_add(self.get_refill_nanos(timeline));
        }
        let is_before_origin = timeline.get_offset(scheduled_at) < 0;
        timeline.get_tick_start(if is_before_origin {
            0
        } else {
            timeline.get_saturating_tick(scheduled_at) + 1
        })
    }

    /// Returns how long a bucket takes to refill from empty.
    #[inline(always)]
    fn get_refill_nanos(&self, timeline: &Timeline) -> u64 {
        if self.units_per_tick == 0 {
            u64::MAX
        } else {
            timeline.ticks_to_nanos(self.capacity / 2)
        }
    }

    /// Implements [`Meter::try_settle`](crate::algorithm::Meter::try_settle). Returns `None` if the
    /// key may have a queue.
    #[inline(always)]
    pub(in crate::algorithm) fn try_settle(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
        charged_at: u64,
        amount: u64,
        cost: u64,
    ) -> Option<u64> {
        if is_marked(value) || (self.is_paced && amount == cost) {
            return None;
        }
        let is_refundable = if self.is_window() {
            timeline.get_tick(now) <= timeline.get_tick(charged_at)
        } else {
            now.saturating_sub(charged_at) < self.get_refill_nanos(timeline)
        };
        Some(if is_refundable {
            self.refund(timeline, value, now, amount)
        } else {
            value
        })
    }
}
