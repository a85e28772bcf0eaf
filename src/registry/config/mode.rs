//! A limit's `mode` field.

/// How a named limit applies its rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The rules decide each call.
    Enforce,
    /// Every call is admitted immediately, and those that the rules would deny are counted.
    Shadow,
    /// Every call is admitted, and consumes nothing.
    Off,
    /// Every call is denied, also for exempt keys. A limit that the rules do not define has this
    /// mode.
    Block,
}

impl Mode {
    pub(crate) const LABELS: [(&str, Self); 4] = [
        ("enforce", Self::Enforce),
        ("shadow", Self::Shadow),
        ("off", Self::Off),
        ("block", Self::Block),
    ];
}
