//! One key's state on one counter.

use std::collections::BTreeMap;

use super::fraction::Fraction;
use super::rule::{Algorithm, RateRule};

/// Usage that a lower rule has capped. It denies nothing, and counts again under a higher rule.
#[derive(Clone, Copy, Debug)]
struct Excess {
    amount: Fraction,
    /// For a bucket: tokens per nanosecond.
    rate: Fraction,
    /// For a window.
    expires_at: i128,
}

#[derive(Clone, Debug)]
pub struct CounterState {
    /// The rule by which the state refills.
    pub rule: RateRule,
    pub time: i128,
    /// The tokens in use, with any debt.
    pub level: Fraction,
    /// For a sliding window: `level` by slice index. A slice that has been refunded stays, with 0.
    slices: BTreeMap<i128, Fraction>,
    excess: Option<Excess>,
}

impl CounterState {
    pub fn new(rule: RateRule, time: i128) -> Self {
        Self {
            rule,
            time,
            level: Fraction::ZERO,
            slices: BTreeMap::new(),
            excess: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.level == Fraction::ZERO && !self.has_excess()
    }

    pub fn has_excess(&self) -> bool {
        self.excess.is_some()
    }

    fn is_sliding(&self) -> bool {
        matches!(self.rule.algorithm, Algorithm::SlidingWindow { .. })
    }

    pub fn get_remaining(&self) -> u64 {
        Fraction::from(self.rule.size)
            .saturating_sub(self.level)
            .floor() as u64
    }

    pub fn advance(&mut self, time: i128) {
        let rule = self.rule;
        if rule.algorithm.is_bucket() {
            let elapsed = Fraction::from(time - self.time);
            let busy_duration = elapsed.min(self.level / rule.get_rate());
            self.level = self.level - busy_duration * rule.get_rate();
            if let Some(Excess { rate, .. }) = self.excess {
                let decay_while_busy = busy_duration * rate.saturating_sub(rule.get_rate());
                self.reduce_excess(decay_while_busy + (elapsed - busy_duration) * rate);
            }
        } else {
            if self.is_sliding() {
                self.slices
                    .retain(|&index, _| rule.get_slice_expiry(index) > time);
                self.sum_slices();
            } else {
                let window_count = rule.get_slice_index(time) - rule.get_slice_index(self.time);
                let repaid = Fraction::from(window_count) * rule.size.into();
                self.level = self.level.saturating_sub(repaid);
            }
            self.excess.take_if(|excess| excess.expires_at <= time);
        }
        self.time = time;
    }

    fn sum_slices(&mut self) {
        self.level = self
            .slices
            .values()
            .fold(Fraction::ZERO, |sum, &count| sum + count);
    }

    /// Returns the first time at which the level is at most `target`.
    pub fn get_time_of_level(&self, target: Fraction) -> i128 {
        let rule = self.rule;
        let mut surplus = self.level - target;
        if surplus <= Fraction::ZERO {
            return self.time;
        }
        if rule.algorithm.is_bucket() {
            return self.time + (surplus / rule.get_rate()).ceil();
        }
        if !self.is_sliding() {
            let window_count = (surplus / rule.size.into()).ceil();
            return (rule.get_slice_index(self.time) + window_count) * rule.period;
        }
        for (&index, &count) in &self.slices {
            surplus = surplus - count;
            if surplus <= Fraction::ZERO {
                return rule.get_slice_expiry(index);
            }
        }
        unreachable!("target {target:?} is negative")
    }

    /// Returns when there will be no level and no excess.
    pub fn get_empty_time(&self) -> i128 {
        let drained_at = self.get_time_of_level(Fraction::ZERO);
        let mut drained = self.clone();
        drained.advance(drained_at);
        match drained.excess {
            None => drained_at,
            Some(excess) if self.rule.algorithm.is_bucket() => {
                drained_at + (excess.amount / excess.rate).ceil()
            }
            Some(excess) => excess.expires_at,
        }
    }

    pub fn charge(&mut self, amount: Fraction) {
        self.level = self.level + amount;
        if self.is_sliding() && amount > Fraction::ZERO {
            let index = self.rule.get_slice_index(self.time);
            let count = self.slices.entry(index).or_insert(Fraction::ZERO);
            *count = *count + amount;
        }
    }

    /// Charges `amount` whether or not it fits. Under a window whose debt expires, the part that
    /// does not fit becomes an excess.
    pub fn charge_overrun(&mut self, amount: u64) {
        let fitting_amount = amount.min(self.get_remaining());
        if !self.rule.has_expiring_debt || fitting_amount == amount {
            return self.charge(amount.into());
        }
        self.charge(fitting_amount.into());
        let window_end = self.get_refund_deadline(self.time);
        self.excess = Some(Excess {
            amount: self.get_excess_amount() + (amount - fitting_amount).into(),
            rate: self.rule.get_rate(),
            expires_at: self
                .excess
                .map_or(window_end, |earlier| earlier.expires_at.max(window_end)),
        });
    }

    /// Returns the tokens in use, with any debt and excess.
    pub fn get_used(&self) -> u64 {
        (self.level + self.get_excess_amount()).ceil() as u64
    }

    /// Returns this state under `rule`.
    pub fn convert(&self, rule: RateRule) -> Self {
        let old_size = Fraction::from(self.rule.size);
        let new_size = Fraction::from(rule.size);
        let level = self.level;
        let excess_amount = self.get_excess_amount();
        let restored = excess_amount.min(new_size.saturating_sub(old_size));
        let is_aligned = (rule.algorithm, rule.period) == (self.rule.algorithm, self.rule.period);
        if self.is_sliding() && is_aligned && restored == Fraction::ZERO {
            return Self {
                rule,
                ..self.clone()
            };
        }
        let debt = level.saturating_sub(old_size);
        let capped = (level - debt + restored).min(new_size) + debt;
        let kept = match rule.algorithm {
            Algorithm::SlidingWindow { .. } if is_aligned => level + restored,
            Algorithm::SlidingWindow { .. } => (level + restored).min(new_size),
            Algorithm::LeakyBucket => {
                capped.max(level.min(level * rule.get_rate() / self.rule.get_rate()))
            }
            _ => capped,
        };

        let mut converted = Self {
            excess: self.excess,
            ..Self::new(rule, self.time)
        };
        converted.charge(kept);
        if kept < level {
            let mut excess = Excess {
                amount: excess_amount + level - kept,
                rate: self.rule.get_rate(),
                expires_at: self.get_time_of_level(Fraction::ZERO),
            };
            if let Some(earlier) = self.excess {
                excess.rate = excess.rate.min(earlier.rate);
                excess.expires_at = excess.expires_at.max(earlier.expires_at);
            }
            converted.excess = Some(excess);
        } else {
            converted.reduce_excess(kept - level);
        }
        converted
    }

    fn get_excess_amount(&self) -> Fraction {
        self.excess.map_or(Fraction::ZERO, |excess| excess.amount)
    }

    /// Lowers the excess by up to `amount`, and returns the remainder of `amount`.
    fn reduce_excess(&mut self, amount: Fraction) -> Fraction {
        let remainder = amount.saturating_sub(self.get_excess_amount());
        if let Some(excess) = &mut self.excess {
            excess.amount = excess.amount.saturating_sub(amount);
        }
        self.excess
            .take_if(|excess| excess.amount == Fraction::ZERO);
        remainder
    }

    /// Lowers the level by up to `amount`, in a sliding window only that of `slice_index`. Returns
    /// the remainder of `amount`.
    fn reduce_level(&mut self, amount: Fraction, slice_index: i128) -> Fraction {
        let level_before = self.level;
        if !self.is_sliding() {
            self.level = self.level.saturating_sub(amount);
        } else if let Some(count) = self.slices.get_mut(&slice_index) {
            *count = count.saturating_sub(amount);
            self.sum_slices();
        }
        amount - (level_before - self.level)
    }

    /// Refunds up to `amount`, from the excess first. A sliding window refunds only the last slice
    /// that was charged.
    pub fn refund(&mut self, amount: Fraction) {
        let remainder = self.reduce_excess(amount);
        let last_slice_index = self.slices.keys().last().copied().unwrap_or(0);
        self.reduce_level(remainder, last_slice_index);
    }

    /// Refunds `amount` of a reservation that was charged at `reserved_at`. `had_excess` is whether
    /// the counter had an excess then.
    pub fn settle(&mut self, mut amount: Fraction, reserved_at: i128, had_excess: bool) {
        if !had_excess {
            amount = self.reduce_excess(amount);
        }
        amount = self.reduce_level(amount, self.rule.get_slice_index(reserved_at));
        self.reduce_excess(amount);
    }

    /// Returns when a reservation that was charged at `reserved_at` stops being refundable.
    pub fn get_refund_deadline(&self, reserved_at: i128) -> i128 {
        if self.rule.algorithm.is_bucket() {
            reserved_at + self.rule.get_refill_duration()
        } else {
            self.rule
                .get_slice_expiry(self.rule.get_slice_index(reserved_at))
        }
    }
}
