//! A store's settings: its key prefix, its deadline and its fallback.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::error::{StoreError, StoreErrorKind};

const MAX_PREFIX_BYTES: usize = 64;

/// Which calls are admitted while Redis is unavailable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fallback {
    /// Each node admits its share of the rate, and of the last balance that it saw for the key.
    #[default]
    Local,
    /// Every call is admitted.
    Allow,
    /// Every call is denied.
    Refuse,
}

/// A store's settings. Change what you need of [`Default::default`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreSettings {
    /// The prefix of every stored key: `limitry` by default. It has up to 64 printable ASCII
    /// characters, with no space or brace.
    pub prefix: String,
    /// How long a call waits for Redis: 50 ms by default, from 1 ms to a minute.
    pub deadline: Duration,
    /// Which calls are admitted while Redis is unavailable.
    pub fallback: Fallback,
    /// The minimum node count that the fallback divides a limit by. The count from Redis is used if
    /// it is higher. With 0, the default, a node that has no count yet takes a tenth of the limit.
    pub nodes: u32,
    /// Whether this process registers as a node. False for a command-line tool, which takes no
    /// share of any limit.
    pub(crate) is_node: bool,
}

impl Default for StoreSettings {
    fn default() -> Self {
        let deadline = Duration::from_millis(50);
        Self {
            prefix: "limitry".into(),
            deadline,
            fallback: Fallback::Local,
            nodes: 0,
            is_node: true,
        }
    }
}

impl StoreSettings {
    pub(crate) const DEADLINES: RangeInclusive<Duration> =
        Duration::from_millis(1)..=Duration::from_secs(60);
    pub(crate) const MAX_NODES: u32 = 1_000_000;

    pub(crate) fn validate(&self) -> Result<(), StoreError> {
        let Self {
            prefix,
            deadline,
            nodes,
            ..
        } = self;
        let is_valid_byte = |byte: u8| byte.is_ascii_graphic() && !b"{}".contains(&byte);
        let message = if !(1..=MAX_PREFIX_BYTES).contains(&prefix.len())
            || !prefix.bytes().all(is_valid_byte)
        {
            format!(
                "prefix must be 1 to {MAX_PREFIX_BYTES} printable ASCII characters, with no space \
                 or brace, but is {prefix:?}"
            )
        } else if !Self::DEADLINES.contains(deadline) {
            format!("deadline must be from 1 ms to 60 s, but is {deadline:?}")
        } else if *nodes > Self::MAX_NODES {
            format!("nodes must be at most {}, but is {nodes}", Self::MAX_NODES)
        } else {
            return Ok(());
        };
        Err(StoreError::new(StoreErrorKind::InvalidSetting, message))
    }
}
