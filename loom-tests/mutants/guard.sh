# shellcheck shell=bash
# Faults in the breaker, the bulkhead and a call's ending.

mutant "a change of state that does not compare" the_probe_is_raced src/guard/circuit.rs \
    'compare_exchange(from.pack(), to.pack(), AcqRel, Acquire)' 'try_update(AcqRel, Acquire, |_| Some(to.pack()))'
mutant "closing does not start a new phase" a_late_result_races src/guard/circuit.rs \
    'self.close_count.fetch_add(1, Relaxed) + 1' 'self.close_count.load(Relaxed)'
mutant "giving up does not mark the call" completion_races_the_timeout src/guard/permit.rs \
    'fetch_or(REPORTED, AcqRel)' 'fetch_or(0, AcqRel)'
mutant "a resize that is not one update" a_resize_races_an_entry src/bulkhead.rs \
    'self.0.try_update(AcqRel, Acquire, resize_word)' 'resize_word(self.0.load(Acquire)).map(|word| self.0.swap(word, AcqRel))'
mutant "a streak that is not lengthened in one update" two_errors_race_to_lengthen src/guard/streak.rs \
    'self.0.try_update(Relaxed, Relaxed, increment_word)' 'increment_word(self.0.load(Relaxed)).map(|word| self.0.swap(word, Relaxed))'
mutant "a late success ends a later streak" late_results_race_a_new_streak src/guard/streak.rs \
    'errors > 0 && owner == phase as u32' 'errors > 0 && owner >= phase as u32'
mutant "a late error takes over a later streak" late_results_race_a_new_streak src/guard/streak.rs \
    '> u32::MAX / 2 => None' '== 0 => None'
