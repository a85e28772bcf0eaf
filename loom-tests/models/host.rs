//! Processes on one host's file, which has two slots for keys. Each key may be in either.

use std::sync::Arc;

use limitry_loom::{Operation, Process};

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, check_without_pin_fences, create_fixture};

const TWO_SLOTS_MAX_KEYS: usize = 3;

/// The second process has its own rule.
type Host = Fixture<[Process; 2]>;

fn create_host(first: &str, second: &str) -> Arc<Host> {
    create_fixture(|clock| {
        let first = Process::new(&[first], TWO_SLOTS_MAX_KEYS, clock);
        let second = first.start_another(&[second]);
        [first, second]
    })
}

impl Host {
    fn reset_key(&self, process: usize, key: u64) {
        let _ = self.limiter[process].run(0, key, Operation::Reset);
    }

    fn acquire_permit(&self, process: usize, key: u64) -> bool {
        self.limiter[process]
            .run(0, key, Operation::Enter(1))
            .is_allowed()
    }

    /// Returns the tokens that were admitted.
    fn try_consume(&self, process: usize, key: u64, cost: u64) -> u64 {
        u64::from(
            self.limiter[process]
                .run(0, key, Operation::Check(cost))
                .is_allowed(),
        ) * cost
    }

    fn get_remaining(&self, process: usize, key: u64) -> u64 {
        self.limiter[process]
            .run(0, key, Operation::Check(0))
            .remaining()
    }
}

#[test]
fn a_key_is_inserted_in_two_slots_while_one_becomes_vacant() {
    check_without_pin_fences(3, || {
        let host = create_host("token-bucket 1/s", "token-bucket 1/s");
        assert_eq!(host.try_consume(0, 0, 1), 1);
        // At first only the second slot is vacant, and then the first has been idle for long
        // enough.
        for process in 0..2 {
            _ = host.set_time(1900).try_consume(process, 0, 0);
        }
        let early = host.spawn(|host| host.try_consume(0, 1, 1));
        let late = host.set_time(2000).try_consume(1, 1, 1);
        assert_eq!(early.join().unwrap() + late, 1);
    });
}

#[test]
fn a_slot_is_taken_while_its_key_consumes() {
    check_model(3, || {
        let host = create_host("fixed-window 1/s", "fixed-window 1/s");
        assert_eq!(host.try_consume(0, 0, 1) + host.try_consume(0, 1, 1), 2);
        host.set_time(1000);
        for process in 0..2 {
            _ = host.try_consume(process, 0, 0);
        }
        let old = host.spawn(|host| host.try_consume(0, 0, 1));
        assert_eq!(host.try_consume(1, 2, 1) + old.join().unwrap(), 2);
        assert_eq!([host.get_remaining(0, 0), host.get_remaining(0, 2)], [0, 0]);
    });
}

#[test]
fn a_key_gets_a_slot_while_it_consumes_from_an_overflow_bucket() {
    check_without_pin_fences(2, || {
        let host = create_host("token-bucket 1/s", "token-bucket 1/s");
        assert_eq!(host.try_consume(0, 0, 1) + host.try_consume(0, 1, 1), 2);
        host.set_time(999);
        let in_overflow = host.spawn(|host| host.try_consume(0, 2, 1));
        let in_slot = host.set_time(1000).try_consume(1, 2, 1);
        assert!(in_overflow.join().unwrap() + in_slot <= 1);
    });
}

#[test]
fn a_body_is_replaced_while_its_first_word_is_charged() {
    check_model(3, || {
        let host = create_host("sliding-window 9/h", "sliding-window 10/h");
        assert_eq!(
            host.try_consume(0, 0, 1) + host.set_time(400_000).try_consume(0, 0, 1),
            2
        );
        let in_place = host.spawn(|host| host.try_consume(0, 0, 1));
        assert_eq!(host.try_consume(1, 0, 1) + in_place.join().unwrap(), 2);
        assert_eq!(host.get_remaining(1, 0), 6);
    });
}

#[test]
fn a_reset_races_another_process_that_cancels() {
    check_model(3, || {
        let host = create_host("fixed-window 2/h", "fixed-window 2/h");
        let reservation = host.limiter[0].reserve(0, 2);
        let cancel = host.spawn(|host| host.limiter[0].cancel(reservation));
        host.reset_key(1, 0);
        assert_eq!(host.try_consume(1, 0, 2), 2);
        cancel.join().unwrap();
        assert_eq!(host.get_remaining(1, 0), 0);
    });
}

#[test]
fn two_processes_race_for_the_last_permit() {
    check_model(3, || {
        let host = create_host("in-flight 2", "in-flight 2");
        assert!(host.acquire_permit(0, 0));
        let first = host.spawn(|host| host.acquire_permit(0, 0));
        assert_ne!(host.acquire_permit(1, 0), first.join().unwrap());
    });
}

/// A process that has stopped permanently is modelled as one that resumes only after the others
/// have finished.
#[test]
fn a_process_is_stopped_at_each_step_of_a_new_key() {
    for rule in ["token-bucket 3/h", "sliding-window 3/h"] {
        stop_at_each_step::<[Process; 2]>(
            move || create_host(rule, rule),
            [
                |host| _ = host.try_consume(0, 0, 1),
                |host| {
                    assert!(
                        (2..=3).contains(&(0..4).map(|_| host.try_consume(1, 0, 1)).sum::<u64>())
                    );
                    // The stopped process has leaked no slot: a key with its own slot can be reset.
                    assert_eq!(host.set_time(5000).try_consume(1, 1, 3), 3);
                    host.reset_key(1, 1);
                    assert_eq!(host.get_remaining(1, 1), 3);
                },
                |host| assert_eq!([host.get_remaining(1, 0), host.get_remaining(1, 1)], [0, 3]),
            ],
        );
    }
}

#[test]
fn a_process_is_stopped_at_each_step_of_starting_with_a_new_rule() {
    for algorithm in ["token-bucket", "sliding-window"] {
        let start = move || {
            let host = create_host(&format!("{algorithm} 2/h"), &format!("{algorithm} 9/h"));
            assert_eq!(
                host.try_consume(1, 0, 3) + host.set_time(360_000).try_consume(1, 0, 3),
                6
            );
            host
        };
        let bucket: fn(&Host) = |host| {
            assert_eq!(
                host.limiter[0]
                    .start_another(&["token-bucket 3/h"])
                    .run(0, 0, Operation::Check(0))
                    .remaining(),
                0
            )
        };
        let window: fn(&Host) = |host| {
            assert_eq!(
                host.limiter[0]
                    .start_another(&["sliding-window 3/h"])
                    .run(0, 0, Operation::Check(0))
                    .remaining(),
                0
            )
        };
        let stopped = if algorithm == "token-bucket" {
            bucket
        } else {
            window
        };
        stop_at_each_step::<[Process; 2]>(
            start,
            [
                stopped,
                |host| {
                    assert_eq!(
                        (
                            host.try_consume(0, 0, 1),
                            (0..9).map(|_| host.try_consume(1, 0, 1)).sum::<u64>()
                        ),
                        (0, 3)
                    )
                },
                |host| assert_eq!([host.get_remaining(0, 0), host.get_remaining(1, 0)], [0, 0]),
            ],
        );
    }
}

#[test]
fn a_named_record_is_updated_after_an_abandoned_insert_of_its_first_key() {
    check_model(0, || {
        let process = &create_host("token-bucket 1/s", "token-bucket 1/s").limiter[0];
        let name_key = 0x1234_5678_9abc_def1;
        process.write_under_second_key(name_key, 7);
        process.abandon_insert(name_key);
        assert_eq!(process.increment_name_record(name_key), Some(8));
    });
}
