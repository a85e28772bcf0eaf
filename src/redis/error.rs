//! The error of creating a store.

use std::fmt;

/// An invalid URL, setting, password or certificate. The message never contains a password.
///
/// ```
/// use limitry::{Store, StoreErrorKind};
///
/// let error = Store::new("localhost:6379").unwrap_err();
/// assert_eq!(error.kind(), StoreErrorKind::InvalidUrl);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreError {
    kind: StoreErrorKind,
    message: String,
}

/// The category of a [`StoreError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// The URL cannot be parsed, or has an unknown option or options that conflict.
    InvalidUrl,
    /// A field of [`StoreSettings`](crate::StoreSettings) is out of range.
    InvalidSetting,
    /// A certificate or key file is unusable, the handshake failed, or the URL's scheme and the
    /// server disagree on TLS.
    Tls,
    /// The password is missing or wrong, or the server's ACL denies a command that the store needs.
    Authentication,
    /// The server does not match the URL or is unsupported. For example, it lacks the URL's
    /// database or primary, cannot run the Lua script, or does not use the Redis protocol.
    Server,
    /// Memory or a thread could not be allocated, or a password file is unreadable, empty or too
    /// large.
    Os,
}

impl StoreError {
    pub(super) fn new(kind: StoreErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for StoreError {}
