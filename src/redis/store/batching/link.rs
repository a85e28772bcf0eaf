//! The queue, the connection and the thread for one primary.
//!
//! **States.** The connection is *idle* in the link, *in use* by one thread, or *disconnected*. The
//! link's thread sends the queued requests, with several batches in flight. A caller that finds the
//! connection idle sends its own request. If it may block and the server has low latency, it also
//! waits briefly for the reply. Each of those saves a context switch.
//!
//! The link is *down* after a fault, and while replies are later than the deadline. Requests then
//! fail at once, until a heartbeat's reply arrives in time. Late replies are still read until there
//! is a new connection, because they show what Redis has counted.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::exchange::{Exchange, find_fault};
use super::fence::CallLog;
use super::heartbeat::HEARTBEAT_INTERVAL;
use super::outgoing::{MAX_BATCH_SIZE, OutgoingRequest, add_unsynced_changes};
use super::owner::Owner;
use super::pipeline::{BatchContent, PendingBatch, Pipeline};
use crate::redis::fallback::{Cause, QueueKey};
use crate::redis::store::connection::{Address, Fault, SETUP_TIMEOUT, WakeSignal};
use crate::sync::hint::{AtomicBool, AtomicUsize};
use crate::sync::{Relaxed, lock};

/// With this many requests queued or in flight, a further one goes to the fallback at once.
const MAX_QUEUED_REQUESTS: usize = 16_384;
/// The time between connection attempts.
pub(in crate::redis::store) const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);
/// How long replies may be late before the link is down. A shorter delay affects only the calls
/// that it delays.
const GRACE_PERIOD: Duration = Duration::from_millis(50);

pub(in crate::redis::store) struct Link {
    pub(in crate::redis::store) address: Address,
    /// `is_down` and `is_late` are copies of `LinkState::health`, for readers that take no lock.
    is_down: AtomicBool,
    is_late: AtomicBool,
    in_flight: AtomicUsize,
    state: Mutex<LinkState>,
    wake_signal: WakeSignal,
}

#[derive(Default)]
struct LinkState {
    queue: VecDeque<OutgoingRequest>,
    connection_state: ConnectionState,
    /// A connection that is no longer used for sending, and may still receive replies.
    abandoned: Option<Box<Pipeline>>,
    /// Whether the link's thread must be woken for a new request.
    is_asleep: bool,
    is_closed: bool,
    /// The result of the last attempt, or `None` before the first.
    health: Option<Result<(), Fault>>,
    /// Since when every reply has been late.
    late_since: Option<Instant>,
}

#[derive(Default)]
enum ConnectionState {
    #[default]
    Disconnected,
    Idle(Box<Pipeline>),
    InUse,
}

/// Why a connection is abandoned.
enum DisconnectReason {
    /// Nothing more can be read from the connection.
    Broken(Fault),
    /// The server timed out or replied with an error. Late replies can still be read.
    Unhealthy(Fault),
}

impl Link {
    pub(in crate::redis::store) fn new(address: Address) -> Option<Self> {
        Some(Self {
            address,
            is_down: AtomicBool::new(false),
            is_late: AtomicBool::new(false),
            in_flight: AtomicUsize::new(0),
            state: Mutex::default(),
            wake_signal: WakeSignal::new().ok()?,
        })
    }

    /// Returns why the link accepts no requests, or `None` if it is up.
    pub(in crate::redis::store) fn get_down_cause(&self) -> Option<Cause> {
        if !self.is_down.load(Relaxed) {
            None
        } else if self.is_late.load(Relaxed) {
            Some(Cause::Deadline)
        } else {
            Some(Cause::Outage)
        }
    }

    pub(in crate::redis::store) fn get_health(&self) -> Option<Result<(), Fault>> {
        lock(&self.state).health.clone()
    }

    /// Stops the link's thread, once it has sent the queued requests.
    pub(in crate::redis::store) fn close(&self) {
        lock(&self.state).is_closed = true;
        self.wake_signal.notify();
    }

    /// Queues or sends `requests`. With `may_block_until`, this thread may also wait for the reply.
    pub(in crate::redis::store) fn submit(
        self: &Arc<Self>,
        requests: impl IntoIterator<Item = OutgoingRequest>,
        may_block_until: Option<Instant>,
        owner: &impl Owner,
    ) {
        let mut state = lock(&self.state);
        let was_empty = state.queue.is_empty();
        let mut rejected = Vec::new();
        for outgoing in requests {
            let is_full = state.queue.len() + self.in_flight.load(Relaxed) >= MAX_QUEUED_REQUESTS;
            match self
                .get_down_cause()
                .or(state.is_closed.then_some(Cause::Outage))
                .or(is_full.then_some(Cause::Queue))
            {
                Some(cause) => rejected.push((outgoing, cause)),
                // A leaky bucket can cancel only its last reservation, so the newest is undone
                // first.
                None if outgoing.is_undo() => state.queue.push_front(outgoing),
                None => state.queue.push_back(outgoing),
            }
        }
        match mem::replace(&mut state.connection_state, ConnectionState::InUse) {
            ConnectionState::Idle(mut pipeline)
                if was_empty
                    && (1..=MAX_BATCH_SIZE).contains(&state.queue.len())
                    && pipeline.is_idle() =>
            {
                drop(state);
                let result = self.send_from_caller(&mut pipeline, may_block_until, owner);
                self.release_connection(pipeline, result, owner);
            }
            connection_state => {
                state.connection_state = connection_state;
                self.wake_thread(state);
            }
        }
        for (outgoing, cause) in rejected {
            outgoing.fail(cause, &owner.get_backlog().unsynced);
        }
    }

    fn wake_thread(&self, mut state: MutexGuard<'_, LinkState>) {
        if mem::take(&mut state.is_asleep) {
            drop(state);
            self.wake_signal.notify();
        }
    }

    fn send_from_caller(
        &self,
        pipeline: &mut Pipeline,
        may_block_until: Option<Instant>,
        owner: &impl Owner,
    ) -> Result<(), DisconnectReason> {
        // This finds a connection that the server has closed, before anything is sent on it.
        pipeline
            .connection
            .read()
            .map_err(DisconnectReason::Broken)?;
        self.send_batch(pipeline, owner)?;
        let Some(deadline) = may_block_until.filter(|_| pipeline.pacer.has_low_latency()) else {
            return Ok(());
        };
        pipeline
            .connection
            .wait(None, deadline.min(pipeline.pacer.get_next_send_time()))
            .map_err(DisconnectReason::Broken)?;
        let mut completed = Vec::new();
        let result = self.collect_completed(pipeline, &mut completed, owner);
        self.deliver_batches(completed, owner);
        result
    }

    /// Makes the connection idle again, or abandons it if `result` is an error.
    fn release_connection(
        self: &Arc<Self>,
        pipeline: Box<Pipeline>,
        result: Result<(), DisconnectReason>,
        owner: &impl Owner,
    ) {
        let connection_state = match result {
            Ok(()) => ConnectionState::Idle(pipeline),
            Err(reason) => {
                self.abandon_connection(pipeline, reason, owner);
                ConnectionState::Disconnected
            }
        };
        let mut state = lock(&self.state);
        let has_work = !state.queue.is_empty()
            || state.is_closed
            || !matches!(&connection_state, ConnectionState::Idle(pipeline) if pipeline.is_idle());
        state.connection_state = connection_state;
        if has_work {
            self.wake_thread(state);
        }
    }

    fn abandon_connection(
        self: &Arc<Self>,
        mut pipeline: Box<Pipeline>,
        reason: DisconnectReason,
        owner: &impl Owner,
    ) {
        match reason {
            // Servers close idle connections, and reconnecting then fails no call.
            DisconnectReason::Broken(_) if pipeline.pending_batches.is_empty() => {}
            DisconnectReason::Broken(fault) => {
                self.set_health(Err(fault), owner);
                self.deliver_batches(pipeline.pending_batches.drain(..), owner);
            }
            DisconnectReason::Unhealthy(fault) => {
                self.set_health(Err(fault), owner);
                lock(&self.state).abandoned = Some(pipeline);
            }
        }
    }

    /// Delivers the replies that an abandoned connection has received. With `is_final`, waits
    /// briefly for the others, and then leaves their calls in doubt.
    fn read_late_replies(&self, is_final: bool, owner: &impl Owner) {
        let Some(mut pipeline) = lock(&self.state).abandoned.take() else {
            return;
        };
        let deadline = Instant::now()
            + if is_final {
                GRACE_PERIOD
            } else {
                Duration::ZERO
            };
        loop {
            let has_expired = Instant::now() >= deadline;
            let mut is_open = pipeline.connection.wait(None, deadline).is_ok();
            while let Some(batch) = pipeline.take_completed().transpose() {
                let Ok(batch) = batch else {
                    is_open = false;
                    break;
                };
                self.deliver_batches([batch], owner);
            }
            if pipeline.pending_batches.is_empty() || !is_open || has_expired && is_final {
                return self.deliver_batches(pipeline.pending_batches, owner);
            }
            if has_expired {
                lock(&self.state).abandoned = Some(pipeline);
                return;
            }
        }
    }

    fn set_health(&self, health: Result<(), Fault>, owner: &impl Owner) {
        let health = health.map_err(|fault| fault.with_address(&self.address));
        let mut state = lock(&self.state);
        let old_health = state.health.replace(health.clone());
        if health.is_ok() && !matches!(old_health, Some(Ok(()))) {
            owner.get_backlog().record_recovery(owner.get_clock().now());
        }
        self.is_late.store(
            health.as_ref().is_err_and(|fault| fault.is_timeout),
            Relaxed,
        );
        self.is_down.store(health.is_err(), Relaxed);
        let down_cause = self.get_down_cause();
        let failed_requests = if down_cause.is_some() {
            mem::take(&mut state.queue)
        } else {
            VecDeque::new()
        };
        drop(state);
        owner.handle_health_change(old_health, &health, &self.address);
        for outgoing in failed_requests {
            outgoing.fail(
                down_cause.unwrap_or(Cause::Outage),
                &owner.get_backlog().unsynced,
            );
        }
    }

    /// Connects, sends and reads until the link is closed. The link's thread runs this.
    pub(in crate::redis::store) fn run(self: &Arc<Self>, owner: &impl Owner) {
        let mut next_attempt_at = Instant::now();
        loop {
            let mut state = lock(&self.state);
            let now = Instant::now();
            let is_done =
                state.is_closed && (state.queue.is_empty() || self.get_down_cause().is_some());
            let wake_at = match mem::replace(&mut state.connection_state, ConnectionState::InUse) {
                ConnectionState::InUse => now + HEARTBEAT_INTERVAL,
                ConnectionState::Disconnected if is_done => {
                    drop(state);
                    return self.read_late_replies(true, owner);
                }
                ConnectionState::Disconnected
                    if now >= next_attempt_at || self.get_down_cause().is_none() =>
                {
                    drop(state);
                    let connection = owner.connect(&self.address);
                    self.read_late_replies(connection.is_ok(), owner);
                    next_attempt_at = Instant::now() + RECONNECT_INTERVAL;
                    let connection_state = match connection {
                        Ok(connection) => ConnectionState::Idle(Pipeline::new(connection)),
                        Err(fault) => {
                            self.set_health(Err(fault), owner);
                            ConnectionState::Disconnected
                        }
                    };
                    lock(&self.state).connection_state = connection_state;
                    continue;
                }
                ConnectionState::Disconnected => {
                    state.connection_state = ConnectionState::Disconnected;
                    next_attempt_at
                }
                ConnectionState::Idle(mut pipeline)
                    if is_done && pipeline.pending_batches.is_empty() =>
                {
                    drop(state);
                    let (heartbeat, registration) = owner.get_heartbeat(&self.address);
                    let mut commands = Vec::new();
                    heartbeat.write_departure(&registration, &mut commands);
                    // If this fails, the registration expires.
                    let _ = pipeline.connection.send(&commands, now + GRACE_PERIOD);
                    return;
                }
                ConnectionState::Idle(mut pipeline) => match pipeline.next_heartbeat_at {
                    Some(due_at)
                        if due_at > now
                            && pipeline.pending_batches.is_empty()
                            && state.queue.is_empty() =>
                    {
                        state.connection_state = ConnectionState::Idle(pipeline);
                        due_at
                    }
                    _ => {
                        drop(state);
                        let result = self.drain_queue(&mut pipeline, owner);
                        self.release_connection(pipeline, result, owner);
                        continue;
                    }
                },
            };
            state.is_asleep = true;
            drop(state);
            self.wake_signal.wait(wake_at);
            lock(&self.state).is_asleep = false;
        }
    }

    /// Sends and reads until nothing is queued or in flight.
    fn drain_queue(
        &self,
        pipeline: &mut Pipeline,
        owner: &impl Owner,
    ) -> Result<(), DisconnectReason> {
        let timeout = owner.get_timeout();
        let mut completed = Vec::new();
        let mut read_result = pipeline.connection.read();
        loop {
            let result = self
                .collect_completed(pipeline, &mut completed, owner)
                .and(read_result.map_err(DisconnectReason::Broken));
            // The next batch is sent before the last is delivered, so that Redis works meanwhile.
            let is_overdue = |batch: &PendingBatch| batch.sent_at.elapsed() > timeout;
            let has_more_to_undo = completed
                .iter()
                .chain(pipeline.pending_batches.front())
                .any(is_overdue)
                && lock(&self.state)
                    .queue
                    .front()
                    .is_some_and(OutgoingRequest::is_undo);
            let result =
                result.and_then(|()| self.send_due_batches(pipeline, !has_more_to_undo, owner));
            self.deliver_batches(completed.drain(..), owner);
            result?;

            let mut state = lock(&self.state);
            let now = Instant::now();
            let oldest_sent_at = match pipeline.pending_batches.front() {
                Some(batch) => batch.sent_at,
                None if state.queue.is_empty() => return Ok(()),
                None => now,
            };
            let down_at = oldest_sent_at + timeout + GRACE_PERIOD;
            let lost_at = oldest_sent_at + SETUP_TIMEOUT.max(timeout + GRACE_PERIOD);
            let next_send_at = if pipeline.pending_batches.is_empty() {
                now
            } else {
                pipeline.pacer.get_next_send_time()
            };
            state.is_asleep = state.queue.is_empty() && next_send_at <= now;
            let send_at = (!state.is_asleep).then_some(next_send_at);
            let is_closed = state.is_closed;
            drop(state);
            let reply_deadline = if self.get_down_cause().is_some() {
                lost_at
            } else {
                down_at
            };
            let wake_at = [send_at, pipeline.next_heartbeat_at]
                .into_iter()
                .flatten()
                .fold(reply_deadline, Instant::min);
            read_result = pipeline.connection.wait(Some(&self.wake_signal), wake_at);
            // Only a reply that was still missing when `now` was read counts as a timeout.
            if pipeline
                .pending_batches
                .front()
                .is_some_and(|batch| batch.sent_at == oldest_sent_at)
                && now >= reply_deadline
            {
                if now >= lost_at || is_closed {
                    return Err(DisconnectReason::Unhealthy(Fault::timeout()));
                }
                self.set_health(Err(Fault::timeout()), owner);
            }
        }
    }

    fn send_due_batches(
        &self,
        pipeline: &mut Pipeline,
        may_send_requests: bool,
        owner: &impl Owner,
    ) -> Result<(), DisconnectReason> {
        let now = Instant::now();
        if !may_send_requests {
            pipeline.pacer.record_send(now);
        } else if pipeline.pending_batches.is_empty() || now >= pipeline.pacer.get_next_send_time()
        {
            while self.send_batch(pipeline, owner)? == MAX_BATCH_SIZE {}
        }
        let has_own_work = pipeline.is_heartbeat_due(now) || pipeline.sync_cursor.is_some();
        if has_own_work && lock(&self.state).is_closed {
            // A closed link's server may be a demoted primary, which must not receive the backlog.
            pipeline.next_heartbeat_at = Some(now + HEARTBEAT_INTERVAL);
            pipeline.sync_cursor = None;
        }
        if pipeline.is_heartbeat_due(now) {
            self.send_heartbeat(pipeline, now, owner)
                .map_err(DisconnectReason::Broken)?;
        }
        let has_changes_in_flight = |pipeline: &Pipeline| {
            pipeline
                .pending_batches
                .iter()
                .any(|batch| matches!(batch.content, BatchContent::Changes(_)))
        };
        // One batch at a time keeps a caller's request from waiting behind many.
        while pipeline.sync_cursor.is_some()
            && self.get_down_cause().is_none()
            && !has_changes_in_flight(pipeline)
        {
            let slots = owner.get_slots(&self.address);
            let queue = &owner.get_backlog().unsynced;
            let changes = queue.take_batch(
                &mut pipeline.sync_cursor,
                |slot| slots.contains(slot),
                MAX_BATCH_SIZE,
            );
            self.in_flight.fetch_add(changes.len(), Relaxed);
            self.send_requests(
                pipeline,
                changes.into_iter().map(OutgoingRequest::from).collect(),
                BatchContent::Changes,
                owner,
            )?;
        }
        Ok(())
    }

    /// Sends any fences, and then a heartbeat, unless the link is idle and none is due.
    fn send_heartbeat(
        &self,
        pipeline: &mut Pipeline,
        now: Instant,
        owner: &impl Owner,
    ) -> Result<(), Fault> {
        let (heartbeat, registration) = owner.get_heartbeat(&self.address);
        let backlog = owner.get_backlog();
        let has_traffic = mem::take(&mut pipeline.has_sent_requests);
        if has_traffic {
            owner.record_traffic();
        }
        let is_busy = has_traffic || self.get_down_cause().is_some() || !backlog.is_empty();
        let mut commands = Vec::new();
        if let Some(fences) = backlog
            .doubtful_calls
            .start_fences(&registration.slots, &mut commands)
        {
            // The fences may close this connection's own call log.
            pipeline.call_log = CallLog::new();
            pipeline.send(
                BatchContent::Fences(fences),
                &mem::take(&mut commands),
                now,
                now + SETUP_TIMEOUT,
            )?;
        }
        let Some(sent_heartbeat) =
            pipeline
                .schedule
                .start_heartbeat(heartbeat, &registration, is_busy, &mut commands)
        else {
            pipeline.next_heartbeat_at = Some(now + HEARTBEAT_INTERVAL);
            return Ok(());
        };
        pipeline.next_heartbeat_at = None;
        pipeline.send(
            BatchContent::Heartbeat(sent_heartbeat),
            &commands,
            now,
            now + SETUP_TIMEOUT,
        )
    }

    /// Sends one batch from the queue, and returns how many requests it took.
    fn send_batch(
        &self,
        pipeline: &mut Pipeline,
        owner: &impl Owner,
    ) -> Result<usize, DisconnectReason> {
        let mut state = lock(&self.state);
        let count = state.queue.len().min(MAX_BATCH_SIZE);
        if count == 0 {
            return Ok(0);
        }
        let requests = state.queue.drain(..count).collect();
        self.in_flight.fetch_add(count, Relaxed);
        drop(state);
        let requests = add_unsynced_changes(requests, &owner.get_backlog().unsynced);
        self.in_flight
            .fetch_add(requests.len().wrapping_sub(count), Relaxed);
        self.send_requests(pipeline, requests, BatchContent::Exchange, owner)?;
        Ok(count)
    }

    /// Sends `requests`, which `in_flight` already counts.
    fn send_requests(
        &self,
        pipeline: &mut Pipeline,
        requests: Vec<OutgoingRequest>,
        create_content: fn(Exchange) -> BatchContent,
        owner: &impl Owner,
    ) -> Result<(), DisconnectReason> {
        let count = requests.len();
        let mut commands = Vec::new();
        let now = Instant::now();
        let exchange = Exchange::new(requests, &mut pipeline.call_log, owner, &mut commands);
        self.in_flight.fetch_sub(count - exchange.len(), Relaxed);
        pipeline.has_sent_requests |= count > 0;
        pipeline.pacer.record_send(now);
        let deadline = now + owner.get_timeout() + GRACE_PERIOD;
        pipeline
            .send(create_content(exchange), &commands, now, deadline)
            .map_err(DisconnectReason::Broken)
    }

    /// Moves the batches whose replies have been read to `completed`, and updates the link's health
    /// from them. The link is thus already down when a caller sees one of them fail.
    fn collect_completed(
        &self,
        pipeline: &mut Pipeline,
        completed: &mut Vec<PendingBatch>,
        owner: &impl Owner,
    ) -> Result<(), DisconnectReason> {
        while let Some(batch) = pipeline
            .take_completed()
            .map_err(DisconnectReason::Broken)?
        {
            if let BatchContent::Fences(_) = batch.content {
                // The fenced calls' changes must be queued again before the link is up. The
                // heartbeat that follows shows any fault.
                self.deliver_batches([batch], owner);
                continue;
            }
            let now = Instant::now();
            let fault = find_fault(&batch.replies);
            let round_trip = now - batch.sent_at;
            let is_heartbeat = matches!(batch.content, BatchContent::Heartbeat(_));
            pipeline.pacer.record_round_trip(round_trip, now);
            if let BatchContent::Heartbeat(sent_heartbeat) = &batch.content {
                pipeline
                    .schedule
                    .finish_heartbeat(sent_heartbeat, &batch.replies, now);
                if owner.get_backlog().unsynced.len() > 0 {
                    pipeline.sync_cursor.get_or_insert_with(QueueKey::default);
                }
                pipeline.next_heartbeat_at = Some(batch.sent_at + HEARTBEAT_INTERVAL);
            }
            // Behind a proxy, the other shards may be healthy.
            let is_partial =
                || owner.is_proxy() && (!is_heartbeat || find_fault(&batch.replies[..1]).is_none());
            match fault {
                Some(fault) if is_partial() => {
                    owner.record_partial_failure(fault.with_address(&self.address))
                }
                Some(fault) => {
                    self.set_health(Err(fault.clone()), owner);
                    completed.push(batch);
                    return Err(DisconnectReason::Unhealthy(fault));
                }
                None => {}
            }
            completed.push(batch);
            self.record_latency(round_trip, is_heartbeat, now, owner);
        }
        Ok(())
    }

    fn record_latency(
        &self,
        round_trip: Duration,
        is_heartbeat: bool,
        now: Instant,
        owner: &impl Owner,
    ) {
        let mut state = lock(&self.state);
        let is_up = matches!(state.health, Some(Ok(())));
        let is_late = round_trip > owner.get_timeout();
        state.late_since = is_late.then(|| state.late_since.unwrap_or(now));
        let has_persisted = state
            .late_since
            .is_some_and(|since| now >= since + GRACE_PERIOD);
        drop(state);
        if is_late && (has_persisted || !is_up) {
            self.set_health(Err(Fault::high_latency(round_trip)), owner);
        } else if !is_late && is_heartbeat && !is_up {
            self.set_health(Ok(()), owner);
        }
    }

    fn deliver_batches(
        &self,
        pending_batches: impl IntoIterator<Item = PendingBatch>,
        owner: &impl Owner,
    ) {
        let backlog = owner.get_backlog();
        for PendingBatch {
            content, replies, ..
        } in pending_batches
        {
            match content {
                BatchContent::Exchange(exchange) | BatchContent::Changes(exchange) => {
                    self.in_flight.fetch_sub(exchange.len(), Relaxed);
                    exchange.deliver(&replies, owner, |follow_up| {
                        owner.send_follow_up(follow_up, &self.address)
                    });
                }
                BatchContent::Fences(fences) => {
                    fences.deliver(&replies, &backlog.doubtful_calls, &backlog.unsynced)
                }
                BatchContent::Heartbeat(_) => {}
            }
        }
    }
}
