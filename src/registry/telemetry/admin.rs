//! The admin handler: reports a registry's limits, their most denied keys, and one key's state.

use std::borrow::Cow;
use std::collections::HashSet;
use std::time::Duration;

use super::admin_json::{
    DeniedKey, ErrorReport, KeyName, KeyState, KeysReport, LimitOverview, LimitSummary,
    LimitsReport, RuleBalance, to_json_line,
};
use crate::registry::keys::pattern::Pattern;
use crate::registry::state::policy::{KeyList, Policy};
use crate::registry::state::stored_key::StoredKey;
use crate::rule::{get_counter_keys, quote};
use crate::sync::lock;
use crate::{
    Key, Limit, Mode, Registry, RegistryError, RegistryErrorKind, Rule, RuleUsage, Source,
};

/// The maximum length of a limit's `most_refused` list.
const MAX_DENIED_KEYS: usize = 20;

/// A failed admin query.
struct QueryError {
    http_status: u16,
    message: String,
}

impl QueryError {
    fn new(http_status: u16, message: impl ToString) -> Self {
        Self {
            http_status,
            message: message.to_string(),
        }
    }
}

/// The parameters of an admin query string.
#[derive(Default)]
struct QueryParameters<'a> {
    limit: Option<Cow<'a, str>>,
    key: Option<Cow<'a, str>>,
    plan: Option<Cow<'a, str>>,
    rules: Option<Cow<'a, str>>,
}

impl<'a> QueryParameters<'a> {
    fn parse(query: &'a str) -> Result<Self, QueryError> {
        let mut parameters = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "limit" => parameters.limit = Some(value),
                "key" => parameters.key = Some(value),
                "plan" => parameters.plan = Some(value),
                "rules" => parameters.rules = Some(value),
                _ => {
                    let message = format!(
                        "unknown parameter {}; expected limit, key, plan or rules",
                        quote(&name)
                    );
                    return Err(QueryError::new(400, message));
                }
            }
        }
        Ok(parameters)
    }
}

/// Converts `time` to seconds, rounded up to a millisecond.
fn to_seconds(time: Duration) -> f64 {
    time.as_nanos().div_ceil(1_000_000) as f64 / 1e3
}

/// Returns `key` in the syntax that [`visit_keys`] parses. Bytes that are not UTF-8 are in
/// hexadecimal.
fn format_key(key: Key<'_>) -> KeyName {
    let (key, kind) = match key {
        Key::Integer(number) => (number.to_string(), "number"),
        Key::Address(address) => (address.to_string(), "address"),
        Key::Bytes(bytes) => match String::from_utf8_lossy(bytes) {
            text if text.contains(char::REPLACEMENT_CHARACTER) => {
                (format!("hex:{}", hex::encode(bytes)), "bytes")
            }
            text if needs_text_prefix(&text) => (format!("text:{text}"), "text"),
            text => (text.into_owned(), "text"),
        },
    };
    KeyName { key, kind }
}

/// Returns whether `text` would be parsed as another key, or rejected, without the `text:` prefix.
fn needs_text_prefix(text: &str) -> bool {
    text.starts_with("text:")
        || text.starts_with("hex:")
        || !matches!(
            Pattern::parse(text),
            Ok(Pattern::Bytes(_) | Pattern::Number(_))
        )
}

/// Returns the `most_refused` entry for `stored_key`.
fn describe_denied_key(stored_key: &StoredKey, denial_count: u64) -> DeniedKey {
    let (key, is_truncated) = match stored_key {
        StoredKey::Bytes {
            prefix,
            is_truncated,
        } => match str::from_utf8(prefix) {
            // Truncation may have split the last character.
            Err(error) if *is_truncated && error.error_len().is_none() => {
                (Key::Bytes(&prefix[..error.valid_up_to()]), true)
            }
            _ => (Key::Bytes(prefix), *is_truncated),
        },
        StoredKey::Integer(number) => (Key::Integer(*number), false),
        StoredKey::Address(address) => (Key::Address(*address), false),
    };
    DeniedKey {
        name: format_key(key),
        denial_count,
        is_truncated,
    }
}

/// Calls `visit` with each key that `name` denotes. Digits denote both an integer and text, and an
/// address also denotes its text.
fn visit_keys(
    name: &str,
    policy: &Policy,
    mut visit: impl FnMut(Key<'_>),
) -> Result<(), RegistryError> {
    let create_error = |cause: &str| {
        let message = format!("the key {} {cause}", quote(name));
        RegistryError::new(RegistryErrorKind::InvalidArgument, message)
    };
    if name.contains(char::REPLACEMENT_CHARACTER) {
        return Err(create_error("is not UTF-8; write its bytes as in hex:ff00"));
    }
    if let Some(text) = name.strip_prefix("text:") {
        visit(Key::Bytes(text.as_bytes()));
        return Ok(());
    }
    let pattern = Pattern::parse(name)
        .map_err(|cause| create_error(&format!("{cause}; for a text key, begin with text:")))?;
    if pattern
        .compare_with_client(policy.settings.ipv6_prefix)
        .is_gt()
    {
        return Err(create_error(
            "is a range of several clients; expected one client",
        ));
    }
    pattern.visit_keys(&mut visit);
    if let Pattern::Addresses(_) = pattern {
        visit(Key::Bytes(name.as_bytes()));
    }
    Ok(())
}

/// Returns whether `key` has usage or a lock-out under any plan of `limit`. Also returns true if
/// Redis does not respond.
fn has_usage(key: Key<'_>, limit: &Limit) -> bool {
    let settings = &limit.entry.get_policy().settings;
    // Plans with the same counters have the same usage, so one of them is enough.
    let mut counter_lists = HashSet::new();
    let other_plans = settings
        .plans
        .iter()
        .filter(|(_, rules)| counter_lists.insert(get_counter_keys(rules)))
        .map(|(name, _)| limit.with_known_plan(name));
    let is_in_use = |usage: &RuleUsage| usage.used > 0 && !usage.rule.is_in_flight();
    [limit.clone()].into_iter().chain(other_plans).any(|plan| {
        plan.usage(key)
            .map_or(true, |usage| usage.iter().any(is_in_use))
    })
}

impl Limit {
    fn create_summary(&self) -> LimitSummary {
        let policy = self.entry.get_policy();
        let named_mode = Mode::LABELS
            .iter()
            .find(|(_, mode)| *mode == policy.settings.mode);
        LimitSummary {
            name: self.entry.name.clone(),
            mode: named_mode.map_or("", |(name, _)| name),
            backend: policy.backend.get_name(),
        }
    }

    fn create_overview(&self) -> LimitOverview {
        let settings = &self.entry.get_policy().settings;
        let format_rules = |rules: &[Rule]| rules.iter().map(Rule::to_string).collect::<Vec<_>>();
        let denial_sample = lock(&self.entry.statistics).denial_sample.clone();
        let denied_keys = denial_sample.list_top_keys(MAX_DENIED_KEYS);
        LimitOverview {
            summary: self.create_summary(),
            rules: format_rules(&settings.rules),
            plans: settings
                .plans
                .iter()
                .map(|(name, rules)| (name.clone(), format_rules(rules)))
                .collect(),
            most_denied_keys: denied_keys
                .iter()
                .map(|(key, count)| describe_denied_key(key, *count))
                .collect(),
        }
    }
}

/// Returns the state of `key` under its override or else the plan of `limit`, or `None` if Redis
/// does not respond.
fn read_key_state(key: Key<'_>, policy: &Policy, limit: &Limit) -> Option<KeyState> {
    let (counted_key, key_hash) = policy.hash_key(key);
    let usage = limit.usage(key).ok()?;
    let (lockouts, other_rules): (Vec<&RuleUsage>, Vec<_>) =
        usage.iter().partition(|usage| usage.rule.is_lockout());
    let active_lockout = lockouts.first().filter(|lockout| lockout.used > 0);
    let describe_usage = |usage: &RuleUsage| {
        let to_field =
            |time: Option<Duration>| (!usage.rule.is_in_flight()).then(|| time.map(to_seconds));
        RuleBalance {
            rule: usage.rule.to_string(),
            remaining: usage.remaining,
            seconds_until_full: to_field(usage.full_after),
            limit: usage.limit,
            used: usage.used,
            seconds_until_reset: to_field(usage.reset_after),
        }
    };
    Some(KeyState {
        name: format_key(counted_key),
        listed: policy
            .find_list(key_hash, key.address())
            .map(|list| match list {
                KeyList::Exempt => "exempt",
                KeyList::Blocked => "blocked",
            }),
        rules: other_rules.into_iter().map(describe_usage).collect(),
        locked_out_for_seconds: active_lockout
            .and_then(|lockout| lockout.reset_after)
            .map(to_seconds),
    })
}

/// Returns `limit` under the plan `plan_name` or under custom `rules`. An empty value is as none.
fn select_plan(
    limit: &Limit,
    plan_name: Option<&str>,
    rules: Option<&str>,
) -> Result<Limit, QueryError> {
    match [plan_name, rules].map(|value| value.filter(|text| !text.is_empty())) {
        [None, None] => Ok(limit.clone()),
        [Some(name), None] if limit.entry.get_policy().settings.plans.contains_key(name) => {
            Ok(limit.with_known_plan(name))
        }
        [Some(name), None] => {
            let message = format!(
                "the limit {} has no plan {}",
                quote(&limit.entry.name),
                quote(name)
            );
            Err(QueryError::new(404, message))
        }
        [None, Some(text)] => Rule::parse_list(text)
            .and_then(|rules| limit.with_rules(&rules))
            .map_err(|error| QueryError::new(400, error)),
        [Some(_), Some(_)] => Err(QueryError::new(
            400,
            "both plan and rules are set, expected one",
        )),
    }
}

impl Registry {
    /// Handles an operator's `query` string, and returns an HTTP status and JSON. The call consumes
    /// nothing, and may block for a round trip to Redis.
    ///
    /// | `query` | Response |
    /// |---|---|
    /// | Empty | Each limit's rules, and its most denied keys in the last minute or two |
    /// | `limit=api` | One limit's rules and most denied keys |
    /// | `limit=api&key=alice`, and optionally `&plan=pro` or `&rules=fixed-window+1M/month` | Each rule's usage for that key, and any lock-out |
    ///
    /// Keys can be secrets, so let only operators read the response.
    pub fn admin(&self, query: &str) -> (u16, String) {
        match self.run_admin_query(query) {
            Ok(json) => (200, json),
            Err(QueryError {
                http_status,
                message,
            }) => (http_status, to_json_line(&ErrorReport { error: message })),
        }
    }

    fn run_admin_query(&self, query: &str) -> Result<String, QueryError> {
        let QueryParameters {
            limit,
            key,
            plan,
            rules,
        } = QueryParameters::parse(query)?;
        let find_limit = |name: &str| {
            self.find_limit(name)
                .map_err(|error| QueryError::new(404, error))
        };
        let limits = match (limit, key, plan.is_some() || rules.is_some()) {
            (None, None, false) => {
                let names = lock(&self.0.names).list_reported_names();
                let limits = names.iter().filter_map(|name| self.find_limit(name).ok());
                limits.map(|limit| limit.create_overview()).collect()
            }
            (Some(name), None, false) => vec![find_limit(&name)?.create_overview()],
            (Some(name), Some(key), _) => {
                let limit = find_limit(&name)?;
                let plan = select_plan(&limit, plan.as_deref(), rules.as_deref())?;
                let report = self.report_keys(&plan, &key)?;
                return Ok(to_json_line(&report));
            }
            _ => {
                let message = "the key parameter requires limit, and plan and rules require key";
                return Err(QueryError::new(400, message));
            }
        };
        Ok(to_json_line(&LimitsReport { limits }))
    }

    /// Returns the state of each key that `key_name` denotes, under the plan of `limit`.
    fn report_keys(&self, limit: &Limit, key_name: &str) -> Result<KeysReport, QueryError> {
        let policy = limit.entry.get_policy();
        let mut states = Vec::new();
        visit_keys(key_name, &policy, |key| {
            states.push(read_key_state(key, &policy, limit))
        })
        .map_err(|error| QueryError::new(400, error))?;
        let Some(keys) = states.into_iter().collect() else {
            return Err(QueryError::new(503, self.create_redis_error()));
        };
        Ok(KeysReport {
            summary: limit.create_summary(),
            keys,
        })
    }

    /// For the command: resets `key` under every plan of `limit`, and any custom `rules`.
    /// `key` has the syntax of
    /// [`admin`](Self::admin)'s parameter. Returns whether the key had any usage or a lock-out.
    #[doc(hidden)]
    pub fn reset_by_name(
        &self,
        limit: &str,
        key: &str,
        rules: Option<&str>,
    ) -> Result<bool, RegistryError> {
        let limit = select_plan(&self.require_limit(limit)?, None, rules).map_err(|error| {
            RegistryError::new(RegistryErrorKind::InvalidArgument, error.message)
        })?;
        let policy = limit.entry.get_policy();
        let mut had_usage = false;
        let mut used_fallback = false;
        visit_keys(key, &policy, |key| {
            had_usage |= has_usage(key, &limit);
            used_fallback |= limit.reset(key).source() == Source::Fallback;
        })?;
        if used_fallback {
            Err(self.create_redis_error())
        } else {
            Ok(had_usage)
        }
    }

    /// Returns the error for an operation that got no response from Redis.
    fn create_redis_error(&self) -> RegistryError {
        let message = "Redis did not reply";
        #[cfg(feature = "redis")]
        if let Some(cause) = self.store_health().and_then(|health| health.problem) {
            return RegistryError::new(RegistryErrorKind::Redis, format!("{message}: {cause}"));
        }
        RegistryError::new(RegistryErrorKind::Redis, message)
    }
}
