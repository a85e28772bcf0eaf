//! What a denial reports, and which denials start a lock-out.

mod support;

use std::time::Duration;

use limitry::{KeyedLimiter, ManualClock, Reason, Rule, Verdict, check_all};
use support::{ALGORITHMS, create_keyed, secs, summarize_decision};

fn create_limiter(rules: &str) -> (KeyedLimiter, ManualClock) {
    let clock = ManualClock::new();
    (
        KeyedLimiter::with_rules(&Rule::parse_list(rules).unwrap(), Some(&clock)).unwrap(),
        clock,
    )
}

#[test]
fn a_full_table_locks_no_key_out_for_another_keys_denial() {
    let (limiter, clock) = create_limiter("token-bucket 1/s; lockout 15min");
    let limiter = limiter.with_max_keys(1000);
    for key in 0..10_000_u64 {
        let _ = limiter.check(key);
        assert!(!limiter.check(key).is_allowed());
    }
    for key in 10_000..20_000_u64 {
        assert_ne!(
            limiter.check(key).reason(),
            Some(Reason::LockedOut),
            "key {key}"
        );
    }
    clock.advance(secs(2.0));
    for key in 10_000..30_000_u64 {
        assert!(limiter.peek(key).is_allowed(), "key {key}");
    }
    assert_eq!(limiter.peek(0).reason(), Some(Reason::LockedOut));
}

#[test]
fn an_in_flight_denial_starts_no_lockout() {
    let (limiter, _) = create_limiter("in-flight 1; token-bucket 100/s; lockout 15min");
    let permit = limiter.enter("key", 1).unwrap();
    assert_eq!(
        limiter.enter("key", 1).unwrap_err().reason(),
        Some(Reason::InFlight)
    );
    drop(permit);
    assert!(limiter.enter("key", 1).is_ok());
}

#[test]
fn a_lockout_ends_when_the_reservations_that_caused_it_are_cancelled() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let (limiter, _) = create_limiter(&format!("{algorithm} 5/15min; lockout 15min"));
        let logins = [(); 6].map(|()| limiter.reserve("key", 1, Duration::ZERO));
        assert_eq!(
            limiter.peek("key").reason(),
            Some(Reason::LockedOut),
            "{algorithm}"
        );
        for login in logins {
            limiter.cancel(login);
        }
        assert_eq!(
            summarize_decision(limiter.peek("key")),
            (Verdict::Allow, 5, secs(0.0)),
            "{algorithm}"
        );
    }
}

#[test]
fn a_lockout_stays_when_the_reservations_are_settled_at_their_cost() {
    let (limiter, clock) = create_limiter("token-bucket 5/min; lockout 15min");
    for login in [(); 6].map(|()| limiter.reserve("key", 1, Duration::ZERO)) {
        limiter.settle(login, 1);
    }
    clock.advance(secs(600.0));
    assert_eq!(
        summarize_decision(limiter.peek("key")),
        (Verdict::Deny, 0, secs(300.0))
    );
}

#[test]
fn a_reservation_from_before_a_reset_does_not_end_a_lockout() {
    let (limiter, _) = create_limiter("token-bucket 5/min; lockout 15min");
    let reservation = limiter.reserve("key", 5, Duration::ZERO);
    limiter.reset("key");
    assert!(limiter.check_n("key", 5).is_allowed() && !limiter.check("key").is_allowed());
    limiter.cancel(reservation);
    assert_eq!(limiter.peek("key").reason(), Some(Reason::LockedOut));
}

#[test]
fn a_permit_does_not_queue_behind_its_own_token() {
    let (limiter, _) = create_limiter("leaky-bucket 2/s; in-flight 5");
    let mut query = limiter.start("key", limitry::Operation::Enter(1));
    assert_eq!(
        query.decision().map(summarize_decision),
        Some((Verdict::Allow, 1, secs(0.0)))
    );
    assert!(query.finish().is_allowed());
}

#[test]
fn a_denial_has_the_balance_of_the_limit_that_denied() {
    let (calls, _) = create_keyed("fixed-window 60/day");
    let (tokens, _) = create_keyed("fixed-window 100000/day");
    assert!(tokens.check_n("key", 50_000).is_allowed());
    for tokens_index in [0, 1] {
        let mut claims = [tokens.claim("key", 60_000), calls.claim("key", 1)];
        claims.rotate_left(tokens_index);
        let denial = check_all(&claims);
        assert_eq!(
            (denial.refused_by(), denial.remaining()),
            (Some(tokens_index), 50_000)
        );
    }
}

#[test]
fn a_cost_above_the_capacity_has_no_retry_after_header() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 10/min"));
        for (cost, verdict) in [
            (10, Verdict::Allow),
            (1, Verdict::Deny),
            (11, Verdict::Never),
        ] {
            let (decision, headers) = limiter.admit("key", cost);
            assert_eq!(decision.verdict(), verdict, "{algorithm}");
            assert_eq!(
                headers.retry_after().is_some(),
                verdict == Verdict::Deny,
                "{algorithm}"
            );
        }
    }
}

#[test]
fn a_peek_has_the_true_balance_while_in_flight_is_full() {
    let (limiter, _) = create_limiter("token-bucket 10/min; in-flight 1");
    let _permit = limiter.enter("key", 3).unwrap();
    let denial = limiter.peek("key");
    assert_eq!(
        (denial.reason(), denial.remaining()),
        (Some(Reason::InFlight), 7)
    );
}
