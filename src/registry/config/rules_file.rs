//! Parses a complete rules file.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use toml::de::DeValue;

use super::limit::{DEFAULT_IPV6_PREFIX, LimitSettings};
use super::node::{self, ConfigError, Node};
#[cfg(feature = "redis")]
use super::redis::RedisSettings;
use super::{HeaderFormat, guard, host, syntax};
use crate::registry::error::create_unknown_limit_error;
use crate::registry::keys::network::Network;
use crate::registry::keys::proxies::{ClientHeader, Proxies};
use crate::rule::quote;
use crate::store::host::HostSettings;
use crate::{GuardSettings, RegistryError, RegistryErrorKind};

/// The maximum file size, which is enough for a few hundred thousand listed keys.
pub(crate) const MAX_BYTES: usize = 8 << 20;
/// The maximum total of limits, plans, overrides, guards and shedders. Each takes from 1 to 35 KB before it
/// has any keys.
const MAX_SECTIONS: usize = 10_000;

/// The validated contents of a rules file.
#[derive(Default)]
pub(crate) struct RulesFile {
    /// False if the file has only comments.
    has_sections: bool,
    pub(crate) text: Arc<str>,
    #[cfg(feature = "redis")]
    pub(crate) redis: Option<RedisSettings>,
    /// The connection for `redis`, if a reload has opened it in advance.
    #[cfg(feature = "redis")]
    pub(crate) store: Option<crate::Store>,
    pub(crate) host: Option<HostSettings>,
    pub(crate) proxies: Proxies,
    pub(crate) limits: BTreeMap<String, LimitSettings>,
    pub(crate) guards: BTreeMap<String, GuardSettings>,
    pub(crate) shedders: BTreeSet<String>,
}

fn create_empty_file_error() -> RegistryError {
    RegistryError::new(
        RegistryErrorKind::InvalidRules,
        "the rules are empty; to have no limits, write [limit]",
    )
}

impl RulesFile {
    /// Parses `bytes` for a reload. Rejects a file with no sections, so that one truncated in its
    /// opening comments does not remove every limit.
    pub(crate) fn parse_replacement(bytes: &[u8]) -> Result<Self, RegistryError> {
        let file = Self::parse(bytes)?;
        if !file.has_sections {
            return Err(create_empty_file_error());
        }
        Ok(file)
    }

    /// Parses `bytes`, which are UTF-8, or UTF-16 with a byte order mark.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, RegistryError> {
        if bytes.len() > MAX_BYTES {
            return Err(RegistryError::new(
                RegistryErrorKind::InvalidRules,
                "the rules exceed the maximum size of 8 MiB",
            ));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        if text.trim().is_empty() {
            return Err(create_empty_file_error());
        }
        Self::parse_text(&text).map_err(
            |ConfigError {
                 byte_offset,
                 message,
                 has_key,
             }| {
                let line_number = 1 + text
                    .bytes()
                    .take(byte_offset)
                    .filter(|&byte| byte == b'\n')
                    .count();
                let error = RegistryError::new(
                    RegistryErrorKind::InvalidRules,
                    format!("line {line_number}: {message}"),
                );
                if has_key {
                    error.with_log_message(format!(
                        "line {line_number}: an entry of exempt, blocked or overrides is invalid; \
                         limitry check shows the cause"
                    ))
                } else {
                    error
                }
            },
        )
    }

    /// Returns only the settings that another process needs to inspect the limit `name`. Fails
    /// unless that limit is in Redis or in an existing host file.
    pub(crate) fn select_for_inspection(mut self, name: &str) -> Result<Self, RegistryError> {
        let Some(settings) = self.limits.remove(name) else {
            return Err(create_unknown_limit_error(
                name,
                &self.limits.into_keys().collect(),
            ));
        };
        if settings.is_shared {
            self.host = None;
            #[cfg(feature = "redis")]
            if let Some(RedisSettings { settings, .. }) = &mut self.redis {
                settings.is_node = false;
                settings.deadline = settings.deadline.max(std::time::Duration::from_secs(2));
            }
        } else {
            #[cfg(feature = "redis")]
            {
                self.redis = None;
            }
            let Some(host) = self.host.take() else {
                let message = format!(
                    "the limit {} is local to each process; query the service's admin handler",
                    quote(name)
                );
                return Err(RegistryError::new(
                    RegistryErrorKind::InvalidArgument,
                    message,
                ));
            };
            self.host = Some(host.for_inspection()?);
        }
        Ok(Self {
            limits: [(name.to_owned(), settings)].into(),
            guards: BTreeMap::new(),
            shedders: BTreeSet::new(),
            ..self
        })
    }

    fn parse_text(text: &str) -> Result<Self, ConfigError> {
        let root = syntax::parse(text)?;
        let has_sections = !root.is_empty();
        let root = DeValue::Table(root);
        let [redis, host, http, limits, guards, shedders] = Node::root(&root)
            .read_fields(["redis", "host", "http", "limit", "guard", "shedder"])?;

        let mut file = Self {
            has_sections,
            text: text.into(),
            ..Self::default()
        };
        let mut ipv6_prefix = DEFAULT_IPV6_PREFIX;
        let mut header_format = HeaderFormat::default();
        #[cfg(feature = "redis")]
        if let Some(section) = redis {
            file.redis = Some(RedisSettings::read_section(section)?);
        }
        if let Some(redis) = redis.filter(|_| !cfg!(feature = "redis")) {
            return Err(
                redis.create_error("needs limitry's redis feature, which this program lacks")
            );
        }
        file.host = host.map(host::read_section).transpose()?;
        if let Some(http) = http {
            let [proxies, prefix, header, headers] =
                http.read_fields(["trusted_proxies", "ipv6_prefix", "client_header", "headers"])?;
            node::read_field(&mut header_format, headers, |node| {
                node.read_choice(HeaderFormat::LABELS)
            })?;
            node::read_field(&mut file.proxies.header, header, |header| {
                let message = "is not the name of a header, such as \"X-Real-IP\"";
                ClientHeader::new(header.read_string()?).ok_or_else(|| header.create_error(message))
            })?;
            for proxy in proxies.into_iter().flat_map(Node::list_items) {
                match (proxy.read_string()?, Network::parse(proxy.read_string()?)) {
                    ("unix", _) => file.proxies.trust_unix_sockets(),
                    (_, Ok(network)) => file.proxies.trust_network(network),
                    (_, Err(cause)) => {
                        return Err(proxy.create_error(format_args!(
                            "{cause}; for a Unix socket, write \"unix\""
                        )));
                    }
                }
            }
            node::read_field(&mut ipv6_prefix, prefix, |prefix| {
                prefix.read_integer(1..=128)
            })?;
        }

        let mut section_count = 0;
        let mut count_sections = |node: Node<'_>, added_count: usize| {
            section_count += added_count;
            let message =
                "exceeds the maximum of 10,000 limits, plans, overrides, guards and shedders";
            if section_count > MAX_SECTIONS {
                Err(node.create_error(message))
            } else {
                Ok(())
            }
        };
        for limit in limits.map_or(Ok(Vec::new()), Node::read_entries)? {
            let mut settings = LimitSettings::read_section(limit, redis.is_some(), ipv6_prefix)
                .map_err(|error| error.with_section("limit", limit))?;
            count_sections(limit, 1 + settings.overrides.len() + settings.plans.len())?;
            settings.header_format = header_format;
            file.limits.insert(limit.name.into(), settings);
        }
        for guard in guards.map_or(Ok(Vec::new()), Node::read_entries)? {
            count_sections(guard, 1)?;
            let settings =
                guard::read_section(guard).map_err(|error| error.with_section("guard", guard))?;
            file.guards.insert(guard.name.into(), settings);
        }
        for shedder in shedders.map_or(Ok(Vec::new()), Node::read_entries)? {
            count_sections(shedder, 1)?;
            let fields = shedder.read_entries()?;
            if let Some(field) = fields.first() {
                let error = field.create_error("is not a setting; a shedder has none");
                return Err(error.with_section("shedder", shedder));
            }
            file.shedders.insert(shedder.name.into());
        }
        Ok(file)
    }
}
