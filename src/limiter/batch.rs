//! Checks many keys of a keyed limiter in one call: prefetches every key, reads the clock once, and
//! then decides in order.

use super::owned::OwnedLimit;
use crate::engine::fast::{Context, FastRequest, Miss};
use crate::engine::{Admission, FastCall};
use crate::key::KeyHash;
use crate::memory::{Pin, pin};
use crate::store::FastCounter;
use crate::store::table::Table;
use crate::{Decision, Operation};

/// The number of keys prefetched together. It is large enough to saturate the memory system, and
/// small enough to keep the pin short.
const GROUP_SIZE: usize = 32;

/// A context whose time was read before the keys. The stale time admits only calls that the current
/// time would admit, so a denial is evaluated again.
#[derive(Clone, Copy)]
struct BatchContext<'a> {
    pin: &'a Pin,
    now: u64,
}

impl<'a> Context<'a> for BatchContext<'a> {
    #[inline(always)]
    fn get_pin(&self) -> &'a Pin {
        self.pin
    }

    #[inline(always)]
    fn get_time(&self, _: &impl FastCounter) -> Option<u64> {
        Some(self.now)
    }
}

impl OwnedLimit<Table> {
    #[inline(always)]
    pub(super) fn check_batch(
        &self,
        requests: impl Iterator<Item = (KeyHash, u64)>,
        out: &mut impl Extend<Decision>,
    ) {
        let mut requests = requests.fuse();
        let mut group = [(KeyHash::default(), 0); GROUP_SIZE];
        let mut decisions = [Decision::FULL; GROUP_SIZE];
        loop {
            // The caller's iterator and collection run with no pin, since they may take any time.
            let mut request_count = 0;
            for (slot, request) in group.iter_mut().zip(&mut requests) {
                *slot = request;
                request_count += 1;
            }
            if request_count == 0 {
                return;
            }
            self.check_group(&group[..request_count], &mut decisions);
            out.extend(decisions[..request_count].iter().copied());
        }
    }

    #[inline(always)]
    fn check_group(&self, group: &[(KeyHash, u64)], decisions: &mut [Decision]) {
        let pin = pin();
        for counter in self.counters.iter() {
            for &(key, _) in group {
                counter.prefetch(key, &pin);
            }
        }
        let context = BatchContext {
            pin: &pin,
            now: self.counters[0].get_clock().now(),
        };
        let request = FastRequest {
            accepts_denial: false,
            ..FastRequest::CHECK
        };
        for (&(key, cost), decision) in group.iter().zip(decisions) {
            let mut admission = Admission::new(Decision::UNLIMITED, cost);
            *decision = match (FastCall { request, cost }).attempt(
                &self.counters,
                key,
                context,
                &mut admission,
            ) {
                Ok(()) => admission.decision,
                Err(miss @ Miss::Interrupted(_)) => self
                    .decide_after_miss(key, Operation::Check(cost), miss)
                    .unpack(),
                Err(_) => self
                    .decide_after_miss(key, Operation::Check(cost), Miss::NoContext)
                    .unpack(),
            };
        }
    }
}
