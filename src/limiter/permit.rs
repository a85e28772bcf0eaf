//! The permits that calls hold while they are in flight.

use std::fmt;
use std::sync::Arc;

use super::reservation::Owner;
use crate::Decision;
use crate::key::KeyHash;
use crate::store::Lease;
use crate::store::table::{Table, release_permit, try_release_permit};
use crate::wait_queue::WaitQueue;

/// A permit for an admitted call, which counts against an `in-flight` rule until it is dropped. If
/// the limit has no such rule, the permit is empty.
///
/// ```
/// let uploads = limitry::KeyedLimiter::new("in-flight 1".parse()?);
/// let permit = uploads.enter("alice", 1);
/// assert!(permit.is_ok() && uploads.enter("alice", 1).is_err());
/// drop(permit);
/// assert!(uploads.enter("alice", 1).is_ok());
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[must_use = "the call is in flight only until this is dropped"]
pub struct LimitPermit<'a> {
    decision: Decision,
    permit: Permit<'a>,
}

/// A permit that is released when this is dropped.
#[derive(Default)]
pub(crate) enum Permit<'a> {
    #[default]
    None,
    InTable(TablePermit<'a>),
    InNamedTable(NamedTablePermit<'a>),
    OfOwner(
        #[expect(dead_code, reason = "the field exists only for its destructor")] OwnedPermit<'a>,
    ),
    /// A permit that is stored in a remote backend, or a group of several permits.
    Remote(Box<dyn Send + Sync>),
}

pub(crate) struct TablePermit<'a> {
    pub(crate) table: &'a Table,
    pub(crate) key: KeyHash,
}

impl Drop for TablePermit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        release_permit(self.table, self.key);
    }
}

/// A [`TablePermit`] of a named limit, whose outgoing calls may be waiting for it.
pub(crate) struct NamedTablePermit<'a> {
    /// `None` once the permit is released, while the waiters have yet to be notified.
    table: Option<&'a Table>,
    key: KeyHash,
    waiters: &'a WaitQueue<KeyHash>,
}

impl NamedTablePermit<'_> {
    /// Returns true if the permit has been released and has no waiters. Otherwise, dropping the
    /// permit completes the release.
    #[inline(always)]
    fn try_release(&mut self) -> bool {
        if !self
            .table
            .is_some_and(|table| try_release_permit(table, self.key))
        {
            return false;
        }
        self.table = None;
        !self.waiters.has_waiters_after_release()
    }
}

impl Drop for NamedTablePermit<'_> {
    fn drop(&mut self) {
        if let Some(table) = self.table {
            release_permit(table, self.key);
        }
        self.waiters.notify(self.key);
    }
}

/// Notifies the waiters for `key` when it is dropped.
struct ReleaseNotifier {
    waiters: Arc<WaitQueue<KeyHash>>,
    key: KeyHash,
}

impl Drop for ReleaseNotifier {
    fn drop(&mut self) {
        self.waiters.notify(self.key);
    }
}

pub(crate) struct OwnedPermit<'a> {
    owner: Owner<'a>,
    key: KeyHash,
    lease: Lease,
}

impl Drop for OwnedPermit<'_> {
    fn drop(&mut self) {
        self.owner.release_permit(self.key, self.lease);
        if let Owner::Shared(owner) = &self.owner {
            let waiters = owner.get_permit_waiters();
            // Only a table's release is known to be sequentially consistent.
            if self.lease != Lease::IN_PROCESS || waiters.has_waiters_after_release() {
                waiters.notify(self.key);
            }
        }
    }
}

impl<'a> Permit<'a> {
    /// Returns the permit of `key` with that `lease`, if there is one, which the limit from
    /// `get_owner` releases.
    #[inline(always)]
    pub(crate) fn from_owner(
        lease: Option<Lease>,
        key: KeyHash,
        get_owner: impl FnOnce() -> Owner<'a>,
    ) -> Self {
        match lease {
            Some(lease) => Self::OfOwner(OwnedPermit {
                owner: get_owner(),
                key,
                lease,
            }),
            None => Self::None,
        }
    }

    /// Makes a remote permit notify the `waiters` for `key` after its release. The other kinds do
    /// that themselves.
    pub(crate) fn notify_on_remote_release(
        &mut self,
        waiters: &Arc<WaitQueue<KeyHash>>,
        key: KeyHash,
    ) {
        if let Self::Remote(lease) = self {
            let lease = std::mem::replace(lease, Box::new(()));
            // A tuple's fields are dropped in order.
            *self = Self::Remote(Box::new((
                lease,
                ReleaseNotifier {
                    waiters: waiters.clone(),
                    key,
                },
            )));
        }
    }
}

impl<'a> LimitPermit<'a> {
    #[inline(always)]
    pub(crate) fn new(decision: Decision, permit: Permit<'a>) -> Self {
        Self { decision, permit }
    }

    /// Returns the permit if its decision is an admission, and otherwise the denial.
    #[inline(always)]
    pub(crate) fn into_result(self) -> Result<Self, Decision> {
        if self.decision.is_allowed() {
            Ok(self)
        } else {
            Err(self.decision)
        }
    }

    /// Makes a table's permit notify `waiters` after its release.
    #[inline(always)]
    pub(crate) fn set_waiters(&mut self, waiters: &'a WaitQueue<KeyHash>) {
        if let Permit::InTable(TablePermit { table, key }) = self.permit {
            let permit = Permit::InNamedTable(NamedTablePermit {
                table: Some(table),
                key,
                waiters,
            });
            std::mem::forget(std::mem::replace(&mut self.permit, permit));
        }
    }

    pub(crate) fn get_permit(&mut self) -> &mut Permit<'a> {
        &mut self.permit
    }

    /// Returns the decision that admitted the call.
    #[inline]
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// For the C interface: releases the permit on the fast path, if possible and if it has no
    /// waiters. If this returns true, the caller must forget the permit, and otherwise drop it.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_release(&mut self) -> bool {
        match &mut self.permit {
            Permit::None => true,
            Permit::InTable(TablePermit { table, key }) => try_release_permit(*table, *key),
            Permit::InNamedTable(permit) => permit.try_release(),
            _ => false,
        }
    }
}

impl fmt::Debug for LimitPermit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LimitPermit").field(&self.decision).finish()
    }
}
