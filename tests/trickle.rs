//! Memory is reclaimed even under very little traffic.

mod support;

use support::{ALGORITHMS, create_keyed, secs};

/// All cases are in one test, because a call on another thread can defer reclamation until this
/// thread's next call.
#[test]
fn a_million_idle_keys_are_freed_within_a_minute() {
    let cases = ALGORITHMS.map(|algorithm| (algorithm, 10)).into_iter();
    for (algorithm, calls_per_second) in cases.chain([("token-bucket", 1), ("sliding-window", 1)]) {
        let (limiter, clock) = create_keyed(&format!("{algorithm} 1/h"));
        assert!((0..1_000_000).all(|key| limiter.check(key).is_allowed()));
        let peak = limiter.memory_bytes();
        clock.set(secs(7200.0));
        let mut admitted = 0;
        for _ in 0..60 * calls_per_second {
            admitted += u32::from(limiter.check("regular").is_allowed());
            clock.advance(secs(1.0 / f64::from(calls_per_second)));
        }
        let keys = limiter.key_count();
        let bytes = limiter.memory_bytes();
        assert!(
            bytes < 400_000,
            "{algorithm}, {calls_per_second}/s: {bytes} bytes of {peak}"
        );
        assert_eq!(
            (keys, admitted),
            (1, 1),
            "{algorithm}, {calls_per_second}/s"
        );
    }
}
