//! The tower layer that puts a service under a load shedder.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::body::LimitBody;
use super::denial::{DenialMarker, create_overload_response};
use crate::shedder::CallResult;
use crate::{Key, LoadShedder, PermitRequest, Priority};

type TenantFunction = dyn Fn(&Parts) -> Option<Key<'_>> + Send + Sync;
type RequestFunction<T> = dyn Fn(&Parts) -> T + Send + Sync;

/// Puts a service under a [`LoadShedder`]. A request that is shed gets a 503 with `Retry-After`, or
/// for gRPC and Connect, `UNAVAILABLE`.
///
/// A request holds its permit until its response's head is ready, so a stream does not keep one. A
/// 5xx status, an error, or a client that leaves counts as a failure, and a 4xx status is not
/// measured. A gRPC or Connect call waits no longer than its deadline allows.
///
/// Put this layer inside any [`LimitLayer`](crate::LimitLayer). A request then holds no permit during
/// a leaky bucket's delay, and its tokens are refunded if it is shed.
#[derive(Clone)]
pub struct ShedderLayer(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    shedder: LoadShedder,
    tenant: Option<Arc<TenantFunction>>,
    priority: Option<Arc<RequestFunction<Priority>>>,
    skip: Option<Arc<RequestFunction<bool>>>,
}

impl ShedderLayer {
    /// Creates a layer in which all requests are one tenant's, at the normal priority.
    pub fn new(shedder: LoadShedder) -> Self {
        Self(Arc::new(Settings {
            shedder,
            tenant: None,
            priority: None,
            skip: None,
        }))
    }

    /// Sets the function that returns each request's [tenant](PermitRequest::tenant).
    #[must_use]
    pub fn with_tenant(
        mut self,
        tenant: impl Fn(&Parts) -> Option<Key<'_>> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).tenant = Some(Arc::new(tenant));
        self
    }

    /// Sets the function that returns each request's priority.
    #[must_use]
    pub fn with_priority(
        mut self,
        priority: impl Fn(&Parts) -> Priority + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).priority = Some(Arc::new(priority));
        self
    }

    /// Forwards the requests for which `skip` returns true, without a permit.
    #[must_use]
    pub fn with_skip(mut self, skip: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).skip = Some(Arc::new(skip));
        self
    }
}

impl<S> Layer<S> for ShedderLayer {
    type Service = ShedderService<S>;

    fn layer(&self, inner: S) -> ShedderService<S> {
        ShedderService {
            inner,
            layer: self.clone(),
        }
    }
}

impl fmt::Debug for ShedderLayer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("ShedderLayer")
            .field(&self.0.shedder)
            .finish()
    }
}

/// A service under a [`ShedderLayer`].
#[derive(Clone, Debug)]
pub struct ShedderService<S> {
    inner: S,
    layer: ShedderLayer,
}

/// A request extension with the shedders whose permit the request already holds. A second permit of
/// the same shedder could wait for the first.
#[derive(Clone, Default)]
struct OuterShedders(Vec<LoadShedder>);

impl Settings {
    /// Returns whether `request` needs a permit, and if so records that for the inner layers.
    fn register_request(&self, request: &mut Parts) -> bool {
        if self.skip.as_ref().is_some_and(|skip| skip(request)) {
            return false;
        }
        let OuterShedders(shedders) = request.extensions.get_or_insert_default();
        let is_new = !shedders.iter().any(|outer| outer.is_same(&self.shedder));
        if is_new {
            shedders.push(self.shedder.clone());
        }
        is_new
    }

    fn create_permit_request<'a>(&self, request: &'a Parts) -> PermitRequest<'a> {
        PermitRequest {
            tenant: self.tenant.as_ref().and_then(|tenant| tenant(request)),
            priority: (self.priority.as_ref()).map_or(Priority::Normal, |get| get(request)),
            timeout: parse_timeout(&request.headers),
        }
    }
}

/// Returns the timeout that a gRPC or Connect client has sent.
fn parse_timeout(headers: &HeaderMap) -> Option<Duration> {
    if let Some(value) = headers.get("connect-timeout-ms") {
        return Some(Duration::from_millis(value.to_str().ok()?.parse().ok()?));
    }
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

fn classify_response<B>(response: &Response<B>) -> CallResult {
    let grpc_status = response.headers().get("grpc-status");
    match grpc_status.map(|value| value.as_bytes()) {
        _ if response.extensions().get::<DenialMarker>().is_some() => CallResult::Unmeasured,
        _ if response.status().is_server_error() => CallResult::Failure,
        _ if response.status().is_client_error() => CallResult::Unmeasured,
        None | Some(b"0") => CallResult::Success,
        // CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE and DATA_LOSS.
        Some(b"1" | b"2" | b"4" | b"13" | b"14" | b"15") => CallResult::Failure,
        Some(_) => CallResult::Unmeasured,
    }
}

impl<S, In, Out> Service<Request<In>> for ShedderService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send, Error: Send>,
    S: Clone + Send + 'static,
    In: Send + 'static,
    Out: Default + Send,
{
    type Response = Response<LimitBody<Out>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    /// Always ready. The inner service is polled only after the wait, so that a waiting request
    /// reserves none of its capacity.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        Box::pin(async move {
            let settings = &*layer.0;
            let (mut parts, body) = request.into_parts();
            let mut permit = None;
            if settings.register_request(&mut parts) {
                let permit_request = settings.create_permit_request(&parts);
                match settings.shedder.acquire_async(permit_request).await {
                    Ok(acquired) => permit.insert(acquired).set_drop_result(CallResult::Failure),
                    Err(overloaded) => return Ok(create_overload_response(&parts, overloaded)),
                }
            }
            poll_fn(|context| inner.poll_ready(context)).await?;
            let response = inner.call(Request::from_parts(parts, body)).await?;
            if let Some(permit) = &mut permit {
                permit.set_drop_result(classify_response(&response));
            }
            Ok(response.map(LimitBody::without_permit))
        })
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for ShedderService<S> {
    const NAME: &'static str = S::NAME;
}
