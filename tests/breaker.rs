//! The circuit breaker and the bulkhead, without a guard.

mod support;

use std::sync::{Arc, Mutex};

use limitry::BreakerState::{Closed, ForcedClosed, ForcedOpen, HalfOpen, Open};
use limitry::{Breaker, BreakerSettings, BreakerState, Bulkhead, Event, ManualClock, Outcome};
use support::{secs, sum_over_threads};

struct Fixture {
    breaker: Breaker,
    clock: ManualClock,
    transitions: Arc<Mutex<Vec<BreakerState>>>,
}

fn create_fixture(configure: impl FnOnce(&mut BreakerSettings)) -> Fixture {
    let clock = ManualClock::new();
    let transitions = Arc::<Mutex<Vec<_>>>::default();
    let listener_changes = transitions.clone();
    let breaker = Breaker::with_clock(BreakerSettings::default(), &clock)
        .unwrap()
        .with_listener(move |event| {
            let Event::StateChanged { to, .. } = event else {
                panic!("{event:?}")
            };
            listener_changes.lock().unwrap().push(to);
        });
    let fixture = Fixture {
        breaker,
        clock,
        transitions,
    };
    fixture.update_settings(configure);
    fixture
}

impl Fixture {
    fn update_settings(&self, configure: impl FnOnce(&mut BreakerSettings)) -> BreakerState {
        let mut settings = self.breaker.settings();
        configure(&mut settings);
        self.breaker.set_settings(settings).unwrap();
        self.breaker.state()
    }

    fn set_time(&self, seconds: f64) -> &Self {
        self.clock.set(secs(seconds));
        self
    }

    /// Reports `successes` successful calls and then `failures` failed ones, and returns the
    /// breaker's state.
    fn run_calls(&self, successes: u32, failures: u32) -> BreakerState {
        for _ in 0..successes {
            self.breaker.enter().unwrap().succeed();
        }
        for _ in 0..failures {
            self.breaker.enter().unwrap().fail();
        }
        self.breaker.state()
    }

    fn is_denying(&self) -> bool {
        self.breaker.enter().is_none()
    }
}

#[test]
fn breaker_opens_at_min_calls_and_error_percent() {
    for (successes, failures, state) in [
        (0, 19, Closed),
        (0, 20, Open),
        (10, 10, Open),
        (11, 10, Closed),
        (500, 499, Closed),
    ] {
        assert_eq!(
            create_fixture(|_| ()).run_calls(successes, failures),
            state,
            "{successes} and {failures}"
        );
    }
    let fixture = create_fixture(|_| ());
    assert_eq!(
        [
            fixture.run_calls(1, 17),
            fixture.run_calls(1, 0),
            fixture.run_calls(1, 0)
        ],
        [Closed, Closed, Open]
    );
}

#[test]
fn old_calls_expire_from_the_window() {
    let expiring_errors = create_fixture(|_| ());
    assert_eq!(
        [
            expiring_errors.run_calls(0, 18),
            expiring_errors.run_calls(1, 0)
        ],
        [Closed; 2]
    );
    assert_eq!(expiring_errors.set_time(10.0).run_calls(0, 19), Closed);
    assert_eq!(expiring_errors.set_time(19.9).run_calls(0, 1), Open);
    let expiring_successes = create_fixture(|_| ());
    assert_eq!(
        [
            expiring_successes.run_calls(100, 0),
            expiring_successes.set_time(5.0).run_calls(0, 30),
            expiring_successes.set_time(10.0).run_calls(1, 0)
        ],
        [Closed, Closed, Open]
    );
}

#[test]
fn consecutive_errors_open_the_breaker_at_any_interval() {
    for interval_seconds in [1.0, 3600.0] {
        let fixture = create_fixture(|_| ());
        let run_spaced_calls = |successes, failures| {
            fixture.run_calls(successes, 0);
            (0..failures).fold(Closed, |_, _| {
                fixture.clock.advance(secs(interval_seconds));
                drop(fixture.breaker.enter());
                fixture.run_calls(0, 1)
            })
        };
        assert_eq!(
            [
                run_spaced_calls(0, 19),
                run_spaced_calls(1, 19),
                run_spaced_calls(0, 1)
            ],
            [Closed, Closed, Open]
        );
        fixture.clock.advance(secs(5.0));
        assert_eq!(
            [run_spaced_calls(1, 19), run_spaced_calls(0, 1)],
            [Closed, Open]
        );
    }
    let fixture = create_fixture(|_| ());
    assert_eq!(
        [
            fixture.run_calls(0, 19),
            fixture.update_settings(|settings| settings.window = secs(1.0))
        ],
        [Closed; 2]
    );
    assert_eq!(fixture.run_calls(0, 19), Closed);
}

#[test]
fn caller_deadlines_open_the_breaker_and_fail_a_probe_only_when_calls_hang() {
    let fixture = create_fixture(|_| ());
    let enter_and_advance = |seconds| {
        let permit = fixture.breaker.enter().unwrap();
        fixture.clock.advance(secs(seconds));
        permit
    };
    // The backend speeds up long after the breaker's first calls.
    for _ in 0..50 {
        enter_and_advance(0.2).succeed();
    }
    for _ in 0..10_000 {
        enter_and_advance(0.005).succeed();
    }
    assert!((0..100).all(|_| enter_and_advance(0.001).caller_deadline() == Outcome::Cancelled));
    let hung_calls = (0..200).take_while(|_| {
        assert_eq!(enter_and_advance(0.1).caller_deadline(), Outcome::Timeout);
        fixture.breaker.state() == Closed
    });
    assert!(hung_calls.count() < 100);
    fixture.clock.advance(secs(60.0));
    let probes = [0.001, 0.1].map(|wait| {
        (
            enter_and_advance(wait).caller_deadline(),
            fixture.breaker.state(),
        )
    });
    assert_eq!(
        probes,
        [(Outcome::Cancelled, HalfOpen), (Outcome::Timeout, Open)]
    );
}

#[test]
fn a_probe_closes_the_breaker_with_an_empty_window_or_reopens_it() {
    let fixture = create_fixture(|_| ());
    assert_eq!(fixture.run_calls(0, 20), Open);
    assert!(fixture.set_time(4.999).is_denying());
    assert_eq!(fixture.set_time(5.0).run_calls(0, 1), Open);
    assert!(fixture.set_time(9.999).is_denying());
    assert_eq!(
        [
            fixture.set_time(10.0).run_calls(1, 0),
            fixture.run_calls(0, 19),
            fixture.run_calls(0, 1)
        ],
        [Closed, Closed, Open]
    );
    assert_eq!(
        [
            fixture.set_time(15.0).run_calls(1, 0),
            fixture.run_calls(0, 19)
        ],
        [Closed; 2]
    );
    assert_eq!(
        *fixture.transitions.lock().unwrap(),
        [
            Open, HalfOpen, Open, HalfOpen, Closed, Open, HalfOpen, Closed
        ]
    );
}

#[test]
fn a_late_result_does_not_decide_the_probe() {
    let fixture = create_fixture(|_| ());
    let [slow, slower] = [(); 2].map(|()| fixture.breaker.enter().unwrap());
    assert_eq!(fixture.set_time(1.0).run_calls(0, 20), Open);
    let probe = fixture.set_time(6.0).breaker.enter().unwrap();
    fixture.set_time(7.0);
    slow.succeed();
    assert_eq!(fixture.breaker.state(), HalfOpen);
    fixture.set_time(8.0);
    probe.fail();
    assert!(fixture.set_time(12.999).is_denying());
    assert_eq!(
        [
            fixture.set_time(13.0).run_calls(1, 0),
            fixture.run_calls(0, 18)
        ],
        [Closed; 2]
    );
    slower.fail();
    assert_eq!(fixture.run_calls(0, 1), Closed);
}

#[test]
fn breaker_never_stays_half_open() {
    let fixture = create_fixture(|_| ());
    assert_eq!(fixture.run_calls(0, 20), Open);
    drop(fixture.set_time(5.0).breaker.enter().unwrap());
    let panicking_probe = std::panic::AssertUnwindSafe(|| {
        let _probe = fixture.breaker.enter().unwrap();
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(std::panic::catch_unwind(panicking_probe).is_err() && fixture.breaker.state() == Open);

    // Every probe takes longer than the open time, and the first to finish still counts.
    let first = fixture.set_time(10.0).breaker.enter().unwrap();
    assert!(fixture.set_time(14.9).is_denying());
    let second = fixture.set_time(15.0).breaker.enter().unwrap();
    assert!(fixture.is_denying());
    first.succeed();
    second.fail();
    assert_eq!(fixture.breaker.state(), Closed);
}

#[test]
fn only_the_configured_number_of_probes_are_admitted() {
    for _ in 0..30 {
        let fixture = create_fixture(|settings| settings.probes = 2);
        assert_eq!(fixture.run_calls(0, 20), Open);
        fixture.set_time(5.0);
        assert_eq!(
            sum_over_threads(32, |_| fixture
                .breaker
                .enter()
                .map(std::mem::forget)
                .is_some()
                .into()),
            2
        );
        assert_eq!(*fixture.transitions.lock().unwrap(), [Open, HalfOpen]);
    }
    let fixture = create_fixture(|settings| settings.probes = 3);
    assert_eq!(
        [
            fixture.run_calls(0, 20),
            fixture.set_time(5.0).run_calls(2, 0)
        ],
        [Open, HalfOpen]
    );
    assert_eq!(
        [
            fixture.update_settings(|settings| settings.probes = 1),
            fixture.run_calls(1, 0)
        ],
        [HalfOpen, Closed]
    );
}

#[test]
fn slow_calls_open_the_breaker_when_slow_call_is_set() {
    let fixture = create_fixture(|settings| {
        settings.slow_call = Some(secs(0.5));
        settings.slow_percent = 50;
        settings.min_calls = 4;
    });
    let run_timed_success = |seconds| {
        let permit = fixture.breaker.enter().unwrap();
        fixture.clock.advance(secs(seconds));
        permit.succeed();
        fixture.breaker.state()
    };
    assert_eq!(
        [0.1, 0.499, 0.1, 0.5, 0.5, 0.5].map(run_timed_success),
        [Closed, Closed, Closed, Closed, Closed, Open]
    );
    assert_eq!(
        [(20.0, 0.5), (30.0, 0.1)].map(|(start_seconds, seconds)| {
            fixture.set_time(start_seconds);
            run_timed_success(seconds)
        }),
        [Open, Closed]
    );
}

#[test]
fn breaker_can_be_forced_and_reconfigured() {
    let fixture = create_fixture(|settings| {
        settings.force_open = true;
        settings.force_closed = true;
    });
    assert!(fixture.is_denying());
    assert_eq!(
        [
            fixture.update_settings(|settings| settings.force_open = false),
            fixture.run_calls(0, 50)
        ],
        [ForcedClosed; 2]
    );
    assert_eq!(
        fixture.update_settings(|settings| settings.force_closed = false),
        Open
    );
    assert_eq!(
        [
            fixture.update_settings(|settings| settings.force_closed = true),
            fixture.run_calls(8, 12 - 1)
        ],
        [ForcedClosed; 2]
    );
    assert_eq!(
        fixture.update_settings(|settings| {
            settings.force_closed = false;
            settings.window = secs(60.0);
        }),
        Closed
    );
    assert_eq!(
        [
            fixture.run_calls(0, 5),
            fixture
                .set_time(50.0)
                .update_settings(|settings| settings.min_calls = 5)
        ],
        [Closed, Open]
    );
    assert_eq!(
        *fixture.transitions.lock().unwrap(),
        [
            ForcedOpen,
            ForcedClosed,
            Closed,
            Open,
            ForcedClosed,
            Closed,
            Open
        ]
    );
}

#[test]
fn an_invalid_setting_is_named_and_changes_nothing() {
    let fixture = create_fixture(|_| ());
    let mut settings = BreakerSettings::default();
    settings.error_percent = 101;
    settings.force_open = true;
    assert_eq!(
        fixture
            .breaker
            .set_settings(settings)
            .unwrap_err()
            .to_string(),
        "error_percent is 101, expected 1 to 100"
    );
    assert_eq!(fixture.breaker.settings(), BreakerSettings::default());
}

#[test]
fn concurrent_calls_are_counted_exactly() {
    let fixture = create_fixture(|_| ());
    sum_over_threads(20, |_| (fixture.run_calls(5000, 0) == Closed).into());
    assert_eq!(
        sum_over_threads(3, |_| (fixture.run_calls(0, 33_333) == Closed).into()),
        3
    );
    assert_eq!(fixture.run_calls(0, 1), Open);
}

#[test]
fn resizing_a_bulkhead_takes_effect() {
    let bulkhead = Bulkhead::new(2);
    let mut running = vec![bulkhead.enter().unwrap(), bulkhead.enter().unwrap()];
    assert!(bulkhead.enter().is_none());
    bulkhead.resize(3);
    running.push(bulkhead.enter().unwrap());
    bulkhead.resize(1);
    let can_enter_after_release = [(); 3].map(|()| {
        running.pop();
        bulkhead.enter().is_some()
    });
    assert_eq!(
        (
            can_enter_after_release,
            bulkhead.in_flight(),
            bulkhead.size()
        ),
        ([false, false, true], 0, 1)
    );
}

#[test]
fn successes_that_skip_the_real_clock_are_all_counted() {
    const SUCCESSES_PER_THREAD: usize = 2500;
    let mut settings = BreakerSettings::default();
    settings.window = secs(3600.0);
    let breaker = Breaker::new(settings).unwrap();
    sum_over_threads(2, |_| {
        (0..SUCCESSES_PER_THREAD)
            .map(|_| breaker.enter().unwrap().succeed())
            .count() as u64
    });
    // The breaker opens when half of all calls have failed.
    let error_count = std::iter::from_fn(|| breaker.enter())
        .map(|permit| permit.fail())
        .count();
    assert_eq!(error_count, 2 * SUCCESSES_PER_THREAD);
}

#[test]
fn a_busy_breakers_successes_leave_its_window() {
    let mut settings = BreakerSettings::default();
    settings.window = secs(1.0);
    let breaker = Breaker::new(settings).unwrap();
    for _ in 0..5000 {
        breaker.enter().unwrap().succeed();
    }
    std::thread::sleep(secs(1.1));
    let error_count = std::iter::from_fn(|| breaker.enter())
        .map(|permit| permit.fail())
        .count();
    assert_eq!(error_count, settings.min_calls as usize);
}
