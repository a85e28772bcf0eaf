//! Tracks the changes that Redis has not confirmed, so that a flush can wait for them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// The changes that have been made and that Redis has not confirmed, whether they are queued or in
/// flight.
#[derive(Default)]
pub(super) struct Tickets {
    pub(super) open: BTreeSet<u64>,
    pub(super) last_number: u64,
}

/// Keeps one change among the unconfirmed ones, until it is dropped.
pub(in crate::redis) struct Ticket {
    tickets: Arc<Mutex<Tickets>>,
    number: u64,
}

impl Ticket {
    /// Adds a ticket with the next number to `tickets`.
    pub(super) fn open(tickets: &Arc<Mutex<Tickets>>) -> Self {
        let mut state = lock(tickets);
        state.last_number += 1;
        let number = state.last_number;
        state.open.insert(number);
        Self {
            tickets: tickets.clone(),
            number,
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.tickets).open.remove(&self.number);
    }
}
