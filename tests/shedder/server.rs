//! Simulated servers. Times are in seconds.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerKind {
    /// Each worker serves one call at a time, and the other calls wait in order of arrival.
    WorkerPool,
    /// All calls share the workers equally.
    ProcessorSharing,
    /// As `ProcessorSharing`, but at twice as many calls as workers, it does 23% less work, and at
    /// four times, 47% less.
    Thrashing,
}

pub const SERVER_KINDS: [ServerKind; 3] = [
    ServerKind::WorkerPool,
    ServerKind::ProcessorSharing,
    ServerKind::Thrashing,
];

/// A server whose running calls all progress at the same speed.
pub struct Server {
    kind: ServerKind,
    pub worker_count: f64,
    /// The speed of a call that has a worker to itself. It is 0 during a pause.
    pub speed: f64,
    /// The work that a call would have received if it had been running since the start.
    progress: f64,
    /// The bits of the `progress` at which each running call ends, and the call's index.
    running_calls: BinaryHeap<Reverse<(u64, usize)>>,
    /// The work and the index of each call that waits for a worker.
    waiting_calls: VecDeque<(f64, usize)>,
}

impl Server {
    pub fn new(kind: ServerKind) -> Self {
        Self {
            kind,
            worker_count: 1.0,
            speed: 1.0,
            progress: 0.0,
            running_calls: BinaryHeap::new(),
            waiting_calls: VecDeque::new(),
        }
    }

    fn get_call_speed(&self) -> f64 {
        let calls_per_worker = (self.running_calls.len() as f64 / self.worker_count).max(1.0);
        match self.kind {
            ServerKind::WorkerPool => self.speed,
            ServerKind::ProcessorSharing => self.speed / calls_per_worker,
            ServerKind::Thrashing => {
                self.speed / calls_per_worker / (1.0 + 0.3 * (calls_per_worker - 1.0))
            }
        }
    }

    pub fn start_call(&mut self, index: usize, work: f64) {
        self.waiting_calls.push_back((work, index));
        self.assign_workers();
    }

    fn assign_workers(&mut self) {
        while (self.kind != ServerKind::WorkerPool
            || (self.running_calls.len() as f64) < self.worker_count)
            && let Some((work, index)) = self.waiting_calls.pop_front()
        {
            self.running_calls
                .push(Reverse(((self.progress + work).to_bits(), index)));
        }
    }

    /// Returns the time until the next call ends, which is infinite if none is progressing.
    pub fn get_time_until_completion(&self) -> f64 {
        match self.running_calls.peek() {
            Some(&Reverse((end, _))) if self.speed > 0.0 => {
                (f64::from_bits(end) - self.progress).max(0.0) / self.get_call_speed()
            }
            _ => f64::INFINITY,
        }
    }

    pub fn advance(&mut self, duration: f64) {
        self.progress += duration * self.get_call_speed();
    }

    /// Ends the call that is due, and returns its index.
    pub fn complete_call(&mut self) -> usize {
        let Reverse((_, index)) = self.running_calls.pop().expect("a call is running");
        self.assign_workers();
        index
    }
}
