//! Runs contenders under criterion, interleaved, and keeps their times for the report.
//!
//! On a virtual machine, the cost of moving a cache line between two cores changes severalfold
//! within seconds. So the contenders alternate in short measurements over several rounds, and are
//! compared round by round.

use std::collections::HashMap;
use std::time::Duration;

use criterion::{Criterion, SamplingMode};

use crate::contender::Contender;

pub const THREAD_COUNTS: [usize; 2] = [1, 2];
const ROUND_COUNT: usize = 5;
const SAMPLE_COUNT: usize = 10;
const MEASUREMENT_TIME: Duration = Duration::from_millis(150);
/// With more threads than cores, a sample must be long enough for the scheduler to interrupt them.
const OVERSUBSCRIBED_MEASUREMENT_TIME: Duration = Duration::from_secs(1);

/// Returns the filter from the command line: parts separated by `|`, of which a load's name must
/// contain one.
pub fn get_filter() -> String {
    std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'))
        .unwrap_or_default()
}

/// Returns whether the [`get_filter`] selects the load called `name`.
pub fn is_selected(name: &str) -> bool {
    get_filter().split('|').any(|part| name.contains(part))
}

pub struct Timer {
    criterion: Criterion,
    round_count: usize,
    /// The median time of each round, by load, contender and thread count.
    times_ns: HashMap<(String, &'static str, usize), Vec<f64>>,
}

impl Default for Timer {
    fn default() -> Self {
        let criterion = Criterion::default()
            .sample_size(SAMPLE_COUNT)
            .nresamples(1001);
        Self {
            criterion,
            round_count: ROUND_COUNT,
            times_ns: HashMap::new(),
        }
    }
}

impl Timer {
    /// Sets the number of rounds in which each contender is timed.
    pub fn with_round_count(self, round_count: usize) -> Self {
        Self {
            round_count,
            ..self
        }
    }

    /// Times `contenders` on `load`, with each of `THREAD_COUNTS`.
    pub fn measure(&mut self, load: &str, contenders: &mut [Contender<'_>]) {
        self.measure_with_threads(&THREAD_COUNTS, load, contenders);
    }

    /// Times `contenders` on `load`, with each of `thread_counts`. Panics if a contender admits an
    /// unexpected fraction of its calls.
    pub fn measure_with_threads(
        &mut self,
        thread_counts: &[usize],
        load: &str,
        contenders: &mut [Contender<'_>],
    ) {
        for contender in &mut *contenders {
            contender.warm_up();
        }
        let mut group = self.criterion.benchmark_group(load);
        group.sampling_mode(SamplingMode::Flat);
        for (round, &thread_count) in (1..=self.round_count).flat_map(|round| {
            thread_counts
                .iter()
                .map(move |thread_count| (round, thread_count))
        }) {
            let measurement_time = if thread_count > 2 {
                OVERSUBSCRIBED_MEASUREMENT_TIME
            } else {
                MEASUREMENT_TIME
            };
            group
                .warm_up_time(measurement_time / 3)
                .measurement_time(measurement_time);
            for contender in &mut *contenders {
                let mut samples = Vec::new();
                group.bench_function(
                    format!("{}/{thread_count} threads/round {round}", contender.name),
                    |bencher| {
                        bencher.iter_custom(|call_count| {
                            let (elapsed, time_per_decision_ns) =
                                contender.measure_time(thread_count, call_count as usize);
                            samples.push(time_per_decision_ns);
                            elapsed
                        });
                    },
                );
                // The samples before the last `SAMPLE_COUNT` are criterion's warm-up.
                let time = compute_median(samples.split_off(samples.len() - SAMPLE_COUNT));
                self.times_ns
                    .entry((load.to_owned(), contender.name, thread_count))
                    .or_default()
                    .push(time);
            }
        }
        for contender in contenders {
            contender.assert_admitted_fraction();
        }
    }

    /// Returns the wall time per call in each round, if `contender` was timed on `load` with
    /// `thread_count` threads.
    pub fn get_round_times_ns(
        &self,
        load: &str,
        contender: &'static str,
        thread_count: usize,
    ) -> Option<&[f64]> {
        self.times_ns
            .get(&(load.to_owned(), contender, thread_count))
            .map(Vec::as_slice)
    }

    /// Returns the median of [`get_round_times_ns`](Self::get_round_times_ns).
    pub fn get_time_ns(
        &self,
        load: &str,
        contender: &'static str,
        thread_count: usize,
    ) -> Option<f64> {
        self.get_round_times_ns(load, contender, thread_count)
            .map(|rounds| compute_median(rounds.to_vec()))
    }

    /// Returns the median, over the rounds, of the time of `slow` minus the time of `fast`.
    pub fn get_difference_ns(
        &self,
        load: &str,
        slow: &'static str,
        fast: &'static str,
        thread_count: usize,
    ) -> Option<f64> {
        self.compare_by_round(load, [slow, fast], thread_count, |slow, fast| slow - fast)
    }

    /// Returns the median, over the rounds, of the time of `slow` divided by the time of `fast`.
    pub fn get_ratio(
        &self,
        load: &str,
        slow: &'static str,
        fast: &'static str,
        thread_count: usize,
    ) -> Option<f64> {
        self.compare_by_round(load, [slow, fast], thread_count, |slow, fast| slow / fast)
    }

    fn compare_by_round(
        &self,
        load: &str,
        [a, b]: [&'static str; 2],
        thread_count: usize,
        combine: fn(f64, f64) -> f64,
    ) -> Option<f64> {
        let rounds = self
            .get_round_times_ns(load, a, thread_count)?
            .iter()
            .zip(self.get_round_times_ns(load, b, thread_count)?);
        Some(compute_median(
            rounds.map(|(&a, &b)| combine(a, b)).collect(),
        ))
    }
}

pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
