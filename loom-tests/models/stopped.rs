//! With one thread stopped at any step of its work, the others finish their calls, and correctly.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use limitry_loom::{KeyedLimiter, Reservation};
use loom::sync::mpsc::channel;

use crate::{Fixture, check_model, create_fixture, create_keyed, create_with_rules};

type Phase<L = KeyedLimiter> = fn(&Fixture<L>);

/// [`stop_at_each_step`], from a limiter whose first keys have consumed a token each.
fn stop_keyed_at_each_step(rule: &'static str, keys: u64, phases: [Phase; 3]) {
    stop_at_each_step(move || create_keyed(rule, keys), phases);
}

/// For each atomic operation of `stopped` in turn: stops its thread there, runs all of
/// `concurrent_work`, resumes the thread, and runs `final_check`.
pub fn stop_at_each_step<L: Send + Sync + 'static>(
    start: impl Fn() -> Arc<Fixture<L>> + Copy + Send + Sync + 'static,
    [stopped, concurrent_work, final_check]: [Phase<L>; 3],
) {
    let has_completed = Arc::new(AtomicBool::new(false));
    let mut steps = 0;
    while !has_completed.load(Relaxed) {
        let has_completed = has_completed.clone();
        check_model(0, move || {
            let fixture = start();
            let (status_sender, status_receiver) = channel();
            let (resume_sender, resume_receiver) = channel();
            let thread = fixture.spawn(move |fixture| {
                let finish_sender = status_sender.clone();
                let wait = move || {
                    status_sender.send(true).unwrap();
                    resume_receiver.recv().unwrap();
                };
                if !loom_shim::stop_after(steps, wait, || stopped(fixture)) {
                    finish_sender.send(false).unwrap();
                }
            });
            let was_stopped = status_receiver.recv().unwrap();
            concurrent_work(&fixture);
            if was_stopped {
                resume_sender.send(()).unwrap();
            }
            thread.join().unwrap();
            final_check(&fixture);
            has_completed.store(!was_stopped, Relaxed);
        });
        steps += 1;
    }
    assert!(steps > 10, "only {steps} steps were tried");
}

#[test]
fn a_thread_is_stopped_mid_rebuild() {
    for rule in ["token-bucket 2/h", "sliding-window 2/h"] {
        stop_keyed_at_each_step(
            rule,
            4,
            [
                |fixture| assert_eq!(fixture.try_consume(4) + fixture.try_consume(5), 2),
                // Enough new keys to finish the stopped thread's rebuild and another, and then the
                // old ones.
                |fixture| {
                    assert_eq!(
                        (0..10)
                            .rev()
                            .map(|key| fixture.try_consume(key))
                            .sum::<u64>(),
                        10
                    )
                },
                |fixture| {
                    assert_eq!(
                        (0..10)
                            .map(|key| fixture.get_remaining(key))
                            .collect::<Vec<_>>(),
                        [0, 0, 0, 0, 0, 0, 1, 1, 1, 1]
                    );
                    assert_eq!(fixture.limiter.key_count(), 10);
                },
            ],
        );
    }
}

#[test]
fn a_thread_is_stopped_mid_rule_change() {
    stop_keyed_at_each_step(
        "token-bucket 1/h",
        4,
        [
            |fixture| {
                fixture
                    .limiter
                    .set_rule("token-bucket 2/h".parse().unwrap())
                    .unwrap()
            },
            |fixture| {
                fixture
                    .limiter
                    .set_rule("token-bucket 2/h".parse().unwrap())
                    .unwrap();
                assert_eq!([0, 1, 2, 3, 4].map(|key| fixture.try_consume(key)), [1; 5]);
            },
            |fixture| {
                assert_eq!(
                    [0, 1, 2, 3, 4].map(|key| fixture.get_remaining(key)),
                    [0, 0, 0, 0, 1]
                )
            },
        ],
    );
}

#[test]
fn a_key_arrives_mid_rule_change() {
    stop_keyed_at_each_step(
        "token-bucket 2/h",
        1,
        [
            |fixture| {
                fixture
                    .limiter
                    .set_rule("token-bucket 7/h".parse().unwrap())
                    .unwrap()
            },
            |fixture| assert_eq!(fixture.try_consume(1) + fixture.try_consume(1), 2),
            |fixture| assert_eq!([0, 1].map(|key| fixture.get_remaining(key)), [6, 5]),
        ],
    );
}

#[test]
fn a_stopped_check_is_evaluated_at_a_fresh_time() {
    // After a reset, the key has a record, so its check takes the general path.
    for has_record in [false, true] {
        stop_at_each_step::<KeyedLimiter>(
            move || {
                let fixture = create_keyed("fixed-window 2/500ms", 1);
                if has_record {
                    fixture.limiter.reset(0);
                    assert_eq!(fixture.try_consume(0), 1);
                }
                fixture
            },
            [
                // By the old time, the second window's end would be a whole second away.
                |fixture| {
                    let wait = fixture.limiter.check(0).retry_after();
                    assert!(wait.is_none_or(|wait| wait.as_millis() == 500), "{wait:?}");
                },
                |fixture| {
                    assert_eq!(
                        fixture.set_time(500).try_consume(0) + fixture.try_consume(0),
                        2
                    )
                },
                |fixture| assert_eq!(fixture.get_remaining(0), 0),
            ],
        );
    }
}

#[test]
fn a_stopped_reader_keeps_its_array() {
    stop_keyed_at_each_step(
        "token-bucket 1/h",
        2,
        [
            |fixture| assert_eq!(fixture.try_consume(0), 0),
            |fixture| {
                assert_eq!(fixture.grow_table(2), 1);
                // Each call is a step of the sweep, and the end of its round collects garbage.
                for millis in 1000..1008 {
                    assert_eq!(fixture.set_time(millis).get_remaining(2), 0);
                }
            },
            |fixture| assert_eq!(fixture.set_time(3000).get_remaining(0), 0),
        ],
    );
}

std::thread_local! {
    /// Loom runs all of a model's threads on one OS thread.
    static RESERVATION: Cell<Option<Reservation>> = const { Cell::new(None) };
    static ADMITTED_COUNT: Cell<u64> = const { Cell::new(0) };
}

fn add_admitted(admitted: u64) {
    ADMITTED_COUNT.set(ADMITTED_COUNT.get() + admitted);
}

#[test]
fn a_reset_is_stopped_before_a_cancel() {
    stop_keyed_at_each_step(
        "fixed-window 2/h",
        0,
        [
            |fixture| {
                RESERVATION.set(Some(fixture.limiter.reserve(0, 2, Duration::ZERO)));
                fixture.limiter.reset(0);
            },
            |fixture| {
                // With capacity for these, the reset has made its swap.
                if let Some(reservation) = RESERVATION.take()
                    && fixture.try_consume(0) + fixture.try_consume(0) == 2
                {
                    fixture.limiter.cancel(reservation);
                    assert_eq!(fixture.get_remaining(0), 0);
                }
            },
            |_| RESERVATION.set(None),
        ],
    );
}

#[test]
fn an_insert_is_stopped_in_a_full_table() {
    for rule in ["token-bucket 2/h", "sliding-window 2/h"] {
        // With no overflow buckets yet, and with them. The stopped call holds the last slot.
        let create_capped = move |has_overflow_buckets: bool| {
            let fixture = create_fixture(|clock| {
                let limiter =
                    KeyedLimiter::with_clock(rule.parse().unwrap(), clock).with_max_keys(0);
                for _ in 0..u64::from(has_overflow_buckets) {
                    limiter.cancel(limiter.reserve(9, 1, Duration::ZERO));
                }
                limiter.with_max_keys(1)
            });
            ADMITTED_COUNT.set(0);
            fixture
        };
        for has_overflow_buckets in [false, true] {
            stop_at_each_step::<KeyedLimiter>(
                move || create_capped(has_overflow_buckets),
                [
                    |fixture| add_admitted(fixture.try_consume(0)),
                    |fixture| add_admitted(fixture.try_consume(0) + fixture.try_consume(0)),
                    |fixture| assert_eq!((ADMITTED_COUNT.get(), fixture.try_consume(0)), (2, 0)),
                ],
            );
        }
    }
}

#[test]
fn a_call_is_stopped_on_an_overflow_bucket_while_its_key_gets_a_slot() {
    let create_full = || {
        let fixture = create_fixture(|clock| {
            KeyedLimiter::with_clock("token-bucket 2/2s".parse().unwrap(), clock).with_max_keys(1)
        });
        assert_eq!(fixture.try_consume(9), 1);
        fixture
            .limiter
            .cancel(fixture.limiter.reserve(0, 1, Duration::ZERO));
        ADMITTED_COUNT.set(0);
        fixture
    };
    // The first charges the bucket on the fast path. The second is on the general path, since a
    // search for a slot is due.
    let stopped_calls: [Phase; 2] = [
        |fixture| add_admitted(fixture.try_consume(0)),
        |fixture| add_admitted(fixture.set_time(1).try_consume(0)),
    ];
    for stopped_call in stopped_calls {
        stop_at_each_step(
            create_full,
            [
                stopped_call,
                |fixture| {
                    fixture.limiter.refund(9, 1);
                    add_admitted(fixture.set_time(3).try_consume(0) + fixture.try_consume(0));
                },
                // A token that was copied to the key's slot and then rolled back is lost.
                |fixture| {
                    assert!((1..=2).contains(&ADMITTED_COUNT.get()) && fixture.try_consume(0) == 0)
                },
            ],
        );
    }
}

#[test]
fn a_stopped_call_under_two_rules_is_not_denied_at_an_old_time() {
    let stopped_calls: [Phase; 2] = [
        |fixture| assert!(fixture.limiter.check(0).is_allowed()),
        |fixture| assert!(fixture.limiter.peek(0).is_allowed()),
    ];
    for stopped_call in stopped_calls {
        let start = || {
            let fixture = create_with_rules("token-bucket 1/s; fixed-window 5/h");
            assert_eq!(fixture.try_consume(0), 1);
            // The first check after a second also runs the sweep.
            assert_eq!(fixture.set_time(1000).try_consume(0), 1);
            fixture.set_time(2000).get_remaining(0);
            fixture
        };
        let concurrent_work: Phase = |fixture| {
            assert_eq!(fixture.set_time(3000).try_consume(0), 1);
            fixture.set_time(4000);
        };
        stop_at_each_step(start, [stopped_call, concurrent_work, |_| {}]);
    }
}

#[test]
fn a_shard_is_opened_during_a_reset_of_all_keys() {
    // The stopped thread may link an array of the generation from before the reset.
    stop_keyed_at_each_step(
        "token-bucket 2/h",
        0,
        [
            |fixture| assert_eq!(fixture.try_consume(0), 1),
            |fixture| fixture.limiter.reset_all(),
            |fixture| {
                assert_eq!((1..6).map(|key| fixture.try_consume(key)).sum::<u64>(), 5);
                assert_eq!(
                    [1, 2, 3, 4, 5].map(|key| fixture.get_remaining(key)),
                    [1; 5]
                );
            },
        ],
    );
}
