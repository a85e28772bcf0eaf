//! Reads typed values from the TOML tree, with errors that give their position.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use toml::de::DeValue;

use crate::rule::{describe_ambiguous_duration, parse_duration, quote};

const MIN_DURATION: Duration = Duration::from_nanos(1);

/// A syntax or validation error in a rules file.
pub(super) struct ConfigError {
    /// The error's position, in bytes from the start of the file.
    pub(super) byte_offset: usize,
    pub(super) message: String,
    /// Whether `message` may quote a client's key, and so must not be logged.
    pub(super) has_key: bool,
}

impl ConfigError {
    /// Marks this error as one whose message may quote a client's key.
    pub(super) fn with_key(self) -> Self {
        Self {
            has_key: true,
            ..self
        }
    }

    /// Adds the name of the enclosing `section` to the message. `kind` is `limit` or `guard`.
    pub(super) fn with_section(self, kind: &str, section: Node<'_>) -> Self {
        if self.byte_offset == section.byte_offset {
            return self;
        }
        Self {
            message: format!("in {kind} {}, {}", quote(section.name), self.message),
            ..self
        }
    }
}

/// A TOML value, with its name and position in the file.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    /// The value's key, or for a list item, the list's key.
    pub(super) name: &'a str,
    /// For a list item, its position in the list, from 1.
    item: Option<usize>,
    pub(super) byte_offset: usize,
    pub(super) value: &'a DeValue<'a>,
}

/// Sets `target` to the result of `read` on `node`. Does nothing if `node` is `None`.
pub(super) fn read_field<'a, T>(
    target: &mut T,
    node: Option<Node<'a>>,
    read: impl FnOnce(Node<'a>) -> Result<T, ConfigError>,
) -> Result<(), ConfigError> {
    if let Some(node) = node {
        *target = read(node)?;
    }
    Ok(())
}

impl<'a> Node<'a> {
    pub(super) fn root(value: &'a DeValue<'a>) -> Self {
        Self {
            name: "",
            item: None,
            byte_offset: 0,
            value,
        }
    }

    /// Returns an error whose message is this node's name followed by `message`.
    pub(super) fn create_error(self, message: impl Display) -> ConfigError {
        let name = quote(self.name);
        self.create_unnamed_error(match (self.item, self.format_value()) {
            (None, _) => format!("{name} {message}"),
            (Some(item), None) => format!("entry {item} of {name} {message}"),
            (Some(item), Some(value)) => format!("entry {item} of {name}, {value}, {message}"),
        })
    }

    /// Formats the value for an error, if it is a number or a list item. Other strings may contain
    /// a password.
    fn format_value(self) -> Option<String> {
        let number = match self.value {
            DeValue::String(text) => return self.item.map(|_| quote(text)),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            _ => return None,
        };
        Some(quote(&number).replace('"', ""))
    }

    /// Returns an error that says what this node must be, with the value that it has. A list
    /// item's value is already in every error, and a URL is omitted since it may have a password.
    pub(super) fn create_value_error(self, expected: impl Display) -> ConfigError {
        let value = match self.value {
            _ if self.item.is_some() => None,
            DeValue::String(text) if !text.contains([':', '@']) => Some(quote(text)),
            DeValue::Boolean(value) => Some(value.to_string()),
            _ => self.format_value(),
        };
        let suffix = value
            .map(|value| format!(", not {value}"))
            .unwrap_or_default();
        self.create_error(format_args!("must be {expected}{suffix}"))
    }

    /// Returns an error at this node's position, with `message` unchanged.
    pub(super) fn create_unnamed_error(self, message: impl Display) -> ConfigError {
        ConfigError {
            byte_offset: self.byte_offset,
            message: message.to_string(),
            has_key: false,
        }
    }

    /// Returns this table's entries, in file order.
    pub(super) fn read_entries(self) -> Result<Vec<Self>, ConfigError> {
        let table = self
            .value
            .as_table()
            .ok_or_else(|| self.create_error("must be a section"))?;
        let mut entries = Vec::new();
        for (key, value) in table {
            let node = Self {
                name: key.get_ref(),
                item: None,
                byte_offset: key.span().start,
                value: value.get_ref(),
            };
            entries.push(Self {
                name: node.require_utf8(node.name)?,
                ..node
            });
        }
        entries.sort_by_key(|node| node.byte_offset);
        Ok(entries)
    }

    /// Returns this table's field for each of `names`. A field with any other name is an error.
    pub(super) fn read_fields<const N: usize>(
        self,
        names: [&str; N],
    ) -> Result<[Option<Self>; N], ConfigError> {
        let mut matches = [None; N];
        for node in self.read_entries()? {
            let index = names.iter().position(|&name| name == node.name);
            let create_unknown_error =
                || node.create_error(format_args!("is unknown; expected {}", names.join(", ")));
            matches[index.ok_or_else(create_unknown_error)?] = Some(node);
        }
        Ok(matches)
    }

    /// Returns this list's items. A value that is not a list is treated as a list of one item.
    pub(super) fn list_items(self) -> Vec<Self> {
        let Some(list) = self.value.as_array() else {
            return vec![Self {
                item: Some(1),
                ..self
            }];
        };
        (1..)
            .zip(list.iter())
            .map(|(number, item)| Self {
                item: Some(number),
                byte_offset: item.span().start,
                value: item.get_ref(),
                ..self
            })
            .collect()
    }

    pub(super) fn read_string(self) -> Result<&'a str, ConfigError> {
        self.require_utf8(
            self.value
                .as_str()
                .ok_or_else(|| self.create_error("must be a string, in quotes"))?,
        )
    }

    /// Returns `text` unless it had undecodable bytes. Those are harmless in a comment, but would
    /// name the wrong key or limit.
    fn require_utf8(self, text: &'a str) -> Result<&'a str, ConfigError> {
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.create_error("is not UTF-8; save the file in that encoding"));
        }
        Ok(text)
    }

    pub(super) fn read_bool(self) -> Result<bool, ConfigError> {
        self.value
            .as_bool()
            .ok_or_else(|| self.create_value_error("true or false, with no quotes"))
    }

    pub(super) fn read_integer<T>(self, range: RangeInclusive<T>) -> Result<T, ConfigError>
    where
        T: TryFrom<u64> + PartialOrd + Display,
    {
        let read = || {
            let digits = self.value.as_integer()?;
            T::try_from(u64::from_str_radix(digits.as_str(), digits.radix()).ok()?).ok()
        };
        let min = range.start();
        let max = range.end();
        read()
            .filter(|number| range.contains(number))
            .ok_or_else(|| {
                let hint = if self.value.is_str() {
                    ", with no quotes"
                } else {
                    ""
                };
                self.create_value_error(format_args!("an integer from {min} to {max}{hint}"))
            })
    }

    /// Parses an integer in `range`. Returns `None` for `"auto"`.
    pub(super) fn read_integer_or_auto(
        self,
        range: RangeInclusive<u32>,
    ) -> Result<Option<u32>, ConfigError> {
        match self.read_string() {
            Ok(text) if text.eq_ignore_ascii_case("auto") => Ok(None),
            Ok(_) => Err(self.create_value_error(format_args!(
                "an integer from {} to {}, with no quotes, or \"auto\"",
                range.start(),
                range.end()
            ))),
            Err(_) => self.read_integer(range).map(Some),
        }
    }

    /// Parses a duration in `range`. A `range` that ends at [`Duration::MAX`] has no upper bound.
    pub(super) fn read_duration(
        self,
        range: RangeInclusive<Duration>,
    ) -> Result<Duration, ConfigError> {
        self.read_duration_with_alternative(range, "")
    }

    pub(super) fn read_duration_or_off(self) -> Result<Option<Duration>, ConfigError> {
        self.read_choice([("off", None)]).or_else(|_| {
            self.read_duration_with_alternative(MIN_DURATION..=Duration::MAX, ", or \"off\"")
                .map(Some)
        })
    }

    /// Parses a duration in `range`. An error offers the `alternative` too.
    fn read_duration_with_alternative(
        self,
        range: RangeInclusive<Duration>,
        alternative: &str,
    ) -> Result<Duration, ConfigError> {
        if let Some(message) = self.value.as_str().and_then(describe_ambiguous_duration) {
            return Err(self.create_error(message));
        }
        let duration = self.value.as_str().and_then(parse_duration);
        duration
            .filter(|duration| range.contains(duration))
            .ok_or_else(|| {
                let range = match range.into_inner() {
                    (MIN_DURATION, Duration::MAX) => "above zero".into(),
                    (min, Duration::MAX) => format!("at least {min:?}"),
                    (min, max) => format!("from {min:?} to {max:?}"),
                };
                self.create_value_error(format_args!(
                    "a duration with its unit, such as \"250ms\" or \"5s\", that is {range}{alternative}"
                ))
            })
    }

    /// Returns the value that `choices` pairs with this node's string, ignoring letter case.
    pub(super) fn read_choice<T, const N: usize>(
        self,
        choices: [(&str, T); N],
    ) -> Result<T, ConfigError> {
        let text = self.value.as_str().unwrap_or_default();
        let names = choices.each_ref().map(|(name, _)| *name);
        let matches = choices
            .into_iter()
            .find(|(word, _)| word.eq_ignore_ascii_case(text));
        matches
            .map(|(_, value)| value)
            .ok_or_else(|| self.create_value_error(format_args!("one of {names:?}")))
    }
}
