//! Creates handles with [custom rules](crate::registry::state::custom_rules), and finds their
//! templates.

use std::sync::Arc;

use log::Level;

use crate::memory::pin;
use crate::registry::fork_lock::{log_message, run_without_forks};
use crate::registry::state::custom_layouts::{LayoutKey, MAX_CUSTOM_LAYOUTS};
use crate::registry::state::custom_rules::CustomRules;
use crate::registry::state::entry::ActivePolicy;
use crate::registry::state::plan::Plan;
use crate::registry::state::plan_numbers::CUSTOM_PLAN_NUMBER;
use crate::rule::quote;
use crate::sync::{Relaxed, lock};
use crate::{Limit, Rule, RuleError};

impl Limit {
    /// Returns a handle on this limit under `rules`, as under a [plan](Self::plan) that no file
    /// names. Use it for limits that come from a database. The call is fast enough for each request,
    /// and the handle owns all the memory that its numbers need.
    ///
    /// Rules that differ only in their count, burst or queue share a key's usage, so a change of
    /// numbers keeps it. The limit's mode, lists, overrides, `lockout` and fallback apply, and its
    /// metrics count these calls under the default plan.
    ///
    /// Fails if `rules` is not a valid list, if a host file has no space for another rule, or if
    /// the limit has 65,536 other combinations of algorithms, periods, zones and anchors.
    ///
    /// ```
    /// use limitry::{Registry, Rule};
    ///
    /// let api = Registry::new("limit.api.rules = 'fixed-window 100/day'")?.limit("api");
    /// let trial = api.with_rules(&Rule::parse_list("fixed-window 500/day")?)?;
    /// assert!(trial.check_n("acme", 500).is_allowed());
    ///
    /// let paid = api.with_rules(&Rule::parse_list("fixed-window 2000/day")?)?;
    /// assert_eq!(paid.peek("acme").remaining(), 1500);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn with_rules(&self, rules: &[Rule]) -> Result<Self, RuleError> {
        Rule::check_list(rules)?;
        let custom_rules = CustomRules::new(rules);
        let has_template = self
            .get_current(&pin())
            .find_template(&custom_rules)
            .is_some();
        if !has_template {
            self.purge_templates_if_due();
            self.create_template(&custom_rules)?;
        }
        Ok(Self {
            entry: self.entry.clone(),
            catalog: self.catalog.clone(),
            shared: self.shared.clone(),
            plan_number: CUSTOM_PLAN_NUMBER,
            custom_rules: Some(custom_rules),
        })
    }

    /// Frees what custom rules no longer use, by loading the limit's settings again. Each template
    /// that is still needed is then created again by its next call.
    #[cold]
    fn purge_templates_if_due(&self) {
        run_without_forks(|| {
            // A reload that is in progress discards the templates itself.
            let Ok(_reload_guard) = self.catalog.reload_lock.try_lock() else {
                return;
            };
            let mut layouts = lock(&self.entry.custom_layouts);
            if layouts.purge_if_due(self.catalog.clock.now()) {
                let settings = self.entry.get_policy().settings.clone();
                // After a failure the templates stay until the next purge.
                let _ = self.catalog.apply_settings(&self.entry, settings);
            }
        });
    }

    /// Returns the template for `custom_rules` under the active policy, and creates it if there is
    /// none.
    #[cold]
    fn create_template(&self, custom_rules: &CustomRules) -> Result<Plan, RuleError> {
        let entry = &self.entry;
        run_without_forks(|| {
            // The lock also keeps the active policy from being replaced.
            let mut layouts = lock(&entry.custom_layouts);
            let pin = pin();
            let current = entry.current.get(&pin);
            if let Some(template) = current.find_template(custom_rules) {
                return Ok(template.plan.clone());
            }
            let layout_key = LayoutKey::new(&current.policy.backend, custom_rules.layout_hash);
            if !layouts.has_space_for(layout_key) {
                return Err(RuleError::for_capacity(format!(
                    "the limit {} already has {MAX_CUSTOM_LAYOUTS} combinations of algorithms, \
                     periods, zones and anchors",
                    quote(&entry.name)
                )));
            }
            let settings = &current.policy.settings;
            let mut rules = custom_rules.rules.to_vec();
            if !rules.iter().any(|rule| rule.is_lockout()) {
                rules.extend(settings.lockout);
            }
            Rule::check_list(&rules)?;
            let counters = current.policy.backend.bind_template(
                &rules,
                settings.max_keys,
                &entry.clock,
                &entry.permit_table,
                self.catalog
                    .host
                    .as_ref()
                    .map(|host| (&**host, entry.name.as_str())),
            )?;
            let mut template = Plan::new(&rules, counters);
            layouts.register_template(&mut template, layout_key);
            entry.has_custom_layouts.store(true, Relaxed);
            entry.register_host_permits(&template);
            current.insert_template(custom_rules, template.clone());
            Ok(template)
        })
    }

    /// Returns this handle's `custom_rules` as a plan under `current`. Returns `None`, and logs the
    /// cause once, if a reload has left no space for their template.
    #[inline(never)]
    pub(super) fn create_custom_plan(
        &self,
        current: &ActivePolicy,
        custom_rules: &CustomRules,
    ) -> Option<Plan> {
        if let Some(template) = current.find_template(custom_rules) {
            return Some(template.plan.with_rules(&custom_rules.rules));
        }
        match self.create_template(custom_rules) {
            Ok(template) => Some(template.with_rules(&custom_rules.rules)),
            Err(error) => {
                if !current.has_logged_template_error.swap(true, Relaxed) {
                    log_message(
                        Level::Error,
                        format!("{error}; calls under those rules are denied"),
                    );
                }
                None
            }
        }
    }

    /// Returns an owner for the reservations of a handle with custom rules, whose retries need
    /// those rules.
    #[cold]
    pub(super) fn clone_into_arc(&self) -> Arc<Self> {
        Arc::new(self.clone())
    }
}
