//! Permits in a host file. Permits expire after their rule's hold time unless they are
//! [renewed](super::renewer), so a process that dies frees its permits.
//!
//! A key's record has two words for each *lease*: its number, and its expiry time combined with its
//! permit count. A lease that has expired is not renewed, and the next has another number, so a
//! late release frees no other permit. From the highest bits down, a number has: a set bit, the
//! process that holds it, its hold, and a serial.

use std::collections::HashSet;

use super::bodies::Words;
use super::file::HostFile;
use super::map::{Entry, Record};
use crate::store::CounterError;

/// A lease's permits are in these low bits of its second word, and its time is rounded up to leave
/// them free.
pub(super) const PERMIT_MASK: u64 = (1 << 20) - 1;
pub(super) const SERIAL_BITS: u32 = 20;
/// A hold is rounded up to this many significant bits, and has as many for its exponent.
const HOLD_MANTISSA_BITS: u32 = 6;
pub(super) const HOLDER_SHIFT: u32 = SERIAL_BITS + 2 * HOLD_MANTISSA_BITS;

pub(super) fn encode_hold(hold_nanos: u64) -> u64 {
    let exponent = (hold_nanos.ilog2() + 2).saturating_sub(HOLD_MANTISSA_BITS);
    u64::from(exponent) << HOLD_MANTISSA_BITS | hold_nanos.div_ceil(1 << exponent)
}

fn get_hold_nanos(lease_number: u64) -> u64 {
    let get_field = |shift: u32| (lease_number >> shift) % (1 << HOLD_MANTISSA_BITS);
    get_field(SERIAL_BITS).saturating_mul(1 << get_field(SERIAL_BITS + HOLD_MANTISSA_BITS))
}

/// Returns the second word of a lease with no permits that is renewed at `now`.
pub(super) fn get_expiry_word(now: u64, hold_nanos: u64) -> u64 {
    now.saturating_add(hold_nanos).saturating_add(PERMIT_MASK) & !PERMIT_MASK
}

pub(super) fn count_permits(leases: &[u64]) -> u64 {
    leases
        .as_chunks()
        .0
        .iter()
        .map(|[_, word]| word & PERMIT_MASK)
        .sum()
}

/// Fills `out` with those of `leases` that have permits and have not expired by `now`. Returning
/// [`Words`] would copy all 8 KB of it.
fn copy_live_leases(leases: &[u64], now: u64, out: &mut Words) {
    let is_live = |&&[_, word]: &&[u64; 2]| word & PERMIT_MASK > 0 && word > now;
    out.clear();
    out.extend(
        leases
            .as_chunks()
            .0
            .iter()
            .filter(is_live)
            .flatten()
            .copied(),
    );
}

impl HostFile {
    /// Replaces the record that `entry` read, with its `old_words`, by those of `leases` that are
    /// live.
    fn store_leases(
        &self,
        entry: Entry<'_>,
        old_words: &[u64],
        leases: &[u64],
        now: u64,
    ) -> Result<(), CounterError> {
        let mut live = Words::new();
        copy_live_leases(leases, now, &mut live);
        let expires_at = live
            .as_chunks()
            .0
            .iter()
            .map(|&[_, word]| word)
            .max()
            .unwrap_or(0);
        self.get_lease_map().store(
            (entry, old_words),
            Record {
                label: 0,
                first: 0,
                rest: &live,
                expires_at,
            },
            now,
            |_, _, _| true,
        )
    }

    /// Calls `change` with the live leases of `key` and the time. `change` returns a result and
    /// whether it has modified the leases, in which case they are stored.
    pub(super) fn update_leases<T>(
        &self,
        key: u64,
        change: impl Fn(&mut Words, u64) -> (T, bool),
    ) -> Result<T, CounterError> {
        let mut old_words = Words::new();
        let mut leases = Words::new();
        loop {
            let entry = self.get_lease_map().read(key, &mut old_words);
            let now = self.now();
            copy_live_leases(&old_words, now, &mut leases);
            let (result, is_changed) = change(&mut leases, now);
            if !is_changed {
                return Ok(result);
            }
            match self.store_leases(entry, &old_words, &leases, now) {
                Err(CounterError::Raced) => {}
                stored => return stored.map(|()| result),
            }
        }
    }

    /// Removes one permit from the lease of `key` with `lease_number`, if that lease has not
    /// expired.
    pub(super) fn release_lease(&self, key: u64, lease_number: u64) -> Result<(), CounterError> {
        self.update_leases(key, |leases, _| {
            let found = leases
                .as_chunks_mut()
                .0
                .iter_mut()
                .find(|[number, _]| *number == lease_number);
            let Some([_, word]) = found else {
                return ((), false);
            };
            *word -= 1;
            ((), true)
        })
    }

    /// Renews the leases of `holder`, and their copies in each file that has replaced this one. The
    /// copy of a lease that has ended here is left to expire.
    pub(super) fn renew_leases(&self, holder: u64) {
        let first_successor = self.successor.get();
        let mut live_numbers = HashSet::new();
        self.renew_selected_leases(|number| {
            let is_own = number >> HOLDER_SHIFT == holder;
            if is_own && first_successor.is_some() {
                live_numbers.insert(number);
            }
            is_own
        });
        for file in std::iter::successors(first_successor, |file| file.successor.get()) {
            file.renew_selected_leases(|number| live_numbers.contains(&number));
        }
    }

    /// Calls `is_selected` with each live lease's number, and renews the selected ones that have
    /// run for a sixth of their hold.
    fn renew_selected_leases(&self, mut is_selected: impl FnMut(u64) -> bool) {
        let map = self.get_lease_map();
        let mut old_words = Words::new();
        let mut leases = Words::new();
        for slot in map.lines.as_flattened() {
            while let Some(entry) = map.read_wide_slot(slot, &mut old_words) {
                let now = self.now();
                copy_live_leases(&old_words, now, &mut leases);
                let mut is_changed = false;
                for [number, word] in leases.as_chunks_mut().0 {
                    let hold_nanos = get_hold_nanos(*number);
                    if is_selected(*number) && *word - now < hold_nanos - hold_nanos / 6 {
                        *word = get_expiry_word(now, hold_nanos) | *word & PERMIT_MASK;
                        is_changed = true;
                    }
                }
                if !is_changed
                    || self.store_leases(entry, &old_words, &leases, now)
                        != Err(CounterError::Raced)
                {
                    break;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_is_rounded_up_by_less_than_a_sixteenth() {
        for hold_nanos in [
            100_000_000,
            (1 << 30) - 1,
            1 << 30,
            30_000_000_000,
            3660 * 86_400_000_000_000,
        ] {
            let decoded = get_hold_nanos(encode_hold(hold_nanos) << SERIAL_BITS);
            assert!(
                (hold_nanos..=hold_nanos + hold_nanos / 16).contains(&decoded),
                "{hold_nanos}: {decoded}"
            );
        }
    }
}
