//! The thread pool that runs a guard's submitted work.
//!
//! The pool's state is protected by a mutex. The bulkhead has already bounded the work that comes
//! here, so the queue needs no bound of its own. Threads start on demand, and end when they have
//! been idle for a minute, when the pool shrinks, or when the guard is dropped and the queue is
//! empty.
//!
//! Queued work holds a permit in the bulkhead, and starts only while fewer than the bulkhead's size
//! of the other holders run, on any thread. So if it has to wait, more permits are in use than the
//! size. A thread that releases a permit in that state takes the lock and wakes a worker, which
//! checks the bulkhead under the same lock.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::guard_core::{GuardCore, JobQueue, QueueWaker};
use super::permit::{Admission, Call};
use crate::sync::lock;

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Job {
    pub(super) submission: Arc<Submission>,
    pub(super) run: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct Workers {
    queue: VecDeque<Job>,
    size: usize,
    thread_count: usize,
    running: Vec<Arc<Submission>>,
    is_closed: bool,
    /// The process that owns the threads. A forked child has a copy of this state, but none of the
    /// threads.
    process_id: u32,
}

impl Workers {
    fn pop_runnable_job(&mut self) -> Option<Job> {
        let permits = &self.queue.front()?.submission.core.permits;
        if !permits.has_capacity_to_start(self.queue.len()) {
            return None;
        }
        self.queue.pop_front()
    }
}

#[derive(Default)]
pub(super) struct PoolShared {
    workers: Mutex<Workers>,
    state_changed: Condvar,
}

pub(super) struct Pool(pub(super) Arc<PoolShared>);

impl JobQueue for PoolShared {
    fn wake_worker(&self) {
        if !self.lock().queue.is_empty() {
            self.state_changed.notify_one();
        }
    }
}

impl PoolShared {
    fn lock(&self) -> MutexGuard<'_, Workers> {
        let mut workers = lock(&self.workers);
        if workers.process_id != std::process::id() {
            // Only the parent process runs, counts and drops the jobs that were submitted before
            // the fork.
            for Job { submission, run } in workers.queue.drain(..) {
                std::mem::forget(run);
                submission.core.release_unreported(&submission.admission);
            }
            for submission in workers.running.drain(..) {
                submission.core.release_unreported(&submission.admission);
            }
            workers.thread_count = 0;
            workers.process_id = std::process::id();
        }
        workers
    }

    /// Removes the job of `submission` from the queue and releases its permit, unless it has
    /// started.
    pub(super) fn remove_queued_job(&self, submission: &Arc<Submission>) {
        let mut workers = self.lock();
        let index = workers
            .queue
            .iter()
            .position(|job| Arc::ptr_eq(&job.submission, submission));
        let job = index.and_then(|index| workers.queue.remove(index));
        if job.is_some() {
            submission.core.release_unreported(&submission.admission);
        }
        // The work's destructor must not run under the lock.
        drop(workers);
        // A thread may have been waiting only for this job.
        self.state_changed.notify_one();
    }

    /// Starts threads for the jobs that have none, as far as the size and the OS allow.
    fn spawn_workers(self: &Arc<Self>, workers: &mut Workers) {
        while workers.thread_count
            < workers
                .size
                .min(workers.running.len() + workers.queue.len())
        {
            let shared = self.clone();
            if crate::spawn::spawn("limitry-guard", move || shared.run_worker()).is_err() {
                return;
            }
            workers.thread_count += 1;
        }
    }

    fn run_worker(&self) {
        let mut workers = self.lock();
        while workers.thread_count <= workers.size {
            if let Some(Job { submission, run }) = workers.pop_runnable_job() {
                workers.running.push(submission.clone());
                if !workers.queue.is_empty() {
                    // One notification can follow the release of capacity for several jobs.
                    self.state_changed.notify_one();
                }
                drop(workers);
                // `run` catches the work's own panic. This catches a panic in a destructor.
                let _ = catch_unwind(AssertUnwindSafe(run));
                self.lock()
                    .running
                    .retain(|other| !Arc::ptr_eq(other, &submission));
                // This can be the last use of the listener, whose destructor must not run under the
                // lock.
                drop(submission);
                workers = self.lock();
            } else if workers.is_closed && workers.queue.is_empty() {
                break;
            } else {
                let (relocked_workers, wait_result) = self
                    .state_changed
                    .wait_timeout(workers, IDLE_TIMEOUT)
                    .unwrap_or_else(PoisonError::into_inner);
                workers = relocked_workers;
                if wait_result.timed_out() && workers.queue.is_empty() {
                    break;
                }
            }
        }
        workers.thread_count -= 1;
        // This thread may have been woken for a job that it is leaving behind.
        self.state_changed.notify_one();
    }
}

impl Pool {
    pub(super) fn new(size: u32) -> Self {
        let pool = Self(Arc::default());
        pool.resize(size);
        pool
    }

    pub(super) fn create_waker(&self) -> QueueWaker {
        QueueWaker(Some(Arc::<PoolShared>::downgrade(&self.0)))
    }

    pub(super) fn resize(&self, size: u32) {
        let mut workers = self.0.lock();
        workers.size = size as usize;
        self.0.spawn_workers(&mut workers);
        self.0.state_changed.notify_all();
    }

    /// Queues `job`. Returns false if the pool has no thread and the OS cannot start one.
    pub(super) fn try_enqueue(&self, job: Job) -> bool {
        let mut workers = self.0.lock();
        workers.queue.push_back(job);
        self.0.spawn_workers(&mut workers);
        let rejected_job = if workers.thread_count == 0 {
            workers.queue.pop_back()
        } else {
            None
        };
        drop(workers);
        self.0.state_changed.notify_one();
        rejected_job.is_none()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.lock().is_closed = true;
        self.0.state_changed.notify_all();
    }
}

/// A call that both the caller and a thread of the pool refer to.
pub(super) struct Submission {
    pub(super) core: Arc<GuardCore>,
    pub(super) admission: Admission,
}

impl Submission {
    pub(super) fn as_call(&self) -> Call<'_> {
        Call {
            core: &self.core,
            admission: &self.admission,
        }
    }
}
