//! One limit for each key.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use limitry::KeyedLimiter;

use crate::decision::limitry_decision;
use crate::key::limitry_key;
use crate::options::{self, Settings, limitry_options};
use crate::status::{
    Status, catch_status, create_handle, destroy_handle, limitry_error, limitry_status,
    report_error, write_result,
};

/// One rule or several, applied to each key separately. Calls on the limiter evict the keys whose
/// balance is full again.
pub struct limitry_keyed(pub(crate) KeyedLimiter);

/// Creates a keyed limiter from a NUL-terminated rule, such as "sliding-window 2/5s", or from
/// several separated by `;`. `options` and `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_keyed_new(
    rule: *const c_char,
    options: Option<&limitry_options>,
    keyed: Option<&mut MaybeUninit<*mut limitry_keyed>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(keyed, error, || {
        // SAFETY: the C API contract in limitry.h.
        let Settings {
            rules,
            clock,
            max_keys,
        } = unsafe { Settings::read(rule, options) }?;
        let keyed = KeyedLimiter::with_rules(&rules, clock.as_ref())?;
        Ok(limitry_keyed(match max_keys {
            Some(max_keys) => keyed.with_max_keys(max_keys),
            None => keyed,
        }))
    })
}

/// Frees a keyed limiter, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_keyed_free(keyed: Option<Box<limitry_keyed>>) {
    destroy_handle(keyed);
}

/// Implements `limitry_keyed_check`: consumes `cost` of the key's tokens, or none. `data`, `len`
/// and `kind` are the fields of a `limitry_key`, as separate arguments so that they are passed in
/// registers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_keyed_check_parts(
    keyed: Option<&limitry_keyed>,
    data: *const c_void,
    len: u64,
    kind: u32,
    cost: u64,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    let key = limitry_key { data, len, kind };
    write_result(decision, || {
        // SAFETY: the C API contract in limitry.h.
        let key = unsafe { key.borrow() }?;
        Ok(keyed.ok_or(Status::Null)?.0.check_n(key, cost).into())
    })
}

/// Stores in `count` the number of tracked keys, including idle keys that have not been evicted
/// yet.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_keyed_key_count(
    keyed: Option<&limitry_keyed>,
    count: Option<&mut MaybeUninit<usize>>,
) -> limitry_status {
    write_result(count, || Ok(keyed.ok_or(Status::Null)?.0.key_count()))
}

/// Stores in `bytes` the memory that `keyed` uses, including memory that is about to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_keyed_memory_bytes(
    keyed: Option<&limitry_keyed>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> limitry_status {
    write_result(bytes, || Ok(keyed.ok_or(Status::Null)?.0.memory_bytes()))
}

/// Replaces each rule with another of the same algorithm, concurrently with other calls. `error`
/// may be NULL.
///
/// Each key's usage, debt and reservations carry over, as `limitry_limiter_set_rule` describes.
/// Every key has been migrated to the new rules when this call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_keyed_set_rule(
    keyed: Option<&limitry_keyed>,
    rule: *const c_char,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        // SAFETY: the C API contract in limitry.h.
        let rules = unsafe { options::parse_rules(rule) }?;
        Ok(keyed.ok_or(Status::Null)?.0.set_rules(&rules)?)
    })
}

/// Resets every key to a full balance, and frees the keys' memory before it returns.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_keyed_reset_all(keyed: Option<&limitry_keyed>) -> limitry_status {
    catch_status(|| keyed.map(|keyed| keyed.0.reset_all()).ok_or(Status::Null))
}
