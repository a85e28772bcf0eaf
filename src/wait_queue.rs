//! The queue of callers that wait for a permit.
//!
//! The queue does not count permits. Its user acquires and releases them, in any backend, and the
//! queue decides who may try: for each key, only the first waiter, in order of rank and then of
//! arrival. A waiter is a [`Waker`], so the same queue serves threads, tasks, C's event loops and
//! goroutines.
//!
//! **States.** A [`Waiter`] is behind another, first, or first and *notified*. It is notified when
//! it joins, when the waiter before it leaves, and at each release. [`Waiter::poll`] clears that
//! flag and returns [`WaitStatus::Ready`]. A waiter leaves when it is dropped, whether it has a
//! permit, has timed out or was cancelled, so it always passes its notification on.
//!
//! **Invariant.** After a release, the key's first waiter makes an attempt that sees that release.
//! A waiter increments `waiter_count`, runs a fence and then tries. A releaser frees the permit,
//! runs a fence and then reads `waiter_count`. So the waiter sees the permit, or the releaser sees
//! the waiter and notifies it under the lock.
//!
//! **Progress.** With no waiters, a release reads one word and takes no lock. Everything else takes
//! the queue's lock, under which no waker is woken or dropped.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::{Arc, PoisonError};
#[cfg(not(limitry_loom))]
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

#[cfg(limitry_loom)]
use loom::sync::{Mutex, MutexGuard};

use crate::memory::get_fork_count;
use crate::sync::{AtomicUsize, Relaxed, SeqCst, fence};

/// The maximum sleep duration that `poll` returns. An event loop may store it as a 32-bit number of
/// milliseconds.
const MAX_SLEEP_NANOS: u64 = 3600 * 1_000_000_000;

/// A waiter that joins visits at most this many others in each direction.
const MAX_VISITED_WAITERS: usize = 64;

/// Waiters for the permits of each key `K`. Those with a lower rank `R` go first.
pub(crate) struct WaitQueue<K, R = u64> {
    /// The number of waiters under all keys. It is written only under the lock.
    waiter_count: AtomicUsize,
    state: Mutex<State<K, R>>,
}

struct State<K, R> {
    /// The queue of each key that has at least one waiter.
    by_key: HashMap<K, KeyQueue<R>>,
    last_serial: u64,
    /// The [`get_fork_count`] of the process that the waiters belong to.
    fork_count: u64,
}

struct KeyQueue<R> {
    /// The waiters, ordered by rank and then by serial number.
    slots: BTreeMap<(R, u64), Slot>,
    total_cost: u128,
}

struct Slot {
    cost: u64,
    is_notified: bool,
    /// `None` before the first poll, and after a wake.
    waker: Option<Waker>,
}

impl Slot {
    fn notify(&mut self) -> Option<Waker> {
        self.is_notified = true;
        self.waker.take()
    }
}

impl<R: Ord + Copy> KeyQueue<R> {
    fn notify_first(&mut self) -> Option<Waker> {
        self.slots.first_entry()?.get_mut().notify()
    }

    /// Returns the total cost of the waiters before `position`. If that is far from both ends of the
    /// queue, the result is a lower bound.
    fn get_cost_before(&self, position: (R, u64)) -> u64 {
        let get_cost = |(_, slot): (_, &Slot)| u128::from(slot.cost);
        // Most waiters join last.
        let mut later_costs = self.slots.range(position..).map(get_cost);
        let later_cost: u128 = later_costs.by_ref().take(MAX_VISITED_WAITERS).sum();
        let cost = if later_costs.next().is_none() {
            self.total_cost - later_cost
        } else {
            let earlier_costs = self.slots.range(..position).map(get_cost);
            earlier_costs.take(MAX_VISITED_WAITERS).sum()
        };
        u64::try_from(cost).unwrap_or(u64::MAX)
    }
}

/// The parameters of one wait. Times are in nanoseconds, on any one clock.
#[derive(Clone, Copy)]
pub(crate) struct WaitRequest<K, R = u64> {
    pub(crate) key: K,
    pub(crate) rank: R,
    /// An amount that the queue sums over waiters, such as a number of tokens.
    pub(crate) cost: u64,
    pub(crate) deadline: u64,
}

impl<K: Hash + Eq + Copy, R: Ord + Copy> WaitQueue<K, R> {
    pub(crate) fn new() -> Arc<Self> {
        let state = State {
            by_key: HashMap::new(),
            last_serial: 0,
            fork_count: get_fork_count(),
        };
        Arc::new(Self {
            waiter_count: AtomicUsize::new(0),
            state: Mutex::new(state),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State<K, R>> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.fork_count != get_fork_count() {
            // The parent's other threads do not exist in a child, so their waiters would never
            // leave.
            std::mem::forget(std::mem::take(&mut state.by_key));
            state.fork_count = get_fork_count();
            self.waiter_count.store(0, Relaxed);
        }
        state
    }

    /// Adds a waiter for `request`. If it is first for its key, its first poll returns
    /// [`WaitStatus::Ready`].
    pub(crate) fn join(self: &Arc<Self>, request: WaitRequest<K, R>) -> Waiter<K, R> {
        let mut state = self.lock();
        state.last_serial += 1;
        let position = (request.rank, state.last_serial);
        let key_queue = state.by_key.entry(request.key).or_insert_with(|| KeyQueue {
            slots: BTreeMap::new(),
            total_cost: 0,
        });
        let cost_ahead = key_queue.get_cost_before(position);
        let slot = Slot {
            cost: request.cost,
            is_notified: true,
            waker: None,
        };
        key_queue.slots.insert(position, slot);
        key_queue.total_cost += u128::from(request.cost);
        self.waiter_count.fetch_add(1, Relaxed);
        drop(state);
        // Pairs with the fence in `notify`, or with the operations that `has_waiters_after_release`
        // requires.
        fence(SeqCst);
        Waiter {
            queue: self.clone(),
            request,
            serial: position.1,
            cost_ahead,
            retry_at: u64::MAX,
        }
    }

    /// Returns whether any key has waiters. The load is relaxed, so a release must not rely on it.
    #[inline(always)]
    pub(crate) fn has_waiters(&self) -> bool {
        self.waiter_count.load(Relaxed) > 0
    }

    /// Returns the number of waiters under all keys. The load is relaxed.
    pub(crate) fn get_waiter_count(&self) -> usize {
        self.waiter_count.load(Relaxed)
    }

    /// Returns whether a caller that arrives now for `key` must join the queue before it tries.
    pub(crate) fn has_waiters_for(&self, key: K) -> bool {
        self.has_waiters() && self.lock().by_key.contains_key(&key)
    }

    /// Returns the total cost of the waiters for `key`.
    pub(crate) fn get_total_cost(&self, key: K) -> u64 {
        let total_cost = self
            .lock()
            .by_key
            .get(&key)
            .map_or(0, |queue| queue.total_cost);
        u64::try_from(total_cost).unwrap_or(u64::MAX)
    }

    /// Returns whether the caller must [`notify`](Self::notify), after it has released a permit
    /// with a sequentially consistent write. That saves the fence. It never panics, allocates or
    /// locks.
    #[inline(always)]
    pub(crate) fn has_waiters_after_release(&self) -> bool {
        // Loom treats such a write and this load as only release and acquire.
        #[cfg(limitry_loom)]
        fence(SeqCst);
        self.waiter_count.load(SeqCst) > 0
    }

    /// Makes the first waiter for `key` try again. Call it after a permit is released.
    #[inline(never)]
    pub(crate) fn notify(&self, key: K) {
        fence(SeqCst);
        if !self.has_waiters() {
            return;
        }
        let waker = self
            .lock()
            .by_key
            .get_mut(&key)
            .and_then(KeyQueue::notify_first);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Wakes every waiter, and makes the first for each key try again. Call it after a change that
    /// can end any wait.
    #[cold]
    pub(crate) fn notify_all(&self) {
        fence(SeqCst);
        if !self.has_waiters() {
            return;
        }
        let mut state = self.lock();
        let slots = state
            .by_key
            .values_mut()
            .flat_map(|queue| queue.slots.values_mut());
        let wakers: Vec<_> = slots.filter_map(Slot::notify).collect();
        drop(state);
        for waker in wakers {
            waker.wake();
        }
    }
}

/// What a waiter does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitStatus {
    /// Try to acquire a permit. Drop the waiter on success, and otherwise poll it again.
    Ready,
    /// Poll again when the waker is woken, or after this many nanoseconds.
    Pending { sleep_nanos: u64 },
    /// The deadline has passed.
    Expired,
}

/// One caller's position in a [`WaitQueue`]. Dropping it leaves the queue.
pub(crate) struct Waiter<K: Hash + Eq + Copy, R: Ord + Copy = u64> {
    queue: Arc<WaitQueue<K, R>>,
    request: WaitRequest<K, R>,
    serial: u64,
    cost_ahead: u64,
    retry_at: u64,
}

impl<K: Hash + Eq + Copy, R: Ord + Copy> Waiter<K, R> {
    pub(crate) fn get_key(&self) -> K {
        self.request.key
    }

    /// Returns the total cost of the waiters that were before this one when it joined, or in the
    /// middle of a long queue, a lower bound.
    pub(crate) fn get_cost_ahead(&self) -> u64 {
        self.cost_ahead
    }

    /// Makes the waiter ready at `retry_at` if it is first by then, for capacity that comes with no
    /// notification.
    pub(crate) fn set_retry_time(&mut self, retry_at: u64) {
        self.retry_at = retry_at;
    }

    /// Returns what to do at the time `now`, and registers `waker` for the next notification.
    pub(crate) fn poll(&mut self, waker: &Waker, now: u64) -> WaitStatus {
        let position = (self.request.rank, self.serial);
        let waker = waker.clone();
        let mut state = self.queue.lock();
        let key_queue = state.by_key.get_mut(&self.request.key);
        let is_first = key_queue
            .as_ref()
            .is_some_and(|queue| queue.slots.keys().next() == Some(&position));
        let Some(slot) = key_queue.and_then(|queue| queue.slots.get_mut(&position)) else {
            // This is a forked child, which has forgotten its parent's waiters.
            drop(state);
            *self = self.queue.join(self.request);
            return self.poll(&waker, now);
        };
        let is_notified = std::mem::take(&mut slot.is_notified);
        let old_waker = slot.waker.replace(waker);
        drop(state);
        drop(old_waker);

        let retry_at = if is_first { self.retry_at } else { u64::MAX };
        if is_first && (is_notified || now >= retry_at) {
            self.retry_at = u64::MAX;
            return WaitStatus::Ready;
        }
        if now >= self.request.deadline {
            return WaitStatus::Expired;
        }
        let sleep_nanos = (retry_at.min(self.request.deadline) - now).min(MAX_SLEEP_NANOS);
        WaitStatus::Pending { sleep_nanos }
    }
}

impl<K: Hash + Eq + Copy, R: Ord + Copy> Drop for Waiter<K, R> {
    fn drop(&mut self) {
        let position = (self.request.rank, self.serial);
        let mut state = self.queue.lock();
        let Some(key_queue) = state.by_key.get_mut(&self.request.key) else {
            return;
        };
        let was_first = key_queue.slots.keys().next() == Some(&position);
        let Some(slot) = key_queue.slots.remove(&position) else {
            return;
        };
        key_queue.total_cost -= u128::from(slot.cost);
        let next_waker = if was_first {
            key_queue.notify_first()
        } else {
            None
        };
        if key_queue.slots.is_empty() {
            state.by_key.remove(&self.request.key);
            if state.by_key.is_empty() {
                state.by_key.shrink_to(16);
            }
        }
        let previous_count = self.queue.waiter_count.fetch_sub(1, Relaxed);
        debug_assert!(previous_count > 0, "waiter_count omits a queued waiter");
        drop(state);
        drop(slot);
        if let Some(waker) = next_waker {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_DEADLINE: u64 = u64::MAX;
    const IDLE: WaitStatus = WaitStatus::Pending {
        sleep_nanos: MAX_SLEEP_NANOS,
    };

    fn join(queue: &Arc<WaitQueue<u8>>, key: u8, rank: u64, deadline: u64) -> Waiter<u8> {
        queue.join(WaitRequest {
            key,
            rank,
            cost: 10,
            deadline,
        })
    }

    fn poll_all<const N: usize>(waiters: [&mut Waiter<u8>; N], now: u64) -> [WaitStatus; N] {
        waiters.map(|waiter| waiter.poll(Waker::noop(), now))
    }

    #[test]
    fn waiters_are_ordered_by_rank_and_then_by_arrival_within_each_key() {
        let queue = WaitQueue::new();
        let [mut second, mut third, mut first, mut other_key] = [(0, 5), (0, 5), (0, 1), (1, 9)]
            .map(|(key, rank)| join(&queue, key, rank, NO_DEADLINE));
        assert_eq!(
            [&first, &second, &third].map(Waiter::get_cost_ahead),
            [0, 0, 10]
        );
        assert_eq!(
            poll_all([&mut first, &mut second, &mut third, &mut other_key], 0),
            [WaitStatus::Ready, IDLE, IDLE, WaitStatus::Ready]
        );
        queue.notify(0);
        assert_eq!(poll_all([&mut second, &mut other_key], 0), [IDLE; 2]);
        drop(first);
        assert_eq!(
            poll_all([&mut third, &mut second], 0),
            [IDLE, WaitStatus::Ready]
        );
        assert_eq!(queue.get_total_cost(0), 20);
        drop((second, third, other_key));
        assert!(!queue.has_waiters() && queue.lock().by_key.is_empty());
    }

    #[test]
    fn only_the_first_waiter_retries_and_any_waiter_expires() {
        let queue = WaitQueue::new();
        let [mut first, mut second] = [(); 2].map(|()| join(&queue, 0, 0, 100));
        poll_all([&mut first, &mut second], 0);
        first.set_retry_time(30);
        second.set_retry_time(30);
        let pending = |sleep_nanos| WaitStatus::Pending { sleep_nanos };
        assert_eq!(
            poll_all([&mut first, &mut second], 10),
            [pending(20), pending(90)]
        );
        assert_eq!(
            poll_all([&mut first, &mut second], 30),
            [WaitStatus::Ready, pending(70)]
        );
        assert_eq!(
            poll_all([&mut first, &mut second], 100),
            [WaitStatus::Expired; 2]
        );
    }
}
