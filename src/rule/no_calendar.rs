//! Replaces `calendar.rs` when the `calendar` feature is disabled.

use super::error_kind::{RuleErrorKind, Violation};

/// An uninhabited type: no calendar is ever created.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Calendar {
    pub(crate) months: i64,
    never: std::convert::Infallible,
}

/// An uninhabited type: no anchor is ever parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AnchorDate {}

const UNSUPPORTED: Violation = Violation {
    kind: RuleErrorKind::Unsupported,
    description: "needs limitry's calendar feature, which is not enabled in this build",
};

impl AnchorDate {
    pub(super) fn parse(_text: &str) -> Result<Self, Violation> {
        Err(UNSUPPORTED)
    }

    pub(super) fn to_bits(self) -> u16 {
        match self {}
    }
}

impl std::fmt::Display for AnchorDate {
    fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {}
    }
}

impl Calendar {
    pub(super) fn intern(
        _zone_name: Option<&str>,
        _offset_minutes: i32,
        _period: u64,
        _is_monthly: bool,
        _anchor: Option<AnchorDate>,
    ) -> Result<Option<&'static Self>, Violation> {
        Err(UNSUPPORTED)
    }

    pub(crate) fn get_phase_number(&self) -> u16 {
        match self.never {}
    }

    pub(super) fn find_anchor(&self) -> Option<AnchorDate> {
        match self.never {}
    }

    pub(crate) fn zone_name(&self) -> Option<&str> {
        match self.never {}
    }

    pub(crate) fn get_window_index(&self, _: u64) -> i64 {
        match self.never {}
    }

    pub(crate) fn get_window_start(&self, _: i64) -> i128 {
        match self.never {}
    }

    pub(crate) fn iter_offsets_around(&self, _: u64) -> std::iter::Empty<(i64, i64)> {
        match self.never {}
    }
}

#[cfg(test)]
mod tests {
    use crate::{Rule, RuleErrorKind};

    #[test]
    fn a_calendar_window_is_an_unsupported_error() {
        for text in ["fixed-window 5/month", "fixed-window 5/day zone Asia/Tokyo"] {
            let error = text.parse::<Rule>().unwrap_err();
            assert_eq!(error.kind(), RuleErrorKind::Unsupported, "{text}: {error}");
        }
    }
}
