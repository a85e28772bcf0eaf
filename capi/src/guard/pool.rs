//! Work that runs on a guard's own threads.

use std::ffi::c_void;
use std::mem::{MaybeUninit, transmute};
use std::sync::Arc;

use limitry::{Call, Outcome, Pending};

use super::handle::limitry_guard;
use super::outcome::{Context, limitry_outcome, parse_outcome};
use super::settings::to_nanos;
use crate::status::{
    Status, catch_status, create_handle, destroy_handle, limitry_status, write_result,
};

/// The handle that a submitted work function receives. Valid until that function returns.
pub struct limitry_call(Call<'static>);

/// The future result of submitted work. Only one thread may use it at a time.
pub struct limitry_pending {
    future: Option<Pending<(), ()>>,
    outcome: Outcome,
    _context: Arc<Context>,
}

/// Submits `work` to the guard's thread pool, and returns immediately. The timeout starts now. The
/// work returns a `limitry_outcome`: a success, a failure, a bad request, a cancellation or the
/// caller's deadline. It must not throw or `longjmp`. It does not run if the call is refused, or if
/// its timeout expires while it is queued.
///
/// The work can outlive a timeout, so `context` must not be on the caller's stack. `release`, which
/// may be NULL, is called with it once, on any thread, when the work has finished and `pending` has
/// been freed, or immediately if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_guard_submit(
    guard: Option<&limitry_guard>,
    work: Option<unsafe extern "C" fn(context: *mut c_void, call: *const limitry_call) -> u32>,
    release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
    pending: Option<&mut MaybeUninit<*mut limitry_pending>>,
) -> limitry_status {
    let context = Context {
        pointer: context,
        release,
    };
    create_handle(pending, None, || {
        let (guard, work) = guard.zip(work).ok_or(Status::Null)?;
        let context = Arc::new(context);
        let work_context = context.clone();
        let future = guard.0.submit(move |call| {
            // SAFETY: the C API contract in limitry.h, which also keeps C from using the call after
            // this returns.
            let code = unsafe {
                work(
                    work_context.pointer,
                    &limitry_call(transmute::<Call<'_>, Call<'static>>(call)),
                )
            };
            match parse_outcome(code) {
                Ok(Outcome::Success) => Ok(()),
                Ok(Outcome::BadRequest) => call.bad_request(Err(())),
                Ok(Outcome::Cancelled) => call.cancelled(Err(())),
                Ok(Outcome::CallerDeadline) => call.caller_deadline(Err(())),
                _ => Err(()),
            }
        });
        Ok(limitry_pending {
            future: Some(future),
            outcome: Outcome::Cancelled,
            _context: context,
        })
    })
}

/// Stores in `ns` the time until the timeout of the submitted `call`: 0 once the caller has
/// abandoned it, and UINT64_MAX with no timeout.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_call_time_left(
    call: Option<&limitry_call>,
    ns: Option<&mut MaybeUninit<u64>>,
) -> limitry_status {
    write_result(ns, || Ok(to_nanos(call.ok_or(Status::Null)?.0.time_left())))
}

/// Blocks until the work ends or times out, and stores the recorded outcome in `outcome`. After a
/// timeout, the work may still be using its context, and keeps its thread and its permit until it
/// ends. After any other outcome but that of `limitry_pending_cancel`, the context is the caller's
/// to read. Later calls return the same outcome.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_pending_collect(
    pending: Option<&mut limitry_pending>,
    outcome: Option<&mut MaybeUninit<limitry_outcome>>,
) -> limitry_status {
    write_result(outcome, || {
        let pending = pending.ok_or(Status::Null)?;
        if let Some(future) = pending.future.take() {
            pending.outcome = future
                .collect()
                .map_or_else(|error| error.cause.outcome(), |()| Outcome::Success);
        }
        Ok(pending.outcome.into())
    })
}

/// Cancels `pending`. The breaker ignores the call, unless its timeout has already expired. The
/// work may still be running.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_pending_cancel(pending: Option<&mut limitry_pending>) -> limitry_status {
    catch_status(|| {
        if let Some(future) = pending.ok_or(Status::Null)?.future.take() {
            future.cancel();
        }
        Ok(())
    })
}

/// Frees `pending`, which may be NULL. Work that was not collected or cancelled continues, and is
/// counted.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_pending_free(pending: Option<Box<limitry_pending>>) {
    destroy_handle(pending);
}
