package native

// #include "bridge.h"
import "C"

import (
	"runtime"
	"unsafe"
)

// The kinds of metric.
const (
	Counter   = C.LIMITRY_METRIC_KIND_COUNTER
	Gauge     = C.LIMITRY_METRIC_KIND_GAUGE
	Histogram = C.LIMITRY_METRIC_KIND_HISTOGRAM
)

// Metrics returns the metrics in Prometheus's text format, or "" if the registry is closed.
func (r *Registry) Metrics() string {
	defer runtime.KeepAlive(r)
	var raw *C.char
	C.limitry_registry_metrics(r.raw(), &raw)
	defer C.limitry_text_free(raw)
	return C.GoString(raw)
}

// Admin returns the HTTP status and JSON body for query, which is truncated at its first NUL byte.
func (r *Registry) Admin(query string) (int, string) {
	defer runtime.KeepAlive(r)
	text := C.CString(query)
	defer C.free(unsafe.Pointer(text))
	var status C.uint16_t
	var raw *C.char
	C.limitry_registry_admin(r.raw(), text, &status, &raw)
	if raw == nil {
		return 503, `{"error":"the registry is closed"}` + "\n"
	}
	defer C.limitry_text_free(raw)
	return int(status), C.GoString(raw)
}

// Snapshot calls visitMetric for each metric, and then visitSample for each of that metric's
// samples.
func (r *Registry) Snapshot(
	visitMetric func(name, help string, kind uint32),
	visitSample func(map[string]string, float64, map[float64]uint64),
) {
	defer runtime.KeepAlive(r)
	var raw *C.limitry_metrics
	C.limitry_registry_snapshot(r.raw(), &raw)
	if raw == nil {
		return
	}
	defer C.limitry_metrics_free(raw)
	for _, family := range unsafe.Slice(raw.metrics, raw.count) {
		visitMetric(C.GoString(family.name), C.GoString(family.help), uint32(family.kind))
		for _, sample := range unsafe.Slice(family.samples, family.sample_count) {
			labels, buckets := map[string]string{}, map[float64]uint64{}
			for _, label := range unsafe.Slice(sample.labels, sample.label_count) {
				labels[C.GoString(label.name)] = C.GoString(label.value)
			}
			for _, bucket := range unsafe.Slice(sample.buckets, sample.bucket_count) {
				buckets[float64(bucket.bound)] = uint64(bucket.count)
			}
			visitSample(labels, float64(sample.value), buckets)
		}
	}
}
