//! Hashes a key to the 72 bits that identify it, so that no key is stored.
//!
//! A key of up to 112 bytes is split into 56-bit chunks `x`, and hashed to the top 72 bits of
//! `b + Σ a·x mod 2^128`, where the factors `a` and the addend `b` are secret and random. That
//! family, Dietzfelbinger's multiply-add-shift, is strongly universal for up to 128 - 56 + 1 bits:
//! any two keys chosen without the secret collide with probability 2^-72. Each key type and length
//! has its own `b`. A longer key is first split into blocks of 1 KB, and each block is compressed
//! to 24 bytes by three passes of UMAC's NH, under which blocks of equal length collide with
//! probability 2^-96. Multiple blocks are then combined with SipHash-1-3-128. Keys that collide
//! share one counter, which is only stricter.
//!
//! An integer key goes through a secret permutation instead, which is cheaper and has no
//! collisions.

use std::hash::{BuildHasher, Hasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use once_cell::race::OnceBox;
use siphasher::sip128::{Hasher128, SipHasher13};

use super::{Key, KeyHash};

const CHUNK_BYTES: usize = 7;
const CHUNK_MASK: u64 = u64::MAX >> 8;
const MAX_CHUNKS: usize = 16;
/// A longer key is first compressed to a digest.
const MAX_DIRECT_BYTES: usize = CHUNK_BYTES * MAX_CHUNKS;
/// A longer key needs a loop, which is not worth inlining into every caller.
const MAX_INLINED_BYTES: usize = 4 * CHUNK_BYTES;
const BLOCK_BYTES: usize = 1024;
/// NH takes 32-bit words in pairs.
const NH_PAIR_BYTES: usize = 8;
const NH_PASSES: usize = 3;

/// The random parameters of the key hash, for this process or for a host file. The hashes under a
/// host file's secret are part of that file's format.
pub(crate) struct Secret {
    factors: [u128; MAX_CHUNKS],
    permutation_keys: [u64; 3],
    address_addend: u128,
    digest_addend: u128,
    length_addends: [u128; MAX_DIRECT_BYTES + 1],
    /// Each NH pass starts one pair later in this array.
    nh_keys: [u64; BLOCK_BYTES / NH_PAIR_BYTES + NH_PASSES - 1],
    sip_hasher: SipHasher13,
}

impl Secret {
    /// Returns this process's secret, which is created on the first call.
    pub(crate) fn get_global() -> &'static Arc<Self> {
        static SECRET: OnceBox<Arc<Secret>> = OnceBox::new();
        SECRET.get_or_init(|| Box::new(Self::from_seed(Self::new_seed()).into()))
    }

    /// Returns a random seed for a secret.
    pub(crate) fn new_seed() -> (u64, u64) {
        let random_state = RandomState::new();
        // Loom needs the same collisions on every run.
        if cfg!(limitry_loom) {
            (0, 0)
        } else {
            (random_state.hash_one(0), random_state.hash_one(1))
        }
    }

    /// Derives a secret from `seed` with a keyed pseudorandom function.
    pub(crate) fn from_seed(seed: (u64, u64)) -> Self {
        let mut counter = 0_u32;
        let mut generate_next = || {
            counter += 1;
            SipHasher13::new_with_keys(seed.0, seed.1)
                .hash(&counter.to_le_bytes())
                .as_u128()
        };
        Self {
            factors: std::array::from_fn(|_| generate_next()),
            permutation_keys: std::array::from_fn(|_| generate_next() as u64 | 1),
            address_addend: generate_next(),
            digest_addend: generate_next(),
            length_addends: std::array::from_fn(|_| generate_next()),
            nh_keys: std::array::from_fn(|_| generate_next() as u64),
            sip_hasher: SipHasher13::new_with_key(&generate_next().to_le_bytes()),
        }
    }

    #[inline(always)]
    pub(crate) fn hash_key(&self, key: Key<'_>) -> KeyHash {
        match key {
            Key::Bytes(bytes) if bytes.len() > MAX_INLINED_BYTES => self.hash_bytes(bytes),
            key => self.hash_short_key(key).unwrap_or_default(),
        }
    }

    /// Hashes a byte key of any length, out of line.
    #[inline(never)]
    fn hash_bytes(&self, bytes: &[u8]) -> KeyHash {
        self.hash_short_key(Key::Bytes(bytes))
            .unwrap_or_else(|| Self::finalize_hash(self.sum_digest(bytes)))
    }

    /// Hashes `key` with no function call. Returns `None` for a key longer than
    /// [`MAX_DIRECT_BYTES`], which needs a digest.
    #[inline(always)]
    pub(crate) fn hash_short_key(&self, key: Key<'_>) -> Option<KeyHash> {
        Some(Self::finalize_hash(match key {
            Key::Bytes(bytes) => self.sum_chunks(*self.length_addends.get(bytes.len())?, bytes),
            Key::Integer(number) => return Some(self.permute_integer(number)),
            Key::Address(IpAddr::V4(address)) => self.add_chunk(
                self.address_addend,
                0,
                0xffff << 32 | u64::from(address.to_bits()),
            ),
            // An IPv4-mapped address has only a first chunk, so it hashes as its IPv4 form does.
            Key::Address(IpAddr::V6(address)) => {
                let get_chunk = |index: usize| {
                    (address.to_bits() >> (8 * CHUNK_BYTES * index)) as u64 & CHUNK_MASK
                };
                let sum = self.add_chunk(self.address_addend, 0, get_chunk(0));
                let sum = self.add_chunk(sum, 1, get_chunk(1));
                self.add_chunk(sum, 2, get_chunk(2))
            }
        }))
    }

    /// Returns the hash for the top 72 bits of `sum`.
    #[inline(always)]
    fn finalize_hash(sum: u128) -> KeyHash {
        // This bijection of the 72 bits breaks up the arithmetic progressions that consecutive keys
        // produce, which linear probing handles badly. The factor is 2^64 divided by the golden
        // ratio.
        let mixed = ((sum >> 64) as u64)
            .swap_bytes()
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        KeyHash::new((sum >> 56) as u8, mixed)
    }

    /// Hashes the integer key `number`. Each step is invertible, so no two integers collide.
    #[inline(always)]
    fn permute_integer(&self, number: u64) -> KeyHash {
        let [xor_key, first_factor, second_factor] = self.permutation_keys;
        let mixed = (number ^ xor_key)
            .wrapping_mul(first_factor)
            .swap_bytes()
            .wrapping_mul(second_factor);
        KeyHash::new(mixed as u8, mixed)
    }

    /// Returns `sum` plus `chunk` times the factor at `index`.
    #[inline(always)]
    fn add_chunk(&self, sum: u128, index: usize, chunk: u64) -> u128 {
        sum.wrapping_add(self.factors[index % MAX_CHUNKS].wrapping_mul(chunk.into()))
    }

    /// Returns `start` plus the weighted chunks of `bytes`. Chunks may overlap. For a given length
    /// they cover every byte, which is all that the collision bound needs.
    #[inline(always)]
    fn sum_chunks(&self, start: u128, bytes: &[u8]) -> u128 {
        let len = bytes.len();
        if len <= CHUNK_BYTES {
            return self.add_chunk(start, 0, read_short_chunk(bytes));
        }
        match len {
            ..=14 => self.add_chunk_pair(start, 0, bytes),
            15..=MAX_INLINED_BYTES => {
                self.add_chunk_pair(self.add_chunk_pair(start, 0, bytes), 1, bytes)
            }
            _ => self.add_chunk_pairs(start, bytes),
        }
    }

    /// Returns `sum` plus the chunks at index `pair` from the start and from the end of `bytes`, so
    /// that keys of similar length take the same branches.
    #[inline(always)]
    fn add_chunk_pair(&self, sum: u128, pair: usize, bytes: &[u8]) -> u128 {
        let read_word = |index: usize| {
            u64::from_le_bytes(
                *bytes
                    .get(index..)
                    .and_then(<[u8]>::first_chunk)
                    .unwrap_or(&[0; 8]),
            )
        };
        let sum = self.add_chunk(sum, 2 * pair, read_word(pair * CHUNK_BYTES) & CHUNK_MASK);
        self.add_chunk(
            sum,
            2 * pair + 1,
            read_word(bytes.len() - 8 - pair * CHUNK_BYTES) >> 8,
        )
    }

    #[inline(always)]
    fn add_chunk_pairs(&self, mut sum: u128, bytes: &[u8]) -> u128 {
        for pair in 0..bytes.len().div_ceil(2 * CHUNK_BYTES) {
            sum = self.add_chunk_pair(sum, pair, bytes);
        }
        sum
    }

    /// Compresses a long key to a 32-byte digest that includes its length, and returns the digest's
    /// weighted sum.
    #[inline(never)]
    fn sum_digest(&self, bytes: &[u8]) -> u128 {
        let mut digest = [0; 32];
        digest[24..].copy_from_slice(&(bytes.len() as u64).to_le_bytes());
        if bytes.len() <= BLOCK_BYTES {
            digest[..24].copy_from_slice(self.compress_block(bytes).as_flattened());
        } else {
            let mut sip_hasher = self.sip_hasher;
            for block in bytes.chunks(BLOCK_BYTES) {
                sip_hasher.write(self.compress_block(block).as_flattened());
            }
            digest[..16].copy_from_slice(&sip_hasher.finish128().as_bytes());
        }
        self.sum_chunks(self.digest_addend, &digest)
    }

    /// Compresses `block` to 24 bytes with NH, using AVX2 if the processor supports it.
    #[allow(unsafe_code)]
    fn compress_block(&self, block: &[u8]) -> [[u8; 8]; NH_PASSES] {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn compute_nh_with_avx2(secret: &Secret, block: &[u8]) -> [[u8; 8]; NH_PASSES] {
                secret.compute_nh(block)
            }
            // SAFETY: the processor supports AVX2, as checked above.
            return unsafe { compute_nh_with_avx2(self, block) };
        }
        self.compute_nh(block)
    }

    /// Returns the NH sum of `block` for each pass. The compiler vectorises this function.
    #[inline(always)]
    fn compute_nh(&self, block: &[u8]) -> [[u8; 8]; NH_PASSES] {
        let mut sums = [0_u64; NH_PASSES];
        let mut add = |index: usize, pair: [u8; NH_PAIR_BYTES]| {
            let add_low_halves =
                |word: u64, nh_key: u64| word.wrapping_add(nh_key) & u64::from(u32::MAX);
            let pair = u64::from_le_bytes(pair);
            for (sum, &nh_key) in sums.iter_mut().zip(&self.nh_keys[index..index + NH_PASSES]) {
                *sum = sum.wrapping_add(
                    add_low_halves(pair, nh_key) * add_low_halves(pair >> 32, nh_key >> 32),
                );
            }
        };
        let (pairs, rest) = block[..block.len().min(BLOCK_BYTES)].as_chunks();
        for (index, &pair) in pairs.iter().enumerate() {
            add(index, pair);
        }
        if !rest.is_empty() {
            add(pairs.len(), read_short_chunk(rest).to_le_bytes());
        }
        sums.map(u64::to_le_bytes)
    }
}

/// Packs `bytes`, of which there are fewer than eight, into one chunk.
#[inline(always)]
fn read_short_chunk(bytes: &[u8]) -> u64 {
    if let (Some(first), Some(last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let read_word = |chunk: &[u8; 4]| u64::from(u32::from_le_bytes(*chunk));
        return read_word(first) | read_word(last) << (8 * (bytes.len() - 4));
    }
    bytes
        .iter()
        .fold(0, |chunk, &byte| chunk << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::{Key, Secret};

    #[test]
    fn every_bit_at_every_key_length_changes_the_hash() {
        let mut seen = HashSet::new();
        for length in (0..=130).chain([1023, 1024, 1025, 2049]) {
            let mut bytes = vec![0; length];
            assert!(
                seen.insert(Secret::get_global().hash_key(Key::Bytes(&bytes))),
                "{length} zeros"
            );
            for bit in 0..length * 8 {
                bytes[bit / 8] = 1 << (bit % 8);
                assert!(
                    seen.insert(Secret::get_global().hash_key(Key::Bytes(&bytes))),
                    "bit {bit} of {length}"
                );
                bytes[bit / 8] = 0;
            }
        }
        for number in (0..64).map(|bit| 1 << bit).chain([0]) {
            assert!(
                seen.insert(Secret::get_global().hash_key(Key::Integer(number))),
                "{number}"
            );
        }
    }
}
