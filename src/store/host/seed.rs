//! Chooses the hashing seed of a new host file.
//!
//! Format 1 hashes an integer key with two multiplications. Under about one seed in ten,
//! consecutive integers cluster in some lines of the map, and up to one in 1,000 then finds no
//! slot. That depends on the seed and the map's size, and hardly on where the integers start or on
//! a counter's salt. So a seed can be tested before it is used.

use super::layout::Layout;
use super::map::{MAX_PROBES, SLOTS_PER_LINE, get_line_index};
use crate::Key;
use crate::key::Secret;

/// Random keys need 0.088 probes each after their first. About two seeds in three do as well with
/// consecutive integers.
const MAX_EXTRA_PROBES_PER_KEY: f64 = 0.085;
const MAX_ATTEMPTS: usize = 16;

/// Returns a random seed under which `max_keys` consecutive integers spread at least as evenly as
/// random keys.
pub(super) fn choose_seed(max_keys: usize) -> (u64, u64) {
    let mut candidates = std::iter::repeat_with(Secret::new_seed).take(MAX_ATTEMPTS);
    candidates
        .find(|&seed| spreads_integers(seed, max_keys))
        .unwrap_or_else(Secret::new_seed)
}

fn spreads_integers(seed: (u64, u64), max_keys: usize) -> bool {
    let extra_probes: usize = simulate_inserts(seed, max_keys, 0).sum();
    extra_probes as f64 <= max_keys as f64 * MAX_EXTRA_PROBES_PER_KEY
}

/// Returns how many full lines each of the integers below `max_keys` probes under `salt`. A count
/// of [`MAX_PROBES`] means that the integer finds no slot.
fn simulate_inserts(seed: (u64, u64), max_keys: usize, salt: u64) -> impl Iterator<Item = usize> {
    let secret = Secret::from_seed(seed);
    let line_count = Layout::new(max_keys).get_key_line_count();
    let mut slots_in_use = vec![0_u8; line_count];
    (0..max_keys as u64).map(move |integer| {
        let key = secret.hash_key(Key::Integer(integer)).fingerprint() ^ salt;
        for probe in 0..MAX_PROBES {
            let in_use = &mut slots_in_use[get_line_index(key, probe, line_count)];
            if usize::from(*in_use) < SLOTS_PER_LINE {
                *in_use += 1;
                return probe;
            }
        }
        MAX_PROBES
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_under_which_integers_cluster_are_rejected() {
        let max_keys = 1_000_000;
        let mut rng = fastrand::Rng::with_seed(7);
        let mut worst_accepted = 0;
        let mut worst_rejected = 0;
        for _ in 0..40 {
            let seed = (rng.u64(..), rng.u64(..));
            let salt = rng.u64(..);
            let overflow_count = simulate_inserts(seed, max_keys, salt)
                .filter(|&line_count| line_count == MAX_PROBES)
                .count();
            let worst = if spreads_integers(seed, max_keys) {
                &mut worst_accepted
            } else {
                &mut worst_rejected
            };
            *worst = overflow_count.max(*worst);
        }
        assert!(
            worst_accepted < 10 && worst_rejected >= 10,
            "{worst_accepted} {worst_rejected}"
        );
    }
}
