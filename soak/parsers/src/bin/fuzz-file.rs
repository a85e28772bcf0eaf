//! Fuzzes `Registry::reload`: any input either replaces the rules of a registry in use, or changes
//! nothing.

#![no_main]

use limitry::{ManualClock, Operation, Registry};

const INITIAL_RULES: &str =
    "[limit.adlist]\nrules = ['sliding-window 2/5s', 'gcra 9/h']\noverrides.bob = 'gcra 1/s'";

libfuzzer_sys::fuzz_target!(
    init: {
        let error = Registry::new("[redis]").expect_err("a [redis] section without a URL was accepted").to_string();
        assert!(error.contains("feature"), "build this package alone, without the redis feature");
    },
    |bytes: &[u8]| {
        let registry = Registry::with_clock(INITIAL_RULES, &ManualClock::new()).expect("INITIAL_RULES is invalid");
        let limit = registry.limit("adlist");
        assert!(limit.check_n("alice", 2).is_allowed() && limit.check("bob").is_allowed());
        if let Err(error) = registry.reload(bytes) {
            assert!(!error.to_string().contains('\n') && !limit.check("alice").is_allowed());
            return;
        }
        let peek_keys = || ["alice", "bob"].map(|key| limit.peek(key));
        let _ = limit.start("alice", Operation::Admit(1)).headers();
        let decisions_before = peek_keys();
        registry.reload(bytes).expect("cannot reload the current rules");
        assert_eq!(peek_keys(), decisions_before);
        assert!(registry.metrics().lines().all(|line| line.starts_with("limitry_") || line.starts_with("# ")));
        registry.reload(INITIAL_RULES).expect("INITIAL_RULES is invalid");
    }
);
