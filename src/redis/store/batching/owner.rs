//! The interface through which a link uses its client.

use std::time::Duration;

use super::backlog::Backlog;
use super::heartbeat::{Heartbeat, Registration};
use super::outgoing::FollowUp;
use crate::clock::Clock;
use crate::redis::store::connection::{Address, Connection, Fault};
use crate::redis::store::routing::{ExtraKeys, Slots};

/// What a link needs from the client that owns it.
pub(in crate::redis::store) trait Owner: Clone + Send + 'static {
    /// Returns the store's deadline, less the time that it takes to wake up and fall back.
    fn get_timeout(&self) -> Duration;
    fn get_clock(&self) -> &Clock;
    fn get_prefix(&self) -> &str;
    fn get_backlog(&self) -> &Backlog;
    fn can_mix_keys(&self) -> bool;
    fn get_extra_keys(&self) -> ExtraKeys;
    /// Returns whether the address is a proxy for several servers, which can fail separately.
    fn is_proxy(&self) -> bool;
    fn connect(&self, address: &Address) -> Result<Box<Connection>, Fault>;
    fn get_slots(&self, address: &Address) -> Slots;
    fn get_heartbeat(&self, address: &Address) -> (&Heartbeat, Registration);
    /// Records that requests have been sent since the last heartbeat.
    fn record_traffic(&self);
    /// Sends `follow_up`, which a reply from `source` has made necessary.
    fn send_follow_up(&self, follow_up: FollowUp, source: &Address);
    fn handle_health_change(
        &self,
        old_health: Option<Result<(), Fault>>,
        health: &Result<(), Fault>,
        address: &Address,
    );
    /// Records a `fault` that failed some calls although the link is up.
    fn record_partial_failure(&self, fault: Fault);
}
