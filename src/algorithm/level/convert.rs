//! Converts a level to another rule.

use super::{Level, MAX_LEVEL, apply_mark, clear_mark, is_marked};
use crate::algorithm::conversion::Conversion;
use crate::algorithm::timeline::Timeline;

/// A key's value under the rule that it is converted from.
#[derive(Clone, Copy)]
pub(in crate::algorithm) struct SourceLevel<'a> {
    pub(in crate::algorithm) level: &'a Level,
    pub(in crate::algorithm) timeline: &'a Timeline,
    pub(in crate::algorithm) value: u64,
}

impl Level {
    /// Converts `units` to tokens. The result is exact if it is an integer.
    fn units_to_tokens(&self, units: u64) -> f64 {
        if units == 0 {
            return 0.0;
        }
        let whole_tokens = self.units_to_whole_tokens(units);
        whole_tokens as f64
            + (units - whole_tokens * self.units_per_token) as f64 / self.units_per_token as f64
    }

    /// Converts `tokens`, which is at most the size, to units. Rounds to the nearest tick, which
    /// removes the floating-point error.
    pub(in crate::algorithm) fn tokens_to_units(&self, tokens: f64) -> u64 {
        tokens as u64 * self.units_per_token
            + 2 * (tokens.fract() * (self.units_per_token / 2) as f64).round() as u64
    }

    /// Returns the tokens that a key at `value` has in use at `now`, which may be past the span.
    pub(in crate::algorithm) fn get_usage(&self, timeline: &Timeline, value: u64, now: u64) -> f64 {
        self.units_to_tokens(
            clear_mark(value).saturating_sub(self.get_saturating_position(timeline, now)),
        )
    }

    /// Returns the tokens that the rule has produced between the time when a key at `value` became
    /// idle and `now`.
    pub(in crate::algorithm) fn get_tokens_since_idle(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
    ) -> f64 {
        self.units_to_tokens(
            self.get_saturating_position(timeline, now)
                .saturating_sub(clear_mark(value)),
        )
    }

    /// Converts `units` of the `old` level to this level's units, rounding up, with no division.
    #[inline(always)]
    fn rescale_units(&self, old: &Self, units: u64) -> u64 {
        let ticks_per_token = u128::from(self.units_per_token / 2);
        let whole_tokens = old.units_to_whole_tokens(units);
        let remainder = units - whole_tokens * old.units_per_token;
        // The estimate is at most two ticks short.
        let fraction = u128::from(old.tokens_per_unit.get_fraction_bits(remainder));
        let mut ticks = (fraction * ticks_per_token) >> 64;
        while ticks * u128::from(old.units_per_token) < u128::from(remainder) * ticks_per_token {
            ticks += 1;
        }
        (2 * (u128::from(whole_tokens) * ticks_per_token + ticks)).min(MAX_LEVEL.into()) as u64
    }

    /// Converts a level of `old_units` under `old`, if it has no reservations and fits both
    /// capacities.
    #[inline(always)]
    pub(in crate::algorithm) fn try_convert(&self, old: &Self, old_units: u64) -> Option<u64> {
        if old_units == 0 {
            return Some(0);
        }
        if is_marked(old_units) || old_units > old.capacity {
            return None;
        }
        let units = self.rescale_units(old, old_units);
        (units <= self.capacity).then_some(units)
    }

    /// Returns the tokens in use of a window at `value`, unless some are debt or are reserved in
    /// later windows.
    pub(in crate::algorithm) fn get_window_usage(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
    ) -> Option<u64> {
        let level = self.get_level(timeline, value, now);
        (self.is_window() && level <= self.capacity).then_some(level / self.units_per_token)
    }

    /// Converts `value` from the `old` level so that the available tokens stay the same, up to the
    /// new capacity. Debt also keeps its size in tokens.
    pub(in crate::algorithm) fn convert_available(
        &self,
        timeline: &Timeline,
        old: &Self,
        old_timeline: &Timeline,
        value: u64,
        now: u64,
    ) -> u64 {
        let has_reservations = is_marked(value);
        let old_level =
            clear_mark(value).saturating_sub(old.get_saturating_position(old_timeline, now));
        // The old capacity may overflow in the new units, so the difference of the sizes is applied
        // in the old units.
        let old_units_per_token = u128::from(old.units_per_token);
        let old_units = (u128::from(old_level) + u128::from(self.size) * old_units_per_token)
            .saturating_sub(u128::from(old.size) * old_units_per_token);
        let whole_tokens = old_units / old_units_per_token;
        let remainder = (old_units % old_units_per_token) as u64;
        let level = (whole_tokens * u128::from(self.units_per_token)).min(MAX_LEVEL.into()) as u64
            + self.rescale_units(old, remainder);
        apply_mark(
            self.get_position(timeline, now) + level.min(MAX_LEVEL),
            has_reservations && level > self.capacity,
        )
    }

    /// Converts the value in `source` to this level at `now`.
    ///
    /// The usage, plus the `restored_tokens` of the key's excess, keeps its size in tokens, up to
    /// the new capacity. Debt keeps its full size. A queue of reservations keeps its duration
    /// instead, because its callers keep their scheduled times. A queue is never converted to debt,
    /// or raising and lowering the rate would multiply it.
    pub(in crate::algorithm) fn convert(
        &self,
        timeline: &Timeline,
        source: SourceLevel<'_>,
        restored_tokens: f64,
        conversion: Conversion,
        now: u64,
    ) -> u64 {
        let SourceLevel {
            level: old,
            timeline: old_timeline,
            value,
        } = source;
        let position = self.get_position(timeline, now);
        let has_reservations = is_marked(value);
        let value = clear_mark(value);
        let get_old_level =
            |time: u64| value.saturating_sub(old.get_saturating_position(old_timeline, time));
        let old_level = get_old_level(now);
        let restored_units = self.tokens_to_units(restored_tokens);
        if old_level == 0 {
            return position + restored_units;
        }
        let rescale = |units: u64| self.rescale_units(old, units);
        let rescale_and_cap = |units: u64| (rescale(units) + restored_units).min(self.capacity);
        let get_old_time = |old_position: u64| {
            now.saturating_add(
                old.get_wait_nanos(old_timeline, old_position, now)
                    .unwrap_or(0),
            )
        };
        let get_refill_until =
            |time: u64| (self.get_saturating_position(timeline, time) - position).min(MAX_LEVEL);

        let debt = old_level.saturating_sub(old.capacity);
        let level_by_tokens = rescale_and_cap(old_level - debt) + rescale(debt);
        let (level, is_queue) = if self.is_paced {
            let level_by_time = get_refill_until(get_old_time(value));
            // After a rate increase, delayed checks must not make the bucket deny for longer.
            let queue_level = level_by_time.min(rescale(old_level));
            if has_reservations {
                (level_by_time.max(rescale_and_cap(old_level)), true)
            } else {
                let is_queue = queue_level > level_by_tokens && conversion == Conversion::MarkQueue;
                (queue_level.max(level_by_tokens), is_queue)
            }
        } else if has_reservations && debt > 0 {
            let units_until_last_call = get_refill_until(get_old_time(value - old.capacity));
            let level_at_last_call = if self.is_window() {
                // Calls that have not run by the start of the last call's window count in that
                // window.
                let wait_nanos = if units_until_last_call > 0 {
                    self.get_wait_nanos(timeline, position + units_until_last_call, now)
                        .unwrap_or(0)
                } else {
                    0
                };
                rescale_and_cap(get_old_level(now.saturating_add(wait_nanos)))
            } else {
                self.capacity
            };
            (units_until_last_call + level_at_last_call, true)
        } else {
            (level_by_tokens, false)
        };
        apply_mark(position + level.min(MAX_LEVEL), is_queue && level > 0)
    }
}
