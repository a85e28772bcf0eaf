//! An admission that can be cancelled, or settled at its real cost.

use std::any::Any;
use std::fmt;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Clock;
use crate::engine::{Admission, Mode, PartialCharges, UndoToken};
use crate::key::KeyHash;
use crate::store::Lease;
use crate::sync::Relaxed;
use crate::sync::hint::AtomicU64;
use crate::wait_queue::WaitQueue;
use crate::{Decision, Query, RuleUsage, Source};

/// A reservation of tokens, or the denial of one. Pass it to the limit that made it, to settle or
/// cancel it. If it is dropped instead, the tokens stay consumed.
///
/// ```
/// use std::time::Duration;
///
/// let tokens = limitry::Limiter::new("fixed-window 10000/day".parse()?);
/// let estimate = tokens.reserve(8000, Duration::ZERO);
/// assert!(estimate.decision().is_allowed());
/// tokens.settle(estimate, 1000);
/// assert!(tokens.peek_n(9000).is_allowed());
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[must_use = "the decision determines whether and when the call may proceed"]
pub struct Reservation {
    /// The decision that the caller sees. In shadow mode, it can differ from the rules' decision.
    pub(crate) decision: Decision,
    pub(crate) backing: Backing,
}

pub(crate) enum Backing {
    None,
    Local(LocalReservation),
    Remote(Box<dyn RemoteReservation>),
}

/// A reservation on this machine. It owns nothing, so C and Go may forget it.
#[derive(Clone, Copy)]
pub(crate) struct LocalReservation {
    /// The limit that made it, from [`allocate_owner_id`].
    pub(crate) owner_id: u64,
    pub(crate) key: KeyHash,
    pub(crate) route: Route,
    pub(crate) undo: UndoToken,
    /// False while the reservation is denied and waiting to retry.
    pub(crate) is_admitted: bool,
    /// The clock's time at which the delay ends or the next retry is due. 0 once the decision is
    /// final.
    ready_at: u64,
    /// The clock's time after which there are no more retries.
    deadline: u64,
}

/// What a named limit needs to find a reservation's counters again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Route {
    /// The plan that the caller chose.
    pub(crate) plan_number: u32,
    /// The list of counters that were charged.
    pub(crate) layout_id: u32,
    /// The key as the caller gave it, if it is an address. Lists and overrides match those by
    /// range.
    pub(crate) address: Option<IpAddr>,
}

/// A reservation that is stored in a remote backend, or is a group of several.
pub(crate) trait RemoteReservation: Any + Send + Sync {
    /// Returns how long to sleep, unless the scheduled time has come.
    fn poll(&mut self) -> Option<Duration>;

    fn settle(self: Box<Self>, actual: u64);

    /// Returns a query for the usage of the reservation's key. It sends nothing until it is polled.
    fn start_usage(&self) -> Query {
        Query::from_empty_usage()
    }
}

/// A limit that makes local reservations and permits.
pub(crate) trait ReservationOwner: Send + Sync {
    /// Ends an admitted `reservation` at its `actual` cost. Another limit's reservation is ignored.
    fn settle_local(&self, reservation: &mut LocalReservation, actual: u64);

    /// Ends a `reservation` that is stored in a remote backend at its `actual` cost.
    fn settle_remote(&self, reservation: Box<dyn RemoteReservation>, actual: u64) {
        reservation.settle(actual);
    }

    /// See [`LocalReservation::poll`]. Another limit's reservation is denied.
    fn poll_local(
        &self,
        reservation: &mut LocalReservation,
        decision: &mut Decision,
    ) -> Option<Duration>;

    fn release_permit(&self, key: KeyHash, lease: Lease);

    /// Returns the usage of the key of a `reservation` that has been settled.
    fn get_settled_usage(&self, _reservation: &LocalReservation) -> Vec<RuleUsage> {
        Vec::new()
    }
}

/// A named limit, whose outgoing calls can wait for a permit.
pub(crate) trait SharedOwner: ReservationOwner {
    fn get_permit_waiters(&self) -> &WaitQueue<KeyHash>;
}

/// A [`ReservationOwner`] that is borrowed or shared.
#[derive(Clone)]
pub(crate) enum Owner<'a> {
    Borrowed(&'a dyn ReservationOwner),
    Shared(Arc<dyn SharedOwner>),
}

impl<'a> Deref for Owner<'a> {
    type Target = dyn ReservationOwner + 'a;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Borrowed(owner) => *owner,
            Self::Shared(owner) => &**owner,
        }
    }
}

/// Returns a number that no other limit in this process has.
pub(crate) fn allocate_owner_id() -> u64 {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    LAST_ID.fetch_add(1, Relaxed) + 1
}

impl LocalReservation {
    /// Returns a reservation with a final decision, for the charges of `undo`.
    #[inline(always)]
    pub(crate) fn new(owner_id: u64, key: KeyHash, route: Route, undo: UndoToken) -> Self {
        Self {
            owner_id,
            key,
            route,
            undo,
            is_admitted: true,
            ready_at: 0,
            deadline: 0,
        }
    }

    /// Returns the number of tokens that a settlement at `actual` refunds. Returns `None` unless
    /// the limit `owner_id` admitted this reservation and `actual` is at most its cost.
    #[inline(always)]
    pub(crate) fn get_unused(&self, owner_id: u64, actual: u64) -> Option<u64> {
        self.undo
            .cost
            .checked_sub(actual)
            .filter(|_| self.owner_id == owner_id && self.is_admitted)
    }

    /// Returns the number of tokens that a settlement at `actual` must still charge. Returns `None`
    /// unless the limit `owner_id` admitted this reservation and `actual` exceeds its cost.
    pub(crate) fn get_overrun(&self, owner_id: u64, actual: u64) -> Option<u64> {
        let overrun = actual
            .checked_sub(self.undo.cost)
            .filter(|&overrun| overrun > 0);
        overrun.filter(|_| self.owner_id == owner_id && self.is_admitted)
    }

    /// Takes a step towards a final `decision`, and returns how long to sleep before the next, if
    /// it is not final yet. A retry calls `consume` with the key, the cost and the mode.
    pub(crate) fn poll(
        &mut self,
        decision: &mut Decision,
        clock: &Clock,
        consume: impl Fn(KeyHash, u64, Mode) -> Admission,
    ) -> Option<Duration> {
        while self.ready_at != 0 {
            let now = clock.exact_now();
            if now < self.ready_at {
                return Some(clock.get_sleep_duration(self.ready_at - now));
            }
            if self.is_admitted {
                decision.wait = 0;
                self.ready_at = 0;
                break;
            }
            let mode = Mode::Reserve {
                max_wait_nanos: self.deadline.saturating_sub(now),
            };
            let admission = consume(self.key, self.undo.cost, mode);
            *decision = admission.decision;
            self.set_admission(&admission, clock);
        }
        None
    }

    /// Ends the wait, with nothing to settle.
    pub(crate) fn abandon(&mut self) {
        self.is_admitted = false;
        self.ready_at = 0;
    }

    fn set_admission(&mut self, admission: &Admission, clock: &Clock) {
        let Admission {
            decision,
            undo,
            should_retry,
            ..
        } = *admission;
        self.undo = undo;
        self.is_admitted = decision.is_allowed();
        let is_pending = decision.wait > 0 && (self.is_admitted || should_retry);
        self.ready_at = if is_pending {
            clock.exact_now().saturating_add(decision.wait)
        } else {
            0
        };
    }
}

impl Reservation {
    /// Returns a reservation for `decision` that has nothing to settle.
    #[inline(always)]
    pub(crate) fn empty(decision: Decision) -> Self {
        Self {
            decision,
            backing: Backing::None,
        }
    }

    pub(crate) fn remote(decision: Decision, remote: impl RemoteReservation + 'static) -> Self {
        Self {
            decision,
            backing: Backing::Remote(Box::new(remote)),
        }
    }

    /// Returns the reservation for an `admission` of `key` by the limit `owner_id`. A denial
    /// retries for up to `max_wait_nanos`.
    #[inline(always)]
    pub(crate) fn local(
        admission: &Admission,
        owner_id: u64,
        key: KeyHash,
        route: Route,
        max_wait_nanos: u64,
        clock: &Clock,
    ) -> Self {
        let decision = admission.decision;
        if !decision.is_allowed() && !admission.should_retry {
            return Self::empty(decision);
        }
        let mut local = LocalReservation::new(owner_id, key, route, admission.undo);
        if decision.wait > 0 {
            local.deadline = clock.exact_now().saturating_add(max_wait_nanos);
            local.set_admission(admission, clock);
        }
        Self {
            decision,
            backing: Backing::Local(local),
        }
    }

    /// Returns whether the tokens were reserved, and the delay from the time of the reservation
    /// until they may be used. Once polling has finished, an admission has no delay.
    #[inline]
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// For the C interface: returns whether dropping the reservation would free memory.
    #[doc(hidden)]
    #[inline(always)]
    pub fn owns_memory(&self) -> bool {
        matches!(self.backing, Backing::Remote(_))
    }

    /// Returns whether polling has yet to make its decision final.
    #[inline(always)]
    pub(crate) fn is_pending(&self) -> bool {
        self.decision.wait > 0
            && match &self.backing {
                Backing::None => false,
                Backing::Local(local) => local.ready_at != 0,
                Backing::Remote(_) => true,
            }
    }

    /// Takes a step towards a final decision, and returns how long to sleep before the next. A
    /// local reservation needs its `owner`.
    pub(crate) fn poll_in(&mut self, owner: Option<&dyn ReservationOwner>) -> Option<Duration> {
        if !self.is_pending() {
            return None;
        }
        match (&mut self.backing, owner) {
            (Backing::Local(local), Some(owner)) => owner.poll_local(local, &mut self.decision),
            (Backing::Remote(remote), _) => {
                let sleep_duration = remote.poll();
                if sleep_duration.is_none() {
                    self.decision.wait = 0;
                }
                sleep_duration
            }
            _ => {
                *self = Self::empty(Decision::denied(0, None));
                None
            }
        }
    }

    pub(crate) fn poll_with(&mut self, owner: &dyn ReservationOwner) -> Option<Duration> {
        self.poll_in(Some(owner))
    }

    /// Settles the reservation at its `actual` cost. A local reservation needs its `owner`.
    #[inline(always)]
    pub(crate) fn settle_in(
        mut self,
        owner: Option<&(impl ReservationOwner + ?Sized)>,
        actual: u64,
    ) {
        match self.backing {
            Backing::Local(ref mut local) => {
                if let Some(owner) = owner {
                    owner.settle_local(local, actual);
                }
            }
            Backing::Remote(remote) => match owner {
                Some(owner) => owner.settle_remote(remote, actual),
                None => remote.settle(actual),
            },
            Backing::None => {}
        }
    }

    /// Settles the reservation as [`settle_in`](Self::settle_in) does, and returns a query for its
    /// key's usage afterwards.
    pub(crate) fn settle_and_start_usage(
        self,
        owner: Option<&dyn ReservationOwner>,
        actual: u64,
    ) -> Query {
        let query = match (&self.backing, owner) {
            (&Backing::Local(mut local), Some(owner)) => {
                owner.settle_local(&mut local, actual);
                return Query::from_usage(owner.get_settled_usage(&local), Source::Local);
            }
            (Backing::Remote(remote), _) => remote.start_usage(),
            _ => Query::from_empty_usage(),
        };
        self.settle_in(owner, actual);
        query
    }

    #[inline(always)]
    pub(crate) fn settle_with(self, owner: &impl ReservationOwner, actual: u64) {
        self.settle_in(Some(owner), actual);
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reservation")
            .field(&self.decision())
            .finish()
    }
}

/// For the C interface: the charges that the fast path had made when it was interrupted, as three
/// integers. The third is never 0.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Rollback(pub [u64; 3]);

impl Rollback {
    #[inline(always)]
    pub(crate) fn new(charges: PartialCharges, layout_id: u32) -> Self {
        Self([
            charges.charged_at,
            charges.reset_number,
            u64::from(layout_id) << 32 | u64::from(charges.charged),
        ])
    }

    /// Returns the reservation that `cost` tokens of `key` by the limit `owner_id` would have had.
    pub(crate) fn to_reservation(self, owner_id: u64, key: KeyHash, cost: u64) -> LocalReservation {
        let [charged_at, reset_number, layout_and_charged] = self.0;
        let undo = PartialCharges {
            charged_at,
            reset_number,
            charged: layout_and_charged as u16,
        }
        .to_undo_token(cost);
        LocalReservation::new(
            owner_id,
            key,
            Route {
                layout_id: (layout_and_charged >> 32) as u32,
                ..Route::default()
            },
            undo,
        )
    }
}
