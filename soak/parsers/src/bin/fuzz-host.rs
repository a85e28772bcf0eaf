//! Fuzzes the host file: no content makes a call panic, hang or access memory out of bounds.

#![no_main]

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../../../tests/support/host_file.rs"]
mod host_file;

libfuzzer_sys::fuzz_target!(|edits: &[u8]| {
    let file =
        tempfile::NamedTempFile::new_in("/dev/shm").expect("cannot create a file in /dev/shm");
    host_file::assert_survives_edits(file.path(), edits);
});
