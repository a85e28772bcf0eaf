//! Applies the settings that say who may open a host file.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{File, Permissions};
use std::io::{Error, ErrorKind, Result};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::ptr;

/// The size of the buffer for a group's entry, which lists all of its members.
const GROUP_ENTRY_BYTES: usize = 4 << 20;
/// The mode of a new file that has no other.
const PRIVATE_MODE: u32 = 0o600;
/// The mode of a file that has a `group` and no `mode`, with which the group can use it.
const GROUP_MODE: u32 = 0o660;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct FileAccess {
    /// A group's name or number.
    pub(crate) group: Option<String>,
    pub(crate) mode: Option<u32>,
}

/// The group and the mode that a file must have. `None` leaves one as it is.
#[derive(Clone, Copy)]
pub(super) struct ResolvedAccess {
    group_id: Option<u32>,
    mode: Option<u32>,
}

/// Returns the ID of `group`, which is a name or a number.
fn find_group_id(group: &str) -> Result<u32> {
    if let Ok(group_id) = group.parse() {
        return Ok(group_id);
    }
    let name = CString::new(group)?;
    let mut buffer: Vec<libc::c_char> = vec![0; GROUP_ENTRY_BYTES];
    let mut found = ptr::null_mut();
    // SAFETY: all zeros is a `group`, each pointer is valid for its access, and `buffer` has the
    // length that is passed.
    let (code, group_id) = unsafe {
        let mut entry: libc::group = std::mem::zeroed();
        let code = libc::getgrnam_r(
            name.as_ptr(),
            &raw mut entry,
            buffer.as_mut_ptr(),
            buffer.len(),
            &raw mut found,
        );
        (code, entry.gr_gid)
    };
    match code {
        0 if found.is_null() => Err(Error::other(format!(
            "host.group is {group:?}, but there is no such group"
        ))),
        0 => Ok(group_id),
        _ => Err(Error::other(format!(
            "cannot look up host.group {group:?}: {}",
            Error::from_raw_os_error(code)
        ))),
    }
}

impl FileAccess {
    pub(super) fn resolve(&self) -> Result<ResolvedAccess> {
        let group_id = self.group.as_deref().map(find_group_id).transpose()?;
        Ok(ResolvedAccess {
            group_id,
            mode: self.mode.or(group_id.map(|_| GROUP_MODE)),
        })
    }
}

impl ResolvedAccess {
    /// Returns the mode for creating the file, before the file has its group.
    pub(super) fn get_initial_mode(self) -> u32 {
        match (self.group_id, self.mode) {
            (None, Some(mode)) => mode,
            _ => PRIVATE_MODE,
        }
    }

    /// Gives `file` this group and mode. Returns false if it differs and belongs to another user, so
    /// that this process may not change it.
    pub(super) fn apply_to(self, file: &File) -> Result<bool> {
        let metadata = file.metadata()?;
        let set_access = || {
            if let Some(group_id) = self.group_id.filter(|&id| id != metadata.gid()) {
                fchown(file, None, Some(group_id))?;
            }
            match self.mode.filter(|&mode| mode != metadata.mode() & 0o777) {
                Some(mode) => file.set_permissions(Permissions::from_mode(mode)),
                None => Ok(()),
            }
        };
        // SAFETY: the call takes no argument.
        let is_owner = unsafe { libc::geteuid() } == metadata.uid();
        match set_access() {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::PermissionDenied && !is_owner => Ok(false),
            Err(error) => Err(Error::new(
                error.kind(),
                format!(
                    "cannot apply host.group and host.mode, which needs a member of that group: {error}"
                ),
            )),
        }
    }
}
