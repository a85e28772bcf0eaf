//! Long-running stress tests: `limitry-soak NAME SECONDS`. Each prints its measurements, and panics
//! if a guarantee was violated. They read Linux's `/proc`.

#![allow(unsafe_code)]

mod audit;
#[path = "../../tests/redis/delay_proxy.rs"]
mod delay_proxy;
mod kills;
mod memory;
mod mixed;
mod outages;
#[path = "../../tests/redis/server.rs"]
mod server;
mod shedding;
mod spike;
mod suspension;

use std::time::Duration;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [name, seconds, rest @ ..] = &arguments[..] else {
        panic!("usage: limitry-soak NAME SECONDS")
    };
    let duration = Duration::from_secs(seconds.parse().expect("SECONDS is not an integer"));
    match name.as_str() {
        "mixed" => mixed::run(duration),
        "flood" => {
            memory::run_new_key_test();
            memory::run_flood_test();
        }
        "kills" => kills::run(duration),
        "shedding" => shedding::run(duration),
        "spike" => spike::run(),
        "suspension" => suspension::run(duration),
        "outages" => {
            outages::run(duration);
            audit::run(duration);
        }
        "audit" => audit::run(duration),
        // `outages` starts its child processes with these two names.
        "node" => outages::run_node(&rest[0], duration),
        "late-node" => outages::run_late_node(&rest[0], duration),
        _ => panic!("unknown NAME {name:?}"),
    }
}
