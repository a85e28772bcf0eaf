//! Random plans and overrides for one limit, and random edits to them.
//!
//! A bucket's count and every period are powers of two, so that levels are exact in every backend.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::support::counters::{Algorithm, MILLISECOND, Plan, RateRule};

/// The empty name selects the limit's own rules.
pub const PLAN_NAMES: [&str; 3] = ["", "pro", "team"];
/// The names by which a test refers to custom rules. No rules file has them.
pub const CUSTOMER_NAMES: [&str; 2] = ["first customer", "second customer"];
pub const KEYS: [&str; 2] = ["alice", "bob"];
/// Every time is a multiple of this.
pub const TIME_STEP: i128 = 32 * MILLISECOND;

#[derive(Clone, Debug)]
pub struct LimitConfig {
    /// Indexed by plan name. Always has the limit's own rules.
    plans: BTreeMap<&'static str, Plan>,
    /// By key.
    overrides: BTreeMap<&'static str, Plan>,
    /// Custom rules, by customer name.
    customers: BTreeMap<&'static str, Plan>,
    /// The algorithms and periods of new rules. There are few, so that plans often share a counter.
    kinds: Vec<(Algorithm, i128)>,
}

pub fn choose<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn generate_period(rng: &mut Rng) -> i128 {
    (1024 * MILLISECOND) << rng.u32(..5)
}

fn generate_sliding_window(rng: &mut Rng) -> Algorithm {
    Algorithm::SlidingWindow {
        slices: choose(rng, &[2, 4, 8]),
    }
}

fn generate_algorithm(rng: &mut Rng) -> Algorithm {
    match rng.u8(..7) {
        0..2 => Algorithm::TokenBucket,
        2 => Algorithm::LeakyBucket,
        3..5 => Algorithm::FixedWindow,
        _ => generate_sliding_window(rng),
    }
}

fn generate_rule(rng: &mut Rng, algorithm: Algorithm, period: i128) -> RateRule {
    let size = choose(rng, &[2, 3, 5, 8, 12, 20, 30]);
    let count = if algorithm.is_bucket() {
        1 << rng.u32(..5)
    } else {
        size
    };
    RateRule {
        algorithm,
        count,
        period,
        size,
        has_expiring_debt: algorithm == Algorithm::FixedWindow && rng.u8(..3) == 0,
    }
}

impl LimitConfig {
    pub fn generate(rng: &mut Rng) -> Self {
        let mut kinds = vec![(generate_algorithm(rng), generate_period(rng))];
        for _ in 0..rng.usize(..3) {
            let algorithm = if rng.bool() {
                kinds[0].0
            } else {
                generate_algorithm(rng)
            };
            kinds.push((algorithm, generate_period(rng)));
        }
        let mut config = Self {
            plans: BTreeMap::new(),
            overrides: BTreeMap::new(),
            customers: BTreeMap::new(),
            kinds,
        };
        for name in &PLAN_NAMES[..rng.usize(1..=PLAN_NAMES.len())] {
            config.plans.insert(name, config.generate_plan(rng));
        }
        config
    }

    pub fn generate_plan(&self, rng: &mut Rng) -> Plan {
        let mut plan = Plan::default();
        for _ in 0..choose(rng, &[0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 5]) {
            let (algorithm, period) = choose(rng, &self.kinds);
            plan.rates.push(generate_rule(rng, algorithm, period));
        }
        if plan.rates.is_empty() || rng.u8(..4) == 0 {
            plan.max_in_flight = Some(rng.u64(1..=3));
        }
        if rng.u8(..4) == 0 {
            plan.lockout_duration = Some(TIME_STEP * rng.i128(1..=64));
        }
        plan
    }

    /// Changes a count or a period, or adds, replaces or removes a plan or an override.
    pub fn edit(&mut self, rng: &mut Rng) {
        let plan_name = choose(rng, &PLAN_NAMES);
        let key = choose(rng, &KEYS);
        match rng.u8(..10) {
            0..3 => {
                for rule in self.iter_rules_mut() {
                    if rng.bool() {
                        *rule = generate_rule(rng, rule.algorithm, rule.period);
                    }
                }
            }
            3..6 => self.change_period(rng),
            6 => _ = self.plans.insert(plan_name, self.generate_plan(rng)),
            7 if !plan_name.is_empty() => _ = self.plans.remove(plan_name),
            8 => _ = self.overrides.insert(key, self.generate_plan(rng)),
            _ => _ = self.overrides.remove(key),
        }
    }

    /// Gives every rule of one kind another period or slice count, and sometimes another count.
    fn change_period(&mut self, rng: &mut Rng) {
        let index = rng.usize(..self.kinds.len());
        let old_kind = self.kinds[index];
        let (algorithm, period) = match old_kind {
            (Algorithm::SlidingWindow { .. }, period) if rng.bool() => {
                (generate_sliding_window(rng), period)
            }
            (algorithm, _) => (algorithm, generate_period(rng)),
        };
        self.kinds[index] = (algorithm, period);
        for rule in self
            .iter_rules_mut()
            .filter(|rule| (rule.algorithm, rule.period) == old_kind)
        {
            *rule = if rng.bool() {
                RateRule {
                    algorithm,
                    period,
                    ..*rule
                }
            } else {
                generate_rule(rng, algorithm, period)
            };
        }
    }

    fn iter_rules_mut(&mut self) -> impl Iterator<Item = &mut RateRule> {
        self.plans
            .values_mut()
            .chain(self.overrides.values_mut())
            .flat_map(|plan| &mut plan.rates)
    }

    /// Returns new rules for the customer `name`: usually its current ones with other numbers.
    pub fn generate_custom_plan(&self, name: &str, rng: &mut Rng) -> Plan {
        let Some(mut plan) = self
            .customers
            .get(name)
            .cloned()
            .filter(|_| rng.u8(..4) > 0)
        else {
            return self.generate_plan(rng);
        };
        for rule in &mut plan.rates {
            *rule = generate_rule(rng, rule.algorithm, rule.period);
        }
        plan
    }

    pub fn set_custom_plan(&mut self, name: &'static str, plan: Plan) {
        self.customers.insert(name, plan);
    }

    pub fn get_all_plans(&self) -> Vec<&Plan> {
        self.plans.values().chain(self.overrides.values()).collect()
    }

    /// Returns the rules for a call: the key's override, or else the named customer's or plan's, or
    /// else the limit's own.
    pub fn get_plan(&self, key: &str, plan_name: &str) -> &Plan {
        self.overrides
            .get(key)
            .or(self.customers.get(plan_name))
            .or(self.plans.get(plan_name))
            .unwrap_or(&self.plans[""])
    }

    /// Returns the limit's section of a rules file.
    pub fn format(&self, limit_name: &str) -> String {
        let mut text = format!("[limit.{limit_name}]\n");
        for (name, plan) in &self.plans {
            let field = if name.is_empty() {
                "rules".into()
            } else {
                format!("plans.{name}")
            };
            text += &format!("{field} = {:?}\n", plan.format_rules());
        }
        for (key, plan) in &self.overrides {
            text += &format!("overrides.{key} = {:?}\n", plan.format_rules());
        }
        text
    }
}
