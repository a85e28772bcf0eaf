//! Finds the client behind trusted proxies.
//!
//! Each proxy appends its own peer to a header. So an entry can be trusted only if everything to
//! its right was written by a trusted proxy, and the scan stops at the first entry that is not a
//! trusted proxy.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use log::Level;

use super::network::{Network, NetworkMap};
use crate::memory::{Live, pin};
use crate::registry::fork_lock::log_message;

/// Bounds the work for a long header. No real request passes this many proxies.
const MAX_ENTRIES: usize = 64;

/// The name of the header that proxies write the client's address in, in lower case.
#[derive(Clone, Copy)]
pub struct ClientHeader {
    bytes: [u8; 64],
    length: u8,
}

impl ClientHeader {
    pub(crate) fn new(name: &str) -> Option<Self> {
        let mut bytes = [0; _];
        bytes
            .get_mut(..name.len())?
            .copy_from_slice(name.as_bytes());
        bytes.make_ascii_lowercase();
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        (!name.is_empty() && name.bytes().all(is_name_byte)).then_some(Self {
            bytes,
            length: name.len() as u8,
        })
    }
}

impl std::ops::Deref for ClientHeader {
    type Target = str;

    fn deref(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length.into()]).expect("a header name is ASCII")
    }
}

impl Default for ClientHeader {
    fn default() -> Self {
        Self::new("X-Forwarded-For").expect("the default header name is valid")
    }
}

impl std::fmt::Debug for ClientHeader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (**self).fmt(f)
    }
}

/// The trusted proxies and the client header, from the rules file's `[http]` section.
#[derive(Default)]
pub(crate) struct Proxies {
    networks: NetworkMap<()>,
    has_networks: bool,
    has_unix_sockets: bool,
    pub(crate) header: ClientHeader,
    /// Whether a trusted proxy's request with no client address has been logged. The flag guards no
    /// memory, so accesses are relaxed.
    has_logged_missing_client: AtomicBool,
}

impl Proxies {
    pub(crate) fn trust_network(&mut self, network: Network) {
        self.networks.insert(network, ());
        self.has_networks = true;
    }

    pub(crate) fn trust_unix_sockets(&mut self) {
        self.has_unix_sockets = true;
    }

    /// Returns whether `peer` is a trusted proxy. `None` is a Unix socket.
    #[inline]
    fn is_trusted(&self, peer: Option<IpAddr>) -> bool {
        let is_listed = |address| self.has_networks && self.networks.get(address).is_some();
        peer.map_or(self.has_unix_sockets, is_listed)
    }
}

/// The active [`Proxies`], which a reload replaces without blocking readers.
pub(crate) struct LiveProxies {
    active: Live<Proxies>,
    /// Incremented after each change, so that a language binding can cache the header name.
    pub(crate) version: AtomicU32,
    /// Whether every limit has the default response headers. A binding caches it under `version`
    /// too. Otherwise it guards no memory.
    has_plain_headers: AtomicBool,
}

impl LiveProxies {
    pub(crate) fn new() -> Self {
        Self {
            active: Live::new(Proxies::default()),
            version: AtomicU32::new(0),
            has_plain_headers: AtomicBool::new(true),
        }
    }

    #[inline]
    pub(crate) fn has_plain_headers(&self) -> bool {
        self.has_plain_headers.load(Ordering::Relaxed)
    }

    pub(crate) fn set(&self, proxies: Proxies, has_plain_headers: bool) {
        self.has_plain_headers
            .store(has_plain_headers, Ordering::Relaxed);
        self.active.replace(|_| proxies);
        // A thread that acquires the new version then reads these proxies, or later ones.
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Returns the client header, or `None` if no proxy is trusted.
    pub(crate) fn get_client_header(&self) -> Option<ClientHeader> {
        let pin = pin();
        let proxies = self.active.get(&pin);
        (proxies.has_networks || proxies.has_unix_sockets).then_some(proxies.header)
    }

    /// Returns the client behind `peer`. `get_header_values` is called only if `peer` is trusted.
    /// That function is the caller's code, so it must not run under a pin.
    #[inline]
    pub(crate) fn find_client<'a, L: DoubleEndedIterator<Item = &'a [u8]>>(
        &self,
        peer: Option<IpAddr>,
        get_header_values: impl FnOnce(&str) -> L,
    ) -> Option<IpAddr> {
        let is_trusted = self.active.get(&pin()).is_trusted(peer);
        let client = if is_trusted {
            self.scan_header(get_header_values).or(peer)
        } else {
            peer
        };
        client.map(|address| address.to_canonical())
    }

    /// Scans the client header from the right, and returns the first untrusted address, or else the
    /// last valid one.
    fn scan_header<'a, L: DoubleEndedIterator<Item = &'a [u8]>>(
        &self,
        get_header_values: impl FnOnce(&str) -> L,
    ) -> Option<IpAddr> {
        let header = self.active.get(&pin()).header;
        let is_rfc_7239 = &*header == "forwarded";
        let always_has_port = &*header == "cloudfront-viewer-address";
        let entries = get_header_values(&header)
            .rev()
            .flat_map(|line| split_from_right(line, b',', is_rfc_7239))
            .take(MAX_ENTRIES);
        let mut client = None;
        for entry in entries.filter(|entry| !entry.is_empty()) {
            let node = if is_rfc_7239 {
                find_for_parameter(entry)
            } else {
                Some(entry)
            };
            let Some(address) = node.and_then(|node| parse_address(node, always_has_port)) else {
                break;
            };
            client = Some(address);
            if !self.active.get(&pin()).is_trusted(client) {
                break;
            }
        }
        let set_if_unset = |flag: &AtomicBool| {
            !flag.load(Ordering::Relaxed) && !flag.swap(true, Ordering::Relaxed)
        };
        if client.is_none() && set_if_unset(&self.active.get(&pin()).has_logged_missing_client) {
            let message = format!(
                "a trusted proxy sent a request with no address in {header:?}, so the proxy itself is the client: \
                 if it writes another header, name that as client_header in [http]"
            );
            log_message(Level::Warn, message);
        }
        client
    }
}

/// Splits `text` at `separator`, from the right. With `has_quotes`, a separator in quotes is
/// ignored, since a proxy may repeat the client's input there.
fn split_from_right(text: &[u8], separator: u8, has_quotes: bool) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let is_separator = move |&byte: &u8| {
        is_quoted ^= has_quotes && byte == b'"';
        byte == separator && !is_quoted
    };
    text.rsplit(is_separator).map(<[u8]>::trim_ascii)
}

/// Returns the value of `for` in an `element` of RFC 7239's `Forwarded`. An element with a
/// backslash has none, since its quoting is ambiguous.
fn find_for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = split_from_right(element, b';', true).filter_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    let value = values
        .next()
        .filter(|_| values.next().is_none() && !element.contains(&b'\\'))?;
    Some(
        value
            .strip_prefix(b"\"")
            .and_then(|rest| rest.strip_suffix(b"\""))
            .unwrap_or(value),
    )
}

/// Parses an address as proxies write it: bare or in brackets, with or without a port or a zone.
///
/// Without brackets, `2001:db8::1:443` is either a complete address or one with a port.
/// `always_has_port` selects the second.
fn parse_address(entry: &[u8], always_has_port: bool) -> Option<IpAddr> {
    let entry = str::from_utf8(entry).ok()?;
    let parse_host = |host: &str| {
        let host = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(host);
        host.split('%').next()?.parse().ok()
    };
    let parse_before_port = || {
        let (host, _) = entry.rsplit_once(':').filter(|(_, port)| is_port(port))?;
        parse_host(host)
    };
    if always_has_port {
        parse_before_port().or_else(|| parse_host(entry))
    } else {
        parse_host(entry).or_else(parse_before_port)
    }
}

/// Returns whether `text` is a port number, or one of RFC 7239's obfuscated ports, such as `_p1`.
fn is_port(text: &str) -> bool {
    let is_obfuscated = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match text.strip_prefix('_') {
        Some(name) => !name.is_empty() && name.bytes().all(is_obfuscated),
        None => text.parse::<u16>().is_ok(),
    }
}
