//! The fast path for claims on limiters that have one rule each.

use super::target::{Claim, Target};
use crate::clock::Clock;
use crate::engine::fast::{FastRequest, Leaf, Miss, Part, try_parts};
use crate::engine::{Admission, CounterList, PartialCharges};
use crate::key::KeyHash;
use crate::limiter::owned::OwnedCounter;
use crate::memory::{Pin, try_pin};
use crate::store::table::{Single, Table, WordSwap};
use crate::store::{CounterError, FastCounter, Role, View};
use crate::sync::AtomicU64;
use crate::{Decision, Rollback};

/// The counter of a [`Limiter`](crate::Limiter) or of a [`KeyedLimiter`](crate::KeyedLimiter).
#[derive(Clone, Copy)]
enum EitherCounter<'c> {
    Single(&'c OwnedCounter<Single>),
    Table(&'c OwnedCounter<Table>),
}

#[derive(Clone, Copy)]
enum EitherWord<'a> {
    Single(
        &'a OwnedCounter<Single>,
        <OwnedCounter<Single> as FastCounter>::Word<'a>,
    ),
    Table(
        &'a OwnedCounter<Table>,
        <OwnedCounter<Table> as FastCounter>::Word<'a>,
    ),
}

/// Evaluates `$body` for whichever variant of `$enum` that `$value` is.
macro_rules! dispatch {
    ($value:expr, $enum:ident($($binding:pat),+) => $body:expr) => {
        match $value {
            $enum::Single($($binding),+) => $body,
            $enum::Table($($binding),+) => $body,
        }
    };
}

impl FastCounter for EitherCounter<'_> {
    type Word<'a>
        = EitherWord<'a>
    where
        Self: 'a;

    type Swap<'a>
        = WordSwap<'a>
    where
        Self: 'a;

    #[inline(always)]
    fn get_role(&self) -> Role {
        dispatch!(self, Self(counter) => counter.get_role())
    }

    #[inline(always)]
    fn get_clock(&self) -> &Clock {
        dispatch!(self, Self(counter) => counter.get_clock())
    }

    #[inline(always)]
    fn get_time_offset(&self) -> u64 {
        0
    }

    #[inline(always)]
    fn get_reset_number(&self) -> u64 {
        dispatch!(self, Self(counter) => counter.get_reset_number())
    }

    #[inline(always)]
    fn read_word<'a>(&'a self, key: KeyHash, pin: &'a Pin) -> Option<EitherWord<'a>> {
        // The time is read from the first claim's clock, which must be every claim's.
        if self.get_clock().get_manual_time().is_some() {
            return None;
        }
        Some(match *self {
            Self::Single(counter) => EitherWord::Single(counter, counter.read_word(key, pin)?),
            Self::Table(counter) => EitherWord::Table(counter, counter.read_word(key, pin)?),
        })
    }

    #[inline(always)]
    fn view_stored<'a>(&'a self, word: EitherWord<'a>) -> Option<View<'a>> {
        dispatch!(word, EitherWord(counter, word) => counter.view_stored(word))
    }

    #[inline(always)]
    fn view_derived<'a>(&'a self, word: EitherWord<'a>, now: u64) -> Option<View<'a>> {
        dispatch!(word, EitherWord(counter, word) => counter.view_derived(word, now))
    }

    #[inline(always)]
    fn get_ring<'a>(word: EitherWord<'a>) -> &'a [AtomicU64]
    where
        Self: 'a,
    {
        match word {
            EitherWord::Single(_, word) => OwnedCounter::<Single>::get_ring(word),
            EitherWord::Table(_, word) => OwnedCounter::<Table>::get_ring(word),
        }
    }

    fn view_for_settlement<'a>(
        &'a self,
        word: EitherWord<'a>,
        now: u64,
        reset_number: u64,
    ) -> Option<View<'a>> {
        dispatch!(word, EitherWord(counter, word) => counter.view_for_settlement(word, now, reset_number))
    }

    #[inline(always)]
    fn is_maintenance_due(&self, word: EitherWord<'_>, now: u64) -> bool {
        dispatch!(word, EitherWord(counter, word) => counter.is_maintenance_due(word, now))
    }

    #[inline(always)]
    fn is_absent(&self, word: EitherWord<'_>) -> bool {
        dispatch!(word, EitherWord(counter, word) => counter.is_absent(word))
    }

    #[inline(always)]
    fn prepare_swap<'a>(&'a self, word: EitherWord<'a>, next_value: u64) -> Option<WordSwap<'a>> {
        dispatch!(word, EitherWord(counter, word) => counter.prepare_swap(word, next_value))
    }

    #[inline(always)]
    fn commit_swap(swap: WordSwap<'_>) -> bool {
        OwnedCounter::<Table>::commit_swap(swap)
    }

    #[inline(always)]
    fn can_insert(&self, word: EitherWord<'_>) -> bool {
        dispatch!(word, EitherWord(counter, word) => counter.can_insert(word))
    }

    #[inline(always)]
    fn store_value<'a>(
        &'a self,
        key: KeyHash,
        word: EitherWord<'a>,
        next_value: u64,
        now: u64,
        pin: &Pin,
    ) -> Result<(), CounterError> {
        dispatch!(word, EitherWord(counter, word) => counter.store_value(key, word, next_value, now, pin))
    }

    #[inline(always)]
    fn is_current(&self, word: EitherWord<'_>) -> bool {
        dispatch!(word, EitherWord(counter, word) => counter.is_current(word))
    }
}

/// Returns the admission of all `claims`, or `None` with nothing consumed.
#[inline(always)]
pub(super) fn try_claims<const N: usize>(claims: [Claim<'_>; N]) -> Option<Decision> {
    let has_single_counter = |claim: Claim<'_>| claim.get_single_counter().is_some();
    if !claims.into_iter().all(has_single_counter) {
        return None;
    }
    let counters = claims.map(|claim| {
        claim
            .get_single_counter()
            .expect("every claim's limit has a single counter")
    });
    let parts = counters
        .iter()
        .zip(&claims)
        .map(|((counter, key), claim)| Part {
            counter,
            key: *key,
            cost: claim.cost,
        });
    let request = FastRequest {
        accepts_denial: false,
        ..FastRequest::CHECK
    };
    let mut admission = Admission::new(Decision::UNLIMITED, 0);
    let result = try_parts(parts, request, Leaf(&try_pin()?), &mut admission);
    if let Err(Miss::Interrupted(charges)) = result {
        roll_back(&{ claims }, charges);
    }
    result.ok().map(|()| admission.decision.with_rule_index(0))
}

#[cold]
#[inline(never)]
fn roll_back(claims: &[Claim<'_>], charges: PartialCharges) {
    let rollback = Rollback::new(
        PartialCharges {
            charged: 1,
            ..charges
        },
        0,
    );
    for (_, claim) in claims
        .iter()
        .enumerate()
        .filter(|&(index, _)| charges.charged & 1 << index != 0)
    {
        match claim.target {
            Target::Single(limit, key) => limit.roll_back(key, claim.cost, rollback),
            Target::Table(limit, key) => limit.roll_back(key, claim.cost, rollback),
            Target::Handle(..) => {}
        }
    }
}

impl<'a> Claim<'a> {
    #[inline(always)]
    fn get_single_counter(self) -> Option<(EitherCounter<'a>, KeyHash)> {
        match self.target {
            Target::Single(limit, key) if let CounterList::One(counter) = &limit.counters => {
                Some((EitherCounter::Single(counter), key))
            }
            Target::Table(limit, key) if let CounterList::One(counter) = &limit.counters => {
                Some((EitherCounter::Table(counter), key))
            }
            _ => None,
        }
    }
}
