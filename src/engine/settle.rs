//! Returns the unused tokens of an admission to its counters, and ends a lock-out that they caused.

use arrayvec::ArrayVec;

use super::admission::UndoToken;
use super::fast::{AnyClock, Context};
use super::update::{Request, apply};
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::rule::{MAX_RULES, get_counter_key};
use crate::store::{Counter, FastCounter, Role, Target};
use crate::sync::{SeqCst, fence};
use crate::{Decision, Rule};

/// Returns `amount` of the cost of `undo` on the fast path, and returns whether the settlement is
/// complete. If not, `undo` has the remaining work for [`settle`].
#[inline(always)]
pub(crate) fn try_settle<'a, C: FastCounter>(
    counters: &[C],
    key: KeyHash,
    undo: &mut UndoToken,
    amount: u64,
    context: impl Context<'a>,
) -> bool {
    if undo.in_overflow != 0 || undo.position.delay() > 0 {
        return false;
    }
    let mut lockout = None;
    for (index, counter) in counters.iter().enumerate() {
        if counter.get_role() == Role::Lockout {
            lockout = Some(counter);
        }
        let bit = 1_u16.wrapping_shl(index as u32);
        if undo.charged & bit != 0 {
            if try_settle_counter(counter, key, undo, amount, context).is_none() {
                return false;
            }
            undo.charged &= !bit;
        }
    }
    let Some(lockout) = lockout else { return true };
    // Pairs with the fence of a call that starts a lock-out.
    fence(SeqCst);
    let is_lockout_inactive = || {
        let word = lockout.read_word(key, context.get_pin())?;
        let now = context.get_time(lockout)?;
        let view = lockout.view(word, now)?;
        Some(view.meter.evaluate_lockout(view.value, now).is_allowed())
    };
    is_lockout_inactive() == Some(true)
}

#[inline(always)]
fn try_settle_counter<'a, C: FastCounter>(
    counter: &C,
    key: KeyHash,
    undo: &UndoToken,
    amount: u64,
    context: impl Context<'a>,
) -> Option<()> {
    let word = counter.read_word(key, context.get_pin())?;
    let now = context.get_time(counter)?;
    if counter.is_maintenance_due(word, now) {
        return None;
    }
    let view = counter.view_for_settlement(word, now, undo.reset_number)?;
    let next_value = view
        .meter
        .try_settle(view.value, now, undo.charged_at, amount, undo.cost)?;
    if next_value == view.value {
        return Some(());
    }
    C::commit_swap(counter.prepare_swap(word, next_value)?).then_some(())
}

/// Returns up to `amount` tokens to `key` under a rate rule's `counter` by one swap, and returns
/// the balance. If it returns `None`, nothing has changed.
#[inline(always)]
pub(super) fn try_refund<'a, C: FastCounter>(
    counter: &C,
    key: KeyHash,
    amount: u64,
    context: impl Context<'a>,
) -> Option<Decision> {
    let word = counter.read_present_word(key, context.get_pin())?;
    let view = counter.view_stored(word)?;
    let now = context.get_time(counter)?;
    if counter.is_maintenance_due(word, now) {
        return None;
    }
    let (next_value, remaining) = view.meter.try_refund(view.value, now, amount, view.size)?;
    let is_stored = C::commit_swap(counter.prepare_swap(word, next_value)?);
    is_stored.then_some(Decision::admitted(remaining, 0))
}

/// Returns `amount` of the cost of `undo`: on the fast path, or if that fails, on the general path.
#[inline(always)]
pub(crate) fn return_unused<C: Counter>(
    counters: &[C],
    key: KeyHash,
    undo: &mut UndoToken,
    amount: u64,
    pin: &Pin,
) {
    if !try_settle(counters, key, undo, amount, AnyClock(pin)) {
        settle(counters, key, undo, amount);
    }
}

/// Returns `amount` of the cost of `undo` to each counter that has not been settled yet.
pub(crate) fn settle<C: Counter>(counters: &[C], key: KeyHash, undo: &UndoToken, amount: u64) {
    settle_with_lockout(counters, counters, key, undo, amount);
}

/// [`settle`], with the lock-out among `lockout_plan`. A key has one lock-out, which another of its
/// limit's plans may have started.
pub(crate) fn settle_with_lockout<C: Counter, L: Counter>(
    counters: &[C],
    lockout_plan: &[L],
    key: KeyHash,
    undo: &UndoToken,
    amount: u64,
) {
    // With no counter left to settle, the fast path has returned the tokens.
    let mut is_voided = undo.charged != 0;
    for (index, counter) in counters
        .iter()
        .enumerate()
        .filter(|&(index, _)| undo.charged & 1 << index != 0)
    {
        let settlement = undo.to_settlement(index, amount);
        // A key that has got a slot since has a copy of its overflow bucket. That copy is settled
        // first, or a copy that was made in between would get the tokens twice.
        is_voided &=
            apply(counter, key, Request::Settle(settlement, Target::Key)).is_voided_by_reset;
        if undo.in_overflow & 1 << index != 0 {
            apply(
                counter,
                key,
                Request::Settle(settlement, Target::OverflowBucket),
            );
        }
    }
    // Tokens that a reset has cleared did not cause a later lock-out.
    if is_voided {
        return;
    }
    let Some(lockout) = lockout_plan
        .iter()
        .find(|counter| counter.get_role() == Role::Lockout)
    else {
        return;
    };
    // Pairs with the fence of a call that starts a lock-out.
    fence(SeqCst);
    for (index, counter) in counters.iter().enumerate() {
        let Some(meter) = (counter.get_role() == Role::Rate)
            .then(|| counter.get_current_meter())
            .flatten()
        else {
            continue;
        };
        let request = Request::ShortenLockout {
            amount,
            counter_id: get_counter_id(counters, index),
            reset_number: undo.reset_number,
            refund_deadline: meter
                .get_refund_deadline(undo.to_settlement(index, amount).get_scheduled_time()),
        };
        if apply(lockout, key, request).is_changed {
            return;
        }
    }
}

/// Returns a number that is equal for the counter with that `index`, and those of other plans that
/// share its usage.
pub(super) fn get_counter_id<C: Counter>(counters: &[C], index: usize) -> u64 {
    let rules: ArrayVec<Rule, MAX_RULES> = counters.iter().map(Counter::get_rule).collect();
    get_counter_key(&rules, index).to_stored_id()
}
