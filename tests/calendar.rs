//! Calendar windows in a local limiter. `tests/redis/calendar.rs` tests the same windows in Redis.

mod support;

use std::path::Path;
use std::process::Command;

use limitry::{Rule, RuleErrorKind};
use support::calendar::{WINDOWS, parse_utc_seconds};
use support::{count_admitted, create_keyed, secs};

#[test]
fn a_window_starts_and_ends_at_its_calendar_boundaries() {
    for (period, start, hours) in WINDOWS {
        let (limiter, clock) = create_keyed(&format!("fixed-window 2/{period}"));
        clock.set(secs(parse_utc_seconds(start) - 1.0));
        assert_eq!(count_admitted(3, || limiter.check("key")), 2);
        assert_eq!(
            limiter.peek("key").retry_after(),
            Some(secs(1.0)),
            "{period} {start}"
        );
        clock.advance(secs(1.0));
        assert_eq!(
            limiter.admit("key", 2).1.reset(),
            Some((hours * 3600.0) as u32)
        );
        assert_eq!(
            limiter.peek("key").retry_after(),
            Some(secs(hours * 3600.0))
        );
    }
}

#[test]
fn debt_is_repaid_by_calendar_months_while_the_key_is_idle() {
    let (limiter, clock) = create_keyed("fixed-window 10/month");
    clock.set(secs(parse_utc_seconds("2027-02-01T00:00")));
    let _ = limiter.charge("key", 25);
    assert_eq!(
        limiter.peek("key").retry_after(),
        Some(secs(59.0 * 86_400.0))
    );
    clock.set(secs(parse_utc_seconds("2027-03-31T23:59")));
    assert_eq!(limiter.peek("key").retry_after(), Some(secs(60.0)));
    clock.advance(secs(60.0));
    assert_eq!(count_admitted(11, || limiter.check("key")), 5);
}

/// Set in the environment of a child process that `run_with_zone_directory` starts.
const CHILD_VARIABLE: &str = "IS_CALENDAR_TEST_CHILD";

/// Runs the test `test_name` in a child process whose time zone database is `zone_directory`. A
/// process locates the database only once, so the test cannot change it in this one.
fn run_with_zone_directory(test_name: &str, zone_directory: &Path) {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", test_name])
        .env(CHILD_VARIABLE, "1")
        .env("TZDIR", zone_directory)
        .output()
        .unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(stdout.contains("1 passed"), "{stdout}");
}

#[test]
fn a_zone_that_the_database_lacks_is_an_error() {
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        let error = "fixed-window 1/day zone Asia/Tokyo"
            .parse::<Rule>()
            .unwrap_err();
        assert!(error.to_string().contains("time zone"), "{error}");
        assert_eq!(error.kind(), RuleErrorKind::UnknownTimeZone);
        assert!("fixed-window 1/month zone UTC".parse::<Rule>().is_ok());
        return;
    }
    let zone_directory = tempfile::tempdir().unwrap();
    std::fs::copy(
        "/usr/share/zoneinfo/Etc/GMT",
        zone_directory.path().join("GMT"),
    )
    .unwrap();
    run_with_zone_directory(
        "a_zone_that_the_database_lacks_is_an_error",
        zone_directory.path(),
    );
}
