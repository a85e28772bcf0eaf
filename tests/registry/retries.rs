//! The outgoing layer's pauses, retries and classification of responses.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::http::{Method, Request, Response};
use limitry::{Outcome, OutgoingError, OutgoingLayer, Reason, Registry, parse_retry_after};
use tower::{Layer, ServiceExt};

use crate::support::secs;

/// A vendor that gives each of `responses` once, and then repeats the last. A response is a status,
/// and a value of `Retry-After` unless that is empty.
#[derive(Clone)]
struct Vendor {
    responses: &'static [(u16, &'static str)],
    arrivals: Arc<Mutex<Vec<Instant>>>,
}

impl Vendor {
    fn new(responses: &'static [(u16, &'static str)]) -> Self {
        Self {
            responses,
            arrivals: Arc::default(),
        }
    }

    fn get_arrival_count(&self) -> usize {
        self.arrivals.lock().unwrap().len()
    }

    async fn send<B: Send + 'static>(
        &self,
        layer: &OutgoingLayer,
        request: Request<B>,
    ) -> Result<u16, OutgoingError<Infallible>> {
        let vendor = self.clone();
        let service = tower::service_fn(move |_| {
            let index = vendor.get_arrival_count().min(vendor.responses.len() - 1);
            vendor.arrivals.lock().unwrap().push(Instant::now());
            let (status, retry_after) = vendor.responses[index];
            let response = Response::builder().status(status);
            std::future::ready(Ok(response
                .header("retry-after", retry_after)
                .body(())
                .unwrap()))
        });
        let response = layer.layer(service).oneshot(request).await?;
        Ok(response.status().as_u16())
    }
}

fn create_layer(guard_fields: &str) -> (Registry, OutgoingLayer) {
    let rules = "limit.vendor.rules = 'token-bucket 100000/s; in-flight 1'";
    let registry = Registry::new(format!("{rules}\nguard.vendor = {{ {guard_fields} }}")).unwrap();
    let layer = OutgoingLayer::new(registry.limit("vendor"), registry.guard("vendor"));
    (registry, layer)
}

fn create_request<B>(method: Method, body: B) -> Request<B> {
    let request = Request::builder().method(method);
    request.uri("http://Vendor.test/").body(body).unwrap()
}

#[test]
fn retry_after_is_read_as_seconds_or_as_a_date() {
    const NOW: &str = "Sun, 06 Nov 1994 08:49:37 GMT";
    for (retry_after, expected) in [
        ("30", Some(30.0)),
        (" 0.5 ", Some(0.5)),
        ("99999999999999999999999999", Some(600.0)),
        ("Sun, 06 Nov 1994 08:49:47 GMT", Some(10.0)),
        ("Sunday, 06-Nov-94 08:49:47 GMT", Some(10.0)),
        ("Sun Nov  6 08:49:47 1994", Some(10.0)),
        ("Mon, 07 Nov 1994 08:49:37 GMT", Some(600.0)),
        ("Sun, 06 Nov 1994 08:49:00 GMT", None),
        ("0", None),
        ("-5", None),
        ("1.2.3", None),
        ("inf", None),
        ("", None),
    ] {
        assert_eq!(
            parse_retry_after(429, retry_after, NOW),
            expected.map(secs),
            "{retry_after}"
        );
    }
    assert_eq!(
        parse_retry_after(503, "Fri, 01 Jan 9999 00:00:00 GMT", ""),
        Some(secs(600.0))
    );
    assert_eq!(parse_retry_after(301, "30", NOW), None);
}

#[tokio::test]
async fn retry_after_pauses_the_host_and_nothing_is_retried_by_default() {
    let (registry, layer) = create_layer("");
    let layer = layer.with_max_wait(secs(5.0));
    let vendor = Vendor::new(&[(503, ""), (429, "120")]);
    for expected in [503, 429] {
        let status = vendor.send(&layer, create_request(Method::GET, ())).await;
        assert_eq!(status.unwrap(), expected);
    }
    let error = vendor.send(&layer, create_request(Method::GET, ())).await;
    assert!(matches!(error, Err(OutgoingError::Limited(_))));
    assert_eq!(vendor.get_arrival_count(), 2);
    let denial = registry.limit("vendor").peek("vendor.test");
    assert_eq!(denial.reason(), Some(Reason::LockedOut));
    assert!(denial.retry_after() > Some(secs(100.0)));
}

#[tokio::test]
async fn a_retry_backs_off_and_waits_for_retry_after() {
    let (_registry, layer) = create_layer("max_retries = 2");
    let vendor = Vendor::new(&[(502, ""), (429, "0.3"), (200, "")]);
    let request = create_request(Method::PUT, String::from("body"));
    assert_eq!(vendor.send(&layer, request).await.unwrap(), 200);
    let arrivals = vendor.arrivals.lock().unwrap();
    assert!(arrivals[1] - arrivals[0] >= Duration::from_millis(50));
    assert!(arrivals[2] - arrivals[1] >= Duration::from_millis(400));
}

#[tokio::test]
async fn only_what_is_safe_and_in_time_is_repeated() {
    struct Stream;
    async fn count_attempts<B: Send + 'static>(
        layer: &OutgoingLayer,
        request: Request<B>,
    ) -> usize {
        let vendor = Vendor::new(&[(503, "")]);
        assert_eq!(vendor.send(layer, request).await.unwrap(), 503);
        vendor.get_arrival_count()
    }
    let (_registry, layer) = create_layer("max_retries = 1");
    assert_eq!(
        count_attempts(&layer, create_request(Method::GET, ())).await,
        2
    );
    let mut post = create_request(Method::POST, ());
    assert_eq!(count_attempts(&layer, post.clone()).await, 1);
    post.headers_mut().insert("idempotency-key", 1.into());
    assert_eq!(count_attempts(&layer, post).await, 2);
    assert_eq!(
        count_attempts(&layer, create_request(Method::PUT, Stream)).await,
        1
    );
    let copying = layer.clone().with_body_copier(|Stream| Some(Stream));
    assert_eq!(
        count_attempts(&copying, create_request(Method::PUT, Stream)).await,
        2
    );
    let hasty = layer.with_max_wait(Duration::from_millis(40));
    assert_eq!(
        count_attempts(&hasty, create_request(Method::GET, ())).await,
        1
    );
}

#[tokio::test]
async fn the_budget_bounds_the_requests_of_an_outage() {
    let (_registry, layer) = create_layer("max_retries = 2, force_closed = true");
    let vendor = Vendor::new(&[(503, "")]);
    let mut tasks = tokio::task::JoinSet::new();
    for _ in 0..500 {
        let (vendor, layer) = (vendor.clone(), layer.clone());
        tasks.spawn(async move { vendor.send(&layer, create_request(Method::GET, ())).await });
    }
    for status in tasks.join_all().await {
        assert_eq!(status.unwrap(), 503);
    }
    assert!(
        (540..=560).contains(&vendor.get_arrival_count()),
        "{}",
        vendor.get_arrival_count()
    );
}

#[tokio::test]
async fn the_caller_says_which_responses_are_failures() {
    let (registry, layer) = create_layer("max_retries = 1");
    let layer = layer.with_failure(|response| response.status == 409);
    let vendor = Vendor::new(&[(409, ""), (500, "")]);
    let status = vendor.send(&layer, create_request(Method::GET, ())).await;
    assert_eq!(status.unwrap(), 500);
    let snapshot = registry.guard("vendor").snapshot();
    let counts = [Outcome::Failure, Outcome::Success].map(|outcome| snapshot.count(outcome));
    assert_eq!(counts, [1, 1]);
}

#[tokio::test]
async fn a_retry_that_cannot_be_sent_returns_the_last_response() {
    let registry =
        Registry::new("limit.vendor.rules = 'token-bucket 1/day'\nguard.vendor.max_retries = 3");
    let registry = registry.unwrap();
    let layer = OutgoingLayer::new(registry.limit("vendor"), registry.guard("vendor"))
        .with_max_wait(secs(1.0));
    let vendor = Vendor::new(&[(502, "")]);
    let status = vendor.send(&layer, create_request(Method::GET, ())).await;
    assert_eq!((status.unwrap(), vendor.get_arrival_count()), (502, 1));
}

#[test]
fn plain_calls_refill_the_retry_budget() {
    let (registry, _) = create_layer("max_retries = 1");
    let guard = registry.guard("vendor");
    let reserve_retry = || guard.reserve_retry("", 1, Duration::ZERO, Duration::MAX);
    assert_eq!(std::iter::from_fn(reserve_retry).count(), 10);
    for _ in 0..22 {
        guard.call(|_| Ok::<_, Infallible>(())).unwrap();
    }
    assert_eq!(std::iter::from_fn(reserve_retry).count(), 2);
}

#[tokio::test]
async fn a_retry_frees_the_only_connection_before_it_waits_for_the_client() {
    /// Is ready only while no response's body exists.
    #[derive(Clone)]
    struct Client(Arc<()>);

    impl tower::Service<Request<()>> for Client {
        type Response = Response<std::sync::Weak<()>>;
        type Error = Infallible;
        type Future = std::future::Ready<Result<Self::Response, Infallible>>;

        fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
            if Arc::weak_count(&self.0) == 0 {
                return Poll::Ready(Ok(()));
            }
            context.waker().wake_by_ref();
            Poll::Pending
        }

        fn call(&mut self, _: Request<()>) -> Self::Future {
            let response = Response::builder().status(503);
            std::future::ready(Ok(response.body(Arc::downgrade(&self.0)).unwrap()))
        }
    }

    let (_registry, layer) = create_layer("max_retries = 1");
    let service = layer.layer(Client(Arc::default()));
    let response = service.oneshot(create_request(Method::GET, ()));
    let response = tokio::time::timeout(secs(20.0), response).await;
    assert_eq!(response.unwrap().unwrap().status(), 503);
}
