//! Races in the breaker, the bulkhead and a call's ending.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use limitry_loom::{
    Breaker, BreakerSettings, BreakerState, Bulkhead, Guard, GuardSettings, Outcome,
};

use crate::{Fixture, check_model, create_fixture};

/// A breaker that opens on `min_calls` calls, half of them failures, and a count of its changes.
fn create_breaker(min_calls: u32) -> (Arc<Fixture<Breaker>>, Arc<AtomicU64>) {
    let mut settings = BreakerSettings::default();
    let changes = Arc::<AtomicU64>::default();
    settings.min_calls = min_calls;
    let listener_changes = changes.clone();
    let listener = move |_| _ = listener_changes.fetch_add(1, Relaxed);
    (
        create_fixture(|clock| {
            Breaker::with_clock(settings, clock)
                .unwrap()
                .with_listener(listener)
        }),
        changes,
    )
}

#[test]
fn the_probe_is_raced() {
    check_model(4, || {
        let (fixture, changes) = create_breaker(1);
        fixture.limiter.enter().unwrap().fail();
        fixture.set_time(5000);
        let probe = |fixture: &Fixture<Breaker>| {
            u64::from(fixture.limiter.enter().map(std::mem::forget).is_some())
        };
        let other = fixture.spawn(probe);
        assert_eq!(
            (
                probe(&fixture) + other.join().unwrap(),
                changes.load(Relaxed)
            ),
            (1, 2)
        );
    });
}

#[test]
fn two_failures_open_the_breaker_once() {
    check_model(3, || {
        let (fixture, changes) = create_breaker(1);
        let fail = |fixture: &Fixture<Breaker>| fixture.limiter.enter().map(|permit| permit.fail());
        let other = fixture.spawn(fail);
        fail(&fixture);
        other.join().unwrap();
        assert_eq!(
            (fixture.limiter.state(), changes.load(Relaxed)),
            (BreakerState::Open, 1)
        );
    });
}

#[test]
fn a_late_result_races_a_recovery() {
    check_model(3, || {
        let (fixture, _) = create_breaker(1);
        let late = fixture.limiter.enter().unwrap();
        fixture.limiter.enter().unwrap().fail();
        let other = fixture.spawn(|fixture| {
            fixture.set_time(5000).limiter.enter().unwrap().succeed();
            fixture.limiter.enter().unwrap().succeed();
        });
        late.fail();
        other.join().unwrap();
        assert_eq!(fixture.limiter.state(), BreakerState::Closed);
    });
}

#[test]
fn two_errors_race_to_lengthen_a_streak() {
    check_model(3, || {
        let (fixture, _) = create_breaker(3);
        let fail = |fixture: &Fixture<Breaker>| fixture.limiter.enter().unwrap().fail();
        fail(&fixture);
        fixture.set_time(60_000);
        let other = fixture.spawn(fail);
        fail(&fixture);
        other.join().unwrap();
        assert_eq!(fixture.limiter.state(), BreakerState::Open);
    });
}

#[test]
fn late_results_race_a_new_streak() {
    check_model(2, || {
        let (fixture, _) = create_breaker(2);
        let fail = |fixture: &Fixture<Breaker>| fixture.limiter.enter().unwrap().fail();
        let [success, failure] = [(); 2].map(|()| fixture.limiter.enter().unwrap());
        for _ in 0..2 {
            fail(&fixture);
        }
        fixture.set_time(5000).limiter.enter().unwrap().succeed();
        let other = fixture.spawn(fail);
        success.succeed();
        failure.fail();
        other.join().unwrap();
        assert_eq!(fixture.limiter.state(), BreakerState::Closed);
        fail(fixture.set_time(60_000));
        assert_eq!(fixture.limiter.state(), BreakerState::Open);
    });
}

#[test]
fn completion_races_the_timeout() {
    check_model(4, || {
        let guard: &'static Guard = Box::leak(Box::new(
            Guard::with_clock(GuardSettings::default(), &Default::default()).unwrap(),
        ));
        let permit = Arc::new(guard.enter().unwrap());
        let shared = permit.clone();
        let worker = loom::thread::spawn(move || shared.leave(Outcome::Success));
        let own_result = permit.give_up(Outcome::Timeout);
        assert!(own_result.is_some() != worker.join().unwrap().is_some());
        drop(permit);
        let snapshot = guard.snapshot();
        assert_eq!(
            (
                snapshot.count(Outcome::Success) + snapshot.count(Outcome::Timeout),
                snapshot.in_flight()
            ),
            (1, 0)
        );
    });
}

#[test]
fn a_resize_races_an_entry() {
    check_model(4, || {
        let fixture = create_fixture(|_| Bulkhead::new(2));
        let first = fixture.limiter.enter();
        let other =
            fixture.spawn(|fixture| fixture.limiter.enter().map(std::mem::forget).is_some());
        fixture.limiter.resize(1);
        assert!(fixture.limiter.enter().is_none());
        let held = 1 + u32::from(other.join().unwrap());
        assert_eq!(
            (fixture.limiter.size(), fixture.limiter.in_flight()),
            (1, held)
        );
        drop(first);
    });
}
