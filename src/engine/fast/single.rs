//! The fast path for a plan that has one rule.

use super::evaluate::{Evaluation, evaluate_non_rate_rule, evaluate_rate, evaluate_view};
use super::{Context, FastRequest, Miss, Part, handle_lost_first_race};
use crate::Decision;
use crate::engine::{Admission, PartialCharges};
use crate::key::KeyHash;
use crate::store::{FastCounter, Role, View};

/// Attempts the call on `part`, whose counter has a rate rule, and writes its result to `out`.
#[inline(always)]
pub(crate) fn try_single_rate<'a, C: FastCounter>(
    part: Part<'a, C>,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<(), Miss> {
    let counter = part.counter;
    if let Some(word) = counter.read_present_word(part.key, context.get_pin())
        && let Some(view) = counter.view_stored(word)
    {
        let now = context.get_time(counter).ok_or(Miss::NoContext)?;
        match try_view(part, word, view, now, request, out) {
            Err(Miss::Unevaluated) => {}
            result => return result,
        }
    }
    // A call that returned into the path above would force its values out of their registers.
    std::hint::cold_path();
    let mut copy = Admission::new(Decision::UNLIMITED, part.cost);
    try_any_word(counter, part.key, request, context, &mut copy)?;
    out.copy_requested(&copy, request);
    Ok(())
}

/// The rest of [`try_single_rate`], for a `key` that one swap under the rule of `counter` has not
/// served. It may be absent, stored under another plan's rule, or in an earlier slice of a sliding
/// window.
#[inline(never)]
fn try_any_word<'a, C: FastCounter>(
    counter: &'a C,
    key: KeyHash,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<(), Miss> {
    if request == FastRequest::CHECK {
        // The compiler specializes this copy for the commonest request.
        return evaluate_and_store(counter, key, FastRequest::CHECK, context, out);
    }
    evaluate_and_store(counter, key, request, context, out)
}

#[inline(always)]
fn evaluate_and_store<'a, C: FastCounter>(
    counter: &'a C,
    key: KeyHash,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<(), Miss> {
    let part = Part {
        counter,
        key,
        cost: out.undo.cost,
    };
    let word = counter
        .read_word(key, context.get_pin())
        .ok_or(Miss::General)?;
    let now = context.get_time(counter).ok_or(Miss::NoContext)?;
    if counter.is_maintenance_due(word, now) {
        return Err(Miss::General);
    }
    let evaluation = evaluate_rate(part, word, now).ok_or(Miss::General)?;
    apply_evaluation(
        part,
        evaluation,
        now,
        request,
        out,
        #[inline(always)]
        |value| {
            counter
                .store_value(key, word, value, now, context.get_pin())
                .map_err(|_| Miss::General)
        },
    )
}

/// Evaluates the `view` of the `word` of `part` at `now`, swaps the word if `request` consumes, and
/// writes the result to `out`.
#[inline(always)]
pub(crate) fn try_view<'a, C: FastCounter>(
    part: Part<'a, C>,
    word: C::Word<'a>,
    view: View<'a>,
    now: u64,
    request: FastRequest,
    out: &mut Admission,
) -> Result<(), Miss> {
    let counter = part.counter;
    if counter.is_maintenance_due(word, now) {
        return Err(Miss::General);
    }
    let evaluation = evaluate_view(part, word, view, now).ok_or(Miss::Unevaluated)?;
    apply_evaluation(
        part,
        evaluation,
        now,
        request,
        out,
        #[inline(always)]
        |value| {
            let swap = counter.prepare_swap(word, value).ok_or(Miss::General)?;
            if C::commit_swap(swap) {
                Ok(())
            } else {
                Err(handle_lost_first_race())
            }
        },
    )
}

/// Writes the result from the `evaluation` of `part` at `now` to `out`. If `request` consumes, this
/// first passes the next value to `store`.
#[inline(always)]
pub(super) fn apply_evaluation<C: FastCounter>(
    part: Part<'_, C>,
    evaluation: Evaluation<'_>,
    now: u64,
    request: FastRequest,
    out: &mut Admission,
    store: impl FnOnce(u64) -> Result<(), Miss>,
) -> Result<(), Miss> {
    let counter = part.counter;
    let Evaluation {
        view,
        mut decision,
        next_value,
    } = evaluation;
    match next_value {
        Some(_) if !request.consumes => decision.remaining += part.cost,
        _ if request.consumes && !request.accepts(decision) => return Err(Miss::General),
        Some(next_value) => {
            if request.needs_undo {
                let reset_number = counter.get_reset_number();
                let charges = PartialCharges {
                    charged_at: now,
                    reset_number,
                    charged: 1,
                };
                out.undo = charges.to_undo_token(part.cost);
                out.undo.position = view.meter.get_queue_position(view.value, now);
            }
            store(next_value)?;
        }
        // Only the general path stores the conversion for a denial.
        None if request.consumes && view.is_converted && part.cost > 0 => {
            return Err(Miss::General);
        }
        None => {}
    }
    out.decision = decision;
    if request.needs_headers {
        out.headers = view.meter.get_headers(decision, view.size, now);
    }
    Ok(())
}

/// Takes a permit under a plan whose only rule is that of `part`. Returns `None`, with nothing
/// changed, unless that is an in-flight rule that admits.
#[inline(always)]
pub(super) fn try_single_permit<'a, C: FastCounter>(
    part: Part<'a, C>,
    context: impl Context<'a>,
) -> Option<()> {
    let counter = Some(part.counter).filter(|counter| counter.get_role() == Role::InFlight)?;
    let word = counter.read_present_word(part.key, context.get_pin())?;
    // A count of permits is the same at any time, so only maintenance needs the clock.
    if counter.is_absent(word)
        || counter.get_clock().is_sample_due()
            && counter.is_maintenance_due(word, context.get_time(counter)?)
    {
        return None;
    }
    let Evaluation {
        decision,
        next_value,
        ..
    } = evaluate_non_rate_rule(counter, word, 0)?;
    let swap = counter.prepare_swap(word, next_value.filter(|_| decision.is_allowed())?)?;
    C::commit_swap(swap).then_some(())
}
