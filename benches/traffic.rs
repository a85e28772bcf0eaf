//! Times keyed calls as services make them: far apart, on keys that were just written, and without
//! overlap in the CPU's pipeline.

use std::cell::RefCell;
use std::hint::black_box;

use limitry_benches::contender::Contender;
use limitry_benches::load::{self, BURST, RULE};
use limitry_benches::peers;
use limitry_benches::report::{find_min, print_comparison, report_min_target};
use limitry_benches::timing::{Timer, is_selected};

const KEY_COUNT: usize = 3000;
const OTHER_WORK_BYTES: usize = 256 << 10;
/// Each interval between one contender's calls, in microseconds, and the number of calls at that
/// interval.
const CALL_INTERVALS: [(u64, usize); 3] = [(20, 200_000), (200, 25_000), (2000, 5000)];
const PEERS: [&str; 2] = ["governor", "governor-foldhash"];

/// Prevents later instructions from starting before the earlier ones have completed.
#[allow(unsafe_code)]
#[inline(always)]
fn serialize_instructions() {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
}

/// Calls limitry and each of `PEERS` once every `interval_us`, `call_count` times, with other work
/// before each call. Returns each contender's sorted times in nanoseconds. Calls are timed with the
/// CPU's counter, since reading the OS clock would keep that code cached for limitry.
fn measure_sparse_calls(requests: &[String], interval_us: u64, call_count: usize) -> [Vec<u64>; 3] {
    let checks: [&dyn Fn(&String) -> bool; 3] = [
        &peers::create_limitry_check(RULE),
        &peers::create_governor(BURST),
        &peers::create_governor_foldhash(BURST),
    ];
    for check in checks {
        assert!(requests.iter().all(check));
    }
    let clock = quanta::Clock::new();
    let mut other_data = vec![0_u64; OTHER_WORK_BYTES / 8];
    let read_ticks = || {
        serialize_instructions();
        let ticks = clock.raw();
        serialize_instructions();
        ticks
    };
    let mut times_ns = [(); 3].map(|()| Vec::with_capacity(call_count));
    for (call_index, key) in requests[..call_count].iter().enumerate() {
        let start = read_ticks();
        // The first call after a pause also warms the timing code, so the order rotates.
        for offset in 0..checks.len() {
            let index = (call_index + offset) % checks.len();
            let check = checks[index];
            for word in black_box(&mut other_data).iter_mut().step_by(8) {
                *word += 1;
            }
            let key = black_box(key.clone());
            let start_ticks = read_ticks();
            let is_allowed = check(&key);
            let end_ticks = read_ticks();
            assert!(is_allowed);
            times_ns[index].push(clock.delta_as_nanos(start_ticks, end_ticks));
        }
        while clock.delta_as_nanos(start, read_ticks()) < interval_us * 1000 {}
    }
    for contender_times_ns in &mut times_ns {
        contender_times_ns.sort_unstable();
    }
    times_ns
}

fn report_sparse_calls(requests: &[String]) {
    println!("\n### Calls far apart: the mean and the 99th percentile in ns\n");
    println!(
        "| Gap, µs | limitry | {} |\n|---|--:|--:|--:|",
        PEERS.join(" | ")
    );
    let mut mean_ratios = Vec::new();
    let mut tail_ratios = Vec::new();
    for (interval_us, call_count) in CALL_INTERVALS {
        // The mean omits the slowest 0.1% of the calls, which the OS has interrupted.
        let results = measure_sparse_calls(requests, interval_us, call_count).map(|times_ns| {
            let trimmed_times = &times_ns[..call_count * 999 / 1000];
            (
                trimmed_times.iter().sum::<u64>() as f64 / trimmed_times.len() as f64,
                times_ns[call_count * 99 / 100] as f64,
            )
        });
        let cells = results.map(|(mean, tail)| format!("{mean:.0} / {tail:.0}"));
        println!("| {interval_us} | {} |", cells.join(" | "));
        mean_ratios.push(results[1].0 / results[0].0);
        tail_ratios.push(results[1].1 / results[0].1);
    }
    println!();
    report_min_target(
        "Speed over governor, mean of calls 2 ms apart",
        mean_ratios.pop(),
        1.2,
    );
    report_min_target(
        "Speed over governor, worst mean at the shorter gaps",
        find_min(&mean_ratios),
        1.5,
    );
    report_min_target(
        "Speed over governor, worst p99",
        find_min(&tail_ratios),
        1.0,
    );
}

/// Returns a function that writes a key of 8 to 39 bytes, a byte at a time as a parser would, and
/// calls `check` on it.
fn with_rewritten_key(check: impl Fn(&String) -> bool + Sync) -> impl Fn(&String) -> bool + Sync {
    thread_local!(static BUFFER: RefCell<String> = const { RefCell::new(String::new()) });
    move |key| {
        BUFFER.with_borrow_mut(|buffer| {
            let digits = &key.as_bytes()[key.len() - 8..];
            buffer.clear();
            buffer.push_str(
                &"/v1/accounts/regions/customers/"[..usize::from(digits[0] ^ digits[1]) % 32],
            );
            buffer.extend(digits.iter().map(|&digit| char::from(digit)));
            check(buffer)
        })
    }
}

/// Returns a function that calls `check`, and waits for its instructions to complete.
fn with_serialization(check: impl Fn(&String) -> bool + Sync) -> impl Fn(&String) -> bool + Sync {
    move |key| {
        let is_allowed = check(key);
        serialize_instructions();
        is_allowed
    }
}

fn main() {
    let mut timer = Timer::default();
    let requests = &load::create_requests::<String>(KEY_COUNT);
    let loads = ["keys just written", "each call after the last"].map(String::from);
    macro_rules! measure_load {
        ($load:expr, $wrapper:ident) => {
            if is_selected($load) {
                let mut contenders = [
                    Contender::new(
                        "limitry",
                        requests,
                        true,
                        $wrapper(peers::create_limitry_check(RULE)),
                    ),
                    Contender::new(
                        PEERS[0],
                        requests,
                        true,
                        $wrapper(peers::create_governor(BURST)),
                    ),
                    Contender::new(
                        PEERS[1],
                        requests,
                        true,
                        $wrapper(peers::create_governor_foldhash(BURST)),
                    ),
                ];
                timer.measure_with_threads(&[1], $load, &mut contenders);
            }
        };
    }
    measure_load!(&loads[0], with_rewritten_key);
    measure_load!(&loads[1], with_serialization);
    print_comparison(
        &timer,
        "Calls as services make them",
        &loads,
        "limitry",
        PEERS,
    );
    if is_selected("calls far apart") {
        report_sparse_calls(requests);
    }
}
