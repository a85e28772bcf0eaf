//! A standalone circuit breaker.

use std::{fmt, mem};

use super::circuit::{CallResult, Circuit, PhaseToken};
use super::error::SettingsError;
use super::outcome::{BreakerState, Event, Listener, Outcome};
use super::settings::BreakerSettings;
use crate::ManualClock;
use crate::clock::Clock;
use crate::memory::{pin, try_pin};

/// A circuit breaker, which denies calls to a dependency while too many of them fail, and probes
/// the dependency until it has recovered. The type is lock-free, `Send` and `Sync`. Every
/// [`Guard`](super::Guard) contains one.
///
/// ```
/// let breaker = limitry::Breaker::new(Default::default())?;
/// while let Some(permit) = breaker.enter() {
///     permit.fail();
/// }
/// assert_eq!(breaker.state(), limitry::BreakerState::Open);
/// # Ok::<(), limitry::SettingsError>(())
/// ```
pub struct Breaker(Circuit<()>);

/// A permit to make one call through a [`Breaker`]. Dropping it records no result, except during a
/// panic, when it records a failure.
#[must_use = "the breaker counts a call only if its result is reported"]
pub struct BreakerPermit<'a> {
    breaker: &'a Breaker,
    phase_token: PhaseToken,
    /// The call's start time in nanoseconds, or `None` if its latency is not needed, which saves a
    /// clock read.
    started_at: Option<u64>,
    /// What remains to be reported if the call succeeds: `Success`, or `CountedSuccess` once the
    /// fast path has counted it.
    unreported_success: CallResult,
}

impl Breaker {
    /// Creates a closed breaker that uses the real clock. Fails if a setting is out of range.
    pub fn new(settings: BreakerSettings) -> Result<Self, SettingsError> {
        settings.validate()?;
        Ok(Self(Circuit::new(settings, (), Clock::real())))
    }

    /// Creates a closed breaker that reads the time from `clock`.
    pub fn with_clock(
        settings: BreakerSettings,
        clock: &ManualClock,
    ) -> Result<Self, SettingsError> {
        settings.validate()?;
        Ok(Self(Circuit::new(settings, (), Clock::manual(clock))))
    }

    /// Calls `listener` at each state transition, on the thread that caused it. The listener should
    /// return quickly.
    #[must_use]
    pub fn with_listener(mut self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.0.listener = Listener::new(move |event, _| listener(event));
        self
    }

    /// Returns a permit to make one call, or `None` if the breaker denies the call.
    #[inline(always)]
    pub fn enter(&self) -> Option<BreakerPermit<'_>> {
        self.try_enter_fast().or_else(|| self.enter_slow_path())
    }

    /// For the C interface: [`enter`](Self::enter) on the inlined fast path. Returns `None` if the
    /// slow path is needed.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_enter_fast(&self) -> Option<BreakerPermit<'_>> {
        let pin = try_pin()?;
        let config = self.0.config.get(&pin);
        let phase_token = self.0.admit_while_closed(config)?;
        let started_at = if self.0.needs_timing(config) {
            Some(self.0.clock.try_now()?)
        } else {
            None
        };
        Some(BreakerPermit {
            breaker: self,
            phase_token,
            started_at,
            unreported_success: CallResult::Success,
        })
    }

    fn enter_slow_path(&self) -> Option<BreakerPermit<'_>> {
        let pin = pin();
        let config = self.0.config.get(&pin);
        let (phase_token, transition) = self.0.admit(config)?;
        let is_timed = self.0.needs_timing(config);
        drop(pin);
        self.0.notify_listener(transition);
        let started_at = is_timed.then(|| self.0.clock.now());
        Some(BreakerPermit {
            breaker: self,
            phase_token,
            started_at,
            unreported_success: CallResult::Success,
        })
    }

    /// Returns the current state.
    pub fn state(&self) -> BreakerState {
        self.0.get_state()
    }

    /// Returns the current settings.
    pub fn settings(&self) -> BreakerSettings {
        self.0.config.get(&pin()).settings
    }

    /// Replaces the settings without blocking concurrent calls. If a setting is out of range,
    /// returns an error and changes nothing.
    pub fn set_settings(&self, settings: BreakerSettings) -> Result<(), SettingsError> {
        settings.validate()?;
        for transition in self.0.replace_settings(settings, (), || ()) {
            self.0.notify_listener(transition);
        }
        Ok(())
    }
}

impl BreakerPermit<'_> {
    /// Reports that the call succeeded.
    #[inline(always)]
    pub fn succeed(self) {
        mem::ManuallyDrop::new(self).succeed_in_place();
    }

    /// For the C interface: [`succeed`](Self::succeed) without moving the permit, which would stall
    /// the processor. The caller must then forget the permit.
    #[doc(hidden)]
    #[inline(always)]
    pub fn succeed_in_place(&mut self) {
        if !self.try_succeed_without_time() {
            let Self {
                breaker,
                phase_token,
                started_at,
                unreported_success,
            } = *self;
            mem::ManuallyDrop::new(Self {
                breaker,
                phase_token,
                started_at,
                unreported_success,
            })
            .succeed_with_time();
        }
    }

    /// For the C interface: [`succeed`](Self::succeed) without a clock read. If this returns true,
    /// the caller must forget the permit.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_succeed_without_time(&self) -> bool {
        self.started_at.is_none()
            && self.unreported_success == CallResult::Success
            && self.breaker.0.try_report_untimed_success(self.phase_token)
    }

    #[inline(never)]
    fn succeed_with_time(&mut self) {
        if !self.try_succeed_fast() {
            self.report(self.unreported_success);
        }
    }

    /// For the C interface: [`succeed`](Self::succeed) on the inlined fast path. If this returns
    /// true, the caller must forget the permit, and otherwise pass it to `succeed`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_succeed_fast(&mut self) -> bool {
        let circuit = &self.breaker.0;
        let (CallResult::Success, Some(pin), Some(now)) =
            (self.unreported_success, try_pin(), circuit.clock.try_now())
        else {
            return false;
        };
        let latency_nanos = self.get_latency_nanos(now);
        let Some(unreported) =
            circuit.report_success_fast(&pin, self.phase_token, latency_nanos, now)
        else {
            return true;
        };
        self.unreported_success = unreported;
        false
    }

    /// Reports that the call failed.
    #[inline]
    pub fn fail(self) {
        mem::ManuallyDrop::new(self).report(CallResult::Error);
    }

    /// Reports that the caller's own deadline ended the call. Returns the outcome that was
    /// recorded: see [`Outcome::CallerDeadline`].
    pub fn caller_deadline(self) -> Outcome {
        let circuit = &self.breaker.0;
        let now = circuit.clock.now();
        let call_result = circuit.classify_caller_deadline(self.get_latency_nanos(now), None, now);
        mem::ManuallyDrop::new(self).report(call_result);
        if call_result == CallResult::Error {
            Outcome::Timeout
        } else {
            Outcome::Cancelled
        }
    }

    #[inline(always)]
    fn get_latency_nanos(&self, now: u64) -> Option<u64> {
        self.started_at
            .map(|started_at| now.saturating_sub(started_at))
    }

    fn report(&self, call_result: CallResult) {
        let circuit = &self.breaker.0;
        let now = circuit.clock.now();
        let transition = circuit.report(
            &pin(),
            self.phase_token,
            call_result,
            self.get_latency_nanos(now),
            now,
        );
        circuit.notify_listener(transition);
    }
}

impl Drop for BreakerPermit<'_> {
    fn drop(&mut self) {
        self.report(if std::thread::panicking() {
            CallResult::Error
        } else {
            CallResult::Neutral
        });
    }
}

impl fmt::Debug for Breaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Breaker")
            .field("state", &self.state())
            .finish()
    }
}
