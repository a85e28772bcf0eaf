//! Limit names that the rules do not define.

use limitry::{Registry, Verdict};

use crate::support::{count_admitted, secs};
use crate::watching::capture_log;

const RULES: &str = "limit.adlist.rules = 'gcra 2/day'\nlimit.screens.rules = []\n";

#[test]
fn a_misspelt_limit_denies_calls_until_it_is_defined() {
    let count_messages = capture_log();
    let registry = Registry::new(RULES).unwrap();
    let limit = registry.limit("adlsit");
    for decision in [
        limit.check("key"),
        limit.peek("key"),
        limit.wait("key", 1, secs(9.0)),
        limit.admit("key", 1).0,
        limit.refund("key", 1),
        limit.reset("key"),
    ] {
        assert_eq!(
            (decision.verdict(), decision.refused_by()),
            (Verdict::Never, None)
        );
        assert!(decision.is_unknown_limit());
    }
    assert_eq!(
        count_messages(&["ERROR", "\"adlsit\"", "nearest is \"adlist\""]),
        1
    );
    registry.reload(RULES).unwrap();
    registry
        .reload(format!("{RULES}limit.adlsit.rules = 'gcra 3/day'"))
        .unwrap();
    assert_eq!(count_admitted(9, || limit.check("key")), 3);
}

#[test]
fn unknown_names_are_removed_and_their_logging_is_bounded() {
    let count_messages = capture_log();
    let registry = Registry::new(RULES).unwrap();
    let kept = registry.limit("kept").clone();
    for number in 0..1000 {
        drop([
            registry.limit("again"),
            registry.limit(&format!("stray-{number}")),
        ]);
    }
    let names = format!("{registry:?}");
    assert!(!names.contains("stray") && !names.contains("again") && names.contains("kept"));
    assert_eq!(
        (count_messages(&["\"again\""]), count_messages(&["stray-"])),
        (1, 30)
    );
    drop(kept);
    assert!(!registry.metrics().contains("kept"));
}

#[test]
fn require_limit_fails_for_an_undefined_name() {
    let registry = Registry::new(RULES).unwrap();
    let error = registry.require_limit("Screen\n").unwrap_err().to_string();
    assert_eq!(
        error,
        r#"the rules have no limit "Screen\n"; the nearest is "screens""#
    );
    let limit = registry.require_limit("adlist").unwrap();
    assert_eq!(count_admitted(9, || limit.check("key")), 2);
    assert!(!limit.check_n("key", 3).is_unknown_limit());
}
