//! Status codes, error messages, and the panic handler around every export.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The result code of a call.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum limitry_status {
    /// The call succeeded. The request may still have been denied.
    Ok = 0,
    /// A required pointer was NULL.
    Null = 1,
    /// The rule, or the rules file, is missing, malformed or out of range.
    BadRule = 2,
    /// An argument other than a rule is out of range.
    BadArgument = 3,
    /// A bug in limitry was caught. Please report it.
    Internal = 4,
    /// The Redis URL, password or certificate is invalid.
    BadStore = 5,
    /// The operating system could not provide a file, a socket or a thread, or a host file is
    /// unusable.
    System = 6,
    /// The rules file does not define a limit with the given name.
    UnknownLimit = 7,
    /// Redis did not reply, so the usage is not known.
    Unavailable = 8,
}

/// The error message of a failed call.
#[repr(C)]
pub struct limitry_error {
    /// NUL-terminated UTF-8. Empty after a successful call. A message that does not fit ends with
    /// "...".
    pub message: [c_char; 256],
}

impl limitry_error {
    pub(crate) fn new(text: &str) -> Self {
        let mut message = [0; _];
        let max_bytes = message.len() - 1;
        let ellipsis = if text.len() > max_bytes { "..." } else { "" };
        let prefix = &text[..text.floor_char_boundary(max_bytes - ellipsis.len())];
        for (slot, byte) in message
            .iter_mut()
            .zip(prefix.bytes().chain(ellipsis.bytes()))
        {
            *slot = byte as c_char;
        }
        Self { message }
    }
}

impl Default for limitry_error {
    fn default() -> Self {
        Self::new("")
    }
}

/// An output parameter, which may be NULL or point to uninitialised memory.
pub(crate) type OutParam<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub(crate) type Status = limitry_status;

/// An error status and its detailed message.
pub(crate) struct Failure(pub(crate) Status, pub(crate) String);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(
            status,
            describe_status(status).to_string_lossy().into_owned(),
        )
    }
}

impl From<limitry::RuleError> for Failure {
    fn from(error: limitry::RuleError) -> Self {
        let status = if error.is_system_error() {
            Status::System
        } else {
            Status::BadRule
        };
        Self(status, error.to_string())
    }
}

fn describe_status(status: Status) -> &'static std::ffi::CStr {
    match status {
        Status::Ok => c"no error",
        Status::Null => c"a required pointer is NULL",
        Status::BadRule => c"the rule is missing, malformed or out of range",
        Status::BadArgument => c"an argument is out of range",
        Status::Internal => c"a bug in limitry was caught",
        Status::BadStore => c"the Redis URL, password or certificate is invalid",
        Status::System => c"the operating system could not provide a file, a socket or a thread",
        Status::UnknownLimit => c"the rules file does not define the limit",
        Status::Unavailable => c"Redis did not reply",
    }
}

/// Returns a short description of the `limitry_status` in `status`. The string is static, and never
/// NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_status_text(status: u32) -> *const c_char {
    let mut text = c"unknown status";
    catch_status(|| {
        let statuses = [
            Status::Ok,
            Status::Null,
            Status::BadRule,
            Status::BadArgument,
            Status::Internal,
            Status::BadStore,
            Status::System,
            Status::UnknownLimit,
            Status::Unavailable,
        ];
        text = statuses
            .into_iter()
            .find(|known| *known as u32 == status)
            .map_or(text, describe_status);
        Ok(())
    });
    text.as_ptr()
}

/// Runs `body`, and converts a panic to `Status::Internal`.
#[inline(always)]
pub(crate) fn catch_panic<T, E: From<Status>>(body: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    // The engine's state is consistent after each atomic step, so a handle is usable after a panic.
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Status::Internal.into()))
}

/// Runs the body of an export, so that no panic crosses into C.
#[inline(always)]
pub(crate) fn catch_status(body: impl FnOnce() -> Result<(), Status>) -> Status {
    catch_panic(body).err().unwrap_or(Status::Ok)
}

/// Runs the `body` of an export, catches panics, and writes the result to `out`, or `T::default()`
/// on an error. If `out` is NULL, `body` does not run.
#[inline(always)]
pub(crate) fn write_result<T: Default>(
    out: OutParam<'_, T>,
    body: impl FnOnce() -> Result<T, Status>,
) -> Status {
    let Some(out) = out else { return Status::Null };
    // Each arm writes `out` separately, because merging the result with the default would copy it
    // through the stack.
    match catch_panic(|| body().map(|result| _ = out.write(result))) {
        Ok(()) => Status::Ok,
        Err(status) => {
            out.write(T::default());
            status
        }
    }
}

/// Runs the `body` of an export, catches panics, and writes the error message to `error` unless
/// that is NULL.
pub(crate) fn report_error(
    error: OutParam<'_, limitry_error>,
    body: impl FnOnce() -> Result<(), Failure>,
) -> Status {
    let Failure(status, text) = catch_panic(body)
        .err()
        .unwrap_or(Failure(Status::Ok, String::new()));
    if let Some(error) = error {
        error.write(limitry_error::new(&text));
    }
    status
}

/// Runs the `body` of a constructor, catches panics, and stores the boxed result in `out`. On a
/// failure, `out` is NULL and `error` has the message.
pub(crate) fn create_handle<T>(
    out: OutParam<'_, *mut T>,
    error: OutParam<'_, limitry_error>,
    body: impl FnOnce() -> Result<T, Failure>,
) -> Status {
    report_error(error, || {
        let out = out.ok_or(Status::Null)?.write(std::ptr::null_mut());
        *out = Box::into_raw(Box::new(body()?));
        Ok(())
    })
}

/// Drops `handle`, and catches panics.
pub(crate) fn destroy_handle<T>(handle: Option<Box<T>>) {
    catch_status(|| {
        drop(handle);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_in_constructor_returns_internal_status_and_null() {
        let mut handle = MaybeUninit::new(std::ptr::dangling_mut::<u8>());
        assert_eq!(
            create_handle(Some(&mut handle), None, || panic!("injected panic")),
            Status::Internal
        );
        // SAFETY: `handle` was created initialised.
        assert!(unsafe { handle.assume_init() }.is_null());
    }
}
