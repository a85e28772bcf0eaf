//! Counts the fleet's nodes. Each registers in some lists on every primary: four times a second
//! while it has calls, and seldom while it is idle.
//!
//! One list has every node with the key prefix. Each limit has another, of the nodes that use it. A
//! node with very many limits registers only in the first, and so does a node of the first release.
//! Those nodes count as using every limit, so a third list has the *per-limit nodes*, which do
//! register for their limits.
//!
//! A count that is too low would make every node's share too large. So a higher count is accepted
//! at once. A lower one is accepted only after it has persisted, and the other nodes have had time
//! to register in lists that may be new, or after a stall. An idle node's registration lasts until
//! its next heartbeat.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use redis::Value;

use crate::clock::{Clock, to_nanos};
use crate::redis::script::{HEARTBEAT, get_node_list_key};
use crate::redis::store::routing::Slots;
use crate::sync::hint::AtomicU64;
use crate::sync::{Relaxed, lock};

/// How often a link considers a heartbeat.
pub(super) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// An idle link's time between heartbeats, for each script call that one takes. That is 14,400
/// calls a day.
const IDLE_INTERVAL_PER_CALL: Duration = Duration::from_secs(6);
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// How long the script counts a node after the time in its score.
const REGISTRATION_LIFETIME: Duration = Duration::from_secs(1);
/// How long a lower count must persist before it is accepted.
const COUNT_DECREASE_DELAY: Duration = Duration::from_millis(400);
/// How long after a connection is opened, or a stall ends, the other nodes have registered too.
const REGISTRATION_DELAY: Duration = Duration::from_millis(1500);
/// After a longer time with no heartbeat reply, Redis may have stalled for so long that live nodes'
/// registrations expired.
const MAX_REPLY_GAP: Duration = Duration::from_millis(500);
/// Each registered limit costs Redis some work in every heartbeat.
const MAX_REGISTERED_LIMITS: usize = 16;

/// How many nodes are in one list. The count guards no memory and has no lock, so a forked child
/// can keep using it.
pub(in crate::redis) struct NodeCount {
    list_name: Vec<u8>,
    /// Zero until the first count from Redis.
    count: AtomicU64,
    /// When a count at least this high was last observed, in nanoseconds of the real clock.
    confirmed_at: AtomicU64,
}

impl NodeCount {
    pub(in crate::redis::store) fn new(list_name: Vec<u8>, count: u64) -> Self {
        Self {
            list_name,
            count: AtomicU64::new(count),
            confirmed_at: AtomicU64::new(Clock::real().now()),
        }
    }

    pub(in crate::redis) fn get(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Records `count`, and returns whether it equals the previous count. A lower `count` needs
    /// `may_decrease`.
    pub(in crate::redis::store) fn record_count(&self, count: u64, may_decrease: bool) -> bool {
        let now = Clock::real().now();
        let has_persisted =
            now.saturating_sub(self.confirmed_at.load(Relaxed)) > to_nanos(COUNT_DECREASE_DELAY);
        let old_count = self.count.fetch_max(count, Relaxed);
        if old_count <= count || (has_persisted && may_decrease) {
            self.count.store(count, Relaxed);
            self.confirmed_at.store(now, Relaxed);
        }
        old_count == count
    }
}

pub(in crate::redis::store) struct Heartbeat {
    /// The count of all nodes that use the key prefix.
    pub(in crate::redis::store) all_nodes: Arc<NodeCount>,
    /// The name of the list of nodes that register for each of their limits.
    per_limit_list: Vec<u8>,
    /// The node counts of the limits that this process uses.
    limits: Mutex<Vec<Weak<NodeCount>>>,
}

/// What a primary's next heartbeat would register.
pub(in crate::redis::store) struct Registration {
    /// The nodes that this process registers, with itself last. Empty for a command-line tool,
    /// which is not a node.
    pub(in crate::redis::store) nodes: Vec<String>,
    pub(in crate::redis::store) slots: Slots,
    /// Whether one script call can have all the lists.
    pub(in crate::redis::store) can_mix_keys: bool,
}

/// The heartbeats of one connection.
pub(super) struct HeartbeatSchedule {
    /// Until this time, no heartbeat is skipped.
    active_until: Instant,
    /// Until this time, the lists may lack nodes that are alive.
    incomplete_until: Instant,
    /// When the last heartbeat's reply arrived, or the connection was opened.
    last_reply_at: Instant,
    /// If the last heartbeat was an idle one, when the next is due.
    idle_until: Option<Instant>,
    /// A hash of the lists and the nodes of the last heartbeat.
    last_hash: Option<u64>,
    needs_source: bool,
}

/// One heartbeat that has been sent.
pub(super) struct SentHeartbeat {
    /// The count of all nodes, and then that of each limit.
    counts: Vec<Arc<NodeCount>>,
    call_count: usize,
    /// Whether this heartbeat registers only what the previous one did.
    is_renewal: bool,
    idle_interval: Duration,
}

impl Heartbeat {
    pub(in crate::redis::store) fn new(all_nodes: Arc<NodeCount>, per_limit_list: Vec<u8>) -> Self {
        Self {
            all_nodes,
            per_limit_list,
            limits: Mutex::default(),
        }
    }

    pub(in crate::redis::store) fn add_limit(&self, limit: &Arc<NodeCount>) {
        lock(&self.limits).push(Arc::downgrade(limit));
    }

    /// Returns the highest node count of the limits that this process uses.
    pub(in crate::redis::store) fn get_max_node_count(&self) -> Option<u64> {
        lock(&self.limits)
            .iter()
            .filter_map(Weak::upgrade)
            .map(|limit| limit.get())
            .max()
    }

    /// Returns the count of all nodes and that of each limit, and the keys of the lists that a
    /// primary with those `slots` has.
    fn list_counts(&self, slots: &Slots) -> (Vec<Arc<NodeCount>>, Vec<Vec<u8>>) {
        let mut counts = vec![self.all_nodes.clone()];
        lock(&self.limits).retain(|limit| {
            let Some(limit) = limit.upgrade() else {
                return false;
            };
            counts.push(limit);
            true
        });
        let registered = if registers_per_limit(&counts) {
            &counts[..]
        } else {
            &counts[..1]
        };
        let lists = [&self.per_limit_list]
            .into_iter()
            .chain(registered.iter().map(|count| &count.list_name));
        let keys = lists
            .map(|list_name| slots.find_owned_key(|number| get_node_list_key(list_name, number)))
            .collect();
        (counts, keys)
    }

    /// Appends the commands that remove this process from the lists, where an idle registration
    /// would otherwise last long.
    pub(super) fn write_departure(&self, registration: &Registration, commands: &mut Vec<u8>) {
        let (counts, keys) = self.list_counts(&registration.slots);
        let own_name = registration
            .nodes
            .last()
            .map_or(&[][..], std::slice::from_ref);
        let lead_millis = -2 * REGISTRATION_LIFETIME.as_millis() as i64;
        let update = ListUpdate {
            keys,
            registers_per_limit: registers_per_limit(&counts),
            nodes: own_name,
            lead_millis,
        };
        update.write(registration.can_mix_keys, false, commands);
    }
}

fn registers_per_limit(counts: &[Arc<NodeCount>]) -> bool {
    counts.len() <= 1 + MAX_REGISTERED_LIMITS
}

/// The arguments of the heartbeat script.
struct ListUpdate<'a> {
    /// The lists' keys, starting with the list of per-limit nodes.
    keys: Vec<Vec<u8>>,
    registers_per_limit: bool,
    nodes: &'a [String],
    /// How far in the future the nodes' scores are.
    lead_millis: i64,
}

impl ListUpdate<'_> {
    fn write(&self, can_mix_keys: bool, is_cached: bool, commands: &mut Vec<u8>) {
        let lifetime_millis = (MAX_IDLE_INTERVAL + 2 * REGISTRATION_LIFETIME).as_millis() as u64;
        for (index, keys) in self
            .keys
            .chunks(if can_mix_keys { usize::MAX } else { 1 })
            .enumerate()
        {
            let first_registered = if index == 0 && !self.registers_per_limit {
                2
            } else {
                1
            };
            HEARTBEAT
                .create_command(is_cached)
                .arg((keys.len(), keys))
                .arg((
                    self.lead_millis,
                    lifetime_millis,
                    first_registered,
                    self.nodes,
                ))
                .write_packed_command(commands);
        }
    }
}

impl HeartbeatSchedule {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            active_until: now + REGISTRATION_DELAY + HEARTBEAT_INTERVAL,
            incomplete_until: now + REGISTRATION_DELAY,
            last_reply_at: now,
            idle_until: None,
            last_hash: None,
            needs_source: true,
        }
    }

    /// Appends a heartbeat to `commands`, unless the link is idle and its last registration is
    /// still valid.
    pub(super) fn start_heartbeat(
        &mut self,
        heartbeat: &Heartbeat,
        registration: &Registration,
        is_busy: bool,
        commands: &mut Vec<u8>,
    ) -> Option<SentHeartbeat> {
        let Registration {
            nodes,
            slots,
            can_mix_keys,
        } = registration;
        let now = Instant::now();
        let (counts, keys) = heartbeat.list_counts(slots);
        let mut hasher = DefaultHasher::new();
        (&keys, nodes).hash(&mut hasher);
        let is_renewal = self.last_hash.replace(hasher.finish()) == Some(hasher.finish());
        let is_idle = !is_busy && is_renewal && !self.needs_source && now >= self.active_until;
        if is_idle && self.idle_until.is_some_and(|time| now < time) {
            return None;
        }
        let call_count = if *can_mix_keys { 1 } else { keys.len() };
        let idle_interval = (IDLE_INTERVAL_PER_CALL * call_count as u32).min(MAX_IDLE_INTERVAL);
        let lead_millis = if is_idle {
            idle_interval.as_millis() as i64
        } else {
            0
        };
        let update = ListUpdate {
            keys,
            registers_per_limit: registers_per_limit(&counts),
            nodes,
            lead_millis,
        };
        update.write(
            *can_mix_keys,
            !std::mem::take(&mut self.needs_source),
            commands,
        );
        self.idle_until = is_idle.then(|| now + idle_interval);
        Some(SentHeartbeat {
            counts,
            call_count,
            is_renewal,
            idle_interval,
        })
    }

    /// Updates the node counts from the `replies` to `sent_heartbeat`.
    pub(super) fn finish_heartbeat(
        &mut self,
        sent_heartbeat: &SentHeartbeat,
        replies: &[Value],
        now: Instant,
    ) {
        let mut has_new_registration = false;
        let mut list_counts = Vec::new();
        for value in replies
            .iter()
            .flat_map(|reply| reply.as_sequence().unwrap_or(std::slice::from_ref(reply)))
        {
            let number = if let Value::Int(number) = *value {
                u64::try_from(number).ok()
            } else {
                None
            };
            self.needs_source |= number.is_none();
            has_new_registration |= number.is_some_and(|number| number % 2 == 1);
            list_counts.push(number.map(|number| number / 2));
        }
        if sent_heartbeat.is_renewal && has_new_registration {
            // Redis has lost the lists, and an idle node does not notice that before its next
            // heartbeat.
            self.incomplete_until = now + sent_heartbeat.idle_interval + REGISTRATION_LIFETIME;
        }
        if now - std::mem::replace(&mut self.last_reply_at, now) > MAX_REPLY_GAP {
            self.incomplete_until = self.incomplete_until.max(now + REGISTRATION_DELAY);
        }
        let mut list_counts = list_counts.into_iter();
        let (Some(Some(per_limit_count)), Some(Some(all_nodes))) =
            (list_counts.next(), list_counts.next())
        else {
            return;
        };
        let may_decrease = now >= self.incomplete_until;
        let mut is_unchanged = sent_heartbeat.counts[0].record_count(all_nodes, may_decrease);
        let user_counts = list_counts.chain(std::iter::repeat(Some(all_nodes)));
        for (limit, user_count) in sent_heartbeat.counts[1..].iter().zip(user_counts) {
            if let Some(user_count) = user_count {
                is_unchanged &= limit.record_count(
                    (user_count + all_nodes.saturating_sub(per_limit_count)).min(all_nodes),
                    may_decrease,
                );
            }
        }
        // One change of the fleet is often followed by more.
        if !is_unchanged || !sent_heartbeat.is_renewal {
            self.active_until = self.active_until.max(now + REGISTRATION_DELAY);
        }
    }
}

impl SentHeartbeat {
    pub(super) fn count_replies(&self) -> usize {
        self.call_count
    }
}
