//! The thread that renews one process's [leases](super::leases) in a host file.
//!
//! The thread finds the leases in the file by their numbers, so acquiring and releasing a permit
//! take no lock and allocate nothing. The thread starts when an in-flight rule is loaded, and ends
//! with the last limit that uses it. A forked child starts its own with its first permit.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::file::HostFile;
use super::header::{GENERATION_COUNT_CELL, fetch_increment};
use crate::memory::{Stack, get_fork_count};
use crate::sync::hint::{AtomicBool, AtomicU64};
use crate::sync::{Acquire, Relaxed, Release, lock};

const RENEWALS_PER_HOLD: u64 = 3;
/// The highest bit of a lease's number, which no earlier release sets in its own.
const HOLDER_FLAG: u64 = 1 << 31;

pub(super) struct Renewer {
    shared: Arc<SharedState>,
    /// The fork count of the process that the thread runs in, in the high half, and that process's
    /// holder ID in the low half.
    owner: AtomicU64,
    /// Locked only to load rules, and once after a fork.
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// The state that the renewal thread shares with callers. The counts only decide when to scan the
/// file, so relaxed is enough.
struct SharedState {
    file: Arc<HostFile>,
    permit_count: AtomicU64,
    min_hold_nanos: AtomicU64,
    /// The keys and lease numbers of releases that found no space in the file.
    failed_releases: Stack<(u64, u64)>,
    is_stopped: AtomicBool,
}

impl SharedState {
    fn run_renewals(&self, holder: u64) {
        loop {
            let interval_nanos = self.min_hold_nanos.load(Relaxed) / RENEWALS_PER_HOLD;
            std::thread::park_timeout(Duration::from_nanos(interval_nanos));
            if self.is_stopped.load(Acquire) {
                return;
            }
            for (key, number) in self.failed_releases.take_all() {
                if self.file.release_lease(key, number).is_ok() {
                    self.permit_count.fetch_sub(1, Relaxed);
                } else {
                    self.failed_releases.push((key, number));
                }
            }
            if self.permit_count.load(Relaxed) > 0 {
                self.file.renew_leases(holder);
            }
        }
    }
}

impl Renewer {
    pub(super) fn new(file: Arc<HostFile>) -> Self {
        let shared = SharedState {
            file,
            permit_count: AtomicU64::new(0),
            min_hold_nanos: AtomicU64::new(u64::MAX),
            failed_releases: Stack::new(),
            is_stopped: AtomicBool::new(false),
        };
        Self {
            shared: Arc::new(shared),
            owner: AtomicU64::new(0),
            thread: Mutex::new(None),
        }
    }

    /// Starts the thread if necessary, and makes it renew often enough for leases that last
    /// `hold_nanos`.
    pub(super) fn add_hold(&self, hold_nanos: u64) {
        let old_hold_nanos = self.shared.min_hold_nanos.fetch_min(hold_nanos, Relaxed);
        self.get_holder();
        if let Some(thread) = lock(&self.thread)
            .as_ref()
            .filter(|_| hold_nanos < old_hold_nanos)
        {
            thread.thread().unpark();
        }
    }

    /// Returns this process's holder ID, if it has one yet.
    fn get_current_holder(&self) -> Option<u64> {
        let owner = self.owner.load(Acquire);
        (owner != 0 && owner >> 32 == get_fork_count()).then_some(owner % (1 << 32))
    }

    /// Returns the holder ID that identifies this process in its lease numbers.
    pub(super) fn get_holder(&self) -> u64 {
        self.get_current_holder()
            .unwrap_or_else(|| self.start_thread())
    }

    pub(super) fn is_holder(&self, holder: u64) -> bool {
        self.get_current_holder() == Some(holder)
    }

    #[cold]
    fn start_thread(&self) -> u64 {
        let mut thread = lock(&self.thread);
        if let Some(holder) = self.get_current_holder() {
            return holder;
        }
        // After a fork, the handle and the counts are those of the parent, whose thread does not
        // exist in the child.
        std::mem::forget(thread.take());
        self.shared.permit_count.store(0, Relaxed);
        self.shared.failed_releases.take_all().for_each(drop);
        let holder = HOLDER_FLAG
            | (fetch_increment(&self.shared.file.memory[GENERATION_COUNT_CELL]) % HOLDER_FLAG);
        if !cfg!(limitry_loom) {
            let shared = self.shared.clone();
            let spawned =
                crate::spawn::spawn("limitry-leases", move || shared.run_renewals(holder));
            #[cfg(feature = "rules")]
            if let Err(error) = &spawned {
                log::error!(
                    "permits in the host file will expire, because no thread could be started to renew them: {error}"
                );
            }
            *thread = spawned.ok();
        }
        self.owner.store(get_fork_count() << 32 | holder, Release);
        holder
    }

    pub(super) fn add_permit(&self) {
        self.shared.permit_count.fetch_add(1, Relaxed);
    }

    pub(super) fn remove_permit(&self) {
        self.shared.permit_count.fetch_sub(1, Relaxed);
    }

    /// Queues the release of one permit from the lease of `key` with `lease_number`, for the thread
    /// to retry.
    pub(super) fn release_later(&self, key: u64, lease_number: u64) {
        self.shared.failed_releases.push((key, lease_number));
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        let Some(thread) = lock(&self.thread).take() else {
            return;
        };
        if self.get_current_holder().is_none() {
            return std::mem::forget(thread);
        }
        self.shared.is_stopped.store(true, Release);
        thread.thread().unpark();
        let _ = thread.join();
    }
}
