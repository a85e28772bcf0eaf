//! Tests of `peek`, `refund`, `charge`, `take_up_to` and `reset`.

mod support;

use limitry::Verdict::{Allow, Deny, Never};
use support::{
    ALGORITHMS, count_admitted, create_keyed, create_single, secs, sum_over_threads,
    summarize_decision,
};

#[test]
fn a_peek_consumes_and_stores_nothing() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 5/s"));
        let initial_memory_bytes = limiter.memory_bytes();
        assert_eq!(
            summarize_decision(limiter.peek("key")),
            (Allow, 5, secs(0.0))
        );
        assert_eq!(
            summarize_decision(limiter.peek_n("key", 6)),
            (Never, 5, secs(0.0))
        );
        limiter.refund("key", 1);
        limiter.reset("key");
        assert_eq!(
            (limiter.key_count(), limiter.memory_bytes()),
            (0, initial_memory_bytes)
        );
        assert!(limiter.check_n("key", 5).is_allowed());
        assert_eq!(limiter.peek("key"), limiter.check("key"));
    }
}

#[test]
fn a_refund_is_capped_at_the_usage() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_single(&format!("{algorithm} 5/s"));
        assert!(limiter.check_n(4).is_allowed());
        for (amount, remaining) in [(0, 1), (1, 2), (u64::MAX, 5), (1, 5)] {
            limiter.refund(amount);
            assert_eq!(limiter.peek().remaining(), remaining, "{algorithm}");
        }
        assert_eq!(count_admitted(9, || limiter.check()), 5);
    }
}

#[test]
fn a_sliding_refund_stays_within_the_last_slice() {
    let (limiter, clock) = create_single("sliding-window 5/10s");
    assert!(limiter.check_n(3).is_allowed());
    clock.set(secs(5.0));
    assert!(limiter.check_n(2).is_allowed());
    clock.set(secs(6.0));
    assert_eq!(limiter.peek_n(0).remaining(), 0);
    limiter.refund(4);
    assert_eq!(count_admitted(9, || limiter.check()), 2);
    clock.set(secs(11.0));
    assert_eq!(count_admitted(9, || limiter.check()), 3);
}

#[test]
fn take_up_to_preserves_debt() {
    let (limiter, clock) = create_single("token-bucket 1/s burst 5");
    assert_eq!(summarize_decision(limiter.charge(8)), (Allow, 0, secs(0.0)));
    let (granted, decision) = limiter.take_up_to(2);
    assert_eq!(
        (granted, summarize_decision(decision)),
        (0, (Deny, 0, secs(4.0)))
    );
    clock.set(secs(6.0));
    assert_eq!(
        [0, 2, u64::MAX, 1].map(|max_cost| limiter.take_up_to(max_cost).0),
        [0, 2, 1, 0]
    );
}

#[test]
fn a_windows_debt_is_paid_by_later_windows() {
    for (rule, wait_seconds, expected_admissions) in [
        ("fixed-window 5/10s", 20.0, 3),
        ("sliding-window 5/10s", 11.0, 5),
    ] {
        let (limiter, clock) = create_single(rule);
        assert!(limiter.charge(12).is_allowed());
        assert_eq!(
            summarize_decision(limiter.check()),
            (Deny, 0, secs(wait_seconds))
        );
        clock.set(secs(wait_seconds));
        assert_eq!(count_admitted(9, || limiter.check()), expected_admissions);
    }
}

#[test]
fn a_huge_charge_never_wraps_and_a_reset_ends_it() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_keyed(&format!("{algorithm} 5/s"));
        assert!(limiter.check("other").is_allowed());
        for amount in [1 << 31, 1 << 62, u64::MAX, u64::MAX, 0, 1] {
            assert_eq!(
                summarize_decision(limiter.charge("key", amount)),
                (Allow, 0, secs(0.0))
            );
            assert_eq!(limiter.check("key").verdict(), Deny, "{algorithm}");
            clock.advance(secs(0.01));
        }
        clock.advance(secs(0.1));
        limiter.reset("key");
        assert_eq!(count_admitted(9, || limiter.check("key")), 5, "{algorithm}");
        assert_eq!(limiter.peek("other").remaining(), 4);
    }
}

#[test]
fn concurrent_take_up_to_calls_grant_exactly_the_balance() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 100000/h"));
        assert_eq!(
            sum_over_threads(4, |_| (0..5000)
                .map(|_| limiter.take_up_to("key", 7).0)
                .sum()),
            100_000
        );
    }
}
