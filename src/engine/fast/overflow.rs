//! The fast path for a key that has no slot in a full table, under a plan that has one rule.
//!
//! This path may roll back a charge on the general path, so it does not run in a
//! [`Leaf`](super::Leaf) context.

use super::evaluate::evaluate_view;
use super::single::apply_evaluation;
use super::{FastRequest, Miss, Part};
use crate::Verdict;
use crate::engine::Admission;
use crate::engine::update::{Request, apply};
use crate::memory::pin;
use crate::store::{ChargeStatus, Counter, OverflowWord, Target};

/// Makes one attempt on the overflow bucket of the key of `part`, and writes its result to `out`.
/// After an error, nothing is charged.
pub(crate) fn try_overflow_bucket<C: Counter>(
    part: Part<'_, C>,
    request: FastRequest,
    out: &mut Admission,
) -> Result<(), Miss> {
    let counter = part.counter;
    let pin = pin();
    let bucket = counter
        .read_overflow_word(part.key, &pin)
        .ok_or(Miss::General)?;
    let OverflowWord { word, view, .. } = bucket;
    let now = counter
        .get_clock()
        .now()
        .wrapping_add(counter.get_time_offset());
    if counter.is_maintenance_due(word, now) {
        return Err(Miss::General);
    }
    let mut evaluation = evaluate_view(part, word, view, now).ok_or(Miss::General)?;
    if !evaluation.decision.is_allowed() && part.cost <= view.size {
        evaluation.decision = evaluation.decision.with_verdict(Verdict::Full);
    }

    let mut status = None;
    // Rolling back a charge that has a delay would need its position in the queue.
    let request = FastRequest {
        needs_undo: true,
        accepts_delay: false,
        ..request
    };
    apply_evaluation(part, evaluation, now, request, out, |next_value| {
        let result = counter.charge_overflow_word(&bucket, next_value, now, &pin);
        status = Some(result.map_err(|_| Miss::General)?);
        Ok(())
    })?;
    match status {
        None => Ok(()),
        Some(ChargeStatus::Counted) => {
            out.undo.in_overflow = 1;
            Ok(())
        }
        Some(ChargeStatus::Uncertain | ChargeStatus::Lost) => {
            let settlement = out.undo.to_settlement(0, part.cost);
            apply(
                counter,
                part.key,
                Request::Settle(settlement, Target::OverflowBucket),
            );
            Err(Miss::General)
        }
    }
}
