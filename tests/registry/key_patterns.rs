//! How lists, overrides and the admin handler name keys.

use limitry::Registry;

use crate::{create_limit, create_section};

#[test]
fn a_malformed_ipv6_entry_is_an_error_and_not_a_text_key() {
    for entry in [
        "[2001:db9::1]",
        "[2001:db9::]/32",
        "[2001:db9::1]:80",
        "2001:db9:/32",
        "2001:db9:::1",
        "2001:db9::1%eth0",
        "2001:db9::*",
    ] {
        let rules = create_section(&format!("rules = []; blocked = ['{entry}']"));
        let message = Registry::new(rules).unwrap_err().to_string();
        assert!(message.contains("begin with text:"), "{message}");
    }
}

#[test]
fn text_with_colons_is_a_text_key() {
    for key in ["aa:bb:cc:dd:ee:ff", "12:30:59", "user::42", "cafe::bar"] {
        let (_, limit, _) = create_limit(&format!("rules = []; blocked = ['{key}']"));
        assert!(!limit.check(key).is_allowed(), "{key}");
    }
}

#[test]
fn a_hex_entry_names_bytes() {
    let (_, limit, _) = create_limit("rules = []; blocked = ['hex:ff00', 'text:hex:41']");
    assert!(!limit.check(&[0xff_u8, 0][..]).is_allowed());
    assert!(!limit.check("hex:41").is_allowed());
    assert!(limit.check("hex:ff00").is_allowed() && limit.check("A").is_allowed());
    let error = Registry::new(create_section("rules = []; blocked = ['hex:zz']")).unwrap_err();
    assert!(error.to_string().contains("hexadecimal"), "{error}");
}

#[test]
fn the_admin_handler_rejects_a_key_that_is_not_utf8() {
    let (registry, ..) = create_limit("rules = 'gcra 1/day'");
    let (status, json) = registry.admin("limit=a&key=%fe%00");
    assert!(status == 400 && json.contains("hex:"), "{status}: {json}");
}

#[test]
fn a_url_in_place_of_a_path_is_not_shown() {
    let error = Registry::watch("redis://:s3cret@127.0.0.1:1").unwrap_err();
    let message = error.to_string();
    assert!(
        message.contains("URL") && !message.contains("s3cret"),
        "{message}"
    );
}

#[test]
fn a_failed_reload_logs_no_key() {
    let count_log_lines = crate::watching::capture_log();
    let (registry, ..) = create_limit("rules = []");
    for field in [
        "overrides.sk_live_1 = 'gcra 5/x'",
        "blocked = ['hex:sk_live_1']",
    ] {
        let rules = create_section(&format!("rules = []; {field}"));
        let error = registry.reload(rules).unwrap_err();
        assert!(error.to_string().contains("sk_live_1"), "{error}");
    }
    assert_eq!(count_log_lines(&["sk_live_1"]), 0);
    assert!(count_log_lines(&["line 3: an entry of exempt"]) >= 2);
}
