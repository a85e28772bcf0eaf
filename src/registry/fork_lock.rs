//! Prevents `fork` during a reload. A program cannot know when a watcher holds a registry's locks,
//! and a child that inherited those locks in the held state could never reload.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use log::Level;

/// A reload holds the read lock, and a `fork` holds the write lock.
static FORK_LOCK: RwLock<()> = RwLock::new(());

thread_local! {
    static FORK_WRITE_GUARD: Cell<Option<RwLockWriteGuard<'static, ()>>> = const { Cell::new(None) };
    static DEFERRED_MESSAGES: RefCell<Option<Vec<(Level, String)>>> = const { RefCell::new(None) };
    static HOLDS_READ_LOCK: Cell<bool> = const { Cell::new(false) };
}

/// This thread's read lock on [`FORK_LOCK`]. A second one would deadlock with a `fork` that is
/// waiting for the first.
struct ForkReadGuard {
    _lock: RwLockReadGuard<'static, ()>,
}

impl ForkReadGuard {
    fn acquire() -> Self {
        HOLDS_READ_LOCK.set(true);
        Self {
            _lock: FORK_LOCK.read().unwrap_or_else(PoisonError::into_inner),
        }
    }
}

impl Drop for ForkReadGuard {
    fn drop(&mut self) {
        HOLDS_READ_LOCK.set(false);
    }
}

extern "C" fn lock_before_fork() {
    let _ = FORK_WRITE_GUARD.try_with(|write_guard| {
        write_guard.set(Some(
            FORK_LOCK.write().unwrap_or_else(PoisonError::into_inner),
        ))
    });
}

extern "C" fn unlock_after_fork() {
    let _ = FORK_WRITE_GUARD.try_with(Cell::take);
}

/// Runs `operation`, and makes any `fork` wait for it. Its [`log_message`] calls are deferred until
/// afterwards, since a forking thread may already hold the logger's own lock. Calls may be nested,
/// and the outermost one logs.
pub(crate) fn run_without_forks<T>(operation: impl FnOnce() -> T) -> T {
    if HOLDS_READ_LOCK.get() {
        return operation();
    }
    static REGISTER_HANDLERS: Once = Once::new();
    REGISTER_HANDLERS.call_once(|| {
        // SAFETY: the handlers only take and release a lock, on the thread that forks.
        _ = unsafe {
            libc::pthread_atfork(
                Some(lock_before_fork),
                Some(unlock_after_fork),
                Some(unlock_after_fork),
            )
        }
    });
    DEFERRED_MESSAGES.set(Some(Vec::new()));
    let read_guard = ForkReadGuard::acquire();
    let result = operation();
    drop(read_guard);
    for (level, message) in DEFERRED_MESSAGES.take().unwrap_or_default() {
        log_message(level, message);
    }
    result
}

/// Logs `message` at `level`. Inside [`run_without_forks`], the message is deferred until that call
/// ends.
pub(crate) fn log_message(level: Level, message: String) {
    let is_deferred = DEFERRED_MESSAGES.try_with(|deferred| {
        let Some(messages) = &mut *deferred.borrow_mut() else {
            return false;
        };
        messages.push((level, message.clone()));
        true
    });
    if is_deferred != Ok(true) {
        log::log!(target: "limitry::registry", level, "{message}");
    }
}
