//! Checks that return only a `bool`.

use crate::key::limitry_key;
use crate::keyed::limitry_keyed;
use crate::limit::limitry_limit;
use crate::limiter::limitry_limiter;
use crate::status::{Status, catch_panic};

/// Runs `check`, and returns false if it denies, fails or panics.
#[inline(always)]
fn is_allowed(check: impl FnOnce() -> Result<bool, Status>) -> bool {
    catch_panic(check) == Ok(true)
}

/// Implements `limitry_allow` for a limiter: consumes `cost` tokens and returns true, or returns
/// false on a denial or an error. The claim's fields are separate arguments, so that they are
/// passed in registers.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_allow_limiter(limiter: Option<&limitry_limiter>, cost: u64) -> bool {
    is_allowed(|| Ok(limiter.ok_or(Status::Null)?.0.check_n(cost).is_allowed()))
}

/// Implements `limitry_allow` for a keyed limiter: consumes `cost` tokens and returns true, or
/// returns false on a denial or an error. `data`, `len` and `kind` are the fields of a
/// `limitry_key`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_allow_keyed(
    keyed: Option<&limitry_keyed>,
    data: *const std::ffi::c_void,
    len: u64,
    kind: u32,
    cost: u64,
) -> bool {
    let key = limitry_key { data, len, kind };
    is_allowed(|| {
        let keyed = &keyed.ok_or(Status::Null)?.0;
        // SAFETY: the C API contract in limitry.h.
        unsafe {
            key.with_key(
                #[inline(always)]
                |key| keyed.check_n(key, cost).is_allowed(),
            )
        }
    })
}

/// Implements `limitry_allow` for a named limit: consumes `cost` tokens and returns true, or
/// returns false on a denial or an error. `data`, `len` and `kind` are the fields of a
/// `limitry_key`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_allow_limit(
    limit: Option<&limitry_limit>,
    data: *const std::ffi::c_void,
    len: u64,
    kind: u32,
    cost: u64,
) -> bool {
    let key = limitry_key { data, len, kind };
    is_allowed(|| {
        let limit = &limit.ok_or(Status::Null)?.0;
        // SAFETY: the C API contract in limitry.h.
        unsafe {
            key.with_key(
                #[inline(always)]
                |key| limit.check_n(key, cost).is_allowed(),
            )
        }
    })
}
