//! Regression tests for bugs that are common in rate limiters, each with the expected value.

mod support;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use limitry::Verdict::{Allow, Delay, Deny, Never};
use limitry::{KeyedLimiter, Limiter};
use support::{ALGORITHMS, count_admitted, create_keyed, create_single, secs, summarize_decision};

const SECONDS_PER_DAY: f64 = 86_400.0;

#[test]
fn the_interval_is_not_rounded() {
    for (rule, burst, elapsed_seconds, available) in [
        (
            "token-bucket 300000000/s burst 1000000000",
            1_000_000_000,
            1.0,
            300_000_000,
        ),
        (
            "token-bucket 4000000000/s",
            4_000_000_000,
            0.5,
            2_000_000_000,
        ),
        (
            "token-bucket 9999999967/s burst 1000000000000000",
            1_000_000_000_000_000,
            1000.0,
            9_999_999_967_000,
        ),
        (
            "token-bucket 1/365days burst 3",
            3,
            730.0 * SECONDS_PER_DAY,
            2,
        ),
    ] {
        let (limiter, clock) = create_single(rule);
        assert_eq!(
            summarize_decision(limiter.check_n(burst)),
            (Allow, 0, secs(0.0))
        );
        clock.set(secs(elapsed_seconds));
        assert_eq!(limiter.check_n(0).remaining(), available, "{rule}");
    }
}

#[test]
fn a_bucket_with_rate_zero_never_refills() {
    let (limiter, clock) = create_keyed("token-bucket 0/s burst 2");
    assert_eq!(count_admitted(3, || limiter.check("key")), 2);
    for _ in 0..6 {
        clock.advance(secs(36_500.0 * SECONDS_PER_DAY));
        assert_eq!(count_admitted(100, || limiter.check("key")), 0);
    }
    assert_eq!(
        summarize_decision(limiter.check("key")),
        (Never, 0, secs(0.0))
    );
}

#[test]
fn a_cost_above_the_limit_is_never_admitted_and_consumes_nothing() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 5/s"));
        for cost in [6, 1 << 34, 1 << 63, u64::MAX] {
            assert_eq!(
                summarize_decision(limiter.check_n("key", cost)),
                (Never, 5, secs(0.0)),
                "{algorithm}"
            );
        }
        assert_eq!(
            summarize_decision(limiter.check_n("key", 0)),
            (Allow, 5, secs(0.0))
        );
        assert_eq!(limiter.key_count(), 0);
    }
}

#[test]
fn a_limit_of_zero_denies_every_call() {
    for rule in [
        "token-bucket 5/s burst empty",
        "leaky-bucket 5/s queue empty",
        "fixed-window 0/s",
        "sliding-window 0/s",
    ] {
        assert_eq!(
            summarize_decision(create_single(rule).0.check()),
            (Never, 0, secs(0.0)),
            "{rule}"
        );
    }
}

#[test]
fn an_idle_bucket_does_not_refill_past_its_burst() {
    let (limiter, clock) = create_single("token-bucket 1/s burst 3");
    assert_eq!(count_admitted(5, || limiter.check()), 3);
    clock.set(secs(60.0));
    assert_eq!(count_admitted(5, || limiter.check()), 3);
}

#[test]
fn a_leaky_bucket_spaces_callers_after_idling() {
    let (limiter, clock) = create_single("leaky-bucket 10/s queue 6");
    assert!(limiter.check().is_allowed());
    clock.set(secs(20.0));
    assert_eq!(summarize_decision(limiter.check()), (Allow, 5, secs(0.0)));
    for queue_index in 1..6 {
        assert_eq!(
            summarize_decision(limiter.check()),
            (Delay, 5 - queue_index, secs(0.1 * queue_index as f64))
        );
    }
    assert_eq!(summarize_decision(limiter.check()), (Deny, 0, secs(0.1)));
}

#[test]
fn the_balance_does_not_depend_on_the_clocks_origin() {
    for first_use in [
        0.0,
        60.0,
        400.0 * SECONDS_PER_DAY,
        150_000.0 * SECONDS_PER_DAY,
    ] {
        let (limiter, clock) = create_single("token-bucket 1/day burst 2");
        clock.set(secs(first_use));
        assert_eq!(count_admitted(3, || limiter.check()), 2);
    }
}

#[test]
fn a_sliding_window_has_no_double_burst() {
    let (limiter, clock) = create_single("sliding-window 1000/s");
    let admitted = [0.99, 1.01].map(|time| {
        clock.set(secs(time));
        count_admitted(1000, || limiter.check())
    });
    assert_eq!(admitted, [1000, 0]);
}

#[test]
fn a_day_ends_at_local_midnight() {
    for (offset, remaining_hours) in [("+00:00", 24.0), ("+08:00", 16.0), ("-05:30", 5.5)] {
        let (limiter, clock) = create_single(&format!("fixed-window 1/day offset {offset}"));
        for day in [0.0, 20_000.0] {
            clock.set(secs(day * SECONDS_PER_DAY));
            assert!(limiter.check().is_allowed());
            assert_eq!(
                summarize_decision(limiter.check()),
                (Deny, 0, secs(remaining_hours * 3600.0))
            );
        }
    }
}

#[test]
fn a_stale_timestamp_adds_no_tokens() {
    let (limiter, clock) = create_single("token-bucket 1/s burst 10");
    clock.set(secs(100.0));
    assert!(limiter.check_n(5).is_allowed());
    let mut timestamps = [90.0, 100.0].into_iter().cycle();
    let admitted_count = count_admitted(100, || {
        clock.set(secs(timestamps.next().unwrap()));
        limiter.check()
    });
    assert_eq!(admitted_count, 5);
}

#[test]
fn usage_is_preserved_when_a_meters_span_ends() {
    // `span_millis` is how long the rule's first meter lasts before keys are converted to a new
    // one.
    for (rule, span_millis) in [
        ("token-bucket 1000000000/ms burst 5000000000", 576_460_752),
        ("fixed-window 5000000000/5ms", 576_460_750),
        ("sliding-window 1000000000/5ms slices 5", 8_388_350),
    ] {
        let (limiter, clock) = create_keyed(rule);
        let (reference, reference_clock) = create_keyed(rule);
        clock.set(Duration::from_millis(span_millis / 5 * 5 - 10));
        for step in 0..100 {
            for key in 0..50_u64 {
                let cost = 20_000_000 * key;
                assert_eq!(
                    limiter.check_n(key, cost),
                    reference.check_n(key, cost),
                    "{rule}, step {step}"
                );
            }
            clock.advance(Duration::from_micros(300));
            reference_clock.advance(Duration::from_micros(300));
        }
    }
}

#[test]
fn rules_at_the_range_limits_are_enforced() {
    for rule in [
        "token-bucket 1/3660days burst 1000000000000000",
        "token-bucket 31/3660days burst 1",
        "token-bucket 1000/ns burst 1000000000000000",
        "leaky-bucket 1/3660days queue 1000000000000000",
        "leaky-bucket 1000000000000000/3660days",
        "fixed-window 1000000000000000/1000s",
        "fixed-window 1/3660days offset -23:59",
        "sliding-window 1000000000/3660days slices 120",
        "sliding-window 1000000000/ms slices 120",
    ] {
        let (limiter, clock) = create_single(rule);
        let size = limiter.check_n(0).remaining();
        assert_eq!(
            summarize_decision(limiter.check_n(size)),
            (Allow, 0, secs(0.0)),
            "{rule}"
        );
        for time in [
            Duration::ZERO,
            secs(20_000.0 * SECONDS_PER_DAY),
            Duration::MAX,
        ] {
            clock.set(time);
            assert!(
                limiter.check_n(limiter.check_n(0).remaining()).is_allowed(),
                "{rule}"
            );
            assert_eq!(
                [1, size].map(|cost| limiter.check_n(cost).verdict()),
                [Deny; 2],
                "{rule}"
            );
        }
    }
}

#[test]
fn text_and_bytes_are_one_key_and_other_kinds_are_not() {
    let (limiter, _) = create_keyed("token-bucket 1/h");
    let address = Ipv4Addr::new(0, 0, 0, 1);
    let long_key = "k".repeat(100_000);
    let distinct_keys = [
        limiter.check("1"),
        limiter.check(1),
        limiter.check(address),
        limiter.check(""),
        limiter.check(&long_key),
        limiter.check(1_u64.to_le_bytes()),
        limiter.check(address.to_ipv6_mapped().octets()),
        limiter.check(&long_key[1..]),
    ];
    assert!(distinct_keys.iter().all(|decision| decision.is_allowed()));
    let repeated_keys = [
        limiter.check(b"1"),
        limiter.check(String::from("1")),
        limiter.check(vec![b'1']),
        limiter.check(1),
        limiter.check(IpAddr::V6(address.to_ipv6_mapped())),
        limiter.check([]),
        limiter.check(long_key.as_bytes()),
    ];
    assert!(repeated_keys.iter().all(|decision| !decision.is_allowed()));
}

#[test]
fn a_retry_on_the_real_clock_is_admitted() {
    for algorithm in ALGORITHMS {
        let limiter = Limiter::new(format!("{algorithm} 1/2ms").parse().unwrap());
        for _ in 0..20 {
            let wait = std::iter::repeat_with(|| limiter.check())
                .find_map(|decision| decision.retry_after())
                .unwrap();
            let start = std::time::Instant::now();
            while start.elapsed() < wait {}
            assert!(limiter.check().is_allowed(), "{algorithm}");
        }
    }
}

#[test]
fn limiters_are_send_and_sync() {
    fn assert_send_and_sync<T: Send + Sync + 'static>(_: &T) {}
    let limiter = KeyedLimiter::new("token-bucket 5/1m".parse().unwrap());
    assert_send_and_sync(&limiter);
    assert_send_and_sync(&Limiter::new(limiter.rule()));
    assert_eq!(
        format!("{limiter:?}"),
        "KeyedLimiter { rules: [Rule(token-bucket 5/min)], keys: 0 }"
    );
}
