//! Creates the response to a denied request, for plain HTTP, gRPC and Connect.

use std::time::Duration;

use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};

use super::body::LimitBody;
use super::connect;
use super::response::{create_empty_response, to_header_value, write_headers};
use crate::{Decision, Headers, Overloaded};

/// Creates the response to a denied request: `()` for the default response, or the function given
/// to [`with_refusal`](crate::LimitLayer::with_refusal).
pub trait Refusal<B> {
    /// Returns the response to `request`, which `decision` has denied. The layer then adds the
    /// rate-limit headers.
    fn respond(&self, request: &Parts, decision: Decision) -> Response<B>;
}

impl<B: Default> Refusal<B> for () {
    fn respond(&self, _: &Parts, _: Decision) -> Response<B> {
        create_empty_response(StatusCode::TOO_MANY_REQUESTS)
    }
}

impl<B, F: Fn(&Parts, Decision) -> Response<B>> Refusal<B> for F {
    fn respond(&self, request: &Parts, decision: Decision) -> Response<B> {
        self(request, decision)
    }
}

/// A response extension that marks a layer's denial, so that outer layers refund the request.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct DenialMarker;

/// Returns the response to `request`, which `decision` has denied. `refusal` creates it unless the
/// request is a gRPC or Connect call, or the limit is unknown.
pub(super) fn create_denial_response<B: Default>(
    request: &Parts,
    decision: Decision,
    headers: Headers,
    refusal: &impl Refusal<B>,
) -> Response<LimitBody<B>> {
    let status = if decision.is_unknown_limit() {
        StatusCode::INTERNAL_SERVER_ERROR
    } else {
        StatusCode::TOO_MANY_REQUESTS
    };
    let mut response = match get_grpc_content_type(request) {
        Some(content_type) => create_grpc_response(content_type, status, decision.retry_after()),
        None if let Some(response) = connect::create_error(request, status) => response,
        None if decision.is_unknown_limit() => {
            create_empty_response(status).map(LimitBody::without_permit)
        }
        None => refusal
            .respond(request, decision)
            .map(LimitBody::without_permit),
    };
    response.extensions_mut().insert(DenialMarker);
    let map = response.headers_mut();
    write_headers(headers, map);
    if let Some(seconds) = headers.retry_after() {
        map.entry(RETRY_AFTER)
            .or_insert(to_header_value(seconds.into()));
        map.entry(CACHE_CONTROL)
            .or_insert(HeaderValue::from_static("no-store"));
    }
    response
}

/// Returns the response to `request`, which a load shedder has shed.
pub(super) fn create_overload_response<B: Default>(
    request: &Parts,
    overloaded: Overloaded,
) -> Response<LimitBody<B>> {
    let status = StatusCode::SERVICE_UNAVAILABLE;
    let retry_after = overloaded.retry_after();
    let mut response = match get_grpc_content_type(request) {
        Some(content_type) => create_grpc_response(content_type, status, Some(retry_after)),
        None => connect::create_error(request, status)
            .unwrap_or_else(|| create_empty_response(status).map(LimitBody::without_permit)),
    };
    response.extensions_mut().insert(DenialMarker);
    let map = response.headers_mut();
    let seconds = retry_after.as_nanos().div_ceil(1_000_000_000) as u64;
    map.insert(RETRY_AFTER, to_header_value(seconds));
    map.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn get_grpc_content_type(request: &Parts) -> Option<&HeaderValue> {
    let content_type = request.headers.get(CONTENT_TYPE)?;
    (content_type.as_bytes().starts_with(b"application/grpc")).then_some(content_type)
}

/// Returns a gRPC trailers-only response with the meaning of `status`, which is 429, 500 or 503. gRPC
/// clients treat a plain 429 as `UNAVAILABLE`.
fn create_grpc_response<B: Default>(
    content_type: &HeaderValue,
    status: StatusCode,
    retry_after: Option<Duration>,
) -> Response<LimitBody<B>> {
    let (code, message) = match status {
        StatusCode::TOO_MANY_REQUESTS => ("8", "over the rate limit"),
        StatusCode::SERVICE_UNAVAILABLE => ("14", "the service is overloaded"),
        _ => ("13", "the rate limit cannot be applied"),
    };
    // A retrying client waits for this many milliseconds. A negative value forbids the retry.
    let pushback = match retry_after {
        Some(wait) => {
            to_header_value(wait.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as u64)
        }
        None => HeaderValue::from_static("-1"),
    };
    let mut response = create_empty_response(StatusCode::OK);
    let map = response.headers_mut();
    map.insert(CONTENT_TYPE, content_type.clone());
    map.insert("grpc-status", HeaderValue::from_static(code));
    map.insert("grpc-message", HeaderValue::from_static(message));
    map.insert("grpc-retry-pushback-ms", pushback);
    response.map(LimitBody::without_permit)
}
