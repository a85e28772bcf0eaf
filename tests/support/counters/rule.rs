//! Rules and plans, and the counter that each rule uses.

use super::MILLISECOND;
use super::fraction::Fraction;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Algorithm {
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    SlidingWindow { slices: i128 },
}

impl Algorithm {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token-bucket",
            Self::LeakyBucket => "leaky-bucket",
            Self::FixedWindow => "fixed-window",
            Self::SlidingWindow { .. } => "sliding-window",
        }
    }

    pub fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::LeakyBucket)
    }
}

/// A rule that counts tokens. `count` is at least 1. `size` is a bucket's burst or queue, and a
/// window's `count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateRule {
    pub algorithm: Algorithm,
    pub count: u64,
    pub period: i128,
    pub size: u64,
    /// For a fixed window: whether usage above `size` ends with the window.
    pub has_expiring_debt: bool,
}

impl RateRule {
    /// Returns tokens per nanosecond.
    pub(super) fn get_rate(self) -> Fraction {
        Fraction::new(self.count.into(), self.period)
    }

    /// Returns the time in which a bucket refills from empty.
    pub(super) fn get_refill_duration(self) -> i128 {
        (Fraction::from(self.size) / self.get_rate()).ceil()
    }

    /// Returns the duration of a window's slice, and for how many slices a charge counts. A fixed
    /// window is one slice.
    pub(super) fn get_slice_layout(self) -> (i128, i128) {
        match self.algorithm {
            Algorithm::SlidingWindow { slices } => (self.period / slices, slices + 1),
            _ => (self.period, 1),
        }
    }

    pub(super) fn get_slice_index(self, time: i128) -> i128 {
        time / self.get_slice_layout().0
    }

    /// Returns when a window stops counting the slice with that `index`.
    pub(super) fn get_slice_expiry(self, index: i128) -> i128 {
        let (duration, span) = self.get_slice_layout();
        (index + span) * duration
    }

    fn format(self) -> String {
        let option = match self.algorithm {
            Algorithm::TokenBucket => format!(" burst {}", self.size),
            Algorithm::LeakyBucket => format!(" queue {}", self.size),
            Algorithm::FixedWindow if self.has_expiring_debt => " debt expires".into(),
            Algorithm::FixedWindow => String::new(),
            Algorithm::SlidingWindow { slices } => format!(" slices {slices}"),
        };
        let (name, period_millis) = (self.algorithm.get_name(), self.period / MILLISECOND);
        format!("{name} {}/{period_millis}ms{option}", self.count)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CounterId {
    pub algorithm: Algorithm,
    pub period: i128,
    /// The index of the rule, by ascending rate, among its plan's rules with that algorithm and
    /// period.
    pub rank: usize,
}

/// The rules of one plan. They are indexed in the order of these fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub rates: Vec<RateRule>,
    pub max_in_flight: Option<u64>,
    pub lockout_duration: Option<i128>,
}

impl Plan {
    /// Returns the counter of each of `rates`.
    pub(super) fn get_counter_ids(&self) -> Vec<CounterId> {
        let mut order: Vec<usize> = (0..self.rates.len()).collect();
        order.sort_by_key(|&index| (self.rates[index].count, self.rates[index].size));
        let mut ids = Vec::new();
        for (index, rule) in self.rates.iter().enumerate() {
            let RateRule {
                algorithm, period, ..
            } = *rule;
            let slower = order.iter().take_while(|&&other| other != index);
            let rank = slower
                .map(|&other| self.rates[other])
                .filter(|other| other.algorithm == algorithm && other.period == period)
                .count();
            ids.push(CounterId {
                algorithm,
                period,
                rank,
            });
        }
        ids
    }

    /// Returns the text of each rule.
    pub fn format_rules(&self) -> Vec<String> {
        let mut rules: Vec<_> = self.rates.iter().map(|rule| rule.format()).collect();
        if let Some(max_in_flight) = self.max_in_flight {
            rules.push(format!("in-flight {max_in_flight} hold 1day"));
        }
        if let Some(duration) = self.lockout_duration {
            rules.push(format!("lockout {}ms", duration / MILLISECOND));
        }
        rules
    }
}
