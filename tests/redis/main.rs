//! Shared limits, against real servers on loopback. `REDIS_SERVER` names another server program.

mod backends;
mod calendar;
mod counters;
mod credentials;
mod decisions;
mod delay_proxy;
mod deployments;
mod differential;
mod fallback;
mod fallback_plans;
mod fleets;
mod flush;
mod format;
mod idle;
mod latency;
mod limit_resets;
mod lockouts;
mod logins;
mod many_permits;
mod model;
mod named;
mod old_nodes;
mod outages;
mod pauses;
mod permit_waiters;
mod plans;
mod proxies;
mod proxy;
mod quotas;
mod random_plans;
mod recovery;
mod rule_changes;
mod server;
mod settling;
#[path = "../support/mod.rs"]
mod support;
mod tls;
mod waiting;
mod web;

use std::time::{Duration, Instant};

use limitry::{Decision, ManualClock, Registry, Rule, SharedLimiter, Source, Store, StoreSettings};
use server::Server;

fn parse_rules(text: &str) -> Vec<Rule> {
    text.split(';').map(|rule| rule.parse().unwrap()).collect()
}

/// Creates the limiter named `limit`. `text` has a semicolon between rules.
fn create_shared_limiter(store: &Store, text: &str) -> SharedLimiter {
    SharedLimiter::new(store, "limit", &parse_rules(text)).unwrap()
}

/// Returns settings with a deadline that a busy machine cannot miss.
fn create_test_settings() -> StoreSettings {
    let mut settings = StoreSettings::default();
    settings.deadline = Duration::from_secs(10);
    settings
}

fn connect(url: &str) -> Store {
    Store::with_settings(url, create_test_settings()).unwrap()
}

/// Starts a server, and a store on it whose manual clock is years past the epoch.
fn start_with_manual_clock() -> (Server, Store, ManualClock) {
    let server = Server::start(&[]);
    let clock = ManualClock::new();
    clock.set(Duration::from_secs(20_000 * 86_400));
    let store = Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
    (server, store, clock)
}

/// Returns a rules file in which the limit `api` has `fields` and is kept in `server`.
fn format_rules_file(server: &Server, fields: &str) -> String {
    format!(
        "[redis]\nurl = '{}'\ndeadline = '10s'\n[limit.api]\n{fields}",
        server.url()
    )
}

/// Starts a node whose limit `api` has `fields` and is kept in `server`.
fn start_node(server: &Server, clock: &ManualClock, fields: &str) -> Registry {
    Registry::with_clock_and_backends(format_rules_file(server, fields), clock).unwrap()
}

/// Asserts that `decision` came from `source`, and returns it.
fn expect_source(source: Source, decision: Decision) -> Decision {
    assert_eq!(decision.source(), source, "{decision:?}");
    decision
}

fn wait_until_down(store: &Store) {
    wait_until("down", || store.health().problem.is_some());
}

fn wait_until_up(store: &Store) {
    wait_until("up", || store.health().problem.is_none());
}

/// Waits for `condition`, and returns how long that took. Panics with `description` after 30 s.
#[track_caller]
fn wait_until(description: &str, mut condition: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "timed out waiting for: {description}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    start.elapsed()
}
