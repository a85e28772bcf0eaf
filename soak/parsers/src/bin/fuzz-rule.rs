//! Fuzzes the rule parser: any text gives either a one-line error, or a rule that round-trips
//! through `Display` and makes correct decisions.

#![no_main]

use std::time::Duration;

use limitry::{Limiter, ManualClock, Rule};

libfuzzer_sys::fuzz_target!(|text: &str| match text.parse::<Rule>() {
    Err(error) => assert!(!error.to_string().contains('\n')),
    Ok(rule) => {
        assert_eq!(rule.to_string().parse(), Ok(rule));
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(rule, &clock);
        assert!(limiter.check_n(limiter.peek_n(0).remaining()).is_allowed());
        assert_eq!(limiter.usage()[0].rule, rule);
        let denial = limiter.check();
        assert!(!denial.is_allowed());
        if let Some(retry_after) = denial.retry_after() {
            clock.advance(retry_after - Duration::from_nanos(1));
            assert!(!limiter.check().is_allowed());
            clock.advance(Duration::from_nanos(1));
            assert!(limiter.check().is_allowed());
        }
    }
});
