//! Reads and validates the strings, rules and options that constructors take.

use std::ffi::{CStr, c_char};

use limitry::{ManualClock, Rule};

use crate::clock::limitry_clock;
use crate::status::{Failure, Status};

/// Settings for a new limiter. Start from all zeros, which are the defaults.
#[repr(C)]
pub struct limitry_options {
    /// The limiter's time source, or NULL for the system clock.
    pub clock: *const limitry_clock,
    /// For a keyed limiter, the maximum number of keys with nonzero usage. 0 selects 16 million.
    pub max_keys: u64,
    /// Reserved for future settings. Must be zeros.
    pub reserved: [u64; 6],
}

/// The validated arguments of a limiter's constructor.
pub(crate) struct Settings {
    pub(crate) rules: Vec<Rule>,
    pub(crate) clock: Option<ManualClock>,
    pub(crate) max_keys: Option<usize>,
}

/// Parses `text` as one rule.
///
/// # Safety
/// `text` is NULL or NUL-terminated.
pub(crate) unsafe fn parse_rule(text: *const c_char) -> Result<Rule, Failure> {
    // SAFETY: the caller meets the `# Safety` conditions.
    Ok(unsafe { borrow_c_str(text, "rule") }?
        .to_string_lossy()
        .parse()?)
}

/// Parses `text` as a list of rules separated by `;`.
///
/// # Safety
/// `text` is NULL or NUL-terminated.
pub(crate) unsafe fn parse_rules(text: *const c_char) -> Result<Vec<Rule>, Failure> {
    // SAFETY: the caller meets the `# Safety` conditions.
    Ok(Rule::parse_list(
        &unsafe { borrow_c_str(text, "rule") }?.to_string_lossy(),
    )?)
}

/// [`parse_rules`] for a plan of a named limit, which `[]` leaves unlimited.
///
/// # Safety
/// `text` is NULL or NUL-terminated.
pub(crate) unsafe fn parse_plan(text: *const c_char) -> Result<Vec<Rule>, Failure> {
    // SAFETY: the caller meets the `# Safety` conditions.
    unsafe {
        if borrow_c_str(text, "rule")? == c"[]" {
            return Ok(Vec::new());
        }
        parse_rules(text)
    }
}

/// Borrows the C string at `text`. `parameter` is its name in an error message.
///
/// # Safety
/// `text` is NULL or NUL-terminated, and outlives `'a`.
pub(crate) unsafe fn borrow_c_str<'a>(
    text: *const c_char,
    parameter: &str,
) -> Result<&'a CStr, Failure> {
    if text.is_null() {
        return Err(Failure(
            Status::Null,
            format!("{parameter} is NULL, expected a NUL-terminated string"),
        ));
    }
    // SAFETY: the caller meets the `# Safety` conditions.
    Ok(unsafe { CStr::from_ptr(text) })
}

/// Borrows the C string at `text` as UTF-8. `parameter` is its name in an error message.
///
/// # Safety
/// `text` is NULL or NUL-terminated, and outlives `'a`.
pub(crate) unsafe fn borrow_utf8<'a>(
    text: *const c_char,
    parameter: &str,
) -> Result<&'a str, Failure> {
    // SAFETY: the caller meets the `# Safety` conditions.
    let text = unsafe { borrow_c_str(text, parameter) }?.to_str();
    text.map_err(|error| {
        Failure(
            Status::BadArgument,
            format!("{parameter} is not UTF-8: {error}"),
        )
    })
}

/// Fails unless the `reserved` field of the C struct named `type_name` is all zeros.
pub(crate) fn require_zeros(type_name: &str, reserved: &[u64]) -> Result<(), Failure> {
    if reserved.iter().all(|&word| word == 0) {
        return Ok(());
    }
    let message = format!(
        "{type_name}.reserved is {reserved:x?}, expected zeros: the struct is uninitialized, \
         or is for a newer limitry"
    );
    Err(Failure(Status::BadArgument, message))
}

impl Settings {
    /// # Safety
    /// `text` is NULL or NUL-terminated, and the clock in `options` is NULL or a live handle.
    pub(crate) unsafe fn read(
        text: *const c_char,
        options: Option<&limitry_options>,
    ) -> Result<Self, Failure> {
        if let Some(options) = options {
            require_zeros("limitry_options", &options.reserved)?;
        }
        // SAFETY: the caller guarantees that `text` is NULL or NUL-terminated.
        let rules = unsafe { parse_rules(text) }?;
        // SAFETY: the caller guarantees that the clock is NULL or valid.
        let clock = options.and_then(|options| unsafe { options.clock.as_ref() });
        let max_keys = options
            .map(|options| options.max_keys)
            .filter(|&keys| keys > 0);
        Ok(Self {
            rules,
            clock: clock.map(|clock| clock.0.clone()),
            max_keys: max_keys.map(|keys| keys.try_into().unwrap_or(usize::MAX)),
        })
    }
}
