//! The public handle of a store.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::NodeCount;
use super::batching::Backlog;
use super::client::{Client, Config};
use super::connection::{Location, SETUP_TIMEOUT};
use super::fork_group::ForkGroup;
use crate::ManualClock;
use crate::clock::Clock;
use crate::limiter::query::RequestBatch;
use crate::memory::{Live, get_fork_count, pin};
use crate::redis::error::{StoreError, StoreErrorKind};
use crate::redis::fallback::{Cache, Cause, SharedRequest, UnsyncedQueue, purge_if_full};
use crate::redis::script::{ScriptOperation, get_node_list_name};
use crate::redis::settings::{Fallback, StoreSettings};
use crate::sync::hint::{AtomicBool, AtomicU64};
use crate::sync::{Relaxed, lock};

/// The node count that is assumed before the first count from Redis. Many nodes may be starting
/// during one outage.
const DEFAULT_NODE_COUNT: u64 = 10;
/// Timers round up to a millisecond.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// A Redis or Valkey deployment, for any number of [`SharedLimiter`](crate::SharedLimiter)s. Clones
/// are one store, which counts as one node of the fleet. It has a thread, and another for each
/// primary.
///
/// | Deployment | URL |
/// |---|---|
/// | One server | `redis://user:password@host:6379/0`, or `unix:///run/redis.sock` |
/// | Cluster | `redis://one:6379,two:6379` |
/// | Sentinel | `redis://:password@one:26379,two:26379?sentinel=primary-name` |
/// | TLS | `rediss://host:6380?ca=ca.pem&cert=client.pem&key=client.key` |
///
/// Outages and recoveries are logged through the `log` crate.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    config: Arc<Config>,
    client: Live<Arc<Client>>,
    cache: Cache,
    /// Lets a forked child be closed before it has created its client.
    is_closed: AtomicBool,
    /// The node count of each limit that this process uses, by key prefix. The store's threads
    /// never lock this map.
    limits: Mutex<HashMap<Vec<u8>, Weak<NodeCount>>>,
    /// Indexed by [`Cause`]. These are statistics, so relaxed ordering is enough.
    fallback_decisions: [AtomicU64; Cause::NAMES.len()],
}

/// A snapshot of a store's state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreHealth {
    /// Why some or all calls are decided by the fallback, or were a moment ago. `None` while Redis
    /// decides them all.
    pub problem: Option<String>,
    /// The node count that the fallback would divide a limit by: the highest of the limits that
    /// this process uses.
    pub nodes: u32,
    /// How many calls the fallback has decided, since the store was made.
    pub fallback_decisions: u64,
    /// How many changes Redis has yet to confirm: settlements, releases, and what the fallback has
    /// done.
    pub unsynced_changes: u64,
    /// How many changes have been dropped because too many were waiting for Redis.
    pub dropped_changes: u64,
}

impl Store {
    /// Calls [`with_settings`](Self::with_settings) with the default settings.
    pub fn new(url: &str) -> Result<Self, StoreError> {
        Self::with_settings(url, StoreSettings::default())
    }

    /// Connects to `url` once, for at most 2 s. Fails if the URL or a setting is invalid, or if
    /// Redis rejects the login. If Redis is only down, the store starts on its fallback and keeps
    /// reconnecting.
    pub fn with_settings(url: &str, settings: StoreSettings) -> Result<Self, StoreError> {
        Self::with_any_clock(url, settings, Clock::real(), None)
    }

    /// Creates a store for tests, which sends the time of `clock` instead of using Redis's. Its
    /// keys expire an hour late.
    pub fn with_clock(
        url: &str,
        settings: StoreSettings,
        clock: &ManualClock,
    ) -> Result<Self, StoreError> {
        Self::with_any_clock(url, settings, Clock::manual(clock), None)
    }

    pub(crate) fn check_url(url: &str) -> Result<(), StoreError> {
        Location::parse(url).map(drop)
    }

    /// Creates a store that takes over the unsynced changes of `predecessor`, and uses its node
    /// count until Redis reports one.
    pub(crate) fn with_any_clock(
        url: &str,
        settings: StoreSettings,
        clock: Clock,
        predecessor: Option<&Self>,
    ) -> Result<Self, StoreError> {
        settings.validate()?;
        let timeout = settings.deadline - TIMER_SLACK.min(settings.deadline / 10);
        let node_count = predecessor.map_or(0, |old| old.0.config.nodes.get());
        let config = Arc::new(Config {
            location: Location::parse(url)?.into(),
            fork_group: ForkGroup::new().ok_or_else(|| {
                StoreError::new(
                    StoreErrorKind::Os,
                    "cannot map the store's shared memory page",
                )
            })?,
            nodes: NodeCount::new(get_node_list_name(&settings.prefix), node_count).into(),
            settings,
            clock,
            timeout,
            is_in_service: false.into(),
        });
        let old_client = predecessor.map(|old| old.0.client.get(&pin()).clone());
        let backlog = match old_client
            .filter(|client| client.fork_count == get_fork_count() && client.backlog.has_clients())
        {
            Some(client) => client.backlog.clone(),
            None => Arc::new(Backlog::new()),
        };
        let client = Client::start(config.clone(), [].into_iter(), backlog);
        let health = client.wait_for_health(2 * SETUP_TIMEOUT);
        let store = Self(Arc::new(Inner {
            config,
            client: Live::new(client),
            cache: Cache::default(),
            is_closed: false.into(),
            limits: Mutex::default(),
            fallback_decisions: Default::default(),
        }));
        match health {
            Some(Err(fault)) if fault.is_misconfiguration => {
                Err(StoreError::new(fault.kind, fault.message))
            }
            _ => {
                store.0.config.is_in_service.store(true, Relaxed);
                Ok(store)
            }
        }
    }

    /// Returns whether Redis is available, and the node count.
    pub fn health(&self) -> StoreHealth {
        let client = self.get_client();
        let problem = match client.get_health() {
            Some(health) => health
                .err()
                .map(|fault| fault.message)
                .or_else(|| client.get_incident_reason()),
            None => Some("Redis has not replied yet".into()),
        };
        let nodes = self
            .get_divisor(client.heartbeat.get_max_node_count().unwrap_or(0))
            .try_into()
            .unwrap_or(u32::MAX);
        StoreHealth {
            problem,
            nodes,
            fallback_decisions: self.iter_fallback_causes().map(|(_, count)| count).sum(),
            unsynced_changes: client.backlog.unsynced.count_unconfirmed() as u64,
            dropped_changes: client.backlog.unsynced.get_dropped_count(),
        }
    }

    /// Returns the name of each cause, and how many calls the fallback has decided for it.
    pub(crate) fn iter_fallback_causes(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Cause::NAMES.into_iter().zip(
            self.0
                .fallback_decisions
                .iter()
                .map(|count| count.load(Relaxed)),
        )
    }

    /// Waits until Redis has every settlement, release and other change that this process has made
    /// so far, including the usage and the permits that the fallback has admitted. It returns false
    /// if `timeout` ends first, and the changes then go on waiting.
    pub fn flush(&self, timeout: Duration) -> bool {
        self.get_client().flush(timeout)
    }

    /// Flushes and disconnects now, which otherwise happens when the last clone, limiter and query
    /// is dropped. The flush lasts for as long as Redis confirms changes, and under a second if
    /// Redis is down. From then on, the fallback decides.
    pub fn close(&self) {
        self.0.close();
    }

    /// Calls `visit_keys` with batches of the keys that begin with `key_prefix`, until it fails.
    #[cfg(feature = "rules")]
    pub(in crate::redis) fn scan_keys(
        &self,
        key_prefix: &[u8],
        visit_keys: impl FnMut(Vec<Vec<u8>>) -> Result<(), String>,
    ) -> Result<(), String> {
        let store_prefix = &self.0.config.settings.prefix;
        super::scan::scan_keys(
            &self.get_client().dialer,
            store_prefix,
            key_prefix,
            visit_keys,
        )
    }

    /// Returns this process's client. A forked child starts its own, because it has none of the
    /// threads and must not use its parent's sockets.
    fn get_client(&self) -> Arc<Client> {
        let fork_count = get_fork_count();
        if let client = self.0.client.get(&pin())
            && client.fork_count == fork_count
        {
            return client.clone();
        }
        let limits: Vec<_> = lock(&self.0.limits)
            .values()
            .filter_map(Weak::upgrade)
            .collect();
        self.0.client.replace(|old| {
            if old.fork_count == fork_count {
                return old.clone();
            }
            Client::start(
                self.0.config.clone(),
                limits.iter(),
                Arc::new(Backlog::new()),
            )
        });
        let client = self.0.client.get(&pin()).clone();
        if self.0.is_closed.load(Relaxed) {
            self.0.close();
        }
        client.wait_for_health(self.get_timeout() / 2);
        client
    }

    /// Returns the number that the fallback divides a limit by. `node_count` is the limit's count
    /// from Redis, or 0 if it has none.
    pub(in crate::redis) fn get_divisor(&self, node_count: u64) -> u64 {
        let Config {
            settings,
            nodes,
            fork_group,
            ..
        } = &*self.0.config;
        let node_count = if node_count > 0 {
            node_count
        } else {
            nodes.get()
        };
        match node_count {
            0 if settings.nodes == 0 => DEFAULT_NODE_COUNT.max(fork_group.count_members()),
            node_count => node_count.max(settings.nodes.into()),
        }
    }

    /// Makes this process one of the nodes that divide the limit with `prefix`, until the returned
    /// count is dropped.
    pub(in crate::redis) fn join_fleet(&self, prefix: &[u8]) -> Arc<NodeCount> {
        let client = self.get_client();
        let mut limits = lock(&self.0.limits);
        purge_if_full(&mut limits, |limit| limit.strong_count() > 0);
        limits
            .get(prefix)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                // Until the other nodes have registered for this limit, any of them may be using
                // it.
                let limit = Arc::new(NodeCount::new(prefix.to_vec(), self.0.config.nodes.get()));
                client.heartbeat.add_limit(&limit);
                limits.insert(prefix.to_vec(), Arc::downgrade(&limit));
                limit
            })
    }

    pub(in crate::redis) fn get_cache(&self) -> &Cache {
        &self.0.cache
    }

    pub(in crate::redis) fn get_prefix(&self) -> &str {
        &self.0.config.settings.prefix
    }

    pub(in crate::redis) fn get_clock(&self) -> &Clock {
        &self.0.config.clock
    }

    pub(in crate::redis) fn get_timeout(&self) -> Duration {
        self.0.config.timeout
    }

    /// Returns the fallback of limits that do not set their own.
    pub(in crate::redis) fn get_fallback(&self) -> Fallback {
        self.0.config.settings.fallback
    }

    pub(in crate::redis) fn count_fallback_decision(&self, cause: Cause) {
        self.0.fallback_decisions[cause as usize].fetch_add(1, Relaxed);
    }

    /// Records a call's failure for the health and the log, unless the primary of `slot` is known
    /// to be down.
    pub(in crate::redis) fn record_failure(&self, cause: Cause, slot: u16) {
        if self.get_down_cause(slot).is_none() {
            self.get_client().record_incident(|| match cause {
                Cause::Deadline => format!(
                    "Redis did not reply within the deadline of {:?}",
                    self.0.config.settings.deadline
                ),
                Cause::Queue => "too many calls were waiting for Redis".into(),
                Cause::Outage | Cause::Error => "Redis could not run a call".into(),
            });
        }
    }

    /// Returns why a key in `slot` cannot be sent now, or `None` if it can.
    pub(in crate::redis) fn get_down_cause(&self, slot: u16) -> Option<Cause> {
        let pin = pin();
        let client = self.0.client.get(&pin);
        if client.fork_count != get_fork_count() {
            return None;
        }
        client.get_down_cause(slot)
    }

    pub(in crate::redis) fn is_closed(&self) -> bool {
        self.get_client().is_closed()
    }

    pub(in crate::redis) fn get_unsynced_queue(&self) -> Arc<UnsyncedQueue> {
        let client = self.get_client();
        client.log_dropped_changes();
        client.backlog.unsynced.clone()
    }

    /// Sends a `correction` for the key and the plan of `request`, now or once Redis can be
    /// reached.
    pub(in crate::redis) fn submit_correction(
        &self,
        request: &SharedRequest,
        correction: ScriptOperation,
    ) {
        let client = self.get_client();
        client.submit(
            request
                .create_correction(correction, client.backlog.unsynced.open_ticket())
                .into(),
            None,
        );
        client.log_dropped_changes();
    }

    pub(in crate::redis) fn submit(
        &self,
        request: Arc<SharedRequest>,
        may_block_until: Option<Instant>,
    ) {
        self.get_client().submit(request.into(), may_block_until);
    }
}

/// Requests that are sent together, grouped by store.
#[derive(Default)]
pub(in crate::redis) struct StoreBatch(Vec<(Store, Vec<Arc<SharedRequest>>)>);

impl StoreBatch {
    pub(in crate::redis) fn add(&mut self, store: &Store, request: Arc<SharedRequest>) {
        match self
            .0
            .iter_mut()
            .find(|(other_store, _)| Arc::ptr_eq(&other_store.0, &store.0))
        {
            Some((_, requests)) => requests.push(request),
            None => self.0.push((store.clone(), vec![request])),
        }
    }
}

impl RequestBatch for StoreBatch {
    fn send(self: Box<Self>, is_all_or_nothing: bool) {
        for (store, requests) in self.0 {
            store
                .get_client()
                .submit_together(requests, is_all_or_nothing);
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.close();
    }
}

impl Inner {
    fn close(&self) {
        self.is_closed.store(true, Relaxed);
        let client = self.client.get(&pin()).clone();
        if client.fork_count == get_fork_count() {
            client.close();
        }
        self.config.fork_group.leave();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("hosts", &self.0.config.location.seeds)
            .finish_non_exhaustive()
    }
}
