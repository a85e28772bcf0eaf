//! The tower layer for incoming requests, and its builder methods.

use std::fmt;
use std::sync::Arc;

use http::Response;
use http::request::Parts;
use tower_layer::Layer;

use super::extractor::Extractor;
use super::service::LimitService;
use super::settings::Settings;
use crate::{AsKey, Decision, Key, Limit, Rule};

/// Applies one or more [`Limit`]s to a service. Attach the layer to a router's routes, so that no
/// alternative spelling of a path bypasses it.
///
/// A denial is a 429 with `Retry-After` and an empty body, or for gRPC and Connect,
/// `RESOURCE_EXHAUSTED`. The response to every evaluated request has the
/// [`Headers`](crate::Headers). A request sleeps for a leaky bucket's delay. Its tokens are
/// refunded if it is dropped during that delay, or if an inner layer denies it. Under an
/// `in-flight` rule, a request holds its permit until the response body has ended.
///
/// Layers with the same limit, plan and key charge a request once, at the highest of their costs.
///
/// The key is the client address, unless a key function returns another. The peer address is read
/// from the request's extensions: a [`SocketAddr`](std::net::SocketAddr), or with their features,
/// the connection info of axum or tonic. A request with no key, or under a limit that the rules
/// file does not define, gets a 500, and the cause is logged.
pub struct LimitLayer<R = ()>(Arc<Settings<R>>);

impl LimitLayer {
    /// Creates a layer that applies `limit` to each client address.
    pub fn new(limit: Limit) -> Self {
        let extractors = vec![Extractor {
            limit,
            key: None,
            plan: None,
            rules: None,
            cost: None,
            skip: None,
        }];
        Self(Arc::new(Settings {
            extractors,
            is_unix_socket: false,
            refusal: Arc::new(()),
        }))
    }

    /// Creates a layer that applies `limit` to the part of each request that `key` returns. If
    /// `key` returns `None`, the key is the client address.
    pub fn keyed_by(
        limit: Limit,
        key: impl Fn(&Parts) -> Option<Key<'_>> + Send + Sync + 'static,
    ) -> Self {
        Self::with_key_visitor(limit, move |request, visit| {
            if let Some(key) = key(request) {
                visit(key);
            }
        })
    }

    /// Like [`keyed_by`](Self::keyed_by), for a `key` function that returns an owned value, such as
    /// a `String`.
    pub fn keyed_by_owned<K: AsKey>(
        limit: Limit,
        key: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Self::with_key_visitor(limit, move |request, visit| {
            if let Some(key) = key(request) {
                visit(key.as_key());
            }
        })
    }

    fn with_key_visitor(
        limit: Limit,
        key: impl Fn(&Parts, &mut dyn FnMut(Key<'_>)) + Send + Sync + 'static,
    ) -> Self {
        let key = Arc::new(key);
        Self::new(limit).with_each_extractor(|extractor| extractor.key = Some(key.clone()))
    }
}

impl<R> LimitLayer<R> {
    fn with_settings(self, update: impl FnOnce(&mut Settings<R>)) -> Self {
        let mut settings = self.0.with_refusal(self.0.refusal.clone());
        update(&mut settings);
        Self(Arc::new(settings))
    }

    fn with_each_extractor(self, update: impl Fn(&mut Extractor)) -> Self {
        self.with_settings(|settings| {
            for extractor in &mut settings.extractors {
                update(extractor);
            }
        })
    }

    /// Sets the function that selects each request's [plan](Limit::plan), typically from the result
    /// of authentication.
    #[must_use]
    pub fn with_plan(self, plan: impl Fn(&Parts) -> Option<&str> + Send + Sync + 'static) -> Self {
        let plan = Arc::new(plan);
        self.with_each_extractor(|extractor| extractor.plan = Some(plan.clone()))
    }

    /// Sets the function that returns each request's [custom rules](Limit::with_rules), typically
    /// from a customer's record that authentication has put in the request's extensions. If it
    /// returns `None`, the request's plan applies. Rules that cannot be used give a 500.
    #[must_use]
    pub fn with_rules(
        self,
        rules: impl Fn(&Parts) -> Option<&[Rule]> + Send + Sync + 'static,
    ) -> Self {
        let rules = Arc::new(rules);
        self.with_each_extractor(|extractor| extractor.rules = Some(rules.clone()))
    }

    /// Sets the function that returns each request's cost in tokens. The default cost is 1. A handler
    /// can correct an estimate through its [`RequestAdmission`](crate::RequestAdmission).
    #[must_use]
    pub fn with_cost(self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        let cost = Arc::new(cost);
        self.with_each_extractor(|extractor| extractor.cost = Some(cost.clone()))
    }

    /// Forwards the requests for which `skip` returns true, without evaluating or counting them.
    #[must_use]
    pub fn with_skip(self, skip: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        let skip = Arc::new(skip);
        self.with_each_extractor(|extractor| extractor.skip = Some(skip.clone()))
    }

    /// Adds the limits of `other`, with their own key, plan, cost and skip functions. A request
    /// consumes from all limits or from none, and a denial's [`refused_by`](Decision::refused_by)
    /// is the index of its limit. A setting made after this call applies to all limits.
    #[must_use]
    pub fn and(self, other: LimitLayer) -> Self {
        self.with_settings(|settings| {
            settings.extractors.extend_from_slice(&other.0.extractors);
            settings.is_unix_socket |= other.0.is_unix_socket;
        })
    }

    /// Sets the function that creates the response to a denied request. gRPC and Connect calls keep
    /// their protocol's error.
    pub fn with_refusal<B, F>(self, respond: F) -> LimitLayer<F>
    where
        F: Fn(&Parts, Decision) -> Response<B>,
    {
        LimitLayer(Arc::new(self.0.with_refusal(Arc::new(respond))))
    }

    /// Declares that a request with no peer address came over a Unix socket, so that `"unix"` in
    /// the rules file's `trusted_proxies` applies to it.
    #[must_use]
    pub fn on_unix_socket(self) -> Self {
        self.with_settings(|settings| settings.is_unix_socket = true)
    }
}

impl<S, R> Layer<S> for LimitLayer<R> {
    type Service = LimitService<S, R>;

    fn layer(&self, inner: S) -> LimitService<S, R> {
        LimitService {
            inner,
            settings: self.0.clone(),
        }
    }
}

impl<R> Clone for LimitLayer<R> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R> fmt::Debug for LimitLayer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
