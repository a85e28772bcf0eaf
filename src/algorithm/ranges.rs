//! The cancelled ranges of a key's queue: the parts that no waiter holds any more.
//!
//! A value holds only the end of the queue. So a reservation that is cancelled in the middle is
//! kept as a *range*, and its tokens are refunded once the queue ends with that range. A charge
//! that is made behind waiters is a range too, and moves forward as they cancel.

use arrayvec::ArrayVec;

use super::level::QueuePoint;

/// Above this many ranges, two adjacent ones are merged. The waiters between them must then cancel
/// too before either is refunded.
pub(super) const MAX_RANGES: usize = 64;
/// The number of words that one range takes in a record.
pub(super) const RANGE_WORDS: usize = 8;

/// A part of a key's queue, from `start` to `end`, that was cancelled or charged.
#[derive(Clone, Copy)]
pub(super) struct CancelledRange {
    pub(super) start: QueuePoint,
    pub(super) end: QueuePoint,
    /// The key's value at `start`, or 0 if that is not known under the current meter.
    pub(super) start_value: u64,
    /// The wrapping sum of [`get_length`] over the parts that no waiter holds.
    vacant_length: u64,
    /// The tokens that were charged in the range, and must be charged again when the range is
    /// refunded.
    pub(super) charged_tokens: u64,
    /// The time from which the range has no tokens to refund, because the queue has advanced past
    /// it.
    expires_at: u64,
}

/// Returns a wrapping length from `start` to `end` that is additive over adjacent parts of a queue,
/// under any rule.
fn get_length(start: QueuePoint, end: QueuePoint) -> u64 {
    let project = |point: QueuePoint| {
        point
            .time
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .wrapping_add(point.offset)
    };
    project(end).wrapping_sub(project(start))
}

impl CancelledRange {
    pub(super) fn new(
        start: QueuePoint,
        end: QueuePoint,
        start_value: u64,
        expires_at: u64,
    ) -> Self {
        let vacant_length = get_length(start, end);
        Self {
            start,
            end,
            start_value,
            vacant_length,
            charged_tokens: 0,
            expires_at,
        }
    }

    fn is_vacant(&self) -> bool {
        self.vacant_length == get_length(self.start, self.end)
    }

    /// Returns whether `next`, which starts no earlier, can be merged into this range without
    /// making the refund of a vacant part depend on an earlier waiter or charge.
    fn can_merge_with(&self, next: &Self) -> bool {
        if next.start != self.end {
            return next.start < self.end;
        }
        self.is_vacant()
            && next.is_vacant()
            && (self.charged_tokens == 0 || next.charged_tokens > 0)
    }

    pub(super) fn to_words(self) -> [u64; RANGE_WORDS] {
        let Self {
            start,
            end,
            start_value,
            vacant_length,
            charged_tokens,
            expires_at,
        } = self;
        [
            start.time,
            start.offset,
            end.time,
            end.offset,
            start_value,
            vacant_length,
            charged_tokens,
            expires_at,
        ]
    }

    pub(super) fn from_words(words: [u64; RANGE_WORDS]) -> Self {
        let [
            start_time,
            start_offset,
            end_time,
            end_offset,
            start_value,
            vacant_length,
            charged_tokens,
            expires_at,
        ] = words;
        let start = QueuePoint {
            time: start_time,
            offset: start_offset,
        };
        let end = QueuePoint {
            time: end_time,
            offset: end_offset,
        };
        Self {
            start,
            end,
            start_value,
            vacant_length,
            charged_tokens,
            expires_at,
        }
    }
}

/// A key's ranges, in queue order.
#[derive(Default)]
pub(super) struct CancelledRanges(ArrayVec<CancelledRange, { MAX_RANGES + 1 }>);

impl CancelledRanges {
    pub(super) fn as_slice(&self) -> &[CancelledRange] {
        &self.0
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Appends a `range` that was read from a record, unless it has expired by `now` or there are
    /// already [`MAX_RANGES`].
    pub(super) fn push_stored(&mut self, range: CancelledRange, now: u64) {
        if now < range.expires_at && self.0.len() < MAX_RANGES {
            self.0.push(range);
        }
    }

    /// Clears the start values, which have no meaning under another meter.
    pub(super) fn clear_start_values(&mut self) {
        for range in &mut self.0 {
            range.start_value = 0;
        }
    }

    /// After the queue has been truncated at `queue_end`, removes the ranges that extend past that
    /// point, and a vacant, uncharged range that ends there.
    pub(super) fn remove_from(&mut self, queue_end: QueuePoint) {
        self.0.retain(|range| {
            let is_in_use = !range.is_vacant() || range.charged_tokens > 0;
            range.end < queue_end || (range.end == queue_end && is_in_use)
        });
    }

    /// Adds `range` at the time `now`, and merges it with adjacent ranges where that loses no
    /// information.
    pub(super) fn insert(&mut self, range: CancelledRange, now: u64) {
        let mut index = self.0.partition_point(|other| other.start <= range.start);
        self.0.insert(index, range);
        while index > 0 && self.0[index - 1].can_merge_with(&self.0[index]) {
            index -= 1;
            self.merge_with_next(index);
        }
        while self
            .0
            .get(index + 1)
            .is_some_and(|next| self.0[index].can_merge_with(next))
        {
            self.merge_with_next(index);
        }
        if self.0.len() > MAX_RANGES {
            self.reduce_count(now);
        }
        debug_assert!(self.0.len() <= MAX_RANGES);
    }

    /// Merges the two adjacent ranges that have the shortest combined span. Never merges across a
    /// call that may have run by `now`, since that call is unlikely to cancel. If no pair
    /// qualifies, removes the first range.
    fn reduce_count(&mut self, now: u64) {
        let get_span = |&index: &usize| {
            let start = self.0[index].start;
            let end = self.0[index + 1].end;
            (
                end.time.saturating_sub(start.time),
                end.offset.abs_diff(start.offset),
            )
        };
        let candidates = (0..self.0.len() - 1).filter(|&index| self.0[index].end.time > now);
        if let Some(index) = candidates.min_by_key(get_span) {
            self.merge_with_next(index);
        } else {
            self.0.remove(0);
        }
    }

    fn merge_with_next(&mut self, index: usize) {
        let next = self.0.remove(index + 1);
        let range = &mut self.0[index];
        // Vacant ranges overlap if a refund has moved the queue between their reservations.
        let is_union_vacant = next.start <= range.end && range.is_vacant() && next.is_vacant();
        range.end = range.end.max(next.end);
        range.vacant_length = if is_union_vacant {
            get_length(range.start, range.end)
        } else {
            range.vacant_length.wrapping_add(next.vacant_length)
        };
        range.charged_tokens = range.charged_tokens.saturating_add(next.charged_tokens);
        range.expires_at = range.expires_at.max(next.expires_at);
    }

    /// Removes and returns the last range, if no waiter is in it and the queue ends there, at
    /// `queue_end`.
    pub(super) fn pop_at_end(&mut self, queue_end: QueuePoint) -> Option<CancelledRange> {
        let is_at_end = self
            .0
            .last()
            .is_some_and(|last| last.end >= queue_end && last.is_vacant());
        if is_at_end { self.0.pop() } else { None }
    }
}
