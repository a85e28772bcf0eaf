//! Starts the library's threads, which receive none of the program's signals, and whose code is
//! never unloaded.
//!
//! A signal that is sent to a process goes to any thread that has not blocked it. So a program that
//! blocks one in its own threads, to read it with `sigwait` or a `signalfd`, would otherwise have
//! it delivered to a library thread.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::thread::{Builder, JoinHandle};
use std::{io, mem, ptr};

use crate::sync::Relaxed;
use crate::sync::hint::AtomicBool;

/// The synchronous signals, which a thread raises by its own instructions. If blocked, they would
/// end the process without running the program's handler.
const FAULT_SIGNALS: [libc::c_int; 6] = [
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// Makes `dlclose` leave the shared object that has `address` in memory. This does nothing for the
/// program's own executable, or for a static one.
#[doc(hidden)]
pub fn prevent_unloading(address: *const c_void) {
    // SAFETY: all zeros is a `Dl_info`, and the name that `dladdr` gives is NUL-terminated.
    // `RTLD_NOLOAD` runs no code.
    unsafe {
        let mut object: libc::Dl_info = mem::zeroed();
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        if libc::dladdr(address.cast_mut(), &raw mut object) != 0
            && !object.dli_fname.is_null()
            && libc::dlopen(object.dli_fname, flags).is_null()
        {
            // The program's next `dlerror` must not report this.
            libc::dlerror();
        }
    }
}

/// Runs `body` on a new thread called `name`, with all asynchronous signals blocked. A thread
/// inherits its creator's signal mask, so the caller blocks the signals while it spawns. The new
/// thread therefore never has them unblocked.
pub(crate) fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    // Joining a thread cannot make unloading safe: a thread may drop the last handle itself, or a
    // handle may never be freed. The flag guards no memory, and is not a `Once`, which a forked
    // child could inherit while it is running.
    static IS_UNLOADING_PREVENTED: AtomicBool = AtomicBool::new(false);
    if !IS_UNLOADING_PREVENTED.load(Relaxed) {
        prevent_unloading(ptr::from_ref(&IS_UNLOADING_PREVENTED).cast());
        IS_UNLOADING_PREVENTED.store(true, Relaxed);
    }
    let builder = Builder::new().name(name.into());
    // SAFETY: all zeros is a `sigset_t`, and each set is valid for its calls.
    let old_mask = unsafe {
        let mut blocked = mem::zeroed();
        let mut old_mask = mem::zeroed();
        libc::sigfillset(&raw mut blocked);
        for fault in FAULT_SIGNALS {
            libc::sigdelset(&raw mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut old_mask);
        old_mask
    };
    let thread = builder.spawn(body);
    // SAFETY: the set is valid for the read.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const old_mask, ptr::null_mut()) };
    thread
}
