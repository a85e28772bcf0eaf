# shellcheck shell=bash
# Faults in the queue of callers that wait for a permit.

mutant "a new waiter tries without a fence" waiters::a_release_races_a_new_waiter src/wait_queue.rs \
    $'fence(SeqCst);\n        Waiter {' 'Waiter {'
mutant "a release looks for waiters without a fence" waiters::a_release_races_a_new_waiter src/wait_queue.rs \
    $'key: K) {\n        fence(SeqCst);' 'key: K) {'
mutant "a new waiter does not try" waiters::a_guards_release_races_a_new_waiter src/wait_queue.rs \
    'is_notified: true' 'is_notified: false'
mutant "a cancelled waiter keeps its notification" waiters::a_release_races_the_first_waiters_cancellation src/wait_queue.rs \
    'if was_first {' 'if was_first && false {'
mutant "a guard's release looks for waiters with no ordering" waiters::a_guards_release_races_a_new_waiter src/guard/permit.rs \
    'permit_waiters.has_waiters_after_release()' 'permit_waiters.has_waiters()'
mutant "an opening breaker wakes no waiter" waiters::the_breakers_opening_races_a_new_waiter src/guard/guard_core.rs \
    'if transition.is_opening() {' 'if transition.is_opening() && false {'
mutant "taking a permit does not publish the start time" waiters::a_rejection_races_the_admission src/bulkhead.rs \
    'self.0.try_update(AcqRel, Acquire, increment_used)' 'self.0.try_update(Acquire, Acquire, increment_used)'
