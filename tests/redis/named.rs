//! Named limits that are shared.

use std::task::Waker;
use std::time::Instant;

use limitry::Source::{Fallback, Local, Redis};
use limitry::{Operation, Registry};

use crate::server::Server;
use crate::support::{count_admitted, secs};
use crate::{expect_source, wait_until};

fn format_file(url: &str, limit: &str) -> String {
    format!(
        "[redis]\nurl = '{url}'\ndeadline = '10s'\n[limit.a]\n{}",
        limit.replace("; ", "\n")
    )
}

#[test]
fn nodes_share_a_limit_and_its_overrides() {
    let mut server = Server::start(&[]);
    let text = |extra_fields: &str| {
        format_file(
            &server.url(),
            &format!("rules = 'sliding-window 4/day'; {extra_fields}"),
        )
    };
    let nodes = [(); 2].map(|()| Registry::new(text("")).unwrap());
    let limits = nodes.each_ref().map(|node| node.limit("a"));
    let consume = |call_count| {
        limits
            .each_ref()
            .map(|limit| count_admitted(call_count, || expect_source(Redis, limit.check("alice"))))
    };
    assert_eq!(consume(3), [3, 1]);
    for node in &nodes {
        node.reload(text("overrides.alice = 'sliding-window 7/day'"))
            .unwrap();
    }
    assert_eq!(consume(2), [2, 1]);

    nodes[0].reload(text("mode = 'shadow'")).unwrap();
    assert_eq!(
        count_admitted(9, || expect_source(Redis, limits[0].check("bob"))),
        9
    );
    assert!(
        nodes[0].metrics().contains("outcome=\"would_refuse\"} 5\n")
            && nodes[0].metrics().contains("redis_up 1\n")
    );
    server.kill();
    wait_until("down", || {
        nodes[1].store_health().unwrap().problem.is_some()
    });
    let mut query = limits[1].start("carol", Operation::Admit(1));
    assert!(
        expect_source(Fallback, query.finish()).is_allowed() && query.headers().limit() == Some(4)
    );
    assert!(
        [
            "redis_up 0\n",
            "fallback_decisions_total 1\n",
            "fallback_causes_total{cause=\"outage\"} 1\n"
        ]
        .iter()
        .all(|line| nodes[1].metrics().contains(line))
    );
}

#[test]
fn usage_moves_into_redis_and_out_of_it() {
    let server = Server::start(&["requirepass s3cret"]);
    let rules = "rules = 'token-bucket 10/day'";
    let url = format!("redis://:s3cret@127.0.0.1:{}", server.port);
    let registry = Registry::new(format!("limit.a.{rules}")).unwrap();
    let limit = registry.limit("a");
    assert_eq!(
        (
            expect_source(Local, limit.check_n("key", 2)).remaining(),
            registry.store_health()
        ),
        (8, None)
    );
    let error = registry
        .reload(format_file(
            &url.replace("s3cret", "s3cret2"),
            "mode = 'off'",
        ))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("password is wrong") && !error.contains("s3cret"),
        "{error}"
    );
    for (text, source, remaining) in [
        (format!("limit.a.{rules}"), Local, 7),
        (format_file(&url, rules), Redis, 6),
        (format_file(&format!("{url}/0"), rules), Redis, 5),
        (
            format_file(&url, &format!("{rules}; shared = false")),
            Local,
            4,
        ),
    ] {
        registry.reload(&text).unwrap();
        assert_eq!(
            expect_source(source, limit.check("key")).remaining(),
            remaining,
            "{text}"
        );
    }
    // Redis has already counted some of the local usage, and the second charge must leave no debt.
    registry.reload(format_file(&url, rules)).unwrap();
    let wait = expect_source(Redis, limit.check("key"))
        .retry_after()
        .unwrap();
    assert!((secs(8600.0)..=secs(8641.0)).contains(&wait), "{wait:?}");
    wait_until("one node", || registry.store_health().unwrap().nodes == 1);
}

#[test]
fn a_shared_delay_is_waited_out_or_cancelled() {
    let server = Server::start(&[]);
    let registry = Registry::new(format_file(
        &server.url(),
        "rules = 'leaky-bucket 1/3s queue 2'",
    ));
    let limit = registry.unwrap().limit("a");
    let queue = || {
        let mut query = limit.start("key", Operation::Admit(1));
        assert!(query.poll(Waker::noop()).is_continue() && limit.peek("key").remaining() == 0);
        assert!(query.poll(Waker::noop()).is_continue());
        query
    };
    assert!(limit.check("key").is_allowed());
    drop(queue());
    assert_eq!(limit.peek("key").remaining(), 1);
    let mut waiting = queue();
    for _ in 0..2 {
        let mut refused = limit.start("key", Operation::Admit(1));
        assert!(!refused.finish().is_allowed());
        assert!(matches!(refused.headers().retry_after(), Some(1..=3)));
    }
    assert!(
        expect_source(Redis, waiting.finish()).is_allowed() && waiting.headers().limit() == Some(2)
    );
}

#[test]
fn a_watched_file_is_retried_until_redis_accepts_its_password() {
    let server = Server::start(&["user app on >old ~* +@all"]);
    let path = tempfile::NamedTempFile::new().unwrap();
    let save = |password: &str, mode: &str| {
        let url = format!("redis://app:{password}@127.0.0.1:{}", server.port);
        std::fs::write(&path, format_file(&url, &format!("mode = '{mode}'"))).unwrap();
    };
    save("old", "off");
    let registry = Registry::watch(&path).unwrap();
    save("new", "block");
    wait_until("refused", || {
        registry.metrics().contains("last_reload_successful 0")
    });
    server.execute("ACL SETUSER app >new");
    wait_until("applied", || {
        registry.limit("a").mode() == limitry::Mode::Block
    });
}

#[test]
#[allow(unsafe_code)]
fn a_child_that_is_forked_during_a_reload_inherits_no_lock() {
    let server = Server::start(&[]);
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, "[limit]").unwrap();
    let registry = Registry::watch(&path).unwrap();
    // Connecting to the suspended server makes the reload last a second or more.
    server.suspend();
    std::fs::write(&path, format_file(&server.url(), "mode = 'block'")).unwrap();
    std::thread::sleep(secs(1.3));
    let mut status = 1;
    // SAFETY: the child only takes the registry's locks, and ends with no clean-up.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(10);
            registry.close();
            libc::_exit(0);
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn a_tool_that_only_loads_the_file_takes_no_share() {
    let server = Server::start(&[]);
    let text = |count: u64| {
        format_file(
            &server.url(),
            &format!("rules = 'fixed-window {count}/day'"),
        )
    };
    let nodes = [(); 4].map(|()| Registry::new(text(120)).unwrap());
    let _limits = [nodes[0].limit("a"), nodes[1].limit("a")];
    let get_node_count = |node: usize| nodes[node].store_health().unwrap().nodes;
    wait_until("all have started", || get_node_count(3) == 4);
    wait_until("a node count of 2", || get_node_count(0) == 2);
    for node in &nodes {
        node.reload(text(240)).unwrap();
    }
    std::thread::sleep(secs(2.0));
    wait_until("still 2", || get_node_count(0) == 2);
}

#[test]
fn the_first_fallback_does_not_rebuild_a_large_table() {
    let server = Server::stopped(&[]);
    let rules = "rules = 'token-bucket 10/day'";
    let is_much_faster_than_filling = |_| {
        let registry = Registry::new(format!("limit.a.{rules}")).unwrap();
        let limit = registry.limit("a");
        let start = Instant::now();
        for key in 0..400_000_u64 {
            let _ = limit.check(key);
        }
        let fill_duration = start.elapsed();
        registry
            .reload(format_file(&server.url(), rules).replace("deadline = '10s'", "nodes = 2"))
            .unwrap();
        let start = Instant::now();
        assert!(expect_source(Fallback, limit.check("new")).is_allowed());
        start.elapsed() < fill_duration / 30
    };
    // The machine may stop this thread at the wrong moment, but not every time.
    assert!((0..5).any(is_much_faster_than_filling));
}
