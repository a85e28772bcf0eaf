//! The fast path of each common call, as a function with a bounded stack that never allocates,
//! panics or calls the OS.
//!
//! `go/internal/native/leaf_test.go` proves those properties of the linked machine code.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::{Decision, Headers, Operation, Rollback};

use crate::claim::{Target, limitry_claim, limitry_kind};
use crate::decision::limitry_decision;
use crate::guard::{limitry_breaker, limitry_permit, try_enter_fast, try_succeed_fast};
use crate::key::limitry_key;
use crate::limiter::limitry_limiter;
use crate::operation::{limitry_operation, parse_operation};
use crate::reservation::limitry_reservation;
use crate::shedder::{limitry_acquisition, limitry_shedder, try_acquire_fast, try_release_fast};
use crate::status::{Status, catch_panic, catch_status, limitry_status};

/// The maximum stack that a function in `limitry_leaves` uses, in bytes, including its return
/// address.
#[expect(dead_code, reason = "only the generated header uses this constant")]
pub const LIMITRY_MAX_LEAF_STACK_BYTES: usize = 2560;

pub(crate) const LIMITER: u32 = limitry_kind::Limiter as u32;
pub(crate) const KEYED: u32 = limitry_kind::Keyed as u32;
pub(crate) const LIMIT: u32 = limitry_kind::Limit as u32;

/// The result of a leaf function that takes a claim.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum limitry_attempt {
    /// Nothing was consumed. Make the ordinary call.
    Missed = 0,
    /// The output has the final decision, which may be a denial.
    Completed = 1,
    /// The leaf function charged some of the rules and then lost a race. Pass the claim and the
    /// output's decision to `limitry_roll_back`, and then make the ordinary call.
    Interrupted = 2,
    /// Only from a `limitry_run_leaf`: this process has admitted the call with no delay, and the
    /// decision was not written.
    Admitted = 3,
}

/// The result of a `limitry_run_leaf`, which is returned in registers.
#[repr(C)]
pub struct limitry_run_result {
    pub attempt: limitry_attempt,
    /// For LIMITRY_ATTEMPT_ADMITTED: the number of tokens left, rounded down.
    pub remaining: u64,
}

/// A cost at a time on a manual clock.
#[repr(C)]
pub struct limitry_timed_cost {
    pub cost: u64,
    pub unix_ns: u64,
}

/// The two outputs of `limitry_enter`.
#[repr(C)]
pub struct limitry_entry {
    pub decision: limitry_decision,
    pub permit: limitry_permit,
}

/// A request that middleware has entered. Its permit is for `limitry_leave`. Its reservation has
/// the values for the headers, owns no memory, and may be cancelled or discarded.
#[repr(C)]
pub struct limitry_reserved_entry {
    pub reservation: limitry_reservation,
    pub permit: limitry_permit,
}

/// The fast path of `limitry_run`, for one operation on one kind of limit. The claim's fields are
/// separate arguments, so that they are passed in registers.
pub type limitry_run_leaf = Option<
    unsafe extern "C" fn(
        handle: *const c_void,
        key_data: *const c_void,
        key_len: u64,
        key_kind: u32,
        tokens: u64,
        decision: *mut limitry_decision,
    ) -> limitry_run_result,
>;

/// The fast path of `limitry_enter`, for one kind of limit.
pub type limitry_enter_leaf = Option<
    unsafe extern "C" fn(claim: &limitry_claim, entry: *mut limitry_entry) -> limitry_attempt,
>;

/// The fast path of a call that returns a reservation, for one kind of limit. The reservation has
/// no delay and owns no memory.
pub type limitry_reserve_leaf = Option<
    unsafe extern "C" fn(
        claim: &limitry_claim,
        reservation: *mut limitry_reservation,
    ) -> limitry_attempt,
>;

/// The fast path of `limitry_settle`, for a reservation from one kind of limit. If it returns
/// false, call `limitry_settle` with the same reservation and cost.
pub type limitry_settle_leaf =
    Option<unsafe extern "C" fn(reservation: *mut limitry_reservation, actual: &u64) -> bool>;

/// The fast paths of the common calls, for a binding whose language has small stacks, as Go has.
/// Each array is indexed by `limitry_kind`, and some of its functions are NULL. No argument may be
/// NULL.
#[repr(C)]
pub struct limitry_leaves {
    /// Whether the library was built with the tested compiler and settings. If so, in an x86-64
    /// executable with the static library, these functions never allocate or call the OS, and use
    /// at most LIMITRY_MAX_LEAF_STACK_BYTES of stack.
    pub are_proven: bool,
    /// The second index is a `limitry_operation`.
    pub run: [[limitry_run_leaf; 6]; 4],
    pub enter: [limitry_enter_leaf; 4],
    /// The fast paths of `limitry_reserve`.
    pub reserve: [limitry_reserve_leaf; 4],
    pub settle: [limitry_settle_leaf; 4],
    /// The fast path of LIMITRY_OPERATION_ENTER on a named limit.
    pub enter_reserved: unsafe extern "C" fn(
        claim: &limitry_claim,
        entry: *mut limitry_reserved_entry,
    ) -> limitry_attempt,
    /// Checks a limiter whose manual clock has stopped, at a time that the clock may not have
    /// reached yet. Only an admission moves the clock there. LIMITRY_ATTEMPT_COMPLETED is a denial,
    /// and a limiter with several rules always misses.
    pub allow_at:
        extern "C" fn(limiter: &limitry_limiter, request: &limitry_timed_cost) -> limitry_attempt,
    /// The fast path of `limitry_breaker_enter`. Returns true if it admits the call, and otherwise
    /// has no effect.
    pub enter_breaker:
        extern "C" fn(breaker: &limitry_breaker, permit: &mut MaybeUninit<limitry_permit>) -> bool,
    /// The fast path of `limitry_leave` with LIMITRY_OUTCOME_SUCCESS, for a breaker's or a limit's
    /// permit. Has no effect if it returns false.
    pub succeed: unsafe extern "C" fn(permit: *mut limitry_permit) -> bool,
    /// The fast path of `limitry_shedder_start`.
    pub acquire_shedder_permit: extern "C" fn(
        shedder: &limitry_shedder,
        permit: &mut MaybeUninit<limitry_permit>,
    ) -> limitry_acquisition,
    /// The fast path of `limitry_leave` with LIMITRY_OUTCOME_SUCCESS, for a load shedder's permit. If
    /// it returns false, make that call.
    pub release_shedder_permit: unsafe extern "C" fn(permit: *mut limitry_permit) -> bool,
}

const fn list_run_leaves<const KIND: u32>() -> [limitry_run_leaf; 6] {
    use limitry_operation::{Admit, Check, Peek, Wait};
    let mut leaves: [limitry_run_leaf; _] = [None; _];
    leaves[Check as usize] = Some(try_run::<KIND, { Check as u32 }>);
    leaves[Peek as usize] = Some(try_run::<KIND, { Peek as u32 }>);
    leaves[Wait as usize] = Some(try_run::<KIND, { Wait as u32 }>);
    leaves[Admit as usize] = Some(try_run::<KIND, { Admit as u32 }>);
    leaves
}

/// cbindgen:ignore
pub(crate) const LEAVES: limitry_leaves = limitry_leaves {
    are_proven: cfg!(limitry_proven),
    run: [
        list_run_leaves::<LIMITER>(),
        list_run_leaves::<KEYED>(),
        [None; _],
        list_run_leaves::<LIMIT>(),
    ],
    enter: [
        Some(try_enter::<LIMITER>),
        Some(try_enter::<KEYED>),
        None,
        Some(try_enter::<LIMIT>),
    ],
    reserve: [
        Some(try_reserve::<LIMITER>),
        Some(try_reserve::<KEYED>),
        None,
        Some(try_reserve::<LIMIT>),
    ],
    settle: [
        Some(try_settle::<LIMITER>),
        Some(try_settle::<KEYED>),
        None,
        Some(try_settle::<LIMIT>),
    ],
    enter_reserved: try_enter_reserved,
    allow_at: try_allow_at,
    enter_breaker: try_enter_fast,
    succeed: try_succeed_fast,
    acquire_shedder_permit: try_acquire_fast,
    release_shedder_permit: try_release_fast,
};

/// Why a leaf function has no decision. An invalid claim is a miss, so that the ordinary call
/// reports it.
struct Miss(Option<Rollback>);

impl From<Status> for Miss {
    #[inline(always)]
    fn from(_: Status) -> Self {
        Self(None)
    }
}

/// Runs the `body` of a leaf function, and stores any rollback in `decision`.
///
/// # Safety
/// `decision` is valid for writes.
#[inline(always)]
unsafe fn run_attempt(
    decision: *mut limitry_decision,
    body: impl FnOnce() -> Result<(), Miss>,
) -> limitry_attempt {
    match catch_panic(body) {
        Ok(()) => limitry_attempt::Completed,
        Err(Miss(None)) => limitry_attempt::Missed,
        Err(Miss(Some(rollback))) => {
            // SAFETY: the caller meets the `# Safety` conditions.
            unsafe { decision.write(limitry_decision::from_rollback(rollback)) };
            limitry_attempt::Interrupted
        }
    }
}

/// Converts the `result` of the fast path's attempt at `operation`. Writes `out` unless `result` is
/// a miss or an immediate local admission.
///
/// # Safety
/// `out` is valid for writes.
#[inline(always)]
unsafe fn to_run_result(
    out: *mut limitry_decision,
    operation: Operation,
    result: Result<(Decision, Headers), Option<Rollback>>,
) -> limitry_run_result {
    let (attempt, decision) = match result {
        Ok(decision_and_headers) if let Operation::Admit(_) = operation => {
            (limitry_attempt::Completed, decision_and_headers.into())
        }
        Ok((decision, _)) if decision.is_immediate_local_admission() => {
            return limitry_run_result {
                attempt: limitry_attempt::Admitted,
                remaining: decision.remaining(),
            };
        }
        Ok((decision, _)) => (limitry_attempt::Completed, decision.into()),
        Err(Some(rollback)) => (
            limitry_attempt::Interrupted,
            limitry_decision::from_rollback(rollback),
        ),
        Err(None) => return MISSED,
    };
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe { out.write(decision) };
    limitry_run_result {
        attempt,
        remaining: 0,
    }
}

/// cbindgen:ignore
const MISSED: limitry_run_result = limitry_run_result {
    attempt: limitry_attempt::Missed,
    remaining: 0,
};

/// # Safety
/// The arguments are the fields of a claim of that `KIND`, with a valid handle and key. `out` is
/// valid for writes.
#[inline(never)]
pub(crate) unsafe extern "C" fn try_run<const KIND: u32, const OPERATION: u32>(
    handle: *const c_void,
    key_data: *const c_void,
    key_len: u64,
    key_kind: u32,
    tokens: u64,
    out: *mut limitry_decision,
) -> limitry_run_result {
    let key = limitry_key {
        data: key_data,
        len: key_len,
        kind: key_kind,
    };
    let result = catch_panic(
        #[inline(always)]
        // SAFETY: the caller meets the `# Safety` conditions.
        || unsafe {
            let operation = parse_operation(OPERATION, tokens, Duration::ZERO)?;
            match Target::new(handle, KIND)? {
                Target::Single(limit) => Ok(to_run_result(
                    out,
                    operation,
                    limit.try_operation(operation),
                )),
                Target::Keyed(limit) => key.with_key(
                    #[inline(always)]
                    |key| to_run_result(out, operation, limit.try_operation(key, operation)),
                ),
                Target::Named(limit) => key.with_key(
                    #[inline(always)]
                    |key| to_run_result(out, operation, limit.try_operation(key, operation)),
                ),
                Target::Shared(_) => Ok(MISSED),
            }
        },
    );
    result.unwrap_or(MISSED)
}

/// Calls a [`limitry_run_leaf`] on `claim`, and returns whether `decision` holds the final
/// decision. If not, nothing is consumed.
///
/// # Safety
/// `claim` has a valid handle and key, and is of the kind that `leaf` is for. `decision` is valid
/// for writes.
#[inline(always)]
pub(crate) unsafe fn run_leaf(
    leaf: limitry_run_leaf,
    claim: &limitry_claim,
    decision: *mut limitry_decision,
) -> bool {
    let Some(leaf) = leaf else {
        return false;
    };
    let limitry_key { data, len, kind } = claim.key;
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe {
        let result = leaf(claim.handle, data, len, kind, claim.tokens, decision);
        if result.attempt == limitry_attempt::Admitted {
            decision.write(limitry_decision::new_admission(result.remaining));
            return true;
        }
        finish_attempt(result.attempt, claim, decision)
    }
}

extern "C" fn try_allow_at(
    limiter: &limitry_limiter,
    request: &limitry_timed_cost,
) -> limitry_attempt {
    match catch_panic(|| Ok::<_, Status>(limiter.0.try_allow_at(request.cost, request.unix_ns))) {
        Ok(Some(true)) => limitry_attempt::Admitted,
        Ok(Some(false)) => limitry_attempt::Completed,
        _ => limitry_attempt::Missed,
    }
}

/// # Safety
/// `claim` has a valid handle and key, and is of that `KIND`. `out` is valid for writes.
unsafe extern "C" fn try_enter<const KIND: u32>(
    claim: &limitry_claim,
    out: *mut limitry_entry,
) -> limitry_attempt {
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe { try_enter_into::<KIND>(claim, &raw mut (*out).decision, &raw mut (*out).permit) }
}

/// # Safety
/// `claim` has a valid handle and key, and is of that `KIND`. `decision` and `permit` are valid for
/// writes.
#[inline(never)]
pub(crate) unsafe extern "C" fn try_enter_into<const KIND: u32>(
    claim: &limitry_claim,
    decision: *mut limitry_decision,
    permit: *mut limitry_permit,
) -> limitry_attempt {
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe {
        run_attempt(
            decision,
            #[inline(always)]
            || {
                let result = match Target::new(claim.handle, KIND)? {
                    Target::Single(limit) => limit.try_enter(claim.tokens),
                    Target::Keyed(limit) => limit.try_enter(claim.key.borrow()?, claim.tokens),
                    Target::Named(limit) => limit.try_enter(claim.key.borrow()?, claim.tokens),
                    Target::Shared(_) => Err(None),
                };
                let (entered, headers) = result.map_err(Miss)?;
                decision.write((entered.decision(), headers).into());
                limitry_permit::write_limit_permit(permit, entered);
                Ok(())
            },
        )
    }
}

/// # Safety
/// `claim` has a valid handle and key, and is of that `KIND`. `out` is valid for writes.
unsafe extern "C" fn try_reserve<const KIND: u32>(
    claim: &limitry_claim,
    out: *mut limitry_reservation,
) -> limitry_attempt {
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe {
        run_attempt(
            &raw mut (*out).decision,
            #[inline(always)]
            || {
                let result = match Target::new(claim.handle, KIND)? {
                    Target::Single(limit) => limit.try_reserve(claim.tokens),
                    Target::Keyed(limit) => limit.try_reserve(claim.key.borrow()?, claim.tokens),
                    Target::Named(limit) => limit.try_reserve(claim.key.borrow()?, claim.tokens),
                    Target::Shared(_) => Err(None),
                };
                let reservation = result.map_err(Miss)?;
                limitry_reservation::write(out, claim, reservation.decision().into(), reservation);
                Ok(())
            },
        )
    }
}

/// # Safety
/// `claim` has a valid handle and key, and is on a named limit. `out` is valid for writes.
unsafe extern "C" fn try_enter_reserved(
    claim: &limitry_claim,
    out: *mut limitry_reserved_entry,
) -> limitry_attempt {
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe {
        run_attempt(
            &raw mut (*out).reservation.decision,
            #[inline(always)]
            || {
                let Target::Named(limit) = Target::new(claim.handle, LIMIT)? else {
                    return Err(Miss(None));
                };
                let (reservation, permit, headers) = limit
                    .try_enter_reserved(claim.key.borrow()?, claim.tokens)
                    .map_err(Miss)?;
                let decision = (reservation.decision(), headers).into();
                let out_reservation = &raw mut (*out).reservation;
                limitry_reservation::write(out_reservation, claim, decision, reservation);
                limitry_permit::write_limit_permit(&raw mut (*out).permit, permit);
                Ok(())
            },
        )
    }
}

/// # Safety
/// The C API contract in limitry.h for `reservation`, which is not NULL.
unsafe extern "C" fn try_settle<const KIND: u32>(
    reservation: *mut limitry_reservation,
    actual: &u64,
) -> bool {
    let result = catch_panic(
        #[inline(always)]
        // SAFETY: the caller meets the `# Safety` conditions.
        || unsafe { (*reservation).try_settle(KIND, *actual) },
    );
    result == Ok(true)
}

/// Refunds the tokens that a leaf function consumed before it returned LIMITRY_ATTEMPT_INTERRUPTED.
/// `claim` is the claim that it was called with, and `decision` is from its output. Call it once
/// for each such result, on an ordinary stack.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_roll_back(
    claim: Option<&limitry_claim>,
    decision: Option<&limitry_decision>,
) -> limitry_status {
    catch_status(|| {
        let (claim, decision) = claim.zip(decision).ok_or(Status::Null)?;
        let rollback = decision.to_rollback().ok_or(Status::BadArgument)?;
        // SAFETY: the C API contract in limitry.h.
        let (target, key) = unsafe { claim.get_target() }?;
        match target {
            Target::Single(limit) => limit.roll_back(claim.tokens, rollback),
            Target::Keyed(limit) => limit.roll_back(key, claim.tokens, rollback),
            Target::Named(limit) => limit.roll_back(key, claim.tokens, rollback),
            Target::Shared(_) => return Err(Status::BadArgument),
        }
        Ok(())
    })
}

/// Returns whether `attempt` has completed. If it was interrupted, this rolls it back.
///
/// # Safety
/// `attempt` is the result of a leaf function that was given `claim`, and `decision` is in its
/// output.
#[inline(always)]
pub(crate) unsafe fn finish_attempt(
    attempt: limitry_attempt,
    claim: &limitry_claim,
    decision: *const limitry_decision,
) -> bool {
    if attempt == limitry_attempt::Interrupted {
        // SAFETY: the caller meets the `# Safety` conditions. An interrupted attempt has written
        // the decision.
        unsafe { limitry_roll_back(Some(claim), decision.as_ref()) };
    }
    attempt == limitry_attempt::Completed
}
