//! The stored format: key names, values and expiry.

use std::net::IpAddr;

use limitry::{Key, ManualClock, Reason, SharedLimiter};

use crate::server::Server;
use crate::support::{ALGORITHMS, count_admitted, secs};
use crate::{connect, create_shared_limiter, parse_rules, start_with_manual_clock, wait_until};

#[test]
fn any_bytes_are_a_safe_key_and_none_shares_a_count() {
    let (server, store, _clock) = start_with_manual_clock();
    let address = |text: &str| Key::Address(text.parse::<IpAddr>().unwrap());
    let (long, longer) = (vec![b'x'; 1 << 20], vec![b'x'; 1 << 21]);
    let pairs = [
        ("a:t:b", Key::Bytes(b"c"), "a%3At%3Ab:t:c"),
        ("a", Key::Bytes(b"b:t:c"), "a:t:b:t:c"),
        ("a", Key::Bytes(b""), "a:t:"),
        ("a", Key::Bytes(b"1"), "a:t:1"),
        ("a", Key::Integer(1), "a:n:1"),
        ("a", address("::ffff:0.0.0.1"), "a:a:0.0.0.1"),
        ("a", address("::1"), "a:a:::1"),
        ("a", Key::Bytes(b"{x}\r\n\0\xff"), "a:t:%7Bx%7D%0D%0A%00%FF"),
        ("a", Key::Bytes(b"%7Bx"), "a:t:%257Bx"),
        (
            "a",
            Key::Bytes(&long),
            "a:h:8f990ba0b577b51cf009ea049368c16bbda1b21e1b93be07a824758bb253c39b",
        ),
    ];
    let limiter =
        |name| SharedLimiter::new(&store, name, &parse_rules("token-bucket 1/day")).unwrap();
    for (name, key, stored) in pairs {
        assert_eq!(
            count_admitted(2, || limiter(name).check(key)),
            1,
            "{stored}"
        );
        assert!(
            server.keys().contains(&format!("limitry:1:{stored}")),
            "{:?}",
            server.keys()
        );
    }
    assert!(!limiter("a").check(address("0.0.0.1")).is_allowed());
    assert!(
        limiter(str::from_utf8(&longer).unwrap())
            .check(&longer)
            .is_allowed()
    );
    assert!(server.keys().iter().all(|key| key.len() < 150));
}

#[test]
fn a_key_expires_once_it_is_full_unless_it_never_refills() {
    let server = Server::start(&[]);
    let store = connect(&server.url());
    let ttl = |key: &str| server.query::<i64>(&format!("PTTL limitry:1:limit:t:{key}"));
    for (index, algorithm) in ALGORITHMS.into_iter().enumerate() {
        let limiter =
            create_shared_limiter(&store, &format!("token-bucket 1000000/s; {algorithm} 1/h"));
        assert!(limiter.check(index.to_string()).is_allowed());
        let wait = limiter
            .peek(index.to_string())
            .retry_after()
            .unwrap()
            .as_millis() as i64;
        assert!(
            (wait - 500..=wait + 1100).contains(&ttl(&index.to_string())),
            "{algorithm}"
        );
    }
    assert!(
        create_shared_limiter(&store, "token-bucket 1000000/s")
            .check("fast")
            .is_allowed()
    );
    assert!(ttl("fast") != -1 && ttl("fast") <= 2000);
    assert!(
        create_shared_limiter(&store, "token-bucket 0/s burst 5")
            .check("stock")
            .is_allowed()
    );
    assert_eq!(ttl("stock"), -1);
    assert!(
        create_shared_limiter(&store, "token-bucket 1/s")
            .peek("peek")
            .is_allowed()
    );
    assert_eq!(ttl("peek"), -2);
}

#[test]
fn no_write_lets_a_key_expire_before_it_is_full() {
    let (server, store, clock) = start_with_manual_clock();
    let rng = &mut fastrand::Rng::with_seed(1);
    for algorithm in ALGORITHMS {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 9/day"));
        for step in 0..200 {
            let _ = match rng.u8(..8) {
                0 => limiter.refund(algorithm, 2),
                1 if rng.bool() => limiter.reset(algorithm),
                2 => {
                    let text = format!("{algorithm} 9/{}day", rng.u8(1..9));
                    limiter
                        .set_rules(&parse_rules(&text))
                        .map(|()| limiter.check_n(algorithm, 10))
                        .unwrap()
                }
                _ => limiter.check(algorithm),
            };
            let seconds_until_full = limiter
                .peek_n(algorithm, 9)
                .retry_after()
                .unwrap_or_default()
                .as_secs() as i64;
            // A key's TTL runs on the real clock from its last change, and a manual clock adds an
            // hour.
            let ttl: i64 = server.query(&format!("TTL limitry:1:limit:t:{algorithm}"));
            assert!(
                seconds_until_full == 0 || ttl >= seconds_until_full + 3500,
                "{algorithm}, step {step}: {ttl} for {seconds_until_full}"
            );
            clock.advance(secs(0.01));
        }
    }
}

fn decode_hex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|offset| u8::from_str_radix(&text[offset..offset + 2], 16).unwrap())
        .collect()
}

/// These bytes were stored by format version 1, and must open in every release.
#[test]
fn format_version_1_opens() {
    const STORED: &str = "\
        0b0001ce0098968014cd03e80009d60da38e184300e1a56e6d8e184300e1a56e6d8e18430000000000001c40\
        00000000d012534100000b0101ce01312d001ecd03e80009d60da38e184300e1a56e6d8e184300e1a56e6d8e\
        1843000000000000204000000000d012534100000f0201cf000000141dd7600028cd07800009d60da38e1843\
        00e1a56e6d8e184300e1a56e6d8e1843000000000000224000000000000000000000090301ce005b8d80320a\
        0009d60da38e184300e1a56e6d8e184300e1a56e6d8e18430000000000002240000000000000004010000000\
        0000882ab1410000000000001c40";
    let (server, store, clock) = start_with_manual_clock();
    let rules_text = "token-bucket 1/10s burst 20; leaky-bucket 1/20s queue 30; fixed-window 40/day offset +08:00; sliding-window 50/min";
    redis::cmd("SET")
        .arg("limitry:1:limit:t:old")
        .arg(decode_hex(STORED))
        .exec(&mut server.connection())
        .unwrap();

    // These calls repeat those that produced `STORED`.
    assert!(
        create_shared_limiter(&store, rules_text)
            .check_n("new", 7)
            .is_allowed()
    );
    clock.advance(secs(25.0));
    assert!(
        create_shared_limiter(&store, rules_text)
            .check_n("new", 2)
            .is_allowed()
    );
    for (advance_seconds, expected_remaining) in [(0.0, [13, 22, 31, 41]), (41.0, [17, 24, 31, 48])]
    {
        clock.advance(secs(advance_seconds));
        for key in ["new", "old"] {
            let found: Vec<_> = rules_text
                .split(';')
                .map(|rule| create_shared_limiter(&store, rule).peek(key).remaining())
                .collect();
            assert_eq!(found, expected_remaining, "{key}");
        }
    }
}

/// Checks `key` with the script of format version 1, under the hex-encoded rule `list`. Returns 1
/// if it is admitted, and otherwise 0.
fn check_as_format_1(server: &Server, clock: &ManualClock, key: &str, list: &str) -> u64 {
    let request = [&[0, 3, 0][..], &1_f64.to_le_bytes(), &[0; 8]].concat();
    let reply: Vec<u8> = redis::cmd("EVAL")
        .arg((
            include_str!("format-1/decide.lua"),
            1,
            format!("limitry:1:limit:t:{key}"),
        ))
        .arg((
            request,
            clock.now().as_micros().to_string(),
            [vec![0; 8], decode_hex(list)].concat(),
        ))
        .query(&mut server.connection())
        .unwrap();
    u64::from(f64::from_le_bytes(reply[4..12].try_into().unwrap()) % 4.0 == 0.0)
}

#[test]
fn a_node_of_format_version_1_counts_with_newer_rules_and_keeps_their_leases_and_lockouts() {
    let (server, store, clock) = start_with_manual_clock();
    // Ten a day, and ten in each week from Thursday.
    let [daily, weekly] = [
        "0f0201cf000000141dd760000acd05a0",
        "0f0201cf0000008cd0e3a0000acd05a0",
    ];
    // Another zone is another counter, which starts from the old node's 3 calls. Each node then
    // keeps its own count.
    for (key, period, list, expected) in [
        ("a", "day zone Asia/Tokyo", daily, 5 + 3),
        ("b", "week", weekly, 1),
    ] {
        let limiter =
            create_shared_limiter(&store, &format!("fixed-window 10/{period}; in-flight 1"));
        let old = |calls| {
            (0..calls)
                .map(|_| check_as_format_1(&server, &clock, key, list))
                .sum::<u64>()
        };
        assert_eq!(old(3), 3);
        let permit = limiter.enter(key, 2).unwrap();
        assert_eq!(
            (old(4), limiter.peek(key).reason()),
            (4, Some(Reason::InFlight))
        );
        drop(permit);
        assert_eq!(
            count_admitted(9, || limiter.check(key)) + old(9),
            expected,
            "{period}"
        );
    }
    let limiter = create_shared_limiter(&store, "fixed-window 10/day; lockout 1h");
    assert!(!limiter.check_n("c", 11).is_allowed());
    assert_eq!(check_as_format_1(&server, &clock, "c", daily), 1);
    assert_eq!(limiter.peek("c").reason(), Some(Reason::LockedOut));
}

#[test]
fn nodes_of_format_version_1_count_together_with_current_nodes() {
    let (server, store, clock) = start_with_manual_clock();
    let mut connection = server.connection();
    let lists = [
        "0f0001cf0000000202fbf0000acd2710",
        "0f0101cf0000000202fbf0000acd2710",
        "0f0201cf000000141dd760000acd05a0",
        "0d0301cf0000000202fbf0000a0a",
    ];
    for (algorithm, list) in ALGORITHMS.into_iter().zip(lists) {
        let limiter = create_shared_limiter(&store, &format!("{algorithm} 10/day"));
        let old_check = || check_as_format_1(&server, &clock, algorithm, list);
        let rounds = (0..20).map(|_| (old_check(), count_admitted(1, || limiter.check(algorithm))));
        let (old, new): (Vec<_>, Vec<_>) = rounds.unzip();
        assert_eq!(
            [old.iter().sum::<u64>(), new.iter().sum()],
            [5, 5],
            "{algorithm}"
        );
    }

    let _limiter = create_shared_limiter(&store, "token-bucket 1/s");
    wait_until("each counts the other", || {
        let mut heartbeat = redis::cmd("EVAL");
        heartbeat.arg((
            include_str!("format-1/census.lua"),
            1,
            "limitry:1:#nodes-0",
            "old",
            1000,
        ));
        heartbeat.query::<u32>(&mut connection).unwrap() == 2 && store.health().nodes == 2
    });
}

#[test]
fn an_unrecognized_value_under_a_keys_name_fails_no_call() {
    let (server, store, _clock) = start_with_manual_clock();
    server.execute("SET limitry:1:limit:t:text rubbish");
    server.execute("LPUSH limitry:1:limit:t:list item");
    let limiter = create_shared_limiter(&store, "token-bucket 2/day");
    assert_eq!(
        ["text", "list"].map(|key| count_admitted(5, || limiter.check(key))),
        [2, 2]
    );
    assert_eq!(store.health().fallback_decisions, 0);
}
