//! A host file is copied, to restore it, while another process goes on using it.

use std::sync::Arc;

use limitry_loom::{Operation, Process};

use crate::stopped::stop_at_each_step;
use crate::{Fixture, check_model, create_fixture};

const RULE: &str = "sliding-window 9/h";

/// Key 0 has used two tokens in two slices, so its record has a body.
fn create_host() -> Arc<Fixture<Process>> {
    let host = create_fixture(|clock| Process::new(&[RULE], 3, clock));
    for millis in [0, 400_000] {
        assert!(
            host.set_time(millis)
                .limiter
                .run(0, 0, Operation::Check(1))
                .is_allowed()
        );
    }
    host
}

/// Uses a token under a rule that is new to the file, which replaces the key's body.
fn consume_under_new_rule(host: &Fixture<Process>) {
    let process = host.limiter.start_another(&["sliding-window 10/h"]);
    assert!(process.run(0, 0, Operation::Check(1)).is_allowed());
}

/// The copy has the two earlier tokens, and may have the concurrent one.
fn verify_copy(host: &Fixture<Process>) {
    let remaining = host
        .limiter
        .start_on_copy(&[RULE])
        .run(0, 0, Operation::Peek(0))
        .remaining();
    assert!((6..=7).contains(&remaining), "{remaining}");
}

#[test]
fn a_file_is_copied_while_a_body_is_replaced() {
    check_model(1, || {
        let host = create_host();
        let writer = host.spawn(consume_under_new_rule);
        verify_copy(&host);
        writer.join().unwrap();
    });
}

#[test]
fn a_copy_is_stopped_at_each_step() {
    stop_at_each_step(create_host, [verify_copy, consume_under_new_rule, |_| {}]);
}

#[test]
fn a_file_is_copied_while_a_writer_is_stopped() {
    stop_at_each_step(create_host, [consume_under_new_rule, verify_copy, |_| {}]);
}
