//! Named limits, and the client address of an HTTP request.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Acquire;

use limitry::{Limit, Mode};

use crate::key::{borrow_slice, parse_address};
use crate::status::{Status, destroy_handle, limitry_status, write_result};

/// A named limit, which applies every reload of its registry. If no rule evaluates a call,
/// `remaining` is UINT64_MAX. A blocked call has LIMITRY_VERDICT_NEVER. IPv6 addresses are counted
/// by prefix.
pub struct limitry_limit(pub(crate) Limit);

/// The mode of a named limit.
#[repr(u32)]
#[derive(Default)]
pub enum limitry_mode {
    /// Denies every request, including those of exempt keys. A limit that the rules file does not
    /// define has this mode.
    #[default]
    Block = 0,
    /// Applies the limit's rules.
    Enforce = 1,
    /// Admits every request with no delay, and counts those that the rules would deny.
    Shadow = 2,
    /// Admits every request, and consumes no tokens.
    Off = 3,
}

/// An IP address, in network order. Its key is `limitry_key_address(address.bytes, address.len)`.
#[repr(C)]
#[derive(Default)]
pub struct limitry_address {
    pub bytes: [u8; 16],
    /// 4 or 16, or 0 if there is no address.
    pub len: usize,
}

/// Frees `limit`, which may be NULL. Its queries remain valid.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limit_free(limit: Option<Box<limitry_limit>>) {
    destroy_handle(limit);
}

/// Stores the current mode of `limit` in `mode`.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limit_get_mode(
    limit: Option<&limitry_limit>,
    mode: Option<&mut MaybeUninit<limitry_mode>>,
) -> limitry_status {
    write_result(mode, || {
        Ok(match limit.ok_or(Status::Null)?.0.mode() {
            Mode::Enforce => limitry_mode::Enforce,
            Mode::Shadow => limitry_mode::Shadow,
            Mode::Off => limitry_mode::Off,
            Mode::Block => limitry_mode::Block,
        })
    })
}

/// The rules file's `client_header`.
#[repr(C)]
pub struct limitry_client_header {
    /// The header's name in lower case, NUL-terminated. Empty if the rules file trusts no proxy.
    pub name: [c_char; 65],
    /// Whether every limit of the rules file has the three X-RateLimit headers with no suffix. If not,
    /// use `limitry_format_headers`. This is current for as long as `name` is.
    pub has_plain_headers: bool,
    /// `name` is current while an atomic load of `*version` equals `as_of`. `version` is valid
    /// until the limit's handle is freed.
    pub as_of: u32,
    pub version: *const u32,
}

impl Default for limitry_client_header {
    fn default() -> Self {
        Self {
            name: [0; _],
            has_plain_headers: false,
            as_of: 0,
            version: std::ptr::null(),
        }
    }
}

/// Stores in `header` the current name of the HTTP header in which trusted proxies pass the
/// client's address.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_limit_get_client_header(
    limit: Option<&limitry_limit>,
    header: Option<&mut MaybeUninit<limitry_client_header>>,
) -> limitry_status {
    write_result(header, || {
        let limit = &limit.ok_or(Status::Null)?.0;
        let version = limit.client_header_version();
        // Load the version before the name. Acquire pairs with the release that follows a change of
        // the name.
        let as_of = version.load(Acquire);
        let mut name = [0; _];
        let text = limit.client_header();
        let bytes = text.as_deref().unwrap_or_default().bytes();
        for (slot, byte) in name.iter_mut().zip(bytes) {
            *slot = byte as c_char;
        }
        Ok(limitry_client_header {
            name,
            has_plain_headers: limit.has_plain_headers(),
            as_of,
            version: version.as_ptr(),
        })
    })
}

/// Stores in `client` the address of the client that sent a request. `peer` is a `struct in_addr`
/// or `struct in6_addr`, or has length 0 for a Unix socket. `forwarded_for` is all the lines of the
/// request's client header, joined by commas. Either may be NULL if it is empty. If the peer is one
/// of the file's `trusted_proxies`, the client is the rightmost address in that header that is not
/// a trusted proxy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_limit_client_address(
    limit: Option<&limitry_limit>,
    peer: *const c_void,
    peer_len: usize,
    forwarded_for: *const c_char,
    forwarded_for_len: usize,
    client: Option<&mut MaybeUninit<limitry_address>>,
) -> limitry_status {
    write_result(client, || {
        // SAFETY: the C API contract in limitry.h.
        let peer = unsafe { borrow_slice(peer.cast(), peer_len as u64) }?;
        // SAFETY: the C API contract in limitry.h.
        let header = unsafe { borrow_slice(forwarded_for.cast(), forwarded_for_len as u64) }?;
        let peer = (!peer.is_empty())
            .then(|| parse_address(peer))
            .transpose()?;
        Ok(
            match limit.ok_or(Status::Null)?.0.client_address(peer, [header]) {
                Some(IpAddr::V4(client)) => limitry_address {
                    bytes: (u128::from(client.to_bits()) << 96).to_be_bytes(),
                    len: 4,
                },
                Some(IpAddr::V6(client)) => limitry_address {
                    bytes: client.octets(),
                    len: 16,
                },
                None => limitry_address::default(),
            },
        )
    })
}
