//! The errors of guarded calls and of invalid settings.

use std::any::Any;
use std::error::Error;
use std::fmt;

use super::outcome::Outcome;

/// The error for a setting that is out of range. Its message names the setting, its value and the
/// expected range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingsError {
    pub(super) setting: &'static str,
    pub(super) value: String,
    pub(super) expected: &'static str,
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} is {}, expected {}",
            self.setting, self.value, self.expected
        )
    }
}

impl Error for SettingsError {}

/// The reason that work or a fallback returned no result. `E` is the work's error type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause<E> {
    /// The breaker was open, and the work did not run.
    ShortCircuited,
    /// No permit was available, and the work did not run.
    Rejected,
    /// The work did not finish before the timeout.
    Timeout,
    /// The work returned this error.
    Failure(E),
    /// The work panicked with this message.
    Panic(String),
    /// The work returned this error through [`Call::bad_request`](super::Call::bad_request).
    BadRequest(E),
    /// The work returned this error through [`Call::cancelled`](super::Call::cancelled), or through
    /// [`Call::caller_deadline`](super::Call::caller_deadline) too soon to count as a timeout.
    Cancelled(E),
}

impl<E> Cause<E> {
    /// Returns the outcome that the call was counted as.
    pub fn outcome(&self) -> Outcome {
        match self {
            Self::ShortCircuited => Outcome::ShortCircuited,
            Self::Rejected => Outcome::Rejected,
            Self::Timeout => Outcome::Timeout,
            Self::Failure(_) | Self::Panic(_) => Outcome::Failure,
            Self::BadRequest(_) => Outcome::BadRequest,
            Self::Cancelled(_) => Outcome::Cancelled,
        }
    }

    /// Returns the cause for a call that was denied with `outcome` before its work ran.
    pub(crate) fn from_denial(outcome: Outcome) -> Self {
        if outcome == Outcome::ShortCircuited {
            Self::ShortCircuited
        } else {
            Self::Rejected
        }
    }

    #[cold]
    pub(super) fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload
            .downcast_ref::<&str>()
            .copied()
            .or(payload.downcast_ref::<String>().map(String::as_str));
        Self::Panic(text.unwrap_or("no message").to_owned())
    }
}

impl<E> fmt::Display for Cause<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ShortCircuited => f.write_str("was refused by an open breaker"),
            Self::Rejected => f.write_str("was refused because too many are running"),
            Self::Timeout => f.write_str("timed out"),
            Self::Failure(_) => f.write_str("failed"),
            Self::Panic(message) => write!(f, "panicked: {message}"),
            Self::BadRequest(_) => f.write_str("was a bad request"),
            Self::Cancelled(_) => f.write_str("was cancelled"),
        }
    }
}

/// The error of a guarded call that returned no result. Its [`source`](Error::source) is the work's
/// own error, if any.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuardError<E> {
    /// The reason that the work returned no result.
    pub cause: Cause<E>,
    /// The reason that the fallback returned no result, if a fallback was attempted.
    pub fallback: Option<Cause<E>>,
}

impl<E> From<Cause<E>> for GuardError<E> {
    fn from(cause: Cause<E>) -> Self {
        Self {
            cause,
            fallback: None,
        }
    }
}

impl<E> fmt::Display for GuardError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the call {}", self.cause)?;
        if let Some(fallback) = &self.fallback {
            write!(f, ", and its fallback {fallback}")?;
        }
        Ok(())
    }
}

impl<E: Error + 'static> Error for GuardError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.cause {
            Cause::Failure(error) | Cause::BadRequest(error) | Cause::Cancelled(error) => {
                Some(error)
            }
            _ => None,
        }
    }
}
