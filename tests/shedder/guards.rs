//! A guard's automatic concurrency, in front of a simulated server.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use limitry::{Guard, GuardSettings, ManualClock, Outcome};

use crate::server::{Server, ServerKind};
use crate::simulator::generate_exponential;

const LATENCY_SECONDS: f64 = 0.02;

fn create_guard() -> (Guard, ManualClock) {
    let mut settings = GuardSettings::default();
    settings.auto_concurrency = true;
    let clock = ManualClock::new();
    (Guard::with_clock(settings, &clock).unwrap(), clock)
}

/// Offers `load` times the capacity of a server with `worker_count` workers for 20 s. Returns the
/// goodput over the capacity, and the share of rejections, in the second half.
fn run_load(guard: &Guard, clock: &ManualClock, worker_count: f64, load: f64) -> (f64, f64) {
    let mut rng = Rng::with_seed(1);
    let mut server = Server::new(ServerKind::Thrashing);
    server.worker_count = worker_count;
    let capacity = worker_count / LATENCY_SECONDS;
    let mut permits = HashMap::new();
    let (mut now, mut arrival_time) = (0.0, 0.0);
    let (mut success_count, mut rejected_count) = (0.0, 0.0);
    let start = clock.now();
    for index in 0.. {
        let completion_time = now + server.get_time_until_completion();
        let time = f64::min(completion_time, arrival_time);
        if time > 20.0 {
            break;
        }
        server.advance(time - now);
        now = time;
        clock.set(start + Duration::from_secs_f64(now));
        let weight = f64::from(now > 10.0);
        if time == completion_time {
            let permit: limitry::Permit<'_> = permits.remove(&server.complete_call()).unwrap();
            if permit.leave(Outcome::Success) == Some(Outcome::Success) {
                success_count += weight;
            }
            continue;
        }
        arrival_time += generate_exponential(&mut rng) / (load * capacity);
        if let Ok(permit) = guard.enter() {
            permits.insert(index, permit);
            server.start_call(index, LATENCY_SECONDS * (0.5 + rng.f64()));
        } else {
            rejected_count += weight;
        }
    }
    (
        success_count / 10.0 / capacity,
        rejected_count / (rejected_count + success_count),
    )
}

#[test]
fn the_bulkhead_follows_the_dependencys_capacity() {
    for worker_count in [8.0, 100.0] {
        let (guard, clock) = create_guard();
        let (goodput, _) = run_load(&guard, &clock, worker_count, 3.0);
        assert!(goodput > 0.85, "{goodput} with {worker_count} workers");
        let size = f64::from(guard.snapshot().max_concurrent());
        assert!((0.6..1.8).contains(&(size / worker_count)), "{size}");
    }
}

#[test]
fn a_load_below_the_capacity_is_hardly_ever_rejected() {
    for worker_count in [8.0, 25.0, 200.0] {
        let (guard, clock) = create_guard();
        let (_, rejected_share) = run_load(&guard, &clock, worker_count, 0.6);
        assert!(
            rejected_share < 0.001,
            "{rejected_share} with {worker_count} workers"
        );
    }
}

#[test]
fn a_fixed_size_replaces_the_automatic_one() {
    let (guard, clock) = create_guard();
    run_load(&guard, &clock, 100.0, 2.0);
    let learned_size = guard.snapshot().max_concurrent();
    let mut settings = guard.settings();
    settings.auto_concurrency = false;
    guard.set_settings(settings).unwrap();
    run_load(&guard, &clock, 100.0, 2.0);
    assert_eq!(guard.snapshot().max_concurrent(), 10);
    settings.auto_concurrency = true;
    guard.set_settings(settings).unwrap();
    assert_eq!(guard.snapshot().max_concurrent(), learned_size);
}
