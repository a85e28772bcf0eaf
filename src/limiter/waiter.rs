//! Converts an admission to a query, which waits for any delay by polling its reservation between
//! sleeps.

use std::task::Waker;

use super::permit::Permit;
use super::query::{Holdings, PendingCall, Progress};
use super::reservation::Owner;
use crate::engine::Admission;
use crate::key::KeyHash;
use crate::{Headers, Operation, Reservation, ScopedQuery};

/// A reservation that is cancelled if it is dropped before the decision is final.
struct Waiter<'a> {
    /// `None` once the decision is final.
    holdings: Option<Holdings<'a>>,
    headers: Headers,
    keeps_holdings: bool,
}

impl<'a> PendingCall<'a> for Waiter<'a> {
    fn step(&mut self, _: &Waker, _: bool) -> Progress<'a> {
        if let Some(sleep_duration) = self.holdings.as_mut().and_then(Holdings::poll) {
            return Progress::Continue(sleep_duration);
        }
        let holdings = self
            .holdings
            .take()
            .expect("step was called after the query became ready");
        Progress::Break(to_ready_query(holdings, self.headers, self.keeps_holdings))
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some(holdings) = &mut self.holdings {
            holdings.cancel();
        }
    }
}

#[inline(always)]
fn to_ready_query(
    holdings: Holdings<'_>,
    headers: Headers,
    keeps_holdings: bool,
) -> ScopedQuery<'_> {
    let decision = holdings.reservation.decision;
    if keeps_holdings && decision.is_allowed() {
        ScopedQuery::from_holdings(holdings, headers)
    } else {
        ScopedQuery::with_headers(decision, headers)
    }
}

impl<'a> ScopedQuery<'a> {
    /// Returns a query that is ready once the reservation in `holdings` has its final decision.
    /// With `keeps_holdings`, an admitted query keeps `holdings`.
    #[inline(always)]
    pub(crate) fn from_reservation(
        holdings: Holdings<'a>,
        headers: Headers,
        keeps_holdings: bool,
    ) -> Self {
        if holdings.reservation.is_pending() {
            return Self::pending(Waiter {
                holdings: Some(holdings),
                headers,
                keeps_holdings,
            });
        }
        to_ready_query(holdings, headers, keeps_holdings)
    }

    /// Returns the query for the engine's `admission` of `operation` on `key`. `get_reservation`
    /// receives the maximum wait in nanoseconds.
    #[inline(always)]
    pub(crate) fn from_admission(
        admission: &Admission,
        operation: Operation,
        key: KeyHash,
        get_reservation: impl FnOnce(u64) -> Reservation,
        get_owner: impl Fn() -> Owner<'a>,
    ) -> Self {
        let Admission {
            decision, headers, ..
        } = *admission;
        let is_final = decision.wait == 0 || !(decision.is_allowed() || admission.should_retry);
        let max_wait_nanos = match operation {
            Operation::TakeUpTo(_) => {
                return Self::from_grant(
                    decision,
                    if decision.is_allowed() {
                        admission.undo.cost
                    } else {
                        0
                    },
                );
            }
            Operation::Reserve { max_wait, .. } => {
                return Self::from_holdings(
                    Holdings::new(get_reservation(crate::clock::to_nanos(max_wait))),
                    headers,
                );
            }
            Operation::Wait { max_wait, .. } if !is_final => crate::clock::to_nanos(max_wait),
            Operation::Admit(_) if !is_final => 0,
            Operation::Enter(_) if decision.is_allowed() => 0,
            _ => return Self::with_headers(decision, headers),
        };
        let permit = Permit::from_owner(admission.permit, key, &get_owner);
        let holdings = Holdings {
            reservation: get_reservation(max_wait_nanos),
            owner: Some(get_owner()),
            permit,
        };
        Self::from_reservation(holdings, headers, matches!(operation, Operation::Enter(_)))
    }
}
