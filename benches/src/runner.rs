//! Drives the three programs that implement the public operations: `rust/operations.rs`,
//! `c/operations.c` and `go/operations`.
//!
//! Each takes `OPERATION TARGET RULE RULES_TEXT KEY_KIND REQUESTS_FILE`, checks each request's key
//! once on `TARGET`, and then follows the protocol of
//! [`Contender::from_program`](crate::contender::Contender::from_program). The `ADMITTED` field of
//! a response is the number of calls that had the expected result.

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use tempfile::{NamedTempFile, TempDir};

use crate::load::RULE;
use crate::program::{Program, get_build_path};

/// The number of requests for a small key set. Their order is too long for a branch predictor to
/// learn.
const MIN_REQUEST_COUNT: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    Rust,
    C,
    Go,
}

impl Language {
    pub const ALL: [Self; 3] = [Self::Rust, Self::C, Self::Go];

    pub fn get_name(self) -> &'static str {
        match self {
            Self::Rust => "Rust",
            Self::C => "C",
            Self::Go => "Go",
        }
    }

    /// Returns the path of the program that `make bench` builds for this language.
    pub fn get_program_path(self) -> OsString {
        get_build_path(&format!(
            "bench-{}-operations",
            self.get_name().to_lowercase()
        ))
        .into()
    }
}

/// The type on which an operation is called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Limiter,
    Keyed,
    /// The limit `api` of a registry.
    Named,
}

impl Target {
    /// Returns the `TARGET` argument.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Limiter => "Limiter",
            Self::Keyed => "KeyedLimiter",
            Self::Named => "Limit",
        }
    }
}

/// An operation, and the configuration under which it runs.
#[derive(Clone)]
pub struct Scenario {
    pub operation: &'static str,
    pub target: Target,
    rule: String,
    /// The part of the rules file that follows the `rules` field of `[limit.api]`.
    extra_toml: String,
    uses_host_file: bool,
}

impl Scenario {
    pub fn new(operation: &'static str, target: Target) -> Self {
        let rule = RULE.to_owned();
        Self {
            operation,
            target,
            rule,
            extra_toml: String::new(),
            uses_host_file: false,
        }
    }

    pub fn with_rule(self, rule: impl Into<String>) -> Self {
        Self {
            rule: rule.into(),
            ..self
        }
    }

    pub fn with_toml(self, extra_toml: impl Into<String>) -> Self {
        Self {
            extra_toml: extra_toml.into(),
            ..self
        }
    }

    pub fn with_host_file(self) -> Self {
        Self {
            uses_host_file: true,
            ..self
        }
    }
}

/// How a program interprets each line of `REQUESTS_FILE`.
#[derive(Clone, Copy)]
pub enum KeyKind {
    Text,
    Ipv6Address,
}

/// A file of requests, in random order, that has each key about equally often.
pub struct RequestFile {
    file: NamedTempFile,
    key_kind: KeyKind,
    key_count: usize,
    pub request_count: usize,
}

impl RequestFile {
    /// `format_key` returns the line for each key number below `key_count`.
    pub fn create(key_kind: KeyKind, key_count: usize, format_key: fn(usize) -> String) -> Self {
        let request_count = key_count.max(MIN_REQUEST_COUNT);
        let mut key_numbers: Vec<_> = (0..request_count).map(|index| index % key_count).collect();
        fastrand::Rng::with_seed(7).shuffle(&mut key_numbers);
        let lines: String = key_numbers
            .into_iter()
            .map(|number| format_key(number) + "\n")
            .collect();
        let file = NamedTempFile::new().expect("cannot create a temporary file");
        std::fs::write(&file, lines).expect("cannot write the requests file");
        Self {
            file,
            key_kind,
            key_count,
            request_count,
        }
    }
}

/// A running program, which is ready to repeat one scenario's operation.
pub struct Runner {
    program: Program,
    operation: &'static str,
    next_call: usize,
    _host_directory: Option<TempDir>,
}

impl Runner {
    /// Appends the arguments for `scenario` and `requests` to `command`, which names a program, and
    /// starts it.
    pub fn start(mut command: Command, scenario: &Scenario, requests: &RequestFile) -> Self {
        let Scenario {
            operation,
            target,
            rule,
            extra_toml,
            uses_host_file,
        } = scenario;
        let mut rules_text = format!("[limit.api]\nrules = '{rule}'\n{extra_toml}\n");
        let host_directory = uses_host_file
            .then(|| TempDir::new_in("/dev/shm").expect("cannot create a directory in /dev/shm"));
        if let Some(directory) = &host_directory {
            let path = directory.path().join("limits");
            let max_keys = (2 * requests.key_count).max(1_000_000);
            rules_text += &format!(
                "[host]\npath = '{}'\nmax_keys = {max_keys}\n",
                path.display()
            );
        }
        let key_kind = match requests.key_kind {
            KeyKind::Text => "text",
            KeyKind::Ipv6Address => "ipv6",
        };
        command.args([operation, target.get_name(), rule, &rules_text, key_kind]);
        command.arg(requests.file.path());
        let program = Program::spawn(command);
        Self {
            program,
            operation,
            next_call: 0,
            _host_directory: host_directory,
        }
    }

    /// Makes the next `call_count` calls, and returns their total time. Panics if one has an
    /// unexpected result.
    pub fn run_calls(&mut self, call_count: usize) -> Duration {
        let response = self
            .program
            .send_command(&format!("1 {} {call_count} 0", self.next_call));
        self.next_call += call_count;
        assert_eq!(
            response[1], call_count as u64,
            "some calls of {} had an unexpected result",
            self.operation
        );
        Duration::from_nanos(response[0])
    }
}
