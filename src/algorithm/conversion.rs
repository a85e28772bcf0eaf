//! The modes of converting a key's state to another rule.

/// What a key keeps when its state is converted to another rule.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Conversion {
    /// Keeps the tokens in use.
    KeepUsage,
    /// Keeps the tokens in use, and marks a leaky bucket's usage beyond its size as a queue, so
    /// that no later conversion treats that usage as debt.
    MarkQueue,
    /// Keeps the tokens that are available. Valid only for a token bucket.
    KeepAvailable,
}
