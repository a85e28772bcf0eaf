//! Builds a limit with plans in code, without a rules file.

use std::path::Path;
use std::sync::Arc;

use super::config::{HeaderFormat, LimitSettings, MAX_PLAN_NAME_BYTES, validate_header_suffix};
use super::reload::catalog::Catalog;
use crate::rule::quote;
use crate::store::host::{HostSettings, MAX_KEYS};
use crate::sync::lock;
#[cfg(feature = "redis")]
use crate::{Fallback, Store};
use crate::{Limit, ManualClock, Mode, Rule, RuleError};

const MAX_PLANS: usize = 1000;

/// The settings of a [`Limit`] that is in no registry. Start from [`Limit::builder`].
///
/// ```
/// use limitry::{Limit, Rule};
///
/// let api = Limit::builder("api", &Rule::parse_list("fixed-window 100/day")?)
///     .plan("pro", &Rule::parse_list("fixed-window 1000/day")?)
///     .build()?;
/// assert!(api.check_n("alice", 100).is_allowed());
/// assert_eq!(api.plan("pro").peek("alice").remaining(), 900);
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[must_use]
pub struct LimitBuilder {
    name: String,
    settings: LimitSettings,
    clock: Option<ManualClock>,
    host: Option<HostSettings>,
    max_keys: Option<usize>,
    #[cfg(feature = "redis")]
    store: Option<Store>,
}

impl Limit {
    /// Starts building a limit that is in no registry. `rules` are the default plan. `name`
    /// identifies the limit in Redis, in a host file and in the log.
    pub fn builder(name: &str, rules: &[Rule]) -> LimitBuilder {
        LimitBuilder {
            name: name.into(),
            settings: LimitSettings {
                is_defined: true,
                mode: Mode::Enforce,
                rules: rules.into(),
                ..Default::default()
            },
            clock: None,
            host: None,
            max_keys: None,
            #[cfg(feature = "redis")]
            store: None,
        }
    }
}

impl LimitBuilder {
    /// Adds the [plan](Limit::plan) `name`. If `rules` is empty, the plan is unlimited.
    pub fn plan(mut self, name: &str, rules: &[Rule]) -> Self {
        self.settings.plans.insert(name.into(), rules.into());
        self
    }

    /// Selects the response headers that the middleware writes for this limit.
    pub fn header_format(mut self, format: HeaderFormat) -> Self {
        self.settings.header_format = format;
        self
    }

    /// Ends the names of this limit's response headers with a hyphen and `suffix`, so that they
    /// appear beside other limits' headers. In the IETF format, `suffix` is the policy's name.
    pub fn header_suffix(mut self, suffix: &str) -> Self {
        self.settings.header_suffix = Some(suffix.into());
        self
    }

    /// Reads the time from `clock`, unless the limit is shared.
    pub fn clock(self, clock: &ManualClock) -> Self {
        Self {
            clock: Some(clock.clone()),
            ..self
        }
    }

    /// Shares the limit with the processes that use its name in the host file at `path`, which is
    /// created if it is missing. Usage persists after those processes exit.
    pub fn host(self, path: impl AsRef<Path>) -> Self {
        Self {
            host: Some(HostSettings::new(path.as_ref().into())),
            ..self
        }
    }

    /// Sets how many keys may have usage at once, up to 10^9: 16 million by default. For a host
    /// file that this limit creates, `max_keys` is the total for all limits in the file: a million
    /// by default.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self {
            max_keys: Some(max_keys),
            ..self
        }
    }

    /// Shares the limit through `store`. A `fallback` overrides the store's.
    #[cfg(feature = "redis")]
    pub fn shared(mut self, store: &Store, fallback: Option<Fallback>) -> Self {
        self.store = Some(store.clone());
        self.settings.fallback = fallback;
        self
    }

    /// Builds the limit. Fails for an invalid list of rules, a plan name that is empty or too long,
    /// or a host file that cannot be used.
    pub fn build(mut self) -> Result<Limit, RuleError> {
        self.settings.validate_plans()?;
        if let Some(suffix) = &self.settings.header_suffix {
            validate_header_suffix(suffix)
                .map_err(|cause| RuleError::from_description(&format!("header_suffix {cause}")))?;
        }
        if let Some(max_keys) = self.max_keys {
            if !MAX_KEYS.contains(&max_keys) {
                let message = format!("max_keys must be from 1 to 10^9, not {max_keys}");
                return Err(RuleError::from_description(&message));
            }
            self.settings.max_keys = max_keys;
            if let Some(host) = &mut self.host {
                host.max_keys = max_keys;
            }
        }
        #[cfg(feature = "redis")]
        if self.host.is_some() && self.store.is_some() {
            return Err(RuleError::from_description(
                "both a host file and a Redis store are set, expected at most one",
            ));
        }
        let catalog = Catalog::new(self.clock.as_ref()).with_host(self.host, true);
        let mut catalog = catalog.map_err(|error| RuleError::from_system(error.to_string()))?;
        catalog.is_built_in_code = true;
        catalog
            .proxies
            .set(Default::default(), self.settings.has_plain_headers());
        lock(&catalog.names).defined_names = Arc::new([self.name.clone()].into());
        let limit = Limit::new(&self.name, &Arc::new(catalog));
        let settings = Arc::new(self.settings);
        let Limit { entry, catalog, .. } = &limit;
        #[cfg(feature = "redis")]
        if let Some(store) = &self.store {
            let loaded = entry
                .get_policy()
                .backend
                .load_in_redis(&settings, store, &self.name);
            catalog.activate_backend(entry, settings, loaded);
            return Ok(limit);
        }
        catalog
            .apply_settings(entry, settings)
            .map_err(|message| RuleError::from_description(&message))?;
        Ok(limit)
    }
}

impl LimitSettings {
    /// Checks the default rules and the plans, for settings that come from no file.
    pub(super) fn validate_plans(&self) -> Result<(), RuleError> {
        let LimitSettings { rules, plans, .. } = self;
        let lists = [rules].into_iter().chain(plans.values());
        lists
            .filter(|rules| !rules.is_empty())
            .try_for_each(|rules| Rule::check_list(rules))?;
        if plans.len() > MAX_PLANS {
            let message = format!("plan count is {}, expected up to 1,000 plans", plans.len());
            return Err(RuleError::from_description(&message));
        }
        if let Some(name) = plans
            .keys()
            .find(|name| !(1..=MAX_PLAN_NAME_BYTES).contains(&name.len()))
        {
            let message = format!(
                "plan name {} has {} bytes, expected from 1 to {MAX_PLAN_NAME_BYTES} bytes",
                quote(name),
                name.len()
            );
            return Err(RuleError::from_description(&message));
        }
        Ok(())
    }
}
