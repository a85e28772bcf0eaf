//! The rules file's fields, encodings and error messages.

use std::io::ErrorKind;
use std::net::TcpListener;

use limitry::{GuardSettings, ManualClock, Mode, Registry, Source};

use crate::support::{count_admitted, secs};

#[test]
fn an_error_has_its_line_number_and_no_password() {
    for (text, line, expected_text) in [
        (
            "[limits.a]",
            1,
            r#""limits" is unknown; expected redis, host, http, limit, guard"#,
        ),
        ("[limit.a]\r\n\r\nrule = []", 3, r#""rule" is unknown"#),
        ("[guard.g]\ntime_out = '1s'", 2, r#""time_out" is unknown"#),
        ("[http]\nproxies = []", 2, r#""proxies" is unknown"#),
        (
            "[redis]\npassword = 's3cret'",
            2,
            r#""password" is unknown"#,
        ),
        (
            "redis = 'redis://:s3cret@127.0.0.1:1'",
            1,
            "must be a section",
        ),
        ("[redis]\nurl = redis://:s3cret@127.0.0.1:1", 2, ""),
        (
            "[redis]\nurl = 'http://:s3cret@127.0.0.1:1'",
            2,
            "does not begin with redis://",
        ),
        (
            "[redis]\nurl = 'redis://127.0.0.1:1'\ndeadline = '2min'",
            3,
            "from 1ms to 60s",
        ),
        ("[http]\nipv6_prefix =\u{a0}48", 2, "no-break"),
        ("[redis]", 1, "has no url"),
        (
            "[limit.a]\nrules = [\n'token-bucket 1/s',\n'bucket 1/s',\n]",
            4,
            "is not an algorithm",
        ),
        ("[limit.a]\nrules = 5", 2, "must be a string"),
        ("\n[limit.a]\nmode = 'shadow'", 2, "has no rules"),
        (
            "[limit.a]\nmode = 'on'",
            2,
            r#"one of ["enforce", "shadow", "off", "block"]"#,
        ),
        (
            "[limit.a]\nrules = []\nshared = true",
            3,
            "needs a [redis] section",
        ),
        ("[limit.a]\nrules = []\nmax_keys = 0", 3, "integer from 1"),
        ("[limit.a]\nrules = []\nexempt = [-1]", 3, "integer from 0"),
        (
            "[limit.a]\nrules = []\nblocked = ['10.0.0.0/33']",
            3,
            "from 0 to 32",
        ),
        ("limit.a.blocked = '127.0.0.*'", 1, "or a range"),
        ("limit.a.blocked = '127.0.0.01'", 1, "leading zero"),
        ("limit.a.blocked = '::1, ::2'", 1, "has a comma"),
        (
            "http.trusted_proxies = '10.1.2.3/8'",
            1,
            "not the start of its range",
        ),
        (
            "limit.a.overrides.'2001:db8::1' = 'gcra 1/s'",
            1,
            "expected a /64 range",
        ),
        (
            "[limit.a]\nrules = []\noverrides.10.0.0.1 = 'gcra 1/s'",
            3,
            "needs quotes",
        ),
        (
            "[limit.a]\nrules = []\noverrides.b = []",
            3,
            "list it under exempt",
        ),
        (
            "[limit.a.overrides]\n'::/64' = 'gcra 1/s'\n'0::/64' = 'gcra 2/s'",
            3,
            "another spelling",
        ),
        ("[limit.a]\nmode = 'off'\n[limit.a]", 3, "duplicate"),
        (
            "[http]\ntrusted_proxies = ['localhost']",
            2,
            "must be an address",
        ),
        ("[http]\nipv6_prefix = 129", 2, "from 1 to 128"),
        ("[guard.g]\ntimeout = 1", 2, "a duration with its unit"),
        ("[guard.g]\ntimeout = '1'", 2, "a duration with its unit"),
        (
            "[guard.g]\n\nerror_percent = 101",
            3,
            "from 1 to 100, not 101",
        ),
        ("[guard.g]\nforce_open = 'true'", 2, "true or false"),
        ("[guard.g]\ntimeout = 200", 2, r#"or "off", not 200"#),
        ("[limit.a]\nmode = 'deny'", 2, r#", not "deny""#),
        ("[limit.a]\nmode = true", 2, ", not true"),
        ("[limit.a]\nmode = 'redis://:s3cret@a'", 2, "must be one of"),
    ] {
        let message = Registry::new(text).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("line {line}: ")) && message.contains(expected_text),
            "{text}: {message}"
        );
        assert!(
            !message.contains("s3cret") && !message.contains('\n'),
            "{message}"
        );
    }
}

#[test]
fn an_error_names_the_entry_its_cause_and_the_true_range() {
    let check = |text: String, expected_text: &[&str]| {
        let message = Registry::new(&text).unwrap_err().to_string();
        assert!(
            expected_text.iter().all(|word| message.contains(word)),
            "{text}: {message}"
        );
    };
    for (entry, cause) in [
        ("10.1.2.3/8", "write \"10.0.0.0/8\""),
        ("10.0.0.0/33", "from 0 to 32"),
        ("2001:db8::/129", "from 0 to 128"),
        ("10.0.0.1:80", "port"),
        ("10.0.0.1, 10.0.0.2", "own quotes"),
        ("10.0.0.*", "such as \"10.0.0.0/8\""),
        ("10.0.0.01", "leading zero"),
        ("10.0.0.256", "from 0 to 255"),
    ] {
        for list in ["http.trusted_proxies", "limit.a.exempt", "limit.a.blocked"] {
            check(
                format!("{list} = ['::1', '{entry}', '::2']"),
                &["entry 2", entry, cause],
            );
        }
        check(
            format!("limit.a.overrides.'{entry}' = 'gcra 1/s'"),
            &["limit \"a\"", entry, cause],
        );
    }
    check(
        "limit.a.blocked = ['b', 1.5]".into(),
        &["entry 2", "1.5", "or an integer"],
    );
    check(
        "limit.a.rules = ['gcra 1/s', 'gcra 2']".into(),
        &["entry 2", "\"gcra 2\"", "period"],
    );
    check(
        "limit.a.overrides.b = 'gcra 2'".into(),
        &["\"b\"", "\"gcra 2\"", "period"],
    );
    check("limit.a.blocked = ['b' 'c']".into(), &["column 24"]);
    for (field, range) in [
        ("guard.g.error_percent", "from 1 to 100"),
        ("guard.g.slow_percent", "from 1 to 100"),
        ("guard.g.probes", "from 1 to 1000"),
        ("guard.g.max_concurrent", "from 1 to 4294967295"),
        ("guard.g.queue", "from 0 to 4294967295"),
        ("guard.g.window", "at least 100ms"),
        ("guard.g.open_time", "at least 1ms"),
        ("guard.g.timeout", "above zero"),
        ("http.ipv6_prefix", "from 1 to 128"),
        ("redis.nodes", "from 1 to 1000000"),
        ("redis.deadline", "from 1ms to 60s"),
    ] {
        for value in ["0.5", "-1", "5000000000", "'0s'"] {
            let text = format!("redis.url = 'redis://127.0.0.1:1'\n{field} = {value}");
            check(text, &[field.rsplit('.').next().unwrap(), range]);
        }
    }
    check(
        "redis = { url = 'redis://127.0.0.1:1', nodes = 0 }".into(),
        &["from 1 to", "not 0"],
    );
}

#[test]
fn a_registry_with_a_manual_clock_checks_its_redis_section_and_contacts_nothing() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    let clock = ManualClock::running();
    let text = |extra_fields: &str| {
        let limit = "limit.a = { rules = 'gcra 2/day', shared = true }";
        format!("{limit}\n[redis]\nurl = 'redis://{address}'\n{extra_fields}")
    };
    let registry = Registry::with_clock(text(""), &clock).unwrap();
    let limit = registry.limit("a");
    assert_eq!(limit.check("key").source(), Source::Local);
    registry.reload(text("nodes = 2")).unwrap();
    assert_eq!(count_admitted(9, || limit.check("key")), 1);
    assert!(registry.reload(text("deadline = 1")).is_err());
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let text = "# café\r\n[limit.\"é\"]\r\nrules = [\"Fixed-Window 2 per day\",\r\n]\r\nmode = \"Enforce\"";
    let text_with_bom = format!("\u{feff}{text}");
    let utf16 = |order: fn(u16) -> [u8; 2]| text_with_bom.encode_utf16().flat_map(order).collect();
    for bytes in [
        text.into(),
        text_with_bom.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let limit = Registry::new(bytes).unwrap().limit("é");
        assert_eq!(count_admitted(5, || limit.check("key")), 2);
    }
    // A legacy code page's accent is harmless in a comment, but would name the wrong key in a list.
    assert_eq!(
        Registry::new(b"# caf\xe9\n[limit.a]\nmode = 'block'")
            .unwrap()
            .limit("a")
            .mode(),
        Mode::Block
    );
    let error = Registry::new(b"[limit.a]\nrules = []\nblocked = ['ren\xe9']")
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with("line 3: ") && error.contains("is not UTF-8"),
        "{error}"
    );
}

#[test]
fn every_section_is_optional_but_an_empty_or_oversized_file_is_rejected() {
    assert_eq!(
        Registry::new("# Nothing yet").unwrap().limit("a").mode(),
        Mode::Block
    );
    let get_error_message = |text: String| Registry::new(text).unwrap_err().to_string();
    for empty in ["", " \r\n", "\u{feff}"] {
        assert!(get_error_message(empty.into()).starts_with("the rules are empty"));
    }
    assert!(get_error_message("#".repeat((8 << 20) + 1)).contains("8 MiB"));
    assert!(
        get_error_message(
            (0..10_001)
                .map(|number| format!("[guard.{number}]\n"))
                .collect()
        )
        .contains("10,000")
    );
    assert!(get_error_message(format!("a = {}", "[".repeat(100_000))).starts_with("line 1"));
    let keys: String = (0..100_000)
        .map(|number| format!("'user-{number}',"))
        .collect();
    let limit = Registry::new(format!("[limit.a]\nrules = []\nblocked = [{keys}]"))
        .unwrap()
        .limit("a");
    assert!(!limit.check("user-99999").is_allowed() && limit.check("user-100000").is_allowed());
}

#[test]
fn a_guard_has_every_setting() {
    let registry = Registry::new(
        "[guard.g]
        timeout = 'off'
        max_concurrent = 2
        queue = 3
        max_fallbacks = 4
        window = '1m30s'
        min_calls = 5
        error_percent = 6
        slow_call = '0.25 s'
        slow_percent = 7
        open_time = '8ms'
        probes = 9
        force_open = true
        force_closed = true",
    );
    let mut expected = GuardSettings::default();
    expected.timeout = None;
    expected.max_concurrent = 2;
    expected.queue = 3;
    expected.max_fallbacks = 4;
    let breaker = &mut expected.breaker;
    breaker.window = secs(90.0);
    breaker.min_calls = 5;
    breaker.error_percent = 6;
    breaker.slow_call = Some(secs(0.25));
    breaker.slow_percent = 7;
    breaker.open_time = secs(0.008);
    breaker.probes = 9;
    breaker.force_open = true;
    breaker.force_closed = true;
    assert_eq!(registry.unwrap().guard("g").settings(), expected);
}

#[test]
fn one_entry_of_a_rule_list_may_have_several_rules() {
    let text = "[limit.a]\nrules = 'gcra 5/s; fixed-window 3/day;'\n\
                plans.pro = ['gcra 9/s; fixed-window 4/day', 'in-flight 2']\n\
                overrides.alice = ['gcra 2/s;fixed-window 8/day']";
    let limit = Registry::with_clock(text, &ManualClock::new())
        .unwrap()
        .limit("a");
    assert_eq!(count_admitted(9, || limit.check("bob")), 3);
    assert_eq!(count_admitted(9, || limit.plan("pro").check("carol")), 4);
    assert_eq!(count_admitted(9, || limit.check("alice")), 2);
}

#[test]
fn an_ambiguous_duration_is_an_error_that_names_both_interpretations() {
    let message = Registry::new("guard.g.timeout = '1.500ms'")
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("write 1500ms if") && message.contains("or 1.5ms if"),
        "{message}"
    );
}

#[test]
fn a_range_may_have_spaces_a_padded_length_or_an_embedded_ipv4_address() {
    for range in [
        "10.0.0.0/8",
        " 10.0.0.0 / 8 ",
        "10.0.0.0/008",
        "10.0.0.0/+8",
        "::ffff:10.0.0.0/104",
        "64:ff9b::10.0.0.0/104",
    ] {
        let (_registry, limit, _clock) =
            crate::create_limit(&format!("rules = []; blocked = '{range}'"));
        let is_allowed = |address| limit.check(crate::parse_ip(address)).is_allowed();
        assert_eq!(
            ["10.255.0.1", "11.0.0.0"].map(is_allowed),
            [false, true],
            "{range}"
        );
    }
}
