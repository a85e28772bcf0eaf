//! The one queue of the changes that a node knows of and Redis has not received.
//!
//! A change is a [`SharedRequest`] that no caller waits for. It is put here when it cannot be sent,
//! or is known not to have run. It leaves with its key's next request, or with the pass over the
//! queue that follows each heartbeat.
//!
//! **Invariant.** A key's changes leave in the order in which they were made, and its
//! [`ScriptOperation::Sync`] requests after those. A reset clears the key's usage in the ledger and
//! voids its `Sync` requests, so what one finds there has followed every queued reset.
//!
//! **Bound.** At most [`MAX_UNSYNCED_CHANGES`] wait. Beyond that a change is dropped and counted.
//! Usage stays in the ledger even so, and is charged with the key's next call.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::SharedRequest;
use super::resets::PendingResets;
use super::ticket::{Ticket, Tickets};
use crate::redis::script::{SLOT_COUNT, ScriptOperation, SyncRecord};
use crate::sync::hint::{AtomicU64, AtomicUsize};
use crate::sync::{Relaxed, lock};

/// At about 600 bytes each, a full queue takes 150 MB.
pub(in crate::redis) const MAX_UNSYNCED_CHANGES: usize = 250_000;
/// Each shard has a range of cluster slots, so that purging one holds up few calls, and briefly.
const SHARD_COUNT: usize = 64;
/// A shard is purged of obsolete changes at most this often.
const PURGE_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps purging to a tenth of one core.
const IDLE_TIME_PER_PURGE_TIME: u32 = 10;

/// A key's cluster slot and stored name.
pub(in crate::redis) type QueueKey = (u16, Vec<u8>);

pub(in crate::redis) struct UnsyncedQueue {
    shards: [Mutex<Shard>; SHARD_COUNT],
    /// How many changes the shards have. It changes under their locks, and is read without them
    /// only as a hint.
    change_count: AtomicUsize,
    /// A statistic, so relaxed ordering is enough.
    dropped_count: AtomicU64,
    tickets: Arc<Mutex<Tickets>>,
    pub(super) resets: PendingResets,
}

#[derive(Default)]
struct Shard {
    keys: BTreeMap<QueueKey, KeyChanges>,
    next_purge_at: Option<Instant>,
    /// Whether nothing will send its changes any more.
    is_closed: bool,
}

#[derive(Default)]
struct KeyChanges {
    /// Sorted by [`get_rank`].
    corrections: VecDeque<Arc<SharedRequest>>,
    /// Usually one for each plan under which the fallback has admitted the key.
    syncs: VecDeque<Arc<SharedRequest>>,
}

impl KeyChanges {
    fn len(&self) -> usize {
        self.corrections.len() + self.syncs.len()
    }

    /// Moves changes to `out`, in order, until that has `max_len`.
    fn drain_into(&mut self, out: &mut Vec<Arc<SharedRequest>>, max_len: usize) {
        while out.len() < max_len
            && let Some(request) = self
                .corrections
                .pop_front()
                .or_else(|| self.syncs.pop_front())
        {
            out.push(request);
        }
    }
}

fn get_shard_index(slot: u16) -> usize {
    usize::from(slot) * SHARD_COUNT / SLOT_COUNT
}

/// Orders a key's corrections. A leaky bucket can cancel only its last reservation, so rollbacks
/// are first, from the newest.
fn get_rank(request: &SharedRequest) -> i64 {
    let sequence = request.sequence.cast_signed();
    if let ScriptOperation::Undo(..) = request.operation {
        -sequence
    } else {
        sequence
    }
}

fn get_queue_key(request: &SharedRequest) -> QueueKey {
    (request.slot, request.stored_key.clone())
}

impl UnsyncedQueue {
    pub(in crate::redis) fn new() -> Self {
        Self {
            shards: std::array::from_fn(|_| Mutex::default()),
            change_count: AtomicUsize::new(0),
            dropped_count: AtomicU64::new(0),
            tickets: Arc::default(),
            resets: PendingResets::default(),
        }
    }

    pub(in crate::redis) fn len(&self) -> usize {
        self.change_count.load(Relaxed)
    }

    /// Returns how many changes have been dropped.
    pub(in crate::redis) fn get_dropped_count(&self) -> u64 {
        self.dropped_count.load(Relaxed)
    }

    pub(in crate::redis) fn count_dropped_change(&self) {
        self.dropped_count.fetch_add(1, Relaxed);
    }

    pub(in crate::redis) fn open_ticket(&self) -> Ticket {
        Ticket::open(&self.tickets)
    }

    pub(in crate::redis) fn get_last_ticket_number(&self) -> u64 {
        lock(&self.tickets).last_number
    }

    /// Returns whether every change up to the ticket with that `number` has been confirmed or
    /// dropped.
    pub(in crate::redis) fn is_confirmed_up_to(&self, number: u64) -> bool {
        lock(&self.tickets)
            .open
            .first()
            .is_none_or(|&oldest| oldest > number)
    }

    /// Returns how many changes are queued or in flight.
    pub(in crate::redis) fn count_unconfirmed(&self) -> usize {
        lock(&self.tickets).open.len()
    }

    /// Drops every change, now and from now on.
    pub(in crate::redis) fn close(&self) {
        for shard in &self.shards {
            let old_shard = std::mem::replace(
                &mut *lock(shard),
                Shard {
                    is_closed: true,
                    ..Shard::default()
                },
            );
            self.change_count
                .fetch_sub(old_shard.keys.values().map(KeyChanges::len).sum(), Relaxed);
        }
    }

    /// Queues `request`, which no caller waits for.
    pub(in crate::redis) fn push(&self, request: Arc<SharedRequest>) {
        let mut shard = lock(&self.shards[get_shard_index(request.slot)]);
        self.insert(&mut shard, request);
    }

    /// Makes sure that an [`ScriptOperation::Sync`] is queued for the key and the plan of
    /// `request`, and returns its record. Call it after changing the ledger. With `has_lockout`,
    /// the fallback has locked the key out.
    pub(super) fn push_sync(&self, request: &SharedRequest, has_lockout: bool) -> Arc<SyncRecord> {
        let mut shard = lock(&self.shards[get_shard_index(request.slot)]);
        let syncs = shard
            .keys
            .get(&get_queue_key(request))
            .map(|changes| &changes.syncs);
        let queued_record = syncs
            .into_iter()
            .flatten()
            .find_map(|sync| match &sync.operation {
                ScriptOperation::Sync(record) if sync.plan.id == request.plan.id => {
                    Some(record.clone())
                }
                _ => None,
            });
        let record = queued_record.unwrap_or_else(|| {
            let record = Arc::<SyncRecord>::default();
            self.insert(
                &mut shard,
                request
                    .create_correction(ScriptOperation::Sync(record.clone()), self.open_ticket()),
            );
            record
        });
        if has_lockout {
            record.add_lockout();
        }
        record
    }

    /// Drops the [`ScriptOperation::Sync`] requests for the key of `reset`, whose usage that has
    /// cleared from the ledger.
    pub(super) fn void_syncs(&self, reset: &SharedRequest) {
        let key = get_queue_key(reset);
        let mut shard = lock(&self.shards[get_shard_index(reset.slot)]);
        let Some(changes) = shard.keys.get_mut(&key) else {
            return;
        };
        self.change_count.fetch_sub(changes.syncs.len(), Relaxed);
        for sync in changes.syncs.drain(..) {
            sync.void_sync_record();
        }
        if changes.len() == 0 {
            shard.keys.remove(&key);
        }
    }

    fn insert(&self, shard: &mut Shard, request: Arc<SharedRequest>) {
        debug_assert!(request.operation.is_correction());
        if shard.is_closed {
            return;
        }
        // A long outage would otherwise fill the queue with keys whose usage has drained.
        if self.len() >= MAX_UNSYNCED_CHANGES / 8
            && shard
                .next_purge_at
                .is_none_or(|time| Instant::now() >= time)
        {
            self.purge(shard);
        }
        let increment = |count: usize| (count < MAX_UNSYNCED_CHANGES).then_some(count + 1);
        if self
            .change_count
            .try_update(Relaxed, Relaxed, increment)
            .is_err()
        {
            return self.count_dropped_change();
        }
        let changes = shard.keys.entry(get_queue_key(&request)).or_default();
        if let ScriptOperation::Sync(_) = request.operation {
            changes.syncs.reserve_exact(1);
            changes.syncs.push_back(request);
        } else {
            let corrections = &mut changes.corrections;
            let index = corrections.partition_point(|other| get_rank(other) < get_rank(&request));
            corrections.insert(index, request);
        }
    }

    fn purge(&self, shard: &mut Shard) {
        let start = Instant::now();
        shard.keys.retain(|_, changes| {
            let old_len = changes.syncs.len();
            changes.syncs.retain(|sync| sync.has_anything_to_sync());
            self.change_count
                .fetch_sub(old_len - changes.syncs.len(), Relaxed);
            changes.len() > 0
        });
        // On a slow machine, a fixed interval would end before every shard had been purged, and
        // then every insert would purge.
        let interval =
            PURGE_INTERVAL.max(start.elapsed() * SHARD_COUNT as u32 * IDLE_TIME_PER_PURGE_TIME);
        shard.next_purge_at = Some(start + interval);
    }

    /// Moves up to `max_count` of the changes for the key of `request` to `out`, and returns
    /// whether that left none.
    pub(in crate::redis) fn take_for_key(
        &self,
        request: &SharedRequest,
        out: &mut Vec<Arc<SharedRequest>>,
        max_count: usize,
    ) -> bool {
        if self.len() == 0 {
            return true;
        }
        let key = get_queue_key(request);
        let old_len = out.len();
        let mut shard = lock(&self.shards[get_shard_index(request.slot)]);
        let Some(changes) = shard.keys.get_mut(&key) else {
            return true;
        };
        changes.drain_into(out, old_len + max_count);
        self.change_count.fetch_sub(out.len() - old_len, Relaxed);
        let is_empty = changes.len() == 0;
        if is_empty {
            shard.keys.remove(&key);
        }
        is_empty
    }

    /// Takes up to `max_count` changes, of the keys from `cursor` on whose slots `has_slot`
    /// accepts. It moves the cursor past them, or to `None` at the end of the queue.
    pub(in crate::redis) fn take_batch(
        &self,
        cursor: &mut Option<QueueKey>,
        has_slot: impl Fn(u16) -> bool,
        max_count: usize,
    ) -> Vec<Arc<SharedRequest>> {
        let mut batch = Vec::new();
        let Some(start) = cursor.take() else {
            return batch;
        };
        for shard in &self.shards[get_shard_index(start.0)..] {
            let mut shard = lock(shard);
            let old_len = batch.len();
            let take_changes = |key: &QueueKey, changes: &mut KeyChanges| {
                if cursor.is_some() || !has_slot(key.0) {
                    return false;
                }
                changes.drain_into(&mut batch, max_count);
                if batch.len() == max_count {
                    *cursor = Some(key.clone());
                }
                changes.len() == 0
            };
            let range = (Bound::Included(&start), Bound::Unbounded);
            shard.keys.extract_if(range, take_changes).for_each(drop);
            self.change_count.fetch_sub(batch.len() - old_len, Relaxed);
            if cursor.is_some() {
                break;
            }
        }
        batch
    }
}
