//! The summary of one log in the report: its format, its fields and its unreadable lines.

use std::io::{self, Write};
use std::ops::RangeInclusive;

use anyhow::Result;

use super::fields::Selection;
use super::request::Request;
use super::sorter::Sorter;
use super::time;
use crate::text::escape_unprintable;

/// The maximum number of unreadable lines of a log that are shown with their causes.
const MAX_CAUSES: usize = 5;
/// The maximum number of ranges of unreadable lines that are listed by number.
const MAX_LINE_RANGES: usize = 100;
/// The minimum number of requests for which the report notes that all have the same key.
const MIN_COUNT_FOR_KEY_NOTE: u64 = 10;

#[derive(Default)]
pub struct Log {
    pub name: String,
    description: String,
    notes: Vec<String>,
    request_count: u64,
    key_name: String,
    /// How many requests have no key, and are counted under their address.
    replaced_key_count: u64,
    unreadable_count: u64,
    /// The line number and the error message of the first unreadable lines.
    causes: Vec<(u64, String)>,
    /// The first and the last line number of each range of unreadable lines.
    unreadable_ranges: Vec<(u64, u64)>,
    /// The number of CSV rows that span several lines, and the line number of the first such row.
    multiline_rows: Option<(u64, u64)>,
    /// Whether the time field was chosen among other fields, so that the choice may be wrong.
    has_chosen_time: bool,
    /// Whether the key field was chosen among other fields, so that the choice may be wrong.
    has_chosen_key: bool,
    /// Whether a time is in 1970, as when a duration is mistaken for a time.
    has_early_time: bool,
    first_key: Vec<u8>,
    has_several_keys: bool,
}

impl Log {
    pub fn new(name: &str) -> Self {
        Self {
            name: escape_unprintable(name),
            ..Self::default()
        }
    }

    pub fn describe(&mut self, format_name: &str, selection: &Selection) {
        self.description = format!(", as {format_name}{}", selection.description);
        self.key_name.clone_from(&selection.key_name);
        self.notes.clone_from(&selection.notes);
        self.has_chosen_time = !selection.description.is_empty();
        self.has_chosen_key = self.has_chosen_time && !selection.has_one_key();
        let unit = match selection.resolution_seconds {
            0 => return,
            1 => "second",
            60 => "minute",
            3600 => "hour",
            _ => "day",
        };
        self.notes.push(format!(
            "times are in whole {unit}s, so each key's requests were spread evenly over their {unit}; --exact-times disables this"
        ));
    }

    /// Adds `request`, which was parsed from `lines`, to `sorter`. If `request` is an error,
    /// records `lines` as unreadable. The flag in `request` is whether an address replaced a
    /// missing key.
    pub fn add(
        &mut self,
        lines: RangeInclusive<u64>,
        request: Result<(Request<'_>, bool), String>,
        sorter: &mut Sorter,
    ) -> Result<()> {
        let (request, is_key_replaced) = match request {
            Ok(request) => request,
            Err(cause) => {
                self.add_unreadable(lines, cause);
                return Ok(());
            }
        };
        if self.request_count == 0 {
            self.first_key = request.key.into();
        }
        self.request_count += 1;
        self.replaced_key_count += u64::from(is_key_replaced);
        self.has_several_keys = self.has_several_keys || self.first_key != request.key;
        self.has_early_time |= time::is_in_1970(request.time_ns);
        if lines.start() < lines.end() {
            self.multiline_rows.get_or_insert((0, *lines.start())).0 += 1;
        }
        sorter.push(request)
    }

    pub fn add_unreadable(&mut self, lines: RangeInclusive<u64>, cause: String) {
        let (first, last) = lines.into_inner();
        self.unreadable_count += last - first + 1;
        if self.causes.len() < MAX_CAUSES {
            self.causes.push((first, cause));
        }
        let has_capacity = self.unreadable_ranges.len() < MAX_LINE_RANGES;
        match self.unreadable_ranges.last_mut() {
            Some((_, end)) if *end + 1 == first => *end = last,
            _ if has_capacity => self.unreadable_ranges.push((first, last)),
            _ => {}
        }
    }

    /// Returns whether there are more than nine unreadable lines for each request.
    pub fn is_mostly_unreadable(&self) -> bool {
        self.unreadable_count > 9 * self.request_count
    }

    pub fn get_first_cause(&self) -> Option<String> {
        self.causes
            .first()
            .map(|(line_number, cause)| format!("{}:{line_number}: {cause}", self.name))
    }

    pub fn print(&self, output: &mut impl Write) -> io::Result<()> {
        let Self {
            name,
            request_count,
            unreadable_count,
            ..
        } = self;
        writeln!(
            output,
            "{name}: {request_count} read{}",
            escape_unprintable(&self.description)
        )?;
        for note in &self.notes {
            writeln!(output, "{name}: {}", escape_unprintable(note))?;
        }
        if let count @ 1.. = self.replaced_key_count {
            writeln!(
                output,
                "{name}: {count} of {request_count} requests have no value for {}, so each was counted under its address",
                escape_unprintable(&self.key_name)
            )?;
        }
        if self.has_chosen_time && self.has_early_time {
            writeln!(
                output,
                "{name}: some times are in 1970; if that is the wrong field, give --time"
            )?;
        }
        if self.has_chosen_key && !self.has_several_keys && *request_count >= MIN_COUNT_FOR_KEY_NOTE
        {
            writeln!(
                output,
                "{name}: every request has the same key; if that is the wrong field, give --key"
            )?;
        }
        if let Some((count, first)) = self.multiline_rows {
            writeln!(
                output,
                "{name}:{first}: a quoted field has several lines; number of such rows: {count}"
            )?;
        }
        if *unreadable_count == 0 {
            return Ok(());
        }
        let format_range = |&(first, last): &(u64, u64)| {
            if first == last {
                first.to_string()
            } else {
                format!("{first}-{last}")
            }
        };
        let unreadable_ranges =
            Vec::from_iter(self.unreadable_ranges.iter().map(format_range)).join(", ");
        let listed_count: u64 = self
            .unreadable_ranges
            .iter()
            .map(|(first, last)| last - first + 1)
            .sum();
        let truncation_note = if listed_count == *unreadable_count {
            ""
        } else {
            " and more"
        };
        let noun = if *unreadable_count == 1 {
            "line"
        } else {
            "lines"
        };
        writeln!(
            output,
            "{name}: {unreadable_count} {noun} could not be read: {unreadable_ranges}{truncation_note}"
        )?;
        for (line_number, cause) in &self.causes {
            writeln!(
                output,
                "{name}:{line_number}: {}",
                escape_unprintable(cause)
            )?;
        }
        Ok(())
    }
}
