//! Only a rate rule starts a lock-out, and cancellations can end it.

use std::time::Duration;

use limitry::Reason::{InFlight, LockedOut, OverLimit};

use crate::support::{ALGORITHMS, secs};
use crate::{create_shared_limiter, start_with_manual_clock};

#[test]
fn concurrency_starts_no_lockout() {
    let (_server, store, _clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "fixed-window 5/h; in-flight 1; lockout 15min");
    let permit = limiter.enter("key", 1).unwrap();
    for (cost, expected) in [(1, InFlight), (1, InFlight), (5, OverLimit), (5, OverLimit)] {
        assert_eq!(
            limiter.enter("key", cost).unwrap_err().reason(),
            Some(expected)
        );
    }
    drop(permit);
    assert_eq!(limiter.enter("key", 1).unwrap().decision().remaining(), 3);
}

#[test]
fn a_lockout_ends_when_cancellations_cover_its_shortfall() {
    let (_server, store, clock) = start_with_manual_clock();
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 5/min; lockout 15min"));
        let mut logins: Vec<_> = (0..5)
            .map(|_| limiter.reserve(algorithm, 1, Duration::ZERO))
            .collect();
        assert_eq!(limiter.check_n(algorithm, 2).reason(), Some(OverLimit));
        // The reservations can no longer return anything, but could when the lock-out began.
        clock.advance(secs(120.0));
        limiter.settle(logins.remove(0), 1);
        limiter.cancel(logins.remove(0));
        assert_eq!(
            limiter.check_n(algorithm, 2).reason(),
            Some(LockedOut),
            "{algorithm}"
        );
        limiter.cancel(logins.remove(0));
        assert_eq!(limiter.check_n(algorithm, 2).remaining(), 3, "{algorithm}");
    }
}

#[test]
fn a_reservation_that_did_not_cause_a_lockout_does_not_end_it() {
    let (_server, store, clock) = start_with_manual_clock();
    for algorithm in ALGORITHMS {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 5/min; lockout 15min"));
        let expired = limiter.reserve(algorithm, 1, Duration::ZERO);
        clock.advance(secs(120.0));
        let voided = limiter.reserve(algorithm, 1, Duration::ZERO);
        assert!(limiter.reset(algorithm).is_allowed());
        assert!(limiter.check_n(algorithm, 5).is_allowed());
        assert_eq!(limiter.check(algorithm).reason(), Some(OverLimit));
        clock.advance(secs(120.0));
        limiter.cancel(expired);
        limiter.cancel(voided);
        assert_eq!(
            limiter.peek(algorithm).reason(),
            Some(LockedOut),
            "{algorithm}"
        );
    }
}

#[test]
fn cancelling_a_queued_reservation_ends_the_lockout_that_it_caused() {
    let (_server, store, _clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "leaky-bucket 1/s queue 2; lockout 15min");
    assert!(limiter.check("key").is_allowed());
    let queued = limiter.reserve("key", 1, secs(9.0));
    assert_eq!(limiter.check("key").reason(), Some(OverLimit));
    limiter.cancel(queued);
    assert_eq!(limiter.check("key").delay(), secs(1.0));
}
