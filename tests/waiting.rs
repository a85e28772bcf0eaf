//! Reservations, cancelling and waiting.

mod support;

use std::task::Waker;
use std::time::{Duration, Instant};

use limitry::Verdict::{Allow, Delay, Deny, Never};
use limitry::{KeyedLimiter, Limiter, Operation, Reservation, start_all};
use support::{
    ALGORITHMS, count_admitted, create_keyed, create_single, secs, sum_over_threads,
    summarize_decision,
};

const NO_TIMEOUT: Duration = Duration::MAX;

fn get_delay_seconds(reservation: &Reservation) -> f64 {
    assert!(reservation.decision().is_allowed(), "{reservation:?}");
    reservation.decision().delay().as_secs_f64()
}

#[test]
fn a_fixed_window_reserves_in_later_windows() {
    let (limiter, _) = create_keyed("fixed-window 2/10s");
    assert_eq!(
        [(); 5].map(|()| get_delay_seconds(&limiter.reserve("key", 1, NO_TIMEOUT))),
        [0.0, 0.0, 10.0, 10.0, 20.0]
    );
}

#[test]
fn a_reservation_does_not_span_windows() {
    let (limiter, clock) = create_single("fixed-window 10/10s");
    assert!(limiter.check_n(6).is_allowed());
    limiter.cancel(limiter.reserve(6, NO_TIMEOUT));
    assert_eq!(limiter.peek().remaining(), 4);
    assert_eq!(get_delay_seconds(&limiter.reserve(6, NO_TIMEOUT)), 10.0);
    assert_eq!(summarize_decision(limiter.check()), (Deny, 0, secs(10.0)));
    clock.set(secs(10.0));
    assert_eq!(count_admitted(10, || limiter.check()), 4);
}

#[test]
fn cancelling_mid_queue_schedules_no_time_twice() {
    for rule in [
        "leaky-bucket 1/s queue 5",
        "token-bucket 1/s",
        "fixed-window 1/s",
    ] {
        let (limiter, _) = create_single(rule);
        let [a, b, c] = [(); 3].map(|()| limiter.reserve(1, NO_TIMEOUT));
        assert_eq!([&a, &b, &c].map(get_delay_seconds), [0.0, 1.0, 2.0]);
        limiter.cancel(b);
        limiter.cancel(a);
        assert_eq!(
            get_delay_seconds(&limiter.reserve(1, NO_TIMEOUT)),
            3.0,
            "{rule}"
        );
    }
}

#[test]
fn cancelling_newest_first_refunds_every_token() {
    for rule in [
        "token-bucket 7/s burst 1",
        "token-bucket 997/s burst 1",
        "leaky-bucket 7/s queue 1",
        "fixed-window 1/s",
    ] {
        let (limiter, _) = create_single(rule);
        let reservations = [(); 3].map(|()| limiter.reserve(1, NO_TIMEOUT));
        for reservation in reservations.into_iter().rev() {
            limiter.cancel(reservation);
        }
        assert_eq!(
            [(); 2].map(|()| limiter.check().verdict()),
            [Allow, Deny],
            "{rule}"
        );
    }
}

#[test]
fn a_cancellation_does_not_refund_to_the_next_window() {
    let (limiter, clock) = create_single("fixed-window 2/10s");
    clock.set(secs(9.0));
    let reservation = limiter.reserve(1, NO_TIMEOUT);
    clock.set(secs(10.5));
    assert!(limiter.check().is_allowed());
    clock.set(secs(11.0));
    limiter.cancel(reservation);
    clock.set(secs(12.0));
    assert_eq!(count_admitted(3, || limiter.check()), 1);
}

#[test]
fn a_cancellation_refunds_no_refilled_tokens_and_none_of_another_limiter() {
    let (limiter, clock) = create_single("token-bucket 1/s burst 2");
    let (other_limiter, _) = create_single("token-bucket 1/s burst 2");
    let late = limiter.reserve(1, NO_TIMEOUT);
    let foreign = other_limiter.reserve(2, NO_TIMEOUT);
    // By then the bucket could have refilled from empty.
    clock.set(secs(2.0));
    assert!(limiter.check_n(2).is_allowed());
    limiter.cancel(late);
    limiter.cancel(foreign);
    limiter.cancel(limiter.reserve(1, Duration::ZERO));
    assert_eq!(summarize_decision(limiter.check()), (Deny, 0, secs(1.0)));
}

#[test]
fn a_cancellation_after_a_reset_refunds_nothing() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 5/h"));
        let reservation = limiter.reserve("key", 5, NO_TIMEOUT);
        limiter.reset("key");
        assert_eq!(count_admitted(9, || limiter.check("key")), 5);
        limiter.cancel(reservation);
        assert_eq!(limiter.peek("key").remaining(), 0, "{algorithm}");
    }
}

#[test]
fn another_limiters_reservation_is_denied() {
    let (limiter, _) = create_single("sliding-window 1/s");
    let (other, clock) = create_single("sliding-window 1/s");
    assert!(limiter.check().is_allowed());
    let mut reservation = limiter.reserve(1, NO_TIMEOUT);
    clock.set(secs(9.0));
    assert_eq!(
        (
            other.poll(&mut reservation),
            reservation.decision().verdict()
        ),
        (None, Never)
    );
    assert_eq!(other.peek().remaining(), 1);
}

#[test]
fn small_waiters_do_not_starve_a_large_one() {
    let (limiter, clock) = create_single("token-bucket 10/s");
    assert!(limiter.check_n(10).is_allowed());
    assert_eq!(get_delay_seconds(&limiter.reserve(8, NO_TIMEOUT)), 0.8);
    clock.set(secs(0.05));
    assert_eq!(get_delay_seconds(&limiter.reserve(1, NO_TIMEOUT)), 0.85);
}

#[test]
fn an_unsatisfiable_wait_is_denied_immediately_and_consumes_nothing() {
    for algorithm in ALGORITHMS {
        // The clock never moves, so a wait that began would never end.
        let (limiter, _) = create_keyed(&format!("{algorithm} 5/s"));
        assert_eq!(
            summarize_decision(limiter.wait("key", 6, NO_TIMEOUT)),
            (Never, 5, secs(0.0))
        );
        assert_eq!(
            summarize_decision(limiter.wait("key", 5, Duration::ZERO)),
            (Allow, 0, secs(0.0))
        );
        let before = limiter.peek("key");
        assert_eq!(
            limiter.wait("key", 1, secs(0.1)).verdict(),
            Deny,
            "{algorithm}"
        );
        assert_eq!(limiter.peek("key"), before);
    }
    let (non_refilling, _) = create_single("token-bucket 0/s burst 1");
    assert_eq!(
        [(); 2].map(|()| non_refilling.wait(1, NO_TIMEOUT).verdict()),
        [Allow, Never]
    );
}

#[test]
fn a_denied_reservation_reports_when_a_retry_would_succeed() {
    let (limiter, clock) = create_single("token-bucket 1/s");
    assert!(limiter.check().is_allowed());
    assert_eq!(
        summarize_decision(limiter.reserve(1, secs(0.25)).decision()),
        (Deny, 0, secs(0.75))
    );
    clock.set(secs(0.75));
    assert_eq!(
        summarize_decision(limiter.reserve(1, secs(0.25)).decision()),
        (Delay, 0, secs(0.25))
    );
}

#[test]
fn a_sliding_window_retries_until_its_deadline() {
    let (limiter, clock) = create_single("sliding-window 1/s");
    assert!(limiter.check().is_allowed());
    let [mut first, mut second] = [(); 2].map(|()| limiter.reserve(1, secs(2.0)));
    assert!(limiter.poll(&mut first).is_some() && first.decision().verdict() == Deny);
    clock.set(secs(1.1));
    assert_eq!(
        [limiter.poll(&mut first), limiter.poll(&mut second)],
        [None; 2]
    );
    assert_eq!(
        [first, second].map(|reservation| reservation.decision().verdict()),
        [Allow, Deny]
    );
}

#[test]
fn waiters_are_paced_on_the_real_clock() {
    for algorithm in ALGORITHMS {
        let limiter = KeyedLimiter::new(format!("{algorithm} 2/10ms").parse().unwrap());
        let start = Instant::now();
        let admitted_count = sum_over_threads(4, |_| {
            (0..4)
                .map(|_| u64::from(limiter.wait("key", 1, NO_TIMEOUT).verdict() == Allow))
                .sum()
        });
        assert!(
            admitted_count == 16 && start.elapsed() >= secs(0.06),
            "{algorithm}: {admitted_count} in {:?}",
            start.elapsed()
        );
    }
}

#[test]
fn a_wait_on_a_manual_clock_ends_when_it_is_moved() {
    let (limiter, clock) = create_single("leaky-bucket 1/h");
    assert!(limiter.check().is_allowed());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| (limiter.wait(1, NO_TIMEOUT).verdict(), clock.now()));
        while limiter.peek().retry_after() != Some(secs(7200.0)) {
            std::thread::yield_now();
        }
        clock.set(secs(3600.0));
        assert_eq!(waiter.join().unwrap(), (Allow, secs(3600.0)));
    });
}

#[cfg(feature = "tokio")]
#[tokio::test(flavor = "multi_thread")]
async fn dropping_an_async_wait_cancels_it_and_finishing_does_not() {
    let (limiter, clock) = create_keyed("token-bucket 1/h");
    let limiter = std::sync::Arc::new(limiter);
    assert_eq!(
        limiter.wait_async("key", 1, NO_TIMEOUT).await.verdict(),
        Allow
    );
    assert!(
        tokio::time::timeout(secs(0.005), limiter.wait_async("key", 1, NO_TIMEOUT))
            .await
            .is_err()
    );
    assert_eq!(limiter.peek("key").retry_after(), Some(secs(3600.0)));

    let shared = limiter.clone();
    let waiter = tokio::spawn(async move { shared.wait_async("key", 1, NO_TIMEOUT).await });
    clock.set(secs(3600.0));
    assert_eq!(waiter.await.unwrap().verdict(), Allow);
    assert_eq!(limiter.peek("key").retry_after(), Some(secs(3600.0)));
}

#[test]
fn repeated_reservations_never_overflow() {
    let limiter = Limiter::new(
        "token-bucket 1/3660days burst 1000000000000000"
            .parse()
            .unwrap(),
    );
    assert!(
        count_admitted(100, || limiter
            .reserve(1_000_000_000_000_000, NO_TIMEOUT)
            .decision())
            < 10
    );
    assert_eq!(limiter.check().verdict(), Deny);
}

#[test]
fn the_real_clock_fast_path_matches_the_manual_clock_slow_path() {
    for rule in [
        "token-bucket 1/week burst 9",
        "leaky-bucket 1/week queue 9",
        "fixed-window 9/3660day",
        "sliding-window 9/3660day",
    ] {
        let real = limitry::Limiter::new(rule.parse().unwrap());
        let (manual, _clock) = create_single(rule);
        let rng = &mut fastrand::Rng::with_seed(1);
        for step in 0..20_000 {
            let operation_index = rng.u8(..8);
            let cost = rng.u64(..4);
            let [actual, expected] = [&real, &manual].map(|limiter| {
                let decision = match operation_index {
                    0..3 => limiter.peek_n(cost * 4),
                    3..5 => limiter.wait(cost, Duration::ZERO),
                    5 => limiter.reserve(cost, Duration::ZERO).decision(),
                    _ => {
                        limiter.reset();
                        limiter.peek()
                    }
                };
                (decision.verdict(), decision.remaining())
            });
            assert_eq!(actual, expected, "{rule}, step {step}");
        }
    }
    let non_refilling = limitry::Limiter::new("token-bucket 0/s burst 9".parse().unwrap());
    for remaining in (0..9).rev() {
        non_refilling.cancel(non_refilling.reserve(1, Duration::ZERO));
        assert_eq!(non_refilling.wait(1, Duration::ZERO).remaining(), remaining);
    }
}

#[test]
fn a_limiter_starts_operations_without_blocking() {
    let (limiter, clock) = create_single("token-bucket 1/s");
    let wait = || {
        limiter.start(Operation::Wait {
            cost: 1,
            max_wait: NO_TIMEOUT,
        })
    };
    assert!(
        wait()
            .decision()
            .is_some_and(|decision| decision.is_allowed())
    );
    let mut first = wait();
    let mut second = wait();
    assert!(first.poll(Waker::noop()).is_continue() && second.poll(Waker::noop()).is_continue());
    drop(second);
    clock.advance(secs(1.0));
    assert_eq!(
        first
            .poll(Waker::noop())
            .break_value()
            .map(|decision| decision.verdict()),
        Some(Allow)
    );
    assert_eq!(limiter.peek().retry_after(), Some(secs(1.0)));
    assert_eq!(start_all(&[limiter.claim(1)]).finish().verdict(), Deny);
}
