//! Calls that must not allocate, checked with a counting allocator.

#![cfg(target_os = "linux")]

mod support;

use std::time::Duration;

use limitry::{KeyedLimiter, Limiter, Verdict, check_all};
use support::allocator::{CountingAllocator, count_allocations};
use support::{ALGORITHMS, create_keyed, secs};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
#[cfg_attr(
    limitry_sanitized,
    ignore = "sanitizer builds use the global allocator instead of the pool"
)]
fn no_operation_on_a_key_allocates() {
    for algorithm in ALGORITHMS {
        let (limiter, _) = create_keyed(&format!("{algorithm} 9/s"));
        let mut decisions = Vec::with_capacity(2);
        assert!(limiter.check("key").is_allowed());
        let run_operations = || {
            let reservations = [(); 3].map(|()| limiter.reserve("key", 9, Duration::MAX));
            for reservation in reservations {
                limiter.cancel(reservation);
            }
            limiter.check_batch(["key"; 2], &mut decisions);
            let _ = (
                limiter.peek("key"),
                check_all(&[limiter.claim("key", 1); 2]),
                limiter.wait("key", 1, Duration::ZERO),
            );
            let _ = (limiter.take_up_to("key", 9), limiter.charge("key", 9));
            limiter.refund("key", 1);
            limiter.reset("key");
        };
        assert_eq!(count_allocations(run_operations), 0, "{algorithm}");
    }
}

#[test]
fn steady_traffic_allocates_nothing() {
    for algorithm in ALGORITHMS {
        // The rate is high enough that each key is idle again by its next check.
        let (limiter, clock) = create_keyed(&format!("{algorithm} 1000/ms"));
        let keys: Vec<String> = (0..5000)
            .map(|key| format!("customer-{key:0200}"))
            .collect();
        let run_traffic = || {
            for key in keys.iter().cycle().take(100_000) {
                clock.advance(secs(0.0001));
                assert!(limiter.check(key).is_allowed());
            }
        };
        run_traffic();
        let bytes = limiter.memory_bytes();
        let faults_before = count_page_faults();
        assert_eq!(
            (count_allocations(run_traffic), limiter.memory_bytes()),
            (0, bytes),
            "{algorithm}"
        );
        assert!(count_page_faults() - faults_before < 20, "{algorithm}");
    }
}

#[test]
fn the_real_clock_allocates_nothing() {
    let rule = "token-bucket 1000/s".parse().unwrap();
    let single = Limiter::new(rule);
    let keyed = KeyedLimiter::new(rule);
    assert!(keyed.check("key").is_allowed());
    let run_checks = || {
        for _ in 0..500_000 {
            let _ = single.check();
            let _ = keyed.check("key");
        }
    };
    assert_eq!(count_allocations(run_checks), 0);
}

#[test]
fn a_full_table_decides_without_rebuilding() {
    let (limiter, clock) = create_keyed("token-bucket 1/day");
    let limiter = limiter.with_max_keys(50_000);
    assert!((0..50_000).all(|key| limiter.check(key).is_allowed()));
    let run_flood = || {
        for key in 50_000..350_000 {
            clock.advance(secs(0.000_02));
            assert_ne!(limiter.check(key).verdict(), Verdict::Deny);
        }
    };
    run_flood();
    run_flood();
    let faults_before = count_page_faults();
    assert!(count_allocations(run_flood) == 0 && count_page_faults() - faults_before < 20);
}

/// The allocator has locks, and a thread may be stopped while it holds one.
#[test]
#[cfg_attr(
    limitry_sanitized,
    ignore = "sanitizer builds use the global allocator instead of the pool"
)]
fn growing_shrinking_and_changing_rules_never_call_the_allocator() {
    assert!(count_allocations(|| drop(std::hint::black_box(Box::new(1)))) > 0);
    for algorithm in ALGORITHMS {
        let (limiter, clock) = create_keyed(&format!("{algorithm} 9/s"));
        let other_rule = format!("{algorithm} 8/s").parse().unwrap();
        let run_lifecycle = || {
            for key in 0..100_000 {
                let _ = limiter.check(key);
            }
            limiter.set_rule(other_rule).unwrap();
            // These steps also exceed the time range that the rule's state can represent.
            for _ in 0..5000 {
                clock.advance(secs(1e6));
                assert!(limiter.check("key").is_allowed());
            }
        };
        let allocation_count = std::thread::scope(|scope| {
            scope
                .spawn(|| count_allocations(run_lifecycle))
                .join()
                .unwrap()
        });
        assert_eq!(
            (allocation_count, limiter.key_count() < 1000),
            (0, true),
            "{algorithm}"
        );
    }
}

/// Returns this thread's number of minor page faults. A table's new array increases it, although
/// the array bypasses the allocator.
#[allow(unsafe_code)]
fn count_page_faults() -> i64 {
    // SAFETY: all zeros is a `rusage`, and it is valid for the write.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_minflt
    }
}

#[test]
#[cfg(feature = "rules")]
#[cfg_attr(
    limitry_sanitized,
    ignore = "sanitizer builds use the global allocator instead of the pool"
)]
fn settling_and_claims_allocate_nothing_under_several_rules_or_by_name() {
    let text = "limit.a.rules = ['token-bucket 900/day', 'sliding-window 900/day']";
    let named = limitry::Registry::with_clock(text, &limitry::ManualClock::new())
        .unwrap()
        .limit("a");
    let limiter = Limiter::with_rules(
        &limitry::Rule::parse_list("gcra 900/day; fixed-window 900/day").unwrap(),
        None,
    )
    .unwrap();
    let mut decisions = Vec::with_capacity(4);
    let mut run_operations = || {
        named.settle(named.reserve("key", 9, Duration::ZERO), 2);
        limiter.settle(limiter.reserve(9, Duration::ZERO), 2);
        named.check_batch(["key"; 2], &mut decisions);
        assert!(check_all(&[named.claim("key", 1), limiter.claim(1)]).is_allowed());
        let _ = (
            named.take_up_to("key", 9),
            named.charge("key", 9),
            named.wait("key", 1, Duration::ZERO),
        );
    };
    run_operations();
    assert_eq!(count_allocations(run_operations), 0);
}

#[test]
#[cfg_attr(
    limitry_sanitized,
    ignore = "sanitizer builds use the global allocator instead of the pool"
)]
fn permits_settlements_and_lockouts_allocate_nothing() {
    let rules = limitry::Rule::parse_list("token-bucket 9/day; in-flight 2; lockout 1h").unwrap();
    let single = Limiter::with_rules(&rules, None).unwrap();
    let keyed = KeyedLimiter::with_rules(&rules, None).unwrap();
    let run_calls = || {
        let permits = [single.enter(1), keyed.enter("key", 1)];
        assert!(permits.iter().all(Result::is_ok));
        single.settle(single.reserve(5, Duration::ZERO), 1);
        let reservation = keyed.reserve("key", 8, Duration::ZERO);
        assert!(!keyed.check("key").is_allowed());
        keyed.cancel(reservation);
        assert!(keyed.check("key").is_allowed());
    };
    assert_eq!(count_allocations(run_calls), 0);
}

#[test]
#[cfg_attr(
    limitry_sanitized,
    ignore = "sanitizer builds use the global allocator instead of the pool"
)]
fn a_named_permit_allocates_nothing_in_the_process_or_a_host_file() {
    let directory = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let rules = limitry::Rule::parse_list("gcra 900/day; in-flight 5").unwrap();
    let create_builder = || limitry::Limit::builder("a", &rules).max_keys(100);
    for builder in [
        create_builder(),
        create_builder().host(directory.path().join("limits")),
    ] {
        let limit = builder.build().unwrap();
        let enter_and_release = || {
            drop(limit.enter("key", 1).unwrap());
            drop(
                limit
                    .start("key", limitry::Operation::Enter(1))
                    .permit()
                    .unwrap(),
            );
        };
        enter_and_release();
        assert_eq!(count_allocations(enter_and_release), 0);
    }
}

#[test]
#[cfg(all(feature = "rules", feature = "calendar"))]
fn a_customers_rules_take_under_200_bytes_and_are_freed_with_their_handle() {
    use support::allocator::get_live_bytes;

    const CUSTOMER_COUNT: isize = 100_000;
    let limit = limitry::Registry::new("limit.api.rules = []")
        .unwrap()
        .limit("api");
    let create_customer = |index: isize| {
        let day = index % 31 + 1;
        let text = format!(
            "gcra {}/min; fixed-window {index}/month anchor 2026-08-{day:02}",
            index + 1
        );
        let customer = limit
            .with_rules(&limitry::Rule::parse_list(&text).unwrap())
            .unwrap();
        assert!(customer.check_n("key", 0).is_allowed());
        customer
    };
    let initial_bytes = get_live_bytes();
    let customers: Vec<_> = (0..CUSTOMER_COUNT).map(create_customer).collect();
    let bytes_per_customer = (get_live_bytes() - initial_bytes) / CUSTOMER_COUNT;
    assert!(bytes_per_customer <= 200, "{bytes_per_customer} bytes");
    drop(customers);
    let retained_bytes = get_live_bytes() - initial_bytes;
    assert!(
        retained_bytes < 10 * CUSTOMER_COUNT,
        "{retained_bytes} bytes"
    );
}
