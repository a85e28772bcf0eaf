//! The C interface. This crate converts and validates arguments; the `limitry` crate makes every
//! decision.
//!
//! The doc comments become `include/limitry.h`, in the order of `header/limitry.h.in`. That file's
//! opening comment states the C API contract, which is the safety contract of each `unsafe extern`
//! function here: a pointer is NULL or valid for the call. Such pointers are declared as `Option`s
//! of references, so that every function must handle NULL.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod status;

mod clock;
mod decision;
mod key;
mod options;

mod keyed;
mod limiter;

mod bound_reservation;
mod claim;
mod reservation;

mod guard;

mod bell;
mod logger;
mod operation;
mod plans;
mod query;
mod run;
mod shared;
mod shedder;
mod shedder_wait;
mod store;
mod usage;

mod limit;
mod limit_changes;
mod metrics;
mod middleware;
mod registry;

mod allow;
mod fast_path_table;
mod interface;
mod leaf;
