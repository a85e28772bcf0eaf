//! The exports that create, enter, inspect and reconfigure a guard.

use std::mem::{ManuallyDrop, MaybeUninit};

use limitry::{Guard, GuardSettings, Outcome, Permit};

use super::outcome::{OUTCOMES, limitry_breaker_state, limitry_listener, parse_outcome};
use super::permit::{PermitInner, limitry_permit};
use super::settings::{limitry_guard_settings, to_nanos};
use crate::clock::limitry_clock;
use crate::status::{
    Status, create_handle, destroy_handle, limitry_error, limitry_status, report_error,
    write_result,
};

/// Protects a service from one dependency: a breaker, a bulkhead, a timeout and a limit on
/// fallbacks.
pub struct limitry_guard(pub(crate) Guard);

/// A snapshot of a guard's state and statistics.
#[repr(C)]
#[derive(Default)]
pub struct limitry_snapshot {
    /// The breaker's state. With a breaker for each host, this is open if any breaker is open, and
    /// otherwise half-open if any is half-open.
    pub state: limitry_breaker_state,
    /// The number of running or queued calls, including those that their callers have abandoned.
    pub in_flight: u32,
    /// How many calls have ended with each `limitry_outcome`, since the guard was made.
    pub counts: [u64; 16],
    /// Percentiles of the latency of recent calls, within 7%. They are 0 if there were none.
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    /// Reserved. Always zeros.
    pub reserved: [u64; 8],
}

/// Creates a guard. `settings` may be NULL for the defaults, and `clock` for the system clock.
/// `listener` and `error` may be NULL. The listener is copied, and its context is kept until its
/// `release` is called.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_new(
    settings: Option<&limitry_guard_settings>,
    clock: Option<&limitry_clock>,
    listener: Option<&limitry_listener>,
    guard: Option<&mut MaybeUninit<*mut limitry_guard>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    let listener = listener.and_then(limitry_listener::create_callback);
    create_handle(guard, error, || {
        let settings =
            settings.map_or(Ok(GuardSettings::default()), limitry_guard_settings::read)?;
        let guard = clock.map_or_else(
            || Guard::new(settings),
            |clock| Guard::with_clock(settings, &clock.0),
        )?;
        Ok(limitry_guard(match listener {
            Some(listener) => guard.with_listener(listener),
            None => guard,
        }))
    })
}

/// Frees a guard, which may be NULL. `limitry_leave` must have returned for each of its permits,
/// which an `in_flight` of 0 does not show. Work that was submitted continues, and can still be
/// collected.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_free(guard: Option<Box<limitry_guard>>) {
    destroy_handle(guard);
}

/// Converts a guard's `permit`, or the outcome that denied it, to the C struct.
#[inline(always)]
pub(super) fn to_c_permit(permit: Result<Permit<'_>, Outcome>) -> limitry_permit {
    limitry_permit::new(permit.map(|permit| PermitInner::Guard(ManuallyDrop::new(permit))))
}

/// Checks the breaker and acquires a `permit`, for work that runs on the caller's thread. The work
/// cannot be interrupted, but counts as a timeout if `limitry_leave` is called after the timeout.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_enter(
    guard: Option<&limitry_guard>,
    permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    write_result(permit, || {
        Ok(to_c_permit(guard.ok_or(Status::Null)?.0.enter()))
    })
}

/// Acquires a `permit` for the fallback of a call that ended with the `limitry_outcome` in
/// `outcome`. If that outcome has no fallback, the permit is not admitted and its `refusal` is
/// `outcome`. Call `limitry_leave` with LIMITRY_OUTCOME_SUCCESS or LIMITRY_OUTCOME_FAILURE.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_enter_fallback(
    guard: Option<&limitry_guard>,
    outcome: u32,
    permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    write_result(permit, || {
        Ok(to_c_permit(
            guard
                .ok_or(Status::Null)?
                .0
                .enter_fallback(parse_outcome(outcome)?),
        ))
    })
}

/// Stores the current settings of `guard` in `settings`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_get_settings(
    guard: Option<&limitry_guard>,
    settings: Option<&mut MaybeUninit<limitry_guard_settings>>,
) -> limitry_status {
    write_result(settings, || {
        Ok(guard.ok_or(Status::Null)?.0.settings().into())
    })
}

/// Replaces the settings, concurrently with other calls. On an error, nothing changes. `error` may
/// be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_set_settings(
    guard: Option<&limitry_guard>,
    settings: Option<&limitry_guard_settings>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        Ok(guard
            .ok_or(Status::Null)?
            .0
            .set_settings(settings.ok_or(Status::Null)?.read()?)?)
    })
}

/// Stores the state, outcome counts and recent latencies of `guard` in `snapshot`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_guard_snapshot(
    guard: Option<&limitry_guard>,
    snapshot: Option<&mut MaybeUninit<limitry_snapshot>>,
) -> limitry_status {
    write_result(snapshot, || {
        let snapshot = guard.ok_or(Status::Null)?.0.snapshot();
        let mut counts = [0; _];
        for (outcome, index) in OUTCOMES {
            counts[index as usize] = snapshot.count(outcome);
        }
        let [p50_ns, p90_ns, p99_ns, max_ns] = [50.0, 90.0, 99.0, 100.0]
            .map(|percentile| snapshot.latency(percentile).map_or(0, to_nanos));
        Ok(limitry_snapshot {
            state: snapshot.state().into(),
            in_flight: snapshot.in_flight(),
            counts,
            p50_ns,
            p90_ns,
            p99_ns,
            max_ns,
            reserved: [0; _],
        })
    })
}
