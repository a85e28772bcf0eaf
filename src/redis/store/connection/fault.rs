//! Connection and server errors, classified by how the client handles them.

use std::io;
use std::time::Duration;

use redis::ServerError;

use super::Address;
use crate::StoreErrorKind;

/// Keeps a server's error message to one log line.
const MAX_QUOTE_CHARS: usize = 180;
/// Errors with which Redis, the script or a proxy reports that a command did not run. The last two
/// are twemproxy's and Envoy's.
const OUTAGE_MARKERS: [&str; 11] = [
    "READONLY",
    "LOADING",
    "BUSY",
    "CLUSTERDOWN",
    "MASTERDOWN",
    "OOM",
    "MISCONF",
    "NOREPLICAS",
    "FENCED",
    "Connection refused",
    "no upstream host",
];
/// Errors for a missing or wrong login, or for a command that the ACL denies.
const AUTHENTICATION_MARKERS: [&str; 6] = [
    "NOAUTH",
    "WRONGPASS",
    "NOPERM",
    "DENIED",
    "ACL failure",
    "user executing the script",
];

#[derive(Clone, Debug)]
pub(in crate::redis::store) struct Fault {
    pub(in crate::redis::store) message: String,
    /// The kind of the `StoreError` that reports this fault, if it is a misconfiguration.
    pub(in crate::redis::store) kind: StoreErrorKind,
    /// Whether the fault lasts until someone changes the configuration.
    pub(in crate::redis::store) is_misconfiguration: bool,
    pub(in crate::redis::store) may_have_run: bool,
    /// Whether the server is only known to be slow.
    pub(in crate::redis::store) is_timeout: bool,
}

/// Returns whether `error` means that the command did not run, and must be sent to another server
/// or in another form.
pub(in crate::redis::store) fn is_redirection(error: &ServerError) -> bool {
    matches!(error.code(), "MOVED" | "ASK" | "TRYAGAIN" | "CROSSSLOT")
}

impl Fault {
    pub(in crate::redis::store) fn outage(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            kind: StoreErrorKind::Server,
            is_misconfiguration: false,
            may_have_run: true,
            is_timeout: false,
        }
    }

    pub(in crate::redis::store) fn timeout() -> Self {
        Self {
            is_timeout: true,
            ..Self::outage("no reply before the timeout")
        }
    }

    pub(in crate::redis::store) fn high_latency(round_trip: Duration) -> Self {
        let message = format!(
            "its latency of {:.1} ms exceeds the deadline",
            round_trip.as_secs_f64() * 1e3
        );
        Self {
            message,
            ..Self::timeout()
        }
    }

    pub(in crate::redis::store) fn misconfiguration(
        kind: StoreErrorKind,
        message: impl Into<String>,
    ) -> Self {
        Self {
            kind,
            is_misconfiguration: true,
            ..Self::outage(message)
        }
    }

    pub(in crate::redis::store) fn with_address(self, address: &Address) -> Self {
        Self {
            message: format!("Redis at {address}: {}", self.message),
            ..self
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        let tls_error = error
            .get_ref()
            .and_then(|inner| inner.downcast_ref::<rustls::Error>());
        if let Some(tls_error) = tls_error {
            Self::misconfiguration(StoreErrorKind::Tls, format!("TLS failed: {tls_error}"))
        } else if error.kind() == io::ErrorKind::TimedOut {
            Self::timeout()
        } else {
            Self::outage(error.to_string())
        }
    }
}

impl From<&ServerError> for Fault {
    fn from(error: &ServerError) -> Self {
        // Before 7.0, an error inside a script has its code in the middle of the text.
        let message = format!("{} {}", error.code(), error.details().unwrap_or_default());
        let is_denied = AUTHENTICATION_MARKERS
            .iter()
            .any(|marker| message.contains(marker));
        let is_misconfiguration = is_denied || message.contains("unknown command");
        let is_outage = OUTAGE_MARKERS.iter().any(|code| message.contains(code));
        let quote: String = message
            .chars()
            .filter(|c| !c.is_control())
            .take(MAX_QUOTE_CHARS)
            .collect();
        let message = match error.code() {
            "NOAUTH" => "the server needs a password, but the URL has none".into(),
            _ => quote,
        };
        Self {
            message,
            kind: if is_denied {
                StoreErrorKind::Authentication
            } else {
                StoreErrorKind::Server
            },
            is_misconfiguration,
            may_have_run: !is_misconfiguration && !is_outage,
            is_timeout: false,
        }
    }
}
