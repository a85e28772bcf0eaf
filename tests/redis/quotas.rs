//! Custom rules, billing days and usage, in the process, a host file and Redis.

use std::time::Duration;

use limitry::{Limit, Mode, Reason, Registry, Rule, RuleErrorKind, Source, Verdict, check_all};

use crate::backends::{Backend, Fixture, run_in_each_backend};
use crate::support::{count_admitted, secs};
use crate::{parse_rules, wait_until};

const DAY: Duration = Duration::from_secs(86_400);
const BILLING_RULE: &str = "fixed-window 1000/month anchor 2026-08-15";

/// Returns the limit, the used and the remaining count of the key `acme` under each rule.
fn get_counts(limit: &Limit) -> Vec<[u64; 3]> {
    let usage = limit.usage("acme").unwrap();
    usage
        .iter()
        .map(|usage| [usage.limit, usage.used, usage.remaining])
        .collect()
}

fn get_used(limit: &Limit) -> u64 {
    get_counts(limit)[0][1]
}

#[test]
fn each_customer_is_held_to_its_own_numbers() {
    run_in_each_backend("rules = 'fixed-window 1/day'", |fixture| {
        for template in [
            "token-bucket N/day",
            "leaky-bucket N/day",
            "fixed-window N/day",
            "sliding-window N/day",
            "fixed-window N/month anchor 2026-08-N",
        ] {
            for count in 10..20 {
                let customer = fixture.with_rules(&template.replace('N', &count.to_string()));
                let key = format!("{template} {count}");
                assert_eq!(count_admitted(25, || customer.check(&key)), count, "{key}");
            }
        }
    });
}

#[test]
fn a_change_of_numbers_keeps_usage() {
    run_in_each_backend("rules = 'fixed-window 1/s'", |fixture| {
        for template in [
            "token-bucket N/30days",
            "fixed-window N/month anchor 2026-08-15",
            "sliding-window N/day",
        ] {
            let with_count = |count: &str| fixture.with_rules(&template.replace('N', count));
            assert!(with_count("100").check_n("acme", 80).is_allowed());
            assert_eq!(
                get_counts(&with_count("500")),
                [[500, 80, 420]],
                "{template}"
            );
            assert_eq!(get_counts(&with_count("50")), [[50, 80, 0]], "{template}");
            assert!(!with_count("50").check("acme").is_allowed());
            assert_eq!(
                count_admitted(30, || with_count("100").check("acme")),
                20,
                "{template}"
            );
        }
    });
}

#[test]
fn custom_rules_share_a_counter_with_the_files_plans_and_survive_reloads() {
    run_in_each_backend("rules = 'fixed-window 10/day'", |fixture| {
        let customer = fixture.with_rules(&format!("fixed-window 100/day; {BILLING_RULE}"));
        assert!(fixture.limit.check_n("acme", 10).is_allowed());
        assert!(customer.check_n("acme", 30).is_allowed());
        for fields in [
            "rules = 'fixed-window 20/day'",
            "rules = 'fixed-window 5/h'",
            "rules = 'gcra 5/s'",
        ] {
            fixture.reload(fields);
            assert_eq!(
                get_counts(&customer),
                [[100, 40, 60], [1000, 30, 970]],
                "{fields}"
            );
        }
    });
}

#[test]
fn usage_survives_the_purge_of_unused_templates() {
    run_in_each_backend("rules = 'fixed-window 10/day'", |fixture| {
        let reservation = fixture
            .with_rules(BILLING_RULE)
            .reserve("acme", 300, Duration::ZERO);
        for day in 1..=3 {
            fixture.clock.advance(DAY);
            assert!(
                fixture
                    .with_rules(&format!("fixed-window 5/month anchor 2026-08-0{day}"))
                    .check("other")
                    .is_allowed()
            );
        }
        assert_eq!(get_used(&fixture.with_rules(BILLING_RULE)), 300);
        fixture.with_rules(BILLING_RULE).settle(reservation, 120);
        assert_eq!(get_used(&fixture.with_rules(BILLING_RULE)), 120);
    });
}

#[test]
fn other_processes_count_custom_rules_together() {
    for backend in [Backend::HostFile, Backend::Redis] {
        let fields = "rules = 'fixed-window 10/day'";
        let fixture = Fixture::new(backend, fields);
        assert!(
            fixture
                .with_rules(BILLING_RULE)
                .check_n("acme", 700)
                .is_allowed()
        );
        // Another month and year give the same billing day.
        let rules = parse_rules("fixed-window 2000/month anchor 2020-03-15");
        let other = fixture.open_again(fields).with_rules(&rules).unwrap();
        assert_eq!(get_counts(&other), [[2000, 700, 1300]], "{backend:?}");
        assert_eq!(other.usage("acme").unwrap()[0].rule, rules[0]);
    }
}

#[test]
fn lists_overrides_modes_and_metrics_apply_to_custom_rules() {
    let fields = "rules = 'gcra 1/day'\nexempt = ['vip']\nblocked = ['spam']\noverrides.special = 'gcra 7/day'\nlockout = '1h'\n";
    run_in_each_backend(fields, |fixture| {
        let customer = fixture.with_rules("fixed-window 3/day");
        let admitted = ["acme", "vip", "spam", "special"]
            .map(|key| count_admitted(10, || customer.check(key)));
        assert_eq!(admitted, [3, 10, 0, 7]);
        assert_eq!(customer.peek("acme").reason(), Some(Reason::LockedOut));
        assert_eq!(get_counts(&customer), [[3, 3, 0], [1, 1, 0]]);
        let metrics = fixture.registry.metrics();
        assert!(
            metrics.contains("limitry_decisions_total{limit=\"api\",outcome=\"allowed\"} 10\n"),
            "{metrics}"
        );

        fixture.reload(&format!("{fields}mode = 'shadow'"));
        assert!(customer.check("acme").would_refuse());
        fixture.reload(&format!("{fields}mode = 'block'"));
        assert_eq!(
            (customer.mode(), customer.check("new").verdict()),
            (Mode::Block, Verdict::Never)
        );
    });
}

#[test]
fn a_reset_through_the_plain_handle_clears_custom_counters() {
    for fields in ["rules = 'gcra 1/day'", "rules = []"] {
        run_in_each_backend(fields, |fixture| {
            let customer = fixture.with_rules(&format!("{BILLING_RULE}; lockout 1h"));
            assert_eq!(count_admitted(2, || customer.check_n("acme", 1000)), 1);
            let _ = fixture.limit.reset("acme");
            assert_eq!(
                get_counts(&customer),
                [[1000, 0, 1000], [1, 0, 1]],
                "{fields}"
            );
        });
    }
}

#[test]
fn permits_are_shared_among_handles_with_other_numbers() {
    run_in_each_backend("rules = 'gcra 1/day'", |fixture| {
        let [two, three] =
            ["gcra 99/day; in-flight 2", "in-flight 3"].map(|text| fixture.with_rules(text));
        let mut permits = vec![two.enter("acme", 1).unwrap(), two.enter("acme", 1).unwrap()];
        assert_eq!(
            two.enter("acme", 1).unwrap_err().reason(),
            Some(Reason::InFlight)
        );
        permits.push(three.enter("acme", 1).unwrap());
        assert_eq!(get_counts(&three), [[3, 3, 0]]);
        drop(permits);
        assert_eq!(get_counts(&two), [[99, 2, 97], [2, 0, 2]]);
    });
}

#[test]
fn a_transaction_over_custom_rules_is_all_or_nothing() {
    run_in_each_backend("rules = 'gcra 1/day'", |fixture| {
        let [requests, tokens] = ["gcra 10/day", BILLING_RULE].map(|text| fixture.with_rules(text));
        let check = |cost| check_all(&[requests.claim("requests", 1), tokens.claim("acme", cost)]);
        assert!(check(900).is_allowed());
        assert_eq!(check(200).refused_by(), Some(1));
        assert_eq!(
            (
                requests.usage("requests").unwrap()[0].used,
                get_used(&tokens)
            ),
            (1, 900)
        );
    });
}

#[test]
fn a_debt_is_carried_into_the_next_window_unless_it_expires() {
    for (option, expected_debt) in [("", 250), (" debt carries", 250), (" debt expires", 0)] {
        run_in_each_backend("rules = 'gcra 1/day'", |fixture| {
            let customer = fixture.with_rules(&format!("{BILLING_RULE}{option}"));
            let reservation = customer.reserve("acme", 600, Duration::ZERO);
            let usage = customer.settle_with_usage(reservation, 1200).unwrap()[0];
            assert_eq!(
                (usage.used, usage.remaining, usage.reset_after),
                (1200, 0, Some(5 * DAY))
            );
            let _ = customer.charge("acme", 50);
            assert_eq!(get_counts(&customer), [[1000, 1250, 0]], "{option}");
            assert!(!customer.check("acme").is_allowed());

            fixture.clock.advance(5 * DAY);
            assert_eq!(
                get_counts(&customer),
                [[1000, expected_debt, 1000 - expected_debt]],
                "{option}"
            );
            assert_eq!(
                customer.usage("acme").unwrap()[0].reset_after,
                Some(31 * DAY)
            );
        });
    }
}

#[test]
fn an_overrun_that_is_settled_after_its_window_expires_with_it() {
    run_in_each_backend("rules = []", |fixture| {
        let rules = format!(
            "{BILLING_RULE} debt expires; fixed-window 9000/year debt expires; fixed-window 5000/day"
        );
        let customer = fixture.with_rules(&rules);
        let reservation = customer.reserve("acme", 100, Duration::ZERO);
        fixture.clock.advance(5 * DAY);
        let usage = customer.settle_with_usage(reservation, 2500).unwrap();
        assert_eq!(
            Vec::from_iter(usage.iter().map(|usage| usage.used)),
            [0, 2500, 2400]
        );

        customer.settle(customer.reserve("acme", 0, Duration::ZERO), 70);
        assert_eq!(get_used(&customer), 70);
    });
}

#[test]
fn an_expiring_debt_counts_after_an_upgrade() {
    run_in_each_backend("rules = 'gcra 1/day'", |fixture| {
        let _ = fixture
            .with_rules("fixed-window 100/day debt expires")
            .charge("acme", 130);
        let upgraded = fixture.with_rules("fixed-window 200/day debt expires");
        assert_eq!(count_admitted(100, || upgraded.check("acme")), 70);
    });
}

#[test]
fn usage_reports_each_rule_and_consumes_nothing() {
    let fields = "rules = ['token-bucket 10/s burst 50', 'sliding-window 100/min slices 6', 'fixed-window 500/day', 'in-flight 4']";
    run_in_each_backend(fields, |Fixture { limit, .. }| {
        let _permit = limit.enter("acme", 20).unwrap();
        for _ in 0..2 {
            assert_eq!(
                get_counts(limit),
                [[50, 20, 30], [100, 20, 80], [500, 20, 480], [4, 1, 3]]
            );
        }
        let reset_times: Vec<_> = limit
            .usage("acme")
            .unwrap()
            .iter()
            .map(|usage| usage.reset_after)
            .collect();
        assert_eq!(
            reset_times,
            [Some(secs(2.0)), Some(secs(70.0)), Some(DAY), None]
        );
    });
}

#[test]
fn the_admin_handler_reports_usage_under_custom_rules() {
    run_in_each_backend("rules = 'gcra 1/day'", |fixture| {
        let _ = fixture.with_rules(BILLING_RULE).charge("acme", 1200);
        let query = format!(
            "limit=api&key=acme&rules={}",
            BILLING_RULE.replace(' ', "+")
        );
        let (status, json) = fixture.registry.admin(&query);
        assert_eq!(status, 200, "{json}");
        assert!(
            json.contains(r#""limit":1000,"used":1200,"reset_in_seconds":432000"#),
            "{json}"
        );
        let (status, json) = fixture
            .registry
            .admin("limit=api&key=acme&rules=fixed-window+5/fortnite");
        assert!(status == 400 && json.contains("fortnite"), "{json}");
    });
}

#[test]
fn redis_applies_a_settlement_before_it_reads_the_usage() {
    let fixture = Fixture::new(Backend::Redis, "rules = 'gcra 1/day'");
    let customer = fixture.with_rules(BILLING_RULE);
    let reservation = customer.reserve("acme", 600, Duration::ZERO);
    let mut query = customer.start_settlement(reservation, 100);
    assert_eq!(
        (query.finish().source(), query.usage()[0].used),
        (Source::Redis, 100)
    );
}

#[test]
fn custom_rules_are_enforced_during_an_outage_and_synced_after_it() {
    let mut fixture = Fixture::new(Backend::Redis, "rules = 'gcra 1/day'");
    let customer = fixture.with_rules(BILLING_RULE);
    assert!(customer.check_n("acme", 400).is_allowed());
    fixture.server.as_mut().unwrap().kill();
    let decision = customer.check_n("acme", 100);
    assert_eq!(
        (decision.verdict(), decision.source()),
        (Verdict::Allow, Source::Fallback)
    );
    assert!(!customer.check_n("acme", 501).is_allowed());
    assert_eq!(
        customer.usage("acme").unwrap_err().reason(),
        Some(Reason::Unavailable)
    );

    fixture.server.as_mut().unwrap().restart();
    wait_until("the outage's usage", || {
        customer
            .usage("acme")
            .is_ok_and(|usage| usage[0].used >= 100)
    });
}

#[test]
fn a_host_file_has_a_cap_on_distinct_rules() {
    let fixture = Fixture::new(Backend::HostFile, "rules = 'gcra 5/day'");
    let create = |count: u64| {
        fixture
            .limit
            .with_rules(&parse_rules(&format!("fixed-window {count}/day")))
    };
    let (count, error) = (1..100_000)
        .find_map(|count| Some((count, create(count).err()?)))
        .unwrap();
    assert!(count > 200, "{count} rules fit");
    assert_eq!(error.kind(), RuleErrorKind::Capacity);
    assert!(error.to_string().contains("max_keys"), "{error}");
    // The rules that fitted still work, and so do reloads.
    fixture.reload("rules = 'gcra 6/day'");
    let customer = create(count - 1).unwrap();
    assert_eq!(
        customer.check("acme").remaining(),
        count - 2,
        "{:?}",
        fixture.backend
    );
}

#[test]
fn an_invalid_list_of_custom_rules_is_an_error() {
    let limit = Registry::new("limit.api.rules = 'gcra 1/day'")
        .unwrap()
        .limit("api");
    assert!(limit.with_rules(&[]).is_err());
    assert!(limit.with_rules(&parse_rules("lockout 1h")).is_err());
    for (text, expected) in [
        ("fixed-window 5/month anchor 2026-02-30", "\"2026-02-30\""),
        ("fixed-window 5/month anchor", "a date"),
        ("fixed-window 5/h anchor 2026-08-15", "whole days"),
        ("fixed-window 5/day debt forgiven", "\"forgiven\""),
        ("fixed-window 5/day debt expires debt carries", "twice"),
        ("token-bucket 5/day anchor 2026-08-15", "\"anchor\""),
    ] {
        let error = Rule::parse_list(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}
