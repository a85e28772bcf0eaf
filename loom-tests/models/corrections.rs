//! Races with settlements, refunds, resets and rule changes.

use std::time::Duration;

use limitry_loom::check_all;

use crate::{check_model, create_keyed, create_single, get_deep_bound};

#[test]
fn a_cancel_races_a_check() {
    for rule in ["token-bucket 2/h", "fixed-window 2/h", "sliding-window 2/h"] {
        check_model(4, move || {
            let fixture = create_single(rule);
            let reservation = fixture.limiter.reserve(1, Duration::ZERO);
            let other = fixture.spawn(|fixture| fixture.try_consume() + fixture.try_consume());
            fixture.limiter.cancel(reservation);
            assert_eq!(other.join().unwrap() + fixture.get_remaining(), 2, "{rule}");
        });
    }
}

#[test]
fn a_cancel_races_the_next_in_the_queue() {
    check_model(4, || {
        let fixture = create_single("leaky-bucket 1/s queue 9");
        assert_eq!(fixture.try_consume(), 1);
        let reservation = fixture.limiter.reserve(1, Duration::MAX);
        let other = fixture.spawn(|fixture| fixture.limiter.check().delay());
        fixture.limiter.cancel(reservation);
        let other_result = other.join().unwrap();
        assert_eq!(
            fixture.limiter.check().delay(),
            other_result + Duration::from_secs(1)
        );
    });
}

#[test]
fn a_refund_races_a_check() {
    check_model(4, || {
        let fixture = create_single("token-bucket 4/h");
        assert!(fixture.limiter.check_n(3).is_allowed());
        let other = fixture.spawn(|fixture| fixture.limiter.refund(2));
        assert_eq!(fixture.try_consume(), 1);
        other.join().unwrap();
        assert_eq!(fixture.get_remaining(), 2);
    });
}

#[test]
fn a_refund_races_a_rollover() {
    check_model(4, || {
        let fixture = create_single("sliding-window 4/200ms slices 2");
        assert!(fixture.limiter.check_n(3).is_allowed());
        let other = fixture.spawn(|fixture| fixture.limiter.refund(2));
        assert_eq!(fixture.set_time(100).try_consume(), 1);
        other.join().unwrap();
        // Two tokens were refunded from the first slice, or one from the second, or none from a
        // closed one.
        let balances = [
            fixture.get_remaining(),
            fixture.set_time(300).get_remaining(),
            fixture.set_time(400).get_remaining(),
        ];
        assert!(
            [[2, 3, 4], [1, 4, 4], [0, 3, 4]].contains(&balances),
            "{balances:?}"
        );
    });
}

#[test]
fn a_cancel_races_a_rollover() {
    for (rule, edge) in [
        ("fixed-window 2/100ms", 100),
        ("sliding-window 2/100ms slices 1", 200),
    ] {
        check_model(4, move || {
            let fixture = create_single(rule);
            let reservation = fixture.limiter.reserve(1, Duration::ZERO);
            let other = fixture.spawn(move |fixture| fixture.limiter.cancel(reservation));
            assert_eq!(fixture.set_time(edge).try_consume(), 1);
            other.join().unwrap();
            assert_eq!(fixture.get_remaining(), 1, "{rule}");
        });
    }
}

#[test]
fn a_rollback_races_another_caller() {
    for rule in ["token-bucket 2/h", "fixed-window 2/h", "sliding-window 2/h"] {
        check_model(2, move || {
            // Both threads claim the last token of key 0, and consume from key 1 first.
            let fixture = create_keyed(rule, 1);
            let claim_both_keys = |fixture: &crate::Fixture<limitry_loom::KeyedLimiter>| {
                u64::from(
                    check_all(&[fixture.limiter.claim(1, 1), fixture.limiter.claim(0, 1)])
                        .is_allowed(),
                )
            };
            let other = fixture.spawn(claim_both_keys);
            assert_eq!(
                claim_both_keys(&fixture) + other.join().unwrap(),
                1,
                "{rule}"
            );
            assert_eq!(
                [fixture.get_remaining(0), fixture.get_remaining(1)],
                [0, 1],
                "{rule}"
            );
        });
    }
}

#[test]
fn a_rule_change_races_a_check() {
    for algorithm in [
        "token-bucket",
        "leaky-bucket",
        "fixed-window",
        "sliding-window",
    ] {
        check_model(2, move || {
            let fixture = create_keyed(&format!("{algorithm} 2/h"), 1);
            let other = fixture.spawn(|fixture| fixture.try_consume(0) + fixture.try_consume(0));
            fixture
                .limiter
                .set_rule(format!("{algorithm} 4/day").parse().unwrap())
                .unwrap();
            assert_eq!(
                other.join().unwrap() + fixture.get_remaining(0),
                3,
                "{algorithm}"
            );
        });
    }
}

#[test]
fn a_rule_change_races_growth() {
    // An empty shard being opened, and a full array being outgrown.
    for keys in [0, 2] {
        check_model(get_deep_bound(2), move || {
            let fixture = create_keyed("token-bucket 2/h", keys);
            let other = fixture.spawn(|fixture| fixture.grow_table(2));
            fixture
                .limiter
                .set_rule("token-bucket 5/h".parse().unwrap())
                .unwrap();
            assert_eq!(
                fixture.limiter.check_n(2, 3).verdict(),
                limitry_loom::Verdict::Allow
            );
            assert_eq!(other.join().unwrap(), 1);
            let untouched = if keys == 0 { 5 } else { 4 };
            assert_eq!(
                [0, 1, 2].map(|key| fixture.get_remaining(key)),
                [untouched, untouched, 1]
            );
        });
    }
}

#[test]
fn a_reset_races_a_cancel() {
    for rule in ["token-bucket 2/h", "fixed-window 2/h", "sliding-window 2/h"] {
        check_model(3, move || {
            let fixture = create_single(rule);
            let reservation = fixture.limiter.reserve(2, Duration::ZERO);
            let other = fixture.spawn(move |fixture| fixture.limiter.cancel(reservation));
            fixture.limiter.reset();
            assert!(fixture.limiter.check_n(2).is_allowed());
            other.join().unwrap();
            assert_eq!(fixture.get_remaining(), 0, "{rule}");
        });
    }
}

#[test]
fn neighbours_in_a_queue_cancel_at_once() {
    check_model(3, || {
        let fixture = create_single("leaky-bucket 1/s queue 9");
        assert_eq!(fixture.try_consume(), 1);
        let [first, second] = [(); 2].map(|()| fixture.limiter.reserve(1, Duration::MAX));
        let other = fixture.spawn(move |fixture| fixture.limiter.cancel(first));
        fixture.limiter.cancel(second);
        other.join().unwrap();
        assert_eq!(fixture.get_remaining(), 8);
    });
}

#[test]
fn two_ranges_are_cancelled_at_once() {
    check_model(2, || {
        let fixture = create_single("leaky-bucket 1/s queue 9");
        assert_eq!(fixture.try_consume(), 1);
        let [first, second, third] = [(); 3].map(|()| fixture.limiter.reserve(1, Duration::MAX));
        let other = fixture.spawn(move |fixture| fixture.limiter.cancel(first));
        fixture.limiter.cancel(second);
        other.join().unwrap();
        fixture.limiter.cancel(third);
        assert_eq!(fixture.get_remaining(), 8);
    });
}

#[test]
fn a_cancelled_range_is_returned_during_a_new_reservation() {
    check_model(3, || {
        let fixture = create_single("leaky-bucket 1/s queue 9");
        assert_eq!(fixture.try_consume(), 1);
        let [first, second] = [(); 2].map(|()| fixture.limiter.reserve(1, Duration::MAX));
        fixture.limiter.cancel(first);
        let other = fixture.spawn(|fixture| fixture.limiter.check().delay());
        fixture.limiter.cancel(second);
        let other_result = other.join().unwrap();
        assert_eq!(
            fixture.limiter.check().delay(),
            other_result + Duration::from_secs(1)
        );
    });
}

#[test]
fn a_lower_rule_races_a_check() {
    for algorithm in ["token-bucket", "fixed-window"] {
        check_model(2, move || {
            let fixture = create_keyed(&format!("{algorithm} 4/h"), 1);
            assert_eq!(fixture.try_consume(0), 1);
            let other = fixture.spawn(|fixture| fixture.try_consume(0));
            fixture
                .limiter
                .set_rule(format!("{algorithm} 1/h").parse().unwrap())
                .unwrap();
            let other_result = other.join().unwrap();
            fixture
                .limiter
                .set_rule(format!("{algorithm} 4/h").parse().unwrap())
                .unwrap();
            assert_eq!(other_result + fixture.get_remaining(0), 2, "{algorithm}");
        });
    }
}

#[test]
fn a_settlement_in_a_past_slice_races_the_end_of_the_current_one() {
    check_model(3, || {
        let fixture = create_single("sliding-window 9/400ms slices 4");
        let estimate = fixture.limiter.reserve(4, std::time::Duration::ZERO);
        assert_eq!(fixture.set_time(100).try_consume(), 1);
        let other = fixture.spawn(|fixture| fixture.set_time(200).try_consume());
        fixture.limiter.settle(estimate, 1);
        // This may bring the total back to what the other thread has read.
        assert!(fixture.limiter.check_n(3).is_allowed() && other.join().unwrap() == 1);
        assert!([0, 3].contains(&fixture.get_remaining()));
        // Only the first slice has left by now, and none of the later calls may have moved into it.
        assert!(fixture.set_time(500).get_remaining() <= 4);
    });
}

#[test]
fn a_settlement_in_a_past_slice_races_a_rule_change() {
    check_model(2, || {
        let fixture = create_single("sliding-window 9/400ms slices 4");
        let [estimate, _kept] =
            [(); 2].map(|()| fixture.limiter.reserve(4, std::time::Duration::ZERO));
        assert_eq!(fixture.set_time(100).try_consume(), 1);
        let other = fixture.spawn(|fixture| {
            fixture
                .limiter
                .set_rule("sliding-window 10/400ms slices 4".parse().unwrap())
                .unwrap()
        });
        fixture.limiter.settle(estimate, 1);
        other.join().unwrap();
        assert!([1, 4].contains(&fixture.get_remaining()));
        assert!(fixture.set_time(500).get_remaining() <= 9);
    });
}

#[test]
fn a_settlement_in_a_past_slice_races_a_refund() {
    check_model(3, || {
        let fixture = create_single("sliding-window 20/400ms slices 4");
        let [estimate, _kept] =
            [(); 2].map(|()| fixture.limiter.reserve(8, std::time::Duration::ZERO));
        assert_eq!(fixture.set_time(100).try_consume(), 1);
        let other = fixture.spawn(|fixture| fixture.limiter.refund(8));
        fixture.limiter.cancel(estimate);
        other.join().unwrap();
        assert_eq!(fixture.get_remaining(), 12);
    });
}
