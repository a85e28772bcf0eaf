//! The settings for a host file's group and mode.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use limitry::Registry;

use crate::host::Host;

/// Returns the output of `id` with `option`, which describes this process's user.
fn query_id(option: &str) -> String {
    let output = Command::new("id").arg(option).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
fn the_group_and_the_mode_apply_to_new_and_existing_files() {
    let own_group: u32 = query_id("-g").parse().unwrap();
    // Root can assign any group, and another user only its own.
    let other_group = if query_id("-u") == "0" {
        54_321
    } else {
        own_group
    };
    let host = Host::new();
    for (fields, expected) in [
        ("mode = '0666'".into(), (own_group, 0o666)),
        (format!("group = {other_group}"), (other_group, 0o660)),
        (String::new(), (other_group, 0o660)),
        (
            format!("group = '{}'\nmode = '640'", query_id("-gn")),
            (own_group, 0o640),
        ),
    ] {
        Registry::new(host.create_rules(&fields)).unwrap();
        let metadata = fs::metadata(&host.path).unwrap();
        assert_eq!(
            (metadata.gid(), metadata.mode() & 0o777),
            expected,
            "{fields}"
        );
    }
}

#[test]
fn a_bad_group_or_mode_is_an_error_that_creates_no_file() {
    let host = Host::new();
    for (field, expected_text) in [
        ("group = 'no-such-group'", "no such group"),
        ("group = ''", "a group's name or number"),
        ("mode = 660", "octal permissions in quotes"),
        ("mode = '0460'", "the owner can read and write"),
        ("mode = '4770'", "nobody can execute"),
        ("mode = 'rw-rw----'", "such as \"0660\""),
    ] {
        let error = Registry::new(host.create_rules(field)).unwrap_err();
        assert!(error.to_string().contains(expected_text), "{error}");
        assert!(!host.path.exists());
    }
}

#[test]
fn a_foreign_file_keeps_its_mode() {
    let host = Host::new();
    fs::write(&host.path, "notes\n".repeat(100)).unwrap();
    let old_mode = fs::metadata(&host.path).unwrap().mode();
    assert!(Registry::new(host.create_rules("mode = '0606'")).is_err());
    assert_eq!(fs::metadata(&host.path).unwrap().mode(), old_mode);
}
