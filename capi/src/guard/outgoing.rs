//! Calls to a dependency that wait for a guard's bulkhead and for a limit.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::OutgoingCall;

use super::handle::{limitry_guard, to_c_permit};
use super::permit::limitry_permit;
use super::settings::to_nanos;
use crate::claim::{Target, limitry_claim};
use crate::key::borrow_slice;
use crate::query::{QueryState, limitry_query};
use crate::status::{Status, create_handle, limitry_status, write_result};

/// # Safety
/// `host` points at `host_len` bytes.
unsafe fn read_host(host: *const c_char, host_len: usize) -> Result<String, Status> {
    // SAFETY: the caller meets the `# Safety` conditions.
    let host = unsafe { borrow_slice(host.cast::<u8>(), host_len as u64) }?;
    // Escaping keeps host names that are not UTF-8 distinct.
    Ok(host.escape_ascii().to_string())
}

/// Stores in `max_wait_ns` the maximum wait for an outgoing call to `host` whose wait and work
/// together must end within `time_left_ns`. The result sets aside for the work up to twice the mean
/// latency of that host's successes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_guard_get_max_wait(
    guard: Option<&limitry_guard>,
    host: *const c_char,
    host_len: usize,
    time_left_ns: u64,
    max_wait_ns: Option<&mut MaybeUninit<u64>>,
) -> limitry_status {
    write_result(max_wait_ns, || {
        let guard = &guard.ok_or(Status::Null)?.0;
        // SAFETY: the C API contract in limitry.h.
        let host = unsafe { read_host(host, host_len) }?;
        Ok(to_nanos(
            guard.get_max_wait(&host, Duration::from_nanos(time_left_ns)),
        ))
    })
}

/// Starts an outgoing call without blocking. The call waits up to `max_wait_ns`, in FIFO order, for
/// a permit in the guard's bulkhead and then for `claim`, which is NULL or on a named limit. The
/// wait ends immediately if the breaker is open or opens, or if the limit cannot admit the call in
/// time.
///
/// Each `host` of `host_len` bytes has its own breaker and bulkhead, with the guard's settings. An
/// empty one selects the guard's own. The host and the key are copied, and the query does not
/// borrow the guard or the limit.
///
/// Poll or finish `query`, and then pass it to `limitry_outgoing_enter`. Its decision is the
/// limit's, or a denial if the guard has refused. Freeing it releases its permit under an in-flight
/// rule. A call that never entered consumes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_start_outgoing(
    guard: Option<&limitry_guard>,
    host: *const c_char,
    host_len: usize,
    claim: Option<&limitry_claim>,
    max_wait_ns: u64,
    query: Option<&mut MaybeUninit<*mut limitry_query>>,
) -> limitry_status {
    create_handle(query, None, || {
        let guard = &guard.ok_or(Status::Null)?.0;
        // SAFETY: the C API contract in limitry.h.
        let host = unsafe { read_host(host, host_len) }?;
        let mut call = OutgoingCall::new(guard, &host, Duration::from_nanos(max_wait_ns));
        if let Some(claim) = claim {
            // SAFETY: the C API contract in limitry.h.
            let (Target::Named(limit), key) = (unsafe { claim.get_target() })? else {
                return Err(Status::BadArgument.into());
            };
            call = call.with_limit(limit, key, claim.tokens);
        }
        Ok(limitry_query(QueryState::Outgoing(Box::new(call))))
    })
}

/// Acquires the guard's `permit` for a `query` from `limitry_start_outgoing`. Blocks if the
/// decision is not final yet. The refusal is LIMITRY_OUTCOME_SHORT_CIRCUITED if the breaker is
/// open, LIMITRY_OUTCOME_REJECTED if the bulkhead had no permit in time, or
/// LIMITRY_OUTCOME_CANCELLED if the limit has denied the call or the query has entered already.
/// Pass the permit to `limitry_leave` before the query is freed.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_outgoing_enter(
    query: Option<&mut limitry_query>,
    permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    write_result(permit, || match &mut query.ok_or(Status::Null)?.0 {
        QueryState::Outgoing(call) => Ok(to_c_permit(call.enter())),
        _ => Err(Status::BadArgument),
    })
}

/// Decides whether to repeat an outgoing call to `host` whose `attempt_count` attempts have failed.
/// If so, takes the retry from the host's budget, and stores in `delay_ns` how long to sleep first.
/// Otherwise stores 0. Call it only for a call that is safe to repeat.
///
/// The delay is `retry_after_ns`, which may be 0, plus an exponential backoff with jitter. There is
/// no retry beyond `max_retries`, if the breaker is open, if `retry_after_ns` is over 30 s, or if the
/// delay and an average call would not end within `time_left_ns`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_guard_reserve_retry(
    guard: Option<&limitry_guard>,
    host: *const c_char,
    host_len: usize,
    attempt_count: u32,
    retry_after_ns: u64,
    time_left_ns: u64,
    delay_ns: Option<&mut MaybeUninit<u64>>,
) -> limitry_status {
    write_result(delay_ns, || {
        let guard = &guard.ok_or(Status::Null)?.0;
        // SAFETY: the C API contract in limitry.h.
        let host = unsafe { read_host(host, host_len) }?;
        let [retry_after, time_left] = [retry_after_ns, time_left_ns].map(Duration::from_nanos);
        let delay = guard.reserve_retry(&host, attempt_count, retry_after, time_left);
        Ok(delay.map_or(0, to_nanos))
    })
}

/// Stores in `pause_ns` how long an HTTP response asks its client to pause, up to 10 minutes. That is
/// 0 unless `status` is 429 or 503. `retry_after` and `date` are the values of the headers
/// Retry-After and Date, and either may be NULL with a length of 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_parse_retry_after(
    status: u16,
    retry_after: *const c_char,
    retry_after_len: usize,
    date: *const c_char,
    date_len: usize,
    pause_ns: Option<&mut MaybeUninit<u64>>,
) -> limitry_status {
    write_result(pause_ns, || {
        let read_text = |text: *const c_char, length: usize| {
            // SAFETY: the C API contract in limitry.h.
            unsafe { borrow_slice(text.cast::<u8>(), length as u64) }.map(String::from_utf8_lossy)
        };
        let retry_after = read_text(retry_after, retry_after_len)?;
        let pause = limitry::parse_retry_after(status, &retry_after, &read_text(date, date_len)?);
        Ok(pause.map_or(0, to_nanos))
    })
}
