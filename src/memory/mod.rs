//! Epoch-based reclamation: frees memory once no lock-free reader can be using it.
//!
//! A reader [pins](pin()): it copies the global epoch to its thread's record, and clears the record
//! when it is done. A writer unlinks an object and passes it to [`Garbage`], which advances the
//! epoch and frees the object once no record holds an earlier one.
//!
//! **Invariant.** An object that a pinned thread has reached is not freed until that thread unpins.
//! This needs a full fence between a reader's store to its record and its first load, and another
//! between the collector's advance and its scan. Where the OS can run a fence on every thread at
//! the collector's request, the reader needs none, and a pin is two plain stores.
//!
//! **Progress.** No thread blocks. A stalled reader only delays freeing.
//!
//! Every value that a decision may allocate or drop is in the [`pool`] or in [`runs`] of pages, so
//! that a decision never takes the allocator's locks.
//!
//! The general-purpose crates do not fit: crossbeam-epoch fences on every pin, seize locks on a
//! thread's first pin, and in both a thread lost at `fork` stops the child from ever freeing
//! memory.

#![allow(unsafe_code)]

mod block;
mod collect;
mod domain;
mod garbage;
mod latest;
mod lazy;
mod live;
mod os;
mod pin;
#[cfg_attr(limitry_sanitized, expect(dead_code))]
mod pool;
#[cfg_attr(limitry_loom, path = "../../loom-tests/shim/process.rs")]
mod process;
mod runs;
mod stack;

pub(crate) use block::{Block, PoolArc, abort_out_of_memory, allocate, free};
pub(crate) use collect::{Backlog, COLLECT_BYTES, retire};
pub(crate) use garbage::Garbage;
pub(crate) use latest::Latest;
pub(crate) use lazy::Lazy;
pub(crate) use live::Live;
pub(crate) use os::Os;
pub(crate) use pin::{Pin, get_thread_number, pin, try_pin};
pub(crate) use pool::MAX_BLOCK_BYTES;
pub(crate) use process::{get_fork_count, register_current_thread};
pub(crate) use runs::Pages;
pub(crate) use stack::Stack;

/// The process's small blocks and runs of pages.
#[cfg(not(limitry_loom))]
pub(crate) static POOL: pool::Pool<Os> = pool::Pool {
    cursor: crate::sync::AtomicPtr::new(std::ptr::null_mut()),
    runs: runs::Runs::new(),
};
