//! Waiters on all nodes are admitted in order, and can cancel.

use std::ops::ControlFlow::{Break, Continue};
use std::task::Waker;
use std::time::{Duration, Instant};

use limitry::Verdict::{Allow, Deny, Never};
use limitry::{ManualClock, Operation, Query, SharedLimiter, Store};

use crate::server::Server;
use crate::support::{count_admitted, secs, summarize_decision};
use crate::{
    connect, create_shared_limiter, create_test_settings, parse_rules, start_with_manual_clock,
    wait_until,
};

/// Starts a wait for `cost` on `key`, and returns its query once Redis has replied.
fn enqueue_waiter(limiter: &SharedLimiter, key: &str, cost: u64) -> Query {
    let mut query = limiter.start(
        key,
        Operation::Wait {
            cost,
            max_wait: secs(1000.0),
        },
    );
    // A query sleeps long for Redis's reply, and only a millisecond for a delay on a manual clock.
    while matches!(query.poll(Waker::noop()), Continue(sleep_duration) if sleep_duration > secs(0.001))
    {
        std::thread::sleep(Duration::from_micros(20));
    }
    query
}

/// Advances `clock`, and returns when each of `queries` starts, in tenths of a second from now.
fn get_start_times(mut queries: Vec<Query>, clock: &ManualClock) -> Vec<u32> {
    let mut start_times = vec![None; queries.len()];
    for tenth in 0..300 {
        for (query, start_time) in queries.iter_mut().zip(&mut start_times) {
            if let Break(decision) = query.poll(Waker::noop()) {
                assert_eq!(decision.verdict(), Allow);
                start_time.get_or_insert(tenth);
            }
        }
        clock.advance(secs(0.1));
    }
    start_times.into_iter().map(Option::unwrap).collect()
}

#[test]
fn waiters_start_in_order_under_every_algorithm() {
    let (_server, store, clock) = start_with_manual_clock();
    for (text, costs, expected) in [
        (
            "fixed-window 2/10s",
            &[1, 1, 1, 1, 1][..],
            &[0, 0, 100, 100, 200][..],
        ),
        ("fixed-window 10/10s", &[6, 6, 4, 1], &[0, 100, 100, 200]),
        ("token-bucket 10/s", &[10, 8, 1, 1], &[0, 8, 9, 10]),
        ("leaky-bucket 1/s queue 2", &[1, 1, 1, 1], &[0, 10, 20, 30]),
        ("sliding-window 2/5s", &[1, 1, 2, 1], &[0, 0, 55, 110]),
        (
            "token-bucket 1/s; fixed-window 3/10s",
            &[1, 1, 1, 1, 1],
            &[0, 10, 20, 100, 110],
        ),
    ] {
        let limiter = create_shared_limiter(&store, text);
        let queries = costs
            .iter()
            .map(|&cost| enqueue_waiter(&limiter, text, cost))
            .collect();
        assert_eq!(summarize_decision(limiter.check(text)).0, Deny, "{text}");
        assert_eq!(get_start_times(queries, &clock), expected, "{text}");
    }
}

#[test]
fn a_wait_that_cannot_be_met_takes_nothing() {
    let (_server, store, _clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 5/10s");
    assert_eq!(
        summarize_decision(limiter.wait("key", 6, Duration::MAX)),
        (Never, 5, Duration::ZERO)
    );
    assert!(limiter.wait("key", 5, Duration::ZERO).is_allowed());
    assert_eq!(
        summarize_decision(limiter.wait("key", 2, secs(3.0))),
        (Deny, 0, secs(1.0))
    );
    assert_eq!(limiter.peek("key").retry_after(), Some(secs(2.0)));
}

#[test]
fn cancelling_refunds_the_last_reservation_at_once_and_reserves_no_time_twice() {
    let (_server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 7/s burst 1");
    assert!(limiter.check("key").is_allowed());
    let before = limiter.peek("key");
    let mut queries: Vec<_> = (0..3).map(|_| enqueue_waiter(&limiter, "key", 1)).collect();
    while queries.pop().is_some() {}
    assert_eq!(limiter.peek("key"), before);

    let limiter = create_shared_limiter(&store, "leaky-bucket 1/s queue 5");
    let [a, b, c] = [(); 3].map(|()| enqueue_waiter(&limiter, "queue", 1));
    drop(b);
    assert_eq!(
        get_start_times(vec![a, c, enqueue_waiter(&limiter, "queue", 1)], &clock),
        [0, 20, 30]
    );
}

#[test]
fn waiters_on_any_nodes_that_cancel_in_any_order_leave_no_queue() {
    let (server, store, clock) = start_with_manual_clock();
    let other = Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
    let rule_texts = [
        "token-bucket 10/s",
        "leaky-bucket 10/s",
        "fixed-window 10/s",
        "sliding-window 10/s",
    ];
    for (seed, text) in (0..)
        .zip(
            rule_texts
                .into_iter()
                .chain(["gcra 10/s; fixed-window 20/3s"])
                .cycle(),
        )
        .take(10)
    {
        let nodes = [
            create_shared_limiter(&store, text),
            create_shared_limiter(&other, text),
        ];
        let key = &seed.to_string();
        assert!(
            [key, "untouched"]
                .iter()
                .all(|&key| nodes[0].reset(key).is_allowed()
                    && nodes[0].check_n(key, 10).is_allowed())
        );
        let mut queries: Vec<_> = (0..1000)
            .map(|index| enqueue_waiter(&nodes[index % 2], key, 1))
            .collect();
        // The first waiter starts at its scheduled time, and all the others cancel.
        let first = queries.remove(0);
        let control = enqueue_waiter(&nodes[0], "untouched", 1);
        if seed >= 5 {
            fastrand::Rng::with_seed(seed).shuffle(&mut queries);
        }
        queries.drain(..500);
        for mut query in [first, control] {
            while query.poll(Waker::noop()).is_continue() {
                clock.advance(secs(0.1));
            }
        }
        drop(queries);
        wait_until(text, || {
            nodes[0].peek_n(key, 10) == nodes[0].peek_n("untouched", 10)
        });
    }
}

#[test]
fn a_queue_ends_although_the_rule_has_changed() {
    let (_server, store, _clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 1/s");
    let mut queries: Vec<_> = (0..100)
        .map(|_| enqueue_waiter(&limiter, "key", 1))
        .collect();
    limiter
        .set_rules(&parse_rules("token-bucket 1/2s"))
        .unwrap();
    queries.push(enqueue_waiter(&limiter, "key", 1));
    drop(queries);
    wait_until("an empty queue", || {
        limiter.peek("key").retry_after() == Some(secs(2.0))
    });
}

#[test]
fn a_waiter_whose_node_has_died_does_not_block_the_queue() {
    let (_server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 10/s");
    assert!(limiter.check_n("key", 10).is_allowed());
    let mut queries: Vec<_> = (0..500)
        .map(|_| enqueue_waiter(&limiter, "key", 1))
        .collect();
    std::mem::forget(queries.remove(0));
    drop(queries);
    clock.advance(secs(1.5));
    wait_until("an empty queue", || limiter.peek("key").remaining() == 9);
}

#[test]
fn a_key_keeps_its_expiry_when_its_queue_ends() {
    let server = Server::start(&[]);
    let limiter = create_shared_limiter(&connect(&server.url()), "token-bucket 1000/day");
    assert!(limiter.check_n("key", 1000).is_allowed());
    limiter
        .set_rules(&parse_rules("token-bucket 20/s burst 1"))
        .unwrap();
    assert_eq!(count_admitted(2, || limiter.wait("key", 1, secs(9.0))), 2);
    assert!(limiter.peek_n("key", 0).is_allowed());
    assert!(server.query::<i64>("TTL limitry:1:limit:t:key") > 80_000);
}

#[test]
fn a_wait_that_is_dropped_in_flight_is_cancelled_when_its_reply_comes() {
    let (server, store, _clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 1/s");
    assert!(limiter.check("key").is_allowed());
    server.suspend();
    let mut query = limiter.start(
        "key",
        Operation::Wait {
            cost: 1,
            max_wait: secs(9.0),
        },
    );
    assert!(query.poll(Waker::noop()).is_continue());
    std::thread::sleep(secs(0.05));
    drop(query);
    server.resume();
    wait_until("the cancellation", || {
        limiter.peek("key").retry_after() == Some(secs(1.0))
    });
}

#[test]
fn a_rule_change_keeps_the_queued_reservations() {
    let (_server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 1/s burst 1");
    let mut queries: Vec<_> = (0..4).map(|_| enqueue_waiter(&limiter, "key", 1)).collect();
    limiter
        .set_rules(&parse_rules("token-bucket 10/s burst 2"))
        .unwrap();
    assert_eq!(count_admitted(5, || limiter.check("key")), 0);
    queries.extend([
        enqueue_waiter(&limiter, "key", 1),
        enqueue_waiter(&limiter, "key", 1),
    ]);
    assert_eq!(get_start_times(queries, &clock), [0, 10, 20, 30, 30, 31]);
}

#[tokio::test]
async fn waits_are_paced_on_the_real_clock() {
    let server = Server::start(&[]);
    let limiter = create_shared_limiter(&connect(&server.url()), "leaky-bucket 20/s queue 1");
    let start = Instant::now();
    for _ in 0..3 {
        assert_eq!(limiter.wait("key", 1, secs(9.0)).verdict(), Allow);
        assert_eq!(
            limiter.wait_async("key", 1, secs(9.0)).await.verdict(),
            Allow
        );
    }
    assert!(start.elapsed() >= secs(0.25));
}
