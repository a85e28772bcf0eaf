//! Evaluates one counter's word, and changes nothing.

use super::Part;
use crate::Decision;
use crate::algorithm::{Meter, Step, evaluate_in_flight};
use crate::store::{FastCounter, Role, View};

/// The result of evaluating one counter's word: the decision, and the value that a charge would
/// store.
pub(super) struct Evaluation<'a> {
    pub(super) view: View<'a>,
    pub(super) decision: Decision,
    pub(super) next_value: Option<u64>,
}

/// Evaluates the `word` of a rate rule's `part`.
#[inline(always)]
pub(super) fn evaluate_rate<'a, C: FastCounter>(
    part: Part<'a, C>,
    word: C::Word<'a>,
    now: u64,
) -> Option<Evaluation<'a>> {
    let view = part.counter.view(word, now)?;
    if let Some(evaluation) = evaluate_view(part, word, view, now) {
        return Some(evaluation);
    }
    std::hint::cold_path();
    let ring = Some(C::get_ring(word)).filter(|ring| !ring.is_empty())?;
    let (remaining, value) = view
        .meter
        .try_advance(view.value, ring, now, part.cost, view.size)?;
    let decision = Decision::admitted(remaining, 0);
    let evaluation = Evaluation {
        view,
        decision,
        next_value: Some(value),
    };
    // A peek has no swap to confirm the ring entries.
    part.counter.is_current(word).then_some(evaluation)
}

/// [`evaluate_rate`] for a `word` whose `view` is known. This does not advance a sliding window.
#[inline(always)]
pub(super) fn evaluate_view<'a, C: FastCounter>(
    part: Part<'a, C>,
    word: C::Word<'a>,
    view: View<'a>,
    now: u64,
) -> Option<Evaluation<'a>> {
    let step = view
        .meter
        .try_check(view.value, || C::get_ring(word), now, part.cost, view.size)?;
    match step {
        Step::Write(decision, value) => Some(Evaluation {
            view,
            decision,
            next_value: Some(value),
        }),
        // The decision may depend on ring entries, which no swap will confirm.
        Step::Keep(decision) if view.meter.ring_len() == 0 || part.counter.is_current(word) => {
            Some(Evaluation {
                view,
                decision,
                next_value: None,
            })
        }
        Step::Keep(_) => None,
    }
}

/// Evaluates the `word` of a lock-out, or of an in-flight rule.
#[inline(always)]
pub(super) fn evaluate_non_rate_rule<'a, C: FastCounter>(
    counter: &'a C,
    word: C::Word<'a>,
    now: u64,
) -> Option<Evaluation<'a>> {
    let view = counter.view(word, now)?;
    if counter.get_role() == Role::Lockout {
        let decision = view.meter.evaluate_lockout(view.value, now);
        return Some(Evaluation {
            view,
            decision,
            next_value: None,
        });
    }
    Some(evaluate_permit(view))
}

/// Evaluates the `view` of an in-flight rule's word. Its next value has one more permit.
#[inline(always)]
pub(super) fn evaluate_permit(view: View<'_>) -> Evaluation<'_> {
    let permit_count = Meter::get_permit_count(view.value);
    let next_value = Some(Meter::get_permit_value(permit_count + 1));
    Evaluation {
        view,
        decision: evaluate_in_flight(permit_count, view.size),
        next_value,
    }
}

#[inline(always)]
pub(super) fn evaluate<'a, C: FastCounter>(
    part: Part<'a, C>,
    word: C::Word<'a>,
    now: u64,
) -> Option<Evaluation<'a>> {
    if part.counter.get_role() == Role::Rate {
        evaluate_rate(part, word, now)
    } else {
        evaluate_non_rate_rule(part.counter, word, now)
    }
}
