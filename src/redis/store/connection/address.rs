//! A server's TCP address or Unix socket path.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::redis::store) enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Address {
    /// Returns the address that this server reported as `host` and `port`. An empty or `?` host
    /// means this server's host.
    pub(in crate::redis::store) fn resolve_reported(&self, host: &str, port: u16) -> Self {
        match (host, self) {
            ("" | "?", Self::Tcp(own_host, _)) => Self::Tcp(own_host.clone(), port),
            _ => Self::Tcp(host.trim_matches(['[', ']']).into(), port),
        }
    }

    pub(super) fn get_host(&self) -> Option<&str> {
        let Self::Tcp(host, _) = self else {
            return None;
        };
        Some(host)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "{}", path.display()),
        }
    }
}
