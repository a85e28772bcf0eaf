//! Races of the fast path's insert with the expiry of its key.

use std::cell::Cell;

use limitry_loom::KeyedLimiter;

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, create_keyed, create_with_rules, get_deep_bound};

std::thread_local! {
    /// Loom runs a model's threads on one thread of the OS.
    static ADMISSION_COUNT: Cell<u64> = const { Cell::new(0) };
}

fn consume_and_count(fixture: &Fixture<KeyedLimiter>) {
    let count = fixture.try_consume(1);
    ADMISSION_COUNT.set(ADMISSION_COUNT.get() + count);
}

/// Stops the insert of key 1 at each step, under `rules` that admit one call in five seconds.
/// Meanwhile `expire_key` uses that key up, and then moves to the second window.
fn check_stopped_insert(rules: &'static str, expire_key: fn(&Fixture<KeyedLimiter>)) {
    stop_at_each_step(
        move || {
            ADMISSION_COUNT.set(0);
            let fixture = create_with_rules(rules);
            assert_eq!(fixture.try_consume(0), 1);
            fixture
        },
        [consume_and_count, expire_key, |fixture| {
            consume_and_count(fixture);
            assert!(
                ADMISSION_COUNT.get() <= 2,
                "more than one admission in one of two windows"
            );
        }],
    );
}

#[test]
fn a_stopped_insert_finds_its_key_released() {
    check_stopped_insert("fixed-window 1/5s", |fixture| {
        consume_and_count(fixture);
        // The sweep's steps release both keys where they are.
        for millis in 7000..7004 {
            fixture.set_time(millis).get_remaining(0);
        }
    });
}

#[test]
fn a_stopped_insert_finds_its_key_dropped() {
    // Under several rules, the time is read before the array.
    check_stopped_insert("fixed-window 1/5s; fixed-window 9/h", |fixture| {
        consume_and_count(fixture);
        fixture.set_time(7000).grow_table(2);
        for millis in 7001..7004 {
            fixture.set_time(millis).get_remaining(2);
        }
    });
}

#[test]
fn an_insert_finds_an_array_from_before_a_reset() {
    check_model(get_deep_bound(3), || {
        let fixture = create_keyed("token-bucket 2/h", 0);
        let other = fixture.spawn(|fixture| {
            fixture.limiter.reset_all();
            fixture.try_consume(1)
        });
        // This may link an array of the old generation after the reset has returned.
        assert_eq!(fixture.try_consume(0) + other.join().unwrap(), 2);
        // The call on key 0 finishes any rebuild.
        fixture.get_remaining(0);
        assert_eq!(fixture.get_remaining(1), 1);
    });
}
