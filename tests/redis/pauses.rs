//! Pauses, in the process, a host file and Redis.

use std::task::Waker;
use std::time::Duration;

use limitry::{
    Decision, Limit, ManualClock, Operation, OutgoingCall, Reason, Registry, Source, check_all,
};

use crate::backends::{Backend, Fixture, run_in_each_backend};
use crate::old_nodes::{OldNode, Release, encode_daily_rule};
use crate::proxy::{Mode, Proxy};
use crate::server::Server;
use crate::support::secs;
use crate::{expect_source, wait_until};

const PLANS: &str = "rules = 'token-bucket 100/s'
    plans.strict = 'fixed-window 5/min; in-flight 2; lockout 3s'
    plans.unlimited = []
    overrides.partner = 'sliding-window 50/min'
    exempt = ['monitor']";

#[track_caller]
fn expect_pause(decision: Decision, seconds: f64) {
    assert_eq!(decision.reason(), Some(Reason::LockedOut), "{decision:?}");
    assert_eq!(decision.retry_after(), Some(secs(seconds)));
    assert_eq!(decision.remaining(), 0);
}

fn pause_key(limit: &Limit, key: &str, seconds: f64) {
    assert!(limit.pause(key, secs(seconds)).is_allowed());
}

#[test]
fn a_pause_denies_its_key_under_every_plan_and_in_every_call() {
    run_in_each_backend(PLANS, |fixture| {
        let limit = &fixture.limit;
        let custom = fixture.with_rules("fixed-window 7/day");
        assert!(limit.check("acme").is_allowed() && custom.check("acme").is_allowed());
        for key in ["acme", "partner", "monitor"] {
            pause_key(limit, key, 10.0);
        }
        for plan in [limit, limit.plan("strict"), &custom] {
            expect_pause(plan.check("acme"), 10.0);
            expect_pause(plan.peek("acme"), 10.0);
            expect_pause(plan.enter("acme", 1).unwrap_err(), 10.0);
            expect_pause(plan.reserve("acme", 1, secs(4.0)).decision(), 6.0);
            expect_pause(
                check_all(&[plan.claim("other", 1), plan.claim("acme", 1)]),
                10.0,
            );
            assert_eq!(plan.take_up_to("acme", 3).0, 0);
            assert_eq!(plan.admit("acme", 1).1.retry_after(), Some(10));
            let usage = plan.usage("acme").unwrap();
            assert_eq!(usage.last().unwrap().reset_after, Some(secs(10.0)));
        }
        expect_pause(limit.check("partner"), 10.0);
        assert!(limit.check("monitor").is_allowed());
        assert!(limit.plan("unlimited").check("acme").is_allowed());
        assert_eq!(custom.check("other").remaining(), 6);

        fixture.clock.advance(secs(10.0));
        assert_eq!(custom.check("acme").remaining(), 5);
        assert_eq!(limit.plan("strict").check("acme").remaining(), 4);
    });
}

#[test]
fn pauses_overlap_and_only_a_reset_ends_one() {
    run_in_each_backend(PLANS, |fixture| {
        let limit = fixture.limit.plan("strict");
        let reservation = limit.reserve("acme", 5, Duration::ZERO);
        for seconds in [10.0, 4.0, 0.0, 10.0] {
            pause_key(limit, "acme", seconds);
        }
        limit.cancel(reservation);
        let _ = limit.refund("acme", 5);
        fixture.reload(&PLANS.replace("100/s", "200/s"));
        expect_pause(limit.check("acme"), 10.0);
        fixture.clock.advance(secs(6.0));
        pause_key(limit, "acme", 7.0);
        expect_pause(limit.check("acme"), 7.0);

        assert!(limit.pause("acme", Duration::MAX).is_allowed());
        fixture.clock.advance(secs(300.0 * 86_400.0));
        expect_pause(fixture.limit.check("acme"), 65.0 * 86_400.0);
        let _ = limit.reset("acme");
        assert!(limit.check("acme").is_allowed() && fixture.limit.check("acme").is_allowed());
    });
}

#[test]
fn a_denial_has_the_longer_of_the_pause_and_the_rules_wait() {
    run_in_each_backend("rules = 'fixed-window 1/min'", |fixture| {
        assert!(fixture.limit.check("acme").is_allowed());
        pause_key(&fixture.limit, "acme", 10.0);
        expect_pause(fixture.limit.check("acme"), 60.0);
    });
}

#[test]
fn a_pause_reaches_a_process_that_is_already_running() {
    for backend in [Backend::HostFile, Backend::Redis] {
        let fixture = Fixture::new(backend, PLANS);
        let other = fixture.open_again(PLANS);
        assert!(other.check("acme").is_allowed() && other.check("acme").is_allowed());
        pause_key(&fixture.limit, "acme", 10.0);
        expect_pause(other.check("acme"), 10.0);
        assert!(other.check("other").is_allowed());
    }
}

/// Calls `poll` and advances `clock` in steps of 100 ms, until it has a decision. Returns the time taken.
fn poll_until_admitted(
    clock: &ManualClock,
    mut poll: impl FnMut() -> Option<Decision>,
) -> Duration {
    let start = clock.now();
    loop {
        // Redis needs real time to reply.
        for _ in 0..5 {
            if let Some(decision) = poll() {
                assert!(decision.is_allowed(), "{decision:?}");
                return clock.now() - start;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        clock.advance(secs(0.1));
    }
}

#[test]
fn a_wait_lasts_until_the_pause_has_ended() {
    run_in_each_backend(PLANS, |fixture| {
        pause_key(&fixture.limit, "acme", 2.0);
        let operation = Operation::Wait {
            cost: 1,
            max_wait: secs(600.0),
        };
        let mut query = fixture.limit.start("acme", operation);
        // A pause that is extended during the wait holds too.
        pause_key(&fixture.limit, "acme", 3.0);
        let poll = || query.poll(Waker::noop()).break_value();
        assert!(poll_until_admitted(&fixture.clock, poll) >= secs(3.0));
    });
}

#[test]
fn an_outgoing_call_that_has_its_scheduled_time_is_not_sent_during_a_pause() {
    for rules in [
        "leaky-bucket 1/s queue 5",
        "leaky-bucket 1/s queue 5; in-flight 9",
    ] {
        run_in_each_backend(&format!("rules = '{rules}'"), |fixture| {
            let limit = &fixture.limit;
            assert!(limit.check("host").is_allowed());
            let guard = fixture.registry.guard("vendor");
            let mut call = OutgoingCall::new(&guard, "", secs(600.0)).with_limit(limit, "host", 1);
            wait_until("the call has its scheduled time", || {
                assert!(call.poll(Waker::noop()).is_continue());
                limit.usage("host").unwrap()[0].used >= 2
            });
            pause_key(limit, "host", 4.0);
            let poll = || call.poll(Waker::noop()).break_value();
            assert!(poll_until_admitted(&fixture.clock, poll) >= secs(4.0));
            assert!(call.enter().is_ok());
        });
    }
}

#[test]
fn a_pause_holds_through_an_outage_and_reaches_redis_afterwards() {
    let server = Server::start(&[]);
    let proxy = Proxy::new(&server);
    let open_registry = |url: &str| {
        let rules = "limit.api.rules = 'token-bucket 100/s'";
        Registry::new(format!(
            "redis = {{ url = '{url}', deadline = '10s' }}\n{rules}"
        ))
        .unwrap()
    };
    let registry = open_registry(&proxy.url);
    let limit = registry.limit("api");
    let observer = open_registry(&server.url()).limit("api");
    pause_key(&observer, "before", 600.0);
    assert!(!expect_source(Source::Redis, limit.peek("before")).is_allowed());

    proxy.set(Mode::Refuse);
    wait_until("down", || {
        registry.store_health().unwrap().problem.is_some()
    });
    for key in ["during", "lifted"] {
        assert!(expect_source(Source::Fallback, limit.pause(key, secs(600.0))).is_allowed());
    }
    let _ = limit.reset("lifted");
    for key in ["before", "during"] {
        let denial = expect_source(Source::Fallback, limit.check(key));
        assert_eq!(denial.reason(), Some(Reason::LockedOut));
    }
    assert!(limit.check("lifted").is_allowed());

    proxy.set(Mode::Pass);
    assert!(registry.flush(secs(20.0)));
    let retry_after = observer.check("during").retry_after().unwrap();
    assert!((secs(560.0)..secs(600.0)).contains(&retry_after));
    assert!(observer.check("lifted").is_allowed());
}

#[test]
fn a_pause_reaches_redis_though_its_query_is_dropped() {
    let server = Server::start(&[]);
    let rules = "limit.api.rules = 'token-bucket 100/s'";
    let url = server.url();
    let open_registry = || {
        Registry::new(format!(
            "redis = {{ url = '{url}', deadline = '10s' }}\n{rules}"
        ))
        .unwrap()
    };
    let registry = open_registry();
    let limit = registry.limit("api");
    assert!(expect_source(Source::Redis, limit.check("first")).is_allowed());
    for key in 0..50_u64 {
        let mut query = limit.start_pause(key, secs(600.0));
        // The first poll sends the request, so half of the queries are dropped unsent.
        if key % 2 == 0 {
            let _ = query.poll(Waker::noop());
        }
    }
    assert!(registry.flush(secs(20.0)));
    let observer = open_registry().limit("api");
    for key in 0..50_u64 {
        assert_eq!(observer.check(key).reason(), Some(Reason::LockedOut));
    }
}

#[test]
fn an_old_node_keeps_a_pause_and_still_counts() {
    for release in [Release::First, Release::Second] {
        let fixture = Fixture::new(Backend::Redis, "rules = 'fixed-window 10/day'");
        let mut old_node =
            OldNode::connect(release, fixture.server.as_ref().unwrap(), &fixture.clock);
        assert!(fixture.limit.check("acme").is_allowed());
        pause_key(&fixture.limit, "acme", 10.0);
        assert!(old_node.check("acme", &[encode_daily_rule("fixed-window", 10)], 2));
        expect_pause(fixture.limit.check("acme"), 10.0);
        fixture.clock.advance(secs(10.0));
        assert_eq!(fixture.limit.check("acme").remaining(), 6);
    }
}
