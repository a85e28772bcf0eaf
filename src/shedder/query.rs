//! A call that waits in a load shedder's queue.

use std::fmt;
use std::ops::ControlFlow;
use std::task::Waker;
use std::time::Duration;

use super::state::QueuedCall;
use super::{LoadShedder, Overloaded, ShedderPermit};
use crate::clock::to_nanos;
use crate::limiter::query::block_until_ready;

/// The state of a request for a permit of a [`LoadShedder`].
#[derive(Debug)]
pub enum Acquisition<'a> {
    /// The call has been admitted or shed.
    Ready(Result<ShedderPermit<'a>, Overloaded>),
    /// The call is in the queue.
    Waiting(PermitQuery<'a>),
}

/// A call that is waiting for a permit of a [`LoadShedder`]. Dropping it leaves the queue.
#[must_use = "a query holds a position in the queue until it is dropped"]
pub struct PermitQuery<'a> {
    pub(super) shedder: &'a LoadShedder,
    /// `None` once the call has its result.
    pub(super) call: Option<QueuedCall>,
}

type Progress<'a> = ControlFlow<Result<ShedderPermit<'a>, Overloaded>, Duration>;

impl<'a> PermitQuery<'a> {
    /// Advances the query without blocking. `Continue` has the time on the shedder's clock after
    /// which to poll again, unless `waker` is woken earlier.
    ///
    /// # Panics
    /// Panics if an earlier poll has returned the result.
    pub fn poll(&mut self, waker: &Waker) -> Progress<'a> {
        let call = self
            .call
            .as_mut()
            .expect("PermitQuery was polled after it returned its result");
        let result = match self.shedder.0.poll_call(call, waker) {
            ControlFlow::Continue(sleep_nanos) => {
                return ControlFlow::Continue(Duration::from_nanos(sleep_nanos));
            }
            ControlFlow::Break(result) => result,
        };
        let result = result.map(|admission| {
            ShedderPermit::new(self.shedder, admission.started_at, Some(admission.charge))
        });
        // Leaving the queue wakes the next call.
        self.call = None;
        ControlFlow::Break(result)
    }

    /// For the C interface: [`poll`](Self::poll), with a sleep duration in real time.
    #[doc(hidden)]
    pub fn step(&mut self, waker: &Waker) -> Progress<'a> {
        let clock = &self.shedder.0.clock;
        self.poll(waker)
            .map_continue(|duration| clock.get_sleep_duration(to_nanos(duration)))
    }

    /// Blocks until the call is admitted or shed.
    pub fn finish(mut self) -> Result<ShedderPermit<'a>, Overloaded> {
        block_until_ready(|waker| self.step(waker))
    }
}

impl fmt::Debug for PermitQuery<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("PermitQuery")
            .finish_non_exhaustive()
    }
}
