//! Parses text into TOML values, with bounded stack use.
//!
//! Building a value and dropping it both recurse, and the `toml` crate lets 80 brackets each hold a
//! key of 80 parts. So its parser first runs by itself, building nothing, under a tighter limit.

use toml::de::DeTable;
use toml_parser::parser::{RecursionGuard, ValidateWhitespace, parse_document};
use toml_parser::{Expected, ParseError, Source};

use super::node::ConfigError;

/// The maximum nesting of brackets, and of dots in a key. Rules written as one inline table need
/// five levels.
const MAX_DEPTH: u32 = 8;

/// Parses `text` as TOML. No error quotes `text`, which may contain a password.
pub(super) fn parse(text: &str) -> Result<DeTable<'_>, ConfigError> {
    // Any error stops here, since `toml` would recover from it and recurse into later nesting.
    if let Some(error) = find_first_error(Source::new(text)) {
        let byte_offset = error.unexpected().map_or(0, |span| span.start());
        return Err(create_syntax_error(
            text,
            byte_offset,
            &describe_error(&error),
        ));
    }
    let root = DeTable::parse(text).map_err(|error| {
        create_syntax_error(
            text,
            error.span().map_or(0, |span| span.start),
            error.message(),
        )
    })?;
    Ok(root.into_inner())
}

/// Returns the error `cause` at `byte_offset` in `text`. The message gives the column, since a list
/// may be on one line.
fn create_syntax_error(text: &str, byte_offset: usize, cause: &str) -> ConfigError {
    let before = text[..text.floor_char_boundary(byte_offset)].chars().rev();
    let column = 1 + before.take_while(|&character| character != '\n').count();
    let line = text.split('\n').nth(
        text.bytes()
            .take(byte_offset)
            .filter(|&byte| byte == b'\n')
            .count(),
    );
    let is_non_ascii_space = |character: char| character.is_whitespace() && !character.is_ascii();
    let hint = if line.is_some_and(|line| line.contains(is_non_ascii_space)) {
        "; this line has a no-break or other special space, so retype its spaces"
    } else {
        ""
    };
    ConfigError {
        byte_offset,
        message: format!("at column {column}, {cause}{hint}"),
        has_key: false,
    }
}

fn find_first_error(source: Source<'_>) -> Option<ParseError> {
    let mut error = None;
    let mut no_op_receiver = ();
    let mut whitespace_validator = ValidateWhitespace::new(&mut no_op_receiver, source);
    let mut depth_guard = RecursionGuard::new(&mut whitespace_validator, MAX_DEPTH);
    parse_document(&source.lex().into_vec(), &mut depth_guard, &mut error);
    error
}

fn describe_error(error: &ParseError) -> String {
    let name = |expected: &Expected| match expected {
        Expected::Literal("\n") => Some("newline".into()),
        Expected::Literal(text) => Some(format!("`{}`", text.escape_debug())),
        Expected::Description(text) => Some((*text).into()),
        _ => None,
    };
    let expected: Vec<String> = error
        .expected()
        .into_iter()
        .flatten()
        .filter_map(name)
        .collect();
    match error.description() {
        cause if cause.contains("recursion") => "this is nested too deeply for any setting".into(),
        cause if expected.is_empty() => cause.into(),
        cause => format!("{cause}, expected {}", expected.join(", ")),
    }
}
