//! Identifies clients: the key patterns of lists and overrides, IP address ranges, and trusted
//! proxies.

pub(super) mod network;
pub(super) mod pattern;
pub(super) mod proxies;
