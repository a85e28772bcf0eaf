//! Writes a host file that has been deleted back to its path, from the mapping that this process
//! still has.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{ErrorKind, Result};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::{disable_copy_on_write, reserve_blocks};
use super::file::HostFile;
use super::header::{GENERATION_COUNT_CELL, SERIAL_COUNT_CELL, raise_value};
use super::layout::Layout;
use super::memory::{Cell, Memory};
use super::statistics::FileHandle;
use crate::key::Secret;

/// Linux follows at most this many symbolic links in one path.
const MAX_SYMBOLIC_LINKS: usize = 40;

/// Returns the path at which opening `path` would create a file. Unlike `fs::canonicalize`, it
/// accepts a dangling link.
fn resolve_symbolic_links(path: &Path) -> PathBuf {
    let read_target = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let paths = std::iter::successors(Some(path.to_owned()), read_target);
    paths
        .take(1 + MAX_SYMBOLIC_LINKS)
        .last()
        .unwrap_or_default()
}

impl HostFile {
    /// Creates a copy of this file at `path`, with the owner and mode in `metadata`. Returns false
    /// if another process has put a file there first. No process can open the copy before it is
    /// complete.
    pub(crate) fn restore(&self, path: &Path, metadata: &Metadata) -> Result<bool> {
        let path = &resolve_symbolic_links(path);
        let temporary_path = path.with_added_extension(format!("{:016x}", Secret::new_seed().0));
        let copy = OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary_path)?;
        let linked = self
            .write_copy(&copy, metadata)
            .and_then(|()| fs::hard_link(&temporary_path, path));
        let _ = fs::remove_file(&temporary_path);
        match linked {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            linked => linked.map(|()| true),
        }
    }

    /// Reserves the cells of `layout` in the empty file `descriptor`, and maps them with this file's
    /// secret and time.
    pub(super) fn create_empty_copy(
        &self,
        descriptor: File,
        max_keys: usize,
        layout: Layout,
    ) -> Result<Self> {
        disable_copy_on_write(&descriptor);
        let cell_count = layout.get_cell_count();
        reserve_blocks(&descriptor, (cell_count * size_of::<Cell>()) as u64)?;
        let memory = Memory::map(&descriptor, cell_count)?;
        Ok(Self {
            handle: Some(FileHandle::new(descriptor)?),
            ..self.wrap_other_memory(memory, max_keys, layout)
        })
    }

    /// Returns a file in `memory` with this file's secret and time.
    pub(super) fn wrap_other_memory(
        &self,
        memory: Memory,
        max_keys: usize,
        layout: Layout,
    ) -> Self {
        let clock = self.clock.clone();
        Self {
            layout,
            secret: self.secret.clone(),
            is_inspection: self.is_inspection,
            has_real_clock: self.has_real_clock,
            ..Self::new(memory, max_keys, (0, 0), clock, self.time_offset_nanos)
        }
    }

    fn write_copy(&self, copy: &File, metadata: &Metadata) -> Result<()> {
        let target =
            self.create_empty_copy(copy.try_clone()?, self.max_keys, self.layout.clone())?;
        self.copy_to(&target);
        // Usage must be restored even if the statistics cannot be.
        let _ = self.copy_statistics_to(&target);
        // Only root can change a file's owner, and only a member of a group can assign the file to
        // that group.
        let _ = fchown(copy, None, Some(metadata.gid()));
        let _ = fchown(copy, Some(metadata.uid()), None);
        copy.set_permissions(metadata.permissions())?;
        target.flush_catalog();
        Ok(())
    }

    /// Records that this process has moved to `successor`, so that its permits from this file are
    /// renewed there too.
    pub(crate) fn set_successor(&self, successor: Arc<Self>) {
        self.successor.get_or_init(|| Box::new(successor));
    }

    /// Makes the numbers that are allocated from this file higher than those from `predecessor`, so
    /// that a process can distinguish its permits in the two files, and a reset in this file
    /// invalidates an earlier reservation.
    pub(crate) fn continue_counters_from(&self, predecessor: &Self) {
        for index in [GENERATION_COUNT_CELL, SERIAL_COUNT_CELL] {
            raise_value(&self.memory[index], predecessor.memory[index].load().1);
        }
    }
}
