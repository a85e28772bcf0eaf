//! A host file of format 1 that has every kind of record, and functions that corrupt it.

use std::path::Path;
use std::time::Duration;

use limitry::{Limit, ManualClock, Operation, Rule, RuleError};

/// A listing of the file: its length in bytes, and then one line for each nonzero cell.
pub const FORMAT_1: &str = include_str!("host-format-1");
/// The time at which the file was created.
pub const START: Duration = Duration::from_secs(1_800_000_000);
/// The time from `START` to the file's last write.
pub const USAGE_DURATION: Duration = Duration::from_secs(600);

/// Each limit's default rules, and the rules of its `pro` plan.
const RULES: [(&str, &str); 5] = [
    ("token-bucket 10/h", "token-bucket 100/h"),
    ("leaky-bucket 1/h queue 10", "leaky-bucket 2/h queue 20"),
    ("fixed-window 10/month; lockout 1h", "fixed-window 100/day"),
    ("sliding-window 10/h", "sliding-window 100/h"),
    ("in-flight 2 hold 1h", "in-flight 3 hold 1h"),
];

/// Opens one limit for each entry of `RULES`, in the host file at `path`.
pub fn open_limits(path: &Path, clock: &ManualClock) -> Result<Vec<Limit>, RuleError> {
    let open = |(index, (default_rules, plan)): (usize, (&str, &str))| {
        let builder = Limit::builder(&index.to_string(), &Rule::parse_list(default_rules)?);
        builder
            .plan("pro", &Rule::parse_list(plan)?)
            .clock(clock)
            .host(path)
            .max_keys(100)
            .build()
    };
    RULES.into_iter().enumerate().map(open).collect()
}

/// Formats the file contents `bytes` as a listing like `FORMAT_1`.
pub fn format_listing(bytes: &[u8]) -> String {
    let mut listing = format!("{}\n", bytes.len());
    for (index, &cell) in bytes.as_chunks().0.iter().enumerate() {
        let cell = u128::from_le_bytes(cell);
        if cell != 0 {
            listing += &format!("{index} {:016x} {:016x}\n", cell as u64, cell >> 64);
        }
    }
    listing
}

/// Returns the file contents that `listing` describes.
pub fn parse_listing(listing: &str) -> Vec<u8> {
    let mut lines = listing.lines();
    let mut bytes = vec![0; lines.next().map_or(0, |length| length.parse().unwrap())];
    for line in lines {
        let (index, words) = line.split_once(' ').unwrap();
        let words = words
            .split(' ')
            .flat_map(|word| u64::from_str_radix(word, 16).unwrap().to_le_bytes());
        let offset = index.parse::<usize>().unwrap() * 16;
        for (byte, new_byte) in bytes.iter_mut().skip(offset).zip(words) {
            *byte = new_byte;
        }
    }
    bytes
}

/// Writes a corrupted file to `path`: each 12 bytes of `edits` change one word. Asserts that the
/// file is then either rejected and left unchanged, or serves every call without a panic.
pub fn assert_survives_edits(path: &Path, edits: &[u8]) {
    assert_file_survives_edits(parse_listing(FORMAT_1), path, edits);
}

/// [`assert_survives_edits`] for another `file` with the limits of [`FORMAT_1`].
pub fn assert_file_survives_edits(mut file: Vec<u8>, path: &Path, edits: &[u8]) {
    let words = file.as_chunks_mut::<8>().0;
    let nonzero_indexes: Vec<_> = (0..words.len())
        .filter(|&index| words[index] != [0; 8])
        .collect();
    for &[low, high, mode, shift, ref word @ ..] in edits.as_chunks::<12>().0 {
        let selector = usize::from(u16::from_le_bytes([low, high]));
        let word = u64::from_le_bytes(*word);
        let index = if mode & 8 == 0 {
            nonzero_indexes[selector % nonzero_indexes.len()]
        } else {
            selector % words.len()
        };
        let old = u64::from_le_bytes(words[index]);
        let new = match mode % 8 {
            0 => word,
            1 => word >> (shift % 64),
            2 => 0,
            3 => old.wrapping_sub(word >> (shift % 64)),
            4 => u64::from_le_bytes(words[nonzero_indexes[word as usize % nonzero_indexes.len()]]),
            _ => old ^ 1 << (shift % 64),
        };
        words[index] = new.to_le_bytes();
    }
    std::fs::write(path, &file).unwrap();
    let clock = ManualClock::new();
    clock.set(START + USAGE_DURATION);
    let Ok(limits) = open_limits(path, &clock) else {
        assert!(std::fs::read(path).unwrap() == file);
        return;
    };
    let max_wait = Duration::from_secs(99_999);
    for (plan_index, pause_seconds) in [(edits.len() / 12, 0), (0, 400), (1, 9000)] {
        let plan = ["", "pro"][plan_index % 2];
        clock.advance(Duration::from_secs(pause_seconds));
        for (limit, key) in limits
            .iter()
            .flat_map(|limit| KEYS.map(|key| (limit.plan(plan), key)))
        {
            let reservations = [1, 2].map(|cost| limit.reserve(key, cost, max_wait));
            let _ = limit.check(key);
            let _ = limit.charge(key, 3);
            let _ = limit.take_up_to(key, 2);
            let _ = limit.refund(key, 1);
            for reservation in reservations {
                limit.cancel(reservation);
            }
            let _ = limit.start(key, Operation::Enter(1)).headers();
            if pause_seconds == 400 {
                let _ = limit.reset(key);
            }
        }
    }
}

/// The keys that the tests call with. The frozen file stores their hashes, so they cannot change.
pub const KEYS: [&str; 5] = ["plain", "capped", "reset", "in line", "new"];
