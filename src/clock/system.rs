//! The real clock: the OS's monotonic clock, with the CPU's counter between its readings.

#![allow(unsafe_code)]

use std::time::{Duration, SystemTime};

use once_cell::race::OnceBox;

use super::estimator::Estimator;
use super::to_nanos;
use crate::sync::AtomicU64;

/// This clock includes time spent suspended, so that windows stay aligned to Unix time.
#[cfg(target_os = "linux")]
const MONOTONIC: libc::clockid_t = libc::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const MONOTONIC: libc::clockid_t = libc::CLOCK_MONOTONIC;

const CLOCK_SOURCE_PATH: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

thread_local! {
    static ESTIMATOR: Estimator = const { Estimator::new() };
}

/// The clock state that all threads share.
struct SharedState {
    /// Unix time minus monotonic time, wrapping. Later steps of the wall clock do not change it.
    offset: u64,
    /// Whether the kernel uses the CPU's counter as its own clock source.
    is_counter_reliable: bool,
    /// The last counter rate that any thread validated, or 0.
    counter_rate: AtomicU64,
}

impl SharedState {
    fn get() -> &'static Self {
        static SHARED_STATE: OnceBox<SharedState> = OnceBox::new();
        SHARED_STATE.get_or_init(|| {
            let is_counter_reliable = cfg!(target_arch = "x86_64")
                && std::fs::read(CLOCK_SOURCE_PATH).is_ok_and(|name| name == b"tsc\n");
            Box::new(Self {
                offset: read_wall_time().wrapping_sub(read_monotonic_time()),
                is_counter_reliable,
                counter_rate: AtomicU64::new(0),
            })
        })
    }
}

/// Returns the wall clock's nanoseconds since the Unix epoch. The wall clock can step in either
/// direction.
pub(crate) fn read_wall_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, to_nanos)
}

/// Initialises the shared state, so that the first reading does not allocate.
pub(super) fn initialize() {
    SharedState::get();
}

/// Returns this process's time minus the OS's monotonic time, wrapping.
pub(crate) fn get_monotonic_offset() -> u64 {
    SharedState::get().offset
}

/// Returns the time from the CPU's counter, or `None` if this thread must read the OS clock.
#[inline(always)]
pub(super) fn estimate_time() -> Option<u64> {
    // SAFETY: `ESTIMATOR` has no destructor, so it lives as long as this thread. The pointer is
    // used because `with` is not inlined if its closure does the work.
    let estimator = unsafe { &*ESTIMATOR.with(std::ptr::from_ref) };
    if estimator.has_anchor() {
        estimator.estimate(read_ticks())
    } else {
        None
    }
}

/// Returns the time from the OS clock, and updates this thread's estimator.
pub(super) fn read_exact_time() -> u64 {
    let shared_state = SharedState::get();
    let read_time = || read_monotonic_time().wrapping_add(shared_state.offset);
    if !shared_state.is_counter_reliable {
        return read_time();
    }
    let ticks_before = read_ticks();
    let time = read_time();
    let ticks_after = read_ticks();
    ESTIMATOR.with(|estimator| {
        estimator.record_reading(ticks_before, time, ticks_after, &shared_state.counter_rate);
    });
    time
}

fn read_monotonic_time() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for the write. The call fails only for an unknown clock.
    unsafe { libc::clock_gettime(MONOTONIC, &raw mut time) };
    to_nanos(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

#[inline(always)]
fn read_ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::{SharedState, read_exact_time, read_monotonic_time, to_nanos};
    use crate::clock::{Clock, MAX_LAG_NANOS};

    #[test]
    fn the_clock_starts_at_unix_time() {
        let unix = to_nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap());
        assert!(read_exact_time().abs_diff(unix) < 5_000_000_000);
    }

    #[test]
    fn the_estimate_follows_the_os_clock() {
        let read_os_time = || read_monotonic_time().wrapping_add(SharedState::get().offset);
        let start = read_os_time();
        let mut reading_count = 0;
        let mut outlier_count = 0;
        while read_os_time() < start + 50_000_000 {
            let before = read_os_time();
            let time = Clock::real().now();
            let after = read_os_time();
            assert!((before - 1_000_000..after + 1_000_000).contains(&time));
            reading_count += 1;
            outlier_count += u32::from(!(before - MAX_LAG_NANOS..=after).contains(&time));
        }
        // NTP may change the OS clock's rate during the test, which makes one measurement wrong.
        assert!(
            outlier_count < reading_count / 4,
            "{outlier_count} of {reading_count}"
        );
    }
}
