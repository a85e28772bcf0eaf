//! One batch: encodes requests as script calls, and completes them with the replies.
//!
//! **Invariant.** A request is sent again only after a reply or a [fence](super::fence) has shown
//! that it did not run.

use std::time::Instant;

use redis::{ServerError, Value};

use super::fence::{CallLog, DoubtfulCall, LogEntry};
use super::outgoing::{FollowUp, OutgoingRequest};
use super::owner::Owner;
use crate::redis::fallback::{Cause, SendTime, UnsyncedQueue};
use crate::redis::script::{Batch, Replies};
use crate::redis::store::connection::{Fault, is_redirection};
use crate::redis::store::routing::ExtraKeys;

/// A migrating slot needs three attempts, including one to load the script. More than this many is
/// a redirection loop.
const MAX_ATTEMPTS: u8 = 8;

/// The requests of one batch, and the script calls that carry them.
pub(super) struct Exchange {
    requests: Vec<OutgoingRequest>,
    calls: Vec<ScriptCall>,
    send_time: SendTime,
}

struct ScriptCall {
    /// How many consecutive requests of the batch this call carries.
    request_count: usize,
    log_entry: Option<LogEntry>,
}

impl Exchange {
    /// Takes those `requests` that are still needed, and appends their script calls to `commands`.
    /// The caller must call [`deliver`](Self::deliver) on the result.
    pub(super) fn new(
        mut requests: Vec<OutgoingRequest>,
        log: &mut CallLog,
        owner: &impl Owner,
        commands: &mut Vec<u8>,
    ) -> Self {
        requests.retain_mut(OutgoingRequest::prepare);
        // The sort is stable, so each key's requests stay in order.
        requests.sort_by(|a, b| a.get_sort_key().cmp(&b.get_sort_key()));
        let clock = owner.get_clock();
        let can_mix_keys = owner.can_mix_keys();
        let extra_keys = owner.get_extra_keys();
        let sent_at = clock.now();
        let mut calls = Vec::new();
        for call in requests.chunk_by(|a, b| b.can_share_call(a, can_mix_keys)) {
            let extra_keys = if call[0].needs_single_key {
                ExtraKeys::None
            } else {
                extra_keys
            };
            let log_entry = match extra_keys {
                ExtraKeys::Any => Some(log.allocate_entry(None)),
                ExtraKeys::SameSlot if call.iter().any(OutgoingRequest::is_unconditional) => {
                    Some(log.allocate_entry(Some(call[0].request.slot)))
                }
                _ => None,
            };
            let log_key = log_entry.map(|entry| entry.get_log_key(owner.get_prefix()));
            if call[0].needs_asking {
                redis::cmd("ASKING").write_packed_command(commands);
            }
            let is_cached = !call.iter().any(|outgoing| outgoing.needs_source);
            let named_entry = log_key.as_deref().zip(log_entry.map(|entry| entry.number));
            encode_call(call, extra_keys, sent_at)
                .to_command(is_cached, clock.get_manual_time(), named_entry)
                .write_packed_command(commands);
            calls.push(ScriptCall {
                request_count: call.len(),
                log_entry,
            });
        }
        Self {
            requests,
            calls,
            send_time: SendTime {
                sent_at,
                is_fleet_syncing: owner.get_backlog().is_fleet_syncing(sent_at),
            },
        }
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    pub(super) fn count_replies(&self) -> usize {
        let mut index = 0;
        let mut count = 0;
        for call in &self.calls {
            count += 1 + usize::from(self.requests[index].needs_asking);
            index += call.request_count;
        }
        count
    }

    /// Completes or fails every request, or passes it to `send_follow_up`. After a fault, `replies`
    /// may be incomplete.
    pub(super) fn deliver(
        self,
        replies: &[Value],
        owner: &impl Owner,
        mut send_follow_up: impl FnMut(FollowUp),
    ) {
        let mut requests = self.requests.into_iter();
        let mut replies = replies.iter();
        let queue = &owner.get_backlog().unsynced;
        for ScriptCall {
            request_count,
            log_entry,
        } in self.calls
        {
            let call = &requests.as_slice()[..request_count];
            let cause = match replies.nth(call[0].needs_asking.into()) {
                Some(Value::BulkString(bytes)) => {
                    if complete_requests(call, bytes, self.send_time, queue, &mut send_follow_up) {
                        requests.nth(request_count - 1);
                        continue;
                    }
                    Cause::Error
                }
                Some(Value::ServerError(error)) if !may_have_run(error) => {
                    for outgoing in requests.by_ref().take(request_count) {
                        if let Some(outgoing) = prepare_retry(outgoing, error, queue) {
                            send_follow_up(FollowUp::Retry(outgoing, error.clone()));
                        }
                    }
                    continue;
                }
                Some(Value::ServerError(_)) => Cause::Error,
                _ => Cause::Outage,
            };
            let requests = requests.by_ref().take(request_count).collect();
            fail_in_doubt(requests, cause, log_entry, self.send_time.sent_at, owner);
        }
    }
}

fn encode_call(call: &[OutgoingRequest], extra_keys: ExtraKeys, now: u64) -> Batch<'_> {
    let mut batch = Batch::new(extra_keys != ExtraKeys::None);
    for group in call.chunk_by(|a, b| a.group == b.group) {
        let is_evaluated = group[0].group != 0;
        if is_evaluated {
            for (index, outgoing) in group.iter().enumerate() {
                batch.add_key(
                    &outgoing.request.stored_key,
                    &outgoing.request.plan.rule_list,
                    now,
                );
                outgoing.add_charges(&mut batch);
                batch.add_evaluation(outgoing.request.operation.get_cost(), index == 0);
            }
        }
        for same_key_requests in group.chunk_by(OutgoingRequest::has_same_key) {
            batch.add_key(
                &same_key_requests[0].request.stored_key,
                &same_key_requests[0].request.plan.rule_list,
                now,
            );
            for outgoing in same_key_requests {
                if !is_evaluated {
                    outgoing.add_charges(&mut batch);
                }
                batch.add_operation(
                    &outgoing.request.operation,
                    now,
                    outgoing.request.get_unsynced_lockout_nanos(),
                );
            }
        }
    }
    batch
}

/// Fails the `requests` of a script call that may have run, and queues the call for a fence if it
/// has a `log_entry`.
fn fail_in_doubt(
    requests: Vec<OutgoingRequest>,
    cause: Cause,
    log_entry: Option<LogEntry>,
    sent_at: u64,
    owner: &impl Owner,
) {
    let backlog = owner.get_backlog();
    for outgoing in &requests {
        outgoing.request.fail_in_doubt(cause);
        if log_entry.is_none() {
            outgoing.request.assume_run(false);
        }
    }
    if let Some(entry) = log_entry {
        let log_key = entry.get_log_key(owner.get_prefix());
        let failed_at = Instant::now();
        let call = DoubtfulCall {
            requests,
            log_key,
            number: entry.number,
            has_error_reply: cause == Cause::Error,
            sent_at,
            failed_at,
        };
        backlog.doubtful_calls.push(call, &backlog.unsynced);
    }
}

fn can_retry(error: &ServerError) -> bool {
    is_redirection(error) || error.code() == "NOSCRIPT"
}

fn may_have_run(error: &ServerError) -> bool {
    !can_retry(error) && Fault::from(error).may_have_run
}

/// Returns the first server fault in `replies`, ignoring errors that only need a retry.
pub(super) fn find_fault(replies: &[Value]) -> Option<Fault> {
    replies.iter().find_map(|reply| match reply {
        Value::BulkString(_) | Value::Int(_) | Value::Array(_) | Value::Okay => None,
        Value::ServerError(error) => (!can_retry(error)).then(|| error.into()),
        _ => Some(Fault::outage(
            "the reply has a type that the script does not return",
        )),
    })
}

/// Completes `requests` with the script's result. Returns false, and completes none, if `bytes`
/// cannot be parsed.
fn complete_requests(
    requests: &[OutgoingRequest],
    bytes: &[u8],
    send_time: SendTime,
    queue: &UnsyncedQueue,
    send_follow_up: &mut impl FnMut(FollowUp),
) -> bool {
    let mut replies = Replies::new(bytes);
    let parse_reply = |outgoing: &OutgoingRequest| {
        replies
            .as_mut()?
            .take_reply(outgoing.request.plan.get_rate_count())
    };
    let Some(replies) = requests.iter().map(parse_reply).collect::<Option<Vec<_>>>() else {
        return false;
    };
    // Every reply is recorded before any caller wakes, so that its next call sees them all.
    for (index, (outgoing, reply)) in requests.iter().zip(&replies).enumerate() {
        let is_last = requests
            .get(index + 1)
            .is_none_or(|next| !next.has_same_key(outgoing));
        outgoing.request.record_reply(reply, send_time, is_last);
    }
    for (outgoing, reply) in requests.iter().zip(&replies) {
        if let Some(correction) = outgoing.request.complete(reply, send_time.sent_at, queue) {
            send_follow_up(FollowUp::Correction(correction));
        }
    }
    true
}

/// Returns `outgoing` if it can be retried after `error`, which shows that it did not run.
/// Otherwise fails it.
fn prepare_retry(
    mut outgoing: OutgoingRequest,
    error: &ServerError,
    queue: &UnsyncedQueue,
) -> Option<OutgoingRequest> {
    outgoing.restore_unsynced_usage();
    outgoing.group = 0;
    outgoing.needs_single_key |= error.code() == "TRYAGAIN";
    outgoing.attempt_count += 1;
    outgoing.needs_source = error.code() == "NOSCRIPT";
    if can_retry(error) && outgoing.attempt_count < MAX_ATTEMPTS && outgoing.request.mark_queued() {
        return Some(outgoing);
    }
    outgoing.fail(Cause::Error, queue);
    None
}
