//! The only file that names the atomics: std's, or loom's when `loom-tests` compiles this crate.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(limitry_loom))]
pub(crate) use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, compiler_fence, fence,
};

#[cfg(limitry_loom)]
pub(crate) use loom_shim::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};

/// A pointer that is set once. Loom explores it only in the model of `AppendMap`, which has its own.
pub(crate) use once_cell::race::OnceBox;

/// Atomics for statistics, serial numbers, reference counts and hints about when to run
/// maintenance. No decision depends on their orders, and loom does not explore them, which would
/// multiply its work a thousandfold.
pub(crate) mod hint {
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
}

/// Returns `shipped`, or `under_loom` in the models, where two keys must be enough to force a
/// rebuild.
pub(crate) const fn select_size(shipped: usize, under_loom: usize) -> usize {
    if cfg!(limitry_loom) {
        under_loom
    } else {
        shipped
    }
}

/// Locks `mutex` and ignores poisoning. The data under this crate's locks is consistent between
/// statements, so a panic cannot corrupt it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
