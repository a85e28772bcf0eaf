//! Permits of an in-flight rule in this process. A key's word is the number that it holds.
//!
//! **Invariant.** The number rises only when a permit is acquired, and falls only when one is
//! released. A change of rules keeps it, and a reset leaves it alone. So no call frees another's
//! permit.
//!
//! A release is sequentially consistent, so that its caller can look for waiters without a fence.

use super::map::WordMap;
use super::word::{self, UNSET};
use crate::algorithm::{Meter, State};
use crate::key::KeyHash;
use crate::memory::{pin, try_pin};
use crate::store::CounterError;
use crate::sync::{Relaxed, SeqCst, fence};

/// Replaces the number of permits that `key` holds with what `change` returns, if anything. Returns
/// the old number.
pub(super) fn update_permits(
    map: &impl WordMap,
    key: KeyHash,
    change: impl Fn(u64) -> Option<u64>,
) -> Result<u64, CounterError> {
    let mut state = State::default();
    loop {
        let pin = pin();
        let entry = map.find(key, &pin)?;
        let old_count = if entry.word == UNSET {
            0
        } else {
            Meter::get_permit_count(entry.word | word::HELD)
        };
        let Some(new_count) = change(old_count) else {
            return Ok(old_count);
        };
        let meter = &entry.generation.first_meter;
        state.set_value(
            meter,
            Meter::get_permit_value(new_count),
            meter.created_at(),
        );
        match map.write(&entry, &state, 1, &pin) {
            Err(CounterError::Raced) => {}
            result => return result.map(|()| old_count),
        }
    }
}

/// Releases a permit of `key` on the fast path, and returns whether it could. Never panics or
/// allocates.
#[inline(always)]
pub(crate) fn try_release_permit(map: &impl WordMap, key: KeyHash) -> bool {
    let Some(pin) = try_pin() else { return false };
    let Some(word) = map.read_word(key, &pin) else {
        return false;
    };
    let Some(state) = word.state else {
        return false;
    };
    let Some(new_count) = Meter::get_permit_count(word.word).checked_sub(1) else {
        return false;
    };
    state
        .compare_exchange(
            word.word,
            Meter::get_permit_value(new_count),
            SeqCst,
            Relaxed,
        )
        .is_ok()
}

/// Releases a permit of `key`.
#[inline(always)]
pub(crate) fn release_permit(map: &impl WordMap, key: KeyHash) {
    #[cold]
    #[inline(never)]
    fn release_in_loop(map: &impl WordMap, key: KeyHash) {
        // The update fails only if a rebuild finds no memory. A lost release would deny calls
        // permanently, so the loop retries.
        while update_permits(map, key, |permit_count| permit_count.checked_sub(1)).is_err() {
            std::thread::yield_now();
        }
        fence(SeqCst);
    }
    if !try_release_permit(map, key) {
        release_in_loop(map, key);
    }
}
