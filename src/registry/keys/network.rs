//! Ranges of IP addresses. An IPv4 address is stored in its IPv4-mapped form, so each client has
//! one representation.

use std::cmp::Ordering;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use foldhash::HashMap;
use ipnet::IpNet;

/// The length of the IPv4-mapped and NAT64 prefixes, which an IPv4 address follows.
const IPV4_PREFIX_LENGTH: u8 = 96;
const IPV4_MAPPED_PREFIX: u128 = 0xffff << 32;
/// RFC 6052's prefix, by which IPv4 clients reach a server that has only IPv6.
const NAT64_PREFIX: u128 = 0x64_ff9b << 96;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Network {
    bits: u128,
    length: u8,
}

impl Network {
    #[inline(always)]
    fn new(address: IpAddr, length: u8) -> Self {
        let bits = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) if address.to_bits() >> 32 << 32 == NAT64_PREFIX => {
                Ipv4Addr::from_bits(address.to_bits() as u32)
                    .to_ipv6_mapped()
                    .to_bits()
            }
            IpAddr::V6(address) => address.to_bits(),
        };
        Self { bits, length: 128 }.truncate_to(length)
    }

    #[inline(always)]
    fn truncate_to(self, length: u8) -> Self {
        Self {
            bits: self.bits & !u128::MAX.unbounded_shr(length.into()),
            length,
        }
    }

    #[inline(always)]
    fn is_ipv4(self) -> bool {
        self.bits >> 32 << 32 == IPV4_MAPPED_PREFIX
    }

    /// Parses an address, or a range in CIDR notation. A range with host bits, such as
    /// `10.1.2.3/8`, is ambiguous and is rejected. An error is a predicate whose subject is `text`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if text.contains(',') {
            return Err("has a comma; give each address its own quotes".into());
        }
        // The parts are parsed separately, since a rules file allows spaces around them and rejects
        // leading zeros in an address, unlike `IpNet::from_str`.
        let (address_text, length_text) = match text.split_once('/') {
            Some((address_text, length_text)) => (address_text.trim(), Some(length_text.trim())),
            None => (text.trim(), None),
        };
        let address = match address_text
            .parse()
            .map_err(|_| describe_invalid_address(address_text))?
        {
            // A NAT64 address is validated in the IPv4-mapped form in which it is stored.
            address @ IpAddr::V6(_) => Ipv6Addr::from_bits(Self::new(address, 128).bits).into(),
            address => address,
        };
        let mut range = IpNet::from(address);
        let max_length = range.max_prefix_len();
        if let Some(length_text) = length_text {
            range = length_text
                .parse()
                .ok()
                .and_then(|length| IpNet::new(address, length).ok())
                .ok_or_else(|| {
                    format!("must have a length from 0 to {max_length} after its slash")
                })?;
        }
        if range.network() != address {
            return Err(format!(
                "is not the start of its range; write \"{}\", or the address alone",
                range.trunc()
            ));
        }
        Ok(Self::new(address, 128 - max_length + range.prefix_len()))
    }

    /// Returns the address that identifies a client: an IPv4 `address` unchanged, or the first
    /// `ipv6_prefix` bits of an IPv6 one.
    #[inline(always)]
    pub(crate) fn to_client_address(address: IpAddr, ipv6_prefix: u8) -> IpAddr {
        let host_network = Self::new(address, 128);
        if host_network.is_ipv4() {
            host_network
        } else {
            host_network.truncate_to(ipv6_prefix)
        }
        .get_first_address()
    }

    #[inline(always)]
    pub(crate) fn get_first_address(self) -> IpAddr {
        // `to_canonical` is not always inlined, and the fast path must make no call.
        match self.bits >> 32 {
            0xffff => Ipv4Addr::from_bits(self.bits as u32).into(),
            _ => Ipv6Addr::from_bits(self.bits).into(),
        }
    }

    /// Returns `Less` if the range is narrower than one client, `Equal` for one client, and
    /// `Greater` for several. An IPv6 client is a range with the length `ipv6_prefix`.
    pub(crate) fn compare_with_client(self, ipv6_prefix: u8) -> Ordering {
        if self.is_ipv4() { 128 } else { ipv6_prefix }.cmp(&self.length)
    }
}

/// Returns why `text` is not an IP address.
fn describe_invalid_address(text: &str) -> &'static str {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_dotted = text.split('.').all(is_number);
    if text.parse::<SocketAddr>().is_ok() {
        "has a port; write the address alone"
    } else if is_dotted
        && text
            .split('.')
            .any(|part| part.len() > 1 && part.starts_with('0'))
    {
        "has a number with a leading zero, which could be octal"
    } else if is_dotted {
        "must be four numbers from 0 to 255"
    } else {
        "must be an address, or a range such as \"10.0.0.0/8\""
    }
}

/// Maps ranges to values, with longest-prefix matching. A match takes one lookup for each distinct
/// prefix length.
pub(crate) struct NetworkMap<T> {
    /// The distinct prefix lengths, in descending order.
    lengths: Vec<u8>,
    values: HashMap<Network, T>,
}

impl<T> Default for NetworkMap<T> {
    fn default() -> Self {
        Self {
            lengths: Vec::new(),
            values: HashMap::default(),
        }
    }
}

impl<T: Copy> NetworkMap<T> {
    pub(crate) fn insert(&mut self, network: Network, value: T) {
        if let Err(index) = self
            .lengths
            .binary_search_by(|length| network.length.cmp(length))
        {
            self.lengths.insert(index, network.length);
        }
        self.values.insert(network, value);
    }

    #[inline(always)]
    pub(crate) fn get(&self, address: IpAddr) -> Option<T> {
        let address = Network::new(address, 128);
        // An IPv6 range such as ::/0 matches no IPv4 client.
        let mut lengths = self
            .lengths
            .iter()
            .take_while(|&&length| length >= IPV4_PREFIX_LENGTH || !address.is_ipv4());
        lengths.find_map(|&length| self.values.get(&address.truncate_to(length)).copied())
    }
}
