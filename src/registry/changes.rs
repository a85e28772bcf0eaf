//! Changes a limit that was built in code, and adds it to a registry's reports.

use std::sync::Arc;

use super::config::LimitSettings;
use super::fork_lock::run_without_forks;
use super::state::plan_numbers::DEFAULT_PLAN_NUMBER;
use crate::rule::quote;
use crate::sync::lock;
use crate::{Limit, Mode, Registry, RegistryError, RegistryErrorKind, Rule, RuleError};

impl Limit {
    /// Replaces the default rules of a limit from [`builder`](Self::builder), concurrently with
    /// calls. Usage is kept as in a [reload](Registry::reload). If `rules` is empty, the default
    /// plan is unlimited. Fails for a limit from a registry, whose rules file is its only source,
    /// and on a handle that has a plan or custom rules.
    pub fn set_rules(&self, rules: &[Rule]) -> Result<(), RuleError> {
        if self.plan_number != DEFAULT_PLAN_NUMBER {
            return Err(RuleError::from_description(
                "the handle has a plan or custom rules, expected the limit's own handle; to change a plan, give its name",
            ));
        }
        self.update_settings(|settings| settings.rules = rules.into())
    }

    /// Adds or replaces the plan `name`, as [`set_rules`](Self::set_rules) does the default rules.
    pub fn set_plan(&self, name: &str, rules: &[Rule]) -> Result<(), RuleError> {
        self.update_settings(|settings| _ = settings.plans.insert(name.into(), rules.into()))
    }

    /// Sets the mode of a limit from [`builder`](Self::builder). Fails for a limit from a registry.
    pub fn set_mode(&self, mode: Mode) -> Result<(), RuleError> {
        self.update_settings(|settings| settings.mode = mode)
    }

    fn update_settings(&self, update: impl FnOnce(&mut LimitSettings)) -> Result<(), RuleError> {
        if !self.catalog.is_built_in_code {
            return Err(RuleError::from_description(&format!(
                "the limit {} is from a rules file; change the file instead",
                quote(&self.entry.name)
            )));
        }
        self.catalog.refresh();
        run_without_forks(|| {
            let _reload_guard = lock(&self.catalog.reload_lock);
            let custom_layouts = lock(&self.entry.custom_layouts);
            let mut settings = LimitSettings::clone(&self.entry.get_policy().settings);
            update(&mut settings);
            settings.validate_plans()?;
            self.catalog
                .apply_settings(&self.entry, Arc::new(settings))
                .map_err(RuleError::for_capacity)?;
            drop(custom_layouts);
            self.entry.current.wait_for_readers();
            Ok(())
        })
    }
}

impl Registry {
    /// Adds a `limit` from [`Limit::builder`] to this registry's [metrics](Self::metrics) and
    /// [admin handler](Self::admin). The registry keeps the limit for its own lifetime, and reloads
    /// do not change it. Fails if the registry already has another limit of that name.
    ///
    /// ```
    /// use limitry::{Limit, Registry, Rule};
    ///
    /// let api = Limit::builder("api", &Rule::parse_list("token-bucket 10/s")?).build()?;
    /// let registry = Registry::default();
    /// registry.register(&api)?;
    /// assert!(registry.metrics().contains(r#"limitry_keys{limit="api"}"#));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn register(&self, limit: &Limit) -> Result<(), RegistryError> {
        let name = &limit.entry.name;
        let create_error = |cause| {
            let message = format!("cannot register the limit {}: {cause}", quote(name));
            Err(RegistryError::new(
                RegistryErrorKind::InvalidArgument,
                message,
            ))
        };
        if !limit.catalog.is_built_in_code {
            return create_error("it is from a rules file, expected one that was built in code");
        }
        run_without_forks(|| {
            let mut names = lock(&self.0.names);
            let is_taken = match names.registered_catalogs.get(name) {
                Some(catalog) => !Arc::ptr_eq(catalog, &limit.catalog),
                None => names.is_needed(name),
            };
            if is_taken {
                return create_error("the registry has another limit of that name");
            }
            names
                .registered_catalogs
                .insert(name.clone(), limit.catalog.clone());
            Ok(())
        })
    }
}

/// A registry with no rules, for [registering](Registry::register) limits that were built in code.
impl Default for Registry {
    fn default() -> Self {
        Self::new("[limit]").expect("a file with no limits is valid")
    }
}
