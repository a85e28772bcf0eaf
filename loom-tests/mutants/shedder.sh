# shellcheck shell=bash
# Faults in the load shedder, the retry budget and pauses.

mutant "a shedder's release looks for waiters with no ordering" shedder::a_release_races_an_arrival src/shedder/state.rs \
    'self.waiters.has_waiters_after_release()' 'self.waiters.has_waiters()'
mutant "a shedder's release wakes no waiter" shedder::a_release_races_an_arrival src/shedder/state.rs \
    $'        self.waiters.notify(());\n    }\n\n    fn apply' $'    }\n\n    fn apply'
mutant "a shedder's waiter is admitted without a permit" shedder::two_arrivals_take_one_permit src/shedder/state.rs \
    'WaitStatus::Ready if self.try_take_permit() =>' 'WaitStatus::Ready if self.try_take_permit() || true =>'
mutant "a retry is withdrawn in two steps" shedder::two_retries_race_for_the_budget src/guard/retry.rs \
    'self.0.try_update(Relaxed, Relaxed, add_retry).is_ok()' \
    'add_retry(self.0.load(Relaxed)).map(|used| self.0.store(used, Relaxed)).is_some()'
mutant "a shorter pause replaces a longer one" lockout::two_pauses_overlap src/algorithm/state/mod.rs \
    'duration_nanos > 0 && value > self.value' 'duration_nanos > 0'
