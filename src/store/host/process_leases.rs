//! Acquires and releases one process's permits in a host file, and reports them to its renewer.

use std::sync::Arc;

use super::file::HostFile;
use super::leases::{
    HOLDER_SHIFT, PERMIT_MASK, SERIAL_BITS, count_permits, encode_hold, get_expiry_word,
};
use super::renewer::Renewer;
use crate::store::{CounterError, Lease};

/// One process's permits in a file.
pub(super) struct ProcessLeases {
    file: Arc<HostFile>,
    pub(super) renewer: Renewer,
}

impl ProcessLeases {
    pub(super) fn new(file: Arc<HostFile>) -> Self {
        Self {
            renewer: Renewer::new(file.clone()),
            file,
        }
    }

    pub(super) fn get_permit_count(&self, key: u64) -> Result<u64, CounterError> {
        self.file
            .update_leases(key, |leases, _| (count_permits(leases), false))
    }

    /// Acquires a permit that lasts for `hold_nanos` from each renewal, unless `key` has
    /// `max_permits`.
    pub(super) fn acquire_permit(
        &self,
        key: u64,
        max_permits: u64,
        hold_nanos: u64,
    ) -> Result<Option<Lease>, CounterError> {
        let prefix =
            self.renewer.get_holder() << (HOLDER_SHIFT - SERIAL_BITS) | encode_hold(hold_nanos);
        let acquired = self.file.update_leases(key, |leases, now| {
            if count_permits(leases) >= max_permits {
                return (Ok(None), false);
            }
            let expiry_time = get_expiry_word(now, hold_nanos);
            let own_lease = leases
                .as_chunks_mut()
                .0
                .iter_mut()
                .find(|[number, _]| number >> SERIAL_BITS == prefix);
            if let Some([number, word]) = own_lease {
                *word = expiry_time.max(*word & !PERMIT_MASK) + (*word & PERMIT_MASK) + 1;
                return (Ok(Some(Lease(*number))), true);
            }
            let number = prefix << SERIAL_BITS | (self.file.allocate_serial() % (1 << SERIAL_BITS));
            match leases.try_extend_from_slice(&[number, expiry_time + 1]) {
                Ok(()) => (Ok(Some(Lease(number))), true),
                Err(_) => (Err(CounterError::NoCapacity), false),
            }
        })??;
        if acquired.is_some() {
            self.renewer.add_permit();
        }
        Ok(acquired)
    }

    /// Releases a permit that `acquire_permit` returned for `key`. Returns false for any other
    /// permit, so a forked child does not release its parent's permits.
    pub(super) fn release_permit(&self, key: u64, Lease(number): Lease) -> bool {
        if !self.renewer.is_holder(number >> HOLDER_SHIFT) {
            return false;
        }
        match self.file.release_lease(key, number) {
            Ok(()) => self.renewer.remove_permit(),
            Err(_) => self.renewer.release_later(key, number),
        }
        true
    }

    /// Releases a permit that was copied from an earlier file. If this fails, the copy expires once
    /// the original lease has ended.
    pub(super) fn release_copy(&self, key: u64, Lease(number): Lease) {
        let _ = self.file.release_lease(key, number);
    }
}
