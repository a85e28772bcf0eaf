//! Custom rules, and changes to a limit that was created without a rules file.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use limitry::{Mode, Rule};

use crate::key::borrow_slice;
use crate::limit::{limitry_limit, limitry_mode};
use crate::options::{borrow_utf8, parse_plan};
use crate::registry::limitry_registry;
use crate::status::{Failure, Status, create_handle, limitry_error, limitry_status, report_error};

/// Creates a handle to `limit` under the rules in the `len` bytes at `rules`, separated by `;`, as
/// under a plan that no file names. Use it for limits that come from a database, and free it with
/// `limitry_limit_free`. `error` may be NULL.
///
/// Rules that differ only in their count, burst or queue share a key's usage. The limit's mode,
/// lists, overrides, lock-out and fallback apply. Returns LIMITRY_STATUS_BAD_RULE for invalid text,
/// and if a host file has no space for another rule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limit_with_rules(
    limit: Option<&limitry_limit>,
    rules: *const c_char,
    len: usize,
    custom: Option<&mut MaybeUninit<*mut limitry_limit>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(custom, error, || {
        // SAFETY: the C API contract in limitry.h.
        let text = str::from_utf8(unsafe { borrow_slice(rules.cast(), len as u64) }?)
            .map_err(|error| Failure(Status::BadRule, format!("rules is not UTF-8: {error}")))?;
        let limit = &limit.ok_or(Status::Null)?.0;
        Ok(limitry_limit(limit.with_rules(&Rule::parse_list(text)?)?))
    })
}

/// Replaces the rules of the plan named `plan` in a limit from `limitry_limit_new`, or adds that
/// plan. If `plan` is NULL, replaces the default rules. Usage is kept as in a reload. `plan` and
/// `rules` are NUL-terminated, and `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limit_set_rules(
    limit: Option<&limitry_limit>,
    plan: *const c_char,
    rules: *const c_char,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    // SAFETY: the C API contract in limitry.h.
    report_error(error, || unsafe {
        let limit = &limit.ok_or(Status::Null)?.0;
        let rules = parse_plan(rules)?;
        if plan.is_null() {
            return Ok(limit.set_rules(&rules)?);
        }
        Ok(limit.set_plan(borrow_utf8(plan, "plan")?, &rules)?)
    })
}

/// Sets the `limitry_mode` of a limit from `limitry_limit_new`. `error` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limit_set_mode(
    limit: Option<&limitry_limit>,
    mode: u32,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        let mode = match mode {
            code if code == limitry_mode::Block as u32 => Mode::Block,
            code if code == limitry_mode::Enforce as u32 => Mode::Enforce,
            code if code == limitry_mode::Shadow as u32 => Mode::Shadow,
            code if code == limitry_mode::Off as u32 => Mode::Off,
            _ => {
                let message = format!("mode is {mode}, expected a limitry_mode from 0 to 3");
                return Err(Failure(Status::BadArgument, message));
            }
        };
        Ok(limit.ok_or(Status::Null)?.0.set_mode(mode)?)
    })
}

/// Adds a limit from `limitry_limit_new` to the metrics and the admin handler of `registry`, which
/// keeps the limit for its own lifetime. Fails if the registry has another limit of that name. For
/// a registry with no limits of its own, load the rules "[limit]". `error` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_registry_register(
    registry: Option<&limitry_registry>,
    limit: Option<&limitry_limit>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        let (registry, limit) = registry.zip(limit).ok_or(Status::Null)?;
        registry
            .0
            .register(&limit.0)
            .map_err(|error| Failure(Status::BadArgument, error.to_string()))
    })
}
