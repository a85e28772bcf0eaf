//! Outgoing calls through the tower layer: breakers and bulkheads for each host, and waits that end
//! at once.

#![cfg(feature = "tower")]

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use axum::http::{Request, Response};
use limitry::{BreakerState, Cause, ManualClock, Outcome, OutgoingError, OutgoingLayer, Registry};
use tokio::task::JoinSet;
use tower::{Layer, ServiceExt};

type Call = Pin<Box<dyn Future<Output = String> + Send>>;

fn create_layer(registry: &Registry) -> OutgoingLayer {
    OutgoingLayer::new(registry.limit("v"), registry.guard("v"))
}

/// Calls a vendor whose response depends on the path of `url`. The result is the status, or the
/// cause of the error.
fn start_call(layer: &OutgoingLayer, url: &str) -> Call {
    let vendor = tower::service_fn(async |request: Request<()>| {
        match request.uri().path() {
            "/hung" => std::future::pending().await,
            "/slow" | "/slow-error" => tokio::time::sleep(Duration::from_millis(150)).await,
            _ => {}
        }
        let status = if request.uri().path().ends_with("error") {
            503
        } else {
            200
        };
        Ok::<_, Infallible>(Response::builder().status(status).body(()).unwrap())
    });
    let response = layer
        .layer(vendor)
        .oneshot(Request::builder().uri(url).body(()).unwrap());
    Box::pin(async move {
        match response.await {
            Ok(response) => response.status().as_str().to_owned(),
            Err(OutgoingError::Limited(_)) => "limited".to_owned(),
            Err(OutgoingError::Guarded(error)) => format!("{:?}", error.cause),
        }
    })
}

/// Returns the result of `call` if it needs no wait, and otherwise "pending".
fn poll_once(call: &mut Call) -> String {
    match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => "pending".to_owned(),
    }
}

fn call_once(layer: &OutgoingLayer, url: &str) -> String {
    poll_once(&mut start_call(layer, url))
}

#[tokio::test]
async fn the_vendor_recipe_serves_every_call() {
    // The timeout is the only setting that differs from the recipe, for a busy machine.
    let rules = "limit.v.rules = ['leaky-bucket 100/s']\nguard.v.timeout = '30s'";
    let registry = Registry::new(rules).unwrap();
    let layer = create_layer(&registry);
    let calls: JoinSet<_> = (0..200)
        .map(|_| start_call(&layer, "http://v/slow"))
        .collect();
    assert_eq!(
        calls
            .join_all()
            .await
            .iter()
            .filter(|result| *result == "200")
            .count(),
        200
    );
    assert_eq!(registry.guard("v").snapshot().state(), BreakerState::Closed);
}

#[tokio::test]
async fn calls_that_waited_for_the_bulkhead_keep_the_rate() {
    let clock = ManualClock::new();
    let rules =
        "limit.v.rules = 'leaky-bucket 1/s'\nguard.v = { max_concurrent = 1, timeout = '1h' }";
    let layer = create_layer(&Registry::with_clock(rules, &clock).unwrap());
    let mut calls =
        ["hung", "", "", ""].map(|path| start_call(&layer, &format!("http://v/{path}")));
    assert_eq!(calls.each_mut().map(poll_once), ["pending"; 4]);
    clock.advance(Duration::from_secs(60));
    let [hung, mut waiters @ ..] = calls;
    assert_eq!(waiters.each_mut().map(poll_once), ["pending"; 3]);
    drop(hung);
    assert_eq!(
        waiters.each_mut().map(poll_once),
        ["200", "pending", "pending"]
    );
}

#[tokio::test]
async fn a_failing_or_hung_host_does_not_affect_another() {
    let registry = Registry::new("limit.v.rules = 'gcra 999/s'\nguard.v.timeout = '1h'").unwrap();
    let layer = create_layer(&registry);
    for _ in 0..20 {
        assert_eq!(call_once(&layer, "http://a/error"), "503");
    }
    let mut hung_calls: Vec<_> = (0..15)
        .map(|_| start_call(&layer, "http://b/hung"))
        .collect();
    let hung_results: Vec<_> = hung_calls.iter_mut().map(poll_once).collect();
    let urls = [
        "http://A:80/",
        "http://a:81/",
        "https://a/",
        "http://b/",
        "http://c/",
    ];
    assert_eq!(
        urls.map(|url| call_once(&layer, url)),
        ["ShortCircuited", "200", "200", "pending", "200"]
    );
    assert_eq!(hung_results, ["pending"; 15]);
    let snapshot = registry.guard("v").snapshot();
    assert_eq!(
        (
            snapshot.state(),
            snapshot.in_flight(),
            snapshot.count(Outcome::Success)
        ),
        (BreakerState::Open, 10, 3)
    );
}

#[tokio::test]
async fn hosts_are_removed_when_idle_or_least_recently_used() {
    let clock = ManualClock::new();
    let rules = "limit.v.rules = []\nguard.v = { min_calls = 1, max_concurrent = 1, timeout = '9h', open_time = '1min' }";
    let registry = Registry::with_clock(rules, &clock).unwrap();
    let layer = create_layer(&registry);
    let mut hung_call = start_call(&layer, "http://busy/hung");
    assert_eq!(poll_once(&mut hung_call), "pending");
    assert_eq!(
        ["http://old/error", "http://hot/error"].map(|url| call_once(&layer, url)),
        ["503"; 2]
    );
    for index in 0..1100 {
        clock.advance(Duration::from_millis(2));
        assert_eq!(call_once(&layer, &format!("http://host{index}/")), "200");
        assert_eq!(call_once(&layer, "http://hot/"), "ShortCircuited");
    }
    assert_eq!(
        ["http://old/", "http://busy/"].map(|url| call_once(&layer, url)),
        ["200", "pending"]
    );

    clock.advance(Duration::from_secs(200));
    assert_eq!(registry.guard("v").snapshot().state(), BreakerState::Open);
    clock.advance(Duration::from_secs(200));
    let snapshot = registry.guard("v").snapshot();
    assert_eq!(
        (snapshot.state(), snapshot.in_flight()),
        (BreakerState::Closed, 1)
    );
}

#[tokio::test]
async fn a_reload_applies_to_every_host_and_its_waiters() {
    let create_rules =
        |guard| format!("limit.v.rules = []\nguard.v = {{ timeout = '1h', {guard} }}");
    let registry = Registry::new(create_rules("max_concurrent = 1")).unwrap();
    let layer = create_layer(&registry);
    let mut calls = ["http://a/hung", "http://a/"].map(|url| start_call(&layer, url));
    assert_eq!(calls.each_mut().map(poll_once), ["pending"; 2]);
    registry.reload(create_rules("max_concurrent = 2")).unwrap();
    assert_eq!(poll_once(&mut calls[1]), "200");
    registry.reload(create_rules("force_open = true")).unwrap();
    assert_eq!(
        ["http://a/", "http://b/"].map(|url| call_once(&layer, url)),
        ["ShortCircuited"; 2]
    );
}

#[tokio::test]
async fn looping_workers_take_permits_in_order() {
    let directory = tempfile::tempdir().unwrap();
    let host_section = format!(
        "host = {{ path = {:?}, max_keys = 100 }}",
        directory.path().join("file")
    );
    for rules in [
        "limit.v.rules = 'in-flight 5'\nguard.v.timeout = '1h'".to_owned(),
        format!("limit.v.rules = 'in-flight 5'\nguard.v.timeout = '1h'\n{host_section}"),
        "limit.v.rules = []\nguard.v = { max_concurrent = 5, timeout = '1h' }".to_owned(),
    ] {
        let registry = Registry::new(&rules).unwrap();
        let order = Arc::<Mutex<Vec<usize>>>::default();
        let start_worker = |worker_index| {
            let order = order.clone();
            let vendor = create_layer(&registry).layer(tower::service_fn(move |_| {
                order.lock().unwrap().push(worker_index);
                async {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                    Ok::<_, Infallible>(Response::new(()))
                }
            }));
            async move {
                for _ in 0..20 {
                    let request = Request::builder().uri("http://v/").body(()).unwrap();
                    if let Err(OutgoingError::Guarded(error)) =
                        vendor.clone().oneshot(request).await
                    {
                        assert_ne!(error.cause, Cause::Rejected);
                    }
                }
            }
        };
        (0..10)
            .map(start_worker)
            .collect::<JoinSet<_>>()
            .join_all()
            .await;
        let mut call_counts = [0; 10];
        for &worker_index in &order.lock().unwrap()[..100] {
            call_counts[worker_index] += 1;
        }
        assert!(
            call_counts.iter().all(|count| (8..=12).contains(count)),
            "{rules}: {call_counts:?}"
        );
    }
}

#[tokio::test]
async fn an_unused_in_flight_rule_fails_no_call() {
    for rate in [
        "leaky-bucket 200/s",
        "token-bucket 200/s burst 5",
        "sliding-window 50/100ms",
    ] {
        let rules = format!("limit.v.rules = ['{rate}', 'in-flight 50']\nguard.v.timeout = '1h'");
        let layer = create_layer(&Registry::new(rules).unwrap());
        let calls: JoinSet<_> = (0..100)
            .map(|_| start_call(&layer, "http://v/slow"))
            .collect();
        assert_eq!(calls.join_all().await, ["200"; 100], "{rate}");
    }
}

#[tokio::test]
async fn an_open_breaker_ends_every_wait_at_once() {
    let rules = "limit.v.rules = 'gcra 1/20s'\nguard.v = { min_calls = 1, max_concurrent = 3, open_time = '1h', timeout = '1h' }";
    let registry = Registry::new(rules).unwrap();
    let layer = create_layer(&registry);
    let start = Instant::now();
    // The first call opens the breaker while two wait for tokens and three for the bulkhead.
    let calls: JoinSet<_> = (0..6)
        .map(|_| start_call(&layer, "http://v/slow-error"))
        .collect();
    let mut results = tokio::time::timeout(Duration::from_secs(15), calls.join_all())
        .await
        .unwrap();
    results.sort();
    assert_eq!(results[0], "503");
    assert_eq!(results[1..], ["ShortCircuited"; 5]);
    assert_eq!(call_once(&layer, "http://v/"), "ShortCircuited");
    let retry_after = registry.limit("v").peek("v").retry_after().unwrap();
    assert!(
        retry_after <= Duration::from_secs(20),
        "{retry_after:?} after {:?}",
        start.elapsed()
    );
}

#[tokio::test]
async fn a_call_that_would_miss_its_deadline_fails_at_once() {
    let algorithms = [
        "token-bucket",
        "leaky-bucket",
        "fixed-window",
        "sliding-window",
    ];
    let other_rules = ["", ", 'in-flight 9'", ", 'gcra 99/day'"];
    for (algorithm, other_rule) in algorithms
        .iter()
        .flat_map(|name| other_rules.map(|rule| (name, rule)))
    {
        let rules = format!("limit.v.rules = ['{algorithm} 1/3s'{other_rule}]");
        let registry = Registry::with_clock(&rules, &ManualClock::new()).unwrap();
        let layer = create_layer(&registry).with_max_wait(Duration::from_secs(2));
        assert_eq!(
            [(); 2].map(|()| call_once(&layer, "http://v/")),
            ["200", "limited"],
            "{rules}"
        );
    }
}

#[tokio::test]
async fn a_deadline_covers_the_calls_that_are_queued_ahead() {
    for algorithm in [
        "token-bucket",
        "leaky-bucket",
        "fixed-window",
        "sliding-window",
    ] {
        for other_rule in ["", ", 'in-flight 2'"] {
            let rules = format!("limit.v.rules = ['{algorithm} 1/s'{other_rule}]");
            let clock = ManualClock::new();
            let layer = create_layer(&Registry::with_clock(&rules, &clock).unwrap())
                .with_max_wait(Duration::from_millis(20_500));
            let mut calls: Vec<_> = (0..40).map(|_| start_call(&layer, "http://v/")).collect();
            let results: Vec<_> = calls.iter_mut().map(poll_once).collect();
            assert_eq!(results[0], "200", "{rules}");
            assert_eq!(results[1..19], ["pending"; 18], "{rules}");
            assert_eq!(results[23..], ["limited"; 17], "{rules}");
            for call in &mut calls[1..19] {
                let mut result = poll_once(call);
                while result == "pending" {
                    clock.advance(Duration::from_millis(100));
                    result = poll_once(call);
                }
                assert_eq!(result, "200", "{rules}");
            }
        }
    }
}
