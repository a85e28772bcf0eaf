//! Proves that no other process has a file open, with a Linux file lease.
//!
//! The kernel grants a write lease only if the file has no other open description. A mapping keeps
//! its description, so this covers processes in any container, and none has to take a lock. On
//! overlayfs a mapping alone does not count, which is one reason why each process keeps a descriptor.
//! A process that opens the file meanwhile blocks until the lease is released.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Error, ErrorKind, Result};

/// Returns the error for a file that another process has open.
fn create_busy_error() -> Error {
    Error::new(
        ErrorKind::ResourceBusy,
        "the file is in use; stop every process that has it open, and try again",
    )
}

#[cfg(target_os = "linux")]
mod linux {
    use std::os::fd::AsRawFd;

    use super::{Error, ErrorKind, File, Result, create_busy_error};

    /// From asm-generic/fcntl.h.
    const F_SETSIG: libc::c_int = 10;

    fn run_fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> Result<libc::c_int> {
        // SAFETY: the commands of this module take no pointer.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
            -1 => Err(Error::last_os_error()),
            result => Ok(result),
        }
    }

    /// Takes a write lease on `file`, which lasts until its last descriptor and mapping are gone.
    pub(in crate::store::host) fn acquire_exclusive_use(file: &File) -> Result<()> {
        // Another process's `open` signals the holder. SIGIO would end it, and SIGURG is ignored.
        run_fcntl(file, F_SETSIG, libc::SIGURG)?;
        match run_fcntl(file, libc::F_SETLEASE, libc::F_WRLCK) {
            Ok(_) => Ok(()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(create_busy_error()),
            Err(error) => Err(Error::new(
                error.kind(),
                format!(
                    "cannot check that the file is unused, which needs its owner or root, and a file system with leases: {error}"
                ),
            )),
        }
    }

    /// Fails if another process has begun to open `file` since [`acquire_exclusive_use`].
    pub(in crate::store::host) fn verify_exclusive_use(file: &File) -> Result<()> {
        match run_fcntl(file, libc::F_GETLEASE, 0)? {
            libc::F_WRLCK => Ok(()),
            _ => Err(create_busy_error()),
        }
    }
}

#[cfg(target_os = "linux")]
pub(super) use linux::{acquire_exclusive_use, verify_exclusive_use};

#[cfg(not(target_os = "linux"))]
pub(super) fn acquire_exclusive_use(_: &File) -> Result<()> {
    Err(Error::other("a host file needs Linux"))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn verify_exclusive_use(_: &File) -> Result<()> {
    Err(create_busy_error())
}
