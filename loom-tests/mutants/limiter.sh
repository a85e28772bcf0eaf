# shellcheck shell=bash
# Faults in the engine and its arithmetic.

mutant "the time is read before the key" a_stopped_check_is_evaluated src/store/table/counter.rs \
    'source.read(now, state)?;' 'let own = map.find(key, pin)?; overflow.unwrap_or(own).read(now, state)?;'
mutant "a head moves on without being closed" a_slice_is_published_during_a_check src/store/table/slot.rs \
    'let closed = close_head(word);' 'let closed = word;'
mutant "a head is stored although the ring has another count" a_slice_is_published_during_a_cancel src/store/table/slot.rs \
    'is_none_or(|found| found == expected)' 'is_none_or(|_| true)'
mutant "a denial trusts ring entries that were overwritten" a_stopped_check_outlasts src/engine/fast/evaluate.rs \
    '|| part.counter.is_current(word)' '|| true'
mutant "an inserting key publishes its overflow bucket's slices" a_stopped_insert_publishes src/store/table/entry.rs \
    'let ring = if word::has_content(entry.word) {' 'let ring = if !entry.is_absent() {'
mutant "a renewal forgets what is in use" two_callers_renew_a_meter src/algorithm/state/convert.rs \
    'self.value = sliding.renumber(timeline, &old.timeline, old_value, &mut self.ring);' \
    'self.value = target.get_idle_value(now);'
mutant "a cancel ignores those behind it" a_cancel_races_the_next_in_the_queue src/algorithm/state/settle.rs \
    '&& queue.has_waiters(self.value, self.now)' '&& queue.has_waiters(self.value, self.now) && false'
mutant "a cancel lands in the next slice" a_slice_is_published_during_a_cancel src/algorithm/sliding/mod.rs \
    'if slice == head.slice {' 'if slice <= head.slice {'
mutant "a late denial is not rolled back" a_rollback_races src/limiter/claim/transaction.rs \
    'if !this.decision.is_allowed() {' 'if false {'
mutant "an interrupted fast path is not rolled back" an_interrupted_fast_path_rolls_back src/engine/dispatch.rs \
    'if let Miss::Interrupted(charges) = miss {' 'if let Miss::Interrupted(charges) = miss && false {'
mutant "a rollback ignores a reset" an_interrupted_fast_path_races_a_reset src/engine/fast/parts.rs \
    'let reset_number = first_counter.get_reset_number();' 'let reset_number = u64::MAX;'
mutant "a settlement leaves the lock-out that its charge caused" a_lockout_starts_during_a_cancel src/engine/settle.rs \
    'if apply(lockout, key, request).is_changed {' 'if true || apply(lockout, key, request).is_changed {'
mutant "a rule change leaves old arrays" a_rule_change_races_a_check src/store/table/rebuild.rs \
    'head.generation.version < version' 'head.generation.version > version'
mutant "a reset stores no marker" a_reset_is_stopped src/engine/update.rs \
    'state.reset(counter.allocate_reset_number());' 'state.clear_usage();'
mutant "a cancel ignores a reset's marker" a_reset_races_a_cancel src/algorithm/state/settle.rs \
    'self.reset.number > settlement.reset_number' 'false'
mutant "a key's record loses its reset marker" a_reset_of_a_key_races src/algorithm/record.rs \
    'if now < expires_at {' 'if now > expires_at {'
mutant "a cancel ignores a reset of all keys" a_reset_of_all_keys_races src/store/table/counter.rs \
    'entry.own.generation.reset_number > reset_number' 'entry.own.generation.reset_number > reset_number && false'
mutant "a fast reservation does not note the reset number" a_reservation_races_a_reset_of_its_key src/engine/fast/single.rs \
    'let reset_number = counter.get_reset_number();' 'let reset_number = u64::MAX;'
mutant "a reservation during a reset of all keys is not void" a_reservation_races_a_reset_of_all src/store/table/mod.rs \
    'if self.running_resets.load(Acquire) == 0 {' 'if true {'
mutant "the start of a lock-out does not read the rates again" a_lockout_starts_during_a_cancel src/engine/general.rs \
    'if is_started {' 'if is_started && false {'
mutant "a lock-out starts with no fence" a_lockout_starts_during_a_cancel src/engine/general.rs \
    'fence(SeqCst);' ''
mutant "a fast settlement reads the lock-out with no fence" a_lockout_starts_during_a_cancel src/engine/settle.rs \
    $'fence(SeqCst);\n    let is_lockout_inactive' 'let is_lockout_inactive'
mutant "a general settlement reads the lock-out with no fence" a_lockout_starts_during_a_cancel src/engine/settle.rs \
    $'fence(SeqCst);\n    for (index' 'for (index'
mutant "a fast settlement does not read the lock-out" a_lockout_starts_during_a_cancel src/engine/settle.rs \
    'is_lockout_inactive() == Some(true)' 'is_lockout_inactive() == Some(true) || true'
mutant "a lock-out misses a settlement of a part of its shortfall" a_lockout_starts_during_the_first src/engine/general.rs \
    '(1..evaluation.shortfall).contains(&rates.shortfall)' 'false'
mutant "a second denial lengthens a lock-out" two_denials_start_one_lockout src/engine/update.rs \
    $'state.start_lockout(cause);\n                    update.is_changed = true;\n                }' \
    $'state.start_lockout(cause);\n                } else {\n state.charge(1);\n }\n update.is_changed = true;'
mutant "a cancelled range at the end of a queue is not returned" neighbours_in_a_queue src/algorithm/state/settle.rs \
    $'self.shorten_queue();\n                    return true;' 'return true;'
mutant "a cell's lost swap counts as done" two_ranges_are_cancelled src/store/table/single.rs \
    $'Record::free(new_word);\n                return Err(CounterError::Raced);' \
    $'Record::free(new_word);\n                return Ok(());'
mutant "a cancelled range is returned from before a new reservation" a_cancelled_range_is_returned src/store/table/word.rs \
    'state.compare_exchange(word, next, AcqRel, Relaxed).is_ok()' '{ state.swap(next, AcqRel); word != 1 }'
mutant "a lower rule forgets what it caps" a_lower_rule_races src/algorithm/state/convert.rs \
    'add_capped(old_usage - self.get_usage(),' 'add_capped(0.0,'
mutant "an overflow bucket's key is not read again" a_call_is_stopped_on_an_overflow src/store/table/counter.rs \
    '|| entry.own.is_unchanged()' '|| true'
mutant "a settlement in a past slice leaves that slice's count" a_settlement_in_a_past_slice_races_the_end src/algorithm/sliding/mod.rs \
    'set_slice_count(ring, slice, count - amount);' 'set_slice_count(ring, slice, count);'
mutant "a refund takes what a settlement in a past slice returns" a_settlement_in_a_past_slice_races_a_refund src/algorithm/sliding/mod.rs \
    'value - amount.min(get_own_count(head, ring))' 'value - amount.min(head.count)'
mutant "a permit's release that loses its race is dropped" a_permit_release_races_a_rebuild src/store/table/permits.rs \
    'if !try_release_permit(map, key) {' 'if !try_release_permit(map, key) && false {'
mutant "the loser of a permit keeps its tokens" the_loser_of_the_last_permit src/engine/dispatch.rs \
    'settle(counters, key, &charges.to_undo_token(call.cost), call.cost);' \
    'settle(counters, key, &charges.to_undo_token(call.cost), 0);'
mutant "the general path keeps the charges of a denied call" the_general_path_rolls_back src/engine/general.rs \
    'settle(counters, key, &admission.undo, cost);' ''
mutant "several rules deny at a time from before their words" a_stopped_call_under_two_rules src/engine/fast/parts.rs \
    'let mut combined = Decision::UNLIMITED;' \
    'for (part, word) in readings.iter_mut().flatten() {
        *word = part.counter.read_word(part.key, context.get_pin()).ok_or(Miss::General)?;
    }
    let mut combined = Decision::UNLIMITED;'
