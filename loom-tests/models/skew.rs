//! Two processes correct a host file's skew, and convert a key to the windows that follow from it.

use std::sync::Arc;
use std::time::Duration;

use limitry_loom::{Operation, Process};
use loom::sync::Mutex;

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, create_fixture};

const RULE: &str = "fixed-window 3/h";
const SKEW: Duration = Duration::from_mins(20);
/// After this long, each process compares its generation's skew with the file's.
const TICK_MILLIS: u64 = 1000;

type Host = Fixture<[Process; 2]>;

/// Key 0 has used one token, with no skew.
fn create_host() -> Arc<Host> {
    let host = create_fixture(|clock| {
        let first = Process::with_skew(&[RULE], 3, clock);
        let second = first.start_another(&[RULE]);
        [first, second]
    });
    assert!(host.limiter[0].run(0, 0, Operation::Check(1)).is_allowed());
    host.set_time(TICK_MILLIS);
    host
}

/// Returns the time from the file's start to the end of the window in which key 0 is used up.
fn get_window_end(process: &Process) -> Option<Duration> {
    let wait = process.run(0, 0, Operation::Check(3)).retry_after()?;
    Some(wait + Duration::from_millis(TICK_MILLIS))
}

fn correct_and_consume(process: &Process) {
    process.correct_skew(|| SKEW);
    assert!(process.run(0, 0, Operation::Check(1)).is_allowed());
}

fn verify_usage_and_window(host: &Host) {
    for process in &host.limiter {
        assert_eq!(process.run(0, 0, Operation::Peek(0)).remaining(), 0);
        assert_eq!(
            get_window_end(process),
            Some(Duration::from_hours(1) - SKEW)
        );
    }
}

#[test]
fn the_wall_clock_steps_back_during_a_correction() {
    check_model(3, || {
        let host = create_host();
        let skew = Arc::new(Mutex::new(SKEW));
        let other = host.spawn({
            let skew = skew.clone();
            move |host| {
                *skew.lock().unwrap() = Duration::ZERO;
                host.limiter[1].correct_skew(|| *skew.lock().unwrap());
            }
        });
        host.limiter[0].correct_skew(|| *skew.lock().unwrap());
        other.join().unwrap();
        assert_eq!(
            get_window_end(&host.limiter[1]),
            Some(Duration::from_hours(1))
        );
    });
}

#[test]
fn a_process_is_stopped_at_each_step_of_correcting_the_skew() {
    stop_at_each_step::<[Process; 2]>(
        create_host,
        [
            |host| correct_and_consume(&host.limiter[0]),
            |host| correct_and_consume(&host.limiter[1]),
            verify_usage_and_window,
        ],
    );
}
