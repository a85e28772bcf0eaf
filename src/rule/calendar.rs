//! Windows that follow a calendar: months anywhere, and days in a time zone.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};

pub(crate) use super::anchor::AnchorDate;
use super::anchor::Phase;
use super::error_kind::{RuleErrorKind, Violation};
use super::period::{NANOS_PER_DAY, NANOS_PER_MONTH};
use crate::append_map::AppendMap;
use crate::sync::OnceBox;

const SECONDS_PER_DAY: i64 = 86_400;

/// A time zone, a window length in months or days, and a phase. Each distinct calendar is interned
/// for the life of the process, so that a rule can be `Copy`. With a phase of 0, window 0 is the
/// one at the Unix epoch.
#[derive(Debug)]
pub(crate) struct Calendar {
    zone: TimeZone,
    /// The window's length in months, or 0 if `days` is set.
    pub(crate) months: i64,
    /// The window's length in days, or 0 if `months` is set.
    days: i64,
    phase: Phase,
}

impl Calendar {
    /// Returns the interned calendar for `zone_name` or, if that is `None`, for the fixed
    /// `offset_minutes`. `period` is a multiple of [`NANOS_PER_MONTH`] if `is_monthly` is true, and
    /// otherwise of [`NANOS_PER_DAY`]. Returns `None` for windows that need no calendar, and fails
    /// if the zone cannot be found.
    pub(super) fn intern(
        zone_name: Option<&str>,
        offset_minutes: i32,
        period: u64,
        is_monthly: bool,
        anchor: Option<AnchorDate>,
    ) -> Result<Option<&'static Self>, Violation> {
        static CALENDARS: OnceBox<AppendMap<Calendar>> = OnceBox::new();
        let calendars = CALENDARS.get_or_init(Box::default);
        let zone = match zone_name {
            None => {
                TimeZone::fixed(Offset::from_seconds(offset_minutes * 60).unwrap_or(Offset::UTC))
            }
            Some(name) => find_zone(name)?,
        };
        let (months, days) = if is_monthly {
            ((period / NANOS_PER_MONTH) as i64, 0)
        } else {
            (0, (period / NANOS_PER_DAY) as i64)
        };
        let phase = anchor.map_or_else(Phase::default, |anchor| anchor.get_phase(months, days));
        if zone_name.is_none() && !is_monthly && phase == Phase::default() {
            return Ok(None);
        }
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((
            zone.iana_name(),
            offset_minutes,
            months,
            days,
            phase,
        ));
        let is_match = |other: &Self| {
            (other.months, other.days, other.phase) == (months, days, phase) && other.zone == zone
        };
        let insert = || {
            let zone = zone.clone();
            calendars.get_or_insert(
                hash,
                is_match,
                Self {
                    zone,
                    months,
                    days,
                    phase,
                },
            )
        };
        Ok(Some(calendars.find(hash, is_match).unwrap_or_else(insert)))
    }

    /// Returns the windows' phase as Redis stores it, which is 0 for a rule with no anchor.
    pub(crate) fn get_phase_number(&self) -> u16 {
        self.phase.0
    }

    /// Returns an anchor that gives these windows, or `None` if they need none.
    pub(super) fn find_anchor(&self) -> Option<AnchorDate> {
        (self.phase != Phase::default())
            .then(|| self.phase.find_first_anchor(self.months, self.days))
    }

    /// Returns the zone's IANA name, or `None` for UTC or a fixed offset.
    pub(crate) fn zone_name(&self) -> Option<&str> {
        self.zone.iana_name().filter(|&name| name != "UTC")
    }

    /// Returns the index of the window that contains `time`, in nanoseconds since the Unix epoch.
    pub(crate) fn get_window_index(&self, time: u64) -> i64 {
        let mean_days = self.days as f64 + self.months as f64 * 365.2425 / 12.0;
        let mut window = (time as f64 / NANOS_PER_DAY as f64 / mean_days) as i64;
        while self.get_window_start(window) > time.into() {
            window -= 1;
        }
        while self.get_window_start(window + 1) <= time.into() {
            window += 1;
        }
        window
    }

    /// Returns the start of the window with index `window`, in nanoseconds since the Unix epoch, or
    /// `i128::MAX` past the year 9999.
    pub(crate) fn get_window_start(&self, window: i64) -> i128 {
        self.phase
            .get_start_date(self.months, self.days, window)
            .and_then(|date| self.zone.to_timestamp(date.into()).ok())
            .map_or(i128::MAX, Timestamp::as_nanosecond)
    }

    /// Returns the zone's UTC offsets for three years on either side of `time`. Each item is the
    /// Unix time at which an offset begins, and the offset, both in seconds.
    pub(crate) fn iter_offsets_around(&self, time: u64) -> impl Iterator<Item = (i64, i64)> {
        const RANGE_SECONDS: i64 = 3 * 366 * SECONDS_PER_DAY;
        let from = (time / 1_000_000_000) as i64 - RANGE_SECONDS;
        let start = Timestamp::from_second(from).unwrap_or_default();
        let changes = self
            .zone
            .following(start)
            .map(|next| (next.timestamp(), next.offset()));
        [(start, self.zone.to_offset(start))]
            .into_iter()
            .chain(changes)
            .map(|(time, offset)| (time.as_second(), offset.seconds().into()))
            .take_while(move |&(time, _)| time <= from + 2 * RANGE_SECONDS)
    }
}

/// Looks up the zone `name` in the time zone database.
fn find_zone(name: &str) -> Result<TimeZone, Violation> {
    match jiff::tz::db().get(name) {
        Ok(zone) if zone.iana_name().is_some() => Ok(zone),
        _ if jiff::tz::db().is_definitively_empty() => Err(Violation {
            kind: RuleErrorKind::Unsupported,
            description: "cannot be looked up: there is no time zone database (install tzdata)",
        }),
        _ => Err(Violation {
            kind: RuleErrorKind::UnknownTimeZone,
            description: "is not a time zone such as Europe/Paris",
        }),
    }
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Calendar {}

impl Hash for Calendar {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        std::ptr::hash(self, hasher);
    }
}
