//! Races between the start of a lock-out and the cancellation of what caused it.

use std::time::Duration;

use crate::{check_without_pin_fences, create_with_rules, get_deep_bound};

#[test]
fn a_lockout_starts_during_a_cancel() {
    // After a reset, the key has a record, so its settlement takes the general path.
    for has_record in [false, true] {
        check_without_pin_fences(get_deep_bound(3), move || {
            let fixture = create_with_rules("fixed-window 2/h; lockout 10min");
            if has_record {
                assert_eq!(fixture.try_consume(0), 1);
                fixture.limiter.reset(0);
            }
            let reservation = fixture.limiter.reserve(0, 2, Duration::ZERO);
            let other = fixture.spawn(move |fixture| fixture.limiter.cancel(reservation));
            let own_result = fixture.try_consume(0);
            other.join().unwrap();
            let decision = fixture.limiter.peek(0);
            assert!(decision.is_allowed(), "{decision:?}");
            assert_eq!(own_result + decision.remaining(), 2);
        });
    }
}

#[test]
fn a_lockout_starts_during_the_first_of_two_cancels() {
    check_without_pin_fences(2, || {
        let fixture = create_with_rules("fixed-window 2/h; lockout 10min");
        let [first, second] = [(); 2].map(|()| fixture.limiter.reserve(0, 1, Duration::ZERO));
        let other = fixture.spawn(move |fixture| fixture.limiter.cancel(first));
        assert!(!fixture.limiter.check_n(0, 2).is_allowed());
        other.join().unwrap();
        fixture.limiter.cancel(second);
        let decision = fixture.limiter.peek_n(0, 2);
        assert!(decision.is_allowed(), "{decision:?}");
    });
}

#[test]
fn two_denials_start_one_lockout() {
    check_without_pin_fences(2, || {
        let fixture = create_with_rules("fixed-window 1/100ms; lockout 500ms");
        assert_eq!(fixture.try_consume(0), 1);
        let other = fixture.spawn(|fixture| fixture.try_consume(0));
        assert_eq!(fixture.try_consume(0) + other.join().unwrap(), 0);
        assert_eq!(fixture.set_time(499).try_consume(0), 0);
        assert_eq!(fixture.set_time(500).try_consume(0), 1);
    });
}

#[test]
fn two_pauses_overlap() {
    check_without_pin_fences(2, || {
        let fixture = crate::create_fixture(limitry_loom::plans::Pause::new);
        let other = fixture.spawn(|fixture| fixture.limiter.extend(5000));
        fixture.limiter.extend(3000);
        other.join().unwrap();
        assert_eq!(fixture.limiter.get_remaining_nanos(), 5000);
    });
}
