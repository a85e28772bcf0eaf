//! Detects that an open host file is no longer at its path, or that the wall clock has been
//! stepped.
//!
//! The monitor has no thread, which a forked worker would lose. Calls on the general path poll it,
//! and a busy counter takes that path once a second. A poll takes no lock. The atomics here only
//! schedule further checks, so relaxed is enough.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::header::compute_checksum;
use crate::clock::{self, Clock};
use crate::sync::Relaxed;
use crate::sync::hint::AtomicU64;

const POLL_INTERVAL_NANOS: u64 = 100_000_000;
const RETRY_INTERVAL_NANOS: u64 = 1_000_000_000;
const MIN_CLOCK_STEP_NANOS: u64 = 500_000_000;

pub(crate) struct FileMonitor {
    /// The file's path. It is absolute, since the process may change its working directory.
    pub(crate) path: PathBuf,
    /// The metadata of the first file that was opened, which gives a copy its owner and mode.
    pub(crate) metadata: Metadata,
    file_id: AtomicU64,
    /// Identifies the root directory, since after a `chroot`, `path` names another file.
    root_id: Option<u64>,
    next_poll_at: AtomicU64,
    /// The wall clock minus this process's clock at the last step, wrapping.
    wall_clock_offset: AtomicU64,
}

/// What is at a host file's path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PathStatus {
    /// The open file is still at the path, or this process cannot determine what is.
    Unchanged,
    Missing,
    Replaced,
}

pub(super) fn get_file_id(metadata: &Metadata) -> u64 {
    compute_checksum(&[metadata.dev(), metadata.ino()])
}

fn read_root_id() -> Option<u64> {
    fs::metadata("/").ok().as_ref().map(get_file_id)
}

fn read_wall_clock_offset(clock: &Clock) -> u64 {
    clock::read_wall_time().wrapping_sub(clock.exact_now())
}

impl FileMonitor {
    /// `metadata` is that of the file that has been opened at `path`.
    pub(super) fn new(path: PathBuf, metadata: Metadata, clock: &Clock) -> Self {
        Self {
            path,
            file_id: AtomicU64::new(get_file_id(&metadata)),
            metadata,
            root_id: read_root_id(),
            next_poll_at: AtomicU64::new(clock.now().saturating_add(POLL_INTERVAL_NANOS)),
            wall_clock_offset: AtomicU64::new(read_wall_clock_offset(clock)),
        }
    }

    /// Returns true to one caller in each interval, who should then poll.
    #[inline]
    pub(crate) fn claim_poll(&self, now: u64) -> bool {
        let due_at = self.next_poll_at.load(Relaxed);
        let next_due_at = now.saturating_add(POLL_INTERVAL_NANOS);
        now >= due_at
            && self
                .next_poll_at
                .compare_exchange(due_at, next_due_at, Relaxed, Relaxed)
                .is_ok()
    }

    /// Delays the next poll, after a poll whose result could not be handled.
    pub(crate) fn back_off(&self, now: u64) {
        self.next_poll_at
            .store(now.saturating_add(RETRY_INTERVAL_NANOS), Relaxed);
    }

    pub(crate) fn read_status(&self) -> PathStatus {
        let status = match fs::metadata(&self.path) {
            Ok(metadata) if get_file_id(&metadata) != self.file_id.load(Relaxed) => {
                PathStatus::Replaced
            }
            Err(error) if error.kind() == ErrorKind::NotFound => PathStatus::Missing,
            _ => return PathStatus::Unchanged,
        };
        if read_root_id() == self.root_id {
            status
        } else {
            PathStatus::Unchanged
        }
    }

    /// Monitors the file of `other` from now on.
    pub(crate) fn switch_to_file(&self, other: &Self) {
        self.file_id.store(other.file_id.load(Relaxed), Relaxed);
    }

    /// Returns whether the wall clock has been stepped since this last returned true.
    pub(crate) fn detect_clock_step(&self, clock: &Clock) -> bool {
        let offset = read_wall_clock_offset(clock);
        let step = offset
            .wrapping_sub(self.wall_clock_offset.load(Relaxed))
            .cast_signed();
        let is_stepped =
            clock.get_manual_time().is_none() && step.unsigned_abs() >= MIN_CLOCK_STEP_NANOS;
        if is_stepped {
            self.wall_clock_offset.store(offset, Relaxed);
        }
        is_stepped
    }
}
