//! Calendar windows in Redis.

use limitry::{KeyedLimiter, ManualClock, SharedLimiter, Store};

use crate::server::Server;
use crate::support::calendar::{WINDOWS, parse_utc_seconds};
use crate::support::{count_admitted, secs, summarize_decision};
use crate::{create_test_settings, parse_rules};

fn create_limiter_at(server: &Server, time: f64, rule: &str) -> (SharedLimiter, ManualClock) {
    let clock = ManualClock::new();
    clock.set(secs(time));
    let store = Store::with_clock(&server.url(), create_test_settings(), &clock).unwrap();
    (
        SharedLimiter::new(&store, &format!("{time} {rule}"), &parse_rules(rule)).unwrap(),
        clock,
    )
}

#[test]
fn a_window_starts_and_ends_at_its_calendar_boundaries() {
    let server = Server::start(&[]);
    for (period, start, hours) in WINDOWS {
        let (limiter, clock) = create_limiter_at(
            &server,
            parse_utc_seconds(start) - 1.0,
            &format!("fixed-window 2/{period}"),
        );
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
fn random_checks_and_charges_match_a_local_limiter() {
    let server = Server::start(&[]);
    for (seed, (period, start, hours)) in (0..).zip(WINDOWS) {
        let rule = format!("fixed-window 10/{period}");
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (shared, clock) = create_limiter_at(&server, parse_utc_seconds(start) + 7.0, &rule);
        let local = KeyedLimiter::with_clock(rule.parse().unwrap(), &clock);
        for step in 0..60 {
            clock.advance(secs(
                (rng.f64() * hours * [600.0, 3600.0, 5000.0][step % 3]).round(),
            ));
            // The script receives a zone's offsets for only three years ahead.
            let amount = rng.u64(..if hours > 1000.0 { 12 } else { 16 });
            let decisions = match rng.u8(..4) {
                0 => [shared.charge("key", amount), local.charge("key", amount)],
                _ => [shared.check_n("key", amount), local.check_n("key", amount)],
            };
            assert_eq!(
                summarize_decision(decisions[0]),
                summarize_decision(decisions[1]),
                "{rule}, step {step}"
            );
        }
    }
}
