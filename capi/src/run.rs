//! The exports that run or start any operation on any claim.

use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::Operation;

use crate::claim::{Target, call_method, limitry_claim};
use crate::decision::limitry_decision;
use crate::guard::limitry_permit;
use crate::leaf::{
    KEYED, LEAVES, LIMIT, LIMITER, finish_attempt, limitry_attempt, limitry_run_leaf, run_leaf,
    try_enter_into,
};
use crate::operation::{limitry_operation, parse_operation, start_query};
use crate::query::{QueryState, limitry_query, return_decision_or_query};
use crate::status::{OutParam, Status, limitry_status, write_result};

/// cbindgen:ignore
static RUN_LEAVES: [[limitry_run_leaf; 6]; 4] = LEAVES.run;

/// Runs the `limitry_operation` in `operation` on `claim`, and blocks until `decision` is final.
/// `max_wait_ns` applies only to LIMITRY_OPERATION_WAIT, where UINT64_MAX means no maximum, and to
/// LIMITRY_OPERATION_PAUSE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_run(
    operation: u32,
    claim: Option<&limitry_claim>,
    max_wait_ns: u64,
    mut decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    if let (Some(claim), Some(decision)) = (claim, &mut decision)
        && let Some(leaves) = RUN_LEAVES.get(claim.kind as usize)
        && let Some(&leaf) = leaves.get(operation as usize)
        // SAFETY: the C API contract in limitry.h. The leaf function is that of the claim's kind.
        && unsafe { run_leaf(leaf, claim, decision.as_mut_ptr()) }
    {
        return Status::Ok;
    }
    // SAFETY: the C API contract in limitry.h.
    unsafe { run_slow_path(operation, claim, max_wait_ns, decision) }
}

/// The slow path of `limitry_run`.
///
/// # Safety
/// `claim` has a valid handle and key.
#[inline(never)]
unsafe fn run_slow_path(
    operation: u32,
    claim: Option<&limitry_claim>,
    max_wait_ns: u64,
    decision: OutParam<'_, limitry_decision>,
) -> Status {
    write_result(decision, || {
        let claim = claim.ok_or(Status::Null)?;
        // SAFETY: the caller meets the `# Safety` conditions.
        let (target, key) = unsafe { claim.get_target() }?;
        if let Target::Named(limit) = target
            && operation == limitry_operation::Pause as u32
        {
            let duration = Duration::from_nanos(max_wait_ns);
            return limitry_decision::from_decision(limit.pause(key, duration));
        }
        // `Limiter` and `KeyedLimiter` are called directly, because they can sleep without
        // allocating a query.
        let operation =
            parse_operation(operation, claim.tokens, Duration::from_nanos(max_wait_ns))?;
        Ok(match (target, operation) {
            (_, Operation::Reserve { .. } | Operation::Enter(_) | Operation::Usage) => {
                return Err(Status::BadArgument);
            }
            (_, Operation::Check(cost)) => {
                limitry_decision::from_decision(call_method!(target, key => .check_n(cost)))?
            }
            (_, Operation::Peek(cost)) => {
                limitry_decision::from_decision(call_method!(target, key => .peek_n(cost)))?
            }
            (Target::Keyed(limit), Operation::Wait { cost, max_wait }) => {
                limit.wait(key, cost, max_wait).into()
            }
            (Target::Keyed(limit), Operation::Admit(cost)) => limit.admit(key, cost).into(),
            (Target::Single(limit), Operation::Wait { cost, max_wait }) => {
                limit.wait(cost, max_wait).into()
            }
            (Target::Single(limit), Operation::Admit(cost)) => limit.admit(cost).into(),
            (_, operation) => {
                limitry_decision::finish_query(&mut start_query(target, key, operation))?
            }
        })
    })
}

/// Runs LIMITRY_OPERATION_ADMIT on `claim`, and counts the call against an in-flight rule until
/// `permit` is passed to `limitry_leave` with any outcome. The call counts as one, regardless of
/// the claim's tokens. The limit must outlive the permit. In a host file or Redis, the permit is a
/// lease, which a background thread renews.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_enter(
    claim: limitry_claim,
    mut permit: Option<&mut MaybeUninit<limitry_permit>>,
    mut decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    if let (Some(permit), Some(decision)) = (&mut permit, &mut decision) {
        let permit = permit.as_mut_ptr();
        let decision = decision.as_mut_ptr();
        // SAFETY: the C API contract in limitry.h, under which the limit outlives the permit.
        unsafe {
            let attempt = match claim.kind {
                LIMIT => try_enter_into::<LIMIT>(&claim, decision, permit),
                KEYED => try_enter_into::<KEYED>(&claim, decision, permit),
                LIMITER => try_enter_into::<LIMITER>(&claim, decision, permit),
                _ => limitry_attempt::Missed,
            };
            if finish_attempt(attempt, &claim, decision) {
                return Status::Ok;
            }
        }
    }
    // SAFETY: the C API contract in limitry.h.
    unsafe { enter_slow_path(&claim, permit, decision) }
}

/// The slow path of `limitry_enter`.
///
/// # Safety
/// `claim` has a valid handle and key, and its limit outlives the permit.
#[inline(never)]
unsafe fn enter_slow_path(
    claim: &limitry_claim,
    permit: OutParam<'_, limitry_permit>,
    decision: OutParam<'_, limitry_decision>,
) -> Status {
    let permit = permit.map(|out| out.write(limitry_permit::default()));
    write_result(decision, || {
        // SAFETY: the caller meets the `# Safety` conditions.
        let (target, key) = unsafe { claim.get_target() }?;
        let permit = permit.ok_or(Status::Null)?;
        let mut query = start_query(target, key, Operation::Enter(claim.tokens));
        let decision = limitry_decision::finish_query(&mut query)?;
        if let Ok(entered) = query.permit() {
            // SAFETY: `permit` is a reference.
            unsafe { limitry_permit::write_limit_permit(permit, entered) };
        }
        Ok(decision)
    })
}

/// Starts `operation` on `claim` without blocking. If the decision is available immediately,
/// `*query` is NULL. Otherwise, and always for LIMITRY_OPERATION_RESERVE, `decision` is a denial,
/// and the caller must poll or finish `*query` and then free it. A `limitry_limiter` or a
/// `limitry_keyed` must outlive its queries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_start(
    operation: u32,
    claim: Option<&limitry_claim>,
    max_wait_ns: u64,
    query: Option<&mut MaybeUninit<*mut limitry_query>>,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    let out = query.map(|out| out.write(std::ptr::null_mut()));
    write_result(decision, || {
        let (claim, out) = claim.zip(out).ok_or(Status::Null)?;
        let max_wait = Duration::from_nanos(max_wait_ns);
        // SAFETY: the C API contract in limitry.h, under which a handle that a query borrows
        // outlives it.
        let (target, key) = unsafe { claim.get_target() }?;
        let (query, must_retain) = match target {
            Target::Named(limit) if operation == limitry_operation::WaitToEnter as u32 => {
                let query = limit.wait_to_enter(key, claim.tokens, max_wait);
                let has_holdings = query.has_holdings();
                (query, has_holdings)
            }
            Target::Named(limit) if operation == limitry_operation::Pause as u32 => {
                (limit.start_pause(key, max_wait), false)
            }
            _ => {
                let operation = parse_operation(operation, claim.tokens, max_wait)?;
                let query = start_query(target, key, operation);
                let must_retain = matches!(operation, Operation::Reserve { .. } | Operation::Usage)
                    || matches!(operation, Operation::Enter(_)) && query.has_holdings();
                (query, must_retain)
            }
        };
        return_decision_or_query(
            query,
            must_retain,
            |query| QueryState::Query(query, None),
            out,
        )
    })
}
