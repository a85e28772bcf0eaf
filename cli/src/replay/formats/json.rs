//! The JSON lines format: one object on each line, after an optional prefix.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::replay::fields::{Record, Selection, Values};

/// The maximum nesting depth of a field that can be chosen.
const MAX_DEPTH: usize = 8;

/// The unparsed name and value of each member of a JSON object.
struct Object<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(16)))
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}

impl<'a> Object<'a> {
    fn parse(line: &'a [u8]) -> Result<Self, String> {
        let start = line.iter().position(|&byte| byte == b'{').unwrap_or(0);
        let text = &line[start..];
        serde_json::from_slice(text.strip_suffix(b",").unwrap_or(text)).map_err(|error| {
            format!(
                "the line is not one JSON object, at column {}",
                start + error.column()
            )
        })
    }

    /// Returns the text of the field at `path`. A dot in `path` is either part of a name, or
    /// selects a member of a nested object.
    fn find_text(&self, path: &[u8]) -> Option<Cow<'a, [u8]>> {
        self.0.iter().rev().find_map(|&(name, value)| {
            match path.strip_prefix(&*get_text(name)?)? {
                [] => get_text(value),
                [b'.', inner @ ..] => serde_json::from_str::<Self>(value.get())
                    .ok()?
                    .find_text(inner),
                _ => None,
            }
        })
    }

    /// Appends each field to `record`, named by its dotted path after `prefix`. `depth` is this
    /// object's nesting depth.
    fn flatten(&self, prefix: &str, depth: usize, record: &mut Record) {
        for &(name, value) in &self.0 {
            let path = format!(
                "{prefix}{}",
                String::from_utf8_lossy(&get_text(name).unwrap_or_default())
            );
            if let Some(text) = get_text(value) {
                record.push((path, text.into()));
            } else if depth < MAX_DEPTH
                && let Ok(inner) = serde_json::from_str::<Self>(value.get())
            {
                inner.flatten(&(path + "."), depth + 1, record);
            }
        }
    }
}

/// Returns the text of a string or a number. For an array, such as the lines of an HTTP header,
/// returns the last element's text.
fn get_text(value: &RawValue) -> Option<Cow<'_, [u8]>> {
    let value = value.get();
    match value.as_bytes() {
        [b'"', text @ .., b'"'] if !text.contains(&b'\\') => Some(text.into()),
        [b'"', ..] => serde_json::from_str::<String>(value)
            .ok()
            .map(|text| text.into_bytes().into()),
        number @ [b'0'..=b'9' | b'-', ..] => Some(number.into()),
        [b'[', ..] => {
            let last = serde_json::from_str::<Vec<&RawValue>>(value).ok()?.pop()?;
            Some(last)
                .filter(|item| !item.get().starts_with('['))
                .and_then(get_text)
        }
        _ => None,
    }
}

pub fn read_record(line: &[u8]) -> Option<Record> {
    let mut record = Record::new();
    Object::parse(line).ok()?.flatten("", 1, &mut record);
    Some(record).filter(|record| !record.is_empty())
}

pub fn read_values<'a>(line: &'a [u8], selection: &Selection) -> Result<Values<'a>, String> {
    let object = Object::parse(line)?;
    Ok(selection
        .names
        .each_ref()
        .map(|name| object.find_text(name.as_ref()?.as_bytes())))
}
