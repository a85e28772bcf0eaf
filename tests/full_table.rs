//! Keys that get no slot in a full table share overflow buckets.

mod support;

use std::time::Duration;

use limitry::Verdict::{Deny, Full, Never};
use limitry::{KeyedLimiter, ManualClock};
use support::{ALGORITHMS, count_admitted, create_keyed, secs, sum_over_threads};

fn create_capped(rule: &str, max_keys: usize) -> (KeyedLimiter, ManualClock) {
    let (limiter, clock) = create_keyed(rule);
    (limiter.with_max_keys(max_keys), clock)
}

fn count_admitted_keys(limiter: &KeyedLimiter, keys: std::ops::Range<u64>) -> u64 {
    keys.map(|key| u64::from(limiter.check(key).is_allowed()))
        .sum()
}

#[test]
fn a_flood_of_keys_does_not_deny_new_keys() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_capped(&format!("{algorithm} 1000/day"), 100_000);
        assert_eq!(count_admitted_keys(&limiter, 0..1_000_000), 1_000_000);
        let users: Vec<_> = (0..1000).map(|user| format!("user {user}")).collect();
        assert!(
            users.iter().all(|user| limiter.check(user).is_allowed()),
            "{algorithm}"
        );
        assert!(
            users
                .iter()
                .all(|user| count_admitted(1100, || limiter.check(user)) < 1000)
        );
        let bytes_per_key = if algorithm == "sliding-window" {
            400
        } else {
            64
        };
        assert_eq!(limiter.key_count(), 100_000);
        assert!(
            limiter.memory_bytes() < 125_000 * bytes_per_key,
            "{}",
            limiter.memory_bytes()
        );
    }
}

#[test]
fn an_overflow_denial_has_an_exact_retry_time() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_capped(&format!("{algorithm} 5/min"), 1);
        assert!(limiter.charge("resident", 5000).is_allowed());
        clock.set(secs(7.0));
        assert_eq!(count_admitted(9, || limiter.check("newcomer")), 5);
        let denial = limiter.check("newcomer");
        assert_eq!((denial.verdict(), limiter.peek("newcomer")), (Full, denial));
        assert_eq!(limiter.check_n("newcomer", 6).verdict(), Never);
        clock.advance(denial.retry_after().unwrap() - Duration::from_nanos(1));
        assert_eq!(limiter.check("newcomer").verdict(), Full);
        clock.advance(Duration::from_nanos(1));
        assert!(limiter.check("newcomer").is_allowed(), "{algorithm}");
    }
}

#[test]
fn a_key_that_gets_a_slot_starts_from_its_overflow_bucket() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_capped(&format!("{algorithm} 5/h"), 1);
        assert!(limiter.check("resident").is_allowed());
        assert_eq!(count_admitted(3, || limiter.check("newcomer")), 3);
        let limiter = limiter.with_max_keys(2);
        assert_eq!(
            (
                count_admitted(9, || limiter.check("newcomer")),
                limiter.key_count()
            ),
            (2, 2)
        );
        assert_eq!(limiter.check("newcomer").verdict(), Deny, "{algorithm}");
    }
}

#[test]
fn only_a_cancellation_refunds_to_an_overflow_bucket() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_capped(&format!("{algorithm} 5/h"), 0);
        let reservation = limiter.reserve("key", 2, Duration::ZERO);
        assert_eq!(limiter.peek("key").remaining(), 3);
        limiter.cancel(reservation);
        assert!(limiter.charge("key", 4).is_allowed());
        assert_eq!(limiter.charge("key", 2).verdict(), Full);
        limiter.refund("key", 4);
        limiter.reset("key");
        assert_eq!(limiter.peek("key").remaining(), 1, "{algorithm}");
        limiter.reset_all();
        assert_eq!(limiter.peek("key").remaining(), 5, "{algorithm}");
    }
}

#[test]
fn a_waiter_with_no_slot_retries() {
    let (limiter, clock) = create_capped("token-bucket 1/s", 0);
    assert!(limiter.check("key").is_allowed());
    let mut waiter = limiter.reserve("key", 1, secs(5.0));
    assert!(limiter.poll(&mut waiter).is_some());
    clock.set(secs(1.0));
    assert!(limiter.poll(&mut waiter).is_none() && waiter.decision().is_allowed());
}

#[test]
fn a_flood_resets_no_limit_and_its_keys_are_freed() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_capped(&format!("{algorithm} 1/min"), 1000);
        assert!(limiter.check("K").is_allowed());
        clock.set(secs(1.0));
        // There are at least 4,096 overflow buckets.
        assert_eq!(count_admitted_keys(&limiter, 0..200_000), 999 + 4096);
        assert_eq!(limiter.check("newcomer").verdict(), Full);
        clock.set(secs(2.0));
        assert_eq!(limiter.check("K").verdict(), Deny);
        clock.set(secs(180.0));
        assert_eq!(
            count_admitted_keys(&limiter, 200_000..201_000),
            1000,
            "{algorithm}"
        );
        assert!((200_000..201_000).all(|key| limiter.check(key).verdict() == Deny));
    }
}

#[test]
fn the_only_idle_key_of_a_full_table_frees_its_slot() {
    let (limiter, clock) = create_capped("token-bucket 1/min", 1000);
    assert!(limiter.check("first").is_allowed());
    clock.set(secs(30.0));
    assert_eq!(count_admitted_keys(&limiter, 0..999), 999);
    clock.set(secs(60.0));
    assert_eq!(
        (
            count_admitted_keys(&limiter, 5000..5001),
            limiter.check(5000).verdict()
        ),
        (1, Deny)
    );
    assert!(limiter.check("first").is_allowed() && limiter.check("first").verdict() == Full);
}

#[test]
fn no_key_exceeds_its_limit_while_racing_for_a_slot() {
    for algorithm in ALGORITHMS {
        // Every thread checks each key while slots are being freed.
        let (limiter, clock) = create_capped(&format!("{algorithm} 3/h"), 2000);
        assert_eq!(
            count_admitted_keys(&limiter, 1 << 40..(1 << 40) + 2100),
            2100
        );
        let admitted: Vec<_> = (0..2000)
            .map(|_| std::sync::atomic::AtomicU64::new(0))
            .collect();
        sum_over_threads(4, |thread| {
            for (key, admitted) in (0..).zip(&admitted) {
                if thread == 0 && algorithm != "sliding-window" {
                    limiter.reset((1 << 40) + key);
                    clock.advance(secs(0.002));
                }
                admitted.fetch_add(
                    count_admitted(2, || limiter.check(key)),
                    std::sync::atomic::Ordering::Relaxed,
                );
            }
            0
        });
        let max_admitted = admitted.into_iter().map(|count| count.into_inner()).max();
        assert!(
            max_admitted == Some(3) && limiter.key_count() <= 2000,
            "{algorithm}: {max_admitted:?}"
        );
    }
}
