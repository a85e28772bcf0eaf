//! Draws the manual's pictures into a directory: one from the engine's own decisions, one from a
//! simulation of the load shedder, and one from the overview table in docs/benchmarks.md.

#[path = "../../tests/shedder/gate.rs"]
mod gate;
mod overload;
#[expect(dead_code, reason = "the picture has one kind of server")]
#[path = "../../tests/shedder/server.rs"]
mod server;
#[expect(dead_code, reason = "the picture uses only some of a trace")]
#[path = "../../tests/shedder/simulator.rs"]
mod simulator;

use std::fmt::{Result, Write};
use std::path::PathBuf;
use std::time::Duration;

use limitry::{Limiter, ManualClock};

const BLUE: &str = "#0072b2";
const ORANGE: &str = "#d55e00";
const GREY: &str = "#bbbbbb";

/// Returns an SVG document of `height`, whose elements `draw` writes.
fn render_svg(height: f64, draw: impl FnOnce(&mut String) -> Result) -> String {
    let mut body = String::new();
    draw(&mut body).expect("writing to a String failed");
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 820 {height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='820' height='{height}' fill='white'/>\n{body}</svg>\n"
    )
}

fn draw_line(
    svg: &mut String,
    (x1, y1): (f64, f64),
    (x2, y2): (f64, f64),
    colour: &str,
    width: f64,
) -> Result {
    writeln!(
        svg,
        "<path d='M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}' stroke='{colour}' stroke-width='{width}'/>"
    )
}

fn draw_text(
    svg: &mut String,
    (x, y): (f64, f64),
    anchor: &str,
    colour: &str,
    content: &str,
) -> Result {
    writeln!(
        svg,
        "<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}' fill='{colour}'>{content}</text>"
    )
}

/// Draws each algorithm's decisions on 40 requests in 0.8 s, across a second's boundary, followed
/// by five requests per second.
fn draw_burst_chart(svg: &mut String) -> Result {
    let arrivals = (0..40)
        .map(|step| 610 + 20 * step)
        .chain((0..7).map(|step| 1650 + 200 * step));
    let to_x = |time: Duration| 190.0 + 200.0 * time.as_secs_f64();
    draw_text(svg, (190.0, 20.0), "start", BLUE, "admitted")?;
    draw_text(svg, (260.0, 20.0), "start", ORANGE, "refused")?;
    for second in 0..=3 {
        let x = to_x(Duration::from_secs(second));
        draw_line(svg, (x, 32.0), (x, 372.0), GREY, 0.5)?;
        draw_text(svg, (x, 390.0), "middle", "black", &format!("{second} s"))?;
    }
    for (row_index, algorithm) in (0..).zip([
        "token-bucket",
        "leaky-bucket",
        "fixed-window",
        "sliding-window",
    ]) {
        let rule = format!("{algorithm} 10/s");
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(rule.parse().expect("the rule is invalid"), &clock);
        let top = 45.0 + 85.0 * f64::from(row_index);
        let mut admitted_count = 0;
        for arrival in arrivals.clone().map(Duration::from_millis) {
            clock.set(arrival);
            let decision = limiter.check();
            let arrival_x = to_x(arrival);
            let departure_x = to_x(arrival + decision.delay());
            draw_line(
                svg,
                (arrival_x, top),
                (arrival_x, top + 14.0),
                if decision.is_allowed() { BLUE } else { ORANGE },
                2.0,
            )?;
            if decision.is_allowed() {
                admitted_count += u32::from(arrival < Duration::from_millis(1500));
                draw_line(
                    svg,
                    (arrival_x, top + 14.0),
                    (departure_x, top + 44.0),
                    GREY,
                    0.7,
                )?;
                draw_line(
                    svg,
                    (departure_x, top + 44.0),
                    (departure_x, top + 58.0),
                    BLUE,
                    2.0,
                )?;
            }
        }
        draw_text(svg, (10.0, top + 24.0), "start", "black", &rule)?;
        draw_text(
            svg,
            (10.0, top + 42.0),
            "start",
            "#555555",
            &format!("admits {admitted_count} of the burst's 40"),
        )?;
        draw_text(svg, (300.0, top + 12.0), "end", "#555555", "arrives")?;
        draw_text(svg, (300.0, top + 56.0), "end", "#555555", "goes")?;
    }
    Ok(())
}

/// A load's name, and its speed over the fastest peer in Rust, C, C++ and Go.
type Row<'a> = (&'a str, [Option<f64>; 4]);

/// Returns the rows of the overview table in the Markdown `page`.
fn parse_rows(page: &str) -> Vec<Row<'_>> {
    let table = page
        .lines()
        .skip_while(|line| !line.starts_with("| Load | Rust | C |"))
        .skip(2);
    let parse_row = |line| {
        let cells: Vec<&str> = str::split(line, '|').map(str::trim).collect();
        (
            cells[1],
            [2, 3, 4, 6].map(|column| {
                cells[column]
                    .strip_prefix("**")?
                    .split('x')
                    .next()?
                    .parse()
                    .ok()
            }),
        )
    };
    table
        .take_while(|line| line.starts_with('|'))
        .map(parse_row)
        .collect()
}

fn draw_speed_chart(svg: &mut String, rows: &[Row<'_>]) -> Result {
    let languages = [
        ("Rust", ORANGE),
        ("C", "black"),
        ("C++", "#009e73"),
        ("Go", BLUE),
    ];
    let to_x = |ratio: f64| 520.0 + 90.0 * ratio.log2();
    let bottom = 40.0 + 22.0 * rows.len() as f64;
    for (index, (language, colour)) in (0..).zip(languages) {
        draw_text(
            svg,
            (250.0 + 60.0 * f64::from(index), 20.0),
            "start",
            colour,
            &format!("● {language}"),
        )?;
    }
    draw_text(
        svg,
        (800.0, 20.0),
        "end",
        "black",
        "Speed over the fastest peer",
    )?;
    for ratio in [0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0] {
        draw_line(
            svg,
            (to_x(ratio), 32.0),
            (to_x(ratio), bottom),
            if ratio == 1.0 { "black" } else { GREY },
            0.7,
        )?;
        draw_text(
            svg,
            (to_x(ratio), bottom + 18.0),
            "middle",
            "black",
            &format!("{ratio}x"),
        )?;
    }
    for (row_index, (load, ratios)) in (0..).zip(rows) {
        let y = 48.0 + 22.0 * f64::from(row_index);
        draw_text(svg, (230.0, y + 4.0), "end", "black", load)?;
        draw_line(svg, (240.0, y), (800.0, y), "#eeeeee", 1.0)?;
        for ((ratio, (_, colour)), y_offset) in
            ratios.iter().zip(languages).zip([0.0, -2.5, 2.5, 0.0])
        {
            if let &Some(ratio) = ratio {
                writeln!(
                    svg,
                    "<circle cx='{:.1}' cy='{}' r='4.5' fill='{colour}'/>",
                    to_x(ratio),
                    y + y_offset
                )?;
            }
        }
    }
    Ok(())
}

fn main() -> std::io::Result<()> {
    let output_directory = PathBuf::from(
        std::env::args_os()
            .nth(1)
            .expect("usage: pictures OUTPUT_DIRECTORY"),
    );
    let rows = parse_rows(include_str!("../benchmarks.md"));
    assert!(!rows.is_empty(), "docs/benchmarks.md has no table");
    std::fs::write(
        output_directory.join("burst.svg"),
        render_svg(400.0, draw_burst_chart),
    )?;
    std::fs::write(
        output_directory.join("overload.svg"),
        render_svg(470.0, overload::draw_chart),
    )?;
    std::fs::write(
        output_directory.join("speed.svg"),
        render_svg(70.0 + 22.0 * rows.len() as f64, |svg| {
            draw_speed_chart(svg, &rows)
        }),
    )
}
