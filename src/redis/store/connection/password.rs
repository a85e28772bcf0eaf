//! A password, from the URL or from a file that may be rewritten.

use std::path::{Path, PathBuf};

use crate::memory::{Live, pin};
use crate::redis::error::{StoreError, StoreErrorKind};

/// An IAM token has up to a few kilobytes.
const MAX_FILE_BYTES: u64 = 64 << 10;

pub(super) struct Password {
    path: Option<PathBuf>,
    /// The last password read. It is used while the file is being replaced, or after a worker has
    /// dropped the privilege to read it.
    last_value: Live<String>,
}

impl Password {
    pub(super) fn from_text(text: String) -> Self {
        Self {
            path: None,
            last_value: Live::new(text),
        }
    }

    /// `option` is the name of the URL's option that gave `path`.
    pub(super) fn from_file(option: &str, path: PathBuf) -> Result<Self, StoreError> {
        let text = read_file(&path).map_err(|error| {
            StoreError::new(
                StoreErrorKind::Os,
                format!("cannot read the Redis URL's {option} {path:?}: {error}"),
            )
        })?;
        Ok(Self {
            path: Some(path),
            last_value: Live::new(text),
        })
    }

    /// Returns the password for a new connection.
    pub(super) fn load(&self) -> String {
        if let Some(text) = self.path.as_deref().and_then(|path| read_file(path).ok()) {
            self.last_value.replace(|_| text.clone());
        }
        self.last_value.get(&pin()).clone()
    }
}

/// Returns the file's text, without a byte order mark or the line ending that an editor or `echo`
/// adds.
fn read_file(path: &Path) -> std::io::Result<String> {
    let text = std::io::read_to_string(std::io::Read::take(
        std::fs::File::open(path)?,
        MAX_FILE_BYTES + 1,
    ))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(std::io::Error::other(format!(
            "the file is larger than {MAX_FILE_BYTES} bytes"
        )));
    }
    match text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n'])
    {
        "" => Err(std::io::Error::other("the file is empty")),
        password => Ok(password.into()),
    }
}
