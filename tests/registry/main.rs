//! Named limits and guards, their metrics and the middleware, without Redis.

mod adapters;
mod addresses;
mod admin;
mod built_in_code;
mod counters;
mod error_kinds;
mod file;
mod host;
mod host_access;
mod host_capacity;
#[path = "../support/host_file.rs"]
mod host_file;
mod host_format;
mod host_replacement;
mod host_resize;
mod host_statistics;
mod key_patterns;
mod limits;
mod metrics;
mod middleware;
mod names;
mod nested_layers;
mod partial_writes;
mod plans;
mod quota_middleware;
mod reloads;
mod retries;
mod rpc;
mod shedding;
#[path = "../support/mod.rs"]
mod support;
mod watching;

use std::net::IpAddr;

use limitry::{Limit, ManualClock, Registry};

/// Returns a registry whose limit `a` has the fields in `lines`, that limit, and the registry's
/// clock.
fn create_limit(lines: &str) -> (Registry, Limit, ManualClock) {
    let clock = ManualClock::new();
    let registry = Registry::with_clock(create_section(lines), &clock).unwrap();
    let limit = registry.limit("a");
    (registry, limit, clock)
}

/// Returns the section `[limit.a]` with the fields in `lines`, which `; ` may separate.
fn create_section(lines: &str) -> String {
    format!("[limit.a]\n{}", lines.replace("; ", "\n"))
}

fn parse_ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Returns the value of the metric `series`, whose name omits the `limitry_` prefix.
#[track_caller]
fn get_metric(registry: &Registry, series: &str) -> f64 {
    let metrics = registry.metrics();
    let start = format!("limitry_{series} ");
    let value = metrics.lines().find_map(|line| line.strip_prefix(&start));
    value
        .unwrap_or_else(|| panic!("no {series} in {metrics}"))
        .parse()
        .unwrap()
}

/// Returns how many decisions of the limit `a` had `outcome`.
#[track_caller]
fn get_outcome_count(registry: &Registry, outcome: &str) -> u64 {
    get_metric(
        registry,
        &format!("decisions_total{{limit=\"a\",outcome=\"{outcome}\"}}"),
    ) as u64
}
