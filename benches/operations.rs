//! Times each public operation from Rust, C and Go, relative to a check in the same language on the
//! same keys.
//!
//! The filter (`ONLY` in the Makefile) is matched against `OPERATION, TABLE, LANGUAGE`, as in
//! `Charge, Limit, 1M text keys, Go`. The trials are short, so this finds the operations that need
//! a closer look. `shared.rs` times the calls to Redis.

use std::net::Ipv6Addr;
use std::process::Command;
use std::time::Duration;

use limitry_benches::load::{BATCH_SIZE, LoadKey, RULE, SINGLE_LIMITER_RULE};
use limitry_benches::runner::{KeyKind, Language, RequestFile, Runner, Scenario, Target};
use limitry_benches::timing::{compute_median, is_selected};

/// An operation is flagged if it takes longer than this many checks.
const MAX_RATIO: f64 = 3.0;
const ROUND_COUNT: usize = 5;
const TRIAL_DURATION: Duration = Duration::from_millis(8);

/// A set of keys.
#[derive(Clone, Copy)]
struct Input {
    name: &'static str,
    key_kind: KeyKind,
    key_count: usize,
    format_key: fn(usize) -> String,
}

const SMALL: Input = Input {
    name: "1k text keys",
    key_kind: KeyKind::Text,
    key_count: 1000,
    format_key: String::from_number,
};
const LARGE: Input = Input {
    name: "1M text keys",
    key_count: 1_000_000,
    ..SMALL
};
const SHORT: Input = Input {
    name: "1k keys of 2 to 4 bytes",
    format_key: |number| format!("u{number}"),
    ..SMALL
};
const LONG: Input = Input {
    name: "1k keys of 100 to 299 bytes",
    format_key: |number| format!("{:->1$}", String::from_number(number), 100 + number % 200),
    ..SMALL
};
const IPV6: Input = Input {
    name: "1k IPv6 addresses",
    key_kind: KeyKind::Ipv6Address,
    format_key: format_ipv6_address,
    ..SMALL
};
const FORWARDED: Input = Input {
    name: "1k X-Forwarded-For values with 8 proxies",
    format_key: |number| format_ipv6_address(number) + &", 10.20.30.40".repeat(8),
    ..SMALL
};

/// Returns an address whose /64 network differs from that of every other `number`.
fn format_ipv6_address(number: usize) -> String {
    let network = 0x2001_0db8_0000_0000 | number as u128;
    Ipv6Addr::from_bits(network << 64 | u128::from(u64::from_number(number))).to_string()
}

struct Row {
    name: &'static str,
    scenario: Scenario,
}

struct Table {
    title: String,
    input: Input,
    /// The check that each row is divided by.
    baseline: Scenario,
    rows: Vec<Row>,
}

impl Table {
    fn new(subject: &str, input: Input, baseline: Scenario, rows: Vec<Row>) -> Self {
        Self {
            title: format!("{subject}, {}", input.name),
            input,
            baseline,
            rows,
        }
    }
}

/// Returns a row for each pair of a row name and an `OPERATION` argument, under the configuration
/// of `template`.
fn create_rows(template: &Scenario, operations: &[(&'static str, &'static str)]) -> Vec<Row> {
    let create_row = |&(name, operation)| {
        let mut scenario = template.clone();
        scenario.operation = operation;
        Row { name, scenario }
    };
    operations.iter().map(create_row).collect()
}

/// Returns the operations that every target has, under the configuration of `check`.
fn define_common_rows(check: &Scenario) -> Vec<Row> {
    let mut rows = create_rows(
        check,
        &[
            ("Peek", "peek"),
            ("Admit", "admit"),
            ("Wait", "wait"),
            ("Take up to", "take-up-to"),
            ("Charge", "charge"),
            ("Check and refund", "check-and-refund"),
            ("Check and reset", "check-and-reset"),
            ("Reserve and cancel", "reserve-and-cancel"),
            ("Reserve and settle", "reserve-and-settle"),
            ("Check all, with a Limiter", "check-all"),
            ("Start and poll", "start-and-poll"),
        ],
    );
    let with_permits = check.clone().with_rule(format!("{RULE}; in-flight 5"));
    rows.extend(create_rows(
        &with_permits,
        &[("Enter and release", "enter-and-release")],
    ));
    let exhausted = check.clone().with_rule("token-bucket 1/day");
    rows.extend(create_rows(&exhausted, &[("A denial", "check-denied")]));
    if check.target != Target::Limiter {
        rows.extend(create_rows(check, &[("Batch, per key", "check-batch")]));
    }
    if check.target == Target::Named {
        let locked_out = exhausted.with_toml("lockout = '15min'");
        rows.extend(create_rows(
            &locked_out,
            &[("A lock-out's denial", "check-denied")],
        ));
        let with_plan = check
            .clone()
            .with_toml("plans.pro = 'token-bucket 2/min burst 200000000'");
        rows.extend(create_rows(
            &with_plan,
            &[("Plan by name and check", "plan-by-name")],
        ));
        rows.extend(create_rows(
            &with_permits,
            &[("Enter all and release", "enter-all")],
        ));
        rows.extend(create_rows(check, &[("Outgoing call", "outgoing")]));
    }
    rows
}

fn define_registry_rows(template: &Scenario) -> Vec<Row> {
    create_rows(
        template,
        &[
            ("Find a limit", "find-limit"),
            ("Metrics as text", "metrics-text"),
            ("Metrics snapshot", "metrics-snapshot"),
            ("Admin query for a key", "admin"),
            ("Reload", "reload"),
        ],
    )
}

fn define_tables() -> Vec<Table> {
    let [limiter, keyed, named] = [Target::Limiter, Target::Keyed, Target::Named]
        .map(|target| Scenario::new("check", target));
    let mut tables = Vec::new();

    // A Limiter's one allowance takes every call, so it needs a rule that refills quickly.
    let refilling = limiter.clone().with_rule(SINGLE_LIMITER_RULE);
    let mut rows = define_common_rows(&refilling);
    rows.extend(create_rows(
        &limiter,
        &[("Set rule", "set-rule"), ("Create and free", "create")],
    ));
    tables.push(Table {
        title: "Limiter".to_owned(),
        input: SMALL,
        baseline: refilling,
        rows,
    });

    let guard_rows = create_rows(
        &limiter,
        &[
            ("Breaker", "breaker"),
            ("Bulkhead", "bulkhead"),
            ("Guarded call", "guard"),
            ("Open breaker and fallback", "guard-fallback"),
            ("Submit and collect", "guard-submit"),
            ("Guard snapshot", "guard-snapshot"),
            ("Load shedder", "shedder"),
        ],
    );
    tables.push(Table::new("Guards", SMALL, keyed.clone(), guard_rows));

    for input in [SMALL, LARGE, SHORT, LONG, IPV6] {
        let mut keyed_rows = define_common_rows(&keyed);
        let mut named_rows = define_common_rows(&named);
        if [SMALL.name, LARGE.name].contains(&input.name) {
            keyed_rows.extend(create_rows(
                &keyed,
                &[
                    ("A new integer key", "check-new-key"),
                    ("Key count", "key-count"),
                    ("Set rule", "set-rule"),
                    ("Check and reset all", "check-and-reset-all"),
                ],
            ));
            let each_host = [(
                "Outgoing call, a host for each key",
                "outgoing-to-each-host",
            )];
            named_rows.extend(create_rows(&named, &each_host));
            named_rows.extend(define_registry_rows(&named));
        }
        tables.push(Table::new("KeyedLimiter", input, keyed.clone(), keyed_rows));
        tables.push(Table::new("Limit", input, named.clone(), named_rows));
    }

    let in_host_file = named.clone().with_host_file();
    let rows = define_common_rows(&in_host_file);
    tables.push(Table::new("Host file", SMALL, in_host_file, rows));

    let behind_proxies = named
        .clone()
        .with_toml("[http]\ntrusted_proxies = ['10.0.0.0/8']");
    for input in [IPV6, FORWARDED] {
        let rows = create_rows(&behind_proxies, &[("Client address", "client-address")]);
        tables.push(Table::new("Behind a proxy", input, named.clone(), rows));
    }

    let other_limits: String = (1..1000)
        .map(|number| format!("[limit.route-{number}]\nrules = '{RULE}'\n"))
        .collect();
    let rows = define_registry_rows(&named.clone().with_toml(other_limits));
    tables.push(Table::new("Registry of 1k limits", SMALL, named, rows));
    tables
}

/// A runner, and the number of its calls that take about `TRIAL_DURATION`.
struct CalibratedRunner {
    runner: Runner,
    call_count: usize,
}

impl CalibratedRunner {
    fn start(language: Language, scenario: &Scenario, requests: &RequestFile) -> Self {
        let command = Command::new(language.get_program_path());
        let mut runner = Runner::start(command, scenario, requests);
        if scenario.operation == "check-denied" {
            // Each key's first denial starts any lock-out.
            runner.run_calls(requests.request_count);
        }
        // The first call can initialize something.
        runner.run_calls(1);
        let mut call_count = 1;
        loop {
            let elapsed = runner.run_calls(call_count);
            if elapsed >= TRIAL_DURATION / 2 {
                let scaled_count = call_count as f64 * TRIAL_DURATION.div_duration_f64(elapsed);
                return Self {
                    runner,
                    call_count: scaled_count.ceil() as usize,
                };
            }
            call_count *= 2;
        }
    }

    /// Runs one trial, and returns its nanoseconds per call.
    fn time_trial(&mut self) -> f64 {
        self.runner.run_calls(self.call_count).as_secs_f64() * 1e9 / self.call_count as f64
    }
}

/// The medians over the rounds, for one operation in one language.
#[derive(Clone, Copy)]
struct Cell {
    nanoseconds: f64,
    /// The time divided by the baseline's time in the same round.
    ratio: f64,
}

/// Returns a cell for each selected row of `table`. `requests` caches the table's request file.
fn measure_column(
    table: &Table,
    language: Language,
    requests: &mut Option<RequestFile>,
) -> Vec<Option<Cell>> {
    let mut baseline = None;
    let mut cells = Vec::new();
    for Row { name, scenario } in &table.rows {
        // Go has contexts in place of queries.
        let is_missing = language == Language::Go && scenario.operation == "start-and-poll";
        if is_missing || !is_selected(&format!("{name}, {}, {}", table.title, language.get_name()))
        {
            cells.push(None);
            continue;
        }
        let Input {
            key_kind,
            key_count,
            format_key,
            ..
        } = table.input;
        let requests =
            requests.get_or_insert_with(|| RequestFile::create(key_kind, key_count, format_key));
        let baseline = baseline
            .get_or_insert_with(|| CalibratedRunner::start(language, &table.baseline, requests));
        let mut runner = CalibratedRunner::start(language, scenario, requests);
        let keys_per_call = if scenario.operation == "check-batch" {
            BATCH_SIZE
        } else {
            1
        };
        let mut times = Vec::new();
        let mut ratios = Vec::new();
        for _ in 0..ROUND_COUNT {
            let time = runner.time_trial() / keys_per_call as f64;
            times.push(time);
            ratios.push(time / baseline.time_trial());
        }
        cells.push(Some(Cell {
            nanoseconds: compute_median(times),
            ratio: compute_median(ratios),
        }));
    }
    cells
}

fn format_cell(cell: Option<Cell>) -> String {
    let Some(Cell { nanoseconds, ratio }) = cell else {
        return "-".to_owned();
    };
    let time = Duration::from_secs_f64(nanoseconds / 1e9);
    if ratio > MAX_RATIO {
        format!("**{ratio:.1}x** {time:.0?}, OVER")
    } else {
        format!("{ratio:.1}x {time:.0?}")
    }
}

fn main() {
    let mut measured_cells = Vec::new();
    for table in define_tables() {
        let mut requests = None;
        let columns = Language::ALL.map(|language| measure_column(&table, language, &mut requests));
        if requests.is_none() {
            continue;
        }
        let baseline_name = table.baseline.target.get_name();
        println!(
            "\n### {}: time over a check on a {baseline_name}\n",
            table.title
        );
        println!("| Operation | Rust | C | Go |\n|---|--:|--:|--:|");
        for (index, row) in table.rows.iter().enumerate() {
            let cells = columns.each_ref().map(|column| column[index]);
            if cells.iter().any(Option::is_some) {
                println!("| {} | {} |", row.name, cells.map(format_cell).join(" | "));
            }
        }
        measured_cells.extend(columns.into_iter().flatten().flatten());
    }
    let flagged_count = measured_cells
        .iter()
        .filter(|cell| cell.ratio > MAX_RATIO)
        .count();
    println!(
        "\n- Cells over {MAX_RATIO}x a check: {flagged_count} of {}",
        measured_cells.len()
    );
}
