//! Passwords and certificates that are replaced while a store runs.

use std::fs;

use limitry::Source::Redis;

use crate::logins::{assert_connection_error, assert_connects};
use crate::server::Server;
use crate::tls::Certificates;
use crate::{connect, create_shared_limiter, wait_until, wait_until_down};

#[test]
fn renewed_certificates_are_read_for_a_new_connection() {
    let certificates = Certificates::new();
    certificates.issue("leaf", "IP:127.0.0.1");
    let (mut server, port) = certificates.serve("leaf", "");
    let client = format!(
        "&cert={}&key={}",
        certificates.path("leaf.pem"),
        certificates.path("leaf.key")
    );
    let store = connect(&(certificates.url("127.0.0.1", port, "ca.pem") + &client));
    let limiter = create_shared_limiter(&store, "token-bucket 20/day");

    // Neither side's old certificate is trusted after this.
    certificates.generate("ca", "");
    certificates.issue("leaf", "IP:127.0.0.1");
    server.kill();
    wait_until_down(&store);
    server.restart();
    wait_until("the new certificates", || {
        limiter.peek("key").source() == Redis
    });

    fs::write(certificates.path("leaf.key"), "").unwrap();
    server.execute("CLIENT KILL TYPE normal");
    wait_until("the last good key", || {
        limiter.peek("key").source() == Redis
    });
}

#[test]
fn a_password_file_is_read_for_a_new_connection() {
    let server = Server::start(&["user app on >s3cret-1 ~* +@all"]);
    let path = server.path("token");
    let url = format!(
        "redis://app@127.0.0.1:{}?password_file={}",
        server.port,
        path.display()
    );
    assert_connection_error(
        &url,
        &format!("cannot read the Redis URL's password_file {path:?}"),
    );
    fs::write(&path, "\n").unwrap();
    assert_connection_error(&url, "the file is empty");
    fs::write(&path, "\u{feff}s3cret-1\r\n").unwrap();
    assert_connects(&url);
    assert_connection_error(
        &url.replace("app@", "app:s3cret-1@"),
        "both a password and password_file",
    );

    let store = connect(&url);
    let limiter = create_shared_limiter(&store, "token-bucket 20/day");
    server.execute("ACL SETUSER app resetpass >s3cret-2");
    server.execute("CLIENT KILL USER app");
    wait_until_down(&store);
    fs::write(&path, "s3cret-2\n").unwrap();
    wait_until("the new password", || limiter.peek("key").source() == Redis);
}
