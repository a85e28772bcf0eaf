//! Custom rules, settlements and header formats behind the tower layer.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Body;
use axum::http::{Request, Response};
use axum::routing::get;
use limitry::{Limit, LimitLayer, ManualClock, Registry, RequestAdmission, Rule};
use tower::ServiceExt;

const RULES: &str = "
limit.requests.rules = ['fixed-window 10/day', 'in-flight 1']
limit.input = { rules = 'fixed-window 1000/day', header_suffix = 'Input-Tokens' }
limit.output = { rules = 'token-bucket 500/500s', header_suffix = 'Output-Tokens' }
";

#[derive(Clone)]
struct CustomerRules(Vec<Rule>);

fn create_limits(text: &str) -> [Limit; 3] {
    let registry = Registry::with_clock(text, &ManualClock::new()).unwrap();
    ["requests", "input", "output"].map(|name| registry.limit(name))
}

fn create_layer(limit: &Limit, cost: u64) -> LimitLayer {
    LimitLayer::keyed_by_owned(limit.clone(), |_| Some("acme")).with_cost(move |_| cost)
}

fn create_group([requests, input, output]: &[Limit; 3]) -> LimitLayer {
    create_layer(requests, 1)
        .and(create_layer(input, 100))
        .and(create_layer(output, 200))
}

/// Returns a router whose handler stores its admission in the returned cell.
fn create_router(layer: LimitLayer) -> (Router, Arc<Mutex<RequestAdmission>>) {
    let cell = Arc::new(Mutex::default());
    let stored = cell.clone();
    let handler = async move |admission: RequestAdmission| *stored.lock().unwrap() = admission;
    (Router::new().route("/", get(handler)).layer(layer), cell)
}

async fn send(router: &Router, rules: Option<&str>) -> Response<()> {
    let mut request = Request::new(Body::empty());
    if let Some(text) = rules {
        request.extensions_mut().insert(CustomerRules(
            text.split(';').map(|rule| rule.parse().unwrap()).collect(),
        ));
    }
    router.clone().oneshot(request).await.unwrap().map(drop)
}

fn list_headers(response: &Response<()>) -> Vec<String> {
    let mut lines: Vec<_> = response
        .headers()
        .iter()
        .filter(|(name, _)| name.as_str().contains("ratelimit") || *name == "retry-after")
        .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
        .collect();
    lines.sort();
    lines
}

fn get_used(limit: &Limit) -> u64 {
    limit.usage("acme").unwrap()[0].used
}

#[tokio::test]
async fn each_limit_of_one_admission_is_settled_by_itself_after_the_response() {
    let limits = create_limits(RULES);
    let [requests, input, output] = &limits;
    let (router, cell) = create_router(create_group(&limits));
    assert_eq!(send(&router, None).await.status(), 200);
    assert_eq!(limits.each_ref().map(get_used), [1, 100, 200]);
    assert_eq!(
        requests.usage("acme").unwrap()[1].used,
        0,
        "the permit is released"
    );

    let admission = cell.lock().unwrap().clone();
    admission.settle(input, 130);
    assert_eq!(
        admission.settle_with_usage(output, 40).await.unwrap()[0].used,
        40
    );
    admission.settle(input, 0);
    assert_eq!(admission.settle_with_usage(output, 0).await.unwrap(), []);
    assert_eq!(limits.each_ref().map(get_used), [1, 130, 40]);
}

#[tokio::test]
async fn single_and_nested_layers_are_settled() {
    let limits = create_limits(&RULES.replace("header_suffix", "exempt"));
    let (router, cell) = create_router(create_layer(&limits[2], 200));
    let router = router
        .layer(create_layer(&limits[1], 100))
        .layer(create_layer(&limits[0], 3));
    assert_eq!(send(&router, None).await.status(), 200);
    for (limit, actual) in limits.iter().zip([2, 0, 250]) {
        cell.lock().unwrap().settle(limit, actual);
    }
    assert_eq!(limits.each_ref().map(get_used), [2, 0, 250]);
}

#[tokio::test]
async fn a_cancelled_request_releases_its_permit_while_its_admission_is_kept() {
    let [requests, ..] = &create_limits(RULES);
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let handler = async move |admission: RequestAdmission| {
        sender.send(admission).unwrap();
        std::future::pending::<()>().await
    };
    let router = Router::new()
        .route("/", get(handler))
        .layer(create_layer(requests, 3));
    let admission = tokio::select! {
        _ = send(&router, None) => unreachable!("the handler never returns"),
        admission = receiver.recv() => admission.unwrap(),
    };
    assert_eq!(requests.usage("acme").unwrap()[1].used, 0);
    admission.settle(requests, 1);
    assert_eq!(get_used(requests), 1);
}

#[tokio::test]
async fn a_request_is_charged_and_settled_under_its_own_rules() {
    let [_, input, _] = &create_limits(RULES);
    let layer = create_layer(input, 100)
        .with_rules(|request| Some(&request.extensions.get::<CustomerRules>()?.0));
    let (router, cell) = create_router(layer);
    let rules = "fixed-window 150/month anchor 2026-08-15";
    let customer = input.with_rules(&Rule::parse_list(rules).unwrap()).unwrap();
    assert_eq!(send(&router, Some(rules)).await.status(), 200);
    assert_eq!(send(&router, Some(rules)).await.status(), 429);
    cell.lock().unwrap().settle(input, 170);
    assert_eq!([get_used(&customer), get_used(input)], [170, 0]);

    assert_eq!(send(&router, None).await.status(), 200);
    assert_eq!(send(&router, Some("lockout 1h")).await.status(), 500);
    assert_eq!([get_used(&customer), get_used(input)], [170, 100]);
}

#[tokio::test]
async fn nested_custom_rules_are_charged_once_and_reported_by_the_inner_layer() {
    for (inner_count, expected) in [(5000, [1000, 550]), (500, [500, 50])] {
        let [_, input, _] = &create_limits(RULES);
        let with_count = |count| {
            let rules = Rule::parse_list(&format!("fixed-window {count}/day")).unwrap();
            input.with_rules(&rules).unwrap()
        };
        let (router, cell) = create_router(create_layer(&with_count(inner_count), 450));
        let response = send(&router.layer(create_layer(&with_count(1000), 400)), None).await;
        let get_header =
            |name| response.headers()[format!("x-ratelimit-{name}-input-tokens")].clone();
        assert_eq!(
            ["limit", "remaining"].map(get_header),
            expected.map(|count: u64| count.to_string())
        );
        cell.lock().unwrap().settle(input, 50);
        assert_eq!(get_used(input), 50);
    }
}

#[tokio::test]
async fn limits_with_suffixes_are_reported_side_by_side() {
    let limits = create_limits(RULES);
    let (router, _) = create_router(create_group(&limits));
    let expected = [
        "x-ratelimit-limit-input-tokens: 1000",
        "x-ratelimit-limit-output-tokens: 500",
        "x-ratelimit-limit: 10",
        "x-ratelimit-remaining-input-tokens: 900",
        "x-ratelimit-remaining-output-tokens: 300",
        "x-ratelimit-remaining: 9",
        "x-ratelimit-reset-input-tokens: 86400",
        "x-ratelimit-reset-output-tokens: 200",
        "x-ratelimit-reset: 86400",
    ];
    assert_eq!(list_headers(&send(&router, None).await), expected);

    send(&router, None).await;
    let expected = [
        "retry-after: 100",
        "x-ratelimit-limit-output-tokens: 500",
        "x-ratelimit-remaining-output-tokens: 100",
        "x-ratelimit-reset-output-tokens: 100",
    ];
    assert_eq!(list_headers(&send(&router, None).await), expected);
    assert_eq!(limits.each_ref().map(get_used), [2, 200, 400]);
}

#[tokio::test]
async fn the_ietf_format_has_a_policy_for_each_limit() {
    let limits = create_limits(&format!("http.headers = 'ietf'\n{RULES}"));
    let (router, _) = create_router(create_group(&limits));
    let expected = [
        r#"ratelimit-policy: "Input-Tokens";q=1000;w=86400"#,
        r#"ratelimit-policy: "Output-Tokens";q=500;w=500"#,
        r#"ratelimit-policy: "requests";q=10;w=86400"#,
        r#"ratelimit: "Input-Tokens";r=900;t=86400"#,
        r#"ratelimit: "Output-Tokens";r=300;t=200"#,
        r#"ratelimit: "requests";r=9;t=86400"#,
    ];
    assert_eq!(list_headers(&send(&router, None).await), expected);
}

#[tokio::test]
async fn without_headers_a_denial_has_only_retry_after() {
    let [_, _, output] = &create_limits(&format!("http.headers = 'none'\n{RULES}"));
    let (router, _) = create_router(create_layer(output, 300));
    assert_eq!(list_headers(&send(&router, None).await), [""; 0]);
    assert_eq!(
        list_headers(&send(&router, None).await),
        ["retry-after: 100"]
    );
}

#[test]
fn a_limits_name_stays_text_in_a_header() {
    let text = "http.headers = 'ietf'\nlimit.\"a\\\";r=9 é\".rules = 'gcra 1/s'";
    let limit = Registry::new(text).unwrap().limit("a\";r=9 é");
    let fields = limit.format_headers("acme", limit.admit("acme", 1).1);
    assert_eq!(fields[0].1, r#""a\";r=9 %c3%a9";q=1;w=1"#);

    let error = Registry::new("limit.a = { rules = 'gcra 1/s', header_suffix = \"A\\r\\nB: c\" }")
        .unwrap_err();
    assert!(error.to_string().contains("header_suffix"), "{error}");
}
