//! The manual clock.

use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::ManualClock;

use crate::status::{
    Status, catch_status, create_handle, destroy_handle, limitry_status, write_result,
};

/// A manual clock for tests and replays. The time starts at the Unix epoch, changes only through
/// `limitry_clock_set` and `limitry_clock_advance`, and never decreases.
pub struct limitry_clock(pub(crate) ManualClock);

/// Creates a manual clock at the Unix epoch, and stores its handle in `clock`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_clock_new(
    clock: Option<&mut MaybeUninit<*mut limitry_clock>>,
) -> limitry_status {
    create_handle(clock, None, || Ok(limitry_clock(ManualClock::new())))
}

/// Creates a clock that follows the system clock until it is first set or advanced, and is manual
/// from then on.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_clock_new_running(
    clock: Option<&mut MaybeUninit<*mut limitry_clock>>,
) -> limitry_status {
    create_handle(clock, None, || Ok(limitry_clock(ManualClock::running())))
}

/// Frees `clock`, which may be NULL. Limiters that use it hold their own reference.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_clock_free(clock: Option<Box<limitry_clock>>) {
    destroy_handle(clock);
}

/// Stores the current time of `clock` in `unix_ns`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_clock_now(
    clock: Option<&limitry_clock>,
    unix_ns: Option<&mut MaybeUninit<u64>>,
) -> limitry_status {
    write_result(unix_ns, || {
        Ok(clock.ok_or(Status::Null)?.0.now().as_nanos() as u64)
    })
}

/// Sets `clock` to `unix_ns`, unless its time is already later.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_clock_set(clock: Option<&limitry_clock>, unix_ns: u64) -> limitry_status {
    catch_status(|| {
        clock
            .map(|clock| clock.0.set(Duration::from_nanos(unix_ns)))
            .ok_or(Status::Null)
    })
}

/// Advances `clock` by `ns` nanoseconds.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_clock_advance(clock: Option<&limitry_clock>, ns: u64) -> limitry_status {
    catch_status(|| {
        clock
            .map(|clock| clock.0.advance(Duration::from_nanos(ns)))
            .ok_or(Status::Null)
    })
}
