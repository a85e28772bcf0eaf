//! The `status` and `resize` subcommands.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use limitry::Registry;

use crate::rules_file::{describe_path, read_rules};

/// Prints how full each region of the host file is, for the rules file at `path`.
pub fn print_status(path: &Path, output: &mut impl Write) -> Result<()> {
    let read_status = || anyhow::Ok(Registry::read_host_status(&read_rules(path)?)?);
    let (configured_max_keys, status) = read_status().with_context(|| describe_path(path))?;
    writeln!(output, "The host file's max_keys is {}.", status.max_keys)?;
    for region in &status.regions {
        let percentage = region.fullness * 100.0;
        writeln!(output, "{percentage:>7.1}%  {}", region.name)?;
    }
    if status.archived_key_count > 0 {
        writeln!(
            output,
            "Another {} keys have their own space since the last resize.",
            status.archived_key_count
        )?;
    }
    if configured_max_keys != status.max_keys {
        writeln!(
            output,
            "The rules have max_keys = {configured_max_keys}. To apply that, run `limitry resize`."
        )?;
    }
    Ok(())
}

/// Gives the host file the `max_keys` of the rules file at `path`.
pub fn resize_file(path: &Path, output: &mut impl Write) -> Result<()> {
    let resize = || anyhow::Ok(Registry::resize_host_file(&read_rules(path)?, None)?);
    let resized = resize().with_context(|| describe_path(path))?;
    let (old_max_keys, new_max_keys) = (resized.old_max_keys, resized.new_max_keys);
    if old_max_keys == new_max_keys {
        writeln!(
            output,
            "The host file's max_keys is already {new_max_keys}."
        )?;
    } else {
        writeln!(
            output,
            "The host file's max_keys has changed from {old_max_keys} to {new_max_keys}, and {} keys have kept their usage.",
            resized.key_count
        )?;
    }
    Ok(())
}
