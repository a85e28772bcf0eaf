//! Parses and matches line patterns: text with `$name` for each field, like nginx's `log_format`.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::address::parse_address;
use super::time::TimeParser;

/// Bounds the backtracking on a line that does not match.
const MAX_ATTEMPTS: usize = 4096;
const MAX_TOKENS: usize = 256;
const MAX_TIME_LENGTH: usize = 64;
/// Each of these bytes ends a word field if the pattern contains that byte.
const DELIMITERS: &[u8] = b",;|";
/// The flag of a byte with which the next token can begin.
const BEGINS_NEXT: u8 = 1;
/// The flag of a byte that the field cannot contain.
const ENDS_FIELD: u8 = 2;

/// The text that a field matches.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Text without white space or a delimiter.
    Word,
    /// Words with `, ` or ` : ` between them, as nginx writes a list.
    List,
    /// The shortest text with which the rest of the line matches.
    Text,
    Number,
    /// An IP address, or several with a comma after each but the last.
    Address,
    Time,
    /// Text in quotation marks, in which a backslash escapes, or a bare `-`.
    Quoted,
}

enum Token {
    Literal(Vec<u8>),
    /// Any run of spaces and tabs.
    Space,
    Field(String, Kind),
}

pub struct Pattern {
    tokens: Vec<Token>,
    /// For each token that is a field, each byte's flags. Matching skips the bytes that have none.
    byte_classes: Vec<[u8; 256]>,
}

/// One attempt to match a line.
pub struct Matcher<'a, 'b> {
    pub pattern: &'a Pattern,
    pub line: &'a [u8],
    /// How many tokens must match.
    pub token_count: usize,
    /// Whether the line must end after those tokens.
    pub is_anchored: bool,
    /// Validates time fields. If `None`, a time field matches any text.
    pub time_parser: Option<&'a mut TimeParser<'b>>,
    /// Receives each field's range in the line, at the index of its token.
    pub ranges: &'a mut Vec<Range<usize>>,
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

/// Splits `text`, which follows a `$`, into a field's name, its optional kind, and the remaining
/// text.
fn parse_field(text: &str) -> Result<(&str, Option<Kind>, &str)> {
    let Some(braced) = text.strip_prefix('{') else {
        let end = text
            .find(|c: char| !c.is_alphanumeric() && c != '_')
            .unwrap_or(text.len());
        return Ok((&text[..end], None, &text[end..]));
    };
    let (field, rest) = braced.split_once('}').context("a \"${\" has no \"}\"")?;
    let (name, kind) = match field.split_once(':') {
        None => (field, None),
        Some((name, "word")) => (name, Some(Kind::Word)),
        Some((name, "text")) => (name, Some(Kind::Text)),
        Some((name, "number")) => (name, Some(Kind::Number)),
        Some((name, "address")) => (name, Some(Kind::Address)),
        Some((name, "time")) => (name, Some(Kind::Time)),
        Some((_, kind)) => bail!("the kind {kind:?} is not word, text, number, address or time"),
    };
    Ok((name, kind, rest))
}

impl Pattern {
    /// Parses the pattern `text`. `get_default_kind` returns the default kind for a field's name,
    /// which applies if `text` specifies none.
    pub fn parse(text: &str, get_default_kind: impl Fn(&str) -> Option<Kind>) -> Result<Self> {
        let text = text.replace("\\t", "\t");
        let mut tokens = Vec::new();
        let mut rest = text.as_str();
        while let Some(character) = rest.chars().next() {
            let is_quoted = rest.starts_with("\"$")
                && parse_field(&rest[2..]).is_ok_and(|(_, _, after)| after.starts_with('"'));
            if is_quoted || (character == '$' && !rest.starts_with("$$")) {
                let (name, kind, after) = parse_field(&rest[1 + usize::from(is_quoted)..])?;
                ensure!(
                    !name.is_empty(),
                    "a \"$\" has no name; write \"$$\" for the character"
                );
                ensure!(
                    is_quoted || !matches!(tokens.last(), Some(Token::Field(..))),
                    "nothing separates the field {name:?} from the one before it"
                );
                let is_bracketed = after.starts_with(']')
                    && matches!(tokens.last(), Some(Token::Literal(text)) if text.ends_with(b"["));
                let fallback = if is_bracketed || name == "_" {
                    Kind::Text
                } else {
                    Kind::Word
                };
                let default_kind =
                    get_default_kind(name).filter(|&kind| !is_bracketed || kind != Kind::List);
                let kind = kind.or(default_kind).unwrap_or(fallback);
                tokens.push(Token::Field(
                    name.into(),
                    if is_quoted { Kind::Quoted } else { kind },
                ));
                rest = &after[usize::from(is_quoted)..];
                continue;
            }
            let bytes = &rest.as_bytes()[..character.len_utf8()];
            rest = &rest[bytes.len() + usize::from(character == '$')..];
            match (tokens.last_mut(), is_space(bytes[0])) {
                (Some(Token::Space), true) => {}
                (_, true) => tokens.push(Token::Space),
                (Some(Token::Literal(literal)), false) => literal.extend(bytes),
                (_, false) => tokens.push(Token::Literal(bytes.into())),
            }
        }
        ensure!(
            tokens.len() <= MAX_TOKENS,
            "the pattern has {} tokens, expected at most {MAX_TOKENS}",
            tokens.len()
        );
        let byte_classes = (0..tokens.len())
            .map(|index| classify_bytes(&tokens, index, &text))
            .collect();
        Ok(Self {
            tokens,
            byte_classes,
        })
    }

    pub fn get_token_count(&self) -> usize {
        self.tokens.len()
    }

    /// Returns the token index and the name of each field, other than `$_`.
    pub fn iter_fields(&self) -> impl Iterator<Item = (usize, &str)> {
        self.tokens
            .iter()
            .enumerate()
            .filter_map(|(index, token)| match token {
                Token::Field(name, _) if name != "_" => Some((index, name.as_str())),
                _ => None,
            })
    }
}

impl Matcher<'_, '_> {
    pub fn match_line(mut self) -> bool {
        self.ranges.resize(self.pattern.tokens.len(), 0..0);
        let mut remaining_attempts = MAX_ATTEMPTS;
        self.match_tokens(0, 0, &mut remaining_attempts)
    }

    /// Returns whether the tokens from `index` on match the line from `start` on.
    fn match_tokens(
        &mut self,
        mut index: usize,
        mut start: usize,
        remaining_attempts: &mut usize,
    ) -> bool {
        while index < self.token_count {
            let rest = &self.line[start..];
            start += match &self.pattern.tokens[index] {
                Token::Literal(literal) if rest.starts_with(literal) => literal.len(),
                Token::Space if rest.first().is_some_and(|&byte| is_space(byte)) => {
                    rest.iter().take_while(|&&byte| is_space(byte)).count()
                }
                // The line may end where its optional fields would begin.
                Token::Space if rest.is_empty() && index + 1 == self.token_count => 0,
                Token::Field(_, Kind::Quoted) if rest.starts_with(b"-") => {
                    self.ranges[index] = start..start + 1;
                    1
                }
                Token::Field(_, Kind::Quoted) => {
                    let Some(length) = measure_quoted(rest) else {
                        return false;
                    };
                    self.ranges[index] = start + 1..start + length - 1;
                    length
                }
                &Token::Field(_, kind) => {
                    return self.match_field(index, kind, start, remaining_attempts);
                }
                _ => return false,
            };
            index += 1;
        }
        !self.is_anchored || start == self.line.len()
    }

    /// Returns whether the field at token `index` and the later tokens match from byte `start`.
    /// Tries each end of the field at which the next token could begin, shortest first.
    fn match_field(
        &mut self,
        index: usize,
        kind: Kind,
        start: usize,
        remaining_attempts: &mut usize,
    ) -> bool {
        let line = self.line;
        let classes = &self.pattern.byte_classes[index];
        let max_length = if kind == Kind::Time {
            MAX_TIME_LENGTH
        } else {
            line.len()
        };
        let mut end = start;
        loop {
            let rest = &line[end..];
            end += rest
                .iter()
                .position(|&byte| classes[usize::from(byte)] != 0)
                .unwrap_or(rest.len());
            let class = line
                .get(end)
                .map_or(BEGINS_NEXT | ENDS_FIELD, |&byte| classes[usize::from(byte)]);
            let text = &line[start..end];
            if text.len() > max_length || *remaining_attempts == 0 {
                return false;
            }
            *remaining_attempts -= 1;
            if kind == Kind::List && is_in_list_separator(text, &line[end..]) {
                end += 1;
                continue;
            }
            // A time is validated last, because that is the slowest test.
            if class & BEGINS_NEXT != 0
                && matches_kind(kind, text)
                && self.match_tokens(index + 1, end, remaining_attempts)
                && (kind != Kind::Time
                    || self
                        .time_parser
                        .as_mut()
                        .is_none_or(|time_parser| time_parser.try_parse(text).is_some()))
            {
                self.ranges[index] = start..end;
                return true;
            }
            let is_in_list = kind == Kind::Address && text.ends_with(b",") && end < line.len()
                || kind == Kind::List && line[end..].starts_with(b", ");
            if class & ENDS_FIELD != 0 && !is_in_list {
                return false;
            }
            end += 1;
        }
    }
}

/// Returns whether the byte after `text`, with which `rest` begins, is a space in `, ` or ` : `.
fn is_in_list_separator(text: &[u8], rest: &[u8]) -> bool {
    rest.starts_with(b" : ")
        || rest.starts_with(b" ") && (text.ends_with(b",") || text.ends_with(b" :"))
}

/// Returns the flags of each byte value for the token at `index`. `text` is the entire pattern.
fn classify_bytes(tokens: &[Token], index: usize, text: &str) -> [u8; 256] {
    let Token::Field(_, kind) = tokens[index] else {
        return [0; _];
    };
    std::array::from_fn(|byte| {
        let byte = byte as u8;
        let begins_next = match tokens.get(index + 1) {
            Some(Token::Literal(literal)) => byte == literal[0],
            Some(Token::Space) => is_space(byte),
            Some(Token::Field(..)) => byte == b'"',
            None => false,
        };
        let ends_field = match kind {
            Kind::Word | Kind::List => {
                is_space(byte) || (DELIMITERS.contains(&byte) && text.as_bytes().contains(&byte))
            }
            Kind::Number => !byte.is_ascii_digit(),
            Kind::Address => is_space(byte),
            Kind::Time | Kind::Text | Kind::Quoted => false,
        };
        u8::from(begins_next) * BEGINS_NEXT + u8::from(ends_field) * ENDS_FIELD
    })
}

fn matches_kind(kind: Kind, text: &[u8]) -> bool {
    match kind {
        Kind::Address => text
            .split(|&byte| byte == b',')
            .all(|item| parse_address(item.trim_ascii()).is_some()),
        Kind::Number | Kind::Time => !text.is_empty(),
        Kind::Word | Kind::List | Kind::Text | Kind::Quoted => true,
    }
}

/// Returns the length, with both quotation marks, of the quoted text that `bytes` begins with.
fn measure_quoted(bytes: &[u8]) -> Option<usize> {
    let mut index = usize::from(*bytes.first()? == b'"');
    while index > 0 {
        match bytes.get(index)? {
            b'"' => return Some(index + 1),
            b'\\' => index += 2,
            _ => index += 1,
        }
    }
    None
}
