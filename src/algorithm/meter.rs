//! A rule compiled for a span of time.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::level::{Level, START_POSITION};
use super::sliding::{Ring, Sliding};
use super::timeline::Timeline;
use super::undo_token::QueuePosition;
use super::value::{MIN_VALUE, Step};
use crate::decision::PackedDecision;
use crate::rule::{Algorithm, Rule};
use crate::{Decision, Headers, Reason};

/// An in-flight rule is a bucket of this size that never refills, and one token is one permit.
const PERMIT_CAPACITY: u64 = 1 << 40;
/// The units in one permit.
const PERMIT_UNITS: u64 = 2;

/// An alternative value for a key that holds no permits. A store may use it to mark a key that has
/// had no recent call.
pub(crate) const UNUSED_PERMIT_VALUE: u64 = START_POSITION - 1;

/// A rule compiled for a span of time. A value has a meaning only under the meter that produced it.
#[derive(Clone, Copy)]
pub(crate) struct Meter {
    pub(super) timeline: Timeline,
    pub(super) kind: MeterKind,
    /// Two meters have equal `scale_id`s if a level, measured from the position at a given time,
    /// has the same meaning under both.
    pub(super) scale_id: u64,
    /// The hash of `rule`, from [`get_rule_id`](Self::get_rule_id).
    pub(crate) rule_id: u64,
    pub(crate) rule: Rule,
}

/// The arithmetic that a meter uses: a sliding window's, or that of all other algorithms.
#[derive(Clone, Copy)]
pub(super) enum MeterKind {
    Level(Level),
    Sliding(Sliding),
}

/// A placeholder, for a [`State`](super::State) that is still to be loaded.
impl Default for Meter {
    #[inline(always)]
    fn default() -> Self {
        Self {
            timeline: Timeline::default(),
            kind: MeterKind::Sliding(Sliding::default()),
            scale_id: 0,
            rule_id: 0,
            rule: Rule {
                algorithm: Algorithm::InFlight,
                count: 0,
                period: 0,
            },
        }
    }
}

impl Meter {
    /// Compiles `rule` for the time from `created_at` on. Equal arguments give meters whose values
    /// are interchangeable.
    pub(crate) fn new(rule: Rule, created_at: u64) -> Self {
        Self::with_skew(rule, created_at, 0)
    }

    /// [`Meter::new`] for times that are `skew` nanoseconds behind the wall clock, to which a fixed
    /// window is aligned.
    pub(crate) fn with_skew(rule: Rule, created_at: u64, skew: i64) -> Self {
        let Rule { count, period, .. } = rule;
        let from_level = |(timeline, level)| (timeline, MeterKind::Level(level));
        let (timeline, kind) = match rule.algorithm {
            Algorithm::TokenBucket { burst } => {
                from_level(Level::new_bucket(count, period, burst, false, created_at))
            }
            Algorithm::LeakyBucket { queue } => {
                from_level(Level::new_bucket(count, period, queue, true, created_at))
            }
            Algorithm::FixedWindow { calendar, .. } => from_level(Level::new_window(
                count,
                period,
                rule.lead_minutes(),
                calendar,
                created_at,
                skew,
            )),
            Algorithm::InFlight => {
                from_level(Level::new_bucket(0, 1, PERMIT_CAPACITY, false, created_at))
            }
            Algorithm::Lockout => from_level(Level::new_bucket(1, period, 1, false, created_at)),
            Algorithm::SlidingWindow { slices } => {
                let (timeline, sliding) = Sliding::new(period, slices, created_at);
                (timeline, MeterKind::Sliding(sliding))
            }
        };
        // A window's units are the same for every count, and its edges do not depend on
        // `created_at`.
        let rule_id = Self::get_rule_id(rule);
        let scale_id = if rule.is_bucket() {
            rule_id.wrapping_add(created_at)
        } else {
            period.wrapping_add_signed(skew)
        };
        Self {
            timeline,
            kind,
            scale_id: scale_id.max(1),
            rule_id,
            rule,
        }
    }

    /// Returns a hash of `rule`, so that the fast path compares one word instead of two rules.
    pub(crate) fn get_rule_id(rule: Rule) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(rule)
    }

    /// Returns [`Meter::new`] for `rule` and this meter's creation time, without compiling the
    /// timeline again. `None` unless both rules are windows of one counter kind, and the values of
    /// `rule` fit in this meter's span.
    pub(crate) fn derive_window(&self, rule: Rule) -> Option<Self> {
        if rule.get_counter_kind() != self.rule.get_counter_kind() {
            return None;
        }
        let kind = match self.kind {
            MeterKind::Level(level) if level.is_window() && rule.count <= self.rule.count => {
                MeterKind::Level(level.with_window_count(rule.count))
            }
            MeterKind::Level(_) => return None,
            sliding @ MeterKind::Sliding(_) => sliding,
        };
        // No store keeps a derived meter, so it needs no identifier.
        Some(Self {
            kind,
            rule,
            rule_id: 0,
            ..*self
        })
    }

    /// Returns this meter with a span that ends before the value of an idle key passes
    /// `max_idle_value`.
    pub(crate) fn truncate(self, max_idle_value: u64) -> Self {
        let last_tick = match &self.kind {
            MeterKind::Level(level) => level.get_last_tick(max_idle_value),
            MeterKind::Sliding(_) => Sliding::get_last_tick(max_idle_value),
        };
        Self {
            timeline: self.timeline.truncate(last_tick),
            ..self
        }
    }

    #[inline(always)]
    pub(crate) fn created_at(&self) -> u64 {
        self.timeline.created_at()
    }

    /// Returns whether `now` is in this meter's span. Past the span, keys must be converted to a
    /// newer meter.
    #[inline(always)]
    pub(crate) fn covers(&self, now: u64) -> bool {
        self.timeline.covers(now)
    }

    /// Returns whether this meter was created by `now`, and has at least half of its span
    /// remaining.
    pub(crate) fn has_half_span_remaining_at(&self, now: u64) -> bool {
        let Some(age) = now.checked_sub(self.created_at()) else {
            return false;
        };
        let has_one_window = self.timeline.has_calendar();
        self.covers(now.saturating_add(if has_one_window { 0 } else { age }))
    }

    /// Returns how many ring entries a key has: 0 unless this is a sliding window.
    #[inline(always)]
    pub(crate) fn ring_len(&self) -> usize {
        match &self.kind {
            MeterKind::Level(_) => 0,
            MeterKind::Sliding(sliding) => sliding.ring_len(),
        }
    }

    /// Returns whether this meter can have produced `value`, which may come from a damaged file.
    #[inline(always)]
    pub(crate) fn is_valid_value(&self, value: u64) -> bool {
        match &self.kind {
            MeterKind::Level(_) => Level::VALUES.contains(&value),
            MeterKind::Sliding(_) => Sliding::VALUES.contains(&value),
        }
    }

    /// Returns the value of a key that has its full balance at `time`. A caller whose clock reads
    /// earlier than `time` gains no tokens from that value.
    #[inline(always)]
    pub(crate) fn get_idle_value(&self, time: u64) -> u64 {
        let time = self.timeline.clamp_time(time);
        match &self.kind {
            MeterKind::Level(level) => level.get_position(&self.timeline, time),
            MeterKind::Sliding(sliding) => sliding.get_idle_value(&self.timeline, time),
        }
    }

    /// Returns the highest value of a key that has its full balance at `time`, which may be past
    /// the span.
    pub(crate) fn get_max_idle_value(&self, time: u64) -> u64 {
        match &self.kind {
            MeterKind::Level(level) => level.get_saturating_position(&self.timeline, time),
            MeterKind::Sliding(sliding) => sliding.get_max_idle_value(&self.timeline, time),
        }
    }

    /// Returns when a key at `value` has its full balance again, if it makes no more calls.
    pub(crate) fn get_idle_time(&self, value: u64) -> u64 {
        match &self.kind {
            MeterKind::Level(level) => level.get_idle_time(&self.timeline, value),
            MeterKind::Sliding(sliding) => sliding.get_idle_time(&self.timeline, value),
        }
    }

    /// Returns the time from which tokens that were scheduled for `scheduled_at` can no longer be
    /// refunded.
    pub(crate) fn get_refund_deadline(&self, scheduled_at: u64) -> u64 {
        match &self.kind {
            MeterKind::Level(level) => level.get_refund_deadline(&self.timeline, scheduled_at),
            MeterKind::Sliding(sliding) => {
                sliding.get_refund_deadline(&self.timeline, scheduled_at)
            }
        }
    }

    /// Returns the end of the window that contains `time`, if this meter follows a calendar and so
    /// spans only one window.
    pub(crate) fn get_calendar_window_end(&self, time: u64) -> Option<u64> {
        self.timeline
            .has_calendar()
            .then(|| self.get_refund_deadline(time))
    }

    /// Returns a bucket's tokens per nanosecond, or `None` for a window.
    pub(super) fn get_rate(&self) -> Option<f64> {
        self.rule
            .is_bucket()
            .then(|| self.rule.count as f64 / self.rule.period as f64)
    }

    /// Returns whether both meters are buckets, and this one refills at a lower rate than `other`.
    pub(crate) fn is_slower_than(&self, other: &Self) -> bool {
        self.get_rate()
            .zip(other.get_rate())
            .is_some_and(|(rate, other_rate)| rate < other_rate)
    }

    /// Returns whether a reservation that does not fit now is scheduled for a later time. Otherwise
    /// its caller retries.
    pub(crate) fn can_queue(&self) -> bool {
        matches!(self.kind, MeterKind::Level(_)) && self.rule.is_rate()
    }

    /// Returns the header values at `now` for a `decision` by a rule of this meter's kind and the
    /// given `size`.
    #[inline(always)]
    pub(crate) fn get_headers(&self, decision: Decision, size: u64, now: u64) -> Headers {
        if !decision.is_allowed() {
            return Headers::for_denial(decision, size);
        }
        let in_use = size.saturating_sub(decision.remaining);
        // The result is exact for a window, and too long by less than one token's refill time for a
        // bucket.
        let nanos_until_idle = match &self.kind {
            _ if in_use == 0 => Some(0),
            MeterKind::Level(level) => level.get_time_until_idle(&self.timeline, in_use, now),
            MeterKind::Sliding(sliding) => Some(sliding.get_time_until_idle(&self.timeline, now)),
        };
        Headers::for_admission(decision, size, nanos_until_idle)
    }
}

/// The arithmetic of the fast path, on a value alone. Each function returns `None` for a case that
/// needs a complete [`State`](super::State), and never panics or allocates.
impl Meter {
    /// Checks `cost` against a rule of this meter's kind and the given `size`. For a bucket, `size`
    /// must be the meter's own size. For a fixed window, it must be no larger. `get_ring` may
    /// return an empty ring if the store cannot provide the key's ring.
    ///
    /// Returns `None` for a denial whose wait is within the clock's error.
    #[inline(always)]
    pub(crate) fn try_check<'a, R: Ring + ?Sized + 'a>(
        &self,
        value: u64,
        get_ring: impl FnOnce() -> &'a R,
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<Step> {
        match &self.kind {
            _ if !self.covers(now) => None,
            MeterKind::Level(level) => {
                if let Ok(step) = level.try_admit(&self.timeline, value, now, cost, size) {
                    return Some(step);
                }
                std::hint::cold_path();
                Some(Step::Keep(
                    self.try_deny_level(value, now, cost, size)?.unpack(),
                ))
            }
            MeterKind::Sliding(sliding) => {
                sliding.try_check(&self.timeline, value, get_ring, now, cost, size)
            }
        }
    }

    /// Handles only the admissions of [`try_check`](Self::try_check), with no function call.
    /// Returns the decision and the next value.
    #[inline(always)]
    pub(crate) fn try_admit(
        &self,
        value: u64,
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<(Decision, u64)> {
        match &self.kind {
            _ if !self.covers(now) => None,
            MeterKind::Level(level) => {
                match level.try_admit(&self.timeline, value, now, cost, size) {
                    Ok(Step::Write(decision, next_value)) => Some((decision, next_value)),
                    _ => None,
                }
            }
            MeterKind::Sliding(_) => Sliding::try_admit(&self.timeline, value, now, cost, size),
        }
    }

    /// Returns the denial for [`try_check`](Self::try_check) of a `cost` that does not fit a level.
    /// The shortfall is computed again here, so that an admission need not keep the intermediate
    /// values.
    #[inline(never)]
    fn try_deny_level(&self, value: u64, now: u64, cost: u64, size: u64) -> Option<PackedDecision> {
        let MeterKind::Level(level) = &self.kind else {
            return None;
        };
        level
            .try_deny(&self.timeline, value, now, cost, size)
            .map(Decision::pack)
    }

    /// Admits `cost` in a later slice of a sliding window than that of the open head in `value`.
    /// Returns the remaining tokens and the next value. The store that writes that value must
    /// publish the old head's slice to the ring.
    #[inline(never)]
    pub(crate) fn try_advance(
        &self,
        value: u64,
        ring: &(impl Ring + ?Sized),
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<(u64, u64)> {
        match &self.kind {
            MeterKind::Sliding(sliding) if self.covers(now) => {
                sliding.try_advance(&self.timeline, value, ring, now, cost, size)
            }
            _ => None,
        }
    }

    /// Returns whether this meter covers `now`, and a key at `value` has its full balance then.
    #[inline(always)]
    pub(crate) fn is_known_idle(&self, value: u64, now: u64) -> bool {
        self.covers(now)
            && match &self.kind {
                MeterKind::Level(level) => value <= level.get_position(&self.timeline, now),
                MeterKind::Sliding(sliding) => sliding.is_idle(&self.timeline, value, now),
            }
    }

    /// Converts a `value` of the bucket `source` to this meter, if its usage fits both sizes.
    #[inline(always)]
    pub(crate) fn try_convert(&self, source: &Self, value: u64, now: u64) -> Option<u64> {
        let (MeterKind::Level(level), MeterKind::Level(source_level)) = (&self.kind, &source.kind)
        else {
            return None;
        };
        if !self.covers(now) || !source.covers(now) {
            return None;
        }
        let source_units = value.saturating_sub(source_level.get_position(&source.timeline, now));
        let units = level.try_convert(source_level, source_units)?;
        Some(level.get_position(&self.timeline, now) + units)
    }

    /// Returns `value` after a settlement that refunds `amount` of a `cost` that was charged at
    /// `charged_at` with no delay.
    #[inline(always)]
    pub(crate) fn try_settle(
        &self,
        value: u64,
        now: u64,
        charged_at: u64,
        amount: u64,
        cost: u64,
    ) -> Option<u64> {
        match &self.kind {
            _ if !self.covers(now) || !self.covers(charged_at) => None,
            MeterKind::Level(level) => {
                level.try_settle(&self.timeline, value, now, charged_at, amount, cost)
            }
            MeterKind::Sliding(sliding) => {
                sliding.try_settle(&self.timeline, value, now, charged_at, amount)
            }
        }
    }

    /// Returns `value` minus up to `amount` tokens, and how many of `size` tokens are then
    /// available. Returns `None` for a sliding window, and for a key that remains in debt.
    #[inline(always)]
    pub(crate) fn try_refund(
        &self,
        value: u64,
        now: u64,
        amount: u64,
        size: u64,
    ) -> Option<(u64, u64)> {
        let MeterKind::Level(level) = &self.kind else {
            return None;
        };
        if !self.covers(now) {
            return None;
        }
        let next_value = level.refund(&self.timeline, value, now, amount);
        let (Step::Keep(decision) | Step::Write(decision, _)) = level
            .try_admit(&self.timeline, next_value, now, 0, size)
            .ok()?;
        Some((next_value, decision.remaining))
    }

    /// Returns the queue position of a call that was admitted at `now` with no delay, when the key
    /// was at `value`.
    #[inline(always)]
    pub(crate) fn get_queue_position(&self, value: u64, now: u64) -> QueuePosition {
        let MeterKind::Level(level) = &self.kind else {
            return QueuePosition::default();
        };
        let start_level = value.saturating_sub(level.get_position(&self.timeline, now));
        QueuePosition {
            scale_id: self.scale_id,
            decided_at: now,
            start_level,
            ..QueuePosition::default()
        }
    }

    /// Returns the decision of this lock-out for a key at `value`. One tick of a lock-out is a
    /// nanosecond.
    #[inline(always)]
    pub(crate) fn evaluate_lockout(&self, value: u64, now: u64) -> Decision {
        match value.saturating_sub(self.get_idle_value(now)) / 2 {
            0 => Decision::UNLIMITED,
            wait => Decision::denied(0, Some(wait)).with_reason(Reason::LockedOut),
        }
    }

    /// Returns the permits that a key at `value` holds under an in-flight rule.
    #[inline(always)]
    pub(crate) fn get_permit_count(value: u64) -> u64 {
        value.saturating_sub(START_POSITION) / PERMIT_UNITS
    }

    /// Returns the value of a key that holds `permit_count` permits under an in-flight rule.
    #[inline(always)]
    pub(crate) fn get_permit_value(permit_count: u64) -> u64 {
        const { assert!(UNUSED_PERMIT_VALUE > MIN_VALUE) };
        START_POSITION + permit_count * PERMIT_UNITS
    }
}
