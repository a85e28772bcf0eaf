//! Permits, stored in memory that the caller owns.

use std::mem::{ManuallyDrop, MaybeUninit};

use limitry::{BreakerPermit, BulkheadPermit, LimitPermit, Outcome, Permit, ShedderPermit};

use super::outcome::{limitry_outcome, parse_outcome};
use super::settings::to_nanos;
use crate::status::{OutParam, Status, catch_panic, catch_status, limitry_status, write_result};

/// A permit for one call, or the denial of one. Pass each admitted permit to `limitry_leave`, from
/// any thread, while the handle that issued it is alive. The struct may be moved, but not copied.
#[repr(C)]
pub struct limitry_permit {
    pub admitted: bool,
    /// The cause of the denial, or LIMITRY_OUTCOME_NONE if the permit was admitted or the call
    /// failed.
    pub refusal: limitry_outcome,
    /// Private to the library.
    pub opaque: [MaybeUninit<u64>; 11],
}

impl Default for limitry_permit {
    #[inline(always)]
    fn default() -> Self {
        Self {
            admitted: false,
            refusal: limitry_outcome::None,
            opaque: [MaybeUninit::new(0); _],
        }
    }
}

/// The contents of `limitry_permit::opaque`. All zeros is `Empty`. That field is `MaybeUninit`
/// because a copy of plain integers need not preserve padding or pointer provenance.
///
/// cbindgen:ignore
#[repr(u64)]
pub(crate) enum PermitInner<'a> {
    Empty = 0,
    Guard(ManuallyDrop<Permit<'a>>),
    Breaker(BreakerPermit<'a>),
    Bulkhead(
        #[expect(dead_code, reason = "dropping the field releases the permit")] BulkheadPermit<'a>,
    ),
    Limit(LimitPermit<'a>),
    Shedder(ShedderPermit<'a>),
}

impl limitry_permit {
    #[inline(always)]
    pub(crate) fn new(inner: Result<PermitInner<'_>, Outcome>) -> Self {
        // Not `unwrap_or`, whose unused default would be dropped by a call.
        let (admitted, refusal, inner) = match inner {
            Ok(inner) => (true, limitry_outcome::None, inner),
            Err(refusal) => (false, refusal.into(), PermitInner::Empty),
        };
        let mut permit = Self {
            admitted,
            refusal,
            opaque: [MaybeUninit::uninit(); _],
        };
        // SAFETY: `get_inner_ptr` asserts that the value fits in `opaque`.
        unsafe { Self::get_inner_ptr(&raw mut permit).write(inner) };
        permit
    }

    /// Writes `permit` to `out`. A denial's permit holds nothing, and is not admitted.
    ///
    /// # Safety
    /// `out` is valid for writes.
    #[inline(always)]
    pub(crate) unsafe fn write_limit_permit(out: *mut Self, permit: LimitPermit<'_>) {
        let admitted = permit.decision().is_allowed();
        // SAFETY: the caller meets the `# Safety` conditions, and `get_inner_ptr` asserts that the
        // value fits in `opaque`.
        unsafe {
            (&raw mut (*out).admitted).write(admitted);
            (&raw mut (*out).refusal).write(limitry_outcome::None);
            if admitted {
                Self::get_inner_ptr(out).write(PermitInner::Limit(permit));
            } else {
                // Dropping `permit` would put calls that never run into the leaf functions.
                std::mem::forget(permit);
                Self::get_inner_ptr(out).write(PermitInner::Empty);
            }
        }
    }

    /// # Safety
    /// `permit` points to a `limitry_permit`.
    #[inline(always)]
    pub(crate) unsafe fn get_inner_ptr<'a>(permit: *mut Self) -> *mut PermitInner<'a> {
        const {
            assert!(
                size_of::<PermitInner<'_>>() <= size_of::<[u64; 11]>()
                    && align_of::<PermitInner<'_>>() <= align_of::<u64>()
            )
        };
        // SAFETY: the caller meets the `# Safety` conditions.
        unsafe { &raw mut (*permit).opaque }.cast()
    }

    /// # Safety
    /// `permit` is NULL, or points to a permit that limitry initialised and whose handle is alive.
    unsafe fn get_guard_permit<'a>(permit: *mut Self) -> Result<&'a Permit<'a>, Status> {
        if permit.is_null() {
            return Err(Status::Null);
        }
        // SAFETY: the caller meets the `# Safety` conditions.
        match unsafe { &*Self::get_inner_ptr(permit) } {
            PermitInner::Guard(permit) => Ok(permit),
            _ => Err(Status::BadArgument),
        }
    }
}

/// Records the `limitry_outcome` in `outcome`, and releases `permit`. A second call, or a call with
/// a permit that was not admitted, has no effect. An invalid `outcome` counts as a failure.
///
/// `counted`, which may be NULL, receives the outcome that was recorded. For a guard's permit after
/// its timeout, that is LIMITRY_OUTCOME_TIMEOUT for any `outcome` except a cancellation, and the
/// caller should discard the work's result. It is LIMITRY_OUTCOME_NONE if an outcome had already
/// been recorded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_leave(
    permit: *mut limitry_permit,
    outcome: u32,
    counted: Option<&mut MaybeUninit<limitry_outcome>>,
) -> limitry_status {
    // SAFETY: the C API contract in limitry.h. Only a guard's permit may be shared, and it is only
    // read.
    unsafe {
        if outcome == limitry_outcome::Success as u32 && !permit.is_null() {
            match *limitry_permit::get_inner_ptr(permit) {
                PermitInner::Breaker(_) => return succeed_on_breaker(permit, counted),
                PermitInner::Limit(_) => return succeed_on_limit(permit, counted),
                _ => {}
            }
        }
        leave_slow_path(permit, outcome, counted)
    }
}

/// # Safety
/// `permit` points to a breaker's permit, and the breaker is alive.
#[inline(never)]
unsafe fn succeed_on_breaker(
    permit: *mut limitry_permit,
    counted: OutParam<'_, limitry_outcome>,
) -> Status {
    // SAFETY: the caller meets the `# Safety` conditions. The permit is cleared even after a panic.
    unsafe {
        let inner = limitry_permit::get_inner_ptr(permit);
        let status = catch_status(|| {
            if let PermitInner::Breaker(permit) = &mut *inner {
                permit.succeed_in_place();
            }
            Ok(())
        });
        inner.write(PermitInner::Empty);
        if let Some(counted) = counted {
            counted.write(limitry_outcome::Success);
        }
        status
    }
}

/// # Safety
/// `permit` points to a limit's permit, and the limit is alive.
#[inline(never)]
unsafe fn succeed_on_limit(
    permit: *mut limitry_permit,
    counted: OutParam<'_, limitry_outcome>,
) -> Status {
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe {
        if catch_panic(|| Ok::<_, Status>(try_succeed_fast(permit))) != Ok(true) {
            return leave_slow_path(permit, limitry_outcome::Success as u32, counted);
        }
    }
    if let Some(counted) = counted {
        counted.write(limitry_outcome::Success);
    }
    Status::Ok
}

/// # Safety
/// `permit` is NULL, or points to a permit that limitry initialised and whose handle is alive.
#[inline(never)]
unsafe fn leave_slow_path(
    permit: *mut limitry_permit,
    outcome: u32,
    counted: Option<&mut MaybeUninit<limitry_outcome>>,
) -> Status {
    let mut discarded = MaybeUninit::uninit();
    write_result(Some(counted.unwrap_or(&mut discarded)), || {
        if permit.is_null() {
            return Err(Status::Null);
        }
        let reported = parse_outcome(outcome).unwrap_or(Outcome::Failure);
        // SAFETY: the C API contract in limitry.h. Only a guard's permit may be shared, and it is
        // only read.
        let inner = unsafe {
            let inner = limitry_permit::get_inner_ptr(permit);
            if let PermitInner::Guard(permit) = &*inner {
                return Ok(permit
                    .leave(reported)
                    .map_or(limitry_outcome::None, Into::into));
            }
            inner.replace(PermitInner::Empty)
        };
        match (inner, reported) {
            (PermitInner::Empty, _) => return Ok(limitry_outcome::None),
            (PermitInner::Breaker(permit), Outcome::CallerDeadline) => {
                return Ok(permit.caller_deadline().into());
            }
            (PermitInner::Shedder(permit), Outcome::BadRequest) => permit.discard(),
            (PermitInner::Shedder(permit), Outcome::Success) => drop(permit),
            (PermitInner::Shedder(permit), _) => permit.fail(),
            (_, Outcome::CallerDeadline) => return Ok(limitry_outcome::Cancelled),
            (_, Outcome::BadRequest | Outcome::Cancelled) => {}
            (PermitInner::Breaker(permit), _) => permit.fail(),
            _ => {}
        }
        Ok(reported.into())
    })
}

/// # Safety
/// `permit` points to a permit that limitry initialised and whose handle is alive.
#[inline(always)]
pub(crate) unsafe extern "C" fn try_succeed_fast(permit: *mut limitry_permit) -> bool {
    // SAFETY: the caller meets the `# Safety` conditions. Only a guard's permit may be shared, and
    // it is only read.
    unsafe {
        let inner = limitry_permit::get_inner_ptr(permit);
        let is_done = !matches!(*inner, PermitInner::Guard(_))
            && match &mut *inner {
                PermitInner::Breaker(permit) => {
                    permit.try_succeed_without_time() || permit.try_succeed_fast()
                }
                PermitInner::Limit(permit) => permit.try_release(),
                _ => false,
            };
        if is_done {
            inner.write(PermitInner::Empty);
        }
        is_done
    }
}

/// Records the `limitry_outcome` in `outcome`, usually a timeout or a cancellation, for a caller
/// that abandons a call. `permit` must be from a guard, and stays held until `limitry_leave`. The
/// two functions may race: exactly one of them sets `counted` to an outcome other than
/// LIMITRY_OUTCOME_NONE. `counted` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_give_up(
    permit: *mut limitry_permit,
    outcome: u32,
    counted: Option<&mut MaybeUninit<limitry_outcome>>,
) -> limitry_status {
    let mut discarded = MaybeUninit::uninit();
    write_result(Some(counted.unwrap_or(&mut discarded)), || {
        // SAFETY: the C API contract in limitry.h.
        let permit = unsafe { limitry_permit::get_guard_permit(permit) }?;
        Ok(permit
            .give_up(parse_outcome(outcome)?)
            .map_or(limitry_outcome::None, Into::into))
    })
}

/// Stores in `ns` the time until a guarded call's timeout: 0 after `limitry_give_up`, and
/// UINT64_MAX with no timeout. Use it as the timeout of the work's blocking operations.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_permit_time_left(
    permit: *const limitry_permit,
    ns: Option<&mut MaybeUninit<u64>>,
) -> limitry_status {
    write_result(ns, || {
        // SAFETY: the C API contract in limitry.h.
        let permit = unsafe { limitry_permit::get_guard_permit(permit.cast_mut()) }?;
        Ok(to_nanos(permit.call().time_left()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moved_permit_can_be_released() {
        let bulkhead = limitry::Bulkhead::new(1);
        let permit = limitry_permit::new(Ok(PermitInner::Bulkhead(bulkhead.enter().unwrap())));
        let opaque: [MaybeUninit<u64>; 11] = permit.opaque;
        let mut moved = limitry_permit { opaque, ..permit };
        assert_eq!(bulkhead.in_flight(), 1);
        // SAFETY: the bulkhead is alive, and the first permit is not used again.
        unsafe { limitry_leave(&raw mut moved, limitry_outcome::Success as u32, None) };
        assert_eq!(bulkhead.in_flight(), 0);
    }
}
