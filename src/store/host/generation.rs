//! One process's view of a generation, which is a rule together with the time origin of its meter.

use crate::algorithm::Meter;
use crate::sync::hint;

/// A rule and its meter from one creation time on. All processes that have the rule use the same
/// generation.
pub(super) struct Generation {
    pub(super) meter: Meter,
    /// The label of the records that are stored under this generation. Never 0.
    pub(super) number: u64,
    /// The [skew](super::skew) in nanoseconds by which this generation's windows are aligned.
    pub(super) skew: i64,
    /// When the counter that caches this generation must next extend its lifetime in the catalog.
    /// This time guards no memory, so relaxed is enough.
    pub(super) next_extension_at: hint::AtomicU64,
    pub(super) flood_check: FloodCheck,
    /// A lower bound on the expiry time of the generation's catalog record. This time guards no
    /// memory, so relaxed is enough.
    pub(super) known_expiry_time: hint::AtomicU64,
}

/// The result of one process's last sample for one rule. The result only guides inserts, so relaxed
/// is enough.
#[derive(Default)]
pub(super) struct FloodCheck {
    pub(super) is_flooding: hint::AtomicBool,
    pub(super) inserts_since_sample: hint::AtomicU64,
    pub(super) sampled_at: hint::AtomicU64,
}
