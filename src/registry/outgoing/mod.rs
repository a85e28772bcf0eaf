//! Calls to a dependency, which wait for a guard's bulkhead and then for a limit.

pub(super) mod call;
mod deadline_check;
mod limit_wait;
pub(super) mod retry_after;
