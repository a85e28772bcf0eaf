//! A call's private copy of one key's state under one counter.
//!
//! A store loads a state, the engine changes it with the functions in this module, and the store
//! replaces the state that it loaded. So nothing in this module is concurrent.

mod convert;
mod settle;

use arrayvec::ArrayVec;

use super::excess::Excess;
use super::level::Queue;
use super::meter::{Meter, MeterKind};
use super::ranges::CancelledRanges;
use super::undo_token::{LockoutCause, QueuePosition};
use super::value::Step;
use crate::Decision;
use crate::rule::MAX_SLICES;

/// The floating-point error of an excess, in tokens, that must not round a usage up.
const MAX_EXCESS_ERROR: f64 = 1e-6;

/// Invalidates the settlements of admissions from before a reset.
#[derive(Clone, Copy, Default)]
pub(super) struct ResetMarker {
    /// The reset's number, or 0. Later resets have higher numbers.
    pub(super) number: u64,
    /// The time from which settlements of earlier admissions would refund nothing even without the
    /// marker.
    pub(super) expires_at: u64,
}

/// One key's state under one counter. Most keys have only a value, and all fields after `ring` are
/// rare.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) meter: Meter,
    /// The time of the call, which was read after the key's stored state.
    pub(crate) now: u64,
    pub(crate) value: u64,
    /// A sliding window's past slices, indexed as a [`Ring`](super::Ring).
    pub(crate) ring: ArrayVec<u64, { MAX_SLICES as usize + 1 }>,
    pub(super) excess: Excess,
    pub(super) reset: ResetMarker,
    pub(super) ranges: CancelledRanges,
    /// For a lock-out: the shortfall in tokens of the denial that started it, minus one.
    pub(super) extra_shortfall: u64,
    /// For a lock-out: see [`LockoutCause::counter_id`].
    pub(super) cause_counter_id: u64,
    /// Until this time, the usage may include that of other keys, from an overflow bucket. 0 if it
    /// does not.
    pub(super) inherited_until: u64,
}

impl State {
    /// Makes this the state of a key at `value` under `meter`, with an empty ring and no rare
    /// fields.
    pub(crate) fn set_value(&mut self, meter: &Meter, value: u64, now: u64) {
        self.meter = *meter;
        self.value = value;
        self.now = now;
        self.clear_ring();
        self.excess = Excess::default();
        self.reset = ResetMarker::default();
        self.extra_shortfall = 0;
        self.cause_counter_id = 0;
        self.inherited_until = 0;
        self.ranges.clear();
    }

    /// Makes this the state of a key that has its full balance.
    pub(crate) fn set_idle(&mut self, meter: &Meter, now: u64) {
        self.set_value(meter, meter.get_idle_value(now), now);
    }

    fn clear_ring(&mut self) {
        self.ring.clear();
        self.ring
            .extend(std::iter::repeat_n(0, self.meter.ring_len()));
    }

    /// Returns whether the value and the ring are the entire state, with no rare field set.
    pub(crate) fn has_no_rare_fields(&self) -> bool {
        self.excess.is_empty() && self.has_no_rare_field_but_excess()
    }

    fn has_no_rare_field_but_excess(&self) -> bool {
        self.reset.number == 0
            && self.ranges.as_slice().is_empty()
            && self.extra_shortfall == 0
            && self.cause_counter_id == 0
            && self.inherited_until == 0
    }

    /// Returns the number of the reset that invalidates earlier settlements, or 0.
    pub(crate) fn get_reset_number(&self) -> u64 {
        self.reset.number
    }

    pub(crate) fn has_excess(&self) -> bool {
        !self.excess.is_empty()
    }

    /// Returns the tokens in use, with debt and reservations, and without the excess.
    pub(crate) fn get_usage(&self) -> f64 {
        let timeline = &self.meter.timeline;
        match &self.meter.kind {
            MeterKind::Level(level) => level.get_usage(timeline, self.value, self.now),
            MeterKind::Sliding(sliding) => {
                sliding.get_usage(timeline, self.value, &self.ring, self.now) as f64
            }
        }
    }

    /// Returns the tokens in use, with the excess, rounded up.
    pub(crate) fn get_total_usage(&self) -> u64 {
        (self.get_usage() + self.excess.tokens - MAX_EXCESS_ERROR).ceil() as u64
    }

    /// Returns whether nothing is in use, not even as excess.
    pub(crate) fn is_empty(&self) -> bool {
        let timeline = &self.meter.timeline;
        self.excess.is_empty()
            && match &self.meter.kind {
                MeterKind::Level(level) => {
                    self.value <= level.get_saturating_position(timeline, self.now)
                }
                MeterKind::Sliding(_) => self.get_usage() == 0.0,
            }
    }

    /// Returns the time from which this state is the same as that of a key with no record.
    pub(crate) fn get_expiry_time(&self) -> u64 {
        let idle_at = if self.get_usage() == 0.0 {
            0
        } else {
            self.meter.get_idle_time(self.value)
        };
        let idle_at = idle_at.max(self.now);
        idle_at
            .max(self.excess.get_expiry_time(&self.meter, idle_at))
            .max(self.reset.expires_at)
    }

    fn get_queue(&self) -> Option<Queue<'_>> {
        let MeterKind::Level(level) = &self.meter.kind else {
            return None;
        };
        Some(Queue {
            level,
            timeline: &self.meter.timeline,
        })
    }

    /// Returns the whole tokens that are available.
    pub(crate) fn get_remaining(&self) -> u64 {
        self.peek(0).remaining
    }

    /// Returns the decision on `cost`, with the balance before that cost.
    pub(crate) fn peek(&self, cost: u64) -> Decision {
        let timeline = &self.meter.timeline;
        match &self.meter.kind {
            MeterKind::Level(level) => match level.check(timeline, self.value, self.now, cost) {
                Step::Keep(decision) => decision,
                Step::Write(decision, _) => Decision {
                    remaining: decision.remaining + cost,
                    ..decision
                },
            },
            MeterKind::Sliding(sliding) => {
                let size = self.meter.rule.size();
                sliding.peek(timeline, self.value, &self.ring, self.now, cost, size)
            }
        }
    }

    /// Consumes `cost` if it fits now. With a `max_wait`, a meter that [can
    /// queue](Meter::can_queue) also schedules `cost` up to `max_wait` nanoseconds ahead. Returns
    /// the decision, and the queue position of an admission.
    pub(crate) fn consume(
        &mut self,
        cost: u64,
        max_wait: Option<u64>,
    ) -> (Decision, QueuePosition) {
        let Some(queue @ Queue { level, timeline }) = self.get_queue() else {
            let decision = self.peek(cost);
            if !decision.is_allowed() {
                return (decision, QueuePosition::default());
            }
            self.charge(cost);
            return (
                Decision::admitted(decision.remaining - cost, 0),
                QueuePosition::default(),
            );
        };
        let step = match max_wait {
            Some(max_wait) => level.reserve(timeline, self.value, self.now, cost, max_wait),
            None => level.check(timeline, self.value, self.now, cost),
        };
        let (decision, next_value) = match step {
            Step::Keep(decision) => return (decision, QueuePosition::default()),
            Step::Write(decision, next_value) => (decision, next_value),
        };
        let mut position = self.meter.get_queue_position(self.value, self.now);
        if decision.wait > 0 {
            position.delay = decision.wait;
            position.start =
                queue.get_point(level.get_position(timeline, self.now) + position.start_level);
            position.end = queue.get_point(next_value);
        }
        self.value = next_value;
        (decision, position)
    }

    /// Consumes `amount` whether or not it fits.
    pub(crate) fn charge(&mut self, amount: u64) {
        let timeline = &self.meter.timeline;
        let old_value = self.value;
        self.value = match &self.meter.kind {
            MeterKind::Level(level) => level.charge(timeline, old_value, self.now, amount),
            MeterKind::Sliding(sliding) => {
                sliding.charge(timeline, old_value, &mut self.ring, self.now, amount)
            }
        };
        self.add_charged_range(old_value, amount);
    }

    /// Consumes `amount` under a fixed window whose debt expires. The part that does not fit becomes
    /// excess, which ends with the window.
    pub(crate) fn charge_within_window(&mut self, amount: u64) {
        let fitting_amount = amount.min(self.get_remaining());
        self.charge(fitting_amount);
        let window_end = self.meter.get_refund_deadline(self.now);
        let excess = Excess {
            decay: self.excess.decay.max(window_end),
            ..self.excess
        };
        if fitting_amount < amount {
            self.excess = excess.with_tokens(excess.tokens + (amount - fitting_amount) as f64);
        }
    }

    /// Refunds up to `amount` tokens, from the excess first.
    pub(crate) fn refund(&mut self, amount: u64) {
        let amount = self.refund_excess(amount);
        let timeline = &self.meter.timeline;
        self.value = match &self.meter.kind {
            MeterKind::Level(level) => level.refund(timeline, self.value, self.now, amount),
            MeterKind::Sliding(sliding) => {
                sliding.refund(timeline, self.value, &self.ring, self.now, amount)
            }
        };
        self.remove_stale_ranges();
    }

    /// Subtracts up to `amount` from the excess, and returns the whole tokens that remain to be
    /// subtracted from the value.
    fn refund_excess(&mut self, amount: u64) -> u64 {
        let excess_tokens = self.excess.tokens;
        if excess_tokens >= amount as f64 {
            self.excess = self.excess.with_tokens(excess_tokens - amount as f64);
            return 0;
        }
        self.excess = Excess::default();
        // A bucket's excess may include a fraction of a token, which moves to the value.
        if let MeterKind::Level(level) = &self.meter.kind {
            let position = level.get_position(&self.meter.timeline, self.now);
            self.value = self.value.max(position) + level.tokens_to_units(excess_tokens.fract());
        }
        amount - excess_tokens as u64
    }

    /// Restores the full balance. Open reservations can still be settled.
    pub(crate) fn clear_usage(&mut self) {
        self.value = match &self.meter.kind {
            MeterKind::Level(_) => self.meter.get_idle_value(self.now),
            MeterKind::Sliding(sliding) => {
                sliding.restart(&self.meter.timeline, self.value, self.now, 0)
            }
        };
        self.excess = Excess::default();
        // A lock-out's marker only describes its cause.
        if self.meter.rule.is_lockout() {
            self.reset = ResetMarker::default();
        }
        self.extra_shortfall = 0;
        self.cause_counter_id = 0;
        self.inherited_until = 0;
        self.ranges.clear();
    }

    /// Restores the full balance, and invalidates the settlements of admissions from before
    /// `reset_number` was allocated.
    pub(crate) fn reset(&mut self, reset_number: u64) {
        let mut expires_at = self.get_expiry_time();
        if self.meter.rule.is_bucket() {
            expires_at = expires_at.max(self.meter.get_refund_deadline(self.now));
        }
        self.reset = ResetMarker {
            number: reset_number,
            expires_at,
        };
        self.clear_usage();
    }

    /// Turns this copy of an overflow bucket's state into the state of one key. If `is_marked` is
    /// true, records that the state includes other keys' usage.
    pub(crate) fn inherit(&mut self, is_marked: bool) {
        self.ranges.clear();
        if is_marked && !self.is_empty() {
            self.inherited_until = self.get_expiry_time();
        }
    }

    /// Returns whether the usage may include that of other keys.
    pub(crate) fn is_inherited(&self) -> bool {
        self.inherited_until != 0
    }

    /// Reduces this state to its value, for a store that has no space for a record. Past slices
    /// count as used now, and an excess counts as debt, so the state can only become stricter.
    pub(crate) fn flatten(&mut self) {
        let meter = self.meter;
        let now = self.now;
        let excess_tokens = self.excess.tokens.ceil() as u64;
        let value = match &meter.kind {
            MeterKind::Level(_) => self.value,
            MeterKind::Sliding(sliding) => {
                sliding.restart(&meter.timeline, self.value, now, self.get_usage() as u64)
            }
        };
        self.set_value(&meter, value, now);
        self.charge(excess_tokens);
        self.ranges.clear();
    }

    /// Starts a lock-out with the given `cause`. This must be the lock-out state of a key that is
    /// not locked out yet.
    pub(crate) fn start_lockout(&mut self, cause: LockoutCause) {
        self.clear_usage();
        self.charge(1);
        self.extra_shortfall = cause.shortfall.saturating_sub(1);
        self.cause_counter_id = cause.counter_id;
        if cause.reset_number != 0 {
            // The rate rule's own marker may expire before the lock-out does.
            let expires_at = self.meter.get_idle_time(self.value);
            self.reset = ResetMarker {
                number: cause.reset_number,
                expires_at,
            };
        }
    }

    /// Makes this lock-out last for at least `duration_nanos` from now. Returns whether the state
    /// changed.
    pub(crate) fn extend_lockout(&mut self, duration_nanos: u64) -> bool {
        let ends_at = self.now.saturating_add(duration_nanos);
        let value = self.meter.get_max_idle_value(ends_at);
        let is_longer = duration_nanos > 0 && value > self.value;
        if is_longer {
            self.value = value;
        }
        is_longer
    }

    /// Returns whether this lock-out may have been caused by tokens in the counter `counter_id`,
    /// from an admission that read `reset_number`.
    pub(crate) fn may_be_caused_by(&self, counter_id: u64, reset_number: u64) -> bool {
        (self.cause_counter_id == 0 || self.cause_counter_id == counter_id)
            && self.reset.number <= reset_number
    }

    /// Subtracts `amount` refunded tokens from this lock-out's shortfall, and ends the lock-out
    /// when the shortfall reaches zero. The tokens stop counting at `refund_deadline`; if that was
    /// before the lock-out began, they did not cause it. Returns whether the state changed.
    pub(crate) fn shorten_lockout(&mut self, amount: u64, refund_deadline: u64) -> bool {
        let started_at = self
            .meter
            .get_idle_time(self.value)
            .saturating_sub(self.meter.rule.period);
        if self.is_empty() || refund_deadline <= started_at {
            return false;
        }
        match self.extra_shortfall.checked_sub(amount) {
            Some(extra_shortfall) => self.extra_shortfall = extra_shortfall,
            None => self.clear_usage(),
        }
        true
    }
}
