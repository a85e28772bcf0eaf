//! Runs calls.c on each input.

#![no_main]
#![allow(unsafe_code)]

extern crate interface;

unsafe extern "C" {
    fn make_calls(bytes: *const u8, len: usize);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // SAFETY: `make_calls` reads only the `bytes.len()` bytes at the pointer.
    unsafe { make_calls(bytes.as_ptr(), bytes.len()) }
});
