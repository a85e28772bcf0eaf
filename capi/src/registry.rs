//! Named limits and guards, from a rules file.

use std::ffi::{OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use limitry::{Registry, RegistryError};

use crate::clock::limitry_clock;
use crate::guard::limitry_guard;
use crate::key::borrow_slice;
use crate::limit::limitry_limit;
use crate::options::{borrow_c_str, borrow_utf8};
use crate::shedder::limitry_shedder;
use crate::status::{
    Failure, Status, catch_status, create_handle, destroy_handle, limitry_error, limitry_status,
    report_error, write_result,
};
use crate::store::limitry_store_health;

/// The limits and guards of one rules file. The rules stay loaded until the registry and all of its
/// limits and guards are freed. Reloads and their failures are logged.
pub struct limitry_registry(pub(crate) Registry);

impl From<RegistryError> for Failure {
    fn from(error: RegistryError) -> Self {
        let status = if error.is_system_error() {
            Status::System
        } else {
            Status::BadRule
        };
        Self(status, error.to_string())
    }
}

/// Creates a registry from the `len` bytes of a rules file at `rules`. With a [redis] section, it
/// makes one connection attempt of at most 2 s, and fails if authentication is rejected, but not if
/// Redis is unreachable. `clock` may be NULL for the system clock, and `error` may be NULL. With a
/// `clock`, a [redis] section is validated, but every limit is local and no connection is made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_new(
    rules: *const c_char,
    len: usize,
    clock: Option<&limitry_clock>,
    registry: Option<&mut MaybeUninit<*mut limitry_registry>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(registry, error, || {
        // SAFETY: the C API contract in limitry.h.
        let rules = unsafe { borrow_slice(rules.cast::<u8>(), len as u64) }?;
        let registry = clock.map_or_else(
            || Registry::new(rules),
            |clock| Registry::with_clock(rules, &clock.0),
        );
        Ok(limitry_registry(registry?))
    })
}

/// Creates a registry from the file at the NUL-terminated `path`, and applies each change to the
/// file within 2 s. If the file later becomes invalid, empty or missing, the last valid rules stay
/// in effect. A forked child loads the file at its first call on a limit, and watches it from then
/// on.
///
/// The reload of a file that may be partly written is delayed: by 10 s if the file is a truncation
/// of the previous version, and on Linux by up to a minute while its writer has it open. `error`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_watch(
    path: *const c_char,
    registry: Option<&mut MaybeUninit<*mut limitry_registry>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(registry, error, || {
        // SAFETY: the C API contract in limitry.h.
        let path = unsafe { borrow_c_str(path, "path") }?;
        Ok(limitry_registry(Registry::watch(OsStr::from_bytes(
            path.to_bytes(),
        ))?))
    })
}

/// Frees a registry, which may be NULL. Its limits and guards continue to apply changes to the
/// file.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_registry_free(registry: Option<Box<limitry_registry>>) {
    destroy_handle(registry);
}

/// Stops watching, and then flushes and disconnects as `limitry_store_close` does. Limits continue
/// under the last rules, and shared limits use their fallback.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_registry_close(registry: Option<&limitry_registry>) -> limitry_status {
    catch_status(|| {
        registry
            .map(|registry| registry.0.close())
            .ok_or(Status::Null)
    })
}

/// Replaces the rules, concurrently with other calls. On an error nothing changes. A rule keeps the
/// usage of the old rule with its algorithm and period, or else of a removed rule with its
/// algorithm and the nearest period. Any other starts with a full balance. Removing a limit that
/// has a handle is an error: set its `mode` to "off" instead. `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_reload(
    registry: Option<&limitry_registry>,
    rules: *const c_char,
    len: usize,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        // SAFETY: the C API contract in limitry.h.
        let rules = unsafe { borrow_slice(rules.cast::<u8>(), len as u64) }?;
        Ok(registry.ok_or(Status::Null)?.0.reload(rules)?)
    })
}

/// Stores in `limit` a handle to the limit with the NUL-terminated `name`. Free it with
/// `limitry_limit_free`. If the rules file does not define the limit, the status is
/// LIMITRY_STATUS_UNKNOWN_LIMIT, and the message suggests the most similar name. `error` may be
/// NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_limit(
    registry: Option<&limitry_registry>,
    name: *const c_char,
    limit: Option<&mut MaybeUninit<*mut limitry_limit>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(limit, error, || {
        // SAFETY: the C API contract in limitry.h.
        let name = unsafe { borrow_utf8(name, "name") }?;
        let limit = registry.ok_or(Status::Null)?.0.require_limit(name);
        limit
            .map(limitry_limit)
            .map_err(|error| Failure(Status::UnknownLimit, error.to_string()))
    })
}

/// Like `limitry_registry_limit`, but accepts a `name` that the rules file does not define yet.
/// Until it does, requests on the handle fail with LIMITRY_STATUS_UNKNOWN_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_limit_lazy(
    registry: Option<&limitry_registry>,
    name: *const c_char,
    limit: Option<&mut MaybeUninit<*mut limitry_limit>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(limit, error, || {
        // SAFETY: the C API contract in limitry.h.
        let name = unsafe { borrow_utf8(name, "name") }?;
        Ok(limitry_limit(registry.ok_or(Status::Null)?.0.limit(name)))
    })
}

/// Stores in `guard` a handle to the guard with the NUL-terminated `name`. Free it with
/// `limitry_guard_free`. While the file does not have that guard, it has the default settings.
/// `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_guard(
    registry: Option<&limitry_registry>,
    name: *const c_char,
    guard: Option<&mut MaybeUninit<*mut limitry_guard>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(guard, error, || {
        // SAFETY: the C API contract in limitry.h.
        let name = unsafe { borrow_utf8(name, "name") }?;
        Ok(limitry_guard(registry.ok_or(Status::Null)?.0.guard(name)))
    })
}

/// Stores in `shedder` a handle on the load shedder `name`, which the registry's metrics report. It
/// works whether or not the rules file defines it, and may outlive the registry. `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_shedder(
    registry: Option<&limitry_registry>,
    name: *const c_char,
    shedder: Option<&mut MaybeUninit<*mut limitry_shedder>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(shedder, error, || {
        // SAFETY: the C API contract in limitry.h.
        let name = unsafe { borrow_utf8(name, "name") }?;
        Ok(limitry_shedder(
            registry.ok_or(Status::Null)?.0.load_shedder(name),
        ))
    })
}

/// Stores in `is_defined` whether the rules file now has the section [shedder.NAME] for `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_has_shedder(
    registry: Option<&limitry_registry>,
    name: *const c_char,
    is_defined: Option<&mut MaybeUninit<bool>>,
) -> limitry_status {
    write_result(is_defined, || {
        // SAFETY: the C API contract in limitry.h.
        let name = unsafe { borrow_utf8(name, "name") }.map_err(|error| error.0)?;
        Ok(registry.ok_or(Status::Null)?.0.has_load_shedder(name))
    })
}

/// Stores in `health` the health of the registry's Redis store, or all zeros if the rules file has
/// no [redis] section.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_registry_get_store_health(
    registry: Option<&limitry_registry>,
    health: Option<&mut MaybeUninit<limitry_store_health>>,
) -> limitry_status {
    write_result(health, || {
        Ok(registry
            .ok_or(Status::Null)?
            .0
            .store_health()
            .map(Into::into)
            .unwrap_or_default())
    })
}

/// Calls `limitry_store_flush` on the registry's Redis store. `is_flushed` is true immediately if
/// the rules file has no [redis] section.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_registry_flush(
    registry: Option<&limitry_registry>,
    timeout_ns: u64,
    is_flushed: Option<&mut MaybeUninit<bool>>,
) -> limitry_status {
    write_result(is_flushed, || {
        Ok(registry
            .ok_or(Status::Null)?
            .0
            .flush(Duration::from_nanos(timeout_ns)))
    })
}
