//! A limit's plans share what a node keeps of it: cached denials, the mirror and the ledger.

use std::time::Duration;

use limitry::Source::{Fallback, Redis};
use limitry::{Limit, ManualClock, Reason, Store, start_entering};

use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs};
use crate::{
    create_test_settings, expect_source, parse_rules, start_with_manual_clock, wait_until_down,
    wait_until_up,
};

/// Returns a store that assumes that it is one of two nodes.
fn connect_as_one_of_two(server: &Server, clock: &ManualClock) -> Store {
    let mut settings = create_test_settings();
    settings.nodes = 2;
    Store::with_clock(&server.url(), settings, clock).unwrap()
}

fn create_limit(store: &Store, name: &str, default_rules: &str, pro_rules: &str) -> Limit {
    let builder =
        Limit::builder(name, &parse_rules(default_rules)).plan("pro", &parse_rules(pro_rules));
    builder.shared(store, None).build().unwrap()
}

#[test]
fn a_correction_under_another_plan_ends_a_cached_denial() {
    let (_server, store, _clock) = start_with_manual_clock();
    let limit = create_limit(&store, "api", "fixed-window 5/day", "fixed-window 50/day");
    let pro = limit.plan("pro");
    let reservation = pro.reserve("key", 5, Duration::ZERO);
    assert!(!limit.check("key").is_allowed());
    pro.settle(reservation, 4);
    assert_eq!(count_admitted(3, || limit.check("key")), 1);
    assert!(pro.refund("key", 1).is_allowed());
    assert_eq!(count_admitted(3, || limit.check("key")), 1);
    assert!(pro.reset("key").is_allowed());
    assert_eq!(count_admitted(9, || limit.check("key")), 5);
    assert!(pro.check("key").is_allowed());
}

#[test]
fn a_cached_denial_ends_with_its_lockout() {
    let (_server, store, clock) = start_with_manual_clock();
    let limiter = crate::create_shared_limiter(&store, "fixed-window 1/day; lockout 300ms");
    assert!(limiter.check("key").is_allowed());
    for _ in 0..2 {
        assert_eq!(limiter.check("key").reason(), Some(Reason::OverLimit));
        assert_eq!(limiter.check("key").reason(), Some(Reason::LockedOut));
        clock.advance(secs(0.3));
    }
}

#[test]
fn plans_share_a_counter_in_an_outage_and_are_charged_afterwards() {
    let mut server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = connect_as_one_of_two(&server, &clock);
    let limits = ALGORITHMS.map(|algorithm| {
        let [default_rule, pro_rule] = [10, 40].map(|count| format!("{algorithm} {count}/day"));
        create_limit(&store, algorithm, &default_rule, &pro_rule)
    });
    for limit in &limits {
        assert_eq!(
            count_admitted(9, || expect_source(Fallback, limit.check("key"))),
            5
        );
        assert_eq!(
            count_admitted(99, || expect_source(
                Fallback,
                limit.plan("pro").check("key")
            )),
            15
        );
    }
    server.restart();
    wait_until_up(&store);
    for limit in &limits {
        assert_eq!(
            expect_source(Redis, limit.plan("pro").peek("key")).remaining(),
            20
        );
    }
}

#[test]
fn a_reset_clears_the_fallback_under_every_plan() {
    let mut server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = connect_as_one_of_two(&server, &clock);
    let limit = create_limit(
        &store,
        "api",
        "fixed-window 10/day",
        "gcra 10/week; lockout 1h",
    );
    let pro = limit.plan("pro");
    assert_eq!(count_admitted(9, || pro.check("key")), 5);
    assert_eq!(pro.check_n("key", 6).reason(), Some(Reason::OverLimit));
    assert_eq!(pro.check("key").reason(), Some(Reason::LockedOut));
    assert!(expect_source(Fallback, limit.reset("key")).is_allowed());
    assert_eq!(count_admitted(9, || pro.check("key")), 5);

    // The ledger still has those five under the other plan.
    server.restart();
    wait_until_up(&store);
    assert!(expect_source(Redis, limit.reset("key")).is_allowed());
    assert_eq!(expect_source(Redis, pro.peek("key")).remaining(), 10);
    assert!(pro.check_n("key", 10).is_allowed() && limit.reset("key").is_allowed());
    server.kill();
    wait_until_down(&store);
    assert_eq!(
        count_admitted(9, || expect_source(Fallback, pro.check("key"))),
        5
    );
}

#[test]
fn a_cancellation_in_an_outage_returns_its_tokens_and_ends_its_lockout() {
    let mut server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = connect_as_one_of_two(&server, &clock);
    let limits = ["token-bucket", "fixed-window", "sliding-window"].map(|algorithm| {
        let plan = format!("{algorithm} 10/day; lockout 1h");
        create_limit(&store, algorithm, &plan, &plan)
    });
    for limit in &limits {
        let reservation = limit.reserve("key", 5, Duration::ZERO);
        assert_eq!(limit.check_n("key", 6).reason(), Some(Reason::OverLimit));
        assert_eq!(limit.check("key").reason(), Some(Reason::LockedOut));
        limit.cancel(reservation);
        assert_eq!(
            expect_source(Fallback, limit.check_n("key", 2)).remaining(),
            3
        );
    }
    server.restart();
    wait_until_up(&store);
    for limit in &limits {
        assert_eq!(expect_source(Redis, limit.peek("key")).remaining(), 8);
    }
}

#[test]
fn a_permit_after_a_claim_takes_a_share_of_the_in_flight_rule_and_no_tokens() {
    let server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = connect_as_one_of_two(&server, &clock);
    let plan = "fixed-window 6/day; in-flight 4";
    let limit = create_limit(&store, "api", plan, plan);
    let claims = [limit.claim("key", 1)];
    let enter = || start_entering(&claims).permit();
    let first = enter().unwrap();
    let _second = enter().unwrap();
    assert_eq!(enter().unwrap_err().reason(), Some(Reason::InFlight));
    drop(first);
    // The claim takes the last token of the share, which must not deny the permit.
    assert_eq!(enter().unwrap().decision().remaining(), 0);
}
