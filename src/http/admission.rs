//! Evaluates a layer's limits for one request.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use http::Extensions;
use http::request::Parts;

use super::charge::Charge;
use super::consumption::{Consumption, OwnedClaim};
use super::named_headers::NamedHeaders;
use super::outer_layers::{Merge, OuterLayers};
use super::settings::Settings;
use crate::sync::lock;
use crate::{Decision, Headers, Key, Limit, LimitPermit, Query};

pub(super) type AdmissionFuture = Pin<Box<dyn Future<Output = Admission> + Send>>;

/// The decision of a layer's limits on a request, with the tokens and permits that the request
/// holds.
pub(super) struct Admission {
    pub(super) decision: Decision,
    pub(super) headers: Headers,
    pub(super) named_headers: NamedHeaders,
    /// `None` if nothing was consumed. Inner layers hold weak references to the value.
    consumption: Option<Arc<Mutex<Consumption>>>,
}

/// A claim, and its merge with an outer layer's charge, if there is one.
type NestedClaim = (OwnedClaim, Option<Merge>);

impl Admission {
    #[inline]
    fn new(decision: Decision, headers: Headers, consumption: Consumption) -> Self {
        let consumption = decision
            .is_allowed()
            .then(|| Arc::new(Mutex::new(consumption)));
        Self {
            decision,
            headers,
            named_headers: NamedHeaders::default(),
            consumption,
        }
    }

    /// Returns an admission that reports each of `claims` by its own header values.
    fn for_claims(
        decision: Decision,
        consumption: Consumption,
        claims: Vec<(OwnedClaim, Headers)>,
    ) -> Self {
        let (headers, named_headers) = NamedHeaders::split(claims);
        let mut admission = Self::new(decision, headers, consumption);
        admission.named_headers = named_headers;
        admission
    }

    #[inline]
    fn take_consumption(&mut self) -> Consumption {
        self.consumption
            .take()
            .map(|consumption| mem::take(&mut *lock(&consumption)))
            .unwrap_or_default()
    }

    /// Takes the in-flight permit of a request that has been served. Its consumption is then final,
    /// unless the handler has kept a [`RequestAdmission`](crate::RequestAdmission).
    #[inline]
    pub(super) fn take_permit(&mut self) -> Option<LimitPermit<'static>> {
        let consumption = self.consumption.take()?;
        lock(&consumption).take_permit()
    }

    /// Adds this admission's consumption to the request's `extensions`, where inner layers find it.
    #[inline]
    pub(super) fn record_charges(&self, extensions: &mut Extensions) {
        if let Some(consumption) = &self.consumption {
            extensions
                .get_or_insert_default::<OuterLayers>()
                .push(Arc::downgrade(consumption));
        }
    }

    fn without_consumption(decision: Decision) -> Self {
        Self {
            decision,
            headers: Headers::default(),
            named_headers: NamedHeaders::default(),
            consumption: None,
        }
    }

    /// Returns the admission of a ready `query` on one limit.
    fn from_query(query: Query, charge: Charge) -> Self {
        let decision = query
            .decision()
            .expect("the query is ready")
            .with_claim_index(charge.index);
        Self::new(decision, query.headers(), Consumption::Query(query, charge))
    }
}

/// A cancelled request releases its permit, even if a task still has its
/// [`RequestAdmission`](crate::RequestAdmission).
impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        drop(self.take_permit());
    }
}

impl<R> Settings<R> {
    /// Returns the admission of `request`, or as `Err`, a future for it. A request with no key gets
    /// [`Decision::UNKNOWN_LIMIT`].
    #[inline(always)]
    pub(super) fn evaluate_request(&self, request: &Parts) -> Result<Admission, AdmissionFuture> {
        let outer = request.extensions.get::<OuterLayers>();
        let result = match &*self.extractors {
            [extractor] if extractor.should_skip(request) => {
                return Ok(Admission::without_consumption(Decision::UNLIMITED));
            }
            [extractor] if extractor.is_simple() => {
                extractor.extract(request, self.is_unix_socket, |limit, key, cost| {
                    let charge = Charge {
                        index: 0,
                        target: limit.get_charge_target(key),
                        cost,
                    };
                    match outer.and_then(|outer| outer.find_merge(&charge, limit)) {
                        None => evaluate_limit(limit, key, charge),
                        Some(merge) => evaluate_nested_limit(limit, key, charge, merge),
                    }
                })
            }
            _ => self.evaluate_limits(request, outer),
        };
        result.unwrap_or_else(|| Ok(Admission::without_consumption(Decision::UNKNOWN_LIMIT)))
    }

    /// Evaluates `request` under any number of limits, inside the `outer` layers. Returns `None` if one
    /// of the limits has no key for it.
    fn evaluate_limits(
        &self,
        request: &Parts,
        outer: Option<&OuterLayers>,
    ) -> Option<Result<Admission, AdmissionFuture>> {
        let mut claims: Vec<OwnedClaim> = Vec::with_capacity(self.extractors.len());
        for (index, extractor) in self.extractors.iter().enumerate() {
            if extractor.should_skip(request) {
                continue;
            }
            let claim = extractor.extract(request, self.is_unix_socket, |limit, key, cost| {
                let charge = Charge {
                    index,
                    target: limit.get_charge_target(key),
                    cost,
                };
                OwnedClaim {
                    charge,
                    limit: limit.clone(),
                    key: key.into(),
                }
            })?;
            let merged = claims.iter_mut().find_map(|earlier| {
                Some((earlier.charge.merge(&claim.charge, &claim.limit)?, earlier))
            });
            match merged {
                Some((charge, earlier)) => *earlier = claim.with_charge(charge),
                None => claims.push(claim),
            }
        }
        let mut nested: Vec<NestedClaim> = Vec::with_capacity(claims.len());
        for claim in claims {
            // An outer charge merges with one claim only, since a second replacement would undo the
            // first.
            let is_unused = |merge: &Merge| {
                let mut earlier = nested.iter().filter_map(|(_, earlier)| earlier.as_ref());
                !earlier.any(|earlier| earlier.old == merge.old)
            };
            let merge = outer.and_then(|outer| outer.find_merge(&claim.charge, &claim.limit));
            let merge = merge.filter(is_unused);
            nested.push((claim, merge));
        }
        Some(Err(Box::pin(enter_all(nested))))
    }

    /// Returns the tokens and releases the permits of `admission`, after an inner layer's denial.
    #[cold]
    pub(super) fn refund_admission(&self, admission: &mut Admission) {
        admission
            .take_consumption()
            .refund(&self.extractors[0].limit, false);
    }
}

/// Replaces the outer charges that `claims` change, and then enters the claims that have no outer
/// charge, all or nothing.
async fn enter_all(claims: Vec<NestedClaim>) -> Admission {
    let mut own_claims = Vec::with_capacity(claims.len());
    let mut replaced_claims = Vec::new();
    for (claim, merge) in claims {
        let Some(Merge {
            consumption,
            old,
            new,
        }) = merge
        else {
            own_claims.push(claim);
            continue;
        };
        if new == old {
            continue;
        }
        let new_claim = claim.with_charge(new);
        let (decision, headers) = Consumption::replace(&consumption, new_claim.clone()).await;
        if !decision.is_allowed() {
            let decision = if decision.is_unknown_limit() {
                decision
            } else {
                decision.with_index(claim.charge.index)
            };
            return Admission::for_claims(
                decision,
                Consumption::Nothing,
                vec![(new_claim, headers)],
            );
        }
        replaced_claims.push((new_claim, headers));
    }
    let replaced_limits = replaced_claims.iter().map(|(claim, _)| claim);
    if own_claims
        .iter()
        .chain(replaced_limits)
        .all(|claim| claim.limit.has_plain_headers())
    {
        let (decision, mut headers, consumption) = Consumption::enter_all(own_claims).await;
        if decision.is_allowed() {
            let replaced_headers = replaced_claims.iter().map(|&(_, headers)| headers);
            headers = replaced_headers.fold(headers, select_tighter_headers);
        }
        return Admission::new(decision, headers, consumption);
    }

    let (decision, headers, mut consumption) = Consumption::enter_all(own_claims.clone()).await;
    let reported_claims = if let Consumption::Group(query, _) = &mut consumption {
        let own_claims = own_claims.into_iter().enumerate();
        own_claims
            .map(|(index, claim)| (claim, query.get_claim_headers(index)))
            .chain(replaced_claims)
            .collect()
    } else {
        own_claims.retain(|claim| decision.refused_by() == Some(claim.charge.index));
        own_claims
            .into_iter()
            .map(|claim| (claim, headers))
            .collect()
    };
    Admission::for_claims(decision, consumption, reported_claims)
}

/// Returns whichever of `first` and `second` has fewer remaining tokens. Headers without a limit
/// rank last.
fn select_tighter_headers(first: Headers, second: Headers) -> Headers {
    std::cmp::min_by_key(first, second, |headers| {
        headers.remaining().unwrap_or(u64::MAX)
    })
}

#[inline(always)]
fn evaluate_limit(
    limit: &Limit,
    key: Key<'_>,
    charge: Charge,
) -> Result<Admission, AdmissionFuture> {
    match limit.enter_or_start(key, charge.cost) {
        Ok((reservation, permit, headers)) => {
            let decision = reservation.decision().with_claim_index(0);
            Ok(Admission::new(
                decision,
                headers,
                Consumption::Immediate(reservation, permit, charge),
            ))
        }
        Err(query) => evaluate_query(query, charge),
    }
}

#[cold]
fn evaluate_nested_limit(
    limit: &Limit,
    key: Key<'_>,
    charge: Charge,
    merge: Merge,
) -> Result<Admission, AdmissionFuture> {
    if merge.new == merge.old {
        return Ok(Admission::without_consumption(Decision::UNLIMITED));
    }
    let claim = OwnedClaim {
        charge,
        limit: limit.clone(),
        key: key.into(),
    };
    Err(Box::pin(enter_all(vec![(claim, Some(merge))])))
}

fn evaluate_query(mut query: Query, charge: Charge) -> Result<Admission, AdmissionFuture> {
    if query.decision().is_some() {
        return Ok(Admission::from_query(query, charge));
    }
    Err(Box::pin(async move {
        let _ = query.finish_async().await;
        Admission::from_query(query, charge)
    }))
}
