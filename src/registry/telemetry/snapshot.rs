//! Collects a snapshot of a registry's metrics.

use std::sync::Mutex;
use std::time::Duration;

use super::metric::MetricKind::{self, Counter, Gauge, Histogram};
use super::metric::{Metric, Sample};
use crate::memory::pin;
use crate::registry::reload::catalog::{Contents, ReloadStatistics};
use crate::registry::state::statistics::DEFAULT_PLAN_NAME;
use crate::store::host::OpenFile;
use crate::sync::lock;
use crate::{BreakerState, Mode, Outcome, Registry, ShedderSnapshot};

/// The bounds of the latency histogram, in microseconds.
const LATENCY_BOUNDS_MICROS: [u64; 14] = [
    500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000,
];

impl Registry {
    /// Returns the metrics of every limit, guard, shedder and reload, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.snapshot().iter().map(Metric::to_string).collect()
    }

    /// Returns the [`metrics`](Self::metrics) as values, for export through a metrics library.
    pub fn snapshot(&self) -> Vec<Metric> {
        self.0.refresh();
        let mut contents = lock(&self.0.contents).clone();
        let registered_catalogs = lock(&self.0.names).registered_catalogs.clone();
        for catalog in registered_catalogs.values() {
            contents
                .limits
                .extend(lock(&catalog.contents).limits.clone());
        }
        contents.collect_metrics(self.0.host.as_ref().map(|host| &host.file))
    }
}

#[derive(Default)]
struct SnapshotBuilder(Vec<Metric>);

impl SnapshotBuilder {
    fn add_family(
        &mut self,
        name: &'static str,
        kind: MetricKind,
        help: &'static str,
    ) -> &mut Self {
        self.0.push(Metric {
            name,
            help,
            kind,
            samples: Vec::new(),
        });
        self
    }

    /// Adds a sample with `labels` and `value` to the family that was added last.
    fn add_sample(
        &mut self,
        labels: &[(&'static str, &str)],
        value: impl TryInto<u64>,
    ) -> &mut Sample {
        // C would truncate a label at a NUL.
        let labels = labels
            .iter()
            .map(|&(name, text)| (name, text.replace('\0', "\u{fffd}")))
            .collect();
        let value = value.try_into().unwrap_or(u64::MAX) as f64;
        let family = self
            .0
            .last_mut()
            .expect("add_family must precede add_sample");
        family.samples.push_mut(Sample {
            labels,
            value,
            buckets: Vec::new(),
        })
    }
}

impl Registry {
    /// For tests: `limitry_host_fullness_ratio` without the regions that hold rules, or `None` if
    /// there is no host file.
    #[doc(hidden)]
    pub fn get_host_key_fullness(&self) -> Option<f64> {
        Some(self.0.host.as_ref()?.get_file().get_key_fullness())
    }
}

impl Contents {
    pub(crate) fn collect_metrics(&self, host: Option<&Mutex<OpenFile>>) -> Vec<Metric> {
        let mut builder = SnapshotBuilder::default();
        self.collect_limit_metrics(&mut builder);
        if let Some(file) = host.map(|open_file| lock(open_file).file.clone()) {
            let help =
                "How full the host file's fullest region is, by a sample. It is 1 at capacity.";
            builder
                .add_family("limitry_host_fullness_ratio", Gauge, help)
                .add_sample(&[], 0)
                .value = file.get_fullness();
        }
        #[cfg(feature = "redis")]
        self.collect_redis_metrics(&mut builder);
        self.collect_reload_metrics(&mut builder);
        self.collect_guard_metrics(&mut builder);
        if !self.shedders.is_empty() {
            self.collect_shedder_metrics(&mut builder);
        }
        builder.0
    }

    fn collect_limit_metrics(&self, builder: &mut SnapshotBuilder) {
        let policies: Vec<_> = self
            .limits
            .iter()
            .map(|(name, entry)| (name.as_str(), entry.get_policy()))
            .collect();
        builder.add_family(
            "limitry_decisions_total",
            Counter,
            "Checks and waits, by how they ended.",
        );
        for (name, entry) in &self.limits {
            for (plan, counters) in lock(&entry.statistics).iter_counters() {
                for (outcome, count) in counters.iter_totals() {
                    let mut labels = vec![("limit", name.as_str()), ("outcome", outcome)];
                    if plan != DEFAULT_PLAN_NAME {
                        labels.push(("plan", plan));
                    }
                    builder.add_sample(&labels, count);
                }
            }
        }
        builder.add_family(
            "limitry_unknown_plan_calls_total",
            Counter,
            "Calls that had a limit's default rules because their plan is undefined.",
        );
        for (name, entry) in &self.limits {
            let counters = entry.current.get(&pin()).default_plan.counters.clone();
            builder.add_sample(&[("limit", name)], counters.get_unknown_plan_count());
        }
        builder.add_family("limitry_mode", Gauge, "1 for the mode that a limit is in.");
        for (name, policy) in &policies {
            for (label, mode) in Mode::LABELS {
                builder.add_sample(
                    &[("limit", name), ("mode", label)],
                    u8::from(policy.settings.mode == mode),
                );
            }
        }
        builder.add_family(
            "limitry_keys",
            Gauge,
            "Keys that this process holds for a limit.",
        );
        for (name, policy) in &policies {
            builder.add_sample(&[("limit", name)], policy.backend.get_key_count());
        }
        builder.add_family(
            "limitry_memory_bytes",
            Gauge,
            "Memory that a limit's key tables take.",
        );
        for (name, policy) in &policies {
            builder.add_sample(&[("limit", name)], policy.backend.get_memory_bytes());
        }
    }

    #[cfg(feature = "redis")]
    fn collect_redis_metrics(&self, builder: &mut SnapshotBuilder) {
        let Some((_, store)) = &self.redis else {
            return;
        };
        let health = store.health();
        builder
            .add_family(
                "limitry_redis_up",
                Gauge,
                "1 while Redis decides every call.",
            )
            .add_sample(&[], u8::from(health.problem.is_none()));
        builder
            .add_family(
                "limitry_redis_nodes",
                Gauge,
                "What the fallback would divide a limit by.",
            )
            .add_sample(&[], health.nodes);
        builder
            .add_family(
                "limitry_fallback_decisions_total",
                Counter,
                "Calls on shared limits that were decided without Redis.",
            )
            .add_sample(&[], health.fallback_decisions);
        builder
            .add_family(
                "limitry_unsynced_changes",
                Gauge,
                "Changes that are waiting to reach Redis.",
            )
            .add_sample(&[], health.unsynced_changes);
        builder
            .add_family(
                "limitry_dropped_changes_total",
                Counter,
                "Changes that were dropped because too many were waiting for Redis.",
            )
            .add_sample(&[], health.dropped_changes);
        builder.add_family(
            "limitry_fallback_causes_total",
            Counter,
            "Calls on shared limits that were decided without Redis, by cause.",
        );
        for (cause, count) in store.iter_fallback_causes() {
            builder.add_sample(&[("cause", cause)], count);
        }
    }

    fn collect_reload_metrics(&self, builder: &mut SnapshotBuilder) {
        let ReloadStatistics {
            successes,
            failures,
            last_failed,
            loaded_at_nanos,
        } = self.reloads;
        builder.add_family(
            "limitry_reloads_total",
            Counter,
            "Reloads of the rules, by how they ended.",
        );
        builder.add_sample(&[("outcome", "success")], successes);
        builder.add_sample(&[("outcome", "failure")], failures);
        builder
            .add_family(
                "limitry_last_reload_successful",
                Gauge,
                "0 while the active rules are older than the last attempt.",
            )
            .add_sample(&[], u8::from(!last_failed));
        builder
            .add_family(
                "limitry_rules_loaded_timestamp_seconds",
                Gauge,
                "When the active rules were loaded.",
            )
            .add_sample(&[], Duration::from_nanos(loaded_at_nanos).as_secs());
    }

    fn collect_shedder_metrics(&self, builder: &mut SnapshotBuilder) {
        let shedders: Vec<_> = self
            .shedders
            .iter()
            .map(|(name, shedder)| (name.as_str(), shedder.snapshot()))
            .collect();
        builder.add_family(
            "limitry_shedder_calls_total",
            Counter,
            "Calls that a load shedder has admitted or shed.",
        );
        for (name, snapshot) in &shedders {
            for (outcome, count) in [
                ("admitted", snapshot.admitted_count),
                ("shed", snapshot.shed_count),
            ] {
                builder.add_sample(&[("shedder", name), ("outcome", outcome)], count);
            }
        }
        let mut add_gauge = |metric, help, get_value: fn(&ShedderSnapshot) -> f64| {
            builder.add_family(metric, Gauge, help);
            for (name, snapshot) in &shedders {
                builder.add_sample(&[("shedder", name)], 0).value = get_value(snapshot);
            }
        };
        add_gauge(
            "limitry_shedder_limit",
            "The number of concurrent calls that a load shedder now allows.",
            |snapshot| snapshot.limit.into(),
        );
        add_gauge(
            "limitry_shedder_in_flight",
            "Calls that hold a load shedder's permit.",
            |snapshot| snapshot.in_flight.into(),
        );
        add_gauge(
            "limitry_shedder_queue_length",
            "Calls that are waiting for a load shedder's permit.",
            |snapshot| snapshot.queue_length.into(),
        );
        add_gauge(
            "limitry_shedder_baseline_latency_seconds",
            "A load shedder's estimate of the mean latency without overload.",
            |snapshot| snapshot.baseline_latency.as_secs_f64(),
        );
    }

    fn collect_guard_metrics(&self, builder: &mut SnapshotBuilder) {
        let guards: Vec<_> = self
            .guards
            .iter()
            .map(|(name, guard)| (name.as_str(), guard.snapshot()))
            .collect();
        builder.add_family(
            "limitry_guard_state",
            Gauge,
            "1 for the state that a guard's breaker is in.",
        );
        for (name, snapshot) in &guards {
            for state in BreakerState::ALL {
                builder.add_sample(
                    &[("guard", name), ("state", state.as_str())],
                    u8::from(snapshot.state() == state),
                );
            }
        }
        builder.add_family(
            "limitry_guard_calls_total",
            Counter,
            "Guarded calls and their fallbacks, by how they ended.",
        );
        for (name, snapshot) in &guards {
            for (label, outcome) in Outcome::LABELS {
                builder.add_sample(
                    &[("guard", name), ("outcome", label)],
                    snapshot.count(outcome),
                );
            }
        }
        builder.add_family(
            "limitry_guard_in_flight",
            Gauge,
            "Guarded calls that are running or queued.",
        );
        for (name, snapshot) in &guards {
            builder.add_sample(&[("guard", name)], snapshot.in_flight());
        }
        builder.add_family(
            "limitry_guard_max_concurrent",
            Gauge,
            "The size of a guard's bulkhead, or of the largest of its hosts'.",
        );
        for (name, snapshot) in &guards {
            builder.add_sample(&[("guard", name)], snapshot.max_concurrent());
        }
        builder.add_family(
            "limitry_guard_latency_seconds",
            Histogram,
            "The time that successes, failures and timeouts took, within 7%.",
        );
        for (name, snapshot) in &guards {
            let count_within = |bound: Duration| -> u64 {
                snapshot
                    .iter_latencies()
                    .filter(|&(latency, _)| latency <= bound)
                    .map(|(_, calls)| calls)
                    .sum()
            };
            let bounds = LATENCY_BOUNDS_MICROS.map(Duration::from_micros).into_iter();
            let sample = builder.add_sample(&[("guard", name)], 0);
            sample
                .buckets
                .extend(bounds.map(|bound| (bound.as_secs_f64(), count_within(bound))));
            sample
                .buckets
                .push((f64::INFINITY, count_within(Duration::MAX)));
            for (latency, calls) in snapshot.iter_latencies() {
                sample.value += latency.as_secs_f64() * calls as f64;
            }
        }
    }
}
