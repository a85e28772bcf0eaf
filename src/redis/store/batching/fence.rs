//! Finds out whether a script call ran, after its reply was lost.
//!
//! A connection numbers its calls, and the script stores the number of the last one that changed
//! anything in the connection's *call log*, with a mask of which calls before it did, since Redis
//! can reject one call and run the next. A *fence* reads that log and closes it, so a call that is
//! still on its way can no longer run. The log is written and replicated with the changes
//! themselves, so the two agree after a failover too.
//!
//! In a cluster, each slot needs a log of its own. So there, only a call that has a change of the
//! fallback or a correction is logged. Behind a proxy that refuses several keys, none is. A call
//! that is in doubt and not logged is taken to have run.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Instant;

use redis::Value;

use super::outgoing::OutgoingRequest;
use crate::redis::fallback::{Cause, UnsyncedQueue};
use crate::redis::script::{CALL_LOG_LIFETIME, FENCE, generate_random, get_call_log_key};
use crate::redis::store::routing::Slots;
use crate::sync::lock;

/// While this many requests are in doubt, further ones are assumed to have run.
const MAX_DOUBTFUL_REQUESTS: usize = 65_536;
/// The maximum number of fences that are sent at once.
const MAX_FENCES: usize = 1024;
/// How many calls a log's mask has a bit for. An earlier call is assumed to have run.
const MASK_BITS: u64 = 52;

/// The call log of one connection.
pub(super) struct CallLog {
    id: u64,
    last_number: u64,
}

/// Where a script call is recorded if it changes anything.
#[derive(Clone, Copy)]
pub(super) struct LogEntry {
    log_id: u64,
    /// The slot of the log, in a cluster.
    cluster_slot: Option<u16>,
    pub(super) number: u64,
}

impl CallLog {
    pub(super) fn new() -> Self {
        Self {
            id: generate_random(),
            last_number: 0,
        }
    }

    pub(super) fn allocate_entry(&mut self, cluster_slot: Option<u16>) -> LogEntry {
        self.last_number += 1;
        LogEntry {
            log_id: self.id,
            cluster_slot,
            number: self.last_number,
        }
    }
}

impl LogEntry {
    pub(super) fn get_log_key(self, prefix: &str) -> Vec<u8> {
        get_call_log_key(prefix, self.log_id, self.cluster_slot)
    }
}

/// A script call that may have run, or may yet.
pub(super) struct DoubtfulCall {
    /// Never empty.
    pub(super) requests: Vec<OutgoingRequest>,
    pub(super) log_key: Vec<u8>,
    pub(super) number: u64,
    /// Whether Redis replied with an error. If so, a later call may have run although this one did
    /// not.
    pub(super) has_error_reply: bool,
    /// The time on the store's clock.
    pub(super) sent_at: u64,
    pub(super) failed_at: Instant,
}

#[derive(Clone, Copy)]
enum Outcome {
    /// The call ran, and denied none of its requests.
    Admitted,
    /// The call ran, and may have denied some.
    Run,
    NotRun,
    Unknown,
}

impl DoubtfulCall {
    /// Returns whether this call ran, according to the `last_number` and the `mask` of its call
    /// log.
    fn get_outcome(&self, last_number: u64, mask: u64) -> Outcome {
        if last_number == 0 && self.failed_at.elapsed() >= CALL_LOG_LIFETIME / 2 {
            return Outcome::Unknown;
        }
        match last_number.checked_sub(self.number) {
            Some(MASK_BITS..) if self.has_error_reply => Outcome::Unknown,
            Some(MASK_BITS..) => Outcome::Run,
            Some(bit) if mask >> bit & 1 == 1 => Outcome::Run,
            _ => Outcome::NotRun,
        }
    }

    fn resolve(self, outcome: Outcome, queue: &UnsyncedQueue) {
        for outgoing in self.requests {
            match outcome {
                Outcome::Admitted => outgoing.request.confirm_admission(self.sent_at, queue),
                Outcome::Run => outgoing.request.assume_run(true),
                Outcome::Unknown => outgoing.request.assume_run(false),
                Outcome::NotRun => outgoing.fail(Cause::Outage, queue),
            }
        }
    }
}

/// The calls that wait for a fence.
#[derive(Default)]
pub(in crate::redis::store) struct DoubtfulCalls(Mutex<Pending>);

#[derive(Default)]
struct Pending {
    calls: VecDeque<DoubtfulCall>,
    request_count: usize,
}

/// Fences that have been sent, one for each call.
pub(super) struct Fences(Vec<DoubtfulCall>);

impl DoubtfulCalls {
    pub(super) fn is_empty(&self) -> bool {
        lock(&self.0).calls.is_empty()
    }

    pub(super) fn push(&self, call: DoubtfulCall, queue: &UnsyncedQueue) {
        debug_assert!(!call.requests.is_empty());
        let mut pending = lock(&self.0);
        if pending.request_count >= MAX_DOUBTFUL_REQUESTS {
            drop(pending);
            return call.resolve(Outcome::Unknown, queue);
        }
        pending.request_count += call.requests.len();
        pending.calls.push_back(call);
    }

    /// Appends fences for the oldest calls whose keys are in `slots` to `commands`. The caller must
    /// call [`Fences::deliver`] on the result.
    pub(super) fn start_fences(&self, slots: &Slots, commands: &mut Vec<u8>) -> Option<Fences> {
        let mut pending = lock(&self.0);
        let mut fenced = Vec::new();
        for call in std::mem::take(&mut pending.calls) {
            if fenced.len() < MAX_FENCES && slots.contains(call.requests[0].request.slot) {
                pending.request_count -= call.requests.len();
                fenced.push(call);
            } else {
                pending.calls.push_back(call);
            }
        }
        drop(pending);
        for call in &fenced {
            let keys = [&call.requests[0].request.stored_key, &call.log_key];
            let lifetime_millis = CALL_LOG_LIFETIME.as_millis() as u64;
            FENCE
                .create_command(false)
                .arg(2)
                .arg(&keys)
                .arg(lifetime_millis)
                .write_packed_command(commands);
        }
        (!fenced.is_empty()).then_some(Fences(fenced))
    }
}

impl Fences {
    pub(super) fn count_replies(&self) -> usize {
        self.0.len()
    }

    /// Resolves each call that has a reply in `replies`, and returns the others to
    /// `doubtful_calls`.
    pub(super) fn deliver(
        self,
        replies: &[Value],
        doubtful_calls: &DoubtfulCalls,
        queue: &UnsyncedQueue,
    ) {
        for (index, call) in self.0.into_iter().enumerate() {
            let log = replies.get(index).and_then(Value::as_sequence);
            let Some(
                &[
                    Value::Int(last_number),
                    Value::Int(mask),
                    Value::Int(last_denial_number),
                ],
            ) = log
            else {
                doubtful_calls.push(call, queue);
                continue;
            };
            let outcome = match call.get_outcome(last_number.cast_unsigned(), mask.cast_unsigned())
            {
                Outcome::Run if last_denial_number.cast_unsigned() < call.number => {
                    Outcome::Admitted
                }
                outcome => outcome,
            };
            call.resolve(outcome, queue);
        }
    }
}
