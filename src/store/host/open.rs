//! Opens a host file, and initialises it if it is missing or empty.
//!
//! Initialisation is a series of idempotent steps that any process may run: extend the file to a
//! header's length, and then set each of the header's cells if it is still zero. `max_keys` is
//! stored last, once the blocks are reserved.

use std::fs::{File, OpenOptions};
use std::io::{Error, ErrorKind, Result};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::access::{FileAccess, ResolvedAccess};
use super::disk::{disable_copy_on_write, is_copied_on_write, reserve_blocks};
use super::file::HostFile;
use super::header::{SKEW_CELL, TIME_WATERMARK_CELL, compute_checksum};
use super::layout::{ARCHIVE_COUNT, Layout, ResizedLayout};
use super::memory::{Cell, Memory};
use super::monitor::{FileMonitor, get_file_id};
use super::seed::choose_seed;
use super::skew::decode_skew;
use super::statistics::FileHandle;
use crate::clock::{self, Clock};
use crate::sync::Relaxed;

const MAGIC: u64 = u64::from_le_bytes(*b"limitry\0");
/// The format of a new file.
const FORMAT: u64 = 1;
const RESIZED_FORMAT: u64 = 2;
const MANUAL_CLOCK_FLAG: u64 = 1 << 32;
/// The length in cells of a file that is being initialised. An unrelated file of zeros is unlikely
/// to have this length.
const INITIAL_CELL_COUNT: usize = 13;
const FORMAT_CELL: usize = 0;
const SEED_CELL: usize = 1;
const MAX_KEYS_CELL: usize = 2;
const TIME_ANCHOR_CELL: usize = 3;
const RESIZED_LAYOUT_CELLS: std::ops::Range<usize> = 9..12;
/// A larger number in a [`ResizedLayout`] is damage.
const MAX_LAYOUT_NUMBER: u64 = 1 << 40;
const UNSET: (u64, u64) = (0, 0);
pub(crate) const MAX_KEYS: std::ops::RangeInclusive<usize> = 1..=1_000_000_000;

#[derive(Clone, PartialEq)]
pub(crate) struct HostSettings {
    pub(crate) path: PathBuf,
    /// The capacity of a new file. An existing file keeps its own.
    pub(crate) max_keys: usize,
    pub(crate) access: FileAccess,
    pub(crate) is_inspection: bool,
}

/// The result of opening a host file.
pub(crate) struct OpenResult {
    pub(crate) file: HostFile,
    pub(crate) monitor: FileMonitor,
    /// Whether the file is on btrfs without the attribute that disables copy-on-write.
    pub(crate) is_copied_on_write: bool,
    /// False if the file lacks the settings' group or mode, and only its owner can change that.
    pub(crate) has_expected_access: bool,
}

impl HostSettings {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self {
            path,
            max_keys: 1_000_000,
            access: FileAccess::default(),
            is_inspection: false,
        }
    }

    /// Opens or creates the file. An error names the path and the cause, and has the kind
    /// `InvalidData` if the file's contents are at fault.
    pub(crate) fn open(&self, clock: &Clock) -> Result<OpenResult> {
        self.try_open(clock).map_err(|error| {
            Error::new(
                error.kind(),
                format!("cannot open host.path {:?}: {error}", self.path),
            )
        })
    }

    fn open_or_create(&self, access: ResolvedAccess) -> Result<File> {
        let mut options = OpenOptions::new();
        // With `fs.protected_regular`, `O_CREAT` fails on another user's file in a sticky
        // directory, even for root.
        match options.read(true).write(true).open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => options
                .create(true)
                .mode(access.get_initial_mode())
                .open(&self.path),
            opened => opened,
        }
    }

    fn try_open(&self, clock: &Clock) -> Result<OpenResult> {
        let access = self.access.resolve()?;
        let mut file = self.open_or_create(access)?;
        // A resize blocks the call above, and may have replaced the file meanwhile.
        if !is_at_path(&file, &self.path)? {
            file = self.open_or_create(access)?;
        }
        // A foreign file is rejected before its group or mode is changed. An empty one gets them
        // first, since other users cannot open it until then.
        if file
            .metadata()
            .is_ok_and(|metadata| metadata.is_file() && metadata.len() == 0)
        {
            access.apply_to(&file)?;
        }
        let mut opened = self.map_file(file, clock)?;
        let file = opened.file.get_descriptor()?;
        opened.has_expected_access = access.apply_to(file)?;
        opened.monitor.metadata = file.metadata()?;
        Ok(opened)
    }

    /// Validates and maps `file`, after initialising it if it is empty.
    pub(super) fn map_file(&self, file: File, clock: &Clock) -> Result<OpenResult> {
        let to_byte_count = |cells: usize| (cells * size_of::<Cell>()) as u64;
        let boot = clock
            .get_manual_time()
            .is_none()
            .then(read_boot)
            .transpose()?;
        let metadata = file.metadata()?;
        let length = metadata.len();
        require(metadata.is_file(), "the path is not a regular file")?;
        require(
            length == 0 || length >= to_byte_count(INITIAL_CELL_COUNT),
            &format!(
                "the file is too short: its size is {length} bytes, expected 0 or at least {}",
                to_byte_count(INITIAL_CELL_COUNT)
            ),
        )?;
        if length == 0 {
            disable_copy_on_write(&file);
            // This byte is in a cell that is always zero, so a delayed process overwrites nothing.
            file.write_all_at(&[0], to_byte_count(INITIAL_CELL_COUNT) - 1)?;
        }

        let header = Memory::map(&file, INITIAL_CELL_COUNT)?;
        let format = FORMAT + if boot.is_some() { 0 } else { MANUAL_CLOCK_FLAG };
        if length <= to_byte_count(INITIAL_CELL_COUNT)
            && header.iter().all(|cell| cell.load() == UNSET)
        {
            header[FORMAT_CELL].compare_and_swap(UNSET, (MAGIC, format));
            // A power cut must not leave a long file of zeros.
            file.sync_all()?;
        }
        let (magic, stored_format) = header[FORMAT_CELL].load();
        require(
            magic == MAGIC,
            &format!(
                "the file is not one of limitry's: its magic number is {magic:#018x}, expected {MAGIC:#018x}"
            ),
        )?;
        let version = stored_format % MANUAL_CLOCK_FLAG;
        require(
            version <= RESIZED_FORMAT,
            &format!(
                "the file has format {version}, and this limitry reads up to {RESIZED_FORMAT}"
            ),
        )?;
        let format = if version == RESIZED_FORMAT {
            format - FORMAT + RESIZED_FORMAT
        } else {
            format
        };
        require(
            stored_format != format ^ MANUAL_CLOCK_FLAG,
            "a test's clock and the real one cannot share a file",
        )?;
        require_intact(stored_format == format, "format")?;

        if header[MAX_KEYS_CELL].load() == UNSET {
            // The cells after that of `max_keys` are written only once that cell is set.
            let is_unused = header[TIME_ANCHOR_CELL..]
                .iter()
                .all(|cell| cell.load() == UNSET);
            require_intact(
                is_unused || header[MAX_KEYS_CELL].load() != UNSET,
                "max_keys",
            )?;
            reserve_blocks(
                &file,
                to_byte_count(Layout::new(self.max_keys).get_cell_count()),
            )?;
            header[SEED_CELL].compare_and_swap(UNSET, choose_seed(self.max_keys));
            header[MAX_KEYS_CELL].compare_and_swap(
                UNSET,
                (
                    compute_settings_checksum(&header, self.max_keys as u64),
                    self.max_keys as u64,
                ),
            );
            file.sync_all()?;
        }
        let (checksum, max_keys) = header[MAX_KEYS_CELL].load();
        let seed = header[SEED_CELL].load();
        require_intact(
            checksum == compute_settings_checksum(&header, max_keys)
                && MAX_KEYS.contains(&(max_keys as usize)),
            "seed or max_keys",
        )?;
        let watermark = header[TIME_WATERMARK_CELL].load();
        require_intact(
            watermark == UNSET
                || (watermark.0 == compute_checksum(&[watermark.1])
                    && watermark.1 < MAX_TIME_NANOS),
            "latest time",
        )?;
        let layout = Layout::after_resize(max_keys as usize, read_resized_layout(&header)?);
        let cells = layout.get_cell_count();
        let length = file.metadata()?.len();
        let required_bytes = to_byte_count(cells);
        require(
            length >= required_bytes,
            &format!(
                "the file has been cut short: its size is {length} bytes, expected at least {required_bytes}"
            ),
        )?;
        // A copied file may be sparse.
        reserve_blocks(&file, length)?;

        let skew = decode_skew(header[SKEW_CELL].load());
        let time_offset_nanos = boot.map_or(0, |boot| {
            get_time_offset(&header[TIME_ANCHOR_CELL], boot, clock, watermark.1, skew)
        });
        let memory = Memory::map(&file, cells)?;
        let is_copied_on_write = is_copied_on_write(&file);
        let host_file = HostFile {
            layout,
            handle: Some(FileHandle::new(file)?),
            is_inspection: self.is_inspection,
            has_real_clock: boot.is_some(),
            ..HostFile::new(
                memory,
                max_keys as usize,
                seed,
                clock.clone(),
                time_offset_nanos,
            )
        };
        require_intact(host_file.now() < MAX_TIME_NANOS, "time offset")?;
        // The monitor reads the wall clock first, so that no step falls between the two.
        let monitor = FileMonitor::new(std::path::absolute(&self.path)?, metadata, clock);
        host_file.correct_skew();
        let reset_count = host_file.get_limit_reset_count();
        host_file.applied_reset_count.store(reset_count, Relaxed);
        Ok(OpenResult {
            file: host_file,
            monitor,
            is_copied_on_write,
            has_expected_access: true,
        })
    }
}

/// Returns whether `path` names the open `file`.
pub(super) fn is_at_path(file: &File, path: &Path) -> Result<bool> {
    let file_id = get_file_id(&file.metadata()?);
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        metadata => Ok(get_file_id(&metadata?) == file_id),
    }
}

/// Returns the words of the [`ResizedLayout`] in `header`. Format 1 has none.
fn read_layout_words(header: &[Cell]) -> Vec<u64> {
    let (_, format) = header[FORMAT_CELL].load();
    if format % MANUAL_CLOCK_FLAG != RESIZED_FORMAT {
        return Vec::new();
    }
    let pairs = header[RESIZED_LAYOUT_CELLS].iter().map(Cell::load);
    pairs.flat_map(<[u64; 2]>::from).collect()
}

fn read_resized_layout(header: &[Cell]) -> Result<ResizedLayout> {
    let words = read_layout_words(header);
    require_intact(
        words.iter().all(|&word| word <= MAX_LAYOUT_NUMBER),
        "layout",
    )?;
    let get_number = |index: usize| words.get(index).map_or(0, |&word| word as usize);
    Ok(ResizedLayout {
        archive_line_counts: std::array::from_fn(get_number),
        overflow_bucket_count: get_number(ARCHIVE_COUNT),
    })
}

/// Returns the checksum of `max_keys` and of the other settings in `header`, which never change.
fn compute_settings_checksum(header: &[Cell], max_keys: u64) -> u64 {
    let (_, format) = header[FORMAT_CELL].load();
    let (first, second) = header[SEED_CELL].load();
    let mut words = vec![format, first, second, max_keys];
    words.extend(read_layout_words(header));
    compute_checksum(&words)
}

impl HostFile {
    /// Stores this file's `max_keys` and its `resized` layout in a header that was copied from another
    /// file. No other thread may use this file.
    pub(super) fn write_resized_header(&self, resized: ResizedLayout) {
        let header = &self.memory;
        let store = |index: usize, pair| header[index].compare_and_swap(header[index].load(), pair);
        let clock_flag = header[FORMAT_CELL].load().1 & MANUAL_CLOCK_FLAG;
        store(FORMAT_CELL, (MAGIC, RESIZED_FORMAT | clock_flag));
        let mut numbers = resized.archive_line_counts.to_vec();
        numbers.push(resized.overflow_bucket_count);
        for (index, &[tag, value]) in RESIZED_LAYOUT_CELLS.zip(numbers.as_chunks().0) {
            store(index, (tag as u64, value as u64));
        }
        let max_keys = self.max_keys as u64;
        store(
            MAX_KEYS_CELL,
            (compute_settings_checksum(header, max_keys), max_keys),
        );
    }
}

/// An upper bound on a valid file time: the year 2200.
const MAX_TIME_NANOS: u64 = 230 * 365 * 86_400 * 1_000_000_000;

/// Fails unless `is_valid`, with an error that names the header's damaged `field`.
fn require_intact(is_valid: bool, field: &str) -> Result<()> {
    require(
        is_valid,
        &format!("the file's header is damaged: its {field} is invalid"),
    )
}

/// Fails with `InvalidData` and `message` unless `is_valid`.
fn require(is_valid: bool, message: &str) -> Result<()> {
    if is_valid {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::InvalidData, message))
    }
}

/// One boot of the machine, as this process sees it.
#[derive(Clone, Copy)]
struct Boot {
    /// A checksum of the kernel's boot ID.
    id: u64,
    /// What this process's time namespace adds to the time since the boot, wrapping.
    namespace_offset_nanos: u64,
}

/// Returns the identity of the current boot.
fn read_boot() -> Result<Boot> {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(|error| {
        Error::other(format!(
            "a host file needs Linux's /proc, but reading the boot ID failed: {error}"
        ))
    })?;
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let parts = offsets
        .split_whitespace()
        .skip_while(|&word| word != "boottime")
        .skip(1)
        .take(2);
    let offset_nanos = parts.fold(0_i64, |sum, part| {
        sum.wrapping_mul(1_000_000_000)
            .wrapping_add(part.parse().unwrap_or(0))
    });
    Ok(Boot {
        id: compute_checksum(&id.bytes().map(u64::from).collect::<Vec<_>>()),
        namespace_offset_nanos: offset_nanos.cast_unsigned(),
    })
}

/// Returns the file's time minus the time of `clock`. The first process of each boot stores in
/// `anchor` an offset that matches the wall clock, or `watermark` if the wall clock is behind that.
/// A file whose time was behind by `skew` stays behind, since catching up would refill its buckets.
fn get_time_offset(anchor: &Cell, boot: Boot, clock: &Clock, watermark: u64, skew: i64) -> u64 {
    let process_offset = clock::get_monotonic_offset().wrapping_add(boot.namespace_offset_nanos);
    loop {
        let old @ (checksum, offset) = anchor.load();
        if checksum == compute_checksum(&[boot.id, offset]) {
            return offset.wrapping_sub(process_offset);
        }
        let now = clock.exact_now();
        let file_time = now
            .saturating_sub(skew.max(0).cast_unsigned())
            .max(watermark);
        let offset = process_offset.wrapping_add(file_time.wrapping_sub(now));
        anchor.compare_and_swap(old, (compute_checksum(&[boot.id, offset]), offset));
    }
}
