//! Plans and lock-outs from a rules file, and the cause that a decision reports.

use limitry::{Reason, Registry, check_all};

use crate::support::{ALGORITHMS, count_admitted, secs, sum_over_threads};
use crate::{create_limit, create_section, get_metric, get_outcome_count, parse_ip};

#[test]
fn a_key_keeps_its_usage_across_plans() {
    for algorithm in ALGORITHMS {
        let (registry, limit, _clock) = create_limit(&format!(
            "rules = '{algorithm} 100/day'; plans.pro = '{algorithm} 1000/day'; plans.staff = []"
        ));
        assert!(limit.check_n("key", 100).is_allowed());
        let pro = limit.plan("pro");
        assert_eq!(pro.check("key").remaining(), 899, "{algorithm}");
        assert!(!limit.check("key").is_allowed() && !pro.plan("").check("key").is_allowed());
        assert!(limit.plan("staff").check_n("key", 9999).is_allowed());
        let series = r#"decisions_total{limit="a",outcome="allowed",plan="pro"}"#;
        assert_eq!(
            (
                get_metric(&registry, series),
                get_outcome_count(&registry, "allowed")
            ),
            (1.0, 1)
        );
    }
}

#[test]
fn threads_that_alternate_plans_get_at_most_the_largest_count() {
    for algorithm in ALGORITHMS {
        let (_registry, limit, _clock) = create_limit(&format!(
            "rules = '{algorithm} 10/day'; plans.pro = '{algorithm} 500/day'"
        ));
        let admitted = sum_over_threads(4, |mut calls| {
            count_admitted(20_000, || {
                calls += 1;
                limit
                    .plan(["", "pro"][calls as usize % 2])
                    .check(calls / 2 % 10)
            })
        });
        assert!((4500..=5000).contains(&admitted), "{algorithm}: {admitted}");
    }
}

#[test]
fn plans_with_different_algorithms_have_their_own_counters() {
    let (_registry, limit, _clock) =
        create_limit("rules = 'fixed-window 10/day'; plans.pro = 'token-bucket 100/day'");
    assert_eq!(count_admitted(20, || limit.check("key")), 10);
    assert_eq!(count_admitted(200, || limit.plan("pro").check("key")), 100);
    assert_eq!(count_admitted(20, || limit.check("key")), 0);
}

#[test]
fn an_unknown_plan_uses_the_default_rules_until_it_is_defined() {
    let (registry, limit, _clock) =
        create_limit("rules = 'gcra 2/day'; overrides.vip = 'gcra 3/day'");
    let early = limit.plan("pro").clone();
    for number in 0..2000 {
        assert_eq!(
            count_admitted(3, || limit.plan(&format!("junk-{number}")).check(number)),
            2
        );
    }
    assert_eq!(count_admitted(9, || early.check("key")), 2);
    assert_eq!(
        get_metric(&registry, r#"unknown_plan_calls_total{limit="a"}"#),
        6009.0
    );
    assert!(!registry.metrics().contains("junk"));
    let plans = "plans = { pro = 'gcra 5/day', junk-1999 = 'gcra 4/day' }";
    registry
        .reload(create_section(&format!(
            "rules = 'gcra 2/day'; overrides.vip = 'gcra 3/day'; {plans}"
        )))
        .unwrap();
    assert_eq!(
        [
            count_admitted(9, || early.check("key")),
            count_admitted(9, || early.check("vip"))
        ],
        [3, 3]
    );
    assert_eq!(
        count_admitted(9, || limit.plan("junk-1999").check("new")),
        4
    );
}

#[test]
fn keys_keep_their_usage_when_a_plan_or_override_is_replaced() {
    let lines = |range: &str, plan: &str| {
        format!(
            "rules = 'gcra 100/s'; overrides.'{range}' = 'gcra 5/day'; plans.{plan} = 'gcra 5/day'"
        )
    };
    let (registry, limit, clock) = create_limit(&lines("10.0.0.0/8", "old"));
    let count_admissions = |plan| {
        [
            count_admitted(9, || limit.check(parse_ip("10.1.2.3"))),
            count_admitted(9, || limit.plan(plan).check("key")),
        ]
    };
    assert_eq!(count_admissions("old"), [5, 5]);
    registry
        .reload(create_section(&lines("10.0.0.0/9", "new")))
        .unwrap();
    clock.advance(secs(2.0));
    assert_eq!(count_admissions("new"), [0, 0]);
}

#[test]
fn a_key_keeps_shared_and_overflow_usage_when_its_override_changes() {
    let both = "rules = ['fixed-window 1000/s', 'fixed-window 100/day']";
    let overridden = "overrides.key = 'fixed-window 100/day'";
    let (registry, limit, _clock) =
        create_limit(&format!("rules = 'fixed-window 1000/s'; {overridden}"));
    registry
        .reload(create_section(&format!("{both}; {overridden}")))
        .unwrap();
    assert_eq!(count_admitted(200, || limit.check("key")), 100);
    registry.reload(create_section(both)).unwrap();
    assert_eq!(count_admitted(200, || limit.check("key")), 0);

    let full = "rules = 'fixed-window 10/day'; max_keys = 1";
    let (registry, limit, _clock) = create_limit(full);
    assert_eq!(
        ["first", "key"].map(|key| count_admitted(20, || limit.check(key))),
        [10, 10]
    );
    registry
        .reload(create_section(&format!(
            "{full}; overrides.key = 'fixed-window 11/day'"
        )))
        .unwrap();
    assert_eq!(count_admitted(20, || limit.check("key")), 1);
}

#[test]
fn a_cancellation_adds_no_tokens_after_a_change_of_period() {
    let default_rules = "rules = 'fixed-window 10/day'";
    let (registry, limit, clock) = create_limit(default_rules);
    let reservation = limit.reserve("key", 10, secs(0.0));
    registry
        .reload(create_section("rules = 'fixed-window 10/s'"))
        .unwrap();
    assert!(!limit.check("key").is_allowed());
    clock.advance(secs(5.0));
    assert!(limit.check_n("key", 10).is_allowed());
    registry.reload(create_section(default_rules)).unwrap();
    limit.cancel(reservation);
    assert!(!limit.check("key").is_allowed());
}

#[test]
fn a_lockout_applies_under_every_plan_and_a_reset_ends_it() {
    let (_registry, limit, clock) =
        create_limit("rules = 'gcra 1/s'; lockout = '15min'; plans.pro = 'gcra 9/s'");
    assert_eq!(count_admitted(2, || limit.check("key")), 1);
    clock.advance(secs(60.0));
    let denial = limit.plan("pro").check("key");
    assert_eq!(
        (denial.reason(), denial.retry_after()),
        (Some(Reason::LockedOut), Some(secs(840.0)))
    );
    assert!(limit.reset("key").is_allowed() && limit.plan("pro").check("key").is_allowed());
}

#[test]
fn a_permit_outlasts_a_change_of_plan_and_a_reload() {
    let (registry, limit, _clock) =
        create_limit("rules = 'in-flight 2'; plans.pro = 'in-flight 5'");
    let mut permits: Vec<_> = (0..9)
        .filter_map(|_| limit.plan("pro").enter("key", 1).ok())
        .collect();
    assert!(permits.len() == 5 && limit.enter("key", 1).is_err());
    registry
        .reload(create_section("rules = ['gcra 9/day', 'in-flight 3']"))
        .unwrap();
    permits.truncate(3);
    assert_eq!(limit.enter("key", 1).unwrap_err().refusing_rule(), Some(1));
    permits.pop();
    assert_eq!(limit.enter("key", 1).unwrap().decision().remaining(), 8);
}

#[test]
fn a_denial_reports_its_limit_rule_and_reason() {
    let rules = "rules = ['gcra 9/day', 'gcra 1/day']\nblocked = 'bad'";
    let registry =
        Registry::new(format!("[limit.site]\nrules = 'gcra 9/day'\n[limit.user]\n{rules}\n[limit.trial]\n{rules}\nmode = 'shadow'"))
            .unwrap();
    let [site, user, trial] = ["site", "user", "trial"].map(|name| registry.limit(name));
    let get_denial_cause = |key: &str| {
        let decision = check_all(&[site.claim("all", 1), user.claim(key, 1)]);
        (
            decision.refused_by(),
            decision.refusing_rule(),
            decision.reason(),
        )
    };
    assert_eq!(get_denial_cause("key"), (None, None, None));
    assert_eq!(
        get_denial_cause("key"),
        (Some(1), Some(1), Some(Reason::OverLimit))
    );
    assert_eq!(
        get_denial_cause("bad"),
        (Some(1), None, Some(Reason::Blocked))
    );

    let decisions = ["key", "key", "bad"].map(|key| trial.check(key));
    assert!(
        decisions
            .iter()
            .all(|decision| decision.is_allowed() && decision.delay().is_zero())
    );
    assert_eq!(
        decisions.map(|decision| decision.would_refuse()),
        [false, true, true]
    );
    assert_eq!(
        decisions.map(|decision| decision.reason()),
        [None, Some(Reason::OverLimit), Some(Reason::Blocked)]
    );
    assert_eq!(decisions[1].refusing_rule(), Some(1));

    let claims = |key| [site.claim(key, 1), trial.claim("key", 1)];
    let entering_claims = claims("second");
    let entered = limitry::start_entering(&entering_claims).finish();
    for decision in [check_all(&claims("first")), entered] {
        assert!(decision.is_allowed() && decision.would_refuse());
        assert_eq!(
            (decision.refused_by(), decision.refusing_rule()),
            (Some(1), Some(1))
        );
    }
}

#[test]
fn keys_that_changed_plan_are_uncounted_when_a_reload_drops_them() {
    let lines = |count: u64| format!("rules = 'gcra {count}/s'; plans.pro = 'gcra 9/s'");
    let (registry, limit, clock) = crate::create_limit(&lines(1));
    for key in 0..1000_u64 {
        assert!(limit.check(key).is_allowed() && limit.plan("pro").check(key).is_allowed());
    }
    clock.advance(std::time::Duration::from_secs(9));
    registry.reload(crate::create_section(&lines(2))).unwrap();
    assert_eq!(crate::get_metric(&registry, r#"keys{limit="a"}"#), 0.0);
}
