# shellcheck shell=bash
# Faults in the host's file.

mutant "an insert that does not look for another" a_key_is_inserted_in_two_slots src/store/host/map.rs \
    'Some(inserting) if self.is_only_slot(key, inserting)' 'Some(inserting) if true || self.is_only_slot(key, inserting)'
mutant "an insert with no fence" a_key_is_inserted_in_two_slots src/store/host/map.rs \
    $'fence(SeqCst);\n        let mut is_earlier' 'let mut is_earlier'
mutant "an overflow bucket is charged without reading the key again" a_key_gets_a_slot_while src/store/host/counter/mod.rs \
    'let Some(Address::Own(salt) | Address::Predecessor { salt, .. }) = entry.address else {' \
    'let Some(Address::Own(salt) | Address::Predecessor { salt, .. }) = entry.address.filter(|_| entry.location != Location::Overflow) else {'
mutant "a body that is replaced without freezing it" a_body_is_replaced src/store/host/map.rs \
    'body.1 >= FROZEN || swap_first' 'true || swap_first'
mutant "a cancel that ignores a reset" a_reset_races_another src/store/host/counter/mod.rs \
    'self.file.allocate_serial().wrapping_add(1)' 'self.file.allocate_serial()'
mutant "a record that went to another counter is charged" two_counters_race_for_one_home src/store/host/counter/mod.rs \
    'if is_unexpected' 'if is_unexpected && false'
mutant "a counter loses its private record" a_process_is_stopped_at_each_step_of_choosing_a_salt src/store/host/placement.rs \
    '(None, Some(_)) => return Address::Own(self.private_salt),' '(None, Some(_)) => return Address::Own(self.retired_salt),'
mutant "a charge does not look its salt up again" a_counter_gets_two_salts src/store/host/counter/mod.rs \
    'Address::Split(_) => true,' 'Address::Split(_) => false,'
mutant "a predecessor is copied after it has changed" two_processes_start_a_counter src/store/host/counter/records.rs \
    '.entry.is_same_as(source.entry) {' '.entry.is_same_as(source.entry) && false {'
mutant "a predecessor is converted without a retired copy" a_counter_is_retired src/store/host/counter/mod.rs \
    'self.copy_record(source, retired_key, pin)' 'self.copy_record(source, !retired_key, pin)'
mutant "a copy keeps the tag of a body that was replaced" a_copy_is_stopped src/store/host/map.rs \
    'if pair.0 & KIND_MASK != WIDE || slot.load() == pair {' 'if true || slot.load() == pair {'
mutant "the catalog is copied before the keys" a_copy_is_stopped src/store/host/copy.rs \
    $'            Self::get_catalog_map,\n        ] {' $'            Self::get_catalog_map,\n        ].into_iter().rev() {'
mutant "a skew is not verified after it is stored" the_wall_clock_steps_back src/store/host/skew.rs \
    'self.memory[SKEW_CELL].compare_and_swap(old, (compute_checksum(&[word]), word));' 'if self.memory[SKEW_CELL].compare_and_swap(old, (compute_checksum(&[word]), word)) { return; }'
mutant "a counter keeps a generation with the old skew" a_process_is_stopped_at_each_step_of_correcting src/store/host/counter/mod.rs \
    'if generation.skew == file.get_skew(self.rule)' 'if true'
mutant "an abandoned insert is taken for a named record" a_named_record_is_updated src/store/host/catalog.rs \
    'if (has_record(key) ||' 'if (map.contains(key) ||'
