//! Errors in the Connect protocol, whose clients read a bare 429 as `unavailable`.

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};

use super::body::LimitBody;
use super::response::create_empty_response;

/// A stream's last message is the flag 2, a four-byte length, and JSON that wraps the error of a
/// unary call.
const EXHAUSTED_STREAM: &[u8] =
    b"\x02\0\0\0\x47{\"error\":{\"code\":\"resource_exhausted\",\"message\":\"over the rate limit\"}}";
const INTERNAL_STREAM: &[u8] =
    b"\x02\0\0\0\x4a{\"error\":{\"code\":\"internal\",\"message\":\"the rate limit cannot be applied\"}}";
const OVERLOADED_STREAM: &[u8] =
    b"\x02\0\0\0\x46{\"error\":{\"code\":\"unavailable\",\"message\":\"the service is overloaded\"}}";
/// The number of bytes before the unary error in each of those messages.
const STREAM_PREFIX_LENGTH: usize = b"\x02\0\0\0\0{\"error\":".len();

/// Returns the error response with the meaning of `status`, which is 429, 500 or 503, if `request` is a
/// Connect call.
pub(super) fn create_error<B: Default>(
    request: &Parts,
    status: StatusCode,
) -> Option<Response<LimitBody<B>>> {
    let stream = match status {
        StatusCode::TOO_MANY_REQUESTS => EXHAUSTED_STREAM,
        StatusCode::SERVICE_UNAVAILABLE => OVERLOADED_STREAM,
        _ => INTERNAL_STREAM,
    };
    let is_stream = |value: &&HeaderValue| value.as_bytes().starts_with(b"application/connect+");
    let (status, content_type, body) = match request.headers.get(CONTENT_TYPE).filter(is_stream) {
        Some(content_type) => (StatusCode::OK, content_type.clone(), stream),
        None if is_unary_call(request) => {
            let error = &stream[STREAM_PREFIX_LENGTH..stream.len() - 1];
            (status, HeaderValue::from_static("application/json"), error)
        }
        None => return None,
    };
    let mut response = create_empty_response(status).map(|()| LimitBody::from_static(body));
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    Some(response)
}

fn is_unary_call(request: &Parts) -> bool {
    let has_version = |query: &str| query.split('&').any(|pair| pair == "connect=v1");
    request.headers.contains_key("connect-protocol-version")
        || (request.method == Method::GET && request.uri.query().is_some_and(has_version))
}
