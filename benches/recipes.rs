//! Times the manual's recipes on a named limit from Rust, C and Go, relative to a one-rule check.
//!
//! The filter (`ONLY` in the Makefile) is matched against `LOAD, LANGUAGE, KEY_COUNT keys`. `Go,
//! 1k` selects one column of the table, and `Two rules, Go, 1k` one cell. The baseline runs in
//! every column that has a selected cell.
//!
//! `c/recipes.c` and `go/recipes` implement the same operations. `make bench` builds them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use limitry::{Limit, Registry, Rule, Verdict};
use limitry_benches::contender::Contender;
use limitry_benches::load::{self, LoadKey, RULE, SavedRequests};
use limitry_benches::report::report_max_target;
use limitry_benches::timing::{self, Timer};
use tempfile::TempDir;

const KEY_COUNTS: [usize; 2] = [1000, 1_000_000];
/// The number of keys, and of distinct rules, in the loads with custom rules.
const CUSTOMER_COUNT: usize = 100_000;
const LANGUAGES: [Language; 3] = [
    Language {
        name: "Rust",
        program: None,
    },
    Language {
        name: "C",
        program: Some("bench-c-recipes"),
    },
    Language {
        name: "Go",
        program: Some("bench-go-recipes"),
    },
];
const ROUND_COUNT: usize = 7;
const THREAD_COUNT: usize = 1;

const BASELINE_NAME: &str = "One rule";
const LIMIT_NAME: &str = "api";

// The C and Go programs define the same three constants.
const PLAN_NAMES: [&str; 2] = ["free", "pro"];
const ESTIMATED_COST: u64 = 10;
const ACTUAL_COST: u64 = 4;

struct Language {
    name: &'static str,
    /// The executable in `build/`, or `None` to run in this process.
    program: Option<&'static str>,
}

/// The calls made for each request, and their expected verdict.
#[derive(Clone, Copy, PartialEq)]
enum Operation {
    /// A check that is allowed.
    Check,
    /// A check that is denied, because the warm-up has consumed the key's allowance.
    CheckDenied,
    /// A permit that is acquired and released.
    EnterAndRelease,
    /// A reservation of `ESTIMATED_COST` that is allowed, and settled at `ACTUAL_COST`.
    ReserveAndSettle,
    /// A plan lookup by name, and a check that is allowed. A key's plan differs from that of its
    /// previous request.
    AlternatePlans,
    /// A check that is allowed, on the key in a customer's record. The next two operations read
    /// their key from such a record too.
    CheckCustomer,
    /// A check that is allowed, on a handle with the key's own rules that has been kept.
    CheckKeptRules,
    /// `with_rules` for the key's own rules, and a check that is allowed. C and Go pass text, and
    /// Rust passes parsed rules.
    CheckWithRules,
}

impl Operation {
    /// Returns the `OPERATION` argument of the C and Go programs.
    fn as_argument(self) -> &'static str {
        match self {
            Self::Check => "check",
            Self::CheckDenied => "check-denied",
            Self::EnterAndRelease => "enter-and-release",
            Self::ReserveAndSettle => "reserve-and-settle",
            Self::AlternatePlans => "alternate-plans",
            Self::CheckCustomer => "check-customer",
            Self::CheckKeptRules => "check-kept-rules",
            Self::CheckWithRules => "check-with-rules",
        }
    }
}

/// One row of the table.
struct Load {
    name: &'static str,
    /// The maximum time, as a multiple of the baseline's. `None` for the baseline.
    target_ratio: Option<f64>,
    operation: Operation,
    /// The body of the `[limit.NAME]` section of the rules file.
    limit_fields: String,
    uses_host_file: bool,
    /// Returns the custom rule of the customer with that index.
    format_custom_rule: Option<fn(usize) -> String>,
}

impl Load {
    fn new(
        name: &'static str,
        target_ratio: Option<f64>,
        operation: Operation,
        limit_fields: String,
    ) -> Self {
        Self {
            name,
            target_ratio,
            operation,
            limit_fields,
            uses_host_file: false,
            format_custom_rule: None,
        }
    }
}

/// Returns a fixed window's `offset` that puts the end of the current day at least six hours ahead,
/// so that no daily window resets during a run.
fn choose_day_offset() -> &'static str {
    let unix_time = SystemTime::UNIX_EPOCH
        .elapsed()
        .expect("the system time is after 1970");
    let utc_hour = unix_time.as_secs() / 3600 % 24;
    if utc_hour < 18 { "+00:00" } else { "+12:00" }
}

/// Returns the baseline and the other loads. Their refill rates are low enough that no key
/// becomes idle during a run.
fn define_loads() -> (Load, Vec<Load>) {
    use Operation::{AlternatePlans, Check, CheckDenied, EnterAndRelease, ReserveAndSettle};

    let offset = choose_day_offset();
    let format_daily_window = |count: &str| format!("fixed-window {count}/day offset {offset}");
    let format_plans = |first_rule: &str, second_rule: &str| {
        let [first_plan, second_plan] = PLAN_NAMES;
        format!(
            "rules = ['{first_rule}']\n\
             plans.{first_plan} = ['{first_rule}']\n\
             plans.{second_plan} = ['{second_rule}']"
        )
    };
    let one_rule = format!("rules = ['{RULE}']");
    let two_rules = format!("rules = ['{RULE}', '{}']", format_daily_window("100M"));

    let loads = vec![
        Load::new("Two rules", Some(1.5), Check, two_rules.clone()),
        Load::new(
            "A lock-out",
            Some(1.4),
            Check,
            format!("{one_rule}\nlockout = '15min'"),
        ),
        // No request has an exempt key, so each one is looked up in the list and then counted.
        Load::new(
            "An exempt list",
            Some(1.4),
            Check,
            format!("{one_rule}\nexempt = ['monitor', 'health-check', 'billing', '10.1.0.0/16']"),
        ),
        Load::new(
            "A denial by a fixed window",
            Some(1.5),
            CheckDenied,
            format!("rules = ['{}']", format_daily_window("1")),
        ),
        Load::new(
            "A denial by a sliding window",
            Some(1.5),
            CheckDenied,
            "rules = ['sliding-window 1/day']".to_owned(),
        ),
        Load::new(
            "A rate and a permit",
            Some(2.5),
            EnterAndRelease,
            format!("rules = ['{RULE}', 'in-flight 5']"),
        ),
        Load::new(
            "Reserve and settle",
            Some(3.0),
            ReserveAndSettle,
            one_rule.clone(),
        ),
        Load::new(
            "Alternating plans, token buckets",
            Some(2.0),
            AlternatePlans,
            format_plans(RULE, "token-bucket 2/min burst 200000000"),
        ),
        Load::new(
            "Alternating plans, fixed windows",
            Some(2.0),
            AlternatePlans,
            format_plans(&format_daily_window("100M"), &format_daily_window("200M")),
        ),
        Load {
            uses_host_file: true,
            ..Load::new("A host file, two rules", Some(3.0), Check, two_rules)
        },
    ];
    (Load::new(BASELINE_NAME, None, Check, one_rule), loads)
}

/// Returns the baseline and the other loads of the table with a rule for each customer.
fn define_custom_rule_loads() -> (Load, Vec<Load>) {
    use Operation::{CheckCustomer, CheckKeptRules, CheckWithRules};

    let format_window = |index| format!("fixed-window {}/year", 100_000_000 + index);
    let format_billing_month = |index| {
        format!(
            "fixed-window {}/month anchor 2026-08-{:02}",
            100_000_000 + index,
            index % 31 + 1
        )
    };
    let format_bucket = |index| format!("token-bucket {}/365days burst 100000000", 500_000 + index);
    let create = |name, operation, format_custom_rule: fn(usize) -> String| {
        let target_ratio = if operation == CheckKeptRules {
            1.3
        } else {
            2.0
        };
        Load {
            format_custom_rule: Some(format_custom_rule),
            ..Load::new(name, Some(target_ratio), operation, "rules = []".into())
        }
    };
    let baseline = Load {
        format_custom_rule: Some(format_window),
        ..Load::new(
            BASELINE_NAME,
            None,
            CheckCustomer,
            format!("rules = ['{RULE}']"),
        )
    };
    let loads = vec![
        create("A kept handle, windows", CheckKeptRules, format_window),
        create(
            "A kept handle, 31 billing days",
            CheckKeptRules,
            format_billing_month,
        ),
        create(
            "A kept handle, token buckets",
            CheckKeptRules,
            format_bucket,
        ),
        create(
            "Rules with each request, windows",
            CheckWithRules,
            format_window,
        ),
        create(
            "Rules with each request, 31 billing days",
            CheckWithRules,
            format_billing_month,
        ),
        create(
            "Rules with each request, token buckets",
            CheckWithRules,
            format_bucket,
        ),
    ];
    (baseline, loads)
}

/// A load's rules file and host file, which are deleted on drop.
///
/// For custom rules, the C and Go programs also read the rules file's path with `.customers`
/// appended. That has a line with each customer's key, a space and its rule, and then one with each request's customer
/// index.
struct Fixture {
    rules_path: PathBuf,
    /// Each customer's rule.
    custom_rules: Vec<String>,
    _directories: Vec<TempDir>,
}

impl Fixture {
    fn create(load: &Load, requests: &Requests) -> Self {
        let key_count = requests.key_count;
        let rules_directory = TempDir::new().expect("cannot create a temporary directory");
        let rules_path = rules_directory.path().join("rules.toml");
        let mut directories = vec![rules_directory];
        let mut rules_text = format!("[limit.{LIMIT_NAME}]\n{}\n", load.limit_fields);
        if load.uses_host_file {
            let host_directory =
                TempDir::new_in("/dev/shm").expect("cannot create a directory in /dev/shm");
            let host_path = host_directory.path().join("limits");
            // A key takes one slot for each of the two rules, so this leaves the file at most half
            // full.
            let max_keys = (4 * key_count).max(1_000_000);
            rules_text += &format!(
                "[host]\npath = '{}'\nmax_keys = {max_keys}\n",
                host_path.display()
            );
            directories.push(host_directory);
        }
        std::fs::write(&rules_path, rules_text).expect("cannot write the rules file");
        let mut custom_rules = Vec::new();
        if let Some(format_rule) = load.format_custom_rule {
            custom_rules.extend((0..key_count).map(format_rule));
            let format_customer = |(index, rule)| format!("{} {rule}", String::from_number(index));
            let customers = custom_rules.iter().enumerate().map(format_customer);
            let indexes = requests
                .assign_customers()
                .into_iter()
                .map(|index| index.to_string());
            let lines: Vec<_> = customers.chain(indexes).collect();
            std::fs::write(
                rules_path.with_added_extension("customers"),
                lines.join("\n") + "\n",
            )
            .expect("cannot write the customers file");
        }
        Self {
            rules_path,
            custom_rules,
            _directories: directories,
        }
    }
}

/// The request sequences for one key count, which every language repeats cyclically.
struct Requests {
    key_count: usize,
    /// For every operation but `AlternatePlans`: the sequence that the other benchmarks use.
    shuffled: SavedRequests,
    /// For `AlternatePlans`: an even number of permutations of the keys. Consecutive permutations
    /// use different plans.
    permutations: SavedRequests,
}

impl Requests {
    fn generate(key_count: usize) -> Self {
        let shuffled = load::create_requests::<String>(key_count);
        let permutation_count = shuffled.len().div_ceil(key_count).next_multiple_of(2);
        let mut rng = fastrand::Rng::with_seed(7);
        let mut key_numbers: Vec<usize> = (0..key_count).collect();
        let mut permutations = Vec::with_capacity(permutation_count * key_count);
        for _ in 0..permutation_count {
            rng.shuffle(&mut key_numbers);
            permutations.extend(key_numbers.iter().copied().map(String::from_number));
        }
        Self {
            key_count,
            shuffled: SavedRequests::new(shuffled),
            permutations: SavedRequests::new(permutations),
        }
    }

    fn get_sequence(&self, operation: Operation) -> &SavedRequests {
        if operation == Operation::AlternatePlans {
            &self.permutations
        } else {
            &self.shuffled
        }
    }

    /// Returns the customer index of each request in `shuffled`.
    fn assign_customers(&self) -> Vec<usize> {
        let indexes: HashMap<_, _> = (0..self.key_count)
            .map(|index| (String::from_number(index), index))
            .collect();
        self.shuffled
            .requests
            .iter()
            .map(|key| indexes[key])
            .collect()
    }

    /// Returns the key and the plan name of each request in `permutations`.
    fn assign_plans(&self) -> Vec<(&str, &'static str)> {
        let keys = self.permutations.requests.iter().enumerate();
        keys.map(|(index, key)| (key.as_str(), PLAN_NAMES[index / self.key_count % 2]))
            .collect()
    }
}

/// What a service keeps for each of its customers.
struct Customer {
    key: String,
    rules: [Rule; 1],
    limit: Limit,
}

/// Returns a contender that runs `load` in this process. Each of its calls returns whether the
/// verdict was the expected one.
fn create_rust_contender<'a>(
    load: &Load,
    fixture: &Fixture,
    keys: &'a [String],
    keys_with_plans: &'a [(&str, &str)],
    customer_indexes: &'a [usize],
) -> Contender<'a> {
    let registry = Registry::watch(&fixture.rules_path).expect("cannot load the rules file");
    let limit = registry
        .require_limit(LIMIT_NAME)
        .expect("the rules file lacks the limit");
    let create_customer = |(index, text): (usize, &String)| {
        let rules = [text.parse().expect("the rule is invalid")];
        Customer {
            key: String::from_number(index),
            limit: limit.with_rules(&rules).expect("the rules do not fit"),
            rules,
        }
    };
    let customers: Vec<_> = fixture
        .custom_rules
        .iter()
        .enumerate()
        .map(create_customer)
        .collect();
    match load.operation {
        Operation::CheckCustomer => {
            Contender::new(load.name, customer_indexes, true, move |&index| {
                limit.check(&customers[index].key).is_allowed()
            })
        }
        Operation::CheckKeptRules => {
            Contender::new(load.name, customer_indexes, true, move |&index| {
                let Customer { key, limit, .. } = &customers[index];
                limit.check(key).is_allowed()
            })
        }
        Operation::CheckWithRules => {
            Contender::new(load.name, customer_indexes, true, move |&index| {
                let Customer { key, rules, .. } = &customers[index];
                limit
                    .with_rules(rules)
                    .is_ok_and(|custom| custom.check(key).is_allowed())
            })
        }
        Operation::Check => Contender::new(load.name, keys, true, move |key| {
            limit.check(key).is_allowed()
        }),
        Operation::CheckDenied => Contender::new(load.name, keys, true, move |key| {
            limit.check(key).verdict() == Verdict::Deny
        }),
        // Dropping the result releases the permit.
        Operation::EnterAndRelease => Contender::new(load.name, keys, true, move |key| {
            limit.enter(key, 1).is_ok()
        }),
        Operation::ReserveAndSettle => Contender::new(load.name, keys, true, move |key| {
            let reservation = limit.reserve(key, ESTIMATED_COST, Duration::ZERO);
            let is_allowed = reservation.decision().is_allowed();
            limit.settle(reservation, ACTUAL_COST);
            is_allowed
        }),
        Operation::AlternatePlans => Contender::new(
            load.name,
            keys_with_plans,
            true,
            move |&(key, plan_name)| limit.plan(plan_name).check(key).is_allowed(),
        ),
    }
}

fn format_column_name(language: &Language, key_count: usize) -> String {
    format!("{}, {} keys", language.name, load::format_count(key_count))
}

/// Times `loads` in interleaved rounds. Panics if a timed call has an unexpected verdict.
fn measure_column(timer: &mut Timer, language: &Language, requests: &Requests, loads: &[&Load]) {
    let key_count = requests.key_count;
    let fixtures: Vec<_> = loads
        .iter()
        .map(|load| Fixture::create(load, requests))
        .collect();
    let keys_with_plans = requests.assign_plans();
    let customer_indexes = requests.assign_customers();
    let mut contenders = Vec::new();
    for (load, fixture) in loads.iter().zip(&fixtures) {
        let sequence = requests.get_sequence(load.operation);
        contenders.push(match language.program {
            Some(program) => {
                let rules_path = fixture.rules_path.to_string_lossy();
                let arguments = [load.operation.as_argument(), &rules_path, LIMIT_NAME];
                sequence.start_contender(load.name, program, arguments, key_count)
            }
            None => create_rust_contender(
                load,
                fixture,
                &sequence.requests,
                &keys_with_plans,
                &customer_indexes,
            ),
        });
    }
    timer.measure_with_threads(
        &[THREAD_COUNT],
        &format_column_name(language, key_count),
        &mut contenders,
    );
}

/// Returns the median, over the rounds, of the time of `load` divided by the baseline's time in the
/// same round.
fn get_ratio(timer: &Timer, column_name: &str, load: &Load) -> Option<f64> {
    timer.get_ratio(column_name, load.name, BASELINE_NAME, THREAD_COUNT)
}

fn format_cell(timer: &Timer, column_name: &str, load: &Load) -> String {
    let Some(nanoseconds) = timer.get_time_ns(column_name, load.name, THREAD_COUNT) else {
        return "-".to_owned();
    };
    let Some(target_ratio) = load.target_ratio else {
        return format!("{nanoseconds:.1} ns");
    };
    let ratio = get_ratio(timer, column_name, load).expect("the baseline was not measured");
    let status = if ratio <= target_ratio {
        "met"
    } else {
        "MISSED"
    };
    format!("**{ratio:.2}x** {nanoseconds:.1} ns, {status}")
}

/// Prints the table, and then each load's highest ratio. Omits the rows that were not measured.
fn print_report(timer: &Timer, column_names: &[String], baseline: &Load, loads: &[Load]) {
    println!("| Load | Target | {} |", column_names.join(" | "));
    println!("|---|--:|{}", "--:|".repeat(column_names.len()));
    for load in std::iter::once(baseline).chain(loads) {
        if column_names
            .iter()
            .all(|name| get_ratio(timer, name, load).is_none())
        {
            continue;
        }
        let target = load
            .target_ratio
            .map_or("-".to_owned(), |ratio| format!("{ratio:.1}x"));
        let cells: Vec<_> = column_names
            .iter()
            .map(|name| format_cell(timer, name, load))
            .collect();
        println!("| {} | {target} | {} |", load.name, cells.join(" | "));
    }
    println!();
    for load in loads {
        if let Some(target_ratio) = load.target_ratio {
            let ratios = column_names
                .iter()
                .filter_map(|name| get_ratio(timer, name, load));
            report_max_target(
                &format!("{}, worst cell", load.name),
                ratios.reduce(f64::max),
                target_ratio,
            );
        }
    }
}

fn main() {
    let (baseline, loads) = define_loads();
    run_table("Recipes on a named limit", &KEY_COUNTS, &baseline, &loads);
    let (baseline, loads) = define_custom_rule_loads();
    run_table(
        "A rule for each customer",
        &[CUSTOMER_COUNT],
        &baseline,
        &loads,
    );
}

/// Times the selected `loads` in each language at each of `key_counts`, and prints their table.
fn run_table(title: &str, key_counts: &[usize], baseline: &Load, loads: &[Load]) {
    let mut timer = Timer::default().with_round_count(ROUND_COUNT);
    let mut column_names = Vec::new();
    for &key_count in key_counts {
        let mut requests = None;
        for language in &LANGUAGES {
            let column_name = format_column_name(language, key_count);
            let is_selected =
                |load: &Load| timing::is_selected(&format!("{}, {column_name}", load.name));
            if !is_selected(baseline) && !loads.iter().any(is_selected) {
                continue;
            }
            let mut selected_loads = vec![baseline];
            selected_loads.extend(loads.iter().filter(|load| is_selected(load)));
            let requests = requests.get_or_insert_with(|| Requests::generate(key_count));
            measure_column(&mut timer, language, requests, &selected_loads);
            column_names.push(column_name);
        }
    }
    if !column_names.is_empty() {
        println!("\n### {title}: time over a one-rule check\n");
        print_report(&timer, &column_names, baseline, loads);
    }
}
