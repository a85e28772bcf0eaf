//! Reconciles what the fallback has decided for a request with what Redis has counted.
//!
//! **Invariant.** Once a request's outcome is known, Redis counts it if and only if its caller was
//! admitted. A late admission is undone unless the fallback has admitted it too. What only the
//! fallback has done goes to the [`UnsyncedQueue`], and so does a correction that has not run.

use std::sync::Arc;

use super::request::{
    Accounting, Cause, FallbackEffect, RequestOutcome, SharedRequest, allocate_sequence,
    end_request,
};
use super::unsynced::UnsyncedQueue;
use crate::redis::script::{CallResult, FallbackSettlement, Reply, ScriptOperation, SyncRecord};
use crate::sync::lock;

/// A correction on which the script fails this many times is dropped, so that it cannot fail other
/// calls forever.
const MAX_SCRIPT_ERRORS: u8 = 3;

impl SharedRequest {
    /// Voids this request and returns true, if it is an [`ScriptOperation::Sync`] that has not run
    /// and whose key has been reset since.
    pub(in crate::redis) fn void_if_reset(&self, queue: &UnsyncedQueue) -> bool {
        let is_reset = matches!(self.operation, ScriptOperation::Sync(_))
            && queue
                .resets
                .has_later_reset(&self.stored_key, self.sequence);
        if is_reset {
            self.void_sync_record();
        }
        is_reset
    }

    /// For an [`ScriptOperation::Reset`]: clears the key in the fallback, and voids its earlier
    /// usage that Redis has not received.
    pub(in crate::redis) fn start_reset(&self, queue: &UnsyncedQueue) {
        self.pending_reset
            .get_or_init(|| Arc::new(queue.resets.add(&self.stored_key, self.sequence)));
        self.plan.tables.reset_key(self.key);
        queue.void_syncs(self);
    }

    /// Makes sure that Redis counts the fallback's `result` for this request exactly once.
    pub(in crate::redis) fn record_fallback_result(
        &self,
        result: &CallResult,
        queue: &UnsyncedQueue,
    ) {
        if result.starts_lockout {
            queue.push_sync(self, true);
        }
        if result.consumed > 0
            || matches!(
                self.operation,
                ScriptOperation::Reset | ScriptOperation::Refund(_) | ScriptOperation::Pause(_)
            )
        {
            let effect = FallbackEffect {
                consumed: result.consumed,
                decided_at: self.plan.tables.clock.now(),
                sequence: allocate_sequence(),
            };
            let state = &mut *lock(&self.state);
            match &mut state.accounting {
                Accounting::InDoubt {
                    effect: pending_effect,
                    ..
                } => {
                    *pending_effect = Some(effect);
                    state.ticket = Some(queue.open_ticket());
                }
                Accounting::Counted(_) => {}
                accounting => *accounting = self.queue_effect(effect, queue),
            }
        }
    }

    /// Queues an `effect` that has been in doubt, unless the key has been reset meanwhile.
    fn queue_late_effect(
        &self,
        effect: Option<FallbackEffect>,
        queue: &UnsyncedQueue,
    ) -> Accounting {
        match effect {
            Some(effect)
                if !queue
                    .resets
                    .has_later_reset(&self.stored_key, effect.sequence) =>
            {
                self.queue_effect(effect, queue)
            }
            _ => Accounting::Uncounted,
        }
    }

    /// Queues an `effect` that Redis does not have.
    fn queue_effect(&self, effect: FallbackEffect, queue: &UnsyncedQueue) -> Accounting {
        let correction = match self.operation {
            ScriptOperation::Reset => ScriptOperation::SyncReset {
                made_at: effect.decided_at,
            },
            ScriptOperation::Pause(pause) => ScriptOperation::SyncPause(pause),
            ScriptOperation::Refund(amount) => {
                match self.plan.refund_unsynced_usage(self.key, amount) {
                    0 => return Accounting::Uncounted,
                    amount => ScriptOperation::SyncRefund {
                        amount,
                        made_at: effect.decided_at,
                    },
                }
            }
            _ if effect.consumed == 0 || self.plan.get_rate_count() == 0 => {
                return Accounting::Uncounted;
            }
            _ => {
                self.plan
                    .add_unsynced_usage(self.key, effect.consumed, self.operation.is_charge());
                return Accounting::InLedger(queue.push_sync(self, false));
            }
        };
        let correction =
            self.create_ordered_correction(correction, self.sequence, queue.open_ticket());
        if let Some(reset) = self.pending_reset.get() {
            correction.pending_reset.get_or_init(|| reset.clone());
        }
        queue.push(correction);
        Accounting::Uncounted
    }

    /// Applies the `settlement` of what the fallback admitted for this request, and returns any
    /// correction to send.
    pub(in crate::redis) fn settle_fallback_admission(
        &self,
        settlement: FallbackSettlement,
    ) -> Option<ScriptOperation> {
        self.plan.settle_share(self.key, settlement);
        match &mut lock(&self.state).accounting {
            Accounting::Uncounted => None,
            Accounting::InDoubt {
                settlement: pending_settlement,
                ..
            } => {
                *pending_settlement = Some(settlement);
                None
            }
            Accounting::Counted(record) | Accounting::InLedger(record) => {
                let is_settled = self
                    .plan
                    .settle_unsynced_usage(self.key, settlement, record);
                (!is_settled)
                    .then(|| ScriptOperation::SettleSynced(Box::new(settlement), record.clone()))
            }
        }
    }

    /// Returns the correction that rolls back a `result` that no caller will use.
    pub(in crate::redis) fn create_rollback(mut result: CallResult) -> Option<ScriptOperation> {
        (result.consumed > 0).then(|| {
            result
                .take_cancellation()
                .unwrap_or_else(|| result.create_undo())
        })
    }

    /// Ends a request that has not run, and never will.
    pub(in crate::redis) fn fail(self: &Arc<Self>, cause: Cause, queue: &UnsyncedQueue) {
        if !self.operation.is_correction() {
            let mut state = lock(&self.state);
            if let Accounting::InDoubt { effect, settlement } = state.accounting {
                state.accounting = self.queue_late_effect(
                    effect.map(|effect| effect.subtract_settlement(settlement)),
                    queue,
                );
            }
            state.ticket = None;
            return end_request(state, RequestOutcome::Failed(cause));
        }
        if let ScriptOperation::Overrun {
            amount: consumed, ..
        } = self.operation
        {
            // The ledger merges a key's overruns, and drains them as the rules would.
            let effect = FallbackEffect {
                consumed,
                decided_at: 0,
                sequence: self.sequence,
            };
            self.queue_late_effect(Some(effect), queue);
        } else if lock(&self.state).script_error_count < MAX_SCRIPT_ERRORS {
            queue.push(self.clone());
        } else {
            queue.count_dropped_change();
        }
    }

    /// Resolves a request in doubt, whose reply was lost, after a fence has shown that Redis
    /// admitted it at `sent_at` or later. Its reservation can then be settled in Redis.
    pub(in crate::redis) fn confirm_admission(&self, sent_at: u64, queue: &UnsyncedQueue) {
        let mut state = lock(&self.state);
        let Accounting::InDoubt { settlement, .. } = state.accounting else {
            return;
        };
        let record = Arc::<SyncRecord>::default();
        record.mark_sent(sent_at, None);
        if let Some(settlement) = settlement {
            let operation = ScriptOperation::SettleSynced(Box::new(settlement), record.clone());
            queue.push(self.create_correction(operation, queue.open_ticket()));
        }
        state.accounting = Accounting::Counted(record);
        state.ticket = None;
    }

    /// Ends the request, which was sent at `sent_at`, with `reply`. If it is abandoned, this may
    /// return a correction to send.
    pub(in crate::redis) fn complete(
        &self,
        reply: &Reply<'_>,
        sent_at: u64,
        queue: &UnsyncedQueue,
    ) -> Option<Arc<Self>> {
        let result = reply.to_result(&self.operation, &self.plan.rule_list);
        if let ScriptOperation::Sync(record) = &self.operation {
            record.mark_sent(sent_at, Some(result.charge_state));
        }
        let mut state = lock(&self.state);
        let Accounting::InDoubt { effect, settlement } = state.accounting else {
            end_request(state, RequestOutcome::Completed(result));
            return None;
        };

        // The caller has stopped waiting, so Redis is made to agree with the fallback's result.
        let result = CallResult {
            balances: reply.get_balance_bytes(),
            ..result
        };
        let effect = effect.map(|effect| effect.subtract_settlement(settlement));
        let is_consistent = match effect {
            Some(effect) => effect.consumed == result.consumed,
            None => matches!(
                self.operation,
                ScriptOperation::Reset | ScriptOperation::Refund(_) | ScriptOperation::Charge(_)
            ),
        };
        let correction = if is_consistent {
            let record = SyncRecord::for_completed_request(sent_at, result.charge_state);
            state.accounting = Accounting::Counted(record);
            result
                .payload
                .filter(|_| result.consumed > 0)
                .map(ScriptOperation::Start)
        } else {
            state.accounting = self.queue_late_effect(effect, queue);
            Self::create_rollback(result)
        };
        let correction =
            correction.map(|operation| self.create_correction(operation, queue.open_ticket()));
        state.ticket = None;
        correction
    }
}
