//! The categories of rule errors.

/// The category of a [`RuleError`](crate::RuleError), which
/// [`RuleError::kind`](crate::RuleError::kind) returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RuleErrorKind {
    /// The text does not follow the rule grammar, is ambiguous, or is longer than 1,024 bytes.
    Syntax,
    /// A count, period or option is outside its range or is not an integer where one is required,
    /// or a list has too few or too many rules.
    OutOfRange,
    /// The parts are valid separately but cannot be combined: for example, an option of another
    /// algorithm, two lock-outs in one list, or a replacement rule with a different algorithm.
    Incompatible,
    /// The time zone database has no zone with the given name.
    UnknownTimeZone,
    /// The rule needs the `calendar` feature or a time zone database, and that is not available.
    Unsupported,
    /// A limit's settings other than its rules are invalid, such as `max_keys` or a plan's name, or
    /// its backend cannot hold the limit.
    InvalidSettings,
    /// The limit or its host file has no space for other rules than those that are in use.
    Capacity,
    /// The host file cannot be opened or used. The rules themselves are valid.
    System,
    /// Memory ran out while keys were converted to a new rule. Set the rule again to finish.
    OutOfMemory,
}

/// A constraint that a value violates, for a caller that has the value's text and builds the error.
#[derive(Clone, Copy)]
pub(super) struct Violation {
    pub(super) kind: RuleErrorKind,
    /// The part of the message that follows the quoted value.
    pub(super) description: &'static str,
}
