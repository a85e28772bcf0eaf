//! Measures the cost of a named limit and of the middleware, both in this process and in a server
//! under wrk.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use axum::Router;
use axum::http::{HeaderName, HeaderValue};
use axum::routing::get;
use dashmap::DashMap;
use limitry_benches::contender::Contender;
use limitry_benches::load::{self, BURST, RULE};
use limitry_benches::program::Program;
use limitry_benches::report::{find_min, print_comparison, report_max_target, report_min_target};
use limitry_benches::timing::{THREAD_COUNTS, Timer, compute_median, is_selected};
use limitry_benches::{peers, web};
use tokio::sync::Semaphore;

const WRK_ROUND_COUNT: usize = 15;
const PATHS: [&str; 4] = ["bare", "headers", "limited", "peer"];

/// Times a named limit, its plans and a calendar window on `key_count` keys. Returns the load's
/// name.
fn measure_named_limit(timer: &mut Timer, key_count: usize) -> String {
    let load = format!("named, {} text keys", load::format_count(key_count));
    if is_selected(&load) {
        let requests = &load::create_requests::<String>(key_count);
        let limit = peers::create_named_limit(RULE);
        let rules = limitry::Rule::parse_list(RULE).expect("the rule is invalid");
        let with_plans = limitry::Limit::builder("a", &rules)
            .plan("pro", &rules)
            .build()
            .expect("cannot build the limit");
        let pro = with_plans.plan("pro");
        let monthly = peers::create_named_limit("fixed-window 1G/month zone Europe/Paris");
        timer.measure(
            &load,
            &mut [
                Contender::new("Limit", requests, true, |key| limit.check(key).is_allowed()),
                Contender::new("plan", requests, true, |key| pro.check(key).is_allowed()),
                Contender::new("plan by name", requests, true, |key| {
                    with_plans
                        .plan(std::hint::black_box("pro"))
                        .check(key)
                        .is_allowed()
                }),
                Contender::new("calendar", requests, true, |key| {
                    monthly.check(key).is_allowed()
                }),
                Contender::new(
                    "KeyedLimiter",
                    requests,
                    true,
                    peers::create_limitry_check(RULE),
                ),
                Contender::new("governor", requests, true, peers::create_governor(BURST)),
            ],
        );
    }
    load
}

/// Reports the cost of sampling denied keys: a named limit's overhead on a denial, minus its
/// overhead on an admission.
fn report_denial_sampling(timer: &mut Timer) {
    const LOAD: &str = "sampled denials";
    if !is_selected(LOAD) {
        return;
    }
    const DENYING_RULE: &str = "token-bucket 1/day";
    let requests = &load::create_requests::<String>(1000);
    let [admitting, denying] = [RULE, DENYING_RULE].map(peers::create_named_limit);
    let check_named = |key: &String| denying.check(key).is_allowed();
    let check_keyed = peers::create_limitry_check(DENYING_RULE);
    // Consume each key's only token.
    for key in requests {
        check_named(key);
        check_keyed(key);
    }
    let mut contenders = [
        Contender::new("named, denied", requests, false, check_named),
        Contender::new("keyed, denied", requests, false, check_keyed),
        Contender::new("named", requests, true, |key| {
            admitting.check(key).is_allowed()
        }),
        Contender::new("keyed", requests, true, peers::create_limitry_check(RULE)),
    ];
    timer.measure_with_threads(&[1], LOAD, &mut contenders);
    let differences_ns = timer
        .get_difference_ns(LOAD, "named, denied", "keyed, denied", 1)
        .zip(timer.get_difference_ns(LOAD, "named", "keyed", 1));
    report_max_target(
        "Nanoseconds that sampling adds to a denial",
        differences_ns.map(|(denied, admitted)| denied - admitted),
        5.0,
    );
}

/// Times acquiring and releasing a permit on `key_count` keys. The peers never evict a key's
/// semaphore. Returns the load's name.
fn measure_in_flight(timer: &mut Timer, key_count: usize) -> String {
    const RULE: &str = "in-flight 5";
    let load = format!("in flight, {} text keys", load::format_count(key_count));
    if is_selected(&load) {
        let saved = load::SavedRequests::new(load::create_requests(key_count));
        let requests = &saved.requests;
        let named = peers::create_named_limit(RULE);
        let keyed = limitry::KeyedLimiter::new(RULE.parse().expect("the rule is invalid"));
        let map: DashMap<String, Arc<Semaphore>, foldhash::fast::RandomState> = DashMap::default();
        let get_semaphore = |key: &String| {
            let existing = map.get(key).map(|existing| existing.clone());
            existing.unwrap_or_else(|| {
                map.entry(key.clone())
                    .or_insert_with(|| Semaphore::new(5).into())
                    .clone()
            })
        };
        let start_go_contender = |name, implementation| {
            saved.start_contender(name, "bench-go", [implementation, "enter", RULE], key_count)
        };
        timer.measure(
            &load,
            &mut [
                Contender::new("KeyedLimiter", requests, true, |key| {
                    keyed.enter(key, 1).is_ok()
                }),
                Contender::new("Limit", requests, true, |key| named.enter(key, 1).is_ok()),
                Contender::new("tokio", requests, true, |key| {
                    get_semaphore(key).try_acquire_owned().is_ok()
                }),
                start_go_contender("Go", "limitry"),
                start_go_contender("x/sync", "semaphores"),
            ],
        );
    }
    load
}

fn measure_middleware(timer: &mut Timer, client_count: usize) -> String {
    let load = format!("middleware, {} clients", load::format_count(client_count));
    if is_selected(&load) {
        timer.measure(
            &load,
            &mut web::create_contenders(
                &web::create_client_addresses(client_count),
                client_count,
                web::Rules::Rate,
            ),
        );
    }
    load
}

/// Returns the time of Rust's middleware divided by tower-governor's, each less the floor's.
fn get_own_time_ratio(timer: &Timer, load: &str, thread_count: usize) -> Option<f64> {
    let get_own_time = |name| timer.get_difference_ns(load, name, "floor", thread_count);
    Some(get_own_time("Rust")? / get_own_time("tower-governor")?)
}

fn report_middleware_with_permit(timer: &mut Timer) {
    const CLIENT_COUNT: usize = 1000;
    const LOAD: &str = "a rate and a permit, 1k clients";
    if !is_selected(LOAD) {
        return;
    }
    let requests = web::create_client_addresses(CLIENT_COUNT);
    timer.measure(
        LOAD,
        &mut web::create_contenders(&requests, CLIENT_COUNT, web::Rules::RateAndPermit),
    );
    let loads = [LOAD.to_owned()];
    print_comparison(
        timer,
        "Middleware with a permit in Rust",
        &loads,
        "Rust",
        ["tower-governor", "floor"],
    );
    let own_time_ratio = get_own_time_ratio(timer, LOAD, 1);
    report_max_target(
        "Own time above three fixed headers, of tower-governor's, one thread",
        own_time_ratio,
        0.5,
    );
    let [httprate] = print_comparison(
        timer,
        "Middleware with a permit in Go",
        &loads,
        "Go",
        ["httprate"],
    );
    report_min_target(
        "Speed over httprate, one goroutine",
        httprate.first().copied(),
        2.5,
    );
}

/// Starts a server for `PATHS` on `runtime`, and returns its port.
fn serve_with_axum(runtime: &tokio::runtime::Runtime) -> u64 {
    let headers = [
        "x-ratelimit-limit",
        "x-ratelimit-remaining",
        "x-ratelimit-reset",
    ]
    .map(|name| {
        (
            HeaderName::from_static(name),
            HeaderValue::from_static("99999999"),
        )
    });
    let router = Router::new()
        .route("/bare", get(async || "[]"))
        .route("/headers", get(async move || (headers, "[]")))
        .route(
            "/limited",
            get(async || "[]").route_layer(web::create_limitry_layer()),
        )
        .route(
            "/peer",
            get(async || "[]").route_layer(web::create_governor_layer()),
        );
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .expect("cannot bind a loopback port");
    let port = listener
        .local_addr()
        .expect("the listener has no address")
        .port();
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    runtime.spawn(async { axum::serve(listener, service).await });
    port.into()
}

fn measure_requests_per_second(port: u64, path: &str) -> f64 {
    let url = format!("http://127.0.0.1:{port}/{path}");
    let output = Command::new("wrk")
        .args(["-t1", "-c64", "-d1s", &url])
        .output()
        .expect("cannot run wrk");
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        !report.contains("Non-2xx") && !report.contains("errors"),
        "{report}"
    );
    let rate = report
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok());
    rate.expect("wrk's report has no Requests/sec")
}

/// Reports each server's throughput on each of `PATHS`. The server has one thread, and wrk uses the
/// other core.
fn report_wrk_throughput() {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build();
    let runtime = runtime.expect("cannot create a Tokio runtime");
    let mut go = Program::start("bench-go-web", &["server"]);
    let servers = [
        ("axum", serve_with_axum(&runtime)),
        ("net/http", go.send_command("port")[0]),
    ];
    println!(
        "\n### Under wrk\n\n| Server | Bare, a second | Three fixed headers | limitry | The peer |\n|---|--:|--:|--:|--:|"
    );
    let mut losses = Vec::new();
    for (name, port) in servers {
        let rounds: Vec<_> = (0..WRK_ROUND_COUNT)
            .map(|_| PATHS.map(|path| measure_requests_per_second(port, path)))
            .collect();
        let bare = compute_median(rounds.iter().map(|rates| rates[0]).collect());
        let [headers, limitry_change, peer] = [1, 2, 3].map(|path| {
            100.0
                * compute_median(
                    rounds
                        .iter()
                        .map(|rates| rates[path] / rates[0] - 1.0)
                        .collect(),
                )
        });
        println!("| {name} | {bare:.0} | {headers:+.1}% | {limitry_change:+.1}% | {peer:+.1}% |");
        losses.push((name, headers - limitry_change));
    }
    for (name, loss) in losses {
        report_max_target(
            &format!("Points of {name}'s throughput lost beyond three headers"),
            Some(loss),
            2.0,
        );
    }
}

/// Times the Go adapter of that `kind`, whose calls go over loopback to a server in the same
/// process. Returns the load's name.
fn measure_adapter(timer: &mut Timer, kind: &str) -> String {
    let load = format!("adapter, {kind}");
    if is_selected(&load) {
        let start_go_contender =
            |name| Contender::from_program(name, "bench-go-adapters", &[kind, name]);
        timer.measure(
            &load,
            &mut [start_go_contender("limited"), start_go_contender("none")],
        );
    }
    load
}

fn main() {
    let mut timer = Timer::default();
    let named_loads = [1000, 100_000].map(|key_count| measure_named_limit(&mut timer, key_count));
    let loads = [1000, 100_000].map(|client_count| measure_middleware(&mut timer, client_count));

    let in_flight_loads = [1000, 100_000].map(|key_count| measure_in_flight(&mut timer, key_count));

    let adapters = ["grpc", "transport"].map(|kind| measure_adapter(&mut timer, kind));

    let peer_names = [
        "plan",
        "calendar",
        "plan by name",
        "KeyedLimiter",
        "governor",
    ];
    let [plan, calendar, ..] =
        print_comparison(&timer, "Named limit", &named_loads, "Limit", peer_names);
    for (name, ratios) in [("a plan", plan), ("a calendar", calendar)] {
        report_max_target(
            &format!("Time under {name}, worst cell"),
            ratios.into_iter().reduce(f64::max),
            1.15,
        );
    }
    let overheads_ns = THREAD_COUNTS.iter().filter_map(|&thread_count| {
        timer.get_difference_ns(&named_loads[0], "Limit", "KeyedLimiter", thread_count)
    });
    report_max_target(
        "Nanoseconds that the handle and its counting add, at 1k keys",
        overheads_ns.reduce(f64::max),
        5.0,
    );
    let [tokio, _] = print_comparison(
        &timer,
        "In flight in Rust",
        &in_flight_loads,
        "KeyedLimiter",
        ["tokio", "Limit"],
    );
    report_min_target(
        "Speed over a sharded map of semaphores, worst cell",
        find_min(&tokio),
        2.0,
    );
    let [sync] = print_comparison(
        &timer,
        "In flight in Go",
        &in_flight_loads,
        "Go",
        ["x/sync"],
    );
    report_min_target(
        "Speed over a sharded map of semaphores, worst cell",
        find_min(&sync),
        2.0,
    );
    print_comparison(
        &timer,
        "Middleware in Rust",
        &loads,
        "Rust",
        ["tower-governor", "floor"],
    );
    let get_cell_ratio =
        |(load, thread_count): (&String, usize)| get_own_time_ratio(&timer, load, thread_count);
    let cells = loads
        .iter()
        .flat_map(|load| THREAD_COUNTS.map(|thread_count| (load, thread_count)));
    let worst = cells.filter_map(get_cell_ratio).reduce(f64::max);
    report_max_target(
        "Own time above three fixed headers, of tower-governor's, worst cell",
        worst,
        0.5,
    );
    let [httprate] = print_comparison(&timer, "Middleware in Go", &loads, "Go", ["httprate"]);
    report_min_target("Speed over httprate, worst cell", find_min(&httprate), 2.5);
    report_middleware_with_permit(&mut timer);
    print_comparison(
        &timer,
        "The gRPC interceptor and the transport",
        &adapters,
        "limited",
        ["none"],
    );
    if is_selected("middleware under wrk") {
        report_wrk_throughput();
    }
    report_denial_sampling(&mut timer);
}
