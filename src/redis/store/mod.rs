//! The Redis client, in layers.
//!
//! A [`connection`] is to one server. [`routing`] finds the primaries and maps keys to them.
//! [`batching`] pipelines requests to each primary. A [`client`] combines those for one process,
//! and [`handle`] has the public `Store`.

mod batching;
mod client;
mod connection;
mod fork_group;
mod handle;
mod logger;
mod routing;
#[cfg(feature = "rules")]
mod scan;

pub(super) use batching::NodeCount;
pub(super) use handle::StoreBatch;
pub use handle::{Store, StoreHealth};
