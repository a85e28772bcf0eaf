//! A settlement returns the unused tokens in full, unless the key was reset or its tokens have
//! stopped counting.

mod support;

use std::collections::VecDeque;
use std::time::Duration;

use limitry::{KeyedLimiter, ManualClock, Rule};
use support::{ALGORITHMS, create_keyed, create_single, secs};

fn create_limiter(rules: &str) -> (KeyedLimiter, ManualClock) {
    let clock = ManualClock::new();
    (
        KeyedLimiter::with_rules(&Rule::parse_list(rules).unwrap(), Some(&clock)).unwrap(),
        clock,
    )
}

#[test]
fn a_busy_bucket_is_refunded_its_unused_tokens() {
    const STEPS_PER_MINUTE: u64 = 600;
    const STEPS_PER_CALL: u64 = 50;
    let (limiter, clock) = create_single("token-bucket 60000/min");
    let mut open_reservations = VecDeque::new();
    let mut real_cost = 0;
    for step in 0..11 * STEPS_PER_MINUTE {
        while let Some((_, reservation)) =
            open_reservations.pop_front_if(|(started_at, _)| *started_at + STEPS_PER_CALL <= step)
        {
            limiter.settle(reservation, 200);
            // The first minute has the initial burst too.
            real_cost += if step >= STEPS_PER_MINUTE { 200 } else { 0 };
        }
        while limiter.peek_n(2000).is_allowed() {
            open_reservations.push_back((step, limiter.reserve(2000, Duration::ZERO)));
        }
        clock.advance(secs(0.1));
    }
    let cost_per_minute = real_cost / 10;
    assert!(
        (58_000..=62_000).contains(&cost_per_minute),
        "{cost_per_minute}"
    );
}

#[test]
fn resets_of_other_keys_void_no_settlement() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 10000/day"));
        let reservations: Vec<_> = (0..10_000_u64)
            .map(|key| limiter.reserve(key, 8000, Duration::ZERO))
            .collect();
        for key in 10_000..10_100_u64 {
            assert!(limiter.check(key).is_allowed());
            limiter.reset(key);
        }
        for (key, reservation) in (0_u64..).zip(reservations) {
            limiter.settle(reservation, 1000);
            assert_eq!(
                limiter.peek(key).remaining(),
                9000,
                "{algorithm}, key {key}"
            );
        }
    }
}

#[test]
fn a_change_of_count_voids_no_settlement() {
    for algorithm in ALGORITHMS {
        for (count, actual_cost) in [(20_000, 1000), (20_000, 0), (5000, 1000), (5000, 0)] {
            let (limiter, _) = create_keyed(&format!("{algorithm} 10000/day"));
            let reservation = limiter.reserve("key", 8000, Duration::ZERO);
            limiter
                .set_rule(format!("{algorithm} {count}/day").parse().unwrap())
                .unwrap();
            limiter.settle(reservation, actual_cost);
            let remaining = limiter.peek("key").remaining();
            assert_eq!(remaining, count - actual_cost, "{algorithm} {count}/day");
        }
    }
}

#[test]
fn a_settlement_returns_to_every_rule_after_ten_idle_minutes() {
    let (limiter, clock) =
        create_limiter("token-bucket 9000/s; sliding-window 10000/h; fixed-window 10000/day");
    let reservation = limiter.reserve("key", 8000, Duration::ZERO);
    for _ in 0..600 {
        clock.advance(secs(1.0));
        assert!(limiter.check("other").is_allowed());
    }
    limiter.settle(reservation, 1000);
    assert_eq!(limiter.peek("key").remaining(), 9000);
}

#[test]
fn a_change_of_period_voids_a_settlement() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_keyed(&format!("{algorithm} 10/s"));
        let reservation = limiter.reserve("key", 8, Duration::ZERO);
        clock.advance(secs(5.0));
        assert!(limiter.check_n("key", 10).is_allowed());
        limiter
            .set_rule(format!("{algorithm} 10/day").parse().unwrap())
            .unwrap();
        limiter.cancel(reservation);
        assert_eq!(limiter.peek("key").remaining(), 0, "{algorithm}");
    }
}

#[test]
fn waiters_can_cancel_after_a_buckets_period_has_changed() {
    let (limiter, _) = create_single("token-bucket 1/s burst 1");
    assert!(limiter.check().is_allowed());
    let waiters = [(); 10].map(|()| limiter.reserve(1, Duration::MAX));
    limiter
        .set_rule("token-bucket 60/min burst 1".parse().unwrap())
        .unwrap();
    for waiter in waiters {
        limiter.cancel(waiter);
    }
    assert_eq!(limiter.peek().retry_after(), Some(secs(1.0)));
}

#[test]
fn a_cancel_after_a_reset_creates_no_tokens() {
    for algorithm in ALGORITHMS {
        for resets_all in [false, true] {
            let (limiter, _) = create_keyed(&format!("{algorithm} 10000/day"));
            let reservation = limiter.reserve("key", 8000, Duration::ZERO);
            if resets_all {
                limiter.reset_all()
            } else {
                limiter.reset("key")
            }
            assert!(limiter.check_n("key", 10_000).is_allowed());
            limiter.cancel(reservation);
            assert_eq!(
                limiter.peek("key").remaining(),
                0,
                "{algorithm}, {resets_all}"
            );
        }
    }
}

#[test]
fn a_reservation_is_charged_once_under_several_rules() {
    let (limiter, clock) = create_limiter("token-bucket 1000/s; fixed-window 10000/day");
    assert!(limiter.check_n("key", 1000).is_allowed());
    let mut reservations = [800, 700].map(|cost| limiter.reserve("key", cost, Duration::MAX));
    for _ in 0..4 {
        clock.advance(secs(0.5));
        let _ = limiter.peek("key");
        for reservation in &mut reservations {
            limiter.poll(reservation);
        }
    }
    let [first, second] = reservations;
    assert!(first.decision().is_allowed() && second.decision().is_allowed());
    limiter.settle(first, 800);
    let rules = Rule::parse_list("token-bucket 100000/s; fixed-window 10000/day").unwrap();
    limiter.set_rules(&rules).unwrap();
    assert_eq!(limiter.peek("key").remaining(), 10_000 - 2500);
}
