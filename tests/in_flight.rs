//! The `in-flight` rule, under concurrent threads and random operations.

mod support;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use limitry::{KeyedLimiter, ManualClock, Reason, Rule};
use support::{secs, sum_over_threads};

#[test]
fn concurrent_calls_never_exceed_the_limit_and_leak_no_permit() {
    for rules in ["in-flight 2", "in-flight 2; token-bucket 1000000/s"] {
        let limiter = KeyedLimiter::with_rules(&Rule::parse_list(rules).unwrap(), None).unwrap();
        let limiter = limiter.with_max_keys(100);
        let running_count = AtomicU64::new(0);
        let admitted = sum_over_threads(6, |thread| {
            let call = |round: u64| {
                let _other = limiter.enter(thread << 32 | round, 1);
                let _permit = limiter.enter("key", 1).ok()?;
                assert!(running_count.fetch_add(1, SeqCst) < 2);
                std::thread::yield_now();
                Some(running_count.fetch_sub(1, SeqCst))
            };
            (0..3000).filter_map(call).count() as u64
        });
        let final_permits: Vec<_> = (0..3).map(|_| limiter.enter("key", 0)).collect();
        assert!(
            admitted > 0 && final_permits[1].is_ok() && final_permits[2].is_err(),
            "{rules}"
        );
    }
}

#[test]
fn random_operations_match_a_model_of_permits_and_lockouts() {
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let clock = ManualClock::new();
        let lockout_seconds = rng.u64(1..20);
        let parse_rules = |max_permits| {
            let text =
                format!("in-flight {max_permits}; token-bucket 1000/s; lockout {lockout_seconds}s");
            Rule::parse_list(&text).unwrap()
        };
        let limiter = KeyedLimiter::with_rules(&parse_rules(3), Some(&clock)).unwrap();
        let mut max_permits = 3;
        let mut permits = Vec::new();
        let mut now = 0;
        let mut locked_until = 0;
        for _ in 0..200 {
            match rng.u8(..13) {
                0 => {
                    max_permits = rng.usize(1..6);
                    limiter.set_rules(&parse_rules(max_permits)).unwrap();
                }
                operation @ (1 | 2) => {
                    locked_until = 0;
                    if operation == 1 {
                        limiter.reset("key")
                    } else {
                        limiter.reset_all()
                    }
                }
                3..6 => {
                    now += rng.u64(..9);
                    clock.set(secs(now as f64));
                }
                6 | 7 => drop(permits.pop()),
                8 => {
                    // The rate rule denies this cost, which starts a lock-out unless another rule
                    // denies too.
                    assert!(!limiter.check_n("key", 1001).is_allowed());
                    if now >= locked_until && permits.len() < max_permits {
                        locked_until = now + lockout_seconds;
                    }
                }
                _ => {
                    let expected = if now < locked_until {
                        Some((
                            Some(Reason::LockedOut),
                            Some(secs((locked_until - now) as f64)),
                        ))
                    } else {
                        (permits.len() >= max_permits)
                            .then_some((Some(Reason::InFlight), Some(secs(0.01))))
                    };
                    let denial = limiter
                        .enter("key", 1)
                        .map(|permit| permits.push(permit))
                        .err();
                    let actual = denial.map(|denial| (denial.reason(), denial.retry_after()));
                    assert_eq!(actual, expected, "seed {seed}");
                }
            }
        }
    }
}

#[test]
fn idle_keys_keep_their_slots_until_they_are_swept() {
    let clock = ManualClock::new();
    let limiter = KeyedLimiter::with_clock("in-flight 1".parse().unwrap(), &clock);
    assert!((0..10_000_u64).all(|key| limiter.enter(key, 1).is_ok()));
    let bytes = limiter.memory_bytes();
    assert!(limiter.key_count() > 9000, "{}", limiter.key_count());
    for _ in 0..2000 {
        clock.advance(secs(0.1));
        assert!(limiter.enter("one more", 1).is_ok());
    }
    assert!(limiter.key_count() <= 1 && limiter.memory_bytes() < bytes / 2);
}
