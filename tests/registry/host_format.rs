//! A host file's permissions, size and format, and the effects of corruption.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use fastrand::Rng;
use limitry::{Limit, Registry, Verdict};

use crate::host::{Host, get_remaining};
use crate::host_file::{self, FORMAT_1, KEYS, USAGE_DURATION};
use crate::support::{count_admitted, secs, sum_over_threads};

/// The calls of [`FORMAT_1`], as they are written now that plans share counters.
const FORMAT_1_WITH_COUNTERS: &str = include_str!("../support/host-format-1-counters");

#[test]
fn a_file_is_private_and_takes_48_bytes_a_key() {
    let host = Host::new();
    let limit = Limit::builder("a", &["token-bucket 1/day".parse().unwrap()])
        .host(&host.path)
        .build()
        .unwrap();
    let metadata = fs::metadata(&host.path).unwrap();
    assert!(metadata.permissions().mode() & 0o777 == 0o600 && metadata.len() <= 48_000_000);
    let keys: Vec<u64> = (0..1_000_000).collect();
    assert!(
        keys.iter()
            .filter(|&key| limit.check(key).is_allowed())
            .count()
            >= 999_990
    );
    assert!(
        keys.iter()
            .filter(|&key| limit.check(key).verdict() == Verdict::Deny)
            .count()
            >= 999_900
    );
}

#[test]
fn an_empty_bucket_is_stored_with_a_size_of_0() {
    let host = Host::new();
    let build_limit = |rule: &str| {
        Limit::builder("a", &[rule.parse().unwrap()])
            .host(&host.path)
            .build()
            .unwrap()
    };
    let empty = build_limit("token-bucket 10/day burst empty");
    let _ = empty.charge("key", 4);
    let stored_text = b"token-bucket 10/day burst 0";
    let bytes = fs::read(&host.path).unwrap();
    let contains = |part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
    // The text is stored in words that need not be adjacent.
    assert!(stored_text.chunks(8).all(contains) && !contains(b"empty"));
    assert_eq!(
        build_limit("token-bucket 10/day").peek("key").remaining(),
        6
    );
}

#[test]
fn an_unusable_file_is_not_modified() {
    let host = Host::new();
    let valid_bytes = host_file::parse_listing(FORMAT_1);
    let replace_byte = |offset: usize, byte: u8| {
        [&valid_bytes[..offset], &[byte], &valid_bytes[offset + 1..]].concat()
    };
    for (bytes, expected_text) in [
        (b"short".to_vec(), "too short"),
        (b"notes\n".repeat(100), "not one of limitry's"),
        (vec![0; 4096], "not one of limitry's"),
        (valid_bytes[..valid_bytes.len() - 1].to_vec(), "cut short"),
        (valid_bytes[..208].to_vec(), "cut short"),
        (
            replace_byte(8, 3),
            "has format 3, and this limitry reads up to 2",
        ),
        (replace_byte(8, 2), "damaged"),
        (replace_byte(12, 0), "a test's clock"),
        (replace_byte(16, !valid_bytes[16]), "damaged"),
        (replace_byte(40, 99), "damaged"),
        (replace_byte(79, 0x20), "damaged"),
        (
            [&valid_bytes[..32], &[0; 16], &valid_bytes[48..]].concat(),
            "damaged",
        ),
    ] {
        fs::write(&host.path, &bytes).unwrap();
        let error = host_file::open_limits(&host.path, &host.clock)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(expected_text) && error.contains("limits"),
            "{error}"
        );
        assert!(fs::read(&host.path).unwrap() == bytes, "{expected_text}");
    }
    for (path, expected_text) in [
        ("/dev/null", "not a regular file"),
        ("/dev/shm/none/a", "No such file"),
    ] {
        let error = Registry::new(format!("host.path = '{path}'"))
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected_text), "{error}");
    }
}

#[test]
fn a_full_disk_is_an_error_at_opening() {
    let host = Host::new();
    // 47 GB is more than any machine that runs these tests keeps in memory for files.
    let error = host
        .create_builder("a", "gcra 1/s")
        .max_keys(1_000_000_000)
        .build()
        .unwrap_err();
    assert!(error.to_string().contains("No space left"), "{error}");
    assert!(
        host.create_builder("a", "gcra 1/s")
            .build()
            .unwrap()
            .check("key")
            .is_allowed()
    );
}

#[test]
fn a_partially_created_file_is_completed_by_later_processes() {
    let complete_file = host_file::parse_listing(FORMAT_1);
    for (cells, length) in [
        (0, 0),
        (0, 208),
        (1, 208),
        (2, 208),
        (2, 5000),
        (2, complete_file.len()),
        (3, complete_file.len()),
    ] {
        let host = Host::new();
        fs::write(
            &host.path,
            [&complete_file[..cells * 16], &vec![0; length - cells * 16]].concat(),
        )
        .unwrap();
        assert_eq!(
            sum_over_threads(4, |_| count_admitted(9, || host
                .open("gcra 10/h")
                .check("key"))),
            10,
            "{cells}"
        );
    }
}

#[test]
fn format_1_is_written_unchanged() {
    let host = Host::new();
    let stored = host_file::parse_listing(FORMAT_1);
    let mut header = stored.clone();
    header[3 * 16..].fill(0);
    fs::write(&host.path, header).unwrap();
    let limits = host_file::open_limits(&host.path, &host.clock).unwrap();
    let mut permits = Vec::new();
    let [plain, capped, reset, queued, _] = KEYS;
    let long = "a key of more than a block, ".repeat(40);
    for limit in &limits {
        let _ = limit.check_n(plain, 3);
        let _ = limit.check(7_u64);
        let _ = limit.check(crate::parse_ip("10.0.0.1"));
        let _ = limit.check(&long);
        let _ = limit.plan("pro").check_n(capped, 15);
        let _ = limit.check(capped);
        let _ = limit.check_n(reset, 5);
        let _ = limit.reset(reset);
        let _ = limit.check(reset);
        let [_, _, cancelled, _] = [10, 1, 1, 1].map(|cost| limit.reserve(queued, cost, secs(1e8)));
        limit.cancel(cancelled);
    }
    host.clock.advance(USAGE_DURATION);
    let _ = limits[3].check(plain);
    permits.extend([plain, capped, capped].map(|key| limits[4].enter(key, 1)));
    // The statistics, and the header's count of their processes, are additions that the first release
    // ignores.
    let mut bytes = fs::read(&host.path).unwrap();
    bytes.truncate(stored.len());
    bytes[14 * 16..15 * 16].fill(0);
    let written = host_file::format_listing(&bytes);
    assert!(written == FORMAT_1_WITH_COUNTERS, "{written}");
}

#[test]
fn a_file_of_the_first_release_is_read_completely() {
    let host = Host::new();
    host.clock.advance(USAGE_DURATION);
    fs::write(&host.path, host_file::parse_listing(FORMAT_1)).unwrap();
    let limits = host_file::open_limits(&host.path, &host.clock).unwrap();
    let [plain, capped, ..] = KEYS;
    // The third limit's plans have different periods, and its keys were last used under the default
    // plan.
    let balances =
        |(limit, plan): (&Limit, &str)| KEYS.map(|key| get_remaining(limit.plan(plan), key));
    let expected = [
        [98, 91, 100, 0, 100],
        [17, 5, 19, 0, 20],
        [7, 0, 9, 0, 10],
        [96, 85, 99, 90, 100],
    ];
    assert_eq!(
        limits
            .iter()
            .zip(["pro", "pro", "", "pro"])
            .map(balances)
            .collect::<Vec<_>>(),
        expected
    );
    assert_eq!(
        [plain, capped].map(|key| limits[4].peek(key).is_allowed()),
        [true, false]
    );
}

#[test]
fn no_corruption_makes_a_call_panic_or_hang() {
    let host = Host::new();
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let edits: Vec<_> = (0..12 * rng.usize(1..40)).map(|_| rng.u8(..)).collect();
        host_file::assert_survives_edits(&host.path, &edits);
    }
}
