//! Client addresses: trusted proxies, forwarding headers and IPv6 prefixes.

use limitry::Registry;

use crate::parse_ip;
use crate::support::count_admitted;

#[test]
fn forwarding_headers_count_only_from_trusted_proxies() {
    let client = |proxies: &str, peer: Option<&str>, lines: &[&str]| {
        let limit = Registry::new(format!("http.trusted_proxies = [{proxies}]"))
            .unwrap()
            .limit("a");
        limit.client_address(peer.map(parse_ip), lines.iter().map(|line| line.as_bytes()))
    };
    for (peer, lines, expected) in [
        ("192.0.2.1", &["198.51.100.1"][..], "192.0.2.1"),
        ("10.0.0.1", &[], "10.0.0.1"),
        ("10.0.0.1", &["203.0.113.9, 198.51.100.1"], "198.51.100.1"),
        (
            "::ffff:10.0.0.1",
            &["203.0.113.9", "198.51.100.1, 10.0.0.2"],
            "198.51.100.1",
        ),
        (
            "fd00::1",
            &["203.0.113.9, 198.51.100.1", "10.0.0.2"],
            "198.51.100.1",
        ),
        ("10.0.0.1", &["10.0.0.3,10.0.0.2"], "10.0.0.3"),
        ("10.0.0.1", &["198.51.100.1, unknown, 10.0.0.2"], "10.0.0.2"),
        ("10.0.0.1", &["198.51.100.1,\t,", ""], "198.51.100.1"),
        ("10.0.0.1", &["198.51.100.1:4711"], "198.51.100.1"),
        ("10.0.0.1", &["[::FFFF:c633:6401]:80"], "198.51.100.1"),
        ("10.0.0.1", &["2001:DB8:0::1"], "2001:db8::1"),
        ("10.0.0.1", &["[2001:db8::1]"], "2001:db8::1"),
        ("10.0.0.1", &["fe80::1%eth0"], "fe80::1"),
        ("10.0.0.1", &["198.51.100.1:port"], "10.0.0.1"),
        ("10.0.0.1", &["198.051.100.1"], "10.0.0.1"),
        ("10.0.0.1", &["[2001:db8::1]x"], "10.0.0.1"),
    ] {
        assert_eq!(
            client("'10.0.0.0/8', 'fd00::/8'", Some(peer), lines),
            Some(parse_ip(expected)),
            "{lines:?}"
        );
    }
    let forwarded = &["198.51.100.1"];
    assert_eq!(
        client("", Some("127.0.0.1"), forwarded),
        Some(parse_ip("127.0.0.1"))
    );
    assert_eq!(
        client("'::/0'", Some("127.0.0.1"), forwarded),
        Some(parse_ip("127.0.0.1"))
    );
    assert_eq!(
        client("'0.0.0.0/0'", Some("::1"), forwarded),
        Some(parse_ip("::1"))
    );
    assert_eq!(client("'0.0.0.0/0'", None, forwarded), None);
    assert_eq!(
        client("'unix'", None, forwarded),
        Some(parse_ip(forwarded[0]))
    );
}

#[test]
fn one_client_is_one_key_and_ipv4_clients_never_share_one() {
    let count_admitted_addresses = |http: &str, addresses: &[&str]| {
        let limit = Registry::new(format!("limit.a.rules = 'gcra 1/day'\n[http]\n{http}"))
            .unwrap()
            .limit("a");
        addresses
            .iter()
            .map(|address| count_admitted(1, || limit.check(parse_ip(address))))
            .sum::<u64>()
    };
    assert_eq!(
        count_admitted_addresses("", &["192.0.2.1", "::ffff:192.0.2.1", "64:ff9b::192.0.2.1"]),
        1
    );
    let adjacent_addresses = [
        "192.0.2.1",
        "::ffff:192.0.2.2",
        "::ffff:192.0.2.3",
        "64:ff9b::192.0.2.4",
        "64:ff9b::192.0.2.5",
        "::1",
    ];
    assert_eq!(
        count_admitted_addresses("ipv6_prefix = 1", &adjacent_addresses),
        6
    );
    let customers = [
        "2001:db8:0:1::1",
        "2001:db8:0:1:ffff::2",
        "2001:db8:0:2::1",
        "2001:db8:0:100::1",
    ];
    assert_eq!(
        ["", "ipv6_prefix = 56", "ipv6_prefix = 128"]
            .map(|http| count_admitted_addresses(http, &customers)),
        [3, 2, 4]
    );
}

#[test]
fn the_forwarded_header_ignores_client_controlled_values() {
    let rules = "[http]\ntrusted_proxies = '10.0.0.0/8'\nclient_header = 'Forwarded'";
    let limit = Registry::new(rules).unwrap().limit("a");
    assert_eq!(&*limit.client_header().unwrap(), "forwarded");
    for (line, expected) in [
        ("for=192.0.2.1", "192.0.2.1"),
        (
            "for=192.0.2.9, proto=https; For=\"[2001:db8::1]:4711\", for=10.0.0.2;by=_a",
            "2001:db8::1",
        ),
        ("for=\"192.0.2.9, for=192.0.2.1", "192.0.2.1"),
        ("for=192.0.2.1;host=\"a,for=192.0.2.9;b\"", "192.0.2.1"),
        (
            "for=192.0.2.1;host=\"a\\\",for=192.0.2.9;b=\\\"\"",
            "10.0.0.1",
        ),
        ("for=192.0.2.1;for=192.0.2.9", "10.0.0.1"),
        ("for=192.0.2.9, for=unknown", "10.0.0.1"),
        ("for=192.0.2.9, proto=https", "10.0.0.1"),
        ("192.0.2.9", "10.0.0.1"),
    ] {
        let client = limit.client_address(Some(parse_ip("10.0.0.1")), [line.as_bytes()]);
        assert_eq!(client, Some(parse_ip(expected)), "{line}");
    }
    assert!(Registry::new("http.client_header = 'X-Real-IP:'").is_err());
}

#[test]
fn a_port_is_not_part_of_the_address() {
    for (header, line, expected) in [
        ("Forwarded", "for=\"192.0.2.43:_p1\"", "192.0.2.43"),
        ("Forwarded", "for=\"[2001:db8::1]:_a.b-c\"", "2001:db8::1"),
        ("Forwarded", "for=\"192.0.2.43:_\"", "10.0.0.1"),
        (
            "CloudFront-Viewer-Address",
            "2001:db8::7334:46532",
            "2001:db8::7334",
        ),
        (
            "CloudFront-Viewer-Address",
            "2001:db8::5:6:7:8:443",
            "2001:db8::5:6:7:8",
        ),
        ("CloudFront-Viewer-Address", "192.0.2.43:443", "192.0.2.43"),
        ("X-Forwarded-For", "2001:db8::7334:46532", "2001:db8::7334"),
        (
            "X-Forwarded-For",
            "2001:db8:1:2:3:4:5:6:443",
            "2001:db8:1:2:3:4:5:6",
        ),
        (
            "X-Forwarded-For",
            "2001:db8::7334:443",
            "2001:db8::7334:443",
        ),
    ] {
        let rules = format!("[http]\ntrusted_proxies = '10.0.0.0/8'\nclient_header = '{header}'");
        let limit = Registry::new(rules).unwrap().limit("a");
        let client = limit.client_address(Some(parse_ip("10.0.0.1")), [line.as_bytes()]);
        assert_eq!(client, Some(parse_ip(expected)), "{header}: {line}");
    }
}
