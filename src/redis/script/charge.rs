//! What identifies a charge, so that it can be settled later.

use crate::Fallback;
use crate::engine::PartialCharges;

/// Three doubles that the script needs back to undo an admission: when it was charged, the key's
/// last void stamp, and a bit for each rule whose counter had an excess.
pub(in crate::redis) type ChargeState = [[u8; 8]; 3];

/// The state that is needed to settle an admission that the fallback made.
#[derive(Clone, Copy)]
pub(in crate::redis) struct FallbackCharge {
    pub(in crate::redis) charges: PartialCharges,
    pub(in crate::redis) fallback: Fallback,
    pub(in crate::redis) node_count: u64,
}
