//! Splits a server's byte stream into replies, using little stack.
//!
//! The `redis` crate's parser cannot wait for the rest of a reply, and recurses for each array, up
//! to 100 deep. So a loop finds the end of a reply first, and the parser gets only complete,
//! shallow replies.

use redis::{Parser, Value};

use super::Fault;
use crate::StoreErrorKind;

/// The deepest expected reply, to `CLUSTER SLOTS`, has four nested arrays.
const MAX_DEPTH: usize = 6;
/// A batch of queue entries for the largest keys is half of this size.
const MAX_BYTES: usize = 32 << 20;
const MIN_FREE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct ReplyBuffer {
    parser: Parser,
    bytes: Vec<u8>,
    /// `start..end` is the range of `bytes` that has been received and not parsed.
    start: usize,
    end: usize,
}

fn create_protocol_fault() -> Fault {
    Fault::misconfiguration(
        StoreErrorKind::Server,
        "the server does not speak Redis's protocol",
    )
}

impl ReplyBuffer {
    /// Returns free space for the next read from the socket.
    pub(super) fn reserve_space(&mut self) -> &mut [u8] {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.bytes.len() < self.end + MIN_FREE_BYTES {
            self.bytes.resize(2 * self.end + MIN_FREE_BYTES, 0);
        }
        &mut self.bytes[self.end..]
    }

    pub(super) fn mark_filled(&mut self, len: usize) {
        self.end += len;
        debug_assert!(self.end <= self.bytes.len());
    }

    /// Returns the next reply, if it is complete. A server's error reply is an `Ok` value.
    pub(super) fn take_reply(&mut self) -> Result<Option<Value>, Fault> {
        let bytes = &self.bytes[self.start..self.end];
        let Some(len) = find_reply_length(bytes)? else {
            return if bytes.len() > MAX_BYTES {
                Err(create_protocol_fault())
            } else {
                Ok(None)
            };
        };
        self.start += len;
        self.parser
            .parse_value(&bytes[..len])
            .map(Some)
            .map_err(|_| create_protocol_fault())
    }
}

/// Returns the length of the first reply in `bytes`, or `None` if that is incomplete.
fn find_reply_length(bytes: &[u8]) -> Result<Option<usize>, Fault> {
    // How many values are still to come in the reply, and in each array that is open.
    let mut remaining_counts = [1; MAX_DEPTH + 1];
    let mut depth = 0;
    let mut offset = 0;
    loop {
        let Some((&kind, rest)) = bytes.get(offset..).and_then(<[u8]>::split_first) else {
            return Ok(None);
        };
        // The connection never requests RESP3, which has more types.
        if !b"+-:$*".contains(&kind) {
            return Err(create_protocol_fault());
        }
        let Some(end) = rest.iter().position(|&byte| byte == b'\n') else {
            return Ok(None);
        };
        (offset, remaining_counts[depth]) = (offset + end + 2, remaining_counts[depth] - 1);
        if b"$*".contains(&kind) {
            let digits = str::from_utf8(&rest[..end])
                .ok()
                .and_then(|line| line.strip_suffix('\r'));
            let count = digits
                .and_then(|digits| digits.parse::<i32>().ok())
                .ok_or_else(create_protocol_fault)?;
            // A negative count is nil.
            match (kind, usize::try_from(count)) {
                (b'$', Ok(len)) => offset += len + 2,
                (_, Ok(items @ 1..)) => {
                    depth += 1;
                    *remaining_counts
                        .get_mut(depth)
                        .ok_or_else(create_protocol_fault)? = items;
                }
                _ => {}
            }
        }
        match remaining_counts[..=depth]
            .iter()
            .rposition(|&items| items > 0)
        {
            Some(open_depth) => depth = open_depth,
            None => return Ok((offset <= bytes.len()).then_some(offset)),
        }
    }
}
