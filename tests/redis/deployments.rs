//! Sentinel and Cluster.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use limitry::Source::{Fallback, Redis};
use limitry::{SharedLimiter, Store};

use crate::server::Server;
use crate::support::{count_admitted, secs, sum_over_threads};
use crate::{connect, create_shared_limiter, create_test_settings, expect_source, wait_until};

const RULE: &str = "token-bucket 1/day burst 1000000";

fn get_usage(limiter: &SharedLimiter, key: &str) -> u64 {
    1_000_000 - expect_source(Redis, limiter.peek(key)).remaining()
}

#[test]
fn sentinel_failovers_are_followed() {
    let first = Server::start(&["repl-diskless-sync-delay 0"]);
    let mut second = Server::start(&[&format!("replicaof 127.0.0.1 {}", first.port)]);
    wait_until("replication", || {
        second
            .query::<String>("INFO replication")
            .contains("master_link_status:up")
    });
    let sentinel = Server::start(&[
        &format!("sentinel monitor main 127.0.0.1 {} 1", first.port),
        "user watcher on >s3cret +@all",
    ]);
    let stopped_sentinel = Server::stopped(&[]);
    let url = format!(
        "redis://127.0.0.1:{},127.0.0.1:{}?sentinel=",
        stopped_sentinel.port, sentinel.port
    );
    let error = Store::with_settings(&(url.clone() + "other"), create_test_settings()).unwrap_err();
    assert!(
        error.to_string().contains("no primary by that name"),
        "{error}"
    );

    let store = connect(&(url + "main&sentinel_user=watcher&sentinel_password=s3cret"));
    let limiter = create_shared_limiter(&store, RULE);
    assert_eq!(
        count_admitted(10, || expect_source(Redis, limiter.check("key"))),
        10
    );
    wait_until("the replica's copy", || second.keys().len() == 1);

    // The old primary keeps its sockets open, and keeps accepting writes.
    let mut connection = sentinel.connection();
    wait_until("a failover", || {
        redis::cmd("SENTINEL")
            .arg("FAILOVER")
            .arg("main")
            .exec(&mut connection)
            .is_ok()
    });
    let primary = || {
        sentinel
            .query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main")
            .1
    };
    wait_until("the promotion", || primary() == second.port);
    let is_followed = || limiter.check("probe").source() == Redis && second.keys().len() == 2;
    assert!(wait_until("the new primary", is_followed) < secs(2.0));
    assert_eq!(get_usage(&limiter, "key"), 10);

    second.kill();
    wait_until("down", || store.health().problem.is_some());
    assert!(expect_source(Fallback, limiter.check("outage")).is_allowed());
    second.restart();
    second.execute("REPLICAOF NO ONE");
    assert!(wait_until("resumption", || limiter.peek("probe").source() == Redis) < secs(2.0));
    assert_eq!(get_usage(&limiter, "outage"), 1);
}

pub fn start_cluster() -> [Server; 3] {
    let node = |()| {
        Server::start(&[
            "cluster-enabled yes",
            "user blind on >s3cret ~* +@all -cluster",
        ])
    };
    let nodes = [(); 3].map(node);
    join_cluster(&nodes, nodes.each_ref().map(|node| node.port));
    nodes
}

/// Joins `nodes` into a cluster, in which they are addressed by `ports`.
pub fn join_cluster(nodes: &[Server; 3], ports: [u16; 3]) {
    for (index, node) in nodes.iter().enumerate() {
        let slots: Vec<_> = (0..16_384)
            .filter(|slot| slot * 3 / 16_384 == index)
            .collect();
        redis::cmd("CLUSTER")
            .arg("ADDSLOTS")
            .arg(slots)
            .exec(&mut node.connection())
            .unwrap();
        node.execute(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
    }
    for (from, to) in [(0, 1), (0, 2), (1, 2)] {
        nodes[from].execute(&format!("CLUSTER MEET 127.0.0.1 {}", ports[to]));
    }
    let is_ready = |node: &Server| {
        node.query::<String>("CLUSTER INFO")
            .contains("cluster_state:ok")
    };
    wait_until("the cluster", || nodes.iter().all(is_ready));
}

#[test]
fn a_cluster_is_exact_for_any_key_and_loses_only_a_dead_nodes_keys() {
    let nodes = start_cluster();
    let unusual_keys = ["", "{}", "a}b", "{x}y", "{x}z"].map(String::from);
    let keys: Vec<_> = (0..100)
        .map(|number| format!("{{tag}}{number}"))
        .chain(unusual_keys)
        .collect();
    // The second user may not list the slots, and learns them from redirections.
    for (round, login) in ["", "blind:s3cret@"].into_iter().enumerate() {
        let store = connect(&format!("redis://{login}127.0.0.1:{}", nodes[round].port));
        let limiter = SharedLimiter::new(
            &store,
            &round.to_string(),
            &crate::parse_rules("sliding-window 5/day; token-bucket 9/day"),
        )
        .unwrap();
        let admitted = sum_over_threads(16, |thread| {
            let mut keys = keys.iter().cycle().skip(thread as usize * 7);
            count_admitted(105, || {
                expect_source(Redis, limiter.check(keys.next().unwrap()))
            })
        });
        assert_eq!(admitted, 5 * 105);
    }
    assert!(nodes.iter().all(|node| node.keys().len() > 30));

    let mut settings = create_test_settings();
    settings.deadline = secs(0.5);
    let url = format!(
        "redis://127.0.0.1:{},127.0.0.1:{}",
        nodes[0].port, nodes[1].port
    );
    let [store, other_store] =
        [(); 2].map(|()| Store::with_settings(&url, settings.clone()).unwrap());
    let limiter = create_shared_limiter(&store, RULE);
    let _other_limiter = create_shared_limiter(&other_store, RULE);
    wait_until("a node count of 2", || store.health().nodes == 2);
    nodes[0].suspend();
    wait_until("down", || store.health().problem.is_some());
    let fallback_count = keys
        .iter()
        .filter(|key| limiter.check(key).source() == Fallback)
        .count();
    assert!((15..55).contains(&fallback_count), "{fallback_count}");
    nodes[0].resume();
    assert!(wait_until("up", || store.health().problem.is_none()) < secs(2.0));
    assert!(keys.iter().all(|key| get_usage(&limiter, key) == 1));
}

#[test]
fn a_slot_moves_under_load_and_every_call_is_counted_once() {
    let nodes = start_cluster();
    let limiter = create_shared_limiter(&connect(&nodes[0].url()), RULE);
    let mut connection = nodes[0].connection();
    let mut get_slot = |key: &String| {
        let stored = format!("limitry:1:limit:t:{key}");
        redis::cmd("CLUSTER")
            .arg("KEYSLOT")
            .arg(stored)
            .query::<u16>(&mut connection)
            .unwrap()
    };
    let slot = get_slot(&"0".into());
    let keys: Vec<_> = (0..)
        .map(|number: u32| number.to_string())
        .filter(|key| get_slot(key) == slot)
        .take(3)
        .collect();
    let owner = usize::from(slot) * 3 / 16_384;
    let source = &nodes[owner];
    let target = &nodes[(owner + 1) % 3];
    let [source_id, target_id] = [source, target].map(|node| node.query::<String>("CLUSTER MYID"));

    let is_migrating = AtomicBool::new(false);
    let is_done = AtomicBool::new(false);
    let admitted = sum_over_threads(10, |thread| {
        let mut admitted = 0;
        if thread == 9 {
            let execute_after_delay = |node: &Server, command: String| {
                std::thread::sleep(secs(0.1));
                node.execute(&command);
            };
            execute_after_delay(
                target,
                format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"),
            );
            execute_after_delay(
                source,
                format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"),
            );
            is_migrating.store(true, Relaxed);
            for key in source.keys() {
                execute_after_delay(
                    source,
                    format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port),
                );
            }
            for node in [target, source] {
                execute_after_delay(node, format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
            }
            std::thread::sleep(secs(0.4));
            is_done.store(true, Relaxed);
        }
        while !is_done.load(Relaxed) {
            // The third key is first used while the slot is migrating.
            let key = &keys[thread as usize % if is_migrating.load(Relaxed) { 3 } else { 2 }];
            admitted += count_admitted(1, || expect_source(Redis, limiter.check(key)));
        }
        admitted
    });
    assert_eq!(
        keys.iter().map(|key| get_usage(&limiter, key)).sum::<u64>(),
        admitted
    );
    assert_eq!((source.keys().len(), target.keys().len()), (0, 3));
}
