//! The sliding window: exact counts for each slice of the period.
//!
//! Tokens admitted in slice `i` count until slice `i + slice_count + 1` starts. A key's value is
//! its *head*: the newest slice that it used, how many earlier slices it depends on, and the total
//! of all of those. The earlier slices' counts are in a [`Ring`], so calls within one slice read
//! only the head. A *closed* head accepts no more calls in its own slice.
//!
//! **Invariant.** A head's total is at least the sum of its ring entries, and the difference is the
//! count of its own slice.

mod head;

use std::ops::Range;

use super::timeline::Timeline;
use super::value::{MIN_VALUE, Step};
use crate::Decision;
use crate::clock::MAX_LAG_NANOS;
use head::{FIRST_SLICE, Head, LAST_SLICE, MAX_COUNT, SLICE_SHIFT};
pub(crate) use head::{close_head, get_head_slice, get_ring_slices, get_stored_slice};

/// A key's past slices. The entry for a slice is at the slice's number modulo the length.
pub(crate) trait Ring {
    /// Returns the entry at the index of `slice`, which may be another slice's, or `None` if the
    /// ring has no entries.
    fn get_entry(&self, slice: u64) -> Option<u64>;
}

/// Returns the index of the entry for `slice` in a ring of `ring_len` entries, or `None` if
/// `ring_len` is 0.
#[inline(always)]
pub(crate) fn get_ring_index(slice: u64, ring_len: usize) -> Option<usize> {
    // A slice's number has 24 bits, and a division of 32 bits is faster than one of 64.
    Some((slice as u32).checked_rem(ring_len as u32)? as usize)
}

impl Ring for [u64] {
    #[inline(always)]
    fn get_entry(&self, slice: u64) -> Option<u64> {
        self.get(get_ring_index(slice, self.len())?).copied()
    }
}

/// Returns the count of `slice` in `ring`.
#[inline(always)]
fn get_slice_count(ring: &(impl Ring + ?Sized), slice: u64) -> u64 {
    let entry = Head::unpack(ring.get_entry(slice).unwrap_or(0));
    if entry.slice == slice { entry.count } else { 0 }
}

#[inline(always)]
fn sum_slices(ring: &(impl Ring + ?Sized), slices: Range<u64>) -> u64 {
    slices.map(|slice| get_slice_count(ring, slice)).sum()
}

fn set_slice_count(ring: &mut [u64], slice: u64, count: u64) {
    ring[slice as usize % ring.len()] = Head::new(slice, count).pack();
}

/// A key's window at one time.
struct Window {
    head: Head,
    /// The slice that a call would count in.
    current_slice: u64,
    /// The oldest slice that still counts and may have a count.
    oldest_slice: u64,
    /// The tokens that still count.
    used: u64,
}

impl Window {
    /// Returns the head after `amount` more is used in the current slice.
    #[inline(always)]
    fn add_usage(&self, amount: u64) -> u64 {
        let depth = if self.used == 0 {
            0
        } else {
            self.current_slice - self.oldest_slice
        };
        Head {
            depth,
            ..Head::new(self.current_slice, self.used + amount)
        }
        .pack()
    }
}

/// The parameters of a sliding window: its period in nanoseconds, and the slices in a period.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Sliding {
    period: u64,
    slice_count: u64,
}

impl Sliding {
    pub(super) const VALUES: Range<u64> = MIN_VALUE + 1..(LAST_SLICE + 1) << SLICE_SHIFT;

    pub(super) fn new(period: u64, slice_count: u64, now: u64) -> (Timeline, Self) {
        let phase_nanos = Timeline::get_phase(now, period, 0);
        (
            Timeline::new(
                slice_count,
                period,
                now,
                phase_nanos,
                LAST_SLICE - FIRST_SLICE,
            ),
            Self {
                period,
                slice_count,
            },
        )
    }

    /// Returns the last tick whose heads are all below `max_value`, even after one is closed.
    pub(super) fn get_last_tick(max_value: u64) -> u64 {
        (max_value >> SLICE_SHIFT).saturating_sub(FIRST_SLICE + 2)
    }

    /// Returns the ring's length: one entry more than a window has past slices, so an entry is
    /// overwritten only when no head needs it.
    #[inline(always)]
    pub(super) fn ring_len(&self) -> usize {
        self.slice_count as usize + 1
    }

    #[inline(always)]
    pub(super) fn get_idle_value(&self, timeline: &Timeline, now: u64) -> u64 {
        Head::new(FIRST_SLICE + timeline.get_tick(now), 0).pack()
    }

    pub(super) fn get_max_idle_value(&self, timeline: &Timeline, time: u64) -> u64 {
        let oldest_slice = timeline
            .get_saturating_tick(time)
            .saturating_add(FIRST_SLICE)
            - self.slice_count;
        Head::new(oldest_slice.min(LAST_SLICE + 1), 0).pack() - 1
    }

    /// Returns whether no slice of `value` counts at `now`, which the timeline covers.
    #[inline(always)]
    pub(super) fn is_idle(&self, timeline: &Timeline, value: u64, now: u64) -> bool {
        Head::unpack(value).slice + self.slice_count < FIRST_SLICE + timeline.get_tick(now)
    }

    pub(super) fn get_idle_time(&self, timeline: &Timeline, value: u64) -> u64 {
        self.get_expiry_time(timeline, Head::unpack(value).slice)
    }

    /// Returns when `slice` stops counting.
    fn get_expiry_time(&self, timeline: &Timeline, slice: u64) -> u64 {
        timeline.get_tick_start((slice + self.slice_count + 1).saturating_sub(FIRST_SLICE))
    }

    /// Returns the slice of `time`, which may be before the timeline's origin.
    fn get_slice_at(&self, timeline: &Timeline, time: u64) -> u64 {
        let tick = (timeline.get_offset(time) * i128::from(self.slice_count))
            .div_euclid(self.period.into());
        (tick + i128::from(FIRST_SLICE)).clamp(0, i64::MAX.into()) as u64
    }

    pub(super) fn get_refund_deadline(&self, timeline: &Timeline, charged_at: u64) -> u64 {
        self.get_expiry_time(timeline, self.get_slice_at(timeline, charged_at))
    }

    /// Returns the nanoseconds from `now` until the current slice stops counting.
    #[inline(always)]
    pub(super) fn get_time_until_idle(&self, timeline: &Timeline, now: u64) -> u64 {
        timeline.get_wait_nanos_for_later_tick(self.slice_count + 1, now)
    }

    /// Returns the tokens in use at `now`, which may be past the timeline's span.
    pub(super) fn get_usage(&self, timeline: &Timeline, value: u64, ring: &[u64], now: u64) -> u64 {
        let is_idle = value <= self.get_max_idle_value(timeline, now);
        if is_idle {
            0
        } else {
            self.get_window(timeline, value, ring, now).used
        }
    }

    #[inline(always)]
    fn get_window(
        &self,
        timeline: &Timeline,
        value: u64,
        ring: &(impl Ring + ?Sized),
        now: u64,
    ) -> Window {
        let head = Head::unpack(value);
        // A head that is closed, or ahead of the clock, was written by a caller that read a later
        // time.
        let current_slice =
            (FIRST_SLICE + timeline.get_tick(now)).max(head.slice + u64::from(head.is_closed));
        let first_slice = head.get_past_slices().start;
        let oldest_slice = (current_slice - self.slice_count).max(first_slice);
        let used = if oldest_slice > head.slice {
            0
        } else {
            head.count
                .saturating_sub(sum_slices(ring, first_slice..oldest_slice))
        };
        Window {
            head,
            current_slice,
            oldest_slice,
            used,
        }
    }

    /// Returns the decision on `cost` under a limit of `size`, with the balance before that cost.
    #[inline(always)]
    fn evaluate(
        &self,
        timeline: &Timeline,
        window: &Window,
        ring: &(impl Ring + ?Sized),
        now: u64,
        cost: u64,
        size: u64,
    ) -> Decision {
        let remaining = size.saturating_sub(window.used);
        if cost > size {
            return Decision::denied(remaining, None);
        }
        let mut shortfall = (window.used + cost).saturating_sub(size);
        if shortfall == 0 {
            return Decision::admitted(remaining, 0);
        }
        let mut last_slice = window.oldest_slice;
        while last_slice < window.head.slice {
            shortfall = shortfall.saturating_sub(get_slice_count(ring, last_slice));
            if shortfall == 0 {
                break;
            }
            last_slice += 1;
        }
        let wait =
            timeline.get_uniform_wait_nanos(last_slice + self.slice_count + 1 - FIRST_SLICE, now);
        Decision::denied(remaining, Some(wait))
    }

    pub(super) fn peek(
        &self,
        timeline: &Timeline,
        value: u64,
        ring: &[u64],
        now: u64,
        cost: u64,
        size: u64,
    ) -> Decision {
        self.evaluate(
            timeline,
            &self.get_window(timeline, value, ring, now),
            ring,
            now,
            cost,
            size,
        )
    }

    /// Implements [`Meter::try_admit`](super::Meter::try_admit). Admits only in the slice of an
    /// open head.
    #[inline(always)]
    pub(super) fn try_admit(
        timeline: &Timeline,
        value: u64,
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<(Decision, u64)> {
        // The comparison includes the closed flag, the bit below the slice number, so it matches
        // only an open head.
        let is_open_now = value >> (SLICE_SHIFT - 1) == 2 * (FIRST_SLICE + timeline.get_tick(now));
        if !is_open_now || cost == 0 {
            return None;
        }
        let remaining = size.checked_sub(value & MAX_COUNT)?.checked_sub(cost)?;
        Some((Decision::admitted(remaining, 0), value + cost))
    }

    /// See [`Meter::try_check`](super::Meter::try_check).
    #[inline(always)]
    pub(super) fn try_check<'a, R: Ring + ?Sized + 'a>(
        &self,
        timeline: &Timeline,
        value: u64,
        get_ring: impl FnOnce() -> &'a R,
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<Step> {
        if let Some((decision, next_value)) = Self::try_admit(timeline, value, now, cost, size) {
            return Some(Step::Write(decision, next_value));
        }
        std::hint::cold_path();
        let denial = self.try_deny(timeline, value, get_ring(), now, cost, size)?;
        Some(Step::Keep(denial.unpack()))
    }

    /// See [`Meter::try_advance`](super::Meter::try_advance).
    #[inline(always)]
    pub(super) fn try_advance(
        &self,
        timeline: &Timeline,
        value: u64,
        ring: &(impl Ring + ?Sized),
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<(u64, u64)> {
        let window = self.get_window(timeline, value, ring, now);
        let remaining = size.checked_sub(window.used)?.checked_sub(cost)?;
        let is_later = !window.head.is_closed && window.current_slice > window.head.slice;
        (is_later && cost > 0).then(|| (remaining, window.add_usage(cost)))
    }

    /// Returns the denial of `cost`, or `None` if it fits, or the wait is within the clock's error.
    #[inline(never)]
    fn try_deny(
        &self,
        timeline: &Timeline,
        value: u64,
        ring: &(impl Ring + ?Sized),
        now: u64,
        cost: u64,
        size: u64,
    ) -> Option<crate::decision::PackedDecision> {
        let head = Head::unpack(value);
        let fits_without_expiry = head.count.saturating_add(cost) <= size;
        if fits_without_expiry || (head.depth > 0 && ring.get_entry(head.slice).is_none()) {
            return None;
        }
        let window = self.get_window(timeline, value, ring, now);
        let decision = self.evaluate(timeline, &window, ring, now, cost, size);
        (cost > size || decision.wait > MAX_LAG_NANOS).then(|| decision.pack())
    }

    /// Returns `value` plus `amount` in the current slice, up to the maximum count of a head.
    pub(super) fn charge(
        &self,
        timeline: &Timeline,
        value: u64,
        ring: &mut [u64],
        now: u64,
        amount: u64,
    ) -> u64 {
        let window @ Window {
            head,
            current_slice,
            used,
            ..
        } = self.get_window(timeline, value, ring, now);
        let amount = amount.min(MAX_COUNT.saturating_sub(used));
        if amount == 0 {
            return value;
        }
        if used > 0 && current_slice > head.slice {
            set_slice_count(ring, head.slice, get_own_count(head, ring));
        }
        window.add_usage(amount)
    }

    /// Returns `value` minus up to `amount` tokens of the last slice that was used.
    pub(super) fn refund(
        &self,
        timeline: &Timeline,
        value: u64,
        ring: &[u64],
        now: u64,
        amount: u64,
    ) -> u64 {
        let Window { head, used, .. } = self.get_window(timeline, value, ring, now);
        if used == 0 {
            value
        } else {
            value - amount.min(get_own_count(head, ring))
        }
    }

    /// Returns `value` minus up to `amount` tokens of the slice that contains `charged_at`.
    pub(super) fn settle(
        &self,
        timeline: &Timeline,
        value: u64,
        ring: &mut [u64],
        charged_at: u64,
        amount: u64,
    ) -> u64 {
        let head = Head::unpack(value);
        let slice = self.get_slice_at(timeline, charged_at);
        if slice == head.slice {
            return value - amount.min(get_own_count(head, ring));
        }
        if !head.get_past_slices().contains(&slice) {
            return value;
        }
        let count = get_slice_count(ring, slice);
        let amount = amount.min(count).min(head.count);
        if amount > 0 {
            set_slice_count(ring, slice, count - amount);
        }
        value - amount
    }

    /// Implements [`Meter::try_settle`](super::Meter::try_settle). Settles only in the slice of an
    /// open head.
    #[inline(always)]
    pub(super) fn try_settle(
        &self,
        timeline: &Timeline,
        value: u64,
        now: u64,
        charged_at: u64,
        amount: u64,
    ) -> Option<u64> {
        let head = Head::unpack(value);
        let tick = timeline.get_tick(charged_at);
        // If the head has past slices, the count of its own slice cannot be computed without the
        // ring.
        let is_only_open_slice =
            head.slice == FIRST_SLICE + tick && !head.is_closed && head.depth == 0;
        (is_only_open_slice && tick == timeline.get_tick(now))
            .then(|| value - amount.min(head.count))
    }

    /// Returns the value of a key that has used `count` tokens at `now`, and none before. The
    /// result's slice is no earlier than that of `value`.
    pub(super) fn restart(&self, timeline: &Timeline, value: u64, now: u64, count: u64) -> u64 {
        let head = Head::unpack(value);
        let slice =
            (FIRST_SLICE + timeline.get_tick(now)).max(head.slice + u64::from(head.is_closed));
        Head::new(slice, count.min(MAX_COUNT)).pack()
    }

    /// Renumbers `value` and `ring` from the timeline `old` to `timeline`, which has the same
    /// slices.
    pub(super) fn renumber(
        &self,
        timeline: &Timeline,
        old: &Timeline,
        value: u64,
        ring: &mut [u64],
    ) -> u64 {
        let head = Head::unpack(value);
        let shift = timeline.get_origin_shift(old);
        for entry in ring.iter_mut() {
            let Head { slice, count, .. } = Head::unpack(*entry);
            let is_needed = head.get_past_slices().contains(&slice);
            *entry = if is_needed {
                Head::new(slice.wrapping_sub(shift), count).pack()
            } else {
                0
            };
        }
        ring.rotate_left(shift.cast_signed().rem_euclid(ring.len() as i64) as usize);
        Head {
            slice: head.slice.wrapping_sub(shift),
            ..head
        }
        .pack()
    }
}

/// Returns the count of the newest slice of `head`: its total minus its past slices in `ring`.
#[inline(always)]
fn get_own_count(head: Head, ring: &(impl Ring + ?Sized)) -> u64 {
    head.count
        .saturating_sub(sum_slices(ring, head.get_past_slices()))
}

/// Returns the ring entry for the newest slice of the head in `value`.
#[inline(always)]
pub(crate) fn get_head_entry(value: u64, ring: &(impl Ring + ?Sized)) -> u64 {
    let head = Head::unpack(value);
    Head::new(head.slice, get_own_count(head, ring)).pack()
}
