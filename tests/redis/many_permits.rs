//! Keys that hold many permits.

use std::time::Duration;

use fastrand::Rng;
use limitry::Source::Redis;
use limitry::{LimitPermit, Reason, SharedLimiter};

use crate::deployments::start_cluster;
use crate::old_nodes::{OldNode, Release, Request, encode_daily_rule};
use crate::server::Server;
use crate::support::secs;
use crate::{connect, create_shared_limiter, expect_source, parse_rules, start_with_manual_clock};

const ENTER: u8 = 12;
const RELEASE: u8 = 14;

/// Takes permits for `key` until one is denied, or there are `max_count`.
fn take_permits<'a>(
    limiter: &'a SharedLimiter,
    key: &str,
    max_count: usize,
) -> Vec<LimitPermit<'a>> {
    (0..max_count)
        .map_while(|_| limiter.enter(key, 1).ok())
        .collect()
}

/// Returns the microseconds that Redis has spent in scripts.
fn get_script_micros(server: &Server) -> u64 {
    let statistics: String = server.query("INFO commandstats");
    let line = statistics
        .lines()
        .find(|line| line.starts_with("cmdstat_evalsha:"))
        .unwrap();
    line.split_once("usec=")
        .unwrap()
        .1
        .split(',')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn a_call_costs_redis_about_the_same_with_ten_thousand_permits_as_with_five() {
    let server = Server::start(&[]);
    let limiter = create_shared_limiter(
        &connect(&server.url()),
        "token-bucket 1/day burst 1000000; in-flight 20000 hold 1h",
    );
    let _permits = [
        take_permits(&limiter, "few", 5),
        take_permits(&limiter, "many", 10_000),
    ];
    let measure = |key| {
        let start_micros = get_script_micros(&server);
        for _ in 0..20 {
            drop(limiter.enter(key, 1).unwrap());
            assert!(expect_source(Redis, limiter.check(key)).is_allowed());
        }
        get_script_micros(&server) - start_micros
    };
    // The minimum of many rounds is one that no other process has interrupted.
    let rounds: Vec<_> = (0..30).map(|_| ["few", "many"].map(measure)).collect();
    let [few, many] = [0, 1].map(|index| rounds.iter().map(|round| round[index]).min().unwrap());
    assert!(
        many < 2 * few,
        "{many} us with many permits, and {few} us with few"
    );
}

#[test]
fn old_and_new_nodes_count_each_others_permits_exactly() {
    const MAX_PERMITS: u64 = 150;
    let (server, store, clock) = start_with_manual_clock();
    let mut old = OldNode::connect(Release::Second, &server, &clock);
    let text = format!("fixed-window 100000/day; in-flight {MAX_PERMITS}");
    let limiter = SharedLimiter::new(&store, "api", &parse_rules(&text)).unwrap();
    let old_rules = [encode_daily_rule("fixed-window", 100_000)];
    let mut rng = Rng::with_seed(1);
    let mut permits = Vec::new();
    let mut old_leases = Vec::new();
    let mut admitted_count = 0;
    let mut denied_count = 0;
    for step in 0..6000_u64 {
        clock.advance(Duration::from_micros(rng.u64(..2000)));
        // Each phase has its own share of old nodes, and fills or empties the key.
        let is_old = rng.u64(..100) < [0, 3, 50][(step / 1000 % 3) as usize];
        let is_entering = rng.u64(..100) < if step % 1000 < 650 { 80 } else { 20 };
        let mut run_old = |operation, lease| {
            let cost = u64::from(operation == ENTER);
            old.run(
                "key",
                &old_rules,
                Request {
                    operation,
                    cost,
                    lease,
                    max_permits: MAX_PERMITS,
                },
            )
        };
        if is_entering {
            let has_capacity = ((permits.len() + old_leases.len()) as u64) < MAX_PERMITS;
            let is_admitted = if is_old {
                let lease = 1 << 52 | step;
                let is_admitted = run_old(ENTER, lease);
                if is_admitted {
                    old_leases.push(lease);
                }
                is_admitted
            } else if let Ok(permit) = limiter.enter("key", 1) {
                permits.push(permit);
                true
            } else {
                false
            };
            assert_eq!(is_admitted, has_capacity, "step {step}, old: {is_old}");
            if is_admitted {
                admitted_count += 1;
            } else {
                denied_count += 1;
            }
        } else if is_old && !old_leases.is_empty() {
            run_old(
                RELEASE,
                old_leases.swap_remove(rng.usize(..old_leases.len())),
            );
        } else if !permits.is_empty() {
            drop(permits.swap_remove(rng.usize(..permits.len())));
            assert_eq!(
                expect_source(Redis, limiter.peek("key")).remaining(),
                100_000 - admitted_count
            );
        }
    }
    assert!(denied_count > 300, "{denied_count}");
}

#[test]
fn an_old_node_counts_thousands_of_new_permits_and_the_first_release_keeps_them() {
    let (server, store, clock) = start_with_manual_clock();
    let text = "fixed-window 100000/day; in-flight 4500";
    let limiter = SharedLimiter::new(&store, "api", &parse_rules(text)).unwrap();
    let old_rules = [encode_daily_rule("fixed-window", 100_000)];
    let mut permits = take_permits(&limiter, "key", 5000);
    assert_eq!(permits.len(), 4500);
    permits.truncate(3990);
    assert_eq!(limiter.peek("key").remaining(), 95_500);
    assert!(OldNode::connect(Release::First, &server, &clock).check("key", &old_rules, 500));

    let mut old = OldNode::connect(Release::Second, &server, &clock);
    let enter = |&number: &u64| {
        old.run(
            "key",
            &old_rules,
            Request {
                operation: ENTER,
                cost: 1,
                lease: 1 << 52 | number,
                max_permits: 4000,
            },
        )
    };
    assert_eq!((0..20).filter(enter).count(), 10);
    assert_eq!(take_permits(&limiter, "key", 5000).len(), 500);
    assert_eq!(limiter.peek("key").remaining(), 94_490);
}

#[test]
fn permits_that_are_not_renewed_end_and_their_keys_expire() {
    let (server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(
        &store,
        "sliding-window 100000/min; in-flight 300 hold 10min",
    );
    let first_permits = take_permits(&limiter, "key", 200);
    clock.advance(secs(300.0));
    let second_permits = take_permits(&limiter, "key", 200);
    assert_eq!((first_permits.len(), second_permits.len()), (200, 100));
    assert_eq!(limiter.peek("key").reason(), Some(Reason::InFlight));
    clock.advance(secs(301.0));
    assert_eq!(take_permits(&limiter, "key", 300).len(), 200);
    assert!(limiter.reset("key").is_allowed());
    let third_permits = take_permits(&limiter, "key", 300);
    assert_eq!(third_permits.len(), 200);
    let keys: Vec<String> = server.query("KEYS *:t:key*");
    assert_eq!(keys.len(), 2);
    assert!(
        keys.iter()
            .all(|key| server.query::<i64>(&format!("PTTL {key}")) > 0)
    );
}

#[test]
fn many_permits_work_in_a_cluster_and_under_an_acl_without_getrange() {
    let nodes = start_cluster();
    let server = Server::start(&["user app on >s3cret ~limitry:* +@all -getrange"]);
    for url in [
        nodes[0].url(),
        format!("redis://app:s3cret@127.0.0.1:{}", server.port),
    ] {
        let limiter = create_shared_limiter(&connect(&url), "in-flight 200");
        for key in ["a", "{b}", "c"].repeat(2) {
            let permits = take_permits(&limiter, key, 300);
            assert_eq!(
                expect_source(Redis, limiter.peek(key)).reason(),
                Some(Reason::InFlight)
            );
            assert_eq!(permits.len(), 200);
        }
    }
}
