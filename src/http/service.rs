//! The tower service for incoming requests, and its response future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Request, Response};
use tower_service::Service;

use super::admission::{Admission, AdmissionFuture};
use super::body::LimitBody;
use super::denial::{DenialMarker, Refusal, create_denial_response};
use super::response::write_headers;
use super::settings::Settings;

/// A service under a [`LimitLayer`](crate::LimitLayer).
pub struct LimitService<S, R = ()> {
    pub(super) inner: S,
    pub(super) settings: Arc<Settings<R>>,
}

impl<S, R, In, Out> Service<Request<In>> for LimitService<S, R>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    R: Refusal<Out>,
    Out: Default,
{
    type Response = Response<LimitBody<Out>>;
    type Error = S::Error;
    type Future = LimitFuture<S, In, R>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut parts, body) = request.into_parts();
        let settings = self.settings.clone();
        let admission_result = match settings.evaluate_request(&parts) {
            Ok(admission) if admission.decision.is_allowed() => {
                admission.record_charges(&mut parts.extensions);
                let future = self.inner.call(Request::from_parts(parts, body));
                return LimitFuture {
                    stage: Stage::Serving { future, admission },
                    settings,
                };
            }
            admission_result => admission_result,
        };
        // Any capacity that the inner service reserved in `poll_ready` moves with the request.
        let unreserved_inner = self.inner.clone();
        let inner = std::mem::replace(&mut self.inner, unreserved_inner);
        let waiting = Some(Box::new(Waiting {
            admission_result,
            inner,
            parts,
            body,
        }));
        LimitFuture {
            stage: Stage::Waiting { waiting },
            settings,
        }
    }
}

/// A request that has not reached the inner service.
struct Waiting<S, In> {
    admission_result: Result<Admission, AdmissionFuture>,
    inner: S,
    parts: Parts,
    body: In,
}

pin_project_lite::pin_project! {
    /// A [`LimitService`]'s response.
    pub struct LimitFuture<S, In, R = ()> where S: Service<Request<In>> {
        #[pin]
        stage: Stage<S, In>,
settings: Arc<Settings<R>>,
    }
}

pin_project_lite::pin_project! {
    #[project = Projection]
    enum Stage<S, In> where S: Service<Request<In>> {
        Waiting { waiting: Option<Box<Waiting<S, In>>> },
        Serving { #[pin] future: S::Future, admission: Admission },
    }
}

impl<S: Service<Request<In>> + Clone, In> Waiting<S, In> {
    /// Completes when the request is denied, or when it is admitted and the inner service is ready.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        if let Err(pending) = &mut self.admission_result {
            let Poll::Ready(admission) = pending.as_mut().poll(context) else {
                // A clone has reserved no capacity, so one client's delay blocks no other client.
                self.inner = self.inner.clone();
                return Poll::Pending;
            };
            self.admission_result = Ok(admission);
        }
        match &self.admission_result {
            Ok(admission) if admission.decision.is_allowed() => self.inner.poll_ready(context),
            _ => Poll::Ready(Ok(())),
        }
    }
}

impl<S, R, In, Out> Future for LimitFuture<S, In, R>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    R: Refusal<Out>,
    Out: Default,
{
    type Output = Result<Response<LimitBody<Out>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut stage = this.stage;
        let settings = &**this.settings;
        loop {
            match stage.as_mut().project() {
                Projection::Serving { future, admission } => {
                    let result = ready!(future.poll(context));
                    if result
                        .as_ref()
                        .is_ok_and(|inner| inner.extensions().get() == Some(&DenialMarker))
                    {
                        settings.refund_admission(admission);
                        return Poll::Ready(
                            result.map(|inner| inner.map(LimitBody::without_permit)),
                        );
                    }
                    let permit = admission.take_permit();
                    return Poll::Ready(result.map(|mut response| {
                        write_headers(admission.headers, response.headers_mut());
                        admission.named_headers.write(&mut response);
                        response.map(|body| LimitBody::new(body, permit))
                    }));
                }
                Projection::Waiting { waiting } => {
                    ready!(
                        waiting
                            .as_mut()
                            .expect("LimitFuture was polled after completion")
                            .poll(context)
                    )?;
                    let Some(Waiting {
                        admission_result: Ok(admission),
                        mut inner,
                        mut parts,
                        body,
                    }) = waiting.take().map(|waiting| *waiting)
                    else {
                        unreachable!("Waiting::poll completed without an admission")
                    };
                    if !admission.decision.is_allowed() {
                        let mut response = create_denial_response(
                            &parts,
                            admission.decision,
                            admission.headers,
                            &*settings.refusal,
                        );
                        admission.named_headers.write(&mut response);
                        return Poll::Ready(Ok(response));
                    }
                    admission.record_charges(&mut parts.extensions);
                    let future = inner.call(Request::from_parts(parts, body));
                    stage.set(Stage::Serving { future, admission });
                }
            }
        }
    }
}

impl<S: Clone, R> Clone for LimitService<S, R> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            settings: self.settings.clone(),
        }
    }
}

impl<S: fmt::Debug, R> fmt::Debug for LimitService<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LimitService")
            .field(&self.inner)
            .field(&self.settings)
            .finish()
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, R> tonic::server::NamedService for LimitService<S, R> {
    const NAME: &'static str = S::NAME;
}
