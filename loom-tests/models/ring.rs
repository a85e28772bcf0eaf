//! Races in publishing a sliding window's past slices to its ring.

use std::time::Duration;

use limitry_loom::KeyedLimiter;

use crate::stopped::stop_at_each_step;
use crate::{check_model, create_fixture, create_keyed, create_single};

#[test]
fn a_slice_is_published_during_a_check_in_it() {
    check_model(3, || {
        let fixture = create_keyed("sliding-window 9/200ms slices 2", 1);
        let memory_bytes = fixture.limiter.memory_bytes();
        let other = fixture.spawn(|fixture| fixture.try_consume(0));
        assert_eq!(
            fixture.set_time(100).try_consume(0) + other.join().unwrap(),
            2
        );
        // The head was closed before its count was published, so the key needs no record.
        assert_eq!(fixture.limiter.memory_bytes(), memory_bytes);
        assert_eq!(fixture.get_remaining(0), 6);
        assert!((7..=8).contains(&fixture.set_time(300).get_remaining(0)));
        assert_eq!(fixture.set_time(400).get_remaining(0), 9);
    });
}

#[test]
fn a_slice_is_published_during_a_cancel_in_it() {
    check_model(3, || {
        let fixture = create_single("sliding-window 9/200ms slices 2");
        let [cancelled, _kept] = [(); 2].map(|()| fixture.limiter.reserve(2, Duration::ZERO));
        let other = fixture.spawn(move |fixture| fixture.limiter.cancel(cancelled));
        assert!(fixture.set_time(100).limiter.check_n(3).is_allowed());
        other.join().unwrap();
        // With the count from before the cancellation in the ring, too much would expire at 300 ms.
        let balances = [100, 300, 400].map(|millis| fixture.set_time(millis).get_remaining());
        assert_eq!(balances, [4, 6, 9]);
    });
}

#[test]
fn a_stopped_check_outlasts_its_ring_entries() {
    stop_at_each_step::<KeyedLimiter>(
        || {
            let fixture = create_keyed("sliding-window 3/100ms slices 1", 1);
            assert_eq!(fixture.try_consume(0), 1);
            assert_eq!(fixture.set_time(100).try_consume(0), 1);
            fixture.set_time(200);
            fixture
        },
        [
            // The first slice has expired by now, and at most two tokens are in use at any later
            // time.
            |fixture| assert!(fixture.limiter.peek(0).is_allowed()),
            |fixture| {
                assert!(fixture.limiter.charge(0, 1).is_allowed());
                assert!(fixture.set_time(300).limiter.charge(0, 1).is_allowed());
            },
            |fixture| assert_eq!(fixture.get_remaining(0), 1),
        ],
    );
}

#[test]
fn a_stopped_insert_publishes_no_slice_of_its_overflow_bucket() {
    stop_at_each_step::<KeyedLimiter>(
        || {
            create_fixture(|clock| {
                let rule = "sliding-window 20/400ms slices 4".parse().unwrap();
                let limiter = KeyedLimiter::with_clock(rule, clock).with_max_keys(1);
                // With this key, the array grows to four slots, and is not rebuilt again.
                assert!(limiter.check(1).is_allowed());
                limiter.cancel(limiter.reserve(9, 1, Duration::ZERO));
                limiter.with_max_keys(2)
            })
        },
        [
            |fixture| assert_eq!(fixture.try_consume(0), 1),
            |fixture| {
                assert_eq!(fixture.try_consume(0), 1);
                // Key 9 has no slot. It uses a slice that key 0 skips.
                assert!(fixture.set_time(100).limiter.check_n(9, 5).is_allowed());
                assert!(fixture.set_time(200).limiter.check_n(9, 1).is_allowed());
                assert!(fixture.limiter.check_n(0, 6).is_allowed());
            },
            // What key 0 consumed at 200 ms counts until 700 ms.
            |fixture| assert!(fixture.set_time(600).get_remaining(0) <= 14),
        ],
    );
}
