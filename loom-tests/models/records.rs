//! Races on a key whose state is a record. Loom checks each record that is freed against its
//! readers.

use std::sync::Arc;
use std::time::Duration;

use limitry_loom::KeyedLimiter;

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, create_keyed, create_single, get_deep_bound};

/// Returns a full array of two keys. Key 0 has its full balance, and a record with its reset
/// marker.
fn create_with_record(rule: &str) -> Arc<Fixture<KeyedLimiter>> {
    let fixture = create_keyed(rule, 2);
    fixture.limiter.reset(0);
    fixture
}

#[test]
fn two_threads_replace_one_record() {
    check_model(3, || {
        let fixture = create_with_record("token-bucket 3/h");
        let other = fixture.spawn(|fixture| fixture.try_consume(0) + fixture.try_consume(0));
        assert_eq!(
            fixture.try_consume(0) + fixture.try_consume(0) + other.join().unwrap(),
            3
        );
    });
}

#[test]
fn a_record_is_replaced_during_a_rebuild() {
    for rule in ["token-bucket 3/h", "sliding-window 3/h slices 1"] {
        check_model(get_deep_bound(3), move || {
            let fixture = create_keyed(rule, 2);
            let reservation = fixture.limiter.reserve(0, 1, Duration::ZERO);
            fixture.limiter.reset(0);
            let other = fixture.spawn(|fixture| fixture.grow_table(2));
            assert_eq!(fixture.try_consume(0) + other.join().unwrap(), 2);
            // The marker has moved with the key, so this returns nothing.
            fixture.limiter.cancel(reservation);
            assert_eq!(
                [0, 1, 2].map(|key| fixture.get_remaining(key)),
                [2; 3],
                "{rule}"
            );
        });
    }
}

#[test]
fn a_record_outlives_the_array_that_it_was_copied_from() {
    stop_at_each_step::<KeyedLimiter>(
        || create_with_record("token-bucket 3/h"),
        [
            |fixture| assert_eq!(fixture.try_consume(0), 1),
            |fixture| {
                assert_eq!(fixture.grow_table(2) + fixture.try_consume(0), 2);
                // Each call is a step of the sweep, and the end of its round collects garbage.
                for millis in 1000..1008 {
                    _ = fixture.set_time(millis).get_remaining(2);
                }
            },
            |fixture| {
                for millis in 3000..3008 {
                    _ = fixture.set_time(millis).get_remaining(2);
                }
                assert_eq!(fixture.get_remaining(0), 1);
            },
        ],
    );
}

#[test]
fn the_sweep_refreshes_a_record_during_a_check() {
    check_model(get_deep_bound(3), || {
        let fixture = create_with_record("fixed-window 3/h");
        let other = fixture.spawn(|fixture| fixture.try_consume(0));
        assert_eq!(fixture.set_time(1000).get_remaining(1), 2);
        assert_eq!((other.join().unwrap(), fixture.get_remaining(0)), (1, 2));
    });
}

#[test]
fn a_cells_record_is_replaced_during_a_rule_change() {
    check_model(get_deep_bound(2), || {
        let fixture = create_single("token-bucket 3/h");
        assert_eq!(fixture.try_consume(), 1);
        fixture.limiter.reset();
        let other = fixture.spawn(|fixture| fixture.try_consume());
        fixture
            .limiter
            .set_rule("token-bucket 5/h".parse().unwrap())
            .unwrap();
        assert_eq!(fixture.try_consume() + other.join().unwrap(), 2);
        assert_eq!(fixture.get_remaining(), 3);
    });
}

#[test]
fn a_reset_of_a_key_races_a_cancel() {
    for rule in ["token-bucket 2/h", "sliding-window 2/h slices 1"] {
        check_model(3, move || {
            let fixture = create_keyed(rule, 0);
            let reservation = fixture.limiter.reserve(0, 2, Duration::ZERO);
            let other = fixture.spawn(move |fixture| fixture.limiter.cancel(reservation));
            fixture.limiter.reset(0);
            assert!(fixture.limiter.check_n(0, 2).is_allowed());
            other.join().unwrap();
            assert_eq!(fixture.get_remaining(0), 0, "{rule}");
        });
    }
}

#[test]
fn a_reset_of_all_keys_races_a_cancel() {
    check_model(2, || {
        let fixture = create_keyed("fixed-window 2/h", 0);
        let reservation = fixture.limiter.reserve(0, 2, Duration::ZERO);
        let other = fixture.spawn(move |fixture| fixture.limiter.cancel(reservation));
        fixture.limiter.reset_all();
        assert!(fixture.limiter.check_n(0, 2).is_allowed());
        other.join().unwrap();
        assert_eq!(fixture.get_remaining(0), 0);
    });
}

fn check_reservation_against_reset(reset: fn(&KeyedLimiter)) {
    check_model(2, move || {
        let fixture = create_keyed("fixed-window 4/h", 1);
        let other = fixture.spawn(|fixture| fixture.limiter.reserve(0, 1, Duration::ZERO));
        reset(&fixture.limiter);
        let reservation = other.join().unwrap();
        assert!(fixture.limiter.check_n(0, 2).is_allowed());
        // If the reset has cleared the reservation's token, that must not be returned again.
        fixture.limiter.cancel(reservation);
        assert!(fixture.get_remaining(0) <= 2);
    });
}

#[test]
fn a_reservation_races_a_reset_of_its_key() {
    check_reservation_against_reset(|limiter| limiter.reset(0));
}

#[test]
fn a_reservation_races_a_reset_of_all_keys() {
    check_reservation_against_reset(KeyedLimiter::reset_all);
}
