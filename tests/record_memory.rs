//! The memory of replaced records. This program has one test, because another thread that is
//! descheduled while it is pinned delays their freeing.

mod support;

use std::time::Duration;

use support::{create_keyed, secs};

#[test]
fn cancelled_ranges_that_are_never_returned_take_bounded_memory() {
    let (limiter, clock) = create_keyed("leaky-bucket 20000/s");
    for _ in 0..100_000 {
        let [cancelled, _retained] = [(); 2].map(|()| limiter.reserve("key", 1, Duration::MAX));
        limiter.cancel(cancelled);
        clock.advance(secs(0.0001));
        assert!(limiter.memory_bytes() < 100_000);
    }
}
