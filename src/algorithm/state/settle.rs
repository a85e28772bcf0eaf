//! Refunds the unused tokens of an admission to a state.

use super::State;
use crate::algorithm::level::{Queue, QueuePoint};
use crate::algorithm::meter::MeterKind;
use crate::algorithm::ranges::CancelledRange;
use crate::algorithm::undo_token::Settlement;

impl State {
    /// Refunds `settlement.amount`, up to a full balance. Refunds nothing after a reset, or past
    /// the refund deadline. Tokens in the middle of a queue are refunded once all later
    /// reservations have been cancelled too. Returns whether the settlement was applied.
    pub(crate) fn settle(&mut self, settlement: &Settlement) -> bool {
        let deadline = self
            .meter
            .get_refund_deadline(settlement.get_scheduled_time());
        if self.is_reset_since(settlement) || self.now >= deadline {
            return false;
        }
        if let Some(queue) = self.get_queue()
            && queue.has_waiters(self.value, self.now)
        {
            // An admission with no delay was never in the queue, unless reservations were scheduled
            // behind it.
            let is_in_queue =
                settlement.position.delay > 0 || queue.has_reservations(self.value, self.now);
            let is_cancellation = settlement.amount == settlement.cost && is_in_queue;
            // A later window would be overfilled by tokens that were unused in an earlier one.
            let keeps_schedule = is_cancellation || queue.level.is_window();
            match self.find_range(queue, settlement) {
                // A refund has shortened the queue past this admission.
                Some(range) if range.end > queue.get_point(self.value) => {}
                Some(range) if keeps_schedule => {
                    self.ranges.insert(range, self.now);
                    self.shorten_queue();
                    return true;
                }
                None if keeps_schedule && queue.has_reservations(self.value, self.now) => {
                    return false;
                }
                _ => {}
            }
        }
        self.refund_settlement(settlement);
        self.shorten_queue();
        true
    }

    /// Returns whether the key has been reset since the admission of `settlement`.
    pub(crate) fn is_reset_since(&self, settlement: &Settlement) -> bool {
        self.reset.number > settlement.reset_number
    }

    /// [`settle`](Self::settle) for an admission under another period. Only a waiter in a bucket's
    /// queue can still cancel, because a conversion keeps its scheduled time.
    pub(crate) fn settle_after_period_change(&mut self, settlement: &Settlement) -> bool {
        let is_waiting = settlement.position.delay > 0
            && settlement.amount == settlement.cost
            && self
                .get_queue()
                .is_some_and(|queue| queue.has_reservations(self.value, self.now));
        is_waiting && self.meter.rule.is_bucket() && self.settle(settlement)
    }

    /// Refunds `settlement.amount` from the excess and the value, regardless of any queue.
    fn refund_settlement(&mut self, settlement: &Settlement) {
        // An excess that is newer than the admission includes part of its tokens. An older excess
        // includes none.
        let amount = if settlement.had_excess {
            settlement.amount
        } else {
            self.refund_excess(settlement.amount)
        };
        let usage = self.get_usage();
        let timeline = &self.meter.timeline;
        self.value = match &self.meter.kind {
            MeterKind::Level(level) => level.refund(timeline, self.value, self.now, amount),
            MeterKind::Sliding(sliding) => sliding.settle(
                timeline,
                self.value,
                &mut self.ring,
                settlement.charged_at,
                amount,
            ),
        };
        if self.has_excess() && amount as f64 > usage {
            self.excess = self
                .excess
                .with_tokens(self.excess.tokens - (amount as f64 - usage));
        }
    }

    /// Returns the part of the queue that a settlement frees, or `None` if that is not known under
    /// this meter.
    fn find_range(&self, queue: Queue<'_>, settlement: &Settlement) -> Option<CancelledRange> {
        let position = &settlement.position;
        let start_value = (position.scale_id == self.meter.scale_id)
            .then(|| self.meter.get_max_idle_value(position.decided_at) + position.start_level);
        let (mut start, end) = if position.delay > 0 {
            (position.start, position.end)
        } else {
            (
                queue.get_point(start_value?),
                queue.get_point(start_value? + queue.to_units(settlement.cost)),
            )
        };
        if queue.level.is_window() && settlement.amount < settlement.cost {
            start = QueuePoint {
                offset: end.offset.checked_sub(queue.to_units(settlement.amount))?,
                ..end
            };
        }
        // A leaky bucket has no burst, so a part of its queue that is in the past cannot be
        // refunded.
        let expires_at = if queue.is_paced() {
            end.time
        } else {
            self.meter
                .get_refund_deadline(end.time.max(settlement.get_scheduled_time()))
        };
        Some(CancelledRange::new(
            start,
            end,
            start_value.unwrap_or(0),
            expires_at,
        ))
    }

    /// Refunds the cancelled ranges at the end of the queue, and charges their `charged_tokens`
    /// again.
    pub(super) fn shorten_queue(&mut self) {
        if self.ranges.as_slice().is_empty() {
            return;
        }
        let meter = self.meter;
        let MeterKind::Level(level) = &meter.kind else {
            return;
        };
        let queue = Queue {
            level,
            timeline: &meter.timeline,
        };
        let now = self.now;
        let get_end = |value, charged_tokens| {
            level
                .charge(&meter.timeline, value, now, charged_tokens)
                .next_multiple_of(2)
        };
        let mut charged_tokens: u64 = 0;
        while let Some(range) = self.ranges.pop_at_end(queue.get_point(self.value)) {
            let start_value = (range.start_value != 0).then_some(range.start_value);
            let next_value = queue.truncate(self.value, range.start, start_value, self.now);
            let next_charged_tokens = charged_tokens.saturating_add(range.charged_tokens);
            // A charge that has partly refilled would grow if it were made again.
            if get_end(next_value, next_charged_tokens) > get_end(self.value, charged_tokens) {
                break;
            }
            self.value = next_value;
            charged_tokens = next_charged_tokens;
        }
        self.remove_stale_ranges();
        self.charge(charged_tokens);
    }

    /// Removes the ranges that end after the queue, since new reservations will be scheduled in
    /// them.
    pub(super) fn remove_stale_ranges(&mut self) {
        if !self.ranges.as_slice().is_empty()
            && let Some(queue) = self.get_queue()
        {
            self.ranges.remove_from(queue.get_point(self.value));
        }
    }

    /// Records a charge of `amount` to a key that was at `old_value` as a range, if the charge is
    /// behind waiters. The charge can then move forward when they cancel.
    pub(super) fn add_charged_range(&mut self, old_value: u64, amount: u64) {
        let Some(queue) = self.get_queue() else {
            return;
        };
        if self.value == old_value || !queue.has_waiters(old_value, self.now) {
            return;
        }
        let start = queue.get_point(old_value);
        let end = queue.get_point(self.value);
        let mut range =
            CancelledRange::new(start, end, old_value, self.meter.get_idle_time(self.value));
        range.charged_tokens = amount;
        self.ranges.insert(range, self.now);
    }
}
