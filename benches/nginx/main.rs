//! Compares the nginx module on a host file with nginx's own `limit_req`, under wrk.
//!
//! A limiter adds a few percent to a request's time, which is less than a virtual machine's speed
//! varies from one second to the next. So the contenders are locations of one server, which
//! alternate in many short samples, and are compared within each round. Pipelining keeps the workers
//! busy, and their CPU time leaves out any time in which wrk has their core. Since both
//! modules are loaded, every location pays for the handlers that find no limit to apply.

mod server;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use limitry_benches::report::{find_min, report_max_target, report_min_target};
use limitry_benches::timing::{compute_median, is_selected};
use server::{Server, send_signal};

const DEFAULT_ROUND_COUNT: usize = 101;
/// wrk stops at the next multiple of 100 ms after a signal.
const SAMPLE_DURATION: Duration = Duration::from_millis(60);
/// wrk exits after this time if it gets no signal.
const MAX_WRK_DURATION: Duration = Duration::from_secs(120);
/// `limit_req`'s burst. No key reaches it, so every request is admitted.
const BURST: u64 = 1_000_000;
/// The capacity of a host file whose rules file has no `max_keys`.
const DEFAULT_MAX_KEYS: u64 = 1_000_000;

/// The path of each contender. They have one length, so that their requests cost the same to parse.
const PATHS: [&str; 4] = ["/bare", "/peer", "/ours", "/head"];
const NO_LIMITER: usize = 0;
const LIMIT_REQ: usize = 1;
/// The module with no response headers, as `limit_req` has none.
const MODULE: usize = 2;
const MODULE_WITH_HEADERS: usize = 3;

struct Load {
    name: &'static str,
    key_count: u64,
    /// The key and the rate of each limit. A rate of one request a minute keeps every key in use.
    limits: &'static [(&'static str, &'static str)],
}

const BY_ADDRESS: (&str, &str) = ("$binary_remote_addr", "10000000r/s");
const BY_QUERY_STRING: (&str, &str) = ("$args", "1r/m");

const LOADS: [Load; 5] = [
    Load {
        name: "One address",
        key_count: 1,
        limits: &[BY_ADDRESS],
    },
    Load {
        name: "1k keys",
        key_count: 1000,
        limits: &[BY_QUERY_STRING],
    },
    Load {
        name: "100k keys",
        key_count: 100_000,
        limits: &[BY_QUERY_STRING],
    },
    Load {
        name: "1M keys",
        key_count: 1_000_000,
        limits: &[BY_QUERY_STRING],
    },
    Load {
        name: "Two limits, 100k keys",
        key_count: 100_000,
        limits: &[BY_QUERY_STRING, BY_ADDRESS],
    },
];

#[derive(Clone, Copy, Default)]
struct Sample {
    cpu_ns_per_request: f64,
    requests_per_second: f64,
}

type Round = [Sample; PATHS.len()];

fn start_server(load: &Load, worker_count: usize) -> Server {
    let max_keys = DEFAULT_MAX_KEYS.max(2 * load.key_count);
    let mut rules = format!("host.max_keys = {max_keys}\n");
    let [mut zones, mut peer, mut module] = [const { String::new() }; _];
    for (index, (key, rate)) in load.limits.iter().enumerate() {
        // `limit_req` admits one request more than its burst.
        let size = BURST + 1;
        rules += &format!("[limit.limit{index}]\nrules = ['token-bucket {rate} burst {size}']\n");
        zones += &format!("limit_req_zone {key} zone=limit{index}:256m rate={rate};\n");
        peer += &format!("limit_req zone=limit{index} burst={BURST} nodelay;");
        module += &format!("limitry_limit limit{index} key={key};");
    }
    let directives = [
        "",
        &peer,
        &format!("{module} limitry_headers off;"),
        &module,
    ];
    let mut locations = String::new();
    for (path, directives) in PATHS.iter().zip(directives) {
        // `return` would respond before any limiter runs.
        locations += &format!("location = {path} {{ {directives} empty_gif; }}\n");
    }
    Server::start(worker_count, &rules, &zones, &locations)
}

/// Runs wrk on `path` until `wait` returns, and returns its requests per second. `order` is
/// "sequential" or a random seed.
fn run_wrk(server: &Server, load: &Load, path: &str, order: &str, wait: impl FnOnce()) -> f64 {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/nginx/requests.lua");
    let wrk = Command::new("wrk")
        .args(["-t1", "-c16", "--timeout=1m", "-s", script])
        .arg(format!("-d{}s", MAX_WRK_DURATION.as_secs()))
        .arg(format!("http://{}{path}", server.address))
        .args(["--", &load.key_count.to_string(), order])
        .stdout(Stdio::piped())
        .spawn()
        .expect("cannot run wrk");
    // By the time that wrk has sent requests, it also has a handler for SIGINT.
    let initial_count = server.read_request_count();
    for poll_count in 1.. {
        std::thread::sleep(Duration::from_millis(5));
        if server.read_request_count() > initial_count + poll_count {
            break;
        }
        assert!(poll_count < 4000, "wrk has sent no request to {path}");
    }
    wait();
    send_signal(&wrk, libc::SIGINT);
    let output = wrk.wait_with_output().expect("cannot read wrk's report");
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        !report.contains("Non-2xx") && !report.contains("errors"),
        "{report}"
    );
    report
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok())
        .unwrap_or_else(|| panic!("wrk's report has no Requests/sec: {report}"))
}

/// Sends every key to `path`, so that no sample includes a key's insertion.
fn warm_up(server: &Server, load: &Load, path: &str) {
    // The margin covers requests that are still in the pipeline, and those that read the count.
    let target_count = server.read_request_count() + load.key_count + 20_000;
    let start = Instant::now();
    run_wrk(server, load, path, "sequential", || {
        while server.read_request_count() < target_count {
            assert!(
                start.elapsed() < MAX_WRK_DURATION,
                "the warm-up of {path} has timed out"
            );
            std::thread::sleep(SAMPLE_DURATION);
        }
    });
}

fn measure_sample(server: &Server, load: &Load, path: &str) -> Sample {
    let initial_count = server.read_request_count();
    let initial_cpu_time_ns = server.read_cpu_time_ns();
    let seed = fastrand::u32(..).to_string();
    let requests_per_second = run_wrk(server, load, path, &seed, || {
        std::thread::sleep(SAMPLE_DURATION);
    });
    // wrk's own count leaves out the requests that were in the pipeline when it stopped.
    let request_count = server.read_request_count() - initial_count;
    let cpu_time_ns = server.read_cpu_time_ns() - initial_cpu_time_ns;
    Sample {
        cpu_ns_per_request: cpu_time_ns as f64 / request_count as f64,
        requests_per_second,
    }
}

fn measure_rounds(load: &Load, worker_count: usize, round_count: usize) -> Vec<Round> {
    let server = start_server(load, worker_count);
    for contender in [LIMIT_REQ, MODULE] {
        warm_up(&server, load, PATHS[contender]);
    }
    let mut order = [NO_LIMITER, LIMIT_REQ, MODULE, MODULE_WITH_HEADERS];
    let mut rounds = vec![Round::default(); round_count];
    for round in &mut rounds {
        fastrand::shuffle(&mut order);
        for contender in order {
            round[contender] = measure_sample(&server, load, PATHS[contender]);
        }
    }
    rounds
}

/// A median over the rounds, and half the width of its 95% confidence interval.
struct Estimate {
    median: f64,
    margin: f64,
}

fn estimate_median(rounds: &[Round], get_value: impl Fn(&Round) -> f64) -> Estimate {
    let mut values: Vec<_> = rounds.iter().map(get_value).collect();
    values.sort_by(f64::total_cmp);
    // The number of values below the true median is binomial, with the deviation sqrt(count) / 2.
    let count = values.len() as f64;
    let lower_index = (count / 2.0 - 0.98 * count.sqrt()).max(0.0) as usize;
    Estimate {
        margin: (values[values.len() - 1 - lower_index] - values[lower_index]) / 2.0,
        median: compute_median(values),
    }
}

fn main() {
    let loads: Vec<_> = LOADS
        .iter()
        .filter(|load| is_selected(&format!("nginx, {}", load.name)))
        .collect();
    if loads.is_empty() {
        return;
    }
    let round_count = std::env::var("ROUNDS").map_or(DEFAULT_ROUND_COUNT, |text| {
        let count = text.parse().ok().filter(|&count| count > 0);
        count.unwrap_or_else(|| panic!("ROUNDS is {text:?}, expected a positive integer"))
    });
    println!(
        "\n### In nginx: the workers' CPU time for a request, in ns\n\n\
        | Load | Workers | No limiter | Added by `limit_req` | Added by limitry | Added by limitry with headers | `limit_req`, a second | limitry's throughput over that |\n\
        |---|--:|--:|--:|--:|--:|--:|--:|"
    );
    let mut targets = Vec::new();
    for load in loads {
        let mut added_time_ratios = Vec::new();
        let mut throughput_ratios = Vec::new();
        for worker_count in [1, 2] {
            let rounds = measure_rounds(load, worker_count, round_count);
            let bare = estimate_median(&rounds, |round| round[NO_LIMITER].cpu_ns_per_request);
            let added_times = [LIMIT_REQ, MODULE, MODULE_WITH_HEADERS].map(|contender| {
                estimate_median(&rounds, |round| {
                    round[contender].cpu_ns_per_request - round[NO_LIMITER].cpu_ns_per_request
                })
            });
            let peer_rate = estimate_median(&rounds, |round| round[LIMIT_REQ].requests_per_second);
            let throughput_ratio = estimate_median(&rounds, |round| {
                round[MODULE].requests_per_second / round[LIMIT_REQ].requests_per_second
            });
            print!("| {} | {worker_count} | {:.0} |", load.name, bare.median);
            for Estimate { median, margin } in &added_times {
                print!(" {median:.0} ± {margin:.0} |");
            }
            println!(
                " {:.0} | {:.3} ± {:.3} |",
                peer_rate.median, throughput_ratio.median, throughput_ratio.margin
            );
            let [peer, module, _] = added_times;
            // A ratio to a time that may be zero has no meaning.
            added_time_ratios
                .push((peer.median > peer.margin).then(|| module.median / peer.median));
            throughput_ratios.push(throughput_ratio.median);
        }
        targets.push((load.name, throughput_ratios, added_time_ratios));
    }
    println!();
    for (name, throughput_ratios, added_time_ratios) in targets {
        let label = format!("{name}: throughput over limit_req's, worst");
        report_min_target(&label, find_min(&throughput_ratios), 1.0);
        let label = format!("{name}: added time over limit_req's, worst");
        match added_time_ratios.into_iter().collect::<Option<Vec<_>>>() {
            Some(ratios) => report_max_target(&label, ratios.into_iter().reduce(f64::max), 0.5),
            None => println!("- {label}: UNRESOLVED, since limit_req's is within its margin"),
        }
    }
}
