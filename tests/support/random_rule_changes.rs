//! Seeded random sequences of rule changes on one key, for any backend.

use std::time::Duration;

use fastrand::Rng;
use limitry::{Decision, ManualClock};

use super::ALGORITHMS;

/// A limit under test, bound to one key.
pub trait LimitUnderTest {
    fn set_rule(&mut self, rule: &str);
    fn check(&mut self, cost: u64) -> Decision;
}

#[derive(Clone, Copy, Debug)]
struct RuleParameters {
    count: u64,
    period_millis: u64,
    size: u64,
}

impl RuleParameters {
    fn generate(rng: &mut Rng, algorithm: &str) -> Self {
        let [count, burst] = [(); 2].map(|()| [1, 2, 3, 5, 20, 60][rng.usize(..6)]);
        match algorithm {
            "token-bucket" | "leaky-bucket" => Self {
                count,
                period_millis: 600 * rng.u64(1..=2),
                size: [count, burst][rng.usize(..2)],
            },
            _ => Self {
                count,
                period_millis: 1200,
                size: count,
            },
        }
    }

    fn format_rule(self, algorithm: &str) -> String {
        let option = match algorithm {
            "token-bucket" => format!(" burst {}", self.size),
            "leaky-bucket" => format!(" queue {}", self.size),
            _ => String::new(),
        };
        format!(
            "{algorithm} {}/{}ms{option}",
            self.count, self.period_millis
        )
    }
}

/// Returns whether every interval that ends with the last of `admissions` is within the maximum
/// size and rate of `rules`. Each admission is a time in milliseconds and a cost.
fn is_within_bounds(algorithm: &str, rules: &[RuleParameters], admissions: &[(u64, u64)]) -> bool {
    let size = rules.iter().map(|rule| rule.size).max().unwrap();
    let max_count_per_1200_millis = rules
        .iter()
        .map(|rule| rule.count * 1200 / rule.period_millis)
        .max()
        .unwrap();
    let now = admissions[admissions.len() - 1].0;
    let mut total = 0;
    admissions.iter().rev().all(|&(admitted_at, cost)| {
        total += cost;
        match algorithm {
            "fixed-window" => admitted_at / 1200 < now / 1200 || total <= size,
            "sliding-window" => admitted_at + 1200 < now || total <= size,
            _ => total * 1200 <= size * 1200 + (now - admitted_at) * max_count_per_1200_millis,
        }
    })
}

/// Asserts that no sequence of rule changes admits more than its highest rule alone would, and that
/// no key waits longer than a key that has consumed exactly the current rule's size. `create_limit`
/// takes a seed and the first rule.
pub fn assert_rule_changes_add_no_tokens<P: LimitUnderTest>(
    seed_count: u64,
    clock: &ManualClock,
    mut create_limit: impl FnMut(u64, &str) -> P,
) {
    let mut admitted_count = 0;
    for seed in 0..seed_count {
        let rng = &mut Rng::with_seed(seed);
        let algorithm = ALGORITHMS[seed as usize % 4];
        let rules: Vec<_> = (0..rng.usize(2..=4))
            .map(|_| RuleParameters::generate(rng, algorithm))
            .collect();
        let mut rule = rules[0];
        let mut admissions = Vec::new();
        let mut limit = create_limit(seed, &rule.format_rule(algorithm));
        let change_weight = rng.u8(1..6);
        let max_pause_millis = [20, 100, 700][rng.usize(..3)];
        for step in 0..120 {
            clock.advance(Duration::from_millis(
                rng.u64(..max_pause_millis) * u64::from(rng.bool()),
            ));
            if rng.u8(..16) < change_weight {
                rule = rules[rng.usize(..rules.len())];
                limit.set_rule(&rule.format_rule(algorithm));
            }
            let context = format!("seed {seed}, step {step}, {algorithm}, {rule:?} of {rules:?}");
            // The cost is either the entire balance or one token.
            let remaining = limit.check(0).remaining();
            let cost = [remaining, remaining, 1][rng.usize(..3)].max(1);
            let decision = limit.check(cost);
            if decision.is_allowed() {
                admissions.push((clock.now().as_millis() as u64, cost));
                assert!(
                    is_within_bounds(algorithm, &rules, &admissions),
                    "{context}: {admissions:?}"
                );
                continue;
            }
            let max_wait_millis = match algorithm {
                "token-bucket" => rule.period_millis / rule.count,
                "fixed-window" => rule.period_millis,
                "sliding-window" => rule.period_millis * 11 / 10,
                // A leaky bucket's delayed calls keep their scheduled times, so its wait has no
                // such bound.
                _ => continue,
            };
            let max_wait = Duration::from_micros(max_wait_millis * 1000 + 1);
            assert!(
                decision.retry_after().unwrap() <= max_wait,
                "{context}: {decision:?}"
            );
        }
        admitted_count += admissions.len() as u64;
    }
    assert!(admitted_count > 10 * seed_count, "{admitted_count}");
}
