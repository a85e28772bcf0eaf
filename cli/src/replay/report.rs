//! The replay's report: the totals, the most denied keys, and the denials over time.

use std::cmp::Reverse;
use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use limitry::{Decision, Verdict};

use super::request::Request;
use super::time::{NANOS_PER_SECOND, TimeRange};
use crate::text::escape_unprintable;

const SECONDS_PER_DAY: u64 = 86_400;
/// The intervals below one day that a histogram row can cover. Longer intervals are multiples of a
/// day.
const ROW_INTERVALS_SECONDS: [u64; 15] = [
    1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10_800, 21_600, 43_200,
];
const MAX_ROW_COUNT: u64 = 24;
const MAX_BAR_WIDTH: u64 = 40;
/// The memory limit of the per-key denial counts.
const MAX_KEY_BYTES: usize = 64 << 20;
/// The estimated memory of one key's count, in addition to the key's own bytes.
const KEY_OVERHEAD_BYTES: usize = 64;

/// One time interval of the histogram.
#[derive(Clone, Default)]
struct Row {
    request_count: u64,
    denied_count: u64,
}

#[derive(Default)]
pub struct Report {
    allowed_count: u64,
    delayed_count: u64,
    denied_count: u64,
    denials_by_key: HashMap<Box<[u8]>, u64>,
    /// The estimated memory of `denials_by_key`.
    key_bytes: usize,
    /// The maximum amount by which a key's count is too low, because the least denied keys were
    /// evicted.
    max_undercount: u64,
    /// The Unix time at which the first row starts.
    start_seconds: u64,
    row_interval_seconds: u64,
    rows: Vec<Row>,
}

/// Returns `key` for a terminal, with unprintable characters and invalid UTF-8 escaped.
fn format_key(key: &[u8]) -> String {
    let mut text = String::new();
    for chunk in key.utf8_chunks() {
        text += &escape_unprintable(chunk.valid());
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

impl Report {
    /// Returns an empty report for requests at Unix times within `time_range_ns`.
    pub fn new(time_range_ns: TimeRange) -> Self {
        let TimeRange { min, max } = time_range_ns;
        let first_second = min.min(max) / NANOS_PER_SECOND;
        let last_second = max / NANOS_PER_SECOND;
        let count_rows = |interval: u64| last_second / interval - first_second / interval + 1;
        let row_interval_seconds = ROW_INTERVALS_SECONDS
            .into_iter()
            .chain((1..).map(|day_count| day_count * SECONDS_PER_DAY))
            .find(|&interval| count_rows(interval) <= MAX_ROW_COUNT)
            .unwrap_or(SECONDS_PER_DAY);
        Self {
            start_seconds: first_second / row_interval_seconds * row_interval_seconds,
            row_interval_seconds,
            rows: vec![Row::default(); count_rows(row_interval_seconds) as usize],
            ..Self::default()
        }
    }

    pub fn add(&mut self, request: Request<'_>, decision: Decision) {
        let offset_seconds = request.time_ns / NANOS_PER_SECOND - self.start_seconds;
        let row = &mut self.rows[(offset_seconds / self.row_interval_seconds) as usize];
        row.request_count += 1;
        match decision.verdict() {
            Verdict::Allow if !decision.would_refuse() => self.allowed_count += 1,
            Verdict::Delay => self.delayed_count += 1,
            _ => {
                row.denied_count += 1;
                self.denied_count += 1;
                self.count_denial(request.key);
            }
        }
    }

    fn count_denial(&mut self, key: &[u8]) {
        if let Some(count) = self.denials_by_key.get_mut(key) {
            *count += 1;
            return;
        }
        if self.key_bytes > MAX_KEY_BYTES {
            self.evict_least_denied_keys();
        }
        self.key_bytes += key.len() + KEY_OVERHEAD_BYTES;
        self.denials_by_key.insert(key.into(), 1);
    }

    /// Removes each key whose denial count is at most the median.
    fn evict_least_denied_keys(&mut self) {
        let mut counts = Vec::from_iter(self.denials_by_key.values().copied());
        let (_, &mut median, _) = counts.select_nth_unstable(self.denials_by_key.len() / 2);
        self.denials_by_key.retain(|_, count| *count > median);
        self.key_bytes = self
            .denials_by_key
            .keys()
            .map(|key| key.len() + KEY_OVERHEAD_BYTES)
            .sum();
        self.max_undercount += median;
    }

    /// Prints the totals, the `top_key_count` most denied keys and the histogram to `output`.
    pub fn print(&self, top_key_count: usize, output: &mut impl Write) -> Result<()> {
        let Self {
            allowed_count,
            delayed_count,
            denied_count,
            max_undercount,
            ..
        } = *self;
        let request_count = allowed_count + delayed_count + denied_count;
        writeln!(
            output,
            "{request_count} requests: {allowed_count} allowed, {delayed_count} delayed, \
             {denied_count} refused"
        )?;
        let mut keys = Vec::from_iter(
            self.denials_by_key
                .iter()
                .map(|(key, &count)| (Reverse(count), key)),
        );
        keys.sort_unstable();
        for (Reverse(count), key) in keys.iter().take(top_key_count) {
            writeln!(output, "{count:8} refused  {}", format_key(key))?;
        }
        if max_undercount > 0 {
            writeln!(
                output,
                "Too many keys were refused to track, so each count may be up to {max_undercount} too low."
            )?;
        }
        self.print_histogram(output)
    }

    /// Prints the denials in each time interval to `output`, if there are any denials.
    fn print_histogram(&self, output: &mut impl Write) -> Result<()> {
        let max_denied_count = self
            .rows
            .iter()
            .map(|row| row.denied_count)
            .max()
            .unwrap_or(0);
        if max_denied_count == 0 {
            return Ok(());
        }
        let interval = SignedDuration::from_secs(self.row_interval_seconds.cast_signed());
        writeln!(output, "\nRefusals in each {interval:#}, in UTC:")?;
        for (index, row) in (0..).zip(&self.rows) {
            let Row {
                request_count,
                denied_count,
            } = *row;
            let row_start_seconds = self.start_seconds + index * self.row_interval_seconds;
            let time = Timestamp::from_second(row_start_seconds.cast_signed())?.strftime("%F %T");
            let bar_width = (denied_count * MAX_BAR_WIDTH).div_ceil(max_denied_count);
            let bar = "#".repeat(bar_width as usize);
            let line = format!("{time} {denied_count:8} of {request_count:<8} {bar}");
            writeln!(output, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
