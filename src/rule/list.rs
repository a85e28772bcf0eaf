//! Parses and validates the list of rules that apply together in one limit.

use super::{Algorithm, Rule, RuleError, RuleErrorKind};

/// The maximum number of rules in a limit. Each rule is evaluated on every call, and stored with
/// every key.
pub(crate) const MAX_RULES: usize = 16;

/// The algorithm whose example an error about a list shows.
const EXAMPLE_ALGORITHM: Algorithm = Algorithm::TokenBucket { burst: 0 };

impl Rule {
    /// Checks that `rules` can be used together as one limit.
    pub(crate) fn check_list(rules: &[Self]) -> Result<(), RuleError> {
        let rule_count = rules.len();
        if !(1..=MAX_RULES).contains(&rule_count) {
            let description = format!("a limit has from 1 to {MAX_RULES} rules, not {rule_count}");
            return Err(RuleError::new(
                RuleErrorKind::OutOfRange,
                &description,
                EXAMPLE_ALGORITHM,
            ));
        }
        let in_flight_count = rules.iter().filter(|rule| rule.is_in_flight()).count();
        let lockout_count = rules.iter().filter(|rule| rule.is_lockout()).count();
        let description = if in_flight_count > 1 {
            format!("a limit has at most one in-flight rule, not {in_flight_count}")
        } else if lockout_count > 1 {
            format!("a limit has at most one lockout, not {lockout_count}")
        } else if lockout_count == rule_count {
            "a lockout needs another rule, whose denial starts it".into()
        } else {
            return Ok(());
        };
        Err(RuleError::new(
            RuleErrorKind::Incompatible,
            &description,
            EXAMPLE_ALGORITHM,
        ))
    }

    /// Parses `text` as a list of 1 to 16 rules, separated by `;`.
    ///
    /// ```
    /// let rules = limitry::Rule::parse_list("token-bucket 10/s; fixed-window 1000/day")?;
    /// assert_eq!(rules.len(), 2);
    /// # Ok::<(), limitry::RuleError>(())
    /// ```
    pub fn parse_list(text: &str) -> Result<Vec<Self>, RuleError> {
        let rules = Self::parse_unchecked_list(text)?;
        Self::check_list(&rules)?;
        Ok(rules)
    }

    /// Parses the `;`-separated rules in `text`, for a caller that adds more rules before it calls
    /// [`check_list`](Self::check_list).
    pub(crate) fn parse_unchecked_list(text: &str) -> Result<Vec<Self>, RuleError> {
        let text = text.trim_end().trim_end_matches(';');
        text.split(';')
            .take(MAX_RULES + 1)
            .map(str::parse)
            .collect()
    }

    /// Checks that `rules`, which replace a limiter's rules, are `expected_count` in number.
    pub(crate) fn check_rule_count(rules: &[Self], expected_count: usize) -> Result<(), RuleError> {
        if rules.len() == expected_count {
            return Ok(());
        }
        let description = format!(
            "the number of rules is {expected_count}, and cannot become {}",
            rules.len()
        );
        Err(RuleError::new(
            RuleErrorKind::Incompatible,
            &description,
            EXAMPLE_ALGORITHM,
        ))
    }

    /// Returns, for each of the `new` rules, the index of the `old` rule whose usage it inherits.
    /// That is an equal rule, or else one with the same algorithm and period, or else the unmatched
    /// rule with the same algorithm and the nearest period.
    pub(crate) fn find_predecessors(old: &[Self], new: &[Self]) -> Vec<Option<usize>> {
        let predicates: [fn(Self, Self) -> bool; 3] = [
            |old, new| old == new,
            |old, new| old.has_same_algorithm(new) && old.period == new.period,
            Self::has_same_algorithm,
        ];
        let iter_pairs = || {
            (0..new.len())
                .flat_map(|new_index| (0..old.len()).map(move |old_index| (new_index, old_index)))
        };
        let get_period_ratio = |&(new_index, old_index): &(usize, usize)| {
            let new_period = new[new_index].period;
            let old_period = old[old_index].period;
            new_period.max(old_period) / new_period.min(old_period)
        };
        let mut predecessors = vec![None; new.len()];
        for is_match in predicates {
            while let Some((new_index, old_index)) = iter_pairs()
                .filter(|&(new_index, old_index)| {
                    predecessors[new_index].is_none()
                        && !predecessors.contains(&Some(old_index))
                        && is_match(old[old_index], new[new_index])
                })
                .min_by_key(get_period_ratio)
            {
                predecessors[new_index] = Some(old_index);
            }
        }
        predecessors
    }
}
