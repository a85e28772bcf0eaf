//! Limiters use few memory mappings, return memory to the OS, and reuse their address space.

#![cfg(target_os = "linux")]
#![cfg(not(limitry_sanitized))] // A sanitizer's own memory would be counted.
#![allow(unsafe_code)]

mod support;

use std::sync::{Mutex, MutexGuard, PoisonError};

use limitry::{KeyedLimiter, ManualClock};
use support::{ALGORITHMS, count_admitted, create_keyed, secs};

/// Serialises the tests, because they measure the entire process.
fn lock_process() -> MutexGuard<'static, ()> {
    static PROCESS_LOCK: Mutex<()> = Mutex::new(());
    PROCESS_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn count_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .count()
}

fn read_status_kilobytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    size.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn limiters_that_grew_together_leave_few_mappings_when_some_are_freed() {
    let _process_lock = lock_process();
    let mappings_before = count_mappings();
    let baseline_kilobytes = read_status_kilobytes("RssAnon:");
    let clock = ManualClock::new();
    let create_limiter = |rule: &str| KeyedLimiter::with_clock(rule.parse().unwrap(), &clock);
    let rules = ["1/day", "1/min", "1/day", "1/day"].map(|rate| format!("sliding-window {rate}"));
    let mut limiters: Vec<_> = rules
        .iter()
        .cycle()
        .take(40)
        .map(|rule| create_limiter(rule))
        .collect();
    for key in 0..4000 {
        assert!(
            limiters
                .iter()
                .all(|limiter| limiter.check(key).is_allowed())
        );
    }
    let peak_kilobytes = read_status_kilobytes("RssAnon:") - baseline_kilobytes;
    // A quarter of the limiters become idle, and another quarter are dropped.
    for second in 120..180 {
        clock.set(secs(second.into()));
        for limiter in &limiters {
            let _ = limiter.check("regular");
        }
    }
    let mut keep_pattern = [true, true, true, false].into_iter().cycle();
    limiters.retain(|_| keep_pattern.next().unwrap());
    let added_mappings = count_mappings() - mappings_before;
    let remaining_kilobytes = read_status_kilobytes("RssAnon:") - baseline_kilobytes;
    assert!(added_mappings < 100, "{added_mappings} mappings");
    assert!(
        remaining_kilobytes < peak_kilobytes * 2 / 3,
        "{remaining_kilobytes} kB of {peak_kilobytes}"
    );
    assert!((0..4000).all(|key| !limiters[0].check(key).is_allowed()));
}

/// Fills and drops a limiter. Each key consumes tokens in several slices, so a reused page that was
/// not zeroed would appear as extra keys or counts.
fn grow_and_free(algorithm: &str, keys: u64) {
    let (limiter, clock) = create_keyed(&format!("{algorithm} 2/h"));
    for minute in [0.0, 10.0] {
        clock.set(secs(minute * 60.0));
        assert!(
            (0..keys).all(|key| limiter.check(key).is_allowed()),
            "{algorithm}"
        );
    }
    assert_eq!(
        (
            limiter.key_count() as u64,
            count_admitted(1, || limiter.check(0))
        ),
        (keys, 0)
    );
}

#[test]
fn repeated_growing_and_shrinking_reuses_address_space() {
    let _process_lock = lock_process();
    let cycle = || {
        for algorithm in ALGORITHMS {
            grow_and_free(algorithm, 50_000);
        }
    };
    cycle();
    let initial_kilobytes = read_status_kilobytes("VmData:");
    for _ in 0..5 {
        cycle();
    }
    let growth_kilobytes = read_status_kilobytes("VmData:").saturating_sub(initial_kilobytes);
    assert!(growth_kilobytes < 16_000, "{growth_kilobytes} kB");
}

#[test]
fn locked_pages_are_zero_when_they_are_used_again() {
    let _process_lock = lock_process();
    let (limiter, _) = create_keyed("sliding-window 2/h");
    assert!((0..10_000).all(|key| limiter.check(key).is_allowed()));
    // Lock as much of the mappings that may belong to tables as the process's limit allows.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let lock = |line: &&str| {
        let mut range = line
            .split(['-', ' '])
            .map(|hex| usize::from_str_radix(hex, 16).unwrap());
        let start = range.next().unwrap();
        let end = range.next().unwrap();
        let starts = (start..end).step_by(1 << 18);
        let lock_chunk = |&address: &usize| {
            let length = (end - address).min(1 << 18);
            // SAFETY: locking changes no contents.
            unsafe { libc::mlock(address as _, length) == 0 }
        };
        starts.filter(lock_chunk).count() > 0
    };
    let anonymous = maps
        .lines()
        .filter(|line| line.contains("rw-p") && line.ends_with(" 0 "));
    assert!(anonymous.filter(lock).count() > 0);
    drop(limiter);
    for _ in 0..2 {
        grow_and_free("sliding-window", 10_000);
    }
    // SAFETY: the call takes no pointer.
    unsafe { libc::munlockall() };
}
