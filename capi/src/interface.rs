//! Lets a program detect a mismatch between its header and the linked library.

use std::ffi::c_char;

use crate::status::catch_status;

/// Returns the release of the linked library, such as "0.1.0". The string is static, and never
/// NULL. With the shared library, it can differ from the program's LIMITRY_VERSION.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_get_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Returns the LIMITRY_INTERFACE_ID of the header that this library was built with. The result
/// differs from the program's LIMITRY_INTERFACE_ID if the program was compiled against one release
/// and linked with another.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_interface_id() -> u32 {
    let mut id = 0;
    catch_status(|| {
        id = include!("interface_id.in");
        Ok(())
    });
    id
}
