//! The date on which one of a calendar window's periods starts, such as a customer's billing day.

use std::fmt;
use std::num::NonZeroU16;

use jiff::Span;
use jiff::civil::{Date, date};

use super::error_kind::{RuleErrorKind, Violation};
use super::period::{NANOS_PER_DAY, get_lead_days};

const EPOCH: Date = date(1970, 1, 1);
const MAX_DATE: Date = date(2099, 12, 31);
const MAX_DAYS_PER_MONTH: i64 = 31;

/// A date from 1970 to 2099, as one more than its days since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AnchorDate(NonZeroU16);

/// How an anchor shifts windows. Anchors that give the same windows have the same phase, and 0 is
/// the phase of a rule with no anchor.
///
/// For windows of days, the phase is the number of days by which they start later. For windows of
/// months, it is 31 times the number of months by which they start later, plus the number of days.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Phase(pub(crate) u16);

impl AnchorDate {
    /// Parses `text` of the form `2026-08-15`.
    pub(super) fn parse(text: &str) -> Result<Self, Violation> {
        let parsed = Date::strptime("%Y-%m-%d", text).ok();
        parsed.and_then(Self::from_date).ok_or(Violation {
            kind: RuleErrorKind::OutOfRange,
            description: "is not a date from 1970 to 2099, such as 2026-08-15",
        })
    }

    fn from_date(date: Date) -> Option<Self> {
        if !(EPOCH..=MAX_DATE).contains(&date) {
            return None;
        }
        NonZeroU16::new((date - EPOCH).get_days() as u16 + 1).map(Self)
    }

    fn to_date(self) -> Date {
        EPOCH + Span::new().days(self.0.get() - 1)
    }

    pub(super) fn to_bits(self) -> u16 {
        self.0.get()
    }

    /// Returns the phase of windows that start on this date, and last `months` or, if that is 0,
    /// `days`.
    pub(super) fn get_phase(self, months: i64, days: i64) -> Phase {
        let date = self.to_date();
        let phase = if months > 0 {
            let month_index =
                i64::from(date.year() - EPOCH.year()) * 12 + i64::from(date.month()) - 1;
            month_index % months * MAX_DAYS_PER_MONTH + i64::from(date.day()) - 1
        } else {
            (i64::from(self.0.get()) - 1 + get_lead_days(days as u64 * NANOS_PER_DAY)) % days
        };
        Phase(phase as u16)
    }
}

impl fmt::Display for AnchorDate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_date().fmt(formatter)
    }
}

impl Phase {
    /// Returns the first date of the window with index `window`, or `None` past the year 9999.
    /// Windows last `months` or, if that is 0, `days`. A month that lacks the anchor's day starts
    /// a window on its last day.
    pub(super) fn get_start_date(self, months: i64, days: i64, window: i64) -> Option<Date> {
        let phase = i64::from(self.0);
        if months == 0 {
            let lead_days = get_lead_days(days as u64 * NANOS_PER_DAY);
            let day_index = window.checked_mul(days)?.checked_add(phase - lead_days)?;
            return EPOCH
                .checked_add(Span::new().try_days(day_index).ok()?)
                .ok();
        }
        let month_index = window
            .checked_mul(months)?
            .checked_add(phase / MAX_DAYS_PER_MONTH)?;
        let first_start = date(EPOCH.year(), 1, (phase % MAX_DAYS_PER_MONTH) as i8 + 1);
        first_start
            .checked_add(Span::new().try_months(month_index).ok()?)
            .ok()
    }

    /// Returns the earliest date that has this phase, for windows of `months` or `days`.
    pub(super) fn find_first_anchor(self, months: i64, days: i64) -> AnchorDate {
        (0..)
            .filter_map(|window| AnchorDate::from_date(self.get_start_date(months, days, window)?))
            .find(|anchor| anchor.get_phase(months, days) == self)
            .expect("the search ends at the anchor that gave the phase, at the latest")
    }
}
