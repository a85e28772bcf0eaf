//! Named limits and guards, from a rules file.
//!
//! [`config`] parses text into validated settings, and nothing changes until the entire file is
//! valid. [`reload`] then gives each limit a new policy in its [`state`], which the [`request`]
//! path reads without a lock.

mod builder;
mod changes;
mod config;
mod error;
mod fork_lock;
mod handle;
mod keys;
mod maintenance;
mod outgoing;
mod reload;
mod request;
mod state;
mod telemetry;

pub use builder::LimitBuilder;
pub use config::{HeaderFormat, Mode};
pub use error::{RegistryError, RegistryErrorKind};
pub use handle::Registry;
pub use keys::proxies::ClientHeader;
pub use outgoing::call::OutgoingCall;
pub use outgoing::retry_after::parse_retry_after;
pub use request::limit::Limit;
#[cfg(feature = "tower")]
pub(crate) use request::middleware::ChargeTarget;
pub use telemetry::metric::{Metric, MetricKind, Sample};
