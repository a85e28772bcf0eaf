//! The tokens that a key has in use beyond the size of its rule, after a conversion to a smaller
//! rule.
//!
//! The conversion caps the key's value, so that the key waits no longer than one that consumed
//! exactly the smaller rule's size. The remainder is the key's *excess*, which denies no request,
//! and counts again under a larger rule.
//!
//! A window whose debt expires keeps an overrun as excess too.
//!
//! **Invariant.** Value and excess together decrease no faster than one of the key's earlier rules
//! would have refilled them. So a bucket's excess decreases only by the part of the earlier rate
//! that the value is not using. A window's excess expires with the earlier window.

use super::meter::{Meter, MeterKind};

/// An excess of fewer tokens than this is floating-point error.
const MIN_TOKENS: f64 = 1e-9;

/// The tokens that a conversion to a smaller rule has capped, and how they decay.
#[derive(Clone, Copy, Default)]
pub(super) struct Excess {
    /// The size of the excess at the time of the state that holds it.
    pub(super) tokens: f64,
    /// For a bucket, the bits of the earlier rule's nanoseconds per token. For a window, the time
    /// at which the excess expires. In both cases, a higher number is stricter.
    pub(super) decay: u64,
}

impl Excess {
    pub(super) fn is_empty(self) -> bool {
        self.tokens == 0.0
    }

    /// Returns this excess with its size set to `tokens`, or an empty excess if `tokens` is below
    /// [`MIN_TOKENS`].
    pub(super) fn with_tokens(self, tokens: f64) -> Self {
        if tokens >= MIN_TOKENS {
            Self { tokens, ..self }
        } else {
            Self::default()
        }
    }

    /// Adds the `capped` tokens of a conversion from `old_meter`, under which they would have been
    /// in use until `empty_time`. `capped` is negative if the conversion moved tokens from the excess
    /// to the value.
    pub(super) fn add_capped(self, capped: f64, old_meter: &Meter, empty_time: u64) -> Self {
        let decay = match old_meter.get_rate() {
            _ if capped < MIN_TOKENS => 0,
            Some(rate) => rate.recip().to_bits(),
            None => empty_time,
        };
        Self {
            decay: self.decay.max(decay),
            ..self
        }
        .with_tokens(self.tokens + capped)
    }

    /// Returns a bucket's earlier rate, in tokens per nanosecond.
    fn get_rate(self) -> f64 {
        f64::from_bits(self.decay).recip()
    }

    /// Returns the tokens by which this excess decreases from the creation of `meter` until `now`,
    /// if the key is never idle.
    fn get_decay_while_busy(self, meter: &Meter, now: u64) -> f64 {
        let age = now.saturating_sub(meter.created_at()) as f64;
        meter
            .get_rate()
            .map_or(0.0, |rate| (self.get_rate() - rate).max(0.0) * age)
    }

    /// Returns the token count to store at `now`. A record has no timestamp, so the count is as of
    /// the creation of `meter`.
    pub(super) fn to_stored_tokens(self, meter: &Meter, now: u64) -> f64 {
        self.tokens + self.get_decay_while_busy(meter, now)
    }

    /// Returns what remains at `now` of this stored excess, for a key at `value` under `meter`.
    pub(super) fn advance_stored(self, meter: &Meter, value: u64, now: u64) -> Self {
        let decayed = match (&meter.kind, meter.get_rate()) {
            (MeterKind::Level(level), Some(rate)) => {
                let idle_tokens = level.get_tokens_since_idle(&meter.timeline, value, now);
                self.get_decay_while_busy(meter, now)
                    + idle_tokens * (self.get_rate() / rate).min(1.0)
            }
            _ if now < self.decay => 0.0,
            _ => self.tokens,
        };
        self.with_tokens(self.tokens - decayed)
    }

    /// Returns a time by which this excess has decayed to zero, for a key whose value under `meter`
    /// is idle from `idle_at` on.
    pub(super) fn get_expiry_time(self, meter: &Meter, idle_at: u64) -> u64 {
        if self.is_empty() {
            return 0;
        }
        match meter.get_rate() {
            // The cast saturates.
            Some(_) => idle_at.saturating_add((self.tokens / self.get_rate()).ceil() as u64),
            None => self.decay,
        }
    }
}
