//! Applies new rules to a running registry: on request, when the watched file changes, and after a
//! `fork`.

pub(super) mod catalog;
pub(super) mod name_reference;
pub(super) mod names;
mod refresh;
pub(super) mod watcher;
mod write_monitor;
