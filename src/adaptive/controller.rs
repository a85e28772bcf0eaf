//! Chooses the concurrency limit from windows of completed calls. It has no shared state and no
//! clock.
//!
//! The controller fits a [`Model`] to the recent windows, and keeps the limit a little above the
//! model's knee. A latency alone cannot tell an overloaded server from a slower one, so some windows
//! are *probes*, whose limit is a little lower or higher. The fit thus relies on no old measurement
//! that could drift.
//!
//! At the start, and when the windows stop agreeing with the model, the controller *searches*: it
//! takes large steps until it has measurements on both sides of the knee.

use std::ops::RangeInclusive;

use arrayvec::ArrayVec;

use super::model::{Model, Sample, get_concurrency_range};
use super::window::Window;

pub(crate) const INITIAL_LIMIT: u32 = 20;
const MAX_LIMIT: f64 = 1e6;

/// The usual limit, and those of the lower and the upper probe, as multiples of the knee.
const USUAL_RATIO: f64 = 1.03;
const LOWER_RATIO: f64 = 0.84;
const UPPER_RATIO: f64 = 1.27;
/// The range of the number of windows from one upper probe to the next. Within it, a probe is due
/// after this many calls, so that a rise in capacity is found soon even if windows are long.
const UPPER_PROBE_INTERVALS: RangeInclusive<u64> = 5..=12;
const UPPER_PROBE_CALLS: u64 = 700;
/// The number of windows from one lower probe to the next. Below the small limit, even one permit is
/// a large step, so lower probes are proportionally less frequent.
const LOWER_PROBE_INTERVAL: f64 = 15.0;
const SMALL_LIMIT: f64 = 4.0;

/// An upper probe is repeated at a higher limit if it was at least this far above the knee, in
/// logarithms, and this share of the expected rise in latency is missing.
const MIN_EXPECTED_RISE: f64 = 0.12;
const MISSING_RISE_SHARE: f64 = 0.6;

/// The factors by which a search changes the limit.
const GROWTH_FACTOR: f64 = 2.0;
const REDUCTION_FACTOR: f64 = 0.65;
/// A downward search ends at this much [evidence](Model::get_flat_evidence) of a flat latency, and
/// a lower probe that leaves less than the minimum is followed by a lower one.
const ENOUGH_EVIDENCE: f64 = 4.0;
const MIN_EVIDENCE: f64 = 1.5;
/// An upward search ends at a measurement this far above the knee, in logarithms, and starts again
/// when none is above it by the minimum.
const ENOUGH_UPPER_MARGIN: f64 = 0.25;
const MIN_UPPER_MARGIN: f64 = 0.05;

const MAX_SAMPLE_COUNT: usize = 48;
/// Each saturated window multiplies the weights of the earlier ones by this.
const DECAY_FACTOR: f64 = 0.95;
/// The first windows lack the slow calls, which have not ended yet. So the weights rise to their full
/// value over this many windows.
const WARM_UP_WINDOWS: f64 = 5.0;
/// The share by which a window changes a moving average.
const SMOOTHING_GAIN: f64 = 0.2;

/// A window is saturated if its mean concurrency is at least this share of the limit.
const SATURATED_SHARE: f64 = 0.8;
/// After this many unsaturated windows in a row, the saturated ones are out of date.
const MAX_IDLE_WINDOWS: u32 = 20;
/// This many windows are ignored when the load reaches the limit. They mix two loads, and if a pause
/// is the cause, they have the calls that it delayed.
const TRANSITION_WINDOWS: u32 = 2;
/// This multiple of an unsaturated window's concurrency is enough to drain a backlog.
const IDLE_HEADROOM: f64 = 1.7;
/// If failures have held the permits for this share of the time, a window has no usable latency.
/// The limit may be so high that every call times out.
const MAX_WASTED_SHARE: f64 = 0.9;

pub(super) const MIN_WINDOW_CALLS: u64 = 10;
const MAX_WINDOW_CALLS: f64 = 1000.0;
pub(super) const MIN_WINDOW_NANOS: u64 = 20_000_000;
/// A window has enough calls when its mean latency has this relative standard error.
const TARGET_ERROR: f64 = 0.08;
/// The relative error of the model itself, for a server that only roughly follows it.
const MODEL_ERROR: f64 = 0.05;
/// A window that is this many standard errors from the model is an outlier.
const OUTLIER_ERRORS: f64 = 2.7;
/// The steepest rise of latency with concurrency that is taken for thrashing, in logarithms.
const MAX_SLOPE: f64 = 2.0;
/// A residual above this is evident from a few calls.
const EVIDENT_RESIDUAL: f64 = 0.9;

/// How the limit of the current window was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Search,
    Usual,
    LowerProbe,
    UpperProbe,
}

#[derive(Debug)]
pub(super) struct Controller {
    limit: u32,
    /// A limit that was enough for the recent unsaturated windows. It is a floor for the limit, which
    /// decays while the load stays at the limit.
    idle_limit: f64,
    /// The measurements since the server last changed, oldest first.
    samples: ArrayVec<Sample, MAX_SAMPLE_COUNT>,
    model: Option<Model>,
    /// A moving average of the windows' `relative_variance`.
    relative_variance: f64,
    /// A moving average of the share of calls that succeed.
    success_share: f64,
    phase: Phase,
    /// Whether the samples have shown a flat latency since they were last cleared.
    has_found_baseline: bool,
    window_count: u64,
    /// The values of `window_count` when the last probes were chosen.
    upper_probe_index: u64,
    lower_probe_index: u64,
    was_outlier: bool,
    /// Whether a search has just started because the server got slower, so that its first step is down.
    is_slower: bool,
    /// The number of windows that must still be ignored.
    transition_window_count: u32,
    /// The number of unsaturated windows in a row.
    idle_window_count: u32,
    outage: Outage,
}

/// An outage is a run of saturated windows in which failures have taken nearly all the time. The
/// limit falls until calls succeed. That may be a coincidence, so the earlier limit is then tried.
#[derive(Clone, Copy, Debug)]
enum Outage {
    None,
    Lasting { earlier_limit: u32 },
    Ended { working_limit: u32 },
}

impl Controller {
    pub(super) fn new() -> Self {
        Self {
            limit: INITIAL_LIMIT,
            idle_limit: INITIAL_LIMIT.into(),
            samples: ArrayVec::new(),
            model: None,
            relative_variance: 1.0,
            success_share: 1.0,
            phase: Phase::Search,
            has_found_baseline: false,
            upper_probe_index: 0,
            lower_probe_index: 0,
            window_count: 0,
            was_outlier: false,
            is_slower: false,
            transition_window_count: 0,
            idle_window_count: 0,
            outage: Outage::None,
        }
    }

    pub(super) fn get_limit(&self) -> u32 {
        self.limit
    }

    /// Returns the latency below the knee, or `None` before the first window.
    pub(super) fn get_baseline_nanos(&self) -> Option<f64> {
        // The model's latency is for each success.
        Some(self.model?.log_baseline.exp() * self.success_share)
    }

    /// Returns whether `window` is long enough for its latency to be compared with others. The
    /// larger a difference is expected to be, the fewer calls show it.
    pub(super) fn is_complete(&self, window: &Window) -> bool {
        let sample = self.to_sample(window);
        let is_evident = matches!(self.outage, Outage::Lasting { .. })
            || (self.model)
                .is_none_or(|model| model.get_residual(&sample).abs() > EVIDENT_RESIDUAL);
        let (error_factor, min_call_count, min_duration_nanos) = if is_evident && !self.was_outlier
        {
            (3.0, MIN_WINDOW_CALLS, MIN_WINDOW_NANOS)
        } else if is_evident || self.phase == Phase::Search {
            (1.4, 3 * MIN_WINDOW_CALLS, MIN_WINDOW_NANOS)
        } else {
            (1.0, 4 * MIN_WINDOW_CALLS, 3 * MIN_WINDOW_NANOS)
        };
        let needed_count = self.relative_variance / (error_factor * TARGET_ERROR).powi(2);
        window.call_count as f64 >= needed_count.clamp(min_call_count as f64, MAX_WINDOW_CALLS)
            && window.duration_nanos >= min_duration_nanos
            && window.duration_nanos as f64 >= 2.0 * window.get_mean_latency_nanos()
    }

    /// Returns whether the load has been below the limit for more than one window.
    pub(super) fn is_idle(&self) -> bool {
        self.idle_window_count > 1
    }

    /// Returns whether the last window was ignored, since it may have had a pause.
    pub(super) fn has_ignored_window(&self) -> bool {
        self.was_outlier || self.transition_window_count > 0
    }

    /// Returns whether the load has reached the limit for most of `window`.
    fn is_saturated(&self, window: &Window) -> bool {
        2 * window.contended_count >= window.call_count
            || window.get_concurrency(self.limit) >= SATURATED_SHARE * f64::from(self.limit)
    }

    /// Sets the limit for the window that follows `window`.
    pub(super) fn update(&mut self, window: &Window) {
        let is_saturated = self.is_saturated(window);
        if window.get_wasted_share() >= MAX_WASTED_SHARE {
            if is_saturated {
                self.update_failing();
            }
        } else if let Outage::Lasting { earlier_limit } = self.outage {
            let working_limit = std::mem::replace(&mut self.limit, earlier_limit);
            self.outage = Outage::Ended { working_limit };
        } else {
            self.outage = Outage::None;
            if is_saturated {
                self.update_saturated(window);
            } else {
                self.update_idle(window);
            }
        }
        self.window_count += 1;
    }

    fn update_failing(&mut self) {
        self.start_search();
        self.idle_limit = 1.0;
        let reduced_limit = get_reduced_limit(self.limit.into());
        let (outage, limit) = match self.outage {
            Outage::None => {
                let earlier_limit = self.limit;
                (Outage::Lasting { earlier_limit }, reduced_limit)
            }
            Outage::Lasting { .. } => (self.outage, reduced_limit),
            Outage::Ended { working_limit } => {
                self.is_slower = true;
                (Outage::None, working_limit.into())
            }
        };
        self.outage = outage;
        self.set_limit(limit);
    }

    fn update_saturated(&mut self, window: &Window) {
        if self.is_idle() {
            self.transition_window_count = TRANSITION_WINDOWS;
        }
        self.idle_window_count = 0;
        if self.transition_window_count > 0 {
            self.transition_window_count -= 1;
            return;
        }
        let sample = self.to_sample(window);
        let residual = self.get_residual(&sample);
        let expected_rise = match (self.phase, self.model) {
            (Phase::UpperProbe, Some(model)) => sample.log_concurrency - model.log_knee,
            _ => 0.0,
        };
        let raised_limit = (f64::from(self.limit) * UPPER_RATIO).ceil();
        if residual.abs() > OUTLIER_ERRORS * self.get_error(window) {
            let is_slower = residual > 0.0;
            // One outlier may be a pause, and two are a change of the server.
            if !self.was_outlier {
                self.was_outlier = true;
                if !is_slower {
                    // If the knee has risen, a higher limit shows that more clearly.
                    self.set_limit(raised_limit);
                }
                return;
            }
            self.start_search();
            self.is_slower = is_slower;
        }
        self.was_outlier = false;
        self.add_sample(window, sample);

        let mut limit = if std::mem::take(&mut self.is_slower) && self.limit > 1 {
            get_reduced_limit(self.limit.into())
        } else {
            self.choose_search_limit()
                .unwrap_or_else(|| self.choose_steady_limit(window))
        };
        // An upper probe that has hardly raised the latency is followed by a higher one.
        if expected_rise > MIN_EXPECTED_RISE && residual < -MISSING_RISE_SHARE * expected_rise {
            self.phase = Phase::UpperProbe;
            limit = limit.max(raised_limit);
        }
        self.idle_limit *= 1.0 - SMOOTHING_GAIN;
        self.set_limit(limit.max(self.idle_limit));
    }

    /// Unsaturated windows are all at about one concurrency, so they are averaged into one sample.
    /// A later search starts from it.
    fn update_idle(&mut self, window: &Window) {
        self.was_outlier = false;
        self.idle_window_count = self.idle_window_count.saturating_add(1);
        if window.rejected_count > 0 {
            // With no queue, the limit must also cover the peaks of a load that is below it.
            self.set_limit((f64::from(self.limit) * UPPER_RATIO).ceil());
        }
        let needed_limit = IDLE_HEADROOM * window.get_concurrency(self.limit);
        self.idle_limit = needed_limit
            .max(smooth(self.idle_limit, needed_limit))
            .min(self.limit.into());
        let max_idle_count = if self.has_found_baseline {
            MAX_IDLE_WINDOWS
        } else {
            2
        };
        if self.samples.len() > 1 && self.idle_window_count <= max_idle_count {
            return self.update_averages(window);
        }
        let mut sample = self.to_sample(window);
        if let [earlier] = self.samples[..] {
            // The gain is higher after the first window, whose weight is low.
            let gain = (sample.weight / (sample.weight + 4.0 * earlier.weight)).max(SMOOTHING_GAIN);
            let blend = |old: f64, new: f64| old + gain * (new - old);
            sample.log_concurrency = blend(earlier.log_concurrency, sample.log_concurrency);
            sample.log_latency = blend(earlier.log_latency, sample.log_latency);
        }
        self.start_search();
        self.add_sample(window, sample);
    }

    fn start_search(&mut self) {
        self.samples.clear();
        self.has_found_baseline = false;
        self.is_slower = false;
        self.phase = Phase::Search;
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = limit.clamp(1.0, MAX_LIMIT) as u32;
    }

    /// Returns the logarithm of the latency of `sample` over the expected one. During a search, any
    /// latency is expected that the step from the last sample could explain.
    fn get_residual(&self, sample: &Sample) -> f64 {
        match (self.phase, self.model, self.samples.last()) {
            (Phase::Search, _, Some(last)) => {
                let step = f64::max(0.0, sample.log_concurrency - last.log_concurrency);
                let last_error = last.weight.powf(-0.5);
                let max_rise = MAX_SLOPE * step + last_error;
                f64::max(0.0, sample.log_latency - last.log_latency - max_rise)
            }
            (Phase::Search, ..) | (_, None, _) => 0.0,
            (_, Some(model), _) => model.get_residual(sample),
        }
    }

    /// Returns the standard error of the logarithm of the latency of `window`.
    fn get_error(&self, window: &Window) -> f64 {
        (self.relative_variance / window.call_count as f64 + MODEL_ERROR.powi(2)).sqrt()
    }

    /// A sample's latency is the time that permits were held for each success, so the knee is where
    /// the goodput stops rising.
    fn to_sample(&self, window: &Window) -> Sample {
        let warm_up_share = ((self.window_count + 1) as f64 / WARM_UP_WINDOWS).min(1.0);
        Sample {
            log_concurrency: window.get_concurrency(self.limit).max(1.0).ln(),
            log_latency: (window.latency_nanos as f64 / window.get_success_count())
                .max(1.0)
                .ln(),
            weight: warm_up_share / self.get_error(window).powi(2),
        }
    }

    fn update_averages(&mut self, window: &Window) {
        let variance =
            window.relative_variance + window.failure_count as f64 / window.get_success_count();
        self.relative_variance = smooth(self.relative_variance, variance);
        let success_share = window.get_success_count() / window.call_count as f64;
        self.success_share = smooth(self.success_share, success_share);
    }

    fn add_sample(&mut self, window: &Window, sample: Sample) {
        self.update_averages(window);
        if self.samples.is_full() {
            self.samples.remove(0);
        }
        for earlier in &mut self.samples {
            earlier.weight *= DECAY_FACTOR;
        }
        self.samples.push(sample);
        self.model = Some(Model::fit(&self.samples));
    }

    /// Returns the next limit of a search, or `None` if there are measurements on both sides of the
    /// knee.
    fn choose_search_limit(&mut self) -> Option<f64> {
        let model = self.model?;
        let (lowest, highest) = get_concurrency_range(&self.samples);
        let evidence = model.get_flat_evidence(&self.samples);
        self.has_found_baseline |= evidence >= ENOUGH_EVIDENCE;
        let needed_margin = match self.phase {
            Phase::Search => ENOUGH_UPPER_MARGIN,
            _ => MIN_UPPER_MARGIN,
        };
        let lowest_limit = lowest.exp().round();
        let limit = if model.log_knee > highest - needed_margin {
            (highest.exp().max(self.limit.into()) * GROWTH_FACTOR).round()
        } else if !self.has_found_baseline && lowest_limit > 1.0 {
            get_reduced_limit(lowest_limit)
        } else if self.phase == Phase::LowerProbe && evidence < MIN_EVIDENCE && self.limit > 1 {
            return Some((f64::from(self.limit) * LOWER_RATIO).floor());
        } else {
            return None;
        };
        self.phase = Phase::Search;
        Some(limit)
    }

    /// Returns the usual limit, or that of a probe.
    fn choose_steady_limit(&mut self, window: &Window) -> f64 {
        let knee = self.model.expect("a sample has been added").log_knee.exp();
        let usual_limit = (knee * USUAL_RATIO).round().max(1.0);
        let upper_interval = (UPPER_PROBE_CALLS / window.call_count)
            .clamp(*UPPER_PROBE_INTERVALS.start(), *UPPER_PROBE_INTERVALS.end());
        let lower_interval = LOWER_PROBE_INTERVAL * f64::max(1.0, SMALL_LIMIT / usual_limit);
        let was_usual = self.phase == Phase::Usual;
        if was_usual && self.window_count - self.upper_probe_index >= upper_interval {
            self.phase = Phase::UpperProbe;
            self.upper_probe_index = self.window_count;
            (knee * UPPER_RATIO).ceil().max(usual_limit + 1.0)
        } else if was_usual
            && usual_limit > 1.0
            && (self.window_count - self.lower_probe_index) as f64 >= lower_interval
        {
            self.phase = Phase::LowerProbe;
            self.lower_probe_index = self.window_count;
            (knee * LOWER_RATIO).round().min(usual_limit - 1.0)
        } else {
            self.phase = Phase::Usual;
            usual_limit
        }
    }
}

fn get_reduced_limit(limit: f64) -> f64 {
    (limit * REDUCTION_FACTOR).round().min(limit - 1.0)
}

/// Returns the moving average `average` after it has included `value`.
fn smooth(average: f64, value: f64) -> f64 {
    average + SMOOTHING_GAIN * (value - average)
}
