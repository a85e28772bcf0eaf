//! Random rules, each with its exact reference.

use std::time::Duration;

use fastrand::Rng;
use limitry::Rule;

use super::reference::{Bucket, Reference, Window};

const NANOS_PER_MILLISECOND: u64 = 1_000_000;
pub const NANOS_PER_YEAR: u64 = 365 * 86_400_000 * NANOS_PER_MILLISECOND;

/// Returns a random number from `min` to `max`, distributed evenly over the orders of generate_log_uniform.
/// About half of the results have one significant digit.
pub fn generate_log_uniform(rng: &mut Rng, min: u64, max: u64) -> u64 {
    let power = 10_u64.pow(rng.u32(min.ilog10()..=max.ilog10()));
    let number = if rng.bool() {
        power * rng.u64(1..10)
    } else {
        rng.u64(power..power * 10)
    };
    number.clamp(min, max)
}

/// A rule and its reference model.
pub struct Case {
    pub rule: Rule,
    pub reference: Reference,
    pub size: u64,
    /// The approximate nanoseconds in which a key refills from empty to full.
    pub refill_nanos: u64,
}

pub fn generate_case(rng: &mut Rng) -> Case {
    let period = generate_log_uniform(rng, NANOS_PER_MILLISECOND, NANOS_PER_YEAR);
    let max_count = if rng.bool() { 20 } else { 1_000_000_000 };
    let count = generate_log_uniform(rng, 1, max_count);
    let duration = Duration::from_nanos(period);
    let window = Window {
        limit: count,
        period: period.into(),
        slices: 1,
        span: 1,
        ..Window::default()
    };
    let (rule, reference) = match rng.u8(..4) {
        0 => {
            let minutes = rng.i32(-1439..=1439);
            let offset = i128::from(minutes) * 60_000_000_000;
            (
                Rule::fixed_window(count, duration)
                    .and_then(|rule| rule.with_offset_minutes(minutes)),
                Window { offset, ..window },
            )
        }
        1 => {
            let slices = generate_log_uniform(rng, 1, 120);
            let window = Window {
                slices: slices.into(),
                span: i128::from(slices) + 1,
                ..window
            };
            (
                Rule::sliding_window(count, duration).and_then(|rule| rule.with_slices(slices)),
                window,
            )
        }
        kind => return generate_bucket_case(rng, count, period, kind == 2),
    };
    Case {
        rule: rule.unwrap(),
        reference: Reference::Window(reference),
        size: count,
        refill_nanos: period,
    }
}

fn generate_bucket_case(rng: &mut Rng, count: u64, period: u64, is_paced: bool) -> Case {
    let count = if !is_paced && rng.u8(..20) == 0 {
        0
    } else {
        count
    };
    let size = generate_log_uniform(rng, 1, count.max(1) * 8);
    let duration = Duration::from_nanos(period);
    let rule = if is_paced {
        Rule::leaky_bucket(count, duration).and_then(|rule| rule.with_queue(size))
    } else {
        Rule::token_bucket(count, duration).and_then(|rule| rule.with_burst(size))
    };
    let bucket = Bucket {
        count: count.into(),
        period: period.into(),
        size: size.into(),
        is_paced,
        ..Bucket::default()
    };
    let refill_nanos = (bucket.size * bucket.period / bucket.count.max(1)) as u64;
    Case {
        rule: rule.unwrap(),
        reference: Reference::Bucket(bucket),
        size,
        refill_nanos: refill_nanos.max(1),
    }
}
