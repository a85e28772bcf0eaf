//! Claims, which are the argument of every operation, and checks of several claims or keys.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use limitry::{Claim, Decision, Key, KeyedLimiter, Limit, Limiter, SharedLimiter};

use crate::decision::limitry_decision;
use crate::key::{borrow_slice, borrow_slice_mut, limitry_key};
use crate::keyed::limitry_keyed;
use crate::limit::limitry_limit;
use crate::limiter::limitry_limiter;
use crate::shared::limitry_shared;
use crate::status::{Status, catch_status, limitry_status, write_result};

/// The maximum `count` for `limitry_check_all`.
pub const LIMITRY_MAX_CLAIMS: usize = 64;

/// The type of the handle in a `limitry_claim`.
#[repr(u32)]
pub enum limitry_kind {
    Limiter = 0,
    Keyed = 1,
    Shared = 2,
    Limit = 3,
}

/// A number of tokens against a limit of any kind. Create one with `limitry_limiter_claim`,
/// `limitry_keyed_claim`, `limitry_shared_claim` or `limitry_limit_claim`. A claim borrows the
/// handle and the key's bytes. Creating one consumes no tokens.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct limitry_claim {
    pub handle: *const c_void,
    /// The `limitry_kind` of `handle`.
    pub kind: u32,
    /// Ignored if `handle` is a `limitry_limiter`.
    pub key: limitry_key,
    pub tokens: u64,
}

/// The limit that a claim's handle points to.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Single(&'a Limiter),
    Keyed(&'a KeyedLimiter),
    Shared(&'a SharedLimiter),
    Named(&'a Limit),
}

/// Calls `$method` on the limit in `$target`. `$key`, if present, is the first argument for the
/// kinds of limit that have keys.
macro_rules! call_method {
    ($target:expr, $($key:expr =>)? .$method:ident($($argument:expr),*)) => {
        match $target {
            Target::Single(limit) => limit.$method($($argument),*),
            Target::Keyed(limit) => limit.$method($($key,)? $($argument),*),
            Target::Shared(limit) => limit.$method($($key,)? $($argument),*),
            Target::Named(limit) => limit.$method($($key,)? $($argument),*),
        }
    };
}
pub(crate) use call_method;

impl Target<'_> {
    /// # Safety
    /// `handle` is NULL, or a valid handle of the `limitry_kind` in `kind`.
    #[inline(always)]
    pub(crate) unsafe fn new(handle: *const c_void, kind: u32) -> Result<Self, Status> {
        // SAFETY: the caller meets the `# Safety` conditions.
        let target = unsafe {
            match kind {
                kind if kind == limitry_kind::Limit as u32 => handle
                    .cast::<limitry_limit>()
                    .as_ref()
                    .map(|limit| Self::Named(&limit.0)),
                kind if kind == limitry_kind::Keyed as u32 => handle
                    .cast::<limitry_keyed>()
                    .as_ref()
                    .map(|limit| Self::Keyed(&limit.0)),
                kind if kind == limitry_kind::Limiter as u32 => handle
                    .cast::<limitry_limiter>()
                    .as_ref()
                    .map(|limit| Self::Single(&limit.0)),
                kind if kind == limitry_kind::Shared as u32 => handle
                    .cast::<limitry_shared>()
                    .as_ref()
                    .map(|limit| Self::Shared(&limit.0)),
                _ => return Err(Status::BadArgument),
            }
        };
        target.ok_or(Status::Null)
    }
}

impl limitry_claim {
    /// Returns the claim's limit and key.
    ///
    /// # Safety
    /// `handle` is NULL or a valid handle of type `kind`, and the key's data is NULL or valid for
    /// its length.
    #[inline(always)]
    pub(crate) unsafe fn get_target<'a>(&self) -> Result<(Target<'a>, Key<'_>), Status> {
        // SAFETY: the caller meets the `# Safety` conditions.
        unsafe {
            match Target::new(self.handle, self.kind)? {
                target @ Target::Single(_) => Ok((target, Key::Integer(0))),
                target => Ok((target, self.key.borrow()?)),
            }
        }
    }
}

/// Consumes the tokens of all `count` claims, or of none. `claims` may be NULL if `count` is 0.
/// With shared limits, the call blocks for one round trip to Redis.
///
/// On an admission, `decision` has the minimum `remaining` and the maximum delay of all the claims.
/// On a denial, it is the decision of the claim with the maximum wait, and `refused_by` is that
/// claim's index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_check_all(
    claims: *const limitry_claim,
    count: usize,
    decision: Option<&mut MaybeUninit<limitry_decision>>,
) -> limitry_status {
    write_result(decision, || {
        let mut keys = [const { MaybeUninit::uninit() }; _];
        let mut buffer = [const { MaybeUninit::uninit() }; _];
        // SAFETY: the C API contract in limitry.h.
        let claims =
            unsafe { convert_claims(borrow_slice(claims, count as u64)?, &mut keys, &mut buffer) }?;
        limitry_decision::from_decision(limitry::check_all(claims))
    })
}

/// Converts `claims` to Rust claims, which are stored in `buffer` and borrow from `keys`.
///
/// # Safety
/// Each claim's handle and key are NULL or valid.
#[inline(always)]
pub(crate) unsafe fn convert_claims<'a>(
    claims: &'a [limitry_claim],
    keys: &'a mut [MaybeUninit<Key<'a>>; LIMITRY_MAX_CLAIMS],
    buffer: &'a mut [MaybeUninit<Claim<'a>>; LIMITRY_MAX_CLAIMS],
) -> Result<&'a [Claim<'a>], Status> {
    let buffer = buffer.get_mut(..claims.len()).ok_or(Status::BadArgument)?;
    // SAFETY: the caller meets the `# Safety` conditions, and the loop initialises every element of
    // `buffer`.
    unsafe {
        for ((slot, key_slot), claim) in buffer.iter_mut().zip(keys).zip(claims) {
            let (target, key) = claim.get_target()?;
            slot.write(call_method!(target, &*key_slot.write(key) => .claim(claim.tokens)));
        }
        Ok(buffer.assume_init_ref())
    }
}

/// Checks `count` keys in order, including duplicates, against the limit of `claim`, and writes
/// `count` decisions. The key and tokens of `claim` are ignored. In a large table this is several
/// times faster than separate calls, and in Redis it takes one round trip per primary. `costs` may
/// be NULL, for a cost of 1 each, and all three arrays may be NULL if `count` is 0. If any key is
/// invalid, none is checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_check_batch(
    claim: limitry_claim,
    keys: *const limitry_key,
    costs: *const u64,
    count: usize,
    decisions: *mut MaybeUninit<limitry_decision>,
) -> limitry_status {
    catch_status(|| {
        let count = count as u64;
        // SAFETY: the C API contract in limitry.h.
        let mut out = DecisionWriter(unsafe { borrow_slice_mut(decisions, count) }?.iter_mut());
        // SAFETY: the C API contract in limitry.h.
        let keys = unsafe { borrow_slice(keys, count) }?;
        // SAFETY: the C API contract in limitry.h.
        let costs = unsafe { borrow_slice(costs, count) }.unwrap_or_default();
        // SAFETY: the C API contract in limitry.h.
        let keys = keys.iter().map(|key| unsafe { key.borrow() });
        for key in keys.clone() {
            key?;
        }
        let requests = keys
            .map_while(Result::ok)
            .zip(costs.iter().copied().chain(std::iter::repeat(1)));
        // SAFETY: the C API contract in limitry.h.
        match unsafe { Target::new(claim.handle, claim.kind) }? {
            Target::Single(limit) => out.extend(requests.map(|(_, cost)| limit.check_n(cost))),
            Target::Keyed(limit) => limit.check_batch_n(requests, &mut out),
            Target::Shared(limit) => limit.check_batch_n(requests, &mut out),
            Target::Named(limit) => {
                let mut writer = NamedDecisionWriter {
                    writer: &mut out,
                    result: Ok(()),
                };
                limit.check_batch_n(requests, &mut writer);
                return writer.result;
            }
        }
        Ok(())
    })
}

/// Writes decisions to a C array in order. On drop, fills the remaining elements with denials.
struct DecisionWriter<'a>(std::slice::IterMut<'a, MaybeUninit<limitry_decision>>);

impl Extend<Decision> for DecisionWriter<'_> {
    #[inline(always)]
    fn extend<I: IntoIterator<Item = Decision>>(&mut self, decisions: I) {
        for (decision, slot) in decisions.into_iter().zip(&mut self.0) {
            slot.write(decision.into());
        }
    }
}

impl Drop for DecisionWriter<'_> {
    fn drop(&mut self) {
        for slot in &mut self.0 {
            slot.write(limitry_decision::default());
        }
    }
}

/// Forwards decisions to `writer`, and sets `result` to an error if the rules file does not define
/// the limit.
struct NamedDecisionWriter<'a, 'b> {
    writer: &'a mut DecisionWriter<'b>,
    result: Result<(), Status>,
}

impl Extend<Decision> for NamedDecisionWriter<'_, '_> {
    fn extend<I: IntoIterator<Item = Decision>>(&mut self, decisions: I) {
        self.writer
            .extend(decisions.into_iter().inspect(|decision| {
                if decision.is_unknown_limit() {
                    self.result = Err(Status::UnknownLimit);
                }
            }));
    }
}
