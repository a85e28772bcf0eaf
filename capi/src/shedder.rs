//! The load shedder.

use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::{Acquisition, LoadShedder, PermitRequest, Priority, ShedderPermit};

use crate::clock::limitry_clock;
use crate::guard::{PermitInner, limitry_permit, to_nanos};
use crate::key::limitry_key;
use crate::options::require_zeros;
use crate::query::{QueryState, limitry_query};
use crate::shedder_wait::ShedderWait;
use crate::status::{Status, create_handle, destroy_handle, limitry_status, write_result};

/// A load shedder: it limits how many calls run at once, to the number that gives the most
/// successes, and follows the server as that changes. It has no settings, and starts no thread. Each
/// process has its own.
pub struct limitry_shedder(pub(crate) LoadShedder);

/// Under an overload, a call is served before those of a lower priority.
#[repr(u32)]
pub enum limitry_priority {
    Normal = 0,
    /// For calls such as health checks and payments.
    High = 1,
    /// For calls that can be repeated later, such as prefetches.
    Low = 2,
}

/// A request for a permit of a load shedder. Start from all zeros, which are the defaults.
#[repr(C)]
pub struct limitry_permit_request {
    /// Within a priority, the tenant that has recently held permits for the least time is served
    /// first.
    pub tenant: limitry_key,
    /// A `limitry_priority`.
    pub priority: u32,
    /// The time until the call's deadline, or 0 if it has none. The call does not wait so long that
    /// it would then miss the deadline.
    pub timeout_ns: u64,
    /// Must be zeros.
    pub reserved: [u64; 2],
}

/// A load shedder's state and counts.
#[repr(C)]
#[derive(Default)]
pub struct limitry_shedder_snapshot {
    /// The current limit on calls in flight.
    pub limit: u32,
    pub in_flight: u32,
    pub queue_length: u32,
    /// The estimate of a call's mean latency without overload, or 0 until calls have been measured.
    pub baseline_latency_ns: u64,
    /// How long the client of a call that is shed should wait before it retries.
    pub retry_after_ns: u64,
    /// The calls that have been admitted and shed since the shedder was created.
    pub admitted_count: u64,
    pub shed_count: u64,
    pub reserved: [u64; 4],
}

impl limitry_permit_request {
    /// # Safety
    /// The tenant of `request` is a valid key.
    unsafe fn read(request: Option<&Self>) -> Result<PermitRequest<'_>, Status> {
        let Some(request) = request else {
            return Ok(PermitRequest::default());
        };
        require_zeros("limitry_permit_request", &request.reserved).map_err(|error| error.0)?;
        Ok(PermitRequest {
            // SAFETY: the caller meets the `# Safety` conditions.
            tenant: Some(unsafe { request.tenant.borrow() }?),
            priority: match request.priority {
                code if code == limitry_priority::Normal as u32 => Priority::Normal,
                code if code == limitry_priority::High as u32 => Priority::High,
                code if code == limitry_priority::Low as u32 => Priority::Low,
                _ => return Err(Status::BadArgument),
            },
            timeout: (request.timeout_ns > 0).then(|| Duration::from_nanos(request.timeout_ns)),
        })
    }
}

fn to_c_permit<E>(result: Result<ShedderPermit<'_>, E>) -> limitry_permit {
    let inner = result.map(PermitInner::Shedder);
    limitry_permit::new(inner.map_err(|_| limitry::Outcome::Rejected))
}

/// Creates a load shedder. `clock` may be NULL for the system clock.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_shedder_new(
    clock: Option<&limitry_clock>,
    shedder: Option<&mut MaybeUninit<*mut limitry_shedder>>,
) -> limitry_status {
    create_handle(shedder, None, || {
        Ok(limitry_shedder(match clock {
            Some(clock) => LoadShedder::with_clock(&clock.0),
            None => LoadShedder::new(),
        }))
    })
}

/// Frees `shedder`, which may be NULL. Its queries must have been freed, and each of its permits
/// passed to `limitry_leave`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_shedder_free(shedder: Option<Box<limitry_shedder>>) {
    destroy_handle(shedder);
}

/// Acquires a `permit` for one call, and blocks while the call is in the queue. `request` may be
/// NULL. The refusal of a call that is shed is LIMITRY_OUTCOME_REJECTED.
///
/// Pass an admitted permit to `limitry_leave`. With LIMITRY_OUTCOME_BAD_REQUEST the call is not
/// measured, and any other outcome but LIMITRY_OUTCOME_SUCCESS counts as a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_shedder_acquire(
    shedder: Option<&limitry_shedder>,
    request: Option<&limitry_permit_request>,
    permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    write_result(permit, || {
        let shedder = &shedder.ok_or(Status::Null)?.0;
        // SAFETY: the C API contract in limitry.h.
        let request = unsafe { limitry_permit_request::read(request) }?;
        Ok(to_c_permit(shedder.acquire(request)))
    })
}

/// Like `limitry_shedder_acquire`, without blocking. If the call is admitted or shed at once,
/// `*query` is NULL and `permit` has the result. Otherwise poll `*query` until its decision is final,
/// pass it to `limitry_query_take_permit`, and free it. Freeing it earlier leaves the queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_shedder_start(
    shedder: Option<&'static limitry_shedder>,
    request: Option<&limitry_permit_request>,
    query: Option<&mut MaybeUninit<*mut limitry_query>>,
    permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    let out = query.map(|out| out.write(std::ptr::null_mut()));
    write_result(permit, || {
        let (shedder, out) = shedder.zip(out).ok_or(Status::Null)?;
        // SAFETY: the C API contract in limitry.h.
        let request = unsafe { limitry_permit_request::read(request) }?;
        match shedder.0.start_acquiring(request) {
            Acquisition::Ready(result) => Ok(to_c_permit(result)),
            Acquisition::Waiting(query) => {
                let state = QueryState::Shedder(Box::new(ShedderWait::new(query)));
                *out = Box::into_raw(Box::new(limitry_query(state)));
                Ok(limitry_permit::default())
            }
        }
    })
}

/// Moves the result of a `query` from `limitry_shedder_start` to `permit`. Blocks if the decision is
/// not final yet. A second call gives a refusal.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_take_permit(
    query: Option<&mut limitry_query>,
    permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    write_result(permit, || match &mut query.ok_or(Status::Null)?.0 {
        QueryState::Shedder(wait) => Ok(to_c_permit(wait.take_permit().ok_or(()))),
        _ => Err(Status::BadArgument),
    })
}

/// Stores in `should_yield` whether an admitted call should let its scheduler's other tasks run before
/// it starts its work. On a cooperative scheduler, that lets the requests in the run queue reach the
/// shedder when the CPU is overloaded.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_shedder_should_yield(
    shedder: Option<&limitry_shedder>,
    should_yield: Option<&mut MaybeUninit<bool>>,
) -> limitry_status {
    write_result(should_yield, || {
        Ok(shedder.ok_or(Status::Null)?.0.should_yield())
    })
}

/// Stores the current limit, the load and the counts of `shedder` in `snapshot`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_shedder_get_snapshot(
    shedder: Option<&limitry_shedder>,
    snapshot: Option<&mut MaybeUninit<limitry_shedder_snapshot>>,
) -> limitry_status {
    write_result(snapshot, || {
        let snapshot = shedder.ok_or(Status::Null)?.0.snapshot();
        Ok(limitry_shedder_snapshot {
            limit: snapshot.limit,
            in_flight: snapshot.in_flight,
            queue_length: snapshot.queue_length,
            baseline_latency_ns: to_nanos(snapshot.baseline_latency),
            retry_after_ns: to_nanos(snapshot.retry_after),
            admitted_count: snapshot.admitted_count,
            shed_count: snapshot.shed_count,
            reserved: [0; _],
        })
    })
}

/// The result of the leaf function that acquires a load shedder's permit.
#[repr(u8)]
pub enum limitry_acquisition {
    /// Nothing has changed. Make the ordinary call.
    Missed = 0,
    Admitted = 1,
    /// The call is admitted, and `limitry_shedder_should_yield` gives true.
    AdmittedAfterYield = 2,
}

pub(crate) extern "C" fn try_acquire_fast(
    shedder: &limitry_shedder,
    out: &mut MaybeUninit<limitry_permit>,
) -> limitry_acquisition {
    let should_yield = shedder.0.should_yield();
    let Some(permit) = shedder.0.try_acquire_fast() else {
        return limitry_acquisition::Missed;
    };
    out.write(limitry_permit::new(Ok(PermitInner::Shedder(permit))));
    if should_yield {
        limitry_acquisition::AdmittedAfterYield
    } else {
        limitry_acquisition::Admitted
    }
}

/// # Safety
/// `permit` is from a load shedder that is alive.
pub(crate) unsafe extern "C" fn try_release_fast(permit: *mut limitry_permit) -> bool {
    // SAFETY: the caller meets the `# Safety` conditions. A released permit owns nothing, so it is
    // overwritten without a drop.
    unsafe {
        let inner = limitry_permit::get_inner_ptr(permit);
        let PermitInner::Shedder(permit) = &mut *inner else {
            return false;
        };
        let is_released = permit.try_release();
        if is_released {
            inner.write(PermitInner::Empty);
        }
        is_released
    }
}
