//! The size limits and the line splitting that the log formats share.

pub const MAX_LINE_LENGTH: usize = 1 << 20;
/// The maximum number of records from which a log's fields are chosen.
pub const SAMPLE_RECORD_COUNT: usize = 1000;
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Returns `line` without surrounding white space or a byte order mark. Concatenated logs can have
/// such a mark at the start of each part.
pub fn trim_line(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK)
        .unwrap_or(line)
        .trim_ascii()
}

/// Returns whether a trimmed `line` is neither blank nor a comment.
pub fn has_content(line: &[u8]) -> bool {
    !line.is_empty() && line[0] != b'#'
}

/// Splits `line` at each run of spaces and tabs.
pub fn split_words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|byte| b" \t".contains(byte))
        .filter(|word| !word.is_empty())
}
