//! Races in entering and leaving.

use limitry_loom::{KeyedLimiter, Rule};

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, create_with_rules};

impl Fixture<KeyedLimiter> {
    /// Returns 1 if it has acquired a permit for `key`, which is never released.
    fn acquire_permit(&self, key: u64) -> u64 {
        self.limiter
            .enter(key, 1)
            .map(std::mem::forget)
            .is_ok()
            .into()
    }
}

#[test]
fn the_last_permit_is_raced() {
    for before in 0..=1 {
        check_model(2, move || {
            let fixture = create_with_rules(&format!("in-flight {}", before + 1));
            for _ in 0..before {
                assert_eq!(fixture.acquire_permit(0), 1);
            }
            let other = fixture.spawn(|fixture| fixture.acquire_permit(0));
            assert_eq!(fixture.acquire_permit(0) + other.join().unwrap(), 1);
        });
    }
}

#[test]
fn the_loser_of_the_last_permit_consumes_no_token() {
    check_model(1, || {
        let fixture = create_with_rules("in-flight 1; token-bucket 5/h");
        drop(fixture.limiter.enter(0, 1));
        let other = fixture.spawn(|fixture| fixture.acquire_permit(0));
        assert_eq!(fixture.acquire_permit(0) + other.join().unwrap(), 1);
        let larger_rules = Rule::parse_list("in-flight 2; token-bucket 5/h").unwrap();
        fixture.limiter.set_rules(&larger_rules).unwrap();
        assert_eq!(fixture.get_remaining(0), 3);
    });
}

#[test]
fn a_permit_release_races_a_rebuild() {
    check_model(2, || {
        let fixture = create_with_rules("in-flight 2");
        let permit = fixture.limiter.enter(0, 1);
        let kept = fixture.acquire_permit(0);
        let other =
            fixture.spawn(|fixture| fixture.limiter.set_rule("in-flight 3".parse().unwrap()));
        drop(permit);
        other.join().unwrap().unwrap();
        assert_eq!(
            kept + (0..3).map(|_| fixture.acquire_permit(0)).sum::<u64>(),
            3
        );
    });
}

#[test]
fn the_sweep_marks_a_key_while_it_takes_a_permit() {
    let start = || {
        let fixture = create_with_rules("in-flight 1");
        drop(fixture.limiter.enter(0, 1));
        fixture.set_time(5000);
        fixture
    };
    stop_at_each_step(
        start,
        [
            // The sweep is due, so this call on another key runs it.
            |fixture| assert_eq!(fixture.acquire_permit(1), 1),
            |fixture| assert_eq!(fixture.acquire_permit(0), 1),
            |fixture| assert_eq!(fixture.acquire_permit(0), 0),
        ],
    );
}
