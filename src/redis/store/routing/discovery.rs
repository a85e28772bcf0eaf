//! Finds the primaries, by querying a sentinel, a cluster or the server itself.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Instant;

use redis::{Value, from_redis_value_ref};

use super::probe::{MultiKeySupport, accepts_same_slot_keys, probe_multi_key_support};
use super::{ExtraKeys, Layout};
use crate::StoreErrorKind::{Authentication, Server};
use crate::redis::store::connection::{Address, Connection, Dialer, Fault, SETUP_TIMEOUT};

pub(in crate::redis::store) struct Discovery<'a> {
    dialer: &'a Dialer,
    prefix: &'a str,
    /// The sentinel that replied last, and the connection to it.
    last_sentinel: Option<(Address, Box<Connection>)>,
    candidate_index: usize,
    has_succeeded: bool,
}

impl<'a> Discovery<'a> {
    pub(in crate::redis::store) fn new(dialer: &'a Dialer, prefix: &'a str) -> Self {
        Self {
            dialer,
            prefix,
            last_sentinel: None,
            candidate_index: 0,
            has_succeeded: false,
        }
    }

    /// Makes the next discovery start at another server, because the last may be partitioned from
    /// the others and out of date.
    pub(in crate::redis::store) fn rotate_server(&mut self) {
        self.last_sentinel = None;
        self.candidate_index += 1;
    }

    /// Queries each server until one replies. `known_primaries` has the primaries so far, and
    /// whether each is up.
    pub(in crate::redis::store) fn find_layout(
        &mut self,
        known_primaries: &[(Address, bool)],
        is_cluster: bool,
    ) -> Result<Layout, Fault> {
        let location = &self.dialer.location;
        if let (Some((name, _)), Some((address, connection))) =
            (&location.sentinel, &mut self.last_sentinel)
            && let Ok(layout) = query_sentinel(name, address, connection)
        {
            return Ok(layout);
        }
        let known_primaries = known_primaries
            .iter()
            .filter(|_| location.sentinel.is_none());
        // Primaries that are up are preferred, so that an unresponsive seed costs no time.
        let mut candidates: Vec<_> = known_primaries
            .clone()
            .filter(|(_, is_up)| *is_up)
            .map(|(address, _)| address)
            .collect();
        if candidates.is_empty() {
            let others = known_primaries
                .map(|(address, _)| address)
                .filter(|address| !location.seeds.contains(address));
            candidates = others.chain(&location.seeds).collect();
        }
        let mut worst_fault: Option<Fault> = None;
        for _ in 0..candidates.len() {
            let address = candidates[self.candidate_index % candidates.len()];
            match self.query_server(address, is_cluster) {
                Ok(layout) => {
                    self.has_succeeded = true;
                    return Ok(layout);
                }
                Err(fault) => {
                    let scheme_fault =
                        (!self.has_succeeded).then(|| self.dialer.detect_wrong_scheme(address));
                    let fault = scheme_fault
                        .flatten()
                        .unwrap_or(fault)
                        .with_address(address);
                    worst_fault = worst_fault
                        .filter(|worst_fault| worst_fault.is_misconfiguration)
                        .or(Some(fault));
                }
            }
            self.candidate_index += 1;
        }
        Err(worst_fault.expect("a URL has a host"))
    }

    fn query_server(&mut self, address: &Address, is_cluster: bool) -> Result<Layout, Fault> {
        let location = &self.dialer.location;
        let mut connection = self.dialer.connect_to_seed(address)?;
        if let Some((name, _)) = &location.sentinel {
            let layout = query_sentinel(name, address, &mut connection)?;
            self.last_sentinel = Some((address.clone(), connection));
            return Ok(layout);
        }
        let support = if is_cluster {
            MultiKeySupport::Rejected
        } else {
            probe_multi_key_support(&mut connection, self.prefix)?
        };
        let (can_mix_keys, extra_keys) = match support {
            MultiKeySupport::SingleServer => (true, ExtraKeys::Any),
            MultiKeySupport::Sharded => (false, ExtraKeys::Any),
            MultiKeySupport::Rejected => {
                if !is_cluster {
                    connection = self.dialer.connect_to_seed(address)?;
                }
                match self.query_cluster(address, &mut connection) {
                    Some(layout) => return Ok(layout),
                    // If a cluster denies `CLUSTER SLOTS`, its slots have been learned from
                    // redirections.
                    None if is_cluster => {
                        return Err(Fault::outage("the server does not list its slots"));
                    }
                    None => {
                        // A proxy may have closed the connection on a command that it does not
                        // know.
                        let mut connection = self.dialer.connect_to_seed(address)?;
                        let is_accepted = accepts_same_slot_keys(&mut connection, self.prefix);
                        (
                            false,
                            if is_accepted {
                                ExtraKeys::SameSlot
                            } else {
                                ExtraKeys::None
                            },
                        )
                    }
                }
            }
        };
        if location.seeds.len() > 1 {
            return Err(Fault::misconfiguration(
                Server,
                "the server lists no cluster slots, so the URL must have one host, or a sentinel option",
            ));
        }
        Ok(Layout::Single {
            address: address.clone(),
            can_mix_keys,
            extra_keys,
        })
    }

    fn query_cluster(&self, address: &Address, connection: &mut Connection) -> Option<Layout> {
        let reply = connection
            .execute(
                redis::cmd("CLUSTER").arg("SLOTS"),
                Instant::now() + SETUP_TIMEOUT,
            )
            .ok()?;
        let mut hostnames = HashMap::new();
        let ranges = reply
            .as_sequence()?
            .iter()
            .filter_map(|range| parse_slot_range(range, address, &mut hostnames));
        let ranges: Vec<_> = ranges.collect();
        self.dialer.set_hostnames(hostnames);
        (!ranges.is_empty()).then_some(Layout::Cluster(ranges))
    }
}

fn query_sentinel(
    name: &str,
    address: &Address,
    connection: &mut Connection,
) -> Result<Layout, Fault> {
    let reply = connection.execute(
        redis::cmd("SENTINEL")
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(name),
        Instant::now() + SETUP_TIMEOUT,
    )?;
    match (from_redis_value_ref::<(String, u16)>(&reply), &reply) {
        (Ok((host, port)), _) => Ok(Layout::Single {
            address: address.resolve_reported(&host, port),
            can_mix_keys: true,
            extra_keys: ExtraKeys::Any,
        }),
        (_, Value::ServerError(error)) if error.code() == "NOAUTH" => Err(Fault::misconfiguration(
            Authentication,
            "the sentinel needs a sentinel_password, but the URL has none",
        )),
        (_, Value::ServerError(error)) => Err(error.into()),
        _ => Err(Fault::misconfiguration(
            Server,
            "the sentinel knows no primary by that name",
        )),
    }
}

/// Parses one `range` of the `CLUSTER SLOTS` reply from `source`: the first slot, the last,
/// the primary, and then replicas. Adds any hostname to `hostnames`.
fn parse_slot_range(
    range: &Value,
    source: &Address,
    hostnames: &mut HashMap<Address, String>,
) -> Option<(Address, RangeInclusive<u16>)> {
    let [first, last, primary, ..] = range.as_sequence()? else {
        return None;
    };
    let [host, port, extra_fields @ ..] = primary.as_sequence()? else {
        return None;
    };
    let parse_u16 = |value| from_redis_value_ref::<u16>(value).ok();
    let host: String = from_redis_value_ref(host).unwrap_or_default();
    let address = source.resolve_reported(&host, parse_u16(port)?);
    // The primary's node ID follows its port, and then a map of metadata.
    let details = extra_fields.get(1).and_then(|extra_fields| {
        from_redis_value_ref::<HashMap<String, String>>(extra_fields).ok()
    });
    if let Some(hostname) = details.and_then(|mut details| details.remove("hostname")) {
        hostnames.insert(address.clone(), hostname);
    }
    Some((address, parse_u16(first)?..=parse_u16(last)?))
}
