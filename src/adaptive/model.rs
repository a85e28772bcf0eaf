//! A server's latency as a function of its concurrency, fitted to measurements.
//!
//! Up to the server's *knee*, its latency is a constant *baseline*. Beyond the knee its throughput is
//! constant, so the latency grows in proportion to the concurrency. In logarithms that is a
//! horizontal line, followed by one with a slope of 1. If the server thrashes, its throughput falls
//! and the slope is steeper.

/// The slopes beyond the knee that a fit chooses from.
const SLOPES: [f64; 2] = [1.0, 1.4];
/// A fit accepts this much more squared error for each unit by which it raises `log_knee`. Where
/// the measurements leave the knee open, a limit that is too high only adds some latency, and one
/// that is too low loses goodput.
const HIGHER_KNEE_BONUS: f64 = 4.0;
/// A fit tries this many steps over the whole range, and again around the best of those.
const STEP_COUNT: u32 = 20;

/// One measurement. Its concurrency and its latency in nanoseconds are natural logarithms.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub(super) log_concurrency: f64,
    pub(super) log_latency: f64,
    /// The inverse of the measurement's variance, which is lowered as it ages.
    pub(super) weight: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Model {
    pub(super) log_knee: f64,
    pub(super) log_baseline: f64,
    slope: f64,
}

impl Model {
    /// Returns the model that is closest to `samples`, of which there is at least one. Its knee is
    /// within their range of concurrency.
    pub(super) fn fit(samples: &[Sample]) -> Self {
        let (lowest, highest) = get_concurrency_range(samples);
        let coarse_knee = Self::fit_between(samples, lowest, highest).log_knee;
        let step = (highest - lowest) / f64::from(STEP_COUNT);
        Self::fit_between(
            samples,
            lowest.max(coarse_knee - step),
            highest.min(coarse_knee + step),
        )
    }

    /// Returns the best model whose `log_knee` is one of the steps from `start` to `end`.
    fn fit_between(samples: &[Sample], start: f64, end: f64) -> Self {
        let knees = (0..=STEP_COUNT)
            .map(|step| start + (end - start) * f64::from(step) / f64::from(STEP_COUNT));
        let (best_model, _) = knees
            .flat_map(|log_knee| SLOPES.map(|slope| Self::fit_baseline(samples, log_knee, slope)))
            .map(|model| (model, model.get_loss(samples)))
            .min_by(|(_, first), (_, second)| first.total_cmp(second))
            .expect("the range has a step");
        best_model
    }

    /// Returns the model with `log_knee` and `slope` that is closest to `samples`.
    fn fit_baseline(samples: &[Sample], log_knee: f64, slope: f64) -> Self {
        let mut model = Self {
            log_knee,
            log_baseline: 0.0,
            slope,
        };
        model.log_baseline = sum_weighted(samples, |sample| model.get_residual(sample))
            / sum_weighted(samples, |_| 1.0);
        model
    }

    fn get_loss(self, samples: &[Sample]) -> f64 {
        self.get_squared_error(samples) - HIGHER_KNEE_BONUS * self.log_knee
    }

    fn get_squared_error(self, samples: &[Sample]) -> f64 {
        sum_weighted(samples, |sample| self.get_residual(sample).powi(2))
    }

    /// Returns how much better this model fits `samples` than one whose knee is below them all, as a
    /// difference of squared standard errors.
    pub(super) fn get_flat_evidence(self, samples: &[Sample]) -> f64 {
        let (lowest, _) = get_concurrency_range(samples);
        let sloped_error = SLOPES
            .map(|slope| Self::fit_baseline(samples, lowest, slope).get_squared_error(samples))
            .into_iter()
            .fold(f64::INFINITY, f64::min);
        sloped_error - self.get_squared_error(samples)
    }

    /// Returns the logarithm of the latency of `sample` over the latency that this model predicts.
    pub(super) fn get_residual(self, sample: &Sample) -> f64 {
        let log_inflation = self.slope * f64::max(0.0, sample.log_concurrency - self.log_knee);
        sample.log_latency - self.log_baseline - log_inflation
    }
}

fn sum_weighted(samples: &[Sample], get_term: impl Fn(&Sample) -> f64) -> f64 {
    samples
        .iter()
        .map(|sample| sample.weight * get_term(sample))
        .sum()
}

/// Returns the lowest and the highest `log_concurrency` of `samples`.
pub(super) fn get_concurrency_range(samples: &[Sample]) -> (f64, f64) {
    let concurrencies = samples.iter().map(|sample| sample.log_concurrency);
    (
        concurrencies.clone().fold(f64::INFINITY, f64::min),
        concurrencies.fold(f64::NEG_INFINITY, f64::max),
    )
}
