//! A key's usage under each of its rules.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use limitry::{Operation, RuleUsage, ScopedQuery};

use crate::claim::limitry_claim;
use crate::operation::start_query;
use crate::query::limitry_query;
use crate::status::{Status, limitry_status, write_result};

/// The maximum number of rules in a plan.
pub const LIMITRY_MAX_RULES: usize = 16;

/// What a key has used under one rule. For an in-flight rule, the numbers count permits. A lock-out
/// has a limit of 1, which is used while the key is locked out.
#[repr(C)]
pub struct limitry_rule_usage {
    /// The rule's text, NUL-terminated.
    pub rule: [c_char; 192],
    /// A window's count, or a bucket's burst or queue.
    pub limit: u64,
    /// The tokens in use, with open reservations at their estimates. After an overrun or a change to
    /// a smaller rule, this exceeds `limit`.
    pub used: u64,
    /// The tokens that a check could consume now.
    pub remaining: u64,
    /// For a fixed window, the time until the window ends. For another rule, the time until nothing
    /// is in use. UINT64_MAX for an in-flight rule, and for a rule that never refills.
    pub reset_after_ns: u64,
}

/// A key's usage under each rule of its plan, in the order of the rules.
#[repr(C)]
#[derive(Default)]
pub struct limitry_usage {
    pub count: usize,
    pub rules: [limitry_rule_usage; LIMITRY_MAX_RULES],
}

impl Default for limitry_rule_usage {
    fn default() -> Self {
        Self {
            rule: [0; _],
            limit: 0,
            used: 0,
            remaining: 0,
            reset_after_ns: 0,
        }
    }
}

impl From<&RuleUsage> for limitry_rule_usage {
    fn from(usage: &RuleUsage) -> Self {
        let to_nanos = |time: std::time::Duration| time.as_nanos().try_into().ok();
        let mut converted = Self {
            rule: [0; _],
            limit: usage.limit,
            used: usage.used,
            remaining: usage.remaining,
            reset_after_ns: usage.reset_after.and_then(to_nanos).unwrap_or(u64::MAX),
        };
        // The last byte stays NUL.
        let [text @ .., _] = &mut converted.rule;
        for (slot, byte) in text.iter_mut().zip(usage.rule.to_string().bytes()) {
            *slot = byte as c_char;
        }
        converted
    }
}

/// Blocks until a usage `query` has its decision, and returns its result.
fn finish_usage_query(query: &mut ScopedQuery<'_>) -> Result<limitry_usage, Status> {
    let decision = query.finish();
    if decision.is_unknown_limit() {
        return Err(Status::UnknownLimit);
    }
    if !decision.is_allowed() {
        return Err(Status::Unavailable);
    }
    let mut usage = limitry_usage {
        count: query.usage().len(),
        ..Default::default()
    };
    for (slot, rule_usage) in usage.rules.iter_mut().zip(query.usage()) {
        *slot = rule_usage.into();
    }
    Ok(usage)
}

/// Stores in `usage` what the key of `claim` has in use under each rule, and consumes nothing. The
/// claim's tokens are ignored. A limit in Redis blocks for one round trip, and returns
/// LIMITRY_STATUS_UNAVAILABLE if Redis does not reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_get_usage(
    claim: limitry_claim,
    usage: Option<&mut MaybeUninit<limitry_usage>>,
) -> limitry_status {
    write_result(usage, || {
        // SAFETY: the C API contract in limitry.h.
        let (target, key) = unsafe { claim.get_target() }?;
        finish_usage_query(&mut start_query(target, key, Operation::Usage))
    })
}

/// Stores in `usage` the result of a `query` for LIMITRY_OPERATION_USAGE or from
/// `limitry_start_settlement`, as `limitry_get_usage` does. Blocks unless the query's decision is
/// final.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_get_usage(
    query: Option<&mut limitry_query>,
    usage: Option<&mut MaybeUninit<limitry_usage>>,
) -> limitry_status {
    write_result(usage, || {
        finish_usage_query(limitry_query::get_scoped_query(query)?)
    })
}
