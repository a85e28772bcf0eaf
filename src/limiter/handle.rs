//! The operations common to named and shared limits, which are handles to counters that they do not
//! own.

use super::query::{Batches, Holdings};
use crate::{AsKey, Decision, Headers, Key, Operation, Query};

/// The maximum number of a batch's checks that are pending at once. It is far below the capacity of
/// one server's queue.
const MAX_PENDING_CHECKS: usize = 2048;

/// How a handle takes part in [`check_all`](crate::check_all) for one key.
#[expect(
    clippy::large_enum_variant,
    reason = "the value is matched immediately, and never stored"
)]
pub(crate) enum PreparedClaim {
    /// The key's counters are on this machine.
    Local,
    /// A check that has not been sent yet, and ends with a reservation.
    Remote(Query),
    /// The limit's rules are bypassed, as in shadow mode, and this is the claim's decision.
    Bypassed(Decision),
}

/// A limit that [`check_all`](crate::check_all) and batches can use without knowing its backend.
pub(crate) trait LimitHandle: Sync {
    fn start_operation(&self, key: Key<'_>, operation: Operation) -> Query;

    fn prepare_claim(&self, key: Key<'_>, cost: u64) -> PreparedClaim;

    /// For a local claim: see [`find_claim_denial`](crate::engine::find_claim_denial).
    fn find_claim_denial(&self, _key: Key<'_>, _cost: u64) -> Option<Decision> {
        None
    }

    /// For a local claim: consumes `cost`, and with `takes_permit`, a permit. Returns the holdings
    /// that cancel the claim.
    fn commit_claim(
        &self,
        _key: Key<'_>,
        _cost: u64,
        _takes_permit: bool,
    ) -> Option<Holdings<'static>> {
        None
    }

    /// After a remote claim: returns a query that takes a permit and consumes nothing, if the key
    /// has an in-flight rule.
    fn start_remote_permit(&self, _key: Key<'_>) -> Option<Query> {
        None
    }

    /// Counts the final `decision` of a claim that was not bypassed.
    fn count_claim(&self, _key: Key<'_>, _decision: Decision) {}

    /// Returns false if the headers of this limit may differ from those of the request's tightest.
    fn has_plain_headers(&self) -> bool {
        true
    }

    fn is_blocked(&self, _key: Key<'_>) -> bool {
        false
    }

    fn get_headers(&self, _key: Key<'_>, _decision: Decision) -> Headers {
        Headers::default()
    }
}

/// Checks `requests` on `handle`, sending the remote ones together, and appends the results to
/// `decisions` in request order.
pub(crate) fn check_batch<K: AsKey>(
    handle: &impl LimitHandle,
    requests: impl Iterator<Item = (K, u64)>,
    decisions: &mut impl Extend<Decision>,
) {
    let mut requests = requests.peekable();
    let mut pending_queries = Vec::new();
    while requests.peek().is_some() {
        let mut batches = Batches::default();
        for (key, cost) in requests.by_ref().take(MAX_PENDING_CHECKS) {
            let mut query = handle.start_operation(key.as_key(), Operation::Check(cost));
            if let Some(decision) = query.decision()
                && pending_queries.is_empty()
            {
                decisions.extend([decision]);
            } else {
                query.add_to_batch(&mut batches);
                pending_queries.push(query);
            }
        }
        batches.send(false);
        decisions.extend(pending_queries.drain(..).map(|mut query| query.finish()));
    }
}

/// Implements the public operations of the handle type `$limit`, which must have the methods
/// `start`, `check_key`, `enter_key`, `reserve_key` and `get_reservation_owner`.
#[allow(unused_macros)]
macro_rules! operations {
    ($limit:ty) => {
        impl $limit {
            /// Consumes one token of `key` under every rule, or denies the call and consumes
            /// nothing.
            #[inline(always)]
            pub fn check(&self, key: impl AsKey) -> Decision {
                self.check_n(key, 1)
            }

            /// Consumes `cost` tokens of `key` under every rule, or denies the call and consumes
            /// nothing.
            #[inline(always)]
            pub fn check_n(&self, key: impl AsKey, cost: u64) -> Decision {
                self.check_key(&key, cost)
            }

            /// Returns the decision that [`check`](Self::check) would make, without consuming
            /// tokens.
            pub fn peek(&self, key: impl AsKey) -> Decision {
                self.peek_n(key, 1)
            }

            /// Returns the decision that [`check_n`](Self::check_n) would make, without consuming
            /// tokens.
            pub fn peek_n(&self, key: impl AsKey, cost: u64) -> Decision {
                self.start(key, Operation::Peek(cost)).finish()
            }

            /// Reserves `cost` tokens of `key` and sleeps until their scheduled time. If the wait
            /// would exceed `max_wait`, denies the call immediately and consumes nothing.
            pub fn wait(
                &self,
                key: impl AsKey,
                cost: u64,
                max_wait: std::time::Duration,
            ) -> Decision {
                self.start(key, Operation::Wait { cost, max_wait }).finish()
            }

            /// Reserves `cost` tokens of `key` at the earliest available time, if that is within
            /// `max_wait`. See [`Limiter::reserve`](crate::Limiter::reserve).
            #[inline(always)]
            pub fn reserve(
                &self,
                key: impl AsKey,
                cost: u64,
                max_wait: std::time::Duration,
            ) -> crate::Reservation {
                self.reserve_key(&key, cost, max_wait)
            }

            /// Settles `reservation` at its `actual` cost, without waiting for Redis. See
            /// [`Limiter::settle`](crate::Limiter::settle).
            #[inline(always)]
            pub fn settle(&self, reservation: crate::Reservation, actual: u64) {
                reservation.settle_in(self.get_reservation_owner(), actual);
            }

            /// [Settles](Self::settle) `reservation`, and returns a query for the
            /// [usage](crate::Query::usage) of its key afterwards. The list is empty for a call that
            /// was denied, or that no rule evaluated.
            pub fn start_settlement(&self, reservation: crate::Reservation, actual: u64) -> Query {
                reservation.settle_and_start_usage(self.get_reservation_owner(), actual)
            }

            /// Runs [`start_settlement`](Self::start_settlement), and returns its result as
            /// [`usage`](Self::usage) does. The settlement applies even if the usage is not known.
            pub fn settle_with_usage(
                &self,
                reservation: crate::Reservation,
                actual: u64,
            ) -> Result<Vec<crate::RuleUsage>, Decision> {
                self.start_settlement(reservation, actual).into_usage()
            }

            /// Returns what `key` has in use under each rule of its plan, in the order of the rules.
            /// With Redis, that takes one round trip. If Redis does not reply, the error is a denial
            /// with [`Reason::Unavailable`](crate::Reason::Unavailable).
            pub fn usage(&self, key: impl AsKey) -> Result<Vec<crate::RuleUsage>, Decision> {
                self.start(key, Operation::Usage).into_usage()
            }

            /// Cancels `reservation` and refunds its tokens, without waiting for Redis. See
            /// [`Limiter::cancel`](crate::Limiter::cancel).
            pub fn cancel(&self, reservation: crate::Reservation) {
                self.settle(reservation, 0);
            }

            /// Returns how long to sleep before polling again, or `None` once the decision of
            /// `reservation` is final. See [`Limiter::poll`](crate::Limiter::poll).
            pub fn poll(
                &self,
                reservation: &mut crate::Reservation,
            ) -> Option<std::time::Duration> {
                reservation.poll_in(self.get_reservation_owner())
            }

            /// Consumes the available tokens of `key`, up to `max_cost`, and returns their number
            /// with the decision. See [`Limiter::take_up_to`](crate::Limiter::take_up_to).
            pub fn take_up_to(&self, key: impl AsKey, max_cost: u64) -> (u64, Decision) {
                let mut query = self.start(key, Operation::TakeUpTo(max_cost));
                let decision = query.finish();
                (query.granted(), decision)
            }

            /// Consumes `amount` tokens of `key` even if they are not available. See
            /// [`Limiter::charge`](crate::Limiter::charge).
            pub fn charge(&self, key: impl AsKey, amount: u64) -> Decision {
                self.start(key, Operation::Charge(amount)).finish()
            }

            /// Returns a claim for `cost` tokens of `key`, to pass to
            /// [`check_all`](crate::check_all).
            pub fn claim<'a>(
                &'a self,
                key: &'a (impl AsKey + ?Sized),
                cost: u64,
            ) -> crate::Claim<'a> {
                crate::Claim::from_handle(self, key.as_key(), cost)
            }

            /// Checks each of `keys` in order, including duplicates, and appends the results to
            /// `decisions`. With Redis, the batch takes one round trip for each primary.
            pub fn check_batch(
                &self,
                keys: impl IntoIterator<Item: AsKey>,
                decisions: &mut impl Extend<Decision>,
            ) {
                self.check_batch_n(keys.into_iter().map(|key| (key, 1)), decisions);
            }

            /// Checks `requests` as [`check_batch`](Self::check_batch) does, with a cost for each
            /// key.
            pub fn check_batch_n<K: AsKey>(
                &self,
                requests: impl IntoIterator<Item = (K, u64)>,
                decisions: &mut impl Extend<Decision>,
            ) {
                crate::limiter::check_batch(self, requests.into_iter(), decisions);
            }

            /// Refunds up to `amount` tokens of `key` under every rule, and returns a decision with
            /// the remaining tokens. If the fallback made that decision, the refund is sent once
            /// Redis responds again. See [`Limiter::refund`](crate::Limiter::refund).
            pub fn refund(&self, key: impl AsKey, amount: u64) -> Decision {
                self.start(key, Operation::Refund(amount)).finish()
            }

            /// Restores the full allowance of `key`, and returns a decision as
            /// [`refund`](Self::refund) does.
            pub fn reset(&self, key: impl AsKey) -> Decision {
                self.start(key, Operation::Reset).finish()
            }

            /// Consumes `cost` tokens of `key`, and returns a permit that counts against an
            /// `in-flight` rule. With Redis, the permit is a lease, which is renewed until the
            /// permit is dropped. See [`Limiter::enter`](crate::Limiter::enter).
            #[inline(always)]
            pub fn enter(
                &self,
                key: impl AsKey,
                cost: u64,
            ) -> Result<crate::LimitPermit<'static>, Decision> {
                self.enter_key(&key, cost)
            }

            /// Consumes `cost` tokens for an HTTP request, sleeps for any delay that a leaky bucket
            /// imposes, and returns the decision with the rate-limit headers for the response.
            pub fn admit(&self, key: impl AsKey, cost: u64) -> (Decision, crate::Headers) {
                let mut query = self.start(key, Operation::Admit(cost));
                let decision = query.finish();
                (decision, query.headers())
            }
        }

        #[cfg(feature = "tokio")]
        impl $limit {
            /// [`usage`](Self::usage) on tokio.
            pub async fn usage_async(
                &self,
                key: impl AsKey,
            ) -> Result<Vec<crate::RuleUsage>, Decision> {
                let mut query = self.start(key, Operation::Usage);
                let _ = query.finish_async().await;
                query.into_usage()
            }

            /// [`check_n`](Self::check_n) on tokio.
            pub async fn check_async(&self, key: impl AsKey, cost: u64) -> Decision {
                self.start(key, Operation::Check(cost)).await
            }

            /// Runs [`wait`](Self::wait) as a future for the tokio runtime. Dropping the future
            /// cancels the call.
            pub async fn wait_async(
                &self,
                key: impl AsKey,
                cost: u64,
                max_wait: std::time::Duration,
            ) -> Decision {
                self.start(key, Operation::Wait { cost, max_wait }).await
            }

            /// Runs [`admit`](Self::admit) as a future for the tokio runtime. Dropping the future
            /// cancels the call.
            pub async fn admit_async(
                &self,
                key: impl AsKey,
                cost: u64,
            ) -> (Decision, crate::Headers) {
                let mut query = self.start(key, Operation::Admit(cost));
                let decision = query.finish_async().await;
                (decision, query.headers())
            }

            /// Runs [`enter`](Self::enter) as a future for the tokio runtime. Dropping the future
            /// cancels the call.
            pub async fn enter_async(
                &self,
                key: impl AsKey,
                cost: u64,
            ) -> Result<crate::LimitPermit<'static>, Decision> {
                let mut query = self.start(key, Operation::Enter(cost));
                let _ = query.finish_async().await;
                query.permit()
            }

            /// Runs [`reserve`](Self::reserve) as a future for the tokio runtime. Dropping the
            /// future cancels the call.
            pub async fn reserve_async(
                &self,
                key: impl AsKey,
                cost: u64,
                max_wait: std::time::Duration,
            ) -> crate::Reservation {
                let mut query = self.start(key, Operation::Reserve { cost, max_wait });
                let _ = query.finish_async().await;
                query.reservation()
            }
        }
    };
}

pub(crate) use operations;
