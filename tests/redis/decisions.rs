//! A healthy Redis decides as the local engine does.

use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use limitry::Source::Redis;
use limitry::Verdict::{Allow, Delay, Deny, Never};
use limitry::{KeyedLimiter, ManualClock, Operation, SharedLimiter, Store};

use crate::server::Server;
use crate::support::cases::{Case, NANOS_PER_YEAR, generate_case, generate_log_uniform};
use crate::support::{ALGORITHMS, count_admitted, secs, sum_over_threads, summarize_decision};
use crate::{
    connect, create_shared_limiter, create_test_settings, expect_source, start_with_manual_clock,
};

#[test]
fn decisions_match_the_reference() {
    let server = Server::start(&[]);
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let Case {
            rule,
            reference,
            size,
            refill_nanos,
        } = generate_case(rng);
        if refill_nanos > NANOS_PER_YEAR / 100 && rule.to_string().contains("ns") {
            // A double cannot hold days to the nanosecond, so a boundary can be off by a
            // microsecond.
            continue;
        }
        let clock = ManualClock::new();
        clock.set(Duration::from_micros(rng.u64(..60 * NANOS_PER_YEAR / 1000)));
        let store = Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
        let limiter = SharedLimiter::new(&store, &seed.to_string(), &[rule]).unwrap();
        let mut references = vec![reference; 2];
        let mut last_wait = 0_u64;
        for step in 0..100 {
            let advance_nanos = match rng.u8(..40) {
                0..15 => 0,
                15..20 => last_wait,
                20..25 => last_wait.saturating_sub(1000),
                25..39 => generate_log_uniform(rng, 1, refill_nanos),
                _ => generate_log_uniform(rng, 1, NANOS_PER_YEAR),
            };
            clock.advance(Duration::from_micros(
                advance_nanos.min(NANOS_PER_YEAR) / 1000,
            ));
            let cost = [
                1,
                1,
                0,
                size,
                size + 1,
                generate_log_uniform(rng, 1, size),
                rng.u64(..=size),
            ][rng.usize(..7)];
            let key = rng.usize(..2);
            let (verdict, remaining, wait) =
                summarize_decision(expect_source(Redis, limiter.check_n(key as u64, cost)));
            let exact = references[key].check(clock.now().as_nanos(), cost);
            last_wait = wait.as_nanos() as u64;
            // Redis's clock counts microseconds. A cached denial has the remaining count from when
            // it was made.
            let is_close = wait
                .as_nanos()
                .abs_diff(exact.2.next_multiple_of(1000).min(u64::MAX.into()))
                <= exact.2 >> 50;
            let has_remainder = remaining == exact.1
                || (verdict != Allow && verdict != Delay && remaining < exact.1);
            assert!(
                verdict == exact.0 && has_remainder && is_close,
                "seed {seed}, step {step}, {rule}, cost {cost}: {verdict:?} {remaining} {wait:?}, not {exact:?}"
            );
        }
    }
}

#[test]
fn peeks_refunds_resets_and_rule_changes_match_the_local_engine() {
    let (_server, store, clock) = start_with_manual_clock();
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let algorithm = ALGORITHMS[seed as usize % 4];
        let generate_rule = |rng: &mut Rng| {
            format!("{algorithm} {}/1200ms", rng.u64(1..=6))
                .parse()
                .unwrap()
        };
        let rule = generate_rule(rng);
        let local = KeyedLimiter::with_clock(rule, &clock);
        let limiter = SharedLimiter::new(&store, "limit", &[rule]).unwrap();
        let mut last_size = local.peek(0).remaining();
        for step in 0..60 {
            let amount = rng.u64(..=4);
            match rng.u8(..12) {
                0..3 => clock.advance(Duration::from_millis(rng.u64(..500))),
                3..8 => {
                    let actual = limiter.check_n(seed, amount);
                    let expected = local.check_n(seed, amount);
                    assert_eq!(
                        actual.is_allowed(),
                        expected.is_allowed(),
                        "seed {seed}, step {step}"
                    );
                }
                8 => {
                    let _ = limiter.refund(seed, amount);
                    local.refund(seed, amount);
                }
                9 if rng.bool() => {
                    let _ = limiter.reset(seed);
                    local.reset(seed);
                }
                // A leaky bucket's queue is converted by its duration, and rounded up to an integer
                // of tokens.
                10 if algorithm != "leaky-bucket" => {
                    let rule = generate_rule(rng);
                    // A lower rule leaves an excess, which is rounded. `differential` covers that
                    // with exact numbers.
                    let size = KeyedLimiter::new(rule).peek(0).remaining();
                    if size < last_size {
                        continue;
                    }
                    last_size = size;
                    limiter
                        .set_rules(&[rule])
                        .and_then(|()| local.set_rule(rule))
                        .unwrap();
                    // A denied check converts the key.
                    let _ = (limiter.check_n(seed, 7), local.check_n(seed, 7));
                }
                _ => {}
            }
            let actual = summarize_decision(expect_source(Redis, limiter.peek_n(seed, amount)));
            let expected = summarize_decision(local.peek_n(seed, amount));
            assert!(
                (actual.0, actual.1) == (expected.0, expected.1)
                    && actual.2.abs_diff(expected.2) <= secs(3e-6),
                "seed {seed}, step {step}, {:?}: {actual:?}, not {expected:?}",
                limiter.rules()
            );
        }
    }
}

#[test]
fn several_rules_are_all_or_nothing() {
    let (server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "sliding-window 2/5s; fixed-window 5/day");
    assert_eq!(count_admitted(20, || limiter.check("alice")), 2);
    assert_eq!(limiter.check("alice").refused_by(), Some(0));
    for (expected, refused_by) in [(2, 0), (1, 1), (0, 1)] {
        clock.advance(secs(6.0));
        assert_eq!(count_admitted(20, || limiter.check("alice")), expected);
        assert_eq!(limiter.check("alice").refused_by(), Some(refused_by));
    }
    assert_eq!(
        limiter.check("alice").retry_after(),
        Some(secs(86_400.0 - 18.0))
    );
    assert_eq!(
        summarize_decision(limiter.check_n("bob", 3)),
        (Never, 2, Duration::ZERO)
    );
    assert_eq!(server.keys().len(), 1);
}

#[test]
fn the_largest_and_fastest_rules_keep_every_token() {
    let (_server, store, clock) = start_with_manual_clock();
    let limiter = create_shared_limiter(&store, "token-bucket 300000000/s burst 1000000000000000");
    assert_eq!(limiter.check("key").remaining(), 999_999_999_999_999);
    assert_eq!(
        summarize_decision(limiter.check_n("key", 999_999_999_999_999)),
        (Allow, 0, Duration::ZERO)
    );
    clock.advance(secs(1.0));
    assert_eq!(limiter.peek("key").remaining(), 300_000_000);
    assert_eq!(limiter.check_n("key", u64::MAX).verdict(), Never);
}

#[test]
fn a_clock_that_steps_back_adds_no_tokens() {
    let server = Server::start(&[]);
    for algorithm in ALGORITHMS {
        let [ahead, behind] = [100.0, 40.0].map(|time| {
            let clock = ManualClock::new();
            clock.set(secs(time));
            let store = Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
            SharedLimiter::new(
                &store,
                algorithm,
                &crate::parse_rules(&format!("{algorithm} 10/10s")),
            )
            .unwrap()
        });
        assert!(ahead.check_n("key", 5).is_allowed());
        let mut limiters = [&behind, &ahead].into_iter().cycle();
        assert_eq!(
            count_admitted(100, || limiters.next().unwrap().check("key")),
            5,
            "{algorithm}"
        );
        assert!(
            behind.check("key").retry_after() > Some(secs(60.0)),
            "{algorithm}"
        );
    }
}

#[test]
fn concurrent_calls_are_exact_and_share_script_calls() {
    let server = Server::start(&[]);
    let limiter = create_shared_limiter(&connect(&server.url()), "token-bucket 300/day");
    assert_eq!(
        sum_over_threads(100, |_| count_admitted(5, || expect_source(
            Redis,
            limiter.check("hot")
        ))),
        300
    );

    let old_call_count = server.count_calls("evalsha");
    server.suspend();
    let mut queries: Vec<_> = (0..500_u64)
        .map(|key| limiter.start(key, Operation::Check(1)))
        .collect();
    for query in &mut queries {
        assert!(query.poll(std::task::Waker::noop()).is_continue());
    }
    server.resume();
    for mut query in queries {
        assert_eq!(expect_source(Redis, query.finish()).remaining(), 299);
    }
    assert!(server.count_calls("evalsha") - old_call_count < 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn async_calls_are_exact() {
    let server = Server::start(&[]);
    let limiter = std::sync::Arc::new(create_shared_limiter(
        &connect(&server.url()),
        "sliding-window 300/day",
    ));
    let mut tasks = tokio::task::JoinSet::new();
    for _ in 0..500 {
        let limiter = limiter.clone();
        tasks.spawn(async move {
            expect_source(Redis, limiter.check_async("key", 1).await).is_allowed()
        });
    }
    assert_eq!(
        tasks
            .join_all()
            .await
            .into_iter()
            .filter(|&allowed| allowed)
            .count(),
        300
    );
    assert_eq!(
        limiter.start("key", Operation::Reset).await.remaining(),
        300
    );
}

/// Runs this test binary again for each child process.
#[test]
fn several_processes_admit_exactly_the_limit() {
    if let Ok(url) = std::env::var("LIMITRY_TEST_FLEET") {
        let store = connect(&url);
        for algorithm in ALGORITHMS {
            let limiter = SharedLimiter::new(
                &store,
                algorithm,
                &crate::parse_rules(&format!("{algorithm} 1000/3000day")),
            )
            .unwrap();
            println!(
                "\nadmitted {algorithm} {}",
                sum_over_threads(4, |_| count_admitted(200, || expect_source(
                    Redis,
                    limiter.check("key")
                )))
            );
        }
        return;
    }
    let server = Server::start(&[]);
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["several_processes", "--nocapture"])
        .env("LIMITRY_TEST_FLEET", server.url());
    let children: Vec<_> = (0..4)
        .map(|_| command.stdout(Stdio::piped()).spawn().unwrap())
        .collect();
    let output = children
        .into_iter()
        .flat_map(|child| child.wait_with_output().unwrap().stdout);
    let output = String::from_utf8(output.collect()).unwrap();
    for algorithm in ALGORITHMS {
        let counts = output
            .lines()
            .filter_map(|line| line.strip_prefix(&format!("admitted {algorithm} ")));
        let counts: Vec<u64> = counts.map(|count| count.parse().unwrap()).collect();
        assert_eq!(
            (counts.len(), counts.iter().sum::<u64>()),
            (4, 1000),
            "{algorithm}"
        );
    }
}

#[test]
fn a_denial_is_cached_until_its_retry_time_or_for_a_second() {
    let (server, store, clock) = start_with_manual_clock();
    let other =
        limitry::Store::with_clock(&server.url(), crate::create_test_settings(), &clock).unwrap();
    let limiter = create_shared_limiter(&other, "token-bucket 2/s");
    let other_node = create_shared_limiter(&store, "token-bucket 2/s");
    assert!(limiter.check_n("key", 2).is_allowed());
    let old_call_count = server.count_calls("mget") - server.count_calls("zadd");
    assert_eq!(
        count_admitted(10_000, || expect_source(Redis, limiter.check("key"))),
        0
    );
    assert!(
        server
            .count_calls("mget")
            .saturating_sub(server.count_calls("zadd"))
            <= old_call_count + 1
    );
    clock.advance(secs(0.499_999));
    assert_eq!(
        summarize_decision(limiter.check("key")),
        (Deny, 0, secs(1e-6))
    );
    clock.advance(secs(1e-6));
    assert!(limiter.check("key").is_allowed());

    // This node's own refund shows at once, and so does another cost.
    assert!(!limiter.check("key").is_allowed() && limiter.check_n("key", 0).is_allowed());
    assert!(limiter.refund("key", 1).is_allowed() && limiter.check("key").is_allowed());

    limiter
        .set_rules(&crate::parse_rules("token-bucket 2/day"))
        .unwrap();
    assert!(limiter.check("key").retry_after() > Some(secs(3600.0)));
    assert!(other_node.reset("key").is_allowed() && !limiter.check("key").is_allowed());
    clock.advance(secs(1.0));
    assert!(limiter.check("key").is_allowed());
    assert_eq!(other.health().fallback_decisions, 0);
}
