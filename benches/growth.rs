//! Measures a growing table: the resident memory per key, and the slowest call.
//!
//! Each run is a new process, so that it inherits no freed memory. Memory is read from Linux's
//! `/proc`.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use limitry_benches::load::LoadKey;
use limitry_benches::peers;
use limitry_benches::program::Program;
use limitry_benches::report::report_max_target;
use limitry_benches::timing::is_selected;

const MIN_SAMPLED_KEY_COUNT: usize = 100_000;
const KEY_COUNT: usize = 10_000_000;
const RUN_COUNT: usize = 3;

fn read_resident_bytes() -> f64 {
    let status =
        fs::read_to_string("/proc/self/smaps_rollup").expect("cannot read /proc/self/smaps_rollup");
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("Anonymous:"))
        .expect("smaps_rollup has no Anonymous field");
    line.trim_end_matches("kB")
        .trim()
        .parse::<f64>()
        .expect("Anonymous is not a number of kilobytes")
        * 1024.0
}

/// Calls `check` on `KEY_COUNT` new keys, and prints four numbers: the maximum bytes per key,
/// sampled at every 2% of growth; the final bytes per key; the slowest call in milliseconds; and
/// the mean call in nanoseconds.
fn measure_growth(check: impl Fn(&String) -> bool) {
    let initial_bytes = read_resident_bytes();
    let mut max_bytes_per_key = 0.0_f64;
    let mut next_sample_key_count = MIN_SAMPLED_KEY_COUNT;
    let mut max_call_time = Duration::ZERO;
    let mut total_time = Duration::ZERO;
    for key_count in 1..=KEY_COUNT {
        let key = String::from_number(key_count);
        let elapsed = measure_time(|| assert!(check(&key)));
        max_call_time = max_call_time.max(elapsed);
        total_time += elapsed;
        if key_count == next_sample_key_count {
            max_bytes_per_key =
                max_bytes_per_key.max((read_resident_bytes() - initial_bytes) / key_count as f64);
            next_sample_key_count += key_count / 50;
        }
    }
    let final_bytes_per_key = (read_resident_bytes() - initial_bytes) / KEY_COUNT as f64;
    println!(
        "{max_bytes_per_key} {final_bytes_per_key} {} {}",
        max_call_time.as_secs_f64() * 1e3,
        total_time.as_secs_f64() * 1e9 / KEY_COUNT as f64
    );
}

/// Times `set_rule` on a full table, and the slowest check that another thread makes meanwhile.
fn measure_rule_change() {
    let create_rule = |count: u64| {
        format!("token-bucket {count}/day burst 1000")
            .parse()
            .expect("the rule is invalid")
    };
    let limiter = limitry::KeyedLimiter::new(create_rule(1));
    assert!((0..KEY_COUNT as u64).all(|key| limiter.check(key).is_allowed()));
    let runs: Vec<_> = (2..)
        .take(RUN_COUNT)
        .map(|count| {
            std::thread::scope(|scope| {
                let change = scope.spawn(|| {
                    measure_time(|| {
                        limiter
                            .set_rule(create_rule(count))
                            .expect("the new rule has a different algorithm")
                    })
                });
                let keys = (0..KEY_COUNT as u64)
                    .cycle()
                    .take_while(|_| !change.is_finished());
                let max_call_time = keys
                    .map(|key| measure_time(|| assert!(limiter.check(key).is_allowed())))
                    .max();
                (
                    max_call_time.unwrap_or_default(),
                    change.join().expect("the rule change panicked"),
                )
            })
        })
        .collect();
    let (max_call_time, change_time) = runs.into_iter().min().expect("RUN_COUNT is 0");
    println!(
        "- `set_rule` on 10M keys: {change_time:.1?}, and the slowest check meanwhile: {max_call_time:.2?}"
    );
}

fn measure_time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// Runs `measure_growth` for `contender` in `RUN_COUNT` child processes. Prints and returns the
/// minimum of each of its four numbers.
fn report_best_run(contender: &str) -> [f64; 4] {
    let mut best = [f64::INFINITY; 4];
    for _ in 0..RUN_COUNT {
        let run = Command::new(env::current_exe().expect("cannot find this executable"))
            .args(["--grow", contender])
            .output();
        let output = String::from_utf8(run.expect("cannot start a child process").stdout)
            .expect("the child's output is not UTF-8");
        let values: Vec<f64> = output
            .split_whitespace()
            .map(|value| value.parse().expect("the program's output is not a number"))
            .collect();
        best = std::array::from_fn(|index| best[index].min(values[index]));
    }
    let [
        max_bytes_per_key,
        final_bytes_per_key,
        max_call_ms,
        mean_call_ns,
    ] = best;
    println!(
        "| {contender} | {max_bytes_per_key:.1} | {final_bytes_per_key:.1} | {max_call_ms:.2} | {mean_call_ns:.0} |"
    );
    best
}

fn report_limiter_sizes() {
    const LIMITER_COUNT: usize = 200_000;
    let initial_bytes = read_resident_bytes();
    let rule = "token-bucket 1/s".parse().expect("the rule is invalid");
    let limiters: Vec<_> = (0..LIMITER_COUNT)
        .map(|_| Box::new(limitry::Limiter::new(rule)))
        .collect();
    assert!(limiters.iter().all(|limiter| limiter.check().is_allowed()));
    println!("\n### Resident bytes of a small limiter\n");
    report_max_target(
        "A boxed Limiter",
        Some((read_resident_bytes() - initial_bytes) / LIMITER_COUNT as f64),
        256.0,
    );
    let mut go = Program::start("bench-go", &["limitry", "size", "", "1", "/dev/null"]);
    report_max_target(
        "Go's rate.Limiter",
        Some(go.send_command(&LIMITER_COUNT.to_string())[0] as f64),
        400.0,
    );
}

fn main() {
    let arguments: Vec<String> = env::args().collect();
    if let [_, flag, contender] = &arguments[..]
        && flag == "--grow"
    {
        return match contender.as_str() {
            "governor" => measure_growth(peers::create_governor(9)),
            "rate-net" => measure_growth(peers::create_rate_net_bucket(9, KEY_COUNT)),
            algorithm => measure_growth(peers::create_limitry_check(&format!("{algorithm} 1/h"))),
        };
    }
    if is_selected("size of a limiter") {
        report_limiter_sizes();
    }
    if !is_selected("growth") {
        return;
    }
    println!("\n### Growing to 10M text keys\n");
    println!(
        "| | Most bytes a key, from 100k up | Bytes a key at 10M | Slowest call, ms | Mean call, ns |"
    );
    println!("|---|--:|--:|--:|--:|");
    let [[max_bytes_per_key, _, max_call_ms, _], ..] =
        ["token-bucket", "sliding-window", "governor", "rate-net"].map(report_best_run);
    println!();
    report_max_target("Bytes a key", Some(max_bytes_per_key), 36.0);
    report_max_target("Slowest call, ms", Some(max_call_ms), 2.0);
    measure_rule_change();
}
