//! One limit for all callers.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use limitry::Limiter;

use crate::decision::limitry_decision;
use crate::options::{self, Settings, limitry_options};
use crate::status::{
    Status, create_handle, destroy_handle, limitry_error, limitry_status, report_error,
    write_result,
};

/// One limit, shared by every caller.
pub struct limitry_limiter(pub(crate) Limiter);

/// Creates a limiter from a NUL-terminated rule, such as "token-bucket 50/s burst 100", or from
/// several separated by `;`. `options` and `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limiter_new(
    rule: *const c_char,
    options: Option<&limitry_options>,
    limiter: Option<&mut MaybeUninit<*mut limitry_limiter>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(limiter, error, || {
        // SAFETY: the C API contract in limitry.h.
        let Settings { rules, clock, .. } = unsafe { Settings::read(rule, options) }?;
        Ok(limitry_limiter(Limiter::with_rules(
            &rules,
            clock.as_ref(),
        )?))
    })
}

/// Frees a limiter, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limiter_free(limiter: Option<Box<limitry_limiter>>) {
    destroy_handle(limiter);
}

/// Consumes `cost` tokens if all of them are available, and otherwise none.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limiter_check(
    limiter: Option<&limitry_limiter>,
    cost: u64,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    write_result(decision, || {
        Ok(limiter.ok_or(Status::Null)?.0.check_n(cost).into())
    })
}

/// Replaces each rule with another of the same algorithm, concurrently with other calls. `error`
/// may be NULL.
///
/// Usage carries over, so a higher limit grants only the difference, and lowering a limit and
/// raising it again grants nothing. Debt and reservations are preserved. With a new period, the
/// current usage counts as consumed now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limiter_set_rule(
    limiter: Option<&limitry_limiter>,
    rule: *const c_char,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        // SAFETY: the C API contract in limitry.h.
        let rules = unsafe { options::parse_rules(rule) }?;
        Ok(limiter.ok_or(Status::Null)?.0.set_rules(&rules)?)
    })
}

/// Replaces the rule of a token bucket, like `limitry_limiter_set_rule`, but preserves the
/// available tokens, up to the new burst, instead of the usage. `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limiter_set_rule_keeping_available(
    limiter: Option<&limitry_limiter>,
    rule: *const c_char,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        // SAFETY: the C API contract in limitry.h.
        let rule = unsafe { options::parse_rule(rule) }?;
        Ok(limiter
            .ok_or(Status::Null)?
            .0
            .set_rule_keeping_available(rule)?)
    })
}
