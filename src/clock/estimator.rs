//! Estimates the OS clock from the CPU's counter, for up to a millisecond after reading both.
//!
//! Each thread has its own [`Estimator`], so readings share no state. The counter's rate is
//! measured as the thread runs, and is used only while two consecutive measurements agree. A
//! counter that jumps in either direction leaves the estimator's span, and the next reading comes
//! from the OS. So a faulty counter causes an error of less than one span, and the error never
//! accumulates.

use std::cell::Cell;

use crate::sync::{AtomicU64, Relaxed};

/// How long one reading of the OS clock is extrapolated, in nanoseconds.
const SPAN_NANOS: u64 = 1_000_000;
/// The minimum interval over which the rate is measured.
const MIN_MEASUREMENT_NANOS: u64 = 4 * SPAN_NANOS;
/// A reading of the OS clock that took more ticks than this was interrupted. About 400 ns.
const MAX_READ_TICKS: u64 = 1000;
/// Two rates agree if they are within 2^-12 of each other, and the rate in use is lowered by that
/// fraction. That exceeds the measurement error, so the estimate lags the OS clock, by under 0.5 µs
/// at the end of a span.
const TOLERANCE_SHIFT: u32 = 12;
/// Rates are fixed-point nanoseconds per tick, with this many fraction bits.
const RATE_FRACTION_BITS: u32 = 32;

/// The counter and the OS clock, read together.
#[derive(Clone, Copy)]
struct Anchor {
    ticks: u64,
    time: u64,
}

/// One thread's state for extrapolating the OS clock.
pub(super) struct Estimator {
    anchor: Cell<Anchor>,
    /// The number of ticks for which `anchor` is valid. If it is zero, every reading comes from the
    /// OS.
    span_ticks: Cell<u64>,
    rate: Cell<u64>,
    /// The ticks in [`SPAN_NANOS`] at `rate`, or zero unless the last two measurements agreed.
    validated_span_ticks: Cell<u64>,
    measurement_start: Cell<Option<Anchor>>,
    last_measured_rate: Cell<u64>,
}

impl Estimator {
    pub(super) const fn new() -> Self {
        Self {
            anchor: Cell::new(Anchor { ticks: 0, time: 0 }),
            span_ticks: Cell::new(0),
            rate: Cell::new(0),
            validated_span_ticks: Cell::new(0),
            measurement_start: Cell::new(None),
            last_measured_rate: Cell::new(0),
        }
    }

    /// Returns whether there is a valid anchor. Without one, reading the counter is useless.
    #[inline(always)]
    pub(super) fn has_anchor(&self) -> bool {
        self.span_ticks.get() != 0
    }

    /// Returns the estimated time at the counter value `ticks`, or `None` outside the anchor's
    /// span.
    #[inline(always)]
    pub(super) fn estimate(&self, ticks: u64) -> Option<u64> {
        let anchor = self.anchor.get();
        let elapsed = ticks.wrapping_sub(anchor.ticks);
        (elapsed < self.span_ticks.get())
            .then(|| anchor.time + ((elapsed * self.rate.get()) >> RATE_FRACTION_BITS))
    }

    /// Records the OS clock's `time`, which was read between the counter values `ticks_before` and
    /// `ticks`.
    ///
    /// `known_rate` is the last rate that any thread validated. A new thread starts from that rate,
    /// and then validates it against its own measurement, so relaxed ordering is enough.
    pub(super) fn record_reading(
        &self,
        ticks_before: u64,
        time: u64,
        ticks: u64,
        known_rate: &AtomicU64,
    ) {
        self.span_ticks.set(0);
        if ticks.wrapping_sub(ticks_before) > MAX_READ_TICKS {
            return;
        }
        let anchor = Anchor { ticks, time };
        match self.measurement_start.get() {
            None => {
                self.last_measured_rate.set(known_rate.load(Relaxed));
                self.update_rate(self.last_measured_rate.get());
                self.measurement_start.set(Some(anchor));
            }
            Some(start) if time.saturating_sub(start.time) >= MIN_MEASUREMENT_NANOS => {
                let elapsed = u128::from(time - start.time) << RATE_FRACTION_BITS;
                let rate = elapsed.checked_div(ticks.wrapping_sub(start.ticks).into());
                let rate = rate.and_then(|rate| u64::try_from(rate).ok()).unwrap_or(0);
                if self.update_rate(rate) {
                    known_rate.store(rate, Relaxed);
                }
                self.measurement_start.set(Some(anchor));
            }
            Some(_) => {}
        }
        self.anchor.set(anchor);
        self.span_ticks.set(self.validated_span_ticks.get());
    }

    /// Sets the rate from `measured_rate`, and enables estimates only if that agrees with the
    /// previous measurement. Returns whether it does.
    fn update_rate(&self, measured_rate: u64) -> bool {
        let tolerance = measured_rate >> TOLERANCE_SHIFT;
        let is_consistent = self
            .last_measured_rate
            .replace(measured_rate)
            .abs_diff(measured_rate)
            < tolerance;
        self.rate.set(measured_rate - tolerance);
        self.validated_span_ticks.set(if is_consistent {
            (SPAN_NANOS << RATE_FRACTION_BITS) / measured_rate
        } else {
            0
        });
        is_consistent
    }
}

#[cfg(test)]
mod tests {
    use super::{AtomicU64, Estimator, SPAN_NANOS};
    use crate::clock::MAX_LAG_NANOS;

    const START_NANOS: u64 = 1_700_000_000_000_000_000;
    const FAULT_AT_NANOS: u64 = 50_000_000;

    /// Reads a clock every 7 µs for 100 ms, on a counter given as a function of the time elapsed.
    /// Returns the maximum lead, the maximum lag, and the fraction of readings that came from the
    /// counter.
    fn simulate_readings(mut counter: impl FnMut(u64) -> u64) -> (u64, u64, f64) {
        let estimator = Estimator::new();
        let known_rate = AtomicU64::new(0);
        let mut lead = 0;
        let mut lag = 0;
        let mut estimate_count = 0;
        let mut reading_count = 0;
        for elapsed in (0..2 * FAULT_AT_NANOS).step_by(7001) {
            reading_count += 1;
            let ticks = counter(elapsed);
            let time = START_NANOS + elapsed;
            let Some(estimate) = estimator.estimate(ticks) else {
                estimator.record_reading(ticks, time, ticks + 40 + elapsed % 50, &known_rate);
                continue;
            };
            estimate_count += 1;
            lead = lead.max(estimate.saturating_sub(time));
            lag = lag.max(time.saturating_sub(estimate));
        }
        (
            lead,
            lag,
            f64::from(estimate_count) / f64::from(reading_count),
        )
    }

    fn get_healthy_ticks(elapsed: u64) -> u64 {
        900_000_000_000 + elapsed * 13 / 5
    }

    #[test]
    fn a_healthy_counter_is_used_and_never_leads() {
        let (lead, lag, estimated_fraction) = simulate_readings(get_healthy_ticks);
        assert!(
            lead == 0 && lag < MAX_LAG_NANOS / 2 && estimated_fraction > 0.85,
            "{lead} {lag} {estimated_fraction}"
        );
    }

    #[test]
    fn a_counter_that_jumps_or_resets_keeps_the_error_bound() {
        let jumps: [fn(u64) -> u64; 3] = [
            |ticks| ticks - 5_200_000_000,
            |ticks| ticks + 5_200_000_000,
            |ticks| ticks - get_healthy_ticks(FAULT_AT_NANOS),
        ];
        for jump in jumps {
            let (lead, lag, estimated_fraction) = simulate_readings(|elapsed| {
                if elapsed < FAULT_AT_NANOS {
                    get_healthy_ticks(elapsed)
                } else {
                    jump(get_healthy_ticks(elapsed))
                }
            });
            assert!(
                lead == 0 && lag < MAX_LAG_NANOS && estimated_fraction > 0.7,
                "{lead} {lag} {estimated_fraction}"
            );
        }
    }

    #[test]
    fn skew_between_cores_causes_less_than_a_span_of_error() {
        for skew in [1_000, 1_000_000, 5_200_000_000] {
            let mut rng = fastrand::Rng::with_seed(skew);
            let mut core = 0;
            let (lead, lag, _) = simulate_readings(|elapsed| {
                core ^= u64::from(rng.u8(..) == 0);
                get_healthy_ticks(elapsed) - core * skew
            });
            assert!(
                lead < SPAN_NANOS && lag < SPAN_NANOS,
                "{skew}: {lead} {lag}"
            );
        }
    }

    #[test]
    fn an_interrupted_reading_is_discarded_and_a_new_thread_uses_the_known_rate() {
        let estimator = Estimator::new();
        let known_rate = AtomicU64::new(0);
        for elapsed in (0..FAULT_AT_NANOS).step_by(SPAN_NANOS as usize) {
            estimator.record_reading(
                get_healthy_ticks(elapsed),
                START_NANOS + elapsed,
                get_healthy_ticks(elapsed),
                &known_rate,
            );
        }
        assert!(
            estimator
                .estimate(get_healthy_ticks(FAULT_AT_NANOS - 9000))
                .is_some()
        );
        estimator.record_reading(
            get_healthy_ticks(FAULT_AT_NANOS),
            START_NANOS + FAULT_AT_NANOS,
            get_healthy_ticks(FAULT_AT_NANOS + 9000),
            &known_rate,
        );
        assert_eq!(
            estimator.estimate(get_healthy_ticks(FAULT_AT_NANOS + 9001)),
            None
        );

        let new_thread = Estimator::new();
        new_thread.record_reading(
            get_healthy_ticks(FAULT_AT_NANOS),
            START_NANOS + FAULT_AT_NANOS,
            get_healthy_ticks(FAULT_AT_NANOS),
            &known_rate,
        );
        assert_eq!(
            new_thread.estimate(get_healthy_ticks(FAULT_AT_NANOS + 1000)),
            Some(START_NANOS + FAULT_AT_NANOS + 999)
        );
    }
}
