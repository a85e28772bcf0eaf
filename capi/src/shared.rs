//! One limit for each key, shared between nodes through Redis.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use limitry::{Rule, SharedLimiter};

use crate::key::borrow_slice;
use crate::options;
use crate::status::{
    Failure, Status, create_handle, destroy_handle, limitry_error, limitry_status, report_error,
};
use crate::store::limitry_store;

/// Rules that apply to each key separately, atomically, and that every process with the same name
/// on the same store shares. A Redis outage is not an error: the fallback decides, and the
/// decision's `source` is LIMITRY_SOURCE_FALLBACK.
pub struct limitry_shared(pub(crate) SharedLimiter);

/// Parses the `count` rule lists at `texts` into one list.
///
/// # Safety
/// `texts` is NULL or has `count` items, each NULL or NUL-terminated.
unsafe fn parse_rule_array(
    texts: *const *const c_char,
    count: usize,
) -> Result<Vec<Rule>, Failure> {
    // SAFETY: the caller meets the `# Safety` conditions.
    let lists: Result<Vec<_>, _> = unsafe {
        borrow_slice(texts, count as u64)?
            .iter()
            .map(|&text| options::parse_rules(text))
            .collect()
    };
    Ok(lists?.concat())
}

/// Creates a shared limiter from a name and from 1 to 16 rules, all NUL-terminated. `error` may be
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_shared_new(
    store: Option<&limitry_store>,
    name: *const c_char,
    rules: *const *const c_char,
    count: usize,
    shared: Option<&mut MaybeUninit<*mut limitry_shared>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(shared, error, || {
        // SAFETY: the C API contract in limitry.h.
        let name = unsafe { options::borrow_utf8(name, "name") }?;
        // SAFETY: the C API contract in limitry.h.
        let rules = unsafe { parse_rule_array(rules, count) }?;
        Ok(limitry_shared(SharedLimiter::new(
            &store.ok_or(Status::Null)?.0,
            name,
            &rules,
        )?))
    })
}

/// Frees a shared limiter, which may be NULL. Its queries remain valid.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_shared_free(shared: Option<Box<limitry_shared>>) {
    destroy_handle(shared);
}

/// Replaces this node's rules, concurrently with other calls. A rule keeps the usage of the old
/// rule with its algorithm and period, or else of a removed rule with its algorithm and the nearest
/// period. Any other starts with a full balance. `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_shared_set_rules(
    shared: Option<&limitry_shared>,
    rules: *const *const c_char,
    count: usize,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        // SAFETY: the C API contract in limitry.h.
        let rules = unsafe { parse_rule_array(rules, count) }?;
        Ok(shared.ok_or(Status::Null)?.0.set_rules(&rules)?)
    })
}
