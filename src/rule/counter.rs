//! Assigns a limit's rules to counters, and tracks those counters across reloads.
//!
//! Across a limit's plans, rules that differ only in count, burst or queue share a counter. Every
//! backend uses this module, so all of them agree on which rules share usage.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use siphasher::sip::SipHasher13;

use super::{Algorithm, Rule};

/// The maximum number of predecessors that a counter records over consecutive period changes.
const MAX_PREDECESSORS: usize = 8;

/// The parts of a rule that select its counter: algorithm, period, zone, offset, anchor and
/// slice count.
///
/// A limit has one lock-out counter and one in-flight counter, whatever their durations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CounterKind {
    algorithm: Algorithm,
    period_nanos: u64,
}

/// Identifies one counter of a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CounterKey {
    pub(crate) kind: CounterKind,
    /// The index of the rule among its plan's rules of the same kind, in order of ascending rate. A
    /// peak and a sustained bucket differ only in rank.
    pub(crate) rank: u8,
}

impl CounterKey {
    /// Returns a hash for maps in this process.
    pub(crate) fn get_hash(self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self)
    }

    /// Returns a hash of the algorithm, the period and the rank, from 1 to 2^61. The hash is the
    /// same in every process and release.
    pub(crate) fn to_stored_id(self) -> u64 {
        let hasher = SipHasher13::new_with_keys(self.kind.period_nanos, self.rank.into());
        (hasher.hash(self.kind.algorithm.name().as_bytes()) >> 3) + 1
    }
}

impl Rule {
    pub(crate) fn get_counter_kind(self) -> CounterKind {
        let (algorithm, period_nanos) = match self.algorithm {
            Algorithm::TokenBucket { .. } => (Algorithm::TokenBucket { burst: 0 }, self.period),
            Algorithm::LeakyBucket { .. } => (Algorithm::LeakyBucket { queue: 0 }, self.period),
            Algorithm::InFlight | Algorithm::Lockout => (self.algorithm, 1),
            _ => (self.to_stored_rule().algorithm, self.period),
        };
        CounterKind {
            algorithm,
            period_nanos,
        }
    }
}

impl CounterKind {
    /// Returns a rule of this kind whose count, burst and queue are all 1.
    pub(crate) fn to_rule(self) -> Rule {
        let algorithm = match self.algorithm {
            Algorithm::TokenBucket { .. } => Algorithm::TokenBucket { burst: 1 },
            Algorithm::LeakyBucket { .. } => Algorithm::LeakyBucket { queue: 1 },
            other => other,
        };
        Rule {
            algorithm,
            count: 1,
            period: self.period_nanos,
        }
    }

    pub(crate) fn has_same_algorithm(self, other: Self) -> bool {
        self.algorithm.name() == other.algorithm.name()
    }

    /// Returns the ratio of the longer period to the shorter one, which is at least 1.
    pub(crate) fn get_period_ratio(self, other: Self) -> f64 {
        let own_period = self.period_nanos as f64;
        let other_period = other.period_nanos as f64;
        own_period.max(other_period) / own_period.min(other_period)
    }
}

/// Returns the counter of each of one plan's `rules`, in the same order.
pub(crate) fn get_counter_keys(rules: &[Rule]) -> Vec<CounterKey> {
    (0..rules.len())
        .map(|index| get_counter_key(rules, index))
        .collect()
}

/// Returns the counter of the rule with that `index` among one plan's `rules`.
pub(crate) fn get_counter_key(rules: &[Rule], index: usize) -> CounterKey {
    let get_order = |index: usize| (rules[index].count, rules[index].size(), index);
    let kind = rules[index].get_counter_kind();
    let slower_rules = (0..rules.len()).filter(|&other| {
        rules[other].get_counter_kind() == kind && get_order(other) < get_order(index)
    });
    CounterKey {
        kind,
        rank: slower_rules.count() as u8,
    }
}

/// Returns whether the plan `rules` has every counter of `other_rules`, each under a rule that is
/// at least as strict.
#[cfg(feature = "rules")]
pub(crate) fn is_as_strict_as(rules: &[Rule], other_rules: &[Rule]) -> bool {
    let keys = get_counter_keys(rules);
    other_rules
        .iter()
        .zip(get_counter_keys(other_rules))
        .all(|(other, other_key)| {
            rules.iter().zip(&keys).any(|(rule, key)| {
                let is_as_strict = match rule.algorithm {
                    Algorithm::Lockout => rule.period >= other.period,
                    _ => rule.count <= other.count && rule.size() <= other.size(),
                };
                *key == other_key && is_as_strict
            })
        })
}

/// A counter that some plan of a limit uses.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ActiveCounter {
    pub(crate) key: CounterKey,
    /// When this process began to use the counter, in nanoseconds since the Unix epoch.
    pub(crate) activated_at: u64,
    /// The removed counters that this one starts from, the most recent first. A key that has not
    /// called since before several reloads has its usage in an earlier one.
    pub(crate) predecessors: Vec<CounterKey>,
    /// Whether the counter, or the first of its predecessors, was in the first rules that this
    /// process loaded. It may then start from a stored counter that this process has never had,
    /// which an earlier run left.
    pub(crate) is_from_first_load: bool,
}

impl ActiveCounter {
    /// Returns a counter that only custom rules use. It starts from no other counter.
    pub(crate) fn for_custom_rules(key: CounterKey) -> Self {
        Self {
            key,
            activated_at: 0,
            predecessors: Vec::new(),
            is_from_first_load: false,
        }
    }
}

/// The counters of all of a limit's plans, as of one load of its rules.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CounterSet {
    /// In order of first use by the plans.
    counters: Vec<ActiveCounter>,
    indexes: HashMap<CounterKey, usize>,
    /// The kinds of `counters`, and of every counter of an earlier load, in order of first use.
    known_kinds: Vec<CounterKind>,
    /// False until the first [`reload`](Self::reload).
    is_loaded: bool,
}

impl CounterSet {
    /// Returns the counters of `plans`, loaded at `now`. A counter that `self` already has is kept.
    /// Each new counter starts from the removed counter that has the same algorithm and the nearest
    /// period, and no two start from the same one.
    pub(crate) fn reload(&self, plans: &[Vec<Rule>], now: u64) -> Self {
        self.reload_beside_custom_rules(plans, now, |_| false)
    }

    /// [`reload`](Self::reload) for a limit with custom rules. A counter that satisfies
    /// `is_custom_counter` is still in use, so no other starts from it.
    pub(crate) fn reload_beside_custom_rules(
        &self,
        plans: &[Vec<Rule>],
        now: u64,
        is_custom_counter: impl Fn(CounterKey) -> bool,
    ) -> Self {
        let mut next = Self {
            is_loaded: true,
            known_kinds: self.known_kinds.clone(),
            ..Self::default()
        };
        let mut added_indexes = Vec::new();
        for key in plans.iter().flat_map(|rules| get_counter_keys(rules)) {
            if next.indexes.contains_key(&key) {
                continue;
            }
            next.indexes.insert(key, next.counters.len());
            if let Some(kept) = self.get(key) {
                next.counters.push(kept.clone());
                continue;
            }
            if !next.known_kinds.contains(&key.kind) {
                next.known_kinds.push(key.kind);
            }
            added_indexes.push(next.counters.len());
            next.counters.push(ActiveCounter {
                key,
                activated_at: now,
                predecessors: Vec::new(),
                is_from_first_load: !self.is_loaded,
            });
        }

        let mut removed: Vec<_> = self
            .iter()
            .filter(|old| next.get(old.key).is_none() && !is_custom_counter(old.key))
            .collect();
        // The closest pairs are matched first, so that a distant counter does not take another's
        // predecessor.
        added_indexes.sort_by_cached_key(|&index| {
            find_nearest(next.counters[index].key, &removed).map(|(distance, _)| distance)
        });
        for index in added_indexes {
            let added = &mut next.counters[index];
            let Some((_, removed_index)) = find_nearest(added.key, &removed) else {
                continue;
            };
            let predecessor = removed.remove(removed_index);
            let earlier = predecessor
                .predecessors
                .iter()
                .filter(|key| !next.indexes.contains_key(key));
            added.predecessors = [predecessor.key]
                .into_iter()
                .chain(earlier.copied())
                .take(MAX_PREDECESSORS)
                .collect();
            added.is_from_first_load = predecessor.is_from_first_load;
        }
        next
    }

    pub(crate) fn get(&self, key: CounterKey) -> Option<&ActiveCounter> {
        self.indexes.get(&key).map(|&index| &self.counters[index])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &ActiveCounter> + Clone {
        self.counters.iter()
    }

    /// Returns every kind that this process has had for the limit, in this load or an earlier one.
    pub(crate) fn iter_known_kinds(&self) -> impl Iterator<Item = CounterKind> {
        self.known_kinds.iter().copied()
    }
}

/// Orders candidates for a predecessor: by period ratio (as the bits of a positive `f64`), and then
/// by rank.
type CounterDistance = (u64, u8);

/// Returns the distance and the index of the nearest of `candidates` that has the algorithm of
/// `key`.
fn find_nearest(
    key: CounterKey,
    candidates: &[&ActiveCounter],
) -> Option<(CounterDistance, usize)> {
    let get_distance = |other: CounterKey| {
        (
            key.kind.get_period_ratio(other.kind).to_bits(),
            key.rank.abs_diff(other.rank),
        )
    };
    candidates
        .iter()
        .enumerate()
        .filter(|(_, candidate)| candidate.key.kind.has_same_algorithm(key.kind))
        .map(|(index, candidate)| (get_distance(candidate.key), index))
        .min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_plans(plans: &[&str]) -> Vec<Vec<Rule>> {
        plans
            .iter()
            .map(|text| Rule::parse_list(text).unwrap())
            .collect()
    }

    fn get_key(rule: &str) -> CounterKey {
        get_counter_keys(&[rule.parse().unwrap()])[0]
    }

    #[test]
    fn only_count_burst_and_queue_are_ignored() {
        assert_eq!(
            get_key("token-bucket 1/s"),
            get_key("token-bucket 9/s burst 3")
        );
        assert_eq!(get_key("lockout 1s"), get_key("lockout 1h"));
        for (first, second) in [
            ("token-bucket 1/s", "leaky-bucket 1/s"),
            ("token-bucket 1/s", "token-bucket 60/min"),
            ("fixed-window 1/day", "fixed-window 1/day offset +01:00"),
            ("sliding-window 1/s", "sliding-window 1/s slices 5"),
        ] {
            assert_ne!(get_key(first), get_key(second));
        }
    }

    #[test]
    fn rules_of_one_kind_are_ranked_by_rate() {
        let rules = Rule::parse_list("gcra 50/s burst 5; gcra 9/min; gcra 5/s burst 99").unwrap();
        let ranks: Vec<_> = get_counter_keys(&rules)
            .iter()
            .map(|key| key.rank)
            .collect();
        assert_eq!(ranks, [1, 0, 0]);
    }

    #[test]
    fn a_new_counter_starts_from_the_nearest_removed_one() {
        let first = CounterSet::default().reload(
            &parse_plans(&["fixed-window 9/s; fixed-window 9/day", "gcra 9/week"]),
            1,
        );
        let second = first.reload(
            &parse_plans(&["fixed-window 9/week; gcra 1/week; gcra 9/h"]),
            2,
        );
        let weekly = second.get(get_key("fixed-window 1/week")).unwrap();
        assert_eq!(weekly.predecessors, [get_key("fixed-window 1/day")]);
        assert_eq!(second.get(get_key("gcra 1/week")).unwrap().activated_at, 1);
        let hourly = second.get(get_key("gcra 1/h")).unwrap();
        assert!(hourly.predecessors.is_empty() && !hourly.is_from_first_load);
    }
}
