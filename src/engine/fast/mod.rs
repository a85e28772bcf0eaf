//! The fast path: one attempt at a call that needs no wait, on up to four counters whose states are
//! single words.
//!
//! The fast path evaluates every counter at one time, and only then swaps. A new key, or a sliding
//! window's next slice, is stored by a function that is not inlined. Each instruction counts: the
//! fewer there are, the more calls' cache misses the processor overlaps. In a [`Leaf`] context it
//! never panics, allocates or calls the OS, so Go can run it on a goroutine's stack.
//!
//! A value whose address is passed to a function that is not inlined must stay in memory on every
//! path, and the compiler can no longer fold it. So the inlined path gives such functions only
//! scalars and fresh copies.

mod evaluate;
mod overflow;
mod parts;
mod single;

pub(crate) use overflow::try_overflow_bucket;
pub(crate) use parts::{is_known_to_admit, try_parts};
pub(crate) use single::{try_single_rate, try_view};

use single::try_single_permit;

use super::admission::{Admission, PartialCharges};
use super::list::CounterList;
use super::update::back_off;
use crate::Decision;
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::store::{FastCounter, Lease};

pub(crate) const MAX_FAST_COUNTERS: usize = 4;

/// Where the fast path gets its pin and its time.
pub(crate) trait Context<'a>: Copy {
    fn get_pin(&self) -> &'a Pin;

    /// Returns the time as the meters of `counter` count it, if this context can read it.
    fn get_time(&self, counter: &impl FastCounter) -> Option<u64>;
}

/// A context that reads only the CPU's counter. This context has no time on a manual clock, or when
/// its estimate needs refreshing.
#[derive(Clone, Copy)]
pub(crate) struct Leaf<'a>(pub(crate) &'a Pin);

/// A context that always has a time, for a call that found none in a [`Leaf`].
#[derive(Clone, Copy)]
pub(crate) struct AnyClock<'a>(pub(crate) &'a Pin);

/// A context for a manual clock that has stopped. Its time is the clock's or the given one,
/// whichever is later.
#[derive(Clone, Copy)]
pub(crate) struct LaterManualTime<'a>(pub(crate) &'a Pin, pub(crate) u64);

impl<'a> Context<'a> for LaterManualTime<'a> {
    #[inline(always)]
    fn get_pin(&self) -> &'a Pin {
        self.0
    }

    #[inline(always)]
    fn get_time(&self, counter: &impl FastCounter) -> Option<u64> {
        counter.get_clock().get_later_manual_time(self.1)
    }
}

impl<'a> Context<'a> for Leaf<'a> {
    #[inline(always)]
    fn get_pin(&self) -> &'a Pin {
        self.0
    }

    #[inline(always)]
    fn get_time(&self, counter: &impl FastCounter) -> Option<u64> {
        Some(
            counter
                .get_clock()
                .try_now()?
                .wrapping_add(counter.get_time_offset()),
        )
    }
}

impl<'a> Context<'a> for AnyClock<'a> {
    #[inline(always)]
    fn get_pin(&self) -> &'a Pin {
        self.0
    }

    #[inline(always)]
    fn get_time(&self, counter: &impl FastCounter) -> Option<u64> {
        Some(
            counter
                .get_clock()
                .now()
                .wrapping_add(counter.get_time_offset()),
        )
    }
}

/// The options of a call on the fast path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FastRequest {
    /// Whether the call consumes its cost. False for a peek.
    pub(crate) consumes: bool,
    /// Whether an admission with a leaky bucket's delay is a final result. If not, such an
    /// admission needs the general path.
    pub(crate) accepts_delay: bool,
    /// Whether a denial is a final result.
    pub(crate) accepts_denial: bool,
    pub(crate) takes_permit: bool,
    pub(crate) needs_headers: bool,
    pub(crate) needs_undo: bool,
}

impl FastRequest {
    pub(crate) const CHECK: Self = Self {
        consumes: true,
        accepts_delay: true,
        accepts_denial: true,
        takes_permit: false,
        needs_headers: false,
        needs_undo: false,
    };
    pub(crate) const PEEK: Self = Self {
        consumes: false,
        ..Self::CHECK
    };
    /// For a call whose general path could wait, or take less or more than fits.
    pub(crate) const ADMIT_ONLY: Self = Self {
        accepts_delay: false,
        accepts_denial: false,
        ..Self::CHECK
    };
    pub(crate) const RESERVE: Self = Self {
        needs_undo: true,
        ..Self::ADMIT_ONLY
    };
    pub(crate) const ADMIT: Self = Self {
        accepts_delay: false,
        needs_headers: true,
        ..Self::CHECK
    };
    /// For a caller that needs only the decision and the permit.
    pub(crate) const TAKE_PERMIT: Self = Self {
        accepts_delay: false,
        takes_permit: true,
        ..Self::CHECK
    };
    pub(crate) const ENTER: Self = Self {
        takes_permit: true,
        needs_undo: true,
        ..Self::ADMIT
    };

    /// Returns whether `decision` is a final result for a request that consumes.
    #[inline(always)]
    fn accepts(self, decision: Decision) -> bool {
        if decision.is_allowed() {
            self.accepts_delay || decision.wait == 0
        } else {
            self.accepts_denial
        }
    }
}

/// Why the fast path has no result.
#[derive(Clone, Copy)]
pub(crate) enum Miss {
    /// The context has no pin or no time. Nothing was evaluated, so another context can make the
    /// attempt.
    NoContext,
    /// The call needs the general path. Nothing was charged.
    General,
    /// [`try_view`] could not evaluate the word, and charged nothing. A sliding window may only
    /// have to advance.
    Unevaluated,
    /// The call lost a race for one counter after charging others. The caller must roll those back,
    /// and then take the general path.
    Interrupted(PartialCharges),
}

/// A cost against one key of one counter.
pub(crate) struct Part<'a, C> {
    pub(crate) counter: &'a C,
    pub(crate) key: KeyHash,
    pub(crate) cost: u64,
}

impl<C> Clone for Part<'_, C> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Part<'_, C> {}

/// Attempts the call for `key` under a plan, and writes its result to `out`, whose undo token has
/// the cost.
#[inline(always)]
pub(crate) fn try_plan<'a, C: FastCounter>(
    counters: &'a CounterList<C>,
    key: KeyHash,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<(), Miss> {
    let cost = out.undo.cost;
    if let Some(counter) = counters.get_single_rate() {
        return try_single_rate(Part { counter, key, cost }, request, context, out);
    }
    if request.takes_permit
        && let CounterList::One(counter) = counters
        && try_single_permit(Part { counter, key, cost }, context).is_some()
    {
        out.permit = Some(Lease::IN_PROCESS);
        return Ok(());
    }
    // The hint keeps the values of the path above in registers.
    std::hint::cold_path();
    let mut copy = Admission::new(Decision::UNLIMITED, cost);
    try_counters(counters, key, request, context, &mut copy)?;
    out.copy_requested(&copy, request);
    Ok(())
}

/// [`try_plan`] for any number of `counters`, as a call.
#[inline(never)]
pub(crate) fn try_counters<'a, C: FastCounter>(
    counters: &'a [C],
    key: KeyHash,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<(), Miss> {
    let cost = out.undo.cost;
    let parts = counters
        .iter()
        .map(move |counter| Part { counter, key, cost });
    if request == FastRequest::CHECK {
        // The compiler specializes this copy for the commonest request.
        return try_parts(parts, FastRequest::CHECK, context, out);
    }
    try_parts(parts, request, context, out)
}

/// Returns the miss for a swap that has lost a race before anything was charged.
#[inline(always)]
fn handle_lost_first_race() -> Miss {
    std::hint::cold_path();
    back_off(0);
    Miss::General
}

impl Admission {
    /// Copies the fields of `source` that the fast path sets for `request`.
    #[inline(always)]
    pub(crate) fn copy_requested(&mut self, source: &Self, request: FastRequest) {
        self.decision = source.decision;
        self.permit = source.permit;
        if request.needs_headers {
            self.headers = source.headers;
        }
        if request.needs_undo {
            self.undo = source.undo;
        }
    }
}
