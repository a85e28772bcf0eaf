//! One table of cases, with the same expected values for every kind of limit and every backend.

use std::time::Duration;

use limitry::Operation::{Check, Refund, Reset};
use limitry::{
    Claim, Decision, Headers, KeyedLimiter, Limit, LimitPermit, Limiter, ManualClock, Registry,
    Reservation, SharedLimiter, Source, Store, check_all,
};

use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs, sum_over_threads};
use crate::{connect, create_test_settings, expect_source, parse_rules, wait_until};

trait AnyLimit: Sync {
    fn check(&self, cost: u64) -> Decision;
    fn peek(&self, cost: u64) -> Decision;
    fn admit(&self, cost: u64) -> Headers;
    fn enter(&self, cost: u64) -> Result<LimitPermit<'_>, Decision>;
    fn take_up_to(&self, max_cost: u64) -> u64;
    fn wait(&self, cost: u64, max_wait: Duration) -> Decision;
    fn reserve(&self, cost: u64, max_wait: Duration) -> Reservation;
    fn settle(&self, reservation: Reservation, actual: Option<u64>);
    fn charge(&self, amount: u64);
    fn refund(&self, amount: u64);
    fn reset(&self);
    fn claim(&self, cost: u64) -> Claim<'_>;
}

macro_rules! any_limit {
    ($($limit:ty $(: $key:literal)?),*) => {$(
        impl AnyLimit for $limit {
            fn check(&self, cost: u64) -> Decision { self.check_n($($key,)? cost) }
            fn peek(&self, cost: u64) -> Decision { self.peek_n($($key,)? cost) }
            fn admit(&self, cost: u64) -> Headers { self.admit($($key,)? cost).1 }
            fn enter(&self, cost: u64) -> Result<LimitPermit<'_>, Decision> { self.enter($($key,)? cost) }
            fn take_up_to(&self, max_cost: u64) -> u64 { self.take_up_to($($key,)? max_cost).0 }
            fn wait(&self, cost: u64, max_wait: Duration) -> Decision { self.wait($($key,)? cost, max_wait) }
            fn reserve(&self, cost: u64, max_wait: Duration) -> Reservation { self.reserve($($key,)? cost, max_wait) }
            fn settle(&self, reservation: Reservation, actual: Option<u64>) {
                match actual {
                    Some(actual) => self.settle(reservation, actual),
                    None => self.cancel(reservation),
                }
            }
            fn charge(&self, amount: u64) { assert!(self.charge($($key,)? amount).is_allowed()) }
            fn refund(&self, amount: u64) { let _ = (self.refund($($key,)? amount),); }
            fn reset(&self) { let _ = (self.reset($($key)?),); }
            fn claim(&self, cost: u64) -> Claim<'_> { self.claim($($key,)? cost) }
        }
    )*};
}
any_limit!(Limiter, KeyedLimiter: "key", SharedLimiter: "key", Limit: "key");

const KINDS: [&str; 7] = [
    "limiter",
    "keyed",
    "named",
    "host",
    "shared",
    "fallback",
    "named and shared",
];

/// Creates a limit of one of the `KINDS`, with the rules in `text`. "named and shared" uses the
/// real clock.
fn create_limit(kind: &str, text: &str, server: &Server, clock: &ManualClock) -> Box<dyn AnyLimit> {
    let name = format!("limit-{}", fastrand::u64(..));
    let shared = |url: &str| {
        let mut settings = create_test_settings();
        settings.nodes = 1;
        SharedLimiter::new(
            &Store::with_clock(url, settings, clock).unwrap(),
            &name,
            &parse_rules(text),
        )
        .unwrap()
    };
    let file = format!(
        "limit.{name}.rules = {:?}\n",
        text.split(';').collect::<Vec<_>>()
    );
    match kind {
        "limiter" => Box::new(Limiter::with_rules(&parse_rules(text), Some(clock)).unwrap()),
        "keyed" => Box::new(KeyedLimiter::with_rules(&parse_rules(text), Some(clock)).unwrap()),
        "named" => Box::new(Registry::with_clock(file, clock).unwrap().limit(&name)),
        "host" => {
            let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
            let limit = Limit::builder(&name, &parse_rules(text))
                .host(file.path())
                .max_keys(100);
            Box::new(limit.clock(clock).build().unwrap())
        }
        "shared" => Box::new(shared(&server.url())),
        "fallback" => Box::new(shared(&Server::stopped(&[]).url())),
        _ => Box::new(
            Registry::new(file + &format!("[redis]\nurl = '{}'\ndeadline = '10s'", server.url()))
                .unwrap()
                .limit(&name),
        ),
    }
}

/// Rules, in which `ANY` is each algorithm, and steps. A step is a verb, a number and what is
/// expected.
const CASES: [(&str, &str); 25] = [
    (
        "in-flight 2",
        "enter 1 yes; check 1 yes; enter 9 yes; enter 1 no; reason 1 InFlight/0; retry 1 10; reset; enter 1 no; release; enter 1 yes",
    ),
    (
        "ANY 10/1000days; in-flight 1",
        "enter 11 no; reserve 1 yes; cancel; enter 0 yes; enter 1 no; reason 1 InFlight/1; release; remaining 10",
    ),
    (
        "in-flight 2; fixed-window 10/1000days",
        "enter 6 yes; enter 6 no; reason 6 OverLimit/1; enter 1 yes; release; admit 1 10/2; take 9 2",
    ),
    (
        "ANY 3/1000days; lockout 1h",
        "check 3 yes; refund 1; reason 2 OverLimit/0; check 1 yes; check 1 no; refund 1; reason 1 LockedOut/1; reset; remaining 3",
    ),
    (
        "lockout 1min; token-bucket 1/s",
        "check 1 yes; check 1 no; retry 1 60000; advance 59; check 1 no; retry 1 1000; advance 1; check 1 yes",
    ),
    (
        "fixed-window 1/h; lockout 1min",
        "check 1 yes; check 1 no; reason 1 LockedOut/1; retry 1 3600000; advance 60; reason 1 OverLimit/0",
    ),
    (
        "sliding-window 2/min; lockout 1h",
        "reserve 1 yes; cancel; reserve 2 yes; reserve 1 no; advance 600; reserve 1 no; wait 1000 2000000",
    ),
    (
        "fixed-window 10/month; gcra 99/day",
        "reserve 8 yes; advance 86400; settle 1; remaining 9; advance 2678400; remaining 10",
    ),
    (
        "ANY 10/1000days",
        "remaining 10; check 4 yes; check 7 no; remaining 6; take 4 4; take 9 2; take 9 0; refund 3; remaining 3; reset; remaining 10",
    ),
    (
        "ANY 10/1000days; fixed-window 6/1000days",
        "check 4 yes; check 3 no; take 9 2; charge 1; refund 2; remaining 1",
    ),
    ("ANY 10/1000days", "admit 3 10/7; charge 5; remaining 2"),
    (
        "ANY 10000/1000days",
        "reserve 8000 yes; remaining 2000; settle 1000; remaining 9000",
    ),
    (
        "ANY 10000/1000days; sliding-window 9000/1000days",
        "reserve 8000 yes; settle 1000; remaining 8000",
    ),
    (
        "ANY 10000/1000days; sliding-window 9000/1000days",
        "reserve 8000 yes; cancel; remaining 9000",
    ),
    (
        "ANY 10/1000days",
        "reserve 11 no; settle 20; remaining 10; reserve 4 yes; settle 4; remaining 6",
    ),
    (
        "fixed-window 10000/day",
        "reserve 1000 yes; settle 50000; remaining 0; advance 345600; check 1 no; advance 86400; remaining 10000",
    ),
    (
        "token-bucket 10/s",
        "charge 50; retry 1 4100; advance 5; remaining 10",
    ),
    (
        "sliding-window 10000/10s",
        "reserve 8000 yes; advance 2; check 10 yes; settle 1000; remaining 8990; advance 9; remaining 9990; advance 2; remaining 10000",
    ),
    (
        "sliding-window 10/10s; fixed-window 99/day",
        "reserve 8 yes; advance 2; check 1 yes; advance 2; cancel; remaining 9",
    ),
    (
        "sliding-window 10/10s",
        "reserve 8 yes; advance 11; check 9 yes; settle 1; remaining 1",
    ),
    (
        "fixed-window 10000/min",
        "reserve 8000 yes; advance 60; check 9000 yes; settle 1000; remaining 1000",
    ),
    (
        "token-bucket 10/10s",
        "reserve 8 yes; advance 5; check 4 yes; settle 1; remaining 10",
    ),
    (
        "fixed-window 10/min",
        "check 10 yes; queue 8 yes; advance 65; cancel; remaining 10",
    ),
    (
        "sliding-window 1/10s",
        "check 1 yes; retry 1 11000; wait 4 7000",
    ),
    (
        "token-bucket 1/10s; fixed-window 9/day",
        "check 1 yes; wait 4 6000",
    ),
];

fn run_steps(limit: &dyn AnyLimit, steps: &str, clock: &ManualClock, context: &str) {
    let mut reservation = None;
    let mut permits = Vec::new();
    for step in steps.split("; ") {
        let words: Vec<_> = step.split(' ').collect();
        let number = words.get(1).map_or(0, |word| word.parse().unwrap());
        let format_verdict =
            |decision: Decision| if decision.is_allowed() { "yes" } else { "no" }.to_owned();
        let format_retry_millis =
            |decision: Decision| decision.retry_after().unwrap().as_millis().to_string();
        let actual = match words[0] {
            "remaining" => limit.peek(0).remaining().to_string(),
            "check" => format_verdict(limit.check(number)),
            "enter" => format_verdict(limit.enter(number).map_or_else(
                |denial| denial,
                |permit| permits.push_mut(permit).decision(),
            )),
            "reason" => {
                let denial = limit.peek(number);
                format!(
                    "{:?}/{}",
                    denial.reason().unwrap(),
                    denial.refusing_rule().unwrap()
                )
            }
            "retry" => format_retry_millis(limit.peek(number)),
            "wait" => format_retry_millis(limit.wait(1, secs(number as f64))),
            "take" => limit.take_up_to(number).to_string(),
            "admit" => {
                let headers = limit.admit(number);
                format!(
                    "{}/{}",
                    headers.limit().unwrap(),
                    headers.remaining().unwrap()
                )
            }
            "reserve" => format_verdict(
                reservation
                    .insert(limit.reserve(number, Duration::ZERO))
                    .decision(),
            ),
            "queue" => format_verdict(
                reservation
                    .insert(limit.reserve(number, secs(100.0)))
                    .decision(),
            ),
            verb => {
                match verb {
                    "settle" => limit.settle(reservation.take().unwrap(), Some(number)),
                    "cancel" => limit.settle(reservation.take().unwrap(), None),
                    "charge" => limit.charge(number),
                    "refund" => limit.refund(number),
                    "release" => drop(permits.pop()),
                    "reset" => limit.reset(),
                    "advance" => {
                        // The peek makes Redis receive any correction before the clock moves.
                        let _ = limit.peek(0);
                        clock.advance(secs(number as f64));
                    }
                    _ => unreachable!("{verb}"),
                }
                continue;
            }
        };
        assert_eq!(&actual, words.last().unwrap(), "{context}: {step}");
    }
}

#[test]
fn every_kind_of_limit_gives_the_same_results() {
    let server = Server::start(&[]);
    for (text, steps) in CASES {
        for algorithm in &ALGORITHMS[..if text.contains("ANY") { 4 } else { 1 }] {
            for kind in &KINDS[..if text.contains("1000days") { 7 } else { 6 }] {
                // The fallback has no queue of reservations.
                if *kind == "fallback" && steps.contains("queue") {
                    continue;
                }
                let text = text.replace("ANY", algorithm);
                let clock = ManualClock::new();
                clock.set(secs(20_000.0 * 86_400.0));
                run_steps(
                    &*create_limit(kind, &text, &server, &clock),
                    steps,
                    &clock,
                    &format!("{kind}, {text}"),
                );
            }
        }
    }
}

#[test]
fn one_limits_denial_consumes_from_no_other_of_any_kind() {
    let server = Server::start(&[]);
    let clock = ManualClock::new();
    for (site_kind, user_kind) in KINDS
        .into_iter()
        .flat_map(|site| KINDS.map(|user| (site, user)))
    {
        let site = create_limit(site_kind, "fixed-window 10/1000days", &server, &clock);
        let [a, b] =
            [(); 2].map(|()| create_limit(user_kind, "sliding-window 2/1000days", &server, &clock));
        let check_claims = |user: &dyn AnyLimit| check_all(&[site.claim(1), user.claim(1)]);
        let actual = (
            count_admitted(20, || check_claims(&*a)),
            check_claims(&*a).refused_by(),
            count_admitted(1, || check_claims(&*b)),
            site.peek(0).remaining(),
        );
        assert_eq!(actual, (2, Some(1), 1, 7), "{site_kind} and {user_kind}");
        assert_eq!(
            check_all(&[b.claim(1), site.claim(4), site.claim(4)]).refused_by(),
            Some(2)
        );
        assert_eq!(
            check_all(&[site.claim(6), site.claim(6)]).verdict(),
            limitry::Verdict::Never
        );
        assert_eq!(
            [b.peek(0).remaining(), site.peek(0).remaining()],
            [1, 7],
            "{site_kind} and {user_kind}"
        );
    }
}

#[test]
fn on_one_server_claims_are_one_step_and_a_batch_is_one_call() {
    let server = Server::start(&[]);
    let store = connect(&server.url());
    let [site, users] = [("site", 400), ("users", 2)].map(|(name, count)| {
        SharedLimiter::new(
            &store,
            name,
            &parse_rules(&format!("fixed-window {count}/1000days")),
        )
        .unwrap()
    });
    // The site's limit is exactly enough, so a token that was held briefly would deny another call.
    let admitted = sum_over_threads(16, |thread| {
        let mut keys = (0..200_u64).cycle().skip(thread as usize * 12);
        count_admitted(200, || {
            expect_source(
                Source::Redis,
                check_all(&[site.claim("all", 1), users.claim(&keys.next().unwrap(), 1)]),
            )
        })
    });
    assert_eq!((admitted, site.peek("all").remaining()), (400, 0));

    let old_call_count = server.count_calls("mget");
    let mut decisions = Vec::new();
    users.check_batch(
        (0..240).map(|number| format!("new {}", number % 80)),
        &mut decisions,
    );
    assert_eq!(server.count_calls("mget") - old_call_count, 1);
    assert!(
        decisions
            .iter()
            .enumerate()
            .all(|(index, decision)| decision.is_allowed() == (index < 160))
    );
}

#[test]
fn an_overrun_during_an_outage_reaches_redis_as_debt() {
    let mut server = Server::start(&[]);
    let clock = ManualClock::new();
    let store = Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
    let limiter = crate::create_shared_limiter(&store, "fixed-window 100/day");
    let reservation = limiter.reserve("key", 10, Duration::ZERO);
    server.kill();
    crate::wait_until_down(&store);
    limiter.settle(reservation, 260);
    assert!(!limiter.check("key").is_allowed());
    server.restart();
    wait_until("up", || limiter.peek("key").source() == Source::Redis);
    clock.advance(secs(2.0 * 86_400.0));
    assert_eq!(limiter.peek("key").remaining(), 50);
}

#[tokio::test]
async fn named_claims_apply_modes_and_are_counted() {
    let server = Server::start(&[]);
    let limits = "limit.site.rules = 'gcra 9/day'\nlimit.user = {rules = 'gcra 2/day', blocked = ['mallory']}\n\
                  limit.trial = {rules = 'gcra 1/day', mode = 'shadow'}";
    let registry = Registry::new(format!(
        "{limits}\n[redis]\nurl = '{}'\ndeadline = '10s'",
        server.url()
    ))
    .unwrap();
    let [site, user, trial, unknown] =
        ["site", "user", "trial", "usr"].map(|name| registry.limit(name));
    // The second call is admitted only because the first limit is in shadow mode.
    for (key, expected) in [
        ("alice", (true, false, None)),
        ("alice", (true, true, Some(0))),
        ("alice", (false, false, Some(2))),
        ("mallory", (false, false, Some(2))),
    ] {
        let claims = [
            trial.claim(key, 1),
            site.claim("all", 1),
            user.claim(key, 1),
        ];
        let decision = limitry::check_all_async(&claims).await;
        assert_eq!(
            (
                decision.is_allowed(),
                decision.would_refuse(),
                decision.refused_by()
            ),
            expected
        );
    }
    assert!(check_all(&[site.claim("all", 1), unknown.claim("alice", 1)]).is_unknown_limit());
    for (name, outcome, count) in [
        ("site", "allowed", 2),
        ("site", "refused", 0),
        ("user", "refused", 1),
        ("user", "blocked", 1),
        ("trial", "would_refuse", 1),
    ] {
        let line = format!("{{limit=\"{name}\",outcome=\"{outcome}\"}} {count}\n");
        assert!(registry.metrics().contains(&line), "{line}");
    }
    for (operation, expected_remaining) in [(Check(0), 7), (Refund(1), 8), (Reset, 9)] {
        assert_eq!(
            site.start("all", operation).await.remaining(),
            expected_remaining
        );
    }
}

#[test]
fn reservations_and_waits_follow_their_key_through_a_reload() {
    let clock = ManualClock::new();
    let rule = "'sliding-window 10/10s'";
    let text = |extra_fields: &str| format!("[limit.a]\nrules = {rule}\n{extra_fields}");
    let registry = Registry::with_clock(text(""), &clock).unwrap();
    let limit = registry.limit("a");
    let address = std::net::Ipv4Addr::new(10, 0, 0, 1);
    let estimate = limit.reserve(address, 1, Duration::ZERO);
    let mut pending = ["polled", "blocked"].map(|key| {
        let _ = limit.check_n(key, 10);
        limit.reserve(key, 10, secs(30.0))
    });
    let wait = limitry::Operation::Wait {
        cost: 10,
        max_wait: secs(30.0),
    };
    let _ = limit.check_n("waits", 10);
    let mut waiting = limit.start("waits", wait);
    let overrides =
        format!("overrides = {{ '10.0.0.1' = {rule}, polled = {rule}, waits = {rule} }}");
    registry
        .reload(text(&format!("blocked = ['blocked']\n{overrides}")))
        .unwrap();

    limit.settle(estimate, 10);
    assert_eq!(limit.peek(address).remaining(), 0);
    clock.advance(secs(12.0));
    assert!(
        pending
            .iter_mut()
            .all(|reservation| limit.poll(reservation).is_none())
    );
    assert_eq!(
        pending.map(|reservation| reservation.decision().is_allowed()),
        [true, false]
    );
    assert!(waiting.finish().is_allowed());
    assert_eq!(
        ["polled", "waits"].map(|key| limit.peek(key).remaining()),
        [0, 0]
    );
}

#[test]
fn a_claim_follows_its_key_through_a_reload_during_the_round_trip() {
    let server = Server::start(&[]);
    let rule = "'fixed-window 10/1000days'";
    let registry = Registry::new(format!("limit.a.rules = {rule}")).unwrap();
    let named = registry.limit("a");
    let shared = crate::create_shared_limiter(&connect(&server.url()), "gcra 9/s");
    server.suspend();
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| check_all(&[named.claim("key", 10), shared.claim("key", 1)]));
        std::thread::sleep(secs(0.2));
        registry
            .reload(format!(
                "limit.a = {{ rules = {rule}, overrides.key = {rule} }}"
            ))
            .unwrap();
        server.resume();
        assert!(caller.join().unwrap().is_allowed());
    });
    assert_eq!(named.peek("key").remaining(), 0);
}
