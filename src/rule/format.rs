//! Formats a rule as its canonical text, which parses back to the same rule.

use std::fmt;

use super::algorithm::EMPTY_SIZE;
use super::{Algorithm, Calendar, Rule, RulePart, period};

impl Rule {
    /// Returns the canonical text of one `part` of this rule.
    pub(super) fn format_part(&self, part: RulePart) -> String {
        match (part, self.algorithm) {
            (RulePart::Count, _) => self.count.to_string(),
            (RulePart::Period, _) if self.is_monthly() => period::format_months(self.period),
            (RulePart::Period, _) | (_, Algorithm::InFlight | Algorithm::Lockout) => {
                period::format_period(self.period)
            }
            (_, Algorithm::FixedWindow { offset_minutes, .. }) => {
                let sign = if offset_minutes < 0 { '-' } else { '+' };
                let minutes = offset_minutes.unsigned_abs();
                format!("{sign}{:02}:{:02}", minutes / 60, minutes % 60)
            }
            _ if self.count > 0 && self.size() == 0 => EMPTY_SIZE.into(),
            (
                _,
                Algorithm::TokenBucket { burst: value }
                | Algorithm::LeakyBucket { queue: value }
                | Algorithm::SlidingWindow { slices: value },
            ) => value.to_string(),
        }
    }

    /// Writes the options of a fixed window that has `offset_minutes`.
    fn format_window_options(
        &self,
        offset_minutes: i32,
        formatter: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        if let Some(zone) = self.calendar().and_then(Calendar::zone_name) {
            write!(formatter, " zone {zone}")?;
        } else if offset_minutes != 0 {
            write!(formatter, " offset {}", self.format_part(RulePart::Option))?;
        }
        if let Some(anchor) = self.get_anchor().or_else(|| self.calendar()?.find_anchor()) {
            write!(formatter, " anchor {anchor}")?;
        }
        if self.has_expiring_debt() {
            formatter.write_str(" debt expires")?;
        }
        Ok(())
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.algorithm.name();
        let period = self.format_part(RulePart::Period);
        // A duration needs a number, which a period such as "s" omits.
        let number = if period.starts_with(char::is_alphabetic) {
            "1"
        } else {
            ""
        };
        match self.algorithm {
            Algorithm::Lockout => return write!(formatter, "{name} {number}{period}"),
            Algorithm::InFlight => {
                return write!(formatter, "{name} {} hold {number}{period}", self.count);
            }
            _ => write!(formatter, "{name} {}/{period}", self.count)?,
        }
        match self.algorithm {
            Algorithm::FixedWindow { offset_minutes, .. } => {
                self.format_window_options(offset_minutes, formatter)
            }
            algorithm if Algorithm::list_all(self.count).contains(&algorithm) => Ok(()),
            // The alternate form is the text that a host file stores, in which an empty bucket's
            // size is a number.
            algorithm
                if formatter.alternate() && self.format_part(RulePart::Option) == EMPTY_SIZE =>
            {
                write!(formatter, " {} 0", algorithm.option_name())
            }
            algorithm => write!(
                formatter,
                " {} {}",
                algorithm.option_name(),
                self.format_part(RulePart::Option)
            ),
        }
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Rule({self})")
    }
}
