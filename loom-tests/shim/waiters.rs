//! Exposes to the models the wait queue and a guard's wait, which are private to the crate.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::wait_queue::{self, WaitRequest, WaitStatus};
use crate::{Guard, guard};

pub struct WaitQueue(Arc<wait_queue::WaitQueue<()>>);

impl Default for WaitQueue {
    fn default() -> Self {
        Self(wait_queue::WaitQueue::new())
    }
}

impl WaitQueue {
    pub fn join(&self) -> Waiter {
        Waiter(self.0.join(WaitRequest {
            key: (),
            rank: 0,
            cost: 0,
            deadline: u64::MAX,
        }))
    }

    pub fn notify(&self) {
        self.0.notify(());
    }
}

pub struct Waiter(wait_queue::Waiter<()>);

impl Waiter {
    /// Returns whether the waiter should try now.
    pub fn poll(&mut self, waker: &Waker) -> bool {
        self.0.poll(waker, 0) == WaitStatus::Ready
    }
}

pub struct GuardWait(guard::GuardWait);

impl GuardWait {
    pub fn new(guard: &Guard) -> Self {
        Self(guard::GuardWait::new(guard, "", Duration::MAX))
    }

    /// Returns `None` while it waits, and then whether it holds a permit.
    pub fn poll(&mut self, waker: &Waker) -> Option<bool> {
        self.0
            .poll(waker)
            .break_value()
            .map(|result| result.is_ok())
    }
}
