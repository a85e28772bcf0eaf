//! Where a limit on this machine keeps its [pauses](crate::engine::pause).

use std::sync::Arc;

use crate::engine::fast::{Leaf, Part, is_known_to_admit};
use crate::engine::{PlanCounter, pause};
use crate::key::KeyHash;
use crate::memory::Pin;
use crate::store::FastCounter;
use crate::store::host::HostPauses;

/// At most one field is set. A limit in Redis has neither, and one in the process has neither before
/// its first pause.
#[derive(Default)]
pub(crate) struct Pauses {
    pub(crate) in_process: Option<PlanCounter>,
    pub(crate) in_host: Option<Arc<HostPauses>>,
}

/// Returns whether the fast path can tell that `key` has no pause in `counter`.
#[inline(never)]
fn is_known_unpaused(counter: &impl FastCounter, key: KeyHash, pin: &Pin) -> bool {
    let part = Part {
        counter,
        key,
        cost: 0,
    };
    is_known_to_admit([part].into_iter(), Leaf(pin))
}

impl Pauses {
    #[inline(always)]
    pub(crate) fn may_be_paused_in_process(&self, key: KeyHash, pin: &Pin) -> bool {
        matches!(&self.in_process, Some(counter) if !is_known_unpaused(counter, key, pin))
    }

    /// Returns whether `key` may be paused in a host file, or a limit there has just been reset.
    #[inline(always)]
    pub(crate) fn needs_general_path_in_host(&self, key: KeyHash, pin: &Pin) -> bool {
        let Some(pauses) = &self.in_host else {
            return false;
        };
        pauses.has_unapplied_reset()
            || matches!(pauses.get(), Some(counter) if !is_known_unpaused(counter, key, pin))
    }

    /// Returns how much is left of the pause of `key`, or `None` if it is not paused.
    pub(crate) fn get_pause_nanos(&self, key: KeyHash) -> Option<u64> {
        let pause_nanos = match &self.in_process {
            Some(counter) => pause::get_pause_nanos(counter, key),
            None => pause::get_pause_nanos(self.in_host.as_ref()?.get()?, key),
        };
        (pause_nanos > 0).then_some(pause_nanos)
    }

    pub(crate) fn clear_pause(&self, key: KeyHash) {
        if let Some(counter) = &self.in_process {
            pause::clear_pause(counter, key);
        }
        if let Some(counter) = self.in_host.as_ref().and_then(|pauses| pauses.get()) {
            pause::clear_pause(counter, key);
        }
    }
}
