//! Pages mapped directly from the OS, which takes no lock that a stopped thread can hold.

use std::ptr::{self, NonNull};

use once_cell::race::OnceNonZeroUsize;

use super::runs::Pages;

const PROTECTION: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;
const MAP_FLAGS: libc::c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

pub(crate) struct Os;

impl Pages for Os {
    fn get_page_size() -> usize {
        static PAGE_SIZE: OnceNonZeroUsize = OnceNonZeroUsize::new();
        // SAFETY: the call takes no pointer.
        let read = || unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize };
        PAGE_SIZE
            .get_or_init(|| read().try_into().expect("a page has bytes"))
            .get()
    }

    fn map(bytes: usize) -> Option<NonNull<u8>> {
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, PROTECTION, MAP_FLAGS, -1, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)?;
        #[cfg(target_os = "linux")]
        // SAFETY: the mapping is new, and not shared yet.
        unsafe {
            system::prepare_mapping(start, bytes);
        }
        Some(start)
    }

    unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { libc::munmap(start.as_ptr().cast(), bytes) };
    }

    unsafe fn discard(start: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe {
            if !system::release_pages(start, bytes) {
                start.write_bytes(0, bytes);
            }
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::ptr::NonNull;

    use super::{Os, Pages};
    use crate::sync::Relaxed;
    use crate::sync::hint::AtomicBool;

    /// Some emulators report success and leave the pages as they were. Relaxed is enough, since the
    /// flag is set before the mapping that revealed this is shared.
    static IGNORES_ADVICE: AtomicBool = AtomicBool::new(false);

    /// Keeps huge pages out of a mapping, since one would make its neighbours' freed pages resident
    /// again. Also tests whether [`release_pages`] works.
    ///
    /// # Safety
    /// `start` and `bytes` must describe an entire mapping that has not been used.
    pub(super) unsafe fn prepare_mapping(start: NonNull<u8>, bytes: usize) {
        // SAFETY: the caller upholds this function's safety contract. The byte is zero again
        // afterwards.
        unsafe {
            libc::madvise(start.as_ptr().cast(), bytes, libc::MADV_NOHUGEPAGE);
            start.write_volatile(1);
            if release_pages(start, Os::get_page_size()) && start.read_volatile() != 0 {
                IGNORES_ADVICE.store(true, Relaxed);
            }
            start.write_volatile(0);
        }
    }

    /// Returns the pages to the OS, which zeroes them. Returns false if the pages may be unchanged,
    /// as under `mlockall` before Linux 5.18.
    ///
    /// # Safety
    /// The pages must be from `map`, and nothing else may use them.
    pub(super) unsafe fn release_pages(start: NonNull<u8>, bytes: usize) -> bool {
        // SAFETY: the caller upholds this function's safety contract.
        let advise = |advice| unsafe { libc::madvise(start.as_ptr().cast(), bytes, advice) } == 0;
        !IGNORES_ADVICE.load(Relaxed)
            && (advise(libc::MADV_DONTNEED) || advise(libc::MADV_DONTNEED_LOCKED))
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::ptr::NonNull;

    use super::{MAP_FLAGS, PROTECTION};

    /// No advice is sure to zero pages here, so new ones are mapped over them. Returns false if
    /// that failed.
    ///
    /// # Safety
    /// The pages must be from `map`, and nothing else may use them.
    pub(super) unsafe fn release_pages(start: NonNull<u8>, bytes: usize) -> bool {
        let start = start.as_ptr().cast();
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { libc::mmap(start, bytes, PROTECTION, MAP_FLAGS | libc::MAP_FIXED, -1, 0) == start }
    }
}
