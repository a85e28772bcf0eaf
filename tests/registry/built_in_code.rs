//! Limits that are built in code change their rules and mode, and are in a registry's reports.

use limitry::{Limit, ManualClock, Mode, Registry, RegistryErrorKind, Rule};

use crate::get_outcome_count;
use crate::support::count_admitted;

fn parse_rules(text: &str) -> Vec<Rule> {
    Rule::parse_list(text).unwrap()
}

fn build_limit(rules: &str) -> Limit {
    Limit::builder("a", &parse_rules(rules))
        .clock(&ManualClock::new())
        .build()
        .unwrap()
}

#[test]
fn new_rules_and_plans_keep_usage() {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let builder =
        || Limit::builder("a", &parse_rules("fixed-window 10/day")).clock(&ManualClock::new());
    for limit in [
        builder().build(),
        builder().host(directory.path().join("limits")).build(),
    ] {
        let limit = limit.unwrap();
        let pro = limit.plan("pro");
        assert_eq!(count_admitted(20, || pro.check("key")), 10);
        limit
            .set_rules(&parse_rules("fixed-window 15/day"))
            .unwrap();
        assert_eq!(count_admitted(20, || limit.check("key")), 5);
        limit
            .set_plan("pro", &parse_rules("fixed-window 22/day"))
            .unwrap();
        assert_eq!(count_admitted(20, || pro.check("key")), 7);

        assert!(
            limit
                .set_rules(&parse_rules("gcra 1/s; in-flight 1").repeat(2))
                .is_err()
        );
        assert!(pro.set_rules(&parse_rules("fixed-window 99/day")).is_err());
        assert_eq!(limit.usage("key").unwrap()[0].limit, 15);
    }
}

#[test]
fn the_mode_can_change() {
    let limit = build_limit("gcra 2/day");
    let admitted = [Mode::Block, Mode::Off, Mode::Enforce, Mode::Shadow].map(|mode| {
        limit.set_mode(mode).unwrap();
        assert_eq!(limit.mode(), mode);
        count_admitted(5, || limit.check("key"))
    });
    assert_eq!(admitted, [0, 5, 2, 5]);
}

#[test]
fn a_limit_from_a_file_cannot_be_changed_in_code() {
    let (registry, limit, _) = crate::create_limit("rules = 'gcra 2/day'");
    assert!(
        limit
            .set_mode(Mode::Off)
            .unwrap_err()
            .to_string()
            .contains("rules file")
    );
    assert!(limit.set_rules(&parse_rules("gcra 9/day")).is_err());
    assert!(Registry::default().register(&limit).is_err());
    assert_eq!(
        registry
            .register(&build_limit("gcra 1/s"))
            .unwrap_err()
            .kind(),
        RegistryErrorKind::InvalidArgument
    );
}

#[test]
fn a_registered_limit_has_metrics_and_the_admin_handler() {
    let limit = build_limit("gcra 2/day");
    let registry = Registry::new("limit.b.rules = 'gcra 1/s'").unwrap();
    registry.register(&limit).unwrap();
    registry.register(&limit).unwrap();
    assert_eq!(count_admitted(5, || limit.check("key")), 2);
    registry.reload("limit.c.rules = 'gcra 1/s'").unwrap();
    assert_eq!(
        ["allowed", "refused"].map(|outcome| get_outcome_count(&registry, outcome)),
        [2, 3]
    );
    assert!(registry.admin("").1.contains(r#""name":"a""#));
    assert!(
        registry
            .admin("limit=a&key=key")
            .1
            .contains(r#""limit":2,"used":2"#)
    );
    assert!(registry.require_limit("a").unwrap().is_same_limit(&limit));

    let error = registry.reload("limit.a.rules = 'gcra 1/s'").unwrap_err();
    assert!(error.to_string().contains("built in code"), "{error}");
}
