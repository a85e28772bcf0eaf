//! A plan's counters.

use std::ops::Deref;

use crate::store::{FastCounter, Role};

/// A plan's counters. A single one is stored inline, which saves the commonest check a load.
#[derive(Clone)]
pub(crate) enum CounterList<C> {
    One(C),
    Several(Box<[C]>),
}

impl<C: FastCounter> CounterList<C> {
    /// Returns the counter of a plan that has one rate rule and nothing else.
    #[inline(always)]
    pub(crate) fn get_single_rate(&self) -> Option<&C> {
        match self {
            Self::One(counter) if counter.get_role() == Role::Rate => Some(counter),
            _ => None,
        }
    }
}

impl<C> FromIterator<C> for CounterList<C> {
    fn from_iter<I: IntoIterator<Item = C>>(counters: I) -> Self {
        match <[C; 1]>::try_from(Vec::from_iter(counters)) {
            Ok([counter]) => Self::One(counter),
            Err(counters) => Self::Several(counters.into()),
        }
    }
}

impl<C> Deref for CounterList<C> {
    type Target = [C];

    #[inline(always)]
    fn deref(&self) -> &[C] {
        match self {
            Self::One(counter) => std::slice::from_ref(counter),
            Self::Several(counters) => counters,
        }
    }
}
