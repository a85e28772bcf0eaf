//! Reads lines that match the patterns of a built-in format, or the pattern in `--pattern`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::known_formats::KnownFormat;
use crate::replay::fields::{self, LINE_FIELD, Options, Record, SLOT_COUNT, Selection, Values};
use crate::replay::pattern::{Kind, Matcher, Pattern};
use crate::replay::time::TimeParser;

/// One of the patterns that a format's lines can match.
struct Alternative {
    pattern: Pattern,
    /// The number of leading tokens of `pattern` that a line must match.
    required_count: usize,
    is_in_sample: bool,
    /// The token index of each selected field.
    token_indexes: [Option<usize>; SLOT_COUNT],
}

pub struct Patterns {
    pub name: &'static str,
    alternatives: Vec<Alternative>,
    /// Whether a pattern must match to the end of the line, as `--pattern` must.
    is_anchored: bool,
    /// The index of the selected field that is the entire line, if there is one.
    line_slot: Option<usize>,
    /// The byte range of each field in the last matched line, by token index.
    ranges: Vec<Range<usize>>,
}

impl Patterns {
    pub fn from_known(format: &KnownFormat) -> Self {
        let parse =
            |text: &str| Pattern::parse(text, |_| None).expect("a built-in pattern is invalid");
        let prefixed = |head| [String::from(head), format!("${{prefix:text}} {head}")];
        let create = |head: String| {
            (
                parse(&(head.clone() + format.tail)),
                parse(&head).get_token_count(),
            )
        };
        Self::new(
            format.name,
            format.heads.iter().copied().flat_map(prefixed).map(create),
            false,
        )
    }

    pub fn from_user(text: &str, options: &Options) -> Result<Self> {
        // A time of day after a date is not a time by itself.
        let has_date = Pattern::parse(text, |_| None)
            .context("--pattern is invalid")?
            .iter_fields()
            .any(|(_, name)| name == "date");
        let pattern = Pattern::parse(text.trim(), |name| match name {
            "user" | "remote_user" => Some(Kind::Text),
            _ if !has_date && fields::is_time_name(name, options) => Some(Kind::Time),
            _ if name.starts_with("upstream_") || name.ends_with("x_forwarded_for") => {
                Some(Kind::List)
            }
            _ => None,
        })?;
        ensure!(
            pattern.iter_fields().count() > 0,
            "--pattern has no field, such as $time"
        );
        let token_count = pattern.get_token_count();
        Ok(Self::new(
            "the pattern",
            [(pattern, token_count)].into_iter(),
            true,
        ))
    }

    fn new(
        name: &'static str,
        patterns: impl Iterator<Item = (Pattern, usize)>,
        is_anchored: bool,
    ) -> Self {
        let create = |(pattern, required_count)| Alternative {
            pattern,
            required_count,
            is_in_sample: false,
            token_indexes: [None; _],
        };
        Self {
            name,
            alternatives: patterns.map(create).collect(),
            is_anchored,
            line_slot: None,
            ranges: Vec::new(),
        }
    }

    /// Returns whether `line` matches the first `token_count` tokens of the alternative at `index`.
    fn match_tokens(
        &mut self,
        index: usize,
        token_count: usize,
        line: &[u8],
        time_parser: Option<&mut TimeParser<'_>>,
    ) -> bool {
        let (pattern, ranges) = (&self.alternatives[index].pattern, &mut self.ranges);
        Matcher {
            pattern,
            line,
            token_count,
            is_anchored: self.is_anchored,
            time_parser,
            ranges,
        }
        .match_line()
    }

    /// Returns the index of the first alternative that `line` matches. Without `time_parser`, a
    /// time field matches any text.
    pub fn find_alternative(
        &mut self,
        line: &[u8],
        mut time_parser: Option<&mut TimeParser<'_>>,
    ) -> Option<usize> {
        (0..self.alternatives.len()).find(|&index| {
            let required_count = self.alternatives[index].required_count;
            self.match_tokens(index, required_count, line, time_parser.as_deref_mut())
        })
    }

    /// Returns every field that is present in `line`, or `None` if no alternative matches.
    pub fn read_record(&mut self, line: &[u8], time_parser: &mut TimeParser<'_>) -> Option<Record> {
        let (index, mut time_parser) = match self.find_alternative(line, Some(time_parser)) {
            Some(index) => (index, Some(time_parser)),
            None if self.is_anchored => (self.find_alternative(line, None)?, None),
            None => return None,
        };
        self.alternatives[index].is_in_sample = true;
        let Alternative {
            pattern,
            required_count,
            ..
        } = &self.alternatives[index];
        let token_count = (*required_count..=pattern.get_token_count())
            .rev()
            .find(|&count| self.match_tokens(index, count, line, time_parser.as_deref_mut()))?;
        let fields = self.alternatives[index]
            .pattern
            .iter_fields()
            .filter(|&(token, _)| token < token_count);
        let fields = fields
            .map(|(token, name)| (name.to_owned(), line[self.ranges[token].clone()].to_vec()));
        Some(
            fields
                .chain((!self.is_anchored).then(|| (LINE_FIELD.into(), line.into())))
                .collect(),
        )
    }

    /// Sets the fields that `read_values` returns.
    pub fn select(&mut self, selection: &Selection) {
        // Try the sample's alternatives first, since most lines match one of them.
        self.alternatives
            .sort_by_key(|alternative| !alternative.is_in_sample);
        for Alternative {
            pattern,
            token_indexes,
            ..
        } in &mut self.alternatives
        {
            let find = |name: &str| {
                pattern
                    .iter_fields()
                    .find(|field| field.1 == name)
                    .map(|field| field.0)
            };
            *token_indexes = selection
                .names
                .each_ref()
                .map(|name| name.as_deref().and_then(find));
        }
        let is_line = |name: &Option<String>| name.as_deref() == Some(LINE_FIELD);
        self.line_slot = selection
            .names
            .iter()
            .position(is_line)
            .filter(|_| !self.is_anchored);
    }

    /// Returns the selected fields of `line`.
    pub fn read_values<'a>(
        &mut self,
        line: &'a [u8],
        time_parser: &mut TimeParser<'_>,
    ) -> Result<Values<'a>, String> {
        // Matching again without the time parser lets the caller report the invalid time.
        let (index, mut time_parser) = match self.find_alternative(line, Some(time_parser)) {
            Some(index) => (index, Some(time_parser)),
            None => (
                self.find_alternative(line, None)
                    .ok_or_else(|| format!("the line does not match {}", self.name))?,
                None,
            ),
        };
        let Alternative {
            pattern,
            required_count,
            token_indexes,
            ..
        } = &self.alternatives[index];
        let mut token_count = *required_count;
        let token_indexes = *token_indexes;
        // The token after a field determines where the field ends.
        let needed_count = token_indexes
            .iter()
            .flatten()
            .max()
            .map_or(0, |last| (last + 2).min(pattern.get_token_count()));
        if needed_count > token_count {
            if self.match_tokens(index, needed_count, line, time_parser.as_deref_mut()) {
                token_count = needed_count;
            } else {
                self.match_tokens(index, token_count, line, time_parser);
            }
        }
        let mut values = token_indexes.map(|token| {
            token
                .filter(|&token| token < token_count)
                .map(|token| line[self.ranges[token].clone()].into())
        });
        if let Some(slot) = self.line_slot {
            values[slot] = Some(line.into());
        }
        Ok(values)
    }
}
