//! Advances the epoch, and frees the garbage that no pinned thread can reach.

use super::garbage::Garbage;
use super::process::{get_domain, run_collector_fence};
use crate::sync::{Relaxed, select_size};

/// One collection frees about this many bytes, because the OS takes about 100 µs to free a
/// megabyte.
const BYTES_PER_COLLECTION: usize = 1 << 20;
/// The amount of garbage that justifies a collection, which interrupts other cores.
pub(crate) const COLLECT_BYTES: usize = 64 << 10;

/// The garbage that remains after a collection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backlog {
    None,
    /// More can be freed at once.
    Ready,
    /// The remaining objects may still be reachable by a pinned thread.
    Blocked,
}

impl Garbage {
    /// Frees some of the objects that no thread can reach. If the caller is pinned, its own pin
    /// also blocks freeing.
    pub(crate) fn collect(&self) -> Backlog {
        self.collect_up_to(0)
    }

    /// Like [`collect`](Self::collect), but frees up to about `bytes` if that is more than
    /// `BYTES_PER_COLLECTION`.
    pub(crate) fn collect_up_to(&self, bytes: usize) -> Backlog {
        if self.top.load(Relaxed).is_null() {
            return Backlog::None;
        }
        let nodes = self.take_all();
        let new_epoch = get_domain().advance_epoch();
        // If the OS fails to fence the readers, the new epoch proves nothing.
        let epoch = run_collector_fence().then_some(new_epoch);
        let min_pinned_epoch = get_domain().get_min_pinned_epoch();
        let mut freed_bytes = 0;
        let mut backlog = Backlog::None;
        for mut node in nodes {
            node.safe_epoch = node.safe_epoch.or(epoch);
            let is_unreachable = node
                .safe_epoch
                .is_some_and(|safe_epoch| safe_epoch <= min_pinned_epoch);
            if is_unreachable && freed_bytes < bytes.max(BYTES_PER_COLLECTION) {
                freed_bytes += node.bytes;
                // SAFETY: every thread that was pinned when the object was unlinked has unpinned
                // since.
                unsafe { (node.free)(node.object) };
                continue;
            }
            backlog = if is_unreachable || backlog == Backlog::Ready {
                Backlog::Ready
            } else {
                Backlog::Blocked
            };
            self.push(node);
        }
        self.bytes.fetch_sub(freed_bytes, Relaxed);
        backlog
    }
}

/// Retires `object` to the process-wide garbage, for a structure that is too small to have its own.
/// That garbage is collected each time that it has grown by `COLLECT_BYTES`.
///
/// # Safety
/// `object` must have come from `Block::into_raw`, be retired only once, and be unreachable for a
/// thread that pins now.
pub(crate) unsafe fn retire<T: Send + 'static>(object: *mut T, bytes: usize) {
    let garbage = &get_domain().garbage;
    // SAFETY: the caller upholds this function's safety contract.
    unsafe { garbage.retire(object, bytes) };
    if garbage.get_byte_count() % select_size(COLLECT_BYTES, 1) < bytes {
        garbage.collect();
    }
}
