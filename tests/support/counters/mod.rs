//! The exact reference for a limit with plans: counters, conversions, settlements and lock-outs.
//!
//! The reference shares no code with the library. Times are nanoseconds since the Unix epoch, and
//! token amounts are fractions.

mod assignment;
mod fraction;
mod key;
mod rule;
mod state;

#[allow(unused_imports)] // Only one test program uses the reference.
pub use self::{
    assignment::Assignment,
    key::{KeyState, Outcome, ReservationId},
    rule::{Algorithm, Plan, RateRule},
};

pub const MILLISECOND: i128 = 1_000_000;
