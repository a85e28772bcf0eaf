//! Guards calls to a dependency: a circuit breaker, a bulkhead, a timeout and a fallback.

mod auto_size;
mod baseline;
mod breaker;
mod calls;
mod circuit;
mod counts;
mod error;
mod guard_core;
mod handle;
mod hosts;
mod outcome;
mod pending;
mod permit;
mod pool;
mod retry;
mod settings;
mod stall;
mod statistics;
mod streak;
mod wait;

pub use breaker::{Breaker, BreakerPermit};
pub use error::{Cause, GuardError, SettingsError};
pub use handle::Guard;
#[cfg(feature = "rules")]
pub(crate) use handle::SettingsSource;
pub use outcome::{BreakerState, Event, Outcome};
pub use pending::Pending;
pub use permit::{Call, Permit};
pub use settings::{BreakerSettings, GuardSettings};
pub use statistics::Snapshot;
pub(crate) use wait::GuardWait;
