//! A limit's outcome counters and denial sample, in the process or in a host file.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use log::Level;

use super::denial_sample::DenialSample;
use super::outcome_counters::OutcomeCounters;
use crate::clock::Clock;
use crate::registry::fork_lock::log_message;
use crate::store::host::HostFile;

/// The name of the default plan, which no other plan can have.
pub(crate) const DEFAULT_PLAN_NAME: &str = "";

pub(crate) struct LimitStatistics {
    limit_name: String,
    /// The file in which the statistics are, as far as it has had space.
    file: Option<Arc<HostFile>>,
    has_logged_error: bool,
    /// The counters of each plan that the rules have defined.
    counters_by_plan: BTreeMap<String, Arc<OutcomeCounters>>,
    pub(crate) denial_sample: Arc<DenialSample>,
}

impl LimitStatistics {
    pub(crate) fn new(limit_name: &str, clock: &Clock) -> Self {
        Self {
            limit_name: limit_name.into(),
            file: None,
            has_logged_error: false,
            counters_by_plan: BTreeMap::new(),
            denial_sample: DenialSample::new(clock).into(),
        }
    }

    /// Replaces the statistics with those in `file`, unless they are there already.
    pub(crate) fn move_to_file(&mut self, file: Arc<HostFile>, clock: &Clock) {
        if self
            .file
            .as_ref()
            .is_some_and(|old| Arc::ptr_eq(old, &file))
        {
            return;
        }
        let denial_sample = DenialSample::map(&file, &self.limit_name, clock);
        self.denial_sample = self
            .log_failure(denial_sample)
            .unwrap_or_else(|| DenialSample::new(clock))
            .into();
        self.counters_by_plan.clear();
        self.file = Some(file);
    }

    pub(crate) fn get_or_create_counters(&mut self, plan_name: &str) -> Arc<OutcomeCounters> {
        if let Some(counters) = self.counters_by_plan.get(plan_name) {
            return counters.clone();
        }
        let file = self.file.clone();
        let shared = file.and_then(|file| {
            self.log_failure(OutcomeCounters::map(&file, &self.limit_name, plan_name))
        });
        let counters = Arc::new(shared.unwrap_or_else(OutcomeCounters::new));
        self.counters_by_plan
            .insert(plan_name.into(), counters.clone());
        counters
    }

    /// Iterates over each plan's name and counters, the default plan first.
    pub(crate) fn iter_counters(&self) -> impl Iterator<Item = (&str, &OutcomeCounters)> {
        self.counters_by_plan
            .iter()
            .map(|(name, counters)| (&**name, &**counters))
    }

    /// Returns the value of `mapped`, or logs its error if that is the first. A failure does not stop
    /// the rules from loading, since no decision needs the statistics.
    fn log_failure<T>(&mut self, mapped: io::Result<T>) -> Option<T> {
        if let Err(error) = &mapped
            && !std::mem::replace(&mut self.has_logged_error, true)
        {
            let name = &self.limit_name;
            log_message(
                Level::Warn,
                format!(
                    "the metrics of the limit {name:?} cover only this process, because they cannot be added to the host file: {error}"
                ),
            );
        }
        mapped.ok()
    }
}
