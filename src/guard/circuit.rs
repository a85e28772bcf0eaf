//! The breaker's state machine.
//!
//! **States.** One word holds the phase: *closed* with a sequence number, *open* with the opening
//! time, or *half-open* with its start time and the numbers of admitted and successful probes. No
//! phase's word recurs in a later phase.
//!
//! **Invariant.** An outcome belongs to the phase that admitted its call. A [`PhaseToken`]
//! identifies that phase, and every transition is a compare-and-swap from a word of that phase. So
//! a late result changes nothing, and exactly one thread reports each transition.
//!
//! **Liveness.** A probe that ends with a neutral result releases its permit. If all probe permits
//! stay in use, one more probe is admitted after each open time, and any probe of the phase may
//! still decide it.
//!
//! **Progress.** Lock-free, except that changes of the settings are serialised. Functions that run
//! while the thread is pinned only return their [`Transition`], and the caller notifies the
//! listener after it has unpinned.

use std::time::Duration;

use super::baseline::Baseline;
use super::counts::{RING_SIZE, RollingCounts, STEPS_PER_WINDOW};
use super::outcome::{BreakerState, Event, Listener};
use super::settings::{BreakerSettings, DEFAULT_TIMEOUT};
use super::streak::ErrorStreak;
use crate::clock::{Clock, to_nanos};
use crate::memory::{Live, Pin, get_thread_number, pin};
use crate::ratio::Ratio;
use crate::sync::{AcqRel, Acquire, AtomicBool, AtomicU64, Relaxed, SeqCst, hint};

const PROBE_BITS: u32 = 10;
const NANOS_PER_MILLISECOND: u64 = 1_000_000;
/// No phase is packed to this word.
const NO_PHASE: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Closed {
        phase_number: u64,
    },
    /// `opened_at` is in nanoseconds from the breaker's creation.
    Open {
        opened_at: u64,
    },
    HalfOpen {
        started_at_millis: u64,
        admitted_count: u32,
        success_count: u32,
    },
}

impl Phase {
    #[inline(always)]
    fn unpack(word: u64) -> Self {
        let get_probe_count =
            |field: u32| (word >> (2 + field * PROBE_BITS)) as u32 % (1 << PROBE_BITS);
        match word % 4 {
            0 => Self::Closed {
                phase_number: word >> 2,
            },
            1 => Self::Open {
                opened_at: word >> 2,
            },
            _ => Self::HalfOpen {
                started_at_millis: word >> (2 + 2 * PROBE_BITS),
                admitted_count: get_probe_count(1),
                success_count: get_probe_count(0),
            },
        }
    }

    fn pack(self) -> u64 {
        match self {
            Self::Closed { phase_number } => phase_number << 2,
            Self::Open { opened_at } => opened_at << 2 | 1,
            Self::HalfOpen {
                started_at_millis,
                admitted_count,
                success_count,
            } => {
                debug_assert!(admitted_count < 1 << PROBE_BITS && success_count < 1 << PROBE_BITS);
                ((started_at_millis << PROBE_BITS | u64::from(admitted_count)) << PROBE_BITS
                    | u64::from(success_count))
                    << 2
                    | 2
            }
        }
    }

    fn to_state(self) -> BreakerState {
        match self {
            Self::Closed { .. } => BreakerState::Closed,
            Self::Open { .. } => BreakerState::Open,
            Self::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }
}

/// The packed phase that admitted a call. For a probe that holds no permit, its `admitted_count` is
/// 0.
#[derive(Clone, Copy)]
pub(super) struct PhaseToken(u64);

/// The previous and the new state, or `None` if there is no transition to report to the listener.
#[derive(Clone, Copy)]
#[must_use = "the listener must be notified of the transition"]
pub(super) struct Transition(Option<(BreakerState, BreakerState)>);

impl Transition {
    const NONE: Self = Self(None);

    fn between(from: BreakerState, to: BreakerState) -> Self {
        Self((from != to).then_some((from, to)))
    }

    #[inline(always)]
    pub(super) fn is_opening(self) -> bool {
        self.0.is_some_and(|(_, to)| to.is_open())
    }
}

/// What a finished call indicates about the dependency's health.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallResult {
    Success,
    Error,
    /// A rejection by a bulkhead that is full of hung calls. It counts as an error, except for a
    /// probe, which never ran and is neutral.
    Rejection,
    /// A success in a closed phase that is already counted, and may have brought the window to
    /// `min_calls`.
    CountedSuccess,
    Neutral,
}

/// A breaker's settings, and the values derived from them.
pub(super) struct Config<T> {
    pub(super) settings: BreakerSettings,
    /// The settings of the breaker's owner, which are replaced atomically with `settings`.
    pub(super) owner_settings: T,
    slow_call_nanos: u64,
    steps_per_nanosecond: Ratio,
    /// An offset added to step numbers, so that they keep increasing when the window's length
    /// changes.
    first_step: u32,
}

impl<T> Config<T> {
    fn new(settings: BreakerSettings, owner_settings: T) -> Self {
        let slow_call_nanos = settings.slow_call.map_or(u64::MAX, to_nanos);
        Self {
            settings,
            owner_settings,
            slow_call_nanos,
            steps_per_nanosecond: Ratio::new(STEPS_PER_WINDOW.into(), to_nanos(settings.window)),
            first_step: 0,
        }
    }

    /// Returns the step number at `now` in the closed phase numbered `phase`. Each phase skips a
    /// full ring of steps, so it starts with an empty window.
    #[inline(always)]
    fn get_step(&self, phase: u64, now: u64) -> u32 {
        let phase_offset = (phase as u32).wrapping_mul(RING_SIZE);
        (self.steps_per_nanosecond.floor(now) as u32)
            .wrapping_add(self.first_step)
            .wrapping_add(phase_offset)
    }

    fn get_forced_state(&self) -> Option<BreakerState> {
        if self.settings.force_open {
            Some(BreakerState::ForcedOpen)
        } else if self.settings.force_closed {
            Some(BreakerState::ForcedClosed)
        } else {
            None
        }
    }
}

/// The state of a circuit breaker. `T` is the type of its owner's settings.
pub(super) struct Circuit<T: Send + Sync + 'static> {
    /// Swaps release and loads acquire, which orders `last_probe_at` and `close_count` before each
    /// phase.
    phase: AtomicU64,
    /// True while the error or slow percentage has reached its threshold, but the window has fewer
    /// than `min_calls` calls.
    is_awaiting_min_calls: AtomicBool,
    /// The closed phase whose window was last found to have no error, or [`NO_PHASE`] after one.
    /// Successes in that phase need no clock read. A race can leave it set, which only lets the
    /// next few successes be counted in an earlier step, so relaxed is enough.
    error_free_phase: hint::AtomicU64,
    pub(super) config: Live<Config<T>>,
    pub(super) clock: Clock,
    pub(super) listener: Listener,
    created_at: u64,
    close_count: AtomicU64,
    last_probe_at: AtomicU64,
    baseline: Baseline,
    counts: RollingCounts,
    streak: ErrorStreak,
}

impl<T: Send + Sync + 'static> Circuit<T> {
    pub(super) fn new(settings: BreakerSettings, owner_settings: T, clock: Clock) -> Self {
        Self {
            phase: AtomicU64::new(Phase::Closed { phase_number: 0 }.pack()),
            is_awaiting_min_calls: AtomicBool::new(false),
            error_free_phase: hint::AtomicU64::new(NO_PHASE),
            config: Live::new(Config::new(settings, owner_settings)),
            listener: Listener::default(),
            created_at: clock.exact_now(),
            clock,
            close_count: AtomicU64::new(0),
            last_probe_at: AtomicU64::new(0),
            baseline: Baseline::new(),
            counts: RollingCounts::new(),
            streak: ErrorStreak::new(),
        }
    }

    fn load_phase(&self) -> Phase {
        Phase::unpack(self.phase.load(Acquire))
    }

    pub(super) fn get_state(&self) -> BreakerState {
        self.config
            .get(&pin())
            .get_forced_state()
            .unwrap_or(self.load_phase().to_state())
    }

    /// Reports `transition` to the listener. The calling thread must not be pinned.
    #[inline(always)]
    pub(super) fn notify_listener(&self, transition: Transition) {
        if let Some((from, to)) = transition.0 {
            self.listener.notify(|| Event::StateChanged { from, to });
        }
    }

    /// Replaces the phase `from` with `to`. Returns `None` if another thread changed the phase
    /// first.
    fn try_transition(&self, config: &Config<T>, from: Phase, to: Phase) -> Option<Transition> {
        self.phase
            .compare_exchange(from.pack(), to.pack(), AcqRel, Acquire)
            .ok()?;
        let is_forced = config.get_forced_state().is_some();
        Some(if is_forced {
            Transition::NONE
        } else {
            Transition::between(from.to_state(), to.to_state())
        })
    }

    fn allocate_closed_phase(&self) -> Phase {
        Phase::Closed {
            phase_number: self.close_count.fetch_add(1, Relaxed) + 1,
        }
    }

    fn create_open_phase(&self, now: u64) -> Phase {
        Phase::Open {
            opened_at: now.saturating_sub(self.created_at),
        }
    }

    /// Replaces the settings, and runs `on_replace` before any other replacement can start. Returns
    /// the transition caused by `force_open` and `force_closed`, and then the one caused by the new
    /// thresholds.
    pub(super) fn replace_settings(
        &self,
        settings: BreakerSettings,
        owner_settings: T,
        on_replace: impl FnOnce(),
    ) -> [Transition; 2] {
        let mut previous_state = BreakerState::Closed;
        self.config.replace(|old_config| {
            previous_state = old_config
                .get_forced_state()
                .unwrap_or(self.load_phase().to_state());
            on_replace();
            let new = Config::new(settings, owner_settings);
            let now = self.clock.exact_now();
            let skipped_steps = if settings.window == old_config.settings.window {
                0
            } else {
                RING_SIZE
            };
            if let Phase::Closed { phase_number } = self.load_phase()
                && skipped_steps != 0
            {
                self.streak.reset(phase_number);
            }
            Config {
                first_step: old_config
                    .get_step(0, now)
                    .wrapping_add(skipped_steps)
                    .wrapping_sub(new.get_step(0, now)),
                ..new
            }
        });
        let pin = pin();
        let config = self.config.get(&pin);
        let phase = self.load_phase();
        let forced_transition = Transition::between(
            previous_state,
            config.get_forced_state().unwrap_or(phase.to_state()),
        );
        let threshold_transition = match phase {
            Phase::Closed { phase_number } => {
                self.evaluate_window(config, phase_number, self.clock.now())
            }
            _ => Transition::NONE,
        };
        [forced_transition, threshold_transition]
    }

    /// Returns whether the breaker denies every call now, probes included.
    pub(super) fn is_open(&self) -> bool {
        let settings = self.config.get(&pin()).settings;
        let is_open = matches!(self.load_phase(), Phase::Open { opened_at } if self.is_recent(opened_at, &settings));
        settings.force_open || (is_open && !settings.force_closed)
    }

    /// Returns whether [`admit`](Self::admit) would admit a call now. No probe permit is acquired.
    pub(super) fn would_admit(&self) -> bool {
        let settings = self.config.get(&pin()).settings;
        let would_admit = match self.load_phase() {
            Phase::Closed { .. } => true,
            Phase::Open { opened_at } => !self.is_recent(opened_at, &settings),
            Phase::HalfOpen {
                admitted_count,
                success_count,
                ..
            } => {
                admitted_count < settings.probes.max(success_count + 1)
                    || !self.is_recent(self.last_probe_at.load(Relaxed), &settings)
            }
        };
        !settings.force_open && (would_admit || settings.force_closed)
    }

    /// Returns whether less than the open time has passed since `time`, which is counted from the
    /// breaker's creation.
    fn is_recent(&self, time: u64, settings: &BreakerSettings) -> bool {
        self.clock
            .now()
            .saturating_sub(self.created_at)
            .saturating_sub(time)
            < to_nanos(settings.open_time)
    }

    /// Returns the time after which a call with no timeout has hung, in nanoseconds.
    pub(super) fn get_hang_threshold(&self, settings: &BreakerSettings) -> u64 {
        self.baseline
            .get_hang_threshold()
            .max(to_nanos(settings.window))
    }

    /// See [`Baseline::get_mean_latency`].
    pub(super) fn get_mean_latency(&self) -> u64 {
        self.baseline.get_mean_latency()
    }

    /// Returns whether the next call's latency must be measured.
    #[inline(always)]
    pub(super) fn needs_timing(&self, config: &Config<T>) -> bool {
        config.settings.slow_call.is_some() | self.baseline.needs_timing()
    }

    /// Classifies a call that its caller's deadline ended at `now`, after `latency_nanos`
    /// nanoseconds: an error if the call had hung, and otherwise neutral.
    #[cold]
    pub(super) fn classify_caller_deadline(
        &self,
        latency_nanos: Option<u64>,
        timeout: Option<Duration>,
        now: u64,
    ) -> CallResult {
        let window_start = now.saturating_sub(to_nanos(self.config.get(&pin()).settings.window));
        let timeout_nanos = to_nanos(timeout.unwrap_or(DEFAULT_TIMEOUT));
        if self
            .baseline
            .has_hung(latency_nanos, timeout_nanos, window_start)
        {
            CallResult::Error
        } else {
            CallResult::Neutral
        }
    }

    /// Admits a call, and returns its token and any transition that the admission caused. Returns
    /// `None` if the breaker denies the call.
    #[inline(always)]
    pub(super) fn admit(&self, config: &Config<T>) -> Option<(PhaseToken, Transition)> {
        match self.admit_while_closed(config) {
            Some(phase_token) => Some((phase_token, Transition::NONE)),
            None if config.settings.force_open => None,
            None => self.admit_probe(config),
        }
    }

    #[inline(always)]
    pub(super) fn admit_while_closed(&self, config: &Config<T>) -> Option<PhaseToken> {
        let word = self.phase.load(Acquire);
        let is_closed = matches!(Phase::unpack(word), Phase::Closed { .. });
        (is_closed && !config.settings.force_open).then_some(PhaseToken(word))
    }

    /// The slow path of `admit`, for a breaker that was last seen open or half-open.
    #[cold]
    fn admit_probe(&self, config: &Config<T>) -> Option<(PhaseToken, Transition)> {
        let open_time = to_nanos(config.settings.open_time);
        loop {
            let phase = self.load_phase();
            let now = self.clock.now().saturating_sub(self.created_at);
            let next_phase = match phase {
                Phase::Closed { .. } => return Some((PhaseToken(phase.pack()), Transition::NONE)),
                _ if config.settings.force_closed => self.allocate_closed_phase(),
                Phase::Open { opened_at } if now.saturating_sub(opened_at) < open_time => {
                    return None;
                }
                Phase::Open { .. } => Phase::HalfOpen {
                    started_at_millis: now / NANOS_PER_MILLISECOND,
                    admitted_count: 1,
                    success_count: 0,
                },
                Phase::HalfOpen {
                    started_at_millis,
                    admitted_count,
                    success_count,
                } => {
                    // If `probes` was lowered to `success_count` or less, one more success is
                    // needed to close.
                    if admitted_count >= config.settings.probes.max(success_count + 1) {
                        let is_overdue =
                            |last: u64| (now.saturating_sub(last) >= open_time).then_some(now);
                        self.last_probe_at
                            .try_update(Relaxed, Relaxed, is_overdue)
                            .ok()?;
                        let permitless_phase = Phase::HalfOpen {
                            started_at_millis,
                            admitted_count: 0,
                            success_count,
                        };
                        return Some((PhaseToken(permitless_phase.pack()), Transition::NONE));
                    }
                    Phase::HalfOpen {
                        started_at_millis,
                        admitted_count: admitted_count + 1,
                        success_count,
                    }
                }
            };
            self.last_probe_at.fetch_max(now, Relaxed);
            if let Some(transition) = self.try_transition(config, phase, next_phase) {
                return Some((PhaseToken(next_phase.pack()), transition));
            }
        }
    }

    /// Counts an untimed success without pinning or reading the clock. If this returns false,
    /// nothing was counted and the caller must use [`report`](Self::report).
    #[inline(always)]
    pub(super) fn try_report_untimed_success(&self, phase_token: PhaseToken) -> bool {
        self.error_free_phase.load(Relaxed) == phase_token.0
            && matches!(get_thread_number(), Some(thread) if self.counts.try_count_untimed_success(thread))
    }

    /// The inlined fast path of [`report`](Self::report), for a success in a healthy closed phase.
    /// Returns the result that must still be passed to `report`, if any.
    #[inline(always)]
    pub(super) fn report_success_fast(
        &self,
        pin: &Pin,
        phase_token: PhaseToken,
        latency_nanos: Option<u64>,
        now: u64,
    ) -> Option<CallResult> {
        let config = self.config.get(pin);
        match Phase::unpack(phase_token.0) {
            Phase::Closed { phase_number }
                if latency_nanos < Some(config.slow_call_nanos)
                    && !self.baseline.needs_sample()
                    && self.streak.get_error_count(phase_number) == 0
                    && self.counts.try_count_success(
                        config.get_step(phase_number, now),
                        pin.get_thread_number(),
                    ) =>
            {
                self.is_awaiting_min_calls
                    .load(SeqCst)
                    .then_some(CallResult::CountedSuccess)
            }
            _ => Some(CallResult::Success),
        }
    }

    /// Counts a call that ended at `now`, and returns any transition. `latency_nanos` is in
    /// nanoseconds, or `None` if the call was not timed.
    #[inline(always)]
    pub(super) fn report(
        &self,
        pin: &Pin,
        phase_token: PhaseToken,
        call_result: CallResult,
        latency_nanos: Option<u64>,
        now: u64,
    ) -> Transition {
        let config = self.config.get(pin);
        let is_slow = latency_nanos >= Some(config.slow_call_nanos);
        let Phase::Closed { phase_number } = Phase::unpack(phase_token.0) else {
            if call_result == CallResult::Success {
                self.baseline.record_sample(latency_nanos, now);
            }
            return self.report_probe(config, phase_token, call_result, is_slow, now);
        };
        let step = config.get_step(phase_number, now);
        // A success can open the breaker only by reaching `min_calls`, or when old successes leave
        // the window.
        let may_open = match call_result {
            CallResult::Success => {
                let is_first = self.counts.count_success(step, pin.get_thread_number());
                self.streak.reset(phase_number);
                if is_first | self.baseline.needs_sample() {
                    self.baseline.record_sample(latency_nanos, now);
                }
                is_first | self.is_awaiting_min_calls.load(SeqCst)
            }
            CallResult::CountedSuccess => return self.evaluate_window(config, phase_number, now),
            CallResult::Neutral => return Transition::NONE,
            CallResult::Error | CallResult::Rejection => {
                if self.error_free_phase.load(Relaxed) != NO_PHASE {
                    self.error_free_phase.store(NO_PHASE, Relaxed);
                }
                self.counts.count_error(step);
                self.streak.increment(phase_number);
                true
            }
        };
        if is_slow {
            self.counts.count_slow(step);
        }
        if may_open || is_slow {
            self.evaluate_window(config, phase_number, now)
        } else {
            Transition::NONE
        }
    }

    /// Opens the breaker if it is still in the closed phase `phase_number`, and the window that
    /// ends at `now` reaches a threshold.
    #[cold]
    fn evaluate_window(&self, config: &Config<T>, phase_number: u64, now: u64) -> Transition {
        let settings = &config.settings;
        let closed = Phase::Closed { phase_number };
        while config.get_forced_state().is_none() && self.load_phase() == closed {
            let totals = self.counts.get_totals(config.get_step(phase_number, now));
            // A manual clock jumps, so every success reads it.
            if totals.error_count + totals.slow_count == 0 && self.clock.is_real() {
                self.error_free_phase.store(closed.pack(), Relaxed);
            }
            let reaches_percent = |count: u64, percent: u32| {
                count > 0 && count * 100 >= totals.call_count * u64::from(percent)
            };
            let is_at_threshold = reaches_percent(totals.error_count, settings.error_percent)
                || reaches_percent(totals.slow_count, settings.slow_percent);
            // Consecutive errors count only towards `min_calls`, so a burst of errors among many
            // successes is still evaluated by its percentage.
            let calls = totals
                .call_count
                .max(self.streak.get_error_count(phase_number).into());
            if is_at_threshold && calls >= settings.min_calls.into() {
                return self
                    .try_transition(config, closed, self.create_open_phase(now))
                    .unwrap_or(Transition::NONE);
            }
            // After changing the flag, read the totals again, to include any call that was counted
            // before it could see the flag.
            if self.is_awaiting_min_calls.load(SeqCst) == is_at_threshold {
                break;
            }
            self.is_awaiting_min_calls.store(is_at_threshold, SeqCst);
        }
        Transition::NONE
    }

    #[cold]
    fn report_probe(
        &self,
        config: &Config<T>,
        phase_token: PhaseToken,
        call_result: CallResult,
        is_slow: bool,
        now: u64,
    ) -> Transition {
        let Phase::HalfOpen {
            started_at_millis: token_started_at_millis,
            admitted_count: token_admitted_count,
            ..
        } = Phase::unpack(phase_token.0)
        else {
            return Transition::NONE;
        };
        while let phase @ Phase::HalfOpen {
            started_at_millis,
            admitted_count,
            success_count,
        } = self.load_phase()
            && started_at_millis == token_started_at_millis
        {
            let next_phase = match call_result {
                CallResult::Success if !is_slow && success_count + 1 >= config.settings.probes => {
                    self.allocate_closed_phase()
                }
                CallResult::Success if !is_slow => Phase::HalfOpen {
                    started_at_millis,
                    admitted_count,
                    success_count: success_count + 1,
                },
                // The opening time is no earlier than this phase's start, so that the next
                // half-open phase starts in a different millisecond.
                CallResult::Success | CallResult::Error => self.create_open_phase(
                    now.max(self.created_at + token_started_at_millis * NANOS_PER_MILLISECOND),
                ),
                _ if token_admitted_count == 0 => break,
                CallResult::Rejection | CallResult::CountedSuccess | CallResult::Neutral => {
                    Phase::HalfOpen {
                        started_at_millis,
                        admitted_count: admitted_count - 1,
                        success_count,
                    }
                }
            };
            if let Some(transition) = self.try_transition(config, phase, next_phase) {
                return transition;
            }
        }
        Transition::NONE
    }
}
