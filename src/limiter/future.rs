//! Awaits a query on tokio's timer.

use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::{Decision, ScopedQuery};

type Timer = Option<Pin<Box<Sleep>>>;

/// The future for the decision of a [`ScopedQuery`]. It sleeps on tokio's timer.
#[derive(Debug)]
pub struct QueryFuture<'a> {
    pub(crate) query: ScopedQuery<'a>,
    timer: Timer,
}

impl<'a> IntoFuture for ScopedQuery<'a> {
    type Output = Decision;
    type IntoFuture = QueryFuture<'a>;

    #[inline]
    fn into_future(self) -> QueryFuture<'a> {
        QueryFuture {
            query: self,
            timer: None,
        }
    }
}

impl Future for QueryFuture<'_> {
    type Output = Decision;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Decision> {
        let Self { query, timer } = &mut *self;
        poll_with_timer(query.poll(context.waker()), timer, context)
    }
}

impl ScopedQuery<'_> {
    /// Waits for the final decision as [`finish`](Self::finish) does, on tokio's timer. Unlike
    /// `.await`, this borrows the query, so its headers, reservation and permit can be read
    /// afterwards.
    pub async fn finish_async(&mut self) -> Decision {
        wait_until_ready(|waker| self.poll(waker)).await
    }
}

/// Calls `step` until it breaks. Between calls, it sleeps until the waker is woken or the duration
/// has passed.
pub(crate) async fn wait_until_ready<T>(
    mut step: impl FnMut(&Waker) -> ControlFlow<T, Duration>,
) -> T {
    let mut timer = None;
    std::future::poll_fn(|context| poll_with_timer(step(context.waker()), &mut timer, context))
        .await
}

/// Returns the result in `progress`, or sets `timer` to its sleep duration.
fn poll_with_timer<T>(
    progress: ControlFlow<T, Duration>,
    timer: &mut Timer,
    context: &mut Context<'_>,
) -> Poll<T> {
    let wake_time = match progress {
        ControlFlow::Break(result) => return Poll::Ready(result),
        ControlFlow::Continue(sleep_duration) => Instant::now() + sleep_duration,
    };
    let timer = timer.get_or_insert_with(|| Box::pin(sleep_until(wake_time)));
    timer.as_mut().reset(wake_time);
    if timer.as_mut().poll(context).is_ready() {
        context.waker().wake_by_ref();
    }
    Poll::Pending
}
