//! A registry's metrics, as text and as structs.

use std::any::Any;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use limitry::{Metric, MetricKind, Sample};

use crate::registry::limitry_registry;
use crate::status::{Status, destroy_handle, limitry_status, write_result};

/// The Prometheus type of a metric.
#[repr(u32)]
pub enum limitry_metric_kind {
    /// A monotonically increasing total.
    Counter = 0,
    /// A current value, which can rise or fall.
    Gauge = 1,
    /// A distribution: `value` is the sum of the observations, and `buckets` counts them.
    Histogram = 2,
}

/// A label of a sample. `value` is a fixed string, or a name from the rules file or the program,
/// and never a key.
#[repr(C)]
pub struct limitry_label {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// A histogram bucket: `count` observations were less than or equal to `bound`.
#[repr(C)]
pub struct limitry_bucket {
    pub bound: f64,
    pub count: u64,
}

/// The value of a metric for one set of labels.
#[repr(C)]
pub struct limitry_sample {
    pub labels: *const limitry_label,
    pub label_count: usize,
    pub value: f64,
    /// The buckets of a histogram, in ascending order of `bound`. The last bound is infinity.
    pub buckets: *const limitry_bucket,
    pub bucket_count: usize,
}

/// A metric family: all the samples that have one name.
#[repr(C)]
pub struct limitry_metric {
    pub name: *const c_char,
    pub help: *const c_char,
    pub kind: limitry_metric_kind,
    pub samples: *const limitry_sample,
    pub sample_count: usize,
}

/// The owner of the arrays and strings in a `limitry_metrics`.
#[derive(Default)]
pub struct limitry_snapshot_memory(Vec<Box<dyn Any>>);

/// A snapshot of every metric. Its strings are NUL-terminated UTF-8, and an empty array is NULL.
#[repr(C)]
pub struct limitry_metrics {
    pub metrics: *const limitry_metric,
    pub count: usize,
    /// Private to the library.
    pub memory: Box<limitry_snapshot_memory>,
}

impl limitry_snapshot_memory {
    /// Takes ownership of `items`, and returns their address, or NULL if there are none.
    fn store_array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        let start = if items.is_empty() {
            std::ptr::null()
        } else {
            items.as_ptr()
        };
        self.0.push(Box::new(items));
        start
    }

    fn store_string(&mut self, text: &str) -> *const c_char {
        self.store_array([text.as_bytes(), &[0]].concat()).cast()
    }

    fn convert_sample(
        &mut self,
        Sample {
            labels,
            value,
            buckets,
            ..
        }: &Sample,
    ) -> limitry_sample {
        let convert_label = |(name, value): &(&str, String)| limitry_label {
            name: self.store_string(name),
            value: self.store_string(value),
        };
        let converted_labels = labels.iter().map(convert_label).collect();
        let converted_buckets = buckets
            .iter()
            .map(|&(bound, count)| limitry_bucket { bound, count });
        limitry_sample {
            labels: self.store_array(converted_labels),
            label_count: labels.len(),
            value: *value,
            buckets: self.store_array(converted_buckets.collect()),
            bucket_count: buckets.len(),
        }
    }

    fn convert_metric(
        &mut self,
        Metric {
            name,
            help,
            kind,
            samples,
            ..
        }: &Metric,
    ) -> limitry_metric {
        let converted = samples
            .iter()
            .map(|sample| self.convert_sample(sample))
            .collect();
        limitry_metric {
            name: self.store_string(name),
            help: self.store_string(help),
            kind: match kind {
                MetricKind::Counter => limitry_metric_kind::Counter,
                MetricKind::Gauge => limitry_metric_kind::Gauge,
                MetricKind::Histogram => limitry_metric_kind::Histogram,
            },
            samples: self.store_array(converted),
            sample_count: samples.len(),
        }
    }
}

/// Stores in `metrics` a snapshot of the registry's metrics, for export through a metrics library.
/// Free it with `limitry_metrics_free`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_registry_snapshot(
    registry: Option<&limitry_registry>,
    metrics: Option<&mut MaybeUninit<*mut limitry_metrics>>,
) -> limitry_status {
    write_result(metrics, || {
        let mut memory = Box::<limitry_snapshot_memory>::default();
        let snapshot = registry.ok_or(Status::Null)?.0.snapshot();
        let converted = snapshot
            .iter()
            .map(|metric| memory.convert_metric(metric))
            .collect();
        let metrics = limitry_metrics {
            metrics: memory.store_array(converted),
            count: snapshot.len(),
            memory,
        };
        Ok(Box::into_raw(Box::new(metrics)))
    })
}

/// Frees a snapshot, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_metrics_free(metrics: Option<Box<limitry_metrics>>) {
    destroy_handle(metrics);
}

/// Stores in `text` the metrics in Prometheus's text format, NUL-terminated. Free it with
/// `limitry_text_free`. Serve them as "text/plain; version=0.0.4; charset=utf-8".
#[unsafe(no_mangle)]
pub extern "C" fn limitry_registry_metrics(
    registry: Option<&limitry_registry>,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> limitry_status {
    write_result(text, || {
        let metrics = CString::new(registry.ok_or(Status::Null)?.0.metrics());
        Ok(metrics.map_err(|_| Status::Internal)?.into_raw())
    })
}

/// Handles an admin request, and stores the response in `http_status` and `json`. Free the
/// NUL-terminated `json` with `limitry_text_free`. `query` is a NUL-terminated query string: empty
/// for every limit and its most often denied keys, or such as "limit=api&key=alice" for one key's
/// state. Keys can be secrets, so expose the response only to operators. The call may block for a
/// round trip to Redis.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_registry_admin(
    registry: Option<&limitry_registry>,
    query: *const c_char,
    http_status: Option<&mut MaybeUninit<u16>>,
    json: Option<&mut MaybeUninit<*mut c_char>>,
) -> limitry_status {
    let http_status = http_status.map(|out| out.write(500));
    write_result(json, || {
        let (registry, http_status) = registry.zip(http_status).ok_or(Status::Null)?;
        // SAFETY: the C API contract in limitry.h.
        let query =
            unsafe { crate::options::borrow_c_str(query, "query") }.map_err(|failure| failure.0)?;
        let (response_status, json) = registry.0.admin(&query.to_string_lossy());
        *http_status = response_status;
        Ok(CString::new(json).map_err(|_| Status::Internal)?.into_raw())
    })
}

/// Frees `text`, which is NULL or an unmodified string that the library returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_text_free(text: *mut c_char) {
    if !text.is_null() {
        // SAFETY: the C API contract in limitry.h.
        drop(unsafe { CString::from_raw(text) });
    }
}
