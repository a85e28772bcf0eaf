//! Races in a load shedder, which has one permit under loom, and in a guard's retry budget, which has
//! one retry.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use limitry_loom::{
    Acquisition, Guard, GuardSettings, LoadShedder, PermitQuery, PermitRequest, Priority,
    ShedderPermit,
};

use crate::waiters::create_waker;
use crate::{Fixture, check_without_pin_fences, create_fixture};

fn take_free_permit(shedder: &LoadShedder) -> ShedderPermit<'static> {
    let permit = shedder.acquire(PermitRequest::default());
    permit.unwrap().into_owned()
}

fn start_call(shedder: &LoadShedder, priority: Priority) -> Acquisition<'_> {
    shedder.start_acquiring(PermitRequest {
        priority,
        ..PermitRequest::default()
    })
}

fn join_queue(shedder: &LoadShedder) -> PermitQuery<'_> {
    match start_call(shedder, Priority::Normal) {
        Acquisition::Waiting(query) => query,
        Acquisition::Ready(_) => panic!("the call did not wait"),
    }
}

fn poll_query<'a>(query: &mut PermitQuery<'a>, waker: &Waker) -> Option<ShedderPermit<'a>> {
    query.poll(waker).break_value().map(Result::unwrap)
}

#[test]
fn a_release_races_an_arrival() {
    check_without_pin_fences(3, || {
        let fixture = create_fixture(LoadShedder::with_clock);
        let shedder = &fixture.limiter;
        let first_permit = take_free_permit(shedder);
        let releaser = fixture.spawn(move |_| drop(first_permit));
        let (flag, waker) = create_waker();
        let (permit, query) = match start_call(shedder, Priority::Normal) {
            Acquisition::Ready(result) => (Some(result.unwrap()), None),
            Acquisition::Waiting(mut query) => (poll_query(&mut query, &waker), Some(query)),
        };
        releaser.join().unwrap();
        let permit = permit.or_else(|| {
            assert!(flag.0.load(Relaxed));
            poll_query(&mut query.unwrap(), &waker)
        });
        assert!(permit.is_some());
        assert_eq!(shedder.snapshot().in_flight, 1);
    });
}

#[test]
fn a_release_races_a_higher_priority_that_leaves() {
    check_without_pin_fences(2, || {
        let fixture = create_fixture(LoadShedder::with_clock);
        let shedder = &fixture.limiter;
        let first_permit = take_free_permit(shedder);
        let (flag, waker) = create_waker();
        let mut query = join_queue(shedder);
        assert!(poll_query(&mut query, &waker).is_none());
        let other = fixture.spawn(|fixture| drop(start_call(&fixture.limiter, Priority::High)));
        drop(first_permit);
        let mut permit = None;
        if flag.0.swap(false, Relaxed) {
            permit = poll_query(&mut query, &waker);
        }
        other.join().unwrap();
        if permit.is_none() {
            assert!(flag.0.load(Relaxed));
            assert!(poll_query(&mut query, &waker).is_some());
        }
    });
}

#[test]
fn two_arrivals_take_one_permit() {
    check_without_pin_fences(3, || {
        let fixture = create_fixture(LoadShedder::with_clock);
        let try_acquire = |fixture: &Fixture<LoadShedder>| {
            let permit = match start_call(&fixture.limiter, Priority::Normal) {
                Acquisition::Ready(result) => Some(result.unwrap()),
                Acquisition::Waiting(mut query) => poll_query(&mut query, Waker::noop()),
            };
            permit.map(ShedderPermit::into_owned)
        };
        let other = fixture.spawn(try_acquire);
        let permits = [try_acquire(&fixture), other.join().unwrap()];
        assert_eq!(permits.iter().flatten().count(), 1);
    });
}

#[test]
fn two_retries_race_for_the_budget() {
    check_without_pin_fences(2, || {
        let mut settings = GuardSettings::default();
        settings.max_retries = 1;
        let fixture = create_fixture(|clock| Guard::with_clock(settings, clock).unwrap());
        let reserve_retry = |fixture: &Fixture<Guard>| {
            let delay = (fixture.limiter).reserve_retry("", 1, Duration::ZERO, Duration::MAX);
            delay.is_some()
        };
        let other = fixture.spawn(reserve_retry);
        assert_ne!(reserve_retry(&fixture), other.join().unwrap());
    });
}
