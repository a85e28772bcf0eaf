//! Gives a host file that no process has open another `max_keys`.
//!
//! The new file has empty maps of the new size, and an [archive](super::archive) of each old map's
//! records that are in use. It is written beside the old file, and renamed over that once it is on
//! the disk. So after a crash, the path has either file, complete. Permits are dropped, since their
//! processes have ended.

use std::fs::{self, File, OpenOptions};
use std::io::{Error, Result};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use super::archive::{Archive, Origin};
use super::bodies::Words;
use super::capacity::{LimitPlans, MAX_CELL_SHARE};
use super::exclusive::{acquire_exclusive_use, verify_exclusive_use};
use super::file::HostFile;
use super::header::raise_time_watermark;
use super::layout::{Layout, ResizedLayout};
use super::map::Map;
use super::memory::Cell;
use super::open::{HostSettings, is_at_path};
use crate::clock::Clock;
use crate::memory::pin;

/// The result of resizing a host file.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct HostResize {
    pub old_max_keys: usize,
    pub new_max_keys: usize,
    /// The keys that have usage, counting each once for each of its rules.
    pub key_count: usize,
}

impl HostSettings {
    /// Gives the file at `path` these settings' `max_keys`. `limits` must fit in the new file. After
    /// an error, the file is unchanged.
    pub(crate) fn resize(&self, limits: &[LimitPlans<'_>], clock: &Clock) -> Result<HostResize> {
        self.try_resize(limits, clock).map_err(|error| {
            Error::new(
                error.kind(),
                format!("cannot resize host.path {:?}: {error}", self.path),
            )
        })
    }

    fn try_resize(&self, limits: &[LimitPlans<'_>], clock: &Clock) -> Result<HostResize> {
        let path = fs::canonicalize(&self.path)?;
        let descriptor = OpenOptions::new().read(true).write(true).open(&path)?;
        acquire_exclusive_use(&descriptor)?;
        if !is_at_path(&descriptor, &path)? {
            return Err(Error::other("another process has just replaced the file"));
        }
        let old = self.map_file(descriptor, clock)?.file;
        let now = old.now();
        let result = HostResize {
            old_max_keys: old.max_keys,
            new_max_keys: self.max_keys,
            key_count: old.iter_used_slots(old.get_key_map(), now).count(),
        };
        if old.max_keys == self.max_keys {
            return Ok(result);
        }

        // Only the holder of the lease writes to this path, so a file there is left from a crash.
        let temporary_path = path.with_added_extension("resizing");
        let _ = fs::remove_file(&temporary_path);
        let replaced = old
            .write_resized(&temporary_path, self.max_keys, limits, now)
            .and_then(|()| verify_exclusive_use(old.get_descriptor()?))
            .and_then(|()| fs::rename(&temporary_path, &path));
        if let Err(error) = replaced {
            let _ = fs::remove_file(&temporary_path);
            return Err(error);
        }
        File::open(path.parent().unwrap_or(&path))?.sync_all()?;
        Ok(result)
    }
}

impl HostFile {
    /// Iterates over the slots of `map` and of its archive whose records are in use at `now`.
    fn iter_used_slots<'a>(
        &'a self,
        map: Map<'a>,
        now: u64,
    ) -> impl Iterator<Item = (&'a Cell, Origin)> {
        let line_count = map.lines.len();
        let lines = map.lines.iter().enumerate();
        let slots = lines.flat_map(move |(line_index, line)| {
            let origin = Origin {
                line_index,
                line_count,
            };
            line.iter().map(move |slot| (slot, origin))
        });
        let has_rules = map.archive.end <= self.layout.get_rule_cell_count();
        let is_idle = move |label, value, time| {
            if has_rules {
                self.is_label_expired(label)
            } else {
                self.is_idle((label, value), time, &pin())
            }
        };
        slots
            .chain(map.get_archive().iter_slots())
            .filter(move |(slot, _)| Map::has_record_in_use(slot.load(), now, &is_idle))
    }

    /// Creates a file for `max_keys` at `path`, with the records that are in use at `now`.
    fn write_resized(
        &self,
        path: &Path,
        max_keys: usize,
        limits: &[LimitPlans<'_>],
        now: u64,
    ) -> Result<()> {
        let count_records = |map| self.iter_used_slots(map, now).count();
        let resized = ResizedLayout {
            archive_line_counts: Self::PERSISTENT_MAPS
                .map(|get_map| Archive::get_line_count(count_records(get_map(self)))),
            // A key's bucket depends on the number of buckets.
            overflow_bucket_count: match count_records(self.get_overflow_map()) {
                0 => 0,
                _ => self.layout.overflow_bucket_count,
            },
        };
        let descriptor = OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        let layout = Layout::after_resize(max_keys, resized);
        let target = self.create_empty_copy(descriptor, max_keys, layout)?;
        self.copy_header(&target);
        target.write_resized_header(resized);
        // Idle records are dropped, so the file's time must never resume before `now`.
        raise_time_watermark(&target.memory, now);
        for get_map in Self::PERSISTENT_MAPS {
            if !self.archive_records(get_map(self), get_map(&target), now) {
                return Err(Error::other(format!(
                    "its rules and usage do not fit a file whose max_keys is {max_keys}"
                )));
            }
        }
        target.check_capacity(limits).map_err(Error::other)?;
        self.copy_statistics_to(&target)?;

        let metadata = self.get_descriptor()?.metadata()?;
        let descriptor = target.get_descriptor()?;
        fchown(descriptor, Some(metadata.uid()), Some(metadata.gid()))?;
        descriptor.set_permissions(metadata.permissions())?;
        descriptor.sync_all()
    }

    /// Copies the records of `source` that are in use at `now` to the archive of `target`. Returns
    /// false if their bodies do not fit.
    fn archive_records(&self, source: Map<'_>, target: Map<'_>, now: u64) -> bool {
        let mut rest = Words::new();
        let mut archive_record = |(slot, origin): (&Cell, Origin)| {
            // A damaged record keeps the tag of its missing body, and so stays damaged.
            let (tag, mut value) = slot.load();
            if let Some(entry) = source.read_wide_slot(slot, &mut rest)
                && let Some((_, first)) = entry.get_label_and_word()
            {
                let expires_at = entry.get_expiry_time() - 1;
                match target.bodies.write(first, &rest, expires_at, now) {
                    Some(body_tag) => value = body_tag,
                    None => return false,
                }
            }
            target.get_archive().insert((tag, value), origin)
        };
        self.iter_used_slots(source, now).all(&mut archive_record)
            && target.bodies.get_used_share(usize::MAX, now) <= MAX_CELL_SHARE
    }
}
