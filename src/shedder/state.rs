//! A load shedder's shared state, and the admission and release of its permits.
//!
//! **Invariant.** A permit is taken only while fewer than the limit are in use, apart from those of
//! [long calls](super::long_calls), by the one update of a [`Bulkhead`]. After a release or a rise of
//! the limit, the first waiter tries again, as [`WaitQueue`] ensures.
//!
//! **Progress.** With no waiters, an admission and a release are lock-free. Joining and leaving the
//! queue take its lock.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::long_calls::LongCalls;
use super::overload::{Overload, Rank};
use super::request::{Overloaded, PermitRequest};
use super::tenants::{Tenant, TenantUsage};
use crate::adaptive::{AdaptiveLimit, Adjustment, INITIAL_LIMIT};
use crate::clock::{Clock, to_nanos};
use crate::sync::hint::AtomicU64;
use crate::sync::{Relaxed, select_size};
use crate::wait_queue::{WaitQueue, WaitRequest, WaitStatus, Waiter};
use crate::{Bulkhead, Key};

/// A [marginal](super::overload) call is shed if this many calls are waiting, and any other at
/// twice as many.
const MAX_QUEUE_LENGTH: usize = 16_384;

const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);

/// How a call ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallResult {
    Success,
    Failure,
    /// The call's duration says nothing about the server.
    Unmeasured,
}

/// The estimate of its duration that a call's tenant was charged at its admission.
#[derive(Clone, Copy)]
pub(super) struct TenantCharge {
    tenant: Tenant,
    estimate_nanos: u64,
}

/// A call that has taken a permit under contention.
pub(super) struct Admission {
    pub(super) started_at: u64,
    pub(super) charge: TenantCharge,
}

pub(super) struct QueuedCall {
    waiter: Waiter<(), Rank>,
    tenant: Tenant,
    rank: Rank,
    arrived_at: u64,
}

/// Statistics, so accesses are relaxed.
#[derive(Default)]
pub(super) struct CallCounts {
    pub(super) admitted: AtomicU64,
    pub(super) shed: AtomicU64,
}

pub(super) struct ShedderState {
    pub(super) clock: Clock,
    pub(super) permits: Bulkhead,
    pub(super) waiters: Arc<WaitQueue<(), Rank>>,
    pub(super) overload: Overload,
    pub(super) counts: CachePadded<CallCounts>,
    adaptive_limit: AdaptiveLimit,
    long_calls: LongCalls,
    tenants: TenantUsage,
    /// When the tenants' usage was last halved. Only the thread that ends a window accesses it.
    decayed_at: AtomicU64,
}

impl ShedderState {
    pub(super) fn new(clock: Clock) -> Self {
        let now = clock.now();
        Self {
            clock,
            permits: Bulkhead::new(select_size(INITIAL_LIMIT as usize, 1) as u32),
            waiters: WaitQueue::new(),
            overload: Overload::default(),
            counts: CachePadded::default(),
            adaptive_limit: AdaptiveLimit::new(now),
            long_calls: LongCalls::default(),
            tenants: TenantUsage::new(),
            decayed_at: now.into(),
        }
    }

    #[inline(always)]
    fn try_take_permit(&self) -> bool {
        let is_taken = self
            .permits
            .try_acquire(self.long_calls.get_extra_permits());
        if is_taken {
            self.counts.admitted.fetch_add(1, Relaxed);
        }
        is_taken
    }

    /// Takes a permit if one is free at `now` and there is no contention. Returns whether it did.
    #[inline(always)]
    pub(super) fn try_admit(&self, now: u64) -> bool {
        !self.waiters.has_waiters() && !self.overload.is_active(now) && self.try_take_permit()
    }

    /// Admits, sheds or queues a call that [`try_admit`](Self::try_admit) has not admitted.
    pub(super) fn start_contended(
        &self,
        request: &PermitRequest<'_>,
        now: u64,
    ) -> ControlFlow<Result<Admission, Overloaded>, QueuedCall> {
        let tenant = Tenant::from_key(request.tenant.unwrap_or(Key::Bytes(b"")));
        let rank = Rank {
            priority: request.priority,
            usage_nanos: self.tenants.get_usage_nanos(tenant),
        };
        let queue_length = self.waiters.get_waiter_count();
        if queue_length == 0 && self.try_take_permit() {
            return ControlFlow::Break(Ok(self.charge_tenant(tenant, rank, now)));
        }
        self.advance_epoch(now);
        self.adaptive_limit.record_contention(now);
        self.overload.record_arrival(now, queue_length == 0);
        if queue_length >= 2 * MAX_QUEUE_LENGTH
            || (queue_length >= MAX_QUEUE_LENGTH && self.overload.is_marginal(rank, now))
        {
            self.overload.extend(now);
            return ControlFlow::Break(Err(self.shed_call()));
        }

        let baseline_nanos = self.overload.get_baseline_nanos();
        let useful_wait_nanos = request.timeout.map_or(u64::MAX, |timeout| {
            to_nanos(timeout).saturating_sub(baseline_nanos)
        });
        let max_wait_nanos = self.overload.get_max_wait_nanos(rank, now);
        let waiter = self.waiters.join(WaitRequest {
            key: (),
            rank,
            cost: 1,
            deadline: now.saturating_add(max_wait_nanos.min(useful_wait_nanos)),
        });
        // A call that would only time out in the queue is shed at once.
        let expected_wait_nanos =
            waiter.get_cost_ahead().saturating_mul(baseline_nanos) / u64::from(self.permits.size());
        if expected_wait_nanos > max_wait_nanos {
            self.overload.extend(now);
        }
        if expected_wait_nanos > max_wait_nanos.min(useful_wait_nanos) {
            return ControlFlow::Break(Err(self.shed_call()));
        }
        ControlFlow::Continue(QueuedCall {
            waiter,
            tenant,
            rank,
            arrived_at: now,
        })
    }

    fn advance_epoch(&self, now: u64) {
        let get_counts = || {
            let in_flight = self.permits.in_flight().into();
            (in_flight, self.counts.admitted.load(Relaxed))
        };
        let epoch_nanos = self.overload.get_interval_nanos();
        if self.long_calls.advance_epoch(now, epoch_nanos, get_counts) {
            self.waiters.notify(());
        }
    }

    /// Breaks with the result of `call`, which the caller must then drop. Otherwise returns how many
    /// nanoseconds to sleep.
    pub(super) fn poll_call(
        &self,
        call: &mut QueuedCall,
        waker: &Waker,
    ) -> ControlFlow<Result<Admission, Overloaded>, u64> {
        loop {
            let now = self.clock.now();
            let status = call.waiter.poll(waker, now);
            // An overload that has begun since the call arrived discards the backlog.
            let wait_nanos = now.saturating_sub(call.arrived_at);
            let has_waited_too_long =
                wait_nanos >= self.overload.get_max_wait_nanos(call.rank, now);
            if has_waited_too_long {
                self.overload.extend(now);
                return ControlFlow::Break(Err(self.shed_call()));
            }
            match status {
                WaitStatus::Pending { sleep_nanos } => return ControlFlow::Continue(sleep_nanos),
                // A caller's own deadline is no sign of an overload.
                WaitStatus::Expired => return ControlFlow::Break(Err(self.shed_call())),
                WaitStatus::Ready if self.try_take_permit() => {
                    return ControlFlow::Break(Ok(self.charge_tenant(call.tenant, call.rank, now)));
                }
                WaitStatus::Ready => {}
            }
        }
    }

    /// Charges `tenant` for a call that has taken a permit at `now`.
    fn charge_tenant(&self, tenant: Tenant, rank: Rank, now: u64) -> Admission {
        let estimate_nanos = self.overload.get_baseline_nanos();
        self.tenants.correct_charge(tenant, 0, estimate_nanos);
        self.overload.record_admission(rank, now);
        Admission {
            started_at: now,
            charge: TenantCharge {
                tenant,
                estimate_nanos,
            },
        }
    }

    /// Replaces the estimate in `charge` with the call's `latency_nanos`.
    pub(super) fn settle_charge(&self, charge: TenantCharge, latency_nanos: u64) {
        self.tenants
            .correct_charge(charge.tenant, charge.estimate_nanos, latency_nanos);
    }

    fn shed_call(&self) -> Overloaded {
        self.counts.shed.fetch_add(1, Relaxed);
        Overloaded {
            retry_after: self.get_retry_after(),
        }
    }

    pub(super) fn get_retry_after(&self) -> Duration {
        Duration::from_nanos(self.overload.get_interval_nanos()).min(MAX_RETRY_AFTER)
    }

    /// Releases at `now` the permit of a call that was admitted at `started_at`. Returns whether the
    /// caller must run [`follow_up_release`](Self::follow_up_release).
    #[inline(always)]
    pub(super) fn release(&self, started_at: u64, result: CallResult, now: u64) -> bool {
        self.long_calls.record_release(started_at);
        let latency_nanos = now.saturating_sub(started_at);
        // After two epochs, a call no longer counts against the limit.
        let long_nanos = self.overload.get_interval_nanos().saturating_mul(2);
        let is_typical = self.long_calls.record_duration(latency_nanos >= long_nanos);
        let may_end_window = if is_typical && result != CallResult::Unmeasured {
            (self.adaptive_limit).record_call(latency_nanos, result == CallResult::Failure, now)
        } else {
            (self.adaptive_limit).record_unmeasured_call(latency_nanos.min(long_nanos), now);
            false
        };
        self.permits.release_permit();
        self.waiters.has_waiters_after_release() || may_end_window
    }

    /// Ends the window if it is complete, and then wakes the first waiter under the new limit.
    #[inline(never)]
    pub(super) fn follow_up_release(&self) {
        let now = self.clock.now();
        if self.adaptive_limit.may_end_window(now) {
            let apply = |adjustment| self.apply_adjustment(adjustment, now);
            self.adaptive_limit.try_end_window(now, apply);
        }
        self.waiters.notify(());
    }

    fn apply_adjustment(&self, adjustment: Adjustment, now: u64) {
        self.permits.resize(adjustment.limit);
        self.overload
            .set_server(adjustment.baseline_nanos, adjustment.limit);
        if adjustment.is_idle {
            self.overload.end(now);
        }
        let elapsed_nanos = now.saturating_sub(self.decayed_at.load(Relaxed));
        let halving_count =
            (elapsed_nanos / self.overload.get_interval_nanos()).min(u64::BITS.into()) as u32;
        if halving_count > 0 {
            self.decayed_at.store(now, Relaxed);
            self.tenants.decay(halving_count);
            self.overload.decay_usage(halving_count);
        }
    }
}
