//! Resets every key of a limit in Redis.

use std::task::Waker;

use super::call::{CallOptions, SharedCall};
use super::limit::SharedLimit;
use crate::redis::fallback::SharedRequest;
use crate::redis::script::{ScriptOperation, is_key_of_caller};
use crate::{Key, Query, Source};

impl SharedLimit {
    /// Finds the limit's keys with `SCAN`, and resets each as a call would. Returns their count, or a
    /// message that says how many were reset before a failure.
    pub(crate) fn reset_all_keys(&self) -> Result<u64, String> {
        let node_plan = self.with_unused_rule().plan;
        let node = &node_plan.node;
        let start_reset = |stored_key: Vec<u8>| -> Query {
            // A long key is stored as a digest, so the fallback gets the hash of the stored name.
            let key_hash = node.secret.hash_key(Key::Bytes(&stored_key));
            let plan = node_plan.get_plan();
            let request = SharedRequest::new(plan, key_hash, stored_key, ScriptOperation::Reset);
            request.start_reset(&node.store.get_unsynced_queue());
            let mut query = SharedCall::start(&node_plan, request, CallOptions::default());
            // The first poll sends the request, so that a batch's requests are pipelined.
            let _ = query.poll(Waker::noop());
            query
        };
        let mut reset_count = 0;
        let scanned = node.store.scan_keys(&node.prefix, |stored_keys| {
            let keys = stored_keys.into_iter();
            let queries: Vec<_> = keys
                .filter(|key| is_key_of_caller(&node.prefix, key))
                .map(start_reset)
                .collect();
            for mut query in queries {
                if query.finish().source() != Source::Redis {
                    return Err("Redis did not reply".into());
                }
                reset_count += 1;
            }
            Ok(())
        });
        match scanned {
            Ok(()) => Ok(reset_count),
            Err(cause) => Err(format!("{cause}; {reset_count} keys have been reset")),
        }
    }
}
