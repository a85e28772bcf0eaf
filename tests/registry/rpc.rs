//! The tower layer under Connect's protocol, and under tonic with a TLS acceptor of the server's
//! own.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use limitry::{LimitLayer, Registry};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::codegen::tokio_stream::{self, StreamExt};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;

#[tokio::test]
async fn a_connect_call_gets_the_error_of_its_protocol() {
    let registry = Registry::new("limit.a.rules = 'fixed-window 0/s'").unwrap();
    for (limit, status, code) in [
        ("a", 429, "resource_exhausted"),
        ("absent", 500, "internal"),
    ] {
        let router = Router::new()
            .fallback(async || "")
            .layer(LimitLayer::new(registry.limit(limit)));
        let send = async |request: axum::http::request::Builder| {
            let request = request.extension(SocketAddr::from(([192, 0, 2, 1], 1)));
            let response = router
                .clone()
                .oneshot(request.body(Body::empty()).unwrap())
                .await;
            let (head, body) = response.unwrap().into_parts();
            (head, to_bytes(body, 1000).await.unwrap())
        };
        let parse_json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
        for unary in [
            Request::post("/a.B/C").header("connect-protocol-version", "1"),
            Request::get("/a.B/C?encoding=json&connect=v1&message=%7B%7D"),
        ] {
            let (head, body) = send(unary).await;
            assert_eq!(head.status, status);
            assert_eq!(parse_json(&body)["code"], code);
            assert_eq!(head.headers["content-type"], "application/json");
        }
        let (head, body) =
            send(Request::post("/a.B/C").header("content-type", "application/connect+proto")).await;
        assert_eq!(head.status, 200);
        assert_eq!(head.headers["content-type"], "application/connect+proto");
        assert_eq!(
            body[..5],
            [2, 0, 0, 0, u8::try_from(body.len() - 5).unwrap()]
        );
        assert_eq!(parse_json(&body[5..])["error"]["code"], code);
        assert!(send(Request::post("/a.B/C")).await.1.is_empty());
    }
}

/// Returns the server's and the client's TLS settings, with a self-signed certificate for
/// `localhost`.
fn create_tls_endpoints() -> (TlsAcceptor, TlsConnector) {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout - \
                     -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost";
    let pem = Command::new("openssl")
        .args(arguments.split_whitespace())
        .output()
        .unwrap()
        .stdout;
    let certificate = CertificateDer::from_pem_slice(&pem).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let provider = Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider());
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![certificate],
            PrivateKeyDer::from_pem_slice(&pem).unwrap(),
        );
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    (Arc::new(server.unwrap()).into(), Arc::new(client).into())
}

#[tokio::test]
async fn tonic_behind_its_own_tls_acceptor_is_keyed_by_the_peer() {
    let registry = Registry::new("limit.a.rules = 'gcra 1/day'").unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let (acceptor, connector) = create_tls_endpoints();
    let (_reporter, health) = tonic_health::server::health_reporter();
    let mut server =
        tonic::transport::Server::builder().layer(LimitLayer::new(registry.limit("a")));
    tokio::spawn(async move {
        let connection = acceptor.accept(listener.accept().await.unwrap().0).await;
        let incoming = tokio_stream::once(connection).chain(tokio_stream::pending());
        server
            .add_service(health)
            .serve_with_incoming(incoming)
            .await
    });

    let connect = tower::service_fn(move |_| {
        let connector = connector.clone();
        async move {
            let stream = TcpStream::connect(address).await?;
            let stream = connector
                .connect("localhost".try_into().unwrap(), stream)
                .await?;
            std::io::Result::Ok(hyper_util::rt::TokioIo::new(stream))
        }
    });
    let endpoint = tonic::transport::Endpoint::new(format!("http://{address}")).unwrap();
    let mut client = HealthClient::new(endpoint.connect_with_connector(connect).await.unwrap());
    client.check(HealthCheckRequest::default()).await.unwrap();
    let denial = client
        .check(HealthCheckRequest::default())
        .await
        .unwrap_err();
    assert_eq!(denial.code(), tonic::Code::ResourceExhausted);
    assert!(!registry.limit("a").peek(address.ip()).is_allowed());
}
