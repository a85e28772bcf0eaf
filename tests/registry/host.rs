//! Limits in a host file. Each opened limit simulates one process.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use limitry::{
    Decision, KeyedLimiter, Limit, LimitBuilder, ManualClock, Operation, Registry, Rule, Verdict,
};
use tempfile::TempDir;

use crate::get_metric;
use crate::host_file::START;
use crate::support::cases::{Case, NANOS_PER_YEAR, generate_case, generate_log_uniform};
use crate::support::random_rule_changes::{LimitUnderTest, assert_rule_changes_add_no_tokens};
use crate::support::{ALGORITHMS, count_admitted, secs, sum_over_threads, summarize_decision};

/// A temporary path for a host file, and a manual clock for its limits.
pub struct Host {
    pub path: PathBuf,
    pub clock: ManualClock,
    _directory: TempDir,
}

impl Host {
    pub fn new() -> Self {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        let clock = ManualClock::new();
        clock.set(START);
        Self {
            path: directory.path().join("limits"),
            clock,
            _directory: directory,
        }
    }

    pub fn create_builder(&self, name: &str, rules: &str) -> LimitBuilder {
        Limit::builder(name, &Rule::parse_list(rules).unwrap())
            .host(&self.path)
            .max_keys(1000)
    }

    pub fn open(&self, rules: &str) -> Limit {
        self.create_builder("a", rules)
            .clock(&self.clock)
            .build()
            .unwrap()
    }

    /// Returns rules text with this file's `[host]` section, followed by `extra_text`. A registry
    /// that loads it uses the real clock.
    pub fn create_rules(&self, extra_text: &str) -> String {
        format!(
            "[host]\npath = {:?}\nmax_keys = 1000\n{extra_text}",
            self.path
        )
    }
}

pub fn get_remaining(limit: &Limit, key: &str) -> u64 {
    limit.peek_n(key, 0).remaining()
}

#[test]
fn random_operations_are_decided_as_in_a_process() {
    let host = Host::new();
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let clock = &ManualClock::new();
        let Case {
            rule,
            size,
            refill_nanos,
            ..
        } = generate_case(rng);
        clock.set(Duration::from_nanos(rng.u64(..50 * NANOS_PER_YEAR)));
        let _ = fs::remove_file(&host.path);
        let open = || {
            host.create_builder("a", &rule.to_string())
                .clock(clock)
                .build()
                .unwrap()
        };
        let reference = KeyedLimiter::with_clock(rule, clock);
        let processes = [open(), open()];
        for step in 0..150 {
            let pause = generate_log_uniform(rng, 1, refill_nanos.min(NANOS_PER_YEAR / 500))
                * rng.u64(0..2);
            clock.advance(Duration::from_nanos(pause));
            let key = rng.u64(..3);
            let cost = [1, size, generate_log_uniform(rng, 1, size)][rng.usize(..3)];
            let operation = match rng.u8(..12) {
                0 => Operation::Charge(cost),
                1 => Operation::Refund(cost),
                2 => Operation::Reset,
                3 => Operation::Peek(cost),
                4 => Operation::TakeUpTo(cost),
                5 => Operation::Reserve {
                    cost,
                    max_wait: Duration::from_nanos(refill_nanos / 2),
                },
                _ => Operation::Check(cost),
            };
            let actual = processes[rng.usize(..2)].start(key, operation).finish();
            let expected = reference.start(key, operation).finish();
            assert_eq!(
                summarize_decision(actual),
                summarize_decision(expected),
                "seed {seed}, step {step}, {rule}, {operation:?}"
            );
        }
    }
}

/// A limit that is reopened for each change of rule, as by a restarted process.
struct RestartedLimit<'a> {
    host: &'a Host,
    name: String,
    limit: Limit,
}

impl LimitUnderTest for RestartedLimit<'_> {
    fn set_rule(&mut self, rule: &str) {
        self.limit = self
            .host
            .create_builder(&self.name, rule)
            .clock(&self.host.clock)
            .build()
            .unwrap();
    }

    fn check(&mut self, cost: u64) -> Decision {
        self.limit.check_n("key", cost)
    }
}

#[test]
fn no_sequence_of_rule_changes_adds_tokens() {
    let host = &Host::new();
    assert_rule_changes_add_no_tokens(200, &host.clock, |seed, rule| {
        let mut subject = RestartedLimit {
            host,
            name: seed.to_string(),
            limit: host.open(rule),
        };
        subject.set_rule(rule);
        subject
    });
}

#[test]
fn a_process_with_another_period_starts_once_from_the_usage_that_it_finds() {
    let host = Host::new();
    let old = host.open("token-bucket 10/s; token-bucket 100/day");
    assert_eq!(count_admitted(20, || old.check("alice")), 10);
    // The daily rule is matched by its period, at any index in the list.
    let new = host.open("token-bucket 50/12h");
    assert_eq!(
        (
            get_remaining(&new, "alice"),
            new.check_n("alice", 38).remaining()
        ),
        (40, 2)
    );
    host.clock.advance(secs(1.0));
    assert_eq!(count_admitted(20, || old.check("alice")), 10);
    assert_eq!(
        get_remaining(
            &host.open("token-bucket 100/day; token-bucket 99/s"),
            "alice"
        ),
        52
    );
    assert_eq!(
        [get_remaining(&new, "alice"), get_remaining(&old, "alice")],
        [2, 0]
    );
    assert_eq!(
        get_remaining(
            &host
                .create_builder("b", "token-bucket 50/12h")
                .clock(&host.clock)
                .build()
                .unwrap(),
            "alice"
        ),
        50
    );
}

#[test]
fn threads_that_alternate_plans_get_exactly_the_largest_count() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let host = Host::new();
        let rule = |count| format!("{algorithm} {count}/1000days");
        let open = || {
            host.create_builder("a", &rule(100))
                .plan("pro", &[rule(1000).parse().unwrap()])
                .build()
                .unwrap()
        };
        let admitted = sum_over_threads(4, |_| {
            let limit = open();
            let mut call = 0_usize..;
            count_admitted(20 * 2000, || {
                let call = call.next().unwrap();
                limit
                    .plan(["", "pro"][call % 2])
                    .check(call as u64 / 2 % 20)
            })
        });
        assert_eq!(admitted, 20 * 1000, "{algorithm}");
    }
}

#[test]
fn a_queue_is_empty_after_cancellations_in_any_order() {
    for algorithm in &ALGORITHMS[..3] {
        let host = Host::new();
        let rng = &mut Rng::with_seed(1);
        let limit = host.open(&format!("{algorithm} 10/s"));
        assert!(limit.check_n("key", 10).is_allowed());
        let before = summarize_decision(limit.peek("key"));
        let mut reservations: Vec<_> = (0..3000)
            .map(|_| limit.reserve("key", 1, secs(999.0)))
            .collect();
        assert!(
            reservations
                .iter()
                .all(|reservation| reservation.decision().is_allowed())
        );
        let mut later = reservations.split_off(2000);
        let kept_reservation = reservations.pop().unwrap();
        for reservations in [&mut later, &mut reservations] {
            rng.shuffle(reservations);
            for reservation in reservations.drain(..) {
                limit.cancel(reservation);
            }
            assert!(
                (200..=201).contains(&limit.peek("key").retry_after().unwrap().as_secs()),
                "{algorithm}"
            );
        }
        limit.cancel(kept_reservation);
        assert_eq!(summarize_decision(limit.peek("key")), before, "{algorithm}");
    }
}

#[test]
fn a_reset_by_another_process_invalidates_a_reservation() {
    for rule in ALGORITHMS.map(|algorithm| format!("{algorithm} 10/h")) {
        for rules in [rule.clone(), format!("token-bucket 99/day; {rule}")] {
            let host = Host::new();
            let first = host.open(&rules);
            let second = host.open(&rules);
            let early = first.reserve("key", 10, Duration::ZERO);
            let _ = second.reset("key");
            let late = first.reserve("key", 10, Duration::ZERO);
            first.cancel(early);
            assert_eq!(get_remaining(&second, "key"), 0, "{rules}");
            first.cancel(late);
            assert_eq!(get_remaining(&second, "key"), 10, "{rules}");
        }
    }
}

#[test]
fn a_full_file_keeps_all_usage_and_reuses_idle_slots() {
    let host = Host::new();
    let limit = host.open("fixed-window 100/h");
    let calls = host
        .create_builder("calls", "in-flight 1")
        .clock(&host.clock)
        .build()
        .unwrap();
    for hour in 0..3_u64 {
        let keys = |range: std::ops::Range<u64>| range.map(move |key| hour << 32 | key);
        let admitted_count = keys(0..1000)
            .filter(|&key| limit.check_n(key, 99).is_allowed())
            .count();
        assert!(admitted_count >= 998, "{admitted_count}");
        assert!(
            keys(1000..11_000)
                .filter(|&key| limit.check(key).is_allowed())
                .count()
                > 9900
        );
        assert!(keys(0..1000).all(|key| !limit.check_n(key, 2).is_allowed()));
        // Keys with no slot consume from overflow buckets.
        let count_new_key_admissions =
            || keys(20_000..20_100).map(|key| count_admitted(200, || limit.check(key)));
        assert!(
            count_new_key_admissions().all(|admitted| admitted <= 100)
                && count_new_key_admissions().sum::<u64>() == 0
        );
        assert_eq!(limit.check(hour << 32 | 20_099).verdict(), Verdict::Full);
        assert!(calls.enter(hour, 1).is_ok());
        host.clock.advance(secs(3600.0));
    }
}

#[test]
fn a_key_that_gets_a_slot_starts_from_its_overflow_bucket() {
    let host = Host::new();
    let per_second = host.open("fixed-window 1/s");
    let daily = host.open("token-bucket 10/day");
    for key in 0..30_000_u64 {
        let _ = per_second.check(key);
    }
    assert!(daily.check_n("key", 7).is_allowed());
    assert_eq!(get_remaining(&daily, "key"), 3);
    host.clock.advance(secs(1.0));
    assert_eq!(
        (
            count_admitted(9, || daily.check("key")),
            daily.check("key").verdict()
        ),
        (3, Verdict::Deny)
    );
    assert_eq!(daily.reset("key").remaining(), 10);
}

/// A key whose every probed slot is taken still uses an overflow bucket, which happens to about 1
/// in 1,000 here.
#[test]
fn a_flood_leaves_slots_for_the_keys_of_another_limit() {
    let host = Host::new();
    let open = |name, rule| {
        host.create_builder(name, rule)
            .max_keys(40_000)
            .clock(&host.clock)
            .build()
            .unwrap()
    };
    let flooded = open("a", "fixed-window 60/min");
    let monthly = open("b", "fixed-window 1000/month");
    for customer in 0..1000_u64 {
        for index in 0..200 {
            let _ = flooded.check(customer * 200 + index);
        }
        let _ = monthly.check_n(customer, 900);
    }
    host.clock.advance(secs(7.0 * 86_400.0));
    let lacks_quota = |customer: &u64| !monthly.check_n(*customer, 1000).is_allowed();
    let lacking_count = (10_000..20_000).filter(lacks_quota).count();
    assert!(
        lacking_count < 100,
        "{lacking_count} of 10,000 new keys lack their quota"
    );
}

#[test]
fn a_reset_gives_a_slot_to_a_key_in_an_overflow_bucket() {
    let host = Host::new();
    let limit = host.open("fixed-window 1/day");
    for key in 0..30_000_u64 {
        let _ = limit.check(key);
    }
    assert_eq!(limit.check("key").verdict(), Verdict::Full);
    assert_eq!(limit.reset("key").remaining(), 1);
    assert_eq!(count_admitted(3, || limit.check("key")), 1);
}

#[test]
fn a_cancellation_after_a_reset_returns_nothing_in_a_file_with_no_free_cells() {
    let host = Host::new();
    let limit = host.open("fixed-window 10/day");
    let flood = host.open("sliding-window 20/10s");
    let reservation = limit.reserve("key", 8, Duration::ZERO);
    for _ in 0..9 {
        for key in 0..900_u64 {
            let _ = flood.check(key);
        }
        host.clock.advance(secs(1.0));
    }
    assert!(limit.reset("key").is_allowed() && limit.check_n("key", 10).is_allowed());
    limit.cancel(reservation);
    assert_eq!(get_remaining(&limit, "key"), 0);
}

#[test]
fn sliding_windows_with_no_capacity_for_their_slices_are_only_stricter() {
    let host = Host::new();
    let limit = host.open("sliding-window 20/10s");
    let mut admitted = vec![Vec::new(); 900];
    for second in 0..40 {
        for (key, times) in (0_u64..).zip(&mut admitted) {
            times.extend(
                (0..3)
                    .filter(|_| limit.check(key).is_allowed())
                    .map(|_| second),
            );
        }
        host.clock.advance(secs(1.0));
    }
    for times in admitted {
        assert!(
            times.len() >= 40 && times.windows(21).all(|run| run[20] - run[0] > 10),
            "{times:?}"
        );
    }
}

#[test]
fn a_sliding_window_keeps_what_it_consumes_after_a_reset() {
    let host = Host::new();
    let limit = host.open("sliding-window 100/h slices 10");
    let slice_duration = Duration::from_mins(6);
    assert!(limit.check("key").is_allowed());
    host.clock.advance(9 * slice_duration);
    let _ = limit.reset("key");
    assert_eq!(count_admitted(200, || limit.check("key")), 100);
    // The reset marker has expired. Other keys take every cell and slot that is free.
    for _ in 0..4 {
        host.clock.advance(slice_duration);
        for key in 0..900_u64 {
            let _ = limit.check(key);
        }
    }
    assert_eq!(count_admitted(200, || limit.check("key")), 0);
}

#[test]
fn processes_that_disagree_on_a_period_each_keep_their_own_rule() {
    let host = Host::new();
    let both = [
        host.open("sliding-window 10/10s"),
        host.open("sliding-window 10/20s"),
    ];
    let mut admitted = [0; 2];
    for step in 0..400 {
        admitted[step % 2] += u64::from(both[step % 2].check("alice").is_allowed());
        host.clock.advance(secs(0.25));
    }
    assert!(
        (85..=100).contains(&admitted[0]) && (40..=50).contains(&admitted[1]),
        "{admitted:?}"
    );
}

#[test]
fn a_lockout_in_a_full_file_affects_only_its_key() {
    let host = Host::new();
    let limit = host.open("gcra 1/day; lockout 1h");
    let known = Vec::from_iter((0..500_u64).filter(|&key| limit.check(key).is_allowed()));
    let flood = host
        .create_builder("b", "gcra 1/day")
        .clock(&host.clock)
        .build()
        .unwrap();
    for key in 0..20_000_u64 {
        let _ = flood.check(key);
    }
    let is_locked = |key: u64| limit.peek_n(key, 0).reason() == Some(limitry::Reason::LockedOut);
    let (locked_keys, other_keys) = known.split_at(250);
    assert!(
        locked_keys
            .iter()
            .all(|&key| !limit.check(key).is_allowed() && is_locked(key))
    );
    assert!(!other_keys.iter().any(|&key| is_locked(key)));
    for &key in locked_keys {
        let _ = limit.reset(key);
        assert!(!is_locked(key));
    }
}

#[test]
fn a_flood_of_sliding_windows_leaves_capacity_for_permits() {
    let host = Host::new();
    let flood = host.open("sliding-window 9/10s");
    let calls = host.open("in-flight 1");
    let permit = calls.enter("alice", 1).unwrap();
    for _ in 0..4 {
        for key in 0..1000_u64 {
            let _ = flood.check(key);
        }
        host.clock.advance(secs(1.0));
    }
    drop(permit);
    assert!(calls.enter("alice", 1).is_ok());
}

#[test]
fn releasing_an_expired_permit_frees_no_other_permit() {
    let host = Host::new();
    let [first, second] = [(); 2].map(|()| host.open("in-flight 1 hold 1h"));
    let late = first.enter("key", 1).unwrap();
    assert!(second.enter("key", 1).is_err());
    host.clock.advance(secs(3601.0));
    drop(second.enter("key", 1).unwrap());
    let _next = first.enter("key", 1).unwrap();
    drop(late);
    assert!(second.enter("key", 1).is_err());
}

#[test]
fn a_registry_shares_its_limits_and_keeps_them_through_reloads_and_restarts() {
    let host = Host::new();
    let text = |count: u64| {
        host.create_rules(&format!("[limit.a]\nrules = 'gcra {count}/1000days'\nblocked = ['mallory']\noverrides.bob = 'gcra 99/day'"))
    };
    let [first, second] = [(); 2].map(|()| Registry::new(text(10)).unwrap());
    let admitted = |registry: &Registry, key| count_admitted(50, || registry.limit("a").check(key));
    assert_eq!(
        [
            admitted(&first, "alice"),
            admitted(&second, "alice"),
            admitted(&second, "mallory")
        ],
        [10, 0, 0]
    );
    assert_eq!(
        [admitted(&first, "bob"), admitted(&second, "bob")],
        [50, 49]
    );
    second.reload(text(15)).unwrap();
    assert_eq!(
        [admitted(&second, "alice"), admitted(&first, "alice")],
        [5, 0]
    );
    let error = first.reload("limit.a.rules = 'gcra 1/s'").unwrap_err();
    assert!(
        error.to_string().contains("[host] cannot change"),
        "{error}"
    );
    for key in 0..500_u64 {
        let _ = first.limit("a").check(key);
    }
    assert!((0.3..0.7).contains(&get_metric(&first, "host_fullness_ratio")));
    drop((first, second));
    assert_eq!(admitted(&Registry::new(text(20)).unwrap(), "alice"), 5);
    // A registry with a manual clock does not use the host file.
    assert_eq!(
        admitted(
            &Registry::with_clock(text(20), &host.clock).unwrap(),
            "alice"
        ),
        20
    );
}

#[test]
fn a_reboot_credits_the_time_between_and_a_clock_that_went_back_credits_none() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap();
    for (hours_ahead, expected) in [(-3.5, 4), (9.0, 1)] {
        let host = Host::new();
        let clock = ManualClock::new();
        clock.set(secs(now().as_secs_f64() + hours_ahead * 3600.0));
        let rule = "token-bucket 1/h burst 10";
        assert_eq!(
            host.create_builder("a", rule)
                .clock(&clock)
                .build()
                .unwrap()
                .check_n("key", 9)
                .remaining(),
            1
        );
        // The copy gets the header of a file on the real clock, with the same seed and another
        // boot's anchor.
        let real = Host::new();
        let old = fs::read(&host.path).unwrap();
        fs::write(
            &real.path,
            [&old[..12], &[0; 4], &old[16..32], &[0; 176]].concat(),
        )
        .unwrap();
        let open = || real.create_builder("a", rule).build().unwrap();
        drop(open());
        let file = fs::OpenOptions::new().write(true).open(&real.path).unwrap();
        file.write_all_at(&[&[1; 16], &old[64..]].concat(), 48)
            .unwrap();

        assert_eq!(
            [get_remaining(&open(), "key"), get_remaining(&open(), "key")],
            [expected; 2]
        );
        assert!(open().check_n("key", expected + 1).retry_after().unwrap() <= secs(3600.0));
    }
}
