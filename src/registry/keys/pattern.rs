//! Key patterns in a rules file's lists and overrides, and the map that matches keys against them.

use std::cmp::Ordering;
use std::net::IpAddr;

use foldhash::HashMap;

use super::network::{Network, NetworkMap};
use crate::Key;
use crate::key::{KeyHash, Secret};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pattern {
    Bytes(Vec<u8>),
    /// Matches the integer and also its digits as text, because an identifier from a header is
    /// text.
    Number(u64),
    /// Matches address keys only. Text keys never match, since a client may be able to choose them.
    Addresses(Network),
}

impl Pattern {
    /// Parses `text`. Returns the cause as `Err` if `text` resembles an address but is not a valid
    /// address or range.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if let Some(digits) = text.strip_prefix("hex:") {
            return hex::decode(digits)
                .map(Self::Bytes)
                .map_err(|_| "needs two hexadecimal digits for each byte".into());
        }
        let (text, has_text_prefix) = text
            .strip_prefix("text:")
            .map_or((text, false), |text| (text, true));
        let is_dotted = text.matches('.').count() > 1
            && text
                .chars()
                .all(|c| c.is_ascii_digit() || ".*/,:- ".contains(c));
        let starts_with_address = text
            .split(['/', ','])
            .next()
            .is_some_and(|start| start.trim().parse::<IpAddr>().is_ok());
        if !has_text_prefix && (is_dotted || starts_with_address || resembles_ipv6(text)) {
            return Network::parse(text).map(Self::Addresses);
        }
        let number = text
            .parse()
            .ok()
            .filter(|number: &u64| number.to_string() == text);
        Ok(number.map_or_else(|| Self::Bytes(text.into()), Self::Number))
    }

    /// Returns `Less` if the pattern is narrower than one client, `Equal` for one client, and
    /// `Greater` for several. An IPv6 client is a range with the length `ipv6_prefix`.
    pub(crate) fn compare_with_client(&self, ipv6_prefix: u8) -> Ordering {
        match self {
            Self::Addresses(network) => network.compare_with_client(ipv6_prefix),
            _ => Ordering::Equal,
        }
    }

    /// Calls `visit` with each key that the pattern matches. For a range, visits only the first
    /// address.
    pub(crate) fn visit_keys(&self, mut visit: impl FnMut(Key<'_>)) {
        match self {
            Self::Bytes(bytes) => visit(Key::Bytes(bytes)),
            Self::Number(number) => {
                visit(Key::Integer(*number));
                visit(Key::Bytes(number.to_string().as_bytes()));
            }
            Self::Addresses(network) => visit(Key::Address(network.get_first_address())),
        }
    }
}

/// Returns whether `text` is probably meant as an IPv6 address or range. Groups of digits with
/// single colons alone, as in a time or a MAC address, are not.
fn resembles_ipv6(text: &str) -> bool {
    let unbracketed = text.trim_start().trim_start_matches('[');
    let is_address_character =
        |character: char| character.is_ascii_hexdigit() || ":.".contains(character);
    let suffix = unbracketed.trim_start_matches(is_address_character);
    let address = &unbracketed[..unbracketed.len() - suffix.len()];
    let has_address_suffix = suffix.starts_with([']', '/', '%', '*']);
    address.matches(':').count() > 1
        && (has_address_suffix || suffix.is_empty() && address.contains("::"))
}

/// Maps keys to values by pattern. Of two entries with the same pattern, the later one is kept.
pub(crate) struct KeyMap<T> {
    exact: HashMap<KeyHash, T>,
    networks: NetworkMap<T>,
}

impl<T: Copy> KeyMap<T> {
    pub(crate) fn new<'a>(
        entries: impl Iterator<Item = (&'a Pattern, T)>,
        secret: &Secret,
    ) -> Self {
        let mut map = Self {
            exact: HashMap::default(),
            networks: NetworkMap::default(),
        };
        for (pattern, value) in entries {
            match pattern {
                Pattern::Addresses(network) => map.networks.insert(*network, value),
                _ => pattern.visit_keys(|key| _ = map.exact.insert(secret.hash_key(key), value)),
            }
        }
        map
    }

    /// Returns the value for a key. A key with an `address` is matched by range, and any other by
    /// `key_hash`.
    #[inline(always)]
    pub(crate) fn get(&self, key_hash: KeyHash, address: Option<IpAddr>) -> Option<T> {
        match address {
            Some(address) => self.networks.get(address),
            None => self.exact.get(&key_hash).copied(),
        }
    }
}
