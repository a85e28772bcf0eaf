//! A settlement returns the unused amount in full, and a queue affects only its own counters.

use std::collections::VecDeque;
use std::time::Duration;

use limitry::Operation;

use crate::support::{ALGORITHMS, secs};
use crate::{create_shared_limiter, format_rules_file, start_node, start_with_manual_clock};

const LONG_WAIT: Duration = Duration::from_secs(1000);

#[test]
fn a_busy_bucket_returns_every_unused_estimate() {
    let (_server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 60000/min");
    let mut open = VecDeque::new();
    let mut real_cost = 0;
    for tenth in 0..1800 {
        while let Some((_, reservation)) = open.pop_front_if(|(end, _)| *end <= tenth) {
            limiter.settle(reservation, 200);
            real_cost += if tenth >= 1200 { 200 } else { 0 };
        }
        let reservation = limiter.reserve("key", 2000, Duration::ZERO);
        if reservation.decision().is_allowed() {
            open.push_back((tenth + 50, reservation));
        }
        clock.advance(secs(0.1));
    }
    assert!(
        (57_000..=63_000).contains(&real_cost),
        "{real_cost} tokens in the third minute"
    );
}

#[test]
fn resets_of_other_keys_void_no_settlement() {
    let (_server, store, _clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "fixed-window 10/day");
    let reservations: Vec<_> = (0..200_u64)
        .map(|key| limiter.reserve(key, 8, Duration::ZERO))
        .collect();
    assert!((100..200_u64).all(|key| limiter.reset(key).is_allowed()));
    for reservation in reservations {
        limiter.settle(reservation, 1);
    }
    assert!((0..100_u64).all(|key| limiter.peek(key).remaining() == 9));
}

#[test]
fn a_settlement_counts_after_a_change_of_count_or_plan() {
    for algorithm in ALGORITHMS {
        let (server, _, clock) = start_with_manual_clock();
        let format_fields = |count: u64| {
            format!(
                "rules = '{algorithm} {count}/day'\nplans.pro = '{algorithm} 50000/day'\n\
                 plans.trial = '{algorithm} 5000/day'"
            )
        };
        let registry = start_node(&server, &clock, &format_fields(10_000));
        let api = registry.limit("api");
        let keys = ["reloaded", "raised", "lowered"];
        let reservations = keys.map(|key| api.reserve(key, 8000, Duration::ZERO));
        registry
            .reload(format_rules_file(&server, &format_fields(20_000)))
            .unwrap();
        for (key, plan) in keys.into_iter().zip(["", "pro", "trial"]) {
            assert!(api.plan(plan).charge(key, 0).is_allowed());
        }
        for reservation in reservations {
            api.settle(reservation, 1000);
        }
        assert_eq!(
            keys.map(|key| api.peek(key).remaining()),
            [19_000; 3],
            "{algorithm}"
        );
    }
}

#[test]
fn a_cancellation_after_a_reset_returns_nothing() {
    let (_server, store, _clock) = start_with_manual_clock();
    for algorithm in ALGORITHMS {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 10000/day"));
        let before_reset = limiter.reserve(algorithm, 8000, Duration::ZERO);
        assert!(limiter.reset(algorithm).is_allowed());
        let after_reset = limiter.reserve(algorithm, 10_000, Duration::ZERO);
        limiter.cancel(before_reset);
        assert_eq!(limiter.peek(algorithm).remaining(), 0, "{algorithm}");
        limiter.settle(after_reset, 1);
        assert_eq!(limiter.peek(algorithm).remaining(), 9999, "{algorithm}");
    }
}

#[test]
fn a_reset_of_an_idle_key_stores_nothing() {
    let (server, store, _clock) = start_with_manual_clock();
    assert!(
        create_shared_limiter(&store, "token-bucket 10/day; lockout 1h")
            .reset("key")
            .is_allowed()
    );
    assert_eq!(server.keys(), [""; 0]);
}

#[test]
fn an_overdue_reservation_is_charged_once() {
    for daily_algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let (_server, store, clock) = start_with_manual_clock();
        let limiter =
            create_shared_limiter(&store, &format!("gcra 1000/s; {daily_algorithm} 10000/day"));
        assert!(limiter.check_n("key", 1000).is_allowed());
        let overdue = limiter.reserve("key", 800, LONG_WAIT);
        let mut waiter = limiter.reserve("key", 700, LONG_WAIT);
        clock.advance(secs(1.5));
        assert_eq!(limiter.poll(&mut waiter), None);
        assert!(!limiter.peek("key").is_allowed());
        clock.advance(secs(0.5));
        assert_eq!(limiter.peek("key").remaining(), 500, "{daily_algorithm}");
        limiter.settle(overdue, 800);
        let daily = create_shared_limiter(&store, &format!("{daily_algorithm} 10000/day"));
        assert_eq!(limiter.peek("key").remaining(), 500, "{daily_algorithm}");
        assert_eq!(daily.peek("key").remaining(), 7500, "{daily_algorithm}");
    }
}

const DISJOINT_PLANS: &str = "rules = 'token-bucket 1/s'\nplans.pro = 'fixed-window 10/day'";

#[test]
fn a_queue_neither_holds_nor_restores_the_counters_of_another_plan() {
    let (server, _, clock) = start_with_manual_clock();
    let api = start_node(&server, &clock, DISJOINT_PLANS).limit("api");
    let pro = api.plan("pro");
    assert!(api.check("key").is_allowed() && pro.check("key").is_allowed());
    let [first, second] = [(); 2].map(|()| api.reserve("key", 1, LONG_WAIT));
    assert_eq!(second.decision().delay(), secs(2.0));
    assert_eq!(pro.check_n("key", 3).remaining(), 6);
    api.cancel(second);
    assert_eq!(api.peek("key").retry_after(), Some(secs(2.0)));
    api.cancel(first);
    assert_eq!(api.peek("key").retry_after(), Some(secs(1.0)));
    assert_eq!(pro.peek("key").remaining(), 6);
}

#[test]
fn a_lost_waiter_is_not_charged_to_another_plan() {
    let (server, _, clock) = start_with_manual_clock();
    let api = start_node(&server, &clock, DISJOINT_PLANS).limit("api");
    assert!(api.check("key").is_allowed() && api.plan("pro").check("key").is_allowed());
    let mut queued: Vec<_> = (0..9).map(|_| api.reserve("key", 1, LONG_WAIT)).collect();
    std::mem::forget(queued.remove(0));
    for reservation in queued {
        api.cancel(reservation);
    }
    assert!(!api.peek("key").is_allowed());
    clock.advance(secs(2.0));
    assert_eq!(api.plan("pro").peek("key").remaining(), 9);
    assert_eq!(api.peek("key").retry_after(), Some(secs(1.0)));
}

#[test]
fn a_queue_on_a_shared_counter_does_not_spread_to_other_counters() {
    let (server, _, clock) = start_with_manual_clock();
    let fields = "rules = 'gcra 1/s'\nplans.both = ['gcra 2/s', 'fixed-window 10/day']\n\
                  plans.daily = 'fixed-window 10/day'";
    let api = start_node(&server, &clock, fields).limit("api");
    assert!(api.check("key").is_allowed());
    let _queued = api.reserve("key", 1, LONG_WAIT);
    assert!(
        api.plan("both")
            .start("key", Operation::Charge(1))
            .finish()
            .is_allowed()
    );
    assert_eq!(api.plan("both").check("key").refusing_rule(), Some(0));
    assert_eq!(api.plan("daily").check("key").remaining(), 8);
}
