//! A node's local state for a shared limit, which decides while Redis is unavailable, and is
//! reported to Redis afterwards.
//!
//! A limit has four sets of [`tables`], whose counters are assigned and reloaded as those of a
//! local limit are:
//!
//! - The *mirror* has the limit's rules, and is set to each balance and lock-out that Redis
//!   reports. It also counts this node's permits. A call that falls back consumes this node's
//!   [`share`] of it, so nothing is rebuilt when the number of nodes changes.
//! - The *overruns* keep the debt of a share under a sliding window.
//! - The *unscaled* tables are for plans with a lock-out. They are set as the mirror is, and a call
//!   consumes only its own cost there. So a key is locked out only when this node knows it to be
//!   over the whole limit.
//! - The *ledger* has the usage that the fallback has admitted and Redis has not counted. It drains
//!   at the node's share of the rate, so Redis is charged only with what would still be in use.
//!
//! A store's [`unsynced`] queue has a request for each key in the ledger, and every other change
//! that Redis has yet to receive.
//!
//! **Invariant.** A key's rate counters and lock-out change only under the lock of its stripe.

mod accounting;
mod cache;
mod denials;
mod ledger;
mod plan;
mod request;
mod resets;
mod share;
mod state;
mod tables;
mod ticket;
mod unsynced;

pub(super) use cache::{Cache, LiveState, purge_if_full};
pub(super) use ledger::UnsyncedUsage;
pub(super) use plan::{FallbackPlan, NodePermit, SendTime};
pub(super) use request::{Cause, RequestOutcome, SharedRequest};
pub(super) use state::FallbackState;
pub(super) use tables::FallbackTables;
pub(super) use unsynced::{MAX_UNSYNCED_CHANGES, QueueKey, UnsyncedQueue};
