//! Modes, lists and operations of a named limit.

use std::task::Waker;
use std::time::Duration;

use limitry::Verdict::{Allow, Deny, Full, Never};
use limitry::{Headers, Limit, Operation, Query};

use crate::support::{count_admitted, secs, sum_over_threads, summarize_decision};
use crate::{create_limit, create_section, get_outcome_count, parse_ip};

#[test]
fn each_mode_admits_and_counts_as_documented() {
    let (registry, limit, _clock) =
        create_limit("rules = 'leaky-bucket 1/day queue 3'; mode = 'shadow'");
    let set_mode = |mode: &str| {
        let lines =
            format!("rules = 'leaky-bucket 1/day queue 3'; mode = '{mode}'; exempt = 'vip'");
        registry.reload(create_section(&lines)).unwrap();
    };
    let unlimited_result = (Allow, u64::MAX, Duration::ZERO);
    for operation in [
        Operation::Check(1),
        Operation::Admit(1),
        Operation::Wait {
            cost: 1,
            max_wait: Duration::MAX,
        },
    ] {
        for _ in 0..2 {
            let query = limit.start("key", operation);
            assert_eq!(
                (query.decision().map(summarize_decision), query.headers()),
                (Some(unlimited_result), Headers::default())
            );
        }
    }
    assert_eq!(summarize_decision(limit.peek("key")), unlimited_result);
    assert_eq!(
        ["allowed", "would_refuse", "refused"].map(|outcome| get_outcome_count(&registry, outcome)),
        [3, 3, 0]
    );

    set_mode("off");
    assert_eq!(
        (
            count_admitted(9, || limit.check("other")),
            get_outcome_count(&registry, "unlimited")
        ),
        (9, 9)
    );
    set_mode("block");
    assert_eq!(
        [limit.check("other").verdict(), limit.check("vip").verdict()],
        [Never; 2]
    );
    assert_eq!(get_outcome_count(&registry, "blocked"), 2);
    set_mode("enforce");
    assert_eq!(
        ["key", "other", "vip"].map(|key| count_admitted(9, || limit.check(key))),
        [0, 3, 9]
    );
    assert_eq!(get_outcome_count(&registry, "exempt"), 9);
}

#[test]
fn lists_and_overrides_name_text_numbers_and_addresses() {
    let (_registry, limit, _clock) = create_limit(
        "rules = 'fixed-window 2/day'
        exempt = ['monitor', 7, '10.0.0.0/8', 'text:192.0.2.9', 'both', '2001:db8::5']
        blocked = ['runaway', '10.1.0.0/16', 'both', '2001:db8:bad::/48']
        [limit.a.overrides]
        alice = 'fixed-window 5/day'
        runaway = 'fixed-window 5/day'
        42 = ['fixed-window 6/day', 'token-bucket 4/day']
        '198.51.100.0/24' = 'fixed-window 3/day'
        '198.51.100.7' = 'fixed-window 1/day'",
    );
    let texts = [
        "monitor",
        "7",
        "07",
        "runaway",
        "both",
        "alice",
        "42",
        "bob",
        "192.0.2.9",
        "10.0.0.1",
    ];
    assert_eq!(
        texts.map(|key| count_admitted(9, || limit.check(key))),
        [9, 9, 2, 0, 0, 5, 4, 2, 9, 2]
    );
    assert_eq!(
        [7, 42, 8].map(|key| count_admitted(9, || limit.check(key))),
        [9, 4, 2]
    );
    for (address, admitted) in [
        ("10.2.0.1", 9),
        ("::ffff:10.2.0.1", 9),
        ("10.1.0.1", 0),
        ("192.0.2.9", 2),
        ("198.51.100.1", 3),
        ("198.51.100.2", 3),
        ("198.51.100.7", 1),
        ("2001:db8::5", 9),
        ("2001:db8::6", 2),
        ("2001:db8:bad:1::1", 0),
    ] {
        assert_eq!(
            count_admitted(9, || limit.check(parse_ip(address))),
            admitted,
            "{address}"
        );
    }
}

#[test]
fn several_rules_are_all_or_nothing_on_any_number_of_threads() {
    for rules in [
        "",
        "'gcra 900/day',",
        "'gcra 900/day', 'gcra 800/day', 'fixed-window 700/week',",
    ] {
        let text = format!("limit.a.rules = [{rules} 'sliding-window 500/day']");
        let registry = limitry::Registry::new(text).unwrap();
        let limit = registry.limit("a");
        assert_eq!(
            sum_over_threads(100, |_| count_admitted(200, || limit.check("key"))),
            500
        );
        assert_eq!(
            (
                get_outcome_count(&registry, "allowed"),
                get_outcome_count(&registry, "refused")
            ),
            (500, 19_500)
        );
        assert_eq!(
            (
                limit.refund("key", 3).remaining(),
                limit.reset("key").remaining()
            ),
            (3, 500)
        );
    }
}

#[test]
fn a_reload_changes_max_keys() {
    let (registry, limit, _clock) = create_limit("rules = 'gcra 2/day'; max_keys = 2");
    let check_three_times = |key: u64| {
        (
            count_admitted(2, || limit.check(key)),
            limit.check(key).verdict(),
        )
    };
    assert_eq!([1, 2].map(check_three_times), [(2, Deny); 2]);
    assert_eq!(
        (limit.check(3).verdict(), limit.check_n(3, 2).verdict()),
        (Allow, Full)
    );
    registry
        .reload(create_section("rules = 'gcra 2/day'; max_keys = 3"))
        .unwrap();
    assert_eq!(
        (check_three_times(3), get_outcome_count(&registry, "full")),
        ((1, Deny), 1)
    );
}

fn is_finished(query: &mut Query) -> bool {
    query.poll(Waker::noop()).is_break()
}

#[test]
fn a_delayed_call_completes_or_is_refunded() {
    for rules in [
        "'leaky-bucket 1/s queue 3'",
        "['fixed-window 9/day', 'leaky-bucket 1/s queue 3']",
    ] {
        let (registry, limit, clock) = create_limit(&format!("rules = {rules}"));
        let mut queries = [(); 4].map(|()| limit.start("key", Operation::Admit(1)));
        assert_eq!(
            queries
                .each_ref()
                .map(|query| query.decision().map(|d| d.verdict())),
            [Some(Allow), None, None, Some(Deny)]
        );
        queries[2] = limit.start("other", Operation::Peek(1));
        assert_eq!(
            (
                limit.peek("key").delay(),
                get_outcome_count(&registry, "cancelled")
            ),
            (secs(2.0), 1)
        );
        clock.advance(secs(0.999));
        assert!(!is_finished(&mut queries[1]));
        clock.advance(secs(0.001));
        assert_eq!(
            (
                summarize_decision(queries[1].finish()),
                queries[1].headers().limit()
            ),
            ((Allow, 1, Duration::ZERO), Some(3))
        );
        drop(queries);
        assert_eq!(
            (
                limit.peek("key").delay(),
                get_outcome_count(&registry, "allowed")
            ),
            (secs(1.0), 2)
        );
    }
}

#[test]
fn a_wait_ends_at_its_scheduled_time_or_is_denied_immediately() {
    for rules in [
        "'token-bucket 1/10s'",
        "['sliding-window 9/day', 'token-bucket 1/10s']",
        "['gcra 9/day', 'leaky-bucket 1/10s queue 2']",
    ] {
        let (_registry, limit, clock) = create_limit(&format!("rules = {rules}"));
        let wait = |seconds| {
            limit.start(
                "key",
                Operation::Wait {
                    cost: 1,
                    max_wait: secs(seconds),
                },
            )
        };
        assert!(wait(0.0).finish().is_allowed());
        assert_eq!(
            wait(9.0).decision().unwrap().retry_after(),
            Some(secs(1.0)),
            "{rules}"
        );
        drop(wait(10.0));
        let mut waiting = wait(10.0);
        assert!(!is_finished(&mut waiting));
        clock.advance(secs(10.0));
        assert!(
            is_finished(&mut waiting) && waiting.finish().is_allowed(),
            "{rules}"
        );
        drop(waiting);
        assert!(!wait(9.0).finish().is_allowed());
    }
}

/// Admits one call, and returns its limit, remaining, reset and retry-after header values.
fn get_header_values(limit: &Limit) -> [Option<u64>; 4] {
    let headers = limit.start("key", Operation::Admit(1)).headers();
    [
        headers.limit(),
        headers.remaining(),
        headers.reset().map(u64::from),
        headers.retry_after().map(u64::from),
    ]
}

#[test]
fn retry_after_is_rounded_up() {
    for (wait, seconds) in [
        (1, 1),
        (300_000_000, 1),
        (2_000_000_000, 2),
        (2_001_000_000, 3),
    ] {
        let (_registry, limit, clock) = create_limit("rules = 'token-bucket 1/10s'");
        assert_eq!(
            get_header_values(&limit),
            [Some(1), Some(0), Some(10), None]
        );
        clock.advance(secs(10.0) - Duration::from_nanos(wait));
        assert_eq!(
            get_header_values(&limit),
            [1, 0, seconds, seconds].map(Some)
        );
    }
}

#[test]
fn headers_are_about_the_tightest_rule_and_reset_is_never_early() {
    let (_registry, limit, clock) =
        create_limit("rules = ['sliding-window 2/5s', 'fixed-window 3/day offset +01:00']");
    clock.advance(secs(100.2));
    assert_eq!(get_header_values(&limit), [Some(2), Some(1), Some(6), None]);
    clock.advance(secs(10.0));
    assert_eq!(get_header_values(&limit)[..2], [Some(2), Some(1)]);
    clock.advance(secs(10.0));
    assert_eq!(
        get_header_values(&limit),
        [Some(3), Some(0), Some(82_680), None]
    );
    assert_eq!(get_header_values(&limit), [3, 0, 82_680, 82_680].map(Some));

    let rng = &mut fastrand::Rng::with_seed(1);
    for algorithm in crate::support::ALGORITHMS.repeat(50) {
        let (_registry, limit, clock) =
            create_limit(&format!("rules = '{algorithm} 7/{}s'", rng.u8(1..99)));
        let _ = limit.check_n("key", rng.u64(..7));
        clock.advance(secs(rng.f64() * 200.0));
        clock.advance(Duration::from_secs(
            get_header_values(&limit)[2].unwrap_or(100),
        ));
        assert_eq!(limit.peek("key").remaining(), 7, "{algorithm}");
    }

    let (_registry, no_refill_limit, _clock) = create_limit("rules = 'token-bucket 0/s burst 1'");
    assert_eq!(
        [
            get_header_values(&no_refill_limit),
            get_header_values(&no_refill_limit)
        ],
        [[Some(1), Some(0), None, None]; 2]
    );
    assert_eq!(
        get_header_values(&create_limit("mode = 'block'").1),
        [0, 0, 60, 60].map(Some)
    );
}

#[test]
fn a_waiter_that_wakes_blocked_is_denied() {
    let rules = "rules = ['token-bucket 1/s', 'fixed-window 9/day']";
    let (registry, limit, clock) = create_limit(rules);
    let wait = |key| {
        limit.start(
            key,
            Operation::Wait {
                cost: 1,
                max_wait: Duration::MAX,
            },
        )
    };
    let mut waiters = ["job", "job", "other", "other"].map(wait);
    registry
        .reload(create_section(&format!("{rules}; blocked = 'job'")))
        .unwrap();
    clock.advance(secs(1.0));
    assert_eq!(
        waiters.each_mut().map(|waiter| waiter.finish().verdict()),
        [Allow, Never, Allow, Allow]
    );
    assert_eq!(
        ["allowed", "blocked", "cancelled"].map(|outcome| get_outcome_count(&registry, outcome)),
        [3, 1, 0]
    );
}

#[tokio::test]
async fn admit_gives_the_headers_after_the_delay() {
    let limit = limitry::Registry::new("limit.a.rules = 'leaky-bucket 10/s queue 5'")
        .unwrap()
        .limit("a");
    let start = std::time::Instant::now();
    for (decision, headers) in [
        limit.admit("key", 1),
        limit.admit_async("key", 1).await,
        limit.admit("key", 1),
    ] {
        assert_eq!((decision.verdict(), headers.limit()), (Allow, Some(5)));
    }
    assert!(start.elapsed() >= secs(0.199));
}
