//! The load shedder's goodput, latency and fairness, for each kind and size of server.

use crate::gate::create_shedder_gate;
use crate::scenarios::{self, Finding};
use crate::simulator::Scenario;

/// Runs `run` for each server, prints its findings, and fails if any misses its bound.
/// `LIMITRY_TEST_SEED` selects another seed.
fn check_each_server(run: impl Fn(Scenario<'_>) -> Vec<Finding>) {
    let seed = std::env::var("LIMITRY_TEST_SEED").map_or(0, |text| text.parse().unwrap());
    let mut failures = Vec::new();
    for scenario in scenarios::list_servers(&create_shedder_gate, seed) {
        for finding in run(scenario) {
            let Scenario { kind, scale, .. } = scenario;
            let text = format!(
                "{kind:?} at {}/s: {}: {:.4}",
                scale.capacity, finding.name, finding.value
            );
            println!("{text}");
            if !finding.is_met() {
                failures.push(text);
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_step_to_twice_the_capacity_keeps_goodput_and_latency() {
    check_each_server(scenarios::run_step);
}

#[test]
fn the_limit_does_not_drift_under_a_lasting_overload() {
    // Each run has a few hundred windows. The benchmark runs for an hour.
    check_each_server(|scenario| {
        let period = if scenario.scale.capacity > 1000.0 {
            4.0
        } else {
            20.0
        };
        scenarios::run_lasting_overload(scenario, period, 3.0 * period)
    });
}

#[test]
fn the_limit_follows_the_servers_capacity_and_latency() {
    check_each_server(scenarios::run_changes);
}

#[test]
fn heavy_tails_pauses_and_a_cold_start_shed_nothing_below_capacity() {
    check_each_server(scenarios::run_pauses);
}

#[test]
fn a_high_priority_is_served_under_an_overload() {
    check_each_server(scenarios::run_priorities);
}

#[test]
fn one_heavy_tenant_does_not_take_the_others_share() {
    check_each_server(scenarios::run_heavy_tenant);
}

#[test]
fn tenants_share_the_time_that_permits_are_held_and_not_the_calls() {
    check_each_server(scenarios::run_slow_tenant);
}
