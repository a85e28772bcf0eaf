//! One plan's part in an admission under several limits. The claim is evaluated first, and consumed
//! if every limit admits.

use super::admission::{Admission, Mode};
use super::fast::{AnyClock, FastRequest, Miss, Part, is_known_to_admit, try_counters};
use super::{general, settle};
use crate::Decision;
use crate::key::KeyHash;
use crate::memory::pin;
use crate::store::Counter;

/// Returns the final denial of `cost` for `key`, if `counters` deny it. See [`general::forecast`].
pub(crate) fn find_claim_denial<C: Counter>(
    counters: &[C],
    key: KeyHash,
    cost: u64,
) -> Option<Decision> {
    let parts = counters.iter().map(|counter| Part { counter, key, cost });
    if is_known_to_admit(parts, AnyClock(&pin())) {
        return None;
    }
    Some(general::forecast(counters, key, cost)).filter(|decision| !decision.is_allowed())
}

/// Consumes `cost` for `key` under every counter or under none, and with `takes_permit`, takes a
/// permit.
pub(crate) fn consume_claim<C: Counter>(
    counters: &[C],
    key: KeyHash,
    cost: u64,
    takes_permit: bool,
) -> Admission {
    let request = FastRequest {
        takes_permit,
        ..FastRequest::RESERVE
    };
    let mut admission = Admission::new(Decision::UNLIMITED, cost);
    let result = try_counters(counters, key, request, AnyClock(&pin()), &mut admission);
    match result {
        Ok(()) => return admission,
        Err(Miss::Interrupted(charges)) => {
            settle(counters, key, &charges.to_undo_token(cost), cost)
        }
        Err(_) => {}
    }
    general::consume(
        counters,
        key,
        cost,
        if takes_permit {
            Mode::Enter
        } else {
            Mode::Check
        },
    )
}
