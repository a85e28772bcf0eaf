//! Plans share counters, and a change of period starts a new counter once.

use limitry::{Limit, ManualClock, Reason};

use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs};
use crate::{format_rules_file, start_node, start_with_manual_clock};

fn start_limit(fields: &str) -> (Server, Limit, ManualClock) {
    let (server, _, clock) = start_with_manual_clock();
    let limit = start_node(&server, &clock, fields).limit("api");
    (server, limit, clock)
}

#[test]
fn a_peek_under_another_plan_refills_nothing() {
    for pro_rule in ["100/min", "144000/day burst 100"] {
        let (_server, api, clock) = start_limit(&format!(
            "rules = 'token-bucket 10/day'\nplans.pro = 'token-bucket {pro_rule}'"
        ));
        let mut admitted = 0;
        for _ in 0..10 {
            assert!(api.plan("pro").peek("key").is_allowed());
            clock.advance(secs(60.0));
            admitted += count_admitted(20, || api.check("key"));
        }
        assert_eq!(admitted, 10, "{pro_rule}");
    }
}

#[test]
fn renewing_and_releasing_a_permit_refill_nothing() {
    for pro_rule in ["1000/s", "86400000/day burst 1000"] {
        let (server, api, clock) = start_limit(&format!(
            "rules = ['token-bucket 100/day', 'in-flight 5']\n\
             plans.pro = ['token-bucket {pro_rule}', 'in-flight 50 hold 100ms']"
        ));
        let permit = api.plan("pro").enter("key", 0).unwrap();
        assert_eq!(count_admitted(200, || api.check("key")), 100);
        let call_count = server.count_calls("mget");
        crate::wait_until("two renewals", || {
            server.count_calls("mget") >= call_count + 2
        });
        drop(permit);
        assert_eq!(api.peek("key").remaining(), 0);
        clock.advance(secs(8.0));
        assert_eq!(count_admitted(200, || api.check("key")), 0, "{pro_rule}");
    }
}

#[test]
fn rules_of_one_period_share_a_counter_whatever_else_their_plans_have() {
    let (_server, api, clock) = start_limit(
        "rules = 'fixed-window 60/min'\nplans.a = ['fixed-window 10/s', 'fixed-window 1000/day']\n\
         plans.b = 'fixed-window 2000/day'",
    );
    let mut admitted = 0;
    for _ in 0..110 {
        admitted += api.plan("a").take_up_to("key", 50).0;
        clock.advance(secs(1.0));
    }
    assert_eq!(
        (admitted, api.plan("b").take_up_to("key", 5000).0),
        (1000, 1000)
    );
}

#[test]
fn a_daily_count_survives_calls_under_a_shorter_window() {
    let (_server, api, clock) = start_limit(
        "rules = 'fixed-window 10/day'\nplans.pro = ['fixed-window 50/s', 'sliding-window 100/day']",
    );
    let mut admitted = [0, 0];
    for _ in 0..110 {
        admitted[0] += count_admitted(10, || api.check("key"));
        admitted[1] += count_admitted(1, || api.plan("pro").check("key"));
        clock.advance(secs(1.0));
    }
    assert_eq!(admitted, [10, 100]);
}

#[test]
fn a_window_in_another_plans_zone_keeps_its_own_midnight() {
    let (_server, api, clock) = start_limit(
        "rules = 'token-bucket 10/s'\nplans.pro = 'fixed-window 10/day zone America/New_York'",
    );
    clock.advance(secs(23.0 * 3600.0));
    assert!(api.plan("pro").check_n("key", 10).is_allowed());
    clock.advance(secs(2.0 * 3600.0));
    assert!(api.check("key").is_allowed());
    assert_eq!(
        api.plan("pro").peek("key").retry_after(),
        Some(secs(3.0 * 3600.0))
    );
}

#[test]
fn editing_one_plan_refills_no_other() {
    let (server, _, clock) = start_with_manual_clock();
    let pro_plan = "plans.pro = 'fixed-window 5000/month'";
    let registry = start_node(&server, &clock, &format!("rules = 'gcra 10/s'\n{pro_plan}"));
    let api = registry.limit("api");
    assert!(api.plan("pro").check_n("key", 5000).is_allowed());
    let fields = format!("rules = ['gcra 10/s', 'fixed-window 1000/day']\n{pro_plan}");
    registry
        .reload(format_rules_file(&server, &fields))
        .unwrap();
    assert!(api.check("key").is_allowed());
    assert_eq!(api.plan("pro").peek("key").remaining(), 0);
}

#[test]
fn an_unused_plan_denies_nothing_and_stores_nothing() {
    let (server, api, clock) =
        start_limit("rules = 'sliding-window 100MB/day'\nplans.pro = 'token-bucket 100MB/s'");
    for second in 0..200 {
        assert!(
            api.plan("pro").check_n("key", 10_000_000).is_allowed(),
            "second {second}"
        );
        clock.advance(secs(1.0));
    }
    assert_eq!(api.peek("key").remaining(), 100_000_000);
    assert!(server.query::<u64>("STRLEN limitry:1:api:t:key") < 60);
}

/// Makes 30 calls a minute for an hour, alternating between `limits`, and returns how many are
/// admitted.
fn alternate_calls(limits: [&Limit; 2], clock: &ManualClock) -> u64 {
    let mut admitted = 0;
    for index in 0..1800 {
        admitted += u64::from(limits[index % 2].check("key").is_allowed());
        clock.advance(secs(2.0));
    }
    admitted
}

#[test]
fn plans_of_two_periods_starve_no_key() {
    let (_server, api, clock) =
        start_limit("rules = 'sliding-window 100/min'\nplans.pro = 'sliding-window 6000/h'");
    assert_eq!(alternate_calls([&api, api.plan("pro")], &clock), 1800);
}

#[test]
fn nodes_that_disagree_on_a_period_starve_no_key() {
    for algorithm in ALGORITHMS {
        for quotas in [["100/min", "6000/h"], ["6000/h", "100/min"]] {
            let (server, _, clock) = start_with_manual_clock();
            let [old, new] = quotas.map(|quota| {
                clock.advance(secs(1.0));
                start_node(&server, &clock, &format!("rules = '{algorithm} {quota}'")).limit("api")
            });
            assert_eq!(
                alternate_calls([&old, &new], &clock),
                1800,
                "{algorithm} {quotas:?}"
            );
        }
    }
}

#[test]
fn a_node_with_the_older_period_keeps_its_own_count() {
    for algorithm in ALGORITHMS {
        let (server, _, clock) = start_with_manual_clock();
        let old =
            start_node(&server, &clock, &format!("rules = '{algorithm} 100/day'")).limit("api");
        assert!(old.check_n("key", 30).is_allowed());
        clock.advance(secs(1.0));
        let new =
            start_node(&server, &clock, &format!("rules = '{algorithm} 100/2days'")).limit("api");
        assert_eq!(new.check_n("key", 10).remaining(), 60, "{algorithm}");
        assert_eq!(old.check_n("key", 5).remaining(), 65, "{algorithm}");
        assert_eq!(new.check("key").remaining(), 59, "{algorithm}");
        assert_eq!(old.check("key").remaining(), 64, "{algorithm}");
    }
}

#[test]
fn a_new_counter_starts_from_the_nearest_period_after_a_reload_or_a_restart() {
    for is_restart in [false, true] {
        let (server, _, clock) = start_with_manual_clock();
        let mut registry = start_node(
            &server,
            &clock,
            "rules = ['fixed-window 1000/s', 'fixed-window 1000/day']",
        );
        assert!(registry.limit("api").check_n("key", 899).is_allowed());
        clock.advance(secs(1.0));
        assert!(registry.limit("api").check("key").is_allowed());
        let fields = "rules = 'fixed-window 1000/week'";
        if is_restart {
            registry = start_node(&server, &clock, fields);
        } else {
            registry.reload(format_rules_file(&server, fields)).unwrap();
        }
        assert_eq!(
            registry.limit("api").peek("key").remaining(),
            100,
            "{is_restart}"
        );
        assert_eq!(
            registry.limit("api").check("key").remaining(),
            99,
            "{is_restart}"
        );
    }
}

#[test]
fn a_mistyped_period_and_its_rollback_refill_no_key() {
    for algorithm in ALGORITHMS {
        for is_restart in [false, true] {
            let (server, _, clock) = start_with_manual_clock();
            let mut registry =
                start_node(&server, &clock, &format!("rules = '{algorithm} 100/day'"));
            let mut set_quota = |quota: &str| {
                clock.advance(secs(1.0));
                let fields = format!("rules = '{algorithm} {quota}'");
                if is_restart {
                    registry = start_node(&server, &clock, &fields);
                } else {
                    registry
                        .reload(format_rules_file(&server, &fields))
                        .unwrap();
                }
                registry.limit("api")
            };
            // A denied call moves a key to the rule in force, and consumes nothing.
            let get_remaining = |limit: &Limit| {
                ["idle", "drained", "busy"].map(|key| limit.check_n(key, 101).remaining())
            };
            let api = set_quota("100/day");
            for key in ["idle", "drained", "busy"] {
                assert!(api.check_n(key, 60).is_allowed());
            }
            let api = set_quota("100/min");
            assert!(api.check("drained").is_allowed());
            clock.advance(secs(120.0));
            assert!(api.check_n("busy", 20).is_allowed());
            let busy_remaining = api.peek("busy").remaining();

            // The daily count is kept, unless more is in use under the mistyped rule.
            let remaining = get_remaining(&set_quota("100/day"));
            let context = format!("{algorithm}, restart: {is_restart}");
            assert_eq!(remaining[..2], [40, 40], "{context}");
            assert!(
                (busy_remaining..=busy_remaining + 1).contains(&remaining[2]),
                "{context}"
            );
            assert_eq!(
                get_remaining(&set_quota("100/2days")),
                remaining,
                "{context}"
            );
        }
    }
}

#[test]
fn a_key_returns_to_the_plain_layout_when_its_rare_state_expires() {
    let (server, _, clock) = start_with_manual_clock();
    let registry = start_node(&server, &clock, "rules = 'token-bucket 10/h'");
    let api = registry.limit("api");
    let get_length = |key: &str| server.query::<u64>(&format!("STRLEN limitry:1:api:t:{key}"));
    assert!(api.check_n("key", 10).is_allowed());
    registry
        .reload(format_rules_file(&server, "rules = 'token-bucket 5/day'"))
        .unwrap();
    assert!(!api.check("key").is_allowed() && api.check("plain").is_allowed());
    assert!(get_length("key") > get_length("plain"));
    // The bucket is never full again.
    for _ in 0..5 {
        clock.advance(secs(6.0 * 3600.0));
        assert!(api.check("key").is_allowed());
    }
    assert_eq!(get_length("key"), get_length("plain"));
}

#[test]
fn a_denial_by_in_flight_reports_the_true_balance() {
    let (_server, api, _clock) = start_limit(
        "rules = ['fixed-window 10/day', 'in-flight 1']\nplans.unmetered = 'in-flight 1'",
    );
    let _permit = api.enter("key", 3).unwrap();
    for (limit, expected) in [(&api, 7), (api.plan("unmetered"), 0)] {
        for denial in [limit.peek("key"), limit.check("key")] {
            assert_eq!(
                (denial.reason(), denial.remaining()),
                (Some(Reason::InFlight), expected)
            );
        }
    }
}
