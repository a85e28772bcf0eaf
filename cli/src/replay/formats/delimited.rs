//! CSV with a header, whose delimiter is a comma, a semicolon, a tab or a bar.

use std::io::{self, BufRead, Read};

use anyhow::{Result, bail};
use csv::{ByteRecord, ReaderBuilder, Terminator};

use super::lines::{BYTE_ORDER_MARK, MAX_LINE_LENGTH, SAMPLE_RECORD_COUNT, trim_line};
use crate::replay::fields::{Converter, Record};
use crate::replay::log::Log;
use crate::replay::sorter::Sorter;

const DELIMITERS: &[u8] = b"|\t;,";
/// A sentinel row that is appended to the input. The sentinel becomes part of a field if a
/// quotation mark is never closed.
const END_ROW: &[u8] = b"\n\0end\0\n";
const BUFFER_LENGTH: usize = 1 << 16;

pub struct Header {
    pub names: Vec<String>,
    pub line_number: u64,
    delimiter: u8,
}

/// Returns a CSV reader for `input`. Rows end at LF only, so that the reader's line count is exact.
/// A CR is trimmed with the other white space.
fn create_reader<R: Read>(delimiter: u8, input: R) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(Terminator::Any(b'\n'))
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(BUFFER_LENGTH)
        .from_reader(input)
}

fn split_line(line: &[u8], delimiter: u8) -> Vec<String> {
    let row = create_reader(delimiter, line)
        .into_byte_records()
        .flatten()
        .next()
        .unwrap_or_default();
    row.iter()
        .map(|name| String::from_utf8_lossy(name.trim_ascii()).into())
        .collect()
}

impl Header {
    /// Parses `line` with the delimiter that gives the most columns.
    pub fn parse(line: &[u8], line_number: u64) -> Self {
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        let headers = DELIMITERS.iter().map(|&delimiter| Self {
            names: split_line(line, delimiter),
            line_number,
            delimiter,
        });
        headers
            .max_by_key(|header| header.names.len())
            .expect("DELIMITERS is empty")
    }

    /// Returns the first `SAMPLE_RECORD_COUNT` non-blank rows of `body`, which is the text after
    /// the header.
    pub fn read_records(&self, body: &[u8]) -> Vec<Record> {
        let rows = create_reader(self.delimiter, body)
            .into_byte_records()
            .flatten();
        let to_record = |row: ByteRecord| {
            self.names
                .iter()
                .cloned()
                .zip(row.iter().map(|value| value.trim_ascii().into()))
                .collect()
        };
        rows.filter(|row| !is_blank(row))
            .take(SAMPLE_RECORD_COUNT)
            .map(to_record)
            .collect()
    }

    /// Returns whether `body` is empty, or has a row that is split by this header's delimiter.
    pub fn matches_body(&self, body: &[u8]) -> bool {
        let rows = create_reader(self.delimiter, body)
            .into_byte_records()
            .flatten();
        let lengths = Vec::from_iter(
            rows.filter(|row| !is_blank(row))
                .take(SAMPLE_RECORD_COUNT)
                .map(|row| row.len()),
        );
        let is_split = |length: &usize| *length > 1 || self.names.len() == 1;
        lengths.is_empty() || lengths.iter().any(is_split)
    }

    /// Adds each request in `text` to `sorter`, and records invalid lines in `log`. `text` starts
    /// at the log's first line.
    pub fn read_log(
        &self,
        mut text: impl BufRead,
        converter: &mut Converter<'_>,
        log: &mut Log,
        sorter: &mut Sorter,
    ) -> Result<()> {
        for line_number in 1..=self.line_number {
            let mut line = Vec::new();
            text.read_until(b'\n', &mut line)?;
            let line = trim_line(&line);
            // Excel declares the delimiter in a line that starts with "sep=".
            let is_ignored = line.starts_with(b"#")
                || line.starts_with(b"sep=")
                || line.iter().all(|&byte| byte == self.delimiter);
            if line_number < self.line_number && !is_ignored {
                log.add_unreadable(
                    line_number..=line_number,
                    "the line is above the header".into(),
                );
            }
        }
        let indexes = converter.selection.find_columns(&self.names);
        let min_length = indexes.iter().flatten().max().map_or(0, |last| last + 1);
        // The limit is set again for each row, so that an open quotation mark cannot fill the
        // memory.
        let mut reader = create_reader(self.delimiter, text.chain(END_ROW).take(0));
        let mut row = ByteRecord::new();
        loop {
            let previous_line_number = self.line_number + reader.position().line() - 1;
            reader
                .get_mut()
                .set_limit((MAX_LINE_LENGTH + BUFFER_LENGTH) as u64);
            let has_row = reader.read_byte_record(&mut row).map_err(io::Error::from)?;
            if reader.get_ref().limit() == 0 {
                bail!(
                    "the row after line {previous_line_number} is longer than 1 MiB, or has a quotation mark that is never closed"
                );
            }
            if !has_row || row.as_slice() == END_ROW.trim_ascii() {
                return Ok(());
            }
            let last_line_number = self.line_number + reader.position().line() - 1;
            let break_count = if last_line_number > previous_line_number + 1 {
                count_line_breaks(&row)
            } else {
                0
            };
            if row.as_slice().ends_with(END_ROW) {
                let first_line_number = last_line_number + 1 - break_count;
                let has_final_break =
                    row.as_slice()[..row.as_slice().len() - END_ROW.len()].ends_with(b"\n");
                log.add_unreadable(
                    first_line_number..=last_line_number - 1 - u64::from(has_final_break),
                    "a quotation mark is never closed".into(),
                );
                return Ok(());
            }
            let lines = last_line_number - break_count..=last_line_number;
            if is_blank(&row) || self.is_repeated_in(&row) {
                continue;
            }
            if row.len() < min_length
                || row
                    .iter()
                    .skip(self.names.len())
                    .any(|value| !value.trim_ascii().is_empty())
            {
                log.add_unreadable(
                    lines,
                    format!(
                        "the row has {} fields, and the header has {}",
                        row.len(),
                        self.names.len()
                    ),
                );
                continue;
            }
            let values = indexes.map(|index| Some(row[index?].trim_ascii().into()));
            log.add(lines, converter.convert(&values), sorter)?;
        }
    }

    /// Returns whether `row` repeats this header. Concatenated logs have a header, and perhaps a
    /// byte order mark, at the start of each part.
    fn is_repeated_in(&self, row: &ByteRecord) -> bool {
        row.iter()
            .map(trim_line)
            .eq(self.names.iter().map(String::as_bytes))
    }
}

fn is_blank(row: &ByteRecord) -> bool {
    row.as_slice().trim_ascii().is_empty()
}

fn count_line_breaks(row: &ByteRecord) -> u64 {
    row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64
}
