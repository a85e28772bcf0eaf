//! Serves [`Registry::admin`].

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{Method, Request, Response};
use tower_service::Service;

use crate::Registry;

/// A tower service that serves [`Registry::admin`]: a registry's limits, their most denied keys,
/// and one key's state. The service does no authentication, and keys can be secrets, so mount it
/// where only operators can reach it.
///
/// ```
/// let registry = limitry::Registry::new("limit.api.rules = ['token-bucket 100/s']")?;
/// let service = limitry::AdminService::new(registry);
/// let internal: axum::Router = axum::Router::new().route_service("/limits", service);
/// # Ok::<(), limitry::RegistryError>(())
/// ```
#[derive(Clone, Debug)]
pub struct AdminService(Registry);

impl AdminService {
    /// Creates the service for `registry`. The service changes no limit, and accepts only `GET` and
    /// `HEAD`.
    pub fn new(registry: Registry) -> Self {
        Self(registry)
    }
}

impl<B> Service<Request<B>> for AdminService {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let registry = self.0.clone();
        let query = request.uri().query().unwrap_or_default().to_owned();
        let is_read_method = [Method::GET, Method::HEAD].contains(request.method());
        Box::pin(async move {
            let (status, json) = if is_read_method {
                tokio::task::spawn_blocking(move || registry.admin(&query))
                    .await
                    .unwrap_or((500, String::new()))
            } else {
                (405, String::new())
            };
            let response = Response::builder()
                .status(status)
                .header(ALLOW, "GET, HEAD")
                .header(CACHE_CONTROL, "no-store")
                .header(CONTENT_TYPE, "application/json")
                .header(X_CONTENT_TYPE_OPTIONS, "nosniff");
            Ok(response.body(json).unwrap_or_default())
        })
    }
}
