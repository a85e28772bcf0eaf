//! A standalone bulkhead.

use std::mem::MaybeUninit;

use limitry::{Bulkhead, Outcome};

use super::permit::{PermitInner, limitry_permit};
use crate::status::{
    Status, catch_status, create_handle, destroy_handle, limitry_status, write_result,
};

/// A semaphore that refuses instead of waiting, and can be resized while in use.
pub struct limitry_bulkhead(Bulkhead);

/// Creates a bulkhead with `size` permits.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bulkhead_new(
    size: u32,
    bulkhead: Option<&mut MaybeUninit<*mut limitry_bulkhead>>,
) -> limitry_status {
    create_handle(bulkhead, None, || Ok(limitry_bulkhead(Bulkhead::new(size))))
}

/// Frees a bulkhead, which may be NULL. Each of its permits must have been passed to
/// `limitry_leave`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bulkhead_free(bulkhead: Option<Box<limitry_bulkhead>>) {
    destroy_handle(bulkhead);
}

/// Acquires a `permit` without blocking. The permit is not admitted if `bulkhead` is at capacity.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bulkhead_enter(
    bulkhead: Option<&limitry_bulkhead>,
    permit: Option<&mut MaybeUninit<limitry_permit>>,
) -> limitry_status {
    write_result(permit, || {
        let inner = bulkhead
            .ok_or(Status::Null)?
            .0
            .enter()
            .map(PermitInner::Bulkhead);
        Ok(limitry_permit::new(inner.ok_or(Outcome::Rejected)))
    })
}

/// Sets the number of permits to `size`. After a reduction, no call is admitted until fewer than
/// `size` are in flight.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bulkhead_resize(
    bulkhead: Option<&limitry_bulkhead>,
    size: u32,
) -> limitry_status {
    catch_status(|| {
        bulkhead
            .map(|bulkhead| bulkhead.0.resize(size))
            .ok_or(Status::Null)
    })
}

/// Stores the number of permits in use in `count`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bulkhead_in_flight(
    bulkhead: Option<&limitry_bulkhead>,
    count: Option<&mut MaybeUninit<u32>>,
) -> limitry_status {
    write_result(count, || Ok(bulkhead.ok_or(Status::Null)?.0.in_flight()))
}
