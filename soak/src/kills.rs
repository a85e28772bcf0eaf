//! Kills and stops the workers on one host file at random, and audits every admission.
//!
//! A worker counts each call in shared memory before making it, and decrements that count after a
//! denial. A kill can therefore leave the outcome of one call unknown.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use limitry::{Limit, Registry};

const WORKER_COUNT: usize = 4;
const KEY_COUNT: usize = 64;
const QUOTA: u64 = 20_000;
/// Rules that do not refill during a run. `SIZE` differs between workers, and between the plans
/// that calls alternate among.
const AUDITED_RULES: [&str; 3] = [
    "token-bucket 1/3000days burst SIZE",
    "fixed-window SIZE/3000days",
    "sliding-window SIZE/3000days",
];
/// Rules that allocate and free slots and record bodies often. Their keys become idle soon after
/// use.
const SHORT_LIVED_RULES: [&str; 2] = ["sliding-window 50/100ms", "in-flight 3 hold 100ms"];

/// Counters in memory that the workers and the auditor share.
#[repr(C)]
struct SharedCounters {
    call_count: AtomicU64,
    /// For each audited limit and key: the number of calls that were admitted, and the number that
    /// may have been.
    admitted: [[[AtomicU64; 2]; KEY_COUNT]; AUDITED_RULES.len()],
}

#[derive(Default)]
struct SignalCounts {
    kill_count: u64,
    stop_count: u64,
}

/// Opens the host file at `path`, and returns a limit for each audited and each short-lived rule.
/// The plan `pro` admits `QUOTA`. The default rule admits a quarter of that if `has_low_quota`, and
/// otherwise half.
fn open_registry(path: &Path, has_low_quota: bool) -> (Registry, Vec<Limit>) {
    let default_quota = if has_low_quota { QUOTA / 4 } else { QUOTA / 2 };
    let mut rules_text = format!("host = {{ path = {path:?}, max_keys = 40_000 }}\n");
    for (index, rule) in AUDITED_RULES.iter().chain(&SHORT_LIVED_RULES).enumerate() {
        let default_rule = rule.replace("SIZE", &default_quota.to_string());
        let pro_rule = rule.replace("SIZE", &QUOTA.to_string());
        rules_text +=
            &format!("limit.{index} = {{ rules = '{default_rule}', plans.pro = '{pro_rule}' }}\n");
    }
    let registry = Registry::new(rules_text).unwrap();
    let limits = (0..AUDITED_RULES.len() + SHORT_LIVED_RULES.len())
        .map(|index| registry.limit(&index.to_string()))
        .collect();
    (registry, limits)
}

fn run_worker(path: &Path, counters: &SharedCounters, mut rng: Rng) -> ! {
    let (_registry, limits) = open_registry(path, rng.bool());
    loop {
        let limit_index = rng.usize(..limits.len());
        let key = rng.usize(..KEY_COUNT);
        let limit = limits[limit_index].plan(["", "pro"][rng.usize(..2)]);
        match counters.admitted.get(limit_index).map(|keys| &keys[key]) {
            Some([confirmed, attempted]) => {
                attempted.fetch_add(1, Relaxed);
                if limit.check(key as u64).is_allowed() {
                    confirmed.fetch_add(1, Relaxed);
                } else {
                    attempted.fetch_sub(1, Relaxed);
                }
            }
            None => drop(limit.enter(rng.u64(..400), 1)),
        }
        counters.call_count.fetch_add(1, Relaxed);
    }
}

/// Sends `signal` to the child process `worker_pid`. Unless it is `SIGCONT`, waits until the worker
/// has stopped or exited.
fn send_signal(worker_pid: libc::pid_t, signal: libc::c_int) {
    let mut status = 0;
    // SAFETY: the worker is this process's child, and `status` is valid for the write.
    unsafe {
        libc::kill(worker_pid, signal);
        if signal != libc::SIGCONT {
            libc::waitpid(worker_pid, &raw mut status, libc::WUNTRACED);
        }
    }
    assert!(
        signal != libc::SIGKILL || libc::WTERMSIG(status) == signal,
        "worker {worker_pid} crashed with wait status {status}"
    );
}

/// Tests one new host file with `step_count` random kills or stops, and adds those to
/// `signal_counts`. Returns the number of calls that the workers made.
fn run_round(rng: &mut Rng, step_count: usize, signal_counts: &mut SignalCounts) -> u64 {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = &directory.path().join("limits");
    // SAFETY: the mapping is new, zeroed, and never unmapped.
    let counters: &SharedCounters = unsafe {
        &*libc::mmap(
            std::ptr::null_mut(),
            size_of::<SharedCounters>(),
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
            -1,
            0,
        )
        .cast()
    };
    // SAFETY: this process has one thread.
    let start_worker = |rng: Rng| match unsafe { libc::fork() } {
        0 => run_worker(path, counters, rng),
        worker_pid => worker_pid,
    };
    let mut workers = [(); WORKER_COUNT].map(|()| start_worker(rng.fork()));
    for step in 0..step_count {
        // The delay starts short, so that the first signals arrive while the file is being created.
        std::thread::sleep(Duration::from_micros(
            rng.u64(..100 + 40 * step.min(100) as u64),
        ));
        let target_index = rng.usize(..WORKER_COUNT);
        if rng.bool() {
            send_signal(workers[target_index], libc::SIGKILL);
            workers[target_index] = start_worker(rng.fork());
            signal_counts.kill_count += 1;
            continue;
        }
        let mut other_workers = workers;
        other_workers.rotate_left(target_index);
        let stopped_workers = &other_workers[1..];
        for &worker_pid in stopped_workers {
            send_signal(worker_pid, libc::SIGSTOP);
        }
        let initial_call_count = counters.call_count.load(Relaxed);
        let stopped_at = Instant::now();
        while counters.call_count.load(Relaxed) < initial_call_count + 1000 {
            assert!(
                stopped_at.elapsed() < Duration::from_secs(5),
                "the stopped workers blocked the running worker for 5 s"
            );
            std::thread::sleep(Duration::from_micros(100));
        }
        for &worker_pid in stopped_workers {
            send_signal(worker_pid, libc::SIGCONT);
        }
        signal_counts.stop_count += stopped_workers.len() as u64;
    }
    for worker_pid in workers {
        send_signal(worker_pid, libc::SIGKILL);
    }

    let (registry, limits) = open_registry(path, false);
    for ((limit, rule), keys) in limits.iter().zip(AUDITED_RULES).zip(&counters.admitted) {
        for (key, counts) in (0_u64..).zip(keys) {
            let [confirmed, attempted] = counts.each_ref().map(|count| count.load(Relaxed));
            let recorded_usage = QUOTA - limit.plan("pro").peek_n(key, 0).remaining();
            assert!(
                (confirmed..=attempted).contains(&recorded_usage),
                "{rule}: key {key} has usage {recorded_usage}, expected {confirmed} to {attempted}"
            );
        }
    }
    std::thread::sleep(Duration::from_millis(2200));
    let concurrency_limit = &limits[limits.len() - 1];
    assert!(
        (0..400_u64).all(|key| concurrency_limit.peek(key).is_allowed()),
        "a dead worker's permits did not expire"
    );
    let fullness = registry.get_host_key_fullness().unwrap();
    assert!(fullness < 0.03, "{fullness} of the file is still in use");
    counters.call_count.load(Relaxed)
}

pub fn run(duration: Duration) {
    let rng = &mut Rng::new();
    let start = Instant::now();
    println!("kills: seed {}", rng.get_seed());
    let mut file_count = 0;
    let mut call_count = 0;
    let mut signal_counts = SignalCounts::default();
    while start.elapsed() < duration {
        call_count += run_round(rng, [20, 2000][file_count % 2], &mut signal_counts);
        file_count += 1;
    }
    let SignalCounts {
        kill_count,
        stop_count,
    } = signal_counts;
    println!(
        "kills: {file_count} files, {call_count} calls, {kill_count} kills and {stop_count} stops; \
         every count was correct"
    );
}
