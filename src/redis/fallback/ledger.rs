//! A plan's part of the ledger, which has the usage that the fallback has admitted and Redis has
//! not counted.

use std::slice;

use super::FallbackPlan;
use super::tables::has_keys;
use crate::engine::update::{Request, apply};
use crate::engine::{PlanCounter, settle};
use crate::key::KeyHash;
use crate::redis::script::{FallbackSettlement, SyncRecord};
use crate::sync::Relaxed;

/// The tokens of one key that Redis has not counted, under each rate rule of a plan. May be empty
/// if there are none.
pub(in crate::redis) type UnsyncedUsage = Vec<u64>;

impl FallbackPlan {
    /// Returns the ledger's counter for each rate rule, which drains at one node's share of that
    /// rate.
    fn iter_ledger(&self, node_count: u64) -> impl Iterator<Item = PlanCounter> {
        self.rates.iter().map(move |rate| {
            rate.ledger
                .with_rule(rate.rule.with_period_multiplied(node_count))
        })
    }

    pub(super) fn has_unsynced_usage(&self, key: KeyHash) -> bool {
        self.rates
            .iter()
            .any(|rate| apply(&rate.ledger, key, Request::Peek(0)).total_usage > 0)
    }

    /// Removes the usage of `key` under this plan from the ledger, to be charged with a request
    /// that is about to be sent. If that has a `record`, this marks it as sent.
    pub(in crate::redis) fn take_unsynced_usage(
        &self,
        key: KeyHash,
        record: Option<&SyncRecord>,
    ) -> UnsyncedUsage {
        if record.is_none() && !self.rates.iter().any(|rate| has_keys(&rate.ledger)) {
            self.tables.update_has_local_usage();
            return UnsyncedUsage::new();
        }
        let _stripe = self.tables.lock_stripe(key);
        if let Some(record) = record {
            record.mark_sent(self.tables.clock.now(), None);
        }
        let take_usage = |ledger: &PlanCounter| {
            let update = apply(ledger, key, Request::Peek(0));
            // An overflow bucket cannot be cleared, so each request would charge its usage again.
            if update.is_in_overflow || update.total_usage == 0 {
                return 0;
            }
            apply(ledger, key, Request::Clear);
            update.total_usage
        };
        self.rates
            .iter()
            .map(|rate| take_usage(&rate.ledger))
            .collect()
    }

    /// Undoes [`take_unsynced_usage`](Self::take_unsynced_usage), because the request that had
    /// `usage` did not run.
    pub(in crate::redis) fn restore_unsynced_usage(
        &self,
        key: KeyHash,
        usage: &[u64],
        record: Option<&SyncRecord>,
    ) {
        let _stripe = self.tables.lock_stripe(key);
        if let Some(record) = record {
            record.mark_unsent();
        }
        for (ledger, &amount) in self
            .iter_ledger(self.tables.node_count.load(Relaxed))
            .zip(usage)
        {
            apply(&ledger, key, Request::Charge(amount));
        }
    }

    /// Adds a `cost` that Redis has not counted to the ledger. Without `may_be_debt`, it stops at
    /// each rule's size.
    pub(super) fn add_unsynced_usage(&self, key: KeyHash, cost: u64, may_be_debt: bool) {
        let _stripe = self.tables.lock_stripe(key);
        for ledger in self.iter_ledger(self.tables.node_count.load(Relaxed)) {
            let amount = if may_be_debt {
                cost
            } else {
                cost.min(apply(&ledger, key, Request::Peek(0)).decision.remaining)
            };
            apply(&ledger, key, Request::Charge(amount));
        }
    }

    /// Refunds up to `amount` from the ledger, and returns the rest, which can only be in Redis.
    pub(super) fn refund_unsynced_usage(&self, key: KeyHash, amount: u64) -> u64 {
        let _stripe = self.tables.lock_stripe(key);
        let mut max_usage = 0;
        for rate in &self.rates {
            max_usage = max_usage.max(apply(&rate.ledger, key, Request::Peek(0)).total_usage);
            apply(&rate.ledger, key, Request::Refund(amount));
        }
        amount.saturating_sub(max_usage)
    }

    /// Applies `settlement` to the ledger and returns true, unless the request with that `record`
    /// has taken its cost to Redis.
    pub(in crate::redis) fn settle_unsynced_usage(
        &self,
        key: KeyHash,
        settlement: FallbackSettlement,
        record: &SyncRecord,
    ) -> bool {
        let _stripe = self.tables.lock_stripe(key);
        if !record.is_unsent() {
            return record.is_void();
        }
        let FallbackSettlement {
            charge,
            cost,
            amount,
        } = settlement;
        for ledger in self.iter_ledger(charge.node_count) {
            settle(
                slice::from_ref(&ledger),
                key,
                &charge.charges.to_undo_token(cost),
                amount,
            );
        }
        true
    }
}
