//! Prints results as Markdown tables, and compares them with their targets.

use crate::timing::{THREAD_COUNTS, Timer};

/// Prints the times of `contender_name` on `loads`, with the time of each of `peer_names` and its
/// ratio to the contender's. Returns those ratios, by peer.
pub fn print_comparison<const N: usize>(
    timer: &Timer,
    title: &str,
    loads: &[String],
    contender_name: &'static str,
    peer_names: [&'static str; N],
) -> [Vec<f64>; N] {
    let mut ratios = [const { Vec::new() }; N];
    let mut rows = String::new();
    for (load, thread_count) in loads
        .iter()
        .flat_map(|load| THREAD_COUNTS.map(|thread_count| (load, thread_count)))
    {
        let Some(time) = timer.get_time_ns(load, contender_name, thread_count) else {
            continue;
        };
        rows += &format!("| {load} | {thread_count} | {time:.1} |");
        for (peer_name, ratios) in peer_names.iter().zip(&mut ratios) {
            let peer_time = timer.get_time_ns(load, peer_name, thread_count);
            let ratio = timer.get_ratio(load, peer_name, contender_name, thread_count);
            if let (Some(peer_time), Some(ratio)) = (peer_time, ratio) {
                ratios.push(ratio);
                rows += &format!(" {peer_time:.1} ({ratio:.2}x) |");
            } else {
                rows += " - |";
            }
        }
        rows += "\n";
    }
    if !rows.is_empty() {
        println!(
            "\n### {title}\n\n| Load | Threads | {contender_name}, ns | {} |",
            peer_names.join(" | ")
        );
        println!("|---|{}\n{rows}", "--:|".repeat(N + 2));
    }
    ratios
}

pub fn compute_geometric_mean(ratios: &[f64]) -> Option<f64> {
    let log_sum = ratios
        .iter()
        .map(|ratio| ratio.ln())
        .reduce(|sum, log| sum + log)?;
    Some((log_sum / ratios.len() as f64).exp())
}

pub fn find_min(ratios: &[f64]) -> Option<f64> {
    ratios.iter().copied().reduce(f64::min)
}

/// Prints whether `value` is at least `target`. Prints nothing if `value` was not measured.
pub fn report_min_target(label: &str, value: Option<f64>, target: f64) {
    report_target(label, value, &format!("at least {target:.2}"), |value| {
        value >= target
    });
}

/// Prints whether `value` is at most `target`. Prints nothing if `value` was not measured.
pub fn report_max_target(label: &str, value: Option<f64>, target: f64) {
    report_target(label, value, &format!("at most {target:.2}"), |value| {
        value <= target
    });
}

fn report_target(label: &str, value: Option<f64>, target: &str, is_met: impl Fn(f64) -> bool) {
    if let Some(value) = value {
        println!(
            "- {label}: {value:.2} (target {target}: {})",
            if is_met(value) { "met" } else { "MISSED" }
        );
    }
}
