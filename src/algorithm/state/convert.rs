//! Converts a state to another meter of its algorithm.

use super::State;
use crate::algorithm::conversion::Conversion;
use crate::algorithm::level::SourceLevel;
use crate::algorithm::meter::{Meter, MeterKind};

impl State {
    /// Converts this state to the meter `target`, which must cover the state's time. The state's
    /// current meter need not cover that time.
    ///
    /// The usage keeps its size in tokens. Usage above a smaller rule's size becomes excess, and a
    /// larger rule restores it.
    pub(crate) fn convert(&mut self, target: &Meter, conversion: Conversion) {
        debug_assert!(target.covers(self.now) && target.rule.has_same_algorithm(self.meter.rule));
        let old = self.meter;
        let old_value = self.value;
        let old_usage = self.get_usage();
        let now = self.now;
        let old_empty_time = match &old.kind {
            MeterKind::Level(_) => old.get_idle_time(old_value),
            // The newest slices may have been refunded.
            MeterKind::Sliding(sliding) => now.saturating_add(
                sliding
                    .peek(&old.timeline, old_value, &self.ring, now, 0, 0)
                    .wait,
            ),
        };
        let growth = target.rule.size().saturating_sub(old.rule.size());
        let restored_tokens = self.excess.tokens.min(growth as f64);
        let timeline = &target.timeline;
        self.meter = *target;
        match (&target.kind, &old.kind) {
            // A permit count has the same value under every rule.
            _ if target.rule.is_in_flight() => return,
            // A lock-out ends at the same time under every rule.
            _ if target.rule.is_lockout() => {
                self.value = target.get_max_idle_value(old.get_idle_time(old_value).max(now));
                return;
            }
            (MeterKind::Level(level), MeterKind::Level(old_level)) => {
                self.value = match conversion {
                    Conversion::KeepUsage | Conversion::MarkQueue => {
                        let source = SourceLevel {
                            level: old_level,
                            timeline: &old.timeline,
                            value: old_value,
                        };
                        level.convert(timeline, source, restored_tokens, conversion, now)
                    }
                    Conversion::KeepAvailable => {
                        level.convert_available(timeline, old_level, &old.timeline, old_value, now)
                    }
                };
            }
            // A lower limit needs no cap here: the oldest slices expire first, so only the newest
            // make a key wait.
            (MeterKind::Sliding(sliding), MeterKind::Sliding(old_sliding))
                if sliding == old_sliding && old_usage > 0.0 && restored_tokens == 0.0 =>
            {
                self.value = sliding.renumber(timeline, &old.timeline, old_value, &mut self.ring);
            }
            (MeterKind::Sliding(sliding), MeterKind::Sliding(old_sliding)) => {
                let max_usage = if sliding == old_sliding {
                    u64::MAX
                } else {
                    target.rule.size()
                };
                let usage = ((old_usage + restored_tokens) as u64).min(max_usage);
                self.value = sliding.restart(timeline, target.get_idle_value(now), now, usage);
                self.clear_ring();
            }
            _ => unreachable!("target has a different algorithm than the state's meter"),
        }
        if conversion != Conversion::KeepAvailable {
            self.excess =
                self.excess
                    .add_capped(old_usage - self.get_usage(), &old, old_empty_time);
        }
        // Ranges are located by time. A faster leaky bucket compresses a queue of delayed checks.
        let is_compressed = self
            .get_queue()
            .is_some_and(|queue| !queue.has_reservations(self.value, now))
            && target.get_idle_time(self.value) < old_empty_time;
        if conversion == Conversion::KeepAvailable
            || !target.rule.preserves_queue_of(old.rule)
            || is_compressed
        {
            self.ranges.clear();
        }
        self.ranges.clear_start_values();
        self.remove_stale_ranges();
        // A charge at the end of the queue has no scheduled time to keep, so it is made again under
        // the new rule.
        self.shorten_queue();
    }

    /// Returns the value that is equivalent to this entire state under `window`, a fixed window of
    /// the same counter kind whose count is at least as high. Returns `None` if the state has debt,
    /// a queue or another rare field.
    pub(crate) fn get_value_under_window(&self, window: &Meter) -> Option<u64> {
        let (MeterKind::Level(level), MeterKind::Level(target)) = (&self.meter.kind, &window.kind)
        else {
            return None;
        };
        let is_same_kind = window.rule.get_counter_kind() == self.meter.rule.get_counter_kind();
        if !is_same_kind || !self.has_no_rare_field_but_excess() {
            return None;
        }
        let mut usage = level.get_window_usage(&self.meter.timeline, self.value, self.now)?;
        if self.has_excess() {
            let window_end = self.meter.get_refund_deadline(self.now);
            if usage < self.meter.rule.count || self.excess.decay != window_end {
                return None;
            }
            usage += self.excess.tokens as u64;
        }
        let idle_value = window.get_idle_value(self.now);
        (usage <= window.rule.count)
            .then(|| target.charge(&window.timeline, idle_value, self.now, usage))
    }
}
