//! Counts the instructions of the common calls under callgrind, and compares them with
//! `instructions.tsv`.
//!
//! The filter (`ONLY` in the Makefile) is matched against `CALL, LANGUAGE`. With `UPDATE=1` in the
//! environment, the selected counts replace those in the baseline. A count includes the loop that
//! makes the calls.
//!
//! `c/deterministic.c` keeps the programs on the fast path, and each profile is checked for that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

use limitry_benches::load::{LoadKey, RULE, TWO_RULES};
use limitry_benches::program::get_build_path;
use limitry_benches::runner::{KeyKind, Language, RequestFile, Runner, Scenario, Target};
use limitry_benches::timing::is_selected;
use tempfile::TempDir;

/// The largest change from the baseline that is not reported, in percent.
const TOLERANCE_PERCENT: f64 = 2.0;
const KEY_COUNT: usize = 1000;
/// The library uses the CPU's counter once two measurements of its rate agree. Each takes 4 ms of
/// the preloaded clock, which is 256 ms of real time at 2 GHz.
const WARM_UP_INTERVAL: Duration = Duration::from_millis(300);
const WARM_UP_TRIAL_COUNT: usize = 3;
/// Each trial makes every request once.
const COUNTED_TRIAL_COUNT: usize = 6;
/// A function that runs in more than this fraction of the calls is on their path.
const MAX_INCIDENTAL_FRACTION: f64 = 0.01;

struct Case {
    name: &'static str,
    scenario: Scenario,
}

fn define_cases() -> Vec<Case> {
    use Target::{Keyed, Limiter, Named};
    let new = Scenario::new;
    [
        ("One limiter", new("allow", Limiter)),
        ("A text key", new("allow", Keyed)),
        (
            "A sliding window",
            new("allow", Keyed).with_rule("sliding-window 100000000/h"),
        ),
        (
            "A denial",
            new("check-denied", Keyed).with_rule("token-bucket 1/day"),
        ),
        ("A peek", new("peek", Keyed)),
        ("Two rules", new("allow", Keyed).with_rule(TWO_RULES)),
        ("A named limit", new("allow", Named)),
        ("Header values", new("admit", Named)),
        (
            "A rate and a permit",
            new("enter-and-release", Named).with_rule(format!("{RULE}; in-flight 5")),
        ),
        ("Reserve and settle", new("reserve-and-settle", Named)),
        ("A new key", new("check-new-key", Keyed)),
        ("A breaker", new("breaker", Limiter)),
        ("A guarded call", new("guard", Limiter)),
        ("A host file", new("allow", Named).with_host_file()),
    ]
    .map(|(name, scenario)| Case { name, scenario })
    .into()
}

/// The totals of a callgrind profile, divided by the number of calls in it.
#[derive(Clone, Copy)]
struct Profile {
    instructions: f64,
    os_clock_reads: f64,
    cgo_calls: f64,
}

impl Profile {
    fn parse(text: &str, call_count: usize) -> Self {
        let parse_number = |fields: &str| -> f64 {
            let number = fields
                .split_whitespace()
                .next()
                .and_then(|field| field.parse().ok());
            number.unwrap_or_else(|| panic!("expected a number in the profile, found {fields:?}"))
        };
        // Each call site is a line `cfn=NAME`, and then a line `calls=COUNT POSITION`. A name can
        // end with a symbol version after `@`, or a recursion depth after `'`.
        let count_calls = |function: &str| -> f64 {
            let call_sites = text
                .split("\ncfn=")
                .filter_map(|site| site.split_once("\ncalls="));
            call_sites
                .filter(|(name, _)| name.split(['@', '\'']).next() == Some(function))
                .map(|(_, fields)| parse_number(fields))
                .sum()
        };
        let (_, totals) = text
            .rsplit_once("\ntotals:")
            .expect("the profile has no totals");
        Self {
            instructions: parse_number(totals) / call_count as f64,
            os_clock_reads: count_calls("clock_gettime") / call_count as f64,
            cgo_calls: count_calls("runtime.cgocall") / call_count as f64,
        }
    }
}

/// Returns a command that runs the program of `language` under callgrind. Callgrind writes a
/// profile to `OUTPUT_PATH.1` when the program is ready, and to the next number after each trial.
fn create_command(language: Language, output_path: &Path) -> Command {
    let function_between_trials = match language {
        Language::Rust => "limitry_benches::contender::read_command",
        Language::C => "fflush",
        Language::Go => "limitry-peers/turns.markTurnBoundary",
    };
    let mut command = Command::new("valgrind");
    command
        .args(["--quiet", "--tool=callgrind", "--compress-strings=no"])
        .arg(format!("--dump-before={function_between_trials}"))
        .arg(format!("--callgrind-out-file={}", output_path.display()))
        .arg(language.get_program_path())
        .env("LD_PRELOAD", get_build_path("bench-deterministic.so"))
        // Go's collector and scheduler run by real time, and callgrind cannot follow its preemption
        // signals.
        .envs([
            ("GOGC", "off"),
            ("GOMAXPROCS", "1"),
            ("GODEBUG", "asyncpreemptoff=1"),
        ]);
    command
}

/// Returns the profile of one call of `case`, and saves one trial's profile in `build/instructions`
/// for `callgrind_annotate`.
fn measure_case(case: &Case, language: Language, requests: &RequestFile) -> Profile {
    let directory = TempDir::new().expect("cannot create a temporary directory");
    let output_path = directory.path().join("profile");
    let mut runner = Runner::start(
        create_command(language, &output_path),
        &case.scenario,
        requests,
    );
    for _ in 0..WARM_UP_TRIAL_COUNT {
        thread::sleep(WARM_UP_INTERVAL);
        runner.run_calls(KEY_COUNT);
    }
    for _ in 0..COUNTED_TRIAL_COUNT {
        runner.run_calls(requests.request_count);
    }
    // This waits for the program to exit.
    drop(runner);

    // There is also a profile of the start, and one of the exit.
    let profile_count = fs::read_dir(&directory)
        .expect("cannot list the profiles")
        .count();
    assert_eq!(
        profile_count,
        WARM_UP_TRIAL_COUNT + COUNTED_TRIAL_COUNT + 2,
        "callgrind did not write one profile for each trial of {}",
        format_cell_name(case, language)
    );
    let mut trials = Vec::new();
    for trial_index in 0..COUNTED_TRIAL_COUNT {
        let path = output_path.with_extension((2 + WARM_UP_TRIAL_COUNT + trial_index).to_string());
        let text = fs::read_to_string(&path)
            .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
        trials.push((Profile::parse(&text, requests.request_count), text));
    }
    // Work that runs by time, such as reading the OS clock, only adds to a trial's count.
    let (mut profile, text) = trials
        .iter()
        .min_by(|(a, _), (b, _)| a.instructions.total_cmp(&b.instructions))
        .map(|(profile, text)| (*profile, text))
        .expect("COUNTED_TRIAL_COUNT is 0");
    if case.scenario.operation == "check-new-key" {
        // The table grows in only some of the trials, and that is part of the cost.
        let total: f64 = trials.iter().map(|(profile, _)| profile.instructions).sum();
        profile.instructions = total / COUNTED_TRIAL_COUNT as f64;
    }

    // A call that began before the trial has a count of 0, for which callgrind_annotate shows its
    // cost as the caller's own.
    let text = text.replace("\ncalls=0 ", "\ncalls=1 ");
    let file_name = format!("{}-{}", case.name, language.get_name()).replace(' ', "-");
    fs::create_dir_all(get_build_path("instructions"))
        .and_then(|()| {
            fs::write(
                get_build_path("instructions").join(file_name.to_lowercase()),
                text,
            )
        })
        .expect("cannot write to build/instructions");
    profile
}

fn format_cell_name(case: &Case, language: Language) -> String {
    format!("{}, {}", case.name, language.get_name())
}

/// Returns the profile of each selected cell, by name. The languages run in parallel, since a count
/// does not depend on the load.
fn measure_cells(cases: &[Case]) -> BTreeMap<String, Profile> {
    let requests = RequestFile::create(KeyKind::Text, KEY_COUNT, String::from_number);
    let measure_language = |language: Language| {
        let mut profiles = Vec::new();
        for case in cases {
            let cell_name = format_cell_name(case, language);
            if is_selected(&cell_name) {
                profiles.push((cell_name, measure_case(case, language, &requests)));
            }
        }
        profiles
    };
    thread::scope(|scope| {
        let threads = Language::ALL.map(|language| scope.spawn(move || measure_language(language)));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().expect("a measurement failed"))
            .collect()
    })
}

fn get_baseline_path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("instructions.tsv")
}

/// Returns the baseline's instructions per call, by cell name.
fn read_baseline() -> BTreeMap<String, f64> {
    let text = fs::read_to_string(get_baseline_path()).expect("cannot read instructions.tsv");
    let parse_line = |line: &str| {
        let (cell_name, count) = line.split_once('\t')?;
        Some((cell_name.to_owned(), count.trim().parse().ok()?))
    };
    let parse_or_panic = |line| {
        parse_line(line)
            .unwrap_or_else(|| panic!("instructions.tsv: expected NAME<tab>COUNT, found {line:?}"))
    };
    text.lines()
        .filter(|line| !line.trim().is_empty())
        .map(parse_or_panic)
        .collect()
}

/// Writes each cell's count from `profiles`, or from `baseline` if it was not measured.
fn write_baseline(
    cases: &[Case],
    profiles: &BTreeMap<String, Profile>,
    baseline: &BTreeMap<String, f64>,
) {
    let mut text = String::new();
    for case in cases {
        for cell_name in Language::ALL.map(|language| format_cell_name(case, language)) {
            let measured = profiles
                .get(&cell_name)
                .map(|profile| &profile.instructions);
            if let Some(count) = measured.or(baseline.get(&cell_name)) {
                text += &format!("{cell_name}\t{count:.1}\n");
            }
        }
    }
    fs::write(get_baseline_path(), text).expect("cannot write instructions.tsv");
}

fn compute_change_percent(count: f64, baseline_count: f64) -> f64 {
    100.0 * (count / baseline_count - 1.0)
}

fn print_table(
    cases: &[Case],
    profiles: &BTreeMap<String, Profile>,
    baseline: &BTreeMap<String, f64>,
) {
    println!("\n### Instructions per call, and the change from the baseline\n");
    println!("| Call | Rust | C | Go |\n|---|--:|--:|--:|");
    for case in cases {
        let cells = Language::ALL.map(|language| {
            let cell_name = format_cell_name(case, language);
            let profile = profiles.get(&cell_name)?;
            let mut cell = format!("{:.1}", profile.instructions);
            if let Some(&baseline_count) = baseline.get(&cell_name) {
                let change = compute_change_percent(profile.instructions, baseline_count);
                cell += &format!(" ({change:+.1}%)");
            }
            if profile.cgo_calls > MAX_INCIDENTAL_FRACTION {
                cell += &format!(", {:.2} cgo calls", profile.cgo_calls);
            }
            Some(cell)
        });
        if cells.iter().any(Option::is_some) {
            let cells = cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned()));
            println!("| {} | {} |", case.name, cells.join(" | "));
        }
    }
    println!();
}

/// Prints each cell that read the OS clock in place of the CPU's counter, and returns whether there
/// is none.
fn check_clock_source(profiles: &BTreeMap<String, Profile>) -> bool {
    let mut is_valid = true;
    for (cell_name, Profile { os_clock_reads, .. }) in profiles {
        if *os_clock_reads > MAX_INCIDENTAL_FRACTION {
            println!(
                "- FAILED: {cell_name} read the OS clock {os_clock_reads:.2} times per call, so it is not on the fast \
                 path. That needs x86-64 Linux with the clock source tsc"
            );
            is_valid = false;
        }
    }
    is_valid
}

/// Prints each change beyond the tolerance, and returns whether every count has a baseline and has
/// not risen beyond it.
fn compare_with_baseline(
    profiles: &BTreeMap<String, Profile>,
    baseline: &BTreeMap<String, f64>,
) -> bool {
    let mut failure_count = 0;
    for (cell_name, &Profile { instructions, .. }) in profiles {
        let Some(&baseline_count) = baseline.get(cell_name) else {
            println!("- FAILED: {cell_name} has no baseline. Record one with UPDATE=1");
            failure_count += 1;
            continue;
        };
        let change = compute_change_percent(instructions, baseline_count);
        let summary = format!("from {baseline_count:.1} to {instructions:.1} ({change:+.1}%)");
        if change > TOLERANCE_PERCENT {
            println!(
                "- FAILED: {cell_name} rose {summary}. Its profile is in build/instructions. To accept it, use UPDATE=1"
            );
            failure_count += 1;
        } else if change < -TOLERANCE_PERCENT {
            println!("- {cell_name} fell {summary}. To keep that gain, use UPDATE=1");
        }
    }
    println!(
        "- {} of {} counts are at most {TOLERANCE_PERCENT}% above the baseline",
        profiles.len() - failure_count,
        profiles.len()
    );
    failure_count == 0
}

fn main() -> ExitCode {
    let cases = define_cases();
    let baseline = read_baseline();
    let profiles = measure_cells(&cases);
    if profiles.is_empty() {
        println!("- ONLY selects no instruction count");
        return ExitCode::SUCCESS;
    }
    print_table(&cases, &profiles, &baseline);
    if !check_clock_source(&profiles) {
        return ExitCode::FAILURE;
    }
    if env::var("UPDATE").is_ok_and(|value| value == "1") {
        write_baseline(&cases, &profiles, &baseline);
        println!(
            "- Wrote {} counts to benches/instructions.tsv",
            profiles.len()
        );
        return ExitCode::SUCCESS;
    }
    if compare_with_baseline(&profiles, &baseline) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
