//! Parses a rules file into validated settings, with one module for each section. docs/registry.md
//! describes the format.

mod guard;
mod headers;
mod host;
mod limit;
mod mode;
mod node;
#[cfg(feature = "redis")]
mod redis;
mod rules_file;
mod syntax;

pub use headers::HeaderFormat;
pub(super) use headers::validate_header_suffix;
pub(super) use limit::{LimitSettings, MAX_PLAN_NAME_BYTES};
pub use mode::Mode;
#[cfg(feature = "redis")]
pub(super) use redis::RedisSettings;
pub(super) use rules_file::{MAX_BYTES, RulesFile};
