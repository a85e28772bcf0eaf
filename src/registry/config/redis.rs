//! The `[redis]` section.

use std::env::VarError;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::node::{ConfigError, Node, read_field};
use crate::rule::quote;
use crate::{Fallback, Store, StoreSettings};

#[derive(PartialEq)]
pub(crate) struct RedisSettings {
    pub(crate) url: String,
    pub(crate) settings: StoreSettings,
}

impl RedisSettings {
    pub(super) fn read_section(section: Node<'_>) -> Result<Self, ConfigError> {
        let [url, prefix, deadline, fallback, nodes] =
            section.read_fields(["url", "prefix", "deadline", "fallback", "nodes"])?;
        let url = url.ok_or_else(|| section.create_error("has no url"))?;
        let expanded = expand_variables(url)?;
        Store::check_url(&expanded).map_err(|error| url.create_unnamed_error(error))?;
        let mut settings = StoreSettings::default();
        read_field(&mut settings.prefix, prefix, |node| {
            node.read_string().map(String::from)
        })?;
        settings
            .validate()
            .map_err(|error| prefix.unwrap_or(section).create_unnamed_error(error))?;
        read_field(&mut settings.deadline, deadline, |node| {
            node.read_duration(StoreSettings::DEADLINES)
        })?;
        read_field(&mut settings.nodes, nodes, |node| {
            node.read_integer(1..=StoreSettings::MAX_NODES)
        })?;
        read_field(&mut settings.fallback, fallback, read_fallback)?;
        Ok(Self {
            url: expanded,
            settings,
        })
    }
}

/// Replaces each `${NAME}` in `url` with that environment variable. A value in the credentials is
/// percent-encoded.
fn expand_variables(url: Node<'_>) -> Result<String, ConfigError> {
    let mut expanded = String::new();
    let mut rest = url.read_string()?;
    while let Some((before, after)) = rest.split_once("${") {
        let is_variable_name = |name: &str| {
            !name.is_empty()
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let variable = after
            .split_once('}')
            .filter(|(name, _)| is_variable_name(name));
        let Some((name, after_variable)) = variable else {
            return Err(url.create_error(
                "has a ${ that is not a variable such as ${REDIS_URL}; in a password, write %24{",
            ));
        };
        rest = after_variable;
        let value = std::env::var(name).map_err(|error| {
            let message = if error == VarError::NotPresent {
                "is not set"
            } else {
                "is not UTF-8"
            };
            url.create_error(format_args!(
                "needs the environment variable {}, which {message}",
                quote(name)
            ))
        })?;
        expanded += before;
        let is_query_credential = ["pass=", "password=", "user="]
            .iter()
            .any(|name| expanded.ends_with(name));
        if is_query_credential || (expanded.contains("://") && rest.contains('@')) {
            expanded.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            expanded += &value;
        }
    }
    Ok(expanded + rest)
}

pub(super) fn read_fallback(node: Node<'_>) -> Result<Fallback, ConfigError> {
    node.read_choice([
        ("local", Fallback::Local),
        ("allow", Fallback::Allow),
        ("refuse", Fallback::Refuse),
    ])
}
