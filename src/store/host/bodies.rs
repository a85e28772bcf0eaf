//! Out-of-line storage for a record that does not fit in its slot.
//!
//! A *body* has one cell for each word. All those cells have the body's tag, which consists of the
//! second in which the body expires and a number. The number selects the first cell, and the other
//! cells are the next ones that were free. A cell is free once its expiry time has passed, so the
//! cells that a killed process has leaked are reclaimed automatically.
//!
//! **Invariant.** A body's first cell is claimed first and freed last, so no two bodies have one
//! tag. Only the first word ever changes. The second cell has the body's length.

use arrayvec::ArrayVec;

use super::header::{SERIAL_COUNT_CELL, fetch_increment};
use super::memory::{Cell, Memory};
use crate::sync::select_size;

const SECOND_NANOS: u64 = 1_000_000_000;
const NEVER_EXPIRES: u64 = u32::MAX as u64;
/// The maximum length of a body. A buffer of this many words takes 8 KB of a caller's stack.
const MAX_WORDS: usize = select_size(1024, 32);
/// With 92% of the cells in use, all the attempts fail for about one body in 10^9.
const MAX_ATTEMPTS: u64 = select_size(256, 4) as u64;

/// A record's words after the first.
pub(super) type Words = ArrayVec<u64, MAX_WORDS>;

/// A region of cells that holds bodies.
#[derive(Clone, Copy)]
pub(super) struct Bodies<'a> {
    pub(super) cells: &'a [Cell],
    /// The entire file, whose header has the serial counter and the time's high-water mark.
    pub(super) memory: &'a Memory,
}

/// Returns the time at which the cells with `tag` become free.
pub(super) fn get_expiry_time(tag: u64) -> u64 {
    if tag >> 32 == NEVER_EXPIRES {
        u64::MAX
    } else {
        (tag >> 32) * SECOND_NANOS
    }
}

/// Returns the number for attempt `index` at allocating the body with `serial`.
///
/// Consecutive serials start at a fixed distance from each other. So if one collides with an
/// earlier body, the next ones collide with that body's successors, however empty the region is.
/// Later attempts therefore use SplitMix64's finalizer, and are independent.
fn derive_number(serial: u64, index: u64) -> u32 {
    if index == 0 {
        return serial as u32;
    }
    let mut mixed = serial.wrapping_mul(MAX_ATTEMPTS).wrapping_add(index);
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)] {
        mixed = (mixed ^ mixed >> shift).wrapping_mul(factor);
    }
    (mixed >> 32) as u32
}

/// Returns how many cells a body of `word_count` words may be spread over.
fn get_max_span(word_count: usize) -> usize {
    select_size(256, 4) + 8 * word_count
}

impl<'a> Bodies<'a> {
    #[inline(always)]
    fn get_start_index(self, tag: u64) -> usize {
        // 2^32 over the golden ratio spreads consecutive numbers evenly.
        ((u64::from((tag as u32).wrapping_mul(0x9e37_79b9)) * self.cells.len() as u64) >> 32)
            as usize
    }

    #[inline(always)]
    pub(super) fn get_first_cell(self, tag: u64) -> Option<&'a Cell> {
        self.cells.get(self.get_start_index(tag))
    }

    /// Iterates over the cells that may hold the `word_count` words after the first of the body
    /// with `tag`.
    fn iter_tail_cells(self, tag: u64, word_count: usize) -> impl Iterator<Item = &'a Cell> {
        let (before, from) = self.cells.split_at(self.get_start_index(tag));
        from[1..]
            .iter()
            .chain(before)
            .take(get_max_span(word_count))
    }

    /// Returns the first word of the body with `tag`, and appends the others to `rest`. Returns
    /// `None` if a word is missing.
    pub(super) fn read(self, tag: u64, rest: &mut Words) -> Option<u64> {
        let read_word = |cell: &Cell| {
            let (cell_tag, word) = cell.load();
            (cell_tag == tag).then_some(word)
        };
        let first = read_word(self.get_first_cell(tag)?)?;
        let mut words = self.iter_tail_cells(tag, MAX_WORDS).filter_map(read_word);
        let length = words.next().filter(|&length| length <= MAX_WORDS as u64)? as usize;
        rest.extend(words.take(length));
        (rest.len() == length).then_some(first)
    }

    /// Stores the words `first` and `rest` as a body that expires after `expires_at`. Returns the
    /// body's tag, or `None` if there are too few free cells.
    pub(super) fn write(self, first: u64, rest: &[u64], expires_at: u64, now: u64) -> Option<u64> {
        let expiry_seconds = (expires_at.max(now) / SECOND_NANOS + 1).min(NEVER_EXPIRES);
        let serial = fetch_increment(&self.memory[SERIAL_COUNT_CELL]);
        (0..MAX_ATTEMPTS).find_map(|index| {
            let tag = expiry_seconds << 32 | u64::from(derive_number(serial, index));
            let claim = |cell: &Cell, word: u64| {
                let old = cell.load();
                get_expiry_time(old.0) <= now && cell.compare_and_swap(old, (tag, word))
            };
            self.get_first_cell(tag).filter(|cell| claim(cell, first))?;
            let mut cells = self.iter_tail_cells(tag, rest.len());
            let words = [rest.len() as u64].into_iter().chain(rest.iter().copied());
            let written_count = words
                .take_while(|&word| cells.any(|cell| claim(cell, word)))
                .count();
            if written_count <= rest.len() {
                self.free_cells(tag, written_count);
                return None;
            }
            Some(tag)
        })
    }

    /// Frees the body with `tag`, which has `rest_len` words after its first. No slot may refer to
    /// the body.
    pub(super) fn free(self, tag: u64, rest_len: usize) {
        self.free_cells(tag, rest_len + 1);
    }

    /// Frees `tail_count` cells after the first of the body with `tag`, and then the first.
    fn free_cells(self, tag: u64, tail_count: usize) {
        let cells = self
            .iter_tail_cells(tag, MAX_WORDS)
            .filter(|cell| cell.load_tag() == tag)
            .take(tail_count);
        for cell in cells.chain(self.get_first_cell(tag)) {
            loop {
                let old = cell.load();
                if old.0 != tag || cell.compare_and_swap(old, (0, 0)) {
                    break;
                }
            }
        }
    }

    /// Returns the share of the first `sample_size` cells that are in use.
    pub(super) fn get_used_share(self, sample_size: usize, now: u64) -> f64 {
        let sample = &self.cells[..self.cells.len().min(sample_size)];
        let used_count = sample
            .iter()
            .filter(|cell| get_expiry_time(cell.load_tag()) > now)
            .count();
        used_count as f64 / sample.len() as f64
    }
}
