//! Detects a log's format from a sample of its first lines, and reads the log in that format.

mod delimited;
mod json;
mod known_formats;
mod lines;
mod patterned;
mod w3c;

use std::io::{BufRead, Cursor, Read};

use anyhow::{Context, Result, anyhow, ensure};

use super::fields::{Converter, Options, Record, Selection, Values};
use super::log::Log;
use super::sorter::Sorter;
use super::time::{self, TimeParser};
use crate::text::quote_bytes;
use delimited::Header;
use known_formats::KNOWN_FORMATS;
use lines::{MAX_LINE_LENGTH, SAMPLE_RECORD_COUNT, has_content, split_words, trim_line};
use patterned::Patterns;

/// A format that matches this many first lines is chosen without testing the other lines.
const CONCLUSIVE_LINE_COUNT: usize = 16;
/// The maximum number of non-blank lines that are searched for a CSV header.
const MAX_TITLE_LINE_COUNT: usize = 30;
const CARRIAGE_RETURN_ERROR: &str =
    "a carriage return is in mid-line: save the file with LF or CRLF line ends";

/// A format with one request on each line.
enum LineFormat {
    /// `UNIX_SECONDS KEY [COST]`.
    Trace,
    Json,
    W3c(w3c::Columns),
    Patterns(Patterns),
}

enum Format {
    Lines(LineFormat),
    Csv(Header),
}

/// The complete lines in the first mebibyte of a log.
struct Sample<'a> {
    bytes: &'a [u8],
    /// The line number and the text of each line that is neither blank nor a comment.
    lines: Vec<(u64, &'a [u8])>,
}

/// Returns the time, the key and the cost in a trace's `line`. The cost is empty if it is absent.
fn split_trace_line(line: &[u8]) -> Result<[&[u8]; 3], String> {
    let mut words = split_words(line);
    match [(); 4].map(|()| words.next()) {
        [Some(time), Some(key), cost, None] => {
            time::parse_unix_seconds(time).map(|_| [time, key, cost.unwrap_or_default()])
        }
        _ => Err("expected UNIX_SECONDS KEY [COST]".into()),
    }
}

impl LineFormat {
    fn get_name(&self) -> &'static str {
        match self {
            Self::Trace => "a trace",
            Self::Json => "JSON lines",
            Self::W3c(_) => "a W3C log",
            Self::Patterns(patterns) => patterns.name,
        }
    }

    fn is_match(&mut self, line: &[u8], time_parser: &mut TimeParser<'_>) -> bool {
        match self {
            // A JSON field may quote a line of another format.
            Self::Patterns(patterns) => {
                !line.starts_with(b"{")
                    && patterns.find_alternative(line, Some(time_parser)).is_some()
            }
            _ => self.read_record(line, time_parser).is_some(),
        }
    }

    /// Returns every field of `line`.
    fn read_record(&mut self, line: &[u8], time_parser: &mut TimeParser<'_>) -> Option<Record> {
        match self {
            Self::Trace => {
                let values = split_trace_line(line).ok()?.map(Vec::from);
                Some(
                    ["time", "key", "cost"]
                        .map(String::from)
                        .into_iter()
                        .zip(values)
                        .collect(),
                )
            }
            Self::Json => json::read_record(line),
            Self::W3c(columns) => columns.read_record(line),
            Self::Patterns(patterns) => patterns.read_record(line, time_parser),
        }
    }

    /// Adds each request in `text` to `sorter`, and records invalid lines in `log`.
    fn read_log(
        &mut self,
        mut text: impl BufRead,
        converter: &mut Converter<'_>,
        log: &mut Log,
        sorter: &mut Sorter,
    ) -> Result<()> {
        match self {
            Self::W3c(columns) => columns.select(&converter.selection),
            Self::Patterns(patterns) => patterns.select(&converter.selection),
            Self::Trace | Self::Json => {}
        }
        let mut buffer = Vec::new();
        for line_number in 1.. {
            buffer.clear();
            let byte_count = text
                .by_ref()
                .take(MAX_LINE_LENGTH as u64 + 1)
                .read_until(b'\n', &mut buffer)?;
            if byte_count == 0 {
                break;
            }
            if buffer.len() > MAX_LINE_LENGTH && !buffer.ends_with(b"\n") {
                text.skip_until(b'\n')?;
                log.add_unreadable(
                    line_number..=line_number,
                    "the line is longer than 1 MiB".into(),
                );
                continue;
            }
            let line = trim_line(&buffer);
            if has_content(line) {
                match self.read_values(line, converter) {
                    Ok(values) => log.add(
                        line_number..=line_number,
                        converter.convert(&values),
                        sorter,
                    )?,
                    Err(cause) => log.add_unreadable(line_number..=line_number, cause),
                }
            } else if let Self::W3c(columns) = self
                && let Some(next) = w3c::Columns::parse_directive(line)
            {
                *columns = next;
                columns.select(&converter.selection);
            }
        }
        Ok(())
    }

    /// Returns the selected fields of `line`.
    fn read_values<'a>(
        &mut self,
        line: &'a [u8],
        converter: &mut Converter<'_>,
    ) -> Result<Values<'a>, String> {
        if line.contains(&b'\r') {
            return Err(CARRIAGE_RETURN_ERROR.into());
        }
        match self {
            Self::Trace => {
                let [time, key, cost] = split_trace_line(line)?.map(|value| Some(value.into()));
                Ok([time, None, key, None, cost])
            }
            Self::Json => json::read_values(line, &converter.selection),
            Self::W3c(columns) => columns.read_values(line),
            Self::Patterns(patterns) => patterns.read_values(line, &mut converter.time_parser),
        }
    }
}

impl<'a> Sample<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        let lines = (1..).zip(bytes.split(|&byte| byte == b'\n').map(trim_line));
        Self {
            bytes,
            lines: lines.filter(|(_, line)| has_content(line)).collect(),
        }
    }

    fn read_records(
        &self,
        format: &mut LineFormat,
        time_parser: &mut TimeParser<'_>,
    ) -> Vec<Record> {
        let records = self
            .lines
            .iter()
            .filter_map(|(_, line)| format.read_record(line, time_parser));
        records.take(SAMPLE_RECORD_COUNT).collect()
    }

    /// Returns the format that matches the most of the first `line_count` lines. A tie goes to W3C,
    /// then to `KNOWN_FORMATS` in order, then to JSON.
    fn find_line_format(
        &self,
        line_count: usize,
        time_parser: &mut TimeParser<'_>,
    ) -> Option<LineFormat> {
        let lines = self.bytes.split(|&byte| byte == b'\n').map(trim_line);
        let w3c = lines
            .filter_map(w3c::Columns::parse_directive)
            .take(1)
            .map(LineFormat::W3c);
        let known = KNOWN_FORMATS
            .iter()
            .map(Patterns::from_known)
            .map(LineFormat::Patterns);
        let mut formats = Vec::from_iter(
            w3c.chain(known)
                .chain([LineFormat::Json, LineFormat::Trace]),
        );
        let first_lines = &self.lines[..self.lines.len().min(CONCLUSIVE_LINE_COUNT)];
        let conclusive = formats.iter_mut().position(|format| {
            first_lines
                .iter()
                .all(|(_, line)| format.is_match(line, time_parser))
        });
        let index = conclusive.or_else(|| {
            let count_matches = |format: &mut LineFormat| {
                self.lines
                    .iter()
                    .take(line_count)
                    .filter(|(_, line)| format.is_match(line, time_parser))
                    .count()
            };
            let counts = Vec::from_iter(formats.iter_mut().map(count_matches));
            counts
                .iter()
                .position(|count| *count > 0 && Some(count) == counts.iter().max())
        })?;
        Some(formats.swap_remove(index))
    }

    /// Returns the first line before `end_line_number` that is a CSV header with the required
    /// fields. If no line has them, the error describes the line with the most columns that could
    /// be a header.
    fn find_header(
        &self,
        end_line_number: u64,
        options: &Options,
    ) -> Option<Result<(Format, Selection)>> {
        let mut time_parser = options.create_time_parser();
        let mut body = self.bytes;
        let mut widest: Option<(usize, anyhow::Error)> = None;
        let mut candidate_count = 0;
        for (line_number, line) in
            (1..end_line_number).zip(self.bytes.split_inclusive(|&byte| byte == b'\n'))
        {
            body = &body[line.len()..];
            if !has_content(trim_line(line)) {
                continue;
            }
            let header = Header::parse(line, line_number);
            candidate_count += 1;
            if candidate_count > MAX_TITLE_LINE_COUNT {
                break;
            }
            if header
                .names
                .iter()
                .any(|name| time_parser.try_parse(name.as_bytes()).is_some())
            {
                continue;
            }
            let mut records = header.read_records(body);
            if records.is_empty() {
                records.push(
                    header
                        .names
                        .iter()
                        .map(|name| (name.clone(), Vec::new()))
                        .collect(),
                );
            }
            let width = header.names.iter().filter(|name| !name.is_empty()).count();
            // A title is narrower than the rows below it.
            let is_narrow = width < 2
                && records
                    .iter()
                    .any(|record| record[0].1.iter().any(|byte| b",;\t|".contains(byte)));
            match Selection::choose(&records, options)
                .with_context(|| format!("line {line_number}, as a CSV header"))
            {
                Ok(selection) if !is_narrow && header.matches_body(body) => {
                    return Some(Ok((Format::Csv(header), selection)));
                }
                Err(error)
                    if width > widest.as_ref().map_or(1, |widest| widest.0)
                        && header.matches_body(body) =>
                {
                    widest = Some((width, error))
                }
                _ => {}
            }
        }
        widest.map(|(_, error)| Err(error))
    }

    /// Returns the log's format and its selected fields. The sample must have at least one line.
    fn detect(&self, options: &Options) -> Result<(Format, Selection)> {
        let time_parser = &mut options.create_time_parser();
        let (first_line_number, first_line) = self.lines[0];
        let describe_first_line =
            || format!("line {first_line_number} is {}", quote_bytes(first_line));
        ensure!(
            !first_line.contains(&b'\r'),
            "line {first_line_number}: {CARRIAGE_RETURN_ERROR}"
        );
        let mut format = match &options.pattern {
            Some(text) => LineFormat::Patterns(Patterns::from_user(text, options)?),
            None => {
                // Rows of CSV can look like another format, such as a trace, but a header above
                // them is conclusive.
                let mut format = self.find_line_format(MAX_TITLE_LINE_COUNT, time_parser);
                let first_match = format.as_mut().and_then(|format| {
                    self.lines
                        .iter()
                        .find(|(_, line)| format.is_match(line, time_parser))
                });
                let is_tabbed_trace = matches!(format, Some(LineFormat::Trace))
                    && first_match.is_some_and(|(_, line)| line.contains(&b'\t'));
                let header_error =
                    match self.find_header(first_match.map_or(u64::MAX, |line| line.0), options) {
                        Some(result) if result.is_ok() || is_tabbed_trace => return result,
                        result => result.and_then(Result::err),
                    };
                self.find_line_format(usize::MAX, time_parser).ok_or_else(|| {
                    header_error.unwrap_or_else(|| anyhow!(
                        "unknown log format; describe the lines with --pattern, such as '$time $key $_' ({})",
                        describe_first_line()
                    ))
                })?
            }
        };
        let records = self.read_records(&mut format, time_parser);
        ensure!(
            !records.is_empty(),
            "no line matches --pattern in full; in a pattern, $_ skips any text ({})",
            describe_first_line()
        );
        let selection = match format {
            LineFormat::Trace => Selection::for_trace(&records, options),
            _ => Selection::choose(&records, options),
        };
        let selection = selection.map_err(|error| anyhow!("as {}: {error}", format.get_name()))?;
        Ok((Format::Lines(format), selection))
    }
}

/// Adds the requests in `text` to `sorter`, and returns the summary of the log called `name`.
pub fn read_log(
    name: &str,
    mut text: impl BufRead,
    options: &Options,
    sorter: &mut Sorter,
) -> Result<Log> {
    let mut log = Log::new(name);
    let mut first_bytes = Vec::new();
    text.by_ref()
        .take(MAX_LINE_LENGTH as u64 + 1)
        .read_to_end(&mut first_bytes)?;
    let is_complete = first_bytes.len() <= MAX_LINE_LENGTH;
    let complete_lines_end = if is_complete {
        first_bytes.len()
    } else {
        first_bytes
            .iter()
            .rposition(|&byte| byte == b'\n')
            .unwrap_or(0)
    };
    let sample = Sample::new(&first_bytes[..complete_lines_end]);
    if sample.lines.is_empty() {
        ensure!(
            is_complete,
            "the first 1 MiB has no complete line with a request; lines must end with LF or CRLF"
        );
        ensure!(
            !first_bytes
                .split(|&byte| byte == b'\n')
                .any(|line| trim_line(line).contains(&b'\r')),
            CARRIAGE_RETURN_ERROR
        );
        return Ok(log);
    }
    let (format, selection) = sample.detect(options)?;
    let text = Cursor::new(first_bytes).chain(text);
    let converter = &mut Converter::new(selection, options);
    match format {
        Format::Csv(header) => {
            log.describe("CSV", &converter.selection);
            header.read_log(text, converter, &mut log, sorter)?;
        }
        Format::Lines(mut format) => {
            log.describe(format.get_name(), &converter.selection);
            format.read_log(text, converter, &mut log, sorter)?;
        }
    }
    Ok(log)
}
