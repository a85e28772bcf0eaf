//! Contenders that call HTTP middleware in this process, around a service that does no work.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderName, HeaderValue, Request, Response};
use governor::middleware::StateInformationMiddleware;
use limitry::LimitLayer;
use tower::{Layer, Service};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::PeerIpKeyExtractor;

use crate::contender::Contender;
use crate::load::{self, BURST, RULE};
use crate::peers;

#[derive(Clone)]
struct EmptyService {
    /// How many of `HEADER_NAMES` the service sends, with constant values. tower-governor sends
    /// only two itself.
    header_count: usize,
}

static HEADER_NAMES: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-reset"),
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
];

impl Service<Request<Body>> for EmptyService {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        let mut response = Response::default();
        for name in &HEADER_NAMES[..self.header_count] {
            response
                .headers_mut()
                .insert(name, const { HeaderValue::from_static("60") });
        }
        ready(Ok(response))
    }
}

/// Returns a function that sends a request from an address to a clone of `service`, as a server
/// would. The function returns whether the status is 2xx.
fn create_request_sender<S, B>(service: S) -> impl Fn(&SocketAddr) -> bool + Sync
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Sync,
{
    move |&peer| {
        let mut request = Request::new(Body::empty());
        request.extensions_mut().insert(ConnectInfo(peer));
        let future = pin!(service.clone().call(request));
        let result = std::hint::black_box(future.poll(&mut Context::from_waker(Waker::noop())));
        matches!(result, Poll::Ready(Ok(response)) if response.status().is_success())
    }
}

pub fn create_limitry_layer() -> LimitLayer {
    LimitLayer::new(peers::create_named_limit(RULE))
}

pub fn create_governor_layer() -> GovernorLayer<PeerIpKeyExtractor, StateInformationMiddleware, Body>
{
    let mut builder = GovernorConfigBuilder::default();
    GovernorLayer::new(
        builder
            .per_second(60)
            .burst_size(BURST)
            .use_headers()
            .finish()
            .expect("the quota is invalid"),
    )
}

pub fn create_client_addresses(count: usize) -> Vec<SocketAddr> {
    let to_address = |number: u64| SocketAddr::from((Ipv4Addr::from_bits(number as u32), 4711));
    load::create_requests::<u64>(count)
        .into_iter()
        .map(to_address)
        .collect()
}

/// The rules of limitry's middleware. The peers have only a rate.
#[derive(Clone, Copy)]
pub enum Rules {
    Rate,
    RateAndPermit,
}

pub fn create_contenders(
    requests: &[SocketAddr],
    client_count: usize,
    rules: Rules,
) -> Vec<Contender<'_>> {
    let (layer, go_handler) = match rules {
        Rules::Rate => (create_limitry_layer(), "limited"),
        Rules::RateAndPermit => (
            LimitLayer::new(peers::create_named_limit(&format!("{RULE}; in-flight 5"))),
            "permit",
        ),
    };
    let start_go_contender = |name, handler| {
        Contender::from_program(name, "bench-go-web", &[handler, &client_count.to_string()])
    };
    vec![
        Contender::new(
            "Rust",
            requests,
            true,
            create_request_sender(layer.layer(EmptyService { header_count: 0 })),
        ),
        Contender::new(
            "tower-governor",
            requests,
            true,
            create_request_sender(create_governor_layer().layer(EmptyService { header_count: 1 })),
        ),
        Contender::new(
            "floor",
            requests,
            true,
            create_request_sender(EmptyService { header_count: 3 }),
        ),
        start_go_contender("Go", go_handler),
        start_go_contender("httprate", "peer"),
    ]
}
