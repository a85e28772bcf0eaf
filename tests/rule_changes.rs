//! `set_rule` preserves each key's usage.

mod support;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use limitry::Verdict::{Allow, Deny};
use limitry::{KeyedLimiter, Rule};
use support::{
    ALGORITHMS, count_admitted, create_keyed, create_single, secs, sum_over_threads,
    summarize_decision,
};

fn parse_rule(text: &str) -> Rule {
    text.parse().unwrap()
}

#[test]
fn a_higher_limit_grants_the_difference_and_a_lower_one_caps() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_keyed(&format!("{algorithm} 10/10s"));
        assert!(limiter.check_n("key", 8).is_allowed());
        for (parameters, remaining) in [
            ("10/10s", 2),
            ("20/10s", 12),
            ("1000000000/s", 999_999_992),
            ("20/day", 12),
            ("4/day", 0),
        ] {
            limiter
                .set_rule(parse_rule(&format!("{algorithm} {parameters}")))
                .unwrap();
            assert_eq!(
                limiter.peek("key").remaining(),
                remaining,
                "{algorithm} {parameters}"
            );
        }
        assert_eq!(limiter.peek("other").remaining(), 4);
        // A leaky bucket's eight tokens are still queued, and keep their scheduled times.
        clock.advance(secs(
            86_400.0
                * if algorithm == "leaky-bucket" {
                    1.6
                } else {
                    1.1
                },
        ));
        assert_eq!(count_admitted(9, || limiter.check("key")), 4, "{algorithm}");
    }
}

#[test]
fn a_mistaken_rule_and_its_rollback_refill_no_key() {
    for algorithm in ALGORITHMS {
        for mistaken in ["10/day", "10/h", "10/s"] {
            let (limiter, clock) = create_keyed(&format!("{algorithm} 1000/day"));
            assert!(limiter.check_n("exhausted", 1000).is_allowed());
            assert!(limiter.check("lightly used").is_allowed());
            for (parameters, remaining) in [
                (mistaken, [0, 9]),
                ("500/day", [0, 499]),
                ("1000/day", [0, 999]),
            ] {
                limiter
                    .set_rule(parse_rule(&format!("{algorithm} {parameters}")))
                    .unwrap();
                let actual = ["exhausted", "lightly used"].map(|key| limiter.peek(key).remaining());
                assert_eq!(actual, remaining, "{algorithm} {parameters}");
            }
            // The key becomes idle under the mistaken rule, and the table is swept and rebuilt.
            limiter
                .set_rule(parse_rule(&format!("{algorithm} {mistaken}")))
                .unwrap();
            for key in 0..20_000 {
                clock.advance(secs(0.36));
                assert!(limiter.check(key).is_allowed());
            }
            limiter
                .set_rule(parse_rule(&format!("{algorithm} 1000/day")))
                .unwrap();
            let max_remaining = if algorithm.ends_with("bucket") {
                1000 * 2 / 24 + 10
            } else {
                10
            };
            assert!(
                limiter.peek("exhausted").remaining() <= max_remaining,
                "{algorithm} {mistaken}"
            );
        }
    }
}

#[test]
fn excess_is_cleared_by_a_reset_or_when_the_key_is_idle() {
    for (algorithm, high, low) in ALGORITHMS
        .map(|algorithm| (algorithm, "100/10s", "10/5s"))
        .into_iter()
        .chain([("token-bucket", "10/s burst 100", "10/s burst 10")])
    {
        let (limiter, clock) = create_keyed(&format!("{algorithm} {high}"));
        let lower_and_restore_rule = |while_lowered: &dyn Fn()| {
            limiter.reset_all();
            assert!((0..20_000).all(|key| limiter.check_n(key, 100).is_allowed()));
            limiter
                .set_rule(parse_rule(&format!("{algorithm} {low}")))
                .unwrap();
            while_lowered();
            limiter
                .set_rule(parse_rule(&format!("{algorithm} {high}")))
                .unwrap();
            limiter.peek(0).remaining()
        };
        assert_eq!(
            lower_and_restore_rule(&|| limiter.reset(0)),
            100,
            "{algorithm} {low}"
        );
        let wait_until_idle = || {
            clock.advance(secs(60.0));
            for _ in 0..200_000 {
                clock.advance(secs(0.001));
                let _ = limiter.peek("other");
            }
            assert!(limiter.key_count() == 0 && limiter.check(0).is_allowed());
            assert!(
                limiter.memory_bytes() < 600_000,
                "{}",
                limiter.memory_bytes()
            );
        };
        assert_eq!(
            lower_and_restore_rule(&wait_until_idle),
            99,
            "{algorithm} {low}"
        );
    }
}

#[test]
fn lowering_a_billion_per_second_to_one_per_day_denies_for_about_a_day() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_single(&format!("{algorithm} 1000000000/s"));
        assert!(limiter.check_n(1_000_000_000).is_allowed());
        limiter
            .set_rule(parse_rule(&format!("{algorithm} 1/day")))
            .unwrap();
        let wait = limiter.check().retry_after().unwrap();
        assert!(
            (secs(86_400.0)..=secs(95_040.0)).contains(&wait),
            "{algorithm}: {wait:?}"
        );
        clock.advance(wait);
        assert_eq!(count_admitted(9, || limiter.check()), 1);
    }
}

#[test]
fn raising_the_rate_denies_no_key() {
    for (algorithm, option) in [("token-bucket", "burst"), ("leaky-bucket", "queue")] {
        let (limiter, _) = create_keyed(&format!("{algorithm} 1/s {option} 10"));
        assert!(limiter.check_n("key", 3).is_allowed());
        limiter
            .set_rule(parse_rule(&format!("{algorithm} 100/s {option} 10")))
            .unwrap();
        let decision = limiter.check("key");
        assert!(decision.is_allowed() && decision.remaining() == 6);
    }
}

#[test]
fn a_rule_change_keeps_reserved_times() {
    for (old, new, expected_delay_seconds) in [
        (
            "token-bucket 1/s burst 1",
            "token-bucket 1/s burst 1",
            100.0,
        ),
        (
            "token-bucket 1/s burst 1",
            "token-bucket 1/s burst 2",
            100.0,
        ),
        (
            "token-bucket 1/s burst 1",
            "token-bucket 1/s burst 500",
            100.0,
        ),
        (
            "leaky-bucket 1/s queue 100",
            "leaky-bucket 2/s queue 100",
            100.0,
        ),
        (
            "token-bucket 1/s burst 1",
            "token-bucket 100/s burst 1",
            99.01,
        ),
        (
            "leaky-bucket 1/s queue 1",
            "leaky-bucket 100/s queue 1",
            100.0,
        ),
        (
            "leaky-bucket 1/s queue 100",
            "leaky-bucket 1/s queue 5",
            100.0,
        ),
        ("fixed-window 1/s", "fixed-window 50/s", 99.0),
    ] {
        let (limiter, _) = create_single(old);
        assert_eq!(
            count_admitted(100, || limiter.reserve(1, Duration::MAX).decision()),
            100
        );
        limiter.set_rule(parse_rule(new)).unwrap();
        assert_eq!(
            limiter.reserve(1, Duration::MAX).decision().delay(),
            secs(expected_delay_seconds),
            "{old} to {new}"
        );
    }
}

#[test]
fn alternating_rules_do_not_multiply_the_queue() {
    for (algorithm, original, other, expected_delay_seconds) in [
        ("token-bucket", "1/s burst 1", "1000/s burst 1", 6.0),
        ("token-bucket", "1/s burst 1", "1/s burst 100", 6.0),
        ("token-bucket", "1/s burst 1", "1/h burst 1", 6.0),
        ("leaky-bucket", "1/s queue 9", "100/s queue 9", 9.0),
        ("fixed-window", "2/10s", "10/10s", 30.0),
        ("fixed-window", "2/10s", "1000/s", 30.0),
    ] {
        let (limiter, _) = create_single(&format!("{algorithm} {original}"));
        assert_eq!(
            count_admitted(6, || limiter.reserve(1, Duration::MAX).decision()),
            6
        );
        for parameters in [other, original].repeat(3) {
            limiter
                .set_rule(parse_rule(&format!("{algorithm} {parameters}")))
                .unwrap();
        }
        assert_eq!(
            limiter.reserve(1, Duration::MAX).decision().delay(),
            secs(expected_delay_seconds),
            "{algorithm} {other}"
        );
    }
    let (limiter, _) = create_single("fixed-window 2/10s");
    assert_eq!(
        count_admitted(5, || limiter.reserve(1, Duration::MAX).decision()),
        5
    );
    limiter
        .set_rule(parse_rule("fixed-window 100/day"))
        .unwrap();
    assert_eq!(limiter.peek().remaining(), 95);
}

#[test]
fn debt_survives_as_tokens() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_single(&format!("{algorithm} 5/s"));
        assert!(limiter.charge(8).is_allowed());
        limiter
            .set_rule(parse_rule(&format!("{algorithm} 10/s")))
            .unwrap();
        assert_eq!(limiter.peek().remaining(), 2, "{algorithm}");
    }
    let (limiter, _) = create_single("token-bucket 1/s burst 5");
    assert!(limiter.charge(8).is_allowed());
    limiter
        .set_rule(parse_rule("token-bucket 1/s burst 2"))
        .unwrap();
    assert_eq!(summarize_decision(limiter.check()), (Deny, 0, secs(4.0)));
}

#[test]
fn a_sliding_window_keeps_its_slices_under_a_lower_limit() {
    let (limiter, clock) = create_single("sliding-window 9/10s");
    for time in [0.0, 4.0, 8.0] {
        clock.set(secs(time));
        assert!(limiter.check_n(3).is_allowed());
    }
    limiter
        .set_rule(parse_rule("sliding-window 4/10s"))
        .unwrap();
    assert_eq!(limiter.peek().retry_after(), Some(secs(7.0)));
    limiter
        .set_rule(parse_rule("sliding-window 9/10s"))
        .unwrap();
    let remaining = [8.0, 11.0, 15.0, 19.0].map(|time| {
        clock.set(secs(time));
        limiter.peek().remaining()
    });
    assert_eq!(remaining, [0, 3, 6, 9]);
}

#[test]
fn the_algorithm_cannot_change() {
    let (limiter, _) = create_keyed("token-bucket 1/s");
    let error = limiter
        .set_rule(parse_rule("fixed-window 9/s"))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("\"fixed-window\" cannot replace token-bucket"),
        "{error}"
    );
    assert_eq!(
        (limiter.rule(), limiter.check("key").verdict()),
        (parse_rule("token-bucket 1/s"), Allow)
    );
}

#[test]
fn concurrent_rule_changes_neither_lose_nor_add_tokens() {
    const KEY_COUNT: u64 = 30_000;
    for algorithm in ALGORITHMS {
        let rules = ["3/3660days", "3/3000days", "2/3660days"]
            .map(|parameters| parse_rule(&format!("{algorithm} {parameters}")));
        let limiter = KeyedLimiter::new(rules[2]);
        let is_done = AtomicBool::new(false);
        let admitted = sum_over_threads(5, |thread| {
            if thread < 2 {
                let changes = rules[..2].iter().cycle().skip(thread as usize).enumerate();
                for (change_count, rule) in changes {
                    if change_count >= 2 && is_done.load(Relaxed) {
                        break;
                    }
                    limiter.set_rule(*rule).unwrap();
                }
                return 0;
            }
            let admitted = (0..KEY_COUNT)
                .map(|key| count_admitted(2, || limiter.check(key)))
                .sum();
            is_done.store(true, Relaxed);
            admitted
        });
        let remaining: u64 = (0..KEY_COUNT)
            .map(|key| limiter.peek(key).remaining())
            .sum();
        assert_eq!(
            (admitted + remaining, limiter.key_count() as u64),
            (3 * KEY_COUNT, KEY_COUNT),
            "{algorithm}"
        );
    }
}

#[test]
fn a_token_bucket_can_keep_what_is_available_instead() {
    let (limiter, clock) = create_single("token-bucket 2/s burst 5");
    let set_parameters = |parameters: &str| {
        limiter
            .set_rule_keeping_available(parse_rule(&format!("token-bucket {parameters}")))
            .unwrap();
        limiter.peek().remaining()
    };
    assert_eq!(
        ["2/s burst 10", "1/s burst 1000000000000000", "2/s burst 3"].map(set_parameters),
        [5, 5, 3]
    );
    clock.set(secs(60.0));
    assert_eq!(set_parameters("2/s burst 10"), 3);
    clock.set(secs(60.25));
    assert_eq!(set_parameters("2/s burst 4"), 3);
    assert_eq!(limiter.peek_n(4).retry_after(), Some(secs(0.25)));
    let (window, _) = create_single("fixed-window 1/s");
    assert!(
        window
            .set_rule_keeping_available(parse_rule("fixed-window 2/s"))
            .is_err()
    );
}

#[test]
fn a_refund_adds_to_what_a_lower_burst_has_kept_available() {
    let (limiter, _) = create_single("token-bucket 10/s burst 7");
    assert!(limiter.check_n(6).is_allowed());
    limiter
        .set_rule_keeping_available(parse_rule("token-bucket 10/s burst 3"))
        .unwrap();
    limiter.refund(1);
    assert_eq!(limiter.peek().remaining(), 2);
}

#[test]
fn reset_all_removes_every_key_immediately() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 1/h"));
        for _ in 0..2 {
            assert!((0..50_000).all(|key| limiter.check(key).is_allowed()));
            limiter.reset_all();
            assert_eq!(limiter.key_count(), 0);
        }
    }
}

#[test]
fn a_running_clock_stops_when_it_is_first_moved() {
    let clock = limitry::ManualClock::running();
    let limiter = limitry::Limiter::with_clock(parse_rule("token-bucket 1/ms"), &clock);
    assert_eq!(count_admitted(3, || limiter.wait(1, Duration::MAX)), 3);
    clock.advance(secs(1.0));
    let stopped = clock.now();
    assert!(
        stopped
            > std::time::UNIX_EPOCH
                .elapsed()
                .unwrap()
                .saturating_sub(secs(60.0))
    );
    assert_eq!(
        (count_admitted(100_000, || limiter.check()), clock.now()),
        (1, stopped)
    );
}

#[test]
fn a_faster_leaky_bucket_keeps_a_charge_and_the_delayed_checks_behind_it() {
    let (limiter, _) = create_keyed("leaky-bucket 2/s queue 8");
    assert!(limiter.check("key").is_allowed());
    let _ = limiter.charge("key", 1);
    assert!(limiter.check_n("key", 6).is_allowed());
    // Under the new rule, the whole queue ends when the charge ended under the old one.
    limiter
        .set_rule(parse_rule("leaky-bucket 8/s queue 30"))
        .unwrap();
    assert_eq!(limiter.usage("key")[0].used, 8);
}
