//! The settings that name a limit's response headers.

/// The maximum length of a `header_suffix`.
const MAX_SUFFIX_BYTES: usize = 32;

/// Which response headers report a limit. A denial has `Retry-After` in every format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderFormat {
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`, each followed by any
    /// suffix of the limit.
    #[default]
    XRateLimit,
    /// The `RateLimit-Policy` and `RateLimit` fields of the IETF's draft.
    Ietf,
    /// No headers.
    None,
}

impl HeaderFormat {
    pub(super) const LABELS: [(&str, Self); 3] = [
        ("x-ratelimit", Self::XRateLimit),
        ("ietf", Self::Ietf),
        ("none", Self::None),
    ];
}

/// Returns `suffix` if it can end a header's name. An error is the text that follows the setting's
/// name in a message.
pub(crate) fn validate_header_suffix(suffix: &str) -> Result<String, String> {
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    let is_valid = suffix.len() <= MAX_SUFFIX_BYTES
        && suffix.starts_with(|character: char| character.is_ascii_alphanumeric())
        && suffix.bytes().all(is_name_byte);
    is_valid.then(|| suffix.into()).ok_or_else(|| {
        format!(
            "is {}, expected up to {MAX_SUFFIX_BYTES} letters, digits and inner hyphens, such as \"Tokens\"",
            crate::rule::quote(suffix)
        )
    })
}
