//! A response body that holds its request's in-flight permit.

use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame, SizeHint};

use crate::LimitPermit;

pin_project_lite::pin_project! {
    /// The body of a response from one of the layers. Under an `in-flight` rule, the request holds
    /// its permit until the body has ended or is dropped.
    #[derive(Debug, Default)]
    pub struct LimitBody<B> {
        #[pin]
        inner: B,
        permit: Option<LimitPermit<'static>>,
        // The text of an error that a layer has written. It is sent before `inner`, which is then
        // empty.
        error_text: &'static [u8],
    }
}

impl<B> LimitBody<B> {
    pub(super) fn new(inner: B, permit: Option<LimitPermit<'static>>) -> Self {
        Self {
            inner,
            permit,
            error_text: &[],
        }
    }

    pub(super) fn without_permit(inner: B) -> Self {
        Self::new(inner, None)
    }

    pub(super) fn from_static(error_text: &'static [u8]) -> Self
    where
        B: Default,
    {
        Self {
            inner: B::default(),
            permit: None,
            error_text,
        }
    }

    /// Returns the inner service's body, and releases the request's in-flight permit.
    pub fn into_inner(self) -> B {
        self.inner
    }
}

impl<B: Body<Data: From<&'static [u8]>>> Body for LimitBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        if !this.error_text.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(
                std::mem::take(this.error_text).into(),
            ))));
        }
        let frame = ready!(this.inner.as_mut().poll_frame(context));
        if !matches!(frame, Some(Ok(_))) || this.inner.is_end_stream() {
            *this.permit = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.error_text.is_empty() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match self.error_text.len() {
            0 => self.inner.size_hint(),
            length => SizeHint::with_exact(length as u64),
        }
    }
}

impl<B> Deref for LimitBody<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.inner
    }
}

impl<B> DerefMut for LimitBody<B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.inner
    }
}
