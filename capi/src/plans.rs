//! A limit's plans, and a limit that is created without a rules file.

use std::ffi::{OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use limitry::{HeaderFormat, Limit};

use crate::clock::limitry_clock;
use crate::key::borrow_slice;
use crate::limit::limitry_limit;
use crate::options::{borrow_c_str, borrow_utf8, parse_plan, require_zeros};
use crate::status::{Failure, Status, catch_status, create_handle, limitry_error, limitry_status};
use crate::store::{limitry_store, read_fallback};

/// A plan's name, and its rules separated by `;`. Both are NUL-terminated.
#[repr(C)]
pub struct limitry_plan {
    pub name: *const c_char,
    pub rules: *const c_char,
}

/// Which response headers report a limit.
#[repr(u32)]
pub enum limitry_header_format {
    /// X-RateLimit-Limit, X-RateLimit-Remaining and X-RateLimit-Reset, each followed by any suffix.
    XRatelimit = 0,
    /// The RateLimit-Policy and RateLimit fields of the IETF's draft.
    Ietf = 1,
    /// No headers.
    None = 2,
}

fn read_header_format(code: u64) -> Result<HeaderFormat, Failure> {
    match code {
        code if code == limitry_header_format::XRatelimit as u64 => Ok(HeaderFormat::XRateLimit),
        code if code == limitry_header_format::Ietf as u64 => Ok(HeaderFormat::Ietf),
        code if code == limitry_header_format::None as u64 => Ok(HeaderFormat::None),
        _ => Err(Failure(
            Status::BadArgument,
            format!("header_format is {code}, expected a limitry_header_format from 0 to 2"),
        )),
    }
}

/// The settings of a limit that is in no registry. Start from all zeros, which are the defaults.
#[repr(C)]
pub struct limitry_limit_settings {
    /// The limit's plans. May be NULL if `plan_count` is 0.
    pub plans: *const limitry_plan,
    pub plan_count: usize,
    /// The Redis store through which nodes share the limit, or NULL.
    pub store: *const limitry_store,
    /// The time source of a local limit, or NULL for the system clock.
    pub clock: *const limitry_clock,
    /// Whether `fallback`, a `limitry_fallback`, overrides the store's fallback.
    pub has_fallback: bool,
    pub fallback: u32,
    /// The NUL-terminated path of a file in which this machine's processes share the limit, or
    /// NULL. The file is created if it does not exist.
    pub host_path: *const c_char,
    /// The maximum number of keys with nonzero usage. 0 selects 16 million, or one million for a
    /// newly created host file.
    pub max_keys: u64,
    /// The NUL-terminated end of the names of the limit's response headers, or NULL.
    pub header_suffix: *const c_char,
    /// A `limitry_header_format`.
    pub header_format: u64,
    /// Must be zeros.
    pub reserved: [u64; 2],
}

/// Creates a limit that is in no registry, from a NUL-terminated name and the rules for a call with
/// no plan. `settings` and `error` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limit_new(
    name: *const c_char,
    rule: *const c_char,
    settings: Option<&limitry_limit_settings>,
    limit: Option<&mut MaybeUninit<*mut limitry_limit>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    // SAFETY: the C API contract in limitry.h.
    create_handle(limit, error, || unsafe {
        let mut builder = Limit::builder(borrow_utf8(name, "name")?, &parse_plan(rule)?);
        if let Some(settings) = settings {
            require_zeros("limitry_limit_settings", &settings.reserved)?;
            for plan in borrow_slice(settings.plans, settings.plan_count as u64)? {
                builder = builder.plan(
                    borrow_utf8(plan.name, "limitry_plan.name")?,
                    &parse_plan(plan.rules)?,
                );
            }
            let fallback = settings
                .has_fallback
                .then(|| read_fallback(settings.fallback));
            if let Some(store) = settings.store.as_ref() {
                builder = builder.shared(&store.0, fallback.transpose()?);
            }
            if !settings.host_path.is_null() {
                builder = builder.host(OsStr::from_bytes(
                    borrow_c_str(settings.host_path, "host_path")?.to_bytes(),
                ));
            }
            if !settings.header_suffix.is_null() {
                builder =
                    builder.header_suffix(borrow_utf8(settings.header_suffix, "header_suffix")?);
            }
            builder = builder.header_format(read_header_format(settings.header_format)?);
            if settings.max_keys > 0 {
                builder = builder.max_keys(settings.max_keys.try_into().unwrap_or(usize::MAX));
            }
            if let Some(clock) = settings.clock.as_ref() {
                builder = builder.clock(&clock.0);
            }
        }
        Ok(limitry_limit(builder.build()?))
    })
}

/// Stores in `plan` a handle to `limit` under the rules of the plan whose name is the `len` bytes
/// at `name`. Rules that differ only in their count, burst or queue share a key's usage across
/// plans. `plan` is borrowed from `limit`, and must not be freed. This function is fast enough to
/// call for each request.
///
/// An unknown plan uses the limit's own rules, and is logged and counted. An empty name selects no
/// plan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limit_plan(
    limit: Option<&limitry_limit>,
    name: *const c_char,
    len: usize,
    plan: Option<&mut MaybeUninit<*const limitry_limit>>,
) -> limitry_status {
    let out = plan.map(|out| out.write(ptr::null()));
    catch_status(|| {
        let (limit, out) = limit.zip(out).ok_or(Status::Null)?;
        // SAFETY: the C API contract in limitry.h.
        let name = String::from_utf8_lossy(unsafe { borrow_slice(name.cast(), len as u64) }?);
        const { assert!(size_of::<limitry_limit>() == size_of::<Limit>()) };
        // The wrapper has the size of its only field, so both have the same address.
        *out = ptr::from_ref(limit.0.plan(&name)).cast();
        Ok(())
    })
}

/// Returns whether `plan`, from `limitry_limit_plan`, will be the result for its name after any
/// reload, so that a binding may cache it. Returns false for NULL, and for the one handle that a
/// limit returns for all unknown names beyond its first 256.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limit_is_plan_cacheable(plan: Option<&limitry_limit>) -> bool {
    plan.is_some_and(|plan| plan.0.is_plan_numbered())
}
