//! Callers that wait for a permit: their order, their wake-ups and their deadlines.

#![cfg(feature = "rules")]

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::time::Duration;

use limitry::{
    BreakerState, Guard, Key, Limit, ManualClock, Outcome, OutgoingCall, Query, Reason, Registry,
    Verdict,
};

#[derive(Default)]
struct WakeCount(AtomicU64);

impl Wake for WakeCount {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

struct Caller {
    query: Query,
    wake_count: Arc<WakeCount>,
}

impl Caller {
    /// Returns a caller that has been polled once, and is waiting.
    fn start(limit: &Limit) -> Self {
        let query = limit.wait_to_enter(Key::Bytes(b"key"), 1, Duration::MAX);
        let mut caller = Self {
            query,
            wake_count: Arc::default(),
        };
        assert!(caller.poll().is_continue());
        caller
    }

    fn poll(&mut self) -> ControlFlow<bool, Duration> {
        self.query
            .poll(&self.wake_count.clone().into())
            .map_break(|decision| decision.is_allowed())
    }

    fn take_wake_count(&self) -> u64 {
        self.wake_count.0.swap(0, SeqCst)
    }
}

#[test]
fn a_release_wakes_only_the_first_waiter_and_the_others_do_not_poll() {
    let directory = tempfile::tempdir().unwrap();
    let host_section = format!(
        "host = {{ path = {:?}, max_keys = 100 }}",
        directory.path().join("file")
    );
    for section in ["", &host_section] {
        let registry = Registry::new(format!("limit.v.rules = 'in-flight 1'\n{section}")).unwrap();
        let limit = registry.limit("v");
        let permit = limit.enter("key", 1).unwrap();
        let [mut first, cancelled, mut third] = [(); 3].map(|()| Caller::start(&limit));
        let is_idle =
            |caller: &mut Caller| caller.poll().continue_value() > Some(Duration::from_secs(60));
        assert_eq!(
            [is_idle(&mut first), is_idle(&mut third)],
            [section.is_empty(), true]
        );

        drop(permit);
        assert_eq!(
            [&first, &cancelled, &third].map(Caller::take_wake_count),
            [1, 0, 0]
        );
        let mut late_caller = Caller::start(&limit);
        assert!(third.poll().is_continue());
        assert_eq!(first.poll(), ControlFlow::Break(true));
        drop((first, cancelled));
        assert_eq!([&third, &late_caller].map(Caller::take_wake_count), [1, 0]);
        assert!(late_caller.poll().is_continue());
        assert_eq!(third.poll(), ControlFlow::Break(true));
    }
}

#[test]
fn a_reload_wakes_the_waiters() {
    for (new_fields, is_allowed) in [
        ("rules = 'in-flight 3'", true),
        ("rules = []", true),
        ("rules = 'in-flight 1', mode = 'off'", true),
        ("rules = 'in-flight 1', blocked = 'key'", false),
    ] {
        let registry = Registry::new("limit.v.rules = 'in-flight 1'").unwrap();
        let limit = registry.limit("v");
        let _permit = limit.enter("key", 1).unwrap();
        let mut callers = [(); 2].map(|()| Caller::start(&limit));
        registry
            .reload(format!("limit.v = {{ {new_fields} }}"))
            .unwrap();
        for caller in &mut callers {
            assert_eq!(
                (caller.take_wake_count(), caller.poll()),
                (1, ControlFlow::Break(is_allowed))
            );
        }
    }
}

#[test]
fn a_waiter_is_denied_at_its_deadline_or_at_once_if_its_cost_is_too_large() {
    let clock = ManualClock::new();
    let rules = "limit.v = { rules = ['gcra 5/s', 'in-flight 1'] }";
    let registry = Registry::with_clock(rules, &clock).unwrap();
    let limit = registry.limit("v");
    let _permit = limit.enter("key", 1).unwrap();
    let _first = Caller::start(&limit);
    let too_large = limit.wait_to_enter(Key::Bytes(b"key"), 6, Duration::MAX);
    assert_eq!(
        too_large.decision().map(|decision| decision.verdict()),
        Some(Verdict::Never)
    );
    let mut query = limit.wait_to_enter(Key::Bytes(b"key"), 1, Duration::from_secs(2));
    clock.advance(Duration::from_millis(1999));
    assert!(query.poll(Waker::noop()).is_continue());
    clock.advance(Duration::from_millis(1));
    assert_eq!(query.finish().reason(), Some(Reason::InFlight));
    assert!(
        registry
            .metrics()
            .contains("limit=\"v\",outcome=\"refused\"} 2\n")
    );
}

#[test]
fn blocking_callers_lose_no_wake_up_and_never_exceed_a_limit() {
    let rules = "limit.v.rules = 'in-flight 2'\nguard.v = { max_concurrent = 3, timeout = '1h' }";
    let registry = Registry::new(rules).unwrap();
    let limit = registry.limit("v");
    let guard = registry.guard("v");
    let running_count = AtomicU64::new(0);
    let run_worker = || {
        for index in 0..500 {
            let max_wait = if index % 3 == 0 {
                Duration::from_micros(index)
            } else {
                Duration::MAX
            };
            let mut call = OutgoingCall::new(&guard, "host", max_wait).with_limit(&limit, "key", 1);
            let Ok(permit) = call.enter() else {
                assert_ne!(max_wait, Duration::MAX);
                continue;
            };
            assert!(running_count.fetch_add(1, SeqCst) < 2);
            if index % 50 == 0 {
                std::thread::yield_now();
            }
            running_count.fetch_sub(1, SeqCst);
            permit.leave(Outcome::Success);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(run_worker);
        }
    });
    let snapshot = guard.snapshot();
    assert_eq!(
        (snapshot.state(), snapshot.in_flight()),
        (BreakerState::Closed, 0)
    );
    assert!(
        [(); 2]
            .map(|()| limit.enter("key", 1))
            .iter()
            .all(Result::is_ok)
    );
}

#[test]
fn a_call_that_does_not_wait_cannot_overtake_one_that_does() {
    let registry = Registry::new("guard.v = { max_concurrent = 1, timeout = '1h' }").unwrap();
    let guard = registry.guard("v");
    let permit = guard.enter().unwrap();
    let mut call = OutgoingCall::new(&guard, "", Duration::MAX);
    assert!(call.poll(Waker::noop()).is_continue());
    drop(permit);
    assert_eq!(guard.enter().err(), Some(Outcome::Rejected));
    assert_eq!(
        call.enter().unwrap().leave(Outcome::Success),
        Some(Outcome::Success)
    );
    assert_eq!(call.enter().err(), Some(Outcome::Cancelled));
    assert!(guard.enter().is_ok());
}

#[test]
fn a_wait_that_expires_counts_as_an_error_only_behind_hung_calls() {
    let clock = ManualClock::new();
    let rules = "limit.v.rules = 'gcra 1/h'\nguard.v = { max_concurrent = 1, min_calls = 1 }";
    let registry = Registry::with_clock(rules, &clock).unwrap();
    let limit = registry.limit("v");
    let guard = registry.guard("v");
    let get_state_after_rejection = |guard: &Guard| {
        clock.advance(Duration::from_secs(3600));
        assert_eq!(
            OutgoingCall::new(guard, "a", Duration::ZERO).enter().err(),
            Some(Outcome::Rejected)
        );
        guard.snapshot().state()
    };
    assert!(limit.check("key").is_allowed());
    let mut call = OutgoingCall::new(&guard, "a", Duration::MAX).with_limit(&limit, "key", 1);
    assert!(call.poll(Waker::noop()).is_continue());
    assert_eq!(get_state_after_rejection(&guard), BreakerState::Closed);
    let _permit = call.enter().unwrap();
    assert_eq!(get_state_after_rejection(&guard), BreakerState::Open);
}

#[test]
fn a_waiter_is_woken_after_a_reload_has_changed_its_counted_key() {
    let create_rules =
        |prefix| format!("limit.v.rules = 'in-flight 1'\nhttp.ipv6_prefix = {prefix}");
    let registry = Registry::new(create_rules(64)).unwrap();
    let limit = registry.limit("v");
    let key = Key::Address("2001:db8:0:1::1".parse().unwrap());
    let _old_permit = limit.enter(key, 1).unwrap();
    let query = limit.wait_to_enter(key, 1, Duration::MAX);
    let mut caller = Caller {
        query,
        wake_count: Arc::default(),
    };
    registry.reload(create_rules(48)).unwrap();
    let new_permit = limit.enter(key, 1).unwrap();
    assert!(caller.poll().is_continue());
    drop(new_permit);
    assert_eq!(
        (caller.take_wake_count(), caller.poll()),
        (1, ControlFlow::Break(true))
    );
}
