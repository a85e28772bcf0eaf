//! Suspends one thread at random instructions, and asserts that the other threads still make
//! progress.

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use limitry::{Guard, KeyedLimiter, Limit, Registry};

/// The number of calls that each other thread must make during each suspension.
const CALLS_PER_SUSPENSION: u64 = 5000;

static SHOULD_STAY_SUSPENDED: AtomicBool = AtomicBool::new(false);
static IS_SUSPENDED: AtomicBool = AtomicBool::new(false);
static CALL_COUNTS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// The `SIGUSR1` handler, which blocks its thread while `SHOULD_STAY_SUSPENDED` is set.
extern "C" fn suspend_until_resumed(_: libc::c_int) {
    IS_SUSPENDED.store(true, SeqCst);
    while SHOULD_STAY_SUSPENDED.load(SeqCst) {
        thread::sleep(Duration::from_micros(50));
    }
    IS_SUSPENDED.store(false, SeqCst);
}

struct Fixture {
    /// The first limiter stays large and is often full. The second is cleared repeatedly.
    limiters: [KeyedLimiter; 2],
    named_limit: Limit,
    guard: Guard,
}

impl Fixture {
    fn make_random_call(&self, rng: &mut Rng) {
        let key = if rng.bool() {
            rng.u64(..100)
        } else {
            rng.u64(..)
        };
        let limiter = &self.limiters[rng.usize(..2)];
        match rng.u8(..8) {
            0 => _ = self.named_limit.check(key),
            1 => {
                _ = self
                    .guard
                    .call(|_| if key % 3 == 0 { Err(()) } else { Ok(()) })
            }
            2 => {
                let reservations =
                    [(); 3].map(|()| limiter.reserve(key, 5, Duration::from_millis(10)));
                for reservation in reservations {
                    limiter.cancel(reservation);
                }
            }
            3 if key % 16 == 0 => limiter.reset(key),
            _ => _ = limiter.check(key),
        }
    }

    /// Makes a random call, or sometimes starts a table rebuild, so that the thread is often
    /// suspended during one.
    fn make_call_or_rebuild(&self, rng: &mut Rng) {
        match rng.u32(..20_000) {
            0..20 => self.limiters[1].reset_all(),
            20 => {
                let rule = format!("sliding-window {}/20ms", rng.u8(1..))
                    .parse()
                    .expect("the rule is invalid");
                self.limiters[0]
                    .set_rule(rule)
                    .expect("the new rule has a different algorithm");
            }
            21..30 => {
                let temporary_limiter = KeyedLimiter::new(self.limiters[0].rule());
                for key in 0..2000 {
                    _ = temporary_limiter.check(key);
                }
            }
            _ => self.make_random_call(rng),
        }
    }
}

fn wait_until(timeout_message: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(20),
            "{timeout_message}"
        );
        thread::sleep(Duration::from_micros(50));
    }
}

pub fn run(duration: Duration) {
    let registry = Registry::new(
        "limit.a.rules = ['gcra 9/ms', 'fixed-window 9/ms']\nguard.g.open_time = '1ms'",
    )
    .expect("the rules are invalid");
    let fixture: &Fixture = Box::leak(Box::new(Fixture {
        limiters: ["sliding-window 9/20ms", "token-bucket 9/ms"].map(|rule| {
            KeyedLimiter::new(rule.parse().expect("the rule is invalid")).with_max_keys(50_000)
        }),
        named_limit: registry.limit("a"),
        guard: registry.guard("g"),
    }));
    // SAFETY: the handler only uses atomics and sleeps.
    unsafe {
        libc::signal(
            libc::SIGUSR1,
            suspend_until_resumed as extern "C" fn(libc::c_int) as libc::sighandler_t,
        )
    };
    for (seed, call_count) in (1..).zip(&CALL_COUNTS) {
        thread::spawn(move || {
            let rng = &mut Rng::with_seed(seed);
            loop {
                fixture.make_random_call(rng);
                call_count.fetch_add(1, SeqCst);
            }
        });
    }
    let suspended_thread = thread::spawn(move || {
        let rng = &mut Rng::with_seed(0);
        loop {
            fixture.make_call_or_rebuild(rng);
        }
    });
    let start = Instant::now();
    let mut suspension_count = 0;
    while start.elapsed() < duration {
        thread::sleep(Duration::from_micros(fastrand::u64(100..3000)));
        SHOULD_STAY_SUSPENDED.store(true, SeqCst);
        // SAFETY: the thread never ends.
        unsafe { libc::pthread_kill(suspended_thread.as_pthread_t(), libc::SIGUSR1) };
        wait_until("the thread was not suspended", || IS_SUSPENDED.load(SeqCst));
        for (call_count, initial_count) in CALL_COUNTS.iter().zip(
            CALL_COUNTS
                .each_ref()
                .map(|call_count| call_count.load(SeqCst)),
        ) {
            wait_until("a thread was blocked by the suspended thread", || {
                call_count.load(SeqCst) >= initial_count + CALLS_PER_SUSPENSION
            });
        }
        SHOULD_STAY_SUSPENDED.store(false, SeqCst);
        wait_until("the thread did not resume", || !IS_SUSPENDED.load(SeqCst));
        suspension_count += 1;
    }
    println!(
        "suspension: {suspension_count} suspensions, during each of which both other threads made \
         {CALLS_PER_SUSPENSION} calls"
    );
}
