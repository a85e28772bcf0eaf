# shellcheck shell=bash
# Faults in the key table.

mutant "a swap that does not compare" the_last_token_is_raced src/store/table/word.rs \
    'state.compare_exchange(word, next, AcqRel, Relaxed).is_ok()' '{ state.swap(next, AcqRel); word != 1 }'
mutant "a swap that does not publish the ring" two_slices_roll_over src/store/table/word.rs \
    'compare_exchange(word, next, AcqRel,' 'compare_exchange(word, next, crate::sync::Acquire,'
mutant "a lost insert keeps its count" one_key_is_inserted_twice src/store/table/entry.rs \
    'self.counts.keys.fetch_sub(1, Relaxed);' ''
mutant "a lost claim uses the slot" two_keys_race_for_one_slot src/store/table/array.rs \
    'Err(key) => key == fingerprint,' 'Err(_) => true,'
mutant "a key is copied without freezing it" a_check_races_growth src/store/table/rebuild.rs \
    '.fetch_or(FROZEN, AcqRel)' '.fetch_or(0, AcqRel)'
mutant "a late delivery overwrites" a_check_races_growth src/store/table/rebuild.rs \
    'compare_exchange(UNSET, delivered, AcqRel, Acquire)' 'try_update(AcqRel, Acquire, |_| Some(delivered))'
mutant "empty slots are left open" an_insert_races_the_rebuild src/store/table/rebuild.rs \
    'Probe::Vacant(slot) => _ = array.seal(slot),' 'Probe::Vacant(_) => return Ok(()),'
mutant "a second rebuild replaces the first" two_rebuilds_run_at_once src/store/table/rebuild.rs \
    '.compare_exchange(ptr::null_mut(), array, AcqRel, Acquire)' '.try_update(AcqRel, Acquire, |_| Some(array))'
mutant "a key is dropped before it has become idle" a_check_races_expiry src/store/table/rebuild.rs \
    'value <= bound.max_first_value' 'value - 2 <= bound.max_first_value'
mutant "an idle key's slot is given twice" a_full_table_reuses src/store/table/sweep.rs \
    'idle_word & !HELD;' 'idle_word;'
mutant "a chunk belongs to the thread that took it" a_thread_is_stopped_mid_rebuild src/store/table/rebuild.rs \
    'head.forwarded_chunk_count.load(Acquire)' 'head.forwarded_chunk_count.fetch_add(1, AcqRel)'
mutant "a key that arrives under the old rule is not converted" a_key_arrives_mid_rule_change src/store/table/slot.rs \
    'std::ptr::eq(self.generation, source.generation);' 'true;'
mutant "an inserting key ignores its overflow bucket" an_insert_is_stopped_in_a_full src/store/table/counter.rs \
    'let source = overflow.unwrap_or(own);' \
    'let source = overflow.filter(|_| location != Location::Inserting).unwrap_or(own);'
mutant "a conversion on the fast path forgets the usage" a_conversion_races_a_check src/store/table/counter.rs \
    'Some((converted, converted > meter.get_idle_value(now)))' 'Some((converted.min(meter.get_idle_value(now)), false))'
mutant "a conversion that loses its swap counts as done" two_threads_make_the_same_conversion src/engine/fast/single.rs \
    '.map_err(|_| Miss::General)' '.or(Ok(()))'
mutant "a reload keeps a word's meter index" a_conversion_races_a_reload src/store/table/slot.rs \
    'std::ptr::eq(self.generation, source.generation);' 'true;'
mutant "a cell is copied without freezing it" a_cell_is_replaced_during src/store/table/single.rs \
    'from.word.fetch_or(FROZEN, AcqRel)' 'from.word.fetch_or(0, AcqRel)'
mutant "a late delivery to a cell overwrites" two_callers_renew_a_meter src/store/table/single.rs \
    'compare_exchange(UNSET, delivered, AcqRel, Acquire)' 'try_update(AcqRel, Acquire, |_| Some(delivered))'
mutant "a conversion's record overwrites another plan's charge" two_plans_convert_one_key src/store/table/entry.rs \
    'word::compare_and_swap(array.get_state_word(index), old_word, new_word)' \
    'word::compare_and_swap(array.get_state_word(index), array.get_state_word(index).load(Acquire), new_word)'
mutant "a lost insert under another plan counts as done" a_new_key_is_inserted_under_two_plans src/store/table/entry.rs \
    'self.counts.keys.fetch_sub(1, Relaxed);' 'self.counts.keys.fetch_sub(1, Relaxed); return Ok(());'
mutant "a dropped key keeps its count" an_idle_key_is_converted src/store/table/rebuild.rs \
    'if word::is_counted(word) {' 'if false {'
mutant "a record is copied without freezing it" a_record_is_replaced_during_a_rebuild src/store/table/rebuild.rs \
    '.fetch_or(FROZEN, AcqRel)' '.fetch_or(0, AcqRel)'
mutant "the sweep's refresh overwrites a charge" the_sweep_refreshes_a_record src/store/table/sweep.rs \
    'self.swap_word(array, slot, word, next);' 'self.swap_word(array, slot, array.get_state_word(slot).load(Acquire), next);'
mutant "a cell's record is copied without freezing it" a_cells_record_is_replaced src/store/table/single.rs \
    'from.word.fetch_or(FROZEN, AcqRel)' 'from.word.fetch_or(0, AcqRel)'
mutant "an array of an old generation takes new keys" a_shard_is_opened_during_a_reset src/store/table/entry.rs \
    'if ptr::eq(generation, &*array.generation) {' 'if ptr::eq(generation, &*array.generation) || true {'
mutant "the sweep's mark overwrites a new permit" the_sweep_marks_a_key_while_it_takes src/store/table/sweep.rs \
    'word::compare_and_swap(array.get_state_word(slot), word, UNUSED_PERMIT_VALUE);' 'array.get_state_word(slot).store(UNUSED_PERMIT_VALUE, Relaxed);'
mutant "fast insert: a lost one keeps its count" one_key_is_inserted_twice src/store/table/insert.rs \
    'self.counts.keys.fetch_sub(1, Relaxed);' ''
mutant "fast insert: it replaces a word that was charged after its time" a_stopped_insert_finds_its_key_released src/store/table/insert.rs \
    'meter.is_known_idle(value, now)' 'meter.is_known_idle(value, now) || true'
mutant "fast insert: it ignores that its key was dropped after its time" a_stopped_insert_finds_its_key_dropped src/store/table/insert.rs \
    '|| now < array.drop_bound.time' ''
mutant "fast insert: an array of an old generation takes it" an_insert_finds_an_array_from_before src/store/table/insert.rs \
    'if !is_current_generation' 'if !is_current_generation && false'
mutant "fast advance: the head is not closed" a_slice_is_published_during_a_check src/store/table/slot.rs \
    'word = self.close_head_for(word, new_word)?;' 'word |= 0;'
mutant "fast conversion: it uses a time from before its word" a_stopped_conversion_refills_nothing src/engine/fast/parts.rs \
    'now = context.get_time(counter)?;' 'now += 0;'
mutant "fast overflow: a lost swap counts as done" two_keys_race_for_the_last_token_of src/store/table/counter.rs \
    'commit_swap(bucket_swap) {' 'commit_swap(bucket_swap) && false {'
mutant "fast overflow: its key is not read again" a_call_is_stopped_on_an_overflow src/store/table/counter.rs \
    '= bucket.entry.own.is_unchanged();' '= bucket.entry.own.is_unchanged() || true;'
mutant "fast refund: a lost swap counts as done" a_refund_races_a_check src/engine/settle.rs \
    'is_stored.then_some(' '(is_stored || true).then_some('
mutant "an insert that loses a link keeps the winner's value" append_map::two_threads_insert_keys_with_one_hash src/append_map.rs \
    'if node.hash == hash && is_match(&node.value) {' 'if node.hash == hash {'
