//! When to send the next batch while others are in flight.
//!
//! Most of a script call's cost is fixed. With low latency, a round trip is mostly that cost, so
//! requests wait for the previous reply and form a larger batch. With high latency, that wait would
//! be wasted, so they are sent after a fraction of a round trip.

use std::time::{Duration, Instant};

/// A server has low latency if its minimum round trip is below this.
const LOW_LATENCY_THRESHOLD: Duration = Duration::from_micros(300);
/// The maximum delay of a request to a low-latency server, in case the latency has risen.
const MAX_LOW_LATENCY_DELAY: Duration = Duration::from_millis(1);
const MAX_HIGH_LATENCY_DELAY: Duration = Duration::from_micros(250);
const BATCHES_IN_FLIGHT: u32 = 8;
/// The minimum round trip is taken over the last one or two windows of this length.
const SAMPLE_WINDOW: Duration = Duration::from_secs(5);

pub(super) struct Pacer {
    /// The minimum round trip in the previous window, and in the current one.
    min_round_trips: [Duration; 2],
    window_ends_at: Instant,
    last_sent_at: Instant,
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            min_round_trips: [Duration::MAX; 2],
            window_ends_at: now + SAMPLE_WINDOW,
            last_sent_at: now,
        }
    }

    pub(super) fn record_send(&mut self, now: Instant) {
        self.last_sent_at = now;
    }

    pub(super) fn record_round_trip(&mut self, round_trip: Duration, now: Instant) {
        if now >= self.window_ends_at {
            self.min_round_trips = [self.min_round_trips[1], round_trip];
            self.window_ends_at = now + SAMPLE_WINDOW;
        }
        self.min_round_trips[1] = self.min_round_trips[1].min(round_trip);
    }

    pub(super) fn has_low_latency(&self) -> bool {
        self.min_round_trips
            .iter()
            .any(|&time| time < LOW_LATENCY_THRESHOLD)
    }

    pub(super) fn get_next_send_time(&self) -> Instant {
        let high_latency_delay = (self.min_round_trips[0].min(self.min_round_trips[1])
            / BATCHES_IN_FLIGHT)
            .min(MAX_HIGH_LATENCY_DELAY);
        self.last_sent_at
            + if self.has_low_latency() {
                MAX_LOW_LATENCY_DELAY
            } else {
                high_latency_delay
            }
    }
}
