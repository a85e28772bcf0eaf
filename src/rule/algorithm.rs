//! The algorithms that a rule can use, with their names and options.

use super::calendar::{AnchorDate, Calendar};

pub(super) const DEFAULT_SLICES: u64 = 10;

/// The text for the burst or queue of a bucket that admits nothing, although its count is above 0.
pub(super) const EMPTY_SIZE: &str = "empty";

/// An algorithm with its options.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) enum Algorithm {
    TokenBucket {
        burst: u64,
    },
    LeakyBucket {
        queue: u64,
    },
    /// With a calendar, the rule's period is only the approximate length of a window.
    FixedWindow {
        offset_minutes: i32,
        calendar: Option<&'static Calendar>,
        /// The date as it was written. Only its phase, which `calendar` has, affects decisions.
        anchor: Option<AnchorDate>,
        /// Whether usage above the count ends with its window, and is not carried into the next.
        has_expiring_debt: bool,
    },
    SlidingWindow {
        slices: u64,
    },
    /// The rule's period is the hold time of a lease.
    InFlight,
    /// The rule's count is 1, and its period is the duration of the lock-out.
    Lockout,
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        self.to_fields() == other.to_fields()
    }
}

impl std::hash::Hash for Algorithm {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.to_fields().hash(hasher);
    }
}

impl Algorithm {
    /// A fixed window with no options.
    pub(super) const FIXED_WINDOW: Self = Self::FixedWindow {
        offset_minutes: 0,
        calendar: None,
        anchor: None,
        has_expiring_debt: false,
    };

    /// Returns the variant's index and its fields, with zeros for those that it lacks. A derived
    /// comparison may branch on the unused bytes of a variant, which Valgrind reports in users'
    /// programs. Inlining this function could reintroduce such a branch.
    #[inline(never)]
    fn to_fields(self) -> (u8, u64, Option<&'static Calendar>) {
        match self {
            Self::TokenBucket { burst } => (0, burst, None),
            Self::LeakyBucket { queue } => (1, queue, None),
            Self::FixedWindow {
                offset_minutes,
                calendar,
                anchor,
                has_expiring_debt,
            } => {
                let bits = u64::from(offset_minutes.cast_unsigned())
                    | u64::from(anchor.map_or(0, AnchorDate::to_bits)) << 32
                    | u64::from(has_expiring_debt) << 48;
                (2, bits, calendar)
            }
            Self::SlidingWindow { slices } => (3, slices, None),
            Self::InFlight => (4, 0, None),
            Self::Lockout => (5, 0, None),
        }
    }

    /// Returns every algorithm, with its option at the default for `count`.
    pub(super) fn list_all(count: u64) -> [Self; 6] {
        [
            Self::TokenBucket { burst: count },
            Self::LeakyBucket { queue: count },
            Self::FIXED_WINDOW,
            Self::SlidingWindow {
                slices: DEFAULT_SLICES,
            },
            Self::InFlight,
            Self::Lockout,
        ]
    }

    /// Returns this algorithm with its option at the default for `count`.
    pub(super) fn with_default_option(self, count: u64) -> Self {
        match self {
            Self::TokenBucket { .. } => Self::TokenBucket { burst: count },
            Self::LeakyBucket { .. } => Self::LeakyBucket { queue: count },
            Self::FixedWindow { .. } => Self::FIXED_WINDOW,
            Self::SlidingWindow { .. } => Self::SlidingWindow {
                slices: DEFAULT_SLICES,
            },
            Self::InFlight | Self::Lockout => self,
        }
    }

    /// Returns the algorithm's name in a rule's text.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::TokenBucket { .. } => "token-bucket",
            Self::LeakyBucket { .. } => "leaky-bucket",
            Self::FixedWindow { .. } => "fixed-window",
            Self::SlidingWindow { .. } => "sliding-window",
            Self::InFlight => "in-flight",
            Self::Lockout => "lockout",
        }
    }

    /// Returns the name of the algorithm's option in a rule's text, or `none` for a lock-out.
    pub(super) fn option_name(self) -> &'static str {
        match self {
            Self::TokenBucket { .. } => "burst",
            Self::LeakyBucket { .. } => "queue",
            Self::FixedWindow { .. } => "offset",
            Self::SlidingWindow { .. } => "slices",
            Self::InFlight => "hold",
            Self::Lockout => "none",
        }
    }

    /// Returns whether `word` names an option of any algorithm, in any letter case.
    pub(super) fn is_option_name(word: &str) -> bool {
        ["zone", "anchor", "debt"]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(word))
            || Self::list_all(0).into_iter().any(|algorithm| {
                algorithm != Self::Lockout && algorithm.option_name().eq_ignore_ascii_case(word)
            })
    }
}
