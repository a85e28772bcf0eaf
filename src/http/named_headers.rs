//! The response headers of limits that have a suffix or another format than the default.

use http::{HeaderName, HeaderValue, Response};

use super::consumption::OwnedClaim;
use crate::{Headers, Limit};

/// The headers that are written beside, or instead of, the three `X-RateLimit` headers.
#[derive(Default)]
pub(super) struct NamedHeaders(Vec<(Limit, Vec<(String, String)>)>);

/// A response extension with the limits whose named headers have been written. An inner layer's are
/// the more recent.
#[derive(Clone, Default)]
struct ReportedLimits(Vec<Limit>);

impl NamedHeaders {
    /// Splits the headers of `claims` into the tightest of those with plain names, and the others.
    pub(super) fn split(mut claims: Vec<(OwnedClaim, Headers)>) -> (Headers, Self) {
        // Of one limit's keys, the first is reported.
        claims.sort_by_key(|(_, headers)| headers.remaining().unwrap_or(u64::MAX));
        let tightest_headers = claims.first().map(|&(_, headers)| headers.without_limit());
        let mut plain_headers = None;
        let mut named_headers = Self::default();
        for (claim, headers) in claims {
            let fields = claim.limit.format_headers(&claim.key, headers);
            match fields.first() {
                Some((name, _)) if name == "X-RateLimit-Limit" => {
                    _ = plain_headers.get_or_insert(headers)
                }
                Some(_) => named_headers.0.push((claim.limit, fields)),
                None => {}
            }
        }
        (
            plain_headers.or(tightest_headers).unwrap_or_default(),
            named_headers,
        )
    }

    /// Writes the headers of each limit that `response` does not report yet. They replace an
    /// upstream's `X-RateLimit` headers of the same names, and are added to its IETF fields, which
    /// are lists.
    #[inline]
    pub(super) fn write<B>(&self, response: &mut Response<B>) {
        for (limit, fields) in &self.0 {
            let ReportedLimits(reported) = response.extensions_mut().get_or_insert_default();
            if reported.iter().any(|other| other.is_same_limit(limit)) {
                continue;
            }
            reported.push(limit.clone());
            for (name, value) in fields {
                let name = HeaderName::try_from(name).expect("a suffix has been validated");
                let value = HeaderValue::try_from(value).expect("a value is printable ASCII");
                if name.as_str().starts_with("x-") {
                    response.headers_mut().insert(name, value);
                } else {
                    response.headers_mut().append(name, value);
                }
            }
        }
    }
}
