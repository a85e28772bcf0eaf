//! Releases one limit's permits, also those from a host file that has been replaced since.

use std::sync::Arc;

use once_cell::race::OnceBox;

use super::process_leases::ProcessLeases;
use crate::key::KeyHash;
use crate::store::Lease;

/// One limit's permits in a host file, and in each file that has replaced it.
pub(crate) struct HostPermits {
    leases: Arc<ProcessLeases>,
    salt: u64,
    successor: OnceBox<Self>,
}

impl HostPermits {
    pub(super) fn new(leases: Arc<ProcessLeases>, salt: u64) -> Self {
        Self {
            leases,
            salt,
            successor: OnceBox::new(),
        }
    }

    fn iter_files(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |permits| permits.successor.get())
    }

    /// Adds `permits`, unless they are in a file that this list has already. Only one thread at a
    /// time may call it.
    pub(crate) fn append(&self, permits: Self) {
        if !self
            .iter_files()
            .any(|known| Arc::ptr_eq(&known.leases, &permits.leases))
            && let Some(last) = self.iter_files().last()
        {
            last.successor.get_or_init(|| Box::new(permits));
        }
    }

    /// Releases `lease` in the file that issued it, and in each later one, which may be a copy that
    /// has it too.
    pub(crate) fn release(&self, key: KeyHash, lease: Lease) {
        let mut is_released = false;
        for Self { leases, salt, .. } in self.iter_files() {
            if is_released {
                leases.release_copy(key.fingerprint() ^ salt, lease);
            } else {
                is_released = leases.release_permit(key.fingerprint() ^ salt, lease);
            }
        }
    }
}
