//! Which processes count as nodes. Forked workers are tested in `capi/tests/c/shared.c`.

use std::time::Instant;

use limitry::{SharedLimiter, Store};

use crate::server::Server;
use crate::support::{count_admitted, secs};
use crate::{
    connect, create_shared_limiter, create_test_settings, parse_rules, wait_until, wait_until_down,
};

const RULE: &str = "fixed-window 120/100days";

#[test]
fn a_node_that_has_never_been_counted_takes_a_tenth() {
    let server = Server::stopped(&[]);
    for (nodes, share) in [(0, 12), (1, 120), (3, 40), (30, 4)] {
        let mut settings = create_test_settings();
        settings.nodes = nodes;
        let limiter = create_shared_limiter(
            &Store::with_settings(&server.url(), settings).unwrap(),
            RULE,
        );
        assert_eq!(
            count_admitted(200, || limiter.check("key")),
            share,
            "{nodes}"
        );
    }
}

#[test]
fn only_the_nodes_that_use_a_limit_divide_it() {
    let mut server = Server::start(&[]);
    let stores = [(); 6].map(|()| connect(&server.url()));
    let names = ["search", "search", "upload", "upload", "upload"];
    let limiters: Vec<_> = stores
        .iter()
        .zip(names)
        .map(|(store, name)| SharedLimiter::new(store, name, &parse_rules(RULE)).unwrap())
        .collect();
    wait_until("2 and 3", || {
        stores[..5]
            .iter()
            .map(|store| store.health().nodes)
            .eq([2, 2, 3, 3, 3])
    });
    server.kill();
    for store in &stores {
        wait_until_down(store);
    }
    let shares: Vec<_> = limiters
        .iter()
        .map(|limiter| count_admitted(200, || limiter.check("key")))
        .collect();
    assert_eq!(shares, [60, 60, 40, 40, 40]);
}

#[test]
fn a_stall_of_redis_lowers_no_count() {
    let server = Server::start(&[]);
    let stores = [(); 4].map(|()| connect(&server.url()));
    let limiters = stores
        .each_ref()
        .map(|store| create_shared_limiter(store, RULE));
    let get_counts = || stores.each_ref().map(|store| store.health().nodes);
    let expect_full_count_for = |duration| {
        let start = Instant::now();
        while start.elapsed() < duration {
            assert_eq!(get_counts(), [4; 4]);
            // Calls keep the nodes from registering for an idle interval.
            for limiter in &limiters {
                let _ = limiter.peek("key");
            }
            std::thread::sleep(secs(0.005));
        }
    };
    wait_until("a node count of 4", || get_counts() == [4; 4]);
    expect_full_count_for(secs(2.0));
    server.suspend();
    std::thread::sleep(secs(1.2));
    server.resume();
    expect_full_count_for(secs(1.0));
}

#[test]
fn healthy_nodes_cause_no_errors() {
    let server = Server::start(&[]);
    let mut connection = server.connection();
    redis::cmd("CONFIG")
        .arg("RESETSTAT")
        .exec(&mut connection)
        .unwrap();
    let limiter = create_shared_limiter(&connect(&server.url()), RULE);
    assert!(limiter.check("key").is_allowed());
    std::thread::sleep(secs(1.0));
    let errors: String = redis::cmd("INFO")
        .arg("errorstats")
        .query(&mut connection)
        .unwrap();
    assert!(!errors.contains("errorstat_"), "{errors}");
}

#[test]
fn nodes_with_many_limits_count_each_other_for_all_of_them() {
    let mut server = Server::start(&[]);
    let create_node = |limits: usize| {
        let store = connect(&server.url());
        let create_limiter = |name: usize| {
            SharedLimiter::new(&store, &name.to_string(), &parse_rules(RULE)).unwrap()
        };
        (
            (0..limits).map(create_limiter).collect::<Vec<_>>(),
            store.clone(),
        )
    };
    let fleet = [200, 200, 200, 2].map(create_node);
    wait_until("a node count of 4", || {
        fleet.iter().all(|(_, store)| store.health().nodes == 4)
    });
    std::thread::sleep(secs(2.0));
    server.kill();
    for (_, store) in &fleet {
        wait_until_down(store);
    }
    for limit in [0, 1, 100, 199] {
        let holders = fleet.iter().filter_map(|(limiters, _)| limiters.get(limit));
        assert!(
            holders
                .map(|limiter| count_admitted(200, || limiter.check("key")))
                .all(|share| share == 30),
            "{limit}"
        );
    }
}
