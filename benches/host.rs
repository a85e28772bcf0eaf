//! Compares a limit in a host file with an in-process limit.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use limitry::{Limit, Rule};
use limitry_benches::load::{self, RULE};
use limitry_benches::report::report_max_target;
use limitry_benches::timing::{compute_median, is_selected};

const ROUND_COUNT: usize = 15;
const CALLS_PER_WORKER: usize = 2_000_000;
const SLIDING_RULE: &str = "sliding-window 1000000000/10s";

/// Returns zeroed memory for `count` values, which forked processes share. The memory is never
/// freed.
fn allocate_shared<T>(count: usize) -> *mut T {
    // SAFETY: the OS picks an address that is not in use.
    let start = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            count * size_of::<T>(),
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
            -1,
            0,
        )
    };
    assert_ne!(start, libc::MAP_FAILED);
    start.cast()
}

/// Returns the wall time per call of `check`. Each of `worker_count` workers makes all `requests`
/// once to warm up, and then all start together. The workers are threads if `uses_threads`, and
/// otherwise forked processes.
fn measure_time_ns(
    check: &(impl Fn(&String) -> bool + Sync),
    requests: &[String],
    worker_count: usize,
    uses_threads: bool,
) -> f64 {
    // SAFETY: zeroed memory is a valid `[AtomicU64; 2]`, and it is never freed.
    let [ready_count, max_elapsed_ns] = unsafe { &*allocate_shared::<[AtomicU64; 2]>(1) };
    let run_worker = |worker_index: usize| {
        assert!(requests.iter().all(check));
        ready_count.fetch_add(1, Relaxed);
        while ready_count.load(Relaxed) < worker_count as u64 {}
        let (head, tail) = requests.split_at(worker_index * requests.len() / worker_count);
        let start = Instant::now();
        assert!(
            tail.iter()
                .chain(head)
                .cycle()
                .take(CALLS_PER_WORKER)
                .all(check)
        );
        max_elapsed_ns.fetch_max(start.elapsed().as_nanos() as u64, Relaxed);
    };
    std::thread::scope(|scope| {
        for worker_index in 0..worker_count {
            if uses_threads {
                scope.spawn(move || run_worker(worker_index));
                continue;
            }
            // SAFETY: this process has one thread when it forks.
            unsafe {
                if libc::fork() == 0 {
                    run_worker(worker_index);
                    libc::_exit(0);
                }
            }
        }
    });
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    while unsafe { libc::wait(&raw mut status) } > 0 {
        assert_eq!(status, 0);
    }
    max_elapsed_ns.load(Relaxed) as f64 / (CALLS_PER_WORKER * worker_count) as f64
}

fn main() {
    if !is_selected("host") {
        return;
    }
    println!(
        "\n### A host file, in ns\n\n| Load | Processes | In the file | In the process |\n|---|--:|--:|--:|"
    );
    // The time in the host file divided by the time in the process.
    let mut in_process_ratios = Vec::new();
    let mut bytes_per_key = None;
    for (name, rule, key_count) in [
        ("1k keys", RULE, 1000),
        ("1M keys", RULE, 1_000_000),
        ("1k sliding windows", SLIDING_RULE, 1000),
    ] {
        let requests = &load::create_requests::<String>(key_count);
        let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        let create_builder = || Limit::builder("a", &Rule::parse_list(rule).unwrap());
        let [in_file, in_process] = [create_builder().host(file.path()), create_builder()]
            .map(|limit| limit.build().unwrap());
        let [in_file, in_process] =
            [&in_file, &in_process].map(|limit| move |key: &String| limit.check(key).is_allowed());
        bytes_per_key = Some(file.path().metadata().unwrap().len() as f64 / 1e6);
        for worker_count in [1, 2] {
            let measure_round = |_| {
                [
                    measure_time_ns(&in_file, requests, worker_count, false),
                    measure_time_ns(&in_process, requests, worker_count, true),
                ]
            };
            let rounds: Vec<_> = (0..ROUND_COUNT).map(measure_round).collect();
            let get_median = |get_value: fn(&[f64; 2]) -> f64| {
                compute_median(rounds.iter().map(get_value).collect())
            };
            let in_process_ratio = get_median(|times| times[0] / times[1]);
            println!(
                "| {name} | {worker_count} | {:.1} | {:.1} ({:.2}x) |",
                get_median(|times| times[0]),
                get_median(|times| times[1]),
                in_process_ratio.recip()
            );
            if rule == RULE {
                in_process_ratios.push(in_process_ratio);
            }
        }
    }
    println!();
    report_max_target(
        "Time over an in-process limit, worst",
        in_process_ratios.into_iter().reduce(f64::max),
        1.3,
    );
    report_max_target("Bytes for each key", bytes_per_key, 48.0);
}
