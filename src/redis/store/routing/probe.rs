//! Tests how a server handles script calls. Its own replies are no guide: a proxy may accept a call
//! with several keys, and run it on the first key's shard.

use std::time::Instant;

use redis::{Cmd, ServerError, Value};

use super::Slots;
use crate::StoreErrorKind;
use crate::redis::script::{
    Batch, PROBE, generate_probe_key, generate_random, get_call_log_key, get_slot,
};
use crate::redis::store::connection::{Connection, Fault, SETUP_TIMEOUT, is_redirection};

/// With two shards, the probability that all these keys are on one is 1 in 2^31.
const PROBE_KEY_COUNT: usize = 32;
/// Enough to reach most of a few shards. The others load the script when it is first missed.
const SHARDS_TO_LOAD: usize = 16;

pub(super) enum MultiKeySupport {
    /// Keys that were written together are found one by one.
    SingleServer,
    /// Keys that were written together are not all found one by one, so a proxy distributes them.
    Sharded,
    /// The server redirects, or rejects a call with several keys.
    Rejected,
}

fn create_probe_command(keys: &[Vec<u8>], is_write: bool) -> Cmd {
    let mut command = PROBE.create_command(false);
    command
        .arg(keys.len())
        .arg(keys)
        .arg(is_write.then_some("1"));
    command
}

fn find_first_error(replies: &[Value]) -> Option<&ServerError> {
    replies.iter().find_map(|reply| {
        if let Value::ServerError(error) = reply {
            Some(error)
        } else {
            None
        }
    })
}

/// Checks that a key in `slots` can be written, and runs the result of `create_extra_commands` in
/// the same round trip. The first of those must succeed too. Returns false if the server redirects.
fn test_write(
    connection: &mut Connection,
    prefix: &str,
    slots: &Slots,
    create_extra_commands: impl FnOnce(&[u8]) -> Vec<Cmd>,
) -> Result<bool, Fault> {
    let key = [slots.find_owned_key(|_| generate_probe_key(prefix))];
    let commands = [
        vec![
            create_probe_command(&key, true),
            create_probe_command(&key, false),
        ],
        create_extra_commands(&key[0]),
    ]
    .concat();
    let replies = connection.execute_all(&commands, Instant::now() + SETUP_TIMEOUT)?;
    match (find_first_error(&replies[..2]), replies.get(2)) {
        (Some(error), _) | (None, Some(Value::ServerError(error))) if is_redirection(error) => {
            Ok(false)
        }
        (Some(error), _) => Err(error.into()),
        (None, Some(Value::ServerError(error))) => Err(describe_script_failure(error)),
        (None, _) => Ok(true),
    }
}

/// Returns the fault of a server that runs the probe, but replies to the decision script with
/// `error`.
fn describe_script_failure(error: &ServerError) -> Fault {
    let fault = Fault::from(error);
    if !fault.may_have_run {
        return fault;
    }
    Fault::misconfiguration(
        StoreErrorKind::Server,
        format!(
            "the server cannot run limitry's Lua script: {}",
            fault.message
        ),
    )
}

/// Makes sure that a new connection can decide, and loads the script, so that no call has to be
/// sent twice.
pub(in crate::redis::store) fn prepare_connection(
    connection: &mut Connection,
    prefix: &str,
    slots: &Slots,
    is_proxy: bool,
) -> Result<(), Fault> {
    let create_load_commands = |key: &[u8]| {
        let other_keys =
            (0..if is_proxy { SHARDS_TO_LOAD } else { 0 }).map(|_| generate_probe_key(prefix));
        [Batch::create_trial(key)]
            .into_iter()
            .chain(other_keys.map(|key| Batch::create_load_command(&key)))
            .collect()
    };
    test_write(connection, prefix, slots, create_load_commands).map(drop)
}

/// Tests how the server handles a call with several keys. After [`MultiKeySupport::Rejected`],
/// `connection` may be closed.
pub(super) fn probe_multi_key_support(
    connection: &mut Connection,
    prefix: &str,
) -> Result<MultiKeySupport, Fault> {
    if !test_write(connection, prefix, &Slots::ALL, |_| Vec::new())? {
        return Ok(MultiKeySupport::Rejected);
    }
    let keys: Vec<_> = (0..PROBE_KEY_COUNT)
        .map(|_| generate_probe_key(prefix))
        .collect();
    // If the deletions overtake the write, the keys are on different servers.
    let commands: Vec<_> = [create_probe_command(&keys, true)]
        .into_iter()
        .chain(keys.chunks(1).map(|key| create_probe_command(key, false)))
        .collect();
    let replies = connection.execute_all(&commands, Instant::now() + SETUP_TIMEOUT);
    Ok(match replies.as_deref() {
        Ok([Value::Int(_), found @ ..]) if found.iter().all(|count| *count == Value::Int(1)) => {
            MultiKeySupport::SingleServer
        }
        Ok([Value::Int(_), ..]) => MultiKeySupport::Sharded,
        _ => MultiKeySupport::Rejected,
    })
}

/// Returns whether the server takes a script call with two keys of one cluster slot, or redirects
/// it.
pub(super) fn accepts_same_slot_keys(connection: &mut Connection, prefix: &str) -> bool {
    let create_call = |_| {
        let key = generate_probe_key(prefix);
        let log_key = get_call_log_key(prefix, generate_random(), Some(get_slot(&key)));
        create_probe_command(&[key, log_key], false)
    };
    let is_accepted = |reply: &Value| match reply {
        Value::ServerError(error) => matches!(error.code(), "MOVED" | "ASK" | "TRYAGAIN"),
        reply => matches!(reply, Value::Int(_)),
    };
    let commands: Vec<_> = (0..PROBE_KEY_COUNT).map(create_call).collect();
    let replies = connection.execute_all(&commands, Instant::now() + SETUP_TIMEOUT);
    replies.is_ok_and(|replies| replies.iter().all(is_accepted))
}
