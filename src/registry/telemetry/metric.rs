//! A registry's metrics as values.

/// A metric family: the samples that share one name.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// The Prometheus name, such as `limitry_decisions_total`.
    pub name: &'static str,
    /// A one-sentence description.
    pub help: &'static str,
    /// How to interpret the samples.
    pub kind: MetricKind,
    /// One sample for each set of labels.
    pub samples: Vec<Sample>,
}

/// The type of a [`Metric`]'s values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    /// A total that only increases.
    Counter,
    /// A current value, which can increase or decrease.
    Gauge,
    /// The sum of some observations, which [`Sample::buckets`] counts.
    Histogram,
}

/// The value of a [`Metric`] for one set of labels.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// Label names and values. A value is a fixed string or the name of a limit, plan or guard, and
    /// never a key.
    pub labels: Vec<(&'static str, String)>,
    /// See [`MetricKind`].
    pub value: f64,
    /// For a histogram: ascending upper bounds, each with its cumulative count of observations. The
    /// last bound is infinity.
    pub buckets: Vec<(f64, u64)>,
}
