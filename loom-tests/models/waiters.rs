//! Races between a caller that waits for a permit and whatever must wake it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use limitry_loom::waiters::{GuardWait, WaitQueue};
use limitry_loom::{BreakerState, Bulkhead, Guard, GuardSettings, Outcome};

use crate::{Fixture, check_without_pin_fences, create_fixture};

#[derive(Default)]
pub struct WakeFlag(pub AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub fn create_waker() -> (Arc<WakeFlag>, Waker) {
    let flag = Arc::<WakeFlag>::default();
    (flag.clone(), flag.into())
}

/// A guard with one permit, whose breaker opens at the first error.
fn create_guard() -> Arc<Fixture<Guard>> {
    let mut settings = GuardSettings::default();
    settings.max_concurrent = 1;
    settings.breaker.min_calls = 1;
    create_fixture(|clock| Guard::with_clock(settings, clock).unwrap())
}

/// Any backend's permit: a flag with no ordering of its own, which a waiter only reads.
#[test]
fn a_release_races_a_new_waiter() {
    check_without_pin_fences(3, || {
        let fixture = create_fixture(|_| (WaitQueue::default(), loom_shim::AtomicBool::new(false)));
        let releaser = fixture.spawn(
            |Fixture {
                 limiter: (queue, is_free),
                 ..
             }| {
                is_free.store(true, Relaxed);
                queue.notify();
            },
        );
        let (queue, is_free) = &fixture.limiter;
        let (flag, waker) = create_waker();
        let mut waiter = queue.join();
        let mut has_permit = false;
        while !has_permit && waiter.poll(&waker) {
            has_permit = is_free.load(Relaxed);
        }
        releaser.join().unwrap();
        assert!(has_permit || (flag.0.load(Relaxed) && waiter.poll(&waker)));
    });
}

#[test]
fn a_release_races_the_first_waiters_cancellation() {
    check_without_pin_fences(3, || {
        let fixture = create_fixture(|_| (WaitQueue::default(), Bulkhead::new(0)));
        let (queue, permits) = &fixture.limiter;
        let (flag, waker) = create_waker();
        let first = queue.join();
        let mut second = queue.join();
        let canceller = fixture.spawn(move |_| drop(first));
        let releaser = fixture.spawn(
            |Fixture {
                 limiter: (queue, permits),
                 ..
             }| {
                permits.resize(1);
                queue.notify();
            },
        );
        let mut has_permit = false;
        while !has_permit && second.poll(&waker) {
            has_permit = permits.enter().is_some();
        }
        canceller.join().unwrap();
        releaser.join().unwrap();
        assert!(has_permit || (flag.0.load(Relaxed) && second.poll(&waker)));
    });
}

#[test]
fn a_guards_release_races_a_new_waiter() {
    check_without_pin_fences(3, || {
        let fixture = create_guard();
        let (flag, waker) = create_waker();
        let permit = fixture.limiter.enter().unwrap();
        let waiter = fixture.spawn(move |fixture| {
            let mut wait = GuardWait::new(&fixture.limiter);
            (wait.poll(&waker), wait)
        });
        permit.leave(Outcome::Cancelled);
        let (result, mut wait) = waiter.join().unwrap();
        assert!(result.is_some() || flag.0.load(Relaxed));
        assert_eq!(wait.poll(Waker::noop()), Some(true));
    });
}

#[test]
fn the_breakers_opening_races_a_new_waiter() {
    check_without_pin_fences(2, || {
        let fixture = create_guard();
        let (flag, waker) = create_waker();
        let permit = fixture.limiter.enter().unwrap();
        let waiter = fixture.spawn(move |fixture| {
            let mut wait = GuardWait::new(&fixture.limiter);
            (wait.poll(&waker), wait)
        });
        // The call keeps its permit, so only the opening can end the wait.
        permit.give_up(Outcome::Timeout);
        let (result, mut wait) = waiter.join().unwrap();
        assert!(result.is_some() || flag.0.load(Relaxed));
        assert_eq!(wait.poll(Waker::noop()), Some(false));
    });
}

#[test]
fn a_rejection_races_the_admission_that_causes_it() {
    check_without_pin_fences(3, || {
        let fixture = create_guard();
        fixture.set_time(60_000);
        let enter =
            |fixture: &Fixture<Guard>| fixture.limiter.enter().map(std::mem::forget).is_ok();
        let other = fixture.spawn(enter);
        assert_ne!(enter(&fixture), other.join().unwrap());
        assert_eq!(fixture.limiter.snapshot().state(), BreakerState::Closed);
    });
}
