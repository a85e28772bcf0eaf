//! The state of each limit. An [`entry`] lives as long as its name, and points to the active
//! [`policy`], which has each [`plan`] and its counters in a [`backend`]. The entry also has the
//! limit's [`outcome_counters`] and its [`denial_sample`].

pub(super) mod backend;
pub(super) mod custom_layouts;
pub(super) mod custom_rules;
pub(super) mod denial_sample;
pub(super) mod entry;
pub(super) mod layouts;
pub(super) mod outcome_counters;
pub(super) mod pauses;
pub(super) mod plan;
pub(super) mod plan_numbers;
pub(super) mod policy;
pub(super) mod statistics;
pub(super) mod stored_key;
