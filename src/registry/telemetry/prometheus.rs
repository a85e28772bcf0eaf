//! Encodes a [`Metric`] in Prometheus's text format, version 0.0.4.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;

use super::metric::{Metric, MetricKind, Sample};

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut registry = prometheus_client::registry::Registry::default();
        registry.register_collector(Box::new(MetricCollector(self.clone())));
        prometheus_text::encode(f, &registry)
    }
}

/// A private wrapper, which keeps `prometheus_client` out of the public interface.
#[derive(Debug)]
struct MetricCollector(Metric);

impl Collector for MetricCollector {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let Metric {
            name,
            help,
            kind,
            samples,
        } = &self.0;
        let (name, metric_type) = match kind {
            // The encoder appends `_total` to a counter's name.
            MetricKind::Counter => (
                name.strip_suffix("_total").unwrap_or(name),
                MetricType::Counter,
            ),
            MetricKind::Gauge => (*name, MetricType::Gauge),
            MetricKind::Histogram => (*name, MetricType::Histogram),
        };
        let mut family_encoder = encoder.encode_descriptor(name, help, None, metric_type)?;
        for sample in samples {
            encode_sample(sample, *kind, family_encoder.encode_family(&sample.labels)?)?;
        }
        Ok(())
    }
}

fn encode_sample(sample: &Sample, kind: MetricKind, mut encoder: MetricEncoder<'_>) -> fmt::Result {
    // An integral value is encoded as an integer, so that it is written as `1`, not `1.0`.
    let integer = sample.value as i64;
    let is_integral = integer as f64 == sample.value;
    match kind {
        MetricKind::Counter => {
            encoder.encode_counter::<NoLabelSet, u64, u64>(&(sample.value as u64), None)
        }
        MetricKind::Gauge if is_integral => encoder.encode_gauge(&integer),
        MetricKind::Gauge => encoder.encode_gauge(&sample.value),
        MetricKind::Histogram => {
            // The counts in `sample` are cumulative, and the encoder takes those of each bucket.
            let mut buckets = Vec::with_capacity(sample.buckets.len());
            let mut total_count = 0;
            for &(upper_bound, cumulative_count) in &sample.buckets {
                buckets.push((upper_bound, cumulative_count.saturating_sub(total_count)));
                total_count = cumulative_count;
            }
            encoder.encode_histogram::<NoLabelSet>(sample.value, total_count, &buckets, None)
        }
    }
}
