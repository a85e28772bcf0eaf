//! A load shedder in the rules file, the metrics and the tower layer.

use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, Response, StatusCode};
use axum::routing::any;
use limitry::{
    LimitLayer, LoadShedder, ManualClock, PermitRequest, Priority, Registry, ShedderLayer,
    ShedderPermit,
};
use tower::ServiceExt;

use crate::get_metric;
use crate::support::secs;

fn take_all_permits(shedder: &LoadShedder) -> Vec<ShedderPermit<'_>> {
    let acquire = |_| shedder.acquire(PermitRequest::default()).unwrap();
    (0..shedder.snapshot().limit).map(acquire).collect()
}

/// Sends a request with `headers` to `router`, in a new task, and waits until `shedder` has queued it.
async fn queue_request(
    router: &Router,
    shedder: &LoadShedder,
    headers: &[(&str, &str)],
) -> tokio::task::JoinHandle<Response<Body>> {
    let request = (headers.iter()).fold(Request::builder(), |request, &(name, value)| {
        request.header(name, value)
    });
    let response = router.clone().oneshot(request.body(Body::empty()).unwrap());
    let queue_length = shedder.snapshot().queue_length;
    let task = tokio::spawn(async { response.await.unwrap() });
    while shedder.snapshot().queue_length == queue_length {
        tokio::task::yield_now().await;
    }
    task
}

fn create_router(layer: ShedderLayer) -> Router {
    Router::new()
        .route("/", any(async || "served"))
        .layer(layer)
}

#[test]
fn a_shedder_is_in_the_metrics_and_keeps_its_state_through_reloads() {
    let registry = Registry::new("[shedder.server]").unwrap();
    assert!(registry.has_load_shedder("server") && !registry.has_load_shedder("other"));
    assert_eq!(
        get_metric(&registry, "shedder_limit{shedder=\"server\"}"),
        20.0
    );
    let shedder = registry.load_shedder("server");
    let _permit = shedder.acquire(PermitRequest::default()).unwrap();
    registry.reload("[limit]").unwrap();
    assert!(!registry.has_load_shedder("server"));
    assert_eq!(registry.load_shedder("server").snapshot().in_flight, 1);
    let series = "shedder_calls_total{shedder=\"server\",outcome=\"admitted\"}";
    assert_eq!(get_metric(&registry, series), 1.0);
}

#[test]
fn bad_settings_name_their_cause() {
    for (rules, expected) in [
        (
            "[shedder.server]\nlimit = 5",
            "line 2: in shedder \"server\", \"limit\" is not a setting",
        ),
        (
            "guard.a.max_concurrent = 'automatic'",
            "or \"auto\", not \"automatic\"",
        ),
        ("guard.a.max_retries = 101", "\"max_retries\" must be"),
    ] {
        let message = Registry::new(rules).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let registry = Registry::new("guard.a = { max_concurrent = 'auto', max_retries = 2 }").unwrap();
    let settings = registry.guard("a").settings();
    assert!(settings.auto_concurrency && settings.max_retries == 2);
    assert_eq!(
        get_metric(&registry, "guard_max_concurrent{guard=\"a\"}"),
        20.0
    );
}

#[tokio::test]
async fn a_shed_request_gets_its_protocols_error_and_its_tokens_back() {
    let clock = ManualClock::new();
    let registry = Registry::with_clock("limit.a.rules = 'fixed-window 9/day'", &clock).unwrap();
    let shedder = registry.load_shedder("server");
    let router =
        create_router(ShedderLayer::new(shedder.clone()))
            .layer(LimitLayer::keyed_by_owned(registry.limit("a"), |_| {
                Some("key")
            }));
    let _permits = take_all_permits(&shedder);
    let plain = queue_request(&router, &shedder, &[]).await;
    let grpc = queue_request(&router, &shedder, &[("content-type", "application/grpc")]).await;
    let stream_type = ("content-type", "application/connect+json");
    let connect = queue_request(&router, &shedder, &[stream_type]).await;
    clock.advance(secs(1.0));

    let plain = plain.await.unwrap();
    assert_eq!(plain.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(plain.headers()["retry-after"], "1");
    let grpc = grpc.await.unwrap();
    assert_eq!(grpc.headers()["grpc-status"], "14");
    assert_eq!(grpc.headers()["grpc-retry-pushback-ms"], "1000");
    let body = to_bytes(connect.await.unwrap().into_body(), 1000)
        .await
        .unwrap();
    assert_eq!(usize::from(body[4]), body.len() - 5);
    let message: serde_json::Value = serde_json::from_slice(&body[5..]).unwrap();
    assert_eq!(message["error"]["code"], "unavailable");
    assert_eq!(registry.limit("a").peek("key").remaining(), 9);
}

#[tokio::test]
async fn the_layer_reads_priorities_and_deadlines_and_takes_one_permit_when_nested() {
    let clock = ManualClock::new();
    let shedder = LoadShedder::with_clock(&clock);
    let layer = ShedderLayer::new(shedder.clone())
        .with_skip(|request| request.headers.contains_key("skip"))
        .with_priority(|request| match request.headers.get("urgent") {
            Some(_) => Priority::High,
            None => Priority::Normal,
        });
    let router = create_router(layer.clone()).layer(layer);
    let mut permits = take_all_permits(&shedder);
    let skipped = Request::builder().header("skip", "1").body(Body::empty());
    let skipped = router.clone().oneshot(skipped.unwrap()).await.unwrap();
    assert_eq!(skipped.status(), StatusCode::OK);

    let hasty = queue_request(&router, &shedder, &[("grpc-timeout", "50m")]).await;
    let cancelled = queue_request(&router, &shedder, &[]).await;
    clock.advance(Duration::from_millis(50));
    assert_eq!(
        hasty.await.unwrap().status(),
        StatusCode::SERVICE_UNAVAILABLE
    );
    // The urgent request overtakes this one, which is never polled.
    let blocker = shedder.start_acquiring(PermitRequest::default());
    cancelled.abort();
    assert!(cancelled.await.is_err());
    let urgent = queue_request(&router, &shedder, &[("urgent", "1")]).await;
    permits.pop();
    assert_eq!(urgent.await.unwrap().status(), StatusCode::OK);
    drop(blocker);
    let snapshot = shedder.snapshot();
    assert_eq!((snapshot.in_flight, snapshot.queue_length), (19, 0));
}
