//! Outgoing calls that wait for a permit in Redis.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use limitry::{Key, Limit, Registry};

use crate::server::Server;

fn load_limit(server: &Server, rules: &str) -> Limit {
    let redis = format!("redis = {{ url = '{}', deadline = '10s' }}", server.url());
    Registry::new(format!("{redis}\nlimit.v.rules = {rules}"))
        .unwrap()
        .limit("v")
}

#[test]
fn looping_workers_take_redis_permits_in_order() {
    let server = Server::start(&[]);
    let limit = load_limit(&server, "'in-flight 2'");
    let order = Mutex::new(Vec::new());
    let held_permits = [(); 2].map(|()| limit.enter("key", 1).unwrap());
    std::thread::scope(|scope| {
        for worker_index in 0..6 {
            let limit = &limit;
            let order = &order;
            let start_wait = || limit.wait_to_enter(Key::Bytes(b"key"), 1, Duration::MAX);
            let mut query = start_wait();
            scope.spawn(move || {
                for _ in 0..20 {
                    let permit = query.permit().unwrap();
                    order.lock().unwrap().push(worker_index);
                    std::thread::sleep(Duration::from_millis(2));
                    drop(permit);
                    query = start_wait();
                }
            });
        }
        std::thread::sleep(Duration::from_millis(50));
        drop(held_permits);
    });
    let mut call_counts = [0; 6];
    for &worker_index in &order.lock().unwrap()[..60] {
        call_counts[worker_index] += 1;
    }
    assert!(
        call_counts.iter().all(|&count| count >= 5),
        "{call_counts:?}"
    );
}

#[test]
fn a_waiter_gets_a_permit_that_another_node_releases() {
    let server = Server::start(&[]);
    let [local, remote] = [(); 2].map(|()| load_limit(&server, "'in-flight 1'"));
    let permit = remote.enter("key", 1).unwrap();
    let start_wait = |max_wait| local.wait_to_enter(Key::Bytes(b"key"), 1, max_wait);
    assert!(!start_wait(Duration::from_millis(30)).finish().is_allowed());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| start_wait(Duration::from_secs(20)).finish());
        std::thread::sleep(Duration::from_millis(50));
        drop(permit);
        assert!(waiter.join().unwrap().is_allowed());
    });
}

#[test]
fn a_call_that_would_miss_its_deadline_in_redis_fails_at_once() {
    for is_redis_up in [true, false] {
        for rules in [
            "'gcra 1/30s'",
            "'sliding-window 1/30s'",
            "['leaky-bucket 1/30s', 'in-flight 9']",
        ] {
            let server = if is_redis_up {
                Server::start(&[])
            } else {
                Server::stopped(&[])
            };
            let limit = load_limit(&server, rules);
            let start = Instant::now();
            let enter = |()| {
                limit
                    .wait_to_enter(Key::Bytes(b"key"), 1, Duration::from_secs(20))
                    .finish()
            };
            assert_eq!(
                [(); 2].map(enter).map(|decision| decision.is_allowed()),
                [true, false]
            );
            assert!(
                start.elapsed() < Duration::from_secs(8),
                "{rules}, Redis is up: {is_redis_up}"
            );
        }
    }
}
