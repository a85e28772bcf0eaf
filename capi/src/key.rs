//! Keys, borrowed from C.

use std::ffi::c_void;
use std::net::IpAddr;

use limitry::Key;

use crate::status::Status;

/// The type of a `limitry_key`. Keys of different types never share a counter: 1, "1" and 0.0.0.1
/// are three keys.
#[repr(u32)]
pub enum limitry_key_kind {
    /// Any `len` bytes at `data`, which may be NULL if `len` is 0. Text keys use this type.
    Bytes = 0,
    /// The number in `len`. `data` is not read.
    Integer = 1,
    /// The 4 or 16 bytes of an IP address at `data`, in network order. An IPv4 address and its
    /// IPv4-mapped IPv6 form are one key.
    Address = 2,
}

/// A key, as a pointer and a length. Create one with `limitry_key_bytes`, `limitry_key_text`,
/// `limitry_key_integer` or `limitry_key_address`. The bytes are only read during the call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct limitry_key {
    pub data: *const c_void,
    pub len: u64,
    /// A `limitry_key_kind`.
    pub kind: u32,
}

const BYTES: u32 = limitry_key_kind::Bytes as u32;
const INTEGER: u32 = limitry_key_kind::Integer as u32;
const ADDRESS: u32 = limitry_key_kind::Address as u32;

impl limitry_key {
    /// # Safety
    /// Unless the key is an integer, `data` is NULL or has `len` bytes that outlive the borrow.
    #[inline(always)]
    pub(crate) unsafe fn borrow(&self) -> Result<Key<'_>, Status> {
        // SAFETY: the caller meets the `# Safety` conditions.
        unsafe { self.with_key(|key| key) }
    }

    /// Passes the key to `call`. If `call` is inlined, it is specialised for each kind of key,
    /// which avoids a copy through the stack whose partial writes stall the processor.
    ///
    /// # Safety
    /// Unless the key is an integer, `data` is NULL or has `len` bytes that outlive `'a`.
    #[inline(always)]
    pub(crate) unsafe fn with_key<'a, T>(
        &'a self,
        call: impl Fn(Key<'a>) -> T,
    ) -> Result<T, Status> {
        // SAFETY: the caller meets the `# Safety` conditions.
        let bytes = || unsafe { borrow_slice(self.data.cast::<u8>(), self.len) };
        Ok(match self.kind {
            BYTES => call(Key::Bytes(bytes()?)),
            INTEGER => call(Key::Integer(self.len)),
            ADDRESS => call(Key::Address(parse_address(bytes()?)?)),
            _ => return Err(Status::BadArgument),
        })
    }
}

/// Converts 4 or 16 `bytes` in network order to an IP address.
#[inline(always)]
pub(crate) fn parse_address(bytes: &[u8]) -> Result<IpAddr, Status> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    ipv4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .map_err(|_| Status::BadArgument)
}

/// Borrows the C array of `len` items at `data`, which may be NULL if `len` is 0.
///
/// # Safety
/// `data` is NULL or has `len` items that outlive `'a`.
#[inline(always)]
pub(crate) unsafe fn borrow_slice<'a, T>(data: *const T, len: u64) -> Result<&'a [T], Status> {
    if data.is_null() {
        return if len == 0 { Ok(&[]) } else { Err(Status::Null) };
    }
    // No allocation can be this large. The usual cause is a negative length.
    if len > (isize::MAX as usize / size_of::<T>()) as u64 {
        return Err(Status::BadArgument);
    }
    // SAFETY: the caller meets the `# Safety` conditions.
    Ok(unsafe { std::slice::from_raw_parts(data, len as usize) })
}

/// Mutably borrows the C array of `len` items at `data`, which may be NULL if `len` is 0.
///
/// # Safety
/// `data` is NULL or has `len` items that outlive `'a`, and nothing else accesses them.
#[inline(always)]
pub(crate) unsafe fn borrow_slice_mut<'a, T>(
    data: *mut T,
    len: u64,
) -> Result<&'a mut [T], Status> {
    // SAFETY: the caller meets the `# Safety` conditions. `borrow_slice` checks the pointer and the
    // length.
    Ok(match unsafe { borrow_slice(data, len) }?.len() {
        0 => &mut [],
        // SAFETY: `borrow_slice` has checked the pointer and the length, and the caller has
        // exclusive access.
        len => unsafe { std::slice::from_raw_parts_mut(data, len) },
    })
}
