//! The request path of a named limit. A call tries the [`fast_path`] once, and is otherwise
//! resolved to one plan by the [`slow_path`].

mod claims;
mod counted_call;
mod custom_rules;
mod fast_path;
mod headers;
pub(super) mod limit;
pub(super) mod middleware;
mod pause;
mod plan_handles;
mod reservations;
mod slow_path;
