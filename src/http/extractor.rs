//! Extracts one limit's plan, key and cost from a request.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Once};

use http::request::Parts;
use http::{Extensions, HeaderValue};

use crate::{AsKey, Key, Limit, Rule};

/// Calls its second argument with the request's key, if the request has one.
type KeyFunction = dyn Fn(&Parts, &mut dyn FnMut(Key<'_>)) + Send + Sync;
type PlanFunction = dyn Fn(&Parts) -> Option<&str> + Send + Sync;
type RulesFunction = dyn Fn(&Parts) -> Option<&[Rule]> + Send + Sync;
type RequestFunction<T> = Option<Arc<dyn Fn(&Parts) -> T + Send + Sync>>;

/// A limit, and the user's functions that read a request for it.
#[derive(Clone)]
pub(super) struct Extractor {
    pub(super) limit: Limit,
    pub(super) key: Option<Arc<KeyFunction>>,
    pub(super) plan: Option<Arc<PlanFunction>>,
    pub(super) rules: Option<Arc<RulesFunction>>,
    pub(super) cost: RequestFunction<u64>,
    pub(super) skip: RequestFunction<bool>,
}

impl Extractor {
    #[inline]
    pub(super) fn should_skip(&self, request: &Parts) -> bool {
        self.skip.as_ref().is_some_and(|skip| skip(request))
    }

    /// Returns whether a layer with only this limit needs neither its handle nor its key after the
    /// decision.
    #[inline]
    pub(super) fn is_simple(&self) -> bool {
        self.limit.has_plain_headers()
    }

    /// Returns the limit under custom `rules`, or logs why there is none.
    fn apply_rules(&self, rules: &[Rule]) -> Option<Limit> {
        static LOG_ONCE: Once = Once::new();
        let log_error = |error: &_| {
            LOG_ONCE.call_once(|| {
                log::error!("a request's rules cannot be used, and it gets a 500: {error}")
            });
        };
        self.limit.with_rules(rules).inspect_err(log_error).ok()
    }

    /// Calls `callback` with the limit under the plan of `request`, the key and the cost. Returns
    /// `None` if `request` has no key, or its rules cannot be used.
    #[inline(always)]
    pub(super) fn extract<T>(
        &self,
        request: &Parts,
        is_unix_socket: bool,
        callback: impl Fn(&Limit, Key<'_>, u64) -> T,
    ) -> Option<T> {
        let custom_limit;
        let limit = if let Some(rules) = self.rules.as_ref().and_then(|rules| rules(request)) {
            custom_limit = self.apply_rules(rules)?;
            &custom_limit
        } else {
            let plan = self.plan.as_ref().and_then(|plan| plan(request));
            plan.map_or(&self.limit, |plan| self.limit.plan(plan))
        };
        let cost = self.cost.as_ref().map_or(1, |cost| cost(request));
        if let Some(get_key) = &self.key {
            let mut result = None;
            get_key(request, &mut |key| {
                result = Some(callback(limit, key, cost))
            });
            if result.is_some() {
                return result;
            }
        }
        let peer = get_peer_address(&request.extensions);
        let get_header_values = |name: &str| {
            request
                .headers
                .get_all(name)
                .iter()
                .map(HeaderValue::as_bytes)
        };
        if (peer.is_some() || is_unix_socket)
            && let Some(client) = limit.find_client_address(peer, get_header_values)
        {
            return Some(callback(limit, client.as_key(), cost));
        }
        static LOG_ONCE: Once = Once::new();
        LOG_ONCE.call_once(|| {
            log::error!(
                "a request has no client address, and gets a 500: enable limitry's tonic or axum feature, and with \
                 axum, serve into_make_service_with_connect_info::<SocketAddr>(); for a Unix socket, see on_unix_socket"
            );
        });
        None
    }
}

/// Returns the connection's peer address from a request's `extensions`.
#[inline]
fn get_peer_address(extensions: &Extensions) -> Option<IpAddr> {
    #[cfg(feature = "axum")]
    {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        let connect_info = extensions.get().map(|ConnectInfo::<SocketAddr>(peer)| peer);
        if let Some(peer) =
            connect_info.or_else(|| extensions.get().map(|MockConnectInfo(peer)| peer))
        {
            return Some(peer.ip());
        }
    }
    #[cfg(feature = "tonic")]
    {
        use tonic::transport::server::{Connected, TcpConnectInfo};
        // With a TLS acceptor of the server's own, tonic stores only this. It exports the type only
        // beside a crypto provider.
        type TlsConnectInfo =
            <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;
        let get_tls_connection = || extensions.get().map(TlsConnectInfo::get_ref);
        if let Some(connection) = extensions
            .get::<TcpConnectInfo>()
            .or_else(get_tls_connection)
        {
            return connection.remote_addr.map(|peer| peer.ip());
        }
    }
    extensions.get().map(SocketAddr::ip)
}

/// A key that borrows nothing from its request.
#[derive(Clone)]
pub(super) enum OwnedKey {
    Bytes(Box<[u8]>),
    Other(Key<'static>),
}

impl From<Key<'_>> for OwnedKey {
    fn from(key: Key<'_>) -> Self {
        match key {
            Key::Bytes(bytes) => Self::Bytes(bytes.into()),
            Key::Integer(number) => Self::Other(Key::Integer(number)),
            Key::Address(address) => Self::Other(Key::Address(address)),
        }
    }
}

impl AsKey for OwnedKey {
    fn as_key(&self) -> Key<'_> {
        match self {
            Self::Bytes(bytes) => Key::Bytes(bytes),
            Self::Other(key) => *key,
        }
    }
}
