//! One request for Redis, shared by its caller and the thread that sends it.
//!
//! **States.** A request is *queued*, then *sent*, and is queued again if Redis redirects it. It
//! ends *completed* or *failed*, unless the caller has *abandoned* it first. A request that is
//! abandoned while queued is never sent. One that was sent and has no reply is *in doubt*, until a
//! late reply or a fence shows whether it ran.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;

use super::plan::FallbackPlan;
use super::resets::PendingReset;
use super::ticket::Ticket;
use crate::key::KeyHash;
use crate::redis::script::{
    CallResult, FallbackSettlement, Reply, ScriptOperation, SyncRecord, get_slot,
};
use crate::sync::hint::{AtomicBool, AtomicU64};
use crate::sync::{Relaxed, lock};

/// Why the fallback decides a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::redis) enum Cause {
    /// Redis cannot be reached, or accepts no writes.
    Outage,
    /// Redis has not replied in time, or its recent replies were too late.
    Deadline,
    /// Too many calls are waiting for Redis.
    Queue,
    /// Redis has replied to this call with an error.
    Error,
}

impl Cause {
    pub(in crate::redis) const NAMES: [&str; 4] = ["outage", "deadline", "queue", "error"];
}

pub(in crate::redis) struct SharedRequest {
    pub(in crate::redis) plan: Arc<FallbackPlan>,
    pub(in crate::redis) stored_key: Vec<u8>,
    pub(in crate::redis) slot: u16,
    pub(in crate::redis) operation: ScriptOperation,
    pub(in crate::redis) key: KeyHash,
    /// Orders the process's [unconditional](ScriptOperation::is_unconditional) requests. Any other
    /// request has 0.
    pub(super) sequence: u64,
    /// An [`ScriptOperation::Reset`] has one, and shares it with its
    /// [`ScriptOperation::SyncReset`].
    pub(super) pending_reset: OnceLock<Arc<PendingReset>>,
    pub(super) state: Mutex<State>,
    /// Written under the lock of `state`, and read after that lock is released.
    has_been_sent: AtomicBool,
}

#[derive(Default)]
pub(super) struct State {
    progress: Progress,
    waker: Option<Waker>,
    pub(super) accounting: Accounting,
    /// A correction has a ticket for its lifetime, and any other request while the fallback's
    /// effect is in doubt.
    pub(super) ticket: Option<Ticket>,
    pub(super) script_error_count: u8,
}

#[derive(Default)]
enum Progress {
    #[default]
    Queued,
    Sent,
    Ended(RequestOutcome),
    Abandoned,
}

pub(in crate::redis) enum RequestOutcome {
    Completed(CallResult),
    Failed(Cause),
}

/// Whether Redis has counted a caller's request that the fallback has decided or may yet decide.
#[derive(Default)]
pub(super) enum Accounting {
    #[default]
    Uncounted,
    /// Redis may have run the request, or may yet.
    InDoubt {
        effect: Option<FallbackEffect>,
        settlement: Option<FallbackSettlement>,
    },
    /// Redis has run the request, or is assumed to have, so it must not be sent again.
    Counted(Arc<SyncRecord>),
    /// The request with that record charges what the fallback has admitted.
    InLedger(Arc<SyncRecord>),
}

/// What the fallback has done for a request.
#[derive(Clone, Copy)]
pub(super) struct FallbackEffect {
    pub(super) consumed: u64,
    pub(super) decided_at: u64,
    /// Orders this effect among the key's resets.
    pub(super) sequence: u64,
}

pub(super) fn allocate_sequence() -> u64 {
    // The counter guards no memory.
    static LAST_SEQUENCE: AtomicU64 = AtomicU64::new(0);
    LAST_SEQUENCE.fetch_add(1, Relaxed) + 1
}

impl SharedRequest {
    pub(in crate::redis) fn new(
        plan: Arc<FallbackPlan>,
        key: KeyHash,
        stored_key: Vec<u8>,
        operation: ScriptOperation,
    ) -> Arc<Self> {
        let sequence = if operation.is_unconditional() {
            allocate_sequence()
        } else {
            0
        };
        Self::with_sequence(plan, key, stored_key, operation, sequence)
    }

    fn with_sequence(
        plan: Arc<FallbackPlan>,
        key: KeyHash,
        stored_key: Vec<u8>,
        operation: ScriptOperation,
        sequence: u64,
    ) -> Arc<Self> {
        let slot = get_slot(&stored_key);
        Arc::new(Self {
            plan,
            slot,
            stored_key,
            operation,
            key,
            sequence,
            pending_reset: OnceLock::new(),
            state: Mutex::default(),
            has_been_sent: AtomicBool::new(false),
        })
    }

    /// Returns another request for the same key, under `plan`.
    pub(in crate::redis) fn create_follow_up(
        &self,
        plan: Arc<FallbackPlan>,
        operation: ScriptOperation,
    ) -> Arc<Self> {
        Self::new(plan, self.key, self.stored_key.clone(), operation)
    }

    /// Returns a request for `correction` with the same key and plan. A flush waits for its
    /// `ticket`.
    pub(in crate::redis) fn create_correction(
        &self,
        correction: ScriptOperation,
        ticket: Ticket,
    ) -> Arc<Self> {
        self.create_ordered_correction(correction, allocate_sequence(), ticket)
    }

    pub(super) fn create_ordered_correction(
        &self,
        operation: ScriptOperation,
        sequence: u64,
        ticket: Ticket,
    ) -> Arc<Self> {
        debug_assert!(operation.is_correction());
        let stored_key = self.stored_key.clone();
        let request =
            Self::with_sequence(self.plan.clone(), self.key, stored_key, operation, sequence);
        lock(&request.state).ticket = Some(ticket);
        request
    }

    /// Returns whether this [`ScriptOperation::Sync`] would still change anything in Redis.
    pub(super) fn has_anything_to_sync(&self) -> bool {
        self.get_unsynced_lockout_nanos() > 0 || self.plan.has_unsynced_usage(self.key)
    }

    /// For an [`ScriptOperation::Sync`]: makes the reservations in its usage return nothing to
    /// Redis.
    pub(super) fn void_sync_record(&self) {
        if let ScriptOperation::Sync(record) = &self.operation {
            record.mark_void();
        }
    }

    /// For an [`ScriptOperation::Sync`], returns what is left of any lock-out that the fallback has
    /// started.
    pub(in crate::redis) fn get_unsynced_lockout_nanos(&self) -> u64 {
        match &self.operation {
            ScriptOperation::Sync(record) if record.has_lockout() => {
                self.plan.get_lockout_nanos(self.key)
            }
            _ => 0,
        }
    }
}

/// The caller's side.
impl SharedRequest {
    /// Returns how the request ended. If it has not, `waker` is woken when it does.
    pub(in crate::redis) fn poll(&self, waker: &Waker) -> Option<RequestOutcome> {
        let mut state = lock(&self.state);
        if let Progress::Ended(_) = state.progress {
            drop(state);
            return Some(self.abandon());
        }
        state.waker = Some(waker.clone());
        None
    }

    /// Stops waiting for the request, and returns its result so far.
    pub(in crate::redis) fn abandon(&self) -> RequestOutcome {
        let mut state = lock(&self.state);
        let progress = mem::replace(&mut state.progress, Progress::Abandoned);
        // The waker is dropped after the lock is released.
        let _waker = state.waker.take();
        if let Progress::Sent = progress {
            state.accounting = Accounting::InDoubt {
                effect: None,
                settlement: None,
            };
        }
        drop(state);
        if let Progress::Ended(outcome) = progress {
            outcome
        } else {
            RequestOutcome::Failed(Cause::Deadline)
        }
    }

    /// Returns whether the request has no reply, and Redis has run it or may yet.
    pub(in crate::redis) fn may_have_run(&self) -> bool {
        matches!(
            lock(&self.state).accounting,
            Accounting::InDoubt { .. } | Accounting::Counted(_)
        )
    }

    pub(in crate::redis) fn has_been_sent(&self) -> bool {
        self.has_been_sent.load(Relaxed)
    }
}

/// The sender's side.
impl SharedRequest {
    /// Marks the request as sent, and returns true unless its caller has abandoned it.
    pub(in crate::redis) fn mark_sent(&self) -> bool {
        let mut state = lock(&self.state);
        if let Progress::Abandoned = state.progress {
            return false;
        }
        self.has_been_sent.store(true, Relaxed);
        state.progress = Progress::Sent;
        true
    }

    /// Marks the request as queued again, and returns true unless its caller has abandoned it.
    pub(in crate::redis) fn mark_queued(&self) -> bool {
        let mut state = lock(&self.state);
        if let Progress::Abandoned = state.progress {
            return false;
        }
        state.progress = Progress::Queued;
        true
    }

    /// Ends a request that may have run, or may yet. [`fail`](Self::fail) or
    /// [`assume_run`](Self::assume_run) must follow.
    pub(in crate::redis) fn fail_in_doubt(&self, cause: Cause) {
        let mut state = lock(&self.state);
        if self.operation.is_correction() {
            state.script_error_count += u8::from(cause == Cause::Error);
        } else if let Progress::Sent = state.progress {
            state.accounting = Accounting::InDoubt {
                effect: None,
                settlement: None,
            };
            end_request(state, RequestOutcome::Failed(cause));
        }
    }

    /// Treats a request in doubt as having run with its reply lost. With `is_certain`, a fence has
    /// shown that it ran.
    pub(in crate::redis) fn assume_run(&self, is_certain: bool) {
        if !is_certain {
            self.void_sync_record();
        }
        let mut state = lock(&self.state);
        if let Accounting::InDoubt { .. } = state.accounting {
            // Redis may have denied it, so a settlement could return what other callers have used.
            let record = Arc::<SyncRecord>::default();
            record.mark_void();
            state.accounting = Accounting::Counted(record);
            state.ticket = None;
        }
    }

    pub(in crate::redis) fn record_reply(
        &self,
        reply: &Reply<'_>,
        send_time: super::SendTime,
        is_last: bool,
    ) {
        self.plan
            .record_reply(self.key, &self.operation, reply, send_time, is_last);
    }
}

impl FallbackEffect {
    /// Returns what is left of this effect after any `settlement`.
    pub(super) fn subtract_settlement(self, settlement: Option<FallbackSettlement>) -> Self {
        let returned = settlement.map_or(0, |settlement| settlement.amount);
        Self {
            consumed: self.consumed.saturating_sub(returned),
            ..self
        }
    }
}

/// Stores `outcome` and wakes the caller, unless the request has ended or been abandoned.
pub(super) fn end_request(mut state: MutexGuard<'_, State>, outcome: RequestOutcome) {
    if let Progress::Queued | Progress::Sent = state.progress {
        state.progress = Progress::Ended(outcome);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
