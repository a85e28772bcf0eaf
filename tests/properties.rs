//! Seeded random rules and traffic, against the exact reference.

mod support;

use std::time::Duration;

use fastrand::Rng;
use limitry::{KeyedLimiter, Limiter, ManualClock, Verdict};
use support::cases::{Case, NANOS_PER_YEAR, generate_case, generate_log_uniform};
use support::reference::{Reference, ReferenceDecision};
use support::summarize_decision;

/// Asserts that `actual` matches the decision of `reference` on `cost` at `now`. A bucket may be up
/// to a nanosecond ahead of the reference. If only that explains an admission, the reference is
/// charged `cost` too.
fn assert_matches_reference(
    reference: &mut Reference,
    now: u128,
    cost: u64,
    actual: ReferenceDecision,
    get_context: &dyn Fn() -> String,
) {
    let before = reference.clone();
    let expected = reference.check(now, cost);
    if actual == expected {
        return;
    }
    assert!(
        matches!(reference, Reference::Bucket(_)),
        "{}: {actual:?}, not {expected:?}",
        get_context()
    );
    let one_nanosecond_later = before.clone().check(now + 1, cost);
    let is_admission =
        |decision: ReferenceDecision| matches!(decision.0, Verdict::Allow | Verdict::Delay);
    if is_admission(actual) && !is_admission(expected) {
        assert!(
            is_admission(one_nanosecond_later),
            "{}: {actual:?}, not {expected:?}",
            get_context()
        );
        let Reference::Bucket(bucket) = reference else {
            unreachable!()
        };
        bucket.level += u128::from(cost) * bucket.period;
        return;
    }
    let max_remaining = if is_admission(one_nanosecond_later) && !is_admission(expected) {
        one_nanosecond_later.1 + cost
    } else {
        one_nanosecond_later.1
    };
    let is_close = is_admission(actual) == is_admission(expected)
        && (expected.1..=max_remaining).contains(&actual.1)
        && expected.2.abs_diff(actual.2) <= 1;
    assert!(is_close, "{}: {actual:?}, not {expected:?}", get_context());
}

#[test]
fn decisions_match_the_reference() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let Case {
            rule,
            reference,
            size,
            refill_nanos,
        } = generate_case(rng);
        let clock = ManualClock::new();
        clock.set(Duration::from_nanos(
            rng.u64(..60 * NANOS_PER_YEAR) * rng.u64(0..2),
        ));
        let single = Limiter::with_clock(rule, &clock);
        let keyed = KeyedLimiter::with_clock(rule, &clock);
        let mut references = vec![reference; 4];
        let mut last_wait = 0_u64;
        for step in 0..300 {
            let pause_nanos = match rng.u8(..40) {
                0..15 => 0,
                15..20 => last_wait,
                20..25 => last_wait.saturating_sub(1),
                25..39 => generate_log_uniform(rng, 1, refill_nanos),
                _ => generate_log_uniform(rng, 1, NANOS_PER_YEAR),
            };
            clock.advance(Duration::from_nanos(pause_nanos.min(NANOS_PER_YEAR)));
            let cost = [
                1,
                1,
                0,
                size,
                size + 1,
                generate_log_uniform(rng, 1, size),
                rng.u64(..=size),
            ][rng.usize(..7)];
            let key = rng.usize(..references.len());
            let (verdict, remaining, wait) = summarize_decision(if key == 0 {
                single.check_n(cost)
            } else {
                keyed.check_n(key as u64, cost)
            });
            let get_context = || format!("seed {seed}, step {step}, {rule}, cost {cost}");
            assert_matches_reference(
                &mut references[key],
                clock.now().as_nanos(),
                cost,
                (verdict, remaining, wait.as_nanos()),
                &get_context,
            );
            last_wait = wait.as_nanos() as u64;
        }
    }
}

#[test]
fn a_retry_is_admitted_after_the_retry_time_and_no_sooner() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let Case { rule, size, .. } = generate_case(rng);
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(rule, &clock);
        for _ in 0..30 {
            let cost = rng.u64(1..=size);
            let Some(wait) = limiter.check_n(cost).retry_after() else {
                continue;
            };
            if clock.now() + wait > Duration::from_nanos(NANOS_PER_YEAR / 2) {
                // The limiter may renew its meter during this wait, which can round by a
                // nanosecond.
                break;
            }
            clock.advance(wait - Duration::from_nanos(1));
            assert_eq!(
                limiter.check_n(cost).retry_after(),
                Some(Duration::from_nanos(1)),
                "seed {seed}, {rule}"
            );
            clock.advance(Duration::from_nanos(1));
            assert!(limiter.check_n(cost).is_allowed(), "seed {seed}, {rule}");
        }
    }
}

#[test]
fn key_reclamation_changes_no_decision() {
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let Case {
            rule,
            reference,
            size,
            refill_nanos,
        } = generate_case(rng);
        let clock = ManualClock::new();
        let limiter = KeyedLimiter::with_clock(rule, &clock);
        let mut references = vec![reference; 20_000];
        for phase in 0..10 {
            let key_count = generate_log_uniform(rng, 1, references.len() as u64);
            for _ in 0..5000 {
                clock.advance(Duration::from_nanos(rng.u64(..=refill_nanos / 2000)));
                let key = rng.u64(..key_count);
                let cost = rng.u64(1..=size);
                let (verdict, remaining, wait) =
                    summarize_decision(limiter.check_n(key.to_string(), cost));
                let get_context = || format!("seed {seed}, phase {phase}, {rule}, key {key}");
                assert_matches_reference(
                    &mut references[key as usize],
                    clock.now().as_nanos(),
                    cost,
                    (verdict, remaining, wait.as_nanos()),
                    &get_context,
                );
            }
            clock.advance(Duration::from_secs(rng.u64(..3)));
        }
    }
}

#[test]
fn a_rule_round_trips_through_its_text() {
    for seed in 0..3000 {
        let rule = generate_case(&mut Rng::with_seed(seed)).rule;
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
}
