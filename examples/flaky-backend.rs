//! Prints a guard's state changes as a backend becomes slow, fails and recovers.
//!
//! `cargo run --release --example flaky-backend`

use std::error::Error;
use std::thread::sleep;
use std::time::{Duration, Instant};

use limitry::{Event, Guard, GuardSettings, Outcome};

const MILLISECOND: Duration = Duration::from_millis(1);
/// Each phase's name, the backend's latency in milliseconds, and whether its calls succeed.
const PHASES: [(&str, u32, bool); 4] = [
    ("healthy", 2, true),
    ("slow", 300, true),
    ("failing", 2, false),
    ("recovered", 2, true),
];
const REQUESTS_PER_PHASE: u32 = 60;

fn main() -> Result<(), Box<dyn Error>> {
    let mut settings = GuardSettings::default();
    settings.timeout = Some(100 * MILLISECOND);
    settings.breaker.window = 500 * MILLISECOND;
    settings.breaker.min_calls = 3;
    settings.breaker.open_time = 250 * MILLISECOND;

    let start = Instant::now();
    let print_event =
        move |message: String| println!("{:5} ms  {message}", start.elapsed().as_millis());
    let backend = Guard::new(settings)?.with_listener(move |event| {
        if let Event::StateChanged { from, to } = event {
            print_event(format!("  breaker: {from:?} -> {to:?}"));
        }
    });

    for (phase, latency_ms, is_successful) in PHASES {
        print_event(format!("the backend is {phase}"));
        for _ in 0..REQUESTS_PER_PHASE {
            let pending_call = backend.submit(move |_| {
                sleep(latency_ms * MILLISECOND);
                if is_successful {
                    Ok("fresh")
                } else {
                    Err(std::io::Error::other("500"))
                }
            });
            pending_call
                .collect()
                .or_else(|error| backend.fall_back(error, |_| Ok("cached")))?;
            sleep(10 * MILLISECOND);
        }
    }

    let snapshot = backend.snapshot();
    for outcome in [
        Outcome::Success,
        Outcome::Timeout,
        Outcome::Failure,
        Outcome::ShortCircuited,
        Outcome::FallbackSuccess,
    ] {
        println!("{:5} {outcome:?}", snapshot.count(outcome));
    }
    println!(
        "it ends {:?}, with a median latency of {:.1?}",
        snapshot.state(),
        snapshot.latency(50.0).unwrap_or_default()
    );
    Ok(())
}
