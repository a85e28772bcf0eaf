//! The subcommands that work on a host file.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use limitry::{Limit, Registry};

/// Returns the standard output, or after a failure, the standard error.
fn run_command(subcommand: &str, rules_path: &Path, arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_limitry"))
        .arg(subcommand)
        .arg(rules_path)
        .args(arguments)
        .output()
        .unwrap();
    let to_text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(to_text(output.stdout))
    } else {
        Err(to_text(output.stderr))
    }
}

#[test]
fn check_rejects_rules_that_exceed_the_host_file_capacity() {
    let directory = tempfile::tempdir().unwrap();
    let rules_path = directory.path().join("rules.toml");
    let host_path = directory.path().join("limits");
    let overrides: String = (1..=700)
        .map(|key| format!("overrides.{key} = 'gcra {key}/h'\n"))
        .collect();
    let check = |max_keys: usize| {
        let host = format!("host = {{ path = {host_path:?}, max_keys = {max_keys} }}");
        std::fs::write(
            &rules_path,
            format!("{host}\n[limit.api]\nrules = 'gcra 1/h'\n{overrides}"),
        )
        .unwrap();
        run_command("check", &rules_path, &[])
    };
    assert!(check(1000).unwrap_err().contains("max_keys is 1000"));
    assert!(check(200_000).is_ok() && !host_path.exists());
}

#[test]
fn reset_reports_whether_the_key_had_usage() {
    let directory = tempfile::tempdir().unwrap();
    let rules_path = directory.path().join("rules.toml");
    let redis = format!(
        "redis = {{ url = '${{REDIS_URL}}', prefix = 'cli-{}', deadline = '10s' }}",
        fastrand::u64(..)
    );
    let host = format!(
        "host = {{ path = {:?}, max_keys = 100 }}",
        directory.path().join("limits")
    );
    for section in [host, redis] {
        let rules = format!(
            "{section}\n[limit.api]\nrules = 'gcra 10/day'\nplans.pro = 'sliding-window 99/day'"
        );
        std::fs::write(&rules_path, &rules).unwrap();
        let api = Registry::new(rules).unwrap().limit("api");
        assert!(api.check("alice").is_allowed() && api.plan("pro").check("bob").is_allowed());
        for (key, expected) in [
            ("*", "* had no usage under api; KEY names one key"),
            ("alice", "alice has been reset"),
            ("alice", "alice had no usage under api\n"),
            ("bob", "bob has been reset"),
        ] {
            let output = run_command("reset", &rules_path, &["api", key]).unwrap();
            assert!(output.starts_with(expected), "{output}");
        }
    }
}

/// Writes a rules file with a host file for `max_keys` in `directory`, and returns its path.
fn write_rules(directory: &Path, max_keys: usize) -> PathBuf {
    let rules_path = directory.join("rules.toml");
    let host_path = directory.join("limits");
    let rules = format!(
        "host = {{ path = {host_path:?}, max_keys = {max_keys} }}
        limit.api.rules = 'gcra 10/day'"
    );
    std::fs::write(&rules_path, rules).unwrap();
    rules_path
}

fn open_limit(rules_path: &Path) -> Limit {
    let rules = std::fs::read(rules_path).unwrap();
    Registry::new(rules).unwrap().limit("api")
}

/// Runs `resize` until the file is not in use. A child that another test is starting has a copy of
/// every descriptor until it executes its program.
fn wait_until_resized(rules_path: &Path) -> String {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        match run_command("resize", rules_path, &[]) {
            Err(error) if error.contains("in use") && Instant::now() < deadline => {}
            result => return result.unwrap(),
        }
    }
}

#[test]
fn status_and_resize_report_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let rules_path = write_rules(directory.path(), 1000);
    for subcommand in ["status", "resize"] {
        let error = run_command(subcommand, &rules_path, &[]).unwrap_err();
        assert!(error.contains("the service creates the file"), "{error}");
    }
    let limit = open_limit(&rules_path);
    assert!((0..500_u64).all(|key| limit.check(key).is_allowed()));
    write_rules(directory.path(), 4000);
    let status = run_command("status", &rules_path, &[]).unwrap();
    for expected in ["max_keys is 1000", " 50.0%  keys\n", "run `limitry resize`"] {
        assert!(status.contains(expected), "{status}");
    }
    let error = run_command("resize", &rules_path, &[]).unwrap_err();
    assert!(error.contains("is in use"), "{error}");

    drop(limit);
    let output = wait_until_resized(&rules_path);
    assert!(
        output.contains("from 1000 to 4000, and 500 keys"),
        "{output}"
    );
    assert!(wait_until_resized(&rules_path).contains("already 4000"));
    let status = run_command("status", &rules_path, &[]).unwrap();
    assert!(status.contains("  0.0%  keys\n") && status.contains("Another 500 keys"));
}

#[test]
fn a_killed_resize_loses_nothing() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let rules_path = write_rules(directory.path(), 60_000);
    let limit = open_limit(&rules_path);
    assert!((0..30_000_u64).all(|key| limit.check_n(key, 3).is_allowed()));
    drop(limit);
    let temporary_path = directory.path().join("limits.resizing");
    let mut interrupted_count = 0;
    for round in 1..=8 {
        let _ = std::fs::remove_file(&temporary_path);
        write_rules(directory.path(), 60_000 + 1000 * round);
        let mut child = Command::new(env!("CARGO_BIN_EXE_limitry"))
            .arg("resize")
            .arg(&rules_path)
            .spawn()
            .unwrap();
        while !temporary_path.exists() && child.try_wait().unwrap().is_none() {}
        std::thread::sleep(Duration::from_millis(round as u64 - 1).saturating_mul(4));
        child.kill().unwrap();
        child.wait().unwrap();
        interrupted_count += u32::from(temporary_path.exists());
        let limit = open_limit(&rules_path);
        assert!((0..30_000_u64).all(|key| limit.peek_n(key, 0).remaining() == 7));
    }
    assert!(interrupted_count > 0);
}

#[test]
fn reset_all_has_reached_a_running_process_when_it_returns() {
    let directory = tempfile::tempdir().unwrap();
    let rules_path = write_rules(directory.path(), 1000);
    let limit = open_limit(&rules_path);
    assert!(limit.check_n("alice", 10).is_allowed() && !limit.check("alice").is_allowed());
    for arguments in [&["api"][..], &["api", "alice", "--all"]] {
        let error = run_command("reset", &rules_path, arguments).unwrap_err();
        assert!(error.contains("Usage:"), "{error}");
    }
    let output = run_command("reset", &rules_path, &["api", "--all"]).unwrap();
    assert_eq!(output, "every key has been reset under api\n");
    assert!(limit.check_n("alice", 10).is_allowed());
}
