//! Parsing and formatting of rules, and their errors.

use std::time::Duration;

use limitry::{Limiter, Rule, RuleErrorKind};

#[test]
fn every_spelling_parses_to_the_canonical_rule() {
    let groups: [(&str, &[&str]); 19] = [
        (
            "token-bucket 1/2s",
            &["token-bucket 0.5/s", "gcra .5 rps", "gcra 0.50/s burst 1"],
        ),
        ("token-bucket 5/2s burst 2", &["token-bucket 2.5/s"]),
        (
            "fixed-window 10000/day",
            &[
                "fixed-window 10k/day",
                "fixed-window 10K requests a day",
                "fixed-window 0.01M/d zone UTC",
            ],
        ),
        (
            "token-bucket 100/s",
            &[
                "gcra 100r/s",
                "gcra 100 req/s",
                "gcra 100 rps",
                "gcra 100QPS",
                "gcra 100 calls every second",
            ],
        ),
        (
            "sliding-window 100/min",
            &[
                "sliding-window 100 requests per minute",
                "sliding-window 100r/m",
                "sliding-window 100 rpm",
            ],
        ),
        (
            "token-bucket 1048576/s burst 1500000",
            &["gcra 1MiB/s burst 1.5MB", "gcra 1024 KiB/s, burst=1500k"],
        ),
        (
            "fixed-window 5/month zone Europe/Paris",
            &[
                "Fixed Window 5 per Month zone europe/paris",
                "fixed-window 5/1mo, zone=Europe/Paris",
            ],
        ),
        (
            "fixed-window 5/year offset +05:45",
            &["fixed-window 5/12 months offset +5:45"],
        ),
        (
            "in-flight 5 hold 30s",
            &["in-flight 5", "In Flight 5, hold=0.5min", "inflight 5"],
        ),
        ("lockout 1h", &["lock-out 60min", "Lockout 1 hour"]),
        (
            "token-bucket 5/min",
            &[
                "token-bucket 5/1m",
                "token-bucket 5 / 1 min",
                "token-bucket 5/minute",
                "  TOKEN-Bucket\t5/60S \r\n",
                "token_bucket 5 per minute",
                "Token Bucket 5/1m0s",
                "TokenBucket 5/m burst 5",
                "gcra\u{a0}5/60000ms",
            ],
        ),
        (
            "token-bucket 1000/2h burst 2000",
            &[
                "token-bucket 1_000/2 hours burst 2_000",
                "token-bucket 1000/2hr, burst=2000",
                "token-bucket 1000/120min Burst: 2000",
            ],
        ),
        (
            "token-bucket 1/1500ms",
            &[
                "token-bucket 1/1.5s",
                "token-bucket 1/1s 500ms",
                "token-bucket 1/.025min",
            ],
        ),
        (
            "token-bucket 1/100us",
            &["token-bucket 1/100µs", "token-bucket 1/0.1ms"],
        ),
        (
            "leaky-bucket 50/s queue 100",
            &["Leaky-Bucket 50/second QUEUE 100"],
        ),
        (
            "fixed-window 1000/day offset +08:00",
            &[
                "fixed-window 1000/24h offset +8",
                "fixed-window 1000/d offset +0800",
                "fixed-window 1000/1 day offset UTC+8:00",
            ],
        ),
        (
            "fixed-window 1/7day offset -00:30",
            &["fixed-window 1/week offset -0:30"],
        ),
        (
            "sliding-window 2/5s",
            &["sliding-window 2/5 seconds slices 10"],
        ),
        (
            "sliding-window 2/5s slices 6",
            &["sliding window 2/5s slices 06"],
        ),
    ];
    for (canonical, spellings) in groups {
        for spelling in spellings.iter().chain([&canonical]) {
            assert_eq!(
                spelling
                    .parse::<Rule>()
                    .map(|rule| rule.to_string())
                    .as_deref(),
                Ok(canonical),
                "{spelling}"
            );
        }
    }
}

#[test]
fn an_error_names_the_invalid_value_and_shows_a_valid_rule() {
    let long_text = "x".repeat(5000);
    for (text, expected_part) in [
        ("", "ends before an algorithm"),
        ("50/s", "\"50/s\" has no algorithm"),
        ("1000/M", "\"M\" is ambiguous"),
        ("fixed-window 1000/M", "\"M\" is ambiguous"),
        ("token-bucket 5m/s", "\"m\" is ambiguous"),
        ("token-bucket 5Mb/s", "\"Mb\" is ambiguous"),
        ("fixed-window 2.5/s", "\"2.5\" is a fraction"),
        ("fixed-window 5/1.5 months", "whole number of months"),
        ("fixed-window 5/11 years", "maximum period"),
        (
            "fixed-window 5/day zone Europe/Pariss",
            "\"Europe/Pariss\" is not a time zone",
        ),
        (
            "fixed-window 5/day zone ../../etc/passwd",
            "is not a time zone",
        ),
        ("fixed-window 5/day zone", "ends before a time zone"),
        (
            "fixed-window 5/h zone Asia/Tokyo",
            "needs a period of whole days",
        ),
        ("in-flight 5/s", "\"/s\""),
        ("in-flight 0.5", "expected an integer"),
        ("in-flight 1M", "maximum in-flight count"),
        ("in-flight 5 hold 1ms", "minimum hold"),
        ("lockout 15", "\"15\""),
        ("tokn-bucket 5/s", "\"tokn-bucket\""),
        ("token-buckets 5/s", "\"token-buckets\""),
        ("token-bucket", "ends before the count"),
        ("token-bucket -5/s", "\"-5\""),
        ("token-bucket NaN/s", "\"NaN\""),
        ("token-bucket 1,000/s", "\"1,000\""),
        ("token-bucket 1e3/s", "\"1e3\""),
        ("token-bucket 1 000/s", "\"000\""),
        ("token-bucket 5", "ends before \"/\""),
        ("token-bucket 5/", "ends before a period"),
        ("token-bucket 5/60", "\"60\""),
        ("token-bucket 5/month", "\"month\""),
        ("token-bucket 5/1,5s", "\"1,5s\""),
        ("token-bucket 5/-1s", "\"-1s\""),
        ("token-bucket 5/0s", "\"0s\""),
        ("token-bucket 5/0.5ns", "\"0.5ns\""),
        ("token-bucket 5/1m 30", "\"30\""),
        ("token-bucket 5/s 10", "\"10\""),
        (
            "token-bucket 5/s queue 3",
            "\"queue\" is not an option of token-bucket",
        ),
        ("token-bucket 5/s burst", "ends before the burst"),
        ("token-bucket 5/s burst many", "\"many\""),
        (
            "token-bucket 5/s burst 1 burst 2",
            "\"burst\" cannot follow",
        ),
        ("token-bucket 5/3661 days", "\"3661 days\""),
        (
            "token-bucket 5/99999999999999999999999999999999999999999s",
            "maximum period",
        ),
        ("token-bucket 1000000000001/s", "\"1000000000001\""),
        ("token-bucket 99999999999999999999999/day", "maximum count"),
        (
            "token-bucket 1/s burst 1000000000000001",
            "\"1000000000000001\"",
        ),
        ("leaky-bucket 0/s queue 5", "\"0\" would never drain"),
        ("fixed-window 5/999us", "\"999us\""),
        ("fixed-window 5/day offset 8", "\"8\""),
        ("fixed-window 5/day offset +24:00", "\"+24:00\""),
        ("fixed-window 5/day offset +08:60", "\"+08:60\""),
        ("fixed-window 5/day offset é", "\"é\""),
        ("sliding-window 1000000001/s", "\"1000000001\""),
        ("sliding-window 5/s slices 0", "\"0\""),
        ("sliding-window 5/s slices 121", "\"121\""),
        ("sliding-window 5/s \u{1b}[2J", "\\u{1b}[2J"),
        (&long_text, "1024 bytes"),
    ] {
        let message = text.parse::<Rule>().unwrap_err().to_string();
        let (description, example) = message.split_once("; a valid rule is ").unwrap();
        assert!(
            description.contains(expected_part) && message.len() < 256,
            "{text}: {message}"
        );
        assert!(
            example.trim_matches('"').parse::<Rule>().is_ok(),
            "{message}"
        );
    }
}

#[test]
fn a_rate_with_no_algorithm_is_shown_with_one() {
    for (rate, algorithm) in [("100 rps", "token-bucket"), ("10k/month", "fixed-window")] {
        let message = rate.parse::<Rule>().unwrap_err().to_string();
        assert!(
            message.ends_with(&format!("\"{algorithm} {rate}\"")),
            "{message}"
        );
    }
    assert!(
        ["lockout 1h", "in-flight 1; in-flight 2"]
            .iter()
            .all(|text| Rule::parse_list(text).is_err())
    );
}

#[test]
fn constructors_enforce_the_same_ranges_as_the_parser() {
    let second = Duration::from_secs(1);
    for (rule, expected_part) in [
        (Rule::token_bucket(1, Duration::ZERO), "\"0s\""),
        (Rule::token_bucket(1, Duration::MAX), "maximum period"),
        (Rule::leaky_bucket(0, second), "never drain"),
        (
            Rule::fixed_window(1, second).and_then(|rule| rule.with_offset_minutes(i32::MIN)),
            "not an offset",
        ),
        (
            Rule::sliding_window(1, second).and_then(|rule| rule.with_burst(2)),
            "\"burst\" is not an option",
        ),
    ] {
        assert!(
            rule.clone()
                .unwrap_err()
                .to_string()
                .contains(expected_part),
            "{rule:?}"
        );
    }
}

#[test]
fn mutated_text_is_parsed_or_rejected_without_a_panic() {
    let mut rng = fastrand::Rng::with_seed(3);
    let fragments = [
        "0",
        "9",
        "999999999999",
        "_",
        ".",
        "/",
        " ",
        "+",
        "-",
        ":",
        "é",
        "µ",
        "s",
        "h",
        "per",
        "\0",
    ];
    let mut parsed_count = 0;
    for round in 0..50_000 {
        let mut text = [
            "fixed-window 10/1.5h offset +08:00",
            "leaky-bucket 1_0/1m30s queue 7",
            "gcra 2.5k req/s",
            "fixed-window 1/3mo zone Asia/Tokyo",
            "in-flight 5 hold 9s",
        ][round % 5]
            .to_owned();
        for _ in 0..rng.usize(1..4) {
            let start = text.floor_char_boundary(rng.usize(..=text.len()));
            let end = text.floor_char_boundary(start + rng.usize(..3));
            text.replace_range(start..end, fragments[rng.usize(..fragments.len())]);
        }
        if let Ok(rule) = text.parse::<Rule>() {
            assert_eq!(rule.to_string().parse(), Ok(rule), "{text}");
            parsed_count += 1;
        }
    }
    assert!(parsed_count > 1000);
}

#[track_caller]
fn assert_error_contains(text: &str, expected_parts: &[&str]) {
    for result in [
        text.parse::<Rule>().map(drop),
        Rule::parse_list(text).map(drop),
    ] {
        let message = result.expect_err(text).to_string();
        assert!(message.len() < 256, "{message}");
        for part in expected_parts {
            assert!(message.contains(part), "{text}: no {part:?} in {message}");
        }
    }
}

#[test]
fn an_ambiguous_number_is_an_error_that_names_both_interpretations() {
    assert_error_contains(
        "fixed-window 1B tokens/month",
        &["1G for billions", "1 for bytes"],
    );
    assert_error_contains(
        "gcra 5/s burst 2.5 B",
        &["2.5G for billions", "2.5 for bytes"],
    );
    assert_error_contains("fixed-window 10.000/day", &["write 10000 if", "or 10 if"]);
    assert_error_contains("10.000/day", &["write 10000 if", "or 10 if"]);
    assert_error_contains("gcra 1.500MB/s", &["write 1500MB if", "or 1.5MB if"]);
    assert_error_contains("leaky-bucket 1.125/s", &["write 1125 if", "or 1.1250 if"]);
    assert_error_contains("gcra 5/s burst 1.000", &["write 1000 if", "or 1 if"]);
    assert_error_contains("in-flight 2.000", &["write 2000 if", "or 2 if"]);
    assert_error_contains("sliding-window 5/3.600s", &["write 3600s if", "or 3.6s if"]);
    assert_error_contains("lockout 1.440 min", &["write 1440min if", "or 1.44min if"]);
    for (text, canonical) in [
        ("gcra 1.1250/s", "token-bucket 9/8s burst 1"),
        ("gcra 0.125/s", "token-bucket 1/8s"),
        ("gcra 1000.000/s", "token-bucket 1000/s"),
        ("gcra 1/1.234s", "token-bucket 1/1234ms"),
    ] {
        assert_eq!(text.parse::<Rule>().unwrap().to_string(), canonical);
    }
}

#[test]
fn a_size_of_zero_is_an_error_that_gives_the_equivalent_of_nginx() {
    assert_error_contains("token-bucket 10r/s burst=0", &["nginx", "\"burst 1\""]);
    assert_error_contains("leaky-bucket 10/s queue 0", &["nginx", "\"queue 1\""]);
    let typed = Rule::token_bucket(5, Duration::from_secs(1))
        .unwrap()
        .with_burst(0)
        .unwrap();
    assert_eq!(typed.to_string().parse(), Ok(typed));
    assert!("token-bucket 0/s burst 0".parse::<Rule>().is_ok());
}

/// Asserts that parsing each of `texts` as a list fails with an error of `expected_kind`.
#[track_caller]
fn assert_error_kind(expected_kind: RuleErrorKind, texts: &[&str]) {
    for text in texts {
        let error = Rule::parse_list(text).expect_err(text);
        assert_eq!(error.kind(), expected_kind, "{text}: {error}");
        assert!(!error.is_system_error(), "{text}: {error}");
    }
}

#[test]
fn malformed_or_ambiguous_text_is_a_syntax_error() {
    assert_error_kind(
        RuleErrorKind::Syntax,
        &[
            "",
            "50/s",
            "tokn-bucket 5/s",
            "token-bucket 5",
            "token-bucket 1,000/s",
            "token-bucket 5/1.2.3s",
            "token-bucket 5/s 10",
            "token-bucket 5/s burst 1 burst 2",
            "fixed-window 1000/M",
            "fixed-window 5/day offset 8",
        ],
    );
}

#[test]
fn a_value_outside_its_range_is_an_out_of_range_error() {
    let too_many_rules = "token-bucket 1/s;".repeat(17);
    assert_error_kind(
        RuleErrorKind::OutOfRange,
        &[
            "token-bucket 5/0s",
            "token-bucket 5/0.5ns",
            "token-bucket 5/s burst 0",
            "fixed-window 2.5/s",
            "fixed-window 5/day offset +24:00",
            "sliding-window 5/s slices 121",
            "in-flight 0.5",
            &too_many_rules,
        ],
    );
    let error = Rule::token_bucket(1, Duration::ZERO).unwrap_err();
    assert_eq!(error.kind(), RuleErrorKind::OutOfRange);
}

#[test]
fn parts_that_cannot_be_combined_are_an_incompatible_error() {
    assert_error_kind(
        RuleErrorKind::Incompatible,
        &[
            "token-bucket 5/s queue 3",
            "token-bucket 5/s, Slices=3",
            "token-bucket 5/month",
            "fixed-window 5/h zone Asia/Tokyo",
            "lockout 1h",
            "in-flight 1; in-flight 2",
            "token-bucket 1/s; lockout 1h; lockout 2h",
        ],
    );
    let window: Rule = "fixed-window 1/s".parse().unwrap();
    let limiter = Limiter::new(window);
    for error in [
        window.with_burst(2).unwrap_err(),
        limiter
            .set_rule("token-bucket 1/s".parse().unwrap())
            .unwrap_err(),
        limiter.set_rule_keeping_available(window).unwrap_err(),
    ] {
        assert_eq!(error.kind(), RuleErrorKind::Incompatible, "{error}");
    }
}

#[test]
fn a_misspelled_zone_is_an_unknown_time_zone_error() {
    assert_error_kind(
        RuleErrorKind::UnknownTimeZone,
        &["fixed-window 5/day zone Europe/Pariss"],
    );
}

#[test]
fn an_error_about_a_comma_says_what_to_write() {
    for (text, expected) in [
        (
            "fixed-window 1,000/day",
            "write 1000 if the comma separates thousands, or 1 if it is",
        ),
        (
            "gcra 5/s burst 1,500k",
            "write 1500k if the comma separates thousands, or 1.5k if it is",
        ),
        (
            "token-bucket 10/s, fixed-window 100/day",
            "separate them with \";\"",
        ),
        (
            "token-bucket 10/s burst 5,in-flight 3",
            "separate them with \";\"",
        ),
        ("token-bucket 10/s, 100/day", "separate them with \";\""),
    ] {
        let message = limitry::Rule::parse_list(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}
