//! Times `limitry replay` on ten million lines of each format, slightly out of order, from 100,000
//! clients.

#![allow(unsafe_code)]

use std::io::{BufWriter, Write};
use std::process::Command;
use std::time::Instant;

use limitry_benches::timing::is_selected;

const LINE_COUNT: u64 = 10_000_000;
const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";

/// Returns the peak resident memory of the largest child process so far.
fn get_peak_child_memory_mb() -> i64 {
    // SAFETY: all zeros is an `rusage`, which is valid for the write.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage.ru_maxrss / 1000
    }
}

fn main() -> std::io::Result<()> {
    if !is_selected("replay") {
        return Ok(());
    }
    println!(
        "\n### Replaying ten million lines\n\n| Format | MB | Seconds | Peak memory so far, MB |\n|---|--:|--:|--:|"
    );
    for format in ["nginx", "JSON lines", "CSV"] {
        let file = tempfile::NamedTempFile::new()?;
        let rng = &mut fastrand::Rng::with_seed(1);
        let mut log = BufWriter::new(&file);
        for line_index in 0..LINE_COUNT {
            let second = line_index / 125 + rng.u64(..3);
            let client = rng.f64().powi(4) * 1e5;
            let time = format!(
                "{:02}:{:02}:{:02}",
                second / 3600,
                second / 60 % 60,
                second % 60
            );
            let client = std::net::Ipv4Addr::from_bits(0x0a00_0000 + client as u32);
            match format {
                "nginx" => writeln!(
                    log,
                    r#"{client} - - [17/May/2026:{time} +0000] "GET /items/{line_index} HTTP/1.1" 200 512 "-" "{AGENT}""#
                ),
                "CSV" if line_index == 0 => writeln!(log, "time,ip,path,status,agent"),
                "CSV" => writeln!(
                    log,
                    r#"2026-05-17 {time},{client},/items/{line_index},200,"{AGENT}""#
                ),
                _ => writeln!(
                    log,
                    r#"{{"time":"2026-05-17T{time}Z","ip":"{client}","path":"/items/{line_index}","status":200,"agent":"{AGENT}"}}"#
                ),
            }?;
        }
        log.flush()?;
        file.as_file().sync_all()?;
        let start = Instant::now();
        let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../build/limitry"))
            .args(["replay", "token-bucket 1/s burst 5"])
            .arg(file.path())
            .output()?;
        let seconds = start.elapsed().as_secs_f64();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(
            report.starts_with(&format!(
                "{} requests",
                LINE_COUNT - u64::from(format == "CSV")
            )),
            "{report}"
        );
        println!(
            "| {format} | {} | {seconds:.1} | {} |",
            file.as_file().metadata()?.len() / 1_000_000,
            get_peak_child_memory_mb()
        );
    }
    Ok(())
}
