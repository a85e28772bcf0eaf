//! Pauses a key of a named limit.

use std::time::Duration;

use crate::clock::to_nanos;
use crate::engine::PlanCounter;
use crate::engine::pause::extend_pause;
use crate::memory::pin;
use crate::registry::fork_lock::run_without_forks;
use crate::registry::state::backend::Backend;
use crate::sync::lock;
use crate::{AsKey, Decision, Limit, Query, Rule};

impl Limit {
    /// Denies `key` for `duration`, up to a year, under every plan that has rules, and in every
    /// process that shares the limit. Pauses overlap and do not add up, and [`reset`](Self::reset)
    /// ends one.
    ///
    /// A paused key is treated as one that is locked out: its denials have the reason
    /// [`LockedOut`](crate::Reason::LockedOut), and a call that may wait does so until the pause has
    /// ended. The decision is an admission unless the pause could not be stored. If Redis does not
    /// reply, the pause applies in this process at once, and reaches Redis once that has recovered.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let vendor = limitry::Registry::new("limit.vendor.rules = 'token-bucket 9/s'")?.limit("vendor");
    /// assert!(vendor.pause("api.example.com", Duration::from_secs(30)).is_allowed());
    /// assert!(vendor.check("api.example.com").retry_after() > Some(Duration::from_secs(29)));
    /// # Ok::<(), limitry::RegistryError>(())
    /// ```
    pub fn pause(&self, key: impl AsKey, duration: Duration) -> Decision {
        self.start_pause(key, duration).finish()
    }

    /// Starts a [`pause`](Self::pause) without blocking. The query borrows nothing.
    pub fn start_pause(&self, key: impl AsKey, duration: Duration) -> Query {
        let duration_nanos = to_nanos(duration.min(Rule::MAX_PAUSE));
        let pin = pin();
        let request = self.resolve_request(key.as_key(), &pin);
        let policy = &request.current.policy;
        if !policy.settings.is_defined {
            return Query::ready(Decision::UNKNOWN_LIMIT);
        }
        let key_hash = request.key_hash;
        Query::ready(match &policy.backend {
            Backend::Process(_) => match &request.current.pauses.in_process {
                Some(counter) => extend_pause(counter, key_hash, duration_nanos),
                None => extend_pause(self.activate_pauses(), key_hash, duration_nanos),
            },
            Backend::Host(limit) => match &limit.pauses {
                Some(pauses) => extend_pause(pauses.activate(), key_hash, duration_nanos),
                None => unreachable!("a loaded limit has its pauses"),
            },
            #[cfg(feature = "redis")]
            Backend::Redis(limit) => {
                let limiter = request.find_any_shared_plan(limit);
                return limiter.start_pause(request.counted_key, key_hash, duration_nanos);
            }
        })
    }

    /// Makes the limit's calls in this process look for pauses from now on, and returns their
    /// counter.
    #[cold]
    fn activate_pauses(&self) -> &PlanCounter {
        let entry = &self.entry;
        run_without_forks(|| {
            let _layouts = lock(&entry.custom_layouts);
            if let Some(counter) = entry.pause_table.get() {
                return counter;
            }
            let policy = entry.get_policy();
            let max_keys = policy.settings.max_keys;
            let counter = entry.pause_table.get_or_create(&entry.clock, max_keys);
            entry.set_policy(policy);
            counter
        })
    }
}
