//! Rules that a caller gives to [`Limit::with_rules`](crate::Limit::with_rules).
//!
//! The rules are plain data in the handle, so a customer costs nothing beyond its handle. The limit
//! keeps one *template* plan for each layout of counters, which each call applies the handle's
//! numbers to. A host file stores each rule in its catalog, so there a template is for one list of
//! rules.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::LazyLock;

use foldhash::quality::RandomState;

use crate::Rule;
use crate::engine::CounterList;
use crate::rule::get_counter_key;

/// Templates are identified by their hashes alone. With 65,536 of them, the chance that any two
/// collide is about 1 in 10^10.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

#[derive(Clone)]
pub(crate) struct CustomRules {
    pub(crate) rules: CounterList<Rule>,
    /// Equal for rules that have the same counters in the same order.
    pub(crate) layout_hash: u64,
    /// Equal for rules that also decide alike.
    pub(crate) rules_hash: u64,
}

impl PartialEq for CustomRules {
    fn eq(&self, other: &Self) -> bool {
        self.rules_hash == other.rules_hash
    }
}

impl CustomRules {
    #[inline]
    pub(crate) fn new(rules: &[Rule]) -> Self {
        let mut hasher = HASHER.build_hasher();
        for index in 0..rules.len() {
            get_counter_key(rules, index).hash(&mut hasher);
        }
        let layout_hash = hasher.finish();
        for rule in rules {
            (
                rule.count,
                rule.size(),
                rule.period,
                rule.has_expiring_debt(),
            )
                .hash(&mut hasher);
        }
        Self {
            rules: match *rules {
                [rule] => CounterList::One(rule),
                _ => CounterList::Several(rules.into()),
            },
            layout_hash,
            rules_hash: hasher.finish(),
        }
    }
}
