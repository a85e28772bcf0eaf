//! The counters and the most denied keys that the processes of a host file share. Each registry
//! simulates one process.

use std::fs;

use limitry::Registry;
use serde_json::{Value, json};

use crate::host::Host;
use crate::support::{count_admitted, secs, sum_over_threads};
use crate::{get_metric, get_outcome_count, parse_ip};

const LIMITS: &str = "[limit.a]
    rules = 'fixed-window 5000/day'
    plans.pro = 'fixed-window 9000/day'
    [limit.b]
    rules = 'fixed-window 1/day'";

fn open_registry(host: &Host) -> Registry {
    Registry::with_clock_and_backends(host.create_rules(LIMITS), &host.clock).unwrap()
}

/// Returns each of the most denied keys of the limit `name`, with its count.
fn list_denied_keys(registry: &Registry, name: &str) -> Value {
    let (_, body) = registry.admin(&format!("limit={name}"));
    let report: Value = serde_json::from_str(&body).unwrap();
    let keys = report["limits"][0]["most_refused"].as_array().unwrap();
    keys.iter()
        .map(|key| json!([key["key"], key["refusals"]]))
        .collect()
}

#[test]
fn counters_cover_every_process_and_outlast_them() {
    let host = Host::new();
    sum_over_threads(6, |_| {
        let limit = open_registry(&host).limit("a");
        let _ = limit.plan("pro").check("other");
        let _ = limit.plan("unknown").check("other");
        count_admitted(2000, || limit.check("key"))
    });
    let registry = open_registry(&host);
    for _ in 0..2 {
        assert_eq!(get_outcome_count(&registry, "allowed"), 5006);
        assert_eq!(get_outcome_count(&registry, "refused"), 7000);
        for (series, expected) in [
            (
                r#"decisions_total{limit="a",outcome="allowed",plan="pro"}"#,
                6.0,
            ),
            (r#"decisions_total{limit="b",outcome="allowed"}"#, 0.0),
            (r#"unknown_plan_calls_total{limit="a"}"#, 6.0),
        ] {
            assert_eq!(get_metric(&registry, series), expected, "{series}");
        }
        let changed_rules = host.create_rules(&LIMITS.replace("5000/day", "7/min"));
        registry.reload(changed_rules).unwrap();
    }
}

#[test]
fn the_most_denied_keys_cover_every_process() {
    let host = Host::new();
    let long_key = "k".repeat(200);
    for _ in 0..3 {
        let limit = open_registry(&host).limit("b");
        count_admitted(5, || limit.check("alice"));
        count_admitted(4, || limit.check(7_u64));
        count_admitted(3, || limit.check(parse_ip("10.0.0.1")));
        count_admitted(2, || limit.check(&long_key));
    }
    let registry = open_registry(&host);
    assert_eq!(
        list_denied_keys(&registry, "b"),
        json!([
            ["alice", 14],
            ["7", 11],
            ["10.0.0.1", 8],
            [long_key[..128], 5]
        ])
    );
    assert_eq!(list_denied_keys(&registry, "a"), json!([]));
    host.clock.advance(secs(120.0));
    assert_eq!(list_denied_keys(&registry, "b"), json!([]));
}

#[test]
fn undefined_names_take_no_space_in_the_file() {
    let host = Host::new();
    let registry = open_registry(&host);
    let old_size = fs::metadata(&host.path).unwrap().len();
    let limits: Vec<_> = (0..100)
        .map(|index| registry.limit(&format!("name {index}")))
        .collect();
    registry.reload(host.create_rules(LIMITS)).unwrap();
    assert!(
        limits
            .iter()
            .all(|limit| limit.check("key").is_unknown_limit())
    );
    assert_eq!(fs::metadata(&host.path).unwrap().len(), old_size);
}

#[test]
fn damaged_statistics_affect_no_decision() {
    // In a file for 1,000 keys, the first offset is in the directory's unused cells, and the second
    // is its start. With no directory, the counts are the process's own.
    for (offset, expected_count) in [(250_000, u64::MAX), (244_096, 1)] {
        let host = Host::new();
        let _ = open_registry(&host).limit("b").check("key");
        let mut bytes = fs::read(&host.path).unwrap();
        bytes[offset..].fill(0xff);
        fs::write(&host.path, bytes).unwrap();
        let registry = open_registry(&host);
        assert!(!registry.limit("b").check("key").is_allowed());
        assert!(registry.limit("a").check("key").is_allowed());
        assert_eq!(get_outcome_count(&registry, "allowed"), expected_count);
        assert_eq!(registry.admin("").0, 200);
    }
}
