// Package promlimit adds a registry's metrics to those of Prometheus's client_golang.
package promlimit

import (
	"math"

	"github.com/prometheus/client_golang/prometheus"

	"limitry"
)

// Collector returns a collector that takes a snapshot of registry at each scrape. To register the
// collectors of two registries together, distinguish them with [prometheus.WrapRegistererWith].
func Collector(registry *limitry.Registry) prometheus.Collector { return collector{registry} }

type collector struct{ registry *limitry.Registry }

// Describe sends nothing, because a reload can add metrics and labels.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, metric := range c.registry.Snapshot() {
		for _, sample := range metric.Samples {
			desc := prometheus.NewDesc(metric.Name, metric.Help, nil, sample.Labels)
			converted, err := convertSample(desc, metric.Kind, sample)
			if err != nil {
				converted = prometheus.NewInvalidMetric(desc, err)
			}
			out <- converted
		}
	}
}

func convertSample(
	desc *prometheus.Desc, kind limitry.MetricKind, sample limitry.Sample,
) (prometheus.Metric, error) {
	switch kind {
	case limitry.Counter:
		return prometheus.NewConstMetric(desc, prometheus.CounterValue, sample.Value)
	case limitry.Histogram:
		count := sample.Buckets[math.Inf(1)]
		delete(sample.Buckets, math.Inf(1))
		return prometheus.NewConstHistogram(desc, count, sample.Value, sample.Buckets)
	}
	return prometheus.NewConstMetric(desc, prometheus.GaugeValue, sample.Value)
}
