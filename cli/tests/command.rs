//! End-to-end tests of the `limitry` command. `REDIS_URL` must name a running server.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use limitry::{Limit, Registry};
use tempfile::TempDir;

/// A temporary directory in which the command runs.
struct TestDirectory(TempDir);

impl TestDirectory {
    fn with_files(files: &[(&str, &[u8])]) -> Self {
        let directory = TempDir::new().unwrap();
        for (name, bytes) in files {
            std::fs::write(directory.path().join(name), bytes).unwrap();
        }
        Self(directory)
    }

    /// Runs the command with `arguments`, and `input` on stdin. Returns its stdout, or after a
    /// failure, its stderr.
    fn run(&self, arguments: &[&str], input: &[u8]) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_limitry"));
        command
            .args(arguments)
            .current_dir(&self.0)
            .env("SECRET", "s3/cr@t")
            .env_remove("UNSET");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() {
            Ok(decode_utf8(output.stdout))
        } else {
            Err(decode_utf8(output.stderr))
        }
    }
}

fn run_replay(options: &[&str], log: impl AsRef<[u8]>) -> Result<String, String> {
    TestDirectory::with_files(&[]).run(
        &[&["replay", "token-bucket 1/10s burst 2"], options].concat(),
        log.as_ref(),
    )
}

#[track_caller]
fn assert_contains(text: &str, expected_parts: &[&str]) {
    for part in expected_parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// Each request's seconds after 2023-11-14 22:13:20, and its key. If they were replayed unsorted,
/// only the first two from 10.0.0.1 would be allowed.
const REQUESTS: [(u64, &str); 7] = [
    (30, "10.0.0.1"),
    (0, "10.0.0.1"),
    (1, "10.0.0.1"),
    (2, "10.0.0.1"),
    (2, "10.0.0.2"),
    (11, "10.0.0.1"),
    (12, "10.0.0.1"),
];
const TOTALS: &str = "7 requests: 5 allowed, 0 delayed, 2 refused\n       2 refused  10.0.0.1\n";

/// Returns `header`, and a copy of `line` for each of `REQUESTS`. `KEY` is replaced by the key,
/// `UNIX` by the Unix time, and `SS` by the second of the minute.
fn create_log(header: &str, line: &str) -> String {
    let format_line = |(second, key): (u64, &str)| {
        let times = [("UNIX", 1_700_000_000 + second), ("SS", 20 + second)];
        times
            .iter()
            .fold(line.replace("KEY", key), |line, (name, time)| {
                line.replace(name, &time.to_string())
            })
            + "\n"
    };
    header.to_owned() + &REQUESTS.map(format_line).concat()
}

#[test]
fn every_format_gives_the_same_totals() {
    let no_options: &[&str] = &[];
    for (options, header, line) in [
        (no_options, "# a comment\n\n", "UNIX.5\tKEY 1"),
        (
            no_options,
            "",
            r#"KEY - - [14/Nov/2023:22:13:SS +0000] "GET / HTTP/1.1" 200 5"#,
        ),
        (
            no_options,
            "",
            r#"example.com:443 KEY - a b [15/Nov/2023:06:13:SS +0800] "GET /[a] HTTP/2" 200 - "-" "x \"y\"""#,
        ),
        (
            &["--key", "agent"],
            "",
            r#"::1 - - [14/Nov/2023:22:13:SS +0000] "GET /\" HTTP/1.1" 200 5 "-" "KEY""#,
        ),
        (
            &["--key", "path"],
            "",
            r#"::1 - - [14/Nov/2023:22:13:SS +0000] "GET KEY?SS HTTP/1.1" 200 5"#,
        ),
        (
            no_options,
            "",
            r#"{"time_iso8601":"2023-11-14T23:13:SS+01:00","remote_addr":"KEY","status":200}"#,
        ),
        (
            no_options,
            "",
            r#"{"ts":UNIX.25,"request":{"remote_ip":"KEY"}}"#,
        ),
        (
            &["--time", "at", "--key", "who.id"],
            "",
            r#"{"at":"UNIX000","who":{"id":"KEY"},"user":"x"}"#,
        ),
        (
            no_options,
            "Timestamp,Client IP,Note\n",
            "2023-11-14 22:13:SS,KEY,\"two\nlines, \"\"quoted\"\"\"",
        ),
        (
            no_options,
            "Date,Time,Client\n",
            "2023-11-14,22:13:SS,KEY:4SS",
        ),
        (
            no_options,
            "timestamp,ip\n",
            "2023-11-14 23:13:SS +0100,KEY",
        ),
        (no_options, "", "UNIX000 KEY"),
        (
            no_options,
            "",
            r#"{"time":0.SS,"\u00e9":1,"ts":UNIX,"i\u0070":"KEY"}"#,
        ),
        (
            &["--key", "user"],
            "",
            r#"KEY - - [14/Nov/2023:22:13:SS +0000] "GET / HTTP/1.1" 200 5"#,
        ),
        (
            &["--key", "forwarded"],
            "",
            r#"::1 - - [14/Nov/2023:22:13:SS +0000] "GET / HTTP/1.1" 200 5 "-" "-" "1.1.1.SS, KEY""#,
        ),
        (no_options, "sep=;\ntime;cost;key\n;;\n", "UNIX,5;1; KEY "),
        (
            &["--time-format", "%d/%m/%Y %H:%M:%S"],
            "date\tip\n",
            "14/11/2023 22:13:SS\tKEY",
        ),
    ] {
        let text = create_log(header, line);
        let utf16: Vec<_> = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let crlf_text = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n"));
        for bytes in [text.as_bytes(), &utf16, crlf_text.as_bytes()] {
            let output = run_replay(options, bytes).unwrap();
            assert!(
                output.starts_with(TOTALS) && !output.contains("could not"),
                "{line}\n{output}"
            );
            assert_contains(&output, &["2023-11-14 22:13:22        1 of 2 "]);
        }
    }
}

#[test]
fn multiple_logs_are_merged_and_may_be_gzipped() {
    let text = create_log("", "UNIX KEY");
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let gzip = |text: &str| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder
            .write_all(text.as_bytes())
            .and_then(|()| encoder.finish())
            .unwrap()
    };
    let joined = [gzip(lines[1]), gzip(&lines[2..5].concat())].concat();
    let directory = TestDirectory::with_files(&[
        ("a.log", lines[0].as_bytes()),
        ("b", &joined),
        ("cut.gz", &joined[..20]),
    ]);
    let run = |logs: &[&str]| {
        directory.run(
            &[&["replay", "gcra 1/10s burst 2"], logs].concat(),
            &gzip(&lines[5..].concat()),
        )
    };
    assert_contains(
        &run(&["a.log", "-", "b"]).unwrap(),
        &[TOTALS, "b: 4 read, as a trace", "standard input: 2 read"],
    );
    assert_contains(&run(&["a.log", "cut.gz"]).unwrap_err(), &["cut.gz: "]);
    assert_contains(
        &run(&["a.log", "none.log"]).unwrap_err(),
        &["none.log: No such file"],
    );
}

#[test]
fn lines_that_cannot_be_read_are_shown_by_number() {
    let long_line = "x".repeat(2 << 20);
    let output = run_replay(
        &[],
        format!("a title\n1 a\nsoon a\n2 a 1.5\n{long_line}\n3 a\n4"),
    )
    .unwrap();
    assert_contains(
        &output,
        &[
            "2 requests",
            "5 lines could not be read: 1, 3-5, 7",
            "input:3: the time \"soon\"",
            "input:5: the line is longer",
        ],
    );
    let output = run_replay(&[], "time,key\n1,a\n2,a,b\n01/02/2024,a\n3,\n4,\"a\n5,a\n").unwrap();
    assert_contains(
        &output,
        &[
            "1 requests",
            "5 lines could not be read: 3-7",
            "input:4: the time \"01/02/2024\"",
            "--time-format",
            "never closed",
        ],
    );
    assert_contains(
        &run_replay(&[], "when,who\n1,a\n").unwrap_err(),
        &["line 1", "--time", "when, who"],
    );
    assert_contains(
        &run_replay(&["--key", "id"], r#"{"time":1,"key":"a"}"#).unwrap_err(),
        &["no field \"id\""],
    );
    assert_contains(
        &run_replay(&[], "1 a\r2 a\r").unwrap_err(),
        &["carriage return"],
    );
    assert_contains(&run_replay(&[], "").unwrap(), &["0 requests"]);
    assert_contains(
        &run_replay(&[], "date,key\n2024-01-02,a\n").unwrap_err(),
        &["time of day"],
    );
    assert_contains(
        &run_replay(&[], format!("1 a\n{}", "?\n".repeat(10))).unwrap_err(),
        &["over 90% of the lines"],
    );
    let output = run_replay(&[], "time,key\n0.2,\"a\n0.3,b\"\n").unwrap();
    assert_contains(
        &output,
        &[
            "by key, at time",
            "in 1970",
            "input:2: a quoted field has several lines",
        ],
    );
}

#[test]
fn an_ipv6_client_is_counted_by_its_prefix() {
    assert_contains(
        &run_replay(&[], "1 2001:db8::1\n1 2001:db8::2\n1 2001:db8::3\n").unwrap(),
        &["1 refused  2001:db8::\n"],
    );
}

#[test]
fn unprintable_bytes_in_keys_are_escaped() {
    let output = run_replay(&[], b"1 \x1b[2J\xe2\x80\xae\xff\xc3\xa9 9\n").unwrap();
    assert_contains(&output, &["refused  \\u{1b}[2J\\u{202e}\\xff\u{e9}\n"]);
}

#[test]
fn a_log_larger_than_the_sort_buffer_is_sorted() {
    let mut times = Vec::from_iter((0..40_000_u64).flat_map(|index| [index * 20; 4]));
    let padding = "x".repeat(900);
    fastrand::Rng::with_seed(1).shuffle(&mut times);
    let log: String = times
        .iter()
        .map(|time| format!("{time} {padding}\n"))
        .collect();
    assert_contains(
        &run_replay(&[], log).unwrap(),
        &["160000 requests: 80000 allowed, 0 delayed, 80000 refused"],
    );
}

#[test]
fn replay_applies_lists_and_plans_without_opening_a_backend() {
    let rules = "redis.url = 'redis://127.0.0.1:1'\nhost.path = 'limits'\n[limit.api]\nrules = 'gcra 1/h'\nmode = 'shadow'\n\
                 exempt = ['10.0.0.2/32']\nplans.pro = ['gcra 1/10s burst 2', 'in-flight 1']";
    let directory = TestDirectory::with_files(&[("rules.toml", rules.as_bytes())]);
    let run = |extra_arguments: &[&str]| {
        directory.run(
            &[
                &["replay", "--rules", "rules.toml", "--limit"],
                extra_arguments,
            ]
            .concat(),
            create_log("", "UNIX KEY").as_bytes(),
        )
    };
    assert_contains(
        &run(&["api"]).unwrap(),
        &["7 requests: 2 allowed, 0 delayed, 5 refused"],
    );
    assert_contains(
        &run(&["api", "--plan", "pro", "-"]).unwrap(),
        &[TOTALS, "in flight"],
    );
    assert_contains(
        &run(&["api", "--plan", "max"]).unwrap_err(),
        &["no plan \"max\""],
    );
    assert_contains(&run(&["apu"]).unwrap_err(), &["the nearest is \"api\""]);
    assert_eq!(
        directory.run(&["check", "rules.toml"], b""),
        Ok("rules.toml: ok\n".into())
    );
    assert!(!directory.0.path().join("limits").exists());
}

#[test]
fn check_reports_the_line_number_and_hides_environment_values() {
    for (rules, expected_error) in [
        ("\nlimit.a.rules = '5/s'", "rules.toml: line 2"),
        ("redis.url = '${UNSET}'", "\"UNSET\", which is not set"),
        ("redis.url = '${SECRET}'", "does not begin with redis://"),
        (
            "redis.url = 'redis://:${SECRET@localhost'",
            "is not a variable",
        ),
        ("redis.url = 'redis://:${SECRET}@localhost'", ""),
    ] {
        let result = TestDirectory::with_files(&[("rules.toml", rules.as_bytes())])
            .run(&["check", "rules.toml"], b"");
        let error = result.err().unwrap_or_default();
        assert!(
            error.contains(expected_error)
                && error.is_empty() == expected_error.is_empty()
                && !error.contains("s3"),
            "{error}"
        );
    }
}

#[test]
fn show_and_reset_work_on_one_key_in_redis_and_in_a_host_file() {
    let directory = TestDirectory::with_files(&[]);
    let redis = format!(
        "redis = {{ url = '${{REDIS_URL}}', prefix = 'cli-{}', deadline = '10s' }}",
        fastrand::u64(..)
    );
    let host = format!(
        "host = {{ path = {:?}, max_keys = 100 }}",
        directory.0.path().join("limits")
    );
    for (section, backend) in [(redis, "Redis"), (host, "the host file")] {
        let rules = format!(
            "{section}\n[limit.api]\nrules = ['token-bucket 10/10h', 'token-bucket 0/s burst 99', 'in-flight 3']\n\
             lockout = '15min'\nplans.pro = ['token-bucket 100/10h']"
        );
        std::fs::write(directory.0.path().join("rules.toml"), &rules).unwrap();
        let run = |subcommand: &str, extra_arguments: &[&str]| {
            directory.run(
                &[&[subcommand, "rules.toml", "api"], extra_arguments].concat(),
                b"",
            )
        };
        if backend != "Redis" {
            assert_contains(&run("show", &["alice"]).unwrap_err(), &["No such file"]);
        }
        let registry = Registry::new(rules).unwrap();
        let api: Limit = registry.limit("api");
        let _permit = api.enter("alice", 4).unwrap();
        assert!(!api.check_n("alice", 7).is_allowed() && api.check(42_u64).is_allowed());
        let output = run("show", &["alice"]).unwrap();
        assert_contains(
            &output,
            &[
                &format!("alice (text) under api, in {backend}\n"),
                "10/10h: 6 left, full in ",
                "95 left, never refills",
            ],
        );
        assert_contains(
            &output,
            &["in-flight 3 hold 30s: 2 left\n", "locked out for 1"],
        );
        assert!(
            output.contains("full in 4h\n") || output.contains("full in 3h 59m"),
            "{output}"
        );
        assert_contains(
            &run("show", &["alice", "--plan", "pro"]).unwrap(),
            &["100/10h: 96 left"],
        );
        assert_contains(
            &run("show", &["42"]).unwrap(),
            &["42 (number)", ": 9 left", "42 (text)", ": 10 left\n"],
        );
        assert_contains(
            &run("reset", &["alice"]).unwrap(),
            &["alice has been reset", "10/10h: 10 left"],
        );
        assert!(api.check("10.0.0.1").is_allowed() && api.check("42").is_allowed());
        assert_contains(
            &run("reset", &["10.0.0.0/8"]).unwrap_err(),
            &["several clients"],
        );
        for key in ["10.0.0.1", "text:42"] {
            run("reset", &[key]).unwrap();
            assert_eq!(
                api.peek_n(key.trim_start_matches("text:"), 0).remaining(),
                10
            );
        }
        assert!(!run("show", &["alice"]).unwrap().contains("locked"));
        assert_eq!(
            [
                api.peek_n("alice", 0).remaining(),
                api.peek_n(42_u64, 0).remaining()
            ],
            [10, 9]
        );
        std::thread::sleep(Duration::from_millis(300));
        assert!(
            registry
                .store_health()
                .is_none_or(|health| health.nodes == 1)
        );
    }
}

#[test]
fn show_and_reset_report_an_unreachable_backend() {
    let unreachable_rules =
        "redis.url = 'unix:///nowhere/redis.sock'\nlimit.api.rules = 'gcra 1/s'";
    let directory = TestDirectory::with_files(&[
        ("own.toml", b"limit.api.rules = 'gcra 1/s'"),
        ("down.toml", unreachable_rules.as_bytes()),
    ]);
    for subcommand in ["show", "reset"] {
        assert_contains(
            &directory
                .run(&[subcommand, "own.toml", "api", "alice"], b"")
                .unwrap_err(),
            &["admin handler"],
        );
        assert_contains(
            &directory
                .run(&[subcommand, "down.toml", "api", "alice"], b"")
                .unwrap_err(),
            &["Redis did not reply"],
        );
    }
}
