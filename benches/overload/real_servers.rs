//! Overloads axum and net/http servers whose handlers only use the CPU, over loopback.
//!
//! The client is open-loop: requests are a Poisson process, and each has its own connection from a
//! pool. A latency counts from the time at which the request was due.

use std::hint::black_box;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use limitry::{LoadShedder, ShedderLayer};
use limitry_benches::program::Program;
use limitry_benches::report::{report_max_target, report_min_target};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::GO_PROGRAM;
use crate::simulator::generate_exponential;

/// If this variable is set, the benchmark is the axum server of the contender that it names.
pub const SERVER_VARIABLE: &str = "LIMITRY_BENCH_SERVER";
/// A handler's work, which takes about 5 ms. The Go server does the same.
const WORK_ITERATIONS: u32 = 2_500_000;
/// A client leaves after this long, so a later response is no goodput.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
const SETTLING_DURATION: Duration = Duration::from_secs(5);
const MEASURED_DURATION: Duration = Duration::from_secs(8);

fn run_work() -> &'static str {
    let mut state = black_box(1_u64);
    for _ in 0..WORK_ITERATIONS {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
    }
    black_box(state);
    ""
}

/// Serves until the end of stdin, and responds to each line there with the port.
pub fn run_axum_server(contender: &str) {
    let mut router = Router::new().route("/", get(async || run_work()));
    if contender == "limitry" {
        router = router.layer(ShedderLayer::new(LoadShedder::new()));
    }
    let runtime = tokio::runtime::Runtime::new().expect("cannot start tokio");
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"));
    let listener = listener.expect("cannot listen");
    let port = listener
        .local_addr()
        .expect("the listener has no address")
        .port();
    runtime.spawn(async { axum::serve(listener, router).await });
    println!("ready");
    for _ in std::io::stdin().lines() {
        println!("{port}");
    }
    std::process::exit(0);
}

#[derive(Clone)]
struct Client {
    port: u16,
    idle_connections: Arc<Mutex<Vec<TcpStream>>>,
}

/// The successes in each second, and their 99th percentile of latency in milliseconds.
struct Measurement {
    goodput: f64,
    p99_millis: f64,
}

impl Client {
    /// Returns whether the response is a 200. No response has a body.
    async fn send_request(&self) -> std::io::Result<bool> {
        let idle_connection = self.idle_connections.lock().expect("a task panicked").pop();
        let mut connection = match idle_connection {
            Some(connection) => connection,
            None => TcpStream::connect(("127.0.0.1", self.port)).await?,
        };
        connection
            .write_all(b"GET / HTTP/1.1\r\nHost: bench\r\n\r\n")
            .await?;
        let mut response = Vec::with_capacity(512);
        while !response.ends_with(b"\r\n\r\n") {
            if connection.read_buf(&mut response).await? == 0 {
                return Ok(false);
            }
        }
        self.idle_connections
            .lock()
            .expect("a task panicked")
            .push(connection);
        Ok(response.starts_with(b"HTTP/1.1 200"))
    }

    /// Returns the highest goodput of a few clients that each wait for their response.
    async fn measure_peak(&self) -> f64 {
        let duration = Duration::from_secs(3);
        let deadline = Instant::now() + duration;
        let client_count = 2 * std::thread::available_parallelism().map_or(1, usize::from);
        let run_client = |client: Self| async move {
            let mut success_count = 0;
            while Instant::now() < deadline {
                success_count += u32::from(client.send_request().await.unwrap_or(false));
            }
            success_count
        };
        let tasks = JoinSet::from_iter((0..client_count).map(|_| run_client(self.clone())));
        f64::from(tasks.join_all().await.into_iter().sum::<u32>()) / duration.as_secs_f64()
    }

    /// Sends `rate` requests a second, and measures those that are due after `settling_duration`.
    async fn measure_load(&self, rate: f64, settling_duration: Duration) -> Measurement {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut due_at = Instant::now();
        let measured_from = due_at + settling_duration;
        let mut tasks = JoinSet::new();
        while due_at < measured_from + MEASURED_DURATION {
            due_at += Duration::from_secs_f64(generate_exponential(&mut rng) / rate);
            sleep_until(due_at).await;
            let client = self.clone();
            tasks.spawn(async move {
                let result = timeout_at(due_at + CLIENT_TIMEOUT, client.send_request()).await;
                (matches!(result, Ok(Ok(true))) && due_at >= measured_from)
                    .then(|| due_at.elapsed())
            });
        }
        let mut latencies: Vec<_> = tasks.join_all().await.into_iter().flatten().collect();
        latencies.sort();
        let p99 = latencies.get(latencies.len() * 99 / 100);
        Measurement {
            goodput: latencies.len() as f64 / MEASURED_DURATION.as_secs_f64(),
            p99_millis: p99.map_or(f64::INFINITY, |latency| latency.as_secs_f64() * 1000.0),
        }
    }
}

fn start_server(framework: &str, contender: &str) -> (Program, Client) {
    let mut program = if framework == "axum" {
        let mut command = Command::new(std::env::current_exe().expect("the program has no path"));
        command.env(SERVER_VARIABLE, contender);
        Program::spawn(command)
    } else {
        Program::start(GO_PROGRAM, &["serve", contender])
    };
    let client = Client {
        port: program.send_command("port")[0] as u16,
        idle_connections: Arc::default(),
    };
    (program, client)
}

/// Prints a row for each of `contenders`, and returns the first one's goodput and p99 as ratios.
async fn compare_contenders(framework: &str, contenders: &[&str]) -> (f64, f64) {
    let (program, client) = start_server(framework, "none");
    let peak = client.measure_peak().await;
    let unloaded = client.measure_load(0.3 * peak, Duration::ZERO).await;
    drop(program);
    let mut ratios = Vec::new();
    for contender in contenders {
        let (_program, client) = start_server(framework, contender);
        let loaded = client.measure_load(3.0 * peak, SETTLING_DURATION).await;
        let (goodput, inflation) = (
            loaded.goodput / peak,
            loaded.p99_millis / unloaded.p99_millis,
        );
        println!(
            "| {framework} | {peak:.0} | {:.1} | {contender} | {goodput:.2} | {inflation:.1}x |",
            unloaded.p99_millis
        );
        ratios.push((goodput, inflation));
    }
    ratios[0]
}

pub fn report() {
    println!("\n### CPU-bound servers at three times their peak\n");
    println!(
        "| Server | Peak, 1/s | p99 at 0.3 of that, ms | Shedder | Goodput over the peak | p99 over the unloaded |"
    );
    println!("|---|--:|--:|---|--:|--:|");
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.expect("cannot start tokio");
    let go_contenders = [
        "limitry",
        "failsafe-go",
        "vegas",
        "gradient2",
        "go-zero",
        "fixed",
        "none",
    ];
    let results = [
        ("axum", &["limitry", "none"][..]),
        ("net/http", &go_contenders),
    ]
    .map(|(framework, contenders)| {
        (
            framework,
            runtime.block_on(compare_contenders(framework, contenders)),
        )
    });
    for (framework, (goodput, inflation)) in results {
        report_min_target(
            &format!("Goodput over the peak, {framework}"),
            Some(goodput),
            0.85,
        );
        report_max_target(
            &format!("p99 over the unloaded, {framework}"),
            Some(inflation),
            5.0,
        );
    }
}
