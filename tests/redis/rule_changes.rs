//! A change of rules keeps what is in use, also while only some nodes have it.

use limitry::{Decision, SharedLimiter};

use crate::support::random_rule_changes::{LimitUnderTest, assert_rule_changes_add_no_tokens};
use crate::support::{ALGORITHMS, count_admitted, secs};
use crate::{create_shared_limiter, parse_rules, start_with_manual_clock};

#[test]
fn a_higher_limit_grants_the_difference_and_a_lower_one_caps() {
    let (_server, store, clock) = start_with_manual_clock();
    for algorithm in ALGORITHMS {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 10/10s"));
        assert!(limiter.check_n(algorithm, 8).is_allowed());
        for (quota, expected_remaining) in [
            ("10/10s", 2),
            ("20/10s", 12),
            ("1000000000/s", 999_999_992),
            ("20/day", 12),
            ("4/day", 0),
        ] {
            limiter
                .set_rules(&parse_rules(&format!("{algorithm} {quota}")))
                .unwrap();
            assert_eq!(
                limiter.check_n(algorithm, 0).remaining(),
                expected_remaining,
                "{algorithm} {quota}"
            );
        }
        // A leaky bucket's eight tokens are still queued, and keep their scheduled times.
        clock.advance(secs(
            86_400.0
                * if algorithm == "leaky-bucket" {
                    2.0
                } else {
                    1.1
                },
        ));
        assert_eq!(
            count_admitted(9, || limiter.check(algorithm)),
            4,
            "{algorithm}"
        );
    }
}

#[test]
fn a_key_is_converted_at_its_next_charging_call_and_expires_by_the_new_rule() {
    let (server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 1/s burst 10");
    assert!(limiter.check_n("key", 10).is_allowed());
    clock.advance(secs(2.0));
    limiter
        .set_rules(&parse_rules("token-bucket 1/day burst 10"))
        .unwrap();
    clock.advance(secs(5.0));
    assert_eq!(limiter.check_n("key", 3).remaining(), 4);
    clock.advance(secs(5.0));
    assert_eq!(limiter.peek("key").remaining(), 4);
    assert!(server.query::<u64>(&format!("TTL {}", server.keys()[0])) >= 6 * 86_400);
}

#[test]
fn only_a_new_rule_starts_full() {
    let (_server, store, _clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 10/h; token-bucket 20/day");
    assert!(limiter.check_n("key", 6).is_allowed());
    for (text, expected_remaining) in [
        (
            "token-bucket 5/s; token-bucket 30/day; token-bucket 11/h",
            5,
        ),
        ("token-bucket 30/day", 24),
        ("fixed-window 30/day", 30),
    ] {
        limiter.set_rules(&parse_rules(text)).unwrap();
        assert_eq!(
            limiter.peek("key").remaining(),
            expected_remaining,
            "{text}"
        );
    }
    assert!(
        limiter
            .set_rules(&[])
            .unwrap_err()
            .to_string()
            .contains("from 1 to 16 rules")
    );
    assert!(SharedLimiter::new(&store, "limit", &[limiter.rules()[0]; 17]).is_err());
}

#[test]
fn a_rolling_change_is_never_looser_than_the_looser_rule() {
    let (_server, store, clock) = start_with_manual_clock();
    for old in ALGORITHMS {
        for new in ALGORITHMS {
            let key = format!("{old} {new}");
            let old_node = create_shared_limiter(&store, &format!("{old} 40/10s"));
            let new_node = create_shared_limiter(&store, &format!("{new} 5/10s"));
            let mut admitted = [0, 0];
            for _ in 0..200 {
                clock.advance(secs(0.1));
                admitted[0] += count_admitted(8, || old_node.check(&key));
                admitted[1] += count_admitted(1, || new_node.check(&key));
                let _ = new_node
                    .start(
                        &key,
                        limitry::Operation::Wait {
                            cost: 1,
                            max_wait: secs(0.0),
                        },
                    )
                    .finish();
            }
            // Under another algorithm, each half of the fleet keeps its own rule.
            assert!(
                admitted[0] <= 120 && admitted[1] <= 15,
                "{key}: {admitted:?}"
            );
            assert!(admitted[0] >= 60, "{key}: {admitted:?}");
        }
    }
}

#[test]
fn a_node_that_lags_behind_a_lower_limit_leaves_no_debt() {
    let (_server, store, clock) = start_with_manual_clock();
    let lagging = create_shared_limiter(&store, "fixed-window 1000/day");
    let changed = create_shared_limiter(&store, "fixed-window 100/day");
    clock.advance(secs(1.0));
    assert!(lagging.check_n("key", 900).is_allowed());
    assert_eq!(changed.check("key").retry_after(), Some(secs(86_399.0)));
    assert_eq!(lagging.peek("key").remaining(), 100);
    clock.advance(secs(86_399.0));
    assert_eq!(changed.check("key").remaining(), 99);
}

#[test]
fn nodes_that_start_with_a_lower_limit_clear_no_usage() {
    let (server, store, clock) = start_with_manual_clock();
    let create_node = |text: String| {
        clock.advance(secs(1.0));
        create_shared_limiter(
            &limitry::Store::with_clock(&server.url(), crate::create_test_settings(), &clock)
                .unwrap(),
            &text,
        )
    };
    for algorithm in ALGORITHMS {
        let old = create_shared_limiter(&store, &format!("{algorithm} 100/day"));
        let mut admitted = count_admitted(200, || old.check(algorithm));
        for _ in 0..3 {
            let new = create_node(format!("{algorithm} 10/day"));
            for _ in 0..2 {
                let _ = new.peek(algorithm);
                admitted += count_admitted(20, || new.check(algorithm));
                clock.advance(secs(2.0));
                admitted += count_admitted(200, || old.check(algorithm));
            }
        }
        assert_eq!(admitted, 100, "{algorithm}");
    }
    // What the lower rule admits meanwhile counts too.
    let old = create_shared_limiter(&store, "token-bucket 100/100s");
    assert!(old.check_n("key", 100).is_allowed());
    let new = create_node("token-bucket 50/100s burst 10".into());
    assert!(!new.check("key").is_allowed());
    clock.advance(secs(10.0));
    assert_eq!(count_admitted(20, || new.check("key")), 5);
    assert!(count_admitted(20, || old.check("key")) <= 11 - 5);
}

struct LimiterKey {
    limiter: SharedLimiter,
    key: u64,
}

impl LimitUnderTest for LimiterKey {
    fn set_rule(&mut self, rule: &str) {
        self.limiter.set_rules(&parse_rules(rule)).unwrap();
    }

    fn check(&mut self, cost: u64) -> Decision {
        self.limiter.check_n(self.key, cost)
    }
}

#[test]
fn rule_changes_add_no_tokens() {
    let (_server, store, clock) = start_with_manual_clock();
    assert_rule_changes_add_no_tokens(400, &clock, |seed, rule| LimiterKey {
        limiter: create_shared_limiter(&store, rule),
        key: seed,
    });
}

#[test]
fn repeated_lowering_keeps_a_key_small_and_exhausted() {
    let (server, store, clock) = start_with_manual_clock();
    for algorithm in ALGORITHMS {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 1000/day"));
        assert!(limiter.check_n(algorithm, 1000).is_allowed());
        for count in (100..1000).rev().chain([700, 999]) {
            clock.advance(secs(0.001));
            limiter
                .set_rules(&parse_rules(&format!("{algorithm} {count}/day")))
                .unwrap();
            assert!(
                !limiter.check(algorithm).is_allowed(),
                "{algorithm} {count}"
            );
            if count % 100 == 0 {
                assert!(
                    server.query::<u64>(&format!("STRLEN limitry:1:limit:t:{algorithm}")) < 500
                );
            }
        }
    }
}
