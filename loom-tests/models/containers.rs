//! Races in the containers of `src/memory`.

#![allow(unsafe_code)]

use std::sync::Arc;

use limitry_loom::containers::{Latest, Lazy, Stack};
use loom::cell::UnsafeCell;
use loom::thread;

use crate::check_model;

/// Plain memory. Loom reports an access that is not ordered with its creation, a write or its drop.
struct Payload(UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and checks each access.
unsafe impl Sync for Payload {}

impl Payload {
    fn new(value: usize) -> Self {
        Self(UnsafeCell::new(value))
    }

    fn get_value(&self) -> usize {
        // SAFETY: loom checks the access.
        self.0.with(|value| unsafe { *value })
    }

    fn set_value(&self, new_value: usize) {
        // SAFETY: loom checks the access.
        self.0.with_mut(|value| unsafe { *value = new_value });
    }
}

impl Drop for Payload {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.set_value(0);
        }
    }
}

#[test]
fn a_stack_is_emptied_during_two_pushes() {
    check_model(4, || {
        let shared = Arc::new((Stack::default(), [0, 0].map(Payload::new)));
        let producers = [0, 1].map(|index| {
            let shared = shared.clone();
            thread::spawn(move || {
                shared.1[index].set_value(index + 1);
                shared.0.push(index);
            })
        });
        let (stack, payloads) = &*shared;
        let take_values = || {
            stack
                .take_all()
                .into_iter()
                .map(|index| payloads[index].get_value())
        };
        let mut values: Vec<_> = take_values().collect();
        for producer in producers {
            producer.join().unwrap();
        }
        values.extend(take_values());
        values.sort_unstable();
        assert_eq!(values, [1, 2]);
    });
}

#[test]
fn two_threads_create_a_lazy_value() {
    check_model(4, || {
        let lazy = Arc::new(Lazy::default());
        let shared = lazy.clone();
        let other = thread::spawn(move || shared.get_or_create(|| Payload::new(1)).get_value());
        let own_value = lazy.get_or_create(|| Payload::new(2)).get_value();
        assert_eq!(own_value, other.join().unwrap());
    });
}

#[test]
fn the_latest_value_is_replaced_while_it_is_read() {
    check_model(3, || {
        let latest = Arc::new(Latest::default());
        latest.set(Payload::new(1));
        let shared = latest.clone();
        let reader = thread::spawn(move || shared.read_value(Payload::get_value));
        // A value is freed by the collection after that of its own replacement.
        for value in 2..=3 {
            latest.set(Payload::new(value));
        }
        assert!(matches!(reader.join().unwrap(), Some(1..=3)));
    });
}
