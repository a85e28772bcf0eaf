//! How plans share counters, and what a settlement returns, in the process and in a host file.

use std::task::Waker;
use std::time::Duration;

use limitry::{Limit, ManualClock, Reason, Registry, Verdict, start_entering};
use tempfile::TempDir;

use crate::support::{count_admitted, secs};
use crate::{create_limit, create_section, get_metric};

/// The limit `a` in one backend.
struct Fixture {
    registry: Registry,
    limit: Limit,
    clock: ManualClock,
    host_section: String,
    _directory: TempDir,
}

impl Fixture {
    fn new(fields: &str, is_in_host_file: bool) -> Self {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        let clock = ManualClock::new();
        let path = directory.path().join("limits");
        let host_section = if is_in_host_file {
            format!("host = {{ path = {path:?}, max_keys = 50000 }}\n")
        } else {
            String::new()
        };
        let text = host_section.clone() + &create_section(fields);
        let registry = Registry::with_clock_and_backends(text, &clock).unwrap();
        Self {
            limit: registry.limit("a"),
            registry,
            clock,
            host_section,
            _directory: directory,
        }
    }

    fn reload(&self, fields: &str) {
        self.registry
            .reload(self.host_section.clone() + &create_section(fields))
            .unwrap();
    }
}

/// Returns a limit with those `fields` in the process, and one in a host file.
fn create_fixtures(fields: &str) -> [Fixture; 2] {
    [false, true].map(|is_in_host_file| Fixture::new(fields, is_in_host_file))
}

fn get_remaining(limit: &Limit) -> u64 {
    limit.peek_n("key", 0).remaining()
}

#[test]
fn a_peek_under_another_plan_refills_nothing() {
    for pro_rule in ["token-bucket 100/min", "token-bucket 144000/day"] {
        let fields = format!("rules = 'token-bucket 10/day'; plans.pro = '{pro_rule}'");
        for Fixture { limit, clock, .. } in &create_fixtures(&fields) {
            let mut admitted = 0;
            for _ in 0..10 {
                assert!(limit.plan("pro").peek("key").is_allowed());
                admitted += count_admitted(20, || limit.check("key"));
                clock.advance(secs(60.0));
            }
            assert_eq!(admitted, 10, "{pro_rule}");
        }
    }
}

#[test]
fn rules_of_one_period_share_a_counter_whatever_else_their_plans_have() {
    let fields = "rules = 'fixed-window 60/min'; plans.a = ['fixed-window 10/s', 'fixed-window 1000/day']; plans.b = 'fixed-window 2000/day'";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        let mut admitted = 0;
        for _ in 0..120 {
            admitted += count_admitted(11, || limit.plan("a").check("key"));
            clock.advance(secs(1.0));
        }
        assert_eq!(
            [
                admitted,
                count_admitted(3000, || limit.plan("b").check("key"))
            ],
            [1000, 1000]
        );
    }
}

#[test]
fn a_daily_count_survives_calls_under_a_shorter_window() {
    let fields = "rules = 'fixed-window 10/day'; plans.pro = ['fixed-window 50/s', 'sliding-window 100/day']";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        let mut default_count = 0;
        let mut pro_count = 0;
        for _ in 0..110 {
            pro_count += count_admitted(1, || limit.plan("pro").check("key"));
            default_count += count_admitted(10, || limit.check("key"));
            clock.advance(secs(1.0));
        }
        assert_eq!([default_count, pro_count], [10, 100]);
    }
}

#[test]
fn editing_one_plan_refills_no_other() {
    let pro = "plans.pro = 'fixed-window 5000/month'";
    for fixture in &create_fixtures(&format!("rules = 'fixed-window 60/min'; {pro}")) {
        assert!(fixture.limit.plan("pro").check_n("key", 5000).is_allowed());
        fixture.reload(&format!(
            "rules = ['fixed-window 60/min', 'fixed-window 1000/day']; {pro}"
        ));
        assert!(fixture.limit.check("key").is_allowed());
        assert_eq!(get_remaining(fixture.limit.plan("pro")), 0);
    }
}

#[test]
fn an_unused_plan_denies_nothing() {
    let fields = "rules = 'sliding-window 100MB/day'; plans.pro = 'token-bucket 100MB/s'";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        for second in 0..2000 {
            assert!(
                limit.plan("pro").check_n("key", 10_000_000).is_allowed(),
                "{second}"
            );
            clock.advance(secs(1.0));
        }
    }
}

#[test]
fn plans_of_two_periods_starve_no_key() {
    let fields = "rules = 'sliding-window 100/min'; plans.pro = 'sliding-window 6000/h'";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        for call in 0..1800 {
            assert!(
                limit.plan(["", "pro"][call % 2]).check("key").is_allowed(),
                "{call}"
            );
            clock.advance(secs(2.0));
        }
    }
}

#[test]
fn a_new_counter_starts_from_the_nearest_period() {
    for fixture in &create_fixtures("rules = ['fixed-window 1000/s', 'fixed-window 1000/day']") {
        assert!(fixture.limit.check_n("key", 900).is_allowed());
        fixture.clock.advance(secs(5.0));
        fixture.reload("rules = 'fixed-window 1000/week'");
        assert_eq!(count_admitted(1000, || fixture.limit.check("key")), 100);
    }
}

#[test]
fn plans_share_an_overflow_bucket() {
    let (_registry, limit, _clock) = create_limit(
        "rules = 'fixed-window 10/day'; plans.pro = 'fixed-window 20/day'; max_keys = 1",
    );
    assert!(limit.check("first").is_allowed() && limit.plan("pro").check("second").is_allowed());
    let admitted = [
        count_admitted(30, || limit.check("key")),
        count_admitted(30, || limit.plan("pro").check("key")),
    ];
    assert_eq!(admitted, [10, 10]);
}

#[test]
fn keys_under_a_faster_plan_do_not_refill_an_overflow_bucket() {
    let (_registry, limit, clock) = create_limit(
        "rules = ['token-bucket 10/h', 'fixed-window 1000/day']; max_keys = 1; \
         plans.pro = ['token-bucket 36000/h', 'fixed-window 1M/day']",
    );
    assert!(limit.check_n("first", 10).is_allowed());
    assert_eq!(count_admitted(30, || limit.check("key")), 10);
    // There are about 4,000 overflow buckets, so some of these keys share that of the first.
    for key in 0..100_000_u64 {
        let _ = limit.plan("pro").check(key);
    }
    clock.advance(Duration::from_secs(10));
    assert_eq!(count_admitted(30, || limit.check("key")), 0);
}

#[test]
fn a_cost_of_zero_under_a_faster_plan_refills_nothing() {
    let fields = "rules = 'token-bucket 10/min'; plans.pro = 'token-bucket 6000/min'";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        assert!(limit.check_n("key", 10).is_allowed());
        let pro = limit.plan("pro");
        assert!(pro.check_n("key", 0).is_allowed() && pro.charge("key", 0).is_allowed());
        assert_eq!(pro.take_up_to("key", 0).0, 0);
        clock.advance(secs(1.0));
        assert_eq!(get_remaining(limit), 0);
    }
}

#[test]
fn a_cancellation_ends_no_lockout_that_another_rule_caused() {
    let fields = "rules = ['sliding-window 2/s', 'fixed-window 100/day']; lockout = '15min'";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        let earlier = limit.reserve("key", 1, Duration::ZERO);
        clock.advance(secs(2.0));
        let cause = limit.reserve("key", 1, Duration::ZERO);
        assert_eq!(count_admitted(5, || limit.check("key")), 1);
        clock.advance(secs(2.0));
        limit.cancel(earlier);
        assert_eq!(limit.peek("key").reason(), Some(Reason::LockedOut));
        limit.cancel(cause);
        assert!(limit.peek("key").is_allowed());
    }
}

#[test]
fn a_cancellation_from_before_a_reset_ends_no_lockout() {
    let fields = "rules = 'sliding-window 2/s'; lockout = '15min'";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        let earlier = limit.reserve("key", 1, Duration::ZERO);
        let _ = limit.reset("key");
        assert_eq!(count_admitted(5, || limit.check("key")), 2);
        clock.advance(secs(2.0));
        limit.cancel(earlier);
        assert_eq!(limit.peek("key").reason(), Some(Reason::LockedOut));
    }
}

#[test]
fn a_debt_outlasts_millions_of_windows_with_no_call() {
    for Fixture { limit, clock, .. } in &create_fixtures("rules = 'fixed-window 10/ms'") {
        let _ = limit.charge("key", 1_000_000_000);
        clock.advance(Duration::from_hours(3));
        assert!(!limit.check("key").is_allowed());
    }
}

#[test]
fn overrides_add_no_memory_for_other_keys() {
    let measure_bytes = |overrides: &str| {
        let (registry, limit, _clock) =
            create_limit(&format!("rules = 'sliding-window 9/h'; {overrides}"));
        for key in 0..100_000_u64 {
            assert!(limit.check(key).is_allowed());
        }
        get_metric(&registry, r#"memory_bytes{limit="a"}"#)
    };
    let overrides: String = (0..1000)
        .map(|index| {
            format!(
                "overrides.key-{index} = 'sliding-window {}/h'; ",
                index + 10
            )
        })
        .chain(["overrides.fine = 'sliding-window 9/h slices 120'".into()])
        .collect();
    let plain_bytes = measure_bytes("");
    let overridden_bytes = measure_bytes(&overrides);
    assert!(
        overridden_bytes < plain_bytes * 1.05,
        "{plain_bytes} {overridden_bytes}"
    );
}

#[test]
fn a_busy_bucket_returns_every_unused_estimate() {
    for Fixture { limit, clock, .. } in &create_fixtures("rules = 'token-bucket 60000/min'") {
        let mut real_cost = 0;
        for _ in 0..120 {
            let reserve = || limit.reserve("key", 2000, Duration::ZERO);
            let reservations: Vec<_> = std::iter::repeat_with(reserve)
                .take_while(|next| next.decision().is_allowed())
                .collect();
            clock.advance(secs(5.0));
            real_cost += 200 * reservations.len();
            for reservation in reservations {
                limit.settle(reservation, 200);
            }
        }
        assert!(
            (590_000..=660_000).contains(&real_cost),
            "{real_cost} in ten minutes"
        );
    }
}

#[test]
fn resets_of_other_keys_invalidate_no_settlement() {
    for Fixture { limit, .. } in &create_fixtures("rules = 'fixed-window 10/day'") {
        let reservations: Vec<_> = (0..10_000_u64)
            .map(|key| limit.reserve(key, 8, Duration::ZERO))
            .collect();
        for key in 20_000..20_100_u64 {
            assert!(limit.check(key).is_allowed() && limit.reset(key).remaining() == 10);
        }
        for reservation in reservations {
            limit.settle(reservation, 1);
        }
        assert!((0..10_000_u64).all(|key| limit.peek(key).remaining() == 9));
    }
}

#[test]
fn a_settlement_counts_after_a_change_of_count_or_plan() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let format_fields = |count: u64, extra_rules: &str| {
            format!(
                "rules = [{extra_rules}'{algorithm} {count}/day']; plans.pro = '{algorithm} 50000/day'"
            )
        };
        for fixture in &create_fixtures(&format_fields(10_000, "")) {
            let limit = &fixture.limit;
            let pro = fixture.limit.plan("pro");
            let [first, second, third] =
                [(); 3].map(|()| limit.reserve("key", 3000, Duration::ZERO));
            assert!(pro.check("key").is_allowed());
            pro.settle(first, 1000);
            assert_eq!(get_remaining(pro), 42_999, "{algorithm}");
            fixture.reload(&format_fields(20_000, ""));
            limit.settle(second, 1000);
            assert_eq!(get_remaining(limit), 14_999, "{algorithm}");
            fixture.reload(&format_fields(20_000, "'leaky-bucket 1M/s', "));
            limit.settle(third, 1000);
            assert_eq!(get_remaining(limit), 16_999, "{algorithm}");
        }
    }
}

#[test]
fn a_settlement_counts_after_shorter_rules_have_gone_idle() {
    let fields =
        "rules = ['token-bucket 9000/s', 'fixed-window 9000/min', 'fixed-window 10000/day']";
    for Fixture { limit, clock, .. } in &create_fixtures(fields) {
        let reservation = limit.reserve("key", 8000, Duration::ZERO);
        clock.advance(secs(600.0));
        limit.settle(reservation, 1000);
        assert!(limit.check_n("key", 9000).is_allowed());
        assert_eq!(get_remaining(limit), 0);
    }
}

#[test]
fn a_cancellation_after_a_reset_returns_nothing() {
    let fields = "rules = 'fixed-window 10000/day'; plans.pro = 'token-bucket 1/s'";
    for Fixture { limit, .. } in &create_fixtures(fields) {
        let reservation = limit.reserve("key", 8000, Duration::ZERO);
        let _ = limit.plan("pro").reset("key");
        assert!(limit.check_n("key", 10_000).is_allowed());
        limit.cancel(reservation);
        assert_eq!(get_remaining(limit), 0);
    }
}

#[test]
fn a_reservation_is_ignored_by_another_limit() {
    let [(_first_registry, first, _), (_second_registry, second, _)] =
        [(); 2].map(|()| create_limit("rules = 'fixed-window 10/day'"));
    assert!(second.check_n("key", 10).is_allowed());
    second.cancel(first.reserve("key", 10, Duration::ZERO));
    assert_eq!([get_remaining(&first), get_remaining(&second)], [0, 0]);
}

#[test]
fn a_lockout_hits_no_other_key_in_a_full_table() {
    let (_registry, limit, clock) =
        create_limit("rules = 'gcra 1/s'; lockout = '15min'; max_keys = 1000");
    for key in 0..10_000_u64 {
        count_admitted(2, || limit.check(key));
        clock.advance(secs(0.01));
    }
    clock.advance(secs(2.0));
    for key in 20_000..20_500_u64 {
        assert!(limit.check(key).is_allowed(), "{key}");
    }
}

#[test]
fn concurrency_starts_no_lockout() {
    for Fixture { limit, .. } in
        &create_fixtures("rules = ['gcra 9/h', 'in-flight 1']; lockout = '15min'")
    {
        let permit = limit.enter("key", 1).unwrap();
        assert_eq!(
            limit.enter("key", 1).unwrap_err().reason(),
            Some(Reason::InFlight)
        );
        assert_eq!(limit.peek("key").remaining(), 8);
        drop(permit);
        assert!(limit.enter("key", 1).is_ok());
    }
}

#[test]
fn a_lockout_ends_with_the_reservations_that_caused_it() {
    for Fixture { limit, .. } in &create_fixtures("rules = 'fixed-window 5/h'; lockout = '15min'") {
        let reservations = [(); 6].map(|()| limit.reserve("key", 1, Duration::ZERO));
        assert_eq!(limit.peek("key").reason(), Some(Reason::LockedOut));
        for reservation in reservations {
            limit.cancel(reservation);
        }
        assert_eq!(count_admitted(9, || limit.check("key")), 5);
    }
}

#[test]
fn a_permit_does_not_queue_behind_its_own_token() {
    let text = "limit.a.rules = ['leaky-bucket 2/s', 'in-flight 5']\nlimit.b.rules = 'gcra 9/s'";
    let registry = Registry::with_clock(text, &ManualClock::new()).unwrap();
    let limits = ["a", "b"].map(|name| registry.limit(name));
    let claims = limits.each_ref().map(|limit| limit.claim("key", 1));
    let decision = start_entering(&claims).poll(Waker::noop()).break_value();
    assert_eq!(
        decision.map(|decision| decision.verdict()),
        Some(Verdict::Allow)
    );
}

#[test]
fn the_headers_of_a_denial_are_about_one_limit() {
    let text =
        "limit.calls.rules = 'fixed-window 60/day'\nlimit.tokens.rules = 'fixed-window 100000/day'";
    let registry = Registry::with_clock(text, &ManualClock::new()).unwrap();
    let [calls, tokens] = ["calls", "tokens"].map(|name| registry.limit(name));
    assert!(tokens.check_n("key", 50_000).is_allowed());
    let claims = [calls.claim("key", 1), tokens.claim("key", 60_000)];
    let headers = start_entering(&claims).headers();
    assert_eq!(
        (headers.limit(), headers.remaining()),
        (Some(100_000), Some(50_000))
    );
}

#[test]
fn overrides_that_differ_in_their_counts_share_one_table() {
    let measure_bytes = |override_count: usize| {
        let rule = |count| format!("'fixed-window {count}/day zone Europe/Berlin'");
        let overrides: String = (0..override_count)
            .map(|index| format!("; overrides.key-{index} = {}", rule(index + 10)))
            .collect();
        let (registry, limit, clock) = create_limit(&format!("rules = {}{overrides}", rule(9)));
        for _ in 0..3 {
            clock.advance(secs(86_400.0));
            assert_eq!(count_admitted(20, || limit.check("key-0")), 10);
        }
        get_metric(&registry, r#"memory_bytes{limit="a"}"#)
    };
    // Each measurement includes up to three replaced generations, which other tests' threads can
    // keep from being freed.
    let many_bytes = measure_bytes(1000);
    let one_bytes = measure_bytes(1);
    assert!(many_bytes < 2.0 * one_bytes, "{many_bytes} {one_bytes}");
}
