//! The tokens and permits that one layer has consumed for a request. An inner layer can replace
//! them, for a higher cost or a stricter plan.

use std::mem;
use std::sync::Mutex;

use super::charge::Charge;
use super::extractor::OwnedKey;
use crate::sync::lock;
use crate::{Decision, Headers, Limit, LimitPermit, Query, Reservation};

/// A charge with its limit and key, so that it can be repeated.
#[derive(Clone)]
pub(super) struct OwnedClaim {
    pub(super) charge: Charge,
    pub(super) limit: Limit,
    pub(super) key: OwnedKey,
}

#[derive(Default)]
pub(super) enum Consumption {
    #[default]
    Nothing,
    /// An admission by the fast path, under the layer's only limit.
    Immediate(Reservation, LimitPermit<'static>, Charge),
    /// An admission by the slow path, under the layer's only limit.
    Query(Query, Charge),
    /// An admission under several limits, or one that has replaced an earlier admission.
    Group(Query, Vec<OwnedClaim>),
}

impl OwnedClaim {
    /// Returns a claim on the same limit and key, for `charge`.
    pub(super) fn with_charge(&self, charge: Charge) -> Self {
        Self {
            limit: self.limit.with_plan_of(&charge.target),
            charge,
            key: self.key.clone(),
        }
    }
}

impl Consumption {
    /// Enters every claim in `owned_claims`, or none.
    pub(super) async fn enter_all(owned_claims: Vec<OwnedClaim>) -> (Decision, Headers, Self) {
        let claims: Vec<_> = owned_claims
            .iter()
            .map(|claim| claim.limit.claim(&claim.key, claim.charge.cost))
            .collect();
        let mut query = crate::start_entering(&claims);
        let mut decision = query.finish_async().await;
        if let Some(claim) = decision
            .refused_by()
            .and_then(|index| owned_claims.get(index))
        {
            decision = decision.with_index(claim.charge.index);
        }
        let headers = query.headers();
        let query = query.into_owned_group();
        let consumption = if decision.is_allowed() {
            Self::Group(query, owned_claims)
        } else {
            Self::Nothing
        };
        (decision, headers, consumption)
    }

    /// Takes the in-flight permit, and leaves the reservations.
    pub(super) fn take_permit(&mut self) -> Option<LimitPermit<'static>> {
        let permit = match self {
            Self::Nothing => return None,
            Self::Immediate(_, permit, _) => permit.get_permit(),
            Self::Query(query, _) | Self::Group(query, _) => &mut query.get_holdings()?.permit,
        };
        Some(LimitPermit::new(Decision::UNLIMITED, mem::take(permit)))
    }

    /// Takes each reservation on `limit`, with a handle under the rules that it was charged by.
    pub(super) fn take_reservations(&mut self, limit: &Limit) -> Vec<(Limit, Reservation)> {
        match self {
            Self::Immediate(reservation, _, charge) if limit.owns_target(&charge.target) => {
                let reservation =
                    mem::replace(reservation, Reservation::empty(Decision::UNLIMITED));
                vec![(limit.with_plan_of(&charge.target), reservation)]
            }
            Self::Query(query, charge) if limit.owns_target(&charge.target) => {
                vec![(limit.with_plan_of(&charge.target), query.reservation())]
            }
            Self::Group(query, claims) => (0..)
                .zip(claims)
                .filter(|(_, claim)| claim.limit.is_same_limit(limit))
                .map(|(index, claim)| (claim.limit.clone(), query.take_claim_reservation(index)))
                .collect(),
            _ => Vec::new(),
        }
    }

    pub(super) fn iter_charges(&self) -> impl Iterator<Item = &Charge> {
        let (single_charge, claims) = match self {
            Self::Nothing => (None, &[][..]),
            Self::Immediate(_, _, charge) | Self::Query(_, charge) => (Some(charge), &[][..]),
            Self::Group(_, claims) => (None, &claims[..]),
        };
        single_charge
            .into_iter()
            .chain(claims.iter().map(|claim| &claim.charge))
    }

    /// Returns the tokens and releases the permits. `limit` is a handle on the charged limit, and
    /// is unused for a group. With `is_replaced`, the request is not counted as cancelled.
    #[cold]
    pub(super) fn refund(self, limit: &Limit, is_replaced: bool) {
        match self {
            Self::Nothing => {}
            Self::Immediate(reservation, permit, charge) => {
                limit.cancel(reservation);
                drop(permit);
                limit.count_refund(&charge.target, is_replaced);
            }
            Self::Query(mut query, charge) => {
                query.cancel_admission();
                limit.count_refund(&charge.target, is_replaced);
            }
            Self::Group(mut query, claims) => {
                query.cancel_admission();
                for claim in claims {
                    claim.limit.count_refund(&claim.charge.target, is_replaced);
                }
            }
        }
    }

    /// Refunds `consumption` and enters again, with `new_claim` instead of the charge that has its
    /// index. After a denial, the old claims are entered again, since the outer layer's service may
    /// still handle the request itself.
    pub(super) async fn replace(
        consumption: &Mutex<Self>,
        new_claim: OwnedClaim,
    ) -> (Decision, Headers) {
        let old = mem::take(&mut *lock(consumption));
        let old_claims = match &old {
            Self::Nothing => Vec::new(),
            Self::Immediate(_, _, charge) | Self::Query(_, charge) => {
                vec![new_claim.with_charge(charge.clone())]
            }
            Self::Group(_, claims) => claims.clone(),
        };
        old.refund(&new_claim.limit, true);
        let mut new_claims = old_claims.clone();
        new_claims.retain(|claim| claim.charge.index != new_claim.charge.index);
        new_claims.push(new_claim);
        let (decision, headers, mut new) = Self::enter_all(new_claims).await;
        if !decision.is_allowed() {
            (_, _, new) = Self::enter_all(old_claims).await;
        }
        *lock(consumption) = new;
        (decision, headers)
    }
}
