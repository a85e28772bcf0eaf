//! The arithmetic of the algorithms: (state, time, request) to (decision, next state).
//!
//! Nothing here reads a clock or names a backend. Times are nanoseconds since the Unix epoch. A
//! [`Meter`] is a rule compiled for a span of time. What one key has in use under one counter is a
//! [`State`]: usually just one *value*, which has a meaning only under its meter, and is at least
//! [`MIN_VALUE`] and below 2^63.

mod conversion;
mod excess;
mod level;
mod meter;
mod ranges;
mod record;
mod sliding;
mod state;
mod timeline;
mod undo_token;
mod value;

pub(crate) use conversion::Conversion;
pub(crate) use level::MAX_LEVEL_VALUE;
pub(crate) use meter::{Meter, UNUSED_PERMIT_VALUE};
pub(crate) use record::RecordWords;
pub(crate) use sliding::{
    Ring, close_head, get_head_entry, get_head_slice, get_ring_index, get_ring_slices,
    get_stored_slice,
};
pub(crate) use state::State;
pub(crate) use undo_token::{LockoutCause, QueuePosition, Settlement};
pub(crate) use value::{MIN_VALUE, Step};

use crate::{Decision, Reason};

/// The retry time of a denial by an in-flight rule. It is a constant because the end of a call in
/// flight cannot be predicted.
const IN_FLIGHT_RETRY_NANOS: u64 = 10_000_000;

/// Returns the decision of an in-flight rule that allows `max_permits`, for one more call while
/// `permit_count` permits are held.
#[inline(always)]
pub(crate) fn evaluate_in_flight(permit_count: u64, max_permits: u64) -> Decision {
    if permit_count < max_permits {
        return Decision::UNLIMITED;
    }
    let wait = (max_permits > 0).then_some(IN_FLIGHT_RETRY_NANOS);
    // The rule counts no tokens, so it must not lower the balance that the other rules report.
    Decision::denied(Decision::UNLIMITED.remaining, wait).with_reason(Reason::InFlight)
}
