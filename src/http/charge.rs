//! The cost of a request under one limit, and how two such costs combine.

use crate::Limit;
use crate::registry::ChargeTarget;

/// The cost of a request under one limit, plan and key.
#[derive(Clone, PartialEq)]
pub(super) struct Charge {
    /// The limit's index in its layer.
    pub(super) index: usize,
    pub(super) target: ChargeTarget,
    pub(super) cost: u64,
}

impl Charge {
    /// Returns this charge with the higher cost and the stricter plan of `self` and `other`, or
    /// `None` if no one charge enforces both. `limit` is the limit of `other`.
    pub(super) fn merge(&self, other: &Self, limit: &Limit) -> Option<Self> {
        let target = if limit.covers_target(&self.target, &other.target) {
            &self.target
        } else {
            limit
                .covers_target(&other.target, &self.target)
                .then_some(&other.target)?
        };
        Some(Self {
            index: self.index,
            target: target.clone(),
            cost: self.cost.max(other.cost),
        })
    }
}
