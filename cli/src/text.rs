//! Formats text from logs, keys and rules files for display.

/// The maximum number of bytes of a log that an error message quotes.
const MAX_QUOTED_BYTES: usize = 60;

/// Returns `text` with each unprintable character escaped, so that it is safe on a terminal.
pub fn escape_unprintable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if "\"'\\".contains(character) {
            escaped.push(character);
        } else {
            escaped.extend(character.escape_debug());
        }
    }
    escaped
}

/// Returns at most the first `MAX_QUOTED_BYTES` of `bytes`, in quotation marks.
pub fn quote_bytes(bytes: &[u8]) -> String {
    let prefix = &bytes[..bytes.len().min(MAX_QUOTED_BYTES)];
    format!("{:?}", String::from_utf8_lossy(prefix))
}
