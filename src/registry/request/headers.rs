//! Names a limit's response headers, in the format that its settings select.

use std::fmt::Write;

use crate::memory::pin;
use crate::registry::config::HeaderFormat;
use crate::{AsKey, Headers, Limit, Rule};

const NANOS_PER_SECOND: u128 = 1_000_000_000;
/// The highest integer that a structured field can have.
const MAX_FIELD_INTEGER: u64 = 999_999_999_999_999;

/// Returns `name` as a structured field's string. A character that is not printable ASCII is
/// percent-encoded.
fn quote_policy_name(name: &str) -> String {
    let mut quoted = String::from('"');
    for byte in name.bytes() {
        match byte {
            b'"' | b'\\' => quoted.extend(['\\', byte.into()]),
            b' '..=b'~' if byte != b'%' => quoted.push(byte.into()),
            _ => _ = write!(quoted, "%{byte:02x}"),
        }
    }
    quoted + "\""
}

/// Returns the time in which the only rate rule of that `size` among `rules` refills, if that is a
/// fixed, whole number of seconds.
fn find_window_seconds(rules: &[Rule], size: u64) -> Option<u128> {
    let mut matches = rules.iter().filter(|rule| rule.size() == size);
    let rule = matches
        .next()
        .filter(|rule| rule.is_rate() && !rule.is_monthly())?;
    let nanos = (u128::from(rule.period) * u128::from(size)).checked_div(rule.count.into())?;
    (matches.next().is_none() && nanos > 0 && nanos % NANOS_PER_SECOND == 0)
        .then_some(nanos / NANOS_PER_SECOND)
}

impl Limit {
    /// Returns the names and values of the response headers for a call on `key` that has returned
    /// `headers`. The limit's `header_suffix` and the rules file's `headers` select the names.
    /// `Retry-After` is not among them.
    ///
    /// ```
    /// let rules = "limit.tokens = { rules = 'fixed-window 1000/day', header_suffix = 'Tokens' }";
    /// let tokens = limitry::Registry::new(rules)?.limit("tokens");
    /// let (_, headers) = tokens.admit("acme", 100);
    /// let fields = tokens.format_headers("acme", headers);
    /// assert_eq!(fields[1], ("X-RateLimit-Remaining-Tokens".into(), "900".into()));
    /// # Ok::<(), limitry::RegistryError>(())
    /// ```
    pub fn format_headers(&self, key: impl AsKey, headers: Headers) -> Vec<(String, String)> {
        let Some((limit, remaining)) = headers.limit().zip(headers.remaining()) else {
            return Vec::new();
        };
        let pin = pin();
        let settings = &self.get_current(&pin).policy.settings;
        let suffix = settings.header_suffix.as_deref();
        match settings.header_format {
            HeaderFormat::None => Vec::new(),
            HeaderFormat::XRateLimit => {
                let suffix = suffix
                    .map(|suffix| format!("-{suffix}"))
                    .unwrap_or_default();
                let reset = headers.reset().map(|seconds| ("Reset", seconds.into()));
                [("Limit", limit), ("Remaining", remaining)]
                    .into_iter()
                    .chain(reset)
                    .map(|(name, value)| (format!("X-RateLimit-{name}{suffix}"), value.to_string()))
                    .collect()
            }
            HeaderFormat::Ietf => {
                let name = quote_policy_name(suffix.unwrap_or(&self.entry.name));
                let mut policy = format!("{name};q={}", limit.min(MAX_FIELD_INTEGER));
                let plan = self.resolve_request(key.as_key(), &pin).plan;
                if let Some(seconds) = find_window_seconds(&plan.rules, limit) {
                    let _ = write!(policy, ";w={}", seconds.min(MAX_FIELD_INTEGER.into()));
                }
                let mut state = format!("{name};r={}", remaining.min(MAX_FIELD_INTEGER));
                if let Some(seconds) = headers.reset() {
                    let _ = write!(state, ";t={seconds}");
                }
                vec![
                    ("RateLimit-Policy".into(), policy),
                    ("RateLimit".into(), state),
                ]
            }
        }
    }

    /// For middleware: returns whether every limit of this limit's registry has the three
    /// `X-RateLimit` headers with no suffix.
    #[doc(hidden)]
    #[inline]
    pub fn has_plain_headers(&self) -> bool {
        self.catalog.proxies.has_plain_headers()
    }
}
