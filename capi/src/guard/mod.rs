//! Guards, and standalone circuit breakers and bulkheads.

mod outcome;
mod settings;

mod permit;

mod handle;
mod outgoing;
mod pool;

mod breaker;
mod bulkhead;

pub(crate) use handle::limitry_guard;
pub(crate) use outcome::Context;
pub(crate) use settings::to_nanos;

pub(crate) use breaker::{limitry_breaker, try_enter_fast};
pub(crate) use permit::{PermitInner, limitry_permit, try_succeed_fast};
