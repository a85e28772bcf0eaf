//! A `[limit.NAME]` section.

use std::collections::BTreeMap;

use super::headers::{HeaderFormat, validate_header_suffix};
use super::node::{ConfigError, Node, read_field};
use crate::registry::keys::pattern::Pattern;
use crate::rule::MAX_RULES;
use crate::store::table::DEFAULT_MAX_KEYS;
use crate::{Mode, Rule};

pub(crate) const MAX_PLAN_NAME_BYTES: usize = 64;
/// The longest prefix, and so the smallest range, that is assigned to one IPv6 customer.
pub(super) const DEFAULT_IPV6_PREFIX: u8 = 64;

/// The validated fields of one `[limit.NAME]` section.
#[derive(Clone, PartialEq)]
pub(crate) struct LimitSettings {
    pub(crate) is_defined: bool,
    pub(crate) mode: Mode,
    pub(crate) rules: Vec<Rule>,
    pub(crate) is_shared: bool,
    pub(crate) max_keys: usize,
    pub(crate) ipv6_prefix: u8,
    pub(crate) exempt: Vec<Pattern>,
    pub(crate) blocked: Vec<Pattern>,
    pub(crate) overrides: BTreeMap<Pattern, Vec<Rule>>,
    pub(crate) plans: BTreeMap<String, Vec<Rule>>,
    /// The lock-out for custom rules that have none. The lists of rules above already have it.
    pub(crate) lockout: Option<Rule>,
    pub(crate) header_format: HeaderFormat,
    pub(crate) header_suffix: Option<String>,
    #[cfg(feature = "redis")]
    pub(crate) fallback: Option<crate::Fallback>,
}

/// The settings of a limit that the rules do not define.
impl Default for LimitSettings {
    fn default() -> Self {
        Self {
            is_defined: false,
            mode: Mode::Block,
            rules: Vec::new(),
            is_shared: false,
            max_keys: DEFAULT_MAX_KEYS,
            ipv6_prefix: DEFAULT_IPV6_PREFIX,
            exempt: Vec::new(),
            blocked: Vec::new(),
            overrides: BTreeMap::new(),
            plans: BTreeMap::new(),
            lockout: None,
            header_format: HeaderFormat::default(),
            header_suffix: None,
            #[cfg(feature = "redis")]
            fallback: None,
        }
    }
}

impl LimitSettings {
    /// Returns the rules of the default plan, then of each named plan, then of each override.
    pub(crate) fn list_plans(&self) -> Vec<Vec<Rule>> {
        [&self.rules]
            .into_iter()
            .chain(self.plans.values())
            .chain(self.overrides.values())
            .cloned()
            .collect()
    }

    pub(crate) fn has_plain_headers(&self) -> bool {
        self.header_format == HeaderFormat::XRateLimit && self.header_suffix.is_none()
    }

    /// Parses the `[limit.NAME]` table `section`. `has_redis` is whether the file has a `[redis]`
    /// section.
    pub(super) fn read_section(
        section: Node<'_>,
        has_redis: bool,
        ipv6_prefix: u8,
    ) -> Result<Self, ConfigError> {
        let [
            rules,
            mode,
            shared,
            max_keys,
            exempt,
            blocked,
            overrides,
            plans,
            lockout,
            fallback,
            header_suffix,
        ] = section.read_fields([
            "rules",
            "mode",
            "shared",
            "max_keys",
            "exempt",
            "blocked",
            "overrides",
            "plans",
            "lockout",
            "fallback",
            "header_suffix",
        ])?;
        let mut limit = Self {
            is_defined: true,
            mode: Mode::Enforce,
            is_shared: has_redis,
            ipv6_prefix,
            ..Self::default()
        };
        read_field(&mut limit.mode, mode, |node| node.read_choice(Mode::LABELS))?;
        let lockout = match lockout {
            Some(node) => read_lockout(node)?,
            None => None,
        };
        limit.lockout = lockout;
        let read_rules = |list: Node<'_>| read_rules(list, lockout);
        read_field(&mut limit.rules, rules, read_rules)?;
        #[cfg(feature = "redis")]
        read_field(&mut limit.fallback, fallback, |node| {
            super::redis::read_fallback(node).map(Some)
        })?;
        #[cfg(not(feature = "redis"))]
        fallback
            .map(|node| node.read_choice([("local", ()), ("allow", ()), ("refuse", ())]))
            .transpose()?;
        for plan in plans.map_or(Ok(Vec::new()), Node::read_entries)? {
            if plan.value.is_table() {
                return Err(plan.create_error(
                    "must be a list of rules; a name with a dot in it needs quotes",
                ));
            }
            if !(1..=MAX_PLAN_NAME_BYTES).contains(&plan.name.len()) {
                return Err(plan.create_error(format_args!("is not a valid plan name: it has {} bytes, expected from 1 to {MAX_PLAN_NAME_BYTES} bytes", plan.name.len())));
            }
            limit.plans.insert(plan.name.into(), read_rules(plan)?);
        }
        read_field(&mut limit.header_suffix, header_suffix, |node| {
            validate_header_suffix(node.read_string()?)
                .map(Some)
                .map_err(|cause| node.create_error(cause))
        })?;
        read_field(&mut limit.is_shared, shared, Node::read_bool)?;
        read_field(&mut limit.max_keys, max_keys, |node| {
            node.read_integer(1..=u32::MAX as usize)
        })?;
        limit
            .read_keys([exempt, blocked, overrides], lockout)
            .map_err(ConfigError::with_key)?;
        if let Some(shared) = shared.filter(|_| limit.is_shared && !has_redis) {
            return Err(shared.create_error("needs a [redis] section"));
        }
        if rules.is_none() && matches!(limit.mode, Mode::Enforce | Mode::Shadow) {
            return Err(
                section.create_error("has no rules; for an unlimited limit, write rules = []")
            );
        }
        Ok(limit)
    }

    /// Parses the three fields that name keys. An override with no lock-out gets `lockout`.
    fn read_keys(
        &mut self,
        [exempt, blocked, overrides]: [Option<Node<'_>>; 3],
        lockout: Option<Rule>,
    ) -> Result<(), ConfigError> {
        let ipv6_prefix = self.ipv6_prefix;
        read_field(&mut self.exempt, exempt, read_patterns)?;
        read_field(&mut self.blocked, blocked, read_patterns)?;
        for entry in overrides.map_or(Ok(Vec::new()), Node::read_entries)? {
            if entry.value.is_table() {
                return Err(entry
                    .create_error("must be a list of rules; a key with a dot in it needs quotes"));
            }
            let rules = read_rules(entry, lockout)?;
            if rules.is_empty() {
                return Err(
                    entry.create_error("has no rules; to remove its limit, list it under exempt")
                );
            }
            let pattern = read_pattern(entry, entry.name)?;
            if pattern.compare_with_client(ipv6_prefix).is_lt() {
                return Err(entry.create_error(format_args!(
                    "is narrower than one client; expected a /{ipv6_prefix} range or a wider one"
                )));
            }
            if self.overrides.insert(pattern, rules).is_some() {
                return Err(entry.create_error("is another spelling of an earlier override's key"));
            }
        }
        Ok(())
    }
}

/// Parses a `lockout` field. Returns `None` for `"off"`.
fn read_lockout(node: Node<'_>) -> Result<Option<Rule>, ConfigError> {
    let Some(duration) = node.read_duration_or_off()? else {
        return Ok(None);
    };
    let rule = Rule::lockout(duration).map_err(|_| {
        node.create_error(format_args!("is {duration:?}, expected at most 3660 days"))
    })?;
    Ok(Some(rule))
}

/// Parses the rules in `list`. A non-empty list with no lock-out of its own gets the limit's
/// `lockout`.
fn read_rules(list: Node<'_>, lockout: Option<Rule>) -> Result<Vec<Rule>, ConfigError> {
    let mut rules = Vec::new();
    for item in list.list_items() {
        let parsed = Rule::parse_unchecked_list(item.read_string()?);
        rules.extend(
            parsed.map_err(|error| item.create_error(format_args!("is not a rule: {error}")))?,
        );
    }
    if !rules.is_empty() {
        rules.extend(lockout.filter(|_| !rules.iter().any(|rule| rule.is_lockout())));
        let message = if rules.len() > MAX_RULES {
            "is too long"
        } else {
            "is invalid"
        };
        Rule::check_list(&rules)
            .map_err(|error| list.create_error(format_args!("{message}: {error}")))?;
    }
    Ok(rules)
}

fn read_patterns(list: Node<'_>) -> Result<Vec<Pattern>, ConfigError> {
    let read_item = |item: Node<'_>| {
        if item.value.is_str() {
            return read_pattern(item, item.read_string()?);
        }
        item.read_integer(0..=u64::MAX)
            .map(Pattern::Number)
            .map_err(|_| {
                item.create_error(format_args!(
                    "must be a string, or an integer from 0 to {}",
                    u64::MAX
                ))
            })
    };
    list.list_items().into_iter().map(read_item).collect()
}

fn read_pattern(node: Node<'_>, text: &str) -> Result<Pattern, ConfigError> {
    Pattern::parse(text).map_err(|cause| {
        node.create_error(format_args!("{cause}; for a text key, begin with text:"))
    })
}
