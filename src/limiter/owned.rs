//! The counters of a limiter that owns them, and its operations.

use std::time::Duration;

use super::permit::{Permit, TablePermit};
use super::query::Holdings;
use super::reservation::{
    Backing, LocalReservation, Owner, ReservationOwner, Route, allocate_owner_id,
};
use crate::algorithm::Conversion;
use crate::clock::{Clock, to_nanos};
use crate::decision::PackedDecision;
use crate::engine::fast::{
    FastRequest, LaterManualTime, Leaf, Miss, Part, try_single_rate, try_view,
};
use crate::engine::{self, Admission, CounterList, FastCall, general};
use crate::key::KeyHash;
use crate::memory::{pin, try_pin};
use crate::store::table::{OwnRule, Table, TableCounter, WordMap, release_permit};
use crate::store::{Counter, FastCounter, Lease, Role};
use crate::{
    Decision, Headers, LimitPermit, Operation, Reservation, Rollback, Rule, RuleError, RuleUsage,
    ScopedQuery, Source,
};

pub(super) type OwnedCounter<M> = TableCounter<OwnRule<M>>;

pub(super) struct OwnedLimit<M> {
    pub(super) counters: CounterList<OwnedCounter<M>>,
    id: u64,
}

impl<M: WordMap> OwnedLimit<M> {
    /// Creates a counter for each of `rules`, which must not be empty. `create_map` creates a
    /// counter's storage.
    pub(super) fn new(rules: &[Rule], create_map: impl Fn(Rule) -> M) -> Self {
        debug_assert!(!rules.is_empty(), "rules is empty, expected at least 1");
        let create_counter = |&rule: &Rule| OwnedCounter::new(create_map(rule), rule);
        let counters = match rules {
            [rule] => CounterList::One(create_counter(rule)),
            _ => rules.iter().map(create_counter).collect(),
        };
        Self {
            counters,
            id: allocate_owner_id(),
        }
    }

    #[inline(always)]
    fn get_clock(&self) -> &Clock {
        self.counters[0].get_clock()
    }

    /// Tries `operation` on the fast path, with no system call, and writes the result to `out`.
    #[inline(always)]
    fn try_fast_path(
        &self,
        key: KeyHash,
        operation: Operation,
        out: &mut Admission,
    ) -> Result<(), Miss> {
        self.try_fast_call(key, FastCall::new(operation).ok_or(Miss::General)?, out)
    }

    #[inline(always)]
    fn try_fast_call(&self, key: KeyHash, call: FastCall, out: &mut Admission) -> Result<(), Miss> {
        if !M::HAS_INITIAL_WORD {
            return self.try_fast_call_pinned(key, call, out);
        }
        *out = Admission::new(Decision::UNLIMITED, call.cost);
        if let Some(counter) = self.counters.get_single_rate()
            && let Some(word) = counter.0.map.read_initial_word()
            && let Some(view) = counter.view_stored(word)
        {
            let now = counter.get_clock().try_now().ok_or(Miss::NoContext)?;
            let part = Part {
                counter,
                key,
                cost: call.cost,
            };
            match try_view(part, word, view, now, call.request, out) {
                Err(Miss::Unevaluated) => {}
                result => return result,
            }
        }
        // The hint and the copy keep the values of the path above in registers.
        std::hint::cold_path();
        let mut copy = Admission::new(Decision::UNLIMITED, call.cost);
        self.try_fast_call_outlined(key, call.request, &mut copy)?;
        out.copy_requested(&copy, call.request);
        Ok(())
    }

    #[inline(always)]
    fn try_fast_call_pinned(
        &self,
        key: KeyHash,
        call: FastCall,
        out: &mut Admission,
    ) -> Result<(), Miss> {
        call.attempt(
            &self.counters,
            key,
            Leaf(&try_pin().ok_or(Miss::NoContext)?),
            out,
        )
    }

    /// [`try_fast_call_pinned`](Self::try_fast_call_pinned) for the cost that is in `out`, not
    /// inlined.
    #[inline(never)]
    fn try_fast_call_outlined(
        &self,
        key: KeyHash,
        request: FastRequest,
        out: &mut Admission,
    ) -> Result<(), Miss> {
        self.try_fast_call_pinned(
            key,
            FastCall {
                request,
                cost: out.undo.cost,
            },
            out,
        )
    }

    /// Returns the decision of an `operation` that has no other result.
    #[inline(always)]
    pub(super) fn decide(&self, key: KeyHash, operation: Operation) -> Decision {
        let mut admission = Admission::new(Decision::UNLIMITED, 0);
        match self.try_fast_path(key, operation, &mut admission) {
            Ok(()) => admission.decision,
            // The operation is built again, so that it need not be in memory for a check that
            // succeeds.
            Err(miss) if let Operation::Check(cost) = operation => {
                self.check_after_miss(key, cost, miss).unpack()
            }
            Err(miss) => self.decide_after_miss(key, operation, miss).unpack(),
        }
    }

    #[cold]
    #[inline(never)]
    fn check_after_miss(&self, key: KeyHash, cost: u64, miss: Miss) -> PackedDecision {
        self.decide_after_miss(key, Operation::Check(cost), miss)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn decide_after_miss(
        &self,
        key: KeyHash,
        operation: Operation,
        miss: Miss,
    ) -> PackedDecision {
        engine::run_after_miss(&self.counters, key, operation, miss)
            .decision
            .pack()
    }

    pub(super) fn take_up_to(&self, key: KeyHash, max_cost: u64) -> (u64, Decision) {
        let Admission { decision, undo, .. } =
            engine::run(&self.counters, key, Operation::TakeUpTo(max_cost));
        (undo.cost, decision)
    }

    #[inline(always)]
    fn to_reservation(
        &self,
        admission: &Admission,
        key: KeyHash,
        max_wait_nanos: u64,
    ) -> Reservation {
        Reservation::local(
            admission,
            self.id,
            key,
            Route::default(),
            max_wait_nanos,
            self.get_clock(),
        )
    }

    #[inline(always)]
    pub(super) fn reserve(&self, key: KeyHash, cost: u64, max_wait: Duration) -> Reservation {
        let admission = engine::run(&self.counters, key, Operation::Reserve { cost, max_wait });
        self.to_reservation(&admission, key, to_nanos(max_wait))
    }

    /// Runs `operation`, and sleeps until its decision is final. The sleep needs no waker, so
    /// nothing is allocated.
    #[inline(always)]
    fn run_blocking(&self, key: KeyHash, operation: Operation, max_wait: Duration) -> Admission {
        let mut admission = engine::run(&self.counters, key, operation);
        self.sleep_until_final(&mut admission, key, max_wait);
        admission
    }

    #[inline(always)]
    fn sleep_until_final(&self, admission: &mut Admission, key: KeyHash, max_wait: Duration) {
        if admission.decision.wait > 0 {
            admission.decision = self
                .sleep_until_scheduled(self.to_reservation(admission, key, to_nanos(max_wait)))
                .unpack();
        }
    }

    #[inline(never)]
    fn sleep_until_scheduled(&self, mut reservation: Reservation) -> PackedDecision {
        while let Some(sleep_duration) = reservation.poll_with(self) {
            std::thread::sleep(sleep_duration);
        }
        reservation.decision().pack()
    }

    #[inline(always)]
    pub(super) fn wait(&self, key: KeyHash, cost: u64, max_wait: Duration) -> Decision {
        self.run_blocking(key, Operation::Wait { cost, max_wait }, max_wait)
            .decision
    }

    pub(super) fn admit(&self, key: KeyHash, cost: u64) -> (Decision, Headers) {
        let Admission {
            decision, headers, ..
        } = self.run_blocking(key, Operation::Admit(cost), Duration::ZERO);
        (decision, headers)
    }

    #[inline(always)]
    pub(super) fn enter(&self, key: KeyHash, cost: u64) -> Result<LimitPermit<'_>, Decision> {
        let mut admission = Admission::new(Decision::UNLIMITED, cost);
        let call = FastCall {
            request: FastRequest::TAKE_PERMIT,
            cost,
        };
        if let Err(miss) = self.try_fast_call(key, call, &mut admission) {
            let (decision, permit) = self.enter_after_miss(key, cost, miss);
            admission.decision = decision.unpack();
            admission.permit = permit;
        }
        self.to_permit(&admission, key).into_result()
    }

    #[cold]
    #[inline(never)]
    fn enter_after_miss(
        &self,
        key: KeyHash,
        cost: u64,
        miss: Miss,
    ) -> (PackedDecision, Option<Lease>) {
        let mut admission =
            engine::run_after_miss(&self.counters, key, Operation::Enter(cost), miss);
        self.sleep_until_final(&mut admission, key, Duration::ZERO);
        (admission.decision.pack(), admission.permit)
    }

    #[inline(always)]
    fn to_permit(&self, admission: &Admission, key: KeyHash) -> LimitPermit<'_> {
        let permit = match admission
            .permit
            .and_then(|_| self.get_permit_map()?.as_table())
        {
            Some(table) => Permit::InTable(TablePermit { table, key }),
            None => Permit::from_owner(admission.permit, key, || Owner::Borrowed(self)),
        };
        LimitPermit::new(admission.decision, permit)
    }

    #[inline(always)]
    fn get_permit_map(&self) -> Option<&M> {
        self.counters
            .iter()
            .find(|counter| counter.get_role() == Role::InFlight)
            .map(|counter| &counter.0.map)
    }

    pub(super) fn start(&self, key: KeyHash, operation: Operation) -> ScopedQuery<'_> {
        if operation == Operation::Usage {
            return ScopedQuery::from_usage(self.get_usage(key), Source::Local);
        }
        let admission = engine::run(&self.counters, key, operation);
        let get_reservation = |max_wait_nanos| self.to_reservation(&admission, key, max_wait_nanos);
        ScopedQuery::from_admission(&admission, operation, key, get_reservation, || {
            Owner::Borrowed(self)
        })
    }

    pub(super) fn get_usage(&self, key: KeyHash) -> Vec<RuleUsage> {
        general::get_usage(&self.counters, key)
    }

    pub(super) fn get_headers(&self, decision: Decision) -> Headers {
        general::get_headers(&self.counters, decision)
    }

    pub(super) fn get_rules(&self) -> Vec<Rule> {
        self.counters.iter().map(Counter::get_rule).collect()
    }

    pub(super) fn get_first_rule(&self) -> Rule {
        self.counters[0].get_rule()
    }

    /// Replaces each counter's rule with the element of `rules` at the same index. If any
    /// replacement is invalid, no rule changes.
    pub(super) fn set_rules(
        &self,
        rules: &[Rule],
        conversion: Conversion,
    ) -> Result<(), RuleError> {
        Rule::check_rule_count(rules, self.counters.len())?;
        for (counter, rule) in self.counters.iter().zip(rules) {
            rule.check_replacement(counter.get_rule())?;
        }
        let iter_pairs = || self.counters.iter().zip(rules);
        let set_all =
            || iter_pairs().try_for_each(|(counter, &rule)| counter.set_rule(rule, conversion));
        let changes_period = iter_pairs().any(|(counter, rule)| {
            counter.get_rule().get_counter_kind() != rule.get_counter_kind()
        });
        let result = match self.counters[0].0.map.as_table() {
            Some(table) if changes_period => table.void_admissions_during(set_all),
            _ => set_all(),
        };
        result.map_err(|_| RuleError::out_of_memory())
    }
}

/// The fast path alone, for the C interface.
impl<M: WordMap> OwnedLimit<M> {
    #[inline(always)]
    fn try_admission(
        &self,
        key: KeyHash,
        operation: Operation,
    ) -> Result<Admission, Option<Rollback>> {
        let mut admission = Admission::new(Decision::UNLIMITED, 0);
        match self.try_fast_path(key, operation, &mut admission) {
            Ok(()) => Ok(admission),
            Err(Miss::Interrupted(charges)) => Err(Some(Rollback::new(charges, 0))),
            Err(_) => Err(None),
        }
    }

    #[inline(always)]
    pub(super) fn try_operation(
        &self,
        key: KeyHash,
        operation: Operation,
    ) -> Result<(Decision, Headers), Option<Rollback>> {
        let Admission {
            decision, headers, ..
        } = self.try_admission(key, operation)?;
        Ok((decision, headers))
    }

    #[inline(always)]
    pub(super) fn try_allow_at(&self, key: KeyHash, cost: u64, time: u64) -> Option<bool> {
        let counter = self.counters.get_single_rate()?;
        let part = Part { counter, key, cost };
        let pin = try_pin()?;
        let try_request = |request| {
            let mut admission = Admission::new(Decision::UNLIMITED, cost);
            try_single_rate(part, request, LaterManualTime(&pin, time), &mut admission).ok()?;
            Some(admission.decision.is_allowed())
        };
        if !try_request(FastRequest::PEEK)? {
            return Some(false);
        }
        // The clock moves first, so that a thread that reads the new word evaluates it at no
        // earlier time.
        counter.get_clock().move_manual_time(time);
        try_request(FastRequest {
            accepts_delay: false,
            ..FastRequest::CHECK
        })
    }

    #[inline(always)]
    pub(super) fn try_reserve(
        &self,
        key: KeyHash,
        cost: u64,
    ) -> Result<Reservation, Option<Rollback>> {
        let Admission { decision, undo, .. } = self.try_admission(
            key,
            Operation::Reserve {
                cost,
                max_wait: Duration::ZERO,
            },
        )?;
        let backing = Backing::Local(LocalReservation::new(self.id, key, Route::default(), undo));
        Ok(Reservation { decision, backing })
    }

    #[inline(always)]
    pub(super) fn try_enter(
        &self,
        key: KeyHash,
        cost: u64,
    ) -> Result<(LimitPermit<'_>, Headers), Option<Rollback>> {
        let admission = self.try_admission(key, Operation::Enter(cost))?;
        Ok((self.to_permit(&admission, key), admission.headers))
    }

    #[inline(always)]
    pub(super) fn try_settle(&self, reservation: &mut Reservation, actual: u64) -> bool {
        let Backing::Local(local) = &mut reservation.backing else {
            return !reservation.owns_memory();
        };
        match (local.get_unused(self.id, actual), try_pin()) {
            (Some(0), _) => true,
            (Some(amount), Some(pin)) => engine::try_settle(
                &self.counters,
                local.key,
                &mut local.undo,
                amount,
                Leaf(&pin),
            ),
            _ => false,
        }
    }

    pub(super) fn roll_back(&self, key: KeyHash, cost: u64, rollback: Rollback) {
        self.settle_local(&mut rollback.to_reservation(self.id, key, cost), 0);
    }
}

impl<M: WordMap> ReservationOwner for OwnedLimit<M> {
    fn settle_local(&self, reservation: &mut LocalReservation, actual: u64) {
        let counters = &self.counters;
        let key = reservation.key;
        if let Some(amount @ 1..) = reservation.get_unused(self.id, actual) {
            engine::return_unused(counters, key, &mut reservation.undo, amount, &pin());
        } else if let Some(overrun) = reservation.get_overrun(self.id, actual) {
            general::charge_overrun(counters, key, overrun, &reservation.undo);
        }
    }

    fn poll_local(
        &self,
        reservation: &mut LocalReservation,
        decision: &mut Decision,
    ) -> Option<Duration> {
        if reservation.owner_id != self.id {
            *decision = Decision::denied(0, None);
            reservation.abandon();
        }
        reservation.poll(decision, self.get_clock(), |key, cost, mode| {
            general::consume(&self.counters, key, cost, mode)
        })
    }

    fn release_permit(&self, key: KeyHash, _: Lease) {
        if let Some(map) = self.get_permit_map() {
            release_permit(map, key);
        }
    }
}

/// The operations that [`check_all`](crate::check_all) needs from a limiter that owns its counters.
pub(super) trait OwnedClaimTarget: Sync {
    /// See [`engine::find_claim_denial`].
    fn find_claim_denial(&self, key: KeyHash, cost: u64) -> Option<Decision>;

    /// Consumes `cost`, and returns the holdings that cancel the claim.
    fn commit_claim(&self, key: KeyHash, cost: u64) -> Holdings<'_>;
}

impl<M: WordMap> OwnedClaimTarget for OwnedLimit<M> {
    fn find_claim_denial(&self, key: KeyHash, cost: u64) -> Option<Decision> {
        engine::find_claim_denial(&self.counters, key, cost)
    }

    fn commit_claim(&self, key: KeyHash, cost: u64) -> Holdings<'_> {
        let reservation = self.to_reservation(
            &engine::consume_claim(&self.counters, key, cost, false),
            key,
            0,
        );
        Holdings {
            owner: Some(Owner::Borrowed(self)),
            ..Holdings::new(reservation)
        }
    }
}

impl OwnedLimit<Table> {
    fn iter_tables(&self) -> impl Iterator<Item = &Table> {
        self.counters.iter().map(|counter| &counter.0.map)
    }

    pub(super) fn set_max_keys(&self, max_keys: usize) {
        for table in self.iter_tables() {
            table.set_max_keys(max_keys);
        }
    }

    pub(super) fn reset_all(&self) {
        // An admission gets its reset number from the first counter.
        self.counters[0].0.map.void_admissions_during(|| {
            for counter in self.counters.iter() {
                if counter.get_role() != Role::InFlight {
                    counter.reset_all();
                }
            }
        });
    }

    pub(super) fn get_key_count(&self) -> usize {
        self.iter_tables().map(Table::len).max().unwrap_or(0)
    }

    pub(super) fn get_heap_bytes(&self) -> usize {
        let boxed_bytes = if let CounterList::Several(counters) = &self.counters {
            size_of_val(&**counters)
        } else {
            0
        };
        boxed_bytes + self.iter_tables().map(Table::get_heap_bytes).sum::<usize>()
    }
}
