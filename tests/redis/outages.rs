//! For each way in which one server fails: calls return by the deadline, nothing is charged twice,
//! and the store recovers.

use std::task::Waker;
use std::time::{Duration, Instant};

use limitry::Source::{Fallback, Redis};
use limitry::{Operation, SharedLimiter, Store, StoreSettings};

use crate::proxy::{Mode, Proxy};
use crate::server::Server;
use crate::support::{count_admitted, secs, sum_over_threads};
use crate::{connect, create_shared_limiter, expect_source, wait_until};

const DEADLINE: Duration = Duration::from_millis(200);
/// For a machine that runs other tests meanwhile. `make soak` measures the real overshoot.
const DEADLINE_TOLERANCE: Duration = Duration::from_millis(250);
const RULE: &str = "token-bucket 1/day burst 1000";

fn connect_with_short_deadline(url: &str) -> (Store, SharedLimiter) {
    let mut settings = StoreSettings::default();
    settings.deadline = DEADLINE;
    let store = Store::with_settings(url, settings).unwrap();
    let limiter = create_shared_limiter(&store, RULE);
    (store, limiter)
}

fn assert_timely_fallback(limiter: &SharedLimiter) -> u64 {
    let start = Instant::now();
    let decision = expect_source(Fallback, limiter.check("key"));
    assert!(
        start.elapsed() < DEADLINE + DEADLINE_TOLERANCE,
        "{:?}",
        start.elapsed()
    );
    decision.is_allowed().into()
}

/// Waits until Redis decides again, and returns the usage of `key` there.
fn wait_for_recovery_and_get_usage(limiter: &SharedLimiter) -> u64 {
    assert!(wait_until("resumption", || limiter.peek("other").source() == Redis) < secs(2.0));
    1000 - expect_source(Redis, limiter.peek("key")).remaining()
}

fn is_decided_immediately(limiter: &SharedLimiter) -> bool {
    limiter
        .start("other", Operation::Peek(1))
        .decision()
        .is_some()
}

#[test]
fn a_suspended_server_delays_no_call_past_the_deadline_and_charges_none_twice() {
    let server = Server::start(&[]);
    let (store, limiter) = connect_with_short_deadline(&server.url());
    wait_for_recovery_and_get_usage(&limiter);
    server.suspend();
    assert_eq!(
        sum_over_threads(64, |_| assert_timely_fallback(&limiter)),
        64
    );
    wait_until("known to be down", || is_decided_immediately(&limiter));
    for _ in 0..300 {
        assert!(is_decided_immediately(&limiter));
        std::thread::sleep(secs(0.005));
    }
    assert!(
        store
            .health()
            .problem
            .unwrap()
            .contains("no reply before the timeout")
    );
    server.resume();
    assert_eq!(wait_for_recovery_and_get_usage(&limiter), 64);
}

#[tokio::test]
async fn a_suspended_server_delays_no_task_past_the_deadline() {
    let server = Server::start(&[]);
    let (_store, limiter) = connect_with_short_deadline(&server.url());
    server.suspend();
    let start = Instant::now();
    assert!(expect_source(Fallback, limiter.check_async("key", 1).await).is_allowed());
    assert!(start.elapsed() < DEADLINE + DEADLINE_TOLERANCE);
}

#[test]
fn a_service_starts_without_redis_and_follows_it_through_kills_and_restarts() {
    let mut server = Server::stopped(&[]);
    let (store, limiter) = connect_with_short_deadline(&server.url());
    for _ in 0..3 {
        wait_until("down", || store.health().problem.is_some());
        assert_eq!(
            (0..10)
                .map(|_| assert_timely_fallback(&limiter))
                .sum::<u64>(),
            10
        );
        server.restart();
        assert_eq!(wait_for_recovery_and_get_usage(&limiter), 10);
        server.kill();
    }
}

#[test]
fn a_service_starts_while_redis_is_suspended() {
    let server = Server::start(&[]);
    server.suspend();
    let (_store, limiter) = connect_with_short_deadline(&server.url());
    assert!(is_decided_immediately(&limiter));
    server.resume();
    assert_eq!(wait_for_recovery_and_get_usage(&limiter), 0);
}

#[test]
fn flushed_scripts_and_closed_connections_cost_no_decision() {
    let server = Server::start(&[]);
    let limiter = create_shared_limiter(&connect(&server.url()), RULE);
    for command in ["SCRIPT FLUSH", "CLIENT KILL TYPE normal"].repeat(3) {
        server.execute(command);
        assert_eq!(
            sum_over_threads(8, |_| count_admitted(5, || expect_source(
                Redis,
                limiter.check("key")
            ))),
            40
        );
    }
    assert_eq!(wait_for_recovery_and_get_usage(&limiter), 240);
}

#[test]
fn a_server_that_refuses_writes_is_down_until_it_takes_them() {
    let server = Server::start(&[]);
    let stopped_primary = Server::stopped(&[]);
    let store = connect(&server.url());
    let limiter = create_shared_limiter(&store, RULE);
    let demote = format!("REPLICAOF 127.0.0.1 {}", stopped_primary.port);
    let mut faults = vec![
        ("CONFIG SET maxmemory 1", "OOM", "CONFIG SET maxmemory 0"),
        (&demote, "READONLY", "REPLICAOF NO ONE"),
    ];
    // Before Redis 7.0, this setting does not apply to a script's writes.
    if !server
        .query::<String>("INFO server")
        .contains("redis_version:6.")
    {
        faults.push((
            "CONFIG SET min-replicas-to-write 1",
            "NOREPLICAS",
            "CONFIG SET min-replicas-to-write 0",
        ));
    }
    for (round, (fault, code, fix)) in (1..).zip(faults) {
        server.execute(fault);
        assert_eq!(
            count_admitted(3, || expect_source(Fallback, limiter.check("key"))),
            3,
            "{code}"
        );
        for _ in 0..100 {
            assert!(is_decided_immediately(&limiter), "{code}");
            std::thread::sleep(secs(0.005));
        }
        let error_message = store.health().problem.unwrap();
        assert!(error_message.contains(code), "{error_message}");
        server.execute(fix);
        // Redis replied that the first call did not run, so that call is charged too.
        assert_eq!(
            wait_for_recovery_and_get_usage(&limiter),
            3 * round,
            "{code}"
        );
    }
}

#[test]
fn a_call_whose_reply_is_lost_is_charged_once() {
    let server = Server::start(&[]);
    let proxy = Proxy::new(&server);
    let limiter = create_shared_limiter(&connect(&proxy.url), RULE);
    assert!(expect_source(Redis, limiter.check("key")).is_allowed());
    proxy.set(Mode::DropOneReply);
    assert!(expect_source(Fallback, limiter.check("key")).is_allowed());
    assert!(expect_source(Fallback, limiter.check("key")).is_allowed());
    // The charge for the last check is sent with the next peek, whose reply is lost too.
    proxy.set(Mode::DropOneReply);
    wait_until("resumption", || limiter.peek("key").source() == Redis);
    assert_eq!(wait_for_recovery_and_get_usage(&limiter), 3);
}

#[test]
fn a_reply_that_arrives_byte_by_byte_does_not_outlast_the_deadline() {
    let server = Server::start(&[]);
    let proxy = Proxy::new(&server);
    let (_store, limiter) = connect_with_short_deadline(&proxy.url);
    assert_eq!(wait_for_recovery_and_get_usage(&limiter), 0);
    proxy.set(Mode::ByteByByte);
    assert_eq!(assert_timely_fallback(&limiter), 1);
}

#[test]
fn the_queue_is_bounded() {
    let server = Server::start(&[]);
    let limiter = create_shared_limiter(&connect(&server.url()), RULE);
    server.suspend();
    let mut queries: Vec<_> = (0..20_000_u64)
        .map(|key| limiter.start(key, Operation::Check(1)))
        .collect();
    let waiting = queries
        .iter_mut()
        .filter_map(|query| query.poll(Waker::noop()).continue_value())
        .count();
    assert!((16_384..=16_384 + 256).contains(&waiting), "{waiting}");
    server.resume();
    assert_eq!(
        queries
            .into_iter()
            .map(|mut query| query.finish())
            .filter(|decision| decision.source() == Redis)
            .count(),
        waiting
    );
}
