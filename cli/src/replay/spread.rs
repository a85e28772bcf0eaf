//! Spreads each key's requests evenly over the second that a log has rounded their times to.
//!
//! Ten requests in one logged second would otherwise be a burst that may never have happened. The
//! requests of a second are collected and counted, assigned new times, and sorted again. Both
//! sorters spill to a file, so memory is bounded.

use std::hash::BuildHasher;

use anyhow::Result;
use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::request::Request;
use super::sorter::Sorter;

const RUN_BYTES: usize = 4 << 20;
/// The maximum number of keys in an interval that are spread separately. Further keys are spread as
/// one group, in the order of the log.
const MAX_GROUPS: usize = 200_000;

pub struct Spreader {
    /// The pending requests, with their logged times.
    collected: Sorter,
    /// The pending requests, with their new times.
    retimed: Sorter,
    /// The time at which the last of the collected requests' intervals ends.
    end_ns: u64,
    groups: HashMap<u64, Group>,
    /// The group of the keys beyond `MAX_GROUPS`.
    other_keys: Group,
}

/// The requests of one key in one interval.
#[derive(Default)]
struct Group {
    request_count: u64,
    next_index: u64,
}

fn hash_group(request: Request<'_>) -> u64 {
    FixedState::default().hash_one((request.time_ns, request.resolution_seconds, request.key))
}

impl Spreader {
    pub fn new() -> Self {
        Self {
            collected: Sorter::new(RUN_BYTES),
            retimed: Sorter::new(RUN_BYTES),
            end_ns: 0,
            groups: HashMap::default(),
            other_keys: Group::default(),
        }
    }

    /// Adds `request`, which must not be earlier than the previous one. Calls `visit` with requests
    /// in order of their new times, and keeps the last ones for [`flush`](Self::flush).
    pub fn push(
        &mut self,
        request: Request<'_>,
        visit: &mut impl FnMut(Request<'_>),
    ) -> Result<()> {
        if request.time_ns >= self.end_ns {
            self.flush(visit)?;
            if request.resolution_seconds == 0 {
                visit(request);
                return Ok(());
            }
        }
        if request.resolution_seconds > 0 {
            self.end_ns = self.end_ns.max(request.time_ns + request.get_interval_ns());
            let hash = hash_group(request);
            if self.groups.len() < MAX_GROUPS {
                self.groups.entry(hash).or_default().request_count += 1;
            } else {
                self.groups
                    .get_mut(&hash)
                    .unwrap_or(&mut self.other_keys)
                    .request_count += 1;
            }
        }
        self.collected.push(request)
    }

    /// Assigns the pending requests their new times, and calls `visit` with each in order.
    pub fn flush(&mut self, visit: &mut impl FnMut(Request<'_>)) -> Result<()> {
        if self.collected.request_count == 0 {
            return Ok(());
        }
        self.collected.drain(|mut request| {
            if request.resolution_seconds > 0 {
                let group = self
                    .groups
                    .get_mut(&hash_group(request))
                    .unwrap_or(&mut self.other_keys);
                let offset_ns = u128::from(request.get_interval_ns())
                    * u128::from(group.next_index)
                    / u128::from(group.request_count);
                request.time_ns += offset_ns as u64;
                group.next_index += 1;
            }
            self.retimed.push(request)
        })?;
        // Clearing takes time in proportion to the capacity, so shrink the map after an interval
        // with many keys.
        let group_count = self.groups.len();
        self.groups.clear();
        self.groups.shrink_to(4 * group_count);
        self.other_keys = Group::default();
        self.retimed.drain(|request| {
            visit(request);
            Ok(())
        })
    }
}
