//! Tests that memory is released after a spike of keys, even with few later calls or with many
//! limiters.

use std::thread::sleep;
use std::time::{Duration, Instant};

use limitry::{KeyedLimiter, ManualClock};

use crate::memory::read_memory_mb;

const MINUTE: Duration = Duration::from_secs(60);

pub fn run() {
    for algorithm in ["token-bucket", "sliding-window"] {
        run_low_traffic_test(algorithm, 1_000_000, 10, MINUTE);
        run_low_traffic_test(algorithm, 10_000_000, 10_000, 2 * MINUTE);
    }
    run_low_traffic_test("token-bucket", 10_000_000, 10, 2 * MINUTE);
    run_many_limiters_test();
}

/// Returns this thread's CPU time, which other load on the machine does not increase.
fn get_thread_cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for the write.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Inserts `key_count` keys at once, and then checks one other key at `calls_per_second`. The
/// memory must be released within `timeout` after the keys become idle.
fn run_low_traffic_test(algorithm: &str, key_count: u64, calls_per_second: u32, timeout: Duration) {
    // Long enough for all the keys to be live at once.
    let period = Duration::from_secs(2 + key_count / 1_000_000);
    let rule = format!("{algorithm} 1/{}s", period.as_secs());
    let limiter = KeyedLimiter::new(rule.parse().expect("the rule is invalid"));
    let initial_mb = read_memory_mb("RssAnon");
    assert!((0..key_count).all(|key| limiter.check(key).is_allowed()));
    let start = Instant::now();
    let peak_mb = read_memory_mb("RssAnon") - initial_mb;
    assert_eq!(
        limiter.key_count() as u64,
        key_count,
        "keys expired before all were inserted, because this machine is too slow"
    );
    let mut max_call_time = Duration::ZERO;
    while read_memory_mb("RssAnon") > initial_mb + 2.0 {
        assert!(
            start.elapsed() < period + timeout,
            "{rule}: the memory was not released within {timeout:?}"
        );
        for _ in 0..calls_per_second / 10 {
            let call_start = get_thread_cpu_time();
            let _ = limiter.check("active key");
            max_call_time = max_call_time.max(get_thread_cpu_time() - call_start);
            sleep(Duration::from_secs(1) / calls_per_second);
        }
    }
    println!(
        "spike: {key_count} keys under {rule} used {peak_mb:.0} MB. At {calls_per_second} calls per \
         second, memory fell below 2 MB {:.1?} after the last insertion, and the slowest call took \
         {max_call_time:.1?}",
        start.elapsed()
    );
}

fn count_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps")
        .expect("cannot read /proc/self/maps")
        .lines()
        .count()
}

/// Grows 1,000 limiters together, so that their arrays are interleaved in memory. Frees every
/// second limiter, and then lets the keys of the others become idle.
fn run_many_limiters_test() {
    let clock = ManualClock::new();
    let initial_mb = read_memory_mb("RssAnon");
    let rule = "sliding-window 1/min".parse().expect("the rule is invalid");
    let mut limiters: Vec<_> = (0..1000)
        .map(|_| KeyedLimiter::with_clock(rule, &clock))
        .collect();
    for key in 0..4000 {
        assert!(
            limiters
                .iter()
                .all(|limiter| limiter.check(key).is_allowed())
        );
    }
    let measure_memory_mb = |stage: &str| {
        let megabytes = read_memory_mb("RssAnon") - initial_mb;
        let mapping_count = count_mappings();
        println!("spike: 1,000 limiters, {stage}: {megabytes:.0} MB, {mapping_count} mappings");
        assert!(mapping_count < 1000);
        megabytes
    };
    let peak_mb = measure_memory_mb("grown");
    let mut is_kept = false;
    limiters.retain(|_| {
        is_kept = !is_kept;
        is_kept
    });
    assert!(measure_memory_mb("half freed") < 0.6 * peak_mb);
    for second in 120..180 {
        clock.set(Duration::from_secs(second));
        for limiter in &limiters {
            _ = limiter.check("active key");
        }
    }
    assert!(measure_memory_mb("the others idle") < 0.1 * peak_mb);
}
