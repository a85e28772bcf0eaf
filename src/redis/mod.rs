//! Limits that a fleet shares through Redis.
//!
//! Each module uses only those listed before it. [`script`] has the Lua that decides in Redis, and
//! [`fallback`] has a node's local state. [`store`] sends requests and reads replies, and
//! [`shared`] has the callers' API. These modules take locks, which are brief and never held across
//! I/O. Each caller enforces its own deadline.

mod error;
mod fallback;
mod script;
mod settings;
mod shared;
mod store;

pub use error::{StoreError, StoreErrorKind};
pub use settings::{Fallback, StoreSettings};
pub use shared::SharedLimiter;
pub(crate) use shared::{SharedLimit, settle_remote};
pub use store::{Store, StoreHealth};
