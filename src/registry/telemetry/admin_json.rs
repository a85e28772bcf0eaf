//! The admin handler's JSON documents.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

#[derive(Serialize)]
pub(super) struct ErrorReport {
    pub(super) error: String,
}

#[derive(Serialize)]
pub(super) struct LimitsReport {
    pub(super) limits: Vec<LimitOverview>,
}

#[derive(Serialize)]
pub(super) struct KeysReport {
    #[serde(flatten)]
    pub(super) summary: LimitSummary,
    pub(super) keys: Vec<KeyState>,
}

#[derive(Serialize)]
pub(super) struct LimitSummary {
    pub(super) name: String,
    pub(super) mode: &'static str,
    #[serde(rename = "place")]
    pub(super) backend: &'static str,
}

#[derive(Serialize)]
pub(super) struct LimitOverview {
    #[serde(flatten)]
    pub(super) summary: LimitSummary,
    pub(super) rules: Vec<String>,
    /// The rules of each named plan.
    pub(super) plans: BTreeMap<String, Vec<String>>,
    #[serde(rename = "most_refused")]
    pub(super) most_denied_keys: Vec<DeniedKey>,
}

#[derive(Serialize)]
pub(super) struct KeyName {
    pub(super) key: String,
    /// `text`, `number`, `address` or `bytes`.
    pub(super) kind: &'static str,
}

#[derive(Serialize)]
pub(super) struct DeniedKey {
    #[serde(flatten)]
    pub(super) name: KeyName,
    #[serde(rename = "refusals")]
    pub(super) denial_count: u64,
    #[serde(rename = "truncated", skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_truncated: bool,
}

#[derive(Serialize)]
pub(super) struct KeyState {
    #[serde(flatten)]
    pub(super) name: KeyName,
    /// `exempt` or `blocked`, if the key is on one of those lists.
    pub(super) listed: Option<&'static str>,
    pub(super) rules: Vec<RuleBalance>,
    pub(super) locked_out_for_seconds: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct RuleBalance {
    pub(super) rule: String,
    pub(super) remaining: u64,
    /// `None` omits the field, for an in-flight rule. `Some(None)` is `null`, for a rule that never
    /// resets.
    #[serde(rename = "whole_in_seconds", skip_serializing_if = "Option::is_none")]
    pub(super) seconds_until_full: Option<Option<f64>>,
    pub(super) limit: u64,
    pub(super) used: u64,
    /// As `seconds_until_full`, but for a fixed window, the time until the window ends.
    #[serde(rename = "reset_in_seconds", skip_serializing_if = "Option::is_none")]
    pub(super) seconds_until_reset: Option<Option<f64>>,
}

/// Returns `report` as one line of JSON that is safe to print on a terminal or embed in HTML.
pub(super) fn to_json_line(report: &impl Serialize) -> String {
    let mut json = Vec::new();
    report
        .serialize(&mut Serializer::with_formatter(&mut json, AsciiFormatter))
        .expect("a report has only string keys, and writing to a Vec cannot fail");
    json.push(b'\n');
    String::from_utf8(json).expect("AsciiFormatter writes only ASCII")
}

/// Writes compact JSON in which `<`, `>`, `&` and everything outside printable ASCII are escaped.
struct AsciiFormatter;

impl Formatter for AsciiFormatter {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        writer: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        for code_unit in fragment.encode_utf16() {
            match u8::try_from(code_unit) {
                Ok(byte @ b' '..=b'~') if !b"<>&".contains(&byte) => writer.write_all(&[byte])?,
                _ => write!(writer, "\\u{code_unit:04x}")?,
            }
        }
        Ok(())
    }

    /// Writes an integral `value` without a fraction: `60`, not `60.0`.
    fn write_f64<W: ?Sized + Write>(&mut self, writer: &mut W, value: f64) -> io::Result<()> {
        write!(writer, "{value}")
    }
}
