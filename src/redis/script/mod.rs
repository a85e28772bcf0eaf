//! The scripts that Redis runs, and the encoding of their arguments and replies.
//! `decide/layout.lua` describes the layout.

mod batch;
mod charge;
mod key;
mod operation;
mod random;
mod reply;
mod rules;
mod source;
mod sync;
#[cfg(test)]
mod tests;

pub(super) use batch::Batch;
pub(super) use charge::FallbackCharge;
#[cfg(feature = "rules")]
pub(super) use key::is_key_of_caller;
pub(super) use key::{
    SLOT_COUNT, generate_probe_key, get_call_log_key, get_limit_prefix, get_node_list_key,
    get_node_list_name, get_per_limit_list_name, get_slot, get_stored_key,
};
pub(super) use operation::{PauseRequest, ScriptOperation};
pub(super) use random::generate_random;
pub(super) use reply::{CallResult, Replies, Reply};
pub(super) use rules::RuleList;
pub(super) use source::{CALL_LOG_LIFETIME, FENCE, HEARTBEAT, PROBE};
pub(super) use sync::{FallbackSettlement, SyncRecord};
