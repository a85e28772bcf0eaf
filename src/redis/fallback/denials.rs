//! Caches Redis's recent denials, so that a node denies a flood of calls without Redis.

use std::collections::HashMap;

use crate::key::KeyHash;
use crate::{Decision, Verdict};

/// Bounds how late a refund, a reset or a rule change on another node can show on this one.
const MAX_AGE_NANOS: u64 = 1_000_000_000;
/// The capacity of one stripe's cache. Further keys get each denial from Redis.
const MAX_DENIALS: usize = 4096;

/// The calls of a key that a denial applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Check {
    /// Identifies a plan in one load of its limit.
    pub(super) plan_id: u64,
    pub(super) cost: u64,
}

struct Denial {
    check: Check,
    decision: Decision,
    received_at: u64,
    expires_at: u64,
}

/// Each key's last denial. A limit's plans share one cache, because a call under one plan can
/// change the balance under another.
#[derive(Default)]
pub(super) struct DenialCache {
    by_key: HashMap<KeyHash, Denial>,
    next_purge_at: u64,
}

impl DenialCache {
    #[inline]
    pub(super) fn get(&mut self, key: KeyHash, check: Check, now: u64) -> Option<Decision> {
        if now >= self.next_purge_at {
            self.by_key.retain(|_, denial| now < denial.expires_at);
            self.by_key.shrink_to(2 * self.by_key.len());
            self.next_purge_at = now.saturating_add(MAX_AGE_NANOS);
        }
        let denial = self.by_key.get(&key)?;
        if denial.check != check || now >= denial.expires_at {
            return None;
        }
        let wait = denial
            .decision
            .wait
            .saturating_sub(now.saturating_sub(denial.received_at));
        Some(Decision {
            wait,
            ..denial.decision
        })
    }

    /// Redis made `decision` between `sent_at` and `received_at`. It expires as if made at the
    /// first, after at most `max_age_nanos`, and its wait is counted from the second, so neither
    /// errs on the wrong side.
    pub(super) fn insert(
        &mut self,
        key: KeyHash,
        check: Check,
        decision: Decision,
        sent_at: u64,
        received_at: u64,
        max_age_nanos: u64,
    ) {
        let lifetime = if decision.has_verdict(Verdict::Deny) {
            decision.wait
        } else {
            MAX_AGE_NANOS
        };
        if self.by_key.len() < MAX_DENIALS || self.by_key.contains_key(&key) {
            let expires_at = sent_at.saturating_add(lifetime.min(max_age_nanos).min(MAX_AGE_NANOS));
            self.by_key.insert(
                key,
                Denial {
                    check,
                    decision,
                    received_at,
                    expires_at,
                },
            );
        }
    }

    pub(super) fn remove(&mut self, key: KeyHash) {
        if !self.by_key.is_empty() {
            self.by_key.remove(&key);
        }
    }
}
