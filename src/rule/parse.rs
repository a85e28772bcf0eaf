//! Parses a rule's text.
//!
//! ```text
//! rule   = algorithm rate ([","] option ["=" | ":"] value)*
//!        | "in-flight" count [[","] "hold" ["=" | ":"] period]
//!        | "lockout" period
//! rate   = count [noun] ("/" | "per") period | count ("rps" | "rpm" | …)
//! count  = number [multiplier]
//! period = unit | (number unit)+
//! ```
//!
//! Only a fixed window has more than one option.
//!
//! White space between the parts is ignored. So is letter case, except in a multiplier and in the
//! ambiguous unit `M`.

use std::str::FromStr;
use std::time::Duration;

use super::algorithm::{Algorithm, EMPTY_SIZE};
use super::calendar::AnchorDate;
use super::count::{self, Fraction, parse_digits};
use super::error::RuleError;
use super::error_kind::RuleErrorKind::{self, Incompatible, OutOfRange, Syntax};
use super::{DEFAULT_HOLD_NANOS, Rule, RulePart, period};

/// Ten times the length of the longest realistic rule.
const MAX_TEXT_BYTES: usize = 1024;

/// The algorithm that `gcra` denotes, and whose example an error shows until another has been
/// parsed.
const TOKEN_BUCKET: Algorithm = Algorithm::TokenBucket { burst: 0 };

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let mut parser = Parser::new(text);
        if text.len() > MAX_TEXT_BYTES {
            return Err(parser.create_error(
                Syntax,
                text,
                "is above the maximum length of a rule, 1024 bytes",
            ));
        }
        if text.contains(';') {
            return Err(parser.create_error(
                Syntax,
                text,
                "has a \";\", but one rule is expected, not a list",
            ));
        }
        if text.split(',').skip(1).any(starts_with_rule) {
            return Err(parser.create_error(
                Syntax,
                text,
                "has a comma between two rules: separate them with \";\"",
            ));
        }
        let starts_with_number = text
            .trim_start()
            .starts_with(|character: char| character.is_ascii_digit() || character == '.');
        if starts_with_number {
            return Err(create_missing_algorithm_error(text));
        }
        parser.parse_rule()
    }
}

impl Rule {
    /// Parses `text` that was formatted with `{:#}`, as a host file stores it.
    #[cfg(any(feature = "rules", limitry_loom))]
    pub(crate) fn parse_stored(text: &str) -> Result<Self, RuleError> {
        let mut parser = Parser {
            is_zero_size_allowed: true,
            ..Parser::new(text)
        };
        parser.parse_rule().map(Self::to_stored_rule)
    }
}

/// Returns the error for `text` that starts with a number. The error suggests the first algorithm
/// with which `text` is valid. If there is none, it is the error that a token bucket would give.
fn create_missing_algorithm_error(text: &str) -> RuleError {
    let token_bucket_error = match Parser::new(text).parse_parameters(TOKEN_BUCKET) {
        Ok(_) => return RuleError::for_missing_algorithm(text, TOKEN_BUCKET),
        Err(error) => error,
    };
    let [_, leaky_bucket, fixed_window, sliding_window, ..] = Algorithm::list_all(0);
    for algorithm in [fixed_window, leaky_bucket, sliding_window] {
        if Parser::new(text).parse_parameters(algorithm).is_ok() {
            return RuleError::for_missing_algorithm(text, algorithm);
        }
    }
    token_bucket_error
}

/// Parses `text` as a duration. The syntax is that of a rule's period, but the number is required.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let mut parser = Parser::new(text);
    let nanos = parser.parse_period().ok()?;
    let has_number = !nanos.text.starts_with(char::is_alphabetic);
    (has_number && parser.peek_word().is_empty()).then(|| Duration::from_nanos(nanos.value))
}

/// Returns an error description if `text` begins with a duration whose dot could be a thousands
/// separator, as in `3.600s`. Programs print durations such as `1.234s`, but with no trailing zero,
/// so only a number with a trailing zero is ambiguous.
pub(crate) fn describe_ambiguous_duration(text: &str) -> Option<String> {
    let mut parser = Parser::new(text);
    let number = parser.take_while(is_number_character);
    let unit = parser.take_while(char::is_alphabetic);
    if period::find_unit_nanos(unit).is_none() || !number.ends_with('0') {
        return None;
    }
    count::describe_ambiguous_separator(number, unit)
}

/// Returns whether `text`, which follows a comma, begins with an algorithm, or with a space and a
/// rate.
fn starts_with_rule(text: &str) -> bool {
    Parser::new(text).parse_algorithm().is_ok()
        || text.starts_with(char::is_whitespace)
            && Parser::new(text).parse_parameters(TOKEN_BUCKET).is_ok()
}

fn is_number_character(character: char) -> bool {
    character.is_ascii_digit() || matches!(character, '_' | '.')
}

/// Parses a signed UTC offset such as `+08:00`, `+0800` or `+8` to minutes.
fn parse_offset_minutes(text: &str) -> Option<i32> {
    let (sign, magnitude) = text.split_at_checked(1)?;
    let (hours_text, minutes_text) = match magnitude.split_once(':') {
        Some(parts) => parts,
        None if magnitude.len() == 4 => magnitude.split_at_checked(2)?,
        None => (magnitude, "00"),
    };
    let hours = parse_digits(hours_text)?;
    let minutes = parse_digits(minutes_text)?;
    if minutes >= 60 || minutes_text.len() != 2 {
        return None;
    }
    let total_minutes = i32::try_from(hours.saturating_mul(60).saturating_add(minutes)).ok()?;
    match sign {
        "+" => Some(total_minutes),
        "-" => Some(-total_minutes),
        _ => None,
    }
}

/// A parsed value, with its source text for error messages.
#[derive(Clone, Copy)]
struct Parsed<'a, T> {
    value: T,
    text: &'a str,
}

impl<'a, T> Parsed<'a, T> {
    fn new(value: T, text: &'a str) -> Self {
        Self { value, text }
    }

    /// Stores the value in `target`, and returns the source text.
    fn store_in(self, target: &mut T) -> &'a str {
        *target = self.value;
        self.text
    }
}

/// A recursive-descent parser for one rule.
struct Parser<'a> {
    /// The text that has not been consumed yet.
    input: &'a str,
    /// The algorithm and option that have been parsed so far. It selects the example in an error.
    algorithm: Algorithm,
    /// Whether the period was given in months or years.
    is_monthly: bool,
    zone: Option<&'a str>,
    /// Whether a burst or queue of 0 is accepted, as in the text that a host file stores.
    is_zero_size_allowed: bool,
}

impl<'a> Parser<'a> {
    fn new(input: &'a str) -> Self {
        Self {
            input,
            algorithm: TOKEN_BUCKET,
            is_monthly: false,
            zone: None,
            is_zero_size_allowed: false,
        }
    }

    fn parse_rule(&mut self) -> Result<Rule, RuleError> {
        let algorithm = self.parse_algorithm()?;
        self.parse_parameters(algorithm)
    }

    /// Parses an algorithm's name. The option of the result is a placeholder.
    fn parse_algorithm(&mut self) -> Result<Algorithm, RuleError> {
        let start = self.input;
        for algorithm in Algorithm::list_all(0) {
            let (first_word, second_word) =
                algorithm.name().split_once('-').unwrap_or(("lock", "out"));
            if self.skip_text(first_word) {
                self.skip_any(&["-", "_"]);
                if self.skip_word(second_word) {
                    return Ok(algorithm);
                }
            }
            self.input = start;
        }
        if self.skip_word("gcra") {
            return Ok(TOKEN_BUCKET);
        }
        Err(self.create_syntax_error(
            "an algorithm (token-bucket, leaky-bucket, fixed-window, sliding-window or in-flight)",
        ))
    }

    /// Parses and validates the count, period and option that follow the name of `algorithm`.
    fn parse_parameters(&mut self, algorithm: Algorithm) -> Result<Rule, RuleError> {
        self.algorithm = algorithm;
        let count = match algorithm {
            Algorithm::Lockout => Parsed::new(Fraction::from_integer(1), ""),
            Algorithm::InFlight => {
                let count = self.parse_integer("count")?;
                Parsed::new(Fraction::from_integer(count.value), count.text)
            }
            _ => self.parse_number("count")?,
        };
        let mut period = match algorithm {
            Algorithm::Lockout => self.parse_period()?,
            Algorithm::InFlight => Parsed::new(DEFAULT_HOLD_NANOS, ""),
            _ => self.parse_rate_period()?,
        };

        // A fractional count becomes an integer count in a longer period. The default burst or
        // queue is the fraction rounded down, and at least 1 unless the count is 0.
        let Fraction {
            numerator,
            denominator,
        } = count.value;
        let is_window = matches!(
            algorithm,
            Algorithm::FixedWindow { .. } | Algorithm::SlidingWindow { .. }
        );
        if is_window && denominator > 1 && numerator > 1 {
            let description =
                "is a fraction, but a window's count must be an integer: use a longer period";
            return Err(self.create_error(OutOfRange, count.text, description));
        }
        self.algorithm =
            algorithm.with_default_option((numerator / denominator).max(numerator.min(1)));
        period.value = period.value.saturating_mul(denominator);

        let option_text = if let Algorithm::FixedWindow { .. } = algorithm {
            self.parse_window_options()?
        } else {
            self.parse_option(numerator, &mut period.value)?
        };
        if algorithm == Algorithm::InFlight {
            period.text = option_text;
        }
        let rule = Rule {
            algorithm: self.algorithm,
            count: numerator,
            period: period.value,
        };
        if let Some(violation) = rule.find_range_violation() {
            let text = match violation.part {
                RulePart::Count => count.text,
                RulePart::Period => period.text,
                RulePart::Option => option_text,
            };
            return Err(self.create_error(OutOfRange, text, violation.description));
        }
        rule.with_calendar(self.zone, self.is_monthly)
            .map_err(|violation| {
                let text = self.zone.unwrap_or(period.text);
                self.create_error(violation.kind, text, violation.description)
            })
    }

    /// Parses the part of a rate that follows the count, such as `/s`, `calls per day` or `rps`.
    /// Returns the period in nanoseconds.
    fn parse_rate_period(&mut self) -> Result<Parsed<'a, u64>, RuleError> {
        let start = self.input;
        let word = self.take_while(char::is_alphabetic);
        if let Some(unit_nanos) = count::find_rate_unit(word).and_then(period::find_unit_nanos) {
            return Ok(Parsed::new(unit_nanos, word));
        }
        if !count::is_counted_noun(word) {
            self.input = start;
        }
        if self.skip_text("/")
            || ["per", "a", "an", "every"]
                .iter()
                .any(|word| self.skip_word(word))
        {
            return self.parse_period();
        }
        Err(self.create_syntax_error("\"/\" and a period"))
    }

    /// Parses a decimal number with an optional multiplier. `parameter` names it in an error. A
    /// number above `u64::MAX` saturates, so that the range check reports the maximum.
    fn parse_number(&mut self, parameter: &str) -> Result<Parsed<'a, Fraction>, RuleError> {
        let start = self.input.trim_start();
        let mut number = self.take_while(is_number_character);
        // A comma is a thousands separator in some locales and a decimal point in others.
        let has_comma = self
            .input
            .strip_prefix(',')
            .is_some_and(|rest| rest.starts_with(char::is_numeric));
        if has_comma {
            self.input = start;
            number =
                self.take_while(|character| is_number_character(character) || character == ',');
        }
        let after_number = self.input;
        let word = self.take_while(char::is_alphabetic);
        if word == "B" && Fraction::parse(number, 1).is_some() {
            let number = &number[..number.len().min(20)];
            let description =
                format!("is ambiguous: write {number}G for billions, or {number} for bytes");
            return Err(self.create_error(Syntax, self.get_text_since(start), &description));
        }
        let multiplier = count::find_multiplier(word)
            .map_err(|description| self.create_error(Syntax, word, description))?;
        if multiplier.is_none() {
            self.input = after_number;
        }
        let text = self.get_text_since(start);
        let suffix = if multiplier.is_some() { word } else { "" };
        if let Some(description) = count::describe_ambiguous_separator(number, suffix) {
            return Err(self.create_error(Syntax, text, &description));
        }
        let has_exponent = multiplier.is_none() && after_number.starts_with(['e', 'E', 'x']);
        if let Some(value) = Fraction::parse(number, multiplier.unwrap_or(1))
            && !has_comma
            && !has_exponent
        {
            return Ok(Parsed::new(value, text));
        }
        self.input = start;
        Err(self.create_syntax_error(&format!(
            "the {parameter}, a number such as 50, 1_000 or 10k"
        )))
    }

    /// Parses a number that must be an integer. `parameter` names it in an error.
    fn parse_integer(&mut self, parameter: &str) -> Result<Parsed<'a, u64>, RuleError> {
        let number = self.parse_number(parameter)?;
        let Some(value) = number.value.to_integer() else {
            let description = format!("is not a valid {parameter}: expected an integer");
            return Err(self.create_error(OutOfRange, number.text, &description));
        };
        Ok(Parsed::new(value, number.text))
    }

    /// Parses a period such as `s`, `1.5h` or `1h30m` to nanoseconds. Saturates at `u64::MAX`.
    fn parse_period(&mut self) -> Result<Parsed<'a, u64>, RuleError> {
        const EXPECTED_UNIT: &str = "a unit of time (ms, s, min, h, day, week, month or year)";
        let start = self.input.trim_start();
        let mut total_nanos: u64 = 0;
        loop {
            let term_start = self.input;
            let number = self.take_while(is_number_character);
            let unit = self.take_while(char::is_alphabetic);
            let text = self.get_text_since(start).trim_end();
            if unit == "M" {
                return Err(self.create_error(
                    Syntax,
                    unit,
                    "is ambiguous: write min for a minute, or month",
                ));
            }
            if let Some(description) = describe_ambiguous_duration(term_start) {
                return Err(self.create_error(Syntax, text, &description));
            }
            if let Some(unit_months) = period::find_unit_months(unit) {
                if !matches!(self.algorithm, Algorithm::FixedWindow { .. }) {
                    let description =
                        "has no fixed length: write it in days, or use a fixed-window";
                    return Err(self.create_error(Incompatible, text, description));
                }
                let unit_count = if number.is_empty() {
                    Some(1)
                } else {
                    parse_digits(number)
                };
                let Some(unit_count) = unit_count.filter(|_| total_nanos == 0) else {
                    return Err(self.create_error(
                        OutOfRange,
                        text,
                        "is not a whole number of months or years",
                    ));
                };
                self.is_monthly = true;
                let nanos =
                    unit_count.saturating_mul((unit_months * period::NANOS_PER_MONTH).into());
                return Ok(Parsed::new(nanos.try_into().unwrap_or(u64::MAX), text));
            }
            let Some(unit_nanos) = period::find_unit_nanos(unit) else {
                if unit.is_empty() {
                    self.input = term_start;
                    return Err(self.create_syntax_error(&format!("a period with {EXPECTED_UNIT}")));
                }
                return Err(self.create_error(Syntax, unit, &format!("is not {EXPECTED_UNIT}")));
            };
            if number.is_empty() {
                return Ok(Parsed::new(total_nanos.saturating_add(unit_nanos), text));
            }
            let description = "is not a whole number of nanoseconds";
            let term_nanos = Fraction::parse(number, unit_nanos)
                .ok_or_else(|| self.create_error(Syntax, text, description))?
                .to_integer()
                .ok_or_else(|| self.create_error(OutOfRange, text, description))?;
            total_nanos = total_nanos.saturating_add(term_nanos);
            let has_next_term = self
                .input
                .trim_start()
                .starts_with(|character: char| character.is_ascii_digit());
            if !has_next_term {
                return Ok(Parsed::new(total_nanos, text));
            }
        }
    }

    /// Parses the option, if there is one, into `self.algorithm` or `hold_nanos`.
    /// `count` is the rule's count. Returns the text of the option's value.
    fn parse_option(&mut self, count: u64, hold_nanos: &mut u64) -> Result<&'a str, RuleError> {
        self.skip_text(",");
        if self.peek_word().is_empty() {
            return Ok("");
        }
        let name = self.algorithm.option_name();
        if self.algorithm == Algorithm::Lockout || !self.skip_word(name) {
            return Err(RuleError::for_invalid_option(
                self.peek_word(),
                self.algorithm,
            ));
        }
        self.skip_any(&["=", ":"]);
        let mut algorithm = self.algorithm;
        let text = match &mut algorithm {
            Algorithm::FixedWindow { .. } => unreachable!("parse_window_options parses these"),
            Algorithm::InFlight | Algorithm::Lockout => self.parse_period()?.store_in(hold_nanos),
            Algorithm::TokenBucket { burst: size } | Algorithm::LeakyBucket { queue: size } => {
                self.parse_size(name, count)?.store_in(size)
            }
            Algorithm::SlidingWindow { slices } => self.parse_integer(name)?.store_in(slices),
        };
        self.algorithm = algorithm;
        let trailing_word = self.peek_word();
        if !trailing_word.is_empty() {
            let description = format!("cannot follow the {name}, which ends the rule");
            return Err(self.create_error(Syntax, trailing_word, &description));
        }
        Ok(text)
    }

    /// Parses a fixed window's options, in any order, into `self.algorithm` and `self.zone`. Returns
    /// the text of any offset.
    fn parse_window_options(&mut self) -> Result<&'a str, RuleError> {
        let mut offset = None;
        let mut anchor = None;
        let mut has_expiring_debt = None;
        loop {
            self.skip_text(",");
            let word = self.peek_word();
            if word.is_empty() {
                break;
            }
            let has_time_zone = offset.is_some() || self.zone.is_some();
            let (is_repeated, description) = if self.skip_option("offset") {
                offset = Some(self.parse_offset()?);
                (
                    has_time_zone,
                    "cannot follow the offset or zone: a window has one of them",
                )
            } else if self.skip_option("zone") {
                self.zone = Some(self.parse_option_value("a time zone such as Europe/Paris")?);
                (
                    has_time_zone,
                    "cannot follow the offset or zone: a window has one of them",
                )
            } else if self.skip_option("anchor") {
                (
                    anchor.replace(self.parse_anchor()?).is_some(),
                    "appears twice",
                )
            } else if self.skip_option("debt") {
                (
                    has_expiring_debt.replace(self.parse_debt()?).is_some(),
                    "appears twice",
                )
            } else {
                return Err(RuleError::for_invalid_option(word, self.algorithm));
            };
            if is_repeated {
                return Err(self.create_error(Syntax, word, description));
            }
        }
        self.algorithm = Algorithm::FixedWindow {
            offset_minutes: offset.map_or(0, |offset| offset.value),
            calendar: None,
            anchor,
            has_expiring_debt: has_expiring_debt.unwrap_or(false),
        };
        Ok(offset.map_or("", |offset| offset.text))
    }

    /// Consumes the option `name` and any sign after it, if that comes next. Returns whether it did.
    fn skip_option(&mut self, name: &str) -> bool {
        let is_match = self.skip_word(name);
        if is_match {
            self.skip_any(&["=", ":"]);
        }
        is_match
    }

    /// Returns the text up to the next space or comma. `expected` describes it in an error.
    fn parse_option_value(&mut self, expected: &str) -> Result<&'a str, RuleError> {
        let text = self.take_while(|character| !character.is_whitespace() && character != ',');
        if text.is_empty() {
            return Err(self.create_syntax_error(expected));
        }
        Ok(text)
    }

    fn parse_anchor(&mut self) -> Result<AnchorDate, RuleError> {
        let text = self.parse_option_value("a date such as 2026-08-15")?;
        AnchorDate::parse(text)
            .map_err(|violation| self.create_error(violation.kind, text, violation.description))
    }

    /// Parses the value of the option `debt`, and returns whether debt expires.
    fn parse_debt(&mut self) -> Result<bool, RuleError> {
        if self.skip_word("expires") {
            Ok(true)
        } else if self.skip_word("carries") {
            Ok(false)
        } else {
            Err(self.create_syntax_error("what a debt does: expires or carries"))
        }
    }

    /// Parses the value of a bucket's `option`, in a rule with the given `count`. A size of 0 is an
    /// error, because nginx counts only the requests after the first, so its users write 0 to mean
    /// 1.
    fn parse_size(&mut self, option: &str, count: u64) -> Result<Parsed<'a, u64>, RuleError> {
        if self.skip_word(EMPTY_SIZE) {
            return Ok(Parsed::new(0, EMPTY_SIZE));
        }
        let size = self.parse_integer(option)?;
        if size.value == 0 && count > 0 && !self.is_zero_size_allowed {
            let description = format!(
                "would deny every call: nginx's burst=0 is \"{option} 1\", \
                 and \"{option} {EMPTY_SIZE}\" admits nothing"
            );
            return Err(self.create_error(
                OutOfRange,
                &format!("{option} {}", size.text),
                &description,
            ));
        }
        Ok(size)
    }

    /// Parses a UTC offset such as `+08:00`, `+0800`, `+8` or `UTC+8` to minutes.
    fn parse_offset(&mut self) -> Result<Parsed<'a, i32>, RuleError> {
        self.skip_text("utc");
        let word = self.peek_word().trim_end_matches(',');
        let Some(minutes) = parse_offset_minutes(word) else {
            return Err(self.create_syntax_error("an offset from UTC such as +08:00"));
        };
        self.skip_text(word);
        Ok(Parsed::new(minutes, word))
    }

    /// Skips white space, and then consumes and returns the characters that satisfy `predicate`.
    fn take_while(&mut self, predicate: impl Fn(char) -> bool) -> &'a str {
        let input = self.input.trim_start();
        let end = input
            .find(|character| !predicate(character))
            .unwrap_or(input.len());
        self.input = &input[end..];
        &input[..end]
    }

    /// Consumes `text` if it comes next, ignoring white space before it and letter case. Returns
    /// whether it did.
    fn skip_text(&mut self, text: &str) -> bool {
        match self.input.trim_start().split_at_checked(text.len()) {
            Some((prefix, rest)) if prefix.eq_ignore_ascii_case(text) => {
                self.input = rest;
                true
            }
            _ => false,
        }
    }

    /// Consumes the first of `alternatives` that comes next, if any does.
    fn skip_any(&mut self, alternatives: &[&str]) {
        for text in alternatives {
            if self.skip_text(text) {
                return;
            }
        }
    }

    /// Consumes the next run of letters if it equals `word`, ignoring letter case. Returns whether
    /// it did.
    fn skip_word(&mut self, word: &str) -> bool {
        let start = self.input;
        let is_match = self
            .take_while(char::is_alphabetic)
            .eq_ignore_ascii_case(word);
        if !is_match {
            self.input = start;
        }
        is_match
    }

    /// Returns the next text up to a space or a slash, without consuming it. The result is empty
    /// only at the end of the input.
    fn peek_word(&self) -> &'a str {
        let input = self.input.trim_start();
        let delimiter = input
            .char_indices()
            .skip(1)
            .find(|&(_, character)| character.is_whitespace() || character == '/');
        &input[..delimiter.map_or(input.len(), |(index, _)| index)]
    }

    /// Returns the text that has been consumed since the remaining input was `start`.
    fn get_text_since(&self, start: &'a str) -> &'a str {
        &start[..start.len() - self.input.len()]
    }

    /// Returns the error for input whose next word is not what `expected` describes.
    fn create_syntax_error(&self, expected: &str) -> RuleError {
        match self.peek_word() {
            "" => RuleError::new(
                Syntax,
                &format!("the rule ends before {expected}"),
                self.algorithm,
            ),
            word => self.create_error(Syntax, word, &format!("is not {expected}")),
        }
    }

    /// Returns an error whose message is the quoted `value` followed by `description`.
    fn create_error(&self, kind: RuleErrorKind, value: &str, description: &str) -> RuleError {
        RuleError::for_value(kind, value, description, self.algorithm)
    }
}
