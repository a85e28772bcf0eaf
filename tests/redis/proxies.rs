//! Proxies that spread keys over several servers.

use std::hash::{BuildHasher, RandomState};
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use limitry::SharedLimiter;
use limitry::Source::Redis;
use redis::{Parser, Value};

use crate::server::{Server, find_free_port};
use crate::support::{count_admitted, sum_over_threads};
use crate::{connect, create_shared_limiter, expect_source, parse_rules, wait_until};

#[track_caller]
fn assert_exact_counts(url: &str, shards: &[Server]) {
    let stores = [(); 2].map(|()| connect(url));
    let fleet = stores
        .each_ref()
        .map(|store| create_shared_limiter(store, "token-bucket 10/day"));
    let admitted = sum_over_threads(16, |thread| {
        let mut keys = (0..50_u64).cycle().skip(thread as usize * 3);
        count_admitted(100, || {
            expect_source(
                Redis,
                fleet[thread as usize % 2].check(keys.next().unwrap()),
            )
        })
    });
    assert_eq!(admitted, 500);
    assert!(shards.iter().all(|shard| !shard.keys().is_empty()));
    assert_eq!(
        shards.iter().map(|shard| shard.keys().len()).sum::<usize>(),
        50
    );
    let limiter = SharedLimiter::new(
        &stores[0],
        "permits",
        &parse_rules("gcra 1000/day; in-flight 100"),
    )
    .unwrap();
    let permits: Vec<_> = (0..150)
        .map_while(|_| limiter.enter("key", 1).ok())
        .collect();
    assert_eq!(permits.len(), 100);
    drop(permits);
    limiter.settle(limiter.reserve("key", 80, Duration::ZERO), 10);
    assert_eq!(expect_source(Redis, limiter.check("key")).remaining(), 889);
    wait_until("a node count of 2", || stores[0].health().nodes == 2);
    assert_eq!(stores[0].health().problem, None);
}

/// Starts a proxy that sends each script call to the shard of its first key, and returns its URL. A
/// call with several keys gets `multi_key_error`, if that is set.
fn start_first_key_proxy(shards: &[Server; 3], multi_key_error: Option<&'static str>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let hasher = RandomState::new();
    let urls = shards.each_ref().map(Server::url);
    let serve = move |mut client: TcpStream| {
        let mut shards = urls.each_ref().map(|url| {
            redis::Client::open(&**url)
                .unwrap()
                .get_connection()
                .unwrap()
        });
        let mut parser = Parser::new();
        let mut commands = BufReader::new(client.try_clone().unwrap());
        client.set_nodelay(true).unwrap();
        while let Ok(command) = parser.parse_value(&mut commands) {
            let arguments: Vec<Vec<u8>> = redis::from_redis_value(command).unwrap();
            let reply = match multi_key_error {
                _ if !arguments[0].starts_with(b"EVAL") => b"-unsupported command\r\n".to_vec(),
                Some(message) if arguments[2] != b"1" => format!("-{message}\r\n").into(),
                _ => {
                    let shard = &mut shards[hasher.hash_one(&arguments[3]) as usize % 3];
                    shard
                        .send_packed_command(
                            &redis::Cmd::new().arg(&arguments).get_packed_command(),
                        )
                        .unwrap();
                    match shard.recv_response() {
                        Ok(Value::Int(number)) => format!(":{number}\r\n").into(),
                        Ok(Value::BulkString(bytes)) => {
                            [format!("${}\r\n", bytes.len()).as_bytes(), &bytes, b"\r\n"].concat()
                        }
                        Ok(Value::ServerError(error)) => format!("-{} \r\n", error.code()).into(),
                        _ => return,
                    }
                }
            };
            let _ = client.write_all(&reply);
        }
    };
    thread::spawn(move || {
        for (client, serve) in listener.incoming().flatten().zip(std::iter::repeat(serve)) {
            thread::spawn(move || serve(client));
        }
    });
    url
}

#[test]
fn counts_are_exact_behind_a_proxy_that_routes_by_the_first_key_or_rejects_several() {
    for multi_key_error in [
        None,
        Some("ERR CROSSSLOT keys are on several shards"),
        Some("keys differ"),
    ] {
        let shards = [(); 3].map(|()| Server::start(&[]));
        assert_exact_counts(&start_first_key_proxy(&shards, multi_key_error), &shards);
    }
}

#[test]
fn counts_are_exact_behind_twemproxy() {
    struct ChildGuard(std::process::Child);
    impl Drop for ChildGuard {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).unwrap();
        }
    }
    let (shards, port) = ([(); 3].map(|()| Server::start(&[])), find_free_port());
    let servers = shards
        .each_ref()
        .map(|shard| format!("    - 127.0.0.1:{}:1\n", shard.port))
        .concat();
    let settings = format!(
        "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash: murmur\n  distribution: modula\n  servers:\n{servers}"
    );
    std::fs::write(shards[0].path("proxy.yml"), settings).unwrap();
    let mut command = Command::new("nutcracker");
    command
        .args(["-a", "127.0.0.1", "-s", &find_free_port().to_string(), "-c"])
        .arg(shards[0].path("proxy.yml"));
    let _proxy = ChildGuard(
        command
            .stderr(Stdio::null())
            .spawn()
            .expect("nutcracker, which `make test` installs"),
    );
    wait_until("the proxy", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    assert_exact_counts(&format!("redis://127.0.0.1:{port}"), &shards);
}
