//! A reservation together with the handle of the limit that made it.

use std::time::Duration;

use limitry::Reservation;

use crate::claim::{Target, call_method};
use crate::decision::limitry_decision;

/// A reservation and its limit's handle. The C caller keeps the limit alive whenever the
/// reservation is used.
pub(crate) struct BoundReservation {
    pub(crate) handle: *const std::ffi::c_void,
    pub(crate) kind: u32,
    pub(crate) reservation: Reservation,
}

impl BoundReservation {
    pub(crate) fn get_target(&self) -> Target<'static> {
        // SAFETY: `handle` and `kind` are from a valid claim, whose limit is still alive.
        unsafe { Target::new(self.handle, self.kind) }
            .expect("the handle was validated when the reservation was made")
    }

    /// Advances the reservation. Returns the time until the next poll, or `None` if the decision is
    /// final, and the current decision.
    pub(crate) fn poll(&mut self) -> (Option<Duration>, limitry_decision) {
        let sleep_duration = call_method!(self.get_target(), .poll(&mut self.reservation));
        (sleep_duration, self.reservation.decision().into())
    }
}
