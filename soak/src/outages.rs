//! Several processes share a limit while Redis is killed, suspended, restarted and delayed at
//! random. Half of the processes are forked workers, which are idle until the first outage. More
//! nodes start during some outages.

use std::collections::HashMap;
use std::net::TcpListener;
use std::process::{Child, Command, Output, Stdio};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, Instant, SystemTime};

use limitry::{Operation, SharedLimiter, Source, Store, StoreSettings};

use crate::delay_proxy::DelayProxy;

const NODE_COUNT: u64 = 4;
const LATE_NODE_COUNT: usize = 6;
const LIMIT: u64 = 120;
const WINDOW_SECONDS: u64 = 2;
const KEY_COUNT: u64 = 3;
const PEEK: Operation = Operation::Peek(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// Returns the index of the current window, or `None` within 5 ms of a boundary, where clocks may
/// disagree.
fn get_window_index() -> Option<u64> {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .expect("the system time is before 1970");
    let [early, late] =
        [now - 5 * MILLISECOND, now + 5 * MILLISECOND].map(|time| time.as_secs() / WINDOW_SECONDS);
    (early == late).then_some(early)
}

fn connect(url: &str) -> (Store, SharedLimiter) {
    let store = Store::new(url).expect("cannot create the store");
    let rule = format!("fixed-window {LIMIT}/{WINDOW_SECONDS}s")
        .parse()
        .expect("the rule is invalid");
    let limiter = SharedLimiter::new(&store, "limit", &[rule]).expect("cannot create the limiter");
    (store, limiter)
}

/// Runs two nodes against the Redis at `url` for `duration`: this process, and a worker that it
/// forks.
pub fn run_node(url: &str, duration: Duration) {
    let (store, limiter) = connect(url);
    // SAFETY: the only other threads are the store's, and a store may be used after a fork.
    if unsafe { libc::fork() } == 0 {
        sleep(Duration::from_secs(3));
        return make_calls(&limiter, duration.saturating_sub(Duration::from_secs(3)));
    }
    while u64::from(store.health().nodes) < NODE_COUNT {
        sleep(MILLISECOND);
    }
    make_calls(&limiter, duration);
}

/// Runs a node that starts and exits while the Redis at `url` is down.
pub fn run_late_node(url: &str, duration: Duration) {
    make_calls(&connect(url).1, duration);
}

/// Calls `limiter` from several threads for `duration`. Prints a line for each admission, for each
/// thread's maximum latency, and for the maximum wake-up delay. `collect_results` parses these
/// lines.
fn make_calls(limiter: &SharedLimiter, duration: Duration) {
    let start = Instant::now();
    let repeat_operation = |operation: Operation| {
        let mut max_latency = Duration::ZERO;
        while start.elapsed() < duration {
            let key = fastrand::u64(..KEY_COUNT);
            let start_window = get_window_index();
            let call_start = Instant::now();
            let decision = limiter.start(key, operation).finish();
            max_latency = max_latency.max(call_start.elapsed());
            if let Some(window) = start_window
                && operation != PEEK
                && decision.is_allowed()
                && get_window_index() == start_window
            {
                println!(
                    "admitted {} {}",
                    window * KEY_COUNT + key,
                    u8::from(decision.source() == Source::Fallback)
                );
            }
            sleep(MILLISECOND * fastrand::u32(1..20));
        }
        println!("latency {}", max_latency.as_micros());
    };
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| repeat_operation(Operation::Check(1)));
        }
        // A peek never uses a cached denial, so these calls reach Redis even while checks are
        // denied.
        scope.spawn(|| repeat_operation(PEEK));
        // Measure how late the OS wakes a thread that only sleeps.
        let mut max_wake_delay = Duration::ZERO;
        while start.elapsed() < duration {
            let sleep_start = Instant::now();
            sleep(MILLISECOND);
            max_wake_delay = max_wake_delay.max(sleep_start.elapsed() - MILLISECOND);
        }
        println!("wake-delay {}", max_wake_delay.as_micros());
    });
}

struct Server(Child);

impl Server {
    /// Starts Redis on `port`, with an append-only file in `directory` so that usage survives a
    /// restart.
    fn start(port: u16, directory: &std::path::Path) -> Self {
        let mut command = Command::new("redis-server");
        command.args([
            "--port",
            &port.to_string(),
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--appendonly",
            "yes",
            "--appendfsync",
            "no",
        ]);
        Self(
            command
                .current_dir(directory)
                .stdout(Stdio::null())
                .spawn()
                .expect("cannot start redis-server"),
        )
    }

    fn send_signal(&self, signal: libc::c_int) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::kill(self.0.id().cast_signed(), signal) };
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs this program as `role` in a child process. The returned thread collects its output.
fn start_node(role: &str, url: &str, duration: Duration) -> JoinHandle<Output> {
    let mut command = Command::new(std::env::current_exe().expect("cannot find this executable"));
    command
        .args([role, &duration.as_secs().to_string(), url])
        .stderr(Stdio::inherit());
    thread::spawn(move || command.output().expect("cannot start a node"))
}

/// The number of admissions for one key in one window, by the source of the decision.
#[derive(Default)]
struct Admissions {
    redis_count: u64,
    fallback_count: u64,
}

/// The combined output of several nodes.
#[derive(Default)]
struct NodeResults {
    /// Indexed by `window * KEY_COUNT + key`.
    admissions: HashMap<u64, Admissions>,
    max_latency: Option<Duration>,
    max_wake_delay: Option<Duration>,
}

/// Waits for `nodes` to exit, and parses the lines that `make_calls` printed.
fn collect_results(nodes: Vec<JoinHandle<Output>>) -> NodeResults {
    let mut results = NodeResults::default();
    for node in nodes {
        let output = node.join().expect("cannot collect a node's output");
        assert!(output.status.success(), "a node failed: {}", output.status);
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            let fields: Vec<&str> = line.split(' ').collect();
            let number: u64 = fields[1]
                .parse()
                .expect("a node's output has an invalid number");
            let time = Some(Duration::from_micros(number));
            match fields[..] {
                ["admitted", _, "0"] => {
                    results.admissions.entry(number).or_default().redis_count += 1
                }
                ["admitted", _, "1"] => {
                    results.admissions.entry(number).or_default().fallback_count += 1
                }
                ["latency", _] => results.max_latency = results.max_latency.max(time),
                ["wake-delay", _] => results.max_wake_delay = results.max_wake_delay.max(time),
                _ => panic!("unexpected line from a node: {line:?}"),
            }
        }
    }
    results
}

pub fn run(duration: Duration) {
    let port = TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| listener.local_addr())
        .expect("cannot find a free port")
        .port();
    let directory = tempfile::tempdir().expect("cannot create a temporary directory");
    let mut server = Server::start(port, directory.path());
    let proxy = DelayProxy::new(port, Duration::ZERO);
    let nodes: Vec<_> = (0..NODE_COUNT / 2)
        .map(|_| start_node("node", &proxy.url, duration))
        .collect();
    let mut fault_count = 0;
    let mut late_node_max_admitted = 0;
    let sleep_random_duration =
        || sleep(MILLISECOND * fastrand::u32(10..[200, 3000][fastrand::usize(..2)]));
    sleep(Duration::from_secs(2));
    while !nodes.iter().all(|node| node.is_finished()) {
        let starts_late_nodes = fault_count % 8 == 0;
        let (should_suspend, should_kill) =
            [(true, false), (false, true), (true, true)][fastrand::usize(..3)];
        if should_suspend {
            server.send_signal(libc::SIGSTOP);
            sleep_random_duration();
        }
        if should_kill || starts_late_nodes {
            drop(server);
            if starts_late_nodes {
                let late_nodes = [(); LATE_NODE_COUNT]
                    .map(|()| start_node("late-node", &proxy.url, Duration::from_secs(2)));
                for late_node in late_nodes {
                    for admissions in collect_results(vec![late_node]).admissions.values() {
                        late_node_max_admitted =
                            late_node_max_admitted.max(admissions.fallback_count);
                    }
                }
            }
            sleep_random_duration();
            server = Server::start(port, directory.path());
        }
        server.send_signal(libc::SIGCONT);
        // The longest delay exceeds the store's deadline.
        proxy.set(MILLISECOND * [0, 0, 1, 20, 40, 60][fastrand::usize(..6)]);
        fault_count += 1;
        sleep_random_duration();
        sleep_random_duration();
    }

    let results = collect_results(nodes);
    let find_max = |get_count: fn(&Admissions) -> u64| {
        results
            .admissions
            .values()
            .map(get_count)
            .max()
            .expect("no call was admitted")
    };
    let max_redis_count = find_max(|admissions| admissions.redis_count);
    let max_fallback_count = find_max(|admissions| admissions.fallback_count);
    let max_total_count = find_max(|admissions| admissions.redis_count + admissions.fallback_count);
    let max_latency = results.max_latency.expect("no node reported its latency");
    let max_wake_delay = results
        .max_wake_delay
        .expect("no node reported its wake-up delay");
    println!(
        "outages: {fault_count} faults; maximum admissions in a window of {LIMIT}: {max_redis_count} by \
         Redis, {max_fallback_count} by the fallback, {max_total_count} in total"
    );
    println!(
        "outages: maximum latency {max_latency:.1?}, maximum wake-up delay {max_wake_delay:.1?}"
    );
    println!(
        "outages: a node that started during an outage admitted at most {late_node_max_admitted}"
    );
    assert_eq!(
        late_node_max_admitted,
        LIMIT / 10,
        "a node that starts during an outage must admit a tenth of LIMIT"
    );
    assert!(
        max_redis_count <= LIMIT && max_fallback_count <= NODE_COUNT * (LIMIT / NODE_COUNT),
        "Redis or the fallback admitted more than {LIMIT} calls in a window"
    );
    assert!(
        max_fallback_count > 0,
        "the run was too short for the fallback to admit a call"
    );
    assert!(
        max_latency <= StoreSettings::default().deadline + max_wake_delay,
        "a call took {max_latency:.1?}, which exceeds its deadline"
    );
}
