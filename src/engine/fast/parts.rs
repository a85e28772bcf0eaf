//! The fast path for several counters, all or nothing.

use super::evaluate::{Evaluation, evaluate, evaluate_non_rate_rule, evaluate_permit};
use super::{Context, FastRequest, MAX_FAST_COUNTERS, Miss, Part, handle_lost_first_race};
use crate::Decision;
use crate::algorithm::QueuePosition;
use crate::decision::PackedDecision;
use crate::engine::{Admission, PartialCharges};
use crate::store::{CounterError, FastCounter, Lease, Role, View};

/// Attempts the call on `parts`, and writes its result to `out`. With several, the decision's index
/// is that of the part that it is about.
#[inline(always)]
pub(crate) fn try_parts<'a, C: FastCounter + 'a>(
    parts: impl ExactSizeIterator<Item = Part<'a, C>> + Clone,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<(), Miss> {
    let part_count = parts.len();
    if part_count > MAX_FAST_COUNTERS {
        return Err(Miss::General);
    }
    if !(request.consumes && try_swaps(parts.clone(), request, context, out)?) {
        try_any_words(parts, request, context, out)?;
    }
    if part_count == 1 {
        out.decision = out.decision.without_index();
    }
    Ok(())
}

/// Charges every part by one swap, writes the admission to `out` and returns true. If a part may
/// deny or needs more than a swap, it charges nothing and returns false.
///
/// The time is read before the words, so that the function can read and evaluate each part in one
/// loop. An earlier time admits only what a later one would.
#[inline(always)]
fn try_swaps<'a, C: FastCounter + 'a>(
    parts: impl ExactSizeIterator<Item = Part<'a, C>> + Clone,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<bool, Miss> {
    let first_counter = parts.clone().next().ok_or(Miss::General)?.counter;
    let now = context.get_time(first_counter).ok_or(Miss::NoContext)?;
    let mut admission = Decision::UNLIMITED;
    let mut rate_swaps = [None; MAX_FAST_COUNTERS];
    let mut permit_swap = None;
    let mut tightest_view = None;
    let mut has_position = false;
    for (index, part) in (0..MAX_FAST_COUNTERS).zip(parts.clone()) {
        let counter = part.counter;
        let is_charged = counter.get_role() == Role::Rate
            || counter.get_role() == Role::InFlight && request.takes_permit;
        if !is_charged {
            if !is_non_rate_rule_admitting(part, now, context) {
                return Ok(false);
            }
            continue;
        }
        let Some((word, view)) = read_stored_word(part, now, context) else {
            return Ok(false);
        };
        if counter.get_role() == Role::InFlight {
            let Evaluation {
                decision,
                next_value,
                ..
            } = evaluate_permit(view);
            let swap = next_value.and_then(|value| counter.prepare_swap(word, value));
            let Some(swap) = swap.filter(|_| decision.is_allowed()) else {
                return Ok(false);
            };
            permit_swap = Some((index, swap));
            continue;
        }

        // A rollback of an earlier part that has a delay would need its position in the queue.
        if admission.wait > 0 {
            return Err(Miss::General);
        }
        let Some((decision, next_value)) =
            view.meter.try_admit(view.value, now, part.cost, view.size)
        else {
            return Ok(false);
        };
        let Some(swap) = counter.prepare_swap(word, next_value) else {
            return Ok(false);
        };
        rate_swaps[index] = Some(swap);
        if request.needs_headers && decision.remaining < admission.remaining {
            tightest_view = Some(view);
        }
        admission = admission.combine_admitted(decision.with_index(index));
        if request.needs_undo && !has_position {
            has_position = true;
            out.undo.queue_index = index as u8;
            out.undo.position = view.meter.get_queue_position(view.value, now);
        }
    }
    if !request.accepts(admission) {
        return Err(Miss::General);
    }

    let reset_number = first_counter.get_reset_number();
    let mut charges = PartialCharges {
        charged_at: now,
        reset_number,
        charged: 0,
    };
    for (index, swap) in rate_swaps.iter().enumerate().take(parts.len()) {
        let &Some(swap) = swap else { continue };
        if !C::commit_swap(swap) {
            let decision = recover_from_race(parts.clone().nth(index), charges, context)?;
            admission = admission.combine_admitted(decision.with_index(index));
        }
        charges.charged |= 1 << index;
    }
    // A permit comes last, so that no rollback has to release one.
    if let Some((index, swap)) = permit_swap {
        if !C::commit_swap(swap) {
            let _ = recover_from_race(parts.clone().nth(index), charges, context)?;
        }
        out.permit = Some(Lease::IN_PROCESS);
    }
    out.decision = admission;
    if request.needs_undo {
        out.undo.set_charges(charges);
    }
    if let Some(view) = tightest_view {
        out.headers = view.meter.get_headers(admission, view.size, now);
    }
    Ok(true)
}

/// Returns whether each of `parts` would admit its cost by one swap under its own rule. Changes
/// nothing.
#[inline(always)]
pub(crate) fn is_known_to_admit<'a, C: FastCounter + 'a>(
    mut parts: impl Iterator<Item = Part<'a, C>> + Clone,
    context: impl Context<'a>,
) -> bool {
    let first_part = parts.clone().next();
    let Some(now) = first_part.and_then(|part| context.get_time(part.counter)) else {
        return false;
    };
    parts.all(|part| {
        if part.counter.get_role() != Role::Rate {
            return is_non_rate_rule_admitting(part, now, context);
        }
        read_stored_word(part, now, context).is_some_and(|(_, view)| {
            view.meter
                .try_admit(view.value, now, part.cost, view.size)
                .is_some()
        })
    })
}

/// Returns the word of `part` and its view, if the key has a word under that rule and no
/// maintenance is due at `now`.
#[inline(always)]
fn read_stored_word<'a, C: FastCounter>(
    part: Part<'a, C>,
    now: u64,
    context: impl Context<'a>,
) -> Option<(C::Word<'a>, View<'a>)> {
    let word = part
        .counter
        .read_present_word(part.key, context.get_pin())?;
    let view = part.counter.view_stored(word)?;
    (!part.counter.is_maintenance_due(word, now)).then_some((word, view))
}

/// Returns whether the lock-out or in-flight rule of `part` is known to admit at `now`, and no
/// maintenance is due.
#[inline(always)]
fn is_non_rate_rule_admitting<'a, C: FastCounter>(
    part: Part<'a, C>,
    now: u64,
    context: impl Context<'a>,
) -> bool {
    let counter = part.counter;
    let Some(word) = counter.read_word(part.key, context.get_pin()) else {
        return false;
    };
    if counter.is_maintenance_due(word, now) {
        return false;
    }
    counter.get_role() == Role::Lockout && counter.is_absent(word)
        || matches!(evaluate_non_rate_rule(counter, word, now), Some(evaluation) if evaluation.decision.is_allowed())
}

/// The rest of [`try_parts`]: a peek, a denial, a cost of 0, or an admission for which some part
/// needs more than a swap.
///
/// The time is read after the words, so that a thread that was delayed does not deny a new word at
/// an old time.
#[inline(never)]
fn try_any_words<'a, C: FastCounter + 'a>(
    parts: impl Iterator<Item = Part<'a, C>> + Clone,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<(), Miss> {
    let mut readings = [None; MAX_FAST_COUNTERS];
    for (reading, part) in readings.iter_mut().zip(parts.clone()) {
        let word = part
            .counter
            .read_word(part.key, context.get_pin())
            .ok_or(Miss::General)?;
        *reading = Some((part, word));
    }
    let (first_part, _) = readings[0].ok_or(Miss::General)?;
    let now = context
        .get_time(first_part.counter)
        .ok_or(Miss::NoContext)?;

    let mut combined = Decision::UNLIMITED;
    let mut is_denied_by_non_rate = false;
    let mut has_lockout = false;
    let mut is_converted = false;
    let mut needs_store = false;
    let mut can_store = true;
    for (index, &(part, word)) in readings.iter().map_while(Option::as_ref).enumerate() {
        let counter = part.counter;
        let role = counter.get_role();
        if counter.is_maintenance_due(word, now) {
            return Err(Miss::General);
        }
        let Evaluation {
            view,
            mut decision,
            next_value,
        } = evaluate(part, word, now).ok_or(Miss::General)?;
        let is_charged = role == Role::Rate && next_value.is_some();
        if is_charged {
            decision.remaining += part.cost;
        }
        if is_charged || (role == Role::InFlight && request.takes_permit) {
            needs_store = true;
            can_store &= !counter.is_absent(word) || counter.can_insert(word);
        }
        // Only the general path combines a cost of 0 with other parts' charges.
        can_store &= is_charged || role != Role::Rate;
        is_denied_by_non_rate |= role != Role::Rate && !decision.is_allowed();
        has_lockout |= role == Role::Lockout;
        is_converted |= view.is_converted;
        combined = combined.combine(decision.with_index(index));
    }

    if request.consumes && combined.is_allowed() && needs_store {
        if !can_store || combined.wait > 0 {
            return Err(Miss::General);
        }
        combined = charge_each_part(parts, now, request, context, out)?;
    } else if request.consumes {
        // The general path stores a denied call's conversion, and starts a lock-out.
        let must_store =
            !combined.is_allowed() && !is_denied_by_non_rate && (is_converted || has_lockout);
        if must_store || !request.accepts_denial || !request.accepts(combined) {
            return Err(Miss::General);
        }
    }
    out.decision = combined.with_finite_denial();
    if request.needs_headers
        && out.decision.remaining != Decision::UNLIMITED.remaining
        && let Some(&Some((part, word))) = readings.get(combined.rule_index())
        && let Some(view) = part.counter.view(word, now)
    {
        out.headers = view.meter.get_headers(out.decision, view.size, now);
    }
    Ok(())
}

/// Charges `parts` that all admitted at `now`, one by one, and writes the undo token and any permit
/// to `out`.
#[inline(always)]
fn charge_each_part<'a, C: FastCounter + 'a>(
    parts: impl Iterator<Item = Part<'a, C>> + Clone,
    now: u64,
    request: FastRequest,
    context: impl Context<'a>,
    out: &mut Admission,
) -> Result<Decision, Miss> {
    let reset_number = parts
        .clone()
        .next()
        .ok_or(Miss::General)?
        .counter
        .get_reset_number();
    let mut charges = PartialCharges {
        charged_at: now,
        reset_number,
        charged: 0,
    };
    let mut admission = Decision::UNLIMITED;
    let mut permit_part = None;
    for (index, part) in (0..MAX_FAST_COUNTERS).zip(parts) {
        match part.counter.get_role() {
            Role::Rate => {
                let is_first = charges.charged == 0;
                if is_first {
                    out.undo.queue_index = index as u8;
                }
                let position = (is_first && request.needs_undo).then_some(&mut out.undo.position);
                admission = admission.combine_admitted(
                    charge_part(part, charges, position, context)?.with_index(index),
                );
                charges.charged |= 1 << index;
            }
            Role::InFlight if request.takes_permit => permit_part = Some(part),
            _ => {}
        }
    }
    if let Some(part) = permit_part {
        let _ = charge_part(part, charges, None, context)?;
        out.permit = Some(Lease::IN_PROCESS);
    }
    out.undo.set_charges(charges);
    Ok(admission)
}

/// Handles the swap of a `part` that has lost a race, after the `charges` of earlier parts. Returns
/// the part's new decision if it could charge that after all, which costs less than rolling the
/// other parts back.
#[inline(always)]
fn recover_from_race<'a, C: FastCounter + 'a>(
    part: Option<Part<'a, C>>,
    charges: PartialCharges,
    context: impl Context<'a>,
) -> Result<Decision, Miss> {
    std::hint::cold_path();
    if charges.charged == 0 {
        return Err(handle_lost_first_race());
    }
    charge_part(
        part.ok_or(Miss::Interrupted(charges))?,
        charges,
        None,
        context,
    )
}

/// Charges one `part` by itself, after the `charges` of earlier parts and at their time. It writes
/// the charge's `position` if that is given.
#[inline(always)]
fn charge_part<'a, C: FastCounter>(
    part: Part<'a, C>,
    charges: PartialCharges,
    position: Option<&mut QueuePosition>,
    context: impl Context<'a>,
) -> Result<Decision, Miss> {
    match store_in_loop(part, charges.charged_at, position, context) {
        Some(decision) => Ok(decision.unpack()),
        None if charges.charged == 0 => Err(Miss::General),
        None => Err(Miss::Interrupted(charges)),
    }
}

/// Reads, evaluates and stores `part` until that succeeds, or it cannot be admitted with no delay.
/// Under one rule, a time `now` that has gone stale admits only what a fresh one would.
#[inline(never)]
fn store_in_loop<'a, C: FastCounter>(
    part: Part<'a, C>,
    mut now: u64,
    position: Option<&mut QueuePosition>,
    context: impl Context<'a>,
) -> Option<PackedDecision> {
    let counter = part.counter;
    loop {
        let word = counter.read_word(part.key, context.get_pin())?;
        // Another plan's usage would refill at this rule's rate from the stale time on, which may
        // be before that usage.
        if !counter.is_absent(word) && counter.view_stored(word).is_none() {
            now = context.get_time(counter)?;
        }
        let Evaluation {
            view,
            decision,
            next_value,
        } = evaluate(part, word, now)?;
        let next_value = next_value.filter(|_| decision.is_allowed() && decision.wait == 0)?;
        match counter.store_value(part.key, word, next_value, now, context.get_pin()) {
            Ok(()) => {
                if let Some(position) = position {
                    *position = view.meter.get_queue_position(view.value, now);
                }
                return Some(decision.pack());
            }
            Err(CounterError::Raced) => {}
            Err(CounterError::NoCapacity) => return None,
        }
    }
}
