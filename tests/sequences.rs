//! Seeded random sequences of every operation, checked against a history of admissions.
//!
//! The history shares no code with the engine's arithmetic. It lists each admission that was not
//! refunded, at its scheduled time, and each rule is verified from that list alone.

mod support;

use std::time::Duration;

use fastrand::Rng;
use limitry::{Decision, KeyedLimiter, Limiter, ManualClock, Reservation, Verdict, check_all};
use support::random_rule_changes::{LimitUnderTest, assert_rule_changes_add_no_tokens};
use support::{ALGORITHMS, create_single};

const KEY: &str = "key";

/// A rule's parameters. The period divides into whole milliseconds for every count and slice.
#[derive(Clone, Copy, Debug)]
struct RuleParameters {
    algorithm: &'static str,
    count: u64,
    period_millis: u64,
}

impl RuleParameters {
    fn format_rule(self) -> String {
        format!("{} {}/{}ms", self.algorithm, self.count, self.period_millis)
    }

    /// Returns the first entry of `history`, which is sorted by time, that violates this rule.
    fn find_first_violation(self, history: &[HistoryEntry]) -> Option<HistoryEntry> {
        let interval_millis = self.period_millis / self.count;
        let mut busy_until = 0;
        let is_violation = |&(index, entry): &(usize, &HistoryEntry)| {
            let get_usage_since = |start: u64| {
                history[..=index]
                    .iter()
                    .filter(|other| other.time_millis >= start)
                    .map(|other| other.cost)
                    .sum::<u64>()
            };
            if entry.kind == EntryKind::Refund {
                busy_until = u64::saturating_sub(busy_until, entry.cost * interval_millis);
                return false;
            }
            let previous_busy_until = busy_until;
            busy_until = busy_until.max(entry.time_millis) + entry.cost * interval_millis;
            let is_over = match self.algorithm {
                "token-bucket" => busy_until > entry.time_millis + self.period_millis,
                "leaky-bucket" => previous_busy_until > entry.time_millis,
                "fixed-window" => {
                    get_usage_since(entry.time_millis / self.period_millis * self.period_millis)
                        > self.count
                }
                _ => {
                    get_usage_since(entry.time_millis.saturating_sub(self.period_millis))
                        > self.count
                }
            };
            is_over && entry.kind == EntryKind::Admission
        };
        history
            .iter()
            .enumerate()
            .find(is_violation)
            .map(|(_, entry)| *entry)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct HistoryEntry {
    time_millis: u64,
    cost: u64,
    kind: EntryKind,
    sequence_number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum EntryKind {
    Admission,
    /// An unconditional charge, which may exceed the rule.
    Charge,
    /// A token bucket's cancellation at or after the scheduled time, which refunds the full cost.
    Refund,
}

struct Fixture {
    rule: RuleParameters,
    limiter: KeyedLimiter,
    clock: ManualClock,
    history: Vec<HistoryEntry>,
    reservations: Vec<(usize, Reservation)>,
    sequence_number: usize,
    /// Whether the count has ever been lowered, or the period changed.
    was_lowered: bool,
    /// Whether the count or the rate has been lowered since the last reset.
    may_have_excess: bool,
}

impl Fixture {
    fn get_time_millis(&self) -> u64 {
        self.clock.now().as_millis() as u64
    }

    fn record_decision(&mut self, decision: Decision, cost: u64) {
        self.sequence_number += 1;
        if decision.is_allowed() && cost > 0 {
            let time_millis = self.get_time_millis() + decision.delay().as_millis() as u64;
            self.history.push(HistoryEntry {
                time_millis,
                cost,
                kind: EntryKind::Admission,
                sequence_number: self.sequence_number,
            });
        }
    }

    fn record_cancellation(&mut self, sequence_number: usize) {
        let Some(index) = self
            .history
            .iter()
            .position(|entry| entry.sequence_number == sequence_number)
        else {
            return;
        };
        let HistoryEntry {
            time_millis, cost, ..
        } = self.history[index];
        let now = self.get_time_millis();
        if self.rule.algorithm != "token-bucket" || time_millis > now {
            self.history.remove(index);
            return;
        }
        self.sequence_number += 1;
        self.history.push(HistoryEntry {
            time_millis: now,
            cost,
            kind: EntryKind::Refund,
            sequence_number: self.sequence_number,
        });
    }

    /// Returns whether a call after `sequence_number`, other than a delayed reservation, still
    /// counts in a leaky bucket.
    fn has_check_after(&self, sequence_number: usize) -> bool {
        let interval_millis = self.rule.period_millis / self.rule.count;
        self.history.iter().any(|entry| {
            entry.sequence_number > sequence_number
                && entry.time_millis + entry.cost * interval_millis > self.get_time_millis()
                && !self.reservations.iter().any(|(other, reservation)| {
                    *other == entry.sequence_number && !reservation.decision().delay().is_zero()
                })
        })
    }

    fn get_remaining(&self) -> u64 {
        self.limiter.peek_n(KEY, 0).remaining()
    }

    fn assert_no_violation(&mut self, seed: u64) {
        self.history
            .sort_by_key(|entry| (entry.time_millis, entry.sequence_number));
        assert_eq!(
            self.rule.find_first_violation(&self.history),
            None,
            "seed {seed}, {:?}",
            self.rule
        );
    }

    fn run_random_operation(&mut self, rng: &mut Rng, seed: u64) {
        let count = self.rule.count;
        let remaining_before = self.get_remaining();
        let peek_before = self.limiter.peek(KEY);
        let cost = rng.u64(..=count + 1);
        match rng.u8(..20) {
            0..4 => self
                .clock
                .advance(Duration::from_millis(rng.u64(..self.rule.period_millis))),
            4..6 => {
                let expected = self.limiter.peek_n(KEY, cost);
                let decision = self.limiter.check_n(KEY, cost);
                assert_eq!(
                    (expected.verdict(), expected.retry_after(), expected.delay()),
                    (decision.verdict(), decision.retry_after(), decision.delay())
                );
                self.record_decision(decision, cost);
            }
            6..10 => {
                let max_wait = Duration::from_millis(rng.u64(..3 * self.rule.period_millis));
                let reservation = self.limiter.reserve(KEY, cost, max_wait);
                let decision = reservation.decision();
                assert!(
                    decision.delay() <= max_wait
                        && (decision.is_allowed() || self.limiter.peek(KEY) == peek_before)
                );
                self.record_decision(decision, cost);
                self.reservations.push((self.sequence_number, reservation));
            }
            10..13 if !self.reservations.is_empty() => {
                let newest = self.reservations.len() - 1;
                let (sequence_number, reservation) = self
                    .reservations
                    .remove(rng.usize(newest.saturating_sub(5)..=newest));
                let was_delayed = !reservation.decision().delay().is_zero();
                self.limiter.cancel(reservation);
                self.record_cancellation(sequence_number);
                // A leaky bucket refunds an admission that had no delay, unless reservations wait
                // behind it.
                if self.rule.algorithm == "leaky-bucket"
                    && !was_delayed
                    && self.has_check_after(sequence_number)
                {
                    self.assert_no_violation(seed);
                    self.reservations.clear();
                    self.history.clear();
                }
            }
            13 => {
                self.limiter
                    .cancel(self.limiter.reserve(KEY, cost, Duration::MAX));
                assert_eq!(
                    self.limiter.peek(KEY),
                    peek_before,
                    "seed {seed}: reserving and cancelling changed the key's state"
                );
            }
            14 => {
                let (granted, decision) = self.limiter.take_up_to(KEY, cost);
                assert_eq!(granted, cost.min(remaining_before), "seed {seed}");
                self.record_decision(decision, granted);
            }
            15 => {
                let (other, _) = create_single(if rng.bool() {
                    "token-bucket 1/s"
                } else {
                    "token-bucket 0/s"
                });
                let decision = check_all(&[self.limiter.claim(KEY, cost), other.claim(1)]);
                assert!(decision.is_allowed() || self.limiter.peek(KEY) == peek_before);
                self.record_decision(decision, cost);
            }
            16 => {
                let mut decisions = Vec::new();
                self.limiter
                    .check_batch([KEY, "other", KEY], &mut decisions);
                self.record_decision(decisions[0], 1);
                self.record_decision(decisions[2], 1);
            }
            17 => {
                // Inserting other keys makes the table rebuild while it holds `KEY`.
                for _ in 0..rng.u64(..300) {
                    let _ = self.limiter.check(rng.u64(..));
                }
                assert_eq!(self.limiter.peek(KEY), peek_before);
            }
            18 => self.run_random_correction(rng, cost, remaining_before, seed),
            _ => {}
        }
    }

    /// Runs a charge, a refund, a reset or a rule change, and checks the balance against
    /// `remaining_before`. The history then restarts from the current usage.
    fn run_random_correction(
        &mut self,
        rng: &mut Rng,
        amount: u64,
        remaining_before: u64,
        seed: u64,
    ) {
        self.assert_no_violation(seed);
        let old = self.rule;
        let has_no_debt = self.limiter.peek_n(KEY, 0).is_allowed();
        let has_queue = !self.limiter.peek_n(KEY, 0).delay().is_zero();
        let expected_range = match rng.u8(..4) {
            0 => {
                assert_eq!(self.limiter.charge(KEY, amount).verdict(), Verdict::Allow);
                remaining_before.saturating_sub(amount)..=remaining_before.saturating_sub(amount)
            }
            1 => {
                self.limiter.refund(KEY, amount);
                let max_remaining = (remaining_before + amount).min(old.count);
                // A refund first lowers the excess that a smaller rule has capped.
                if has_no_debt && old.algorithm != "sliding-window" && !self.may_have_excess {
                    max_remaining..=max_remaining
                } else {
                    remaining_before..=max_remaining
                }
            }
            2 => {
                self.limiter.reset(KEY);
                self.may_have_excess = false;
                old.count..=old.count
            }
            _ => {
                self.rule = RuleParameters {
                    count: rng.u64(1..=6),
                    period_millis: 600 * rng.u64(1..=2),
                    ..old
                };
                self.limiter
                    .set_rule(self.rule.format_rule().parse().unwrap())
                    .unwrap();
                let max_remaining = (remaining_before + self.rule.count).saturating_sub(old.count);
                // Excess that a lower rule has capped uses up the added capacity.
                let may_restore_excess = self.rule.count > old.count && self.was_lowered;
                self.may_have_excess |=
                    self.rule.count < old.count || self.rule.period_millis > old.period_millis;
                self.was_lowered |=
                    self.rule.count < old.count || self.rule.period_millis != old.period_millis;
                if has_no_debt && !has_queue && !may_restore_excess {
                    max_remaining..=max_remaining
                } else {
                    0..=max_remaining
                }
            }
        };
        let remaining = self.get_remaining();
        assert!(
            expected_range.contains(&remaining),
            "seed {seed}: remaining is {remaining}, expected {expected_range:?}, from {old:?} to {:?}",
            self.rule
        );
        self.reservations.clear();
        self.history.clear();
        // A bucket's `remaining` is rounded down, so only one token fewer is certain to be in use.
        let in_use =
            (self.rule.count - remaining).saturating_sub(old.algorithm.ends_with("bucket").into());
        if old.algorithm != "sliding-window" {
            self.history.push(HistoryEntry {
                time_millis: self.get_time_millis(),
                cost: in_use,
                kind: EntryKind::Charge,
                sequence_number: 0,
            });
        }
    }
}

#[test]
fn no_sequence_of_operations_exceeds_the_rule() {
    let mut admitted_count = 0;
    for seed in 0..4000 {
        let rng = &mut Rng::with_seed(seed);
        let rule = RuleParameters {
            algorithm: ALGORITHMS[seed as usize % 4],
            count: rng.u64(1..=6),
            period_millis: 600,
        };
        let clock = ManualClock::new();
        let limiter = KeyedLimiter::with_clock(rule.format_rule().parse().unwrap(), &clock);
        let mut fixture = Fixture {
            rule,
            limiter,
            clock,
            history: Vec::new(),
            reservations: Vec::new(),
            sequence_number: 0,
            was_lowered: false,
            may_have_excess: false,
        };
        for _ in 0..200 {
            fixture.run_random_operation(rng, seed);
        }
        fixture.assert_no_violation(seed);
        admitted_count += fixture.history.len();
    }
    assert!(admitted_count > 4000, "{admitted_count}");
}

impl LimitUnderTest for Limiter {
    fn set_rule(&mut self, rule: &str) {
        Limiter::set_rule(self, rule.parse().unwrap()).unwrap();
    }

    fn check(&mut self, cost: u64) -> Decision {
        self.check_n(cost)
    }
}

/// A keyed limiter that inserts random keys before each check, so that its table is rebuilt while
/// it holds `KEY`.
struct ChurningLimiter {
    limiter: KeyedLimiter,
    rng: Rng,
}

impl LimitUnderTest for ChurningLimiter {
    fn set_rule(&mut self, rule: &str) {
        self.limiter.set_rule(rule.parse().unwrap()).unwrap();
    }

    fn check(&mut self, cost: u64) -> Decision {
        for _ in 0..3 {
            let _ = self.limiter.check(self.rng.u64(..));
        }
        self.limiter.check_n(KEY, cost)
    }
}

#[test]
fn no_sequence_of_rule_changes_adds_tokens() {
    let clock = &ManualClock::new();
    assert_rule_changes_add_no_tokens(4000, clock, |_, rule| {
        Limiter::with_clock(rule.parse().unwrap(), clock)
    });
    // The table has ample capacity, a few slots, or none.
    assert_rule_changes_add_no_tokens(360, clock, |seed, rule| {
        let limiter = KeyedLimiter::with_clock(rule.parse().unwrap(), clock);
        ChurningLimiter {
            limiter: limiter.with_max_keys([1 << 20, 20, 0][seed as usize % 3]),
            rng: Rng::with_seed(seed),
        }
    });
}
