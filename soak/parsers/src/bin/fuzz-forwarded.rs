//! Fuzzes `Limit::client_address`: no `X-Forwarded-For` value from a client overrides the entry
//! that its proxy appends.

#![no_main]

use std::net::IpAddr;
use std::sync::LazyLock;

use limitry::{Limit, Registry};

static LIMIT: LazyLock<Limit> = LazyLock::new(|| {
    Registry::new("http.trusted_proxies = ['10.0.0.0/8', 'fd00::/8']")
        .expect("the rules are invalid")
        .limit("a")
});

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    let proxy = Some(IpAddr::from([10, 0, 0, 1]));
    let client = Some(IpAddr::from([192, 0, 2, 1]));
    assert_eq!(LIMIT.client_address(client, [header]), client);
    assert_eq!(
        LIMIT.client_address(proxy, [&*[header, b", 192.0.2.1"].concat()]),
        client
    );
    let resolved_address = LIMIT
        .client_address(proxy, [header])
        .expect("expected at least the proxy's address");
    assert_eq!(
        LIMIT.client_address(proxy, header.split(|&byte| byte == b',')),
        Some(resolved_address)
    );
    assert_eq!(
        LIMIT.client_address(proxy, [resolved_address.to_string().as_bytes()]),
        Some(resolved_address)
    );
});
