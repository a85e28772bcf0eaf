//! Submits work to a guard's thread pool, and collects or cancels its result.

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};

use super::calls::{report_result, run_catching_panic};
use super::error::{Cause, GuardError};
use super::handle::Guard;
use super::outcome::Outcome;
use super::permit::Call;
use super::pool::{Job, PoolShared, Submission};

/// A handle to work that was [submitted](Guard::submit). If the handle is dropped, the work still
/// runs and is counted.
#[must_use = "`collect` returns the result, and records a timeout as soon as it expires"]
pub struct Pending<T, E>(Result<AcceptedJob<T, E>, Outcome>);

struct AcceptedJob<T, E> {
    submission: Arc<Submission>,
    receiver: Receiver<Result<T, Cause<E>>>,
    pool: Arc<PoolShared>,
}

impl<T, E> AcceptedJob<T, E> {
    /// Reports `outcome`, and removes the job from the queue if it has not started. Returns false
    /// if the work reported its own outcome first.
    fn abandon(&self, outcome: Outcome) -> bool {
        let Submission { core, admission } = &*self.submission;
        let is_first = core.report_abandoned(admission, outcome).is_some();
        if is_first {
            self.pool.remove_queued_job(&self.submission);
        }
        is_first
    }
}

impl Guard {
    /// Submits `work` to the guard's thread pool, and returns immediately. The timeout starts now.
    /// Work that times out or is cancelled while queued never starts.
    ///
    /// ```
    /// use limitry::{Cause, Guard, GuardSettings};
    /// use std::time::Duration;
    ///
    /// let mut settings = GuardSettings::default();
    /// settings.timeout = Some(Duration::from_millis(10));
    /// let backend = Guard::new(settings)?;
    /// let hung = backend.submit(|_| Ok::<_, ()>(std::thread::sleep(Duration::from_secs(60))));
    /// assert_eq!(hung.collect().unwrap_err().cause, Cause::Timeout);
    /// # Ok::<(), limitry::SettingsError>(())
    /// ```
    pub fn submit<T: Send + 'static, E: Send + 'static>(
        &self,
        work: impl FnOnce(Call<'_>) -> Result<T, E> + Send + 'static,
    ) -> Pending<T, E> {
        self.refresh_after_fork();
        Pending(self.core.admit(true).and_then(|admission| {
            let submission = Arc::new(Submission {
                core: self.core.clone(),
                admission,
            });
            let (sender, receiver) = sync_channel(1);
            let job_submission = submission.clone();
            let job = move || {
                let call = job_submission.as_call();
                let result = if call.time_left().is_zero() {
                    Err(Cause::Timeout)
                } else {
                    run_catching_panic(call, work)
                };
                // The permit is released before the result is sent, so that the caller's next call
                // can acquire it.
                let _ = sender.send(report_result(result, |outcome| {
                    call.core.finish(call.admission, outcome)
                }));
            };
            if self.pool.try_enqueue(Job {
                submission: submission.clone(),
                run: Box::new(job),
            }) {
                return Ok(AcceptedJob {
                    submission,
                    receiver,
                    pool: self.pool.0.clone(),
                });
            }
            self.core.finish(&submission.admission, Outcome::Rejected);
            Err(Outcome::Rejected)
        }))
    }
}

impl<T, E> Pending<T, E> {
    /// Waits for the result, until the timeout at most. Work that is still running then keeps its
    /// thread and its permit until it ends, so hung calls cannot accumulate.
    pub fn collect(self) -> Result<T, GuardError<E>> {
        let accepted = self.0.map_err(Cause::from_denial)?;
        let (call, receiver) = (accepted.submission.as_call(), &accepted.receiver);
        while let Some(sleep_duration) = call.get_sleep_duration() {
            match receiver.recv_timeout(sleep_duration) {
                Ok(result) => return Ok(result?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        if accepted.abandon(Outcome::Timeout) {
            return Err(Cause::Timeout.into());
        }
        // The work was counted first, so its result is about to be sent.
        Ok(receiver.recv().unwrap_or(Err(Cause::Timeout))?)
    }

    /// Cancels the call. The breaker ignores it, unless the timeout has already expired. The work's
    /// [`time_left`](Call::time_left) becomes zero.
    pub fn cancel(self) {
        if let Ok(accepted) = self.0 {
            let has_timed_out = accepted.submission.as_call().time_left().is_zero();
            accepted.abandon(if has_timed_out {
                Outcome::Timeout
            } else {
                Outcome::Cancelled
            });
        }
    }
}

impl<T, E> fmt::Debug for Pending<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending")
            .field(
                &self
                    .0
                    .as_ref()
                    .map(|accepted| accepted.submission.as_call()),
            )
            .finish()
    }
}
