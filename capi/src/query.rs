//! Asynchronous operations, and the functions that poll them.

use std::mem::MaybeUninit;
use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Waker;
use std::time::Duration;

use limitry::{Claim, Decision, Key, OutgoingCall, ScopedQuery};

use crate::bell::limitry_bell;
use crate::bound_reservation::BoundReservation;
use crate::claim::{LIMITRY_MAX_CLAIMS, convert_claims, limitry_claim, limitry_kind};
use crate::decision::limitry_decision;
use crate::key::borrow_slice;
use crate::shedder_wait::ShedderWait;
use crate::status::{OutParam, Status, catch_status, destroy_handle, limitry_status, write_result};

/// An asynchronous operation. The Redis commands of a query from `limitry_start` are not sent until
/// it is polled or finished. Only one thread may use a query at a time.
pub struct limitry_query(pub(crate) QueryState);

/// cbindgen:ignore
#[repr(u64)]
pub(crate) enum QueryState {
    /// The variant with discriminant zero, which a reservation has after it has ended.
    #[expect(dead_code)]
    Empty,
    /// A reservation, stored in the `opaque` field of a `limitry_reservation`.
    Reservation(BoundReservation),
    /// The query is dropped before the claims that it borrows. The query is boxed so that this enum
    /// fits in a `limitry_reservation`.
    Query(
        Box<ScopedQuery<'static>>,
        #[expect(dead_code)] Option<ClaimStorageOwner>,
    ),
    Outgoing(Box<OutgoingCall>),
    Shedder(Box<ShedderWait>),
}

/// How often a query that has no bell is polled while it waits for a permit.
const POLL_INTERVAL_WITHOUT_BELL: Duration = Duration::from_millis(10);

/// Copies of the caller's claims and keys, which a query borrows.
struct ClaimStorage {
    c_claims: Vec<limitry_claim>,
    key_bytes: Vec<Vec<u8>>,
    keys: [MaybeUninit<Key<'static>>; LIMITRY_MAX_CLAIMS],
    rust_claims: [MaybeUninit<Claim<'static>>; LIMITRY_MAX_CLAIMS],
}

/// The owner of a heap-allocated `ClaimStorage`. This is a raw pointer because a `Box` must not be
/// moved while its contents are borrowed.
pub(crate) struct ClaimStorageOwner(*mut ClaimStorage);

impl Drop for ClaimStorageOwner {
    fn drop(&mut self) {
        // SAFETY: the pointer is from `Box::into_raw`, and the query that borrowed it has been
        // dropped.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Returns the decision of `query` if it is final and `must_retain` is false, or if the limit is
/// unknown. Otherwise stores in `out` the handle that `wrap` makes of `query`, and returns a
/// denial.
#[inline(always)]
pub(crate) fn return_decision_or_query(
    query: ScopedQuery<'static>,
    must_retain: bool,
    wrap: impl FnOnce(Box<ScopedQuery<'static>>) -> QueryState,
    out: &mut *mut limitry_query,
) -> Result<limitry_decision, Status> {
    match query.decision() {
        Some(decision) if !must_retain || decision.is_unknown_limit() => {
            limitry_decision::from_finished_query(decision, &query)
        }
        _ => {
            *out = Box::into_raw(Box::new(limitry_query(wrap(Box::new(query)))));
            Ok(limitry_decision::default())
        }
    }
}

/// Starts `limitry_check_all` without blocking, and sends its Redis commands. `query` and
/// `decision` are set as by `limitry_start`. The claims and their keys are copied, but their limits
/// must outlive the query. Freeing an unfinished query cancels it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_start_all(
    claims: *const limitry_claim,
    count: usize,
    query: Option<&mut MaybeUninit<*mut limitry_query>>,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    // SAFETY: the C API contract in limitry.h.
    unsafe { start_claims(claims, count, query, decision, false) }
}

/// Like `limitry_start_all`, for LIMITRY_OPERATION_ENTER on named limits. An admission always
/// returns a query, which holds its permits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_start_entering(
    claims: *const limitry_claim,
    count: usize,
    query: Option<&mut MaybeUninit<*mut limitry_query>>,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    // SAFETY: the C API contract in limitry.h.
    unsafe { start_claims(claims, count, query, decision, true) }
}

/// Implements `limitry_start_entering` if `is_entering` is set, and otherwise `limitry_start_all`.
///
/// # Safety
/// The C API contract in limitry.h.
unsafe fn start_claims(
    claims: *const limitry_claim,
    count: usize,
    query: OutParam<'_, *mut limitry_query>,
    decision: OutParam<'_, limitry_decision>,
    is_entering: bool,
) -> Status {
    let out = query.map(|out| out.write(std::ptr::null_mut()));
    // SAFETY: the caller meets the `# Safety` conditions. The claims that the query borrows are on
    // the heap, and are stored with the query.
    write_result(decision, || unsafe {
        let out = out.ok_or(Status::Null)?;
        let claims = borrow_slice(claims, count as u64)?;
        let storage = ClaimStorageOwner(Box::into_raw(Box::new(ClaimStorage {
            c_claims: Vec::new(),
            key_bytes: Vec::new(),
            keys: [const { MaybeUninit::uninit() }; _],
            rust_claims: [const { MaybeUninit::uninit() }; _],
        })));
        let ClaimStorage {
            c_claims,
            key_bytes,
            keys,
            rust_claims,
        } = &mut *storage.0;
        for claim in claims.iter().take(LIMITRY_MAX_CLAIMS + 1) {
            if is_entering && claim.kind != limitry_kind::Limit as u32 {
                return Err(Status::BadArgument);
            }
            let mut copy = *claim;
            if let Key::Bytes(_) | Key::Address(_) = claim.get_target()?.1 {
                copy.key.data = key_bytes
                    .push_mut(borrow_slice(claim.key.data.cast(), claim.key.len)?.to_vec())
                    .as_ptr()
                    .cast();
            }
            c_claims.push(copy);
        }
        let claims = convert_claims(c_claims, keys, rust_claims)?;
        let query = if is_entering {
            limitry::start_entering(claims)
        } else {
            limitry::start_all(claims)
        };
        let must_retain = query.has_holdings();
        // A finished query is dropped inside `return_decision_or_query`, before `storage`.
        let mut storage = Some(storage);
        return_decision_or_query(
            query,
            must_retain,
            |query| QueryState::Query(query, storage.take()),
            out,
        )
    })
}

/// Advances `query` without blocking. If `*sleep_ns` is 0, `decision` is final. Otherwise poll
/// again after that time, or earlier when `limitry_bell_take` returns `tag`, which may be any
/// number. That timer enforces the query's deadline. Only a Redis response or the release of a
/// permit signals `bell`. If `bell` is NULL, a query that waits for a permit must be polled every
/// 10 ms.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_poll(
    query: Option<&mut limitry_query>,
    bell: Option<&limitry_bell>,
    tag: u64,
    sleep_ns: Option<&mut MaybeUninit<u64>>,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    limitry_query_step(query, bell, tag, false, sleep_ns, decision)
}

/// Like `limitry_query_poll`, but if `may_block` is set, waits up to 1 ms for the response of a
/// low-latency Redis that has no other request from this store. This saves an uncontended caller
/// two context switches.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_step(
    query: Option<&mut limitry_query>,
    bell: Option<&limitry_bell>,
    tag: u64,
    may_block: bool,
    sleep_ns: Option<&mut MaybeUninit<u64>>,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    let sleep_ns = sleep_ns.map(|out| out.write(0));
    write_result(decision, || {
        let (query, sleep_ns) = query.zip(sleep_ns).ok_or(Status::Null)?;
        let waker = bell.map(|bell| bell.create_waker(tag));
        let waker = waker.as_ref().unwrap_or(Waker::noop());
        let max_sleep = if bell.is_some() {
            Duration::MAX
        } else {
            POLL_INTERVAL_WITHOUT_BELL
        };
        let convert_progress = |progress: ControlFlow<Decision, Duration>| match progress {
            Break(decision) => Ok::<_, Status>((None, limitry_decision::from_decision(decision)?)),
            Continue(duration) => Ok((Some(duration.min(max_sleep)), limitry_decision::default())),
        };
        let (sleep_duration, decision) = match &mut query.0 {
            QueryState::Empty => return Err(Status::Null),
            QueryState::Reservation(bound) => bound.poll(),
            QueryState::Query(query, _) => match query.step(waker, may_block) {
                Break(decision) => (
                    None,
                    limitry_decision::from_finished_query(decision, query)?,
                ),
                Continue(sleep_duration) if query.needs_waker() => (
                    Some(sleep_duration.min(max_sleep)),
                    limitry_decision::default(),
                ),
                Continue(sleep_duration) => (Some(sleep_duration), limitry_decision::default()),
            },
            QueryState::Outgoing(call) => convert_progress(call.poll(waker))?,
            QueryState::Shedder(wait) => convert_progress(wait.poll(waker))?,
        };
        *sleep_ns = sleep_duration.map_or(0, |sleep_duration| {
            (sleep_duration.as_nanos() as u64).max(1)
        });
        Ok(decision)
    })
}

impl limitry_query {
    /// Returns the `ScopedQuery` in `query`, or `Status::Null` if `query` is NULL or another
    /// variant.
    pub(crate) fn get_scoped_query(
        query: Option<&mut Self>,
    ) -> Result<&mut ScopedQuery<'static>, Status> {
        if let Some(Self(QueryState::Query(query, _))) = query {
            Ok(query)
        } else {
            Err(Status::Null)
        }
    }
}

/// Blocks until `query` has a final decision, and stores it in `decision`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_finish(
    query: Option<&mut limitry_query>,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    write_result(decision, || match query {
        Some(limitry_query(QueryState::Outgoing(call))) => {
            limitry_decision::from_decision(call.finish())
        }
        Some(limitry_query(QueryState::Shedder(wait))) => {
            limitry_decision::from_decision(wait.finish())
        }
        query => limitry_decision::finish_query(limitry_query::get_scoped_query(query)?),
    })
}

/// Refunds the tokens that an outgoing call, or a query for LIMITRY_OPERATION_ENTER, has consumed
/// from shared or named limits. Use it for a request that will not be served. `query` must still be
/// freed.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_give_back(query: Option<&mut limitry_query>) -> limitry_status {
    catch_status(|| {
        match query {
            Some(limitry_query(QueryState::Outgoing(call))) => call.cancel_admission(),
            query => limitry_query::get_scoped_query(query)?.cancel_admission(),
        }
        Ok(())
    })
}

/// Frees `query`, which may be NULL. If it is waiting for reserved tokens, the reservation is
/// cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_free(query: Option<Box<limitry_query>>) {
    destroy_handle(query);
}
