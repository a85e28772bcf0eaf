//! Runs a [`Gate`] in front of a simulated server. Arrivals are a seeded Poisson process, which does
//! not slow down when the server does. Times are in seconds.

use std::collections::HashMap;
use std::ops::Range;

use fastrand::Rng;

use crate::gate::{Caller, Decisions, Gate};
use crate::server::{Server, ServerKind};

/// A server's size. Its unloaded mean latency is `worker_count / capacity`.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// Calls a second.
    pub capacity: f64,
    pub worker_count: f64,
}

impl Scale {
    /// Returns the length of a stage's unit of time. A server that completes under 1,000 calls a
    /// second has proportionally longer to settle.
    pub fn get_time_unit(self) -> f64 {
        (1000.0 / self.capacity).max(1.0)
    }
}

/// A time during which the load and the server stay the same.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    /// In the scale's unit of time.
    pub duration: f64,
    /// The remaining fields are multiples of the scale's capacity, workers and unloaded speed.
    pub load: f64,
    pub workers: f64,
    pub speed: f64,
    /// Whether the trace has the calls that end in this stage.
    pub is_recorded: bool,
}

impl Stage {
    pub fn new(duration: f64, load: f64) -> Self {
        Self {
            duration,
            load,
            workers: 1.0,
            speed: 1.0,
            is_recorded: true,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    pub caller: Caller,
    pub arrived_at: f64,
    /// `None` for a call that was shed.
    pub ended_at: Option<f64>,
    work: f64,
}

#[derive(Clone, Copy)]
pub struct Scenario<'a> {
    pub create_gate: &'a dyn Fn() -> Box<dyn Gate>,
    pub kind: ServerKind,
    pub scale: Scale,
    /// The standard deviation of the logarithm of a call's work.
    pub work_deviation: f64,
    pub seed: u64,
    /// Returns who makes the next call, and its work as a multiple of the usual.
    pub choose_caller: fn(&mut Rng) -> (Caller, f64),
}

/// The results of a simulation. Its methods take times in the scale's unit.
pub struct Trace {
    scale: Scale,
    calls: Vec<Call>,
    /// The time at which each call was served or shed, and the limit after it.
    limits: Vec<(f64, u32)>,
}

struct Simulation {
    gate: Box<dyn Gate>,
    now: f64,
    server: Server,
    /// The calls that are waiting or running, by their indexes.
    active_calls: HashMap<usize, Call>,
    arrival_count: usize,
    trace: Trace,
}

impl Scenario<'_> {
    pub fn run(&self, stages: &[Stage]) -> Trace {
        let mut simulation = Simulation {
            gate: (self.create_gate)(),
            now: 0.0,
            server: Server::new(self.kind),
            active_calls: HashMap::new(),
            arrival_count: 0,
            trace: Trace {
                scale: self.scale,
                calls: Vec::new(),
                limits: Vec::new(),
            },
        };
        let mut rng = Rng::with_seed(self.seed);
        for stage in stages {
            simulation.run_stage(self, stage, &mut rng);
        }
        simulation.trace
    }

    /// Returns a log-normal amount of work, whose mean is the unloaded latency.
    fn generate_work(&self, rng: &mut Rng) -> f64 {
        let normal =
            (2.0 * generate_exponential(rng)).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        let factor = (self.work_deviation * normal - self.work_deviation.powi(2) / 2.0).exp();
        factor * self.scale.worker_count / self.scale.capacity
    }
}

pub fn generate_exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

impl Simulation {
    fn run_stage(&mut self, scenario: &Scenario<'_>, stage: &Stage, rng: &mut Rng) {
        self.server.worker_count = stage.workers * scenario.scale.worker_count;
        self.server.speed = stage.speed;
        let end_time = self.now + stage.duration * scenario.scale.get_time_unit();
        let arrival_rate = stage.load * scenario.scale.capacity;
        let mut arrival_time = self.now + generate_exponential(rng) / arrival_rate;
        let mut decisions = Decisions::new();
        while self.now < end_time {
            let completion_time = self.now + self.server.get_time_until_completion();
            let timer_time = self.gate.get_timer_time();
            let now = end_time
                .min(arrival_time)
                .min(completion_time)
                .min(timer_time);
            self.server.advance(now - self.now);
            self.now = now;
            if now == completion_time {
                let index = self.server.complete_call();
                self.gate.end_call(index, now, &mut decisions);
                self.finish_call(index, Some(now), stage);
            } else if now == timer_time {
                self.gate.run_timer(now, &mut decisions);
            } else if now == arrival_time {
                self.start_call(scenario, rng, &mut decisions);
                arrival_time += generate_exponential(rng) / arrival_rate;
            }
            while let Some((index, is_admitted)) = decisions.pop_front() {
                if is_admitted {
                    self.server
                        .start_call(index, self.active_calls[&index].work);
                } else {
                    self.finish_call(index, None, stage);
                }
            }
        }
    }

    fn start_call(&mut self, scenario: &Scenario<'_>, rng: &mut Rng, decisions: &mut Decisions) {
        let (caller, work_factor) = (scenario.choose_caller)(rng);
        let call = Call {
            caller,
            arrived_at: self.now,
            ended_at: None,
            work: work_factor * scenario.generate_work(rng),
        };
        self.arrival_count += 1;
        self.active_calls.insert(self.arrival_count, call);
        self.gate
            .start_call(self.arrival_count, caller, self.now, decisions);
    }

    fn finish_call(&mut self, index: usize, ended_at: Option<f64>, stage: &Stage) {
        let call = self
            .active_calls
            .remove(&index)
            .expect("the call is active");
        if stage.is_recorded {
            self.trace.calls.push(Call { ended_at, ..call });
            self.trace.limits.push((self.now, self.gate.get_limit()));
        }
    }
}

impl Trace {
    fn to_seconds(&self, period: Range<f64>) -> Range<f64> {
        let unit = self.scale.get_time_unit();
        period.start * unit..period.end * unit
    }

    /// Returns the calls that ended in `period`, each with its latency, including any wait.
    pub fn iter_served(&self, period: Range<f64>) -> impl Iterator<Item = (&Call, f64)> {
        let period = self.to_seconds(period);
        self.calls.iter().filter_map(move |call| {
            let ended_at = call.ended_at.filter(|time| period.contains(time))?;
            Some((call, ended_at - call.arrived_at))
        })
    }

    /// Returns the calls that were served in each second of `period`, over the scale's capacity.
    pub fn get_goodput(&self, period: Range<f64>) -> f64 {
        let seconds = self.to_seconds(period.clone());
        self.iter_served(period).count() as f64
            / (seconds.end - seconds.start)
            / self.scale.capacity
    }

    /// Returns infinity if no call was served in `period`.
    pub fn get_p99_latency(&self, period: Range<f64>) -> f64 {
        let mut latencies: Vec<_> = self
            .iter_served(period)
            .map(|(_, latency)| latency)
            .collect();
        if latencies.is_empty() {
            return f64::INFINITY;
        }
        let index = latencies.len() * 99 / 100;
        *latencies.select_nth_unstable_by(index, f64::total_cmp).1
    }

    pub fn get_mean_limit(&self, period: Range<f64>) -> f64 {
        let period = self.to_seconds(period);
        let limits: Vec<_> = self
            .limits
            .iter()
            .filter(|(time, _)| period.contains(time))
            .collect();
        limits
            .iter()
            .map(|&&(_, limit)| f64::from(limit))
            .sum::<f64>()
            / limits.len() as f64
    }

    /// Returns the share that was shed of the calls that arrived in `period`, and whose caller
    /// satisfies `is_selected`.
    pub fn get_shed_share(&self, period: Range<f64>, is_selected: impl Fn(Caller) -> bool) -> f64 {
        let period = self.to_seconds(period);
        let calls: Vec<_> = self
            .calls
            .iter()
            .filter(|call| period.contains(&call.arrived_at) && is_selected(call.caller))
            .collect();
        calls.iter().filter(|call| call.ended_at.is_none()).count() as f64 / calls.len() as f64
    }
}
