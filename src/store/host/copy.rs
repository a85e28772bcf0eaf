//! Copies a host file while other threads and processes go on using it.

use super::file::HostFile;
use super::header::HEADER_CELL_COUNT;

impl HostFile {
    /// Copies the header and every record to `target`, which has the same layout, is all zeros, and
    /// has no other user.
    pub(super) fn copy_to(&self, target: &Self) {
        self.copy_header(target);
        // The catalog comes last, so that it has the generation of every key that was copied.
        for get_map in [
            Self::get_key_map,
            Self::get_overflow_map,
            Self::get_lockout_map,
            Self::get_lease_map,
            Self::get_name_map,
            Self::get_catalog_map,
        ] {
            get_map(self).copy_to(get_map(target), self.now());
        }
    }

    /// Copies the header to `target`, whose header is all zeros.
    pub(super) fn copy_header(&self, target: &Self) {
        for (cell, target_cell) in self.memory[..HEADER_CELL_COUNT]
            .iter()
            .zip(target.memory.iter())
        {
            target_cell.compare_and_swap((0, 0), cell.load());
        }
    }
}
