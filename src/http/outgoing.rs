//! The tower layer for calls to a dependency.

use std::error::Error;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::{DATE, RETRY_AFTER};
use http::uri::Scheme;
use http::{Request, Response, StatusCode, Uri, response};
use tokio::time::Instant;
use tower_layer::Layer;
use tower_service::Service;

use super::body::LimitBody;
use super::replay::BodyCopiers;
use crate::{
    Cause, Decision, Guard, GuardError, Limit, Outcome, OutgoingCall, Permit, parse_retry_after,
};

/// Makes each of an HTTP client's requests wait for a permit in a [`Guard`]'s bulkhead and for a
/// [`Limit`], in order of arrival, and then run under the guard.
///
/// The limit's key is the host in the request's URI, in lower case. Each host and port has its own
/// breaker and bulkhead. The wait does not count towards the guard's timeout, and ends immediately
/// if the breaker is open. An error or a 5xx status counts as a failure, but the response is still
/// returned to the caller. The timeout ends when the response head arrives. Under an `in-flight`
/// rule, a request holds its permit until the response body has ended. A request that is not sent
/// consumes nothing.
///
/// A 429 or 503 with `Retry-After` [pauses](Limit::pause) the host's key, for up to 10 minutes. If the
/// guard has `max_retries`, an idempotent request that fails or gets a 429 is sent again, as
/// [`Guard::reserve_retry`] allows. The caller gets the result of the last attempt that was sent.
#[derive(Clone)]
pub struct OutgoingLayer(Arc<Settings>);

type FailureFunction = dyn Fn(&response::Parts) -> bool + Send + Sync;

#[derive(Clone)]
struct Settings {
    limit: Limit,
    guard: Arc<Guard>,
    max_wait: Duration,
    is_failure: Arc<FailureFunction>,
    body_copiers: BodyCopiers,
}

impl OutgoingLayer {
    /// Creates a layer with `limit` and `guard`, and no maximum wait.
    pub fn new(limit: Limit, guard: Guard) -> Self {
        Self(Arc::new(Settings {
            limit,
            guard: Arc::new(guard),
            max_wait: Duration::MAX,
            is_failure: Arc::new(|response| response.status.is_server_error()),
            body_copiers: BodyCopiers::new(),
        }))
    }

    /// Denies a request that has waited for `max_wait`, or immediately if the limit cannot admit it
    /// by then. No retry starts later than `max_wait` after the request.
    #[must_use]
    pub fn with_max_wait(mut self, max_wait: Duration) -> Self {
        Arc::make_mut(&mut self.0).max_wait = max_wait;
        self
    }

    /// Sets the function that says which responses are failures, for the breaker and for retries. By
    /// default, those with a 5xx status are.
    #[must_use]
    pub fn with_failure(
        mut self,
        is_failure: impl Fn(&response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).is_failure = Arc::new(is_failure);
        self
    }

    /// Lets requests with a body of type `B` be retried. `copy` returns `None` for a body that cannot
    /// be sent twice.
    ///
    /// `String`, `Vec<u8>`, `Bytes`, `Empty<Bytes>`, `Full<Bytes>` and an empty axum `Body` need no
    /// such function.
    #[must_use]
    pub fn with_body_copier<B: 'static>(
        mut self,
        copy: impl Fn(&B) -> Option<B> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).body_copiers.add(copy);
        self
    }
}

impl fmt::Debug for OutgoingLayer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("OutgoingLayer")
            .field("limit", &self.0.limit)
            .field("guard", &self.0.guard)
            .field("max_wait", &self.0.max_wait)
            .finish_non_exhaustive()
    }
}

impl<S> Layer<S> for OutgoingLayer {
    type Service = OutgoingService<S>;

    fn layer(&self, inner: S) -> OutgoingService<S> {
        OutgoingService {
            inner,
            layer: self.clone(),
        }
    }
}

/// A client under an [`OutgoingLayer`].
#[derive(Clone, Debug)]
pub struct OutgoingService<S> {
    inner: S,
    layer: OutgoingLayer,
}

/// Why an [`OutgoingService`] has no response. `E` is the client's own error.
#[derive(Debug)]
pub enum OutgoingError<E> {
    /// The limit did not admit the request within the maximum wait, and the request was not sent.
    Limited(Decision),
    /// The guard rejected the request or timed it out, or the client failed.
    Guarded(GuardError<E>),
}

impl<S, In, Out> Service<Request<In>> for OutgoingService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send, Error: Send>,
    S: Clone + Send + 'static,
    In: Send + 'static,
    Out: Send,
{
    type Response = Response<LimitBody<Out>>;
    type Error = OutgoingError<S::Error>;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Self::Error>> + Send>>;

    /// Always ready. The inner service is polled only after the wait, so that a waiting request
    /// reserves none of its capacity.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        Box::pin(async move { layer.0.send_with_retries(&mut inner, request).await })
    }
}

/// The limit's key for a request, and the name of its breaker and bulkhead.
struct Target {
    host: String,
    endpoint: String,
}

/// One attempt that was sent.
struct Attempt<Out, E> {
    result: Result<Response<Out>, OutgoingError<E>>,
    /// Whether the attempt has failed or got a 429.
    is_retryable: bool,
    retry_after: Duration,
}

impl Settings {
    async fn send_with_retries<S, In, Out>(
        &self,
        inner: &mut S,
        mut request: Request<In>,
    ) -> Result<Response<LimitBody<Out>>, OutgoingError<S::Error>>
    where
        S: Service<Request<In>, Response = Response<Out>>,
        In: 'static,
    {
        let host = request.uri().host().unwrap_or_default();
        let host = host.to_ascii_lowercase();
        let target = Target {
            endpoint: get_endpoint(&host, request.uri()),
            host,
        };
        let started_at = Instant::now();
        let get_time_left = || self.max_wait.saturating_sub(started_at.elapsed());
        let mut max_wait = self.max_wait;
        let mut last_result = None;
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            let next_request = if attempt_count <= self.guard.settings().max_retries {
                self.body_copiers.copy_request(&request)
            } else {
                None
            };
            let mut call = OutgoingCall::new(&self.guard, &target.endpoint, max_wait).with_limit(
                &self.limit,
                target.host.as_str(),
                1,
            );
            let attempt = match enter_call(&mut call, inner, || last_result = None).await {
                Ok(permit) => {
                    // The earlier response may hold the connection that this attempt needs.
                    drop(last_result.take());
                    self.send(permit, async { inner.call(request).await }, &target)
                        .await
                }
                Err(error) => {
                    let result: Result<Response<Out>, _> = last_result.unwrap_or(Err(error));
                    return result.map(|response| response.map(LimitBody::without_permit));
                }
            };
            let retry = next_request
                .filter(|_| attempt.is_retryable)
                .and_then(|next| {
                    let Attempt { retry_after, .. } = attempt;
                    let endpoint = &target.endpoint;
                    let delay = self.guard.reserve_retry(
                        endpoint,
                        attempt_count,
                        retry_after,
                        get_time_left(),
                    )?;
                    Some((next, delay))
                });
            let Some((next_request, delay)) = retry else {
                return attempt.result.map(|response| attach_permit(response, call));
            };
            drop(call);
            last_result = Some(attempt.result);
            request = next_request;
            tokio::time::sleep(delay).await;
            max_wait = get_time_left();
        }
    }

    /// Awaits `response_future` under `permit`, and pauses the host if the response asks for that.
    async fn send<Out, E>(
        &self,
        permit: Permit<'_>,
        response_future: impl Future<Output = Result<Response<Out>, E>>,
        target: &Target,
    ) -> Attempt<Out, E> {
        let mut retry_after = Duration::ZERO;
        let work = async {
            let (parts, body) = response_future.await.map_err(Err)?.into_parts();
            if let Some(duration) = get_retry_after(&parts) {
                retry_after = duration;
                // This comes before the permit's release, so that its next holder sees the pause.
                let _ = self.limit.start_pause(target.host.as_str(), duration).await;
            }
            let is_failure = (self.is_failure)(&parts);
            let response = Response::from_parts(parts, body);
            if is_failure {
                Err(Ok(response))
            } else {
                Ok(response)
            }
        };
        let to_error = |cause: Cause<E>| OutgoingError::Guarded(cause.into());
        let (result, is_retryable) = match permit.run_async(work, |_| Outcome::Failure).await {
            Ok(response) => {
                let is_throttled = response.status() == StatusCode::TOO_MANY_REQUESTS;
                (Ok(response), is_throttled)
            }
            Err(Cause::Failure(result) | Cause::BadRequest(result) | Cause::Cancelled(result)) => (
                result.map_err(|error| to_error(Cause::Failure(error))),
                true,
            ),
            Err(Cause::Panic(message)) => (Err(to_error(Cause::Panic(message))), false),
            Err(_) => (Err(to_error(Cause::Timeout)), true),
        };
        Attempt {
            result,
            is_retryable,
            retry_after,
        }
    }
}

/// Waits until `call` is admitted and `inner` is ready. It calls `drop_response` before it waits for
/// `inner`, which may be waiting for the end of an earlier attempt's response.
async fn enter_call<'a, S: Service<Request<In>>, In>(
    call: &'a mut OutgoingCall,
    inner: &mut S,
    mut drop_response: impl FnMut(),
) -> Result<Permit<'a>, OutgoingError<S::Error>> {
    let decision = call.finish_async().await;
    if decision.is_allowed() {
        let poll_ready = |context: &mut Context<'_>| {
            let poll = inner.poll_ready(context);
            if poll.is_pending() {
                drop_response();
            }
            poll
        };
        poll_fn(poll_ready)
            .await
            .map_err(|error| OutgoingError::Guarded(Cause::Failure(error).into()))?;
    }
    call.enter().map_err(|outcome| match outcome {
        Outcome::Cancelled => OutgoingError::Limited(decision),
        _ => OutgoingError::Guarded(Cause::from_denial(outcome).into()),
    })
}

fn get_retry_after(response: &response::Parts) -> Option<Duration> {
    let get_text = |name| response.headers.get(name)?.to_str().ok();
    let retry_after = get_text(RETRY_AFTER)?;
    parse_retry_after(
        response.status.as_u16(),
        retry_after,
        get_text(DATE).unwrap_or_default(),
    )
}

/// Returns `host:port` with the port of `uri`, or an empty string if `host` is empty.
fn get_endpoint(host: &str, uri: &Uri) -> String {
    if host.is_empty() {
        return String::new();
    }
    let default_port = if uri.scheme() == Some(&Scheme::HTTPS) {
        443
    } else {
        80
    };
    format!("{host}:{}", uri.port_u16().unwrap_or(default_port))
}

fn attach_permit<B>(response: Response<B>, call: OutgoingCall) -> Response<LimitBody<B>> {
    response.map(|body| LimitBody::new(body, call.into_limit_permit()))
}

impl<E> fmt::Display for OutgoingError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limited(decision) if decision.is_unknown_limit() => {
                f.write_str("the call's limit is not defined in the rules file")
            }
            Self::Limited(_) => f.write_str("the call was denied by its limit"),
            Self::Guarded(error) => error.fmt(f),
        }
    }
}

impl<E: Error + 'static> Error for OutgoingError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        if let Self::Guarded(error) = self {
            error.source()
        } else {
            None
        }
    }
}
