//! The `[host]` section.

use super::node::{ConfigError, Node, read_field};
use crate::store::host::{FileAccess, HostSettings, MAX_KEYS};

pub(super) fn read_section(section: Node<'_>) -> Result<HostSettings, ConfigError> {
    let [path, max_keys, group, mode] =
        section.read_fields(["path", "max_keys", "group", "mode"])?;
    let path = path.ok_or_else(|| section.create_error("has no path"))?;
    if path.read_string()?.is_empty() {
        return Err(path.create_error("is empty"));
    }
    let mut settings = HostSettings::new(path.read_string()?.into());
    read_field(&mut settings.max_keys, max_keys, |node| {
        node.read_integer(MAX_KEYS)
    })?;
    settings.access = FileAccess {
        group: group.map(read_group).transpose()?,
        mode: mode.map(read_mode).transpose()?,
    };
    Ok(settings)
}

/// Reads a group's name or number.
fn read_group(node: Node<'_>) -> Result<String, ConfigError> {
    match (node.read_string(), node.read_integer(0..=u32::MAX - 1)) {
        (Ok(name), _) if !name.is_empty() && !name.contains('\0') => Ok(name.into()),
        (_, Ok(group_id)) => Ok(group_id.to_string()),
        _ => Err(node.create_value_error("a group's name or number")),
    }
}

/// Reads octal permissions. They must be a string, since the integer 660 would be decimal.
fn read_mode(node: Node<'_>) -> Result<u32, ConfigError> {
    let digits = node.read_string().unwrap_or_default();
    match u32::from_str_radix(digits, 8) {
        Ok(mode) if mode & !0o066 == 0o600 => Ok(mode),
        _ => Err(node.create_value_error(
            "octal permissions in quotes, such as \"0660\", with which the owner can read and write, and nobody can execute",
        )),
    }
}
