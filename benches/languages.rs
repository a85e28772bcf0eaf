//! Measures the time of a decision from C, C++ and Go. `make bench` builds the programs.

use limitry::Limiter;
use limitry_benches::contender::Contender;
use limitry_benches::load::{self, BATCH_SIZE, BURST, RULE, SINGLE_LIMITER_RULE, SavedRequests};
use limitry_benches::peers;
use limitry_benches::program::get_build_path;
use limitry_benches::report::{
    compute_geometric_mean, find_min, print_comparison, report_max_target, report_min_target,
};
use limitry_benches::timing::{Timer, is_selected};

const MAX_KEYS: usize = 16_000_000;
const TWO_WINDOWS: &str = "sliding-window 100000000/min; fixed-window 100000000/day";

/// Returns the load's name, the programs' feature argument and the rule for `key_count` keys. A
/// `key_count` of 0 means an unkeyed limiter.
fn describe_load(language: &str, key_count: usize) -> (String, &'static str, &'static str) {
    match key_count {
        0 => (
            format!("{language}, one limiter"),
            "one",
            SINGLE_LIMITER_RULE,
        ),
        _ => (
            format!("{language}, {} text keys", load::format_count(key_count)),
            "keyed",
            RULE,
        ),
    }
}

/// The contenders marked "whole" read the entire decision. The others read only the verdict.
const NATIVE_CONTENDERS: [&str; 4] = ["C", "C++", "C, whole", "C++, whole"];

/// Returns whether folly's program exists. `make bench` builds it only if `FOLLY` is set.
fn has_folly() -> bool {
    get_build_path("bench-folly").exists()
}

/// Returns a contender that checks a `KeyedLimiter`, or a `Limiter` if `key_count` is 0.
fn create_rust_contender<'a>(
    requests: &'a [String],
    key_count: usize,
    rule: &str,
) -> Contender<'a> {
    if key_count > 0 {
        return Contender::new("Rust", requests, true, peers::create_limitry_check(rule));
    }
    let limiter = Limiter::new(rule.parse().expect("the rule is invalid"));
    Contender::new("Rust", requests, true, move |_| {
        limiter.check().is_allowed()
    })
}

/// Times Rust, C, C++ and their peers on `key_count` keys. Returns the load's name.
fn measure_native(timer: &mut Timer, key_count: usize) -> String {
    let (load, feature, rule) = describe_load("C", key_count);
    if is_selected(&load) {
        let saved = SavedRequests::new(load::create_requests(key_count.max(1)));
        let requests = &saved.requests;
        let mut contenders = vec![create_rust_contender(requests, key_count, rule)];
        if key_count > 0 {
            let governor = peers::create_governor_foldhash(BURST);
            contenders.push(Contender::new(
                "governor-foldhash",
                requests,
                true,
                governor,
            ));
        }
        let start_contender = |name: &'static str, program| {
            let feature_prefix = if name.ends_with("whole") {
                "whole_"
            } else {
                ""
            };
            saved.start_contender(
                name,
                program,
                ["limitry", &format!("{feature_prefix}{feature}"), rule],
                MAX_KEYS,
            )
        };
        let programs = ["bench-c", "bench-cpp"].into_iter().cycle();
        contenders.extend(
            NATIVE_CONTENDERS
                .into_iter()
                .zip(programs)
                .map(|(name, program)| start_contender(name, program)),
        );
        contenders.extend(has_folly().then(|| start_contender("folly", "bench-folly")));
        timer.measure(&load, &mut contenders);
    }
    load
}

/// Times `count` unkeyed limiters from C++ and from folly. Returns the load's name.
fn measure_small_limiters(timer: &mut Timer, count: usize) -> String {
    let load = format!("C++, {} limiters", load::format_count(count));
    if is_selected(&load) && has_folly() {
        let saved = SavedRequests::new(load::create_requests(1_000_000));
        let start_contender =
            |name, program| saved.start_contender(name, program, [name, "many", RULE], count);
        timer.measure_with_threads(
            &[1],
            &load,
            &mut [
                start_contender("C++", "bench-cpp"),
                start_contender("folly", "bench-folly"),
            ],
        );
    }
    load
}

fn report_native_languages(timer: &mut Timer) {
    let [single_load, cached_load, large_load] =
        [0, 1000, 1_000_000].map(|key_count| measure_native(timer, key_count));
    let [few_limiters_load, many_limiters_load] =
        [10_000, 200_000].map(|count| measure_small_limiters(timer, count));
    print_comparison(
        timer,
        "From C and C++",
        &[single_load.clone(), cached_load.clone(), large_load.clone()],
        "Rust",
        NATIVE_CONTENDERS,
    );
    for (names, result_kind, target) in [
        (&NATIVE_CONTENDERS[..2], "the verdict", 2.0),
        (&NATIVE_CONTENDERS[2..], "the entire decision", 5.0),
    ] {
        let differences_ns = names.iter().flat_map(|name| {
            [&single_load, &cached_load].map(|load| timer.get_difference_ns(load, name, "Rust", 1))
        });
        report_max_target(
            &format!("Nanoseconds over Rust in the cache, for {result_kind}"),
            differences_ns.flatten().reduce(f64::max),
            target,
        );
    }
    let peer_names = ["folly", "governor-foldhash"];
    print_comparison(
        timer,
        "C++ and its peers",
        &[
            single_load.clone(),
            few_limiters_load.clone(),
            many_limiters_load.clone(),
            cached_load,
            large_load.clone(),
        ],
        "C++",
        peer_names,
    );
    if !has_folly() {
        println!("- folly is absent. Give `make bench` its prefix, as FOLLY");
    }
    let folly_ratios: Vec<_> = [single_load, few_limiters_load, many_limiters_load]
        .iter()
        .filter_map(|load| timer.get_ratio(load, "folly", "C++", 1))
        .collect();
    report_min_target(
        "Speed over folly::TokenBucket, worst cell",
        find_min(&folly_ratios),
        2.0,
    );
    let cells = peer_names.iter().flat_map(|peer_name| {
        ["C", "C++"]
            .map(|contender_name| timer.get_ratio(&large_load, peer_name, contender_name, 1))
    });
    report_min_target(
        "Speed over the fastest peer at 1M keys",
        cells.flatten().reduce(f64::min),
        2.0,
    );
}

/// Times the contenders in `names` on `key_count` keys. Returns the load's name.
fn measure_go(timer: &mut Timer, key_count: usize, names: &[&'static str]) -> String {
    let (load, ..) = describe_load("Go", key_count);
    measure_go_load(timer, &load, key_count, names);
    load
}

fn measure_go_load(timer: &mut Timer, load: &str, key_count: usize, names: &[&'static str]) {
    if !is_selected(load) {
        return;
    }
    let saved = SavedRequests::new(load::create_requests(key_count.max(1)));
    let (_, feature, rule) = describe_load("Go", key_count);
    let start_contender = |&name: &&'static str| {
        if name == "Rust" {
            return create_rust_contender(&saved.requests, key_count, rule);
        }
        let rule = if name == "Limit, two windows" {
            TWO_WINDOWS
        } else {
            rule
        };
        let (implementation, feature) = match name {
            "Limiter" | "KeyedLimiter" => ("limitry", feature),
            "Limiter, cgo" | "KeyedLimiter, cgo" => ("limitry", feature),
            "Limit, with headers" => ("limitry", "admit"),
            "Limit, two windows" => ("limitry", "named"),
            "batch" | "rate.Allow" | "rate.AllowN" => ("limitry", name),
            "Breaker" => ("limitry", "breaker"),
            "Do" => ("limitry", "guard"),
            "Do, inline, cancellable" => ("limitry", "cancellable guard"),
            "Do, inline" => ("limitry", "inline guard"),
            "x/time/rate.AllowN" => ("x/time/rate", "rate.AllowN"),
            peer => (peer, feature),
        };
        let program = if name.ends_with("cgo") {
            "bench-go-cgo"
        } else {
            "bench-go"
        };
        let contender =
            saved.start_contender(name, program, [implementation, feature, rule], MAX_KEYS);
        contender.with_decisions_per_call(if name == "batch" { BATCH_SIZE } else { 1 })
    };
    timer.measure(
        load,
        &mut names.iter().map(start_contender).collect::<Vec<_>>(),
    );
}

fn main() {
    let mut timer = Timer::default();
    report_native_languages(&mut timer);
    let single_load = [measure_go(
        &mut timer,
        0,
        &[
            "Rust",
            "Limiter",
            "Limiter, cgo",
            "rate.Allow",
            "x/time/rate",
            "rate.AllowN",
            "x/time/rate.AllowN",
            "empty cgo call",
        ],
    )];
    let peers = ["go-limiter", "sync.Map"];
    let keyed = [1000, 100_000, 1_000_000].map(|key_count| {
        measure_go(
            &mut timer,
            key_count,
            &[
                "Rust",
                "KeyedLimiter",
                "KeyedLimiter, cgo",
                "Limit, with headers",
                "batch",
                peers[0],
                peers[1],
            ],
        )
    });

    let two_windows = ["Go, two windows on 1k keys".to_owned()];
    let two_window_peers = [peers[0], "go-limiter, two stores"];
    let names = [
        "Limit, two windows",
        two_window_peers[0],
        two_window_peers[1],
    ];
    measure_go_load(&mut timer, &two_windows[0], 1000, &names);

    let names = [
        "Breaker",
        "gobreaker",
        "Do",
        "Do, inline",
        "Do, inline, cancellable",
        "hystrix-go",
    ];
    let guards = ["guards from Go".to_owned()];
    measure_go_load(&mut timer, &guards[0], 0, &names);

    for (contender_name, target) in [("Limiter", 4.0), ("rate.Allow", 4.0)] {
        let peer_names = ["x/time/rate", "Limiter, cgo", "empty cgo call"];
        let [ratios, ..] = print_comparison(
            &timer,
            &format!("From Go: {contender_name}"),
            &single_load,
            contender_name,
            peer_names,
        );
        report_min_target(
            "Speed over x/time/rate, one goroutine",
            ratios.first().copied(),
            target,
        );
    }
    let [allow_n] = print_comparison(
        &timer,
        "From Go: rate.AllowN",
        &single_load,
        "rate.AllowN",
        ["x/time/rate.AllowN"],
    );
    report_min_target(
        "Speed over x/time/rate's AllowN, one goroutine",
        allow_n.first().copied(),
        1.0,
    );
    for (loads, contender_name) in [(&single_load[..], "Limiter"), (&keyed[..], "KeyedLimiter")] {
        print_comparison(
            &timer,
            &format!("Go over Rust: {contender_name}"),
            loads,
            "Rust",
            [contender_name],
        );
        let extra_nanoseconds = timer.get_difference_ns(&loads[0], contender_name, "Rust", 1);
        report_max_target(
            &format!("Nanoseconds over Rust: {}", loads[0]),
            extra_nanoseconds,
            8.0,
        );
    }
    for contender_name in ["KeyedLimiter", "batch"] {
        let peer_names = [peers[0], peers[1], "KeyedLimiter, cgo"];
        let [first, second, _] = print_comparison(
            &timer,
            &format!("From Go: {contender_name}"),
            &keyed,
            contender_name,
            peer_names,
        );
        let best: Vec<f64> = first
            .iter()
            .zip(second)
            .map(|(first, second)| first.min(second))
            .collect();
        report_min_target(
            "Speed over the faster peer, geometric mean",
            compute_geometric_mean(&best),
            4.0,
        );
        report_min_target(
            "Speed over the faster peer, worst cell",
            find_min(&best),
            2.0,
        );
    }
    let [named] = print_comparison(
        &timer,
        "From Go: a named limit",
        &keyed,
        "Limit, with headers",
        [peers[0]],
    );
    report_min_target(
        "Speed over go-limiter, at 1k keys",
        named.first().copied(),
        2.0,
    );
    let title = "From Go: a named limit with two windows";
    let ratios = print_comparison(
        &timer,
        title,
        &two_windows,
        "Limit, two windows",
        two_window_peers,
    );
    for (peer, ratios) in two_window_peers.iter().zip(ratios) {
        report_min_target(
            &format!("Speed over {peer}, one goroutine"),
            ratios.first().copied(),
            3.0,
        );
    }

    let [breaker] = print_comparison(
        &timer,
        "From Go: Breaker",
        &guards,
        "Breaker",
        ["gobreaker"],
    );
    report_min_target("Speed over gobreaker, worst cell", find_min(&breaker), 2.5);
    let [guard, ..] = print_comparison(
        &timer,
        "From Go: Do",
        &guards,
        "Do",
        ["hystrix-go", "Do, inline", "Do, inline, cancellable"],
    );
    report_min_target("Speed over hystrix-go, worst cell", find_min(&guard), 3.0);
    report_max_target(
        "Nanoseconds of Do, inline",
        timer.get_time_ns(&guards[0], "Do, inline", 1),
        245.0,
    );
}
