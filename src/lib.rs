#![cfg_attr(not(limitry_loom), doc = include_str!("../README.md"))]
#![cfg_attr(not(limitry_loom), warn(missing_docs))]
// Some parts of the engine are used only by optional features, so dead code is reported only in a
// build with all features.
#![cfg_attr(
    not(all(feature = "calendar", feature = "redis", feature = "tower")),
    allow(dead_code, unused_imports)
)]

mod adaptive;
mod algorithm;
mod append_map;
mod bulkhead;
mod clock;
mod decision;
mod engine;
mod guard;
mod headers;
#[cfg(feature = "tower")]
mod http;
mod key;
mod limiter;
mod memory;
mod operation;
mod ratio;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "rules")]
mod registry;
mod rule;
mod shedder;
mod spawn;
mod store;
mod sync;
mod usage;
mod wait_queue;

#[cfg(feature = "redis")]
pub use crate::redis::{
    Fallback, SharedLimiter, Store, StoreError, StoreErrorKind, StoreHealth, StoreSettings,
};
pub use bulkhead::{Bulkhead, BulkheadPermit};
pub use clock::ManualClock;
pub use decision::{Decision, Reason, Source, Verdict};
pub use guard::{
    Breaker, BreakerPermit, BreakerSettings, BreakerState, Call, Cause, Event, Guard, GuardError,
    GuardSettings, Outcome, Pending, Permit, SettingsError, Snapshot,
};
pub use headers::Headers;
#[cfg(feature = "tower")]
pub use http::{
    AdminService, LimitBody, LimitFuture, LimitLayer, LimitService, OutgoingError, OutgoingLayer,
    OutgoingService, Refusal, RequestAdmission, ShedderLayer, ShedderService,
};
pub use key::{AsKey, Key};
pub use limiter::{
    Claim, KeyedLimiter, LimitPermit, Limiter, Query, Reservation, Rollback, ScopedQuery,
    check_all, start_all, start_entering,
};
#[cfg(feature = "tokio")]
pub use limiter::{QueryFuture, check_all_async};
pub use operation::Operation;
#[cfg(feature = "rules")]
pub use registry::{
    ClientHeader, HeaderFormat, Limit, LimitBuilder, Metric, MetricKind, Mode, OutgoingCall,
    Registry, RegistryError, RegistryErrorKind, Sample, parse_retry_after,
};
pub use rule::{Rule, RuleError, RuleErrorKind};
pub use shedder::{
    Acquisition, LoadShedder, Overloaded, PermitQuery, PermitRequest, Priority, ShedderPermit,
    ShedderSnapshot,
};
#[doc(hidden)]
pub use spawn::prevent_unloading;
#[cfg(feature = "rules")]
#[doc(hidden)]
pub use store::host::{HostRegion, HostResize, HostStatus};
pub use usage::RuleUsage;

/// Runs the manual's Rust snippets as doctests.
#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/operations.md")]
#[doc = include_str!("../docs/guards.md")]
#[cfg_attr(feature = "redis", doc = include_str!("../docs/redis.md"))]
#[cfg_attr(feature = "axum", doc = include_str!("../docs/registry.md"))]
#[cfg_attr(all(feature = "axum", feature = "tonic"), doc = include_str!("../docs/http.md"))]
#[cfg_attr(all(feature = "axum", feature = "calendar"), doc = include_str!("../docs/recipes.md"))]
#[cfg_attr(all(feature = "axum", feature = "calendar"), doc = include_str!("../docs/quotas.md"))]
#[cfg_attr(feature = "axum", doc = include_str!("../docs/overload.md"))]
struct Manual;

#[cfg(limitry_loom)]
#[path = "../loom-tests/shim/containers.rs"]
pub mod containers;
#[cfg(limitry_loom)]
#[path = "../loom-tests/shim/plans.rs"]
pub mod plans;
#[cfg(limitry_loom)]
#[path = "../loom-tests/shim/waiters.rs"]
pub mod waiters;
#[cfg(limitry_loom)]
pub use store::host::model::{HostReservation, Process};
