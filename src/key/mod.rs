//! The keys that distinguish one caller from another.

mod hash;
mod secret;

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub(crate) use hash::KeyHash;
pub(crate) use secret::Secret;

/// A borrowed key. Keys of different variants never share a counter: `1`, `"1"` and `0.0.0.1` are
/// three keys.
#[derive(Clone, Copy, Debug)]
pub enum Key<'a> {
    /// Any bytes, of any length. Text is its UTF-8 bytes.
    Bytes(&'a [u8]),
    /// A number.
    Integer(u64),
    /// An address. An IPv4 address and its IPv4-mapped IPv6 form are one key.
    Address(IpAddr),
}

impl Key<'_> {
    /// Returns whether this key and `other` share a counter.
    pub(crate) fn is_same_as(self, other: Key<'_>) -> bool {
        match (self, other) {
            (Self::Bytes(left), Key::Bytes(right)) => left == right,
            (Self::Integer(left), Key::Integer(right)) => left == right,
            (Self::Address(left), Key::Address(right)) => {
                left.to_canonical() == right.to_canonical()
            }
            _ => false,
        }
    }

    /// Returns the IP address, if this key is one.
    pub(crate) fn address(self) -> Option<IpAddr> {
        if let Self::Address(address) = self {
            Some(address)
        } else {
            None
        }
    }
}

/// A type that [`KeyedLimiter`](crate::KeyedLimiter) accepts as a key: text, bytes, a `u64` or an
/// IP address. Implement this trait for your own identifier types.
pub trait AsKey {
    /// Borrows the key.
    fn as_key(&self) -> Key<'_>;
}

impl AsKey for Key<'_> {
    #[inline]
    fn as_key(&self) -> Key<'_> {
        *self
    }
}

impl<K: AsKey + ?Sized> AsKey for &K {
    #[inline]
    fn as_key(&self) -> Key<'_> {
        (**self).as_key()
    }
}

impl<const N: usize> AsKey for [u8; N] {
    #[inline]
    fn as_key(&self) -> Key<'_> {
        Key::Bytes(self)
    }
}

macro_rules! impl_as_key {
    ($($type:ty),+ => |$key:ident| $borrowed:expr) => {$(
        impl AsKey for $type {
            #[inline]
            fn as_key(&self) -> Key<'_> {
                let $key = self;
                $borrowed
            }
        }
    )+};
}

impl_as_key!(str, String, Cow<'_, str>, Box<str>, std::sync::Arc<str> => |text| Key::Bytes(text.as_bytes()));
impl_as_key!([u8], Vec<u8> => |bytes| Key::Bytes(bytes));
impl_as_key!(u64 => |number| Key::Integer(*number));
impl_as_key!(IpAddr => |address| Key::Address(*address));
impl_as_key!(Ipv4Addr, Ipv6Addr => |address| Key::Address(IpAddr::from(*address)));
