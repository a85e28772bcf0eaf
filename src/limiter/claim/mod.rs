//! Consumes tokens from several limits of any kind, either from all of them or from none.

mod fast;
mod group;
mod target;
mod transaction;

use crate::{Decision, ScopedQuery};
pub use target::Claim;
use transaction::Transaction;

/// Consumes the tokens of all `claims`, or of none. The limits may be of any kind. If any is a
/// shared limit, the call blocks for one round trip.
///
/// An admission has the minimum [`remaining`](Decision::remaining) and the maximum delay of the
/// claims, so only the leaky bucket with that delay sees its callers evenly spaced. A denial is
/// that of the claim with the longest wait, and [`refused_by`](Decision::refused_by) returns that
/// claim's index. The costs of claims on the same key of the same limit are summed. With more than
/// 64 claims, the call is denied with [`Verdict::Never`](crate::Verdict::Never).
///
/// ```
/// use limitry::{KeyedLimiter, Limiter, check_all};
///
/// let site = Limiter::new("token-bucket 10/min".parse()?);
/// let users = KeyedLimiter::new("sliding-window 1/min".parse()?);
/// assert!(check_all(&[site.claim(1), users.claim("alice", 1)]).is_allowed());
/// assert_eq!(check_all(&[site.claim(1), users.claim("alice", 1)]).refused_by(), Some(1));
/// assert_eq!(site.peek().remaining(), 9);
/// # Ok::<(), limitry::RuleError>(())
/// ```
#[inline(always)]
pub fn check_all(claims: &[Claim<'_>]) -> Decision {
    // With copies, the claims need no address on the fast path, and stay in registers.
    match *claims {
        [first, second] => fast::try_claims([first, second])
            .unwrap_or_else(|| check_in_transaction(&[first, second])),
        [first, second, third] => fast::try_claims([first, second, third])
            .unwrap_or_else(|| check_in_transaction(&[first, second, third])),
        _ => check_in_transaction(claims),
    }
}

#[cold]
#[inline(never)]
fn check_in_transaction(claims: &[Claim<'_>]) -> Decision {
    start_all(claims).finish()
}

/// Runs [`check_all`] as a future for the tokio runtime. Dropping the future cancels the call.
#[cfg(feature = "tokio")]
pub async fn check_all_async(claims: &[Claim<'_>]) -> Decision {
    start_all(claims).await
}

/// Starts [`check_all`] and sends any Redis requests, without blocking. Dropping the query cancels
/// the claims.
pub fn start_all<'a>(claims: &'a [Claim<'a>]) -> ScopedQuery<'a> {
    ScopedQuery::start(Transaction::new(claims, false))
}

/// For middleware: [`Operation::Enter`](crate::Operation::Enter) on claims of named limits, all or
/// nothing.
#[doc(hidden)]
pub fn start_entering<'a>(claims: &'a [Claim<'a>]) -> ScopedQuery<'a> {
    ScopedQuery::start(Transaction::new(claims, true))
}
