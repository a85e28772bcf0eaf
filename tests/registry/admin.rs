//! The admin handler: the most denied keys, and one key's state.

use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use limitry::{AdminService, Registry, check_all};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::support::{count_admitted, secs, sum_over_threads};
use crate::{create_limit, parse_ip};

fn query_admin(registry: &Registry, query: &str) -> Value {
    let (status, json) = registry.admin(query);
    assert!(
        status == 200
            && json
                .trim_end()
                .bytes()
                .all(|byte| byte.is_ascii_graphic() || byte == b' '),
        "{json}"
    );
    serde_json::from_str(&json).unwrap()
}

fn list_most_denied_keys(registry: &Registry) -> Vec<(String, u64)> {
    let pair = |key: &Value| {
        (
            key["key"].as_str().unwrap().into(),
            key["refusals"].as_u64().unwrap(),
        )
    };
    query_admin(registry, "limit=a")["limits"][0]["most_refused"]
        .as_array()
        .unwrap()
        .iter()
        .map(pair)
        .collect()
}

#[test]
fn every_kind_of_denial_is_counted_for_up_to_two_minutes() {
    for extra_fields in [
        "",
        "blocked = ['nobody']",
        "mode = 'shadow'",
        "lockout = '1s'",
    ] {
        let (registry, limit, clock) = create_limit(&format!(
            "rules = 'gcra 1/h'; plans.pro = 'gcra 2/h burst 1'; {extra_fields}"
        ));
        count_admitted(10, || limit.check("alice"));
        count_admitted(3, || limit.plan("pro").admit("alice", 1).0);
        count_admitted(2, || limit.reserve("alice", 1, Duration::ZERO).decision());
        count_admitted(3, || check_all(&[limit.claim(&7_u64, 1)]));
        count_admitted(9, || limit.peek("alice"));
        let _ = limit.check("bob");
        let expected = vec![("alice".to_owned(), 14), ("7".into(), 2)];
        assert_eq!(list_most_denied_keys(&registry), expected, "{extra_fields}");
        clock.advance(secs(119.0));
        assert_eq!(list_most_denied_keys(&registry), expected, "{extra_fields}");
        clock.advance(secs(1.0));
        assert_eq!(list_most_denied_keys(&registry), [], "{extra_fields}");
    }
}

#[test]
fn heavy_keys_are_found_among_a_flood_of_others() {
    let registry = Registry::new("limit.a.rules = 'gcra 0/s'").unwrap();
    let limit = registry.limit("a");
    sum_over_threads(2, |thread| {
        let mut calls = 0_u64..;
        // Five keys have 1% of the denials each.
        count_admitted(1_000_000, || match calls.next().unwrap() {
            call if call % 100 < 5 => limit.check(call % 100),
            call => limit.check((thread + 1) << 32 | call),
        })
    });
    let mut top = list_most_denied_keys(&registry);
    assert_eq!(top.len(), 20);
    top.truncate(5);
    top.sort();
    for (key, (name, count)) in top.iter().enumerate() {
        assert!(
            *name == key.to_string() && (6000..45_000).contains(count),
            "{top:?}"
        );
    }
}

#[test]
fn reported_keys_are_escaped_and_can_be_queried() {
    let (registry, limit, _clock) = create_limit("rules = 'gcra 1/h'");
    let keys: [&[u8]; 5] = [
        b"\x1b[2J\"<a>\\\n\0",
        "\u{202e}\u{1f600}".as_bytes(),
        b"\xff\0",
        b"10.0.0.1",
        b"hex:00",
    ];
    for (count, key) in (3..).zip(keys) {
        count_admitted(count, || limit.check(key));
    }
    count_admitted(9, || limit.check(parse_ip("2001:db8::7")));
    count_admitted(2, || limit.check("\u{e9}".repeat(999)));
    let reported_keys: Vec<_> = list_most_denied_keys(&registry)
        .into_iter()
        .map(|(key, _)| key)
        .collect();
    let expected = [
        "2001:db8::",
        "text:hex:00",
        "text:10.0.0.1",
        "hex:ff00",
        "\u{202e}\u{1f600}",
        "\x1b[2J\"<a>\\\n\0",
    ];
    assert!(
        reported_keys[..6] == expected && reported_keys[6] == "\u{e9}".repeat(64),
        "{reported_keys:?}"
    );
    for key in expected {
        let encoded: String = key.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let state = &query_admin(&registry, &format!("limit=a&key={encoded}"))["keys"][0];
        assert_eq!(
            (&state["key"], &state["rules"][0]["remaining"]),
            (&json!(key), &json!(0))
        );
    }
    assert!(!registry.metrics().contains("10.0.0.1"));
}

#[test]
fn a_key_query_reports_each_rule_and_consumes_nothing() {
    let rules =
        "rules = ['token-bucket 10/10s', 'fixed-window 50/min', 'in-flight 2']; lockout = '1min'";
    let (registry, limit, clock) = create_limit(&format!(
        "{rules}; exempt = ['bob']; plans.pro = 'token-bucket 10/10s burst 99'"
    ));
    let _permit = limit.enter("alice", 6).unwrap();
    assert!(!limit.check_n("alice", 5).is_allowed());
    clock.advance(secs(1.5));
    let expected = json!({"name": "a", "mode": "enforce", "place": "process", "keys": [{
        "key": "alice", "kind": "text", "listed": null, "locked_out_for_seconds": 58.5,
        "rules": [
            {"rule": "token-bucket 10/10s", "remaining": 5, "whole_in_seconds": 4.5,
             "limit": 10, "used": 5, "reset_in_seconds": 4.5},
            {"rule": "fixed-window 50/min", "remaining": 44, "whole_in_seconds": 58.5,
             "limit": 50, "used": 6, "reset_in_seconds": 58.5},
            {"rule": "in-flight 2 hold 30s", "remaining": 1, "limit": 2, "used": 1},
        ],
    }]});
    assert_eq!(
        [(); 2].map(|()| query_admin(&registry, "limit=a&key=alice")),
        [expected.clone(), expected]
    );
    assert_eq!(
        query_admin(&registry, "limit=a&key=alice&plan=pro")["keys"][0]["rules"][0]["remaining"],
        94
    );
    assert_eq!(
        query_admin(&registry, "key=bob&limit=a")["keys"][0]["listed"],
        "exempt"
    );
    let invalid_queries = [
        "limit=b",
        "limit=a&key=x&plan=max",
        "key=x",
        "limt=a",
        "limit=a&key=hex:f",
        "limit=a&key=10.0.0.*",
    ];
    assert_eq!(
        invalid_queries.map(|query| registry.admin(query).0),
        [404, 404, 400, 400, 400, 400]
    );
}

#[test]
fn a_key_query_under_another_plan_changes_no_balance() {
    let directory = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let host = format!(
        "host = {{ path = {:?}, max_keys = 9 }}",
        directory.path().join("limits")
    );
    for (host_section, algorithm) in ["", &host]
        .into_iter()
        .flat_map(|host_section| [(host_section, "gcra"), (host_section, "sliding-window")])
    {
        let rules = format!("rules = '{algorithm} 3600/10h', plans.pro = '{algorithm} 10/10h'");
        let clock = limitry::ManualClock::new();
        let registry = Registry::with_clock_and_backends(
            format!("{host_section}\nlimit.a = {{ {rules} }}"),
            &clock,
        )
        .unwrap();
        let pro = registry.limit("a").plan("pro").clone();
        assert!(pro.check_n(algorithm, 8).is_allowed());
        let state = query_admin(&registry, &format!("limit=a&key={algorithm}"));
        assert_eq!(state["keys"][0]["rules"][0]["remaining"], 3592);
        clock.advance(secs(60.0));
        assert_eq!(
            pro.peek_n(algorithm, 0).remaining(),
            2,
            "{host_section} {algorithm}"
        );
    }
}

#[test]
fn the_response_is_compact_and_escapes_markup() {
    let (registry, limit, _clock) = create_limit("rules = 'gcra 1/h'");
    count_admitted(2, || limit.check("<&>"));
    let (status, json) = registry.admin("limit=a&key=%3C%26%3E");
    let expected = concat!(
        r#"{"name":"a","mode":"enforce","place":"process","keys":["#,
        r#"{"key":"\u003c\u0026\u003e","kind":"text","listed":null,"rules":["#,
        r#"{"rule":"token-bucket 1/h","remaining":0,"whole_in_seconds":3600,"#,
        r#""limit":1,"used":1,"reset_in_seconds":3600}],"#,
        r#""locked_out_for_seconds":null}]}"#,
        "\n"
    );
    assert_eq!((status, json.as_str()), (200, expected));
}

#[tokio::test]
async fn the_service_accepts_only_read_methods() {
    let (registry, ..) = create_limit("rules = 'gcra 1/h'");
    let service = AdminService::new(registry);
    let call = |method| {
        service.clone().oneshot(
            Request::builder()
                .method(method)
                .uri("/limits?limit=a")
                .body(Body::empty())
                .unwrap(),
        )
    };
    let response = call("GET").await.unwrap();
    assert!(
        response.headers()["content-type"] == "application/json"
            && response.body().contains("token-bucket 1/h")
    );
    assert_eq!(call("POST").await.unwrap().status(), 405);
}
