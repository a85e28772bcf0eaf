//! Resizing a host file.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Instant;

use fastrand::Rng;
use limitry::{HostResize, Limit, Reason, Registry, RegistryError, Rule, Verdict};

use crate::host::{Host, get_remaining};
use crate::host_file::{self, FORMAT_1, KEYS, USAGE_DURATION};
use crate::support::{count_admitted, secs, sum_over_threads};

fn create_rules(host: &Host, max_keys: usize, limits: &str) -> String {
    let path = &host.path;
    format!("host = {{ path = {path:?}, max_keys = {max_keys} }}\n{limits}")
}

fn open_registry(host: &Host, max_keys: usize, limits: &str) -> Registry {
    Registry::with_clock_and_backends(create_rules(host, max_keys, limits), &host.clock).unwrap()
}

fn try_resize(host: &Host, max_keys: usize, limits: &str) -> Result<HostResize, RegistryError> {
    let rules = create_rules(host, max_keys, limits);
    Registry::resize_host_file(rules.as_bytes(), Some(&host.clock))
}

/// Resizes the file once it is not in use. A child that another test is starting has a copy of every
/// descriptor until it executes its program.
fn resize_file(host: &Host, max_keys: usize, limits: &str) -> Result<HostResize, RegistryError> {
    let deadline = Instant::now() + secs(20.0);
    loop {
        match try_resize(host, max_keys, limits) {
            Err(error) if error.to_string().contains("in use") && Instant::now() < deadline => {}
            result => return result,
        }
    }
}

const DAILY: &str = "limit.a.rules = 'fixed-window 10/day'";

#[test]
fn resizes_change_no_decision() {
    let limits = "[limit.a]
        rules = ['token-bucket 20/h', 'sliding-window 30/h', 'lockout 5min']
        plans.pro = ['token-bucket 90/h', 'fixed-window 99/month']
        [limit.b]
        rules = 'leaky-bucket 10/h queue 5'";
    let custom_rules = Rule::parse_list("fixed-window 15/week").unwrap();
    let select_limit = |registry: &Registry, index| match index {
        0 => registry.limit("a"),
        1 => registry.limit("a").plan("pro").clone(),
        2 => registry.limit("a").with_rules(&custom_rules).unwrap(),
        _ => registry.limit("b"),
    };
    let host = Host::new();
    let reference_host = Host::new();
    let reference = open_registry(&reference_host, 100_000, limits);
    let rng = &mut Rng::with_seed(1);
    for max_keys in [20_000, 33_333, 200_000, 9000, 20_000, 20_001] {
        if host.path.exists() {
            let resized = resize_file(&host, max_keys, limits).unwrap();
            assert!(resized.new_max_keys == max_keys && resized.key_count > 300);
        }
        let registry = open_registry(&host, max_keys, limits);
        for step in 0..4000 {
            let pause = secs(rng.f64());
            host.clock.advance(pause);
            reference_host.clock.advance(pause);
            let (index, key, cost) = (rng.u8(..4), rng.u64(..400), rng.u64(1..12));
            let operation = rng.u8(..20);
            let [actual, expected] = [&registry, &reference].map(|registry| {
                let limit = select_limit(registry, index);
                let decision = match operation {
                    0 => limit.charge(key, 10 * cost),
                    1 => limit.refund(key, cost),
                    2 => limit.pause(key, secs(2000.0)),
                    _ => limit.check_n(key, cost),
                };
                (decision.verdict(), decision.remaining())
            });
            assert_eq!(actual, expected, "max_keys {max_keys}, step {step}");
        }
    }
}

#[test]
fn a_full_file_keeps_every_key_and_gains_its_new_capacity() {
    let host = Host::new();
    let limit = open_registry(&host, 1000, DAILY).limit("a");
    // Most of these keys are in overflow buckets.
    for key in 0..3000_u64 {
        let _ = limit.check_n(key, 1 + key % 3);
    }
    let read_balances = |limit: &Limit| -> Vec<_> {
        let keys = 0..3000_u64;
        keys.map(|key| limit.peek_n(key, 0).remaining()).collect()
    };
    let expected = read_balances(&limit);
    drop(limit);

    resize_file(&host, 50_000, DAILY).unwrap();
    let limit = open_registry(&host, 50_000, DAILY).limit("a");
    assert_eq!(read_balances(&limit), expected);
    host.clock.advance(secs(86_400.0));
    // The old file would admit about 6,000 of these calls. Each costs 1, because a new key starts
    // from the usage of its overflow bucket, which one key that finds no slot could exhaust.
    let rng = &mut Rng::with_seed(2);
    let admitted_count = count_admitted(50_000, || limit.check(rng.u64(..)));
    assert!(admitted_count >= 49_990, "{admitted_count}");
}

#[test]
fn a_file_shrinks_once_its_keys_are_idle() {
    let host = Host::new();
    let limit = open_registry(&host, 100_000, DAILY).limit("a");
    assert!((0..50_000_u64).all(|key| limit.check_n(key, 4).is_allowed()));
    drop(limit);
    assert_eq!(resize_file(&host, 1000, DAILY).unwrap().key_count, 50_000);
    let limit = open_registry(&host, 1000, DAILY).limit("a");
    assert!((0..50_000_u64).all(|key| limit.peek_n(key, 0).remaining() == 6));
    drop(limit);

    host.clock.advance(secs(86_400.0));
    assert_eq!(resize_file(&host, 2000, DAILY).unwrap().key_count, 0);
    assert!(fs::metadata(&host.path).unwrap().len() < 600_000);
}

#[test]
fn processes_share_an_archived_key_exactly() {
    let limits = "limit.a.rules = 'sliding-window 20000/day'";
    let host = Host::new();
    let _ = open_registry(&host, 1000, limits).limit("a").check("key");
    resize_file(&host, 5000, limits).unwrap();
    let admitted_count = sum_over_threads(4, |_| {
        let limit = open_registry(&host, 5000, limits).limit("a");
        count_admitted(10_000, || limit.check("key"))
    });
    assert_eq!(admitted_count, 19_999);
}

#[test]
fn a_file_of_the_first_release_is_resized_completely() {
    let read_balances = |max_keys: Option<usize>| -> Vec<_> {
        let host = Host::new();
        host.clock.advance(USAGE_DURATION);
        fs::write(&host.path, host_file::parse_listing(FORMAT_1)).unwrap();
        if let Some(max_keys) = max_keys {
            // The rules file names none of the file's limits.
            resize_file(&host, max_keys, "").unwrap();
        }
        let limits = host_file::open_limits(&host.path, &host.clock).unwrap();
        let plans = limits[..4]
            .iter()
            .flat_map(|limit| [limit, limit.plan("pro")]);
        plans
            .flat_map(|plan| KEYS.map(|key| plan.peek(key)))
            .map(|decision| (decision.remaining(), decision.retry_after()))
            .collect()
    };
    let expected = read_balances(None);
    assert!(expected.iter().any(|&(remaining, _)| remaining == 7));
    for max_keys in [1, 777, 1_000_000] {
        assert_eq!(read_balances(Some(max_keys)), expected, "{max_keys}");
    }
}

#[test]
fn a_file_in_use_is_not_resized() {
    let host = Host::new();
    let limit = open_registry(&host, 1000, DAILY).limit("a");
    let _ = limit.check_n("key", 3);
    let assert_refused = || {
        let error = try_resize(&host, 2000, DAILY).unwrap_err().to_string();
        assert!(error.contains("is in use"), "{error}");
    };
    assert_refused();
    drop(limit);
    let other_program = fs::File::open(&host.path).unwrap();
    assert_refused();
    drop(other_program);
    assert_eq!(resize_file(&host, 2000, DAILY).unwrap().old_max_keys, 1000);
}

#[test]
fn a_size_that_cannot_hold_the_usage_changes_nothing() {
    let limits = "limit.a.rules = 'sliding-window 10/h'";
    let host = Host::new();
    let limit = open_registry(&host, 100_000, limits).limit("a");
    for _ in 0..2 {
        assert!((0..5000_u64).all(|key| limit.check(key).is_allowed()));
        host.clock.advance(secs(900.0));
    }
    drop(limit);
    let old_bytes = fs::read(&host.path).unwrap();
    let error = resize_file(&host, 10, limits).unwrap_err().to_string();
    assert!(error.contains("do not fit"), "{error}");
    assert!(fs::read(&host.path).unwrap() == old_bytes);
    assert_eq!(
        fs::read_dir(host.path.parent().unwrap()).unwrap().count(),
        1
    );
}

#[test]
fn a_resize_keeps_the_link_the_mode_and_the_metrics() {
    let host = Host::new();
    let target_path = host.path.with_file_name("target");
    std::os::unix::fs::symlink(&target_path, &host.path).unwrap();
    let _ = open_registry(&host, 1000, DAILY).limit("a").check("key");
    fs::set_permissions(&target_path, fs::Permissions::from_mode(0o664)).unwrap();
    fs::write(target_path.with_extension("resizing"), "left by a crash").unwrap();

    resize_file(&host, 3000, DAILY).unwrap();
    assert!(host.path.is_symlink());
    assert_eq!(fs::metadata(&target_path).unwrap().mode() & 0o777, 0o664);
    assert_eq!(
        fs::read_dir(host.path.parent().unwrap()).unwrap().count(),
        2
    );
    let registry = open_registry(&host, 3000, DAILY);
    assert_eq!(crate::get_outcome_count(&registry, "allowed"), 1);
}

#[test]
fn a_resized_file_is_restored_after_its_deletion() {
    let limits = "limit.a.rules = ['sliding-window 10/day', 'lockout 1h']";
    let host = Host::new();
    let limit = open_registry(&host, 1000, limits).limit("a");
    let _ = limit.check_n("used", 4);
    let _ = limit.check_n("locked", 10);
    assert_eq!(limit.check("locked").verdict(), Verdict::Deny);
    drop(limit);
    resize_file(&host, 3000, limits).unwrap();

    let limit = open_registry(&host, 3000, limits).limit("a");
    fs::remove_file(&host.path).unwrap();
    host.clock.advance(secs(2.0));
    let _ = limit.check("other");
    let registry = open_registry(&host, 3000, limits);
    assert_eq!(get_remaining(&registry.limit("a"), "used"), 6);
    let denial = registry.limit("a").peek("locked");
    assert_eq!(denial.reason(), Some(Reason::LockedOut));
    assert_eq!(crate::get_outcome_count(&registry, "allowed"), 3);
}

#[test]
fn no_corruption_of_a_resized_file_makes_a_call_panic_or_hang() {
    let host = Host::new();
    host.clock.advance(USAGE_DURATION);
    fs::write(&host.path, host_file::parse_listing(FORMAT_1)).unwrap();
    resize_file(&host, 50, "").unwrap();
    drop(host_file::open_limits(&host.path, &host.clock).unwrap());
    let resized = fs::read(&host.path).unwrap();
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let edits: Vec<_> = (0..12 * rng.usize(1..40)).map(|_| rng.u8(..)).collect();
        host_file::assert_file_survives_edits(resized.clone(), &host.path, &edits);
    }
}
