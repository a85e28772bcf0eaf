//! Runs every operation concurrently on more threads than cores, and audits the tokens admitted for
//! a few keys.
//!
//! A thread can be preempted between a decision and a reading of the clock. So an auditor divides
//! time into numbered spans, and an admission counts in a span only if its call began and ended in
//! that span.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use fastrand::Rng;
use limitry::{KeyedLimiter, Limit, Limiter, Rule, check_all};

use crate::memory::read_memory_mb;

const THREAD_COUNT: u64 = 32;
const AUDITED_KEY_COUNT: usize = 4;
const ALGORITHMS: [&str; 4] = [
    "token-bucket",
    "leaky-bucket",
    "fixed-window",
    "sliding-window",
];
/// The counts per `PERIOD` between which each limiter's rule is switched, the higher first.
const RULE_COUNTS: [u64; 2] = [200, 20];
const PERIOD: Duration = Duration::from_millis(400);

/// The tokens refunded to one key, counted both before and after each refund call.
#[derive(Default)]
struct RefundCounter {
    started: AtomicU64,
    finished: AtomicU64,
}

impl RefundCounter {
    /// Calls `refund`, which refunds `amount` tokens, and counts them.
    fn record_refund(&self, amount: u64, refund: impl FnOnce()) {
        self.started.fetch_add(amount, SeqCst);
        refund();
        self.finished.fetch_add(amount, SeqCst);
    }
}

/// The tokens admitted for one key by calls that began and ended within one span.
#[derive(Default)]
struct SpanUsage {
    span: u64,
    tokens: u64,
}

/// A limiter, and the counters of its audited keys.
struct AuditedLimiter {
    algorithm: &'static str,
    limiter: KeyedLimiter,
    span_usage: [Mutex<SpanUsage>; AUDITED_KEY_COUNT],
    /// The tokens admitted for each key during the entire run.
    total_admitted: [AtomicU64; AUDITED_KEY_COUNT],
    refunds: [RefundCounter; AUDITED_KEY_COUNT],
}

/// A limit with plans, and an independent count of each key's calls in flight.
struct PlanLimit {
    limit: Limit,
    in_flight_counts: [AtomicU64; AUDITED_KEY_COUNT],
}

impl PlanLimit {
    const MAX_IN_FLIGHT: u64 = 3;

    fn new() -> Self {
        let parse_rules = |text: &str| Rule::parse_list(text).expect("the rules are invalid");
        let default_rules =
            parse_rules("fixed-window 10G/day zone Asia/Kathmandu; in-flight 1; lockout 2ms");
        let pro_rules = parse_rules(&format!(
            "fixed-window 900G/month; in-flight {}",
            Self::MAX_IN_FLIGHT
        ));
        let limit = Limit::builder("customers", &default_rules)
            .plan("pro", &pro_rules)
            .build()
            .expect("cannot build the limit");
        Self {
            limit,
            in_flight_counts: Default::default(),
        }
    }

    fn make_random_call(&self, rng: &mut Rng) {
        let key = rng.usize(..AUDITED_KEY_COUNT);
        let plan = ["", "pro"][rng.usize(..2)];
        if let Ok(_permit) = self.limit.plan(plan).enter(key as u64, 1) {
            assert!(
                self.in_flight_counts[key].fetch_add(1, SeqCst) < Self::MAX_IN_FLIGHT,
                "key {key} has more than MAX_IN_FLIGHT calls in flight"
            );
            std::thread::yield_now();
            self.in_flight_counts[key].fetch_sub(1, SeqCst);
        }
    }

    fn assert_all_permits_released(&self) {
        for key in 0..AUDITED_KEY_COUNT as u64 {
            let permits: Vec<_> = (0..9)
                .flat_map(|_| self.limit.plan("pro").enter(key, 1))
                .collect();
            assert_eq!(
                permits.len() as u64,
                Self::MAX_IN_FLIGHT,
                "a permit was lost"
            );
        }
    }
}

fn create_rule(algorithm: &str, count: u64) -> Rule {
    format!("{algorithm} {count}/{PERIOD:?}")
        .parse()
        .expect("the rule is invalid")
}

impl AuditedLimiter {
    fn make_random_call(&self, rng: &mut Rng, current_span: &AtomicU64, site_limiter: &Limiter) {
        let limiter = &self.limiter;
        let index = rng.usize(..AUDITED_KEY_COUNT);
        let cost = rng.u64(1..=3);
        let start_span = current_span.load(SeqCst);
        // The last key is idle for 12 spans at a time, so that it is evicted and inserted again.
        let index = if start_span % 24 < 12 {
            index
        } else {
            index % (AUDITED_KEY_COUNT - 1)
        };
        let key = index as u64;
        let is_admitted = match rng.u32(..1_000_000) {
            0 => {
                // A mistaken rule change, and its rollback.
                for count in RULE_COUNTS.into_iter().rev() {
                    limiter
                        .set_rule(create_rule(self.algorithm, count))
                        .expect("the new rule has a different algorithm");
                }
                false
            }
            1..20 => {
                let mut reservations: Vec<_> = (0..200)
                    .map(|_| limiter.reserve(key, cost, Duration::MAX))
                    .collect();
                rng.shuffle(&mut reservations);
                for reservation in reservations {
                    limiter.cancel(reservation);
                }
                false
            }
            20..30 => {
                let temporary_limiter =
                    KeyedLimiter::new(create_rule(self.algorithm, RULE_COUNTS[0]));
                for key in 0..2000 {
                    _ = temporary_limiter.check(key);
                }
                false
            }
            30..130 => {
                self.refunds[index].record_refund(1, || limiter.refund(key, 1));
                false
            }
            130..300 => limiter.wait(key, cost, PERIOD / 50).is_allowed(),
            300..20_000 => {
                limiter.cancel(limiter.reserve(key, cost, PERIOD / 50));
                false
            }
            20_000..100_000 => {
                let _ = limiter.check(rng.u64(AUDITED_KEY_COUNT as u64..));
                false
            }
            100_000..200_000 => {
                check_all(&[limiter.claim(key, cost), site_limiter.claim(1)]).is_allowed()
            }
            200_000..300_000 => {
                let _ = limiter.peek(key);
                false
            }
            _ => limiter.check_n(key, cost).is_allowed(),
        };
        if is_admitted {
            self.total_admitted[index].fetch_add(cost, SeqCst);
        }
        if is_admitted && current_span.load(SeqCst) == start_span {
            let mut usage = self.span_usage[index]
                .lock()
                .expect("another thread panicked");
            if usage.span == start_span {
                usage.tokens += cost;
            }
        }
    }

    /// Returns the maximum number of tokens that the rule with the higher count admits in any
    /// interval of `duration`.
    fn compute_bound(&self, duration: Duration) -> f64 {
        let periods = duration.div_duration_f64(PERIOD);
        RULE_COUNTS[0] as f64
            * match self.algorithm {
                "sliding-window" => periods.ceil(),
                "fixed-window" => periods.ceil() + 1.0,
                _ => periods + 1.0,
            }
    }
}

/// Audits one span of `duration`, and panics if a key exceeds its bound. Returns each limiter's
/// highest ratio of admitted tokens to that bound.
fn audit_span(
    limiters: &[AuditedLimiter],
    current_span: &AtomicU64,
    duration: Duration,
) -> Vec<f64> {
    let mut initial_refunds = Vec::new();
    for audited in limiters {
        let finished_refunds: [u64; AUDITED_KEY_COUNT] = std::array::from_fn(|index| {
            *audited.span_usage[index]
                .lock()
                .expect("another thread panicked") = SpanUsage {
                span: current_span.load(SeqCst) + 1,
                tokens: 0,
            };
            audited.refunds[index].finished.load(SeqCst)
        });
        initial_refunds.push(finished_refunds);
    }
    let start = Instant::now();
    current_span.fetch_add(1, SeqCst);
    std::thread::sleep(duration);
    current_span.fetch_add(1, SeqCst);
    let elapsed = start.elapsed();

    let mut max_ratios = Vec::new();
    for (audited, initial_refunds) in limiters.iter().zip(initial_refunds) {
        let mut max_ratio = 0.0_f64;
        for (index, initial_refund) in initial_refunds.into_iter().enumerate() {
            let admitted = audited.span_usage[index]
                .lock()
                .expect("another thread panicked")
                .tokens as f64;
            let refunded = audited.refunds[index].started.load(SeqCst) - initial_refund;
            let bound = audited.compute_bound(elapsed) + refunded as f64;
            assert!(
                admitted <= bound,
                "{}: admitted {admitted} tokens in {elapsed:?}, expected at most {bound}",
                audited.algorithm
            );
            max_ratio = max_ratio.max(admitted / bound);
        }
        max_ratios.push(max_ratio);
    }
    max_ratios
}

pub fn run(duration: Duration) {
    let limiters = ALGORITHMS.map(|algorithm| AuditedLimiter {
        algorithm,
        limiter: KeyedLimiter::new(create_rule(algorithm, RULE_COUNTS[0])),
        span_usage: Default::default(),
        total_admitted: Default::default(),
        refunds: Default::default(),
    });
    let plan_limit = &PlanLimit::new();
    let site_limiter = Limiter::new("token-bucket 300/s".parse().expect("the rule is invalid"));
    let current_span = &AtomicU64::new(0);
    let call_count = &AtomicU64::new(0);
    let should_stop = &AtomicBool::new(false);
    let mut max_ratios = [0.0_f64; 4];
    let mut memory_samples_mb = Vec::new();
    let start = Instant::now();
    std::thread::scope(|scope| {
        for seed in 0..THREAD_COUNT {
            let limiters = &limiters;
            let site_limiter = &site_limiter;
            scope.spawn(move || {
                let rng = &mut Rng::with_seed(seed);
                while !should_stop.load(SeqCst) {
                    for _ in 0..1000 {
                        limiters[rng.usize(..4)].make_random_call(rng, current_span, site_limiter);
                    }
                    for _ in 0..10 {
                        plan_limit.make_random_call(rng);
                    }
                    call_count.fetch_add(1000, SeqCst);
                }
            });
        }
        let auditor = scope.spawn(|| {
            let rng = &mut Rng::with_seed(THREAD_COUNT);
            while start.elapsed() < duration || memory_samples_mb.len() < 8 {
                let span_duration = PERIOD.mul_f64([0.8, 1.8, 4.8][rng.usize(..3)]);
                let ratios = audit_span(&limiters, current_span, span_duration);
                for (max_ratio, ratio) in max_ratios.iter_mut().zip(ratios) {
                    *max_ratio = max_ratio.max(ratio);
                }
                memory_samples_mb.push(read_memory_mb("RssAnon"));
            }
        });
        let audit_result = auditor.join();
        should_stop.store(true, SeqCst);
        audit_result.expect("a key exceeded its rule within a span");
    });
    plan_limit.assert_all_permits_released();
    // Over the entire run, the burst is too small a part of the bound to hide an excessive rate.
    let overall_ratios = limiters.each_ref().map(|audited| {
        let compute_ratio = |(admitted, refunds): (&AtomicU64, &RefundCounter)| {
            let refunded = refunds.started.load(SeqCst);
            admitted.load(SeqCst) as f64
                / (audited.compute_bound(start.elapsed()) + refunded as f64)
        };
        audited
            .total_admitted
            .iter()
            .zip(&audited.refunds)
            .map(compute_ratio)
            .fold(0.0, f64::max)
    });
    println!(
        "mixed: ratio of admitted tokens to the bound, over the entire run {overall_ratios:.2?}"
    );
    assert!(
        overall_ratios.iter().all(|&ratio| ratio <= 1.0),
        "a key exceeded its rule over the entire run"
    );
    let peaks_mb: Vec<f64> = memory_samples_mb
        .chunks(memory_samples_mb.len().div_ceil(4))
        .map(|part| part.iter().copied().fold(0.0, f64::max))
        .collect();
    println!(
        "mixed: {}M calls; highest ratio in a span {max_ratios:.2?}; peak MB by quarter {peaks_mb:.0?}",
        call_count.load(SeqCst) / 1_000_000
    );
    assert!(
        max_ratios.iter().all(|&ratio| ratio > 0.7),
        "the audit was too far from the bound to notice a fault"
    );
    assert!(
        peaks_mb[peaks_mb.len() - 1] < 1.25 * peaks_mb[0].max(peaks_mb[1]),
        "peak memory grew by 25% or more: {peaks_mb:.0?} MB"
    );
}
