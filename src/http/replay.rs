//! Copies an outgoing request that is safe to send again.

use std::any::{Any, type_name};
use std::sync::{Arc, Once};

use bytes::Bytes;
use http::Request;
use http_body_util::{Empty, Full};

type CopyFunction = dyn Fn(&dyn Any) -> Option<Box<dyn Any>> + Send + Sync;

/// A function for each type of body that can be copied. A service's body type need not implement
/// `Clone`, so the type is looked up at run time.
#[derive(Clone)]
pub(super) struct BodyCopiers(Vec<Arc<CopyFunction>>);

impl BodyCopiers {
    pub(super) fn new() -> Self {
        fn clone_body<B: Clone>(body: &B) -> Option<B> {
            Some(body.clone())
        }
        let mut copiers = Self(Vec::new());
        copiers.add(clone_body::<()>);
        copiers.add(clone_body::<String>);
        copiers.add(clone_body::<Vec<u8>>);
        copiers.add(clone_body::<Bytes>);
        copiers.add(clone_body::<Empty<Bytes>>);
        copiers.add(clone_body::<Full<Bytes>>);
        #[cfg(feature = "axum")]
        copiers.add(|body: &axum::body::Body| {
            http_body::Body::is_end_stream(body).then(axum::body::Body::empty)
        });
        copiers
    }

    pub(super) fn add<B: 'static>(
        &mut self,
        copy: impl Fn(&B) -> Option<B> + Send + Sync + 'static,
    ) {
        let copy_any =
            move |body: &dyn Any| Some(Box::new(copy(body.downcast_ref()?)?) as Box<dyn Any>);
        self.0.push(Arc::new(copy_any));
    }

    /// Returns a copy of `request`, if it is idempotent and its body can be copied.
    pub(super) fn copy_request<B: 'static>(&self, request: &Request<B>) -> Option<Request<B>> {
        let headers = request.headers();
        let is_idempotent = request.method().is_idempotent()
            || headers.contains_key("idempotency-key")
            || headers.contains_key("x-idempotency-key");
        if !is_idempotent {
            return None;
        }
        let Some(body) = self.0.iter().rev().find_map(|copy| copy(request.body())) else {
            static LOG_ONCE: Once = Once::new();
            LOG_ONCE.call_once(|| {
                log::warn!(
                    "a request is not retried, since its {} cannot be copied; see \
                     OutgoingLayer::with_body_copier",
                    type_name::<B>()
                );
            });
            return None;
        };
        let mut copy = Request::new(*body.downcast().ok()?);
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.version_mut() = request.version();
        *copy.headers_mut() = headers.clone();
        *copy.extensions_mut() = request.extensions().clone();
        Some(copy)
    }
}
