//! An owned copy of a key, and its encoding as words.

use std::net::IpAddr;

use arrayvec::ArrayVec;

use crate::Key;

/// How many bytes of a key are stored.
const MAX_KEY_BYTES: usize = 128;
/// An encoded key is a word with its kind and its length, and then its bytes.
pub(super) const KEY_WORD_COUNT: usize = 1 + MAX_KEY_BYTES / 8;

const TEXT_KIND: u64 = 1;
const TRUNCATED_TEXT_KIND: u64 = 2;
const INTEGER_KIND: u64 = 3;
const ADDRESS_KIND: u64 = 4;

/// An owned key. A long key is truncated to `MAX_KEY_BYTES`.
#[derive(Clone, PartialEq)]
pub(crate) enum StoredKey {
    Bytes {
        prefix: ArrayVec<u8, MAX_KEY_BYTES>,
        is_truncated: bool,
    },
    Integer(u64),
    Address(IpAddr),
}

impl StoredKey {
    pub(crate) fn new(key: Key<'_>) -> Self {
        match key {
            Key::Bytes(bytes) => Self::Bytes {
                prefix: bytes.iter().copied().take(MAX_KEY_BYTES).collect(),
                is_truncated: bytes.len() > MAX_KEY_BYTES,
            },
            Key::Integer(number) => Self::Integer(number),
            Key::Address(address) => Self::Address(address.to_canonical()),
        }
    }

    /// Returns the words that a host file stores for this key.
    pub(super) fn encode(&self) -> [u64; KEY_WORD_COUNT] {
        let (kind, bytes): (_, &[u8]) = match self {
            Self::Bytes {
                prefix,
                is_truncated: false,
            } => (TEXT_KIND, prefix),
            Self::Bytes { prefix, .. } => (TRUNCATED_TEXT_KIND, prefix),
            Self::Integer(number) => (INTEGER_KIND, &number.to_le_bytes()),
            Self::Address(IpAddr::V4(address)) => (ADDRESS_KIND, &address.octets()),
            Self::Address(IpAddr::V6(address)) => (ADDRESS_KIND, &address.octets()),
        };
        let mut words = [[0; 8]; KEY_WORD_COUNT];
        words[0] = (kind << 8 | bytes.len() as u64).to_le_bytes();
        words[1..].as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
        words.map(u64::from_le_bytes)
    }

    /// Returns the key that was encoded as `words`, or `None` if they are invalid.
    pub(super) fn decode(words: [u64; KEY_WORD_COUNT]) -> Option<Self> {
        let kind = words[0] >> 8;
        let length = usize::from(words[0] as u8);
        let all_bytes = words.map(u64::to_le_bytes);
        let bytes = all_bytes[1..].as_flattened().get(..length)?;
        Some(match (kind, length) {
            (TEXT_KIND | TRUNCATED_TEXT_KIND, _) => Self::Bytes {
                prefix: bytes.try_into().ok()?,
                is_truncated: kind == TRUNCATED_TEXT_KIND,
            },
            (INTEGER_KIND, _) => Self::Integer(u64::from_le_bytes(bytes.try_into().ok()?)),
            (ADDRESS_KIND, 4) => Self::Address(<[u8; 4]>::try_from(bytes).ok()?.into()),
            (ADDRESS_KIND, _) => Self::Address(<[u8; 16]>::try_from(bytes).ok()?.into()),
            _ => return None,
        })
    }
}
