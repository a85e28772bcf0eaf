//! No input overflows a stack of 128 KB, which is what musl gives a thread. An overflow ends the
//! program.

#![cfg(not(limitry_sanitized))] // A sanitizer's frames are several times as large.

mod support;

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use limitry::{Registry, Rule, SharedLimiter, Source, Store, StoreSettings, check_all};
use support::{ALGORITHMS, create_keyed, secs};

fn run_on_small_stack(work: impl FnOnce() + Send) {
    let builder = thread::Builder::new().stack_size(128 << 10);
    thread::scope(|scope| builder.spawn_scoped(scope, work).unwrap().join().unwrap());
}

fn create_dotted_key(parts: usize) -> String {
    vec!["a"; parts].join(".")
}

/// Returns TOML with `depth` nested inline tables, each under a key of `depth` parts.
fn create_nested_tables(depth: usize) -> String {
    format!(
        "a = {}1{}",
        format!("{{{} = ", create_dotted_key(depth)).repeat(depth),
        "}".repeat(depth)
    )
}

#[test]
fn deeply_nested_toml_is_an_error_with_its_line_number() {
    let create_nested_documents = |depth: usize| {
        [
            create_nested_tables(depth),
            format!("a = {}{}", "[".repeat(depth), "]".repeat(depth)),
            format!("a = {}", "[{a = ".repeat(depth)),
            format!("{} = 1", create_dotted_key(depth)),
            format!("[{}]", create_dotted_key(depth)),
            format!("[[{}]]", create_dotted_key(depth)),
        ]
    };
    run_on_small_stack(|| {
        for text in create_nested_documents(79)
            .into_iter()
            .chain(create_nested_documents(300))
        {
            let message = Registry::new(format!("[limit]\n{text}"))
                .unwrap_err()
                .to_string();
            assert!(
                message.starts_with("line 2: ") && message.contains("nested too deeply"),
                "{message}"
            );
        }
        for invalid_line in ["b = ]]]]", "b = }}}}", "b = [}", "= 1", "[b"] {
            let text = format!(
                "{}{}",
                format!("{invalid_line}\n").repeat(100),
                create_nested_tables(79)
            );
            assert!(
                Registry::new(text)
                    .unwrap_err()
                    .to_string()
                    .starts_with("line ")
            );
        }
        // This is the most deeply nested document that the parser builds and drops.
        let headers: String = (1..=8)
            .map(|parts| format!("[[{}]]\n", create_dotted_key(parts)))
            .collect();
        let message = Registry::new(headers + &create_nested_tables(8))
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with(r#"line 1: "a" is unknown"#),
            "{message}"
        );
    });
}

#[test]
fn the_most_deeply_nested_valid_rules_load() {
    run_on_small_stack(|| {
        let rules =
            "limit = {a = {rules = [], overrides = {b = ['sliding-window 1/h slices 120']}}}";
        let limit = Registry::new(rules).unwrap().limit("a");
        assert!(limit.check("b").is_allowed() && !limit.check("b").is_allowed());
    });
}

#[test]
fn long_rules_and_urls_are_errors() {
    run_on_small_stack(|| {
        for part in [
            "(", "[", "1/", "1s", "burst 1 ", "%25", "../", "a,", "@", "&a=b",
        ] {
            for text in [part.repeat(400), part.repeat(100_000)] {
                assert!(
                    format!("token-bucket {text}").parse::<Rule>().is_err(),
                    "{part}"
                );
                assert!(
                    Store::new(&format!("redis://127.0.0.1:1/{text}/x")).is_err(),
                    "{part}"
                );
            }
        }
    });
}

#[test]
fn many_claims_and_large_keys_are_decided() {
    let large_key = vec![7_u8; 4 << 20];
    run_on_small_stack(|| {
        for algorithm in ALGORITHMS {
            let (limiter, _) = create_keyed(&format!("{algorithm} 1/h"));
            let claims: Vec<_> = (0..64).map(|key| limiter.claim(key, 1)).collect();
            assert!(check_all(&claims).is_allowed() && !check_all(&claims).is_allowed());
            assert!(
                limiter.check(&large_key[..]).is_allowed()
                    && !limiter.check(&large_key[..]).is_allowed()
            );
        }
    });
}

/// Starts a mock Redis server on loopback and returns its port. The server sends `reply` to any
/// command that names the key "deep", and appears healthy otherwise.
fn start_mock_server(reply: String) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let reply = reply.clone();
            thread::spawn(move || {
                let mut parser = redis::Parser::new();
                while let Ok(command) = parser.parse_value(&mut client) {
                    let arguments: Vec<Vec<u8>> = redis::from_redis_value(command).unwrap();
                    let is_deep = arguments.iter().any(|argument| argument.ends_with(b"deep"));
                    let response = match &arguments[0][..] {
                        b"CLUSTER" => "-ERR This instance has cluster support disabled\r\n",
                        _ if is_deep => &reply,
                        _ => ":1\r\n",
                    };
                    let _ = client.write_all(response.as_bytes());
                }
            });
        }
    });
    port
}

#[test]
fn a_deeply_nested_reply_triggers_the_fallback() {
    let mut settings = StoreSettings::default();
    settings.deadline = secs(10.0);
    for (aggregate_header, depth) in [
        ("*1\r\n", 6),
        ("*1\r\n", 99),
        ("*1\r\n", 5000),
        ("~1\r\n", 99),
    ] {
        let url = format!(
            "redis://127.0.0.1:{}",
            start_mock_server(aggregate_header.repeat(depth) + ":1\r\n")
        );
        run_on_small_stack(|| {
            let store = Store::with_settings(&url, settings.clone()).unwrap();
            assert_eq!(store.health().problem, None);
            let rules = ["token-bucket 1/s".parse().unwrap()];
            let limiter = SharedLimiter::new(&store, "limit", &rules).unwrap();
            // A lone caller reads its own reply, once the store's thread has released the
            // connection.
            thread::sleep(secs(0.02));
            assert_ne!(limiter.check("deep").source(), Source::Redis);
        });
    }
}

#[test]
fn tls_setup_fits_in_a_small_stack() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("rediss://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client
                .read(&mut [0; 4096])
                .and_then(|_| client.write(b"-ERR not TLS\r\n"));
        }
    });
    let directory = tempfile::tempdir().unwrap();
    let openssl_arguments =
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem";
    let mut openssl = std::process::Command::new("openssl");
    assert!(
        openssl
            .args(openssl_arguments.split(' '))
            .current_dir(&directory)
            .output()
            .unwrap()
            .status
            .success()
    );
    let directory_path = directory.path().display();
    let url = format!(
        "{url}?ca={directory_path}/cert.pem&cert={directory_path}/cert.pem&key={directory_path}/key.pem"
    );
    run_on_small_stack(|| {
        let message = Store::new(&url).unwrap_err().to_string();
        assert!(message.contains("does not speak TLS"), "{message}");
    });
}
