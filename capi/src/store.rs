//! The Redis deployment that shared limits are stored in.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::{Fallback, Store, StoreHealth, StoreSettings};

use crate::options::{borrow_utf8, require_zeros};
use crate::status::{
    Failure, Status, catch_status, create_handle, destroy_handle, limitry_error, limitry_status,
    write_result,
};

/// A Redis or Valkey deployment. Each store counts as one node, and has its own background threads.
/// A forked child reconnects automatically.
pub struct limitry_store(pub(crate) Store);

/// The admission policy while Redis is unavailable.
#[repr(u32)]
pub enum limitry_fallback {
    /// Each node admits its share of the rate, and of the last balance that it saw for the key.
    Local = 0,
    /// Admits every request.
    Allow = 1,
    /// Denies every request.
    Refuse = 2,
}

/// A store's settings. Start from all zeros, which are the defaults.
#[repr(C)]
pub struct limitry_store_settings {
    /// The NUL-terminated prefix of every Redis key. NULL selects "limitry".
    pub prefix: *const c_char,
    /// The timeout of a Redis request, from 1 ms to 1 minute. 0 selects 50 ms.
    pub deadline_ns: u64,
    /// A `limitry_fallback`.
    pub fallback: u32,
    /// The minimum node count that the fallback divides a limit by. The count observed through
    /// Redis is used if it is higher. With 0, a node that has never observed a count takes a tenth
    /// of the limit.
    pub nodes: u32,
    /// Must be zeros.
    pub reserved: [u64; 4],
}

/// A snapshot of a store's health.
#[repr(C)]
#[derive(Default)]
pub struct limitry_store_health {
    /// The error that makes, or recently made, the fallback decide some or all calls. The message
    /// is empty while Redis decides every call.
    pub problem: limitry_error,
    /// How many calls the fallback has decided.
    pub fallback_decisions: u64,
    /// The node count that the fallback would divide a limit by.
    pub nodes: u32,
    /// How many changes Redis has yet to confirm: settlements, releases, and the fallback's usage.
    pub unsynced_changes: u64,
    /// How many changes have been dropped because too many were waiting for Redis.
    pub dropped_changes: u64,
    /// Reserved. Always zeros.
    pub reserved: [u64; 2],
}

pub(crate) fn read_fallback(code: u32) -> Result<Fallback, Failure> {
    match code {
        _ if code == limitry_fallback::Local as u32 => Ok(Fallback::Local),
        _ if code == limitry_fallback::Allow as u32 => Ok(Fallback::Allow),
        _ if code == limitry_fallback::Refuse as u32 => Ok(Fallback::Refuse),
        _ => Err(Failure(
            Status::BadStore,
            format!("fallback is {code}, expected 0 (local), 1 (allow) or 2 (refuse)"),
        )),
    }
}

impl limitry_store_settings {
    /// # Safety
    /// `prefix` is NULL or NUL-terminated.
    unsafe fn read(&self) -> Result<StoreSettings, Failure> {
        require_zeros("limitry_store_settings", &self.reserved)?;
        let mut settings = StoreSettings::default();
        if !self.prefix.is_null() {
            // SAFETY: the caller meets the `# Safety` conditions.
            settings.prefix = unsafe { borrow_utf8(self.prefix, "prefix") }?.into();
        }
        if self.deadline_ns > 0 {
            settings.deadline = Duration::from_nanos(self.deadline_ns);
        }
        settings.nodes = self.nodes;
        settings.fallback = read_fallback(self.fallback)?;
        Ok(settings)
    }
}

/// Creates a store from a NUL-terminated URL, such as "redis://:password@host:6379". `settings` and
/// `error` may be NULL. The call makes one connection attempt of at most 2 s, and fails if the URL
/// or a setting is invalid or authentication is rejected. If Redis is unreachable, the store starts
/// on its fallback and keeps retrying.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_store_new(
    url: *const c_char,
    settings: Option<&limitry_store_settings>,
    store: Option<&mut MaybeUninit<*mut limitry_store>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    create_handle(store, error, || {
        // SAFETY: the C API contract in limitry.h.
        let url = unsafe { borrow_utf8(url, "url") }?;
        let settings = match settings {
            // SAFETY: the C API contract in limitry.h.
            Some(settings) => unsafe { settings.read() }?,
            None => StoreSettings::default(),
        };
        let store = Store::with_settings(url, settings);
        store
            .map(limitry_store)
            .map_err(|error| Failure(Status::BadStore, error.to_string()))
    })
}

/// Frees a store, which may be NULL. Limiters and queries that use it hold their own reference, and
/// the store flushes and disconnects when the last reference is dropped.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_store_free(store: Option<Box<limitry_store>>) {
    destroy_handle(store);
}

/// Blocks until Redis has every settlement, release and other change that this process has made so
/// far, including what the fallback has admitted. `is_flushed` is false if `timeout_ns` expires
/// first, and the changes then stay queued. The flush does not cover the changes that a full queue
/// has dropped, which `limitry_store_get_health` counts.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_store_flush(
    store: Option<&limitry_store>,
    timeout_ns: u64,
    is_flushed: Option<&mut MaybeUninit<bool>>,
) -> limitry_status {
    write_result(is_flushed, || {
        Ok(store
            .ok_or(Status::Null)?
            .0
            .flush(Duration::from_nanos(timeout_ns)))
    })
}

/// Flushes and disconnects now. The flush blocks while Redis confirms changes, or under a second if
/// it is down. Changes that Redis has not confirmed by then are lost, and their count is logged.
/// From then on, the fallback decides for the store's limiters.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_store_close(store: Option<&limitry_store>) -> limitry_status {
    catch_status(|| store.map(|store| store.0.close()).ok_or(Status::Null))
}

/// Stores in `health` the state of the connection to Redis and the node count.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_store_get_health(
    store: Option<&limitry_store>,
    health: Option<&mut MaybeUninit<limitry_store_health>>,
) -> limitry_status {
    write_result(health, || Ok(store.ok_or(Status::Null)?.0.health().into()))
}

impl From<StoreHealth> for limitry_store_health {
    fn from(health: StoreHealth) -> Self {
        Self {
            problem: limitry_error::new(&health.problem.unwrap_or_default()),
            fallback_decisions: health.fallback_decisions,
            nodes: health.nodes,
            unsynced_changes: health.unsynced_changes,
            dropped_changes: health.dropped_changes,
            reserved: [0; _],
        }
    }
}
