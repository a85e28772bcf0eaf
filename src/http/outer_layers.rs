//! What the outer layers have charged a request, so that an inner layer with the same limit and key
//! does not charge it again.

use std::sync::{Arc, Mutex, Weak};

use super::charge::Charge;
use super::consumption::Consumption;
use crate::Limit;
use crate::sync::lock;

/// A request extension with the consumption of each outer layer, outermost first. One layer needs
/// no allocation.
#[derive(Default)]
pub(super) struct OuterLayers {
    first: Option<Weak<Mutex<Consumption>>>,
    others: Vec<Weak<Mutex<Consumption>>>,
}

/// A clone is empty: the copy of a request is another request, such as a retry or a part of a
/// batch, and has not been charged.
impl Clone for OuterLayers {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl OuterLayers {
    #[inline]
    pub(super) fn push(&mut self, consumption: Weak<Mutex<Consumption>>) {
        match self.first {
            None => self.first = Some(consumption),
            Some(_) => self.others.push(consumption),
        }
    }

    /// Returns the consumption of each layer whose request has not ended, outermost first.
    pub(super) fn iter_consumptions(&self) -> impl Iterator<Item = Arc<Mutex<Consumption>>> {
        self.first
            .iter()
            .chain(&self.others)
            .filter_map(Weak::upgrade)
    }

    /// Finds an outer layer's charge that can be merged with `charge`, which is under `limit`.
    pub(super) fn find_merge(&self, charge: &Charge, limit: &Limit) -> Option<Merge> {
        self.iter_consumptions().find_map(|consumption| {
            let merge = |old: &Charge| old.merge(charge, limit).map(|new| (old.clone(), new));
            let (old, new) = lock(&consumption).iter_charges().find_map(merge)?;
            Some(Merge {
                consumption,
                old,
                new,
            })
        })
    }
}

/// An outer layer's `old` charge, and the `new` one that would also enforce an inner layer's limit.
pub(super) struct Merge {
    pub(super) consumption: Arc<Mutex<Consumption>>,
    pub(super) old: Charge,
    pub(super) new: Charge,
}
