//! Plans, leases, lock-outs and per-limit fallbacks, across nodes.

use std::time::Duration;

use limitry::{Decision, Fallback, Limit, ManualClock, Reason, Registry, Source, Store};

use crate::server::Server;
use crate::support::random_rule_changes::{LimitUnderTest, assert_rule_changes_add_no_tokens};
use crate::support::{ALGORITHMS, count_admitted, secs, sum_over_threads};
use crate::{
    connect, create_shared_limiter, parse_rules, start_with_manual_clock, wait_until,
    wait_until_down, wait_until_up,
};

fn create_limit_with_plans(
    store: &Store,
    name: &str,
    default_rules: &str,
    pro_rules: &str,
) -> Limit {
    Limit::builder(name, &parse_rules(default_rules))
        .plan("pro", &parse_rules(pro_rules))
        .shared(store, None)
        .build()
        .unwrap()
}

#[test]
fn plans_share_usage_only_under_rules_of_one_period() {
    let (_server, store, clock) = start_with_manual_clock();
    let api = create_limit_with_plans(
        &store,
        "api",
        "fixed-window 100/day",
        "fixed-window 1000/day",
    );
    assert!(api.check_n("key", 100).is_allowed());
    assert_eq!(api.plan("pro").peek("key").remaining(), 900);
    assert!(api.plan("pro").check_n("key", 400).is_allowed());
    clock.advance(secs(60.0));
    assert_eq!(api.check("key").retry_after(), Some(secs(86_340.0)));
    assert_eq!(api.plan("pro").peek("key").remaining(), 500);
    clock.advance(secs(86_340.0));
    assert_eq!(count_admitted(200, || api.check("key")), 100);

    let monthly = create_limit_with_plans(
        &store,
        "monthly",
        "fixed-window 100/day",
        "fixed-window 1000/month",
    );
    assert!(monthly.check_n("key", 100).is_allowed());
    assert_eq!(monthly.plan("pro").check_n("key", 400).remaining(), 600);
    assert!(!monthly.check("key").is_allowed());
}

#[test]
fn nodes_that_switch_plans_on_every_call_admit_at_most_the_largest_plan() {
    let server = Server::start(&[]);
    for algorithm in ALGORITHMS {
        let [default_rules, pro_rules] =
            [10, 100].map(|count| format!("{algorithm} {count}/1000days"));
        let nodes = [(); 2].map(|()| {
            create_limit_with_plans(
                &connect(&server.url()),
                algorithm,
                &default_rules,
                &pro_rules,
            )
        });
        let admitted = sum_over_threads(4, |thread| {
            let node = &nodes[thread as usize % 2];
            let mut calls = thread;
            count_admitted(150, || {
                calls += 1;
                node.plan(["", "pro"][calls as usize % 2]).check("key")
            })
        });
        assert!((90..=100).contains(&admitted), "{algorithm}: {admitted}");
    }
}

/// Applies each rule as a plan of a new limit, as after a restart.
struct RestartedLimit {
    store: Store,
    name: String,
    limit: Option<Limit>,
    clock: ManualClock,
}

impl LimitUnderTest for RestartedLimit {
    fn set_rule(&mut self, rule: &str) {
        // A restart comes after the calls of the previous run.
        self.clock.advance(Duration::from_micros(1));
        self.limit = Some(create_limit_with_plans(&self.store, &self.name, rule, rule));
    }

    fn check(&mut self, cost: u64) -> Decision {
        self.limit
            .as_ref()
            .unwrap()
            .plan("pro")
            .check_n("key", cost)
    }
}

#[test]
fn restarts_with_other_plans_add_no_tokens() {
    let (_server, store, clock) = start_with_manual_clock();
    assert_rule_changes_add_no_tokens(60, &clock, |seed, rule| {
        let mut limit = RestartedLimit {
            store: store.clone(),
            name: seed.to_string(),
            limit: None,
            clock: clock.clone(),
        };
        limit.set_rule(rule);
        limit
    });
}

#[test]
fn a_lease_lasts_while_it_is_renewed_and_expires_after_its_store_closes() {
    let server = Server::start(&[]);
    let closing_store = connect(&server.url());
    let other = connect(&server.url());
    let [holder, limiter] = [&closing_store, &other]
        .map(|store| create_shared_limiter(store, "in-flight 5 hold 600ms"));
    let permits: Vec<_> = (0..5).map(|_| holder.enter("key", 1).unwrap()).collect();
    std::thread::sleep(secs(1.5));
    assert_eq!(
        limiter.enter("key", 1).unwrap_err().reason(),
        Some(Reason::InFlight)
    );
    closing_store.close();
    assert!(wait_until("the leases expire", || limiter.peek("key").is_allowed()) < secs(5.0));
    let later: Vec<_> = (0..5).map(|_| limiter.enter("key", 1).unwrap()).collect();
    drop(permits);
    assert!(limiter.enter("key", 1).is_err());
    drop(later);
    wait_until("nothing is stored", || {
        server.keys().iter().all(|key| !key.ends_with("key"))
    });
}

#[test]
fn a_late_release_frees_no_other_lease() {
    let (_server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "in-flight 1 hold 1h");
    let late = limiter.enter("key", 1).unwrap();
    clock.advance(secs(3600.0));
    let _next = limiter.enter("key", 1).unwrap();
    drop(late);
    assert!(limiter.enter("key", 1).is_err());
}

#[test]
fn thousands_of_leases_fit_a_key() {
    let server = Server::start(&[]);
    let limiter = create_shared_limiter(
        &connect(&server.url()),
        "in-flight 4200 hold 1h; gcra 9999/1000days",
    );
    let mut permits: Vec<_> = (0..4201)
        .filter_map(|_| limiter.enter("key", 1).ok())
        .collect();
    assert_eq!(permits.len(), 4200);
    drop(permits.swap_remove(4096));
    assert_eq!(
        limiter.enter("key", 1).unwrap().decision().remaining(),
        9999 - 4201
    );
}

#[test]
fn an_outage_keeps_lockouts_and_divides_the_permits() {
    let mut server = Server::start(&[]);
    let mut settings = crate::create_test_settings();
    settings.nodes = 2;
    let store = Store::with_settings(&server.url(), settings).unwrap();
    let limiter = create_shared_limiter(
        &store,
        "in-flight 4 hold 900ms; token-bucket 100/s; lockout 1h",
    );
    assert!(!limiter.check_n("locked", 101).is_allowed());
    let _before = limiter.enter("key", 1).unwrap();
    server.kill();
    wait_until_down(&store);
    std::thread::sleep(secs(1.1));
    let denial = limiter.check("locked");
    assert_eq!(
        (denial.source(), denial.reason()),
        (Source::Fallback, Some(Reason::LockedOut))
    );
    let _during = limiter.enter("key", 1).unwrap();
    assert_eq!(limiter.peek("key").reason(), Some(Reason::InFlight));
    server.restart();
    wait_until_up(&store);
    let observer = create_shared_limiter(&connect(&server.url()), "in-flight 2");
    wait_until("both are stored", || !observer.peek("key").is_allowed());
}

#[test]
fn each_limit_has_its_own_fallback() {
    let server = Server::stopped(&[]);
    let rules = "rules = 'gcra 20/day'";
    let registry = Registry::new(format!(
        "[redis]\nurl = '{}'\nfallback = 'refuse'\nnodes = 2\n\
         [limit.login]\n{rules}\n[limit.page]\n{rules}\nfallback = 'allow'\n\
         [limit.api]\n{rules}\nfallback = 'local'",
        server.url()
    ))
    .unwrap();
    let limits = ["login", "page", "api"].map(|name| registry.limit(name));
    assert_eq!(
        limits
            .each_ref()
            .map(|limit| count_admitted(30, || limit.check("key"))),
        [0, 30, 10]
    );
    assert_eq!(limits[0].check("key").reason(), Some(Reason::Unavailable));

    let refusing_limit = Limit::builder(
        "strict",
        &[limitry::Rule::in_flight(9, Duration::from_secs(9)).unwrap()],
    );
    let refusing_limit = refusing_limit
        .shared(&connect(&server.url()), Some(Fallback::Refuse))
        .build()
        .unwrap();
    assert_eq!(
        refusing_limit.enter("key", 1).unwrap_err().reason(),
        Some(Reason::Unavailable)
    );
}
