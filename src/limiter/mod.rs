//! The public limiter types, and the results of their calls.
//!
//! Starting an [`Operation`](crate::Operation) returns a [`ScopedQuery`], which is either ready
//! with its [`Decision`](crate::Decision) or pending. Only a pending query allocates. [`Limiter`]
//! and [`KeyedLimiter`] [own](owned) their counters. Named and shared limits are [handles](handle)
//! to the counters of a registry or a store.

mod batch;
mod claim;
#[cfg(feature = "tokio")]
mod future;
mod handle;
mod keyed;
mod owned;
mod permit;
pub(crate) mod query;
pub(crate) mod reservation;
mod single;
mod waiter;

pub use claim::{Claim, check_all, start_all, start_entering};
#[cfg(feature = "tokio")]
pub(crate) use future::wait_until_ready;
pub(crate) use handle::{LimitHandle, PreparedClaim, check_batch, operations};
pub use keyed::KeyedLimiter;
pub use permit::LimitPermit;
pub(crate) use permit::{Permit, TablePermit};
pub use query::{Query, ScopedQuery};
pub use reservation::{Reservation, Rollback};
pub use single::Limiter;
#[cfg(feature = "tokio")]
pub use {claim::check_all_async, future::QueryFuture};
