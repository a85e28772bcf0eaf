//! Compares the load shedder with its peers: in the tests' simulations, in front of real servers that
//! are short of CPU time, and in the cost of a call.

#![allow(unsafe_code)]

#[path = "../../tests/shedder/gate.rs"]
mod gate;
mod peer_gates;
mod real_servers;
#[path = "../../tests/shedder/scenarios.rs"]
mod scenarios;
#[path = "../../tests/shedder/server.rs"]
mod server;
mod simulations;
#[path = "../../tests/shedder/simulator.rs"]
mod simulator;

use limitry::{LoadShedder, PermitRequest};
use limitry_benches::contender::Contender;
use limitry_benches::report::{find_min, print_comparison, report_min_target};
use limitry_benches::timing::{Timer, is_selected};

const GO_PROGRAM: &str = "bench-go-overload";

fn report_call_cost() {
    const PEERS: [&str; 4] = ["failsafe-go", "vegas", "gradient2", "go-zero"];
    let loads = ["shedder call".to_owned()];
    if !is_selected(&loads[0]) {
        return;
    }
    let shedder = LoadShedder::new();
    let create_go_contender = |name| Contender::from_program(name, GO_PROGRAM, &["call", name]);
    let mut contenders = vec![
        Contender::new("Rust", &[(); 1 << 16], true, |()| {
            shedder.acquire(PermitRequest::default()).is_ok()
        }),
        create_go_contender("limitry"),
    ];
    contenders.extend(PEERS.map(create_go_contender));
    let mut timer = Timer::default();
    timer.measure(&loads[0], &mut contenders);
    for (name, language) in [("limitry", "Go"), ("Rust", "Rust")] {
        let title = format!("A load shedder's permit, from {language}");
        let ratios = print_comparison(&timer, &title, &loads, name, PEERS).concat();
        report_min_target(
            "Speed over the fastest peer, worst cell",
            find_min(&ratios),
            2.0,
        );
    }
}

fn main() {
    if let Ok(contender) = std::env::var(real_servers::SERVER_VARIABLE) {
        return real_servers::run_axum_server(&contender);
    }
    report_call_cost();
    if is_selected("real servers") {
        real_servers::report();
    }
    if is_selected("simulations") {
        simulations::report_scenarios();
    }
    if is_selected("an hour") {
        simulations::report_hour();
    }
}
