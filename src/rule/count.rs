//! Parses decimal numbers, and the suffixes that may follow a count.

/// Each multiplier with its suffixes. They are case-sensitive, since `m` is a thousandth and `b` is
/// a bit.
const MULTIPLIERS: [(u64, &[&str]); 8] = [
    (1000, &["k", "K", "kB", "KB"]),
    (1_000_000, &["M", "MB"]),
    (1_000_000_000, &["G", "GB"]),
    (1_000_000_000_000, &["T", "TB"]),
    (1 << 10, &["KiB", "kiB", "kib", "KIB"]),
    (1 << 20, &["MiB", "mib", "MIB"]),
    (1 << 30, &["GiB", "gib", "GIB"]),
    (1 << 40, &["TiB", "tib", "TIB"]),
];
const AMBIGUOUS_SUFFIXES: [&str; 12] = [
    "m", "g", "b", "kb", "mb", "gb", "tb", "kbps", "mbps", "gbps", "bps", "bn",
];
const COUNTED_NOUNS: [&str; 6] = ["r", "req", "request", "call", "token", "byte"];
/// Each unit of time with the abbreviations for a rate per that unit.
const RATE_ABBREVIATIONS: [(&str, [&str; 3]); 4] = [
    ("s", ["rps", "qps", "tps"]),
    ("min", ["rpm", "qpm", "tpm"]),
    ("h", ["rph", "qph", "tph"]),
    ("day", ["rpd", "qpd", "tpd"]),
];

/// Returns the multiplier that `suffix` denotes, or `None` if `suffix` is not a multiplier. Fails
/// with an error description if `suffix` is ambiguous.
pub(super) fn find_multiplier(suffix: &str) -> Result<Option<u64>, &'static str> {
    if let Some(&(multiplier, _)) = MULTIPLIERS
        .iter()
        .find(|(_, names)| names.contains(&suffix))
    {
        return Ok(Some(multiplier));
    }
    if AMBIGUOUS_SUFFIXES
        .iter()
        .any(|name| name.eq_ignore_ascii_case(suffix))
    {
        return Err("is ambiguous: write k, M or G for a count, or kB, MB or MiB for bytes");
    }
    Ok(None)
}

/// Returns an error description if the dot or comma in `number` could be a thousands separator, as
/// in `10.000`. `suffix` is the multiplier or unit that follows `number`.
pub(super) fn describe_ambiguous_separator(number: &str, suffix: &str) -> Option<String> {
    let (integer_part, decimals) = number.split_once(['.', ','])?;
    let separator = if number.contains(',') { "comma" } else { "dot" };
    let is_grouped = (1..=3).contains(&integer_part.len())
        && !integer_part.starts_with('0')
        && decimals.len() == 3
        && !number.contains('_')
        && parse_digits(decimals).is_some();
    let decimal = match decimals.trim_end_matches('0') {
        "" => integer_part.to_owned(),
        significant if significant == decimals => format!("{integer_part}.{decimals}0"),
        significant => format!("{integer_part}.{significant}"),
    };
    is_grouped.then(|| {
        format!(
            "is ambiguous: write {integer_part}{decimals}{suffix} if the {separator} \
             separates thousands, or {decimal}{suffix} if it is a decimal point"
        )
    })
}

/// Returns whether `word` only names what is counted, as `requests` does.
pub(super) fn is_counted_noun(word: &str) -> bool {
    let singular = word.strip_suffix(['s', 'S']).unwrap_or(word);
    COUNTED_NOUNS
        .iter()
        .any(|noun| noun.eq_ignore_ascii_case(singular))
}

/// Returns the unit of time in a rate abbreviation `word`, such as `s` for `rps`.
pub(super) fn find_rate_unit(word: &str) -> Option<&'static str> {
    let is_named = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(word));
    RATE_ABBREVIATIONS
        .iter()
        .find(|(_, names)| is_named(names))
        .map(|&(unit, _)| unit)
}

/// Parses `text` as decimal digits, with optional underscores between them. Saturates at
/// `u128::MAX`.
pub(super) fn parse_digits(text: &str) -> Option<u128> {
    if text.split('_').any(str::is_empty) {
        return None;
    }
    text.chars()
        .filter(|&character| character != '_')
        .try_fold(0_u128, |number, character| {
            Some(
                number
                    .saturating_mul(10)
                    .saturating_add(character.to_digit(10)?.into()),
            )
        })
}

/// A rational number in lowest terms.
#[derive(Clone, Copy)]
pub(super) struct Fraction {
    pub(super) numerator: u64,
    pub(super) denominator: u64,
}

impl Fraction {
    pub(super) fn from_integer(numerator: u64) -> Self {
        Self {
            numerator,
            denominator: 1,
        }
    }

    /// Parses the decimal `number`, and multiplies it by `unit`. The numerator saturates at
    /// `u64::MAX`.
    pub(super) fn parse(number: &str, unit: u64) -> Option<Self> {
        let (integer_text, decimals) = number.split_once('.').unwrap_or((number, "0"));
        let integer_part = if integer_text.is_empty() && !number.is_empty() {
            0
        } else {
            parse_digits(integer_text)?
        };
        let decimal_count = decimals.bytes().filter(u8::is_ascii_digit).count();
        let scale = 10_u64.checked_pow(decimal_count.try_into().ok()?)?;
        let scaled_decimals = parse_digits(decimals)? * u128::from(unit);
        let common_divisor = crate::ratio::gcd(scale, (scaled_decimals % u128::from(scale)) as u64);
        let denominator = scale / common_divisor;
        let numerator = integer_part
            .saturating_mul(unit.into())
            .saturating_mul(denominator.into())
            .saturating_add(scaled_decimals / u128::from(common_divisor));
        Some(Self {
            numerator: numerator.try_into().unwrap_or(u64::MAX),
            denominator,
        })
    }

    /// Returns the numerator, or `None` if this number is not an integer.
    pub(super) fn to_integer(self) -> Option<u64> {
        (self.denominator == 1).then_some(self.numerator)
    }
}
