//! The error of loading rules and of looking up names.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use crate::rule::quote;

/// An error from loading or reloading rules, or from looking up a limit. For invalid rules, the
/// message gives the line, the entry and the cause, and never a password.
///
/// ```
/// use limitry::{Registry, RegistryErrorKind};
///
/// let registry = Registry::new("limit.api.rules = 'token-bucket 100/s'")?;
/// let error = registry.require_limit("search").unwrap_err();
/// assert_eq!(error.kind(), RegistryErrorKind::UnknownLimit);
/// # Ok::<(), limitry::RegistryError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryError {
    kind: RegistryErrorKind,
    message: String,
    /// What to log instead of a `message` that may quote a client's key.
    log_message: Option<String>,
}

/// The category of a [`RegistryError`]. Later releases may add variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RegistryErrorKind {
    /// The rules are empty, too large or not valid TOML, or a field is unknown or has an invalid
    /// value.
    InvalidRules,
    /// The rules file to watch does not exist.
    FileNotFound,
    /// The rules do not define the requested limit.
    UnknownLimit,
    /// The new rules omit a limit on which the program holds a handle.
    LimitInUse,
    /// The new rules change the `[host]` section, which requires a restart.
    HostChanged,
    /// The rules do not fit in the host file, which needs a higher `max_keys`.
    HostCapacity,
    /// Redis rejected the connection's credentials or settings, or did not respond to a reset.
    Redis,
    /// The registry has been [closed](crate::Registry::close).
    Closed,
    /// An operator's command named a malformed key, or a limit that another process cannot inspect.
    InvalidArgument,
    /// The host file cannot be used, or the OS failed to read a file or to start a thread.
    System,
}

impl RegistryError {
    pub(super) fn new(kind: RegistryErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            log_message: None,
        }
    }

    pub(super) fn with_log_message(self, log_message: String) -> Self {
        Self {
            log_message: Some(log_message),
            ..self
        }
    }

    /// Returns this error with a message that has no client's key.
    pub(super) fn into_loggable(self) -> Self {
        Self::new(self.kind, self.log_message.unwrap_or(self.message))
    }

    /// Returns this error with the rules file's `path` appended to its message. A path that has a
    /// URL is omitted, since it may have a password.
    pub(super) fn with_path(self, path: &Path) -> Self {
        let location = if path.to_string_lossy().contains("://") {
            "the path has a URL, expected the path of a rules file".into()
        } else {
            format!("in {path:?}")
        };
        Self::new(self.kind, format!("{self} ({location})"))
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> RegistryErrorKind {
        self.kind
    }

    /// Returns whether the kind is [`RegistryErrorKind::System`], so the rules are not the cause.
    pub fn is_system_error(&self) -> bool {
        self.kind == RegistryErrorKind::System
    }
}

impl fmt::Display for RegistryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for RegistryError {}

/// Similarity is computed on this many leading characters, since its cost is quadratic in the
/// length.
const MAX_COMPARED_CHARS: usize = 64;

/// Returns the error for the undefined limit `name`, with the most similar name in `defined_names`.
pub(crate) fn create_unknown_limit_error(
    name: &str,
    defined_names: &BTreeSet<String>,
) -> RegistryError {
    let normalize = |name: &str| {
        name.chars()
            .take(MAX_COMPARED_CHARS)
            .collect::<String>()
            .to_lowercase()
    };
    let target = normalize(name);
    let nearest = defined_names
        .iter()
        .min_by_key(|name| strsim::osa_distance(&normalize(name), &target));
    let hint = nearest
        .map(|name| format!("; the nearest is {}", quote(name)))
        .unwrap_or_default();
    RegistryError::new(
        RegistryErrorKind::UnknownLimit,
        format!("the rules have no limit {}{hint}", quote(name)),
    )
}
