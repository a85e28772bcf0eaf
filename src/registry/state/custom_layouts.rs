//! The [layouts](super::layouts) of a limit's custom rules. They outlast the templates, so that a
//! reservation finds its counters after a reload, or through a handle with other rules.

use std::collections::HashMap;

use super::backend::{Backend, BackendId};
use super::plan::{Plan, PlanCounters};

/// A limit can have this many custom layouts at once.
pub(crate) const MAX_CUSTOM_LAYOUTS: usize = 1 << 16;
/// Unused templates, layouts and tables are discarded at most this often.
const PURGE_INTERVAL_NANOS: u64 = 600 * 1_000_000_000;
/// The IDs of a rules file's layouts are below this.
const FIRST_ID: u32 = 1 << 31;

pub(crate) fn is_custom_layout(id: u32) -> bool {
    id >= FIRST_ID
}

/// A layout's backend, and the hash of its counters.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct LayoutKey(BackendId, u64);

impl LayoutKey {
    pub(crate) fn new(backend: &Backend, layout_hash: u64) -> Self {
        Self(backend.get_id(), layout_hash)
    }
}

struct Layout {
    /// The last template that had this layout. One in Redis has no counters here, since they would
    /// keep an earlier load alive, and its reservations have their own.
    template: Plan,
    /// An upper bound on how long a reservation under a template can refund tokens.
    retention_nanos: u64,
    /// For a layout that has had no template since the last purge: when it can be discarded.
    expires_at: Option<u64>,
}

#[derive(Default)]
pub(crate) struct CustomLayouts {
    ids: HashMap<LayoutKey, u32>,
    by_id: HashMap<u32, Layout>,
    allocated_count: u32,
    /// `None` until the first template.
    purged_at: Option<u64>,
}

impl CustomLayouts {
    /// Returns whether the layout `key` exists, or can be added.
    pub(crate) fn has_space_for(&self, key: LayoutKey) -> bool {
        self.by_id.len() < MAX_CUSTOM_LAYOUTS || self.ids.contains_key(&key)
    }

    /// Sets the `layout_id` of `template`, whose layout is `key`, and records it.
    pub(crate) fn register_template(&mut self, template: &mut Plan, key: LayoutKey) {
        template.layout_id = *self.ids.entry(key).or_insert_with(|| {
            self.allocated_count = self.allocated_count.wrapping_add(1);
            FIRST_ID | self.allocated_count
        });
        let old_layout = self.by_id.get(&template.layout_id);
        let retention_nanos = template
            .rules
            .iter()
            .map(|rule| rule.get_retention_nanos())
            .fold(old_layout.map_or(0, |old| old.retention_nanos), u64::max);
        let layout = Layout {
            template: if template.is_local() {
                template.clone()
            } else {
                Plan::new(&[], PlanCounters::Unlimited)
            },
            retention_nanos,
            expires_at: None,
        };
        self.by_id.insert(template.layout_id, layout);
    }

    /// Returns a plan that has the layout with that `id`.
    pub(crate) fn get_plan(&self, id: u32) -> Option<Plan> {
        self.by_id.get(&id).map(|layout| layout.template.clone())
    }

    pub(crate) fn list_plans(&self) -> Vec<Plan> {
        self.by_id
            .values()
            .map(|layout| layout.template.clone())
            .collect()
    }

    /// If a purge is due at `now`, discards the layouts that have expired and returns true. The
    /// caller must then discard every template.
    pub(crate) fn purge_if_due(&mut self, now: u64) -> bool {
        if now.saturating_sub(*self.purged_at.get_or_insert(now)) < PURGE_INTERVAL_NANOS {
            return false;
        }
        self.purged_at = Some(now);
        self.by_id.retain(|_, layout| {
            now < *layout
                .expires_at
                .get_or_insert(now.saturating_add(layout.retention_nanos))
        });
        self.ids.retain(|_, id| self.by_id.contains_key(id));
        true
    }
}
