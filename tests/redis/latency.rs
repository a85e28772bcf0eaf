//! A Redis with high latency. Times are ten times those of a deployment, so that a busy machine can
//! meet them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;

use limitry::Source::{self, Redis};
use limitry::{Fallback, Store, StoreSettings};

use crate::delay_proxy::DelayProxy;
use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs, sum_over_threads};
use crate::{
    connect, create_shared_limiter, expect_source, parse_rules, wait_until, wait_until_down,
    wait_until_up,
};

fn connect_with_deadline(url: &str, deadline_seconds: f64, fallback: Fallback) -> Store {
    let mut settings = StoreSettings::default();
    settings.deadline = secs(deadline_seconds);
    settings.fallback = fallback;
    Store::with_settings(url, settings).unwrap()
}

#[test]
fn a_call_takes_one_round_trip_and_waits_for_no_other() {
    let server = Server::start(&[]);
    let proxy = DelayProxy::new(server.port, secs(0.0));
    let store = connect_with_deadline(&proxy.url, 0.6, Fallback::Local);
    let limiter = create_shared_limiter(&store, "token-bucket 1000/day");
    proxy.set(secs(0.4));
    let admitted = sum_over_threads(16, |thread| {
        sleep(secs(0.025) * thread as u32);
        count_admitted(5, || expect_source(Redis, limiter.check(thread % 4)))
    });
    assert_eq!((admitted, store.health().problem), (80, None));
}

#[test]
fn redis_counts_what_was_admitted_when_its_replies_are_late() {
    let server = Server::start(&[]);
    let proxy = DelayProxy::new(server.port, secs(0.0));
    let direct = connect(&server.url());
    for (fallback, admitted) in [(Fallback::Refuse, 0), (Fallback::Allow, 8)] {
        let delayed = connect_with_deadline(&proxy.url, 0.2, fallback);
        let limits = ALGORITHMS.map(|algorithm| {
            let name = format!("{algorithm}{admitted}");
            let rules = parse_rules(&format!("{algorithm} 100/100days"));
            [&delayed, &direct]
                .map(|store| limitry::SharedLimiter::new(store, &name, &rules).unwrap())
        });
        wait_until_up(&delayed);
        proxy.set(secs(0.7));
        let admitted_count = AtomicU64::new(0);
        sum_over_threads(32, |thread| {
            let decision = expect_source(
                Source::Fallback,
                limits[thread as usize % 4][0].check("key"),
            );
            admitted_count.fetch_add(decision.is_allowed().into(), Relaxed)
        });
        assert_eq!(admitted_count.into_inner(), 4 * admitted);
        assert!(delayed.health().problem.is_some());
        // These overtake the late calls.
        proxy.set(secs(0.0));
        for [_, direct] in &limits {
            assert!(direct.check_n("key", 3).is_allowed());
        }
        wait_until_up(&delayed);
        for [delayed, _] in &limits {
            wait_until(&format!("{delayed:?}"), || {
                delayed.peek("key").remaining() == 97 - admitted
                    && delayed.peek("key").source() == Redis
            });
        }
    }
}

#[test]
fn a_redis_that_is_slower_than_the_deadline_still_counts_the_nodes() {
    let server = Server::start(&[]);
    let proxy = DelayProxy::new(server.port, secs(0.06));
    let stores = [(); 4].map(|()| Store::new(&proxy.url).unwrap());
    let fleet = stores
        .each_ref()
        .map(|store| create_shared_limiter(store, "fixed-window 120/100days"));
    wait_until("a node count of 4", || {
        stores.iter().all(|store| store.health().nodes == 4)
    });
    for store in &stores {
        wait_until_down(store);
    }
    wait_until("the cause", || {
        stores[0].health().problem.unwrap().contains("latency of")
    });
    assert_eq!(
        fleet
            .iter()
            .map(|limiter| count_admitted(200, || limiter.check("key")))
            .sum::<u64>(),
        120
    );
}
