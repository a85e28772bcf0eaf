//! A breaker's rolling counts.
//!
//! Time is divided into numbered steps. Each word of a ring holds one step's number and its count,
//! and a later step overwrites the word. A count for an overwritten step is discarded, so skipping
//! a full ring of step numbers clears the window. Successes are counted per thread, because a
//! shared counter would cost more than all the rest of a call.
//!
//! The words synchronise no other memory. They are sequentially consistent so that, of two threads
//! that each increment and then read, at least one sees both increments.

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicU64, Relaxed, SeqCst, hint, select_size};

/// The number of steps in the rolling window.
pub(super) const STEPS_PER_WINDOW: u32 = select_size(10, 2) as u32;
/// The number of words in a ring. Adding it to the step number excludes every earlier count from
/// the window.
pub(super) const RING_SIZE: u32 = STEPS_PER_WINDOW.next_power_of_two();
pub(super) const STRIPE_COUNT: usize = select_size(16, 2);

/// Once a thread has this many successes in a step, only one in [`SUCCESSES_PER_CLOCK_READING`]
/// needs the time.
const MIN_SUCCESSES_TO_SKIP_CLOCK: u32 = 1024;
const SUCCESSES_PER_CLOCK_READING: u32 = 16;

struct Ring {
    words: [AtomicU64; RING_SIZE as usize],
    /// The step that was incremented last. A race can leave it stale.
    latest_step: hint::AtomicUsize,
}

impl Ring {
    fn new() -> CachePadded<Self> {
        CachePadded::new(Self {
            words: std::array::from_fn(|_| AtomicU64::new(0)),
            latest_step: hint::AtomicUsize::new(0),
        })
    }

    #[inline(always)]
    fn get_word(&self, step: u32) -> &AtomicU64 {
        &self.words[(step % RING_SIZE) as usize]
    }

    /// Increments the count of `step`, and returns whether that was its first increment. Step
    /// numbers wrap, and counts saturate.
    #[inline(always)]
    fn increment(&self, step: u32) -> bool {
        !self.try_increment(step) && self.increment_slow_path(step)
    }

    /// The inlined fast path of `increment`. Returns false, with nothing counted, if `step` has no
    /// count yet or another thread races.
    #[inline(always)]
    fn try_increment(&self, step: u32) -> bool {
        // Predicting the word lets the processor load it before the clock read that determines
        // `step` completes.
        let predicted_word = self.get_word(self.latest_step.load(Relaxed) as u32);
        let word = predicted_word.load(SeqCst);
        let is_counting = (word >> 32) as u32 == step && (1..u32::MAX).contains(&(word as u32));
        is_counting
            && predicted_word
                .compare_exchange(word, word + 1, SeqCst, SeqCst)
                .is_ok()
    }

    /// Increments the most recently incremented step. Returns false, with nothing counted, if its
    /// count is low, a clock read is due, or another thread races.
    #[inline(always)]
    fn try_increment_latest_step(&self) -> bool {
        let latest = self.get_word(self.latest_step.load(Relaxed) as u32);
        let word = latest.load(SeqCst);
        let count = word as u32;
        // The highest count is among those that read the clock, so this never overflows.
        let is_reading_due = count % SUCCESSES_PER_CLOCK_READING == SUCCESSES_PER_CLOCK_READING - 1;
        count >= MIN_SUCCESSES_TO_SKIP_CLOCK
            && !is_reading_due
            && latest
                .compare_exchange(word, word + 1, SeqCst, SeqCst)
                .is_ok()
    }

    #[cold]
    fn increment_slow_path(&self, step: u32) -> bool {
        self.latest_step.store(step as usize, Relaxed);
        let get_next_word = |word: u64| match step.wrapping_sub((word >> 32) as u32) {
            0 => (word as u32 != u32::MAX).then(|| word + 1),
            // Only a step slightly behind the word's is stale. After a long idle period, the
            // wrapped distance can have any other value.
            step_distance if word != 0 && step_distance.wrapping_neg() < 1 << 20 => None,
            _ => Some(u64::from(step) << 32 | 1),
        };
        self.get_word(step)
            .try_update(SeqCst, SeqCst, get_next_word)
            .is_ok_and(|old| (old >> 32) as u32 != step)
    }

    fn sum_window(&self, last_step: u32) -> u64 {
        let mut total = 0;
        for age in 0..STEPS_PER_WINDOW {
            let step = last_step.wrapping_sub(age);
            let word = self.get_word(step).load(SeqCst);
            if (word >> 32) as u32 == step {
                total += u64::from(word as u32);
            }
        }
        total
    }
}

/// The successes, errors and slow calls in a breaker's window.
pub(super) struct RollingCounts {
    successes: [CachePadded<Ring>; STRIPE_COUNT],
    errors: CachePadded<Ring>,
    slow: CachePadded<Ring>,
}

#[derive(Default)]
pub(super) struct Totals {
    pub(super) call_count: u64,
    pub(super) error_count: u64,
    pub(super) slow_count: u64,
}

impl RollingCounts {
    pub(super) fn new() -> Self {
        Self {
            successes: std::array::from_fn(|_| Ring::new()),
            errors: Ring::new(),
            slow: Ring::new(),
        }
    }

    /// Counts a success, and returns whether it is the first of `thread_number` in `step`.
    #[inline(always)]
    pub(super) fn count_success(&self, step: u32, thread_number: usize) -> bool {
        self.successes[thread_number % STRIPE_COUNT].increment(step)
    }

    /// Counts a success if `thread_number` already has one in `step`, and returns whether it was
    /// counted.
    #[inline(always)]
    pub(super) fn try_count_success(&self, step: u32, thread_number: usize) -> bool {
        self.successes[thread_number % STRIPE_COUNT].try_increment(step)
    }

    /// Counts a success without its time, and returns whether it could. After a pause, up to 15 of
    /// a thread's successes are thus counted in the busy step before it.
    #[inline(always)]
    pub(super) fn try_count_untimed_success(&self, thread_number: usize) -> bool {
        self.successes[thread_number % STRIPE_COUNT].try_increment_latest_step()
    }

    pub(super) fn count_error(&self, step: u32) {
        self.errors.increment(step);
    }

    pub(super) fn count_slow(&self, step: u32) {
        self.slow.increment(step);
    }

    /// Returns the totals of the window that ends with `step`. If it has no errors or slow calls,
    /// every total is 0.
    pub(super) fn get_totals(&self, step: u32) -> Totals {
        // A slow call is counted as a call first, so reading in this order never overstates a
        // percentage.
        let slow_count = self.slow.sum_window(step);
        let error_count = self.errors.sum_window(step);
        if slow_count + error_count == 0 {
            return Totals::default();
        }
        let success_count: u64 = self
            .successes
            .iter()
            .map(|ring| ring.sum_window(step))
            .sum();
        Totals {
            call_count: error_count + success_count,
            error_count,
            slow_count,
        }
    }
}
