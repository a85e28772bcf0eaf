//! Races in which a call is denied by one counter of its plan after it has charged another.

use limitry_loom::Rule;

use crate::{check_model, create_with_rules, get_deep_bound};

#[test]
fn an_interrupted_fast_path_rolls_back() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        check_model(3, move || {
            let fixture = create_with_rules(&format!("{algorithm} 5/h; fixed-window 2/day"));
            // The key now has a word under each rule, so both calls begin on the fast path.
            assert_eq!(fixture.try_consume(0), 1);
            let other = fixture.spawn(|fixture| fixture.try_consume(0));
            assert_eq!(
                fixture.try_consume(0) + other.join().unwrap(),
                1,
                "{algorithm}"
            );
            let larger_rules = format!("{algorithm} 5/h; fixed-window 9/day");
            fixture
                .limiter
                .set_rules(&Rule::parse_list(&larger_rules).unwrap())
                .unwrap();
            assert_eq!(fixture.get_remaining(0), 3, "{algorithm}");
        });
    }
}

#[test]
fn an_interrupted_fast_path_races_a_reset() {
    check_model(get_deep_bound(3), || {
        let fixture = create_with_rules("fixed-window 5/h; fixed-window 9/day");
        assert_eq!(fixture.try_consume(0), 1);
        let other = fixture.spawn(|fixture| fixture.limiter.check(0));
        fixture.limiter.reset(0);
        assert!(fixture.limiter.check_n(0, 3).is_allowed());
        let decision = other.join().unwrap();
        // The balance is 2 if the rollback of a charge from before the reset returns a token that
        // was consumed after it.
        assert!(
            decision.is_allowed() && decision.remaining() != 2,
            "{decision:?}"
        );
        assert!((1..=2).contains(&fixture.get_remaining(0)));
    });
}

#[test]
fn the_general_path_rolls_back() {
    check_model(get_deep_bound(2), || {
        let fixture = create_with_rules("fixed-window 5/h; fixed-window 1/day");
        // The key is new, so both calls take the general path.
        let other = fixture.spawn(|fixture| fixture.try_consume(0));
        assert_eq!(fixture.try_consume(0) + other.join().unwrap(), 1);
        let larger_rules = Rule::parse_list("fixed-window 5/h; fixed-window 9/day").unwrap();
        fixture.limiter.set_rules(&larger_rules).unwrap();
        assert_eq!(fixture.get_remaining(0), 4);
    });
}
