//! A mapped file, as cells of two words that change together.
//!
//! Rust has no 128-bit atomics, and portable-atomic's may take a lock that other processes do not
//! see. So the operations are in assembly. Loads acquire, and a swap acquires and releases.

#![allow(unsafe_code)]

use std::arch::asm;
use std::fs::File;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::{io, slice};

use crate::sync::{Acquire, AtomicU64};

/// A tag and a value.
pub(super) type Pair = (u64, u64);

#[repr(C, align(16))]
pub(super) struct Cell([AtomicU64; 2]);

impl Cell {
    #[inline(always)]
    pub(super) fn load_tag(&self) -> u64 {
        self.0[0].load(Acquire)
    }

    /// Returns the words of `cells`, for use one at a time.
    #[inline(always)]
    pub(super) fn as_words(cells: &[Self]) -> &[AtomicU64] {
        // SAFETY: a cell is two words with no padding.
        unsafe { slice::from_raw_parts(cells.as_ptr().cast(), 2 * cells.len()) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Cell {
    #[inline(always)]
    pub(super) fn load(&self) -> Pair {
        let (tag, value);
        // SAFETY: the cell is aligned. Intel and AMD promise that this load is atomic on any
        // processor with AVX. On an older one, a torn pair would fail its swap.
        unsafe {
            asm!(
                "movdqa {vector}, [{cell}]",
                "movq {tag}, {vector}",
                "punpckhqdq {vector}, {vector}",
                "movq {value}, {vector}",
                cell = in(reg) self,
                vector = out(xmm_reg) _,
                tag = lateout(reg) tag,
                value = lateout(reg) value,
                options(nostack, preserves_flags),
            );
        }
        (tag, value)
    }

    /// Stores `new` if the cell holds `old`, and returns whether it did.
    #[inline(always)]
    pub(super) fn compare_and_swap(&self, old: Pair, new: Pair) -> bool {
        let is_swapped: u64;
        // SAFETY: the cell is aligned. The compiler reserves rbx, so the code saves and restores
        // it.
        unsafe {
            asm!(
                "xchg r8, rbx",
                "lock cmpxchg16b [rdi]",
                "mov rbx, r8",
                "sete al",
                in("rdi") self,
                inout("r8") new.0 => _,
                in("rcx") new.1,
                inout("rax") old.0 => is_swapped,
                inout("rdx") old.1 => _,
                options(nostack),
            );
        }
        is_swapped as u8 != 0
    }
}

#[cfg(target_arch = "aarch64")]
impl Cell {
    #[inline(always)]
    pub(super) fn load(&self) -> Pair {
        self.exchange((0, 0), (0, 0))
    }

    #[inline(always)]
    pub(super) fn compare_and_swap(&self, old: Pair, new: Pair) -> bool {
        self.exchange(old, new) == old
    }

    /// A pair is read atomically only if it is then stored, so one that differs from `old` is
    /// stored again.
    #[inline(always)]
    fn exchange(&self, old: Pair, new: Pair) -> Pair {
        let (tag, value);
        // SAFETY: the cell is aligned.
        unsafe {
            asm!(
                "2: ldaxp {tag}, {value}, [{cell}]",
                "cmp {tag}, {old_tag}",
                "ccmp {value}, {old_value}, #0, eq",
                "csel {next_tag}, {new_tag}, {tag}, eq",
                "csel {next_value}, {new_value}, {value}, eq",
                "stlxp {failed:w}, {next_tag}, {next_value}, [{cell}]",
                "cbnz {failed:w}, 2b",
                cell = in(reg) self,
                old_tag = in(reg) old.0,
                old_value = in(reg) old.1,
                new_tag = in(reg) new.0,
                new_value = in(reg) new.1,
                tag = out(reg) tag,
                value = out(reg) value,
                next_tag = out(reg) _,
                next_value = out(reg) _,
                failed = out(reg) _,
                options(nostack),
            );
        }
        (tag, value)
    }
}

/// On other architectures, mapping a file fails, so no cell exists.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl Cell {
    pub(super) fn load(&self) -> Pair {
        unreachable!()
    }

    pub(super) fn compare_and_swap(&self, _: Pair, _: Pair) -> bool {
        unreachable!()
    }
}

/// An owned mapping: its start, and its length in cells.
pub(super) struct Memory(NonNull<Cell>, usize);

// SAFETY: a `Memory` owns its mapping, which is only used atomically.
unsafe impl Send for Memory {}
// SAFETY: the mapping is only used atomically.
unsafe impl Sync for Memory {}

impl Memory {
    /// Maps the first `cell_count` cells of `file`, which must be at least that long.
    pub(super) fn map(file: &File, cell_count: usize) -> io::Result<Self> {
        Self::map_from(file, 0, cell_count)
    }

    /// Maps `cell_count` cells of `file` from `offset_bytes`, which is a multiple of the page size.
    pub(super) fn map_from(file: &File, offset_bytes: u64, cell_count: usize) -> io::Result<Self> {
        Self::map_descriptor(file.as_raw_fd(), libc::MAP_SHARED, offset_bytes, cell_count)
    }

    /// Returns `cell_count` zeroed cells that are in no file. Only those that are written take
    /// memory.
    pub(super) fn map_anonymous(cell_count: usize) -> io::Result<Self> {
        Self::map_descriptor(
            -1,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
            0,
            cell_count,
        )
    }

    fn map_descriptor(
        descriptor: RawFd,
        flags: libc::c_int,
        offset_bytes: u64,
        cell_count: usize,
    ) -> io::Result<Self> {
        if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            return Err(io::Error::other(format!(
                "a host file needs x86-64 or arm64, but the architecture is {}",
                std::env::consts::ARCH
            )));
        }
        let bytes = cell_count * size_of::<Cell>();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let offset = offset_bytes as libc::off_t;
        // SAFETY: the OS picks an address that is not in use.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, descriptor, offset) };
        let start = NonNull::new(start).filter(|_| start != libc::MAP_FAILED);
        start
            .map(|start| Self(start.cast(), cell_count))
            .ok_or_else(io::Error::last_os_error)
    }

    /// Waits until the first `cell_count` are on the disk.
    pub(super) fn flush(&self, cell_count: usize) {
        // SAFETY: the range is in our own mapping, and its contents stay.
        unsafe {
            libc::msync(
                self.0.as_ptr().cast(),
                size_of_val(&self[..cell_count]),
                libc::MS_SYNC,
            )
        };
    }
}

impl Deref for Memory {
    type Target = [Cell];

    #[inline(always)]
    fn deref(&self) -> &[Cell] {
        // SAFETY: the mapping lasts until `self` is dropped, and any bytes are a cell.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.1) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `map_descriptor` created the mapping, and cells borrow `self`.
        unsafe { libc::munmap(self.0.as_ptr().cast(), size_of_val(&**self)) };
    }
}
