//! The kind of each `RegistryError`.

use limitry::{Registry, RegistryError, RegistryErrorKind};

use crate::host::Host;

const RULES: &str = "limit.a.rules = 'gcra 1/s'\n";

#[track_caller]
fn assert_kind<T: std::fmt::Debug>(result: Result<T, RegistryError>, expected: RegistryErrorKind) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), expected, "{error}");
    assert_eq!(
        error.is_system_error(),
        expected == RegistryErrorKind::System
    );
}

#[test]
fn a_load_error_has_the_kind_of_its_cause() {
    for rules in ["", "[limit", "limit.a.rules = 'gcra'"] {
        assert_kind(Registry::new(rules), RegistryErrorKind::InvalidRules);
    }
    let directory = tempfile::tempdir().unwrap();
    assert_kind(
        Registry::watch(directory.path().join("missing.toml")),
        RegistryErrorKind::FileNotFound,
    );
    assert_kind(Registry::watch(directory.path()), RegistryErrorKind::System);

    let overrides: String = (0..700)
        .map(|key| format!("limit.a.overrides.{key} = 'gcra {}/h'\n", 100 + key))
        .collect();
    let host = Host::new();
    assert_kind(
        Registry::new(format!("{RULES}{overrides}{}", host.create_rules(""))),
        RegistryErrorKind::HostCapacity,
    );
}

#[test]
fn a_lookup_or_reload_error_has_the_kind_of_its_cause() {
    let registry = Registry::new(RULES).unwrap();
    let _limit = registry.limit("a");
    assert_kind(registry.require_limit("b"), RegistryErrorKind::UnknownLimit);
    assert_kind(
        registry.reset_by_name("a", "hex:f", None),
        RegistryErrorKind::InvalidArgument,
    );
    assert_kind(registry.reload("[limit]"), RegistryErrorKind::LimitInUse);
    assert_kind(
        registry.reload(format!("{RULES}{}", Host::new().create_rules(""))),
        RegistryErrorKind::HostChanged,
    );
    registry.close();
    assert_kind(registry.reload(RULES), RegistryErrorKind::Closed);
}
