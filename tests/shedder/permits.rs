//! The load shedder's permits and queue, one call at a time.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use limitry::{
    Acquisition, LoadShedder, ManualClock, Overloaded, PermitQuery, PermitRequest, Priority,
    ShedderPermit,
};

const INITIAL_LIMIT: u32 = 20;
const SECOND: Duration = Duration::from_secs(1);

fn create_shedder() -> (LoadShedder, ManualClock) {
    let clock = ManualClock::new();
    (LoadShedder::with_clock(&clock), clock)
}

fn take_permits(shedder: &LoadShedder, count: u32) -> Vec<ShedderPermit<'_>> {
    let take_permit = |_| match shedder.start_acquiring(PermitRequest::default()) {
        Acquisition::Ready(result) => result.unwrap(),
        Acquisition::Waiting(_) => panic!("no permit is free"),
    };
    (0..count).map(take_permit).collect()
}

fn join_queue<'a>(shedder: &'a LoadShedder, request: PermitRequest<'_>) -> PermitQuery<'a> {
    match shedder.start_acquiring(request) {
        Acquisition::Waiting(query) => query,
        Acquisition::Ready(result) => panic!("the call did not wait: {result:?}"),
    }
}

fn poll_query<'a>(query: &mut PermitQuery<'a>) -> Option<Result<ShedderPermit<'a>, Overloaded>> {
    query.poll(Waker::noop()).break_value()
}

/// Returns the permit of a call that is admitted without any time passing.
fn try_acquire(shedder: &LoadShedder) -> Option<ShedderPermit<'_>> {
    match shedder.start_acquiring(PermitRequest::default()) {
        Acquisition::Ready(result) => result.ok(),
        Acquisition::Waiting(mut query) => poll_query(&mut query)?.ok(),
    }
}

#[test]
fn waiters_are_served_by_priority_and_shed_after_a_second() {
    let (shedder, clock) = create_shedder();
    let mut permits = take_permits(&shedder, INITIAL_LIMIT);
    let [mut low, mut normal, mut high] =
        [Priority::Low, Priority::Normal, Priority::High].map(|priority| {
            let request = PermitRequest {
                priority,
                ..PermitRequest::default()
            };
            join_queue(&shedder, request)
        });
    for query in [&mut high, &mut normal] {
        permits.pop().unwrap().discard();
        assert!(poll_query(&mut low).is_none());
        permits.push(poll_query(query).unwrap().unwrap());
    }
    clock.advance(SECOND);
    let error = poll_query(&mut low).unwrap().unwrap_err();
    assert_eq!(error.retry_after(), SECOND);
    let snapshot = shedder.snapshot();
    assert_eq!((snapshot.admitted_count, snapshot.shed_count), (22, 1));
    assert_eq!((snapshot.in_flight, snapshot.queue_length), (20, 0));
}

#[test]
fn a_call_that_would_miss_its_deadline_does_not_wait() {
    let (shedder, clock) = create_shedder();
    for _ in 0..100 {
        let _permits = take_permits(&shedder, 1);
        clock.advance(Duration::from_millis(100));
    }
    let _permits = take_permits(&shedder, INITIAL_LIMIT);
    let request = PermitRequest {
        timeout: Some(Duration::from_millis(150)),
        ..PermitRequest::default()
    };
    let mut query = join_queue(&shedder, request);
    clock.advance(Duration::from_millis(49));
    assert!(poll_query(&mut query).is_none());
    clock.advance(Duration::from_millis(2));
    assert!(poll_query(&mut query).unwrap().is_err());
}

#[test]
fn the_queue_is_bounded_and_keeps_space_for_a_higher_priority() {
    let (shedder, _clock) = create_shedder();
    let _permits = take_permits(&shedder, INITIAL_LIMIT - 1);
    let mut first = take_permits(&shedder, 1);
    let mut contended = join_queue(&shedder, PermitRequest::default());
    first.clear();
    let _permit = poll_query(&mut contended).unwrap().unwrap();
    let _calls: Vec<_> = (0..40_000)
        .map(|_| shedder.start_acquiring(PermitRequest::default()))
        .collect();
    assert_eq!(shedder.snapshot().queue_length, 16_384);
    let request = PermitRequest {
        priority: Priority::High,
        ..PermitRequest::default()
    };
    let _query = join_queue(&shedder, request);
}

#[test]
fn long_calls_do_not_use_up_the_limit() {
    let (shedder, clock) = create_shedder();
    let long_calls = take_permits(&shedder, INITIAL_LIMIT);
    for _ in 0..300 {
        let _permit = try_acquire(&shedder);
        let _ = try_acquire(&shedder);
        clock.advance(Duration::from_millis(10));
    }
    let short_calls: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
    let limit = shedder.snapshot().limit;
    // A call that starts at the same time as an epoch counts as an older one.
    assert!((limit - 2..=limit).contains(&(short_calls.len() as u32)));

    for permit in long_calls.into_iter().chain(short_calls) {
        permit.discard();
    }
    let permits: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
    assert_eq!(permits.len(), limit as usize);
}

#[test]
fn a_minority_of_long_calls_does_not_lengthen_the_waits() {
    // A twentieth of the calls last a minute, and the others 10 ms.
    let (shedder, clock) = create_shedder();
    let mut long_calls = VecDeque::new();
    for _ in 0..40 {
        long_calls.extend(take_permits(&shedder, 1));
        for _ in 0..19 {
            let _permit = take_permits(&shedder, 1);
            clock.advance(Duration::from_millis(10));
        }
        clock.advance(6 * SECOND);
        if long_calls.len() == 10 {
            long_calls.pop_front();
        }
    }
    let _permits: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
    let mut query = join_queue(&shedder, PermitRequest::default());
    clock.advance(SECOND);
    let error = poll_query(&mut query).unwrap().unwrap_err();
    assert_eq!(error.retry_after(), SECOND);
}

#[test]
fn a_server_whose_calls_all_become_long_is_measured() {
    let (shedder, clock) = create_shedder();
    for latency in [Duration::from_millis(10), 5 * SECOND] {
        for _ in 0..100 {
            let _permits = take_permits(&shedder, 5);
            clock.advance(latency);
        }
    }
    let _permits: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
    let mut query = join_queue(&shedder, PermitRequest::default());
    clock.advance(60 * SECOND);
    assert!(poll_query(&mut query).is_none());
}

#[test]
fn unmeasured_calls_do_not_lower_the_limit() {
    // The server has 40 workers, and each second call is a bad request.
    let (shedder, clock) = create_shedder();
    let mut call_counts = Vec::new();
    for _ in 0..2000 {
        let permits: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
        call_counts.push(permits.len());
        clock.advance(Duration::from_micros(250) * permits.len().max(40) as u32);
        for (index, permit) in permits.into_iter().enumerate() {
            if index % 2 == 0 {
                permit.discard();
            }
        }
    }
    call_counts.sort();
    let (low_count, high_count) = (call_counts[300], call_counts[1600]);
    assert!(
        low_count >= 38 && high_count <= 55,
        "{low_count} to {high_count}"
    );
}

#[test]
fn a_hung_server_gets_one_more_call_each_second() {
    let (shedder, clock) = create_shedder();
    let mut permits = Vec::new();
    for _ in 0..1050 {
        permits.extend(try_acquire(&shedder));
        clock.advance(Duration::from_millis(10));
    }
    assert_eq!(permits.len(), 30);
}

#[test]
fn the_limit_falls_while_every_call_times_out() {
    // The server does one call in 30 ms, and clients leave after 100 ms.
    let (shedder, clock) = create_shedder();
    let mut success_count = 0;
    for _ in 0..300 {
        let permits: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
        let latency_millis = 30 * permits.len() as u64;
        clock.advance(Duration::from_millis(latency_millis.min(100)));
        if latency_millis > 100 {
            permits.into_iter().for_each(ShedderPermit::fail);
        } else {
            success_count += 1;
        }
    }
    assert!(success_count > 250, "{success_count}");
}

#[test]
fn slow_calls_are_measured_at_their_real_latency() {
    let (shedder, clock) = create_shedder();
    for _ in 0..30 {
        let permits: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
        assert!(permits.len() >= INITIAL_LIMIT as usize, "{}", permits.len());
        clock.advance(30 * SECOND);
        if permits.len() > 150 {
            let baseline = shedder.snapshot().baseline_latency;
            return assert!(baseline.abs_diff(30 * SECOND) < SECOND, "{baseline:?}");
        }
    }
    panic!("the limit is only {}", shedder.snapshot().limit);
}

#[test]
fn failures_do_not_raise_the_baseline_latency() {
    let (shedder, clock) = create_shedder();
    for _ in 0..3000 {
        let mut permits = take_permits(&shedder, 4);
        clock.advance(SECOND / 10);
        permits.drain(1..).for_each(ShedderPermit::fail);
    }
    let baseline = shedder.snapshot().baseline_latency;
    assert!(
        baseline.abs_diff(SECOND / 10) < SECOND / 100,
        "{baseline:?}"
    );
}

#[test]
fn the_limit_is_restored_after_an_outage_that_load_has_not_caused() {
    for failing_round_count in (10..100).step_by(7) {
        let (shedder, clock) = create_shedder();
        let run_calls = |end_call: fn(ShedderPermit<'_>)| {
            let permits: Vec<_> = std::iter::from_fn(|| try_acquire(&shedder)).collect();
            clock.advance(SECOND / 10);
            permits.into_iter().for_each(end_call);
            shedder.snapshot().limit
        };
        for _ in 0..failing_round_count {
            run_calls(|permit| permit.fail());
        }
        assert!(shedder.snapshot().limit < INITIAL_LIMIT);
        let is_restored = (0..40).any(|_| run_calls(|_| {}) >= INITIAL_LIMIT);
        assert!(is_restored, "after {failing_round_count} rounds");
    }
}

#[test]
fn an_owned_permit_is_released_by_a_panic_on_another_thread() {
    let shedder = LoadShedder::new();
    let permit = shedder.acquire(PermitRequest::default());
    let permit = permit.unwrap().into_owned();
    assert_eq!(shedder.snapshot().in_flight, 1);
    let thread = std::thread::spawn(move || {
        let _permit = permit;
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(thread.join().is_err());
    assert_eq!(shedder.snapshot().in_flight, 0);
}
