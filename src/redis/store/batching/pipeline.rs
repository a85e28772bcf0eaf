//! A connection, with the batches that await replies on it. Replies arrive in the order of the
//! commands.

use std::collections::VecDeque;
use std::time::Instant;

use redis::Value;

use super::exchange::Exchange;
use super::fence::{CallLog, Fences};
use super::heartbeat::{HeartbeatSchedule, SentHeartbeat};
use super::pacer::Pacer;
use crate::redis::fallback::QueueKey;
use crate::redis::store::connection::{Connection, Fault};

pub(super) enum BatchContent {
    Exchange(Exchange),
    /// An exchange from a pass over the unsynced queue.
    Changes(Exchange),
    Heartbeat(SentHeartbeat),
    Fences(Fences),
}

/// Commands that were sent together, and their replies so far.
pub(super) struct PendingBatch {
    pub(super) content: BatchContent,
    pub(super) sent_at: Instant,
    pub(super) replies: Vec<Value>,
    expected_reply_count: usize,
}

pub(super) struct Pipeline {
    pub(super) connection: Box<Connection>,
    pub(super) pacer: Pacer,
    pub(super) pending_batches: VecDeque<PendingBatch>,
    /// When the next heartbeat is due, or `None` while one is in flight.
    pub(super) next_heartbeat_at: Option<Instant>,
    pub(super) schedule: HeartbeatSchedule,
    /// Whether any request has been sent since a heartbeat was last considered.
    pub(super) has_sent_requests: bool,
    pub(super) call_log: CallLog,
    /// The position of the current pass over the unsynced queue, or `None` between passes.
    pub(super) sync_cursor: Option<QueueKey>,
}

impl Pipeline {
    pub(super) fn new(connection: Box<Connection>) -> Box<Self> {
        let opened_at = Instant::now();
        let pacer = Pacer::new(opened_at);
        let pending_batches = VecDeque::new();
        Box::new(Self {
            connection,
            pacer,
            pending_batches,
            next_heartbeat_at: Some(opened_at),
            schedule: HeartbeatSchedule::new(opened_at),
            has_sent_requests: false,
            call_log: CallLog::new(),
            sync_cursor: None,
        })
    }

    pub(super) fn is_heartbeat_due(&self, now: Instant) -> bool {
        self.next_heartbeat_at.is_some_and(|due_at| due_at <= now)
    }

    /// Whether nothing is in flight, and no heartbeat is due.
    pub(super) fn is_idle(&self) -> bool {
        self.pending_batches.is_empty() && !self.is_heartbeat_due(Instant::now())
    }

    /// Sends `commands` for `content`. The batch is pending even if the write fails.
    pub(super) fn send(
        &mut self,
        content: BatchContent,
        commands: &[u8],
        now: Instant,
        deadline: Instant,
    ) -> Result<(), Fault> {
        let expected_reply_count = match &content {
            BatchContent::Exchange(exchange) | BatchContent::Changes(exchange) => {
                exchange.count_replies()
            }
            BatchContent::Fences(fences) => fences.count_replies(),
            BatchContent::Heartbeat(sent_heartbeat) => sent_heartbeat.count_replies(),
        };
        if expected_reply_count == 0 {
            return Ok(());
        }
        self.pending_batches.push_back(PendingBatch {
            content,
            sent_at: now,
            replies: Vec::with_capacity(expected_reply_count),
            expected_reply_count,
        });
        self.connection.send(commands, deadline)
    }

    /// Removes and returns the oldest batch, once all its replies have been read.
    pub(super) fn take_completed(&mut self) -> Result<Option<PendingBatch>, Fault> {
        while let Some(reply) = self.connection.take_reply()? {
            let create_fault = || Fault::outage("the server sent a reply with no command pending");
            let batch = self.pending_batches.front_mut().ok_or_else(create_fault)?;
            batch.replies.push(reply);
            if batch.replies.len() == batch.expected_reply_count {
                return Ok(self.pending_batches.pop_front());
            }
        }
        Ok(None)
    }
}
