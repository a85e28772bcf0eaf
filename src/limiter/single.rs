//! One limit for all callers.

use std::fmt;
use std::time::Duration;

use super::owned::OwnedLimit;
use super::reservation::Rollback;
use crate::algorithm::Conversion;
use crate::clock::Clock;
use crate::key::KeyHash;
use crate::store::table::Single;
use crate::{
    Claim, Decision, Headers, LimitPermit, ManualClock, Operation, Reservation, Rule, RuleError,
    ScopedQuery,
};

/// The key passed to the engine. A `Limiter` has one counter per rule, so the value is arbitrary.
const KEY: KeyHash = KeyHash::new(0, 2);

/// A rate limiter whose allowance is shared by every caller. The type is lock-free, `Send` and
/// `Sync`. It occupies one cache line, so a program can have one for each connection.
///
/// ```
/// let api = limitry::Limiter::new("token-bucket 50/s burst 100".parse()?);
/// assert!(api.check().is_allowed());
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[repr(align(64))]
pub struct Limiter {
    limit: OwnedLimit<Single>,
}

const _: () = assert!(cfg!(limitry_loom) || size_of::<Limiter>() == 64);

impl Limiter {
    /// Creates a limiter that uses the real clock and starts with its full allowance.
    pub fn new(rule: Rule) -> Self {
        Self::from_valid_rules(&[rule], &Clock::real())
    }

    /// Creates a limiter that reads the time from `clock`.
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
            limit: OwnedLimit::new(rules, |rule| Single::new(rule, clock)),
        }
    }

    /// Returns the current rules.
    pub fn rules(&self) -> Vec<Rule> {
        self.limit.get_rules()
    }

    /// Returns the first of the current rules.
    pub fn rule(&self) -> Rule {
        self.limit.get_first_rule()
    }

    /// Consumes one token if one is available, and otherwise denies the call.
    #[inline(always)]
    pub fn check(&self) -> Decision {
        self.limit.decide(KEY, Operation::Check(1))
    }

    /// Consumes `cost` tokens if all are available, and otherwise denies the call and consumes
    /// nothing.
    #[inline(always)]
    pub fn check_n(&self, cost: u64) -> Decision {
        self.limit.decide(KEY, Operation::Check(cost))
    }

    /// Returns the decision that [`check`](Self::check) would make, without consuming tokens. The
    /// decision's [`remaining`](Decision::remaining) is therefore the number of tokens available
    /// now.
    #[inline(always)]
    pub fn peek(&self) -> Decision {
        self.peek_n(1)
    }

    /// Returns the decision that [`check_n`](Self::check_n) would make for `cost`, without
    /// consuming tokens.
    #[inline(always)]
    pub fn peek_n(&self, cost: u64) -> Decision {
        self.limit.decide(KEY, Operation::Peek(cost))
    }

    /// Consumes the available tokens, up to `max_cost`, and returns their number with the decision.
    /// If no token is available, the decision is the denial of one token.
    pub fn take_up_to(&self, max_cost: u64) -> (u64, Decision) {
        self.limit.take_up_to(KEY, max_cost)
    }

    /// Consumes `amount` tokens even if they are not available, for a cost that is known only after
    /// the work. Later calls are denied until any resulting debt is repaid. A sliding window's debt
    /// expires when its slice leaves the window.
    pub fn charge(&self, amount: u64) -> Decision {
        self.limit.decide(KEY, Operation::Charge(amount))
    }

    /// Refunds up to `amount` of the tokens currently in use, and never raises the allowance above
    /// full. A sliding window refunds only from the most recently used slice.
    ///
    /// To undo one request, prefer [`reserve`](Self::reserve) and [`cancel`](Self::cancel), which
    /// record the window that the request was charged to.
    pub fn refund(&self, amount: u64) {
        let _ = self.limit.decide(KEY, Operation::Refund(amount));
    }

    /// Returns what is in use under each rule, in the order of the rules.
    pub fn usage(&self) -> Vec<crate::RuleUsage> {
        self.limit.get_usage(KEY)
    }

    /// Restores the full allowance and clears any debt. Waiting callers keep their scheduled times.
    pub fn reset(&self) {
        let _ = self.limit.decide(KEY, Operation::Reset);
    }

    /// Reserves `cost` tokens at the earliest available time, if that is within `max_wait`. Times
    /// are scheduled in call order. For a leaky bucket, `max_wait` replaces the rule's queue
    /// length.
    ///
    /// A limiter with a sliding window, or with several rate rules, cannot reserve future tokens.
    /// It admits or denies the call immediately, and [`poll`](Self::poll) retries a denial.
    #[inline(always)]
    pub fn reserve(&self, cost: u64, max_wait: Duration) -> Reservation {
        self.limit.reserve(KEY, cost, max_wait)
    }

    /// Cancels `reservation` and refunds its tokens, unless its window has ended or the limiter has
    /// since been reset. If later reservations are waiting, the tokens are refunded only once those
    /// are cancelled too.
    pub fn cancel(&self, reservation: Reservation) {
        self.settle(reservation, 0);
    }

    /// Performs one non-blocking step of [`wait`](Self::wait), for your own event loop. Returns how
    /// long to sleep before the next step, or `None` once the decision of `reservation` is final. A
    /// reservation from another limiter is denied.
    pub fn poll(&self, reservation: &mut Reservation) -> Option<Duration> {
        reservation.poll_with(&self.limit)
    }

    /// [Reserves](Self::reserve) `cost` tokens and sleeps until their scheduled time. If the wait
    /// would exceed `max_wait`, denies the call immediately and consumes nothing.
    #[inline(always)]
    pub fn wait(&self, cost: u64, max_wait: Duration) -> Decision {
        self.limit.wait(KEY, cost, max_wait)
    }

    /// Waits as [`wait`](Self::wait) does, on tokio's timer. The tokens are reserved when the
    /// future is first polled, and dropping the future cancels the reservation.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self, cost: u64, max_wait: Duration) -> Decision {
        self.start(Operation::Wait { cost, max_wait }).await
    }

    /// Settles `reservation` at its `actual` cost. Unused tokens are refunded to the window or
    /// slice that they were charged to, as in [`cancel`](Self::cancel). Any cost above the reserved
    /// amount is [charged](Self::charge).
    pub fn settle(&self, reservation: Reservation, actual: u64) {
        reservation.settle_with(&self.limit, actual);
    }

    /// Consumes `cost` tokens for an HTTP request, sleeps for any delay that a leaky bucket
    /// imposes, and returns the decision with the rate-limit headers for the response.
    pub fn admit(&self, cost: u64) -> (Decision, Headers) {
        self.limit.admit(KEY, cost)
    }

    /// Admits a call as [`admit`](Self::admit) does, and returns a permit that counts against an
    /// `in-flight` rule until it is dropped. The permit counts as one call, whatever its `cost` in
    /// tokens. The error is the denial.
    pub fn enter(&self, cost: u64) -> Result<LimitPermit<'_>, Decision> {
        self.limit.enter(KEY, cost)
    }

    /// Returns the HTTP rate-limit headers for `decision`, which this limiter must have just made.
    pub fn headers(&self, decision: Decision) -> Headers {
        self.limit.get_headers(decision)
    }

    /// Runs [`admit`](Self::admit) as a future for the tokio runtime. Dropping the future cancels
    /// the call.
    #[cfg(feature = "tokio")]
    pub async fn admit_async(&self, cost: u64) -> (Decision, Headers) {
        let mut query = self.start(Operation::Admit(cost));
        let decision = query.finish_async().await;
        (decision, query.headers())
    }

    /// Starts `operation` without blocking, and returns a query for its decision.
    pub fn start(&self, operation: Operation) -> ScopedQuery<'_> {
        self.limit.start(KEY, operation)
    }

    /// For the C interface: runs `operation` on the fast path, which never panics, allocates or
    /// calls the OS. After an error, nothing is consumed once any rollback has been given to
    /// [`roll_back`](Self::roll_back).
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_operation(
        &self,
        operation: Operation,
    ) -> Result<(Decision, Headers), Option<Rollback>> {
        self.limit.try_operation(KEY, operation)
    }

    /// For the C interface: checks `cost` at `unix_nanos` on a manual clock that has stopped, or at
    /// the clock's time if that is later. Only an admission moves the clock. It returns `None`,
    /// with nothing consumed, if the fast path cannot decide.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_allow_at(&self, cost: u64, unix_nanos: u64) -> Option<bool> {
        self.limit.try_allow_at(KEY, cost, unix_nanos)
    }

    /// For the C interface: [`reserve`](Self::reserve) on the fast path, if it admits with no
    /// delay.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_reserve(&self, cost: u64) -> Result<Reservation, Option<Rollback>> {
        self.limit.try_reserve(KEY, cost)
    }

    /// For the C interface: [`enter`](Self::enter) on the fast path, if no delay is needed. After a
    /// denial, the returned permit is empty.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_enter(&self, cost: u64) -> Result<(LimitPermit<'_>, Headers), Option<Rollback>> {
        self.limit.try_enter(KEY, cost)
    }

    /// For the C interface: [`settle`](Self::settle) on the fast path. If it returns true, the
    /// reservation has nothing left to settle and owns nothing. Otherwise, pass the reservation to
    /// `settle` with the same cost.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_settle(&self, reservation: &mut Reservation, actual: u64) -> bool {
        self.limit.try_settle(reservation, actual)
    }

    /// For the C interface: refunds the tokens that an interrupted call for `cost` consumed.
    #[doc(hidden)]
    pub fn roll_back(&self, cost: u64, rollback: Rollback) {
        self.limit.roll_back(KEY, cost, rollback);
    }

    /// Replaces each of the limiter's rules with the element of `rules` at the same index, as
    /// [`set_rule`](Self::set_rule) does for one rule.
    pub fn set_rules(&self, rules: &[Rule]) -> Result<(), RuleError> {
        self.limit.set_rules(rules, Conversion::MarkQueue)
    }

    /// Returns a claim for `cost` tokens, to pass to [`check_all`](crate::check_all).
    #[inline(always)]
    pub fn claim(&self, cost: u64) -> Claim<'_> {
        Claim::from_single(&self.limit, KEY, cost)
    }

    /// Replaces the rule with `rule`, which must use the same algorithm. Concurrent calls are not
    /// blocked.
    ///
    /// Tokens in use carry over, so a higher limit grants only the difference, and lowering a limit
    /// and raising it again grants nothing. Debt and reservations are preserved. If the period
    /// changes, the tokens in use count as consumed now.
    pub fn set_rule(&self, rule: Rule) -> Result<(), RuleError> {
        self.set_rules(&[rule])
    }

    /// Replaces a token bucket's rule as [`set_rule`](Self::set_rule) does, but preserves the
    /// number of available tokens, up to the new burst. A higher burst therefore grants nothing
    /// until the bucket refills.
    pub fn set_rule_keeping_available(&self, rule: Rule) -> Result<(), RuleError> {
        rule.check_keep_available()?;
        self.limit.set_rules(&[rule], Conversion::KeepAvailable)
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("rules", &self.rules())
            .finish()
    }
}
