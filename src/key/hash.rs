//! The hash that is stored instead of a key.

/// The 72-bit hash of a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
// Two fields, so that it is passed in registers.
pub(crate) struct KeyHash {
    shard: u8,
    fingerprint: u64,
}

impl KeyHash {
    #[inline(always)]
    pub(crate) const fn new(shard: u8, fingerprint: u64) -> Self {
        Self { shard, fingerprint }
    }

    /// Returns the 8 bits that select a shard.
    #[inline(always)]
    pub(crate) fn shard(self) -> usize {
        usize::from(self.shard)
    }

    /// Returns the other 64 bits.
    #[inline(always)]
    pub(crate) fn fingerprint(self) -> u64 {
        self.fingerprint
    }
}
