//! The settings that a layer shares with its services and their futures.

use std::fmt;
use std::sync::Arc;

use super::extractor::Extractor;

pub(super) struct Settings<R> {
    /// One for each limit. Never empty.
    pub(super) extractors: Vec<Extractor>,
    pub(super) is_unix_socket: bool,
    /// Creates the response to a denied request.
    pub(super) refusal: Arc<R>,
}

impl<R> Settings<R> {
    /// Returns a copy of these settings with another `refusal`.
    pub(super) fn with_refusal<F>(&self, refusal: Arc<F>) -> Settings<F> {
        Settings {
            extractors: self.extractors.clone(),
            is_unix_socket: self.is_unix_socket,
            refusal,
        }
    }
}

impl<R> fmt::Debug for Settings<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LimitLayer")?;
        f.debug_list()
            .entries(self.extractors.iter().map(|extractor| &extractor.limit))
            .finish()
    }
}
