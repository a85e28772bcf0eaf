//! A load shedder's permit.

use std::borrow::Cow;
use std::fmt;

use super::LoadShedder;
use super::state::{CallResult, TenantCharge};

/// A permit of a [`LoadShedder`]. Dropping it ends the call as a success, or during a panic as a
/// failure.
#[must_use = "the permit is released when this is dropped"]
pub struct ShedderPermit<'a> {
    shedder: Cow<'a, LoadShedder>,
    stage: Stage,
    /// How the call counts if the permit is dropped with no panic.
    drop_result: CallResult,
}

#[derive(Clone, Copy)]
enum Stage {
    /// `charge` is `None` for a call that was admitted with no contention.
    Held {
        started_at: u64,
        charge: Option<TenantCharge>,
    },
    /// The fast path has released the permit, and a window may be complete or a call waiting.
    NeedsFollowUp,
    Released,
}

impl<'a> ShedderPermit<'a> {
    /// Wraps a permit that was taken from `shedder` at `started_at`.
    #[inline(always)]
    pub(super) fn new(
        shedder: &'a LoadShedder,
        started_at: u64,
        charge: Option<TenantCharge>,
    ) -> Self {
        Self {
            shedder: Cow::Borrowed(shedder),
            stage: Stage::Held { started_at, charge },
            drop_result: CallResult::Success,
        }
    }

    /// Returns this permit in a form that borrows nothing, so that it can move to another thread or
    /// task.
    pub fn into_owned(mut self) -> ShedderPermit<'static> {
        ShedderPermit {
            shedder: Cow::Owned(LoadShedder::clone(&self.shedder)),
            stage: std::mem::replace(&mut self.stage, Stage::Released),
            drop_result: self.drop_result,
        }
    }

    pub(crate) fn set_drop_result(&mut self, result: CallResult) {
        self.drop_result = result;
    }

    /// Ends a call that has used the server with no useful result: it failed, or its client has left.
    /// The limit is chosen for the most successes.
    pub fn fail(mut self) {
        self.release(CallResult::Failure);
    }

    /// Ends a call whose duration says nothing about the server, such as an invalid request.
    pub fn discard(mut self) {
        self.release(CallResult::Unmeasured);
    }

    /// For the C interface: ends the call as a success without allocating, locking or calling the
    /// OS. If this returns false, drop the permit to finish. Otherwise forget it.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_release(&mut self) -> bool {
        let state = &*self.shedder.0;
        let Stage::Held {
            started_at,
            charge: None,
        } = self.stage
        else {
            return false;
        };
        let Some(now) = state.clock.try_now() else {
            return false;
        };
        let needs_follow_up = state.release(started_at, CallResult::Success, now);
        self.stage = if needs_follow_up {
            Stage::NeedsFollowUp
        } else {
            Stage::Released
        };
        !needs_follow_up
    }

    #[inline(always)]
    fn release(&mut self, result: CallResult) {
        let state = &*self.shedder.0;
        let needs_follow_up = match std::mem::replace(&mut self.stage, Stage::Released) {
            Stage::Held { started_at, charge } => {
                let now = state.clock.now();
                if let Some(charge) = charge {
                    state.settle_charge(charge, now.saturating_sub(started_at));
                }
                state.release(started_at, result, now)
            }
            Stage::NeedsFollowUp => true,
            Stage::Released => false,
        };
        if needs_follow_up {
            state.follow_up_release();
        }
    }
}

impl Drop for ShedderPermit<'_> {
    #[inline]
    fn drop(&mut self) {
        self.release(if std::thread::panicking() {
            CallResult::Failure
        } else {
            self.drop_result
        });
    }
}

impl fmt::Debug for ShedderPermit<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ShedderPermit")
            .finish_non_exhaustive()
    }
}
