//! What a registry reports: its metrics and the admin handler.

mod admin;
mod admin_json;
pub(super) mod metric;
mod prometheus;
mod snapshot;
