//! Finds the concurrency that gives a server the most goodput, and follows it as the server changes.
//! A load shedder and a guard with an automatic `max_concurrent` both take their limit from here.
//!
//! | Module | Job |
//! |---|---|
//! | [`recorder`] | Accumulates completed calls, from any thread, into a [`window`] |
//! | [`controller`] | Chooses the limit after each window |
//! | [`model`] | Fits a latency curve to the windows |

mod controller;
mod model;
mod recorder;
mod window;

pub(crate) use controller::INITIAL_LIMIT;
pub(crate) use recorder::{AdaptiveLimit, Adjustment};
