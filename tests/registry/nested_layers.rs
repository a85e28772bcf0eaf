//! A request under several tower layers is charged and counted once.

use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::routing::get;
use limitry::{LimitLayer, ManualClock, Registry};
use tower::ServiceExt;

fn create_registry(rules: &str) -> Registry {
    let text = format!(
        "limit.a.rules = {rules}\nlimit.b.rules = 'gcra 4/day'\nlimit.c.rules = 'gcra 99/day'"
    );
    Registry::with_clock(text, &ManualClock::new()).unwrap()
}

fn create_router(outer: LimitLayer, inner: LimitLayer) -> Router {
    Router::new()
        .route("/", get(async || "served").route_layer(inner))
        .layer(outer)
}

/// Sends 20 requests, one at a time.
async fn count_served(router: &Router) -> usize {
    let mut served_count = 0;
    for _ in 0..20 {
        let request = Request::builder().extension(SocketAddr::from(([192, 0, 2, 1], 1)));
        let response = router
            .clone()
            .oneshot(request.body(Body::empty()).unwrap())
            .await
            .unwrap();
        served_count += usize::from(response.status() == 200);
    }
    served_count
}

fn get_count(registry: &Registry, limit: &str, outcome: &str) -> u64 {
    let series = format!("limitry_decisions_total{{limit=\"{limit}\",outcome=\"{outcome}\"}} ");
    registry
        .metrics()
        .lines()
        .find_map(|line| line.strip_prefix(&series))
        .unwrap()
        .parse()
        .unwrap()
}

#[tokio::test]
async fn the_same_limit_and_key_are_charged_once_at_the_highest_cost() {
    for (rules, outer_cost, inner_cost, expected) in [
        ("'gcra 10/day'", 1, 1, 10),
        ("'in-flight 1'", 1, 1, 20),
        ("['gcra 10/day', 'in-flight 2']", 1, 5, 2),
        ("['gcra 10/day', 'in-flight 1']", 3, 1, 3),
        ("['fixed-window 10/day', 'in-flight 1']", 1, 3, 3),
    ] {
        for shape in ["nested", "outer group", "inner group", "one group"] {
            let registry = create_registry(rules);
            let create_layer = |cost| LimitLayer::new(registry.limit("a")).with_cost(move |_| cost);
            let outer = create_layer(outer_cost);
            let inner = create_layer(inner_cost);
            let other = LimitLayer::new(registry.limit("c"));
            let router = match shape {
                "nested" => create_router(outer, inner),
                "outer group" => create_router(other.and(outer), inner),
                "inner group" => create_router(outer, other.and(inner)),
                _ => create_router(other, outer.and(inner)),
            };
            assert_eq!(count_served(&router).await, expected, "{rules}, {shape}");
            if shape != "nested" {
                assert_eq!(
                    registry
                        .limit("c")
                        .peek("192.0.2.1".parse::<std::net::IpAddr>().unwrap())
                        .remaining(),
                    99 - expected as u64
                );
            }
        }
    }
}

#[tokio::test]
async fn the_same_limit_is_charged_for_each_key_and_each_copy_of_a_request() {
    let registry = create_registry("'gcra 10/day'");
    let create_layer =
        |key: u64| LimitLayer::keyed_by_owned(registry.limit("a"), move |_| Some(key));
    assert!(registry.limit("a").check_n(2_u64, 7).is_allowed());
    assert_eq!(
        count_served(&create_router(create_layer(1), create_layer(2))).await,
        3
    );

    let copy = tower::util::MapRequestLayer::new(|request: Request<Body>| {
        Request::from_parts(request.into_parts().0.clone(), Body::empty())
    });
    let router = Router::new()
        .route("/", get(async || "served"))
        .layer(create_layer(3));
    assert_eq!(
        count_served(&router.layer(copy).layer(create_layer(3))).await,
        5
    );
}

#[tokio::test]
async fn a_refunded_request_is_counted_as_cancelled() {
    for rules in ["'gcra 10/day'", "['gcra 10/day', 'in-flight 1']"] {
        for is_group in [false, true] {
            let registry = create_registry(rules);
            let [outer, inner, other] =
                ["a", "b", "c"].map(|name| LimitLayer::new(registry.limit(name)));
            let outer = if is_group { other.and(outer) } else { outer };
            assert_eq!(count_served(&create_router(outer, inner)).await, 4);
            assert_eq!(
                ["allowed", "cancelled"].map(|outcome| get_count(&registry, "a", outcome)),
                [4, 16]
            );
        }
    }
}

#[tokio::test]
async fn a_refund_never_lowers_a_count_that_has_been_reported() {
    let registry = std::sync::Arc::new(create_registry("'gcra 10/day'"));
    let [outer, inner] = ["a", "b"].map(|name| LimitLayer::new(registry.limit(name)));
    let scraped = registry.clone();
    let scrape = tower::util::MapRequestLayer::new(move |request: Request<Body>| {
        assert!(get_count(&scraped, "a", "allowed") <= 5);
        request
    });
    let router = Router::new()
        .route("/", get(async || "served"))
        .layer(inner)
        .layer(scrape);
    assert_eq!(count_served(&router.layer(outer)).await, 4);
    assert_eq!(get_count(&registry, "a", "allowed"), 5);
    assert!(registry.limit("a").check("alice").is_allowed());
    assert_eq!(get_count(&registry, "a", "allowed"), 5);
}

fn get_remaining(registry: &Registry, limit: &str) -> u64 {
    registry
        .limit(limit)
        .peek(std::net::Ipv4Addr::new(192, 0, 2, 1))
        .remaining()
}

#[tokio::test]
async fn a_denial_refunds_a_higher_inner_cost() {
    let registry = create_registry("'fixed-window 20/day'");
    let [outer, middle, inner] = ["a", "a", "b"].map(|name| LimitLayer::new(registry.limit(name)));
    let router = create_router(middle.with_cost(|_| 3), inner).layer(outer);
    assert_eq!(count_served(&router).await, 4);
    assert_eq!(get_remaining(&registry, "a"), 8);
    assert_eq!(
        ["allowed", "cancelled"].map(|outcome| get_count(&registry, "a", outcome)),
        [4, 16]
    );
}

#[tokio::test]
async fn two_plans_charge_their_shared_counter_once() {
    let rules = "'fixed-window 10/day; in-flight 1'
        limit.a.plans.pro = 'fixed-window 20/day; in-flight 2'
        limit.a.plans.trial = 'fixed-window 6/day; in-flight 1'
        limit.a.plans.hourly = 'gcra 4/h'";
    for (outer_plan, inner_plan, inner_cost, expected) in [
        ("", "pro", 1, 10),
        ("pro", "", 1, 10),
        ("", "trial", 1, 6),
        ("", "pro", 3, 3),
        ("", "hourly", 1, 4),
        ("hourly", "", 1, 4),
    ] {
        let registry = create_registry(rules);
        let create_layer = |plan| LimitLayer::new(registry.limit("a").plan(plan).clone());
        let inner = create_layer(inner_plan).with_cost(move |_| inner_cost);
        let router = create_router(create_layer(outer_plan), inner);
        assert_eq!(
            count_served(&router).await,
            expected,
            "{outer_plan:?}, {inner_plan:?}"
        );
        assert_eq!(
            get_remaining(&registry, "a"),
            10 - inner_cost * expected as u64
        );
    }
}

#[tokio::test]
async fn the_outer_cost_stays_charged_if_an_inner_denial_is_replaced() {
    let registry = create_registry("'fixed-window 10/day'");
    let [outer, inner] = ["a", "a"].map(|name| LimitLayer::new(registry.limit(name)));
    let replace_response = axum::middleware::map_response(async |_: axum::response::Response| "");
    let router = Router::new()
        .route("/", get(async || "served"))
        .layer(inner.with_cost(|_| 6));
    assert_eq!(
        count_served(&router.layer(replace_response).layer(outer)).await,
        5
    );
}
