//! Watches a rules file by polling its contents. Unlike notifications, polling works through
//! renames, swapped links, bind mounts and network file systems.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use super::write_monitor::WriteMonitor;
use crate::memory::get_fork_count;
use crate::registry::config::{MAX_BYTES, RulesFile};
use crate::registry::fork_lock::run_without_forks;
use crate::spawn::spawn;
use crate::sync::hint::AtomicBool;
use crate::sync::{Relaxed, lock};
use crate::{RegistryError, RegistryErrorKind};

/// A change is applied once two consecutive reads are equal, so that a partially written file is
/// not loaded.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// How often a valid file whose reload failed is retried: Redis may accept its password later, or a
/// limit may lose its handles.
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// How long a writer may keep the file open. Some never close it, and their changes must be applied
/// too.
const OPEN_WRITER_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a file that [looks truncated](looks_truncated) waits for its end. An operator may have
/// deleted the end on purpose.
const TRUNCATED_FILE_TIMEOUT: Duration = Duration::from_secs(10);
/// In a forked child, a file that keeps changing for this many reads is left to the watcher.
const MAX_READ_COUNT: usize = 3;

/// Reads the file at `path`, up to one byte past the maximum size, which is enough to reject it.
pub(crate) fn read_rules_file(path: &Path) -> Result<Vec<u8>, RegistryError> {
    let mut bytes = Vec::new();
    let file = fs::File::open(path).map_err(to_read_error)?;
    file.take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(to_read_error)?;
    Ok(bytes)
}

pub(crate) fn to_read_error(error: io::Error) -> RegistryError {
    // A path that names no file is a mistake in the configuration, like a bad rule.
    let kind = if error.kind() == io::ErrorKind::NotFound {
        RegistryErrorKind::FileNotFound
    } else {
        RegistryErrorKind::System
    };
    RegistryError::new(kind, format!("the rules cannot be read: {error}"))
}

/// The thread that polls a rules file. Dropping the watcher stops the thread.
pub(crate) struct Watcher {
    pub(crate) path: PathBuf,
    /// The unpark that follows the store to this flag makes the store visible.
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    fork_count: u64,
}

impl Watcher {
    /// Starts watching `path` for `catalog`. `loaded` is the file's contents as last loaded, if
    /// those are known.
    pub(crate) fn start(
        path: PathBuf,
        loaded: Option<Vec<u8>>,
        catalog: Weak<Catalog>,
    ) -> Result<Self, RegistryError> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let body = {
            let path = path.clone();
            let is_stopped = is_stopped.clone();
            let write_monitor = WriteMonitor::new(&path);
            move || run_poll_loop(&path, write_monitor, loaded, &catalog, &is_stopped)
        };
        let thread = spawn("limitry-watch", body).map_err(|error| {
            RegistryError::new(
                RegistryErrorKind::System,
                format!("cannot start the thread that watches the rules file: {error}"),
            )
        })?;
        Ok(Self {
            path,
            is_stopped,
            thread: Some(thread),
            fork_count: get_fork_count(),
        })
    }
}

/// Polls `path` and reloads `catalog` after each change from the `loaded` contents, until
/// `is_stopped` is set.
fn run_poll_loop(
    path: &Path,
    mut write_monitor: WriteMonitor,
    loaded: Option<Vec<u8>>,
    catalog: &Weak<Catalog>,
    is_stopped: &AtomicBool,
) {
    // The last read that was applied or reported, and when to retry it if its reload failed.
    let mut handled_read = loaded.map(Ok);
    let mut retry_at = None;
    // A new read that the next one must confirm, and when it was first seen.
    let mut candidate_read = None;
    let mut changed_at = Instant::now();
    let mut has_logged_delay = false;
    let mut next_poll_at = Instant::now() + POLL_INTERVAL;
    while !is_stopped.load(Relaxed) {
        if let Some(sleep_duration) = next_poll_at.checked_duration_since(Instant::now()) {
            thread::park_timeout(sleep_duration);
            continue;
        }
        // This check precedes the read, so that a file that is reported as closed is read
        // completely.
        let is_open = write_monitor.is_being_written(path);
        let current_read = Some(read_rules_file(path));
        let is_retry = current_read == handled_read;
        if is_retry && retry_at.is_none_or(|time| Instant::now() < time) {
            candidate_read = None;
        } else if current_read != candidate_read {
            candidate_read = current_read;
            changed_at = Instant::now();
            has_logged_delay = is_retry;
        } else if let Some((current_read, catalog)) = current_read.zip(catalog.upgrade()) {
            let file = current_read.and_then(|bytes| RulesFile::parse_replacement(&bytes));
            let is_valid = file.is_ok();
            let usable_file = file
                .as_ref()
                .ok()
                .filter(|file| catalog.check_names(file).is_ok());
            let delay = usable_file.and_then(|file| find_reload_delay(file, is_open, &catalog));
            if let Some(ReloadDelay { timeout, cause }) = delay
                && changed_at.elapsed() < timeout
            {
                if !has_logged_delay {
                    log::warn!("{path:?} {cause}, so its reload is delayed by up to {timeout:?}");
                    has_logged_delay = true;
                }
            } else {
                // `reload` logs any error. A retry is skipped while a removed limit is still in
                // use, which has already been logged.
                let has_failed =
                    is_retry && usable_file.is_none() || catalog.reload(file, Some(path)).is_err();
                handled_read = candidate_read.take();
                retry_at = (is_valid && has_failed).then(|| Instant::now() + RETRY_INTERVAL);
            }
        }
        next_poll_at = Instant::now() + POLL_INTERVAL;
    }
}

/// Loads the file at `path` into `catalog` immediately, unless it may be partially written. Returns
/// the file's bytes if those are then the active rules.
///
/// The file's modification time replaces a watcher's earlier reads, so the call sleeps only for a
/// file that has just changed.
pub(crate) fn load_if_complete(path: &Path, catalog: &Catalog) -> Option<Vec<u8>> {
    let read_age = || {
        let modified_at = fs::metadata(path)
            .and_then(|metadata| metadata.modified())
            .ok()?;
        Some(
            modified_at
                .elapsed()
                .unwrap_or_else(|future| future.duration()),
        )
    };
    let mut bytes = read_rules_file(path).ok()?;
    if bytes == run_without_forks(|| lock(&catalog.contents).text.clone()).as_bytes() {
        return Some(bytes);
    }
    for _ in 0..MAX_READ_COUNT {
        let age = read_age()?;
        thread::sleep(POLL_INTERVAL.saturating_sub(age));
        let earlier_bytes = std::mem::replace(&mut bytes, read_rules_file(path).ok()?);
        if bytes != earlier_bytes {
            continue;
        }
        let file = RulesFile::parse_replacement(&bytes).ok()?;
        if find_reload_delay(&file, false, catalog).is_some_and(|delay| age < delay.timeout) {
            return None;
        }
        return catalog.reload(Ok(file), Some(path)).ok().map(|()| bytes);
    }
    None
}

/// How long to wait for the rest of a file that may be partially written.
struct ReloadDelay {
    timeout: Duration,
    /// For the log: a predicate whose subject is the file's path.
    cause: &'static str,
}

/// Returns the delay for `file` if it may be partially written. `is_open` is whether a writer has
/// it open.
fn find_reload_delay(file: &RulesFile, is_open: bool, catalog: &Catalog) -> Option<ReloadDelay> {
    if is_open {
        return Some(ReloadDelay {
            timeout: OPEN_WRITER_TIMEOUT,
            cause: "is still open for writing",
        });
    }
    let active_text = run_without_forks(|| lock(&catalog.contents).text.clone());
    looks_truncated(&file.text, &active_text).then_some(ReloadDelay {
        timeout: TRUNCATED_FILE_TIMEOUT,
        cause: "looks like a truncation of the active rules",
    })
}

/// Returns whether `new` is a prefix of `old`, or is shorter and ends with a line that is in the
/// middle of `old`.
fn looks_truncated(new: &str, old: &str) -> bool {
    let new = list_significant_lines(new);
    let old = list_significant_lines(old);
    let Some((last, earlier)) = new.split_last() else {
        return false;
    };
    let ends_mid_line = old.starts_with(earlier)
        && old.get(earlier.len()).is_some_and(|line| {
            line.strip_prefix(last)
                .is_some_and(|rest| !rest.is_empty() && !rest.trim_start().starts_with('#'))
        });
    let lacks_last_lines = old.last() != Some(last) && old.contains(last);
    ends_mid_line || new.len() < old.len() && (old.starts_with(&new) || lacks_last_lines)
}

fn list_significant_lines(text: &str) -> Vec<&str> {
    text.lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect()
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        match self.thread.take() {
            // In a forked child, the thread belongs to the parent and cannot be joined.
            thread if self.fork_count != get_fork_count() => std::mem::forget(thread),
            // The watcher thread may itself drop the last reference to the registry, and must not
            // join itself.
            Some(thread) if thread.thread().id() != thread::current().id() => {
                thread.thread().unpark();
                let _ = thread.join();
            }
            _ => {}
        }
    }
}
