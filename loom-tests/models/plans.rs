//! Races between plans that share a counter, and with a reload of them.

use std::sync::Arc;

use limitry_loom::Operation;
use limitry_loom::plans::Plans;

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, create_fixture, get_deep_bound};

/// Keys 0 to `key_count - 1` have consumed one token each under plan 0.
fn create_plans(plans: &[&str], key_count: u64) -> Arc<Fixture<Plans>> {
    let fixture = create_fixture(|clock| Plans::new(plans, clock));
    for key in 0..key_count {
        assert_eq!(fixture.try_consume(0, key), 1);
    }
    fixture
}

impl Fixture<Plans> {
    fn try_consume(&self, plan_index: usize, key: u64) -> u64 {
        self.limiter
            .run(plan_index, key, Operation::Check(1))
            .is_allowed()
            .into()
    }

    fn get_remaining(&self, plan_index: usize, key: u64) -> u64 {
        self.limiter
            .run(plan_index, key, Operation::Peek(0))
            .remaining()
    }
}

#[test]
fn a_conversion_races_a_check_under_the_old_plan() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        check_model(3, move || {
            let fixture = create_plans(
                &[&format!("{algorithm} 2/h"), &format!("{algorithm} 3/h")],
                1,
            );
            let other = fixture.spawn(|fixture| fixture.try_consume(0, 0));
            assert_eq!(fixture.try_consume(1, 0), 1, "{algorithm}");
            assert_eq!(
                other.join().unwrap() + fixture.get_remaining(1, 0),
                1,
                "{algorithm}"
            );
            assert_eq!(fixture.limiter.get_key_count(), 1);
        });
    }
}

#[test]
fn a_new_key_is_inserted_under_two_plans_at_once() {
    for key_count in 0..=1 {
        check_model(2, move || {
            let plans = ["token-bucket 1/h", "token-bucket 2/h burst 1"];
            let fixture = create_plans(&plans, key_count);
            let other = fixture.spawn(|fixture| fixture.try_consume(0, 9));
            assert_eq!(fixture.try_consume(1, 9) + other.join().unwrap(), 1);
            assert_eq!(fixture.limiter.get_key_count() as u64, key_count + 1);
        });
    }
}

#[test]
fn a_stopped_conversion_refills_nothing_from_before_the_usage() {
    const SLOW_PLAN: &str = "token-bucket 1/h burst 3; fixed-window 99/day";
    const FAST_PLAN: &str = "token-bucket 360000/h burst 3; fixed-window 99/day";
    stop_at_each_step::<Plans>(
        || create_plans(&[SLOW_PLAN, FAST_PLAN], 1),
        [
            |fixture| _ = fixture.try_consume(1, 0),
            |fixture| assert_eq!(fixture.set_time(100).try_consume(0, 0), 1),
            // No time has passed since that token was consumed.
            |fixture| assert!(fixture.get_remaining(1, 0) <= 2),
        ],
    );
}

#[test]
fn two_threads_make_the_same_conversion() {
    for algorithm in ["token-bucket", "fixed-window"] {
        check_model(3, move || {
            let fixture = create_plans(
                &[&format!("{algorithm} 1/h"), &format!("{algorithm} 2/h")],
                1,
            );
            let other = fixture.spawn(|fixture| fixture.try_consume(1, 0));
            assert_eq!(
                fixture.try_consume(1, 0) + other.join().unwrap(),
                1,
                "{algorithm}"
            );
        });
    }
}

#[test]
fn two_plans_convert_one_key_at_once() {
    check_model(2, || {
        let plans = ["token-bucket 5/h", "token-bucket 2/h", "token-bucket 7/h"];
        let fixture = create_plans(&plans, 1);
        assert_eq!(fixture.try_consume(0, 0) + fixture.try_consume(0, 0), 2);
        // This denial stores a record, with what exceeds the smaller rule.
        let other = fixture.spawn(|fixture| fixture.try_consume(1, 0));
        assert_eq!((fixture.try_consume(2, 0), other.join().unwrap()), (1, 0));
        assert_eq!(
            [0, 1, 2].map(|plan_index| fixture.get_remaining(plan_index, 0)),
            [1, 0, 3]
        );
    });
}

#[test]
fn a_conversion_races_a_reload() {
    check_model(get_deep_bound(3), || {
        let fixture = create_plans(&["token-bucket 2/h", "token-bucket 4/h"], 1);
        let other = fixture.spawn(|fixture| fixture.try_consume(1, 0) + fixture.try_consume(1, 0));
        // The meters change their indexes.
        let reloaded = fixture
            .limiter
            .reload(&["token-bucket 3/h", "token-bucket 4/h"]);
        assert_eq!(other.join().unwrap(), 2);
        assert_eq!(
            (fixture.get_remaining(1, 0), fixture.limiter.get_key_count()),
            (1, 1)
        );
        assert_eq!(reloaded.run(1, 0, Operation::Check(1)).remaining(), 0);
        assert_eq!(fixture.try_consume(1, 0), 0);
    });
}

#[test]
fn an_idle_key_is_converted_while_a_reload_drops_it() {
    check_model(2, || {
        let fixture = create_plans(&["token-bucket 1/5s", "token-bucket 2/5s"], 1);
        fixture.set_time(900);
        let other = fixture.spawn(|fixture| fixture.try_consume(1, 0));
        let _reloaded = fixture
            .set_time(7000)
            .limiter
            .reload(&["token-bucket 3/5s", "token-bucket 2/5s"]);
        assert_eq!(other.join().unwrap(), 1);
        assert_eq!(fixture.try_consume(1, 0), 1);
        assert_eq!(fixture.limiter.get_key_count(), 1);
    });
}
