//! The metrics in Prometheus's text format.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::support::secs;
use crate::{create_limit, get_metric};

#[test]
fn the_metrics_have_every_series_and_no_key() {
    let (registry, limit, clock) = create_limit(
        "rules = ['gcra 1/day', 'fixed-window 5/day']; overrides.key-0 = 'gcra 2/day'",
    );
    let empty = get_metric(&registry, r#"memory_bytes{limit="a"}"#);
    for number in 0..1000 {
        let _ = limit.check(format!("key-{number}"));
    }
    assert_eq!(get_metric(&registry, r#"keys{limit="a"}"#), 1000.0);
    assert!(get_metric(&registry, r#"memory_bytes{limit="a"}"#) > empty + 32_000.0);
    assert_eq!(
        get_metric(&registry, r#"mode{limit="a",mode="enforce"}"#),
        1.0
    );

    let guard = registry.guard("g");
    for (seconds, result) in [(0.02, Ok(())), (0.2, Err(())), (2.0, Ok(()))] {
        let _ = guard.call(|_| {
            clock.advance(secs(seconds));
            result
        });
    }
    let _running = guard.enter();
    for (series, value) in [
        (r#"state{guard="g",state="closed"}"#, 1.0),
        (r#"state{guard="g",state="open"}"#, 0.0),
        (r#"calls_total{guard="g",outcome="success"}"#, 1.0),
        (r#"calls_total{guard="g",outcome="failure"}"#, 1.0),
        (r#"calls_total{guard="g",outcome="timeout"}"#, 1.0),
        (r#"in_flight{guard="g"}"#, 1.0),
        (r#"latency_seconds_bucket{guard="g",le="0.01"}"#, 0.0),
        (r#"latency_seconds_bucket{guard="g",le="0.25"}"#, 2.0),
        (r#"latency_seconds_count{guard="g"}"#, 3.0),
    ] {
        assert_eq!(
            get_metric(&registry, &format!("guard_{series}")),
            value,
            "{series}"
        );
    }
    assert!(
        (get_metric(&registry, r#"guard_latency_seconds_sum{guard="g"}"#) / 2.22 - 1.0).abs()
            < 0.07
    );
    assert!(!registry.metrics().contains("key-"));
}

#[test]
fn promtool_accepts_the_metrics_with_special_characters_in_names() {
    let (registry, ..) = create_limit("rules = 'gcra 1/day'");
    let name = "a\"} 1\nlimitry_keys{x=\"\\é\r\0";
    let _handles = (registry.limit(name), registry.guard(name));
    assert_eq!(
        get_metric(
            &registry,
            "keys{limit=\"a\\\"} 1\\nlimitry_keys{x=\\\"\\\\é\r\u{fffd}\"}"
        ),
        0.0
    );
    let promtool = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn();
    let mut promtool = promtool.expect("promtool, which `make test` installs");
    promtool
        .stdin
        .take()
        .unwrap()
        .write_all(registry.metrics().as_bytes())
        .unwrap();
    assert!(promtool.wait().unwrap().success());
}
