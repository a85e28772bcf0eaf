package limitry

import (
	"strings"

	"limitry/internal/native"
)

// A Metric is the samples that share one name.
type Metric struct {
	// Name is the Prometheus name, such as "limitry_decisions_total".
	Name, Help string
	Kind       MetricKind
	Samples    []Sample
}

// A MetricKind is the type of a [Metric].
type MetricKind uint32

const (
	// Counter is a total that only grows.
	Counter MetricKind = native.Counter
	// Gauge is a current value, which can rise and fall.
	Gauge MetricKind = native.Gauge
	// Histogram is the sum of some observations, which the buckets count.
	Histogram MetricKind = native.Histogram
)

// A Sample is one value of a [Metric]. A label's value is never a key.
type Sample struct {
	Labels map[string]string
	Value  float64
	// Buckets has, for a histogram, how many observations were within each bound. The highest is
	// infinity.
	Buckets map[float64]uint64
}

// Metrics returns the metrics of every limit, guard and reload, in Prometheus's text format.
func (r *Registry) Metrics() string { return r.nativeHandle().Metrics() }

// Admin returns an HTTP status and a JSON body for an operator's query. For an empty query, the
// body has each limit's rules and its most refused keys. For one such as "limit=api&key=alice", it
// has that key's state. Keys can be secrets, so let only operators read the response. Package
// httplimit has a handler for it.
func (r *Registry) Admin(query string) (status int, json string) {
	return r.nativeHandle().Admin(strings.ReplaceAll(query, "\x00", "%00"))
}

// Snapshot returns the data of [Registry.Metrics] as values, for export through a metrics library.
// A closed registry has none.
func (r *Registry) Snapshot() (metrics []Metric) {
	r.nativeHandle().Snapshot(func(name, help string, kind uint32) {
		metrics = append(metrics, Metric{Name: name, Help: help, Kind: MetricKind(kind)})
	}, func(labels map[string]string, value float64, buckets map[float64]uint64) {
		last := &metrics[len(metrics)-1]
		last.Samples = append(last.Samples, Sample{labels, value, buckets})
	})
	return metrics
}
