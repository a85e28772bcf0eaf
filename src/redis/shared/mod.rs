//! A shared limit and its limiters, and their calls, reservations and leases.

mod call;
mod lease;
mod limit;
mod limiter;
mod node;
mod renewal;
mod reservation;
#[cfg(feature = "rules")]
mod reset_all;

pub(crate) use limit::SharedLimit;
pub use limiter::SharedLimiter;
pub(crate) use limiter::settle_remote;
