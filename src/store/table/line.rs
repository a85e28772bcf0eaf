//! One cache line of an array: four keys, then their state words.

use crate::sync::{AtomicU64, select_size};

pub(super) const SLOTS: usize = select_size(4, 2);
pub(super) const WORDS: usize = 2 * SLOTS;

pub(super) type CacheLine = [AtomicU64; WORDS];

/// Returns the first slot of `line` whose key may be `fingerprint`, or the last slot if there is
/// none. The result is only a hint, which the caller verifies. The search has no branch, because
/// which slot matches is random.
#[cfg(all(target_arch = "x86_64", not(any(limitry_loom, miri))))]
#[inline(always)]
pub(super) fn find_likely_slot(line: &CacheLine, fingerprint: u64) -> usize {
    let matches: u32;
    // SAFETY: this reads the line's 32 bytes of keys, with SSE2, which every x86-64 processor has.
    // Rust has no atomic vector load. In assembly, it acts as relaxed loads of the keys' low
    // halves.
    unsafe {
        std::arch::asm!(
            "movd {needle}, {fingerprint:e}",
            "pshufd {needle}, {needle}, 0",
            "movaps {keys}, [{line}]",
            "shufps {keys}, [{line} + 16], 0x88",
            "pcmpeqd {keys}, {needle}",
            "movmskps {matches:e}, {keys}",
            line = in(reg) line,
            fingerprint = in(reg) fingerprint,
            needle = out(xmm_reg) _,
            keys = out(xmm_reg) _,
            matches = lateout(reg) matches,
            options(nostack, readonly, preserves_flags),
        );
    }
    (matches | 1 << (SLOTS - 1)).trailing_zeros() as usize
}

#[cfg(not(all(target_arch = "x86_64", not(any(limitry_loom, miri)))))]
#[inline(always)]
pub(super) fn find_likely_slot(line: &CacheLine, fingerprint: u64) -> usize {
    (0..SLOTS - 1).rfold(SLOTS - 1, |likely, slot| {
        std::hint::select_unpredictable(
            line[slot].load(crate::sync::Relaxed) == fingerprint,
            slot,
            likely,
        )
    })
}

/// Prefetches the line at `address`.
#[inline(always)]
pub(super) fn prefetch(address: *const AtomicU64) {
    // SAFETY: a prefetch has no effect that a program can see, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
