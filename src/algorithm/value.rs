//! The range of a key's value, and the result of checking a request against a value.

use crate::Decision;

/// Values start at 2^62 because the key table then stores them unchanged, with no tag to add or
/// strip.
pub(crate) const MIN_VALUE: u64 = 1 << 62;

/// A decision, and its effect on a key's value.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// The value is unchanged.
    Keep(Decision),
    /// The decision is valid only if this new value replaces the one that it was computed from.
    Write(Decision, u64),
}
