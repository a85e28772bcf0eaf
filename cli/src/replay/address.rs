//! Parses the IP addresses in logs.

use std::net::{IpAddr, SocketAddr};

/// Parses an address that may have brackets or a port.
pub fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text).ok()?;
    let unbracketed = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
        .unwrap_or(text);
    unbracketed
        .parse()
        .ok()
        .or_else(|| text.parse::<SocketAddr>().ok().map(|socket| socket.ip()))
}

/// Returns the words of `text` that are addresses.
pub fn find_addresses(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(|byte| b" \t,\"()".contains(byte))
        .filter(|word| parse_address(word).is_some())
}
