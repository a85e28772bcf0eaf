//! Assigns numbers to a limit's plan names.
//!
//! A handle stores its plan's number, which never changes, so it needs no lookup by name after a
//! reload. Names may come from requests, so only a bounded count of undefined names get a number.

use std::collections::BTreeMap;

use crate::registry::config::MAX_PLAN_NAME_BYTES;

/// The number of the limit's default plan.
pub(crate) const DEFAULT_PLAN_NUMBER: usize = 0;
/// The number shared by all names that get none of their own.
pub(crate) const UNNUMBERED_PLAN: usize = usize::MAX;
/// The number of every handle with custom rules.
pub(crate) const CUSTOM_PLAN_NUMBER: usize = usize::MAX - 1;
/// How many undefined names can get a number.
const MAX_UNKNOWN_PLANS: usize = 256;
/// How many unknown names are logged.
const MAX_LOGGED_NAMES: usize = 32;

/// One limit's plan numbers.
#[derive(Default)]
pub(crate) struct PlanNumbers {
    by_name: BTreeMap<String, usize>,
    unknown_count: usize,
}

/// The result of [`PlanNumbers::get_or_assign_number`].
pub(crate) struct PlanLookup {
    /// `None` if the name is too long, or too many undefined names have a number.
    pub(crate) number: Option<usize>,
    /// Whether to log that the rules do not define the name.
    pub(crate) should_log: bool,
}

impl PlanNumbers {
    /// Returns the number of the plan `name`, which the rules define.
    pub(crate) fn define_plan(&mut self, name: &str) -> usize {
        let next = self.by_name.len() + 1;
        *self.by_name.entry(name.into()).or_insert(next)
    }

    /// Returns the number of the plan `name`, which is assigned now if `name` is new.
    pub(crate) fn get_or_assign_number(&mut self, name: &str) -> PlanLookup {
        if let Some(&number) = self.by_name.get(name) {
            return PlanLookup {
                number: Some(number),
                should_log: false,
            };
        }
        self.unknown_count = self.unknown_count.saturating_add(1);
        let has_capacity =
            self.unknown_count <= MAX_UNKNOWN_PLANS && name.len() <= MAX_PLAN_NAME_BYTES;
        let number = has_capacity.then_some(self.by_name.len() + 1);
        if let Some(number) = number {
            self.by_name.insert(name.into(), number);
        }
        PlanLookup {
            number,
            should_log: self.unknown_count <= MAX_LOGGED_NAMES,
        }
    }
}
