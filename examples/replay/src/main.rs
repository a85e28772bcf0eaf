//! Runs a trace through a keyed limiter on a manual clock: `replay [--each] RULE TRACE`.
//!
//! docs/command.md describes the trace and the output. `ffi-examples` has equivalent programs in C,
//! C++ and Go.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::process::ExitCode;
use std::time::Duration;

use limitry::{Decision, KeyedLimiter, ManualClock, Verdict};

const MAX_LINE_BYTES: usize = 65_536;
const MAX_SECONDS: u64 = 9_000_000_000;
const TOP_KEY_COUNT: usize = 5;

struct Request<'a> {
    time: Duration,
    key: &'a [u8],
    cost: u64,
}

fn parse_integer(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits)
        .ok()
        .filter(|text| !text.starts_with('+'))?
        .parse()
        .ok()
}

/// Parses `text` as decimal seconds, truncated to nanoseconds.
fn parse_time(text: &[u8]) -> Option<Duration> {
    let mut parts = text.splitn(2, |&byte| byte == b'.');
    let seconds = parse_integer(parts.next()?).filter(|&seconds| seconds <= MAX_SECONDS)?;
    let fraction = parts.next().unwrap_or_default();
    if !fraction.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let digits = fraction.iter().chain(b"000000000").take(9);
    let nanos = digits.fold(0, |nanos, digit| nanos * 10 + u32::from(digit - b'0'));
    Some(Duration::new(seconds, nanos))
}

/// Returns the request in `line`, or `None` for a blank line or a comment.
fn parse_request(line: &[u8]) -> Result<Option<Request<'_>>, &'static str> {
    if line.len() > MAX_LINE_BYTES {
        return Err("the line is longer than 65536 bytes");
    }
    if line.trim_ascii_end().contains(&b'\r') {
        return Err("a carriage return is in mid-line: save the file with LF or CRLF line ends");
    }
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let fields: Vec<&[u8]> = line
        .split(|byte| b" \t\r\n".contains(byte))
        .filter(|field| !field.is_empty())
        .collect();
    let (time_text, key, cost) = match fields[..] {
        [] | [[b'#', ..], ..] => return Ok(None),
        [time_text, key] => (time_text, key, Some(1)),
        [time_text, key, cost] => (time_text, key, parse_integer(cost)),
        _ => return Err("expected UNIX_SECONDS KEY [COST]"),
    };
    let time =
        parse_time(time_text).ok_or("the time is not in Unix seconds, such as 1700000000.25")?;
    Ok(Some(Request {
        time,
        key,
        cost: cost.ok_or("the cost is not a whole number")?,
    }))
}

#[derive(Default)]
struct Totals {
    request_count: u64,
    allowed_count: u64,
    delayed_count: u64,
    denials_by_key: BTreeMap<Vec<u8>, u64>,
}

impl Totals {
    fn add(&mut self, key: &[u8], decision: Decision) {
        self.request_count += 1;
        match decision.verdict() {
            Verdict::Allow => self.allowed_count += 1,
            Verdict::Delay => self.delayed_count += 1,
            _ => *self.denials_by_key.entry(key.to_vec()).or_default() += 1,
        }
    }

    fn print(self, output: &mut impl Write) -> io::Result<()> {
        let Self {
            request_count,
            allowed_count,
            delayed_count,
            denials_by_key,
        } = self;
        let denied_count = request_count - allowed_count - delayed_count;
        writeln!(
            output,
            "{request_count} requests: {allowed_count} allowed, {delayed_count} delayed, {denied_count} refused"
        )?;
        let mut keys = Vec::from_iter(denials_by_key);
        keys.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        for (key, count) in keys.iter().take(TOP_KEY_COUNT) {
            write!(output, "{count:8} refused  ")?;
            output.write_all(&[key, &b"\n"[..]].concat())?;
        }
        Ok(())
    }
}

fn replay_trace(prints_each_decision: bool, rule: &str, path: &str) -> Result<(), Box<dyn Error>> {
    let clock = ManualClock::new();
    let limiter = KeyedLimiter::with_clock(rule.parse()?, &clock);
    let describe_io_error = |error: io::Error| format!("{path}: {error}");
    let mut trace = BufReader::new(File::open(path).map_err(describe_io_error)?);
    let mut output = BufWriter::new(io::stdout().lock());
    let mut totals = Totals::default();
    let mut line = Vec::new();
    for line_number in 1_u64.. {
        line.clear();
        let byte_count = (&mut trace)
            .take(MAX_LINE_BYTES as u64 + 1)
            .read_until(b'\n', &mut line)
            .map_err(describe_io_error)?;
        if byte_count == 0 {
            break;
        }
        let request = parse_request(line.strip_suffix(b"\n").unwrap_or(&line));
        let Some(request) = request.map_err(|error| format!("{path}:{line_number}: {error}"))?
        else {
            continue;
        };
        clock.set(request.time);
        let decision = limiter.check_n(request.key, request.cost);
        if prints_each_decision {
            let verdict = format!("{:?}", decision.verdict()).to_lowercase();
            let wait = decision.retry_after().unwrap_or(decision.delay());
            writeln!(
                output,
                "{verdict} {} {}",
                decision.remaining(),
                wait.as_nanos()
            )?;
        } else {
            totals.add(request.key, decision);
        }
    }
    if !prints_each_decision {
        totals.print(&mut output)?;
    }
    Ok(output.flush()?)
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args_os()
        .skip(1)
        .map(|text| text.to_string_lossy().into_owned())
        .collect();
    let result = match &arguments[..] {
        [option, rule, path] if option == "--each" => replay_trace(true, rule, path),
        [rule, path] if rule != "--each" => replay_trace(false, rule, path),
        _ => {
            eprintln!("usage: replay [--each] RULE TRACE");
            return ExitCode::from(2);
        }
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    // A broken pipe means that a reader such as `head` has exited, which needs no message.
    if error
        .downcast_ref::<io::Error>()
        .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
    {
        eprintln!("replay: {error}");
    }
    ExitCode::FAILURE
}
