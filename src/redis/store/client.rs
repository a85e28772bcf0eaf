//! One process's threads for a store, and their shared state. A forked child creates its own
//! client.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use log::Level;

use super::batching::{
    Backlog, FollowUp, Heartbeat, Link, NodeCount, OutgoingRequest, Owner, RECONNECT_INTERVAL,
    Registration,
};
use super::connection::{Address, Connection, Dialer, Fault, Location};
use super::fork_group::ForkGroup;
use super::logger::BackgroundLogger;
use super::routing::{Discovery, ExtraKeys, Layout, Routes, Slots, prepare_connection};
use crate::clock::Clock;
use crate::memory::get_fork_count;
use crate::redis::fallback::{Cause, MAX_UNSYNCED_CHANGES, SharedRequest};
use crate::redis::script::get_per_limit_list_name;
use crate::sync::hint::{AtomicBool, AtomicU64};
use crate::sync::{Relaxed, lock};
use crate::{StoreErrorKind, StoreSettings};

/// How long closing waits for the threads. A thread that is blocked on a connection exits later by
/// itself.
const THREAD_JOIN_TIMEOUT: Duration = Duration::from_millis(100);
/// How long closing waits for Redis to confirm a first change. This allows two connection attempts.
const CLOSE_IDLE_TIMEOUT: Duration = Duration::from_millis(600);
/// Once Redis has confirmed a change, how long closing waits for the next. This outlasts a stall
/// and a reconnection.
const CLOSE_STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// A longer deadline extends `CLOSE_IDLE_TIMEOUT` and `CLOSE_STALL_TIMEOUT` up to this limit.
const MAX_CLOSE_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Sentinels are polled continuously, because a demoted primary can accept writes for seconds.
const SENTINEL_POLL_INTERVAL: Duration = Duration::from_millis(300);
/// How often discovery repeats while there are calls, because a proxy may gain shards at any time.
const MAX_DISCOVERY_INTERVAL: Duration = Duration::from_secs(60);
/// How long the store's health reports a call that fell back while its link was up.
const INCIDENT_DURATION: Duration = Duration::from_millis(1500);
/// The minimum time between log lines about calls that fell back while their link was up.
const INCIDENT_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Config {
    pub(super) location: Arc<Location>,
    pub(super) settings: StoreSettings,
    pub(super) clock: Clock,
    /// The deadline, less the time that it takes to wake up and fall back.
    pub(super) timeout: Duration,
    /// False until the store's constructor returns. Until then, a misconfiguration is returned as
    /// an error and is not logged.
    pub(super) is_in_service: AtomicBool,
    pub(super) fork_group: ForkGroup,
    /// The count of all nodes that use this key prefix.
    pub(super) nodes: Arc<NodeCount>,
}

pub(super) struct Client {
    config: Arc<Config>,
    /// The fork count of the process that created the client. A forked child has another count.
    pub(super) fork_count: u64,
    pub(super) heartbeat: Heartbeat,
    pub(super) backlog: Arc<Backlog>,
    pub(super) dialer: Dialer,
    routes: Routes<Link>,
    /// The number of claim groups so far, which gives each its ID. It guards no memory.
    group_count: AtomicU64,
    logger: BackgroundLogger,
    state: Mutex<ClientState>,
    /// Wakes the discovery thread.
    state_changed: Condvar,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct ClientState {
    /// The result of the last discovery of the primaries, or `None` before the first.
    discovery: Option<Result<(), Fault>>,
    is_stale: bool,
    /// Whether there have been calls since the last discovery.
    has_traffic: bool,
    is_closing: bool,
    is_closed: bool,
    /// The unsynced queue's count of dropped changes when that was last logged.
    logged_drop_count: u64,
    /// When and why a call last fell back though its link was up.
    incident: Option<Incident>,
    incident_logged_at: Option<Instant>,
}

struct Incident {
    occurred_at: Instant,
    reason: String,
}

impl Client {
    pub(super) fn start<'a>(
        config: Arc<Config>,
        limits: impl Iterator<Item = &'a Arc<NodeCount>>,
        backlog: Arc<Backlog>,
    ) -> Arc<Self> {
        backlog.add_client();
        let heartbeat = Heartbeat::new(
            config.nodes.clone(),
            get_per_limit_list_name(&config.settings.prefix),
        );
        let known_count = config.fork_group.join().unwrap_or(0);
        config.nodes.record_count(known_count, false);
        for limit in limits {
            limit.record_count(known_count, false);
            heartbeat.add_limit(limit);
        }
        let client = Arc::new(Self {
            fork_count: get_fork_count(),
            heartbeat,
            backlog,
            dialer: Dialer::new(config.location.clone()),
            routes: Routes::new(),
            group_count: AtomicU64::new(0),
            logger: BackgroundLogger::default(),
            state: Mutex::default(),
            state_changed: Condvar::new(),
            threads: Mutex::default(),
            config,
        });
        let thread_client = client.clone();
        if !client.spawn(move || thread_client.run_discovery()) {
            let message = "cannot start the Redis discovery thread";
            client.record_discovery(Err(Fault::misconfiguration(StoreErrorKind::Os, message)));
        }
        client
    }

    /// Finds the primaries repeatedly, until the client is closed. The discovery thread runs this.
    fn run_discovery(self: &Arc<Self>) {
        let mut discovery = Discovery::new(&self.dialer, &self.config.settings.prefix);
        let list_primaries = || -> Vec<_> {
            self.routes
                .get_links()
                .iter()
                .map(|link| (link.address.clone(), link.get_down_cause().is_none()))
                .collect()
        };
        loop {
            let result = discovery.find_layout(&list_primaries(), self.routes.is_cluster());
            if let Ok(layout) = &result {
                self.set_routes(Some(layout));
            }
            let primaries = list_primaries();
            let has_error = result.is_err() || primaries.iter().any(|(_, is_up)| !is_up);
            self.record_discovery(result.map(drop));
            if has_error {
                discovery.rotate_server();
            }
            let interval = match self.config.location.sentinel {
                _ if primaries.is_empty() => RECONNECT_INTERVAL,
                Some(_) => SENTINEL_POLL_INTERVAL,
                None if has_error && self.routes.is_cluster() => RECONNECT_INTERVAL,
                None => MAX_DISCOVERY_INTERVAL,
            };
            if !self.wait_for_stale_routes(RECONNECT_INTERVAL, interval)
                || interval == MAX_DISCOVERY_INTERVAL && !self.wait_for_traffic()
            {
                return;
            }
        }
    }

    fn set_routes(self: &Arc<Self>, layout: Option<&Layout>) {
        for removed_link in self
            .routes
            .set_layout(layout, |address| self.open_link(address))
        {
            removed_link.close();
        }
    }

    fn open_link(self: &Arc<Self>, address: &Address) -> Option<Arc<Link>> {
        let link = Arc::new(Link::new(address.clone())?);
        let thread_link = link.clone();
        let client = self.clone();
        self.spawn(move || thread_link.run(&client)).then_some(link)
    }

    /// Returns why a key in `slot` cannot be sent now, or `None` if it can.
    pub(super) fn get_down_cause(&self, slot: u16) -> Option<Cause> {
        self.routes
            .with_link(slot, |link| link.get_down_cause())
            .unwrap_or(Some(Cause::Outage))
    }

    pub(super) fn submit(
        self: &Arc<Self>,
        outgoing: OutgoingRequest,
        may_block_until: Option<Instant>,
    ) {
        match self.routes.with_link(outgoing.request.slot, Arc::clone) {
            Some(link) => link.submit([outgoing], may_block_until, self),
            None => outgoing.fail(Cause::Outage, &self.backlog.unsynced),
        }
    }

    /// Sends `requests`, in one batch for each primary. With `is_all_or_nothing`, they are
    /// evaluated as a group if their keys can share a script call.
    pub(super) fn submit_together(
        self: &Arc<Self>,
        requests: Vec<Arc<SharedRequest>>,
        is_all_or_nothing: bool,
    ) {
        let is_group = is_all_or_nothing && requests.len() > 1 && self.routes.can_mix_keys();
        let group = if is_group {
            self.group_count.fetch_add(1, Relaxed) + 1
        } else {
            0
        };
        let mut by_link: Vec<(Arc<Link>, Vec<OutgoingRequest>)> = Vec::new();
        for mut outgoing in requests.into_iter().map(OutgoingRequest::from) {
            outgoing.group = group;
            let Some(link) = self.routes.with_link(outgoing.request.slot, Arc::clone) else {
                outgoing.fail(Cause::Outage, &self.backlog.unsynced);
                continue;
            };
            match by_link
                .iter_mut()
                .find(|(other_link, _)| Arc::ptr_eq(other_link, &link))
            {
                Some((_, batch)) => batch.push(outgoing),
                None => by_link.push((link, vec![outgoing])),
            }
        }
        for (link, batch) in by_link {
            link.submit(batch, None, self);
        }
    }

    fn update_state<T>(&self, change: impl FnOnce(&mut ClientState) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.state_changed.notify_all();
        result
    }

    fn log(self: &Arc<Self>, level: Level, message: String) {
        self.logger.log(level, message, |body| self.spawn(body));
    }

    /// Logs `fault` if `old_health` had none, or had an outage and `fault` is a misconfiguration.
    fn log_new_fault(self: &Arc<Self>, old_health: Option<Result<(), Fault>>, fault: &Fault) {
        let was_misconfiguration = old_health
            .and_then(Result::err)
            .map(|old| old.is_misconfiguration);
        let is_returned_to_caller =
            fault.is_misconfiguration && !self.config.is_in_service.load(Relaxed);
        if was_misconfiguration < Some(fault.is_misconfiguration) && !is_returned_to_caller {
            let level = if fault.is_misconfiguration {
                Level::Error
            } else {
                Level::Warn
            };
            self.log(
                level,
                format!(
                    "{}; the fallback decides until Redis recovers",
                    fault.message
                ),
            );
        }
    }

    /// Records that a call fell back although its link is up. `get_reason` describes the failure.
    pub(super) fn record_incident(self: &Arc<Self>, get_reason: impl FnOnce() -> String) {
        let mut state = lock(&self.state);
        let now = Instant::now();
        let incident = match state.incident.take() {
            Some(incident) if now < incident.occurred_at + RECONNECT_INTERVAL => incident,
            _ => Incident {
                occurred_at: now,
                reason: get_reason(),
            },
        };
        let should_log = state
            .incident_logged_at
            .is_none_or(|logged_at| now >= logged_at + INCIDENT_LOG_INTERVAL);
        let message =
            should_log.then(|| format!("{}; the fallback has decided some calls", incident.reason));
        state.incident = Some(incident);
        if let Some(message) = message {
            state.incident_logged_at = Some(now);
            drop(state);
            self.log(Level::Warn, message);
        }
    }

    pub(super) fn get_incident_reason(&self) -> Option<String> {
        let state = lock(&self.state);
        let incident = state.incident.as_ref()?;
        (incident.occurred_at.elapsed() < INCIDENT_DURATION).then(|| incident.reason.clone())
    }

    fn record_discovery(self: &Arc<Self>, result: Result<(), Fault>) {
        let record = |state: &mut ClientState| {
            (!state.is_closed).then(|| state.discovery.replace(result.clone()))
        };
        let Some(old_health) = self.update_state(record) else {
            return;
        };
        let has_no_links = self.routes.get_links().is_empty();
        match (old_health, result) {
            (old_health, Err(fault)) if has_no_links => self.log_new_fault(old_health, &fault),
            (Some(Err(_)), Ok(())) => self.log(Level::Info, "Redis has been found".into()),
            _ => {}
        }
    }

    /// Sleeps for `min_duration`, and then until the routes are stale or `max_duration` has
    /// elapsed. Returns false if the client is closed.
    fn wait_for_stale_routes(&self, min_duration: Duration, max_duration: Duration) -> bool {
        let state =
            self.state_changed
                .wait_timeout_while(lock(&self.state), min_duration, |state| !state.is_closed);
        let state = state.unwrap_or_else(PoisonError::into_inner).0;
        let should_wait = |state: &mut ClientState| !state.is_closed && !state.is_stale;
        let state = self.state_changed.wait_timeout_while(
            state,
            max_duration.saturating_sub(min_duration),
            should_wait,
        );
        let mut state = state.unwrap_or_else(PoisonError::into_inner).0;
        state.has_traffic |= std::mem::take(&mut state.is_stale);
        !state.is_closed
    }

    /// Waits until there have been calls since the last discovery, or the routes are stale. Returns
    /// false if the client is closed.
    fn wait_for_traffic(&self) -> bool {
        let is_idle =
            |state: &mut ClientState| !state.is_closed && !state.is_stale && !state.has_traffic;
        let state = self.state_changed.wait_while(lock(&self.state), is_idle);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        state.is_stale = false;
        state.has_traffic = false;
        !state.is_closed
    }

    /// Returns the worst health of any link, or `None` while a link has no result yet.
    pub(super) fn get_health(&self) -> Option<Result<(), Fault>> {
        let links = self.routes.get_links();
        if links.is_empty() {
            return lock(&self.state).discovery.clone().filter(Result::is_err);
        }
        let results = links
            .iter()
            .map(|link| link.get_health())
            .collect::<Option<Vec<_>>>()?;
        let faults = results.into_iter().filter_map(Result::err);
        Some(
            faults
                .max_by_key(|fault| fault.is_misconfiguration)
                .map_or(Ok(()), Err),
        )
    }

    /// Waits up to `timeout` for [`get_health`](Self::get_health) to have a result.
    pub(super) fn wait_for_health(&self, timeout: Duration) -> Option<Result<(), Fault>> {
        poll_until_some(timeout, || self.get_health())
    }

    /// Waits until Redis has every change that was made before this call, and returns false if
    /// `timeout` ends first.
    pub(super) fn flush(&self, timeout: Duration) -> bool {
        let queue = &self.backlog.unsynced;
        let start = Instant::now();
        // One change can cause another, as a late reply causes a rollback, so this waits twice.
        (0..2).all(|_| {
            let ticket_number = queue.get_last_ticket_number();
            let is_confirmed = || queue.is_confirmed_up_to(ticket_number).then_some(());
            poll_until_some(timeout.saturating_sub(start.elapsed()), is_confirmed).is_some()
        })
    }

    /// Flushes for as long as Redis confirms changes, and logs how many are lost.
    fn flush_before_closing(self: &Arc<Self>) {
        let queue = &self.backlog.unsynced;
        let reply_timeout = self.config.timeout.min(MAX_CLOSE_IDLE_TIMEOUT);
        let mut old_count = queue.count_unconfirmed();
        let mut idle_timeout = CLOSE_IDLE_TIMEOUT;
        loop {
            let timeout = if self.is_any_link_up() {
                idle_timeout.max(reply_timeout)
            } else {
                idle_timeout
            };
            if self.flush(timeout) {
                return;
            }
            // The count must fall in each round, so this ends even if other threads go on making
            // changes.
            let count = queue.count_unconfirmed();
            if count >= old_count {
                let message = format!(
                    "the store is closing with {count} changes that Redis has not confirmed; they are lost"
                );
                return self.log(Level::Warn, message);
            }
            old_count = count;
            idle_timeout = CLOSE_STALL_TIMEOUT;
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    fn is_any_link_up(&self) -> bool {
        self.routes
            .get_links()
            .iter()
            .any(|link| link.get_down_cause().is_none())
    }

    /// Logs that the unsynced queue has dropped changes, when their count has doubled since that
    /// was last logged.
    pub(super) fn log_dropped_changes(self: &Arc<Self>) {
        let count = self.backlog.unsynced.get_dropped_count();
        if count == 0 {
            return;
        }
        let mut state = lock(&self.state);
        if count >= 2 * state.logged_drop_count {
            state.logged_drop_count = count;
            drop(state);
            let message = format!(
                "{count} changes have been dropped, because at most {MAX_UNSYNCED_CHANGES} can wait for Redis"
            );
            self.log(Level::Error, message);
        }
    }

    fn spawn(&self, body: impl FnOnce() + Send + 'static) -> bool {
        let thread = crate::spawn::spawn("limitry-redis", body);
        let mut threads = lock(&self.threads);
        threads.retain(|thread| !thread.is_finished());
        thread.map(|thread| threads.push(thread)).is_ok()
    }

    pub(super) fn close(self: &Arc<Self>) {
        if !std::mem::replace(&mut lock(&self.state).is_closing, true) {
            self.backlog.remove_client();
            if !self.backlog.has_clients() {
                self.flush_before_closing();
                self.backlog.unsynced.close();
            }
        }
        self.update_state(|state| {
            state.is_closed = true;
            state.discovery = Some(Err(Fault::outage("the store is closed")));
        });
        self.set_routes(None);
        let threads = std::mem::take(&mut *lock(&self.threads));
        let check_finished = || threads.iter().all(JoinHandle::is_finished).then_some(());
        if poll_until_some(THREAD_JOIN_TIMEOUT, check_finished).is_some() {
            for thread in threads {
                let _ = thread.join();
            }
        }
    }
}

impl Owner for Arc<Client> {
    fn get_timeout(&self) -> Duration {
        self.config.timeout
    }

    fn get_clock(&self) -> &Clock {
        &self.config.clock
    }

    fn get_prefix(&self) -> &str {
        &self.config.settings.prefix
    }

    fn get_backlog(&self) -> &Backlog {
        &self.backlog
    }

    fn can_mix_keys(&self) -> bool {
        self.routes.can_mix_keys()
    }

    fn get_extra_keys(&self) -> ExtraKeys {
        self.routes.get_extra_keys()
    }

    fn is_proxy(&self) -> bool {
        !self.routes.can_mix_keys() && !self.routes.is_cluster()
    }

    fn connect(&self, address: &Address) -> Result<Box<Connection>, Fault> {
        let mut connection = self.dialer.connect_to_primary(address)?;
        let slots = self.routes.get_slots(address);
        prepare_connection(
            &mut connection,
            &self.config.settings.prefix,
            &slots,
            self.is_proxy(),
        )?;
        Ok(connection)
    }

    fn get_slots(&self, address: &Address) -> Slots {
        self.routes.get_slots(address)
    }

    fn record_traffic(&self) {
        self.update_state(|state| state.has_traffic = true);
    }

    fn get_heartbeat(&self, address: &Address) -> (&Heartbeat, Registration) {
        let node_count = self
            .heartbeat
            .get_max_node_count()
            .unwrap_or_else(|| self.config.nodes.get());
        let names = self
            .config
            .settings
            .is_node
            .then(|| self.config.fork_group.list_node_names(node_count));
        let slots = self.routes.get_slots(address);
        let can_mix_keys = self.routes.can_mix_keys();
        (
            &self.heartbeat,
            Registration {
                nodes: names.unwrap_or_default(),
                slots,
                can_mix_keys,
            },
        )
    }

    fn send_follow_up(&self, follow_up: FollowUp, source: &Address) {
        let (mut outgoing, error) = match follow_up {
            FollowUp::Correction(request) => return self.submit(request.into(), None),
            FollowUp::Retry(outgoing, error) => (outgoing, error),
        };
        let parse_redirection = || {
            let details = error
                .details()
                .filter(|_| matches!(error.code(), "MOVED" | "ASK"))?;
            let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
            Some(source.resolve_reported(host, port.parse().ok()?))
        };
        let redirection = parse_redirection();
        if redirection.is_some() {
            outgoing.needs_asking = error.code() == "ASK";
        }
        if matches!(error.code(), "MOVED" | "CROSSSLOT") {
            self.routes.disable_key_mixing();
            self.update_state(|state| state.is_stale = true);
        }
        let target = redirection.as_ref().unwrap_or(source);
        let moved_slot = (error.code() == "MOVED").then_some(outgoing.request.slot);
        match self
            .routes
            .get_or_open_link(target, moved_slot, || self.open_link(target))
        {
            Some(link) => link.submit([outgoing], None, self),
            None => outgoing.fail(Cause::Outage, &self.backlog.unsynced),
        }
    }

    fn handle_health_change(
        &self,
        old_health: Option<Result<(), Fault>>,
        health: &Result<(), Fault>,
        address: &Address,
    ) {
        let has_recovered = matches!((&old_health, health), (Some(Err(_)), Ok(())));
        if has_recovered {
            self.log(
                Level::Info,
                format!("Redis at {address} is back, and limits are shared again"),
            );
        }
        if let Err(fault) = health {
            self.log_new_fault(old_health, fault);
        }
        // After a fault, a cluster may have another primary. After a recovery, any other address
        // may be a different server.
        let is_stale = if self.routes.is_cluster() {
            health.is_err()
        } else {
            has_recovered
        };
        self.update_state(|state| {
            state.is_stale |= is_stale;
            state.incident = None;
        });
    }

    fn record_partial_failure(&self, fault: Fault) {
        self.record_incident(|| fault.message);
    }
}

/// Calls `poll` until it returns a value or `timeout` has elapsed.
fn poll_until_some<T>(timeout: Duration, poll: impl Fn() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match poll() {
            None if start.elapsed() < timeout => thread::sleep(Duration::from_micros(200)),
            result => return result,
        }
    }
}
