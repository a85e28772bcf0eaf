//! Races on one key's state.

use crate::{check_model, create_single};

#[test]
fn the_last_token_is_raced() {
    for rule in [
        "token-bucket 2/h",
        "leaky-bucket 2/h",
        "fixed-window 2/h",
        "sliding-window 2/h",
    ] {
        check_model(4, move || {
            let fixture = create_single(rule);
            assert_eq!(fixture.try_consume(), 1);
            let other = fixture.spawn(|fixture| fixture.try_consume());
            assert_eq!(fixture.try_consume() + other.join().unwrap(), 1, "{rule}");
        });
    }
}

#[test]
fn a_window_edge_is_raced() {
    check_model(4, || {
        let fixture = create_single("fixed-window 2/500ms");
        assert_eq!(fixture.try_consume(), 1);
        let other =
            fixture.spawn(|fixture| fixture.set_time(500).try_consume() + fixture.try_consume());
        // Either window has capacity for this call, until the other thread has taken both of the
        // second's.
        let decision = fixture.limiter.check();
        let other_result = other.join().unwrap();
        assert_eq!(fixture.get_remaining(), 0);
        if decision.is_allowed() {
            assert!(other_result >= 1);
        } else {
            assert_eq!(
                (other_result, decision.retry_after().unwrap().as_millis()),
                (2, 500)
            );
        }
    });
}

#[test]
fn a_slice_rolls_over() {
    check_model(3, || {
        let fixture = create_single("sliding-window 3/200ms slices 2");
        assert_eq!(fixture.try_consume(), 1);
        let other = fixture.spawn(|fixture| {
            fixture.set_time(100).try_consume() + fixture.set_time(200).try_consume()
        });
        assert_eq!(fixture.try_consume() + other.join().unwrap(), 2);
        assert_eq!(fixture.get_remaining(), 0);
        assert!((1..=2).contains(&fixture.set_time(300).get_remaining()));
    });
}

#[test]
fn two_slices_roll_over_at_once() {
    check_model(3, || {
        let fixture = create_single("sliding-window 3/200ms slices 2");
        assert_eq!(fixture.try_consume(), 1);
        let other = fixture.spawn(|fixture| fixture.set_time(200).try_consume());
        assert_eq!(
            fixture.set_time(100).try_consume() + other.join().unwrap(),
            2
        );
        assert_eq!(fixture.set_time(300).get_remaining(), 1);
        assert!((1..=2).contains(&fixture.set_time(400).get_remaining()));
    });
}

#[test]
fn a_rollover_keeps_the_slice_that_is_about_to_leave() {
    check_model(3, || {
        let fixture = create_single("sliding-window 3/100ms slices 1");
        assert_eq!(
            fixture.try_consume() + fixture.try_consume() + fixture.set_time(100).try_consume(),
            3
        );
        let other = fixture.spawn(|fixture| fixture.set_time(200).try_consume());
        let own_result = fixture.try_consume();
        // The window was full until 200 ms, so whatever was admitted counts until 400 ms.
        let admitted = own_result + other.join().unwrap();
        assert_eq!(fixture.set_time(300).get_remaining(), 3 - admitted);
    });
}

#[test]
fn two_callers_renew_a_meter() {
    check_model(2, || {
        // This rule's slice numbers run out after 7,339.774 s.
        let fixture = create_single("sliding-window 3/10ms");
        assert_eq!(fixture.set_time(7_339_770).try_consume(), 1);
        fixture.set_time(7_339_777);
        let other = fixture.spawn(|fixture| fixture.try_consume());
        assert_eq!(fixture.try_consume() + other.join().unwrap(), 2);
        assert_eq!(fixture.get_remaining(), 0);
        assert_eq!(fixture.set_time(7_339_781).get_remaining(), 1);
    });
}

#[test]
fn a_cell_is_replaced_during_a_check() {
    check_model(2, || {
        let fixture = create_single("token-bucket 3/h");
        let other = fixture.spawn(|fixture| fixture.try_consume());
        fixture
            .limiter
            .set_rule("token-bucket 5/h".parse().unwrap())
            .unwrap();
        assert_eq!((other.join().unwrap(), fixture.get_remaining()), (1, 4));
    });
}
