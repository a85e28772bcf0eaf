//! A standalone circuit breaker.

use std::mem::MaybeUninit;

use limitry::{Breaker, BreakerSettings, Outcome};

use super::outcome::{limitry_breaker_state, limitry_listener};
use super::permit::{PermitInner, limitry_permit};
use super::settings::limitry_breaker_settings;
use crate::clock::limitry_clock;
use crate::status::{
    OutParam, Status, create_handle, destroy_handle, limitry_error, limitry_status, report_error,
    write_result,
};

/// A circuit breaker with no bulkhead and no timeout.
pub struct limitry_breaker(Breaker);

/// Creates a circuit breaker. `settings` may be NULL for the defaults, and `clock` for the system
/// clock. `listener` and `error` may be NULL. The listener is copied, and receives only state
/// changes.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_breaker_new(
    settings: Option<&limitry_breaker_settings>,
    clock: Option<&limitry_clock>,
    listener: Option<&limitry_listener>,
    breaker: Option<&mut MaybeUninit<*mut limitry_breaker>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    let listener = listener.and_then(limitry_listener::create_callback);
    create_handle(breaker, error, || {
        let settings = settings.map_or(
            Ok(BreakerSettings::default()),
            limitry_breaker_settings::read,
        )?;
        let breaker = clock.map_or_else(
            || Breaker::new(settings),
            |clock| Breaker::with_clock(settings, &clock.0),
        )?;
        Ok(limitry_breaker(match listener {
            Some(listener) => breaker.with_listener(listener),
            None => breaker,
        }))
    })
}

/// Frees a breaker, which may be NULL. Each of its permits must have been passed to
/// `limitry_leave`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_breaker_free(breaker: Option<Box<limitry_breaker>>) {
    destroy_handle(breaker);
}

/// Acquires a `permit` for one call. The permit is not admitted if `breaker` is open.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_breaker_enter(
    breaker: Option<&limitry_breaker>,
    mut permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    if let (Some(breaker), Some(permit)) = (breaker, &mut permit)
        && try_enter_fast(breaker, permit)
    {
        return Status::Ok;
    }
    enter_slow_path(breaker, permit)
}

#[inline(never)]
fn enter_slow_path(
    breaker: Option<&limitry_breaker>,
    permit: OutParam<'_, limitry_permit>,
) -> Status {
    write_result(permit, || {
        let inner = breaker
            .ok_or(Status::Null)?
            .0
            .enter()
            .map(PermitInner::Breaker);
        Ok(limitry_permit::new(inner.ok_or(Outcome::ShortCircuited)))
    })
}

/// The fast path of `limitry_breaker_enter`. Writes `permit` and returns true on an admission, and
/// otherwise has no effect.
#[inline(always)]
pub(crate) extern "C" fn try_enter_fast(
    breaker: &limitry_breaker,
    permit: &mut MaybeUninit<limitry_permit>,
) -> bool {
    match breaker.0.try_enter_fast() {
        Some(acquired) => {
            permit.write(limitry_permit::new(Ok(PermitInner::Breaker(acquired))));
            true
        }
        None => false,
    }
}

/// Stores the current state of `breaker` in `state`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_breaker_get_state(
    breaker: Option<&limitry_breaker>,
    state: Option<&mut MaybeUninit<limitry_breaker_state>>,
) -> limitry_status {
    write_result(state, || Ok(breaker.ok_or(Status::Null)?.0.state().into()))
}

/// Stores the current settings of `breaker` in `settings`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_breaker_get_settings(
    breaker: Option<&limitry_breaker>,
    settings: Option<&mut MaybeUninit<limitry_breaker_settings>>,
) -> limitry_status {
    write_result(settings, || {
        Ok(breaker.ok_or(Status::Null)?.0.settings().into())
    })
}

/// Replaces the settings, concurrently with other calls. On an error, nothing changes. `error` may
/// be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_breaker_set_settings(
    breaker: Option<&limitry_breaker>,
    settings: Option<&limitry_breaker_settings>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    report_error(error, || {
        Ok(breaker
            .ok_or(Status::Null)?
            .0
            .set_settings(settings.ok_or(Status::Null)?.read()?)?)
    })
}
