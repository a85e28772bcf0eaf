//! Sorts requests by time in bounded memory. Requests with equal times keep their order.
//!
//! Each *run* of requests is sorted in memory. If there are several runs, they are written to a
//! temporary file and merged from there.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use super::request::Request;
use super::time::TimeRange;

/// The size of a record's header: the time (8 bytes), the cost (8), the resolution (4) and the
/// key's length (4). The key follows.
const HEADER_BYTES: usize = 24;

pub struct Sorter {
    pub request_count: u64,
    run_bytes: usize,
    /// The earliest and the latest time at which a request may have arrived.
    pub time_range_ns: TimeRange,
    /// The encoded records of the current run.
    records: Vec<u8>,
    /// The time and the offset of each record in `records`.
    record_index: Vec<(u64, usize)>,
    file: Option<File>,
    /// The byte range of each run in `file`.
    runs: Vec<Range<u64>>,
}

/// Decodes a little-endian integer of at most eight `bytes`.
fn decode_integer(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(padded)
}

/// Returns the length of the record at the start of `bytes`.
fn get_record_length(bytes: &[u8]) -> usize {
    HEADER_BYTES + decode_integer(&bytes[20..HEADER_BYTES]) as usize
}

fn decode_request(bytes: &[u8]) -> Request<'_> {
    Request {
        time_ns: decode_integer(&bytes[..8]),
        cost: decode_integer(&bytes[8..16]),
        resolution_seconds: decode_integer(&bytes[16..20]) as u32,
        key: &bytes[HEADER_BYTES..get_record_length(bytes)],
    }
}

/// Reads a byte range of a file without moving the file's cursor, so that readers can share the
/// file.
struct FileRangeReader<'a> {
    file: &'a File,
    unread_range: Range<u64>,
}

impl Read for FileRangeReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Range { start, end } = self.unread_range;
        let max_length = buffer.len().min((end - start) as usize);
        let byte_count = self.file.read_at(&mut buffer[..max_length], start)?;
        self.unread_range.start += byte_count as u64;
        Ok(byte_count)
    }
}

/// Reads the records of one run from the temporary file.
struct RunReader<'a> {
    input: BufReader<FileRangeReader<'a>>,
    /// The record that was read last.
    record: Vec<u8>,
}

impl<'a> RunReader<'a> {
    fn new(file: &'a File, unread_range: Range<u64>) -> Self {
        Self {
            input: BufReader::with_capacity(1 << 16, FileRangeReader { file, unread_range }),
            record: Vec::new(),
        }
    }

    /// Reads the next record into `record`, and returns its time in nanoseconds, or `None` at the
    /// end of the run.
    fn read_record(&mut self) -> io::Result<Option<u64>> {
        let Self { input, record } = self;
        record.resize(HEADER_BYTES, 0);
        if input.read(&mut record[..1])? == 0 {
            return Ok(None);
        }
        input.read_exact(&mut record[1..])?;
        record.resize(get_record_length(record), 0);
        input.read_exact(&mut record[HEADER_BYTES..])?;
        Ok(Some(decode_integer(&record[..8])))
    }
}

impl Sorter {
    /// Returns a sorter whose runs use about `run_bytes` of memory.
    pub fn new(run_bytes: usize) -> Self {
        Self {
            request_count: 0,
            run_bytes,
            time_range_ns: TimeRange {
                min: u64::MAX,
                max: 0,
            },
            records: Vec::new(),
            record_index: Vec::new(),
            file: None,
            runs: Vec::new(),
        }
    }

    pub fn push(&mut self, request: Request<'_>) -> Result<()> {
        let Request {
            time_ns,
            resolution_seconds,
            key,
            cost,
        } = request;
        if self.records.len() + size_of_val(&*self.record_index) >= self.run_bytes {
            self.spill_run()?;
        }
        self.request_count += 1;
        let latest_time_ns = time_ns + request.get_interval_ns().saturating_sub(1);
        self.time_range_ns.min = self.time_range_ns.min.min(time_ns);
        self.time_range_ns.max = self.time_range_ns.max.max(latest_time_ns);
        self.record_index.push((time_ns, self.records.len()));
        for part in [
            &time_ns.to_le_bytes()[..],
            &cost.to_le_bytes(),
            &resolution_seconds.to_le_bytes(),
            &(key.len() as u32).to_le_bytes(),
            key,
        ] {
            self.records.extend_from_slice(part);
        }
        Ok(())
    }

    /// Sorts the current run and moves it to the temporary file.
    fn spill_run(&mut self) -> Result<()> {
        let mut write_run = || {
            let mut file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
            let start = file.stream_position()?;
            let mut writer = BufWriter::with_capacity(1 << 18, self.file.insert(file));
            self.record_index.sort_unstable();
            for (_, offset) in self.record_index.drain(..) {
                writer.write_all(
                    &self.records[offset..offset + get_record_length(&self.records[offset..])],
                )?;
            }
            self.runs.push(start..start + self.records.len() as u64);
            self.records.clear();
            writer.flush()
        };
        write_run().with_context(|| {
            format!(
                "cannot write a temporary file in {}",
                std::env::temp_dir().display()
            )
        })
    }

    /// Calls `visit` with each request in order of time, and leaves the sorter empty.
    pub fn drain(&mut self, mut visit: impl FnMut(Request<'_>) -> Result<()>) -> Result<()> {
        self.request_count = 0;
        if self.file.is_some() {
            self.spill_run()?;
            self.records = Vec::new();
            self.record_index = Vec::new();
        }
        self.record_index.sort_unstable();
        for (_, start) in self.record_index.drain(..) {
            visit(decode_request(&self.records[start..]))?;
        }
        self.records.clear();

        let Some(file) = &self.file.take() else {
            return Ok(());
        };
        let mut readers =
            Vec::from_iter(self.runs.drain(..).map(|range| RunReader::new(file, range)));
        // A min-heap of each reader's current time and its index.
        let mut heap = BinaryHeap::new();
        for (index, reader) in readers.iter_mut().enumerate() {
            if let Some(time_ns) = reader.read_record()? {
                heap.push(Reverse((time_ns, index)));
            }
        }
        while let Some(Reverse((_, index))) = heap.pop() {
            visit(decode_request(&readers[index].record))?;
            if let Some(time_ns) = readers[index].read_record()? {
                heap.push(Reverse((time_ns, index)));
            }
        }
        Ok(())
    }
}
