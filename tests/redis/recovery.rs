//! What a node has done during an outage reaches Redis after recovery, exactly once, with no
//! further call on the key.

use std::task::Waker;
use std::time::Duration;

use limitry::Source::{Fallback, Redis};
use limitry::{Limit, ManualClock, Operation, Reason, SharedLimiter, Store, StoreSettings};

use crate::deployments::start_cluster;
use crate::proxy::{Mode, Proxy, REQUEST_DELAY};
use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs};
use crate::{
    connect, create_shared_limiter, create_test_settings, expect_source, parse_rules, wait_until,
    wait_until_down, wait_until_up,
};

/// Nothing refills during a test, and no window ends.
const BUDGET: &str = "token-bucket 1/day burst 100000";
const LOGIN_RULES: &str = "sliding-window 5/10min; lockout 15min";

fn create_settings(node_count: u32) -> StoreSettings {
    let mut settings = create_test_settings();
    settings.nodes = node_count;
    settings.deadline = secs(0.5);
    settings
}

/// A node whose connection to Redis can fail, and an observer that is connected directly.
struct Fixture {
    server: Server,
    proxy: Proxy,
    store: Store,
    observer_store: Store,
    clock: ManualClock,
}

impl Fixture {
    fn new(node_count: u32) -> Self {
        let server = Server::start(&[]);
        let clock = ManualClock::new();
        clock.set(Duration::from_secs(20_000 * 86_400));
        let proxy = Proxy::new(&server);
        let store = Store::with_clock(&proxy.url, create_settings(node_count), &clock).unwrap();
        let observer_store =
            Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
        Self {
            server,
            proxy,
            store,
            observer_store,
            clock,
        }
    }

    /// Returns the node's limiter and the observer's.
    fn create_limiters(&self, text: &str) -> [SharedLimiter; 2] {
        [&self.store, &self.observer_store]
            .map(|store| SharedLimiter::new(store, text, &parse_rules(text)).unwrap())
    }

    fn start_outage(&self) {
        self.proxy.set(Mode::Refuse);
        wait_until_down(&self.store);
    }

    fn end_outage(&self) {
        self.proxy.set(Mode::Pass);
        wait_until_up(&self.store);
    }
}

fn get_usage(observer: &SharedLimiter, key: &str) -> u64 {
    100_000 - expect_source(Redis, observer.peek(key)).remaining()
}

/// Waits until Redis has `expected` in use for `key`, and checks that it stays so.
#[track_caller]
fn wait_for_usage(observer: &SharedLimiter, key: &str, expected: u64) {
    let start = std::time::Instant::now();
    while get_usage(observer, key) != expected && start.elapsed() < secs(8.0) {
        std::thread::sleep(secs(0.01));
    }
    std::thread::sleep(secs(0.3));
    assert_eq!(get_usage(observer, key), expected, "{key}: {observer:?}");
}

#[test]
fn usage_reaches_redis_without_another_call() {
    let fixture = Fixture::new(1);
    let limiters =
        ALGORITHMS.map(|algorithm| fixture.create_limiters(&format!("{algorithm} 100000/day")));
    let [many_keys, observer] = fixture.create_limiters(BUDGET);
    fixture.start_outage();
    for [limiter, _] in &limiters {
        assert_eq!(
            count_admitted(200, || expect_source(Fallback, limiter.check_n("key", 100))),
            200
        );
    }
    assert!((0..3000).all(|key| many_keys.check_n(key.to_string(), key + 1).is_allowed()));
    fixture.end_outage();
    for [_, observer] in &limiters {
        wait_for_usage(observer, "key", 20_000);
    }
    wait_until("every key", || fixture.server.keys().len() == 3004);
    assert!((0..3000).all(|key| get_usage(&observer, &key.to_string()) == key + 1));
}

#[test]
fn closing_right_after_recovery_sends_the_usage() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(BUDGET);
    fixture.start_outage();
    assert!(expect_source(Fallback, limiter.check_n("key", 20_000)).is_allowed());
    fixture.proxy.set(Mode::Pass);
    fixture.store.close();
    assert_eq!(get_usage(&observer, "key"), 20_000);
}

#[test]
fn dropping_a_store_sends_its_settlements() {
    let server = Server::start(&[]);
    let proxy = Proxy::new(&server);
    let limiter = create_shared_limiter(&connect(&proxy.url), BUDGET);
    let reservations: Vec<_> = (0..20)
        .map(|_| limiter.reserve("key", 100, Duration::ZERO))
        .collect();
    // The first settlement is delayed, and the others wait behind it.
    proxy.set(Mode::DelayOneRequest);
    for reservation in reservations {
        limiter.settle(reservation, 10);
    }
    drop(limiter);
    assert_eq!(
        get_usage(
            &create_shared_limiter(&connect(&server.url()), BUDGET),
            "key"
        ),
        200
    );
}

/// Reserves 8,000 and takes a permit. After `start_fault`, it settles at 1,000 and releases the
/// permit.
fn check_corrections_survive(
    [limiter, observer]: &[SharedLimiter; 2],
    start_fault: impl FnOnce(),
    end_fault: impl FnOnce(),
) {
    assert!(observer.check_n("key", 50_000).is_allowed());
    let reservation = limiter.reserve("key", 8000, Duration::ZERO);
    let permit = limiter.enter("key", 0).unwrap();
    start_fault();
    limiter.settle(reservation, 1000);
    drop(permit);
    std::thread::sleep(secs(0.2));
    end_fault();
    wait_for_usage(observer, "key", 51_000);
    assert!(observer.enter("key", 0).is_ok());
}

const BUDGET_WITH_PERMIT: &str = "token-bucket 1/day burst 100000; in-flight 1";

#[test]
fn corrections_survive_a_full_server() {
    let fixture = Fixture::new(1);
    check_corrections_survive(
        &fixture.create_limiters(BUDGET_WITH_PERMIT),
        || fixture.server.execute("CONFIG SET maxmemory 1"),
        || {
            fixture.server.execute("CONFIG SET maxmemory 0");
            wait_until_up(&fixture.observer_store);
        },
    );
}

#[test]
fn corrections_apply_once_whether_the_request_or_the_reply_is_lost() {
    for mode in [Mode::DropOneReply, Mode::Partition, Mode::Refuse] {
        let fixture = Fixture::new(1);
        check_corrections_survive(
            &fixture.create_limiters(BUDGET_WITH_PERMIT),
            || fixture.proxy.set(mode),
            || {
                if mode == Mode::Partition {
                    // A real connection that has lost bytes delivers no later ones.
                    std::thread::sleep(secs(1.2));
                }
                fixture.proxy.set(Mode::Pass);
            },
        );
    }
}

#[test]
fn a_reservation_whose_reply_is_lost_is_settled_in_redis() {
    for settles_before_recovery in [true, false] {
        let fixture = Fixture::new(1);
        let [limiter, observer] = fixture.create_limiters(BUDGET);
        assert!(expect_source(Redis, limiter.check_n("key", 500)).is_allowed());
        fixture.proxy.set(Mode::DropOneReply);
        let reservation = limiter.reserve("key", 8000, Duration::ZERO);
        assert!(expect_source(Fallback, reservation.decision()).is_allowed());
        assert_eq!(get_usage(&observer, "key"), 8500);
        if !settles_before_recovery {
            assert!(fixture.store.flush(secs(10.0)));
        }
        limiter.settle(reservation, 1000);
        assert!(fixture.store.flush(secs(10.0)));
        assert_eq!(get_usage(&observer, "key"), 1500);
    }
}

#[test]
fn a_denied_reservation_whose_reply_is_lost_returns_nothing_to_redis() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(BUDGET);
    assert!(expect_source(Redis, limiter.check("other")).is_allowed());
    assert!(observer.check_n("key", 99_000).is_allowed());
    fixture.proxy.set(Mode::DropOneReply);
    let reservation = limiter.reserve("key", 8000, Duration::ZERO);
    assert!(expect_source(Fallback, reservation.decision()).is_allowed());
    limiter.cancel(reservation);
    assert!(fixture.store.flush(secs(10.0)));
    assert_eq!(get_usage(&observer, "key"), 99_000);
}

#[test]
fn a_correction_that_arrives_after_its_repeat_does_not_run() {
    let fixture = Fixture::new(1);
    let limiters = fixture.create_limiters(BUDGET_WITH_PERMIT);
    check_corrections_survive(
        &limiters,
        || fixture.proxy.set(Mode::DelayOneRequest),
        || {},
    );
    std::thread::sleep(REQUEST_DELAY);
    assert_eq!(get_usage(&limiters[1], "key"), 51_000);
}

#[test]
fn corrections_follow_a_sentinel_failover() {
    let mut primary = Server::start(&["repl-diskless-sync-delay 0"]);
    let replica = Server::start(&[&format!("replicaof 127.0.0.1 {}", primary.port)]);
    let is_replicating = || {
        replica
            .query::<String>("INFO replication")
            .contains("master_link_status:up")
    };
    wait_until("replication", is_replicating);
    let sentinel = Server::start(&[
        &format!("sentinel monitor main 127.0.0.1 {} 1", primary.port),
        "sentinel down-after-milliseconds main 1000",
    ]);
    wait_until("the sentinel's view", || {
        format!(
            "{:?}",
            sentinel.query::<redis::Value>("SENTINEL REPLICAS main")
        )
        .contains("\"ok\"")
    });
    let url = format!("{}?sentinel=main", sentinel.url());
    let stores = [(); 2].map(|()| connect(&url));
    check_corrections_survive(
        &stores
            .each_ref()
            .map(|store| create_shared_limiter(store, BUDGET_WITH_PERMIT)),
        || {
            primary.execute("SET replicated 1");
            wait_until("the replica's copy", || {
                replica.query::<bool>("EXISTS replicated")
            });
            primary.kill();
            wait_until_down(&stores[1]);
        },
        || {
            let get_primary_port = || {
                sentinel
                    .query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main")
                    .1
            };
            wait_until("the promotion", || get_primary_port() == replica.port);
            let observer = create_shared_limiter(&stores[1], BUDGET_WITH_PERMIT);
            wait_until("the new primary", || {
                observer.peek("other").source() == Redis
            });
        },
    );
}

#[test]
fn a_cluster_receives_the_changes_for_a_primary_that_was_down() {
    let nodes = start_cluster();
    let store = Store::with_settings(&nodes[0].url(), create_settings(1)).unwrap();
    let limiter = create_shared_limiter(&store, BUDGET);
    let keys: Vec<_> = (0..60).map(|number: u32| number.to_string()).collect();
    let reservations: Vec<_> = keys
        .iter()
        .map(|key| limiter.reserve(key, 80, Duration::ZERO))
        .collect();
    nodes[1].execute("CONFIG SET maxmemory 1");
    for (key, reservation) in keys.iter().zip(reservations) {
        limiter.settle(reservation, 10);
        assert!(limiter.check_n(key, 5).is_allowed());
    }
    nodes[1].execute("CONFIG SET maxmemory 0");
    let observer = create_shared_limiter(&connect(&nodes[0].url()), BUDGET);
    wait_until("every key", || {
        keys.iter()
            .all(|key| observer.peek(key).remaining() == 100_000 - 15)
    });
}

#[test]
fn a_call_whose_request_is_lost_is_charged_once() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(BUDGET);
    fixture.proxy.set(Mode::DelayOneRequest);
    assert!(expect_source(Fallback, limiter.check_n("key", 7)).is_allowed());
    wait_for_usage(&observer, "key", 7);
    std::thread::sleep(REQUEST_DELAY);
    assert_eq!(get_usage(&observer, "key"), 7);

    fixture.proxy.set(Mode::Partition);
    assert!(expect_source(Fallback, limiter.check_n("key", 30)).is_allowed());
    std::thread::sleep(secs(1.0));
    fixture.end_outage();
    wait_for_usage(&observer, "key", 37);
}

#[test]
fn a_reservation_of_the_fallback_is_settled_wherever_its_cost_is() {
    let fixture = Fixture::new(2);
    let limiters =
        ALGORITHMS.map(|algorithm| fixture.create_limiters(&format!("{algorithm} 100000/day")));
    fixture.start_outage();
    let reservations = limiters.each_ref().map(|[limiter, _]| {
        let [early, late] = ["early", "late"].map(|key| limiter.reserve(key, 8000, Duration::ZERO));
        limiter.settle(early, 1000);
        [late, limiter.reserve("reset", 8000, Duration::ZERO)]
    });
    fixture.end_outage();
    for ([limiter, observer], [late, voided]) in limiters.iter().zip(reservations) {
        wait_until("the usage", || {
            ["late", "reset"].map(|key| get_usage(observer, key)) == [8000; 2]
        });
        assert!(
            observer.reset("reset").is_allowed() && observer.check_n("reset", 9000).is_allowed()
        );
        limiter.cancel(voided);
        limiter.settle(late, 1000);
        wait_for_usage(observer, "late", 1000);
        assert_eq!(
            ["early", "reset"].map(|key| get_usage(observer, key)),
            [1000, 9000]
        );
    }
}

#[test]
fn a_reservation_that_outlasts_a_stall_is_settled() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(BUDGET);
    fixture.server.suspend();
    let stalled = limiter.reserve("stalled", 8000, Duration::ZERO);
    assert!(expect_source(Fallback, stalled.decision()).is_allowed());
    fixture.server.resume();
    wait_until_up(&fixture.observer_store);
    wait_until("recovery", || limiter.peek("other").source() == Redis);
    limiter.settle(stalled, 1000);
    wait_for_usage(&observer, "stalled", 1000);
}

#[test]
fn a_reservation_whose_denial_is_lost_returns_nothing() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters("fixed-window 100000/day; lockout 1s");
    assert!(observer.check_n("key", 100_000).is_allowed());
    // The denial starts a lock-out, so the call is logged as having run.
    fixture.proxy.set(Mode::DropOneReply);
    let reservation = limiter.reserve("key", 80_000, Duration::ZERO);
    assert!(expect_source(Fallback, reservation.decision()).is_allowed());
    limiter.settle(reservation, 10_000);
    wait_until("recovery", || limiter.peek("other").source() == Redis);
    fixture.clock.advance(secs(2.0));
    wait_for_usage(&limiter, "key", 100_000);
}

#[test]
fn a_reset_voids_the_reservations_and_the_doubtful_calls_of_the_fallback() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(BUDGET);
    fixture.proxy.set(Mode::Partition);
    assert!(expect_source(Fallback, limiter.check_n("key", 7)).is_allowed());
    fixture.start_outage();
    let reservation = limiter.reserve("key", 80_000, Duration::ZERO);
    assert!(expect_source(Fallback, limiter.reset("key")).is_allowed());
    fixture.end_outage();
    assert_eq!(get_usage(&limiter, "key"), 0);
    assert!(observer.check_n("key", 100_000).is_allowed());
    limiter.cancel(reservation);
    assert_eq!(get_usage(&limiter, "key"), 100_000);
}

#[test]
fn a_reset_that_is_in_doubt_voids_an_earlier_call_in_doubt() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(BUDGET);
    assert!(expect_source(Redis, limiter.check_n("key", 500)).is_allowed());
    fixture.proxy.set(Mode::Partition);
    // The reset is sent too, because the link is not down until some time after the first deadline.
    assert!(expect_source(Fallback, limiter.check_n("key", 7)).is_allowed());
    assert!(expect_source(Fallback, limiter.reset("key")).is_allowed());
    assert!(expect_source(Fallback, limiter.check_n("key", 20)).is_allowed());
    fixture.start_outage();
    fixture.end_outage();
    wait_for_usage(&observer, "key", 20);
}

#[test]
fn a_late_reset_keeps_later_windows_and_lockouts() {
    let fixture = Fixture::new(1);
    let [limiter, observer] =
        fixture.create_limiters("fixed-window 5/min; fixed-window 7/day; lockout 1h");
    assert!(
        ["window", "lockout"]
            .iter()
            .all(|key| limiter.check_n(key, 3).is_allowed())
    );
    fixture.start_outage();
    assert!(
        ["window", "lockout"]
            .iter()
            .all(|key| limiter.reset(key).is_allowed())
    );
    fixture.clock.advance(secs(60.0));
    assert!(
        observer.check_n("window", 3).is_allowed() && !observer.check_n("lockout", 5).is_allowed()
    );
    fixture.end_outage();
    // The day's count is reset, and the new minute's is not.
    assert_eq!(expect_source(Redis, limiter.peek("window")).remaining(), 2);
    assert_eq!(
        expect_source(Redis, limiter.peek("lockout")).reason(),
        Some(Reason::LockedOut)
    );
}

#[test]
fn a_late_reset_keeps_a_later_lockout_of_another_nodes_fallback() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(LOGIN_RULES);
    let other_proxy = Proxy::new(&fixture.server);
    let other_store =
        Store::with_clock(&other_proxy.url, create_settings(1), &fixture.clock).unwrap();
    let other_limiter =
        SharedLimiter::new(&other_store, LOGIN_RULES, &parse_rules(LOGIN_RULES)).unwrap();
    assert!(
        ["earlier", "later"]
            .iter()
            .all(|key| other_limiter.check_n(key, 5).is_allowed())
    );
    let start_lockout = |key| {
        assert_eq!(
            expect_source(Fallback, other_limiter.check(key)).retry_after(),
            Some(secs(900.0))
        );
    };
    fixture.start_outage();
    other_proxy.set(Mode::Refuse);
    wait_until_down(&other_store);
    start_lockout("earlier");
    fixture.clock.advance(secs(10.0));
    assert!(
        ["earlier", "later"]
            .iter()
            .all(|key| limiter.reset(key).is_allowed())
    );
    fixture.clock.advance(secs(10.0));
    start_lockout("later");
    other_proxy.set(Mode::Pass);
    wait_until("the lock-outs", || {
        ["earlier", "later"].map(|key| observer.peek(key).reason()) == [Some(Reason::LockedOut); 2]
    });
    fixture.end_outage();
    assert_eq!(
        ["earlier", "later"].map(|key| expect_source(Redis, limiter.peek(key)).reason()),
        [None, Some(Reason::LockedOut)]
    );
}

#[test]
fn calls_with_several_keys_pass_while_their_slot_is_migrated() {
    let nodes = start_cluster();
    let limiter = create_shared_limiter(
        &connect(&nodes[0].url()),
        "token-bucket 1/day burst 100000; in-flight 100",
    );
    assert!(limiter.check_n("key", 500).is_allowed());
    let slot: usize = nodes[0].query("CLUSTER KEYSLOT limitry:1:limit:t:key");
    let source = &nodes[slot * 3 / 16_384];
    let target = &nodes[(slot * 3 / 16_384 + 1) % 3];
    let [source_id, target_id] = [source, target].map(|node| node.query::<String>("CLUSTER MYID"));
    target.execute(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
    source.execute(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
    let reservation = limiter.reserve("key", 80, Duration::ZERO);
    assert!(expect_source(Redis, reservation.decision()).is_allowed());
    limiter.settle(reservation, 10);
    wait_for_usage(&limiter, "key", 510);
}

#[test]
fn a_reservation_of_an_earlier_window_returns_nothing_to_the_next() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters("fixed-window 100000/day");
    fixture.start_outage();
    let reservation = limiter.reserve("key", 8000, Duration::ZERO);
    assert!(expect_source(Fallback, limiter.refund("refunded", 500)).is_allowed());
    fixture.clock.advance(Duration::from_secs(86_400));
    assert!(
        limiter.check_n("key", 3000).is_allowed() && observer.check_n("refunded", 700).is_allowed()
    );
    fixture.end_outage();
    wait_for_usage(&observer, "key", 3000);
    limiter.cancel(reservation);
    assert_eq!(get_usage(&limiter, "key"), 3000);
    assert_eq!(get_usage(&limiter, "refunded"), 700);
}

#[test]
fn a_reset_and_a_refund_reach_redis_in_order_with_the_usage() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters(BUDGET);
    assert!(
        ["reset", "refunded"]
            .iter()
            .all(|key| limiter.check_n(key, 5000).is_allowed())
    );
    fixture.start_outage();
    assert!(
        ["reset", "refunded"]
            .iter()
            .all(|key| limiter.check_n(key, 300).is_allowed())
    );
    assert!(expect_source(Fallback, limiter.reset("reset")).is_allowed());
    assert!(expect_source(Fallback, limiter.refund("refunded", 1000)).is_allowed());
    assert!(
        ["reset", "refunded"]
            .iter()
            .all(|key| limiter.check_n(key, 20).is_allowed())
    );
    fixture.end_outage();
    wait_for_usage(&observer, "reset", 20);
    wait_for_usage(&observer, "refunded", 4320);
}

#[test]
fn a_denial_by_the_share_starts_no_lockout() {
    let fixture = Fixture::new(6);
    let [limiter, observer] = fixture.create_limiters(LOGIN_RULES);
    assert_eq!(expect_source(Redis, limiter.check("user")).remaining(), 4);
    fixture.start_outage();
    for _ in 0..10 {
        assert_eq!(
            expect_source(Fallback, limiter.check("user")).reason(),
            Some(Reason::OverLimit)
        );
    }
    fixture.end_outage();
    assert_eq!(expect_source(Redis, limiter.check("user")).remaining(), 3);
    assert!(observer.check("user").is_allowed());
}

#[test]
fn a_lockout_that_the_fallback_starts_reaches_redis() {
    let fixture = Fixture::new(6);
    let [limiter, observer] = fixture.create_limiters(LOGIN_RULES);
    assert_eq!(
        count_admitted(5, || expect_source(Redis, limiter.check("user"))),
        5
    );
    fixture.start_outage();
    assert_eq!(
        expect_source(Fallback, limiter.check("user")).retry_after(),
        Some(secs(900.0))
    );
    fixture.clock.advance(secs(720.0));
    fixture.end_outage();
    wait_until("the lock-out", || {
        observer.peek("user").reason() == Some(Reason::LockedOut)
    });
    assert_eq!(observer.peek("user").retry_after(), Some(secs(180.0)));
}

#[test]
fn permits_of_the_fallback_are_registered_at_recovery() {
    let fixture = Fixture::new(1);
    let [limiter, observer] = fixture.create_limiters("in-flight 5");
    fixture.start_outage();
    let permits: Vec<_> = (0..5).map_while(|_| limiter.enter("key", 1).ok()).collect();
    assert!(!permits.is_empty());
    fixture.end_outage();
    let count_free = || {
        (0..9)
            .map_while(|_| observer.enter("key", 1).ok())
            .collect::<Vec<_>>()
            .len()
    };
    assert!(wait_until("registration", || count_free() == 5 - permits.len()) < secs(3.0));
    drop(permits);
    wait_until("release", || count_free() == 5);
}

#[test]
fn a_queue_leaves_each_rule_its_own_balance_on_the_fallback() {
    let fixture = Fixture::new(1);
    for daily_rule in ALGORITHMS.map(|algorithm| format!("{algorithm} 100k/day")) {
        if daily_rule.starts_with("leaky") {
            continue;
        }
        let [limiter, _] =
            fixture.create_limiters(&format!("token-bucket 10/s burst 1; {daily_rule}"));
        let wait = Operation::Wait {
            cost: 1,
            max_wait: secs(60.0),
        };
        let mut waiters: Vec<_> = (0..11).map(|_| limiter.start("key", wait)).collect();
        for waiter in &mut waiters {
            let _ = waiter.poll(Waker::noop());
        }
        assert!(!expect_source(Redis, limiter.peek("key")).is_allowed());
        fixture.start_outage();
        assert!(
            expect_source(Fallback, limiter.check("key")).retry_after() <= Some(secs(1.1)),
            "{daily_rule}"
        );
        fixture.clock.advance(secs(2.0));
        assert!(
            expect_source(Fallback, limiter.check("key")).is_allowed(),
            "{daily_rule}"
        );
        fixture.end_outage();
    }
}

#[test]
fn limits_that_are_built_with_one_name_have_one_share() {
    let url = Server::stopped(&[]).url();
    let store = Store::with_clock(&url, create_settings(4), &ManualClock::new()).unwrap();
    let build = |text| {
        Limit::builder("api", &parse_rules(text))
            .shared(&store, None)
            .build()
            .unwrap()
    };
    assert_eq!(
        count_admitted(500, || build("fixed-window 100/day").check("key")),
        25
    );
    // Another list of rules under the name does not displace the first.
    let check_both = || {
        let _ = create_shared_limiter(&store, "token-bucket 40/day").check("other");
        create_shared_limiter(&store, "sliding-window 100/day").check("key")
    };
    assert_eq!(count_admitted(500, check_both), 25);
}
