//! TLS: which certificates are trusted, and for which names.

use std::process::Command;

use limitry::Source::Redis;

use crate::deployments::join_cluster;
use crate::logins::{assert_connection_error, assert_connects};
use crate::server::{Server, find_free_port};
use crate::{connect, create_shared_limiter, wait_until};

/// A directory of certificates, with a certificate authority called `ca`.
pub struct Certificates(tempfile::TempDir);

impl Certificates {
    pub fn new() -> Self {
        let certificates = Self(tempfile::tempdir().unwrap());
        certificates.generate("ca", "");
        certificates
    }

    pub fn generate(&self, name: &str, extra_options: &str) {
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
             -keyout {name}.key -out {name}.pem {extra_options}"
        );
        let output = Command::new("openssl")
            .args(line.split_whitespace())
            .current_dir(&self.0)
            .output();
        assert!(output.unwrap().status.success());
    }

    pub fn issue(&self, name: &str, subject: &str) {
        self.generate(name, &format!("-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName={subject}"));
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// Starts a server that presents the certificate `name`, and returns it with its TLS port.
    pub fn serve(&self, name: &str, extra_options: &str) -> (Server, u16) {
        let (port, [ca, cert, key]) = (
            find_free_port(),
            ["ca.pem", &format!("{name}.pem"), &format!("{name}.key")].map(|file| self.path(file)),
        );
        let tls = format!(
            "tls-port {port}\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}"
        );
        (Server::start(&[&tls, extra_options]), port)
    }

    pub fn url(&self, host: &str, port: u16, ca: &str) -> String {
        format!("rediss://{host}:{port}?ca={}", self.path(ca))
    }
}

#[test]
fn a_client_certificate_is_sent_and_the_server_is_verified() {
    let certificates = Certificates::new();
    certificates.generate("untrusted", "");
    certificates.issue("leaf", "IP:127.0.0.1");
    let (mut server, port) = certificates.serve("leaf", "");
    let client = format!(
        "&cert={}&key={}",
        certificates.path("leaf.pem"),
        certificates.path("leaf.key")
    );
    let url = |host, ca| certificates.url(host, port, ca) + &client;
    assert_connects(&url("127.0.0.1", "ca.pem"));
    assert_connection_error(&url("127.0.0.1", "untrusted.pem"), "UnknownIssuer");
    assert_connection_error(&url("localhost", "ca.pem"), "not valid for name");
    assert_connection_error(&url("127.0.0.1", "ca.key"), "PEM certificate");

    let limiter =
        create_shared_limiter(&connect(&url("127.0.0.1", "ca.pem")), "token-bucket 20/day");
    server.restart();
    wait_until("resumption", || limiter.check("key").source() == Redis);
}

#[test]
fn a_pinned_self_signed_certificate_is_trusted() {
    let certificates = Certificates::new();
    certificates.generate("plain", "");
    certificates.generate("named", "-addext subjectAltName=DNS:localhost");
    let [(_plain, plain), (_named, named)] =
        ["plain", "named"].map(|name| certificates.serve(name, "tls-auth-clients no"));
    assert_connects(
        &(certificates.url("127.0.0.1", plain, "plain.pem") + "&ssl_cert_reqs=required"),
    );
    assert_connects(&certificates.url("localhost", named, "named.pem"));
    assert_connection_error(
        &certificates.url("127.0.0.1", named, "named.pem"),
        "not valid for name",
    );
    assert_connection_error(
        &certificates.url("localhost", named, "plain.pem"),
        "TLS failed",
    );
}

#[test]
fn a_cluster_and_a_sentinel_announce_addresses_and_have_only_names() {
    let certificates = Certificates::new();
    certificates.issue("leaf", "DNS:localhost");
    certificates.issue("other", "DNS:other.example");
    let settings = "cluster-enabled yes\ntls-cluster yes\ntls-auth-clients no";
    let [(a, first), (b, second), (c, third)] =
        [(); 3].map(|()| certificates.serve("leaf", settings));
    let nodes = [a, b, c];
    join_cluster(&nodes, [first, second, third]);
    let limiter = create_shared_limiter(
        &connect(&certificates.url("localhost", first, "ca.pem")),
        "token-bucket 1/day",
    );
    assert!((0..60_u64).all(|key| limiter.check(key).source() == Redis));
    assert!(nodes.iter().all(|node| !node.keys().is_empty()));

    for name in ["leaf", "other"] {
        let (_primary, port) = certificates.serve(name, "tls-auth-clients no");
        let settings = format!(
            "tls-auth-clients no\ntls-replication yes\nsentinel monitor main 127.0.0.1 {port} 1"
        );
        let (_sentinel, port) = certificates.serve("leaf", &settings);
        let url = certificates.url("localhost", port, "ca.pem") + "&sentinel=main";
        if name == "leaf" {
            assert_connects(&url)
        } else {
            assert_connection_error(&url, "not valid for name")
        }
    }
}

#[test]
fn a_wrong_scheme_is_reported() {
    let certificates = Certificates::new();
    let (server, port) = certificates.serve("ca", "tls-auth-clients no");
    assert_connection_error(
        &format!("redis://:s3cret@127.0.0.1:{port}"),
        "must begin with rediss://",
    );
    assert_connection_error(
        &certificates.url("127.0.0.1", server.port, "ca.pem"),
        "must begin with redis://",
    );
}
