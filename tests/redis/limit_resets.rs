//! Resetting every key of a limit, in a host file and in Redis.

use limitry::{Operation, Registry};

use crate::backends::{Backend, Fixture};
use crate::deployments::start_cluster;
use crate::support::secs;

const LIMITS: &str = "rules = ['fixed-window 10/day', 'in-flight 1 hold 1h', 'lockout 1h']
    plans.pro = 'sliding-window 50/day'
    [limit.api-2]
    rules = 'fixed-window 10/day'";

/// Resets the limit `api` from another process.
fn reset_all_keys(fixture: &Fixture) -> Option<u64> {
    let rules = format!("{}[limit.api]\n{LIMITS}", fixture.backend_section);
    let tool = Registry::with_clock_and_backends(rules, &fixture.clock).unwrap();
    let key_count = tool.reset_all_keys("api").unwrap();
    if fixture.backend == Backend::Redis {
        // A node repeats a denial from Redis for a short time.
        fixture.clock.advance(secs(1.2));
    }
    key_count
}

#[test]
fn every_key_of_one_limit_is_reset() {
    for backend in [Backend::HostFile, Backend::Redis] {
        let fixture = Fixture::new(backend, LIMITS);
        let limit = &fixture.limit;
        let other_limit = fixture.registry.limit("api-2");
        let custom = fixture.with_rules("token-bucket 7/week");
        let long_key = "{long} ".repeat(50);
        for round in 1..=2 {
            assert!((0..1500_u64).all(|key| limit.check_n(key, 3).is_allowed()));
            assert!(limit.check_n(&long_key, 10).is_allowed());
            assert!(!limit.check(&long_key).is_allowed());
            assert!(limit.plan("pro").check_n("pro", 50).is_allowed());
            assert!(custom.check_n("custom", 7).is_allowed());
            assert!(limit.pause("paused", secs(600.0)).is_allowed());
            assert!(other_limit.check(7_u64).is_allowed());

            let expected_count = (backend == Backend::Redis).then_some(1504);
            assert_eq!(reset_all_keys(&fixture), expected_count);
            for limit in [limit, &fixture.open_again(LIMITS)] {
                assert!((0..1500_u64).all(|key| limit.peek_n(key, 10).is_allowed()));
                assert!(limit.peek_n(&long_key, 10).is_allowed(), "{backend:?}");
                assert!(limit.plan("pro").peek_n("pro", 50).is_allowed());
                assert!(limit.peek("paused").is_allowed());
            }
            assert!(custom.peek_n("custom", 7).is_allowed(), "{backend:?}");
            assert_eq!(other_limit.peek_n(7_u64, 0).remaining(), 10 - round);
        }
    }
}

#[test]
fn a_permit_outlasts_the_reset_and_a_reservation_returns_nothing() {
    for backend in [Backend::HostFile, Backend::Redis] {
        let fixture = Fixture::new(backend, LIMITS);
        let limit = &fixture.limit;
        let other_limit = fixture.registry.limit("api-2");
        let permit = limit.start("busy", Operation::Enter(1)).permit().unwrap();
        let reservation = limit.reserve("key", 6, secs(0.0));
        let other_reservation = other_limit.reserve("key", 6, secs(0.0));

        reset_all_keys(&fixture);
        assert!(limit.check_n("key", 8).is_allowed());
        limit.cancel(reservation);
        other_limit.cancel(other_reservation);
        assert!(fixture.registry.flush(secs(10.0)));
        assert!(!limit.peek_n("key", 3).is_allowed(), "{backend:?}");
        assert_eq!(other_limit.peek_n("key", 0).remaining(), 10, "{backend:?}");

        assert!(!limit.peek("busy").is_allowed(), "{backend:?}");
        drop(permit);
        assert!(fixture.registry.flush(secs(10.0)));
        assert!(limit.peek("busy").is_allowed(), "{backend:?}");
    }
}

#[test]
fn every_primary_of_a_cluster_is_reset() {
    let nodes = start_cluster();
    let rules = format!(
        "redis = {{ url = '{}', prefix = 'a*[b]', deadline = '10s' }}
        limit.api.rules = 'fixed-window 10/year'",
        nodes[0].url()
    );
    let limit = Registry::new(&rules).unwrap().limit("api");
    assert!((0..100_u64).all(|key| limit.check_n(key, 9).is_allowed()));
    let tool = Registry::open_for_inspection(rules.as_bytes(), "api").unwrap();
    assert_eq!(tool.reset_all_keys("api").unwrap(), Some(100));
    assert!((0..100_u64).all(|key| limit.check_n(key, 9).is_allowed()));
}
