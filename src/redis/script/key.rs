//! The names of stored keys: `PREFIX:VERSION:LIMIT:KIND:KEY`.
//!
//! Names are printable ASCII. Other bytes are percent-encoded. So are braces, which would select
//! the cluster slot, and colons in a limit's name, which would let two limits share a key.

use std::io::Write;

use aws_lc_rs::digest::{SHA256, digest};
use once_cell::race::OnceBox;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::random::generate_random;
use crate::Key;

/// The version of the stored names and values.
const FORMAT_VERSION: u32 = 1;
/// Longer text, once encoded, is stored as its SHA-256.
const MAX_UNHASHED_BYTES: usize = 96;
pub(in crate::redis) const SLOT_COUNT: usize = 16_384;

const KEY_ESCAPES: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'{').add(b'}');
const NAME_ESCAPES: &AsciiSet = &KEY_ESCAPES.add(b':').add(b'#');

/// Appends `bytes` to `out`, percent-encoded, and returns true. If that is too long, appends their
/// hash and returns false.
fn encode_or_hash(bytes: &[u8], escapes: &'static AsciiSet, out: &mut Vec<u8>) -> bool {
    let start = out.len();
    let head = &bytes[..bytes.len().min(MAX_UNHASHED_BYTES + 1)];
    for part in percent_encode(head, escapes) {
        out.extend(part.as_bytes());
    }
    let fits = out.len() - start <= MAX_UNHASHED_BYTES;
    if !fits {
        out.truncate(start);
        out.extend(hex::encode(digest(&SHA256, bytes)).as_bytes());
    }
    fits
}

fn get_versioned_prefix(prefix: &str) -> Vec<u8> {
    format!("{prefix}:{FORMAT_VERSION}:").into_bytes()
}

pub(in crate::redis) fn get_limit_prefix(prefix: &str, name: &[u8]) -> Vec<u8> {
    let mut out = get_versioned_prefix(prefix);
    if !encode_or_hash(name, NAME_ESCAPES, &mut out) {
        out.push(b'#');
    }
    out.push(b':');
    out
}

pub(in crate::redis) fn get_stored_key(key_prefix: &[u8], key: Key<'_>) -> Vec<u8> {
    let mut out = Vec::with_capacity(key_prefix.len() + 64);
    out.extend(key_prefix);
    // Writing to a vector cannot fail.
    let _ = match key {
        Key::Integer(number) => write!(out, "n:{number}"),
        Key::Address(address) => write!(out, "a:{}", address.to_canonical()),
        Key::Bytes(bytes) => {
            out.extend(b"t:");
            if !encode_or_hash(bytes, KEY_ESCAPES, &mut out) {
                out[key_prefix.len()] = b'h';
            }
            Ok(())
        }
    };
    out
}

/// Returns whether `name` is a result of [`get_stored_key`] for `key_prefix`, and not that of a node
/// list or a permit set.
#[cfg(feature = "rules")]
pub(in crate::redis) fn is_key_of_caller(key_prefix: &[u8], name: &[u8]) -> bool {
    match name.strip_prefix(key_prefix) {
        Some([b'n' | b'a' | b't' | b'h', b':', key @ ..]) => !key.contains(&b'{'),
        _ => false,
    }
}

/// Returns the name of the list of all nodes with `prefix`. A limit's list is named by the prefix
/// of its keys.
pub(in crate::redis) fn get_node_list_name(prefix: &str) -> Vec<u8> {
    get_versioned_prefix(prefix)
}

/// Returns the name of the list of the nodes with `prefix` that register for each of their limits.
pub(in crate::redis) fn get_per_limit_list_name(prefix: &str) -> Vec<u8> {
    [get_versioned_prefix(prefix), b"#signers:".into()].concat()
}

/// Returns a key for the node `list`. Each server has its own copy, under the first `number` whose
/// key is in its slots.
pub(in crate::redis) fn get_node_list_key(list: &[u8], number: usize) -> Vec<u8> {
    [list, format!("#nodes-{number}").as_bytes()].concat()
}

/// Returns a random, unused key. It has many random bytes, because some proxies' hashes
/// need much of a key to differ.
pub(in crate::redis) fn generate_probe_key(prefix: &str) -> Vec<u8> {
    [
        get_versioned_prefix(prefix),
        format!(
            "#nodes-probe-{:016x}{:016x}",
            generate_random(),
            generate_random()
        )
        .into_bytes(),
    ]
    .concat()
}

/// Returns the name of the permit set of `stored_key`. Its hash tag puts it in the same cluster
/// slot.
pub(super) fn get_permit_set_key(stored_key: &[u8]) -> Vec<u8> {
    [stored_key, b":#permits{", stored_key, b"}"].concat()
}

/// Returns the name of the call log with `log_id`. In a cluster, a connection has one for each
/// `cluster_slot`.
pub(in crate::redis) fn get_call_log_key(
    prefix: &str,
    log_id: u64,
    cluster_slot: Option<u16>,
) -> Vec<u8> {
    let tag = cluster_slot.map(|cluster_slot| format!(":{{{}}}", get_slot_tag(cluster_slot)));
    format!(
        "{prefix}:{FORMAT_VERSION}:#calls-{log_id:016x}{}",
        tag.unwrap_or_default()
    )
    .into_bytes()
}

/// Returns letters that hash to `cluster_slot`.
fn get_slot_tag(cluster_slot: u16) -> String {
    type Tag = [u8; 5];
    static TAGS: OnceBox<Vec<Tag>> = OnceBox::new();
    let find_tags = || {
        let (mut tags, mut missing_count) = (vec![Tag::default(); SLOT_COUNT], SLOT_COUNT);
        for number in 0..26_u32.pow(5) {
            let tag = [0, 1, 2, 3, 4].map(|digit| b'a' + (number / 26_u32.pow(digit) % 26) as u8);
            let old_tag = std::mem::replace(&mut tags[usize::from(get_slot(&tag))], tag);
            missing_count -= usize::from(old_tag == Tag::default());
            if missing_count == 0 {
                break;
            }
        }
        Box::new(tags)
    };
    TAGS.get_or_init(find_tags)[usize::from(cluster_slot)]
        .map(char::from)
        .iter()
        .collect()
}

/// Returns the cluster slot of `stored_key`, which must have no braces.
pub(in crate::redis) fn get_slot(stored_key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(stored_key) % SLOT_COUNT as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cluster_slot_has_a_tag() {
        for cluster_slot in 0..SLOT_COUNT as u16 {
            assert_eq!(
                get_slot(get_slot_tag(cluster_slot).as_bytes()),
                cluster_slot
            );
        }
    }
}
