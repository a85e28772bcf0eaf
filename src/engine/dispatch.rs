//! Runs any [`Operation`] on a plan: on the fast path, or if that has no result, on the general
//! path.

use super::admission::{Admission, Mode};
use super::fast::{
    AnyClock, Context, FastRequest, Leaf, Miss, Part, try_overflow_bucket, try_plan,
};
use super::list::CounterList;
use super::update::Request;
use super::{general, settle};
use crate::clock::to_nanos;
use crate::key::KeyHash;
use crate::memory::{pin, try_pin};
use crate::store::{Counter, FastCounter};
use crate::{Decision, Operation};

/// An operation as the fast path takes it.
#[derive(Clone, Copy)]
pub(crate) struct FastCall {
    pub(crate) request: FastRequest,
    pub(crate) cost: u64,
}

impl FastCall {
    /// Returns `None` for an operation that always takes the general path.
    #[inline(always)]
    pub(crate) fn new(operation: Operation) -> Option<Self> {
        let (request, cost) = match operation {
            Operation::Check(cost) => (FastRequest::CHECK, cost),
            Operation::Peek(cost) => (FastRequest::PEEK, cost),
            Operation::Admit(cost) => (FastRequest::ADMIT, cost),
            Operation::Enter(cost) => (FastRequest::ENTER, cost),
            Operation::Reserve { cost, .. } => (FastRequest::RESERVE, cost),
            Operation::Wait { cost, .. } | Operation::TakeUpTo(cost) | Operation::Charge(cost) => {
                (FastRequest::ADMIT_ONLY, cost)
            }
            Operation::Refund(_) | Operation::Reset | Operation::Usage => return None,
        };
        Some(Self { request, cost })
    }

    /// Attempts the call for `key` under `counters`, and writes its result to `out`.
    #[inline(always)]
    pub(crate) fn attempt<'a, C: FastCounter>(
        self,
        counters: &'a CounterList<C>,
        key: KeyHash,
        context: impl Context<'a>,
        out: &mut Admission,
    ) -> Result<(), Miss> {
        *out = Admission::new(Decision::UNLIMITED, self.cost);
        try_plan(counters, key, self.request, context, out)
    }
}

/// Runs `operation` for `key` under `counters`, without waiting out any delay. After
/// [`Operation::TakeUpTo`], the cost of the undo token is what was taken.
#[inline(always)]
pub(crate) fn run<C: Counter>(
    counters: &CounterList<C>,
    key: KeyHash,
    operation: Operation,
) -> Admission {
    let mut admission = Admission::new(Decision::UNLIMITED, 0);
    // The pin ends before the general path, which may then free memory.
    let result = match (FastCall::new(operation), try_pin()) {
        (Some(call), Some(pin)) => call.attempt(counters, key, Leaf(&pin), &mut admission),
        _ => Err(Miss::NoContext),
    };
    match result {
        Ok(()) => admission,
        Err(miss) => run_after_miss(counters, key, operation, miss),
    }
}

/// The rest of [`run`], after the fast path has missed in a [`Leaf`] context.
#[cold]
#[inline(never)]
pub(crate) fn run_after_miss<C: Counter>(
    counters: &CounterList<C>,
    key: KeyHash,
    operation: Operation,
    mut miss: Miss,
) -> Admission {
    if let Some(call) = FastCall::new(operation) {
        if let Miss::NoContext = miss {
            let mut admission = Admission::new(Decision::UNLIMITED, call.cost);
            match call.attempt(counters, key, AnyClock(&pin()), &mut admission) {
                Ok(()) => return admission,
                Err(second_miss) => miss = second_miss,
            }
        }
        if let Miss::Interrupted(charges) = miss {
            settle(counters, key, &charges.to_undo_token(call.cost), call.cost);
        } else if let Some(counter) = counters.get_single_rate() {
            let mut admission = Admission::new(Decision::UNLIMITED, call.cost);
            let part = Part {
                counter,
                key,
                cost: call.cost,
            };
            if try_overflow_bucket(part, call.request, &mut admission).is_ok() {
                return admission;
            }
        }
    }

    let apply = |request| Admission::new(general::apply_to_all(counters, key, request), 0);
    let mut admission = match operation {
        Operation::Check(cost) | Operation::Admit(cost) => {
            general::consume(counters, key, cost, Mode::Check)
        }
        Operation::Enter(cost) => general::consume(counters, key, cost, Mode::Enter),
        Operation::Wait { cost, max_wait } | Operation::Reserve { cost, max_wait } => {
            general::consume(
                counters,
                key,
                cost,
                Mode::Reserve {
                    max_wait_nanos: to_nanos(max_wait),
                },
            )
        }
        Operation::Peek(cost) => Admission::new(general::peek(counters, key, cost), cost),
        Operation::TakeUpTo(max_cost) => {
            let (cost, decision) = general::take_up_to(counters, key, max_cost);
            Admission::new(decision, cost)
        }
        Operation::Charge(amount) => apply(Request::Charge(amount)),
        Operation::Refund(amount) => apply(Request::Refund(amount)),
        Operation::Reset => apply(Request::Reset),
        Operation::Usage => unreachable!("a usage query has no admission"),
    };
    if let Operation::Admit(_) | Operation::Enter(_) = operation {
        admission.headers = general::get_headers(counters, admission.decision);
    }
    admission
}
