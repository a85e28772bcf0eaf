//! The W3C extended format of IIS and CloudFront, in which a `#Fields:` line names the columns of
//! the lines after it.

use super::lines::split_words;
use crate::replay::fields::{Record, SLOT_COUNT, Selection, Values};

#[derive(Default)]
pub struct Columns {
    names: Vec<String>,
    /// The column index of each selected field.
    indexes: [Option<usize>; SLOT_COUNT],
}

/// Splits `line` at tabs if it has any, so that a value may contain spaces. Otherwise splits at
/// spaces.
fn split_columns(line: &[u8]) -> Vec<&[u8]> {
    if line.contains(&b'\t') {
        line.split(|&byte| byte == b'\t').collect()
    } else {
        split_words(line).collect()
    }
}

impl Columns {
    pub fn parse_directive(line: &[u8]) -> Option<Self> {
        let names = split_words(line.strip_prefix(b"#Fields:")?);
        Some(Self {
            names: names
                .map(|name| String::from_utf8_lossy(name).into())
                .collect(),
            ..Self::default()
        })
    }

    pub fn select(&mut self, selection: &Selection) {
        self.indexes = selection.find_columns(&self.names);
    }

    pub fn read_record(&self, line: &[u8]) -> Option<Record> {
        let values = Some(split_columns(line)).filter(|values| values.len() == self.names.len())?;
        Some(
            self.names
                .iter()
                .cloned()
                .zip(values.into_iter().map(Vec::from))
                .collect(),
        )
    }

    pub fn read_values<'a>(&self, line: &'a [u8]) -> Result<Values<'a>, String> {
        let values = split_columns(line);
        if values.len() != self.names.len() {
            return Err(format!(
                "the line has {} fields, and #Fields has {}",
                values.len(),
                self.names.len()
            ));
        }
        Ok(self.indexes.map(|index| Some(values[index?].into())))
    }
}
