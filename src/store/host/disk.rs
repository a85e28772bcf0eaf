//! Allocates a disk block for each page of a host file. Writing to a mapped page that needs a new
//! block raises SIGBUS once the disk is full.

#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
pub(super) use linux::{disable_copy_on_write, is_copied_on_write, reserve_blocks};
#[cfg(not(target_os = "linux"))]
pub(super) use unsupported::{disable_copy_on_write, is_copied_on_write, reserve_blocks};

#[cfg(not(target_os = "linux"))]
mod unsupported {
    use std::fs::File;
    use std::io;

    pub(in crate::store::host) fn disable_copy_on_write(_: &File) {}

    pub(in crate::store::host) fn is_copied_on_write(_: &File) -> bool {
        false
    }

    pub(in crate::store::host) fn reserve_blocks(_: &File, _: u64) -> io::Result<()> {
        Err(io::Error::other("a host file needs Linux"))
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::io::{self, Write};
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;

    /// From linux/fs.h. A file cannot have both this flag and `FS_NOCOW_FL`.
    const FS_COMPR_FL: libc::c_int = 0x4;
    const FS_NOCOW_FL: libc::c_int = 0x80_0000;
    const APPEND_BYTES: u64 = 1 << 20;

    /// Returns the inode flags of `file`, if it is on btrfs.
    fn read_btrfs_flags(file: &File) -> Option<libc::c_int> {
        let mut flags: libc::c_int = 0;
        // SAFETY: all zeros is a `statfs`, and each pointer is valid for its write.
        let is_read = unsafe {
            let mut file_system: libc::statfs = std::mem::zeroed();
            libc::fstatfs(file.as_raw_fd(), &raw mut file_system) == 0
                && i128::from(file_system.f_type) == i128::from(libc::BTRFS_SUPER_MAGIC)
                && libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETFLAGS, &raw mut flags) == 0
        };
        is_read.then_some(flags)
    }

    /// Makes btrfs overwrite the blocks of `file` in place. The call takes effect only on an empty
    /// file, and only for the file's owner.
    pub(in crate::store::host) fn disable_copy_on_write(file: &File) {
        if let Some(flags) = read_btrfs_flags(file) {
            let flags = flags & !FS_COMPR_FL | FS_NOCOW_FL;
            // SAFETY: the pointer is valid for the read.
            unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_SETFLAGS, &raw const flags) };
        }
    }

    /// Returns whether `file` is on btrfs, and needs a new block for each write.
    pub(in crate::store::host) fn is_copied_on_write(file: &File) -> bool {
        read_btrfs_flags(file).is_some_and(|flags| flags & FS_NOCOW_FL == 0)
    }

    /// Makes `file` at least `bytes` long, with a block for each page. The existing contents do not
    /// change.
    pub(in crate::store::host) fn reserve_blocks(file: &File, bytes: u64) -> io::Result<()> {
        let missing_bytes = bytes.saturating_sub(file.metadata()?.blocks() * 512);
        // SAFETY: all zeros is a `statvfs`, which is valid for the write.
        let has_too_few_blocks = unsafe {
            let mut disk = std::mem::zeroed();
            libc::fstatvfs(file.as_raw_fd(), &raw mut disk) == 0
                && disk.f_blocks > 0
                && disk.f_bfree.saturating_mul(disk.f_frsize) < missing_bytes
        };
        // An `fallocate` that fails partway would keep all the remaining disk space allocated.
        if has_too_few_blocks {
            return Err(io::Error::from_raw_os_error(libc::ENOSPC));
        }
        // SAFETY: the call takes no pointer.
        while unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, bytes.cast_signed()) } != 0 {
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::EINTR) => {}
                Some(libc::EOPNOTSUPP) => return append_zeros(file, bytes),
                _ => return Err(error),
            }
        }
        Ok(())
    }

    /// Extends `file` to at least `bytes` on a file system that has no `fallocate`, such as ext3.
    /// Unlike glibc's `posix_fallocate`, appending cannot overwrite what another process has stored
    /// meanwhile.
    fn append_zeros(mut file: &File, bytes: u64) -> io::Result<()> {
        // SAFETY: the call takes no pointer.
        if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_APPEND) } != 0 {
            return Err(io::Error::last_os_error());
        }
        while let missing_bytes @ 1.. = bytes.saturating_sub(file.metadata()?.len()) {
            file.write_all(&vec![0; missing_bytes.min(APPEND_BYTES) as usize])?;
        }
        // SAFETY: the call takes no pointer.
        let sparse_offset = unsafe { libc::lseek(file.as_raw_fd(), 0, libc::SEEK_HOLE) };
        if u64::try_from(sparse_offset).is_ok_and(|offset| offset < bytes) {
            return Err(io::Error::other(format!(
                "the file is sparse at offset {sparse_offset}, and its file system has no fallocate; replace the file with a copy from cp --sparse=never"
            )));
        }
        Ok(())
    }
}
