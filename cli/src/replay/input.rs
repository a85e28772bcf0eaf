//! Opens logs, and decompresses and decodes them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

use super::fields::Options;
use super::formats;
use super::log::Log;
use super::progress::create_progress_bar;
use super::sorter::Sorter;

const BUFFER_BYTES: usize = 1 << 18;
const GZIP_FIRST_BYTE: u8 = 0x1f;

fn is_stdin(path: &Path) -> bool {
    path == "-"
}

/// Returns the size in bytes of the log at `path`, or `None` if it is not a regular file.
fn get_file_size(path: &Path) -> Result<Option<u64>> {
    if is_stdin(path) {
        return Ok(None);
    }
    let metadata = path
        .metadata()
        .with_context(|| path.display().to_string())?;
    Ok(metadata.is_file().then_some(metadata.len()))
}

/// Opens the log at `path` as UTF-8 text. Reading it advances `progress_bar`.
fn open_log(path: &Path, progress_bar: &ProgressBar) -> Result<impl BufRead> {
    let source: Box<dyn Read> = if is_stdin(path) {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut source = BufReader::with_capacity(BUFFER_BYTES, progress_bar.wrap_read(source));
    let is_gzip = source.fill_buf()?.starts_with(&[GZIP_FIRST_BYTE]);
    let bytes: Box<dyn Read> = if is_gzip {
        Box::new(MultiGzDecoder::new(source))
    } else {
        Box::new(source)
    };
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes);
    Ok(BufReader::with_capacity(BUFFER_BYTES, text))
}

/// Adds the requests of each log in `paths` to `sorter`, and returns each log's summary.
pub fn read_logs(paths: &[PathBuf], options: &Options, sorter: &mut Sorter) -> Result<Vec<Log>> {
    let file_sizes: Vec<_> = paths
        .iter()
        .map(|path| get_file_size(path))
        .collect::<Result<_>>()?;
    let progress_bar = create_progress_bar("Reading", file_sizes.into_iter().sum())?;
    let mut logs = Vec::new();
    for path in paths {
        let name = if is_stdin(path) {
            "standard input".into()
        } else {
            path.to_string_lossy()
        };
        let log = open_log(path, &progress_bar)
            .and_then(|text| formats::read_log(&name, text, options, sorter));
        logs.push(log.context(name.into_owned())?);
    }
    Ok(logs)
}
