//! A lock-free stack in the pool. The stack is pushed one value at a time and emptied in one swap,
//! so it has no ABA problem.

use std::marker::PhantomData;
use std::ptr;

use super::Block;
use crate::sync::{Acquire, AtomicPtr, Relaxed, Release};

struct Node<T> {
    value: T,
    next: *mut Node<T>,
}

pub(crate) struct Stack<T: Copy> {
    top: AtomicPtr<Node<T>>,
    values: PhantomData<T>,
}

impl<T: Copy> Stack<T> {
    pub(crate) fn new() -> Self {
        Self {
            top: AtomicPtr::new(ptr::null_mut()),
            values: PhantomData,
        }
    }

    /// Pushes `value`. Aborts the process if there is no memory, as a `Vec` would.
    pub(crate) fn push(&self, value: T) {
        let node = Block::new(Node {
            value,
            next: ptr::null_mut(),
        })
        .into_raw();
        // The release pairs with the acquire in `take_all`.
        let _ = self.top.try_update(Release, Relaxed, |top| {
            // SAFETY: the node is not shared until this update succeeds.
            unsafe { (*node).next = top };
            Some(node)
        });
    }

    /// Removes all values, and returns them, the newest first. Those that the iterator does not
    /// reach are leaked.
    pub(crate) fn take_all(&self) -> impl Iterator<Item = T> + use<T> {
        let mut next = self.top.swap(ptr::null_mut(), Acquire);
        std::iter::from_fn(move || {
            // SAFETY: the swap has made this thread the only owner of the nodes, which `push`
            // leaked.
            let node = (!next.is_null()).then(|| unsafe { Block::from_raw(next) })?;
            next = node.next;
            Some(node.value)
        })
    }
}

impl<T: Copy> Drop for Stack<T> {
    fn drop(&mut self) {
        self.take_all().for_each(drop);
    }
}
