//! The table through which bindings get the leaf functions. Its other fields are for programs that
//! were built for release 0.1.0.

use std::mem::MaybeUninit;

use crate::claim::limitry_claim;
use crate::decision::limitry_decision;
use crate::guard::{limitry_breaker, limitry_permit};
use crate::leaf::{KEYED, LEAVES, LIMIT, LIMITER, limitry_leaves, run_leaf, try_run};
use crate::operation::limitry_operation;
use crate::reservation::limitry_reservation;

/// The fast path of `limitry_run` for one operation on one kind of limit. Has no effect if it
/// returns false.
pub type limitry_shortcut =
    Option<unsafe extern "C" fn(claim: &limitry_claim, decision: *mut limitry_decision) -> bool>;

/// Functions that try the common case of a call. New bindings use `leaves`. The other functions
/// need an ordinary stack, and return false, with nothing consumed, if the ordinary call must be
/// made. No pointer may be NULL.
#[repr(C)]
pub struct limitry_shortcuts {
    /// Indexed by `limitry_kind`, then by `limitry_operation`. Some entries are NULL.
    pub run: [[limitry_shortcut; 6]; 4],
    /// Always false: only `leaves` have a bounded stack.
    pub are_proven: bool,
    /// Always returns false. `leaves.enter` replaces it.
    pub enter_keyed:
        unsafe extern "C" fn(claim: &limitry_claim, permit: *mut limitry_permit) -> bool,
    /// Always returns false. `leaves.enter_reserved` replaces it.
    pub enter_limit:
        unsafe extern "C" fn(claim: &limitry_claim, reservation: *mut limitry_reservation) -> bool,
    /// The fast path of `limitry_breaker_enter`. Returns true if it admits the call.
    pub enter:
        extern "C" fn(breaker: &limitry_breaker, permit: &mut MaybeUninit<limitry_permit>) -> bool,
    /// The fast path of `limitry_leave` with LIMITRY_OUTCOME_SUCCESS, for a breaker's or a limit's
    /// permit.
    pub succeed: unsafe extern "C" fn(permit: *mut limitry_permit) -> bool,
    pub leaves: limitry_leaves,
}

const fn list_fast_paths<const KIND: u32>() -> [limitry_shortcut; 6] {
    use limitry_operation::{Admit, Check, Peek, Wait};
    let mut fast_paths: [limitry_shortcut; _] = [None; _];
    fast_paths[Check as usize] = Some(run_fast_path::<KIND, { Check as u32 }>);
    fast_paths[Peek as usize] = Some(run_fast_path::<KIND, { Peek as u32 }>);
    fast_paths[Wait as usize] = Some(run_fast_path::<KIND, { Wait as u32 }>);
    fast_paths[Admit as usize] = Some(run_fast_path::<KIND, { Admit as u32 }>);
    fast_paths
}

static FAST_PATH_TABLE: limitry_shortcuts = limitry_shortcuts {
    run: [
        list_fast_paths::<LIMITER>(),
        list_fast_paths::<KEYED>(),
        [None; _],
        list_fast_paths::<LIMIT>(),
    ],
    are_proven: false,
    enter_keyed: decline_call,
    enter_limit: decline_call,
    enter: LEAVES.enter_breaker,
    succeed: LEAVES.succeed,
    leaves: LEAVES,
};

/// Returns the static table of fast-path functions.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_get_shortcuts() -> &'static limitry_shortcuts {
    &FAST_PATH_TABLE
}

/// # Safety
/// `claim` has a valid handle and key, and is of that `KIND`. `decision` is valid for writes.
unsafe extern "C" fn run_fast_path<const KIND: u32, const OPERATION: u32>(
    claim: &limitry_claim,
    decision: *mut limitry_decision,
) -> bool {
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe { run_leaf(Some(try_run::<KIND, OPERATION>), claim, decision) }
}

/// The callers of `enter_keyed` and `enter_limit` interpret true as an admission under one rule,
/// which no leaf function promises.
extern "C" fn decline_call<Output>(_: &limitry_claim, _: *mut Output) -> bool {
    false
}
