//! Exports for middleware: charging and counting a request once, and naming its response headers.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use limitry::Headers;

use crate::claim::{Target, limitry_claim};
use crate::decision::limitry_decision;
use crate::limit::limitry_limit;
use crate::query::limitry_query;
use crate::status::{Status, catch_panic, catch_status, limitry_status, write_result};

/// Returns whether a charge to `first` makes one of the same cost to `second` redundant: they are
/// on the same named limit and key, and the plan of `first` has each rule of the plan of `second`,
/// or a stricter rule on the same counter. Nested middleware uses it to charge a request once.
/// Returns false for NULL, and for any other kind of limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_claim_covers(
    first: Option<&limitry_claim>,
    second: Option<&limitry_claim>,
) -> bool {
    catch_panic(|| {
        // SAFETY: the C API contract in limitry.h.
        let first = unsafe { first.ok_or(Status::Null)?.get_target() }?;
        // SAFETY: the C API contract in limitry.h.
        let second = unsafe { second.ok_or(Status::Null)?.get_target() }?;
        let ((Target::Named(limit), key), (Target::Named(other), other_key)) = (first, second)
        else {
            return Err(Status::BadArgument);
        };
        Ok(limit.covers_target(
            &limit.get_charge_target(key),
            &other.get_charge_target(other_key),
        ))
    }) == Ok::<_, Status>(true)
}

/// Records that middleware has refunded an admitted request on a named limit, so that the metrics
/// count it as cancelled instead of allowed. If `is_replaced` is set, the request is about to be
/// admitted again, and the metrics count it as neither.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_count_refund(
    claim: Option<&limitry_claim>,
    is_replaced: bool,
) -> limitry_status {
    catch_status(|| {
        // SAFETY: the C API contract in limitry.h.
        let (Target::Named(limit), key) = unsafe { claim.ok_or(Status::Null)?.get_target() }?
        else {
            return Err(Status::BadArgument);
        };
        limit.count_refund(&limit.get_charge_target(key), is_replaced);
        Ok(())
    })
}

/// Returns whether `first` and `second` are handles to one limit, under any plans or rules. Returns
/// false for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limit_is_same(
    first: Option<&limitry_limit>,
    second: Option<&limitry_limit>,
) -> bool {
    first
        .zip(second)
        .is_some_and(|(first, second)| first.0.is_same_limit(&second.0))
}

/// Stores in `text` the response headers for the header values in `decision`, which is that of
/// `claim` on a named limit. Each header is a line of the form "Name: value\r\n". The limit's
/// `header_suffix` and the rules file's `headers` select the names, and `Retry-After` is not among
/// them. Free the text with `limitry_text_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_format_headers(
    claim: limitry_claim,
    decision: Option<&limitry_decision>,
    text: Option<&mut MaybeUninit<*mut c_char>>,
) -> limitry_status {
    write_result(text, || {
        // SAFETY: the C API contract in limitry.h.
        let (Target::Named(limit), key) = unsafe { claim.get_target() }? else {
            return Err(Status::BadArgument);
        };
        let decision = decision.ok_or(Status::Null)?;
        let mut lines = String::new();
        if decision.has_limit {
            let headers =
                Headers::from_values(decision.limit, decision.remaining, decision.reset_s);
            for (name, value) in limit.format_headers(key, headers) {
                lines.extend([&name, ": ", &value, "\r\n"]);
            }
        }
        Ok(CString::new(lines)
            .map_err(|_| Status::Internal)?
            .into_raw())
    })
}

/// Stores in `decision` an admission with the header values of the claim with that `index` in an
/// admitted `query` from `limitry_start_entering`. It has none if the `limitry_client_header` of
/// every claim's limit has `has_plain_headers`, since the query's own decision is then enough.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_query_get_claim_headers(
    query: Option<&mut limitry_query>,
    index: usize,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    write_result(decision, || {
        let query = limitry_query::get_scoped_query(query)?;
        let headers = query.get_claim_headers(index);
        Ok((query.decision().ok_or(Status::BadArgument)?, headers).into())
    })
}
