//! Another Rust static library, with its own copy of the standard library and of the panic runtime.

#[unsafe(no_mangle)]
pub extern "C" fn other_library_catch_panic() -> bool {
    std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(()))).is_err()
}
