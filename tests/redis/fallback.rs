//! What the fleet admits without Redis, and what is charged afterwards.

use std::time::Duration;

use limitry::Source::{self, Redis};
use limitry::Verdict::{Allow, Deny, Never};
use limitry::{Fallback, ManualClock, SharedLimiter, Store};

use crate::proxy::{Mode, Proxy};
use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs, summarize_decision};
use crate::{
    create_shared_limiter, create_test_settings, expect_source, parse_rules, wait_until,
    wait_until_down, wait_until_up,
};

fn connect_node(url: &str, nodes: u32, clock: &ManualClock) -> Store {
    let mut settings = create_test_settings();
    settings.nodes = nodes;
    settings.deadline = secs(0.5);
    Store::with_clock(url, settings, clock).unwrap()
}

fn count_fallback_admissions(calls: u64, limiter: &SharedLimiter, key: &str) -> u64 {
    count_admitted(calls, || {
        expect_source(Source::Fallback, limiter.check(key))
    })
}

#[test]
fn nodes_learn_their_number_and_divide_the_limit_and_the_last_balance() {
    let mut server = Server::start(&[]);
    let clock = ManualClock::new();
    let mut stores: Vec<_> = (0..5)
        .map(|_| connect_node(&server.url(), 1, &clock))
        .collect();
    assert!(
        wait_until("a node count of 5", || stores
            .iter()
            .all(|store| store.health().nodes == 5))
            < secs(2.0)
    );
    std::thread::sleep(secs(0.5));
    stores.pop();
    assert!(
        wait_until("a node count of 4", || stores
            .iter()
            .all(|store| store.health().nodes == 4))
            < secs(2.0)
    );

    let fleets = ALGORITHMS.map(|algorithm| {
        let limiter = |store| {
            SharedLimiter::new(
                store,
                algorithm,
                &parse_rules(&format!("{algorithm} 120/min")),
            )
            .unwrap()
        };
        let fleet: Vec<_> = stores.iter().map(limiter).collect();
        assert!(
            fleet[0].check_n("seen", 80).is_allowed()
                && fleet[0].check_n("exhausted", 120).is_allowed()
        );
        for limiter in &fleet {
            let _ = limiter.peek("seen");
            let _ = limiter.check("exhausted");
        }
        fleet
    });
    server.kill();
    for store in &stores {
        wait_until_down(store);
    }
    let admitted = |fleet: &[SharedLimiter], key| {
        fleet
            .iter()
            .map(|limiter| count_admitted(200, || limiter.check(key)))
            .sum::<u64>()
    };
    for fleet in &fleets {
        assert_eq!(
            ["fresh", "seen", "exhausted"].map(|key| admitted(fleet, key)),
            [120, 40, 0],
            "{:?}",
            fleet[0]
        );
    }
    clock.advance(secs(30.0));
    assert_eq!(
        fleets.each_ref().map(|fleet| admitted(fleet, "fresh")),
        [60, 60, 0, 0]
    );

    // The first node to reconnect must not count itself as the only node.
    server.restart();
    while stores.iter().any(|store| store.health().problem.is_some()) {
        assert!(stores.iter().all(|store| store.health().nodes == 4));
    }
}

#[test]
fn a_share_is_at_least_one_and_its_rate_is_still_divided() {
    let server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = connect_node(&server.url(), 4, &clock);
    for algorithm in ALGORITHMS {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 2/10s"));
        assert_eq!(
            count_fallback_admissions(9, &limiter, "key"),
            1,
            "{algorithm}"
        );
        assert_eq!(
            count_admitted(9, || limiter.check_n("other", 2)),
            1,
            "{algorithm}"
        );
        assert_eq!(limiter.check_n("other", 3).verdict(), Never, "{algorithm}");
    }
    let limiter = create_shared_limiter(&store, "token-bucket 100/s burst 2");
    let advance_and_check = |_| {
        clock.advance(secs(0.01));
        count_fallback_admissions(5, &limiter, "key")
    };
    assert_eq!((0..100).map(advance_and_check).sum::<u64>(), 25);
    assert_eq!(
        count_fallback_admissions(
            9,
            &create_shared_limiter(&store, "token-bucket 0/s burst 0"),
            "key"
        ),
        0
    );
}

#[test]
fn a_partitioned_node_adds_one_share_and_is_charged_for_it_afterwards() {
    let server = Server::start(&[]);
    let clock = ManualClock::new();
    let proxy = Proxy::new(&server);
    let stores = [&proxy.url, &server.url(), &server.url(), &server.url()]
        .map(|url| connect_node(url, 1, &clock));
    wait_until("a node count of 4", || stores[0].health().nodes == 4);
    proxy.set(Mode::Partition);
    wait_until_down(&stores[0]);
    let fleets = ALGORITHMS.map(|algorithm| {
        let rules = parse_rules(&format!("{algorithm} 120/min"));
        let fleet = stores
            .each_ref()
            .map(|store| SharedLimiter::new(store, algorithm, &rules).unwrap());
        assert_eq!(count_fallback_admissions(200, &fleet[0], "busy"), 30);
        assert_eq!(
            fleet[1..]
                .iter()
                .map(|limiter| count_admitted(200, || expect_source(Redis, limiter.check("busy"))))
                .sum::<u64>(),
            120
        );
        assert_eq!(count_fallback_admissions(7, &fleet[0], "quiet"), 7);
        fleet
    });
    proxy.set(Mode::Pass);
    assert!(wait_until("up", || stores[0].health().problem.is_none()) < secs(2.0));
    for fleet in &fleets {
        assert_eq!(
            expect_source(Redis, fleet[0].check("quiet")).remaining(),
            112
        );
        assert_eq!(
            expect_source(Redis, fleet[0].check("quiet")).remaining(),
            111
        );
        assert!(!expect_source(Redis, fleet[0].check("busy")).is_allowed());
    }
    assert_eq!(fleets[0][1].peek("busy").retry_after(), Some(secs(15.5)));
}

#[test]
fn only_what_would_still_be_in_use_is_charged() {
    let mut server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = connect_node(&server.url(), 2, &clock);
    let limiter = create_shared_limiter(
        &store,
        "token-bucket 10/s burst 20; fixed-window 100000/day",
    );
    for _ in 0..1000 {
        clock.advance(secs(1.0));
        count_fallback_admissions(20, &limiter, "key");
    }
    server.restart();
    wait_until_up(&store);
    assert_eq!(expect_source(Redis, limiter.peek("key")).remaining(), 10);
    assert_eq!(
        create_shared_limiter(&store, "fixed-window 100000/day")
            .peek("key")
            .remaining(),
        100_000 - 5005
    );
}

#[test]
fn a_second_outage_starts_from_the_last_balance_once_the_fleet_has_synced() {
    // After 1 s, the three other nodes may each have admitted 25 too, and not have reconnected.
    for (recovery_seconds, expected_share) in [(1.0, 0), (3.1, 74 / 4)] {
        let mut server = Server::stopped(&[]);
        let clock = ManualClock::new();
        let store = connect_node(&server.url(), 4, &clock);
        let limiter = create_shared_limiter(&store, "sliding-window 100/day");
        assert_eq!(count_fallback_admissions(99, &limiter, "key"), 25);
        clock.advance(secs(60.0));
        server.restart();
        wait_until_up(&store);
        clock.advance(secs(recovery_seconds));
        assert_eq!(expect_source(Redis, limiter.check("key")).remaining(), 74);
        server.kill();
        wait_until_down(&store);
        assert_eq!(
            count_fallback_admissions(99, &limiter, "key"),
            expected_share
        );
    }
}

#[test]
fn every_operation_works_on_the_fallback() {
    let server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let limiter = create_shared_limiter(
        &connect_node(&server.url(), 2, &clock),
        "token-bucket 8/8s; fixed-window 100/day",
    );
    assert_eq!(
        summarize_decision(limiter.check_n("key", 3)),
        (Allow, 1, Duration::ZERO)
    );
    assert_eq!(
        summarize_decision(limiter.peek_n("key", 2)),
        (Deny, 1, secs(2.0))
    );
    assert_eq!(
        summarize_decision(limiter.wait("key", 2, secs(0.5))),
        (Deny, 1, secs(1.5))
    );
    assert_eq!(
        expect_source(Source::Fallback, limiter.refund("key", 1)).remaining(),
        2
    );
    assert_eq!(
        expect_source(Source::Fallback, limiter.reset("key")).remaining(),
        4
    );
    assert!(limiter.check_n("key", 4).is_allowed());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| (limiter.wait("key", 1, secs(1000.0)), clock.now()));
        while !waiter.is_finished() {
            std::thread::sleep(secs(0.005));
            clock.advance(secs(0.25));
        }
        let (decision, admitted_at) = waiter.join().unwrap();
        assert!(decision.verdict() == Allow && admitted_at >= secs(2.0));
    });
    assert_eq!(limiter.check_n("other", 9).refused_by(), Some(0));
}

#[test]
fn allow_all_and_refuse_all() {
    let mut server = Server::stopped(&[]);
    let stores = [Fallback::Allow, Fallback::Refuse].map(|fallback| {
        let mut settings = create_test_settings();
        settings.fallback = fallback;
        Store::with_settings(&server.url(), settings).unwrap()
    });
    let [allow, refuse] = stores
        .each_ref()
        .map(|store| create_shared_limiter(store, "token-bucket 5/day"));
    assert_eq!(
        [
            count_fallback_admissions(50, &allow, "key"),
            count_fallback_admissions(50, &refuse, "key")
        ],
        [50, 0]
    );
    assert_eq!(refuse.check("key").retry_after(), Some(secs(1.0)));
    assert_eq!(stores[0].health().fallback_decisions, 50);
    server.restart();
    wait_until_up(&stores[0]);
    assert!(expect_source(Redis, allow.check("key")).retry_after() < Some(secs(86_400.0 / 4.0)));
}

#[test]
fn a_queued_reservation_leaves_the_fallback_no_tokens() {
    let mut server = Server::start(&[]);
    let clock = ManualClock::new();
    let store = connect_node(&server.url(), 1, &clock);
    let limiter = create_shared_limiter(&store, "fixed-window 100/day");
    assert!(limiter.check_n("key", 100).is_allowed());
    let mut waiting = limiter.start(
        "key",
        limitry::Operation::Wait {
            cost: 1,
            max_wait: Duration::MAX,
        },
    );
    assert!(waiting.poll(std::task::Waker::noop()).is_continue());
    assert_eq!(expect_source(Redis, limiter.peek("key")).remaining(), 0);
    server.kill();
    wait_until_down(&store);
    assert_eq!(count_fallback_admissions(200, &limiter, "key"), 0);
}

#[test]
fn limiters_with_one_name_have_one_share() {
    let store = connect_node(&Server::stopped(&[]).url(), 4, &ManualClock::new());
    let create_limiter = |name: &str| {
        SharedLimiter::new(&store, name, &parse_rules("fixed-window 100/day")).unwrap()
    };
    let call = |number: u64| {
        let _other_limiter = create_limiter(&number.to_string());
        create_limiter("limit").check("key")
    };
    assert_eq!(
        (0..200).filter(|&number| call(number).is_allowed()).count(),
        25
    );
}

#[test]
fn a_wait_that_may_have_run_is_not_sent_again() {
    let server = Server::start(&[]);
    for (key, fallback, nodes) in [("a", Fallback::Refuse, 1), ("b", Fallback::Local, 4)] {
        let mut settings = create_test_settings();
        settings.fallback = fallback;
        settings.nodes = nodes;
        settings.deadline = secs(0.3);
        let store = Store::with_settings(&server.url(), settings).unwrap();
        let limiter = create_shared_limiter(&store, "token-bucket 100/day");
        assert_eq!(expect_source(Redis, limiter.peek(key)).remaining(), 100);
        server.suspend();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| limiter.wait(key, 30, secs(10.0)));
            std::thread::sleep(secs(0.6));
            server.resume();
            let _ = waiter.join().unwrap();
        });
        wait_until_up(&store);
        assert!(expect_source(Redis, limiter.peek(key)).remaining() >= 70);
    }
}

#[test]
fn a_cost_above_the_share_passes_at_the_shares_rate() {
    let server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let store = connect_node(&server.url(), 3, &clock);
    for algorithm in ALGORITHMS {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 20/10s"));
        assert_eq!(
            count_admitted(5, || limiter.check_n("key", 10)),
            1,
            "{algorithm}"
        );
        let advance_and_check = |_| {
            clock.advance(secs(0.5));
            10 * count_admitted(2, || limiter.check_n("key", 10))
        };
        // A third of 2 a second, for 600 s.
        let admitted: u64 = (0..1200).map(advance_and_check).sum();
        assert!((290..=410).contains(&admitted), "{algorithm}: {admitted}");
    }
}

#[test]
fn a_denial_by_the_fallback_consumes_under_no_rule() {
    let server = Server::stopped(&[]);
    let clock = ManualClock::new();
    let limiter = create_shared_limiter(
        &connect_node(&server.url(), 2, &clock),
        "fixed-window 100/day; token-bucket 4/s",
    );
    assert_eq!(count_fallback_admissions(1000, &limiter, "key"), 2);
    let advance_and_check = |_| {
        clock.advance(secs(1.0));
        count_fallback_admissions(100, &limiter, "key")
    };
    assert_eq!((0..100).map(advance_and_check).sum::<u64>(), 48);
}
