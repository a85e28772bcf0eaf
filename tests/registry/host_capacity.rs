//! A host file has the capacity that docs/host.md states, and rules that do not fit change nothing.

use std::fs;
use std::time::Duration;

use limitry::{KeyedLimiter, Limit, ManualClock, Registry, Rule, Verdict};

use crate::get_metric;
use crate::host::Host;
use crate::support::count_admitted;

const DEFAULT_MAX_KEYS: usize = 1_000_000;

/// Returns a host whose file has a header for a manual clock with a fixed seed, so that every run
/// has the same collisions.
fn create_seeded_host() -> Host {
    let host = Host::new();
    let words = [u64::from_le_bytes(*b"limitry\0"), 1 << 32 | 1, 1, 2];
    fs::write(
        &host.path,
        [words.map(u64::to_le_bytes).as_flattened(), &[0; 176]].concat(),
    )
    .unwrap();
    host
}

fn open_limit(host: &Host, rules: &str, max_keys: usize) -> Limit {
    host.create_builder("a", rules)
        .max_keys(max_keys)
        .clock(&host.clock)
        .build()
        .unwrap()
}

#[test]
fn renewed_permits_leave_space_for_new_calls() {
    for held_count in [2000, 10_000] {
        let host = create_seeded_host();
        let limit = open_limit(&host, "in-flight 1 hold 1500ms", DEFAULT_MAX_KEYS);
        let permits: Vec<_> = (0..held_count)
            .filter_map(|index| limit.enter(format!("held {index}"), 1).ok())
            .collect();
        // A renewal, which comes every 500 ms of real time, now writes all their bodies again.
        host.clock.advance(Duration::from_secs(1));
        std::thread::sleep(Duration::from_millis(900));
        let is_denied = |index: &u64| limit.enter(format!("new {}", index % 100), 1).is_err();
        assert_eq!(
            (permits.len(), (0..30_000).filter(is_denied).count()),
            (held_count, 0)
        );
    }
}

#[test]
fn sliding_windows_up_to_the_documented_count_keep_every_slice() {
    // The first has one past slice for each key, and the second has ten.
    for (keys_per_window, calls_per_key, interval_seconds) in [(5, 4, 6), (16, 14, 1)] {
        let host = create_seeded_host();
        let rule = "sliding-window 20/10s";
        let max_keys = 100_000;
        let limit = open_limit(&host, rule, max_keys);
        let expected = KeyedLimiter::with_clock(rule.parse().unwrap(), &host.clock);
        for _ in 0..calls_per_key {
            let differs =
                |key: &u64| limit.check(*key).remaining() != expected.check(*key).remaining();
            assert_eq!(
                (0..max_keys as u64 / keys_per_window)
                    .filter(differs)
                    .count(),
                0,
                "{keys_per_window}"
            );
            host.clock.advance(Duration::from_secs(interval_seconds));
        }
    }
}

#[test]
fn calendar_rules_do_not_fill_the_catalog_over_time() {
    let host = create_seeded_host();
    let open_limits = || {
        ["Europe/Paris", "America/New_York", "Asia/Tokyo"].map(|zone| {
            let create_rules =
                |count| Rule::parse_list(&format!("fixed-window {count}/day zone {zone}")).unwrap();
            let builder = Limit::builder(zone, &create_rules(1))
                .host(&host.path)
                .clock(&host.clock);
            (1..=1000)
                .fold(builder, |builder, count| {
                    builder.plan(&count.to_string(), &create_rules(count))
                })
                .build()
                .unwrap()
        })
    };
    let limits = open_limits();
    for day in 0..9 {
        for (limit, count) in limits
            .iter()
            .flat_map(|limit| (1..=1000).map(move |count| (limit, count)))
        {
            let plan = limit.plan(&count.to_string());
            let verdicts = [count, 1].map(|cost| plan.check_n(count, cost).verdict());
            assert_eq!(
                verdicts,
                [Verdict::Allow, Verdict::Deny],
                "day {day}, plan {count}"
            );
        }
        host.clock.advance(Duration::from_hours(24));
    }
    assert!(open_limits()[0].check("alice").is_allowed());
}

#[test]
fn debt_under_a_calendar_rule_outlasts_its_window() {
    let host = Host::new();
    let limit = host.open("fixed-window 10/day zone Europe/Paris");
    let _ = limit.charge("alice", 35);
    host.clock.advance(Duration::from_hours(3 * 24));
    assert_eq!(count_admitted(10, || limit.check("alice")), 5);
}

fn create_rules_text(host: &Host, count: u64, override_count: u64) -> String {
    let overrides: String = (0..override_count)
        .map(|key| format!("overrides.{key} = 'gcra {}/h'\n", 100 + key))
        .collect();
    host.create_rules(&format!("[limit.a]\nrules = 'gcra {count}/h'\n{overrides}"))
}

#[test]
fn a_reload_that_does_not_fit_changes_nothing() {
    let host = Host::new();
    let registry = Registry::new(create_rules_text(&host, 3, 0)).unwrap();
    let bytes = fs::read(&host.path).unwrap();
    let error = registry
        .reload(create_rules_text(&host, 4, 700))
        .unwrap_err();
    assert!(error.to_string().contains("higher max_keys"), "{error}");
    assert!(fs::read(&host.path).unwrap() == bytes);
    assert_eq!(count_admitted(9, || registry.limit("a").check("alice")), 3);
    registry.reload(create_rules_text(&host, 5, 100)).unwrap();
    assert_eq!(count_admitted(9, || registry.limit("a").check("alice")), 2);
}

#[test]
fn rules_that_do_not_fit_are_found_without_opening_the_file() {
    let host = Host::new();
    let check = |override_count| {
        Registry::with_clock(
            create_rules_text(&host, 3, override_count),
            &ManualClock::new(),
        )
    };
    assert!(
        check(700)
            .unwrap_err()
            .to_string()
            .contains("higher max_keys")
    );
    assert!(check(200).is_ok() && !host.path.exists());
}

#[test]
fn fullness_covers_rules_names_and_permits() {
    let host = Host::new();
    let registry = Registry::new(create_rules_text(&host, 3, 200)).unwrap();
    assert!((0.5..1.0).contains(&get_metric(&registry, "host_fullness_ratio")));

    let host = Host::new();
    let limits: String = (0..400)
        .map(|index| format!("limit.a{index}.rules = 'gcra 1/s'\n"))
        .collect();
    let registry = Registry::new(limits + &host.create_rules("")).unwrap();
    assert!((0.5..1.0).contains(&get_metric(&registry, "host_fullness_ratio")));

    let host = Host::new();
    let registry =
        Registry::new(host.create_rules("[limit.a]\nrules = 'in-flight 1 hold 1h'")).unwrap();
    let limit = registry.limit("a");
    let _permits: Vec<_> = (0..300_u64).map(|key| limit.enter(key, 1)).collect();
    assert!((0.5..1.0).contains(&get_metric(&registry, "host_fullness_ratio")));
}

#[test]
fn the_documented_number_of_names_fits() {
    // A file of this size has a tenth of the default's space for names.
    let max_keys = 55_800;
    let name_count = 1000;
    let limits: String = (0..name_count)
        .map(|index| format!("limit.a{index}.rules = 'gcra 1/s'\n"))
        .collect();
    for _ in 0..20 {
        let host = Host::new();
        let text = format!(
            "{limits}host = {{ path = {:?}, max_keys = {max_keys} }}",
            host.path
        );
        let registry = Registry::new(text).unwrap();
        assert!((0.9..1.0).contains(&get_metric(&registry, "host_fullness_ratio")));
    }
}
