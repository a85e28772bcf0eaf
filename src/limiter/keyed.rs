//! One limit for each key.

use std::fmt;
use std::time::Duration;

use super::owned::OwnedLimit;
use super::reservation::Rollback;
#[cfg(doc)]
use crate::Limiter;
use crate::algorithm::Conversion;
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::key::Secret;
use crate::store::table::{DEFAULT_MAX_KEYS, Table};
use crate::{
    AsKey, Claim, Decision, Headers, LimitPermit, ManualClock, Operation, Reservation, Rule,
    RuleError, ScopedQuery,
};

/// A rate limiter that applies one or more rules to each key separately. The type is lock-free,
/// `Send` and `Sync`.
///
/// Memory use is proportional to the number of keys with tokens in use. The calls themselves
/// reclaim a key once it has had its full allowance for a second or two.
///
/// ```
/// let users = limitry::KeyedLimiter::new("sliding-window 2/5s".parse()?);
/// assert_eq!(users.check("alice").remaining(), 1);
/// assert!(!users.check_n("alice", 2).is_allowed());
/// assert!(users.check_n("bob", 2).is_allowed());
/// # Ok::<(), limitry::RuleError>(())
/// ```
pub struct KeyedLimiter {
    limit: OwnedLimit<Table>,
    secret: &'static Secret,
}

impl KeyedLimiter {
    /// Creates an empty limiter that uses the real clock.
    pub fn new(rule: Rule) -> Self {
        Self::from_valid_rules(&[rule], &Clock::real())
    }

    /// Creates an empty limiter that reads the time from `clock`.
    pub fn with_clock(rule: Rule, clock: &ManualClock) -> Self {
        Self::from_valid_rules(&[rule], &Clock::manual(clock))
    }

    /// Creates a limiter with 1 to 16 `rules`. A call consumes tokens under all of the rules or
    /// under none. If `clock` is `None`, the limiter uses the real clock.
    pub fn with_rules(rules: &[Rule], clock: Option<&ManualClock>) -> Result<Self, RuleError> {
        Rule::check_list(rules)?;
        Ok(Self::from_valid_rules(
            rules,
            &clock.map_or_else(Clock::real, Clock::manual),
        ))
    }

    fn from_valid_rules(rules: &[Rule], clock: &Clock) -> Self {
        Self {
            limit: OwnedLimit::new(rules, |rule| Table::new(rule, clock, DEFAULT_MAX_KEYS)),
            secret: Secret::get_global(),
        }
    }

    /// Sets the maximum number of keys that have their own slot at once. The default is 16 million.
    /// Further keys share overflow buckets, of which there is one for every four slots, and at
    /// least 4,096. No key is ever evicted.
    #[must_use]
    pub fn with_max_keys(self, max_keys: usize) -> Self {
        self.limit.set_max_keys(max_keys);
        self
    }

    /// Returns the current rules.
    pub fn rules(&self) -> Vec<Rule> {
        self.limit.get_rules()
    }

    /// Returns the first of the current rules.
    pub fn rule(&self) -> Rule {
        self.limit.get_first_rule()
    }

    /// Returns the number of keys that occupy a slot, which are those not yet found to have their
    /// full allowance again.
    pub fn key_count(&self) -> usize {
        self.limit.get_key_count()
    }

    /// Returns the limiter's memory use in bytes, including memory that is about to be freed.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.limit.get_heap_bytes()
    }

    /// Consumes one token of `key` if one is available, and otherwise denies the call.
    #[inline(always)]
    pub fn check(&self, key: impl AsKey) -> Decision {
        self.limit.decide(self.hash_key(key), Operation::Check(1))
    }

    /// Consumes `cost` tokens of `key` if all are available, and otherwise denies the call and
    /// consumes nothing.
    #[inline(always)]
    pub fn check_n(&self, key: impl AsKey, cost: u64) -> Decision {
        self.limit
            .decide(self.hash_key(key), Operation::Check(cost))
    }

    /// Checks each of `keys` in order, including duplicates, and appends the results to
    /// `decisions`. If the table is larger than the CPU cache, this is several times faster than
    /// separate calls, because the cache misses overlap.
    ///
    /// ```
    /// let users = limitry::KeyedLimiter::new("token-bucket 1/h".parse()?);
    /// let mut decisions = Vec::new();
    /// users.check_batch(["alice", "bob", "alice"], &mut decisions);
    /// assert!(decisions[1].is_allowed() && !decisions[2].is_allowed());
    /// # Ok::<(), limitry::RuleError>(())
    /// ```
    #[inline]
    pub fn check_batch(
        &self,
        keys: impl IntoIterator<Item: AsKey>,
        decisions: &mut impl Extend<Decision>,
    ) {
        self.check_batch_n(keys.into_iter().map(|key| (key, 1)), decisions);
    }

    /// Checks `requests` as [`check_batch`](Self::check_batch) does, with a cost for each key.
    #[inline]
    pub fn check_batch_n<K: AsKey>(
        &self,
        requests: impl IntoIterator<Item = (K, u64)>,
        decisions: &mut impl Extend<Decision>,
    ) {
        let requests = requests
            .into_iter()
            .map(|(key, cost)| (self.hash_key(key), cost));
        self.limit.check_batch(requests, decisions);
    }

    /// Returns the decision that [`check`](Self::check) would make, without consuming tokens or
    /// storing `key`. See [`Limiter::peek`].
    #[inline(always)]
    pub fn peek(&self, key: impl AsKey) -> Decision {
        self.peek_n(key, 1)
    }

    /// Returns the decision that [`check_n`](Self::check_n) would make, without consuming tokens or
    /// storing `key`.
    #[inline(always)]
    pub fn peek_n(&self, key: impl AsKey, cost: u64) -> Decision {
        self.limit.decide(self.hash_key(key), Operation::Peek(cost))
    }

    /// Consumes the available tokens of `key`, up to `max_cost`, and returns their number with the
    /// decision. See [`Limiter::take_up_to`].
    pub fn take_up_to(&self, key: impl AsKey, max_cost: u64) -> (u64, Decision) {
        self.limit.take_up_to(self.hash_key(key), max_cost)
    }

    /// Consumes `amount` tokens of `key` even if they are not available. The call is denied only if
    /// the key has no slot and its overflow bucket has too few tokens. See [`Limiter::charge`].
    pub fn charge(&self, key: impl AsKey, amount: u64) -> Decision {
        self.limit
            .decide(self.hash_key(key), Operation::Charge(amount))
    }

    /// Refunds up to `amount` of the tokens that `key` has in use. See [`Limiter::refund`].
    pub fn refund(&self, key: impl AsKey, amount: u64) {
        let _ = self
            .limit
            .decide(self.hash_key(key), Operation::Refund(amount));
    }

    /// Returns what `key` has in use under each rule, in the order of the rules.
    pub fn usage(&self, key: impl AsKey) -> Vec<crate::RuleUsage> {
        self.limit.get_usage(self.hash_key(key))
    }

    /// Restores the full allowance of `key`. See [`Limiter::reset`].
    pub fn reset(&self, key: impl AsKey) {
        let _ = self.limit.decide(self.hash_key(key), Operation::Reset);
    }

    /// Reserves `cost` tokens of `key` at the earliest available time, if that is within
    /// `max_wait`. See [`Limiter::reserve`].
    #[inline(always)]
    pub fn reserve(&self, key: impl AsKey, cost: u64, max_wait: Duration) -> Reservation {
        self.limit.reserve(self.hash_key(key), cost, max_wait)
    }

    /// Cancels `reservation` and refunds its tokens. See [`Limiter::cancel`] for the exceptions.
    pub fn cancel(&self, reservation: Reservation) {
        self.settle(reservation, 0);
    }

    /// Returns how long to sleep before polling again, or `None` once the decision of `reservation`
    /// is final. See [`Limiter::poll`].
    pub fn poll(&self, reservation: &mut Reservation) -> Option<Duration> {
        reservation.poll_with(&self.limit)
    }

    /// Reserves `cost` tokens of `key` and sleeps until their scheduled time, for at most
    /// `max_wait`. See [`Limiter::wait`].
    #[inline(always)]
    pub fn wait(&self, key: impl AsKey, cost: u64, max_wait: Duration) -> Decision {
        self.limit.wait(self.hash_key(key), cost, max_wait)
    }

    /// Waits as [`wait`](Self::wait) does, on tokio's timer. See [`Limiter::wait_async`].
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self, key: impl AsKey, cost: u64, max_wait: Duration) -> Decision {
        self.start(key, Operation::Wait { cost, max_wait }).await
    }

    /// Settles `reservation` at its `actual` cost. See [`Limiter::settle`].
    pub fn settle(&self, reservation: Reservation, actual: u64) {
        reservation.settle_with(&self.limit, actual);
    }

    /// Consumes `cost` tokens for an HTTP request, sleeps for any delay that a leaky bucket
    /// imposes, and returns the decision with the rate-limit headers for the response.
    pub fn admit(&self, key: impl AsKey, cost: u64) -> (Decision, Headers) {
        self.limit.admit(self.hash_key(key), cost)
    }

    /// Consumes `cost` tokens of `key`, and returns a permit that counts against an `in-flight`
    /// rule until it is dropped. See [`Limiter::enter`].
    #[inline(always)]
    pub fn enter(&self, key: impl AsKey, cost: u64) -> Result<LimitPermit<'_>, Decision> {
        self.limit.enter(self.hash_key(key), cost)
    }

    /// Returns the HTTP rate-limit headers for `decision`, which this limiter must have just made.
    pub fn headers(&self, decision: Decision) -> Headers {
        self.limit.get_headers(decision)
    }

    /// Runs [`admit`](Self::admit) as a future for the tokio runtime. Dropping the future cancels
    /// the call.
    #[cfg(feature = "tokio")]
    pub async fn admit_async(&self, key: impl AsKey, cost: u64) -> (Decision, Headers) {
        let mut query = self.start(key, Operation::Admit(cost));
        let decision = query.finish_async().await;
        (decision, query.headers())
    }

    /// Starts `operation` without blocking, and returns a query for its decision.
    pub fn start(&self, key: impl AsKey, operation: Operation) -> ScopedQuery<'_> {
        self.limit.start(self.hash_key(key), operation)
    }

    /// See [`Limiter::try_operation`].
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_operation(
        &self,
        key: impl AsKey,
        operation: Operation,
    ) -> Result<(Decision, Headers), Option<Rollback>> {
        self.limit.try_operation(
            self.secret.hash_short_key(key.as_key()).ok_or(None)?,
            operation,
        )
    }

    /// See [`Limiter::try_reserve`].
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_reserve(&self, key: impl AsKey, cost: u64) -> Result<Reservation, Option<Rollback>> {
        self.limit
            .try_reserve(self.secret.hash_short_key(key.as_key()).ok_or(None)?, cost)
    }

    /// For the C interface: [`enter`](Self::enter) on the fast path, if no delay is needed. After a
    /// denial, the returned permit is empty.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_enter(
        &self,
        key: impl AsKey,
        cost: u64,
    ) -> Result<(LimitPermit<'_>, Headers), Option<Rollback>> {
        self.limit
            .try_enter(self.secret.hash_short_key(key.as_key()).ok_or(None)?, cost)
    }

    /// See [`Limiter::try_settle`].
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_settle(&self, reservation: &mut Reservation, actual: u64) -> bool {
        self.limit.try_settle(reservation, actual)
    }

    /// See [`Limiter::roll_back`].
    #[doc(hidden)]
    pub fn roll_back(&self, key: impl AsKey, cost: u64, rollback: Rollback) {
        self.limit.roll_back(self.hash_key(key), cost, rollback);
    }

    /// Replaces each of the limiter's rules with the element of `rules` at the same index, as
    /// [`set_rule`](Self::set_rule) does for one rule.
    pub fn set_rules(&self, rules: &[Rule]) -> Result<(), RuleError> {
        self.limit.set_rules(rules, Conversion::MarkQueue)
    }

    /// Returns a claim for `cost` tokens of `key`, to pass to [`check_all`](crate::check_all).
    #[inline(always)]
    pub fn claim(&self, key: impl AsKey, cost: u64) -> Claim<'_> {
        Claim::from_table(&self.limit, self.hash_key(key), cost)
    }

    /// Replaces the rule for every key, as [`Limiter::set_rule`] does. The calling thread converts
    /// the keys, which takes a second or two for ten million, and concurrent calls are not blocked.
    /// On return, every key is under the new rule.
    pub fn set_rule(&self, rule: Rule) -> Result<(), RuleError> {
        self.set_rules(&[rule])
    }

    /// Restores the full allowance of every key, and frees the keys' memory before returning.
    pub fn reset_all(&self) {
        self.limit.reset_all();
    }

    #[inline(always)]
    fn hash_key(&self, key: impl AsKey) -> KeyHash {
        self.secret.hash_key(key.as_key())
    }
}

impl fmt::Debug for KeyedLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter")
            .field("rules", &self.rules())
            .field("keys", &self.key_count())
            .finish()
    }
}
