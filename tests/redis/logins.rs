//! URLs, passwords and ACLs.

use limitry::Source::Redis;
use limitry::{Store, StoreErrorKind, StoreSettings};

use crate::server::Server;
use crate::support::{count_admitted, sum_over_threads};
use crate::{connect, create_shared_limiter, create_test_settings, expect_source, wait_until};

#[track_caller]
pub fn assert_connects(url: &str) {
    let store = connect(url);
    let limiter = create_shared_limiter(&store, "token-bucket 20/day");
    assert_eq!(
        sum_over_threads(4, |_| count_admitted(10, || expect_source(
            Redis,
            limiter.check(url)
        ))),
        20
    );
    assert!(!format!("{store:?} {limiter:?}").contains("s3cret"));
}

#[track_caller]
pub fn assert_connection_error(url: &str, expected_text: &str) {
    let error = Store::with_settings(url, create_test_settings()).unwrap_err();
    let message = format!("{error} {error:?}");
    assert!(
        message.contains(expected_text) && !message.contains("s3cret"),
        "{message}"
    );
}

#[test]
fn a_bad_url_or_setting_is_a_clear_error_with_no_password_in_it() {
    for (url, expected_text) in [
        ("", "does not begin with redis://"),
        ("s3cret@127.0.0.1:1", "does not begin with redis://"),
        ("http://:s3cret@127.0.0.1:1", "does not begin with redis://"),
        ("redis://:s3cret@127.0.0.1:port", "port"),
        ("redis://:s3cret", "needs a host name"),
        ("redis://127.0.0.1:1?sentinel=", "the primary's name"),
        ("redis://", "host"),
        (
            "redis://127.0.0.1:1,password=s3cret",
            "an option before the ?",
        ),
        ("unix:///redis.sock&pass=s3cret", "an option before the ?"),
        ("redis://s3cret@127.0.0.1:1", "a user and no password"),
        ("redis://user:12/s3cret@127.0.0.1:1", "percent-encoded"),
        ("redis://:s3cret@127.0.0.1:1/first", "database number"),
        ("redis://127.0.0.1:1?s3cret=1", "none of sentinel"),
        ("redis://127.0.0.1:1?family=5", "none of 0, 4 and 6"),
        (
            "rediss://127.0.0.1:1?ssl_cert_reqs=none",
            "turns verification off",
        ),
        ("redis://127.0.0.1:1?ca=ca.pem", "must begin with rediss://"),
        (
            "rediss://127.0.0.1:1?ca=missing.pem",
            "ca file cannot be read",
        ),
        (&"s3cret".repeat(2000), "longer than"),
    ] {
        assert_connection_error(url, expected_text);
    }
    for change in [
        |settings: &mut StoreSettings| settings.prefix = "{a}".into(),
        |settings: &mut StoreSettings| settings.deadline = Default::default(),
        |settings: &mut StoreSettings| settings.nodes = 1_000_001,
    ] {
        let mut settings = StoreSettings::default();
        change(&mut settings);
        assert!(
            Store::with_settings("redis://127.0.0.1:1", settings)
                .unwrap_err()
                .to_string()
                .contains("must be")
        );
    }
}

#[test]
fn an_error_has_the_kind_of_its_cause() {
    let server = Server::start(&["requirepass s3cret"]);
    let address = format!("127.0.0.1:{}", server.port);
    let missing_path = server.path("missing").display().to_string();
    for (url, expected_kind) in [
        (address.clone(), StoreErrorKind::InvalidUrl),
        (
            format!("rediss://{address}?ca={missing_path}"),
            StoreErrorKind::Tls,
        ),
        (
            format!("redis://{address}?password_file={missing_path}"),
            StoreErrorKind::Os,
        ),
        (format!("redis://{address}"), StoreErrorKind::Authentication),
        (
            format!("redis://:wrong@{address}"),
            StoreErrorKind::Authentication,
        ),
        (
            format!("redis://:s3cret@{address}/99"),
            StoreErrorKind::Server,
        ),
    ] {
        let error = Store::with_settings(&url, create_test_settings()).unwrap_err();
        assert_eq!(error.kind(), expected_kind, "{error}");
    }

    let mut settings = StoreSettings::default();
    settings.nodes = 1_000_001;
    let error = Store::with_settings(&server.url(), settings).unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::InvalidSetting);
    assert_eq!(
        error.to_string(),
        "nodes must be at most 1000000, but is 1000001"
    );
}

#[test]
fn passwords_acls_databases_and_unix_sockets() {
    let server = Server::start(&[
        "requirepass s3cret/@,",
        "unixsocket socket",
        "user app on >s3cret ~limitry:* +eval +evalsha +time +mget +set +setrange +zadd +zcard +zremrangebyscore +pexpire",
        "user plus on >s3cret+1 ~* +@all",
        "user noset on >s3cret ~* +@all -set",
        "user norange on >s3cret ~* +@all -setrange",
        "user nokeys on >s3cret ~other:* +@all",
    ]);
    let url = |login: &str| format!("redis://{login}127.0.0.1:{}", server.port);
    assert_connects(&url(":s3cret%2F%40,@"));
    assert_connects(&format!(" {}/3\r\n", url("default:s3cret%2F%40,@")));
    assert_connects(&url("app:s3cret@"));
    assert_connects(&(url("app:s3cret@") + "?family=0"));
    assert_connects(&format!(
        "unix://{}?user=app&pass=s3cret",
        server.path("socket").display()
    ));
    assert_connection_error(&url(""), "needs a password");
    assert_connects(&format!(
        "unix://{}?user=plus&pass=s3cret+1",
        server.path("socket").display()
    ));
    assert_connection_error(&url(":s3cret@"), "password is wrong");
    assert_connection_error(&url("nobody:s3cret@"), "password is wrong");
    assert_connection_error(&url("noset:s3cret@"), "script");
    assert_connection_error(&url("norange:s3cret@"), "script");
    assert_connection_error(&url("nokeys:s3cret@"), "NOPERM");
    assert_connection_error(&(url(":s3cret%2F%40,@") + "/99"), "DB index");

    let no_password = Server::start(&[]);
    let no_auth_command = Server::start(&["rename-command AUTH \"\""]);
    assert_connection_error(
        &format!("redis://:s3cret@127.0.0.1:{}", no_password.port),
        "has no password",
    );
    assert_connection_error(
        &format!("redis://:s3cret@127.0.0.1:{}", no_auth_command.port),
        "refused the password",
    );
    assert_connection_error(
        &format!(
            "redis://127.0.0.1:{},127.0.0.1:{}",
            no_password.port, no_auth_command.port
        ),
        "must have one host",
    );
}

#[test]
fn a_wrong_password_that_shows_only_later_is_reported() {
    let mut server = Server::stopped(&["requirepass right"]);
    let store = connect(&format!("redis://:s3cret@127.0.0.1:{}", server.port));
    server.restart();
    wait_until("the report", || {
        store
            .health()
            .problem
            .unwrap()
            .contains("password is wrong")
    });
}
