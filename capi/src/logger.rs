//! Forwards the library's log messages to a C callback.

use std::ffi::{CString, c_char, c_void};
use std::sync::{PoisonError, RwLock};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::guard::Context;
use crate::status::{catch_status, limitry_status};

/// The severity of a log message.
#[repr(u32)]
pub enum limitry_level {
    /// A recovery, or a requested change.
    Info = 0,
    /// A failure that is expected to recover automatically.
    Warning = 1,
    /// A failure that persists until the configuration is changed.
    Error = 2,
}

type Callback = unsafe extern "C" fn(*mut c_void, limitry_level, *const c_char);

struct Logger(RwLock<Option<(Callback, Context)>>);

static LOGGER: Logger = Logger(RwLock::new(None));

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("limitry")
    }

    fn log(&self, record: &Record<'_>) {
        let level = match record.level() {
            Level::Error => limitry_level::Error,
            Level::Warn => limitry_level::Warning,
            _ => limitry_level::Info,
        };
        if self.enabled(record.metadata())
            && let Some((callback, context)) =
                &*self.0.read().unwrap_or_else(PoisonError::into_inner)
            && let Ok(message) = CString::new(record.args().to_string())
        {
            // SAFETY: the C API contract in limitry.h.
            unsafe { callback(context.pointer, level, message.as_ptr()) };
        }
    }

    fn flush(&self) {}
}

/// Sets the callback for the process's log messages, such as a lost connection to Redis. By
/// default, or if `log` is NULL, messages are discarded. A message is one line of NUL-terminated
/// UTF-8, valid until `log` returns. `log` runs on any thread, possibly concurrently, and must
/// return quickly and call no limitry function. When this function returns, the previous callback
/// is no longer running.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_set_logger(
    log: Option<
        unsafe extern "C" fn(context: *mut c_void, level: limitry_level, message: *const c_char),
    >,
    context: *mut c_void,
) -> limitry_status {
    catch_status(|| {
        // This copy of the `log` crate is private to the library, so only an earlier call can have
        // set it.
        let _ = log::set_logger(&LOGGER);
        log::set_max_level(LevelFilter::Info);
        if let Some(callback) = log {
            // The library's threads may log after the plugin that has the callback is closed.
            limitry::prevent_unloading(callback as *const c_void);
        }
        *LOGGER.0.write().unwrap_or_else(PoisonError::into_inner) = log.zip(Some(Context {
            pointer: context,
            release: None,
        }));
        Ok(())
    })
}
