//! The scenarios that a load shedder is held to, and their bounds. The tests and the benchmark both
//! run them.

use limitry::Priority;

use crate::gate::{Caller, Gate};
use crate::server::SERVER_KINDS;
use crate::simulator::{Scale, Scenario, Stage};

const SCALES: [Scale; 3] = [
    Scale {
        capacity: 20.0,
        worker_count: 8.0,
    },
    Scale {
        capacity: 1000.0,
        worker_count: 20.0,
    },
    Scale {
        capacity: 20_000.0,
        worker_count: 100.0,
    },
];

/// A named figure, and its bound.
pub struct Finding {
    pub name: String,
    pub value: f64,
    pub bound: f64,
    pub is_higher_better: bool,
}

impl Finding {
    pub fn is_met(&self) -> bool {
        if self.is_higher_better {
            self.value >= self.bound
        } else {
            self.value <= self.bound
        }
    }
}

fn expect_at_least(name: &str, value: f64, bound: f64) -> Finding {
    Finding {
        name: name.into(),
        value,
        bound,
        is_higher_better: true,
    }
}

fn expect_at_most(name: &str, value: f64, bound: f64) -> Finding {
    Finding {
        is_higher_better: false,
        ..expect_at_least(name, value, bound)
    }
}

/// Returns a scenario for each kind and size of server.
pub fn list_servers(create_gate: &dyn Fn() -> Box<dyn Gate>, seed: u64) -> Vec<Scenario<'_>> {
    let create_scenario = |scale, kind| Scenario {
        create_gate,
        kind,
        scale,
        work_deviation: 0.5,
        seed,
        choose_caller: |_| (Caller::default(), 1.0),
    };
    let list_kinds = |scale| SERVER_KINDS.map(|kind| create_scenario(scale, kind));
    SCALES.into_iter().flat_map(list_kinds).collect()
}

/// 0.5C, 2C and 0.5C again, each measured from 2 s after its start. The first two findings are the
/// goodput and the latency.
pub fn run_step(scenario: Scenario<'_>) -> Vec<Finding> {
    let trace = scenario.run(&[
        Stage::new(6.0, 0.5),
        Stage::new(12.0, 2.0),
        Stage::new(4.0, 0.5),
    ]);
    let inflation = trace.get_p99_latency(8.0..18.0) / trace.get_p99_latency(2.0..6.0);
    let shed_share = trace.get_shed_share(20.0..22.0, |_| true);
    vec![
        expect_at_least("Goodput at 2C", trace.get_goodput(8.0..18.0), 0.95),
        expect_at_most("p99 at 2C, over the unloaded", inflation, 2.0),
        expect_at_most("Shed after the step back", shed_share, 0.0),
    ]
}

/// 1.2C and 3C from a cold start. Two periods of `period` are compared: one follows a first such
/// period, and the other ends at `duration`.
pub fn run_lasting_overload(scenario: Scenario<'_>, period: f64, duration: f64) -> Vec<Finding> {
    let run_load = |load| {
        let skipped = Stage {
            is_recorded: false,
            ..Stage::new(duration - 3.0 * period, load)
        };
        let trace = scenario.run(&[
            Stage::new(2.0 * period, load),
            skipped,
            Stage::new(period, load),
        ]);
        let periods = [period..2.0 * period, duration - period..duration];
        let [first_limit, last_limit] = periods.clone().map(|period| trace.get_mean_limit(period));
        let [first_goodput, last_goodput] = periods.map(|period| trace.get_goodput(period));
        let drift = (last_limit / first_limit - 1.0).abs();
        [
            expect_at_most(&format!("Drift at {load}C"), drift, 0.2),
            expect_at_least(
                &format!("Goodput at {load}C"),
                first_goodput.min(last_goodput),
                0.85,
            ),
        ]
    };
    [1.2, 3.0].into_iter().flat_map(run_load).collect()
}

/// The capacity falls to a quarter and returns, and then the latency rises five times. Each is
/// measured from 5 s after the change.
pub fn run_changes(scenario: Scenario<'_>) -> Vec<Finding> {
    let overload = Stage::new(10.0, 1.5);
    let quarter = Stage {
        workers: 0.25,
        ..overload
    };
    let slow = Stage {
        workers: 5.0,
        speed: 0.2,
        ..overload
    };
    let trace = scenario.run(&[Stage::new(5.0, 1.5), quarter, overload, slow]);
    vec![
        expect_at_least(
            "Goodput at a quarter of the capacity",
            trace.get_goodput(10.0..15.0) / 0.25,
            0.9,
        ),
        expect_at_least(
            "Goodput after its return",
            trace.get_goodput(20.0..25.0),
            0.9,
        ),
        expect_at_least(
            "Goodput at five times the latency",
            trace.get_goodput(30.0..35.0),
            0.9,
        ),
    ]
}

/// 0.6C with heavy tails from a cold start, and a pause every 5 s.
pub fn run_pauses(scenario: Scenario<'_>) -> Vec<Finding> {
    // A pause lasts 200 ms, or two latencies if that is longer.
    let scale = scenario.scale;
    let pause_seconds = f64::max(0.2, 2.0 * scale.worker_count / scale.capacity);
    let pause = Stage {
        speed: 0.0,
        ..Stage::new(pause_seconds / scale.get_time_unit(), 0.6)
    };
    let heavy_tails = Scenario {
        work_deviation: 1.2,
        ..scenario
    };
    let trace = heavy_tails.run(&[Stage::new(5.0, 0.6), pause].repeat(6));
    vec![
        expect_at_most(
            "Shed at 0.6C with pauses",
            trace.get_shed_share(0.0..30.0, |_| true),
            0.0001,
        ),
        expect_at_most(
            "Shed from 10 s after the start",
            trace.get_shed_share(10.0..30.0, |_| true),
            0.0,
        ),
    ]
}

/// 3C, a fifth of which has the high priority.
pub fn run_priorities(mut scenario: Scenario<'_>) -> Vec<Finding> {
    scenario.choose_caller = |rng| {
        let mut caller = Caller::default();
        if rng.u8(..5) == 0 {
            caller.priority = Priority::High;
        }
        (caller, 1.0)
    };
    let trace = scenario.run(&[Stage::new(12.0, 3.0)]);
    let shed_share = trace.get_shed_share(2.0..12.0, |caller| caller.priority == Priority::High);
    vec![
        expect_at_most("High priority shed at 3C", shed_share, 0.001),
        expect_at_least("Goodput with priorities", trace.get_goodput(4.0..12.0), 0.9),
    ]
}

/// Tenant 0 sends 10C, and each of 99 others sends half of its share.
pub fn run_heavy_tenant(mut scenario: Scenario<'_>) -> Vec<Finding> {
    scenario.choose_caller = |rng| {
        let mut caller = Caller::default();
        if rng.f64() >= 10.0 / 10.5 {
            caller.tenant = rng.u64(1..100);
        }
        (caller, 1.0)
    };
    let trace = scenario.run(&[Stage::new(6.0, 10.5)]);
    let shed_share = trace.get_shed_share(2.0..6.0, |caller| caller.tenant != 0);
    vec![
        expect_at_most("Light tenants shed beside one at 10C", shed_share, 0.001),
        expect_at_least("Goodput with tenants", trace.get_goodput(3.0..6.0), 0.9),
    ]
}

/// Two tenants send as many calls, and those of tenant 1 take three times as long.
pub fn run_slow_tenant(mut scenario: Scenario<'_>) -> Vec<Finding> {
    scenario.choose_caller = |rng| {
        let caller = Caller {
            tenant: rng.u64(..2),
            ..Caller::default()
        };
        (caller, 0.5 + caller.tenant as f64)
    };
    let trace = scenario.run(&[Stage::new(10.0, 3.0)]);
    let count_served = |tenant| {
        let calls = trace.iter_served(4.0..10.0);
        calls
            .filter(|(call, _)| call.caller.tenant == tenant)
            .count() as f64
    };
    let error = (count_served(0) / count_served(1) / 3.0 - 1.0).abs();
    vec![expect_at_most(
        "Error of two tenants' shares of time",
        error,
        0.15,
    )]
}
