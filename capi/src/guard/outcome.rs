//! Outcomes, breaker states, events and listeners.

use std::ffi::c_void;

use limitry::{BreakerState, Event, Outcome};

use crate::status::Status;

/// How a guarded call, or its fallback, ended.
#[repr(u32)]
#[derive(Clone, Copy, Default)]
pub enum limitry_outcome {
    /// Nothing was counted by this call.
    #[default]
    None = 0,
    /// The work succeeded in time.
    Success = 1,
    /// The work failed. The breaker counts an error.
    Failure = 2,
    /// The work did not end in time. The breaker counts an error.
    Timeout = 3,
    /// The bulkhead had no permit. The breaker counts an error only if every call in the bulkhead
    /// has hung.
    Rejected = 4,
    /// The breaker was open.
    ShortCircuited = 5,
    /// The request itself was invalid. The breaker ignores the call, and no fallback runs.
    BadRequest = 6,
    /// The caller cancelled the call, or one of the caller's own limits denied it. The breaker
    /// ignores the call, and no fallback runs.
    Cancelled = 7,
    /// A fallback succeeded.
    FallbackSuccess = 8,
    /// A fallback failed.
    FallbackFailure = 9,
    /// Too many fallbacks were running.
    FallbackRejected = 10,
    /// An input only: the caller's own deadline ended the call. A call that ran much longer than a
    /// healthy one is counted as a timeout, and any other as cancelled.
    CallerDeadline = 11,
}

pub(super) const OUTCOMES: [(Outcome, limitry_outcome); 11] = [
    (Outcome::Success, limitry_outcome::Success),
    (Outcome::Failure, limitry_outcome::Failure),
    (Outcome::Timeout, limitry_outcome::Timeout),
    (Outcome::Rejected, limitry_outcome::Rejected),
    (Outcome::ShortCircuited, limitry_outcome::ShortCircuited),
    (Outcome::BadRequest, limitry_outcome::BadRequest),
    (Outcome::Cancelled, limitry_outcome::Cancelled),
    (Outcome::FallbackSuccess, limitry_outcome::FallbackSuccess),
    (Outcome::FallbackFailure, limitry_outcome::FallbackFailure),
    (Outcome::FallbackRejected, limitry_outcome::FallbackRejected),
    (Outcome::CallerDeadline, limitry_outcome::CallerDeadline),
];

impl From<Outcome> for limitry_outcome {
    #[inline(always)]
    fn from(outcome: Outcome) -> Self {
        OUTCOMES
            .iter()
            .find(|pair| pair.0 == outcome)
            .map_or(Self::None, |pair| pair.1)
    }
}

/// Converts the `limitry_outcome` in `code`, which is an integer because C may pass any value.
#[inline(always)]
pub(super) fn parse_outcome(code: u32) -> Result<Outcome, Status> {
    OUTCOMES
        .iter()
        .find(|pair| pair.1 as u32 == code)
        .map(|pair| pair.0)
        .ok_or(Status::BadArgument)
}

/// The state of a circuit breaker.
#[repr(u32)]
#[derive(Clone, Copy, Default)]
pub enum limitry_breaker_state {
    /// No state: the call failed, or the event is not a change of state.
    #[default]
    None = 0,
    /// The breaker admits calls.
    Closed = 1,
    /// The breaker rejects calls, until the first call after `open_time_ns` has elapsed.
    Open = 2,
    /// The breaker admits a limited number of calls as probes.
    HalfOpen = 3,
    /// The breaker rejects calls because `force_open` is set.
    ForcedOpen = 4,
    /// The breaker admits calls because `force_closed` is set.
    ForcedClosed = 5,
}

impl From<BreakerState> for limitry_breaker_state {
    fn from(state: BreakerState) -> Self {
        match state {
            BreakerState::Closed => Self::Closed,
            BreakerState::Open => Self::Open,
            BreakerState::HalfOpen => Self::HalfOpen,
            BreakerState::ForcedOpen => Self::ForcedOpen,
            BreakerState::ForcedClosed => Self::ForcedClosed,
        }
    }
}

/// The end of a call or a fallback, or if `outcome` is LIMITRY_OUTCOME_NONE, a change of state.
#[repr(C)]
#[derive(Default)]
pub struct limitry_event {
    pub outcome: limitry_outcome,
    pub from: limitry_breaker_state,
    pub to: limitry_breaker_state,
    /// The time since the call's admission, or 0 if the call never started.
    pub latency_ns: u64,
}

/// A callback for events. The callback runs on the thread where the event occurred, possibly
/// concurrently, and should return quickly. It must not throw or `longjmp`. It may call any
/// function except the `_free` function of its own handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct limitry_listener {
    /// The event is valid until the callback returns.
    pub on_event: Option<unsafe extern "C" fn(context: *mut c_void, event: *const limitry_event)>,
    /// Called once, after the last event, or immediately if the handle could not be made. May be
    /// NULL.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    pub context: *mut c_void,
}

/// The context pointer of a C callback. Dropping it calls `release`.
pub(crate) struct Context {
    pub(crate) pointer: *mut c_void,
    pub(crate) release: Option<unsafe extern "C" fn(*mut c_void)>,
}

// SAFETY: the header says that callbacks run on any thread.
unsafe impl Send for Context {}
// SAFETY: the header says that callbacks may run concurrently.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the C API contract in limitry.h.
            unsafe { release(self.pointer) };
        }
    }
}

impl limitry_listener {
    /// Takes ownership of `context`, and returns a closure that forwards events to `on_event`. If
    /// `on_event` is NULL, releases `context` and returns `None`.
    pub(super) fn create_callback(&self) -> Option<impl Fn(Event) + Send + Sync + use<>> {
        let context = Context {
            pointer: self.context,
            release: self.release,
        };
        let on_event = self.on_event?;
        Some(move |event| {
            let event = match event {
                Event::Ended { outcome, latency } => limitry_event {
                    outcome: outcome.into(),
                    latency_ns: latency.as_nanos() as u64,
                    ..Default::default()
                },
                Event::StateChanged { from, to } => limitry_event {
                    from: from.into(),
                    to: to.into(),
                    ..Default::default()
                },
            };
            // Makes the closure capture the entire `context`, and not only its `pointer` field.
            let context = &context;
            // SAFETY: the C API contract in limitry.h.
            unsafe { on_event(context.pointer, &raw const event) };
        })
    }
}
