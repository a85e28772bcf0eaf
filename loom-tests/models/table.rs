//! Races in the key table. Every array that a model frees is checked against its readers too.

use limitry_loom::{KeyedLimiter, Verdict};

use crate::{check_model, check_without_pin_fences, create_fixture, create_keyed, get_deep_bound};

#[test]
fn one_key_is_inserted_twice() {
    // Into an empty shard, into a free slot, and into an array that must grow first.
    for keys in 0..=2 {
        check_model(3, move || {
            let fixture = create_keyed("token-bucket 1/h", keys);
            let other = fixture.spawn(|fixture| fixture.try_consume(9));
            assert_eq!(fixture.try_consume(9) + other.join().unwrap(), 1);
            assert_eq!(fixture.limiter.key_count() as u64, keys + 1);
        });
    }
}

#[test]
fn two_keys_race_for_one_slot() {
    check_model(get_deep_bound(3), || {
        let fixture = create_keyed("token-bucket 2/h", 1);
        let other = fixture.spawn(|fixture| fixture.try_consume(1));
        assert_eq!(fixture.try_consume(2) + other.join().unwrap(), 2);
        assert_eq!([0, 1, 2].map(|key| fixture.get_remaining(key)), [1; 3]);
    });
}

#[test]
fn a_check_races_growth() {
    for rule in ["token-bucket 3/h", "sliding-window 3/200ms slices 2"] {
        check_model(3, move || {
            let fixture = create_keyed(rule, 2);
            assert_eq!(fixture.set_time(100).try_consume(0), 1);
            let other = fixture.spawn(|fixture| fixture.grow_table(2));
            assert_eq!(fixture.try_consume(0) + fixture.try_consume(0), 1, "{rule}");
            assert_eq!(other.join().unwrap(), 1);
            assert_eq!(
                [0, 1, 2].map(|key| fixture.get_remaining(key)),
                [0, 2, 2],
                "{rule}"
            );
        });
    }
}

#[test]
fn an_insert_races_the_rebuild_of_its_array() {
    check_model(2, || {
        // The array has a free slot, and is rebuilt because this rule's meter runs out at 7,339.774
        // s.
        let fixture = create_keyed("sliding-window 1/10ms", 0);
        assert_eq!(fixture.set_time(7_339_773).try_consume(0), 1);
        let other = fixture.spawn(|fixture| fixture.set_time(7_339_776).try_consume(9));
        assert_eq!(fixture.try_consume(9) + other.join().unwrap(), 1);
        assert_eq!([0, 9].map(|key| fixture.get_remaining(key)), [0; 2]);
        assert_eq!(fixture.limiter.key_count(), 2);
    });
}

#[test]
fn two_rebuilds_run_at_once() {
    check_model(get_deep_bound(2), || {
        let fixture = create_keyed("token-bucket 2/h", 2);
        // The second array is made for three keys and holds four, so it fills while it is being
        // filled.
        let other = fixture.spawn(|fixture| fixture.try_consume(2) + fixture.try_consume(3));
        assert_eq!(
            fixture.try_consume(4) + fixture.try_consume(0) + other.join().unwrap(),
            4
        );
        assert_eq!(
            [0, 1, 2, 3, 4].map(|key| fixture.get_remaining(key)),
            [0, 1, 1, 1, 1]
        );
        assert_eq!(fixture.limiter.key_count(), 5);
    });
}

#[test]
fn a_check_races_expiry() {
    check_model(3, || {
        let fixture = create_keyed("fixed-window 1/5s", 2);
        // The new key starts a rebuild that drops both old ones, and the sweep is due too.
        let other = fixture.spawn(|fixture| fixture.set_time(7000).grow_table(2));
        let own_result = fixture.try_consume(0);
        assert_eq!(other.join().unwrap(), 1);
        // Key 0 was used up in the first window, so an admission belongs to the second.
        assert_eq!(own_result + fixture.try_consume(0), 1);
    });
}

#[test]
fn a_slow_insert_races_the_expiry_of_its_key() {
    check_model(get_deep_bound(2), || {
        let fixture = create_keyed("fixed-window 1/5s", 1);
        let other = fixture.spawn(|fixture| {
            let first_window = fixture.try_consume(1);
            (first_window, fixture.set_time(7000).grow_table(2))
        });
        let own_result = fixture.try_consume(1);
        let (first_window, _) = other.join().unwrap();
        assert!(own_result + first_window + fixture.try_consume(1) <= 2);
    });
}

#[test]
fn a_full_table_reuses_an_idle_slot_once() {
    check_model(2, || {
        let fixture = create_fixture(|clock| {
            KeyedLimiter::with_clock("token-bucket 1/100ms".parse().unwrap(), clock)
                .with_max_keys(1)
        });
        assert_eq!(fixture.try_consume(0), 1);
        fixture.set_time(100);
        let other = fixture.spawn(|fixture| fixture.try_consume(1));
        assert!(fixture.try_consume(0) + other.join().unwrap() >= 1);
        // Only a key that has a slot is denied for what it has consumed itself.
        assert_ne!(
            [0, 1].map(|key| fixture.limiter.check(key).verdict()),
            [Verdict::Deny; 2]
        );
        assert!(fixture.limiter.key_count() <= 1);
    });
}

#[test]
fn a_key_is_inserted_while_it_consumes_from_its_overflow_bucket() {
    check_without_pin_fences(2, || {
        let fixture = create_fixture(|clock| {
            let limiter = KeyedLimiter::with_clock("token-bucket 2/h".parse().unwrap(), clock);
            let limiter = limiter.with_max_keys(0);
            assert!(limiter.check(0).is_allowed());
            limiter.with_max_keys(1)
        });
        // Whoever comes second finds the last slot taken.
        let other = fixture.spawn(|fixture| fixture.try_consume(0));
        assert!(fixture.try_consume(0) + other.join().unwrap() + fixture.get_remaining(0) <= 1);
    });
}

#[test]
fn two_keys_race_for_the_last_token_of_an_overflow_bucket() {
    check_model(3, || {
        let fixture = create_fixture(|clock| {
            KeyedLimiter::with_clock("token-bucket 2/h".parse().unwrap(), clock).with_max_keys(0)
        });
        assert_eq!(fixture.try_consume(0), 1);
        let other = fixture.spawn(|fixture| fixture.try_consume(1));
        assert_eq!(fixture.try_consume(2) + other.join().unwrap(), 1);
        assert_eq!(fixture.limiter.check(3).verdict(), Verdict::Full);
    });
}

#[test]
fn an_array_is_freed_only_after_its_last_reader() {
    check_model(get_deep_bound(3), || {
        let fixture = create_keyed("token-bucket 1/h", 2);
        let other = fixture.spawn(|fixture| fixture.try_consume(0));
        assert_eq!(fixture.grow_table(2), 1);
        // The end of a round of the sweep collects garbage.
        assert_eq!(fixture.set_time(1000).get_remaining(2), 0);
        assert_eq!(other.join().unwrap(), 0);
    });
}
