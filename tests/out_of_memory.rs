//! When memory is exhausted, new keys are denied, existing state is preserved, and the process does
//! not abort.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod support;

use limitry::Verdict;
use support::create_keyed;

/// Runs `work` while the process may map only `bytes` more bytes. The limit applies to the entire
/// process, so this file has one test.
fn run_with_memory_budget(bytes: u64, work: impl FnOnce()) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status
        .lines()
        .find_map(|line| line.strip_prefix("VmSize:"))
        .unwrap();
    let mapped_bytes = size.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024;
    let mut previous_limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: each limit is valid for its call.
    unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &raw mut previous_limit);
        assert_eq!(
            libc::setrlimit(
                libc::RLIMIT_AS,
                &libc::rlimit {
                    rlim_cur: mapped_bytes + bytes,
                    ..previous_limit
                }
            ),
            0
        );
        work();
        libc::setrlimit(libc::RLIMIT_AS, &raw const previous_limit);
    }
}

#[test]
#[cfg_attr(
    limitry_sanitized,
    ignore = "a sanitizer ends the process when it cannot map memory"
)]
fn any_allocation_of_a_growing_table_may_fail() {
    let mut retained_limiters = Vec::new();
    for budget_bytes in (0..1_500_000).step_by(122_880) {
        let (limiter, _) = create_keyed("token-bucket 1/h");
        let mut verdicts = Vec::with_capacity(3_000_000);
        // What is mapped already may have capacity for some of the keys.
        run_with_memory_budget(budget_bytes, || {
            while !verdicts.contains(&Verdict::Full) && verdicts.len() < verdicts.capacity() {
                let keys = (verdicts.len() as u64..).take(150_000);
                verdicts.extend(keys.map(|key| limiter.check(key).verdict()));
            }
        });
        assert!(verdicts.contains(&Verdict::Full), "{budget_bytes}");
        for (key, verdict) in (0..).zip(verdicts) {
            assert_eq!(
                limiter.peek(key).is_allowed(),
                verdict == Verdict::Full,
                "{budget_bytes}"
            );
        }
        // If the limiter were dropped, the next table would reuse its pages and never reach the
        // budget.
        retained_limiters.push(limiter);
    }
}
