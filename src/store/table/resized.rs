//! Applies a handle's custom rule to its template's table, with no allocation.

use super::Table;
use super::counter::{Binding, PlanRule};
use super::generation::Generation;
use super::word::Encoding;
use crate::Rule;
use crate::algorithm::Meter;
use crate::store::Role;

/// A `template` with another `size`, whose values are under the same meter.
#[derive(Clone, Copy)]
pub(crate) struct ResizedRule<'a> {
    pub(super) template: &'a PlanRule,
    pub(super) size: u64,
}

impl Binding for ResizedRule<'_> {
    type Map = Table;

    const SHARES_MAP: bool = true;

    #[inline(always)]
    fn get_map(&self) -> &Table {
        self.template.get_map()
    }

    #[inline(always)]
    fn get_role(&self) -> Role {
        self.template.get_role()
    }

    fn get_rule(&self, _: &Generation) -> Rule {
        let rule = self.template.rule;
        let count = if rule.is_bucket() {
            rule.count
        } else {
            self.size
        };
        Rule { count, ..rule }
    }

    #[inline(always)]
    fn get_size(&self, _: &Generation) -> u64 {
        self.size
    }

    #[inline(always)]
    fn get_meter<'a>(&self, generation: &'a Generation) -> Option<&'a Meter> {
        self.template.get_meter(generation)
    }

    #[inline(always)]
    fn get_encoding(&self) -> Encoding {
        self.template.get_encoding()
    }

    fn get_capacity_factor(&self) -> usize {
        self.template.get_capacity_factor()
    }
}
