//! Reads and loads rules files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use limitry::{ManualClock, Registry};

/// More than the library's maximum size for rules, so the library reports a truncated file as too
/// long.
const MAX_READ_BYTES: u64 = 16 << 20;

/// Returns at most `MAX_READ_BYTES` of the file at `path`.
pub fn read_rules(path: &Path) -> Result<Vec<u8>> {
    let mut rules = Vec::new();
    File::open(path)?
        .take(MAX_READ_BYTES)
        .read_to_end(&mut rules)?;
    Ok(rules)
}

/// Loads the rules file at `path` without opening Redis or a host file. Every limit is in this
/// process and uses `clock`.
pub fn load_offline_registry(path: &Path, clock: &ManualClock) -> Result<Registry> {
    let load_registry = || anyhow::Ok(Registry::with_clock(read_rules(path)?, clock)?);
    load_registry().with_context(|| describe_path(path))
}

/// Returns `path` for an error message, unless it has a URL, which may have a password.
pub fn describe_path(path: &Path) -> String {
    let text = path.display().to_string();
    if text.contains("://") {
        "FILE is a URL, expected the path of a rules file".into()
    } else {
        text
    }
}
