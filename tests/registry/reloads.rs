//! The usage and handles that a reload preserves.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use limitry::{BreakerState, Decision, GuardSettings, Limit, ManualClock, Mode, Registry};

use crate::support::random_rule_changes::{LimitUnderTest, assert_rule_changes_add_no_tokens};
use crate::support::{count_admitted, sum_over_threads};
use crate::{create_limit, create_section, get_metric, parse_ip};

#[test]
fn only_a_new_rule_or_algorithm_starts_with_no_usage() {
    let (registry, limit, _clock) =
        create_limit("rules = ['sliding-window 5/h', 'fixed-window 8/day']");
    assert_eq!(count_admitted(9, || limit.check("key")), 5);
    for (rules, admitted) in [
        ("'sliding-window 5/h', 'fixed-window 8/day'", 0),
        ("'fixed-window 8/day', 'sliding-window 7/h'", 2),
        ("'fixed-window 9/day', 'token-bucket 7/h'", 2),
        ("'token-bucket 7/h'", 5),
        ("'leaky-bucket 4/h'", 4),
    ] {
        registry
            .reload(create_section(&format!("rules = [{rules}]")))
            .unwrap();
        assert_eq!(
            count_admitted(9, || limit.check("key")),
            admitted,
            "{rules}"
        );
    }
}

#[test]
fn a_key_keeps_its_usage_when_its_override_is_added_or_removed() {
    for shape in [
        "token-bucket N/day",
        "leaky-bucket 1/day queue N",
        "fixed-window N/day",
        "sliding-window N/day",
    ] {
        let rule = |count: u64| format!("'{}'", shape.replace('N', &count.to_string()));
        let (registry, limit, _clock) = create_limit(&format!("rules = {}", rule(10)));
        let count_admissions = |call_count| {
            [
                count_admitted(call_count, || limit.check("alice")),
                count_admitted(call_count, || limit.check(parse_ip("::1"))),
            ]
        };
        assert_eq!(count_admissions(3), [3; 2]);
        for (count, call_count, admitted) in [
            (Some(5), 99, 2),
            (Some(7), 99, 2),
            (None, 1, 1),
            (Some(20), 99, 12),
            (None, 99, 0),
        ] {
            let overrides = count
                .map(rule)
                .map(|rule| format!("overrides = {{ alice = {rule}, '::/64' = {rule} }}"));
            let lines = format!("rules = {}; {}", rule(10), overrides.unwrap_or_default());
            registry.reload(create_section(&lines)).unwrap();
            assert_eq!(count_admissions(call_count), [admitted; 2], "{lines}");
        }
    }
}

#[test]
fn addresses_keep_their_usage_when_a_range_override_is_added_or_removed() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let default_rules = format!("rules = '{algorithm} 10/day'");
        let (registry, limit, _clock) = create_limit(&default_rules);
        let count_admissions = |call_count| {
            ["10.0.0.7", "10.9.9.9"]
                .map(|address| count_admitted(call_count, || limit.check(parse_ip(address))))
        };
        assert_eq!(count_admissions(4), [4; 2]);
        let overridden =
            format!("{default_rules}; overrides = {{ '10.0.0.0/16' = '{algorithm} 30/day' }}");
        for (lines, admitted) in [
            (&overridden, [26, 6]),
            (&default_rules, [0, 0]),
            (&overridden, [0, 0]),
        ] {
            registry.reload(create_section(lines)).unwrap();
            assert_eq!(count_admissions(99), admitted, "{lines}");
        }
    }
}

#[test]
fn a_bad_reload_changes_nothing() {
    let (registry, limit, _clock) = create_limit("rules = 'gcra 2/day'");
    for invalid_rules in [
        "",
        "# The lim",
        "[limit.a]\nmode = 'off'\n[guard.g]\nforce_open = true\nprobes = 0",
    ] {
        assert!(registry.reload(invalid_rules).is_err());
    }
    assert_eq!(count_admitted(9, || limit.check("key")), 2);
    assert_eq!(registry.guard("g").snapshot().state(), BreakerState::Closed);
    let get_reload_metrics = || {
        [
            r#"reloads_total{outcome="success"}"#,
            r#"reloads_total{outcome="failure"}"#,
            "last_reload_successful",
        ]
        .map(|series| get_metric(&registry, series))
    };
    assert_eq!(get_reload_metrics(), [0.0, 3.0, 0.0]);
    registry.reload("limit.a.mode = 'off'").unwrap();
    assert_eq!(get_reload_metrics(), [1.0, 3.0, 1.0]);
    registry.close();
    assert!(
        registry
            .reload("[http]")
            .unwrap_err()
            .to_string()
            .contains("closed")
    );
}

#[test]
fn handles_are_updated_when_a_name_is_added_or_removed() {
    let registry = Registry::new("[limit.unused]\nmode = 'off'").unwrap();
    let limit = registry.limit("a");
    let guard = registry.guard("g");
    assert_eq!(
        (limit.mode(), count_admitted(9, || limit.check("key"))),
        (Mode::Block, 0)
    );
    registry
        .reload("limit.a.rules = 'gcra 2/day'\nguard.g.force_open = true")
        .unwrap();
    assert_eq!(
        count_admitted(9, || limit.check("key"))
            + count_admitted(9, || registry.limit("a").check("key")),
        2
    );
    assert!(guard.enter().is_err() && !registry.metrics().contains("unused"));
    registry.reload("limit.a.mode = 'off'").unwrap();
    assert_eq!(
        (limit.mode(), guard.settings()),
        (Mode::Off, GuardSettings::default())
    );
    assert_eq!(guard.submit(|_| Ok::<_, ()>(1)).collect(), Ok(1));
    drop((limit, guard));
    registry.reload("[http]").unwrap();
    assert!(!registry.metrics().contains("limit=") && !registry.metrics().contains("guard="));
}

#[test]
fn reloads_under_load_admit_no_more() {
    let registry = Registry::new("limit.a.rules = 'token-bucket 1/week burst 5000'").unwrap();
    let limit = registry.limit("a");
    let is_finished = AtomicBool::new(false);
    let admitted = sum_over_threads(4, |thread| {
        let mut admitted = 0;
        for round in (0..100).filter(|_| thread == 0) {
            let extra_rule = ["", "'fixed-window 99999/day'"][round % 2];
            let lines = format!(
                "rules = ['token-bucket {}/week burst 5000', {extra_rule}]; exempt = {round}",
                1 + round % 3
            );
            registry.reload(create_section(&lines)).unwrap();
        }
        is_finished.fetch_or(thread == 0, Relaxed);
        while !is_finished.load(Relaxed) {
            admitted += count_admitted(1, || limit.check("key"));
            std::thread::yield_now();
        }
        admitted
    });
    assert_eq!(admitted + count_admitted(9999, || limit.check("key")), 5000);
}

/// A limit that gets each new rule either as its default rule or as the key's override.
struct OverriddenLimit {
    registry: Registry,
    limit: Limit,
    default_rules: String,
    rng: fastrand::Rng,
}

impl LimitUnderTest for OverriddenLimit {
    fn set_rule(&mut self, rule: &str) {
        let mut overrides = format!("overrides.key = '{rule}'");
        // An override shares the limit's counter only if it has the same period.
        let get_period = |rule: &str| rule.split(['/', 'm']).nth(1).map(str::to_owned);
        if self.rng.bool() || get_period(rule) != get_period(&self.default_rules) {
            self.default_rules = rule.into();
            overrides = String::new();
        }
        self.registry
            .reload(create_section(&format!(
                "rules = '{}'; {overrides}",
                self.default_rules
            )))
            .unwrap();
    }

    fn check(&mut self, cost: u64) -> Decision {
        self.limit.check_n("key", cost)
    }
}

#[test]
fn no_sequence_of_reloads_adds_tokens() {
    let clock = &ManualClock::new();
    assert_rule_changes_add_no_tokens(400, clock, |seed, rule| {
        let registry =
            Registry::with_clock(create_section(&format!("rules = '{rule}'")), clock).unwrap();
        let limit = registry.limit("a");
        let rng = fastrand::Rng::with_seed(seed);
        OverriddenLimit {
            registry,
            limit,
            default_rules: rule.into(),
            rng,
        }
    });
}

#[test]
fn keys_that_gain_and_lose_overrides_under_load_get_no_more() {
    let rule = "'fixed-window 300/1000days'";
    let overrides: String = (0..200)
        .map(|key| format!("overrides.key-{key} = {rule}\n"))
        .collect();
    let keys: Vec<_> = (0..200).map(|key| format!("key-{key}")).collect();
    for round in 0..20 {
        let text = |version: usize| {
            format!(
                "[limit.a]\nrules = {rule}\n{}",
                if version.is_multiple_of(2) {
                    ""
                } else {
                    &overrides
                }
            )
        };
        let registry = limitry::Registry::new(text(round)).unwrap();
        let limit = registry.limit("a");
        let is_finished = AtomicBool::new(false);
        let admitted = crate::support::sum_over_threads(3, |thread| {
            let mut admitted = 0;
            if thread == 0 {
                registry.reload(text(round + 1)).unwrap();
                is_finished.store(true, std::sync::atomic::Ordering::Relaxed);
            }
            loop {
                let was_finished = is_finished.load(std::sync::atomic::Ordering::Relaxed);
                let pass_count = keys
                    .iter()
                    .filter(|key| limit.check(key).is_allowed())
                    .count() as u64;
                admitted += pass_count;
                if was_finished && pass_count == 0 {
                    return admitted;
                }
            }
        });
        assert!((59_000..=60_000).contains(&admitted), "{admitted}");
    }
}
