//! Races in the append-only map of templates, tables and calendars.

#![allow(unsafe_code)]

#[allow(dead_code)] // The models use a part of it.
#[path = "../../src/append_map.rs"]
mod shipped;

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use loom::sync::atomic::AtomicPtr;
use shipped::AppendMap;

use crate::{check_model, spawn_thread};

/// `once_cell::race::OnceBox` on loom's atomics. Its value is never freed.
pub struct OnceBox<T>(AtomicPtr<T>);

impl<T> Default for OnceBox<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> OnceBox<T> {
    pub fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> Option<&T> {
        // SAFETY: the pointer is null, or a box that is never freed.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn set(&self, value: Box<T>) -> Result<(), Box<T>> {
        let value = Box::into_raw(value);
        match self
            .0
            .compare_exchange(ptr::null_mut(), value, AcqRel, Acquire)
        {
            Ok(_) => Ok(()),
            // SAFETY: `value` was never shared.
            Err(_) => Err(unsafe { Box::from_raw(value) }),
        }
    }
}

#[test]
fn two_threads_insert_keys_with_one_hash() {
    check_model(4, || {
        let map = Arc::new(AppendMap::new());
        let insert_keys = |keys: [char; 2], thread_index: usize| {
            let map = map.clone();
            spawn_thread(move || {
                keys.map(|key| {
                    *map.get_or_insert(0, |&(other, _)| other == key, (key, thread_index))
                })
            })
        };
        let threads = [insert_keys(['a', 'b'], 0), insert_keys(['b', 'a'], 1)];
        let [[first_a, first_b], [second_b, second_a]] =
            threads.map(|thread| thread.join().unwrap());
        assert_eq!((first_a.0, first_b.0), ('a', 'b'));
        assert_eq!((first_a, first_b), (second_a, second_b));
        assert_eq!(map.iter().count(), 2);
    });
}
