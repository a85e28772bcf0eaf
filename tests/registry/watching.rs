//! A watched file, as editors and Kubernetes change it.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use limitry::{Mode, Registry};

use crate::get_metric;
use crate::support::count_admitted;

struct Logger(Mutex<Vec<String>>);

static LOGGER: Logger = Logger(Mutex::new(Vec::new()));

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    #[allow(unsafe_code)]
    fn log(&self, record: &log::Record<'_>) {
        // SAFETY: the child exits immediately.
        unsafe {
            if record.args().to_string().contains("forking") && libc::fork() == 0 {
                libc::_exit(0);
            }
        }
        self.0
            .lock()
            .unwrap()
            .push(format!("{} {}", record.level(), record.args()));
    }

    fn flush(&self) {}
}

/// Starts capturing the log, and returns a function that counts the messages that contain all of
/// the given substrings.
pub(crate) fn capture_log() -> impl Fn(&[&str]) -> usize {
    let _ = log::set_logger(&LOGGER);
    log::set_max_level(log::LevelFilter::Info);
    |substrings| {
        LOGGER
            .0
            .lock()
            .unwrap()
            .iter()
            .filter(|line| substrings.iter().all(|word| line.contains(word)))
            .count()
    }
}

/// Waits for up to 2 s until `condition` is true, and otherwise panics.
#[track_caller]
pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(2));
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn create_rules_text(mode: &str) -> String {
    format!("[limit.a]\nrules = 'gcra 2/day'\nmode = '{mode}'\n")
}

#[test]
fn a_change_applies_through_writes_renames_and_swapped_links() {
    let directory = tempfile::tempdir().unwrap();
    let get_path = |name: &str| directory.path().join(name);
    let publish = |version: &str, mode: &str| {
        fs::create_dir(get_path(version)).unwrap();
        fs::write(
            get_path(version).join("rules.toml"),
            create_rules_text(mode),
        )
        .unwrap();
        symlink(version, get_path("..data_tmp"))
            .and_then(|()| fs::rename(get_path("..data_tmp"), get_path("..data")))
            .unwrap();
    };
    publish("..1", "enforce");
    symlink("..data/rules.toml", get_path("rules.toml")).unwrap();
    // The handle alone keeps the file watched.
    let limit = Registry::watch(get_path("rules.toml")).unwrap().limit("a");
    assert_eq!(count_admitted(9, || limit.check("key")), 2);

    publish("..2", "block");
    fs::remove_dir_all(get_path("..1")).unwrap();
    wait_until(|| limit.mode() == Mode::Block);
    fs::write(get_path(".swap"), create_rules_text("off"))
        .and_then(|()| fs::rename(get_path(".swap"), get_path("rules.toml")))
        .unwrap();
    wait_until(|| limit.mode() == Mode::Off);
    fs::write(get_path("rules.toml"), create_rules_text("enforce")).unwrap();
    wait_until(|| limit.mode() == Mode::Enforce);
    assert_eq!(count_admitted(9, || limit.check("key")), 0);
}

#[test]
fn a_bad_empty_or_missing_file_keeps_the_rules_and_is_reported_once() {
    let count_messages = capture_log();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("spoiled.toml");
    assert!(
        Registry::watch(&path)
            .unwrap_err()
            .to_string()
            .contains("spoiled.toml")
    );
    fs::write(&path, create_rules_text("block")).unwrap();
    let registry = Registry::watch(&path).unwrap();
    for (text, substrings) in [
        (Some("\nmode = 'off'"), "line 2"),
        (Some(""), "empty"),
        (None, "cannot be read"),
    ] {
        match text {
            Some(text) => fs::write(&path, text).unwrap(),
            None => fs::remove_file(&path).unwrap(),
        }
        wait_until(|| count_messages(&["ERROR", "spoiled.toml", substrings]) == 1);
        assert_eq!(registry.limit("a").mode(), Mode::Block);
    }
    fs::write(&path, create_rules_text("off")).unwrap();
    wait_until(|| get_metric(&registry, "last_reload_successful") == 1.0);
    assert_eq!(
        (
            registry.limit("a").mode(),
            count_messages(&["spoiled.toml"])
        ),
        (Mode::Off, 3)
    );
}

#[test]
fn a_missing_limit_and_a_breakers_changes_are_logged() {
    let count_messages = capture_log();
    let registry = Registry::new("[guard.\"new\\nline\"]").unwrap();
    let _ = (registry.limit("mistyped"), registry.limit("mistyped"));
    registry
        .reload("guard.\"new\\nline\".force_open = true")
        .unwrap();
    assert_eq!(
        (
            count_messages(&["ERROR", "mistyped"]),
            count_messages(&["WARN", r#""new\nline""#, "forced_open"])
        ),
        (1, 1)
    );
}

#[test]
fn removing_a_limit_in_use_is_logged_once_and_applies_when_its_handle_is_dropped() {
    let count_messages = capture_log();
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, "limit.held.rules = []").unwrap();
    let registry = Registry::watch(&path).unwrap();
    let held = registry.limit("held");
    fs::write(&path, "limit.hled.rules = []").unwrap();
    std::thread::sleep(Duration::from_secs(6));
    assert_eq!(count_messages(&["ERROR", "\"held\" is in use"]), 1);
    drop(held);
    std::thread::sleep(Duration::from_secs(3));
    wait_until(|| registry.require_limit("hled").is_ok());
}

/// A fork waits for a reload, so a logger that forks would wait for itself if it were called within
/// one.
#[test]
fn a_reload_logs_only_after_releasing_the_fork_lock() {
    let count_messages = capture_log();
    let registry = Registry::new("[guard.forking]").unwrap();
    registry.reload("guard.forking.force_open = true").unwrap();
    assert_eq!(count_messages(&["forking"]), 1);
}
