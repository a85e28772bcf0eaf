//! The tower layers' settings, nested and around other layers, and under tonic.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::connect_info::MockConnectInfo;
use axum::http::{Method, Request, Response, StatusCode};
use axum::response::AppendHeaders;
use axum::routing::{any, get};
use limitry::{Key, LimitLayer, ManualClock, Reason, Registry};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{Layer, ServiceBuilder, ServiceExt};

use crate::support::secs;
use crate::watching::capture_log;

/// Returns a registry with `rules`, in which `; ` separates lines, and its manual clock.
fn load_registry(rules: &str) -> (Registry, ManualClock) {
    let clock = ManualClock::new();
    (
        Registry::with_clock(rules.replace("; ", "\n"), &clock).unwrap(),
        clock,
    )
}

fn create_request(headers: &[(&str, &str)]) -> Request<Body> {
    let request = Request::builder().extension(SocketAddr::from(([192, 0, 2, 1], 1)));
    let request = headers.iter().fold(request, |request, &(name, value)| {
        request.header(name, value)
    });
    request.body(Body::empty()).unwrap()
}

/// Returns the status of `response` and the values of its rate-limit headers, separated by spaces.
fn summarize_response<B>(response: &Response<B>) -> String {
    let names = [
        "x-ratelimit-limit",
        "x-ratelimit-remaining",
        "x-ratelimit-reset",
        "retry-after",
    ];
    let values = names
        .iter()
        .flat_map(|&name| response.headers().get_all(name));
    let values: Vec<_> = values.map(|value| value.to_str().unwrap()).collect();
    format!("{} {}", response.status().as_u16(), values.join(" "))
        .trim_end()
        .to_owned()
}

async fn send_request(router: &Router, headers: &[(&str, &str)]) -> String {
    summarize_response(
        &router
            .clone()
            .oneshot(create_request(headers))
            .await
            .unwrap(),
    )
}

fn create_router() -> Router {
    Router::new().route("/", any(async || "served"))
}

fn create_user_layer(registry: &Registry, name: &str) -> LimitLayer {
    LimitLayer::keyed_by(registry.limit(name), |request| {
        Some(Key::Bytes(request.headers.get("user")?.as_bytes()))
    })
}

#[tokio::test]
async fn an_inner_denial_consumes_nothing_of_the_outer_limit() {
    for outer in [
        "rules = 'token-bucket 3/h'",
        "rules = 'fixed-window 3/h'",
        "rules = 'sliding-window 3/h'",
        "rules = ['sliding-window 3/h', 'fixed-window 9/day', 'in-flight 1']",
        "rules = ['token-bucket 3/h', 'fixed-window 9/day']; exempt = 'monitor'",
        "rules = 'token-bucket 1/day'; plans.pro = 'token-bucket 3/h'",
    ] {
        let (registry, clock) = load_registry(&format!(
            "limit.in.rules = 'gcra 1/300ms'; [limit.out]; {outer}"
        ));
        let layer = |name| LimitLayer::new(registry.limit(name));
        let router = create_router()
            .layer(layer("in"))
            .layer(layer("out").with_plan(|_| Some("pro")));
        for round in 0..3 {
            assert!(
                send_request(&router, &[]).await.starts_with("200"),
                "{outer}"
            );
            for _ in 0..if round < 2 { 5 } else { 0 } {
                assert_eq!(send_request(&router, &[]).await, "429 1 0 1 1", "{outer}");
            }
            clock.advance(secs(1.0));
        }
        assert!(
            send_request(&router, &[]).await.starts_with("429 3 0"),
            "{outer}"
        );
    }
}

#[tokio::test]
async fn a_late_denial_does_not_credit_the_next_window() {
    let (registry, clock) =
        load_registry("limit.out.rules = 'fixed-window 2/h'; limit.in.mode = 'block'");
    let limit = registry.limit("out");
    let key = "alice";
    assert!(limit.check(key).is_allowed());
    let concurrent_limit = limit.clone();
    let intermediate_layer = tower::util::MapRequestLayer::new(move |request: Request<Body>| {
        clock.advance(secs(3600.0));
        assert!(concurrent_limit.check_n(key, 2).is_allowed());
        request
    });
    let router = create_router()
        .layer(create_user_layer(&registry, "in"))
        .layer(intermediate_layer);
    send_request(
        &router.layer(create_user_layer(&registry, "out")),
        &[("user", key)],
    )
    .await;
    assert_eq!(limit.peek(key).remaining(), 0);
}

#[tokio::test]
async fn one_set_of_headers_is_sent_and_it_is_the_tighter() {
    for (handler_headers, expected) in [
        (
            &[("limit", "50"), ("remaining", "2"), ("reset", "7")][..],
            "200 50 2 7",
        ),
        (
            &[("limit", "50"), ("remaining", "49"), ("reset", "7")],
            "200 10 9 360",
        ),
        (&[("limit", "50"), ("reset", "7")], "200 10 9 360"),
        (&[("limit", "50"), ("remaining", "many")], "200 10 9 360"),
        (
            &[
                ("limit", "8"),
                ("remaining", "7"),
                ("limit", "5"),
                ("remaining", "3"),
            ],
            "200 5 3",
        ),
    ] {
        let lines = handler_headers
            .iter()
            .map(|&(name, value)| (format!("x-ratelimit-{name}"), value));
        let lines = AppendHeaders(lines.collect::<Vec<_>>());
        let limit = LimitLayer::new(load_registry("limit.a.rules = 'gcra 10/h'").0.limit("a"));
        let router = Router::new()
            .route("/", get(async move || lines))
            .layer(limit);
        assert_eq!(send_request(&router, &[]).await, expected);
    }
}

#[tokio::test]
async fn a_layer_uses_its_cost_skip_and_refusal_functions() {
    let (registry, _clock) = load_registry("limit.a.rules = 'gcra 10/100s'");
    let layer = LimitLayer::new(registry.limit("a"))
        .with_cost(|request| request.headers.get_all("item").iter().count() as u64 * 4)
        .with_skip(|request| request.method == Method::OPTIONS)
        .with_refusal(|_, decision| {
            assert_eq!(decision.reason(), Some(Reason::OverLimit));
            Response::builder()
                .status(StatusCode::PAYMENT_REQUIRED)
                .body(Body::empty())
                .unwrap()
        });
    let router = create_router().layer(layer);
    assert_eq!(
        send_request(&router, &[("item", "a"), ("item", "b")]).await,
        "200 10 2 80"
    );
    assert_eq!(
        send_request(&router, &[("item", "a")]).await,
        "402 10 2 20 20"
    );
    let mut preflight = create_request(&[("item", "a")]);
    *preflight.method_mut() = Method::OPTIONS;
    assert_eq!(
        summarize_response(&router.oneshot(preflight).await.unwrap()),
        "200"
    );
}

#[tokio::test]
async fn several_limits_are_all_or_nothing() {
    let (registry, _clock) = load_registry(
        "limit.site.rules = 'gcra 3/30s'; limit.watched = { rules = 'gcra 1/h', mode = 'shadow' }; \
         limit.user = { rules = ['gcra 9/day', 'gcra 1/min'], blocked = 'mallory' }",
    );
    let layer = create_user_layer(&registry, "absent")
        .with_skip(|request| !request.headers.contains_key("odd"))
        .and(LimitLayer::new(registry.limit("watched")))
        .and(LimitLayer::new(registry.limit("site")))
        .and(create_user_layer(&registry, "user"))
        .with_refusal(|_, denial| {
            // The status encodes the denying limit's index in its tens digit, and the rule's in its
            // units.
            let status_offset =
                denial.refused_by().unwrap() * 10 + denial.refusing_rule().unwrap_or(9);
            Response::builder()
                .status(400 + status_offset as u16)
                .body(Body::empty())
                .unwrap()
        });
    let router = create_router().layer(layer);
    for (user, expected) in [
        ("alice", "200 1 0 60"),
        ("alice", "431 1 0 60 60"),
        ("mallory", "439 0 0 60 60"),
        ("bob", "200 1 0 60"),
        ("carol", "200 3 0 30"),
        ("dave", "420 3 0 10 10"),
        ("alice", "431 1 0 60 60"),
    ] {
        assert_eq!(
            send_request(&router, &[("user", user)]).await,
            expected,
            "{user}"
        );
    }
    assert_eq!(send_request(&router, &[("odd", "")]).await, "500");
    assert!(registry.limit("user").peek("dave").is_allowed());
    assert!(
        registry
            .metrics()
            .contains("limit=\"watched\",outcome=\"would_refuse\"} 2\n")
    );
}

#[tokio::test]
async fn several_limits_delay_hold_permits_and_refund() {
    let (registry, clock) = load_registry(
        "limit.site.rules = 'leaky-bucket 1/s queue 9'; limit.user.rules = ['gcra 5/day', 'in-flight 1']",
    );
    let both = LimitLayer::new(registry.limit("site")).and(create_user_layer(&registry, "user"));
    let router = create_router().layer(both);
    let start = |user| tokio::spawn(router.clone().oneshot(create_request(&[("user", user)])));
    let get_remaining = |user| registry.limit("user").peek(user).remaining();
    let first = start("alice").await.unwrap().unwrap();
    assert_eq!(
        send_request(&router, &[("user", "alice")]).await,
        "429 1 0 1 1"
    );
    drop(first);

    let kept_request = start("alice");
    let aborted_request = start("bob");
    tokio::time::sleep(Duration::from_millis(50)).await;
    assert!(!kept_request.is_finished() && registry.limit("user").enter("bob", 1).is_err());
    aborted_request.abort();
    assert!(aborted_request.await.is_err() && get_remaining("bob") == 5);
    clock.advance(secs(1.0));
    assert_eq!(kept_request.await.unwrap().unwrap().status(), 200);
    assert_eq!(get_remaining("alice"), 3);
}

#[tokio::test]
async fn a_delayed_request_reserves_no_capacity_of_the_inner_service() {
    let (registry, clock) = load_registry("limit.a.rules = 'leaky-bucket 1/h queue 2'");
    let service = ServiceBuilder::new()
        .layer(create_user_layer(&registry, "a"))
        .concurrency_limit(1)
        .service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    let start = |user| tokio::spawn(service.clone().oneshot(create_request(&[("user", user)])));
    start("alice").await.unwrap().unwrap();
    let delayed_request = start("alice");
    let mut connection = service.clone();
    tokio::task::yield_now().await;
    let ready = connection.ready();
    let ready = tokio::time::timeout(secs(5.0), ready)
        .await
        .unwrap()
        .unwrap();
    let denial = tower::Service::call(ready, create_request(&[("user", "alice")]))
        .await
        .unwrap();
    assert_eq!(denial.status(), 429);
    let other = tokio::time::timeout(secs(5.0), start("bob")).await.unwrap();
    assert!(other.unwrap().unwrap().status() == 200 && !delayed_request.is_finished());
    clock.advance(secs(3600.0));
    assert_eq!(delayed_request.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn the_client_is_read_from_mock_connect_info_and_the_configured_header() {
    let count_messages = capture_log();
    let (registry, _clock) = load_registry(
        "limit.a.rules = 'gcra 1/h'; [http]; trusted_proxies = '10.0.0.9'; client_header = 'X-Tested-IP'",
    );
    let limited = create_router().layer(LimitLayer::new(registry.limit("a")));
    let router = limited.layer(MockConnectInfo(SocketAddr::from(([10, 0, 0, 9], 1))));
    for (name, status) in [
        ("x-tested-ip", 200),
        ("x-tested-ip", 429),
        ("x-forwarded-for", 200),
    ] {
        assert_eq!(count_messages(&["x-tested-ip"]), 0);
        let request = Request::builder()
            .header(name, "198.51.100.1")
            .body(Body::empty());
        assert_eq!(
            router
                .clone()
                .oneshot(request.unwrap())
                .await
                .unwrap()
                .status(),
            status
        );
    }
    assert!(
        !registry
            .limit("a")
            .peek(crate::parse_ip("10.0.0.9"))
            .is_allowed()
    );
    assert_eq!(count_messages(&["x-tested-ip", "client_header"]), 1);
}

#[tokio::test]
async fn a_tonic_client_gets_resource_exhausted_and_a_retry_delay() {
    let (registry, _clock) = load_registry("limit.a.rules = 'gcra 2/3s'");
    let incoming = tonic::transport::server::TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    let (_reporter, health) = tonic_health::server::health_reporter();
    let absent =
        create_user_layer(&registry, "b").with_skip(|call| !call.headers.contains_key("user"));
    let mut server =
        tonic::transport::Server::builder().layer(LimitLayer::new(registry.limit("a")));
    tokio::spawn(
        server
            .add_service(absent.layer(health))
            .serve_with_incoming(incoming),
    );

    let channel = tonic::transport::Endpoint::new(url)
        .unwrap()
        .connect()
        .await
        .unwrap();
    let mut client = HealthClient::new(channel);
    let health_request = HealthCheckRequest::default();
    let mut misconfigured_request = tonic::Request::new(health_request.clone());
    misconfigured_request
        .metadata_mut()
        .insert("user", "alice".parse().unwrap());
    assert_eq!(
        client
            .check(misconfigured_request)
            .await
            .unwrap_err()
            .code(),
        tonic::Code::Internal
    );
    let response = client.check(health_request.clone()).await.unwrap();
    assert_eq!(
        response.metadata().get("x-ratelimit-remaining").unwrap(),
        "1"
    );
    assert!(
        client
            .watch(health_request.clone())
            .await
            .unwrap()
            .get_mut()
            .message()
            .await
            .is_ok()
    );
    let denials = [
        client.check(health_request.clone()).await.unwrap_err(),
        client.watch(health_request).await.unwrap_err(),
    ];
    for denial in denials {
        assert_eq!(denial.code(), tonic::Code::ResourceExhausted);
        assert_eq!(
            denial.metadata().get("grpc-retry-pushback-ms").unwrap(),
            "1500"
        );
    }
}
