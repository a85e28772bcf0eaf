//! Prints one table that compares each feature, in each language, with the fastest peer and with
//! the hardware's lower bound.

use std::hash::RandomState;
use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use failsafe::CircuitBreaker;
use governor::{Quota, RateLimiter};
use limitry::{Breaker, Guard, KeyedLimiter, Limiter, Operation, SharedLimiter, Store};
use limitry_benches::contender::Contender;
use limitry_benches::load::{
    self, BATCH_SIZE, BURST, LoadKey, RULE, SINGLE_LIMITER_RULE, SavedRequests, TWO_RULES,
};
use limitry_benches::report::{compute_geometric_mean, find_min, report_min_target};
use limitry_benches::scc_gcra::{ArrivalTimes, GcraLimiter, LockFree, Locked};
use limitry_benches::timing::{Timer, is_selected};
use limitry_benches::{floor, peers, web};

const NATIVE_LANGUAGES: [&str; 3] = ["Rust", "C", "C++"];
const GO_PEERS: [&str; 7] = [
    "x/time/rate",
    "sync.Map",
    "go-limiter",
    "gobreaker",
    "hystrix-go",
    "httprate",
    "redis_rate",
];
/// The peers that a user would have to write. They have their own columns, and are never "the
/// fastest peer".
const CUSTOM_RUST_PEERS: [&str; 2] = ["scc::HashMap", "scc::HashIndex"];
const CUSTOM_GO_PEERS: [&str; 2] = ["xsync", "rueidis"];
/// The target for the worst cell's speed over its fastest peer.
const MIN_CELL_RATIO: f64 = 0.9;
/// Higher targets for single cells: the row's title, the language and the minimum speed over the
/// fastest peer.
const CELL_TARGETS: [(&str, &str, f64); 8] = [
    ("Token bucket, 1k keys", "Rust", 1.6),
    ("Token bucket, 1k keys", "C", 1.6),
    ("Named limit", "Rust", 1.4),
    ("Named limit, with header values", "Rust", 1.4),
    ("Breaker", "Rust", 1.0),
    ("Breaker", "C", 1.0),
    ("Every key new", "Rust", 1.0),
    ("Full table, half in overflow buckets", "Rust", 1.0),
];
const SMALL_LIMITER_COUNT: usize = 10_000;
const UNCAPPED: usize = 1 << 30;

struct Row {
    title: &'static str,
    /// The feature argument of the programs in `benches/c` and `benches/go`.
    feature: &'static str,
    rule: &'static str,
    requests: fn() -> Vec<String>,
    thread_count: usize,
    max_keys: usize,
    /// The fraction of the requests that limitry admits.
    admitted_fraction: f64,
}

/// One language's speed over its fastest peer, in one row.
struct Cell {
    title: &'static str,
    language: &'static str,
    peer: &'static str,
    ratio: f64,
}

fn define_rows() -> Vec<Row> {
    let create_row = |title, feature| Row {
        title,
        feature,
        rule: RULE,
        requests: || load::create_requests(1000),
        thread_count: 1,
        max_keys: UNCAPPED,
        admitted_fraction: 1.0,
    };
    let create_large_row = |title, feature| Row {
        requests: || load::create_requests(1_000_000),
        ..create_row(title, feature)
    };
    vec![
        Row {
            rule: SINGLE_LIMITER_RULE,
            ..create_row("One limiter", "one")
        },
        Row {
            rule: SINGLE_LIMITER_RULE,
            thread_count: 2,
            ..create_row("One limiter, 2 threads", "one")
        },
        create_row("Token bucket, 1k keys", "keyed"),
        Row {
            rule: "leaky-bucket 1/min queue 100000000",
            ..create_row("Leaky bucket, 1k keys", "keyed")
        },
        Row {
            rule: "fixed-window 100000000/365days",
            ..create_row("Fixed window, 1k keys", "keyed")
        },
        Row {
            rule: "sliding-window 100000000/min",
            ..create_row("Sliding window, 1k keys", "keyed")
        },
        create_large_row("1M keys", "keyed"),
        Row {
            thread_count: 2,
            ..create_large_row("1M keys, 2 threads", "keyed")
        },
        create_large_row("Batches of 32, 1M keys", "batch"),
        create_row("Two rules", "two"),
        create_row("Peek", "peek"),
        create_row("Wait, with no queue", "wait"),
        create_row("Named limit", "named"),
        create_row("Named limit, with header values", "admit"),
        create_row("HTTP middleware", "middleware"),
        create_row("Breaker", "breaker"),
        create_row("Guarded call", "guard"),
        create_row("Redis, lone caller", "shared"),
        Row {
            requests: || load::create_zipf_requests(1_000_000),
            thread_count: 2,
            ..create_row("Skewed keys, 2 threads", "keyed")
        },
        create_row("Every key new", "fresh"),
        Row {
            requests: load::create_mostly_denied_requests,
            admitted_fraction: 0.1,
            ..create_row("90% denials", "keyed")
        },
        Row {
            requests: load::create_long_requests,
            ..create_row("1 KB keys", "keyed")
        },
        Row {
            requests: || load::create_requests(1 << 18),
            max_keys: 1 << 17,
            ..create_row("Full table, half in overflow buckets", "keyed")
        },
        Row {
            requests: || load::create_requests(100_000),
            max_keys: SMALL_LIMITER_COUNT,
            ..create_row("10k small limiters", "many")
        },
        Row {
            thread_count: 64,
            ..create_row("64 threads, 1k keys", "keyed")
        },
    ]
}

fn get_go_peers(feature: &str) -> &'static [&'static str] {
    match feature {
        "one" | "many" => &["x/time/rate"],
        "two" | "peek" | "wait" => &["sync.Map", "xsync"],
        // x/time/rate does not return its state with a decision.
        "admit" => &["go-limiter", "xsync"],
        "breaker" => &["gobreaker"],
        "guard" => &["hystrix-go"],
        "shared" => &["redis_rate", "rueidis"],
        _ => &["sync.Map", "go-limiter", "xsync"],
    }
}

/// Returns the peer for `row` in one kind of `scc` container, if `row` has keys in this process.
/// The three type parameters are that container for one rule, for two rules and for integer keys.
fn create_scc_peer<'a, One, Two, Integer>(
    row: &Row,
    saved: &'a SavedRequests,
) -> Option<Contender<'a>>
where
    One: ArrivalTimes<String, 1> + 'a,
    Two: ArrivalTimes<String, 2> + 'a,
    Integer: ArrivalTimes<u64, 1> + 'a,
{
    let name = One::NAME;
    let requests = &saved.requests;
    let limiter = GcraLimiter::<One, 1>::default();
    for key in saved.iter_exhausted_keys() {
        limiter.check(key, BURST.into());
    }
    let contender = match row.feature {
        "keyed" | "batch" | "wait" | "named" => {
            Contender::new(name, requests, true, move |key| limiter.check(key, 1))
        }
        "admit" => Contender::new(name, requests, true, move |key| {
            limiter.check_with_state(key)
        }),
        "peek" => {
            assert!(requests.iter().all(|key| limiter.check(key, 1)));
            Contender::new(name, requests, true, move |key| limiter.peek(key))
        }
        "two" => {
            let limiter = GcraLimiter::<Two, 2>::default();
            Contender::new(name, requests, true, move |key| limiter.check(key, 1))
        }
        "fresh" => {
            let limiter = GcraLimiter::<Integer, 1>::default();
            Contender::new(
                name,
                requests,
                true,
                with_new_keys(move |key| limiter.check(key, 1)),
            )
        }
        _ => return None,
    };
    Some(contender.with_admitted_fraction(row.admitted_fraction))
}

/// Returns the contenders for `row` that run in this process: limitry in Rust, the lower bound
/// ("floor"), and the Rust peers, with which C and C++ are compared too.
fn create_rust_contenders<'a>(
    row: &Row,
    saved: &'a SavedRequests,
    batches: &'a [&'a [String]],
) -> Vec<Contender<'a>> {
    let SavedRequests {
        requests,
        key_indexes,
        ..
    } = saved;
    let rule = row.rule.parse().expect("the rule is invalid");
    let create_keyed_limiter = || {
        let limiter = KeyedLimiter::new(rule).with_max_keys(row.max_keys);
        for key in saved.iter_exhausted_keys() {
            _ = limiter.charge(key, 2 * u64::from(BURST));
        }
        limiter
    };
    macro_rules! contender {
        ($name:expr, $call:expr) => {
            Contender::new($name, requests, true, $call)
        };
    }
    // The peers have no key limit, so they admit every request of a row that sets one.
    let admitted_fraction = if row.max_keys == UNCAPPED {
        row.admitted_fraction
    } else {
        1.0
    };
    let create_governors = || {
        let [default, with_foldhash] = [
            contender!(
                "governor",
                peers::create_exhausted_governor(saved.iter_exhausted_keys())
            ),
            contender!(
                "governor-foldhash",
                peers::create_exhausted_governor_foldhash(saved.iter_exhausted_keys())
            ),
        ];
        vec![
            default.with_admitted_fraction(admitted_fraction),
            with_foldhash.with_admitted_fraction(admitted_fraction),
        ]
    };
    let table = floor::Table::new(saved.key_count);
    let floor = match row.feature {
        "one" => Contender::new("floor", &[0; 1 << 16], true, move |&key_index| {
            table.check(key_index)
        }),
        "batch" => Contender::new("floor", key_indexes, true, move |&key_index| {
            table.update_word(key_index)
        }),
        "breaker" => contender!("floor", move |_| table.read_clock()),
        "guard" => contender!("floor", move |_| table.check(0) && table.check(0)),
        "two" => Contender::new("floor", key_indexes, true, move |&key_index| {
            table.check(key_index) && table.update_word(key_index ^ 4)
        }),
        "shared" => {
            let client = redis::Client::open(peers::get_redis_url()).expect("REDIS_URL is invalid");
            let connection = Mutex::new(client.get_connection().expect("cannot connect to Redis"));
            let ping = move |_: &()| {
                redis::cmd("PING")
                    .exec(
                        &mut *connection
                            .lock()
                            .expect("the connection's mutex is poisoned"),
                    )
                    .is_ok()
            };
            Contender::new("floor", &[(); 1000], true, ping)
        }
        _ => Contender::new("floor", key_indexes, true, move |&key_index| {
            table.check(key_index)
        }),
    };
    let run_work = || black_box(Ok::<u8, ()>(1));
    let limiter = create_keyed_limiter();
    let limit = peers::create_named_limit(row.rule);
    let (limitry, mut peers) = match row.feature {
        "one" => {
            let billion = 1_000_000_000.try_into().expect("the rate is 0");
            let limitry = Limiter::new(rule);
            let peer = RateLimiter::direct(Quota::per_second(billion));
            (
                contender!("Rust", move |_| limitry.check().is_allowed()),
                vec![contender!("governor", move |_| peer.check().is_ok())],
            )
        }
        "many" => {
            let limitry: Vec<_> = (0..SMALL_LIMITER_COUNT)
                .map(|_| Limiter::new(rule))
                .collect();
            let peer: Vec<_> = (0..SMALL_LIMITER_COUNT)
                .map(|_| RateLimiter::direct(peers::create_quota(BURST)))
                .collect();
            (
                Contender::new("Rust", key_indexes, true, move |key_index| {
                    limitry[key_index % SMALL_LIMITER_COUNT]
                        .check()
                        .is_allowed()
                }),
                vec![Contender::new(
                    "governor",
                    key_indexes,
                    true,
                    move |key_index| peer[key_index % SMALL_LIMITER_COUNT].check().is_ok(),
                )],
            )
        }
        "fresh" => (
            contender!(
                "Rust",
                with_new_keys(move |key| limiter.check(key).is_allowed())
            ),
            vec![
                contender!("governor", with_new_keys(peers::create_governor(BURST))),
                contender!(
                    "governor-foldhash",
                    with_new_keys(peers::create_governor_foldhash(BURST))
                ),
            ],
        ),
        "batch" => {
            let batch = move |keys: &&[String]| peers::check_batch(&limiter, keys);
            (
                Contender::new("Rust", batches, true, batch).with_decisions_per_call(BATCH_SIZE),
                create_governors(),
            )
        }
        "two" => {
            let [a, b] = [(); 2].map(|()| peers::create_governor_foldhash(BURST));
            (
                contender!("Rust", peers::create_limitry_check(TWO_RULES)),
                vec![contender!("governor-foldhash", move |key| a(key) && b(key))],
            )
        }
        "peek" => {
            for key in requests {
                _ = limiter.check(key);
            }
            (
                contender!("Rust", move |key| limiter.peek(key).is_allowed()),
                create_governors(),
            )
        }
        "wait" => (
            contender!("Rust", move |key| limiter
                .wait(key, 1, Duration::MAX)
                .is_allowed()),
            create_governors(),
        ),
        "named" => (
            contender!("Rust", move |key| limit.check(key).is_allowed()),
            create_governors(),
        ),
        "admit" => (
            contender!("Rust", move |key| black_box(
                limit.start(key, Operation::Admit(1)).headers()
            )
            .reset()
            .is_some()),
            vec![
                contender!(
                    "governor-state",
                    peers::create_governor_with_state::<RandomState>()
                ),
                contender!(
                    "governor-foldhash-state",
                    peers::create_governor_with_state::<foldhash::fast::RandomState>()
                ),
            ],
        ),
        "breaker" => {
            let limitry = Breaker::new(Default::default()).expect("the defaults are invalid");
            let peer = recloser::Recloser::default();
            (
                contender!("Rust", move |_| limitry
                    .enter()
                    .is_some_and(|permit| run_work().map(|_| permit.succeed()).is_ok())),
                vec![contender!("recloser", move |_| peer.call(run_work).is_ok())],
            )
        }
        "guard" => {
            let limitry = Guard::new(Default::default()).expect("the defaults are invalid");
            let peer = failsafe::Config::new().build();
            (
                contender!("Rust", move |_| limitry.call(|_| run_work()).is_ok()),
                vec![contender!("failsafe", move |_| peer.call(run_work).is_ok())],
            )
        }
        "shared" => {
            let store = Store::new(&peers::get_redis_url()).expect("cannot create the store");
            let limitry =
                SharedLimiter::new(&store, "Rust", &[rule]).expect("cannot create the limiter");
            let check = move |key: &String| limitry.check(key).source() == limitry::Source::Redis;
            (
                Contender::new("Rust", &requests[..1000], true, check),
                Vec::new(),
            )
        }
        _ => (
            contender!("Rust", move |key| limiter.check(key).is_allowed()),
            create_governors(),
        ),
    };
    peers.extend(create_scc_peer::<Locked<_, _>, Locked<_, _>, Locked<_, _>>(
        row, saved,
    ));
    peers.extend(create_scc_peer::<
        LockFree<_, _>,
        LockFree<_, _>,
        LockFree<_, _>,
    >(row, saved));
    peers.extend([limitry.with_admitted_fraction(row.admitted_fraction), floor]);
    peers
}

/// Returns a function that ignores its argument, and calls `check` with a new integer key. Only one
/// thread may call it.
fn with_new_keys(check: impl Fn(&u64) -> bool + Sync) -> impl Fn(&String) -> bool + Sync {
    let next = AtomicU64::new(0);
    move |_| {
        next.store(next.load(Relaxed) + 1, Relaxed);
        check(&u64::from_number(next.load(Relaxed) as usize))
    }
}

/// Starts the contenders for `row` that are child programs: limitry in C, C++ and Go, and the Go
/// peers.
fn start_program_contenders<'a>(row: &Row, saved: &SavedRequests) -> Vec<Contender<'a>> {
    let start_contender = |name: &'static str, program: &str, implementation: &str| {
        let contender = saved.start_contender(
            name,
            program,
            [implementation, row.feature, row.rule],
            row.max_keys,
        );
        let is_limitry = implementation == "limitry";
        let contender =
            contender.with_admitted_fraction(if is_limitry || row.max_keys == UNCAPPED {
                row.admitted_fraction
            } else {
                1.0
            });
        contender.with_decisions_per_call(if is_limitry && row.feature == "batch" {
            BATCH_SIZE
        } else {
            1
        })
    };
    let limitry = [("C", "bench-c"), ("C++", "bench-cpp"), ("Go", "bench-go")];
    let peers = get_go_peers(row.feature)
        .iter()
        .map(|&peer| start_contender(peer, "bench-go", peer));
    limitry
        .into_iter()
        .map(|(name, program)| start_contender(name, program, "limitry"))
        .chain(peers)
        .collect()
}

fn format_nanos(nanos: f64) -> String {
    if nanos < 100.0 {
        format!("{nanos:.1}")
    } else {
        format!("{nanos:.0}")
    }
}

/// Times the `contenders` of `row`, appends its ratios to `cells`, and returns its line of the
/// table.
fn measure_row(
    timer: &mut Timer,
    row: &Row,
    contenders: &mut [Contender<'_>],
    cells: &mut Vec<Cell>,
) -> String {
    let Row {
        title,
        thread_count,
        ..
    } = *row;
    timer.measure_with_threads(&[thread_count], title, contenders);
    let get_time_ns = |name: &'static str| timer.get_time_ns(title, name, thread_count);
    let find_fastest = |is_candidate: &dyn Fn(&str) -> bool| {
        let names = contenders.iter().map(|contender| contender.name);
        names.filter(|name| is_candidate(name)).min_by(|a, b| {
            get_time_ns(a)
                .partial_cmp(&get_time_ns(b))
                .expect("a time is NaN")
        })
    };
    let other_names = [
        &NATIVE_LANGUAGES[..],
        &["Go", "floor"],
        &GO_PEERS,
        &CUSTOM_RUST_PEERS,
        &CUSTOM_GO_PEERS,
    ]
    .concat();
    let go_peer = find_fastest(&|name| GO_PEERS.contains(&name)).expect("the row has no Go peer");
    let peer = find_fastest(&|name| !other_names.contains(&name)).unwrap_or(go_peer);
    let custom_go_peer = find_fastest(&|name| CUSTOM_GO_PEERS.contains(&name));
    let custom_peer = find_fastest(&|name| CUSTOM_RUST_PEERS.contains(&name)).or(custom_go_peer);
    let custom_cells = [("Rust", custom_peer), ("Go", custom_go_peer)].map(|(language, peer)| {
        let format_cell = |peer| {
            let ratio = timer.get_ratio(title, peer, language, thread_count)?;
            Some(format!(
                "{ratio:.2}x {peer} {}",
                format_nanos(get_time_ns(peer)?)
            ))
        };
        peer.and_then(format_cell).unwrap_or_else(|| "-".to_owned())
    });
    let mut measure_cell = |name: &'static str, peer: Option<&'static str>| {
        let Some((contender, mean_ns)) = contenders
            .iter_mut()
            .find(|contender| contender.name == name)
            .zip(get_time_ns(name))
        else {
            return "-".to_owned();
        };
        let times = format!(
            "{} / {}",
            format_nanos(mean_ns),
            contender.measure_tail_ns(thread_count, mean_ns)
        );
        match peer.zip(peer.and_then(|peer| timer.get_ratio(title, peer, name, thread_count))) {
            Some((peer, ratio)) => {
                cells.push(Cell {
                    title,
                    language: name,
                    peer,
                    ratio,
                });
                format!("**{ratio:.2}x** {times}")
            }
            None => format!("{name} {times}"),
        }
    };
    let native_cells = NATIVE_LANGUAGES
        .map(|name| measure_cell(name, Some(peer)))
        .join(" | ");
    let native_peer_cell = measure_cell(peer, None);
    let go_cell = measure_cell("Go", Some(go_peer));
    let go_peer_cell = measure_cell(go_peer, None);
    format!(
        "| {title} | {native_cells} | {native_peer_cell} | {go_cell} | {go_peer_cell} | {} | {} |",
        format_nanos(get_time_ns("floor").expect("the floor was not timed")),
        custom_cells.join(" | ")
    )
}

/// Prints the cells below `MIN_CELL_RATIO`, worst first, and then each target.
fn report_targets(mut cells: Vec<Cell>) {
    cells.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
    let ratios: Vec<f64> = cells.iter().map(|cell| cell.ratio).collect();
    let count_below = |limit: f64| ratios.partition_point(|&ratio| ratio < limit);
    for limit in [1.0, MIN_CELL_RATIO] {
        println!(
            "- Cells below {limit}x: {} of {}",
            count_below(limit),
            cells.len()
        );
    }
    for Cell {
        title,
        language,
        peer,
        ratio,
    } in &cells[..count_below(MIN_CELL_RATIO)]
    {
        println!("- Below {MIN_CELL_RATIO}x: {title}, from {language}, is {ratio:.2}x {peer}");
    }
    report_min_target(
        "Speed over the fastest peer, geometric mean",
        compute_geometric_mean(&ratios),
        1.8,
    );
    report_min_target(
        "Speed over the fastest peer, worst cell",
        find_min(&ratios),
        MIN_CELL_RATIO,
    );
    for (title, language, target) in CELL_TARGETS {
        assert!(
            define_rows().iter().any(|row| row.title == title),
            "no row has the title {title:?}"
        );
        if let Some(cell) = cells
            .iter()
            .find(|cell| (cell.title, cell.language) == (title, language))
        {
            report_min_target(
                &format!("{title}, from {language}, over {}", cell.peer),
                Some(cell.ratio),
                target,
            );
        }
    }
}

fn main() {
    let mut timer = Timer::default();
    let mut lines = Vec::new();
    let mut cells = Vec::new();
    for row in define_rows() {
        if !is_selected(row.title) {
            continue;
        }
        lines.push(if row.feature == "middleware" {
            let requests = web::create_client_addresses(1000);
            measure_row(
                &mut timer,
                &row,
                &mut web::create_contenders(&requests, 1000, web::Rules::Rate),
                &mut cells,
            )
        } else {
            let saved = SavedRequests::new((row.requests)());
            let batches: Vec<&[String]> = saved
                .requests
                .chunks(BATCH_SIZE)
                .filter(|batch| batch.len() == BATCH_SIZE)
                .collect();
            let mut contenders = create_rust_contenders(&row, &saved, &batches);
            contenders.extend(start_program_contenders(&row, &saved));
            measure_row(&mut timer, &row, &mut contenders, &mut cells)
        });
    }
    println!("\n### Speed over the fastest peer, then the mean and the 99.9th percentile in ns\n");
    println!(
        "| Load | Rust | C | C++ | Their peer | Go | Its peer | Floor | Rust over a custom peer | Go over a custom peer |"
    );
    println!("|---|{}\n{}\n", "--:|".repeat(9), lines.join("\n"));
    report_targets(cells);
}
