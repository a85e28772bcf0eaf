# shellcheck shell=bash
# Faults in freeing memory.

mutant "garbage ignores pins" a_stopped_reader_keeps src/memory/collect.rs \
    'safe_epoch <= min_pinned_epoch' 'safe_epoch <= min_pinned_epoch.max(safe_epoch)'
mutant "a pin has no fence" an_array_is_freed_only src/memory/pin.rs \
    'process::run_reader_fence();' ''
mutant "a page's last free does not follow the others" a_page_is_closed src/memory/pool.rs \
    'fetch_sub(bytes, AcqRel)' 'fetch_sub(bytes, Relaxed)'
mutant "a page that lost the race is kept" a_page_is_closed src/memory/pool.rs \
    'Some((block, P::get_page_size() - CACHE_LINE_BYTES))' 'None'
mutant "a run's next use does not follow its last" runs_are_taken src/memory/runs.rs \
    'fetch_or(mask, Release)' 'fetch_or(mask, Relaxed)'
mutant "a run is taken without all its pages" runs_are_taken src/memory/runs.rs \
    'starts &= starts >> shift;' ''
mutant "a region that lost the race is kept" runs_are_taken src/memory/runs.rs \
    'P::unmap(start, header_bytes + unit_count * unit_bytes);' ''
mutant "two threads keep their own lazy values" two_threads_create_a_lazy_value src/memory/lazy.rs \
    'compare_exchange(ptr::null_mut(), created, AcqRel, Acquire)' 'try_update(AcqRel, Acquire, |_| Some(created))'
mutant "a push does not publish its value" a_stack_is_emptied src/memory/stack.rs \
    'try_update(Release, Relaxed,' 'try_update(Relaxed, Relaxed,'
mutant "a push drops the values below it" a_stack_is_emptied src/memory/stack.rs \
    '(*node).next = top' '(*node).next = top.with_addr(0)'
mutant "a replaced value is freed at once" the_latest_value_is_replaced src/memory/latest.rs \
    'retire(old, size_of::<T>());' 'drop(Block::from_raw(old));'
mutant "a replaced record is freed at once" two_threads_replace_one_record src/store/table/entry.rs \
    'self.retire(record, bytes);' 'drop(crate::memory::Block::from_raw(record));'
mutant "two arrays share a record" a_record_outlives_the_array src/store/table/slot.rs \
    'has_no_ring && Record::from_word(word).is_none()' 'has_no_ring'
