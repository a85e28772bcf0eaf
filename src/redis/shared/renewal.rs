//! Keeps leases from expiring in Redis. One thread for the process renews them all, and it ends
//! when there are none.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;

use crate::memory::get_fork_count;
use crate::sync::lock;

const RENEWALS_PER_HOLD: u32 = 3;
/// How often a lease that is due retries while Redis is down.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long the thread waits for another lease before it ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Renews one lease, in the process that was admitted and not in a forked child.
pub(super) struct Renewal {
    renewals: &'static Renewals,
    id: u64,
}

struct Lease {
    renew: Box<dyn FnMut() -> bool + Send>,
    interval: Duration,
    due_at: Instant,
    is_renewed: bool,
}

#[derive(Default)]
struct Renewals {
    /// The fork count of the owning process. A child does not use its parent's renewals, because a
    /// thread that it lacks may hold the lock.
    fork_count: u64,
    child: OnceBox<Renewals>,
    state: Mutex<State>,
    wake_at_changed: Condvar,
}

#[derive(Default)]
struct State {
    leases: BTreeMap<u64, Lease>,
    last_id: u64,
    /// When the thread next wakes, if it is running.
    wake_at: Option<Instant>,
}

impl Renewal {
    /// Calls `renew` several times in each `hold_nanos`. If that returns false, it is retried soon.
    /// A lease that Redis lacks, without `is_stored`, is renewed soon too.
    pub(super) fn start(
        hold_nanos: u64,
        is_stored: bool,
        renew: impl FnMut() -> bool + Send + 'static,
    ) -> Self {
        let renewals = Renewals::get();
        let interval = Duration::from_nanos(hold_nanos) / RENEWALS_PER_HOLD;
        let due_at = Instant::now()
            + if is_stored {
                interval
            } else {
                interval.min(RETRY_INTERVAL)
            };
        let lease = Lease {
            renew: Box::new(renew),
            interval,
            due_at,
            is_renewed: false,
        };
        let mut state = lock(&renewals.state);
        state.last_id += 1;
        let id = state.last_id;
        state.leases.insert(id, lease);
        match state.wake_at {
            Some(wake_at) if wake_at <= due_at => {}
            Some(_) => {
                state.wake_at = Some(due_at);
                renewals.wake_at_changed.notify_one();
            }
            None => match crate::spawn::spawn("limitry-leases", || renewals.run_renewals()) {
                Ok(_) => state.wake_at = Some(due_at),
                Err(error) => {
                    drop(state);
                    log::error!("leases will expire: cannot start their renewal thread: {error}");
                }
            },
        }
        Self { renewals, id }
    }

    /// Stops the renewals. Returns whether there was any, or `None` in a forked child of the
    /// process that was admitted.
    pub(super) fn stop(&self) -> Option<bool> {
        if self.renewals.fork_count != get_fork_count() {
            return None;
        }
        let lease = lock(&self.renewals.state).leases.remove(&self.id);
        Some(lease.is_some_and(|lease| lease.is_renewed))
    }
}

impl Renewals {
    fn get() -> &'static Self {
        static FIRST: OnceBox<Renewals> = OnceBox::new();
        let mut slot = &FIRST;
        loop {
            let renewals = slot.get_or_init(|| {
                Box::new(Self {
                    fork_count: get_fork_count(),
                    ..Self::default()
                })
            });
            if renewals.fork_count == get_fork_count() {
                return renewals;
            }
            slot = &renewals.child;
        }
    }

    /// Renews leases until none is left. Holds the lock meanwhile, so that no renewal follows its
    /// lease's release.
    fn run_renewals(&self) {
        let mut state = lock(&self.state);
        while !state.leases.is_empty() {
            let now = Instant::now();
            let mut wake_at = now + IDLE_TIMEOUT;
            for lease in state.leases.values_mut() {
                // Leases that are nearly due are renewed too, so that there are few rounds.
                if lease.due_at <= now + lease.interval / 4 {
                    let is_done = (lease.renew)();
                    lease.is_renewed |= is_done;
                    lease.due_at = now
                        + if is_done {
                            lease.interval
                        } else {
                            lease.interval.min(RETRY_INTERVAL)
                        };
                }
                wake_at = wake_at.min(lease.due_at);
            }
            state.wake_at = Some(wake_at);
            state = self
                .wake_at_changed
                .wait_timeout(state, wake_at - now)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        state.wake_at = None;
    }
}
