//! Reservations, stored in memory that the caller owns.

use std::mem::MaybeUninit;
use std::time::Duration;

use limitry::{Operation, Reservation};

use crate::bound_reservation::BoundReservation;
use crate::claim::{Target, call_method, limitry_claim};
use crate::decision::limitry_decision;
use crate::operation::start_query;
use crate::query::{QueryState, limitry_query};
use crate::status::{OutParam, Status, catch_panic, catch_status, limitry_status};

/// A reservation of tokens, or the denial of one. The struct may be moved, but not copied. Its
/// limit must be alive whenever it is used, and only one thread may use it at a time.
///
/// A reservation from a shared or a named limit must be ended, by `limitry_settle`,
/// `limitry_cancel` or `limitry_keep`, unless `limitry_reservation_owns_memory` returns false. Any
/// other may be discarded, which leaves its tokens consumed. Ending a reservation zeroes its
/// decision, and ending it again has no effect.
#[repr(C)]
pub struct limitry_reservation {
    /// Whether the tokens were reserved, and the delay from that moment until they may be used.
    pub decision: limitry_decision,
    /// Private to the library.
    pub opaque: [MaybeUninit<u64>; 32],
}

impl Default for limitry_reservation {
    fn default() -> Self {
        Self {
            decision: limitry_decision::default(),
            opaque: [MaybeUninit::new(0); _],
        }
    }
}

impl limitry_reservation {
    /// Writes `reservation` to `out`. The unused part of `opaque` is not written, since zeroing it
    /// would call `memset`.
    ///
    /// # Safety
    /// `out` is valid for writes.
    #[inline(always)]
    pub(crate) unsafe fn write(
        out: *mut Self,
        claim: &limitry_claim,
        decision: limitry_decision,
        reservation: Reservation,
    ) {
        // SAFETY: the caller meets the `# Safety` conditions, and `get_query_ptr` asserts that the
        // query fits in `opaque`.
        unsafe {
            (&raw mut (*out).decision).write(decision);
            let bound = BoundReservation {
                handle: claim.handle,
                kind: claim.kind,
                reservation,
            };
            (*out)
                .get_query_ptr()
                .write(limitry_query(QueryState::Reservation(bound)));
        }
    }

    /// Marks the reservation as ended, without dropping the contents of `opaque`.
    #[inline(always)]
    fn clear(&mut self) {
        self.decision = limitry_decision::default();
        // Zero is the discriminant of `QueryState::Empty`.
        self.opaque[0].write(0);
    }

    /// Settles the reservation at the `actual` cost on the fast path, if its limit is of type
    /// `kind`. Returns whether the reservation has ended.
    ///
    /// # Safety
    /// The C API contract in limitry.h for a reservation.
    #[inline(always)]
    pub(crate) unsafe fn try_settle(&mut self, kind: u32, actual: u64) -> Result<bool, Status> {
        // SAFETY: `write` initialised `opaque`, or its discriminant is zero.
        let QueryState::Reservation(bound) = (unsafe { &mut (*self.get_query_ptr()).0 }) else {
            return Ok(true);
        };
        if bound.kind != kind {
            return Ok(false);
        }
        let reservation = &mut bound.reservation;
        // SAFETY: the caller keeps the limit alive.
        let is_settled = match unsafe { Target::new(bound.handle, kind) }? {
            Target::Single(limit) => limit.try_settle(reservation, actual),
            Target::Keyed(limit) => limit.try_settle(reservation, actual),
            Target::Named(limit) => limit.try_settle(reservation, actual),
            Target::Shared(_) => false,
        };
        if is_settled {
            self.clear();
        }
        Ok(is_settled)
    }

    /// Returns a pointer to the query in `opaque`. That field is `MaybeUninit` because a copy of
    /// plain integers need not preserve padding or pointer provenance.
    #[inline(always)]
    fn get_query_ptr(&mut self) -> *mut limitry_query {
        const {
            assert!(
                size_of::<limitry_query>() <= size_of::<[u64; 32]>()
                    && align_of::<limitry_query>() <= align_of::<u64>()
            )
        };
        self.opaque.as_mut_ptr().cast()
    }
}

/// Clears `reservation`, and passes its contents, if any, to `consume`.
///
/// # Safety
/// The C API contract in limitry.h for a reservation.
unsafe fn end_reservation(
    reservation: Option<&mut limitry_reservation>,
    consume: impl FnOnce(BoundReservation),
) -> Status {
    catch_status(|| {
        let reservation = reservation.ok_or(Status::Null)?;
        // SAFETY: `limitry_reservation::write` initialised `opaque`, or its discriminant is zero.
        if let QueryState::Reservation(bound) = unsafe { &(*reservation.get_query_ptr()).0 } {
            // SAFETY: the value is moved out only once, since `clear` follows.
            let bound = unsafe { std::ptr::read(bound) };
            reservation.clear();
            consume(bound);
        } else {
            reservation.clear();
        }
        Ok(())
    })
}

/// Runs the `body` of an export, which returns a reservation for `claim`, or `None` if that is
/// pending, and catches panics. Without a reservation, `out` is zeroed. If `out` is NULL, `body`
/// does not run.
#[inline(always)]
fn create_reservation(
    claim: &limitry_claim,
    out: OutParam<'_, limitry_reservation>,
    body: impl FnOnce() -> Result<Option<Reservation>, Status>,
) -> Status {
    let Some(out) = out else { return Status::Null };
    let result = catch_panic(|| {
        let Some(reservation) = body()? else {
            return Ok(false);
        };
        let decision = limitry_decision::from_decision(reservation.decision())?;
        // SAFETY: `out` is a reference.
        unsafe { limitry_reservation::write(out.as_mut_ptr(), claim, decision, reservation) };
        Ok(true)
    });
    if result != Ok(true) {
        out.write(limitry_reservation::default());
    }
    result.err().unwrap_or(Status::Ok)
}

/// Reserves the tokens of `claim` at the earliest available time, if that is within `max_wait_ns`.
/// For a leaky bucket, `max_wait_ns` overrides the queue's length. A local sliding window or list
/// of rules cannot reserve future tokens: it admits immediately or denies, and `limitry_poll`
/// retries. A shared limit blocks for a round trip to Redis.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_reserve(
    claim: limitry_claim,
    max_wait_ns: u64,
    reservation: Option<&mut MaybeUninit<limitry_reservation>>,
) -> limitry_status {
    create_reservation(&claim, reservation, || {
        // SAFETY: the C API contract in limitry.h.
        let (target, key) = unsafe { claim.get_target() }?;
        Ok(Some(
            call_method!(target, key => .reserve(claim.tokens, Duration::from_nanos(max_wait_ns))),
        ))
    })
}

/// Starts `limitry_reserve` without blocking. If the result is available immediately, as it always
/// is without Redis, `query` is NULL and `reservation` is filled in. Otherwise poll `query`, pass
/// it to `limitry_query_take_reservation`, and free it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_start_reserve(
    claim: limitry_claim,
    max_wait_ns: u64,
    query: Option<&mut MaybeUninit<*mut limitry_query>>,
    reservation: Option<&mut MaybeUninit<limitry_reservation>>,
) -> limitry_status {
    let out = query.map(|out| out.write(std::ptr::null_mut()));
    create_reservation(&claim, reservation, || {
        let out = out.ok_or(Status::Null)?;
        // SAFETY: the C API contract in limitry.h, under which a handle that a query borrows
        // outlives it.
        let (target, key) = unsafe { claim.get_target() }?;
        let max_wait = Duration::from_nanos(max_wait_ns);
        let mut query = start_query(
            target,
            key,
            Operation::Reserve {
                cost: claim.tokens,
                max_wait,
            },
        );
        if query.decision().is_some() {
            return Ok(Some(query.reservation()));
        }
        *out = Box::into_raw(Box::new(limitry_query(QueryState::Query(
            Box::new(query),
            None,
        ))));
        Ok(None)
    })
}

/// Returns whether `reservation` must be ended to free its memory. Returns false for NULL, and for
/// any reservation that was made in this process or in a host file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_reservation_owns_memory(
    reservation: Option<&limitry_reservation>,
) -> bool {
    let Some(reservation) = reservation else {
        return false;
    };
    // SAFETY: the C API contract in limitry.h. `limitry_reservation::write` initialised `opaque`,
    // or its discriminant is zero.
    let query = unsafe { &*reservation.opaque.as_ptr().cast::<limitry_query>() };
    matches!(&query.0, QueryState::Reservation(bound) if bound.reservation.owns_memory())
}

/// Runs LIMITRY_OPERATION_ENTER on a named limit, if the request can be decided in this process
/// with no permit and no wait. `reservation` has the header values, and may be cancelled or
/// discarded. If the result is false, the call had no effect: use `limitry_start`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_enter_at_once(
    claim: Option<&limitry_claim>,
    reservation: Option<&mut MaybeUninit<limitry_reservation>>,
) -> bool {
    let Some((claim, out)) = claim.zip(reservation) else {
        return false;
    };
    // SAFETY: the C API contract in limitry.h.
    let result = catch_panic(|| unsafe {
        let (Target::Named(limit), key) = claim.get_target()? else {
            return Ok(false);
        };
        let Some((reservation, headers)) = limit.enter_at_once(key, claim.tokens) else {
            return Ok(false);
        };
        let decision = (reservation.decision(), headers).into();
        limitry_reservation::write(out.as_mut_ptr(), claim, decision, reservation);
        Ok(true)
    });
    result == Ok::<_, Status>(true)
}

/// Moves the reservation out of a `query` for LIMITRY_OPERATION_RESERVE whose decision is final.
/// `claim` must be on the query's limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_query_take_reservation(
    query: Option<&mut limitry_query>,
    claim: limitry_claim,
    reservation: Option<&mut MaybeUninit<limitry_reservation>>,
) -> limitry_status {
    create_reservation(&claim, reservation, || {
        // SAFETY: the C API contract in limitry.h.
        unsafe { Target::new(claim.handle, claim.kind) }?;
        Ok(Some(limitry_query::get_scoped_query(query)?.reservation()))
    })
}

/// Ends `reservation` at its `actual` cost. Unused tokens are refunded to the window or slice that
/// they were charged to, and any excess cost becomes debt. Does not wait for Redis.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_settle(
    reservation: Option<&mut limitry_reservation>,
    actual: u64,
) -> limitry_status {
    // SAFETY: the C API contract in limitry.h keeps the limit alive.
    unsafe {
        end_reservation(
            reservation,
            |bound| call_method!(bound.get_target(), .settle(bound.reservation, actual)),
        )
    }
}

/// Runs `limitry_settle` on a `reservation` from a shared or a named limit, and starts a query for
/// the usage of its key afterwards. Pass `*query` to `limitry_query_get_usage`, after polling it if
/// the thread must not block, and then free it. The usage has no rules for a reservation that was
/// denied, that no rule evaluated, or that has ended, or for one from another kind of limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_start_settlement(
    reservation: Option<&mut limitry_reservation>,
    actual: u64,
    query: Option<&mut MaybeUninit<*mut limitry_query>>,
) -> limitry_status {
    let Some(out) = query.map(|out| out.write(std::ptr::null_mut())) else {
        return Status::Null;
    };
    let mut query = limitry::Query::from_empty_usage();
    let settle = |bound: BoundReservation| match bound.get_target() {
        Target::Named(limit) => query = limit.start_settlement(bound.reservation, actual),
        Target::Shared(limit) => query = limit.start_settlement(bound.reservation, actual),
        target => call_method!(target, .settle(bound.reservation, actual)),
    };
    // SAFETY: the C API contract in limitry.h keeps the limit alive.
    let status = unsafe { end_reservation(reservation, settle) };
    if status == Status::Ok {
        *out = Box::into_raw(Box::new(limitry_query(QueryState::Query(
            Box::new(query),
            None,
        ))));
    }
    status
}

/// Moves the reservation of the claim with that `index` out of an admitted `query` from
/// `limitry_start_entering`, so that it can be settled by itself. For a query for
/// LIMITRY_OPERATION_ENTER, `index` is 0. `claim` must be on that claim's limit. The query keeps the
/// permits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_query_take_claim_reservation(
    query: Option<&mut limitry_query>,
    index: usize,
    claim: limitry_claim,
    reservation: Option<&mut MaybeUninit<limitry_reservation>>,
) -> limitry_status {
    create_reservation(&claim, reservation, || {
        // SAFETY: the C API contract in limitry.h.
        unsafe { Target::new(claim.handle, claim.kind) }?;
        Ok(Some(
            limitry_query::get_scoped_query(query)?.take_claim_reservation(index),
        ))
    })
}

/// Ends `reservation`, and leaves its tokens consumed. Its limit may already have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_keep(
    reservation: Option<&mut limitry_reservation>,
) -> limitry_status {
    // SAFETY: the C API contract in limitry.h.
    unsafe { end_reservation(reservation, drop) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::limitry_key;
    use crate::limiter::limitry_limiter;

    #[test]
    fn moved_reservation_can_be_settled_and_is_then_empty() {
        let limiter = limitry_limiter(limitry::Limiter::new("token-bucket 1/day".parse().unwrap()));
        let key = limitry_key {
            data: std::ptr::null(),
            len: 0,
            kind: 0,
        };
        let claim = limitry_claim {
            handle: (&raw const limiter).cast(),
            kind: 0,
            key,
            tokens: 1,
        };
        let mut out = MaybeUninit::uninit();
        // SAFETY: the limiter is alive, and the first reservation is not used again.
        unsafe {
            limitry_reserve(claim, 0, Some(&mut out));
            let opaque: [MaybeUninit<u64>; 32] = out.assume_init().opaque;
            let mut moved = limitry_reservation {
                opaque,
                ..Default::default()
            };
            assert!(!limiter.0.peek().is_allowed());
            for _ in 0..2 {
                assert!(matches!(limitry_settle(Some(&mut moved), 0), Status::Ok));
            }
            assert!(
                matches!((*moved.get_query_ptr()).0, QueryState::Empty)
                    && limiter.0.peek().is_allowed()
            );
        }
    }
}
