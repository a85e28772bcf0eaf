//! A query for a load shedder's permit, which keeps its result until the caller takes it.

use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Waker;
use std::time::Duration;

use limitry::{Decision, Overloaded, PermitQuery, ShedderPermit};

pub(crate) struct ShedderWait {
    /// `None` once the call has been admitted or shed.
    query: Option<PermitQuery<'static>>,
    permit: Option<ShedderPermit<'static>>,
    decision: Decision,
}

impl ShedderWait {
    pub(crate) fn new(query: PermitQuery<'static>) -> Self {
        Self {
            query: Some(query),
            permit: None,
            decision: Overloaded::to_decision(None),
        }
    }

    pub(crate) fn poll(&mut self, waker: &Waker) -> ControlFlow<Decision, Duration> {
        if let Some(query) = &mut self.query {
            match query.step(waker) {
                Break(result) => self.store_result(result),
                Continue(sleep_duration) => return Continue(sleep_duration),
            }
        }
        Break(self.decision)
    }

    /// Blocks until the call has been admitted or shed.
    pub(crate) fn finish(&mut self) -> Decision {
        if let Some(query) = self.query.take() {
            self.store_result(query.finish());
        }
        self.decision
    }

    pub(crate) fn take_permit(&mut self) -> Option<ShedderPermit<'static>> {
        let _ = self.finish();
        self.permit.take()
    }

    fn store_result(&mut self, result: Result<ShedderPermit<'static>, Overloaded>) {
        self.query = None;
        self.decision = Overloaded::to_decision(result.as_ref().err());
        self.permit = result.ok();
    }
}

impl Drop for ShedderWait {
    fn drop(&mut self) {
        if let Some(permit) = self.permit.take() {
            permit.discard();
        }
    }
}
