//! Compares the time of a successful guarded call with the peers' times.

use std::hint::black_box;

use failsafe::CircuitBreaker;
use limitry::{Breaker, Guard};
use limitry_benches::contender::Contender;
use limitry_benches::report::{find_min, print_comparison, report_min_target};
use limitry_benches::timing::{Timer, is_selected};

fn run_work() -> Result<u8, ()> {
    black_box(Ok(1))
}

fn main() {
    let mut timer = Timer::default();
    let loads = ["guards".to_owned()];
    if is_selected(&loads[0]) {
        let requests = &[(); 1 << 16];
        let breaker = Breaker::new(Default::default()).expect("the defaults are invalid");
        let guard = Guard::new(Default::default()).expect("the defaults are invalid");
        let recloser = recloser::Recloser::default();
        let failsafe = failsafe::Config::new().build();
        let call_through_breaker = |(): &()| {
            breaker
                .enter()
                .is_some_and(|permit| run_work().map(|_| permit.succeed()).is_ok())
        };
        timer.measure(
            &loads[0],
            &mut [
                Contender::new("breaker", requests, true, call_through_breaker),
                Contender::new("recloser", requests, true, |()| {
                    recloser.call(run_work).is_ok()
                }),
                Contender::new("guard", requests, true, |()| {
                    guard.call(|_| run_work()).is_ok()
                }),
                Contender::new("failsafe", requests, true, |()| {
                    failsafe.call(run_work).is_ok()
                }),
                Contender::new("pool", &requests[..1000], true, |()| {
                    guard.submit(|_| run_work()).collect().is_ok()
                }),
            ],
        );
    }
    let [breaker] = print_comparison(&timer, "Breaker", &loads, "breaker", ["recloser"]);
    report_min_target(
        "Speed over recloser, one thread",
        breaker.first().copied(),
        1.0,
    );
    report_min_target(
        "Speed over recloser, two threads",
        breaker.get(1).copied(),
        5.0,
    );
    let [guard, _] = print_comparison(
        &timer,
        "Guard on the caller's thread",
        &loads,
        "guard",
        ["failsafe", "pool"],
    );
    report_min_target(
        "Speed over failsafe's breaker, worst cell",
        find_min(&guard),
        2.0,
    );
}
