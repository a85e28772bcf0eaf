//! Consumes every claim of a list, or none, whatever their backends.
//!
//! Local claims are evaluated first, so that an ordinary denial sends nothing. Then the remote ones
//! are sent, together. Only then is anything consumed locally, so nothing local is held through a
//! round trip. Whatever was consumed before a denial is cancelled.

use std::cmp;
use std::ops::ControlFlow;
use std::task::Waker;

use super::group::ClaimGroup;
use super::target::Claim;
use crate::limiter::handle::PreparedClaim;
use crate::limiter::permit::Permit;
use crate::limiter::query::{Batches, Holdings, PendingCall, Progress};
use crate::limiter::reservation::RemoteReservation;
use crate::{Decision, Headers, Operation, Query, Reservation, ScopedQuery};

const MAX_CLAIMS: usize = 64;

/// The stage of a transaction, which determines what its pending queries are for.
#[derive(Clone, Copy)]
enum Stage {
    New,
    RemoteClaims,
    RemotePermits,
    /// The decision is made, and the queries are those of limits whose rules are bypassed, as in
    /// shadow mode.
    BypassedClaims,
    /// No query is pending. An entering request is waiting for its delay to end.
    Delay,
}

pub(super) struct Transaction<'a> {
    claims: &'a [Claim<'a>],
    /// Whether the transaction acquires permits, waits for any delay and returns headers.
    is_entering: bool,
    stage: Stage,
    /// `local_claims` and `bypassed_claims` are bit sets, indexed by claim.
    local_claims: u64,
    bypassed_claims: u64,
    /// The current stage's queries, each with its claim's index. Those still here are cancelled on
    /// drop.
    queries: Vec<(usize, Query)>,
    /// The most restrictive combination of the decisions so far.
    decision: Decision,
    /// The decision of the first claim that only shadow mode has admitted.
    shadow_decision: Option<Decision>,
    /// The reservations and permits of an entering request. Those still here are cancelled on drop.
    group: ClaimGroup,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(claims: &'a [Claim<'a>], is_entering: bool) -> Self {
        Self {
            claims,
            is_entering,
            stage: Stage::New,
            local_claims: 0,
            bypassed_claims: 0,
            queries: Vec::new(),
            decision: Decision::UNLIMITED,
            shadow_decision: None,
            group: ClaimGroup::default(),
        }
    }

    /// Returns the cost of the claim with that `index`, and of the earlier ones on the same key.
    fn get_total_cost(&self, index: usize) -> u64 {
        let same_target = self.claims[..=index]
            .iter()
            .filter(|other| other.has_target_of(&self.claims[index]));
        same_target.fold(0, |cost: u64, claim| cost.saturating_add(claim.cost))
    }

    fn add_decision(&mut self, index: usize, decision: Decision) {
        let decision = if decision.is_unknown_limit() {
            decision
        } else {
            decision.with_claim_index(index)
        };
        let source = cmp::max_by_key(decision.source(), self.decision.source(), |&source| {
            source as u16
        });
        self.decision = self
            .decision
            .combine_other_limit(decision)
            .with_source(source);
    }

    /// Evaluates the local claims, and unless one is denied, sends the remote ones.
    fn prepare_claims(&mut self) {
        if self.claims.len() > MAX_CLAIMS {
            self.decision = Decision::denied(0, None).with_index(MAX_CLAIMS);
            return;
        }
        for (index, claim) in self.claims.iter().enumerate() {
            let prepared = claim
                .as_handle()
                .map(|(handle, key)| handle.prepare_claim(key, self.get_total_cost(index)));
            match prepared.unwrap_or(PreparedClaim::Local) {
                PreparedClaim::Local => self.local_claims |= 1 << index,
                // Of the claims on one remote key, the last requests their total cost.
                PreparedClaim::Remote(_)
                    if self.claims[index + 1..]
                        .iter()
                        .any(|later| later.has_target_of(claim)) => {}
                PreparedClaim::Remote(query) => {
                    if let Some(decision) = query.decision() {
                        self.add_decision(index, decision);
                    }
                    self.queries.push((index, query));
                }
                PreparedClaim::Bypassed(decision) => {
                    self.bypassed_claims |= 1 << index;
                    self.add_decision(index, decision);
                }
            }
        }
        self.add_local_denials();
        if !self.decision.is_allowed() {
            return self.cancel();
        }
        let mut batches = Batches::default();
        for (_, query) in &mut self.queries {
            query.add_to_batch(&mut batches);
        }
        batches.send(true);
    }

    /// Evaluates each local claim, and adds its decision if that is a denial. It consumes nothing.
    fn add_local_denials(&mut self) {
        for (index, claim) in self.claims.iter().enumerate() {
            if self.local_claims & 1 << index == 0 {
                continue;
            }
            let cost = self.get_total_cost(index);
            let denial = match (claim.as_owned(), claim.as_handle()) {
                (Some((limit, key)), _) => limit.find_claim_denial(key, cost),
                (_, Some((handle, key))) => handle.find_claim_denial(key, cost),
                (None, None) => None,
            };
            if let Some(denial) = denial {
                self.add_decision(index, denial);
            }
        }
    }

    /// Consumes the local claims from `index` on, or none of them. Each recursive call keeps one
    /// claim's holdings on the stack, so nothing is allocated.
    fn commit_local_claims(&mut self, index: usize) {
        let Some(claim) = self.claims.get(index) else {
            return;
        };
        if self.local_claims & 1 << index == 0 {
            return self.commit_local_claims(index + 1);
        }
        let commit_rest = |this: &mut Self, holdings: &mut Holdings<'_>| {
            this.add_decision(index, holdings.reservation.decision);
            if this.decision.is_allowed() {
                this.commit_local_claims(index + 1);
            }
            if !this.decision.is_allowed() {
                holdings.cancel();
            }
        };
        if let Some((limit, key)) = claim.as_owned() {
            return commit_rest(self, &mut limit.commit_claim(key, claim.cost));
        }
        let committed = claim
            .as_handle()
            .and_then(|(handle, key)| handle.commit_claim(key, claim.cost, self.is_entering));
        let mut holdings =
            committed.unwrap_or_else(|| Holdings::new(Reservation::empty(Decision::UNLIMITED)));
        commit_rest(self, &mut holdings);
        if self.is_entering {
            self.group.push(index, holdings);
        }
    }

    /// Once the remote claims have their decisions: consumes the local ones, and requests the
    /// remote permits.
    fn commit_claims(&mut self) {
        for position in 0..self.queries.len() {
            let (index, query) = &self.queries[position];
            self.add_decision(*index, query.decision().unwrap_or(Decision::FULL));
        }
        if self.decision.is_allowed() {
            self.commit_local_claims(0);
        }
        let needs_permits = self.is_entering && self.decision.is_allowed();
        let start_permit = |&(index, _): &(usize, Query)| {
            let (handle, key) = self.claims[index].as_handle()?;
            Some((index, handle.start_remote_permit(key)?))
        };
        let permit_queries = self
            .queries
            .iter()
            .filter(|_| needs_permits)
            .filter_map(start_permit)
            .collect();
        self.keep_or_cancel();
        self.queries = permit_queries;
    }

    /// Once the remote permits have their decisions: lets each limit count the final one, if that
    /// is an admission or its own denial. A limit whose rules are bypassed starts its own call now.
    fn count_decision(&mut self) {
        for position in 0..self.queries.len() {
            let (index, query) = &self.queries[position];
            if let Some(denial) = query.decision().filter(|decision| !decision.is_allowed()) {
                self.add_decision(*index, denial);
            }
        }
        self.keep_or_cancel();
        for (index, claim) in self.claims.iter().take(MAX_CLAIMS).enumerate() {
            let should_count =
                self.decision.is_allowed() || self.decision.refused_by() == Some(index);
            let Some((handle, key)) = claim.as_handle().filter(|_| should_count) else {
                continue;
            };
            if self.bypassed_claims & 1 << index == 0 {
                handle.count_claim(key, self.decision);
            } else {
                let operation = if self.is_entering {
                    Operation::Enter(claim.cost)
                } else {
                    Operation::Check(claim.cost)
                };
                self.queries
                    .push((index, handle.start_operation(key, operation)));
            }
        }
    }

    fn record_shadow_decision(&mut self) {
        let shadow_decision = self.queries.iter().find_map(|(index, query)| {
            let decision = query.decision().filter(Decision::would_refuse)?;
            Some(decision.with_claim_index(*index))
        });
        self.shadow_decision = self.shadow_decision.or(shadow_decision);
    }

    /// Returns `decision`, which if it is an admission, says what shadow mode would have denied.
    fn add_shadow_cause(&self, decision: Decision) -> Decision {
        match self.shadow_decision {
            Some(shadow) if decision.is_allowed() => decision.with_shadow_cause(shadow),
            _ => decision,
        }
    }

    /// Keeps the holdings of the ready queries if the request is admitted so far, and otherwise
    /// cancels everything.
    fn keep_or_cancel(&mut self) {
        if !self.decision.is_allowed() {
            return self.cancel();
        }
        for (index, mut query) in self.queries.drain(..) {
            if let Some(holdings) = query.take_holdings().filter(|_| self.is_entering) {
                self.group.push(index, holdings);
            }
        }
    }

    fn cancel(&mut self) {
        for (_, mut query) in self.queries.drain(..) {
            query.cancel_admission();
        }
        self.group.cancel();
    }

    /// Gives each admitted claim its own header values, unless every limit has plain headers.
    fn set_claim_headers(&mut self) {
        let mut handles = self.claims.iter().filter_map(Claim::as_handle);
        if handles.all(|(handle, _)| handle.has_plain_headers()) {
            return;
        }
        for claim in &mut self.group.0 {
            if self.bypassed_claims & 1 << claim.index == 0
                && let Some((handle, key)) = self.claims[claim.index].as_handle()
            {
                claim.headers = handle.get_headers(key, claim.holdings.reservation.decision);
            }
        }
    }

    /// Returns the ready query. For a request that enters, that is once its delay has passed.
    fn finish(&mut self) -> Progress<'a> {
        if !self.is_entering {
            return Progress::Break(ScopedQuery::ready(self.add_shadow_cause(self.decision)));
        }
        if let Some(sleep_duration) = self.group.poll() {
            self.stage = Stage::Delay;
            return Progress::Continue(sleep_duration);
        }
        let decision = Decision {
            wait: if self.decision.is_allowed() {
                0
            } else {
                self.decision.wait
            },
            ..self.decision
        };
        let headers = match self
            .claims
            .get(decision.rule_index())
            .and_then(Claim::as_handle)
        {
            Some((handle, key)) if !decision.is_unknown_limit() => {
                handle.get_headers(key, decision.without_claim_index())
            }
            _ => Headers::default(),
        };
        if !decision.is_allowed() {
            return Progress::Break(ScopedQuery::with_headers(decision, headers));
        }
        self.set_claim_headers();
        let mut group = std::mem::take(&mut self.group);
        let permits: Vec<_> = group
            .0
            .iter_mut()
            .map(|claim| std::mem::take(&mut claim.holdings.permit))
            .collect();
        let holdings = Holdings {
            permit: Permit::Remote(Box::new(permits)),
            ..Holdings::new(Reservation::remote(self.add_shadow_cause(decision), group))
        };
        Progress::Break(ScopedQuery::from_holdings(holdings, headers))
    }
}

impl<'a> PendingCall<'a> for Transaction<'a> {
    fn step(&mut self, waker: &Waker, may_block: bool) -> Progress<'a> {
        loop {
            for (_, query) in &mut self.queries {
                if let ControlFlow::Continue(sleep_duration) = query.step(waker, may_block) {
                    return Progress::Continue(sleep_duration);
                }
            }
            match self.stage {
                Stage::New => {
                    self.prepare_claims();
                    self.stage = Stage::RemoteClaims;
                }
                Stage::RemoteClaims => {
                    self.commit_claims();
                    self.stage = Stage::RemotePermits;
                }
                Stage::RemotePermits => {
                    self.count_decision();
                    self.stage = Stage::BypassedClaims;
                }
                Stage::BypassedClaims => {
                    self.record_shadow_decision();
                    self.keep_or_cancel();
                    return self.finish();
                }
                Stage::Delay => {
                    let is_blocked = |claim: &Claim<'_>| {
                        claim
                            .as_handle()
                            .is_some_and(|(handle, key)| handle.is_blocked(key))
                    };
                    if let Some(index) = self.claims.iter().position(is_blocked) {
                        self.decision = Decision::BLOCKED.with_claim_index(index);
                    }
                    self.stage = Stage::BypassedClaims;
                }
            }
        }
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        self.cancel();
    }
}
