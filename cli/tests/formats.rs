//! `limitry replay` on a small log of each format.

use std::io::Write;
use std::process::{Command, Stdio};

/// Replays `log` under `rule` with `options`. Returns the report, or the error.
fn run_replay(rule: &str, options: &[&str], log: &str) -> Result<String, String> {
    let mut child = Command::new(env!("CARGO_BIN_EXE_limitry"))
        .args(["replay", rule])
        .args(options)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // The command may exit before it has read its input.
    let _ = child.stdin.take().unwrap().write_all(log.as_bytes());
    let output = child.wait_with_output().unwrap();
    let to_text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(to_text(output.stdout))
    } else {
        Err(to_text(output.stderr))
    }
}

/// Returns `header`, and a copy of `line` for each of four requests from 192.0.2.1 and one from
/// 192.0.2.2. `@C` is replaced by the client, `@S` by the second after 2023-11-14 22:13, and `@U`
/// by the Unix time.
fn create_log(header: &str, line: &str) -> String {
    let format_line = |(second, client): (u64, u8)| {
        let line = line.replace("@C", &format!("192.0.2.{client}"));
        line.replace("@S", &(20 + second).to_string())
            .replace("@U", &(1_700_000_000 + second).to_string())
            + "\n"
    };
    header.to_owned()
        + &[(0, 1), (1, 1), (2, 2), (3, 1), (4, 1)]
            .map(format_line)
            .concat()
}

fn replay_log(options: &[&str], header: &str, line: &str) -> Result<String, String> {
    run_replay("token-bucket 2/h", options, &create_log(header, line))
}

#[track_caller]
fn assert_contains(text: &str, expected_parts: &[&str]) {
    for part in expected_parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

/// Asserts that every line of each log is read, with the correct client and time. Each element of
/// `logs` is the options, the header and the line template.
#[track_caller]
fn assert_read_by_client(logs: &[(&[&str], &str, &str)]) {
    let mut failures = Vec::new();
    for (options, header, line) in logs {
        let report = replay_log(options, header, line).unwrap_or_else(|error| error);
        if !report.starts_with(
            "5 requests: 3 allowed, 0 delayed, 2 refused\n       2 refused  192.0.2.1\n",
        ) || !report.contains("2023-11-14 22:13:24        1 of 1")
            || report.contains("could not")
        {
            failures.push(format!("{options:?} {line}\n{report}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Returns a line of the combined format, which has `head` before its time.
fn create_access_line(head: &str) -> String {
    format!(r#"{head} [14/Nov/2023:22:13:@S +0000] "GET /a?b HTTP/1.1" 200 5 "-" "curl/8""#)
}

const IIS_HEADER: &str = "#Software: Microsoft Internet Information Services 10.0\n#Version: 1.0\n#Date: 2023-11-14 22:13:20\n\
    #Fields: date time s-ip cs-method cs-uri-stem cs-uri-query s-port cs-username c-ip cs(User-Agent) cs(Referer) sc-status \
    sc-substatus sc-win32-status time-taken\n";
const IIS_LINE: &str =
    "2023-11-14 22:13:@S 10.0.0.5 GET /a - 443 - @C Mozilla/5.0+(X11;+Linux) - 200 0 0 15";
const HAPROXY_LINE: &str = r#"@C:4@S [14/Nov/2023:22:13:@S.125] web~ pool/app1 0/0/1/12/13 200 2 - - ---- 1/1/0/0/0 0/0 {example.com} "GET /a HTTP/1.1""#;
const CADDY_LINE: &str = r#"{"level":"info","ts":@U.25,"request":{"remote_ip":"10.0.0.5","client_ip":"@C","headers":{"X-Forwarded-For":["@C"]}}}"#;

#[test]
fn the_key_is_the_client() {
    assert_read_by_client(&[
        (&[], "", CADDY_LINE),
        (&["--key", "forwarded"], "", CADDY_LINE),
        (&[], "", &create_access_line("10.0.0.5 @C - -")),
        (&[], "", &create_access_line("10.0.0.5:443 @C - -")),
        (
            &[],
            "",
            &create_access_line("Nov 14 22:13:@S 10.0.0.@S nginx: @C - -"),
        ),
        (&[], "", &create_access_line("@C, 10.0.0.5 - -")),
        (&[], "", &create_access_line("@C - [@C] - -")),
        (
            &["--key", "forwarded"],
            "",
            &create_access_line(r#""198.51.100.@S, 10.0.0.4, @C" 10.0.0.5 - -"#),
        ),
        (
            &["--key", "first_address"],
            "",
            &create_access_line(r#""@C, 10.0.0.3, 10.0.0.4" 10.0.0.5 - -"#),
        ),
        (
            &["--key", "address"],
            "",
            &create_access_line(r#""10.0.0.2, 10.0.0.3, 10.0.0.4" @C - -"#),
        ),
        (
            &["--key", "agent"],
            "",
            r#"::1 - - [14/Nov/2023:22:13:@S +0000] "GET / HTTP/1.1" 200 5 - "@C" "-""#,
        ),
    ]);
}

#[test]
fn an_ambiguous_key_or_time_is_an_error_that_lists_the_choices() {
    let error = replay_log(
        &[],
        "",
        &create_access_line(r#""@C, 10.0.0.3, 10.0.0.4" 10.0.0.5 - -"#),
    )
    .unwrap_err();
    assert_contains(
        &error,
        &[
            r#"--key address for "10.0.0.5""#,
            r#"--key forwarded for "10.0.0.4""#,
            r#"--key first_address for "192.0.2.1""#,
        ],
    );
    let error = replay_log(&[], "", &create_access_line("@C 10.0.0.5 - -")).unwrap_err();
    assert_contains(&error, &["--key address", "--key first_address"]);
    let error = replay_log(&[], "", r#"{"ts":@U,"ip":"@C","remote_addr":"10.0.0.5"}"#).unwrap_err();
    assert_contains(&error, &["--key remote_addr or --key ip"]);
    let error = replay_log(
        &[],
        "begun,ended,ip\n",
        "2023-11-14 22:13:@S,2023-11-14 22:14:@S,@C",
    )
    .unwrap_err();
    assert_contains(&error, &["--time begun or --time ended"]);
}

#[test]
fn the_report_warns_when_clients_may_share_a_key() {
    let log = create_log("", &(create_access_line("10.0.0.5 - -") + r#" "@C""#)).repeat(2);
    assert_contains(
        &run_replay("gcra 1/s", &[], &log).unwrap(),
        &["--key forwarded", "the same key"],
    );
}

#[test]
fn a_request_costs_one_unless_a_field_is_named() {
    let json = r#"{"ts":@U,"ip":"@C","cost":250}"#;
    assert_read_by_client(&[(&[], "", json), (&[], "time,ip,cost\n", "@U,@C,250")]);
    assert_contains(&replay_log(&[], "", json).unwrap(), &["give --cost cost"]);
    assert_contains(
        &replay_log(&["--cost", "cost"], "", json).unwrap(),
        &["5 refused"],
    );
    assert_contains(
        &replay_log(&["--cost", "n"], "time,ip,n\n", "@U,@C,").unwrap(),
        &["3 allowed", "n is empty"],
    );
    assert_contains(
        &replay_log(&["--cost", "bytes"], "", HAPROXY_LINE).unwrap(),
        &["2 allowed"],
    );
}

#[test]
fn whole_seconds_are_spread_for_each_key() {
    let create_line = |second: u64, client: u8| {
        create_access_line(&format!("192.0.2.{client} - -")).replace("@S", &format!("{second:02}"))
            + "\n"
    };
    let evenly_spaced_log: String = (3..104).map(|tenth| create_line(tenth / 10, 1)).collect();
    let rule = "token-bucket 20/s burst 5";
    assert_contains(
        &run_replay(rule, &[], &evenly_spaced_log).unwrap(),
        &["101 allowed", "spread evenly over their second"],
    );
    assert_contains(
        &run_replay(rule, &["--exact-times"], &evenly_spaced_log).unwrap(),
        &["47 refused"],
    );

    let by_client: String = (0..100).map(|index| create_line(0, index / 10)).collect();
    assert_contains(
        &run_replay(rule, &[], &by_client).unwrap(),
        &["100 allowed"],
    );
    // The burst, and 19 tokens in the 0.99 s before the last request.
    assert_contains(
        &run_replay(rule, &[], &create_line(0, 1).repeat(100)).unwrap(),
        &["24 allowed"],
    );
    assert_contains(
        &run_replay(rule, &[], &"1700000000.5 a\n".repeat(10)).unwrap(),
        &["5 refused"],
    );
    let minutes = format!("time,ip\n{}", "2023-11-14 22:13,a\n".repeat(60));
    assert_contains(
        &run_replay("gcra 1/s", &[], &minutes).unwrap(),
        &["60 allowed", "their minute"],
    );
}

#[test]
fn a_second_larger_than_the_sort_buffer_is_spread() {
    let log = format!("1700000000 {}\n", "k".repeat(500)).repeat(20_000);
    assert_contains(
        &run_replay("gcra 20000/s burst 1", &[], &log).unwrap(),
        &["20000 allowed"],
    );
}

#[test]
fn the_most_precise_time_field_is_chosen() {
    let line =
        r#"{"time_iso8601":"2023-11-14T22:13:@S+00:00","msec":"@U.125","time":0.000007,"ip":"@C"}"#;
    assert_contains(&replay_log(&[], "", line).unwrap(), &["at msec"]);
    assert_read_by_client(&[(
        &[],
        "",
        r#"{"time":0.25,"received":"2023-11-14T22:13:@SZ","ip":"@C"}"#,
    )]);
}

#[test]
fn the_default_logs_of_common_servers_are_read() {
    let envoy = r#"[2023-11-14T22:13:@S.310Z] "GET /a HTTP/2" 200 - 0 5 12 11 "@C" "curl/8" "7d1e" "example.com" "10.0.0.9:80""#;
    let istio = r#"[2023-11-14T22:13:@S.310Z] "GET /a HTTP/1.1" 200 - via_upstream - "-" 0 5 12 11 "-" "curl/8" "7d1e" "shop" "10.0.0.9:80" inbound|80|| 127.0.0.6:4 10.0.0.9:80 @C:4@S - default"#;
    let alb = r#"h2 2023-11-14T22:15:00.186641Z app/shop/50dc @C:4@S 10.0.0.9:80 0.000 0.001 -1 200 200 34 366 "GET https://example.com:443/a HTTP/2.0" "curl/8" TLS_AES_128_GCM_SHA256 TLSv1.3 arn:group "Root=1-5" "example.com" "arn:certificate" 0 2023-11-14T22:13:@S.364000Z "forward" "-" "-""#;
    let elb = r#"2023-11-14T22:13:@S.945958Z shop @C:4@S 10.0.0.9:80 0.00007 0.001 0.00005 200 200 0 29 "GET http://example.com:80/a HTTP/1.1" "curl/8" - -"#;
    assert_read_by_client(&[
        (&[], IIS_HEADER, IIS_LINE),
        (
            &[],
            "#Version: 1.0\n#Fields: date time x-edge-location sc-bytes c-ip cs-method cs(Host) cs-uri-stem\n",
            "2023-11-14\t22:13:@S\tFRA56\t392\t@C\tGET\texample.com\t/a",
        ),
        (&[], "", HAPROXY_LINE),
        (
            &[],
            "",
            &format!("Nov 14 22:13:@S edge haproxy[812]: {HAPROXY_LINE}"),
        ),
        (
            &[],
            "",
            "@C:4@S [14/Nov/2023:22:13:@S.125] db pool/db1 0/0/5007 212 -- 0/0/0/0/3 0/0",
        ),
        (&[], "", envoy),
        (&[], "", istio),
        (&[], "", alb),
        (&[], "", elb),
    ]);
    let ipv6 = create_log("", &HAPROXY_LINE.replace("@C", "2001:db8::7"));
    assert_contains(
        &run_replay("gcra 2/h", &[], &ipv6).unwrap(),
        &["3 refused  2001:db8::\n"],
    );
}

#[test]
fn the_columns_of_a_w3c_log_may_change() {
    let log = create_log(IIS_HEADER, IIS_LINE)
        + &create_log("#Fields: c-ip date time\n", "@C 2023-11-14 22:14:@S");
    assert_contains(
        &run_replay("gcra 2/h", &[], &log).unwrap(),
        &["10 requests", "6 refused  192.0.2.1"],
    );
}

#[test]
fn a_prefix_and_any_user_are_read() {
    assert_read_by_client(&[
        (
            &[],
            "",
            &create_access_line("Nov 14 22:13:@S web nginx[812]: @C - -"),
        ),
        (
            &[],
            "",
            &create_access_line("web-1  | 2023-11-14T22:13:@S.000000000Z @C - -"),
        ),
        (&[], "", &create_access_line("[pod/web-5d/nginx] @C - -")),
        (&[], "", &format!("caddy-1  | {CADDY_LINE}")),
        (
            &[],
            "",
            &format!("Nov 14 22:13:@S web caddy[812]: {CADDY_LINE}"),
        ),
        (&[], "", &create_access_line("@C")),
        (&[], "", &create_access_line("@C -")),
        (&[], "", &create_access_line("@C - a [b] c[d")),
    ]);
}

#[test]
fn a_pattern_describes_any_other_line() {
    let nginx = r#"$remote_addr|$remote_user|[$time_local] "$request" rt=$request_time"#;
    assert_read_by_client(&[
        (
            &["--pattern", nginx],
            "",
            r#"@C|a b|[14/Nov/2023:22:13:@S +0000] "GET /\" HTTP/1.1" rt=0.1"#,
        ),
        (
            &["--pattern", "$time $key"],
            "",
            "2023-11-14 23:13:@S +0100 @C",
        ),
        (
            &["--pattern", "$date $time $_ from=$key $_"],
            "",
            "2023-11-14 22:13:@S INFO login from=@C took 3 ms",
        ),
        (&["--pattern", "$time,$key,$_"], "", "@U,@C,200,5"),
        (
            &[
                "--pattern",
                r"$who\t$$$at",
                "--key",
                "who",
                "--time",
                "at",
                "--time-format",
                "%d.%m.%Y %T",
            ],
            "",
            "@C\t$14.11.2023 22:13:@S",
        ),
    ]);
    let line = "14.11.2023 22:13:@S login @C";
    assert_contains(
        &replay_log(&[], "", line).unwrap_err(),
        &["--pattern", "14.11.2023"],
    );
    for (pattern, expected) in [
        ("$time login $key", "--time-format"),
        ("$time logout $key", "no line matches"),
        ("$time$key", "nothing separates"),
        ("${time:date}", "\"date\" is not"),
    ] {
        assert_contains(
            &replay_log(&["--pattern", pattern], "", line).unwrap_err(),
            &[expected],
        );
    }
}

#[test]
fn one_key_counts_every_request_together() {
    let (header, line) = ("TIMESTAMP,Tokens,Model\n", "2023-11-14 22:13:@S.5,1,small");
    assert_contains(
        &replay_log(&[], header, line).unwrap_err(),
        &["--one-key", "Tokens, Model"],
    );
    for report in [
        replay_log(&["--one-key", "--cost", "Tokens"], header, line),
        replay_log(&["--one-key"], IIS_HEADER, IIS_LINE),
        replay_log(&["--one-key"], "", "@U @C"),
        replay_log(&[], "timestamp\n", "@U"),
    ] {
        assert_contains(
            &report.unwrap(),
            &["5 requests: 2 allowed", "3 refused  (all)"],
        );
    }
}

#[test]
fn a_tab_separated_table_is_not_detected_as_a_trace() {
    assert_read_by_client(&[(&[], "time\tip\tstatus\n", "@U\t@C\t200")]);
    assert_contains(
        &replay_log(&[], "when\twho\tstatus\n", "@U\t@C\t200").unwrap_err(),
        &["--time"],
    );
}

#[test]
fn an_open_quotation_mark_does_not_fill_the_memory() {
    let log = format!("time,key\n1,a\n2,\"b\n{}", "3,c\n".repeat(400_000));
    assert_contains(
        &run_replay("gcra 1/s", &[], &log).unwrap_err(),
        &["after line 2", "never closed"],
    );
}

#[test]
fn a_pattern_reads_unquoted_nginx_lists() {
    let upstream = [
        "--pattern",
        "$msec $remote_addr $upstream_addr $upstream_status $status",
    ];
    assert_read_by_client(&[
        (&upstream, "", "@U.5 @C a:80 200 200"),
        (&upstream, "", "@U.5 @C a:80, b:80 502, 200 200"),
        (
            &upstream,
            "",
            "@U.5 @C a:80, b:80 : c:80 502, 404 : 200 200",
        ),
        (
            &["--pattern", "$msec $upstream_addr $remote_addr $_"],
            "",
            "@U.5 a:80, b:80 @C x y",
        ),
        (
            &["--pattern", "$msec,$upstream_addr,$remote_addr"],
            "",
            "@U.5,a:80, b:80,@C",
        ),
        (
            &["--pattern", "$http_x_forwarded_for $msec"],
            "",
            "198.51.100.1, @C @U.5",
        ),
    ]);
}

#[test]
fn the_report_counts_the_requests_that_lack_their_key() {
    let log = "time,remote_addr,user,x_forwarded_for\n1700000000,192.0.2.1,alice,-\n1700000001,192.0.2.1,-,-\n";
    for (key, expected) in [("user", "1 of 2"), ("forwarded", "2 of 2")] {
        let report = run_replay("token-bucket 2/h", &["--key", key], log).unwrap();
        assert_contains(
            &report,
            &[&format!("{expected} requests have no value for {key}")],
        );
    }
    let report = run_replay("token-bucket 2/h", &["--key", "address"], log).unwrap();
    assert!(!report.contains("no value"), "{report}");
}
