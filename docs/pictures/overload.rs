//! Draws a simulated server's load, concurrency limit and latency under the load shedder.

use std::fmt::{Result, Write};

use crate::gate::{Caller, create_shedder_gate};
use crate::server::ServerKind;
use crate::simulator::{Scale, Scenario, Stage, Trace};
use crate::{BLUE, GREY, ORANGE, draw_line, draw_text};

const SCALE: Scale = Scale {
    capacity: 1000.0,
    worker_count: 20.0,
};
const STAGE_SECONDS: f64 = 10.0;
const POINT_SECONDS: f64 = 0.5;
/// Each stage's label, load and share of the workers.
const STAGES: [(&str, f64, f64); 5] = [
    ("half the capacity", 0.5, 1.0),
    ("twice the capacity", 2.0, 1.0),
    ("5 of 20 workers left", 2.0, 0.25),
    ("all workers back", 2.0, 1.0),
    ("half the capacity", 0.5, 1.0),
];
const PANEL_HEIGHT: f64 = 100.0;

/// A line's name, its colour, and its value for the point that starts at a time.
type Series<'a> = (&'a str, &'a str, &'a dyn Fn(f64) -> f64);

fn to_x(seconds: f64) -> f64 {
    60.0 + 14.8 * seconds
}

fn run_simulation() -> Trace {
    let scenario = Scenario {
        create_gate: &create_shedder_gate,
        kind: ServerKind::Thrashing,
        scale: SCALE,
        work_deviation: 0.5,
        seed: 0,
        choose_caller: |_| (Caller::default(), 1.0),
    };
    scenario.run(&STAGES.map(|(_, load, workers)| Stage {
        workers,
        ..Stage::new(STAGE_SECONDS, load)
    }))
}

/// Draws `lines` on a scale from 0 at `bottom` to `max_value`.
fn draw_panel(svg: &mut String, bottom: f64, max_value: f64, lines: &[Series<'_>]) -> Result {
    let duration = STAGE_SECONDS * STAGES.len() as f64;
    let to_y = |value: f64| bottom - PANEL_HEIGHT * value.min(max_value) / max_value;
    for value in [0.0, max_value / 2.0, max_value] {
        draw_line(
            svg,
            (to_x(0.0), to_y(value)),
            (to_x(duration), to_y(value)),
            GREY,
            0.5,
        )?;
        draw_text(
            svg,
            (52.0, to_y(value) + 4.0),
            "end",
            "black",
            &value.to_string(),
        )?;
    }
    for (index, (name, colour, get_value)) in (0..).zip(lines) {
        let position = (to_x(0.0) + 220.0 * f64::from(index), to_y(max_value) - 8.0);
        draw_text(svg, position, "start", colour, name)?;
        write!(
            svg,
            "<polyline fill='none' stroke='{colour}' stroke-width='2' points='"
        )?;
        for point in 0..(duration / POINT_SECONDS) as u32 {
            let start = f64::from(point) * POINT_SECONDS;
            write!(
                svg,
                "{:.0},{:.0} ",
                to_x(start + POINT_SECONDS / 2.0),
                to_y(get_value(start))
            )?;
        }
        writeln!(svg, "'/>")?;
    }
    Ok(())
}

pub fn draw_chart(svg: &mut String) -> Result {
    let trace = run_simulation();
    for (index, (label, ..)) in (0..).zip(STAGES) {
        let start = STAGE_SECONDS * f64::from(index);
        draw_line(
            svg,
            (to_x(start), 8.0),
            (to_x(start), 440.0),
            "#eeeeee",
            1.0,
        )?;
        draw_text(
            svg,
            (to_x(start + STAGE_SECONDS / 2.0), 20.0),
            "middle",
            "black",
            label,
        )?;
        draw_text(
            svg,
            (to_x(start), 458.0),
            "middle",
            "black",
            &format!("{start} s"),
        )?;
    }
    let get_stage = |start: f64| STAGES[(start / STAGE_SECONDS) as usize];
    let to_period = |start: f64| start..start + POINT_SECONDS;
    let offered = |start| get_stage(start).1 * SCALE.capacity;
    let served = |start| trace.get_goodput(to_period(start)) * SCALE.capacity;
    draw_panel(
        svg,
        160.0,
        2000.0,
        &[
            ("calls offered each second", ORANGE, &offered),
            ("calls served", BLUE, &served),
        ],
    )?;
    let workers = |start| get_stage(start).2 * SCALE.worker_count;
    let limit = |start| trace.get_mean_limit(to_period(start));
    draw_panel(
        svg,
        300.0,
        40.0,
        &[
            ("the server's workers", ORANGE, &workers),
            ("the shedder's limit", BLUE, &limit),
        ],
    )?;
    let latency = |start| 1000.0 * trace.get_p99_latency(to_period(start));
    draw_panel(
        svg,
        440.0,
        1000.0,
        &[("p99 latency in ms, with the wait", BLUE, &latency)],
    )
}
