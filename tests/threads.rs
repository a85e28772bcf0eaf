//! Real threads, with admissions counted exactly.

mod support;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use limitry::{KeyedLimiter, Limiter};
use support::{ALGORITHMS, count_admitted, create_keyed, create_single, secs, sum_over_threads};

#[test]
fn one_limiter_admits_exactly_its_limit() {
    for algorithm in ALGORITHMS {
        let rule = format!("{algorithm} 100000/3660days");
        let real_clock_limiter = Limiter::new(format!("{algorithm} 100/3660days").parse().unwrap());
        assert_eq!(
            sum_over_threads(8, |_| count_admitted(30_000, || real_clock_limiter.check())),
            100,
            "{algorithm}"
        );
        let (limiter, _) = create_single(&rule);
        assert_eq!(
            sum_over_threads(8, |_| count_admitted(30_000, || limiter.check())),
            100_000,
            "{algorithm}"
        );
    }
}

#[test]
fn a_growing_table_admits_exactly_the_limit_for_each_key() {
    const KEY_COUNT: u64 = 100_000;
    for algorithm in ALGORITHMS {
        let limiter = KeyedLimiter::new(format!("{algorithm} 3/3660days").parse().unwrap());
        let counts: Vec<AtomicU64> = (0..KEY_COUNT).map(|_| AtomicU64::new(0)).collect();
        let call_count = AtomicU64::new(0);
        sum_over_threads(8, |_| {
            // Each key is checked five times in a row, by whichever threads are running.
            while let key @ ..KEY_COUNT = call_count.fetch_add(1, Relaxed) / 5 {
                for key in [key, key / 2] {
                    counts[key as usize].fetch_add(limiter.check(key).is_allowed().into(), Relaxed);
                }
            }
            0
        });
        assert!(
            counts.iter().all(|count| count.load(Relaxed) == 3),
            "{algorithm}"
        );
        assert_eq!(limiter.key_count() as u64, KEY_COUNT);
    }
}

#[test]
fn expiry_does_not_race_with_updates() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_keyed(&format!("{algorithm} 5/s"));
        for round in 0..12 {
            clock.set(secs(3.0 * round as f64));
            // Every other round is a spike, so the table both grows and shrinks under the hot keys.
            let transient_key_count = if round % 2 == 0 { 40 } else { 1 };
            let admitted = sum_over_threads(16, |thread| {
                (0..200_u64)
                    .map(|hot_key| {
                        for other in 0..transient_key_count {
                            assert!(
                                limiter
                                    .check(
                                        1 << 60
                                            | round << 40
                                            | thread << 30
                                            | hot_key << 10
                                            | other
                                    )
                                    .is_allowed()
                            );
                        }
                        count_admitted(1, || limiter.check(hot_key + round % 3 * 100))
                    })
                    .sum()
            });
            assert_eq!(admitted, 200 * 5, "{algorithm}, round {round}");
        }
    }
}

#[test]
fn a_capped_table_never_exceeds_max_keys() {
    let (limiter, _) = create_keyed("token-bucket 1000/h");
    let limiter = limiter.with_max_keys(10_000);
    let admitted = sum_over_threads(8, |thread| {
        (0..20_000)
            .map(|key| count_admitted(1, || limiter.check(thread << 32 | key)))
            .sum()
    });
    assert_eq!((admitted, limiter.key_count()), (160_000, 10_000));
}

#[test]
fn a_very_high_rate_denies_no_call_on_the_real_clock() {
    for rule in [
        "token-bucket 4000000000/s",
        "fixed-window 1000000000/ms",
        "sliding-window 1000000000/ms",
    ] {
        let limiter = Limiter::new(rule.parse().unwrap());
        assert_eq!(
            sum_over_threads(2, |_| count_admitted(1_000_000, || limiter.check())),
            2_000_000,
            "{rule}"
        );
    }
}

#[test]
fn admissions_on_the_real_clock_never_exceed_the_rule() {
    for algorithm in ALGORITHMS {
        let start = Instant::now();
        let limiter = KeyedLimiter::new(format!("{algorithm} 100/ms").parse().unwrap());
        let admitted = sum_over_threads(4, |_| count_admitted(500_000, || limiter.check("hot")));
        let periods = start.elapsed().as_millis() as u64 + 2;
        assert!(
            admitted > 100 && admitted <= 100 * periods,
            "{algorithm}: {admitted} in {periods} periods"
        );
    }
}
