//! Lets a handler settle the estimates that the layers have charged its request.

use std::fmt;
use std::sync::{Arc, Mutex};

use http::Extensions;

use super::consumption::Consumption;
use super::outer_layers::OuterLayers;
use crate::sync::lock;
use crate::{Decision, Limit, Reservation, RuleUsage};

/// What the [`LimitLayer`](crate::LimitLayer)s around a handler have charged its request. Use it to
/// settle a limit at the request's actual cost. With the `axum` feature, it is an extractor.
///
/// Clones are one admission. It can be moved into a response body or a task, and settled after the
/// response has been sent. A limit that is never settled keeps its estimate.
#[derive(Clone, Default)]
pub struct RequestAdmission(Vec<Arc<Mutex<Consumption>>>);

impl RequestAdmission {
    /// Returns the admission in a request's `extensions`, which must not be a clone of them. Call
    /// it before the handler returns. A request that passed no layer has an empty admission.
    pub fn from_extensions(extensions: &Extensions) -> Self {
        let layers = extensions.get::<OuterLayers>();
        Self(
            layers
                .into_iter()
                .flat_map(OuterLayers::iter_consumptions)
                .collect(),
        )
    }

    /// Takes each open reservation on `limit`, with a handle under the rules that it was charged by.
    fn take_reservations(&self, limit: &Limit) -> Vec<(Limit, Reservation)> {
        let take =
            |consumption: &Arc<Mutex<Consumption>>| lock(consumption).take_reservations(limit);
        self.0.iter().flat_map(take).collect()
    }

    /// Settles the request's charge to `limit`, under whichever plan, rules and keys it was made, at
    /// its `actual` cost. This does not wait for Redis, and a second call does nothing. See
    /// [`Limit::settle`].
    pub fn settle(&self, limit: &Limit, actual: u64) {
        for (limit, reservation) in self.take_reservations(limit) {
            limit.settle(reservation, actual);
        }
    }

    /// Runs [`settle`](Self::settle), and returns the key's usage afterwards, as
    /// [`Limit::settle_with_usage`] does. If the request was charged to several keys of `limit`,
    /// that is the outermost layer's first.
    pub async fn settle_with_usage(
        &self,
        limit: &Limit,
        actual: u64,
    ) -> Result<Vec<RuleUsage>, Decision> {
        let mut reservations = self.take_reservations(limit).into_iter();
        let Some((first_limit, first_reservation)) = reservations.next() else {
            return Ok(Vec::new());
        };
        let mut query = first_limit.start_settlement(first_reservation, actual);
        for (limit, reservation) in reservations {
            limit.settle(reservation, actual);
        }
        let _ = query.finish_async().await;
        query.into_usage()
    }
}

impl fmt::Debug for RequestAdmission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestAdmission").finish_non_exhaustive()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for RequestAdmission {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(Self::from_extensions(&parts.extensions))
    }
}
