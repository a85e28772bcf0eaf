//! Writes [`Headers`] into the `http` crate's responses.

use std::cell::RefCell;

use bytes::BytesMut;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use crate::Headers;

const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Enough for the header values of a few dozen responses.
const SCRATCH_BYTES: usize = 512;

thread_local! {
    /// Header values are split from this buffer, which is several times faster than an allocation
    /// for each.
    static SCRATCH: RefCell<BytesMut> = RefCell::default();
}

#[inline]
pub(super) fn to_header_value(number: u64) -> HeaderValue {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number).as_bytes();
    let bytes = SCRATCH.with_borrow_mut(|scratch| {
        if scratch.capacity() < digits.len() {
            scratch.reserve(SCRATCH_BYTES);
        }
        scratch.extend_from_slice(digits);
        scratch.split().freeze()
    });
    HeaderValue::from_maybe_shared(bytes).expect("digits are a header value")
}

/// Writes `headers` into `map`. If the handler, an upstream or an inner limit has already written
/// rate-limit headers, only the set with the minimum remaining tokens is kept.
#[inline]
pub(super) fn write_headers(headers: Headers, map: &mut HeaderMap) {
    let Some((limit, remaining)) = headers.limit().zip(headers.remaining()) else {
        return;
    };
    if map
        .keys()
        .any(|name| name.as_str().starts_with("x-ratelimit-"))
        && keep_tightest_headers(map, remaining)
    {
        return;
    }
    map.insert(REMAINING, to_header_value(remaining));
    map.insert(LIMIT, to_header_value(limit));
    if let Some(reset) = headers.reset() {
        map.insert(RESET, to_header_value(reset.into()));
    }
}

/// Keeps only the set of rate-limit headers in `map` with the minimum remaining tokens, and returns
/// true. If that count is above `max_remaining`, removes every set and returns false.
#[cold]
fn keep_tightest_headers(map: &mut HeaderMap, max_remaining: u64) -> bool {
    let parse_remaining = |(index, value): (usize, &HeaderValue)| {
        Some((value.to_str().ok()?.trim().parse::<u64>().ok()?, index))
    };
    let tightest = map
        .get_all(REMAINING)
        .iter()
        .enumerate()
        .filter_map(parse_remaining)
        .min();
    let kept_index = tightest
        .filter(|&(remaining, _)| remaining <= max_remaining)
        .map(|(_, index)| index);
    for name in [LIMIT, REMAINING, RESET] {
        match kept_index.and_then(|index| map.get_all(&name).iter().nth(index).cloned()) {
            Some(value) => map.insert(name, value),
            None => map.remove(name),
        };
    }
    kept_index.is_some()
}

pub(super) fn create_empty_response<B: Default>(status: StatusCode) -> Response<B> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
