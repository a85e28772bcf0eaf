//! Runs the load shedder and its peers through the tests' scenarios.

use limitry_benches::report::{report_max_target, report_min_target};

use crate::gate::{Gate, create_shedder_gate};
use crate::peer_gates::{FixedGate, GoGate};
use crate::scenarios::{self, Finding};
use crate::simulator::Scenario;

const PEERS: [&str; 3] = ["failsafe-go", "vegas", "gradient2"];
const SEED: u64 = 1001;

/// For each server, the findings of every scenario.
type Results = Vec<Vec<Finding>>;

fn run_scenarios(scenario: Scenario<'_>) -> Vec<Finding> {
    let period = if scenario.scale.capacity > 1000.0 {
        4.0
    } else {
        20.0
    };
    [
        scenarios::run_step(scenario),
        scenarios::run_lasting_overload(scenario, period, 3.0 * period),
        scenarios::run_changes(scenario),
        scenarios::run_pauses(scenario),
        scenarios::run_priorities(scenario),
        scenarios::run_heavy_tenant(scenario),
        scenarios::run_slow_tenant(scenario),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn run_each_server(create_gate: &dyn Fn() -> Box<dyn Gate>) -> Results {
    let servers = scenarios::list_servers(create_gate, SEED);
    servers.into_iter().map(run_scenarios).collect()
}

/// Runs the scenarios under the lowest fixed limit whose goodput at 2C is within 1% of the best.
fn run_best_fixed_limit(scenario: Scenario<'_>) -> Vec<Finding> {
    let run_with_limit = |limit: u32, run: fn(Scenario<'_>) -> Vec<Finding>| {
        let create_gate = || {
            Box::new(FixedGate {
                limit,
                in_flight: 0,
            }) as Box<dyn Gate>
        };
        run(Scenario {
            create_gate: &create_gate,
            ..scenario
        })
    };
    let candidates = [1.0, 1.1, 1.25, 1.5, 2.0].map(|factor: f64| {
        let limit = (factor * scenario.scale.worker_count).round() as u32;
        (limit, run_with_limit(limit, scenarios::run_step)[0].value)
    });
    let best_goodput = candidates
        .iter()
        .map(|&(_, goodput)| goodput)
        .fold(0.0, f64::max);
    let best = candidates
        .iter()
        .find(|&&(_, goodput)| goodput >= 0.99 * best_goodput);
    run_with_limit(
        best.expect("the best candidate is within 1%").0,
        run_scenarios,
    )
}

/// Returns the worst of the servers' findings at `index`.
fn find_worst(results: &Results, index: usize) -> &Finding {
    let get_merit = |finding: &Finding| {
        if finding.is_higher_better {
            finding.value
        } else {
            -finding.value
        }
    };
    let findings = results.iter().map(|findings| &findings[index]);
    let worst = findings.min_by(|first, second| get_merit(first).total_cmp(&get_merit(second)));
    worst.expect("there is a server")
}

fn print_worst_findings(title: &str, columns: &[(&str, Results)]) {
    let names: Vec<_> = columns.iter().map(|(name, _)| *name).collect();
    println!(
        "\n### {title}\n\n| Worst of nine servers | Target | {} |",
        names.join(" | ")
    );
    println!("|---|{}", "--:|".repeat(columns.len() + 1));
    for (index, finding) in columns[0].1[0].iter().enumerate() {
        let comparison = if finding.is_higher_better {
            "≥"
        } else {
            "≤"
        };
        print!("| {} | {comparison} {} |", finding.name, finding.bound);
        for (_, results) in columns {
            let worst = find_worst(results, index);
            let mark = if worst.is_met() { "" } else { " ✗" };
            print!(" {:.4}{mark} |", worst.value);
        }
        println!();
    }
}

pub fn report_scenarios() {
    let servers = scenarios::list_servers(&create_shedder_gate, SEED);
    let mut columns = vec![("limitry", run_each_server(&create_shedder_gate))];
    for name in PEERS {
        columns.push((name, run_each_server(&|| Box::new(GoGate::start(name)))));
    }
    let fixed_results = servers.iter().copied().map(run_best_fixed_limit).collect();
    columns.push(("Best fixed limit", fixed_results));
    print_worst_findings("Load shedding in simulations", &columns);

    let names: Vec<_> = columns.iter().map(|(name, _)| *name).collect();
    println!(
        "\n### Goodput, and p99 over the unloaded, at 2C\n\n| Server | {} |",
        names.join(" | ")
    );
    println!("|---|{}", "--:|".repeat(columns.len()));
    let mut beaten_count = 0;
    for (index, server) in servers.iter().enumerate() {
        let get_pair =
            |(_, results): &(_, Results)| (results[index][0].value, results[index][1].value);
        print!("| {:?}, {}/s |", server.kind, server.scale.capacity);
        for (goodput, inflation) in columns.iter().map(get_pair) {
            print!(" {goodput:.2}, {inflation:.2}x |");
        }
        println!();
        let (own_goodput, own_inflation) = get_pair(&columns[0]);
        let mut peer_pairs = columns[1..=PEERS.len()].iter().map(get_pair);
        let is_better = |(goodput, inflation)| goodput > own_goodput && inflation < own_inflation;
        beaten_count += u32::from(peer_pairs.any(is_better));
    }
    let label = "Servers on which an adaptive peer has both more goodput and a lower p99";
    report_max_target(label, Some(beaten_count.into()), 0.0);
    let findings = columns[0].1.iter().flatten();
    let met_count = findings.clone().filter(|finding| finding.is_met()).count();
    report_min_target(
        "Figures within their bounds",
        Some(met_count as f64),
        findings.count() as f64,
    );
}

pub fn report_hour() {
    let run_hour = |scenario: Scenario<'_>| {
        let hour = 3600.0 / scenario.scale.get_time_unit();
        scenarios::run_lasting_overload(scenario, 20.0, hour)
    };
    let servers = scenarios::list_servers(&create_shedder_gate, SEED);
    let results = servers.into_iter().map(run_hour).collect();
    print_worst_findings("An hour of overload", &[("limitry", results)]);
}
