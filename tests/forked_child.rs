//! A forked child's first call loads the watched rules, while the child's other threads log or
//! fork.

#![cfg(all(target_os = "linux", feature = "rules"))]
#![cfg(not(limitry_sanitized))] // ThreadSanitizer does not support starting threads after a fork.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{fs, thread};

use limitry::{Limit, Registry};

const RULES: &str = "[limit.a]\nrules = 'gcra 1M/s'\n";
const TIMEOUT_SECONDS: u32 = 15;

/// Checks a limit for each of the program's messages, while it holds the lock of its output.
struct ThrottledLogger {
    limit: Limit,
    output: Mutex<()>,
}

impl log::Log for ThrottledLogger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        thread_local!(static IS_LOGGING: Cell<bool> = const { Cell::new(false) });
        if !IS_LOGGING.replace(true) {
            let _output = self.output.lock().unwrap();
            let _ = self.limit.check(record.target());
            IS_LOGGING.set(false);
        }
    }

    fn flush(&self) {}
}

/// Returns the wait status of a child that runs `work`. The status is 0 on success, and `SIGALRM`
/// after a deadlock.
fn run_in_child(work: impl FnOnce()) -> i32 {
    let mut status = -1;
    // SAFETY: the child never returns, and `status` is valid for the write.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(TIMEOUT_SECONDS);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    status
}

/// Runs `work` in a forked child, while another of its threads loads rules that block a key.
fn run_during_first_call(work: impl FnOnce(&Limit)) -> i32 {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rules.toml");
    fs::write(&path, RULES).unwrap();
    let limit = Registry::watch(&path).unwrap().limit("a");
    // A fork while the watcher starts could leave the child one of the standard library's locks.
    thread::sleep(Duration::from_millis(200));
    run_in_child(|| {
        // The first call waits 400 ms for a file that has just changed.
        fs::write(&path, format!("{RULES}blocked = ['mallory']\n")).unwrap();
        let barrier = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                assert!(!limit.check("mallory").is_allowed());
            });
            barrier.wait();
            thread::sleep(Duration::from_millis(100));
            work(&limit);
        });
    })
}

/// Both cases are in one test, so that no other test runs in this process during a fork.
#[test]
fn other_threads_can_log_and_fork_during_the_first_call() {
    let log_status = run_during_first_call(|limit| {
        let logger = ThrottledLogger {
            limit: limit.clone(),
            output: Mutex::new(()),
        };
        log::set_logger(Box::leak(Box::new(logger))).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        log::info!("the worker has started");
    });
    let fork_status = run_during_first_call(|limit| {
        assert_eq!(
            run_in_child(|| assert!(!limit.check("mallory").is_allowed())),
            0
        );
    });
    assert_eq!([log_status, fork_status], [0, 0]);
}
