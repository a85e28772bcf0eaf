//! A host file that is deleted or replaced while it is in use. Each opened limit simulates one
//! process.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, Instant};

use limitry::Registry;

use crate::host::{Host, get_remaining};
use crate::support::{ALGORITHMS, count_admitted};
use crate::watching::capture_log;

const POLL_TIME: Duration = Duration::from_secs(1);

#[test]
fn a_deleted_file_is_restored_with_its_usage() {
    for algorithm in ALGORITHMS {
        let count_messages = capture_log();
        let host = Host::new();
        let rule = format!("{algorithm} 10/day");
        let [first, second] = [(); 2].map(|()| host.open(&rule));
        assert!(first.check_n("alice", 4).is_allowed());
        host.clock.advance(Duration::from_hours(3));
        let reservation = first.reserve("alice", 2, Duration::from_hours(24));
        let remaining = get_remaining(&first, "alice");

        fs::remove_file(&host.path).unwrap();
        host.clock.advance(POLL_TIME);
        assert_eq!(
            [
                get_remaining(&first, "alice"),
                get_remaining(&second, "alice")
            ],
            [remaining; 2]
        );
        assert_eq!(
            count_messages(&["WARN", host.path.to_str().unwrap(), "restored"]),
            1
        );
        assert_eq!(
            fs::metadata(&host.path).unwrap().permissions().mode() & 0o777,
            0o600
        );
        assert_eq!(
            fs::read_dir(host.path.parent().unwrap()).unwrap().count(),
            1
        );

        let third = host.open(&rule);
        assert_eq!(get_remaining(&third, "alice"), remaining, "{algorithm}");
        first.cancel(reservation);
        assert_eq!(get_remaining(&third, "alice"), remaining + 2, "{algorithm}");
        let admitted = [first, second, third].map(|limit| count_admitted(4, || limit.check("bob")));
        assert_eq!(admitted, [4, 4, 2], "{algorithm}");
    }
}

#[test]
fn a_process_moves_to_the_file_that_a_new_one_has_created() {
    let count_messages = capture_log();
    let host = Host::new();
    let old = host.open("fixed-window 10/day");
    assert_eq!(count_admitted(20, || old.check("alice")), 10);
    fs::remove_file(&host.path).unwrap();
    let new = host.open("fixed-window 10/day");
    host.clock.advance(POLL_TIME);
    assert_eq!(
        [&old, &new].map(|limit| count_admitted(7, || limit.check("bob"))),
        [7, 3]
    );
    assert_eq!(
        count_messages(&["WARN", host.path.to_str().unwrap(), "replaced"]),
        1
    );
}

#[test]
fn permits_are_released_across_a_change_of_file() {
    for is_restored in [true, false] {
        let host = Host::new();
        let old = host.open("in-flight 1 hold 1h");
        let early_permit = old.enter("alice", 1).unwrap();
        fs::remove_file(&host.path).unwrap();
        if !is_restored {
            drop(host.open("in-flight 1 hold 1h"));
        }
        host.clock.advance(POLL_TIME);
        let late_permit = old.enter("bob", 1).unwrap();
        let new = host.open("in-flight 1 hold 1h");
        let can_enter = || ["alice", "bob"].map(|key| new.enter(key, 1).is_ok());
        assert_eq!(can_enter(), [!is_restored, false]);
        drop(early_permit);
        assert_eq!(can_enter(), [true, false]);
        drop(late_permit);
        assert_eq!(can_enter(), [true, true]);
    }
}

#[test]
fn a_file_that_cannot_be_restored_is_reported_once_and_tried_again() {
    let count_messages = capture_log();
    let host = Host::new();
    let limit = host.open("fixed-window 10/day");
    let directory = host.path.parent().unwrap();
    fs::remove_dir_all(directory).unwrap();
    for _ in 0..3 {
        host.clock.advance(2 * POLL_TIME);
        assert!(limit.check("alice").is_allowed());
    }
    assert_eq!(
        count_messages(&["ERROR", host.path.to_str().unwrap(), "No such file"]),
        1
    );
    fs::create_dir(directory).unwrap();
    host.clock.advance(2 * POLL_TIME);
    assert!(limit.check("alice").is_allowed());
    assert_eq!(get_remaining(&host.open("fixed-window 10/day"), "alice"), 6);
}

#[test]
fn a_registry_on_the_fast_path_detects_a_replacement_and_keeps_its_lists() {
    let host = Host::new();
    let text = host.create_rules(
        "[limit.a]\nrules = 'gcra 1M/s'\nblocked = ['mallory']\noverrides.bob = 'gcra 10/day'",
    );
    let old = Registry::new(&text).unwrap().limit("a");
    fs::remove_file(&host.path).unwrap();
    let new = Registry::new(&text).unwrap().limit("a");
    let start = Instant::now();
    while start.elapsed() < 2 * POLL_TIME {
        assert!(old.check("alice").is_allowed());
        std::thread::sleep(Duration::from_micros(200));
    }
    assert_eq!(
        [&old, &new].map(|limit| count_admitted(7, || limit.check("bob"))),
        [7, 3]
    );
    assert!(!old.check("mallory").is_allowed());
}

#[test]
fn a_permit_is_renewed_in_the_restored_file_until_it_is_released() {
    let host = Host::new();
    let [holder, other] = [(); 2].map(|()| host.open("in-flight 1 hold 300ms"));
    let [held_permit, released_permit] = ["alice", "bob"].map(|key| holder.enter(key, 1).unwrap());
    fs::remove_file(&host.path).unwrap();
    host.clock.advance(Duration::from_millis(100));
    // `other` restores the file with both permits. `holder` releases one before it moves to that
    // file.
    assert!(other.enter("bob", 1).is_err());
    drop(released_permit);
    assert!(holder.enter("alice", 1).is_err());

    // The renewal thread runs every 100 ms of real time.
    std::thread::sleep(Duration::from_secs(1));
    host.clock.advance(Duration::from_millis(250));
    assert_eq!(
        ["alice", "bob"].map(|key| other.enter(key, 1).is_ok()),
        [false, true]
    );
    drop(held_permit);
    assert!(other.enter("alice", 1).is_ok());
}

#[test]
fn the_deleted_target_of_a_symbolic_link_is_restored() {
    let host = Host::new();
    let target_path = host.path.with_file_name("target");
    symlink("intermediate", &host.path).unwrap();
    symlink(&target_path, host.path.with_file_name("intermediate")).unwrap();
    let limit = host.open("fixed-window 10/day");
    assert!(limit.check_n("alice", 4).is_allowed());
    fs::remove_file(&target_path).unwrap();
    host.clock.advance(POLL_TIME);
    assert_eq!(get_remaining(&limit, "alice"), 6);
    assert!(host.path.is_symlink() && target_path.is_file());
}
