//! The tower layer, in an axum server on loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use axum::Router;
use axum::routing::get;
use limitry::{Key, LimitLayer, Registry};
use tokio::runtime::Runtime;

use crate::{create_limit, get_outcome_count};

struct Server {
    address: SocketAddr,
    _runtime: Runtime,
}

impl Server {
    fn start(router: Router, has_connect_info: bool) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(async move {
            if has_connect_info {
                axum::serve(
                    listener,
                    router.into_make_service_with_connect_info::<SocketAddr>(),
                )
                .await
            } else {
                axum::serve(listener, router).await
            }
        });
        Self {
            address,
            _runtime: runtime,
        }
    }

    fn send(&self, headers: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        write!(
            stream,
            "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n{headers}\r\n"
        )
        .unwrap();
        stream
    }

    /// Sends a request with `headers`, and returns the status and the values of the rate-limit
    /// headers, separated by spaces.
    fn send_request(&self, headers: &str) -> String {
        let mut response = String::new();
        self.send(headers).read_to_string(&mut response).unwrap();
        let names = [
            "x-ratelimit-limit: ",
            "x-ratelimit-remaining: ",
            "x-ratelimit-reset: ",
            "retry-after: ",
            "cache-control: ",
        ];
        let values = names.iter().flat_map(|name| {
            response
                .lines()
                .filter_map(move |line| line.strip_prefix(name))
        });
        [&response[9..12]]
            .into_iter()
            .chain(values)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

fn create_router(layer: LimitLayer) -> Router {
    Router::new()
        .route("/", get(async || "served"))
        .route_layer(layer)
}

#[test]
fn responses_carry_the_headers_and_a_denial_is_a_429() {
    let (registry, limit, _clock) = create_limit("rules = 'token-bucket 2/20s'");
    let layer = LimitLayer::keyed_by(limit, |request| {
        Some(Key::Bytes(request.headers.get("user")?.as_bytes()))
    });
    let server = Server::start(create_router(layer), true);
    let send_spoofed_request =
        |number: u8| server.send_request(&format!("X-Forwarded-For: 192.0.2.{number}\r\n"));
    assert_eq!(
        [1, 2, 3].map(send_spoofed_request),
        ["200 2 1 10", "200 2 0 20", "429 2 0 10 10 no-store"]
    );
    assert_eq!(server.send_request("User: 127.0.0.1\r\n"), "200 2 1 10");

    registry
        .reload("http.trusted_proxies = '127.0.0.1'\nlimit.a.rules = 'gcra 10001/10001s'")
        .unwrap();
    assert_eq!(
        server.send_request("X-Forwarded-For: 192.0.2.9\r\nX-Forwarded-For: 192.0.2.1\r\n"),
        "200 10001 10000 1"
    );
    assert_eq!(
        [1, 9].map(send_spoofed_request),
        ["200 10001 9999 2", "200 10001 10000 1"]
    );
    registry.reload("limit.a.mode = 'off'").unwrap();
    assert_eq!(server.send_request(""), "200");
}

#[test]
fn headers_report_the_limit_with_fewer_remaining_tokens() {
    let registry =
        Registry::new("limit.tight.rules = 'gcra 1/h'\nlimit.loose.rules = 'gcra 9/h'").unwrap();
    for (key, inner, outer) in [(1, "tight", "loose"), (2, "loose", "tight")] {
        let layer = |name| LimitLayer::keyed_by_owned(registry.limit(name), move |_| Some(key));
        let server = Server::start(create_router(layer(inner)).layer(layer(outer)), false);
        assert_eq!(server.send_request(""), "200 1 0 3600");
        assert!(server.send_request("").starts_with("429 1 0 3"));
    }
}

#[test]
fn a_request_with_no_peer_is_served_only_on_a_trusted_unix_socket() {
    let layer = LimitLayer::new(
        Registry::new("http.trusted_proxies = 'unix'\nlimit.a.rules = []")
            .unwrap()
            .limit("a"),
    );
    let send_request =
        |layer, headers| Server::start(create_router(layer), false).send_request(headers);
    assert_eq!(
        send_request(layer.clone(), "X-Forwarded-For: 192.0.2.1\r\n"),
        "500"
    );
    assert_eq!(
        send_request(
            layer.clone().on_unix_socket(),
            "X-Forwarded-For: 192.0.2.1\r\n"
        ),
        "200"
    );
    assert_eq!(send_request(layer.on_unix_socket(), ""), "500");
}

#[test]
fn a_delay_is_applied_and_is_cancelled_if_the_client_disconnects() {
    let (registry, limit, clock) = create_limit("rules = 'leaky-bucket 1/s queue 2'");
    let server = Server::start(create_router(LimitLayer::new(limit.clone())), true);
    let wait_until_remaining = |remaining: u64| {
        let start = Instant::now();
        while limit.peek(server.address.ip()).remaining() != remaining {
            assert!(start.elapsed() < Duration::from_secs(20));
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    assert_eq!(server.send_request(""), "200 2 1 1");
    let disconnected_client = server.send("");
    wait_until_remaining(0);
    assert_eq!(server.send_request(""), "429 2 0 1 1 no-store");
    drop(disconnected_client);
    wait_until_remaining(1);
    assert_eq!(get_outcome_count(&registry, "cancelled"), 1);
    std::thread::scope(|scope| {
        let waiting_client = scope.spawn(|| server.send_request(""));
        wait_until_remaining(0);
        std::thread::sleep(Duration::from_millis(50));
        assert!(!waiting_client.is_finished());
        clock.advance(Duration::from_secs(1));
        assert_eq!(waiting_client.join().unwrap(), "200 2 0 2");
    });
}

#[test]
fn a_key_that_is_blocked_during_a_delay_under_several_limits_is_denied() {
    let rules = "limit.a.rules = 'leaky-bucket 1/s queue 2'\nlimit.b.rules = 'gcra 9/h'";
    let clock = limitry::ManualClock::new();
    let registry = Registry::with_clock(rules, &clock).unwrap();
    let [a, b] = ["a", "b"].map(|name| registry.limit(name));
    let server = Server::start(
        create_router(LimitLayer::new(a).and(LimitLayer::new(b.clone()))),
        true,
    );
    assert!(server.send_request("").starts_with("200"));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| server.send_request(""));
        while b.peek(server.address.ip()).remaining() > 7 && !waiter.is_finished() {
            std::thread::yield_now();
        }
        registry
            .reload(format!("{rules}\nlimit.b.blocked = ['127.0.0.1']"))
            .unwrap();
        clock.advance(Duration::from_secs(1));
        assert!(waiter.join().unwrap().starts_with("429"));
    });
}

#[test]
fn an_undefined_limit_returns_500() {
    let registry = Registry::new("limit.adlist.rules = []").unwrap();
    let server = Server::start(
        create_router(LimitLayer::new(registry.limit("absent"))),
        true,
    );
    assert_eq!(server.send_request(""), "500");
}

#[test]
fn a_request_is_in_flight_under_its_plan_until_its_body_has_ended() {
    let (_registry, limit, _clock) =
        create_limit("rules = 'in-flight 1'; plans.pro = 'in-flight 2'");
    let layer =
        LimitLayer::new(limit).with_plan(|request| request.headers.get("plan")?.to_str().ok());
    let infinite_route = get(async || axum::body::Body::new(InfiniteBody));
    let server = Server::start(
        Router::new().route("/", infinite_route).route_layer(layer),
        true,
    );
    let status = |headers: &str| {
        let mut stream = server.send(headers);
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        (String::from_utf8_lossy(&start[9..]).into_owned(), stream)
    };
    let open = ["", "", "Plan: pro\r\n", "Plan: pro\r\n"].map(status);
    assert_eq!(
        open.each_ref().map(|(status, _)| &**status),
        ["200", "429", "200", "429"]
    );
    drop(open);
    let start = Instant::now();
    while status("").0 != "200" {
        assert!(start.elapsed() < Duration::from_secs(10));
    }
}

struct InfiniteBody;

impl http_body::Body for InfiniteBody {
    type Data = axum::body::Bytes;
    type Error = std::io::Error;

    fn poll_frame(
        self: std::pin::Pin<&mut Self>,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<http_body::Frame<Self::Data>, Self::Error>>> {
        std::task::Poll::Ready(Some(Ok(http_body::Frame::data(Self::Data::from_static(
            &[0; 4096],
        )))))
    }
}
