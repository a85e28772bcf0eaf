//! Races in choosing which of a key's records in a host file holds a counter's state.

use std::sync::Arc;

use limitry_loom::{Operation, Process};

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, check_without_pin_fences, create_fixture, get_deep_bound};

/// Enough for each of a key's records to find a slot.
const MAX_KEYS: usize = 100;
/// Two counters with one home.
const PLANS: [&str; 2] = ["fixed-window 2/h", "fixed-window 2/day"];

type Host = Fixture<Vec<Process>>;

fn create_host(plans: &[&str], start_second: impl FnOnce(&Process) -> Process) -> Arc<Host> {
    create_fixture(|clock| {
        let first = Process::new(plans, MAX_KEYS, clock);
        let second = start_second(&first);
        vec![first, second]
    })
}

impl Host {
    fn try_consume(&self, process: usize, plan_index: usize) -> u64 {
        self.limiter[process]
            .run(plan_index, 0, Operation::Check(1))
            .is_allowed()
            .into()
    }

    fn get_remaining(&self, process: usize, plan_index: usize) -> u64 {
        self.limiter[process]
            .run(plan_index, 0, Operation::Peek(0))
            .remaining()
    }
}

#[test]
fn two_counters_race_for_one_home() {
    check_without_pin_fences(2, || {
        let host = create_host(&PLANS, |first| first.start_another(&PLANS));
        let other = host.spawn(|host| host.try_consume(0, 0));
        assert_eq!(host.try_consume(1, 1) + other.join().unwrap(), 2);
        assert_eq!([host.get_remaining(1, 0), host.get_remaining(0, 1)], [1, 1]);
    });
}

#[test]
fn a_counter_gets_two_salts_while_its_home_expires() {
    check_without_pin_fences(get_deep_bound(2), || {
        let plans = ["fixed-window 1/500ms", "fixed-window 1/h"];
        let host = create_host(&plans, |first| first.start_another(&plans));
        assert_eq!(host.try_consume(0, 0), 1);
        // Until 500 ms, the second counter gets its private salt, and after that its home.
        let early = host.spawn(|host| host.try_consume(0, 1));
        let late_count = host.set_time(500).try_consume(1, 1);
        let admitted_count = early.join().unwrap() + late_count;
        assert_eq!(admitted_count + host.try_consume(0, 1), 1);
        assert_eq!(host.try_consume(1, 1), 0);
    });
}

#[test]
fn two_processes_start_a_counter_from_its_predecessor() {
    check_model(2, || {
        let host = create_fixture(|clock| {
            let old = Process::new(&["fixed-window 4/h"], MAX_KEYS, clock);
            assert!(old.run(0, 0, Operation::Check(1)).is_allowed());
            vec![
                old.reload(&["fixed-window 4/day"]),
                old.reload(&["fixed-window 4/day"]),
                old,
            ]
        });
        let other = host.spawn(|host| host.try_consume(0, 0));
        assert_eq!(host.try_consume(1, 0) + other.join().unwrap(), 2);
        assert_eq!(host.get_remaining(0, 0), 1);
        // A process that has not reloaded counts the first token, and neither of the later ones.
        assert_eq!(host.get_remaining(2, 0), 3);
    });
}

#[test]
fn a_counter_is_retired_while_an_old_process_charges_it() {
    check_without_pin_fences(2, || {
        let host = create_host(&["fixed-window 4/h"], |first| {
            first.reload(&["fixed-window 4/day"])
        });
        assert_eq!(host.try_consume(0, 0), 1);
        let old = host.spawn(|host| host.try_consume(0, 0));
        assert_eq!(host.try_consume(1, 0) + old.join().unwrap(), 2);
        // Each counter has the first token and its own process's.
        assert!(host.get_remaining(0, 0) <= 2 && host.get_remaining(1, 0) <= 2);
    });
}

#[test]
fn a_process_is_stopped_at_each_step_of_choosing_a_salt() {
    stop_at_each_step::<Vec<Process>>(
        || create_host(&PLANS, |first| first.start_another(&PLANS)),
        [
            |host| assert_eq!(host.try_consume(0, 0), 1),
            |host| assert_eq!(host.try_consume(1, 1) + host.try_consume(1, 0), 2),
            |host| assert_eq!([host.get_remaining(1, 0), host.get_remaining(0, 1)], [0, 1]),
        ],
    );
}
