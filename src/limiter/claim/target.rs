//! A claim, and the limit and key that it targets.

use std::{fmt, ptr};

use crate::Key;
use crate::key::KeyHash;
use crate::limiter::handle::LimitHandle;
use crate::limiter::owned::{OwnedClaimTarget, OwnedLimit};
use crate::store::table::{Single, Table};

/// A request for tokens from one limit, created by that limit's `claim` method. A claim consumes
/// nothing until it is passed to [`check_all`](crate::check_all).
#[derive(Clone, Copy)]
#[must_use = "a claim does nothing until it is given to check_all"]
pub struct Claim<'a> {
    pub(super) target: Target<'a>,
    pub(super) cost: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Single(&'a OwnedLimit<Single>, KeyHash),
    Table(&'a OwnedLimit<Table>, KeyHash),
    Handle(&'a dyn LimitHandle, Key<'a>),
}

impl<'a> Claim<'a> {
    #[inline(always)]
    pub(in crate::limiter) fn from_single(
        limit: &'a OwnedLimit<Single>,
        key: KeyHash,
        cost: u64,
    ) -> Self {
        Self {
            target: Target::Single(limit, key),
            cost,
        }
    }

    #[inline(always)]
    pub(in crate::limiter) fn from_table(
        limit: &'a OwnedLimit<Table>,
        key: KeyHash,
        cost: u64,
    ) -> Self {
        Self {
            target: Target::Table(limit, key),
            cost,
        }
    }

    pub(crate) fn from_handle(handle: &'a dyn LimitHandle, key: Key<'a>, cost: u64) -> Self {
        Self {
            target: Target::Handle(handle, key),
            cost,
        }
    }

    pub(super) fn as_owned(&self) -> Option<(&'a dyn OwnedClaimTarget, KeyHash)> {
        match self.target {
            Target::Single(limit, key) => Some((limit, key)),
            Target::Table(limit, key) => Some((limit, key)),
            Target::Handle(..) => None,
        }
    }

    pub(super) fn as_handle(&self) -> Option<(&'a dyn LimitHandle, Key<'a>)> {
        if let Target::Handle(handle, key) = self.target {
            Some((handle, key))
        } else {
            None
        }
    }

    /// Returns whether `self` and `other` target the same key of the same limit.
    pub(super) fn has_target_of(&self, other: &Self) -> bool {
        match (self.target, other.target) {
            (Target::Single(own, _), Target::Single(other, _)) => ptr::eq(own, other),
            (Target::Table(own, own_key), Target::Table(other, key)) => {
                ptr::eq(own, other) && own_key == key
            }
            (Target::Handle(own, own_key), Target::Handle(other, key)) => {
                ptr::addr_eq(own, other) && own_key.is_same_as(key)
            }
            _ => false,
        }
    }
}

impl fmt::Debug for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("cost", &self.cost)
            .finish_non_exhaustive()
    }
}
