//! The error that parsing, constructing or setting a rule returns.

use std::fmt;

use super::algorithm::Algorithm;
use super::error_kind::RuleErrorKind;

/// The maximum length of quoted user text. It keeps a message short enough for a C caller's fixed
/// buffer and for one log line.
const MAX_QUOTE_BYTES: usize = 40;

/// Formats user `text` for an error message: truncated, quoted, and escaped to fit on one line.
pub(crate) fn quote(text: &str) -> String {
    let prefix = &text[..text.floor_char_boundary(MAX_QUOTE_BYTES)];
    let ellipsis = if prefix.len() < text.len() { "..." } else { "" };
    format!("{prefix:?}{ellipsis}")
}

/// A rule cannot be parsed, is out of range or cannot be set. [`kind`](Self::kind) returns the
/// category. The message names the invalid value and, for an error in a rule, shows a valid rule.
///
/// ```
/// use limitry::{Rule, RuleErrorKind};
///
/// let error = "sliding-window 5/s slices 500".parse::<Rule>().unwrap_err();
/// assert_eq!(error.kind(), RuleErrorKind::OutOfRange);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleError {
    kind: RuleErrorKind,
    message: String,
}

impl RuleError {
    /// Returns the category of this error. Match on it instead of on the message, whose wording may
    /// change.
    pub fn kind(&self) -> RuleErrorKind {
        self.kind
    }

    /// Returns whether the kind is [`RuleErrorKind::System`]: the rules are valid, but the host
    /// file cannot be used.
    pub fn is_system_error(&self) -> bool {
        self.kind == RuleErrorKind::System
    }

    /// Returns an error of kind [`RuleErrorKind::System`] with the given `message`.
    pub(crate) fn from_system(message: String) -> Self {
        Self {
            kind: RuleErrorKind::System,
            message,
        }
    }

    /// Returns an error of kind [`RuleErrorKind::InvalidSettings`] whose message is `description`.
    pub(crate) fn from_description(description: &str) -> Self {
        Self {
            kind: RuleErrorKind::InvalidSettings,
            message: description.into(),
        }
    }

    /// Returns an error of kind [`RuleErrorKind::Capacity`] with the given `message`.
    pub(crate) fn for_capacity(message: String) -> Self {
        Self {
            kind: RuleErrorKind::Capacity,
            message,
        }
    }

    /// Returns the error for a rule change that could not allocate memory.
    pub(crate) fn out_of_memory() -> Self {
        Self {
            kind: RuleErrorKind::OutOfMemory,
            message:
                "out of memory while converting keys to the new rule; set the rule again to finish"
                    .into(),
        }
    }

    /// Returns an error whose message is `description`, followed by an example of `algorithm`.
    pub(super) fn new(kind: RuleErrorKind, description: &str, algorithm: Algorithm) -> Self {
        let example = match algorithm {
            Algorithm::TokenBucket { .. } => "50/s burst 100",
            Algorithm::LeakyBucket { .. } => "50/s queue 100",
            Algorithm::FixedWindow { .. } => "1000/day offset +08:00",
            Algorithm::SlidingWindow { .. } => "2/5s slices 10",
            Algorithm::InFlight => "5 hold 30s",
            Algorithm::Lockout => "15min",
        };
        let name = algorithm.name();
        Self {
            kind,
            message: format!("{description}; a valid rule is \"{name} {example}\""),
        }
    }

    /// Returns an error whose message is the quoted `value`, its `description`, and an example of
    /// `algorithm`.
    pub(super) fn for_value(
        kind: RuleErrorKind,
        value: &str,
        description: &str,
        algorithm: Algorithm,
    ) -> Self {
        Self::new(kind, &format!("{} {description}", quote(value)), algorithm)
    }

    /// Returns the error for a `rate` that has no algorithm, and would be valid with `algorithm`.
    pub(super) fn for_missing_algorithm(rate: &str, algorithm: Algorithm) -> Self {
        let rate = rate.split_whitespace().collect::<Vec<_>>().join(" ");
        let rule = format!("{} {rate}", algorithm.name());
        let example = &rule[..rule.floor_char_boundary(3 * MAX_QUOTE_BYTES)];
        Self {
            kind: RuleErrorKind::Syntax,
            message: format!(
                "{} has no algorithm; a valid rule is \"{example}\"",
                quote(&rate)
            ),
        }
    }

    /// Returns the error for a `word` that is not the option of `algorithm`.
    pub(super) fn for_invalid_option(word: &str, algorithm: Algorithm) -> Self {
        let option_name = word.split(['=', ':']).next().unwrap_or(word);
        let kind = if Algorithm::is_option_name(option_name) {
            RuleErrorKind::Incompatible
        } else {
            RuleErrorKind::Syntax
        };
        let expected = match algorithm {
            Algorithm::FixedWindow { .. } => "offset or zone, anchor and debt",
            _ => algorithm.option_name(),
        };
        let description = format!(
            "is not an option of {}, which takes {expected}",
            algorithm.name()
        );
        Self::for_value(kind, word, &description, algorithm)
    }
}

impl fmt::Display for RuleError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for RuleError {}
