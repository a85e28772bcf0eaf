//! Cancelled reservations leave no queue behind.

mod support;

use std::time::Duration;

use fastrand::Rng;
use limitry::{KeyedLimiter, Reservation};
use support::{count_admitted, create_keyed, secs, sum_over_threads, summarize_decision};

const RULES: [&str; 5] = [
    "token-bucket 10/s",
    "token-bucket 7/s burst 3",
    "token-bucket 5000000000/s burst 3",
    "leaky-bucket 7/s queue 3",
    "fixed-window 10/s",
];

fn reserve_queue(limiter: &KeyedLimiter, waiters: u64) -> Vec<Reservation> {
    let reserve = |waiter: u64| limiter.reserve("key", 1 + waiter % 3, Duration::MAX);
    (0..waiters)
        .map(reserve)
        .inspect(|reservation| assert!(reservation.decision().is_allowed()))
        .collect()
}

/// Returns `waiters` oldest first (`order` 0), newest first (1), even indexes first (2), or
/// shuffled with `order` as the seed.
fn reorder<T>(mut waiters: Vec<T>, order: u64) -> Vec<T> {
    match order {
        0 => {}
        1 => waiters.reverse(),
        2 => {
            let mut numbered: Vec<_> = (0_u64..).zip(waiters).collect();
            numbered.sort_by_key(|(number, _)| number % 2);
            waiters = numbered.into_iter().map(|(_, waiter)| waiter).collect();
        }
        _ => Rng::with_seed(order).shuffle(&mut waiters),
    }
    waiters
}

#[test]
fn cancelling_every_waiter_restores_the_previous_state() {
    for (rule, order) in RULES
        .into_iter()
        .flat_map(|rule| (0..4).map(move |order| (rule, order)))
    {
        let (limiter, clock) = create_keyed(rule);
        let (reference, _) = create_keyed(rule);
        clock.set(secs(100.0));
        assert!(limiter.check_n("key", 2).is_allowed() && reference.check_n("key", 2).is_allowed());
        for reservation in reorder(reserve_queue(&limiter, 50_000), order) {
            limiter.cancel(reservation);
        }
        assert_eq!(
            limiter.peek_n("key", 3),
            reference.peek_n("key", 3),
            "{rule}, order {order}"
        );
    }
}

#[test]
fn elapsed_reservations_still_count_and_remaining_ones_keep_their_scheduled_times() {
    for order in 0..8 {
        let (limiter, clock) = create_keyed("token-bucket 1/s burst 1");
        let mut waiters: Vec<_> = (0..100)
            .map(|_| limiter.reserve("key", 1, Duration::MAX))
            .collect();
        let remaining_waiter = waiters.remove(50);
        clock.set(secs(9.5));
        // The scheduled times of the first ten have passed.
        for reservation in reorder(waiters.split_off(10), order) {
            limiter.cancel(reservation);
        }
        assert_eq!(
            limiter.peek("key").retry_after(),
            Some(secs(41.5)),
            "order {order}"
        );
        limiter.cancel(remaining_waiter);
        assert_eq!(
            limiter.peek("key").retry_after(),
            Some(secs(0.5)),
            "order {order}"
        );
    }
}

#[test]
fn cancelling_empties_the_queue_after_a_rule_change() {
    for (old, new, wait) in [
        ("token-bucket 10/s", "token-bucket 7/s burst 50", 1.0 / 7.0),
        ("token-bucket 10/s", "token-bucket 1000/s burst 3", 0.001),
        ("leaky-bucket 10/s", "leaky-bucket 20/s queue 3", 0.0),
        ("fixed-window 10/s", "fixed-window 20/s", 1.0),
    ] {
        for order in 0..4 {
            let (limiter, _) = create_keyed(old);
            let mut waiters = reorder(reserve_queue(&limiter, 3000), order);
            for reservation in waiters.drain(..1000) {
                limiter.cancel(reservation);
            }
            limiter.set_rule(new.parse().unwrap()).unwrap();
            waiters.extend(reserve_queue(&limiter, 10));
            for reservation in waiters {
                limiter.cancel(reservation);
            }
            // Reservations that the old rule admitted with no delay still count.
            let (_, _, retry_after) = summarize_decision(limiter.peek("key"));
            assert!(
                retry_after <= secs(wait + 0.100_001),
                "{old} to {new}, order {order}: {retry_after:?}"
            );
        }
    }
}

#[test]
fn resets_of_other_keys_do_not_prevent_cancellation() {
    for rule in RULES {
        let (limiter, _) = create_keyed(rule);
        let mut waiters = reserve_queue(&limiter, 3000);
        for reservation in waiters.drain(100..1000) {
            limiter.cancel(reservation);
        }
        for key in 0..5000 {
            assert!(limiter.check(key).is_allowed());
            if key % 2 == 0 {
                limiter.reset(key)
            } else {
                limiter.refund(key, 1)
            }
        }
        for reservation in waiters {
            limiter.cancel(reservation);
        }
        assert!(
            summarize_decision(limiter.peek("key")).2 <= secs(1.0),
            "{rule}"
        );
    }
}

#[test]
fn a_charge_behind_a_queue_remains_after_the_queue_is_cancelled() {
    for (rule, order) in RULES
        .into_iter()
        .flat_map(|rule| (0..4).map(move |order| (rule, order)))
    {
        let (limiter, _) = create_keyed(rule);
        let (reference, _) = create_keyed(rule);
        let mut waiters = Vec::new();
        for amount in [1, 30, 2, 2] {
            waiters.extend(reserve_queue(&limiter, 500 * (amount % 3)));
            assert!(
                limiter.charge("key", amount).is_allowed()
                    && reference.charge("key", amount).is_allowed()
            );
        }
        for reservation in reorder(waiters, order) {
            limiter.cancel(reservation);
        }
        assert_eq!(
            limiter.peek("key"),
            reference.peek("key"),
            "{rule}, order {order}"
        );
    }
}

#[test]
fn cancelling_a_reservation_from_before_a_reset_refunds_nothing() {
    for rule in RULES {
        let (limiter, _) = create_keyed(rule);
        let mut old = reserve_queue(&limiter, 30);
        for reservation in old.drain(10..20) {
            limiter.cancel(reservation);
        }
        limiter.reset("key");
        let mut new = reserve_queue(&limiter, 20);
        let expected = limiter.peek("key");
        new.push(limiter.reserve("key", 1, Duration::MAX));
        for reservation in old.into_iter().chain(new.pop()) {
            limiter.cancel(reservation);
        }
        assert_eq!(limiter.peek("key"), expected, "{rule}");
    }
}

#[test]
fn concurrent_cancellations_leave_an_empty_queue() {
    for rule in RULES {
        let (limiter, _) = create_keyed(rule);
        let initial_decision = limiter.peek("key");
        sum_over_threads(4, |seed| {
            for round in 0..50 {
                let waiters = reorder(reserve_queue(&limiter, 200), seed + round);
                for reservation in waiters {
                    limiter.cancel(reservation);
                }
            }
            0
        });
        // Cancelling a reservation that had no delay refunds nothing while others are queued.
        assert!(
            summarize_decision(limiter.peek("key")).2 <= secs(1.0),
            "{rule}: {:?}",
            limiter.peek("key")
        );
        assert!(count_admitted(20, || limiter.check("key")) <= initial_decision.remaining());
    }
}
