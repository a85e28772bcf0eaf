//! Sets the `limitry_proven` cfg if the compiler and its settings are those for which the tests
//! have verified the leaf functions' machine code.

use std::env::var;
use std::process::Command;

fn main() {
    let has_env_value = |name: &str, value: &str| var(name).unwrap_or_default() == value;
    let version = var("RUSTC")
        .ok()
        .and_then(|rustc| Command::new(rustc).arg("-V").output().ok());
    let is_proven = version.is_some_and(|version| version.stdout.starts_with(b"rustc 1.100."))
        && has_env_value("TARGET", "x86_64-unknown-linux-gnu")
        && has_env_value("OPT_LEVEL", "3")
        && has_env_value("CARGO_ENCODED_RUSTFLAGS", "")
        && !std::env::vars_os()
            .any(|(name, _)| name.as_encoded_bytes().starts_with(b"CARGO_PROFILE_"));
    println!("cargo::rerun-if-changed=build.rs");
    if is_proven {
        println!("cargo::rustc-cfg=limitry_proven");
    }
}
