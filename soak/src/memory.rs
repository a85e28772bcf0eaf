//! Tests that memory use is bounded by the live keys, and that a flood of keys does not starve new
//! ones.

use std::time::{Duration, Instant};

use limitry::KeyedLimiter;

const MEGABYTE: u64 = 1 << 20;

/// Returns the size in the `field` of `/proc/self/status`, in megabytes.
pub fn read_memory_mb(field: &str) -> f64 {
    let status =
        std::fs::read_to_string("/proc/self/status").expect("cannot read /proc/self/status");
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .expect("/proc/self/status lacks the field");
    line.trim_end_matches("kB")
        .trim()
        .parse::<f64>()
        .expect("the field is not a number of kilobytes")
        / 1024.0
}

/// Checks 100 million keys against a table of one million, in a process that may map 256 MB.
pub fn run_flood_test() {
    const MAX_KEYS: usize = 1_000_000;
    let limit = libc::rlimit {
        rlim_cur: 256 * MEGABYTE,
        rlim_max: 256 * MEGABYTE,
    };
    // SAFETY: `limit` is valid for the call.
    let status = unsafe { libc::setrlimit(libc::RLIMIT_DATA, &raw const limit) };
    assert_eq!(status, 0, "setrlimit(RLIMIT_DATA) failed");
    let limiter = KeyedLimiter::new("token-bucket 1/s".parse().expect("the rule is invalid"))
        .with_max_keys(MAX_KEYS);
    assert!(limiter.charge("in debt for a day", 86_400).is_allowed());
    let start = Instant::now();
    let set_burst = |burst: &str| {
        let rule = format!("token-bucket 1/s burst {burst}")
            .parse()
            .expect("the rule is invalid");
        limiter
            .set_rule(rule)
            .expect("the new rule has a different algorithm");
    };
    let check_alternate_keys = |first_key: u64| {
        let admit = |&key: &u64| {
            if key % 65_536 == first_key {
                assert!(!limiter.check("in debt for a day").is_allowed());
                assert!(limiter.key_count() <= MAX_KEYS);
            }
            if key % 20_000_000 == 10_000_000 {
                set_burst("empty");
                set_burst("1");
            }
            limiter.check(key).is_allowed()
        };
        (first_key..100_000_000).step_by(2).filter(admit).count()
    };
    let admitted_count = std::thread::scope(|scope| {
        let other_thread = scope.spawn(|| check_alternate_keys(1));
        check_alternate_keys(0) + other_thread.join().expect("another thread panicked")
    });
    let seconds = start.elapsed().as_secs_f64();
    let peak_mb = read_memory_mb("VmHWM");
    println!(
        "flood: 100M keys in {seconds:.1} s, {admitted_count} admitted, at most {peak_mb:.0} MB resident"
    );
    assert!(
        admitted_count as f64 > MAX_KEYS as f64 * (seconds / 4.0).max(1.0),
        "idle keys were not evicted"
    );
}

/// Fills a table and its overflow buckets with the usage of five million keys, and asserts that new
/// keys are still admitted.
pub fn run_new_key_test() {
    let create_rule = |count: u64| {
        format!("fixed-window {count}/3660days")
            .parse()
            .expect("the rule is invalid")
    };
    let limiter = KeyedLimiter::new(create_rule(1000)).with_max_keys(100_000);
    let check_alternate_keys = |first_key: u64| {
        for key in (first_key..5_000_000).step_by(2) {
            _ = limiter.check(key);
        }
    };
    let mut admitted_by_user = [0; 1000];
    std::thread::scope(|scope| {
        let threads = [0, 1].map(|first_key| scope.spawn(move || check_alternate_keys(first_key)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            for (user, admitted_tokens) in admitted_by_user.iter_mut().enumerate() {
                let user = format!("user {user}");
                let reservations = [(); 3].map(|()| limiter.reserve(&user, 1, Duration::MAX));
                for reservation in reservations {
                    limiter.cancel(reservation);
                }
                *admitted_tokens += u64::from(limiter.check_n(&user, 100).is_allowed()) * 100;
            }
            for count in [10, 1000] {
                limiter
                    .set_rule(create_rule(count))
                    .expect("the new rule has a different algorithm");
            }
        }
    });
    let admitted_key_count = (0..1000)
        .filter(|user| limiter.check(format!("late {user}")).is_allowed())
        .count();
    let max_admitted_tokens = admitted_by_user.into_iter().max().unwrap_or(0);
    println!(
        "flood: {admitted_key_count} of 1,000 new keys admitted after 5M keys; \
         a user got at most {max_admitted_tokens} of 1,000 tokens"
    );
    assert!(admitted_key_count >= 990 && (500..=1000).contains(&max_admitted_tokens));
}
