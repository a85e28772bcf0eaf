//! A reference model of each algorithm, in exact integer arithmetic. Times are nanoseconds.

use std::collections::BTreeMap;

use limitry::Verdict;

/// A verdict, the remaining tokens, and the delay or retry time.
pub type ReferenceDecision = (Verdict, u64, u128);

#[derive(Clone, Debug)]
pub enum Reference {
    Bucket(Bucket),
    Window(Window),
}

impl Reference {
    pub fn check(&mut self, now: u128, cost: u64) -> ReferenceDecision {
        match self {
            Self::Bucket(bucket) => bucket.check(now, cost.into()),
            Self::Window(window) => window.check(now, cost),
        }
    }
}

/// A bucket whose level drains at `count` per `period`. `level` is in tokens times `period`, so
/// that it is an integer.
#[derive(Clone, Debug, Default)]
pub struct Bucket {
    pub count: u128,
    pub period: u128,
    pub size: u128,
    pub is_paced: bool,
    pub level: u128,
    pub time: u128,
}

impl Bucket {
    fn check(&mut self, now: u128, cost: u128) -> ReferenceDecision {
        self.level = self.level.saturating_sub((now - self.time) * self.count);
        self.time = now;
        let capacity = self.size * self.period;
        let level_before = self.level;
        let level_after = self.level + cost * self.period;
        let get_remaining = |level: u128| (capacity.saturating_sub(level) / self.period) as u64;
        if cost > self.size || (level_after > capacity && self.count == 0) {
            return (Verdict::Never, get_remaining(level_before), 0);
        }
        if level_after > capacity {
            return (
                Verdict::Deny,
                get_remaining(level_before),
                (level_after - capacity).div_ceil(self.count),
            );
        }
        let remaining = get_remaining(level_after);
        self.level = level_after;
        if self.is_paced && level_before > 0 {
            (Verdict::Delay, remaining, level_before.div_ceil(self.count))
        } else {
            (Verdict::Allow, remaining, 0)
        }
    }
}

/// A window with `slices` slices per `period`, and a count for each. Admitted tokens count for
/// `span` slices.
#[derive(Clone, Debug, Default)]
pub struct Window {
    pub limit: u64,
    pub period: i128,
    pub slices: i128,
    pub span: i128,
    pub offset: i128,
    pub counts: BTreeMap<i128, u64>,
}

impl Window {
    fn check(&mut self, now: u128, cost: u64) -> ReferenceDecision {
        let local_time = now as i128 + self.offset;
        let current_slice = (local_time * self.slices).div_euclid(self.period);
        self.counts
            .retain(|slice, _| slice + self.span > current_slice);
        let remaining = self.limit - self.counts.values().sum::<u64>();
        if cost > self.limit {
            return (Verdict::Never, remaining, 0);
        }
        if cost <= remaining {
            *self.counts.entry(current_slice).or_default() += cost;
            return (Verdict::Allow, remaining - cost, 0);
        }
        let mut available = remaining;
        let (slice, _) = self
            .counts
            .iter()
            .find(|&(_, count)| {
                available += count;
                available >= cost
            })
            .unwrap();
        let end = -(-(slice + self.span) * self.period).div_euclid(self.slices);
        (Verdict::Deny, remaining, (end - local_time) as u128)
    }
}
