//! The key table: its size, its cap, and the memory that it frees.

mod support;

use limitry::{KeyedLimiter, ManualClock};
use support::{ALGORITHMS, count_admitted, create_keyed, secs};

fn count_admitted_keys(limiter: &KeyedLimiter, keys: std::ops::Range<u64>) -> u64 {
    keys.map(|key| u64::from(limiter.check(key).is_allowed()))
        .sum()
}

/// Checks one key `calls` times, 100 µs apart.
fn run_single_key_traffic(limiter: &KeyedLimiter, clock: &ManualClock, calls: u64) {
    for _ in 0..calls {
        clock.advance(secs(0.0001));
        let _ = limiter.check("regular");
    }
}

/// Returns whether the limiter's memory falls to `max_bytes`. The check is retried, because tests
/// on other threads can delay reclamation.
fn wait_until_memory_at_most(limiter: &KeyedLimiter, clock: &ManualClock, max_bytes: u64) -> bool {
    (0..100_000).any(|_| {
        run_single_key_traffic(limiter, clock, 10);
        std::thread::yield_now();
        limiter.memory_bytes() as u64 <= max_bytes
    })
}

#[test]
fn an_empty_table_is_small() {
    assert!(
        create_keyed("sliding-window 5/s slices 120")
            .0
            .memory_bytes()
            < 4096
    );
}

#[test]
fn a_key_takes_at_most_36_bytes() {
    // Consecutive numbers, and multiples of a power of two, are the hard cases for the hash.
    for shift in [0, 40] {
        let (limiter, clock) = create_keyed("token-bucket 1/day");
        for keys in 1..=600_000 {
            assert!(limiter.check(keys << shift).is_allowed());
            if keys >= 100_000 && keys % 10_000 == 0 {
                assert!(
                    wait_until_memory_at_most(&limiter, &clock, 36 * keys),
                    "{} bytes for {keys} keys",
                    limiter.memory_bytes()
                );
            }
        }
        assert!((1..=600_000).all(|key| !limiter.check(key << shift).is_allowed()));
    }
}

#[test]
fn an_endless_flood_keeps_a_capped_table_small() {
    let (limiter, clock) = create_keyed("token-bucket 1000/s burst 1");
    let limiter = limiter.with_max_keys(1000);
    for key in 0..300_000 {
        clock.advance(secs(0.000_002));
        assert!(limiter.check(key).is_allowed());
    }
    assert!(
        limiter.memory_bytes() < 4 << 20 && wait_until_memory_at_most(&limiter, &clock, 1 << 20),
        "{}",
        limiter.memory_bytes()
    );
}

#[test]
fn memory_is_freed_after_a_spike() {
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_keyed(&format!("{algorithm} 2/h"));
        assert_eq!(count_admitted_keys(&limiter, 0..300_000), 300_000);
        assert!(limiter.memory_bytes() > 6_000_000);
        clock.set(secs(7200.0));
        assert_eq!(count_admitted(3, || limiter.check("live")), 2);
        run_single_key_traffic(&limiter, &clock, 50_000);
        assert_eq!(limiter.key_count(), 2, "{algorithm}");
        assert!(
            wait_until_memory_at_most(&limiter, &clock, 400_000),
            "{algorithm}: {}",
            limiter.memory_bytes()
        );
        assert!(!limiter.check("live").is_allowed());
    }
}
