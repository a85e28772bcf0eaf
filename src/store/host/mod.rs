//! Limits that a machine's processes share, in a mapped file.
//!
//! The file is an array of [cells](memory), each of two words that are swapped together. No process
//! owns any part of the file, so a process that is stopped or killed blocks no other. A [`map`]
//! stores a small record for each key, which a call reads, modifies in a private copy, and replaces
//! by compare-and-swap. A [`counter`] does that for one rule, and [`leases`] for permits. The
//! [`catalog`] maps a record's label to its rule, and [`placement`] determines which of a key's
//! records belongs to a counter.
//!
//! A damaged file may have any value in any cell. So no number from the file is used as an index or
//! a length until it has been validated, and a loop retries only if another thread has changed a
//! cell.
//!
//! **Format 1.** The [`header`] is followed by the regions of a [`layout`], and then by the
//! [`statistics`]. Words are little-endian.
//!
//! **Format 2** is a file that has been [resized](resize). It adds an [`archive`] after each map.

#[cfg(not(limitry_loom))]
mod access;
mod archive;
mod bodies;
#[cfg(not(limitry_loom))]
mod capacity;
mod catalog;
mod copy;
mod counter;
#[cfg(not(limitry_loom))]
mod disk;
#[cfg(not(limitry_loom))]
mod exclusive;
mod file;
mod flood;
mod generation;
mod header;
mod layout;
mod leases;
mod limit;
mod limit_reset;
mod map;
#[cfg_attr(limitry_loom, path = "../../../loom-tests/shim/memory.rs")]
mod memory;
#[cfg(limitry_loom)]
#[path = "../../../loom-tests/shim/host.rs"]
pub(crate) mod model;
#[cfg(not(limitry_loom))]
mod monitor;
#[cfg(not(limitry_loom))]
mod open;
mod pauses;
mod permits;
mod placement;
mod process_leases;
mod renewer;
#[cfg(not(limitry_loom))]
mod resize;
#[cfg(not(limitry_loom))]
mod restore;
#[cfg(not(limitry_loom))]
mod seed;
mod skew;
#[cfg(not(limitry_loom))]
mod statistics;

#[cfg(not(limitry_loom))]
pub(crate) use access::FileAccess;
#[cfg(not(limitry_loom))]
pub(crate) use capacity::LimitPlans;
#[cfg(not(limitry_loom))]
pub use capacity::{HostRegion, HostStatus};
pub(crate) use counter::HostCounter;
#[cfg(not(limitry_loom))]
pub(crate) use file::HostFile;
pub(crate) use limit::{Host, HostLimit, OpenFile};
#[cfg(not(limitry_loom))]
pub(crate) use monitor::{FileMonitor, PathStatus};
#[cfg(not(limitry_loom))]
pub(crate) use open::{HostSettings, MAX_KEYS};
pub(crate) use pauses::HostPauses;
pub(crate) use permits::HostPermits;
#[cfg(not(limitry_loom))]
pub use resize::HostResize;
#[cfg(not(limitry_loom))]
pub(crate) use statistics::SharedWords;
