//! A writer that stalls or exits in the middle of the rules file removes no limit.

use std::fs;
use std::thread::sleep;

use limitry::{Limit, ManualClock, Mode, Registry};

use crate::get_metric;
use crate::support::{count_admitted, secs};
use crate::watching::wait_until;

const RULES: &str = "[limit.search]
rules = 'gcra 9/day'
[limit.login]
rules = 'gcra 2/day'
blocked = [
  'mallory',
]
[limit.login.overrides]
eve = 'gcra 1/day'
[http]
ipv6_prefix = 48
";

/// Long enough for a watcher to read the same text twice.
const STALL_SECONDS: f64 = 1.5;

/// Returns the limit `login`, after consuming all tokens of the keys `alice` and `eve`.
fn exhaust_login_limit(registry: &Registry) -> Limit {
    let login = registry.limit("login");
    assert_eq!(
        ["alice", "eve"].map(|key| count_admitted(9, || login.check(key))),
        [2, 1]
    );
    login
}

fn denies_every_key(login: &Limit) -> bool {
    ["alice", "eve", "mallory"]
        .iter()
        .all(|key| !login.check(*key).is_allowed())
}

fn truncate_at<'a>(text: &'a str, marker: &str) -> &'a str {
    text.split_once(marker).unwrap().0
}

#[test]
fn a_reload_that_removes_a_limit_in_use_fails() {
    let registry = Registry::new(RULES).unwrap();
    let login = exhaust_login_limit(&registry);
    let error = registry
        .reload(truncate_at(RULES, "[limit.login]"))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("\"login\"") && error.contains("mode = \"off\""),
        "{error}"
    );
    assert!(denies_every_key(&login) && get_metric(&registry, "last_reload_successful") == 0.0);
    drop(login);
    registry
        .reload(truncate_at(RULES, "[limit.login]"))
        .unwrap();
}

#[test]
fn a_removed_limit_keeps_its_usage_for_ten_minutes() {
    let clock = ManualClock::new();
    let registry = Registry::with_clock(RULES, &clock).unwrap();
    drop(exhaust_login_limit(&registry));
    for (absence, is_kept) in [(599.0, true), (601.0, false)] {
        registry.reload("[limit]").unwrap();
        clock.advance(secs(absence));
        registry.reload("[limit]").unwrap();
        registry.reload(RULES).unwrap();
        assert_eq!(denies_every_key(&registry.limit("login")), is_kept);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_is_not_loaded_while_its_writer_has_it_open() {
    use std::io::Write;

    // The first part is valid by itself, so only the open file shows that it is incomplete.
    let start = "[limit.login]\nrules = 'gcra 1/day'\n";
    let end = "blocked = 'mallory'\n";
    let directory = tempfile::tempdir().unwrap();
    let writers = [false, true].map(|is_new_file| {
        let path = directory.path().join(format!("{is_new_file}.toml"));
        fs::write(&path, RULES).unwrap();
        let registry = Registry::watch(&path).unwrap();
        let login = exhaust_login_limit(&registry);
        if is_new_file {
            fs::remove_file(&path).unwrap();
        }
        let mut file = fs::File::create(&path).unwrap();
        file.write_all(start.as_bytes()).unwrap();
        (registry, login, file)
    });
    sleep(secs(STALL_SECONDS));
    for (registry, login, mut file) in writers {
        assert!(denies_every_key(&login));
        file.write_all(end.as_bytes()).unwrap();
        drop(file);
        wait_until(|| get_metric(&registry, r#"reloads_total{outcome="success"}"#) == 1.0);
        assert!(denies_every_key(&login));
    }
}

#[test]
fn the_reload_of_a_truncated_file_is_delayed() {
    let directory = tempfile::tempdir().unwrap();
    let edited = RULES.replace("9/day", "8/day");
    let mut watched = Vec::new();
    for text in [RULES, &edited] {
        for marker in [
            "[limit.login]",
            "blocked",
            "  'mallory'",
            "[limit.login.o",
            "eve",
            "[http]",
        ] {
            let path = directory.path().join(watched.len().to_string());
            fs::write(&path, RULES).unwrap();
            let registry = Registry::watch(&path).unwrap();
            let login = exhaust_login_limit(&registry);
            fs::write(&path, truncate_at(text, marker)).unwrap();
            watched.push((marker, registry, login));
        }
    }
    sleep(secs(STALL_SECONDS));
    for (marker, registry, login) in watched {
        let reloads = get_metric(&registry, r#"reloads_total{outcome="success"}"#);
        assert!(denies_every_key(&login) && reloads == 0.0, "{marker}");
    }
}

#[test]
fn a_deleted_last_line_is_applied_after_the_timeout() {
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, "limit.a.rules = []\nlimit.a.mode = 'block'\n").unwrap();
    let limit = Registry::watch(&path).unwrap().limit("a");
    fs::write(&path, "limit.a.rules = []\n").unwrap();
    sleep(secs(9.0));
    assert_eq!(limit.mode(), Mode::Block);
    sleep(secs(2.0));
    wait_until(|| limit.mode() == Mode::Enforce);
}
