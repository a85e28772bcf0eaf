//! A limiter under test, which runs either in this process or in a child program.

use std::ops::Range;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use crate::program::Program;

/// One timed sequence of calls.
struct Trial {
    thread_count: usize,
    /// The numbers of the calls that each thread makes. The requests repeat cyclically, and each
    /// thread starts at its own offset in them.
    calls: Range<usize>,
    /// Whether to time each call too, to find the tail latency.
    measures_tail: bool,
}

struct Measurement {
    elapsed: Duration,
    admitted_count: usize,
    /// The 99.9th percentile of a call's time, or 0 if the trial did not measure it.
    tail_ns: u64,
}

pub struct Contender<'a> {
    pub name: &'static str,
    run_trial: Box<dyn FnMut(Trial) -> Measurement + 'a>,
    warm_up_call_count: usize,
    next_call: usize,
    decisions_per_call: usize,
    expected_admitted_fraction: f64,
    /// The number of timed calls that were admitted.
    admitted_count: usize,
    timed_call_count: usize,
}

impl<'a> Contender<'a> {
    /// Returns a contender that runs `call` on each of `requests`. A measurement fails unless every
    /// timed call returns `expected`.
    pub fn new<R: Sync>(
        name: &'static str,
        requests: &'a [R],
        expected: bool,
        call: impl Fn(&R) -> bool + Sync + 'a,
    ) -> Self {
        let contender =
            Self::from_trial_runner(name, move |trial| run_trial(&call, requests, &trial));
        Self {
            warm_up_call_count: 2 * requests.len(),
            ..contender.with_admitted_fraction(expected.into())
        }
    }

    /// Starts `program`, a contender in another language. The program sets up the load in
    /// `arguments`, warms up, and prints `ready`. It then responds to each line `THREADS FIRST
    /// COUNT MEASURES_TAIL` with `NANOSECONDS ADMITTED TAIL`.
    pub fn from_program(name: &'static str, program: &str, arguments: &[&str]) -> Self {
        let mut program = Program::start(program, arguments);
        Self::from_trial_runner(
            name,
            move |Trial {
                      thread_count,
                      calls,
                      measures_tail,
                  }| {
                let response = program.send_command(&format!(
                    "{thread_count} {} {} {}",
                    calls.start,
                    calls.len(),
                    u8::from(measures_tail)
                ));
                Measurement {
                    elapsed: Duration::from_nanos(response[0]),
                    admitted_count: response[1] as usize,
                    tail_ns: response[2],
                }
            },
        )
    }

    fn from_trial_runner(
        name: &'static str,
        run_trial: impl FnMut(Trial) -> Measurement + 'a,
    ) -> Self {
        Self {
            name,
            run_trial: Box::new(run_trial),
            warm_up_call_count: 0,
            next_call: 0,
            decisions_per_call: 1,
            expected_admitted_fraction: 1.0,
            admitted_count: 0,
            timed_call_count: 0,
        }
    }

    /// Sets the number of decisions that each call makes.
    pub fn with_decisions_per_call(self, decisions_per_call: usize) -> Self {
        Self {
            decisions_per_call,
            ..self
        }
    }

    /// Sets the approximate fraction of the timed calls that must be admitted.
    pub fn with_admitted_fraction(self, expected_admitted_fraction: f64) -> Self {
        Self {
            expected_admitted_fraction,
            ..self
        }
    }

    /// Acts as the program of [`Self::program`], with no warm-up, until the end of stdin.
    pub fn serve_commands(mut self) {
        println!("ready");
        while let Some(trial) = read_command() {
            let Measurement {
                elapsed,
                admitted_count,
                tail_ns,
            } = (self.run_trial)(trial);
            println!("{} {admitted_count} {tail_ns}", elapsed.as_nanos());
        }
    }

    /// Makes each request twice, without timing it. A child program warms itself up.
    pub(crate) fn warm_up(&mut self) {
        (self.run_trial)(Trial {
            thread_count: 1,
            calls: 0..self.warm_up_call_count,
            measures_tail: false,
        });
    }

    fn run_next_trial(
        &mut self,
        thread_count: usize,
        calls_per_thread: usize,
        measures_tail: bool,
    ) -> Measurement {
        let calls = self.next_call..self.next_call + calls_per_thread;
        self.next_call = calls.end;
        let measurement = (self.run_trial)(Trial {
            thread_count,
            calls,
            measures_tail,
        });
        self.admitted_count += measurement.admitted_count;
        self.timed_call_count += thread_count * calls_per_thread;
        measurement
    }

    /// Makes about `call_count` calls in total. Returns their wall time, and the nanoseconds per
    /// decision.
    pub(crate) fn measure_time(
        &mut self,
        thread_count: usize,
        call_count: usize,
    ) -> (Duration, f64) {
        let calls_per_thread = call_count.div_ceil(thread_count);
        let elapsed = self
            .run_next_trial(thread_count, calls_per_thread, false)
            .elapsed;
        (
            elapsed,
            elapsed.as_secs_f64() * 1e9
                / (thread_count * calls_per_thread * self.decisions_per_call) as f64,
        )
    }

    /// Returns the 99.9th percentile of a call's time, which includes one reading of the OS clock.
    /// `mean_ns` is the mean time of a decision, and determines how many calls are timed.
    pub fn measure_tail_ns(&mut self, thread_count: usize, mean_ns: f64) -> u64 {
        let call_count = (2e7 / mean_ns) as usize / self.decisions_per_call;
        self.run_next_trial(thread_count, call_count.clamp(10_000, 500_000), true)
            .tail_ns
    }

    pub(crate) fn assert_admitted_fraction(&self) {
        let fraction = self.admitted_count as f64 / self.timed_call_count as f64;
        let expected = self.expected_admitted_fraction;
        let tolerance = if expected.fract() == 0.0 { 0.0 } else { 0.02 };
        assert!(
            (fraction - expected).abs() <= tolerance,
            "{} admitted {fraction} of its calls, expected {expected}",
            self.name
        );
    }
}

/// Returns the next command on stdin, or `None` at its end. `instructions.rs` has callgrind write a
/// profile on each call.
#[inline(never)]
fn read_command() -> Option<Trial> {
    let line = std::io::stdin().lines().next()?.expect("cannot read stdin");
    let fields: Result<Vec<usize>, _> = line.split(' ').map(str::parse).collect();
    let Ok(&[thread_count, first_call, call_count, measures_tail]) = fields.as_deref() else {
        panic!("expected THREADS FIRST COUNT MEASURES_TAIL, found {line:?}");
    };
    Some(Trial {
        thread_count,
        calls: first_call..first_call + call_count,
        measures_tail: measures_tail != 0,
    })
}

/// What one thread measured in a trial.
struct ThreadResult {
    start: Instant,
    end: Instant,
    admitted_count: usize,
    /// The time of each call, if the trial measures the tail.
    call_times_ns: Vec<u32>,
}

/// Runs `call` on the part of `requests` that `trial` selects, on each of the trial's threads.
fn run_trial<R: Sync>(
    call: &(impl Fn(&R) -> bool + Sync),
    requests: &[R],
    trial: &Trial,
) -> Measurement {
    let Trial {
        thread_count,
        ref calls,
        measures_tail,
    } = *trial;
    let barrier = Barrier::new(thread_count);
    let run_thread = |thread_index: usize| {
        let mut offset =
            (calls.start + thread_index * requests.len() / thread_count) % requests.len();
        let mut remaining_count = calls.len();
        let mut admitted_count = 0;
        let mut call_times_ns = vec![1_u32; if measures_tail { remaining_count } else { 0 }];
        barrier.wait();
        let start = Instant::now();
        for (time_ns, request) in call_times_ns
            .iter_mut()
            .zip(requests.iter().cycle().skip(offset))
        {
            let call_start = Instant::now();
            admitted_count += usize::from(call(request));
            *time_ns = call_start.elapsed().as_nanos() as u32;
        }
        while remaining_count > call_times_ns.len() {
            let chunk = &requests[offset..requests.len().min(offset + remaining_count)];
            admitted_count += chunk.iter().filter(|request| call(request)).count();
            offset = 0;
            remaining_count -= chunk.len();
        }
        ThreadResult {
            start,
            end: Instant::now(),
            admitted_count,
            call_times_ns,
        }
    };
    let mut total = thread::scope(|scope| {
        let other_threads: Vec<_> = (1..thread_count)
            .map(|thread_index| scope.spawn(move || run_thread(thread_index)))
            .collect();
        let mut total = run_thread(0);
        for thread in other_threads {
            let result = thread.join().expect("a worker thread panicked");
            total.start = total.start.min(result.start);
            total.end = total.end.max(result.end);
            total.admitted_count += result.admitted_count;
            total.call_times_ns.extend(result.call_times_ns);
        }
        total
    });
    let tail_index = total.call_times_ns.len() * 999 / 1000;
    let tail_ns = if measures_tail {
        *total.call_times_ns.select_nth_unstable(tail_index).1
    } else {
        0
    };
    Measurement {
        elapsed: total.end - total.start,
        admitted_count: total.admitted_count,
        tail_ns: tail_ns.into(),
    }
}
