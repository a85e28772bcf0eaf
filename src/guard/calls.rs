//! Runs work and its fallback on the caller's own thread or task.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::error::{Cause, GuardError};
use super::handle::Guard;
use super::outcome::Outcome;
use super::permit::{Call, Permit};

/// Runs `work`, and converts its error or panic to a [`Cause`].
#[inline(always)]
pub(super) fn run_catching_panic<T, E>(
    call: Call<'_>,
    work: impl FnOnce(Call<'_>) -> Result<T, E>,
) -> Result<T, Cause<E>> {
    // Unwind safety: the panic is returned to the caller, as a thread's `join` would return it.
    catch_unwind(AssertUnwindSafe(|| work(call)))
        .map_err(Cause::from_panic)?
        .map_err(|error| call.classify_error(error))
}

/// Reports the outcome of `result` through `finish`. Returns `result`, or a timeout if the call had
/// timed out.
#[inline(always)]
pub(super) fn report_result<T, E>(
    result: Result<T, Cause<E>>,
    finish: impl FnOnce(Outcome) -> Option<Outcome>,
) -> Result<T, Cause<E>> {
    let outcome = result
        .as_ref()
        .map_or_else(Cause::outcome, |_| Outcome::Success);
    match finish(outcome) {
        Some(Outcome::Timeout) | None => Err(Cause::Timeout),
        Some(_) => result,
    }
}

impl Guard {
    /// Runs `work` on the calling thread. The work cannot be interrupted, but a result that arrives
    /// after the timeout is dropped and counts as a timeout. A panic is caught and counts as a
    /// failure.
    #[inline]
    pub fn call<T, E>(
        &self,
        work: impl FnOnce(Call<'_>) -> Result<T, E>,
    ) -> Result<T, GuardError<E>> {
        let permit = self.enter().map_err(Cause::from_denial)?;
        let result = run_catching_panic(permit.call(), work);
        Ok(report_result(result, |outcome| {
            permit.leave_unshared(outcome)
        })?)
    }

    /// Runs `work` as [`call`](Self::call) does, and then runs `fallback` unless the outcome is a
    /// success, a bad request or a cancellation.
    #[inline]
    pub fn call_or<T, E>(
        &self,
        work: impl FnOnce(Call<'_>) -> Result<T, E>,
        fallback: impl FnOnce(&Cause<E>) -> Result<T, E>,
    ) -> Result<T, GuardError<E>> {
        self.call(work)
            .or_else(|error| self.fall_back(error, fallback))
    }

    /// Runs `fallback` on the calling thread, if the cause of `error` gets a fallback and a
    /// fallback permit is available.
    pub fn fall_back<T, E>(
        &self,
        error: GuardError<E>,
        fallback: impl FnOnce(&Cause<E>) -> Result<T, E>,
    ) -> Result<T, GuardError<E>> {
        let (permit, cause) = self.acquire_fallback_permit(error)?;
        let result = run_catching_panic(permit.call(), |_| fallback(&cause));
        report_result(result, |outcome| permit.leave_unshared(outcome)).map_err(|fallback_cause| {
            GuardError {
                cause,
                fallback: Some(fallback_cause),
            }
        })
    }

    fn acquire_fallback_permit<E>(
        &self,
        error: GuardError<E>,
    ) -> Result<(Permit<'_>, Cause<E>), GuardError<E>> {
        match self.enter_fallback(error.cause.outcome()) {
            Ok(permit) => Ok((permit, error.cause)),
            Err(Outcome::FallbackRejected) => Err(GuardError {
                fallback: Some(Cause::Rejected),
                ..error
            }),
            Err(_) => Err(error),
        }
    }
}

#[cfg(feature = "tokio")]
impl Guard {
    /// Runs `work` in this task, and drops it at the timeout. Dropping this future counts as a
    /// cancellation. The tokio runtime must have its timer enabled.
    pub async fn call_async<T, E>(
        &self,
        work: impl IntoFuture<Output = Result<T, E>>,
    ) -> Result<T, GuardError<E>> {
        self.call_async_with(work, |_| Outcome::Failure).await
    }

    /// Runs `work` as [`call_async`](Self::call_async) does, and passes its error to `classify`.
    /// That may return [`Outcome::BadRequest`], [`Outcome::Cancelled`] or
    /// [`Outcome::CallerDeadline`]. Any other outcome counts as a failure.
    pub async fn call_async_with<T, E>(
        &self,
        work: impl IntoFuture<Output = Result<T, E>>,
        classify: impl FnOnce(&E) -> Outcome,
    ) -> Result<T, GuardError<E>> {
        Ok(self
            .enter()
            .map_err(Cause::from_denial)?
            .run_async(work, classify)
            .await?)
    }

    /// Awaits an asynchronous `fallback` under the same conditions as
    /// [`fall_back`](Self::fall_back).
    pub async fn fall_back_async<T, E>(
        &self,
        error: GuardError<E>,
        fallback: impl IntoFuture<Output = Result<T, E>>,
    ) -> Result<T, GuardError<E>> {
        let (permit, cause) = self.acquire_fallback_permit(error)?;
        let result = run_until_timeout(permit.call(), fallback).await;
        report_result(result, |outcome| permit.leave_unshared(outcome)).map_err(|fallback_cause| {
            GuardError {
                cause,
                fallback: Some(fallback_cause),
            }
        })
    }
}

#[cfg(feature = "tokio")]
impl Permit<'_> {
    /// Runs `work` under this permit, as [`Guard::call_async_with`] does.
    pub(crate) async fn run_async<T, E>(
        self,
        work: impl IntoFuture<Output = Result<T, E>>,
        classify: impl FnOnce(&E) -> Outcome,
    ) -> Result<T, Cause<E>> {
        let result = run_until_timeout(self.call(), work)
            .await
            .map_err(|cause| match cause {
                Cause::Failure(error) => match classify(&error) {
                    Outcome::BadRequest => Cause::BadRequest(error),
                    Outcome::Cancelled => Cause::Cancelled(error),
                    Outcome::CallerDeadline => Cause::Cancelled(self.call().caller_deadline(error)),
                    _ => Cause::Failure(error),
                },
                cause => cause,
            });
        report_result(result, |outcome| self.leave_unshared(outcome))
    }
}

/// Polls `work` until it completes, panics, or exceeds the timeout of `call`.
#[cfg(feature = "tokio")]
async fn run_until_timeout<T, E>(
    call: Call<'_>,
    work: impl IntoFuture<Output = Result<T, E>>,
) -> Result<T, Cause<E>> {
    use std::task::Poll;

    let mut work = std::pin::pin!(work.into_future());
    // Work that is ready at once never touches the timer.
    let mut timer = std::pin::pin!(async move {
        while let Some(sleep_duration) = call.get_sleep_duration() {
            tokio::time::sleep(sleep_duration).await;
        }
    });
    std::future::poll_fn(|context| {
        match catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(context))) {
            Ok(Poll::Ready(result)) => Poll::Ready(result.map_err(Cause::Failure)),
            // Work that has used up tokio's budget for the task would keep the timer pending too.
            Ok(Poll::Pending) if call.time_left().is_zero() => Poll::Ready(Err(Cause::Timeout)),
            Ok(Poll::Pending) => timer.as_mut().poll(context).map(|()| Err(Cause::Timeout)),
            Err(panic) => Poll::Ready(Err(Cause::from_panic(panic))),
        }
    })
    .await
}
