//! What decides which calls reach a simulated server. Times are in seconds.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Wake, Waker};
use std::time::Duration;

use limitry::{
    Acquisition, Key, LoadShedder, ManualClock, Overloaded, PermitQuery, PermitRequest, Priority,
    ShedderPermit,
};

#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub tenant: u64,
    pub priority: Priority,
}

/// The index of each call that has been decided, and whether it is admitted.
pub type Decisions = VecDeque<(usize, bool)>;

/// A concurrency limiter. Its methods add to `decisions` each call that they admit or shed.
pub trait Gate {
    fn start_call(&mut self, index: usize, caller: Caller, now: f64, decisions: &mut Decisions);
    fn end_call(&mut self, index: usize, now: f64, decisions: &mut Decisions);
    fn get_limit(&self) -> u32;

    /// Returns when [`run_timer`](Self::run_timer) must be called.
    fn get_timer_time(&self) -> f64 {
        f64::INFINITY
    }

    fn run_timer(&mut self, _now: f64, _decisions: &mut Decisions) {}
}

struct CallWaker {
    index: usize,
    sender: Sender<usize>,
}

impl Wake for CallWaker {
    fn wake(self: Arc<Self>) {
        // At the end of a simulation, nothing receives any more.
        let _ = self.sender.send(self.index);
    }
}

/// A [`LoadShedder`] on a manual clock.
pub struct ShedderGate {
    shedder: &'static LoadShedder,
    clock: ManualClock,
    queries: HashMap<usize, (PermitQuery<'static>, Waker)>,
    permits: HashMap<usize, ShedderPermit<'static>>,
    /// The bits of the time at which to poll a query, and its call's index.
    timers: BinaryHeap<Reverse<(u64, usize)>>,
    sender: Sender<usize>,
    woken_calls: Receiver<usize>,
}

pub fn create_shedder_gate() -> Box<dyn Gate> {
    let clock = ManualClock::new();
    let (sender, woken_calls) = channel();
    Box::new(ShedderGate {
        // The queries borrow the shedder, so it cannot be a field beside them.
        shedder: Box::leak(Box::new(LoadShedder::with_clock(&clock))),
        clock,
        queries: HashMap::new(),
        permits: HashMap::new(),
        timers: BinaryHeap::new(),
        sender,
        woken_calls,
    })
}

impl ShedderGate {
    fn poll_query(&mut self, index: usize, now: f64, decisions: &mut Decisions) {
        let Some((query, waker)) = self.queries.get_mut(&index) else {
            return;
        };
        match query.poll(waker) {
            ControlFlow::Continue(duration) => {
                // The extra nanosecond makes up for rounding.
                let time = now + duration.as_secs_f64() + 1e-9;
                self.timers.push(Reverse((time.to_bits(), index)));
            }
            ControlFlow::Break(result) => {
                self.queries.remove(&index);
                self.apply_result(index, result, decisions);
            }
        }
    }

    fn poll_woken_calls(&mut self, now: f64, decisions: &mut Decisions) {
        while let Ok(index) = self.woken_calls.try_recv() {
            self.poll_query(index, now, decisions);
        }
    }

    fn apply_result(
        &mut self,
        index: usize,
        result: Result<ShedderPermit<'static>, Overloaded>,
        decisions: &mut Decisions,
    ) {
        decisions.push_back((index, result.is_ok()));
        self.permits.extend(result.map(|permit| (index, permit)));
    }
}

impl Gate for ShedderGate {
    fn start_call(&mut self, index: usize, caller: Caller, now: f64, decisions: &mut Decisions) {
        self.clock.set(Duration::from_secs_f64(now));
        let request = PermitRequest {
            tenant: Some(Key::Integer(caller.tenant)),
            priority: caller.priority,
            timeout: None,
        };
        match self.shedder.start_acquiring(request) {
            Acquisition::Ready(result) => self.apply_result(index, result, decisions),
            Acquisition::Waiting(query) => {
                let sender = self.sender.clone();
                let waker = Waker::from(Arc::new(CallWaker { index, sender }));
                self.queries.insert(index, (query, waker));
                self.poll_query(index, now, decisions);
            }
        }
        self.poll_woken_calls(now, decisions);
    }

    fn end_call(&mut self, index: usize, now: f64, decisions: &mut Decisions) {
        self.clock.set(Duration::from_secs_f64(now));
        self.permits.remove(&index);
        self.poll_woken_calls(now, decisions);
        let snapshot = self.shedder.snapshot();
        assert_eq!(snapshot.in_flight as usize, self.permits.len());
        assert_eq!(snapshot.queue_length as usize, self.queries.len());
    }

    fn get_limit(&self) -> u32 {
        self.shedder.snapshot().limit
    }

    fn get_timer_time(&self) -> f64 {
        let first_timer = self.timers.peek();
        first_timer.map_or(f64::INFINITY, |&Reverse((time, _))| f64::from_bits(time))
    }

    fn run_timer(&mut self, now: f64, decisions: &mut Decisions) {
        self.clock.set(Duration::from_secs_f64(now));
        let Reverse((_, index)) = self.timers.pop().expect("a timer is due");
        self.poll_query(index, now, decisions);
        self.poll_woken_calls(now, decisions);
    }
}
