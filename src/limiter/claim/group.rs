//! The reservations of several limits that have all admitted one request.

use std::any::Any;
use std::time::Duration;

use crate::limiter::query::Holdings;
use crate::limiter::reservation::{Backing, RemoteReservation};
use crate::{Decision, Headers, Reservation, ScopedQuery};

#[derive(Default)]
pub(super) struct ClaimGroup(pub(super) Vec<AdmittedClaim>);

pub(super) struct AdmittedClaim {
    /// The claim's index in its request.
    pub(super) index: usize,
    pub(super) holdings: Holdings<'static>,
    /// Empty unless the request's limits report their headers separately.
    pub(super) headers: Headers,
}

impl ClaimGroup {
    pub(super) fn push(&mut self, index: usize, holdings: Holdings<'static>) {
        let headers = Headers::default();
        self.0.push(AdmittedClaim {
            index,
            holdings,
            headers,
        });
    }

    /// Cancels every reservation, and releases the permits.
    pub(super) fn cancel(&mut self) {
        for mut claim in self.0.drain(..) {
            claim.holdings.cancel();
        }
    }
}

impl RemoteReservation for ClaimGroup {
    fn poll(&mut self) -> Option<Duration> {
        self.0
            .iter_mut()
            .filter_map(|claim| claim.holdings.poll())
            .min()
    }

    /// The limits' costs have no common unit to compare `actual` with, so only a cancellation
    /// (`actual == 0`) has an effect.
    fn settle(mut self: Box<Self>, actual: u64) {
        if actual == 0 {
            self.cancel();
        }
    }
}

impl ScopedQuery<'_> {
    fn get_claim_group(&mut self) -> Option<&mut ClaimGroup> {
        let Backing::Remote(remote) = &mut self.get_holdings()?.reservation.backing else {
            return None;
        };
        (&mut **remote as &mut dyn Any).downcast_mut()
    }

    /// For middleware: takes the reservation of the claim with that `index` from an admission of
    /// [`start_entering`](crate::start_entering), or that of an `Enter` on one limit.
    #[doc(hidden)]
    pub fn take_claim_reservation(&mut self, index: usize) -> Reservation {
        let Some(group) = self.get_claim_group() else {
            return self.reservation();
        };
        // A claim in Redis has a second entry for its permit, after that of its tokens.
        match group.0.iter_mut().find(|claim| claim.index == index) {
            Some(claim) => claim.holdings.take_reservation(),
            None => Reservation::empty(Decision::UNLIMITED),
        }
    }

    /// For middleware: returns the header values of the claim with that `index` in an admission of
    /// [`start_entering`](crate::start_entering). They are empty if all the limits have plain
    /// headers.
    #[doc(hidden)]
    pub fn get_claim_headers(&mut self, index: usize) -> Headers {
        self.get_claim_group()
            .and_then(|group| group.0.iter().find(|claim| claim.index == index))
            .map(|claim| claim.headers)
            .unwrap_or_default()
    }
}
