//! End-to-end tests of a guard, with inline, pooled and asynchronous calls.

mod support;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use limitry::{
    Breaker, BreakerState, Call, Cause, Event, Guard, GuardError, GuardSettings, ManualClock,
    Outcome, Pending,
};
use support::allocator::{CountingAllocator, count_allocations};
use support::{create_keyed, secs, sum_over_threads};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

type WorkResult = Result<u8, &'static str>;

fn create_guard(configure: impl FnOnce(&mut GuardSettings)) -> (Guard, ManualClock) {
    let mut settings = GuardSettings::default();
    let clock = ManualClock::new();
    configure(&mut settings);
    (Guard::with_clock(settings, &clock).unwrap(), clock)
}

fn get_cause(result: Result<u8, GuardError<&'static str>>) -> Cause<&'static str> {
    result.unwrap_err().cause
}

fn panic_in_work() -> WorkResult {
    std::panic::resume_unwind(Box::new("boom"))
}

/// Submits work that runs until the sender is dropped, and waits until it has started.
fn submit_hung_work(guard: &Guard) -> (Pending<u8, &'static str>, mpsc::Sender<()>) {
    let (finish_sender, ended) = mpsc::channel();
    let (start_sender, started) = mpsc::channel();
    let pending = guard.submit(move |_| {
        start_sender.send(()).unwrap();
        let _: Result<(), _> = ended.recv();
        Ok(1)
    });
    started.recv().unwrap();
    (pending, finish_sender)
}

fn wait_until_idle(guard: &Guard) {
    while guard.snapshot().in_flight() > 0 {
        std::thread::yield_now();
    }
}

#[test]
fn every_outcome_is_counted_and_only_errors_fall_back() {
    for uses_pool in [false, true] {
        let (guard, clock) = create_guard(|_| ());
        let run = |work: Box<dyn FnOnce(Call<'_>) -> WorkResult + Send>| {
            let result = if uses_pool {
                guard.submit(work).collect()
            } else {
                guard.call(work)
            };
            let cause = result.clone().err().map(|error| error.cause);
            (
                cause,
                result
                    .or_else(|error| guard.fall_back(error, |_| Ok(9)))
                    .ok(),
            )
        };
        let late = move |_: Call<'_>| {
            clock.advance(secs(1.0));
            Ok(1)
        };
        assert_eq!(
            run(Box::new(|call| Ok(call.time_left().as_secs() as u8))),
            (None, Some(1))
        );
        assert_eq!(
            run(Box::new(|_| Err("down"))),
            (Some(Cause::Failure("down")), Some(9))
        );
        assert_eq!(
            run(Box::new(|_| panic_in_work())),
            (Some(Cause::Panic("boom".into())), Some(9))
        );
        assert_eq!(run(Box::new(late)), (Some(Cause::Timeout), Some(9)));
        assert_eq!(
            run(Box::new(|call| Err(call.bad_request("400")))),
            (Some(Cause::BadRequest("400")), None)
        );
        assert_eq!(
            run(Box::new(|call| Err(call.cancelled("left")))),
            (Some(Cause::Cancelled("left")), None)
        );
        wait_until_idle(&guard);
        let snapshot = guard.snapshot();
        let outcomes = [
            Outcome::Success,
            Outcome::Failure,
            Outcome::Timeout,
            Outcome::BadRequest,
            Outcome::Cancelled,
            Outcome::FallbackSuccess,
        ];
        assert_eq!(
            outcomes.map(|outcome| snapshot.count(outcome)),
            [1, 2, 1, 1, 1, 3]
        );
    }
}

#[test]
fn a_failed_or_rejected_fallback_keeps_the_cause() {
    let (guard, _) = create_guard(|settings| settings.max_fallbacks = 1);
    let failing_work = |_: Call<'_>| Err::<u8, _>(std::fmt::Error);
    let error = guard
        .call_or(failing_work, |_| {
            let inner = guard.call_or(failing_work, |_| Ok(1)).unwrap_err();
            assert_eq!(inner.fallback, Some(Cause::Rejected));
            Err(std::fmt::Error)
        })
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "the call failed, and its fallback failed"
    );
    assert!(std::error::Error::source(&error).is_some_and(|source| source.is::<std::fmt::Error>()));
    let counts = [Outcome::FallbackRejected, Outcome::FallbackFailure]
        .map(|outcome| guard.snapshot().count(outcome));
    assert_eq!(
        (counts, guard.call_or(failing_work, |_| Ok(1))),
        ([1, 1], Ok(1))
    );
}

#[test]
fn breaker_ignores_cancellations_and_bad_requests_but_counts_rejections_behind_hung_calls() {
    let (guard, clock) = create_guard(|settings| {
        settings.breaker.min_calls = 3;
        settings.breaker.error_percent = 100;
        settings.max_concurrent = 1;
    });
    for _ in 0..2 {
        assert_eq!(guard.call_or(|_| Err("down"), |_| Ok(1)), Ok(1));
        drop(guard.enter().unwrap());
        assert!(
            guard
                .call(|call| WorkResult::Err(call.bad_request("400")))
                .is_err()
        );
    }
    let _held = guard.enter().unwrap();
    clock.advance(secs(1.0));
    assert_eq!(
        [(); 2].map(|()| get_cause(guard.call(|_| Ok(1)))),
        [Cause::Rejected, Cause::ShortCircuited]
    );
}

#[test]
fn bursts_never_open_the_breaker_of_a_healthy_backend() {
    for (timeout, latency) in [
        (Some(1.0), 0.0),
        (Some(1.0), 0.95),
        (Some(60.0), 30.0),
        (None, 9.0),
    ] {
        let (guard, clock) = create_guard(|settings| settings.timeout = timeout.map(secs));
        for idle_time in [0.0, 0.0, 3600.0] {
            clock.advance(secs(idle_time));
            let permits: Vec<_> = (0..30).filter_map(|_| guard.enter().ok()).collect();
            assert_eq!(permits.len(), 10);
            for _ in 0..100 {
                clock.advance(secs(latency / 100.0));
                assert_eq!(
                    guard.enter().err(),
                    Some(Outcome::Rejected),
                    "{timeout:?}, {latency}"
                );
            }
            for permit in permits {
                assert_eq!(permit.leave(Outcome::Success), Some(Outcome::Success));
            }
        }
        assert_eq!(guard.snapshot().state(), BreakerState::Closed);
    }
}

#[test]
fn rejections_open_the_breaker_once_every_admitted_call_has_hung() {
    for (timeout, hang_time) in [(Some(1.0), 1.0), (None, 10.0)] {
        let (guard, clock) = create_guard(|settings| settings.timeout = timeout.map(secs));
        let _permits: Vec<_> = (0..10).map(|_| guard.enter().unwrap()).collect();
        clock.advance(secs(hang_time));
        for _ in 0..20 {
            assert_eq!(guard.enter().err(), Some(Outcome::Rejected));
        }
        assert_eq!(guard.enter().err(), Some(Outcome::ShortCircuited));
    }
}

#[test]
fn a_probe_that_the_bulkhead_rejects_releases_its_probe_permit() {
    let (guard, clock) = create_guard(|settings| {
        settings.breaker.min_calls = 1;
        settings.max_concurrent = 1;
    });
    let held_permit = guard.enter().unwrap();
    clock.advance(secs(1.0));
    assert_eq!(get_cause(guard.call(|_| Ok(1))), Cause::Rejected);
    assert_eq!(guard.snapshot().state(), BreakerState::Open);
    clock.advance(secs(5.0));
    assert_eq!(get_cause(guard.call(|_| Ok(1))), Cause::Rejected);
    drop(held_permit);
    assert!(
        guard
            .call(|call| WorkResult::Err(call.bad_request("400")))
            .is_err()
    );
    assert_eq!(
        (guard.call(|_| WorkResult::Ok(1)), guard.snapshot().state()),
        (Ok(1), BreakerState::Closed)
    );
}

#[test]
fn hung_work_keeps_its_permit_and_queued_work_times_out_unstarted() {
    let (guard, clock) = create_guard(|settings| {
        settings.max_concurrent = 1;
        settings.queue = 2;
    });
    let (hung, finish_sender) = submit_hung_work(&guard);
    let started = Arc::new(AtomicU64::new(0));
    let [late, cancelled, extra] = [(); 3].map(|()| {
        let started = started.clone();
        guard.submit(move |_| Ok(started.fetch_add(1, SeqCst) as u8))
    });
    assert_eq!(get_cause(extra.collect()), Cause::Rejected);
    cancelled.cancel();
    clock.advance(secs(1.0));
    assert_eq!(
        [hung, late].map(|pending| get_cause(pending.collect())),
        [Cause::Timeout, Cause::Timeout]
    );
    assert_eq!(
        (
            guard.snapshot().in_flight(),
            get_cause(guard.call(|_| Ok(1)))
        ),
        (1, Cause::Rejected)
    );
    for _ in 0..30 {
        guard.submit(|_| WorkResult::Ok(1)).cancel();
    }
    let overdue = guard.submit(|_| WorkResult::Ok(1));
    clock.advance(secs(1.0));
    overdue.cancel();
    drop(finish_sender);
    wait_until_idle(&guard);
    let counts = [Outcome::Timeout, Outcome::Cancelled, Outcome::Success]
        .map(|outcome| guard.snapshot().count(outcome));
    assert_eq!((counts, started.load(SeqCst)), ([3, 31, 0], 0));
}

#[test]
fn submitted_work_survives_a_resize_and_the_drop_of_its_guard() {
    let (guard, _) = create_guard(|settings| {
        settings.max_concurrent = 1;
        settings.queue = 1;
    });
    let (first, finish_sender) = submit_hung_work(&guard);
    let queued = guard.submit(|_| WorkResult::Ok(2));
    let mut settings = guard.settings();
    settings.max_concurrent = 2;
    guard.set_settings(settings).unwrap();
    assert_eq!(queued.collect(), Ok(2));
    settings.max_concurrent = 1;
    guard.set_settings(settings).unwrap();
    let queued_after_resize = guard.submit(|_| WorkResult::Ok(3));
    assert_eq!(
        get_cause(guard.submit(|_| Ok(4)).collect()),
        Cause::Rejected
    );
    drop((guard, finish_sender));
    assert_eq!(
        [first.collect(), queued_after_resize.collect()],
        [Ok(1), Ok(3)]
    );
}

#[test]
fn completion_and_timeout_together_give_one_outcome() {
    let mut settings = GuardSettings::default();
    settings.timeout = Some(Duration::from_micros(150));
    settings.breaker.force_closed = true;
    settings.max_concurrent = 4;
    let guard = Guard::new(settings).unwrap();
    let success_count = sum_over_threads(4, |_| {
        let work = |call: u64| {
            move |_: Call<'_>| {
                std::thread::sleep(Duration::from_micros(call % 100));
                WorkResult::Ok(1)
            }
        };
        (0..500)
            .map(|call| u64::from(guard.submit(work(call)).collect().is_ok()))
            .sum()
    });
    wait_until_idle(&guard);
    let count = |outcome| guard.snapshot().count(outcome);
    while count(Outcome::Success) + count(Outcome::Timeout) + count(Outcome::Rejected) < 2000 {
        std::thread::yield_now();
    }
    assert_eq!(
        (
            count(Outcome::Success),
            count(Outcome::Timeout) + count(Outcome::Rejected)
        ),
        (success_count, 2000 - success_count)
    );
}

#[test]
fn a_listener_receives_every_event_and_may_panic() {
    let (guard, clock) = create_guard(|settings| settings.breaker.min_calls = 2);
    let events = Arc::<Mutex<Vec<_>>>::default();
    let listener_events = events.clone();
    let guard = guard.with_listener(move |event| {
        listener_events.lock().unwrap().push(event);
        std::panic::resume_unwind(Box::new(()));
    });
    let slow = |_: Call<'_>| {
        clock.advance(secs(0.25));
        WorkResult::Ok(1)
    };
    assert_eq!(
        [guard.call(slow), guard.call_or(|_| Err("down"), |_| Ok(2))],
        [Ok(1), Ok(2)]
    );
    let ended = |outcome, seconds| Event::Ended {
        outcome,
        latency: secs(seconds),
    };
    let opened = Event::StateChanged {
        from: BreakerState::Closed,
        to: BreakerState::Open,
    };
    assert_eq!(
        *events.lock().unwrap(),
        [
            ended(Outcome::Success, 0.25),
            opened,
            ended(Outcome::Failure, 0.0),
            ended(Outcome::FallbackSuccess, 0.0)
        ]
    );
}

/// Returns whether a keyed limiter frees the memory of its keys after `reset_all`. A pinned thread
/// prevents that.
fn is_memory_reclaimed() -> bool {
    let (limiter, clock) = create_keyed("token-bucket 1/h");
    for key in 0..20_000u64 {
        let _ = limiter.check(key);
    }
    let peak_bytes = limiter.memory_bytes();
    limiter.reset_all();
    (0..2000).any(|_| {
        // Give other tests' threads time to unpin.
        std::thread::sleep(Duration::from_micros(200));
        clock.advance(secs(1.0));
        _ = limiter.check("live");
        limiter.memory_bytes() < peak_bytes / 2
    })
}

#[test]
fn memory_is_freed_while_a_listener_runs() {
    let events = Arc::<Mutex<Vec<_>>>::default();
    let listener = || {
        let events = events.clone();
        move |event| events.lock().unwrap().push((event, is_memory_reclaimed()))
    };
    let (guard, clock) = create_guard(|settings| {
        settings.breaker.min_calls = 1;
        settings.max_concurrent = 1;
        settings.max_fallbacks = 0;
    });
    let mut settings = guard.settings();
    let breaker = Breaker::with_clock(settings.breaker, &clock)
        .unwrap()
        .with_listener(listener());
    let guard = guard.with_listener(listener());

    let held_permit = guard.enter().unwrap();
    clock.advance(secs(1.0));
    assert_eq!(get_cause(guard.call(|_| Ok(1))), Cause::Rejected);
    assert_eq!(
        get_cause(guard.call_or(|_| Ok(1), |_| Ok(2))),
        Cause::ShortCircuited
    );
    drop(held_permit);
    breaker.enter().unwrap().fail();
    clock.advance(secs(5.0));
    assert_eq!(guard.call(|_| WorkResult::Ok(1)), Ok(1));
    breaker.enter().unwrap().succeed();
    settings.breaker.force_open = true;
    guard.set_settings(settings).unwrap();

    let events = events.lock().unwrap();
    assert!(
        events.len() == 12 && events.iter().all(|(_, is_freed)| *is_freed),
        "{events:?}"
    );
}

#[test]
fn submitted_work_waits_for_calls_on_other_threads() {
    let (guard, _) = create_guard(|settings| {
        settings.max_concurrent = 1;
        settings.queue = 1;
    });
    let inline = guard.enter().unwrap();
    let (start_sender, started) = mpsc::channel();
    let queued = guard.submit(move |_| start_sender.send(()));
    assert!(started.recv_timeout(secs(0.1)).is_err());
    inline.leave(Outcome::Success);
    assert_eq!(
        (started.recv_timeout(secs(30.0)), queued.collect()),
        (Ok(()), Ok(()))
    );
}

#[test]
fn caller_deadlines_open_the_breaker_only_on_a_hung_backend() {
    use BreakerState::{Closed, Open};
    // Each case has the timeout in seconds, the latency of successes, the callers' deadline and the
    // expected state.
    for (timeout, success_millis, deadline_millis, state) in [
        (Some(1.0), None, 500.0, Open),
        (Some(1.0), Some(5.0), 100.0, Open),
        (Some(60.0), Some(5.0), 100.0, Open),
        (Some(0.04), Some(1.0), 30.0, Open),
        (None, None, 500.0, Open),
        (None, Some(5.0), 100.0, Open),
        (Some(1.0), None, 1.0, Closed),
        (Some(1.0), Some(20.0), 1.0, Closed),
        (Some(1.0), Some(0.1), 1.0, Closed),
        (Some(1.0), Some(200.0), 100.0, Closed),
        (Some(60.0), None, 500.0, Closed),
        (None, None, 1.0, Closed),
    ] {
        let (guard, clock) = create_guard(|settings| settings.timeout = timeout.map(secs));
        for millis in success_millis.into_iter().cycle().take(50) {
            let permit = guard.enter().unwrap();
            clock.advance(secs(millis / 1000.0));
            permit.leave(Outcome::Success);
        }
        let exceed_deadline = |call: Call<'_>| {
            clock.advance(secs(deadline_millis / 1000.0));
            Err(call.caller_deadline("late"))
        };
        let causes: Vec<_> = (0..128)
            .map(|_| get_cause(guard.call(exceed_deadline)))
            .collect();
        let expected = match state {
            Open => [Cause::Timeout, Cause::ShortCircuited],
            _ => [Cause::Cancelled("late"), Cause::Cancelled("late")],
        };
        assert_eq!(
            (
                guard.snapshot().state(),
                [causes[0].clone(), causes[127].clone()]
            ),
            (state, expected),
            "{timeout:?}, {success_millis:?}, {deadline_millis}"
        );
    }
}

#[test]
fn a_caller_deadline_is_classified_by_recent_successes_and_a_cancellation_is_not() {
    let (guard, clock) = create_guard(|_| ());
    let end_call_after = |seconds, outcome| {
        let permit = guard.enter().unwrap();
        clock.advance(secs(seconds));
        permit.give_up(outcome).unwrap()
    };
    assert_eq!(end_call_after(0.9, Outcome::Cancelled), Outcome::Cancelled);
    end_call_after(0.6, Outcome::Success);
    assert_eq!(
        end_call_after(0.5, Outcome::CallerDeadline),
        Outcome::Cancelled
    );
    clock.advance(secs(10.0));
    assert_eq!(
        end_call_after(0.5, Outcome::CallerDeadline),
        Outcome::Timeout
    );
    assert_eq!(guard.snapshot().count(Outcome::CallerDeadline), 0);
}

#[test]
fn latency_percentiles_are_accurate_and_cover_only_recent_calls() {
    let (guard, clock) = create_guard(|settings| settings.breaker.window = secs(60.0));
    for millis in 1..=200 {
        let permit = guard.enter().unwrap();
        clock.advance(Duration::from_millis(millis));
        permit.leave(if millis % 9 == 0 {
            Outcome::Failure
        } else {
            Outcome::Success
        });
    }
    for (percentile, millis) in [(0.0, 1.0), (50.0, 100.0), (99.0, 198.0), (100.0, 200.0)] {
        let ratio = guard.snapshot().latency(percentile).unwrap().as_secs_f64() * 1000.0 / millis;
        assert!((0.93..1.07).contains(&ratio), "p{percentile}: {ratio}");
    }
    clock.advance(secs(120.0));
    assert_eq!(
        (
            guard.snapshot().latency(50.0),
            guard.snapshot().count(Outcome::Success)
        ),
        (None, 178)
    );
}

#[test]
fn admission_and_reporting_allocate_nothing() {
    let (guard, clock) = create_guard(|_| ());
    let run_traffic = || {
        for call in 0..1000 {
            clock.advance(secs(0.1));
            assert!(
                guard
                    .call_or(
                        |_| if call % 200 < 100 { Ok(1) } else { Err("down") },
                        |_| Ok(2)
                    )
                    .is_ok()
            );
        }
    };
    assert_eq!(count_allocations(run_traffic), 0);
    assert!(guard.snapshot().count(Outcome::ShortCircuited) > 0);
}

#[cfg(feature = "tokio")]
#[tokio::test(flavor = "multi_thread")]
async fn async_work_is_dropped_at_the_timeout_and_cancelled_with_its_caller() {
    let (guard, clock) = create_guard(|_| ());
    let guard = Arc::new(guard);
    let shared = guard.clone();
    let hung = tokio::spawn(async move {
        let hung_work = async move {
            clock.advance(secs(1.0));
            std::future::pending::<WorkResult>().await
        };
        let error = shared.call_async(hung_work).await.unwrap_err();
        assert_eq!(error.cause, Cause::Timeout);
        shared.fall_back_async(error, async { Ok(1) }).await
    });
    assert_eq!(hung.await.unwrap(), Ok(1));
    assert_eq!(guard.call_async(async { WorkResult::Ok(2) }).await, Ok(2));
    assert_eq!(
        get_cause(guard.call_async(async { panic_in_work() }).await),
        Cause::Panic("boom".into())
    );
    let bad = guard.call_async_with(async { WorkResult::Err("400") }, |_| Outcome::BadRequest);
    assert_eq!(get_cause(bad.await), Cause::BadRequest("400"));
    let (other, clock) = self::create_guard(|_| ());
    let late = async {
        clock.advance(secs(0.5));
        WorkResult::Err("late")
    };
    assert_eq!(
        get_cause(
            other
                .call_async_with(late, |_| Outcome::CallerDeadline)
                .await
        ),
        Cause::Timeout
    );
    let mut settings = GuardSettings::default();
    settings.timeout = Some(secs(0.005));
    let budget_consuming_work = async {
        loop {
            tokio::task::consume_budget().await;
        }
    };
    assert_eq!(
        get_cause(
            Guard::new(settings)
                .unwrap()
                .call_async(budget_consuming_work)
                .await
        ),
        Cause::Timeout
    );
    let abandoned = guard.call_async(std::future::pending::<WorkResult>());
    assert!(tokio::time::timeout(secs(0.005), abandoned).await.is_err());
    let snapshot = guard.snapshot();
    assert_eq!(
        (
            snapshot.count(Outcome::Cancelled),
            snapshot.count(Outcome::Timeout),
            snapshot.in_flight()
        ),
        (1, 1, 0)
    );
}
