//! The result of a call, which is ready or pending. Every language's interface waits for it by
//! calling `poll` between sleeps.

use std::any::Any;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::permit::Permit;
use super::reservation::Owner;
use crate::key::KeyHash;
use crate::wait_queue::WaitQueue;
use crate::{Decision, Headers, LimitPermit, Reservation, RuleUsage, Source};

/// The result of one step: the ready query, or how long to sleep unless woken.
pub(crate) type Progress<'a> = ControlFlow<ScopedQuery<'a>, Duration>;

/// A call that has no final decision yet. Dropping it cancels the call.
pub(crate) trait PendingCall<'a>: Send + Sync {
    /// With `may_block`, the step may perform I/O on the calling thread instead of delegating it to
    /// another.
    fn step(&mut self, waker: &Waker, may_block: bool) -> Progress<'a>;

    /// Before the first step, adds the requests that the step would send to `batches` instead.
    fn add_to_batch(&mut self, _batches: &mut Batches) {}

    /// Returns whether the call is waiting for something that only its waker reports.
    fn needs_waker(&self) -> bool {
        false
    }
}

/// The requests of several queries, grouped by remote backend so that each group takes one round
/// trip.
#[derive(Default)]
pub(crate) struct Batches(Vec<Box<dyn RequestBatch>>);

pub(crate) trait RequestBatch: Any {
    /// With `is_all_or_nothing`, the backend may deny the entire batch if it denies one request.
    fn send(self: Box<Self>, is_all_or_nothing: bool);
}

impl Batches {
    /// Returns the batch of one backend.
    pub(crate) fn get_batch<B: RequestBatch + Default>(&mut self) -> &mut B {
        let existing_index = self
            .0
            .iter()
            .position(|batch| (&**batch as &dyn Any).is::<B>());
        let index = match existing_index {
            Some(index) => index,
            None => {
                self.0.push(Box::new(B::default()));
                self.0.len() - 1
            }
        };
        (&mut *self.0[index] as &mut dyn Any)
            .downcast_mut()
            .expect("the batch at index has type B")
    }

    pub(super) fn send(self, is_all_or_nothing: bool) {
        for batch in self.0 {
            batch.send(is_all_or_nothing);
        }
    }
}

/// A [`ScopedQuery`] that borrows nothing. Shared and named limits return this type.
pub type Query = ScopedQuery<'static>;

/// A call whose decision may still be pending. Block on it with [`finish`](Self::finish), `.await`
/// it on tokio, or drive it from any event loop with [`poll`](Self::poll). Nothing is sent to Redis
/// until you do one of these.
///
/// Dropping a query that is waiting for its scheduled time cancels its reservation. A query for
/// [`Operation::Enter`](crate::Operation::Enter) holds the permit.
#[must_use = "a query may already have consumed tokens, and a request is limited only if its decision is acted on"]
pub struct ScopedQuery<'a> {
    /// `decision` and `headers` are final unless `body` is pending.
    decision: Decision,
    headers: Headers,
    body: Body<'a>,
}

#[expect(clippy::large_enum_variant, reason = "a ready query must not allocate")]
enum Body<'a> {
    Empty,
    /// The tokens that an [`Operation::TakeUpTo`](crate::Operation::TakeUpTo) took.
    Granted(u64),
    /// The result of an [`Operation::Usage`](crate::Operation::Usage).
    Usage(Vec<RuleUsage>),
    Holding(Holdings<'a>),
    Pending(Box<dyn PendingCall<'a> + 'a>),
}

/// The reservation and the permit that an admitted call holds.
pub(crate) struct Holdings<'a> {
    pub(crate) reservation: Reservation,
    /// The limit of a local reservation, if the query may have to poll or cancel that.
    pub(crate) owner: Option<Owner<'a>>,
    pub(crate) permit: Permit<'a>,
}

impl Holdings<'_> {
    pub(crate) fn new(reservation: Reservation) -> Self {
        Self {
            reservation,
            owner: None,
            permit: Permit::None,
        }
    }

    pub(super) fn poll(&mut self) -> Option<Duration> {
        self.reservation.poll_in(self.owner.as_deref())
    }

    pub(super) fn take_reservation(&mut self) -> Reservation {
        let empty = Reservation::empty(self.reservation.decision);
        std::mem::replace(&mut self.reservation, empty)
    }

    pub(super) fn cancel(&mut self) {
        self.take_reservation().settle_in(self.owner.as_deref(), 0);
    }
}

impl<'a> ScopedQuery<'a> {
    #[inline(always)]
    pub(crate) fn ready(decision: Decision) -> Self {
        Self::with_headers(decision, Headers::default())
    }

    #[inline(always)]
    pub(crate) fn with_headers(decision: Decision, headers: Headers) -> Self {
        Self {
            decision,
            headers,
            body: Body::Empty,
        }
    }

    #[inline(always)]
    pub(crate) fn from_grant(decision: Decision, granted: u64) -> Self {
        Self {
            decision,
            headers: Headers::default(),
            body: Body::Granted(granted),
        }
    }

    /// For the C interface: returns a ready usage query with no rules.
    #[doc(hidden)]
    pub fn from_empty_usage() -> Self {
        Self::from_usage(Vec::new(), Source::Local)
    }

    pub(crate) fn from_usage(usage: Vec<RuleUsage>, source: Source) -> Self {
        Self {
            decision: Decision::UNLIMITED.with_source(source),
            headers: Headers::default(),
            body: Body::Usage(usage),
        }
    }

    /// Returns a ready query with the decision of the reservation in `holdings`, without waiting
    /// for its delay.
    #[inline(always)]
    pub(crate) fn from_holdings(holdings: Holdings<'a>, headers: Headers) -> Self {
        Self {
            decision: holdings.reservation.decision,
            headers,
            body: Body::Holding(holdings),
        }
    }

    pub(crate) fn pending(call: impl PendingCall<'a> + 'a) -> Self {
        Self {
            decision: Decision::FULL,
            headers: Headers::default(),
            body: Body::Pending(Box::new(call)),
        }
    }

    /// Takes the first step of `call` now, with no waker, and allocates only if it is then pending.
    #[inline(always)]
    pub(crate) fn start(mut call: impl PendingCall<'a> + 'a) -> Self {
        match call.step(Waker::noop(), false) {
            Progress::Break(ready) => ready,
            Progress::Continue(_) => Self::pending(call),
        }
    }

    /// Returns this ready query as shadow mode shows it: admitted, and with `granted` tokens taken.
    pub(crate) fn into_shadow(mut self, granted: u64) -> Self {
        self.decision = self.decision.to_shadow();
        self.headers = Headers::default();
        match &mut self.body {
            Body::Holding(holdings) => holdings.reservation.decision = self.decision,
            body => *body = Body::Granted(granted),
        }
        self
    }

    pub(crate) fn get_holdings(&mut self) -> Option<&mut Holdings<'a>> {
        if let Body::Holding(holdings) = &mut self.body {
            Some(holdings)
        } else {
            None
        }
    }

    pub(crate) fn take_holdings(&mut self) -> Option<Holdings<'a>> {
        match std::mem::replace(&mut self.body, Body::Empty) {
            Body::Holding(holdings) => Some(holdings),
            other => {
                self.body = other;
                None
            }
        }
    }

    /// Returns a ready query of [`start_entering`](crate::start_entering) as one that borrows
    /// nothing.
    pub(crate) fn into_owned_group(mut self) -> Query {
        let Some(Holdings {
            reservation,
            permit,
            ..
        }) = self.take_holdings()
        else {
            return Query::with_headers(self.decision, self.headers);
        };
        let permit = if let Permit::Remote(group) = permit {
            Permit::Remote(group)
        } else {
            Permit::None
        };
        Query::from_holdings(
            Holdings {
                reservation,
                owner: None,
                permit,
            },
            self.headers,
        )
    }

    /// For the C interface: returns whether a query with a final decision holds a reservation, a
    /// permit or a usage list.
    #[doc(hidden)]
    #[inline]
    pub fn has_holdings(&self) -> bool {
        matches!(
            self.body,
            Body::Holding(_) | Body::Usage(_) | Body::Pending(_)
        )
    }

    /// For the C interface: returns whether the query is waiting for a permit, whose release only
    /// its waker reports.
    #[doc(hidden)]
    pub fn needs_waker(&self) -> bool {
        matches!(&self.body, Body::Pending(call) if call.needs_waker())
    }

    /// See [`Permit::notify_on_remote_release`].
    pub(crate) fn notify_on_remote_release(
        &mut self,
        waiters: &Arc<WaitQueue<KeyHash>>,
        key: KeyHash,
    ) {
        if let Body::Holding(holdings) = &mut self.body {
            holdings.permit.notify_on_remote_release(waiters, key);
        }
    }

    /// Returns the final decision, or `None` while the query is pending. Many queries are ready as
    /// soon as they start.
    #[inline]
    pub fn decision(&self) -> Option<Decision> {
        (!matches!(self.body, Body::Pending(_))).then_some(self.decision)
    }

    /// Returns the HTTP response headers, once an [`Operation::Admit`](crate::Operation::Admit) has
    /// its decision. Otherwise the headers are empty.
    #[inline]
    pub fn headers(&self) -> Headers {
        self.headers
    }

    /// Returns the number of tokens that an [`Operation::TakeUpTo`](crate::Operation::TakeUpTo)
    /// consumed, once it has its decision.
    #[inline]
    pub fn granted(&self) -> u64 {
        if let Body::Granted(granted) = self.body {
            granted
        } else {
            0
        }
    }

    /// Returns the usage under each rule, once an [`Operation::Usage`](crate::Operation::Usage) has
    /// been admitted. Otherwise the list is empty.
    pub fn usage(&self) -> &[RuleUsage] {
        if let Body::Usage(usage) = &self.body {
            usage
        } else {
            &[]
        }
    }

    /// Blocks until an [`Operation::Usage`](crate::Operation::Usage) has its decision, and returns
    /// the usage or the denial.
    pub(crate) fn into_usage(mut self) -> Result<Vec<RuleUsage>, Decision> {
        let decision = self.finish();
        match self.body {
            Body::Usage(usage) => Ok(usage),
            _ => Err(decision),
        }
    }

    /// Takes the reservation of an [`Operation::Reserve`](crate::Operation::Reserve) or `Enter`
    /// that has its decision. Otherwise, returns an empty reservation, with nothing to settle or
    /// cancel.
    pub fn reservation(&mut self) -> Reservation {
        match &mut self.body {
            Body::Holding(holdings) => holdings.take_reservation(),
            _ => Reservation::empty(self.decision),
        }
    }

    /// For the C interface and the middleware: cancels the reservation of an `Enter`.
    #[doc(hidden)]
    pub fn cancel_admission(&mut self) {
        if let Body::Holding(holdings) = &mut self.body {
            holdings.cancel();
        }
    }

    /// Blocks until an [`Operation::Enter`](crate::Operation::Enter) has its decision, and returns
    /// its permit or the denial.
    pub fn permit(mut self) -> Result<LimitPermit<'a>, Decision> {
        let decision = self.finish();
        let permit = self
            .take_holdings()
            .map(|holdings| holdings.permit)
            .unwrap_or_default();
        LimitPermit::new(decision, permit).into_result()
    }

    pub(crate) fn add_to_batch(&mut self, batches: &mut Batches) {
        if let Body::Pending(call) = &mut self.body {
            call.add_to_batch(batches);
        }
    }

    /// Advances the query without blocking. Returns `Break` with the final decision, or `Continue`
    /// with a duration. Poll again after that duration or when `waker` is woken, whichever is
    /// first. The query relies on your timer to enforce its deadline.
    pub fn poll(&mut self, waker: &Waker) -> ControlFlow<Decision, Duration> {
        self.step(waker, false)
    }

    /// Blocks until the decision is final, and returns it.
    #[inline(always)]
    pub fn finish(&mut self) -> Decision {
        if let Body::Pending(_) = self.body {
            self.block_until_final();
        }
        self.decision
    }

    #[inline(never)]
    fn block_until_final(&mut self) {
        let _ = block_until_ready(|waker| self.step(waker, true));
    }

    /// For the C interface: [`poll`](Self::poll). With `may_block`, it waits up to a millisecond
    /// for a nearby Redis to reply.
    #[doc(hidden)]
    pub fn step(&mut self, waker: &Waker, may_block: bool) -> ControlFlow<Decision, Duration> {
        if let Body::Pending(call) = &mut self.body {
            match call.step(waker, may_block) {
                Progress::Continue(sleep_duration) => return ControlFlow::Continue(sleep_duration),
                Progress::Break(ready) => *self = ready,
            }
        }
        ControlFlow::Break(self.decision)
    }
}

/// Calls `step` until it breaks. Between calls, it parks the thread until the waker is woken or the
/// duration has passed.
pub(crate) fn block_until_ready<T>(mut step: impl FnMut(&Waker) -> ControlFlow<T, Duration>) -> T {
    let waker = Waker::from(Arc::new(ThreadWaker(thread::current())));
    loop {
        match step(&waker) {
            ControlFlow::Break(result) => return result,
            ControlFlow::Continue(sleep_duration) => thread::park_timeout(sleep_duration),
        }
    }
}

struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl fmt::Debug for ScopedQuery<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Query").field(&self.decision()).finish()
    }
}
