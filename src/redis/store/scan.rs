//! Lists the keys that have a prefix, on a connection of its own to each primary.

use std::time::{Duration, Instant};

use redis::{Value, from_redis_value_ref};

use super::connection::{Dialer, Fault};
use super::routing::{Discovery, Layout};

/// How many entries Redis examines for one `SCAN` command.
const SCAN_COUNT: usize = 1000;
const SCAN_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the `MATCH` pattern for the keys that begin with `key_prefix`.
fn create_pattern(key_prefix: &[u8]) -> Vec<u8> {
    let escaped = key_prefix.iter().flat_map(|&byte| [b'\\', byte]);
    escaped.chain(*b"*").collect()
}

/// Calls `visit_keys` with batches of the keys that begin with `key_prefix`, until it fails. A key
/// that exists throughout is in at least one batch. `store_prefix` is that of the store's settings.
pub(super) fn scan_keys(
    dialer: &Dialer,
    store_prefix: &str,
    key_prefix: &[u8],
    mut visit_keys: impl FnMut(Vec<Vec<u8>>) -> Result<(), String>,
) -> Result<(), String> {
    let describe_fault = |fault: Fault| format!("cannot list the keys in Redis: {}", fault.message);
    let layout = Discovery::new(dialer, store_prefix).find_layout(&[], false);
    let mut primaries = Vec::new();
    match layout.map_err(describe_fault)? {
        Layout::Single { address, .. } => primaries.push(address),
        Layout::Cluster(ranges) => {
            for (address, _) in ranges {
                if !primaries.contains(&address) {
                    primaries.push(address);
                }
            }
        }
    }
    let pattern = create_pattern(key_prefix);
    for address in &primaries {
        let mut connection = dialer.connect_to_primary(address).map_err(describe_fault)?;
        let mut cursor = String::from("0");
        loop {
            let mut command = redis::cmd("SCAN");
            command.arg(&cursor).arg("MATCH").arg(&pattern);
            command.arg("COUNT").arg(SCAN_COUNT);
            let reply = match connection.execute(&command, Instant::now() + SCAN_TIMEOUT) {
                Ok(Value::ServerError(error)) => Err(error.to_string()),
                Ok(reply) => from_redis_value_ref(&reply).map_err(|error| error.to_string()),
                Err(fault) => Err(fault.message.to_string()),
            };
            let keys;
            (cursor, keys) = reply.map_err(|cause| {
                format!("SCAN failed, which a proxy or an ACL may not allow: {cause}")
            })?;
            visit_keys(keys)?;
            if cursor == "0" {
                break;
            }
        }
    }
    Ok(())
}
