//! Waiting for unsynced changes, and the bound on them.

use std::time::{Duration, Instant};

use limitry::Source::{Fallback, Redis};
use limitry::{ManualClock, Registry, Store};

use crate::proxy::{Mode, Proxy};
use crate::server::Server;
use crate::support::secs;
use crate::{
    connect, create_shared_limiter, create_test_settings, expect_source, wait_until,
    wait_until_down,
};

const BUDGET: &str = "token-bucket 1/day burst 100000";

#[test]
fn a_flush_waits_for_settlements_and_times_out_in_an_outage() {
    let server = Server::start(&[]);
    let proxy = Proxy::new(&server);
    let store = connect(&proxy.url);
    let limiter = create_shared_limiter(&store, BUDGET);
    let observer = create_shared_limiter(&connect(&server.url()), BUDGET);
    let reserve = || {
        (0..600)
            .map(|_| limiter.reserve("key", 80, Duration::ZERO))
            .collect::<Vec<_>>()
    };
    let settle_all = |reservations: Vec<_>| {
        for reservation in reservations {
            limiter.settle(reservation, 10);
        }
    };
    settle_all(reserve());
    assert!(store.flush(secs(20.0)));
    assert_eq!(observer.peek("key").remaining(), 94_000);

    let reservations = reserve();
    proxy.set(Mode::Refuse);
    wait_until_down(&store);
    settle_all(reservations);
    assert!(!store.flush(secs(0.3)));
    assert_eq!(store.health().unsynced_changes, 600);
    proxy.set(Mode::Pass);
    assert!(store.flush(secs(20.0)));
    assert_eq!(
        (
            observer.peek("key").remaining(),
            store.health().unsynced_changes
        ),
        (88_000, 0)
    );
}

#[test]
fn closing_in_an_outage_times_out_soon() {
    let store = connect(&Server::stopped(&[]).url());
    assert!(
        expect_source(Fallback, create_shared_limiter(&store, BUDGET).check("key")).is_allowed()
    );
    let start = Instant::now();
    store.close();
    assert!(start.elapsed() < secs(3.0));
    assert!(
        expect_source(
            Fallback,
            create_shared_limiter(&store, BUDGET).check("other")
        )
        .is_allowed()
    );
    assert_eq!(store.health().unsynced_changes, 0);
}

#[test]
fn a_reload_of_the_redis_settings_keeps_the_unsynced_changes() {
    let mut server = Server::stopped(&[]);
    let format_file = |deadline: &str| {
        format!(
            "[redis]\nurl = '{}'\ndeadline = '{deadline}'\n[limit.limit]\nrules = '{BUDGET}'",
            server.url()
        )
    };
    let registry = Registry::new(format_file("9s")).unwrap();
    assert!(expect_source(Fallback, registry.limit("limit").check_n("key", 700)).is_allowed());
    registry.reload(format_file("10s")).unwrap();
    server.restart();
    assert!(registry.flush(secs(20.0)));
    assert_eq!(
        create_shared_limiter(&connect(&server.url()), BUDGET)
            .peek("key")
            .remaining(),
        99_300
    );
}

#[test]
fn a_full_queue_drops_changes_until_its_usage_has_drained() {
    const MAX_UNSYNCED_CHANGES: u64 = 250_000;
    let mut server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
    let per_minute = create_shared_limiter(&store, "fixed-window 100/min");
    let budget = create_shared_limiter(&store, BUDGET);
    assert!((0..MAX_UNSYNCED_CHANGES).all(|key| per_minute.check(key).is_allowed()));
    assert!(budget.check_n("unqueued", 700).is_allowed());
    let health = store.health();
    assert_eq!(
        (health.unsynced_changes, health.dropped_changes),
        (MAX_UNSYNCED_CHANGES, 1)
    );

    clock.advance(secs(60.0));
    // New changes purge the queue, less often on a slower machine.
    let mut new_keys = MAX_UNSYNCED_CHANGES..;
    wait_until("the purge", || {
        assert!(
            new_keys
                .by_ref()
                .take(10)
                .all(|key| per_minute.check(key).is_allowed())
        );
        store.health().unsynced_changes < MAX_UNSYNCED_CHANGES / 4
    });
    clock.advance(secs(60.0));
    let dropped_count = store.health().dropped_changes;
    assert!((0..2000_u64).all(|key| budget.check(key).is_allowed()));
    assert_eq!(store.health().dropped_changes, dropped_count);
    server.restart();
    assert!(store.flush(secs(20.0)));
    assert_eq!(server.keys().len(), 2000);
    assert_eq!(
        expect_source(Redis, budget.peek("unqueued")).remaining(),
        99_300
    );
}

#[test]
fn a_flush_waits_for_the_permits_of_the_fallback() {
    let server = Server::start(&[]);
    let proxy = Proxy::new(&server);
    let store = connect(&proxy.url);
    let [limiter, observer] =
        [&store, &connect(&server.url())].map(|store| create_shared_limiter(store, "in-flight 1"));
    proxy.set(Mode::Refuse);
    wait_until_down(&store);
    let permit = limiter.enter("key", 1).unwrap();
    assert!(!store.flush(secs(0.3)));
    proxy.set(Mode::Pass);
    assert!(store.flush(secs(20.0)));
    assert!(!expect_source(Redis, observer.peek("key")).is_allowed());
    drop(permit);
}

#[test]
fn closing_continues_while_redis_confirms_changes() {
    const KEY_COUNT: usize = 20_000;
    let server = Server::start(&[]);
    let proxy = Proxy::new(&server);
    let mut settings = create_test_settings();
    settings.deadline = secs(1.5);
    let store = Store::with_settings(&proxy.url, settings).unwrap();
    let limiter = create_shared_limiter(&store, BUDGET);
    proxy.set(Mode::Refuse);
    wait_until_down(&store);
    assert!((0..KEY_COUNT as u64).all(|key| limiter.check(key).is_allowed()));
    // At 256 changes for each reply, the queue would take 20 s.
    proxy.set(Mode::DelayReplies);
    crate::wait_until_up(&store);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(secs(12.0));
            proxy.set(Mode::Pass);
        });
        store.close();
    });
    assert_eq!(server.keys().len(), KEY_COUNT);
}

#[test]
fn a_change_whose_error_reply_is_lost_is_repeated_although_a_later_call_ran() {
    for (error_code, command) in [
        ("NOSCRIPT", "SCRIPT FLUSH"),
        ("OOM", "CONFIG SET maxmemory 1"),
    ] {
        let server = Server::start(&[]);
        let proxy = Proxy::new(&server);
        let store = connect(&proxy.url);
        let limiter = create_shared_limiter(&store, BUDGET);
        let [rejected, applied] =
            ["rejected", "applied"].map(|key| limiter.reserve(key, 80, Duration::ZERO));
        assert!(limiter.check_n("applied", 500).is_allowed());
        proxy.set(Mode::DropReplies);
        server.execute(command);
        limiter.settle(rejected, 10);
        std::thread::sleep(secs(0.3));
        assert!(
            server
                .query::<String>("INFO errorstats")
                .contains("errorstat_"),
            "{error_code}"
        );
        server.execute("CONFIG SET maxmemory 0");

        // The observer loads the script again.
        let observer = create_shared_limiter(&connect(&server.url()), BUDGET);
        assert_eq!(
            observer.peek("rejected").remaining(),
            99_920,
            "{error_code}"
        );
        limiter.settle(applied, 10);
        crate::wait_until("the later call", || {
            observer.peek("applied").remaining() == 99_490
        });
        proxy.set(Mode::Refuse);
        server.execute("CLIENT KILL TYPE normal");
        wait_until_down(&store);
        proxy.set(Mode::Pass);
        assert!(store.flush(secs(20.0)));
        let observer = create_shared_limiter(&connect(&server.url()), BUDGET);
        let balances = ["rejected", "applied"].map(|key| observer.peek(key).remaining());
        assert_eq!(balances, [99_990, 99_490], "{error_code}");
    }
}
