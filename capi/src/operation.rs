//! The operation codes, and their conversion to the engine's operations.

use std::time::Duration;

use limitry::{Operation, ScopedQuery};

use crate::claim::{Target, call_method};
use crate::status::Status;

/// An operation on a claim, for `limitry_run` and `limitry_start`.
#[repr(u32)]
pub enum limitry_operation {
    /// Consumes the tokens if all of them are available, and otherwise none.
    Check = 0,
    /// Returns the decision that a check would return, and consumes nothing.
    Peek = 1,
    /// Reserves the tokens at the earliest available time, and completes at that time. Denies
    /// immediately if the wait would exceed `max_wait_ns`.
    Wait = 2,
    /// Refunds the tokens, up to the current usage.
    Refund = 3,
    /// Resets the balance to full.
    Reset = 4,
    /// A check for an HTTP request. The operation completes only when a leaky bucket's delay has
    /// passed, and its decision has the values for the response's headers.
    Admit = 5,
    /// Consumes the tokens even if they are not available. Later calls are denied until any debt is
    /// repaid.
    Charge = 6,
    /// Consumes as many of the tokens as are available. If none is, the decision is the denial for
    /// one token.
    TakeUpTo = 7,
    /// Reserves the tokens like LIMITRY_OPERATION_WAIT, but completes as soon as the reservation is
    /// made. Only for `limitry_start`.
    Reserve = 8,
    /// Like LIMITRY_OPERATION_ADMIT, but the call counts against an in-flight rule until its query
    /// is freed. Only for `limitry_start`, which returns no query if there is nothing to release or
    /// refund. `limitry_enter` is the blocking form.
    Enter = 9,
    /// Like LIMITRY_OPERATION_ENTER, for an outgoing call under a named limit: waits up to
    /// `max_wait_ns` for the tokens and for a permit, in FIFO order. `limitry_start_outgoing` adds
    /// a guard.
    WaitToEnter = 10,
    /// Reads the usage, for `limitry_query_get_usage`. Only for `limitry_start`, which always returns
    /// a query for it. `limitry_get_usage` is the blocking form.
    Usage = 11,
    /// Denies the key of a named limit for `max_wait_ns`, as `limitry_limit_pause` documents.
    Pause = 12,
}

/// Converts the `limitry_operation` code in `operation` to an `Operation`.
#[inline(always)]
pub(crate) fn parse_operation(
    operation: u32,
    cost: u64,
    max_wait: Duration,
) -> Result<Operation, Status> {
    use limitry_operation::{
        Admit, Charge, Check, Enter, Peek, Refund, Reserve, Reset, TakeUpTo, Usage, Wait,
    };
    Ok(match operation {
        code if code == Check as u32 => Operation::Check(cost),
        code if code == Admit as u32 => Operation::Admit(cost),
        code if code == Enter as u32 => Operation::Enter(cost),
        code if code == Peek as u32 => Operation::Peek(cost),
        code if code == Wait as u32 => Operation::Wait { cost, max_wait },
        code if code == Refund as u32 => Operation::Refund(cost),
        code if code == Reset as u32 => Operation::Reset,
        code if code == Charge as u32 => Operation::Charge(cost),
        code if code == TakeUpTo as u32 => Operation::TakeUpTo(cost),
        code if code == Reserve as u32 => Operation::Reserve { cost, max_wait },
        code if code == Usage as u32 => Operation::Usage,
        _ => return Err(Status::BadArgument),
    })
}

/// Starts `operation` for `key` on `target`, without blocking.
#[inline(never)]
pub(crate) fn start_query(
    target: Target<'static>,
    key: limitry::Key<'_>,
    operation: Operation,
) -> ScopedQuery<'static> {
    call_method!(target, key => .start(operation))
}
