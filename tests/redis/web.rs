//! The tower layers, under shared limits.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use axum::routing::get;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use limitry::{BreakerState, Cause, LimitLayer, Outcome, OutgoingError, OutgoingLayer, Registry};
use tower::{Layer, ServiceExt};

use crate::server::Server;
use crate::support::secs;
use crate::wait_until;

fn load_registry(server: &Server, rules: &str) -> Registry {
    let redis = format!("redis = {{ url = '{}', deadline = '10s' }}", server.url());
    Registry::new(format!("{redis}\n{}", rules.replace("; ", "\n"))).unwrap()
}

fn create_request(url: &str) -> Request<Body> {
    let peer = SocketAddr::from(([192, 0, 2, 1], 1));
    Request::builder()
        .uri(url)
        .extension(peer)
        .body(Body::empty())
        .unwrap()
}

#[tokio::test]
async fn a_denial_by_another_limit_consumes_and_holds_nothing() {
    let server = Server::start(&[]);
    for (number, outer) in [
        "'gcra 3/day'",
        "['sliding-window 3/day', 'in-flight 1']",
        "['fixed-window 3/year', 'leaky-bucket 100/s', 'in-flight 1']",
    ]
    .into_iter()
    .enumerate()
    {
        for is_nested in [false, true] {
            let name = format!("{number}{is_nested}");
            let inner = "limit.in = { rules = 'gcra 1/day', shared = false }";
            let registry =
                load_registry(&server, &format!("limit.{name}.rules = {outer}; {inner}"));
            let [outer, inner] = [&*name, "in"].map(|name| LimitLayer::new(registry.limit(name)));
            let router = Router::new().route("/", get(async || "served"));
            let router = if is_nested {
                router.layer(inner).layer(outer)
            } else {
                router.layer(outer.and(inner))
            };
            let limit = registry.limit(&name);
            let key = std::net::Ipv4Addr::new(192, 0, 2, 1);
            let first = router.clone().oneshot(create_request("/")).await.unwrap();
            assert!(first.status() == 200 && limit.peek(key).is_allowed() == (number == 0));
            drop(first);
            for _ in 0..4 {
                assert_eq!(
                    router
                        .clone()
                        .oneshot(create_request("/"))
                        .await
                        .unwrap()
                        .status(),
                    429
                );
            }
            wait_until(&name, || {
                limit.peek(key).is_allowed() && limit.peek(key).remaining() == 2
            });
        }
    }
}

#[tokio::test]
async fn nodes_share_a_vendors_rate_and_their_waiting_trips_no_breaker() {
    let server = Server::start(&[]);
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let server_arrivals = arrivals.clone();
    let vendor = Router::new()
        .route(
            "/",
            get(async move || {
                server_arrivals.lock().unwrap().push(Instant::now());
                vec![7; 200_000]
            }),
        )
        .route("/down", get(async || (StatusCode::BAD_GATEWAY, "sorry")))
        .route("/hung", get(std::future::pending::<()>));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, vendor).await });

    let rules =
        "limit.v.rules = 'leaky-bucket 100/s'; guard.v.max_concurrent = 100; guard.w.min_calls = 3";
    let nodes = [(); 3].map(|()| load_registry(&server, rules));
    let layer = |node: &Registry| OutgoingLayer::new(node.limit("v"), node.guard("v"));
    let client = Client::builder(TokioExecutor::new()).build_http();
    let mut calls = tokio::task::JoinSet::new();
    let start = Instant::now();
    for node in nodes.iter().cycle().take(150) {
        let call = layer(node)
            .layer(client.clone())
            .oneshot(create_request(&url));
        calls.spawn(async {
            to_bytes(Body::new(call.await.unwrap()), usize::MAX)
                .await
                .unwrap()
        });
    }
    assert!(
        calls
            .join_all()
            .await
            .iter()
            .all(|body| body.len() == 200_000)
    );
    for (index, &arrival) in arrivals.lock().unwrap().iter().enumerate() {
        assert!(
            arrival >= start + secs(index as f64 * 0.0099),
            "call {index} was early"
        );
    }
    for node in &nodes {
        let snapshot = node.guard("v").snapshot();
        assert_eq!(
            (snapshot.count(Outcome::Success), snapshot.state()),
            (50, BreakerState::Closed)
        );
    }

    let call = |path| {
        OutgoingLayer::new(nodes[0].limit("v"), nodes[0].guard("w"))
            .layer(client.clone())
            .oneshot(create_request(&format!("{url}{path}")))
    };
    let get_cause = |error| {
        if let OutgoingError::Guarded(error) = error {
            Some(error.cause)
        } else {
            None
        }
    };
    assert!(matches!(
        get_cause(call("/hung").await.unwrap_err()),
        Some(Cause::Timeout)
    ));
    for _ in 0..2 {
        let response = call("/down").await.unwrap();
        assert_eq!(to_bytes(Body::new(response), 99).await.unwrap(), "sorry");
    }
    assert!(matches!(
        get_cause(call("/").await.unwrap_err()),
        Some(Cause::ShortCircuited)
    ));
    let _ = nodes[1].limit("v").charge("127.0.0.1", 1000);
    let short_wait_service = layer(&nodes[1]).with_max_wait(secs(1.0)).layer(client);
    assert!(
        get_cause(
            short_wait_service
                .oneshot(create_request(&url))
                .await
                .unwrap_err()
        )
        .is_none()
    );
}

#[tokio::test]
async fn an_outgoing_call_waits_for_a_permit_and_an_unsent_call_consumes_nothing() {
    let server = Server::start(&[]);
    let vendor = tower::service_fn(async |request: Request<Body>| {
        let status = if request.uri().path() == "/down" {
            502
        } else {
            200
        };
        axum::http::Response::builder()
            .status(status)
            .body(Body::from("hello"))
    });
    for (number, rules) in ["['gcra 9/day', 'in-flight 1']", "'sliding-window 9/day'"]
        .iter()
        .enumerate()
    {
        for is_shared in [false, true] {
            let limit = format!("limit.v{number} = {{ rules = {rules}, shared = {is_shared} }}");
            let registry = load_registry(&server, &format!("{limit}; guard.v.min_calls = 3"));
            let limit = registry.limit(&format!("v{number}"));
            let layer = OutgoingLayer::new(limit.clone(), registry.guard("v"));
            let call = |path| {
                layer
                    .layer(vendor)
                    .oneshot(create_request(&format!("http://v{path}")))
            };
            let first = call("/").await.unwrap();
            let mut second = Box::pin(call("/down"));
            if number == 0 {
                assert!(tokio::time::timeout(secs(0.1), &mut second).await.is_err());
            }
            assert_eq!(to_bytes(Body::new(first), 9).await.unwrap(), "hello");
            assert_eq!(second.await.unwrap().status(), 502);
            assert_eq!(call("/down").await.unwrap().status(), 502);
            for _ in 0..9 {
                assert!(matches!(call("/").await, Err(OutgoingError::Guarded(_))));
            }
            wait_until(rules, || limit.peek_n("v", 0).remaining() == 6);
        }
    }
}

#[tokio::test]
async fn a_permit_does_not_queue_behind_its_own_token() {
    for is_redis_up in [true, false] {
        let server = if is_redis_up {
            Server::start(&[])
        } else {
            Server::stopped(&[])
        };
        let registry = load_registry(
            &server,
            "limit.paced.rules = ['leaky-bucket 1/h queue 99', 'in-flight 1']; limit.other.rules = 'gcra 9/s'",
        );
        let [paced, other] = ["paced", "other"].map(|name| LimitLayer::new(registry.limit(name)));
        let router = Router::new()
            .route("/", get(async || "served"))
            .layer(paced.and(other));
        let response = tokio::time::timeout(secs(20.0), router.oneshot(create_request("/"))).await;
        let response = response.expect("the request has no delay").unwrap();
        assert_eq!(response.status(), 200, "Redis is up: {is_redis_up}");

        // The response holds the permit.
        let limit = registry.limit("paced");
        let key = std::net::Ipv4Addr::new(192, 0, 2, 1);
        assert_eq!(
            limit.peek_n(key, 0).reason(),
            Some(limitry::Reason::InFlight)
        );
        drop(response);
        wait_until("the permit is released", || {
            limit.peek_n(key, 0).is_allowed()
        });
    }
}

#[tokio::test]
async fn a_higher_inner_cost_is_charged_once_and_keeps_one_permit() {
    let server = Server::start(&[]);
    let registry = load_registry(&server, "limit.a.rules = ['gcra 10/day', 'in-flight 1']");
    let [outer, inner] = ["a", "a"].map(|name| LimitLayer::new(registry.limit(name)));
    let router = Router::new().route("/", get(async || "served"));
    let router = router.layer(inner.with_cost(|_| 3)).layer(outer);
    for expected in [200, 200, 200, 429, 429] {
        assert_eq!(
            router
                .clone()
                .oneshot(create_request("/"))
                .await
                .unwrap()
                .status(),
            expected
        );
    }
    let decision = registry
        .limit("a")
        .peek(std::net::Ipv4Addr::new(192, 0, 2, 1));
    assert_eq!((decision.is_allowed(), decision.remaining()), (true, 1));
}
