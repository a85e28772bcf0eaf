//! Sets the rules of a table or a single word, and changes them concurrently with calls.

use std::sync::Arc;

use super::Table;
use super::counter::{OwnRule, PlanRule, TableCounter};
use super::generation::{Generation, allocate_reset_number};
use super::map::WordMap;
use super::resized::ResizedRule;
use super::word::{Encoding, MAX_METER_INDEX};
use crate::Rule;
use crate::algorithm::{Conversion, Meter};
use crate::clock::Clock;
use crate::memory::{abort_out_of_memory, pin};
use crate::rule::Algorithm;
use crate::store::{CounterError, Role};

/// The minimum count of the window that a limit's plans store their usage under. Its meter spans
/// 2^19 windows.
const SHARED_WINDOW_COUNT: u64 = 1 << 40;

/// Replaces the generation of `map` with the result of `create_next`, which is `None` for no change
/// and `Some(None)` if there is no memory. This returns when every key has moved.
fn replace_generation(
    map: &impl WordMap,
    create_next: impl Fn(&Generation, u64) -> Option<Option<Generation>>,
) -> Result<(), CounterError> {
    loop {
        let pin = pin();
        let old = map.get_generation(&pin);
        let Some(next) = create_next(old, map.get_clock().exact_now()) else {
            break;
        };
        match map.replace_generation(old, next.ok_or(CounterError::NoCapacity)?) {
            Err(CounterError::Raced) => {}
            Err(error) => return Err(error),
            Ok(()) => break,
        }
    }
    // Another thread may still be setting the same rules, so its keys are moved too.
    map.rebuild_all()
}

impl<M: WordMap> TableCounter<OwnRule<M>> {
    /// `map` must have been created with `rule`.
    pub(crate) fn new(map: M, rule: Rule) -> Self {
        Self(OwnRule {
            map,
            role: Role::from_rule(rule),
        })
    }

    /// Replaces the rule with another of its algorithm, and returns when every key has been
    /// converted.
    pub(crate) fn set_rule(&self, rule: Rule, conversion: Conversion) -> Result<(), CounterError> {
        replace_generation(&self.0.map, |old, now| {
            (old.first_meter.rule != rule)
                .then(|| old.create_next(rule, [].into_iter(), Some(conversion), now))
        })
    }

    /// Resets every key, and frees their memory.
    pub(crate) fn reset_all(&self) {
        let create_next = |old: &Generation, now| {
            let mut next = old.renew(now).unwrap_or_else(|| abort_out_of_memory());
            next.reset_number = allocate_reset_number();
            Some(Some(next))
        };
        // With no memory even for empty arrays, the sweep finishes this.
        let _ = replace_generation(&self.0.map, create_next);
    }
}

/// Returns the rule of the meter that values under `rule` are stored under, when the plans' highest
/// count is `max_count`.
///
/// A bucket's value depends on its rate, so each has its own meter. A window's value is the
/// window's number and the usage in it, so all counts share one meter, and so do all in-flight
/// rules.
fn get_meter_rule(rule: Rule, max_count: u64) -> Rule {
    match rule.algorithm {
        Algorithm::FixedWindow { .. } => Rule {
            count: max_count.max(SHARED_WINDOW_COUNT),
            ..rule.to_stored_rule()
        },
        Algorithm::SlidingWindow { .. } | Algorithm::InFlight => rule.get_counter_kind().to_rule(),
        _ => rule,
    }
}

impl Table {
    /// Returns an empty table for a counter of a limit with plans, one of which has `rule`.
    pub(crate) fn new_shared(rule: Rule, clock: &Clock, max_keys: usize) -> Arc<Self> {
        Arc::new(Self::new(get_meter_rule(rule, rule.count), clock, max_keys))
    }

    /// Prepares the table for `rules`, which are of one counter and are the most used first. Each
    /// key keeps the rule that it has until its next charge.
    pub(crate) fn set_shared_rules(&self, rules: &[Rule]) {
        let max_count = rules.iter().map(|rule| rule.count).max().unwrap_or(0);
        let create_next = |old: &Generation, now| {
            // Earlier meters are kept while there is space, since keys may still be under them.
            let old_rules = old.iter_meters().map(|meter| meter.rule);
            let kept_rules = old_rules.clone().filter(|rule| !rule.is_sliding());
            let mut meter_rules = Vec::new();
            for rule in rules
                .iter()
                .map(|&rule| get_meter_rule(rule, max_count))
                .chain(kept_rules)
            {
                if meter_rules.len() <= MAX_METER_INDEX && !meter_rules.contains(&rule) {
                    meter_rules.push(rule);
                }
            }
            let is_changed = !old_rules.eq(meter_rules.iter().copied());
            is_changed.then(|| {
                let later_rules = meter_rules[1..].iter().copied();
                Some(
                    old.create_next(meter_rules[0], later_rules, None, now)
                        .unwrap_or_else(|| abort_out_of_memory()),
                )
            })
        };
        // With no memory to move every key now, the sweep finishes that.
        let _ = replace_generation(self, create_next);
    }
}

impl TableCounter<PlanRule> {
    /// Applies `rule` to `table`. Any rule of the table's algorithm may be used, and takes no
    /// memory in the table. A bucket has the fast path only if it was among the first given to
    /// [`Table::set_shared_rules`].
    pub(crate) fn for_plan(table: Arc<Table>, rule: Rule, is_default_plan: bool) -> Self {
        let pin = pin();
        let generation = table.get_generation(&pin);
        let meter_rule = get_meter_rule(rule, rule.count.max(generation.first_meter.rule.count));
        let meter_index = generation
            .find_meter(meter_rule)
            .map_or(0, |(index, _)| index);
        let meter_rule_id = Meter::get_rule_id(meter_rule);
        let size = rule.size();
        let role = Role::from_rule(rule);
        drop(pin);
        let encoding = Encoding::for_meter(meter_index);
        Self(PlanRule {
            table,
            meter_rule_id,
            size,
            meter_index,
            encoding,
            role,
            is_default_plan,
            rule,
        })
    }

    /// Returns this counter under `rule`, which has the same counter key, for the fast path. Returns
    /// `None` if the values of `rule` need another meter.
    #[inline(always)]
    pub(crate) fn resize(&self, rule: &Rule) -> Option<TableCounter<ResizedRule<'_>>> {
        let template = &self.0;
        let size = rule.size();
        let has_same_meter = if rule.is_bucket() || template.role == Role::Lockout {
            (rule.count, rule.period, size)
                == (template.rule.count, template.rule.period, template.size)
        } else {
            size <= SHARED_WINDOW_COUNT
        };
        has_same_meter.then_some(TableCounter(ResizedRule { template, size }))
    }

    #[inline(always)]
    pub(crate) fn get_plan_rule(&self) -> &Rule {
        &self.0.rule
    }

    /// Returns another `rule` on the same table.
    pub(crate) fn with_rule(&self, rule: Rule) -> Self {
        Self::for_plan(self.0.table.clone(), rule, self.0.is_default_plan)
    }
}
