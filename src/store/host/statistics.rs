//! The area after a host file's regions, where its processes keep their statistics together. No
//! decision reads it, and a release that does not know it ignores it.
//!
//! The area is a directory followed by blocks of words, and grows as blocks are added. Each cell of
//! the directory has the hash of a block's name as its tag, and the block's size in bytes as its value.
//! The blocks are in the order of their cells.
//!
//! **Invariant.** A cell is set once, and only after every earlier one. So a name has one block, whose
//! offset never changes.
//!
//! **Progress.** Adding a block is one swap, so a process that dies leaves nothing to repair.

use std::fs::File;
use std::io::{Error, Result};
use std::ops::Deref;

use super::disk::reserve_blocks;
use super::file::HostFile;
use super::header::{PROCESS_COUNT_CELL, fetch_increment};
use super::memory::{Cell, Memory};
use super::monitor::get_file_id;
use crate::Key;
use crate::sync::hint::AtomicU64;

const MAX_BLOCKS: usize = 4096;
const DIRECTORY_BYTES: u64 = (MAX_BLOCKS * size_of::<Cell>()) as u64;
/// Blocks are aligned to two cache lines, since processors fetch them in pairs.
const BLOCK_ALIGNMENT: u64 = 128;
/// A larger size in the directory is damage.
const MAX_BLOCK_BYTES: u64 = 128 << 10;
/// A multiple of the page size on every supported system. The file grows in steps of this size.
const MAPPING_ALIGNMENT: u64 = 64 << 10;

/// The descriptor of an open host file. While it is open, the file cannot be resized.
pub(super) struct FileHandle {
    file: File,
    file_id: u64,
}

impl FileHandle {
    pub(super) fn new(file: File) -> Result<Self> {
        let file_id = get_file_id(&file.metadata()?);
        Ok(Self { file, file_id })
    }

    /// Fails if the descriptor now refers to another file, as it can in a daemon that has closed all
    /// of its descriptors.
    pub(super) fn get_file(&self) -> Result<&File> {
        if get_file_id(&self.file.metadata()?) == self.file_id {
            Ok(&self.file)
        } else {
            Err(Error::other("the program has closed the file's descriptor"))
        }
    }
}

/// A mapped part of the area.
pub(crate) struct SharedWords {
    memory: Memory,
    /// The number of cells that are mapped only for alignment.
    skipped_cell_count: usize,
}

impl SharedWords {
    /// Maps `byte_count` bytes of `file` from `offset`, and extends the file if it is too short.
    fn map(file: &File, offset: u64, byte_count: u64) -> Result<Self> {
        let end = offset + byte_count;
        if file.metadata()?.len() < end {
            reserve_blocks(file, end.next_multiple_of(MAPPING_ALIGNMENT))?;
        }
        let start = offset - offset % MAPPING_ALIGNMENT;
        let to_cell_count = |bytes: u64| bytes as usize / size_of::<Cell>();
        Ok(Self {
            memory: Memory::map_from(file, start, to_cell_count(end - start))?,
            skipped_cell_count: to_cell_count(offset - start),
        })
    }

    #[inline(always)]
    fn get_cells(&self) -> &[Cell] {
        self.memory
            .get(self.skipped_cell_count..)
            .unwrap_or_default()
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        Cell::as_words(self.get_cells())
    }
}

fn is_valid_size(byte_count: u64) -> bool {
    (1..=MAX_BLOCK_BYTES).contains(&byte_count) && byte_count.is_multiple_of(BLOCK_ALIGNMENT)
}

impl HostFile {
    fn get_statistics_offset(&self) -> u64 {
        (size_of_val(&*self.memory) as u64).next_multiple_of(BLOCK_ALIGNMENT)
    }

    pub(super) fn get_descriptor(&self) -> Result<&File> {
        let handle = self.handle.as_ref();
        handle.expect("the memory is a file's").get_file()
    }

    /// Returns whether this process shares its statistics, which a tool does not.
    pub(crate) fn shares_statistics(&self) -> bool {
        !self.is_inspection
    }

    /// Returns a number that is one more than the last that any process got.
    pub(crate) fn allocate_process_number(&self) -> u64 {
        fetch_increment(&self.memory[PROCESS_COUNT_CELL])
    }

    /// Returns the block `name`. If the file has none, adds one with at least `word_count` zeros.
    /// This function blocks, so it is for loading rules, and never for a decision.
    pub(crate) fn map_statistics(&self, name: &str, word_count: usize) -> Result<SharedWords> {
        let file = self.get_descriptor()?;
        let name_hash = self.hash_to_map_key(Key::Bytes(name.as_bytes())) | 1;
        let new_size = (word_count as u64 * 8).next_multiple_of(BLOCK_ALIGNMENT);
        debug_assert!(is_valid_size(new_size), "word_count is {word_count}");
        let directory = SharedWords::map(file, self.get_statistics_offset(), DIRECTORY_BYTES)?;
        let mut offset = self.get_statistics_offset() + DIRECTORY_BYTES;
        for cell in directory.get_cells() {
            if cell.load_tag() == 0 {
                cell.compare_and_swap((0, 0), (name_hash, new_size));
            }
            let (tag, size) = cell.load();
            if !is_valid_size(size) {
                return Err(Error::other(format!(
                    "the directory of its statistics is damaged: a block's size is {size}"
                )));
            }
            if tag == name_hash {
                return SharedWords::map(file, offset, size);
            }
            offset += size;
        }
        Err(Error::other(format!(
            "it already has {MAX_BLOCKS} blocks of statistics"
        )))
    }

    /// Copies the statistics to `target`, which has none and no other user. A damaged directory is
    /// copied up to the damage.
    pub(super) fn copy_statistics_to(&self, target: &Self) -> Result<()> {
        let map_area = |file: &Self, byte_count| {
            SharedWords::map(
                file.get_descriptor()?,
                file.get_statistics_offset(),
                byte_count,
            )
        };
        let directory = map_area(self, DIRECTORY_BYTES)?;
        let entries = directory.get_cells().iter().map(Cell::load);
        let entries: Vec<_> = entries
            .take_while(|&(_, size)| is_valid_size(size))
            .collect();
        let byte_count = DIRECTORY_BYTES + entries.iter().map(|&(_, size)| size).sum::<u64>();
        let source_area = map_area(self, byte_count)?;
        let target_area = map_area(target, byte_count)?;
        let (target_directory, target_blocks) = target_area.get_cells().split_at(MAX_BLOCKS);
        let blocks = source_area.get_cells()[MAX_BLOCKS..].iter().map(Cell::load);
        let directory_copies = target_directory.iter().zip(entries);
        for (cell, pair) in directory_copies.chain(target_blocks.iter().zip(blocks)) {
            cell.compare_and_swap((0, 0), pair);
        }
        Ok(())
    }
}
