//! Pauses a key. A pause is a lock-out of any duration that the caller starts, on a counter of its
//! own. That counter is in no plan, so a pause applies under every plan, and no refund shortens it.

use std::sync::OnceLock;

use super::admission::{Admission, Mode};
use super::update::{Request, apply};
use super::{PlanCounter, general};
use crate::clock::{Clock, to_nanos};
use crate::key::KeyHash;
use crate::store::Counter;
use crate::store::table::Table;
use crate::{Decision, Operation, Reason, Rule};

/// Makes the pause of `key` last for at least `duration_nanos` from now. The decision is an
/// admission unless `counter` has no capacity for the key.
pub(crate) fn extend_pause(counter: &impl Counter, key: KeyHash, duration_nanos: u64) -> Decision {
    apply(counter, key, Request::ExtendLockout(duration_nanos)).decision
}

/// Returns how much is left of the pause of `key`.
pub(crate) fn get_pause_nanos(counter: &impl Counter, key: KeyHash) -> u64 {
    apply(counter, key, Request::Peek(0)).decision.wait
}

pub(crate) fn clear_pause(counter: &impl Counter, key: KeyHash) {
    apply(counter, key, Request::Clear);
}

/// Returns the denial of a key whose pause has `pause_nanos` left.
pub(crate) fn create_pause_denial(pause_nanos: u64) -> Decision {
    Decision::denied(0, Some(pause_nanos)).with_reason(Reason::LockedOut)
}

/// Returns the result of `operation` under `counters`, for a key whose pause has `pause_nanos` left.
/// Returns `None` if a pause does not affect the operation.
pub(crate) fn deny_paused<C: Counter>(
    counters: &[C],
    key: KeyHash,
    operation: Operation,
    pause_nanos: u64,
) -> Option<Admission> {
    let (cost, mode) = match operation {
        Operation::Check(cost)
        | Operation::Admit(cost)
        | Operation::Enter(cost)
        | Operation::Peek(cost) => (cost, Mode::Check),
        Operation::TakeUpTo(max_cost) => (max_cost.min(1), Mode::Check),
        Operation::Wait { cost, max_wait } | Operation::Reserve { cost, max_wait } => {
            let max_wait_nanos = to_nanos(max_wait);
            (cost, Mode::Reserve { max_wait_nanos })
        }
        Operation::Charge(_) | Operation::Refund(_) | Operation::Reset | Operation::Usage => {
            return None;
        }
    };
    let mut admission = deny_paused_cost(counters, key, cost, mode, pause_nanos);
    if let Operation::Admit(_) | Operation::Enter(_) = operation {
        admission.headers = general::get_headers(counters, admission.decision);
    }
    Some(admission)
}

/// [`general::consume`] for a key whose pause has `pause_nanos` left.
pub(crate) fn deny_paused_cost<C: Counter>(
    counters: &[C],
    key: KeyHash,
    cost: u64,
    mode: Mode,
    pause_nanos: u64,
) -> Admission {
    let mut decision = general::peek(counters, key, cost).combine(create_pause_denial(pause_nanos));
    let mut should_retry = false;
    if let Mode::Reserve { max_wait_nanos } = mode {
        should_retry = (1..=max_wait_nanos).contains(&decision.wait);
        if !should_retry {
            // A denial reports when the same call would succeed.
            decision.wait = decision.wait.saturating_sub(max_wait_nanos);
        }
    }
    Admission {
        should_retry,
        ..Admission::new(decision, cost)
    }
}

/// A limit's pause counter in this process, which takes no memory before the first pause.
#[derive(Default)]
pub(crate) struct PauseTable(OnceLock<PlanCounter>);

impl PauseTable {
    pub(crate) fn get(&self) -> Option<&PlanCounter> {
        self.0.get()
    }

    pub(crate) fn get_or_create(&self, clock: &Clock, max_keys: usize) -> &PlanCounter {
        self.0.get_or_init(|| {
            let rule = Rule::for_pauses();
            PlanCounter::for_plan(Table::new_shared(rule, clock, max_keys), rule, true)
        })
    }
}
