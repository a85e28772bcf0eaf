//! The engine: applies a plan, which is a list of [counters](crate::store::Counter), to one key,
//! all or nothing.
//!
//! The engine is the same for every store on this machine, and is independent of names, files or
//! Redis. A call tries the [`fast`] path once, which reads and swaps single words. Anything else
//! takes the [`general`] path, where each counter's entire state is loaded, changed and stored in
//! the one loop of [`update`].
//!
//! **Invariant.** Each counter sees only its own admissions and settlements, so none is ever over
//! its rule. Every counter is evaluated before any is charged, so an ordinary denial charges
//! nothing. If one then denies after all, because another caller intervened, those already charged
//! are rolled back. Until then, others may be denied for tokens that are about to be refunded.
//!
//! **Linearisation.** An admission takes effect on each counter at its swap, and a denial at its
//! reading of the key.
//!
//! **Progress.** Lock-free: an attempt fails only because another thread's call, or a rebuild, made
//! progress.

mod admission;
mod claim;
mod dispatch;
pub(crate) mod fast;
pub(crate) mod general;
mod list;
pub(crate) mod pause;
mod settle;
mod tables;
pub(crate) mod update;

pub(crate) use admission::{Admission, Mode, PartialCharges, UndoToken};
pub(crate) use claim::{consume_claim, find_claim_denial};
pub(crate) use dispatch::{FastCall, run, run_after_miss};
pub(crate) use list::CounterList;
pub(crate) use settle::{return_unused, settle, settle_with_lockout, try_settle};
pub(crate) use tables::{PlanCounter, TableSet};
