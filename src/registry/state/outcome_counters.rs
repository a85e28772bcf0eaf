//! Counts a limit's decisions by outcome. No decision depends on these counts, so all accesses are
//! relaxed.
//!
//! Each thread with a low index has an exclusive stripe, and counts with a plain load and store. A
//! thread that reuses an index acquires the thread record from its previous owner, so it sees that
//! owner's counts. Threads with higher indexes share other stripes, and add atomically.
//!
//! In a host file every stripe is shared, so that a process owns nothing there, and may be forked or
//! killed at any time. Each process starts at another stripe, so that they seldom contend.

use std::io;
use std::num::NonZero;
use std::sync::LazyLock;

use crate::memory::Pin;
use crate::store::host::{HostFile, SharedWords};
use crate::sync::Relaxed;
use crate::sync::hint::{AtomicU64, AtomicUsize};
use crate::{Decision, Verdict};

/// A host file stores the counts in this order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallOutcome {
    Allowed,
    Refused,
    Full,
    Blocked,
    WouldRefuse,
    Exempt,
    Unlimited,
    Cancelled,
    /// A call that was counted as allowed, and then refunded. It is reported as cancelled, and not
    /// as allowed.
    Refunded,
    /// A call that was counted as allowed, and then refunded for another call of the same request.
    /// No metric reports such a call.
    Replaced,
}

impl CallOutcome {
    /// Returns the outcome of a `decision` that the rules have made, in shadow mode if `is_shadow`.
    #[inline(always)]
    pub(crate) fn from_decision(decision: Decision, is_shadow: bool) -> Self {
        match decision.verdict() {
            Verdict::Allow | Verdict::Delay => Self::Allowed,
            _ if is_shadow => Self::WouldRefuse,
            Verdict::Full => Self::Full,
            _ => Self::Refused,
        }
    }

    pub(crate) fn is_denial(self) -> bool {
        matches!(
            self,
            Self::Refused | Self::Full | Self::Blocked | Self::WouldRefuse
        )
    }
}

/// The values of the `outcome` label, in the order of [`CallOutcome`], whose last two variants have
/// none.
const LABELS: [&str; 8] = [
    "allowed",
    "refused",
    "full",
    "blocked",
    "would_refuse",
    "exempt",
    "unlimited",
    "cancelled",
];

/// A stripe has a count for each [`CallOutcome`], and then the words below.
const STRIPE_WORD_COUNT: usize = 16;
/// How many more denials the [denial sample](super::denial_sample) skips.
const SKIP_COUNT_INDEX: usize = 13;
/// Calls that named an undefined plan, in the counters of the default plan.
const UNKNOWN_PLAN_INDEX: usize = 14;
/// In the first shared stripe, the highest total of allowed calls that has been reported. The refund
/// of a call in that total is subtracted from later calls, because Prometheus reads any decrease as a
/// restart.
const REPORTED_ALLOWED_INDEX: usize = 15;
const MAX_FILE_STRIPES: usize = 256;

static CORE_COUNT: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// The shared stripe of this process's first thread.
static FIRST_SHARED_STRIPE: AtomicUsize = AtomicUsize::new(0);

/// Makes this process start at the stripe after that of the last process to use `file`.
pub(crate) fn choose_first_stripe(file: &HostFile) {
    FIRST_SHARED_STRIPE.store(file.allocate_process_number() as usize, Relaxed);
}

type Stripe = [AtomicU64; STRIPE_WORD_COUNT];

/// The alignment is two cache lines, since processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct AlignedStripe(Stripe);

/// A power of two of stripes, unless a host file is damaged.
enum SharedStripes {
    InProcess(Box<[AlignedStripe]>),
    InFile(SharedWords),
}

impl SharedStripes {
    #[inline(always)]
    fn get_count(&self) -> usize {
        match self {
            Self::InProcess(stripes) => stripes.len(),
            Self::InFile(words) => words.len() / STRIPE_WORD_COUNT,
        }
    }

    /// Returns the stripe with `index`, modulo their count.
    #[inline(always)]
    fn get_stripe(&self, index: usize) -> Option<&Stripe> {
        let index = index & self.get_count().wrapping_sub(1);
        match self {
            Self::InProcess(stripes) => Some(&stripes.get(index)?.0),
            Self::InFile(words) => words.as_chunks().0.get(index),
        }
    }
}

pub(crate) struct OutcomeCounters {
    exclusive: Box<[AlignedStripe]>,
    shared: SharedStripes,
}

impl OutcomeCounters {
    pub(crate) fn new() -> Self {
        let stripes = |count: usize| (0..count).map(|_| AlignedStripe::default()).collect();
        Self {
            exclusive: stripes(*CORE_COUNT + 8),
            shared: SharedStripes::InProcess(stripes(CORE_COUNT.next_power_of_two())),
        }
    }

    /// Returns the counters that the processes of `file` share for a plan of a limit.
    pub(crate) fn map(file: &HostFile, limit_name: &str, plan_name: &str) -> io::Result<Self> {
        let name = format!("outcomes of {} {plan_name}{limit_name}", plan_name.len());
        let stripe_count = (2 * *CORE_COUNT).next_power_of_two().min(MAX_FILE_STRIPES);
        let words = file.map_statistics(&name, stripe_count * STRIPE_WORD_COUNT)?;
        Ok(Self {
            exclusive: Box::default(),
            shared: SharedStripes::InFile(words),
        })
    }

    #[inline(always)]
    fn get_shared_stripe(&self, pin: &Pin) -> Option<&Stripe> {
        let first_stripe = FIRST_SHARED_STRIPE.load(Relaxed);
        self.shared
            .get_stripe(first_stripe.wrapping_add(pin.get_thread_number()))
    }

    #[inline(always)]
    fn increment(&self, index: usize, pin: &Pin) {
        if let Some(AlignedStripe(stripe)) = self.exclusive.get(pin.get_thread_number()) {
            stripe[index].store(stripe[index].load(Relaxed) + 1, Relaxed);
        } else {
            self.increment_shared(index, pin);
        }
    }

    /// This is not inlined, so that it takes no registers from a check in the process.
    #[cold]
    #[inline(never)]
    fn increment_shared(&self, index: usize, pin: &Pin) {
        if let Some(count) = self
            .get_shared_stripe(pin)
            .and_then(|stripe| stripe.get(index))
        {
            count.fetch_add(1, Relaxed);
        }
    }

    #[inline(always)]
    pub(crate) fn count_outcome(&self, outcome: CallOutcome, pin: &Pin) {
        self.increment(outcome as usize, pin);
    }

    pub(crate) fn count_unknown_plan(&self, pin: &Pin) {
        self.increment(UNKNOWN_PLAN_INDEX, pin);
    }

    #[cold]
    #[inline(never)]
    fn get_shared_skip_count(&self, pin: &Pin) -> Option<&AtomicU64> {
        Some(&self.get_shared_stripe(pin)?[SKIP_COUNT_INDEX])
    }

    #[inline(always)]
    fn get_skip_count(&self, pin: &Pin) -> Option<&AtomicU64> {
        match self.exclusive.get(pin.get_thread_number()) {
            Some(AlignedStripe(stripe)) => Some(&stripe[SKIP_COUNT_INDEX]),
            None => self.get_shared_skip_count(pin),
        }
    }

    /// Returns whether the denial sample skips this thread's current denial, and if so, decrements
    /// the skip count.
    #[inline(always)]
    pub(crate) fn skip_denial(&self, pin: &Pin) -> bool {
        let Some(skip_count) = self.get_skip_count(pin) else {
            return false;
        };
        let Some(decremented) = skip_count.load(Relaxed).checked_sub(1) else {
            return false;
        };
        skip_count.store(decremented, Relaxed);
        true
    }

    /// Makes the denial sample skip this thread's next `denial_count` denials.
    pub(crate) fn set_skip_count(&self, denial_count: u64, pin: &Pin) {
        if let Some(skip_count) = self.get_skip_count(pin) {
            skip_count.store(denial_count, Relaxed);
        }
    }

    /// Returns the sum of the word with `index` in every stripe. A damaged file can make it saturate.
    fn sum_stripes(&self, index: usize) -> u64 {
        let exclusive = self.exclusive.iter().map(|stripe| &stripe.0);
        let shared = (0..self.shared.get_count()).filter_map(|index| self.shared.get_stripe(index));
        exclusive
            .chain(shared)
            .map(|stripe| stripe[index].load(Relaxed))
            .fold(0, u64::saturating_add)
    }

    pub(crate) fn get_unknown_plan_count(&self) -> u64 {
        self.sum_stripes(UNKNOWN_PLAN_INDEX)
    }

    /// Returns each `outcome` label with its total.
    pub(crate) fn iter_totals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let mut totals: [u64; LABELS.len()] = std::array::from_fn(|index| self.sum_stripes(index));
        let refunded = self.sum_stripes(CallOutcome::Refunded as usize);
        let replaced = self.sum_stripes(CallOutcome::Replaced as usize);
        let allowed = &mut totals[CallOutcome::Allowed as usize];
        *allowed = allowed.saturating_sub(refunded).saturating_sub(replaced);
        if let Some(stripe) = self.shared.get_stripe(0) {
            let reported = stripe[REPORTED_ALLOWED_INDEX].fetch_max(*allowed, Relaxed);
            *allowed = reported.max(*allowed);
        }
        let cancelled = &mut totals[CallOutcome::Cancelled as usize];
        *cancelled = cancelled.saturating_add(refunded);
        LABELS.into_iter().zip(totals)
    }
}
