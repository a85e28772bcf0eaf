//! Objects that are unlinked and wait to be freed.

use std::ptr;

use super::block::Block;
use crate::sync::hint::AtomicUsize;
use crate::sync::{Acquire, AtomicPtr, Relaxed, Release};

pub(super) struct Node {
    next: *mut Node,
    /// Threads that pinned this epoch or a later one cannot reach the object.
    pub(super) safe_epoch: Option<u64>,
    pub(super) bytes: usize,
    pub(super) object: *mut (),
    /// Drops `object` as a `Block` of its original type.
    pub(super) free: unsafe fn(*mut ()),
}

/// A stack that is pushed one node at a time and emptied in one swap, so it has no ABA problem.
pub(crate) struct Garbage {
    pub(super) top: AtomicPtr<Node>,
    /// The total size of the objects. This is only a statistic, so relaxed is enough.
    pub(super) bytes: AtomicUsize,
}

impl Garbage {
    pub(crate) fn new() -> Self {
        Self {
            top: AtomicPtr::new(ptr::null_mut()),
            bytes: AtomicUsize::new(0),
        }
    }

    pub(crate) fn get_byte_count(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Takes ownership of `object`, whose size is `bytes`, to drop it when no pinned thread can
    /// reach it.
    ///
    /// # Safety
    /// `object` must have come from `Block::into_raw`, be retired only once, and be unreachable for
    /// a thread that pins now.
    pub(crate) unsafe fn retire<T: Send + 'static>(&self, object: *mut T, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
        // SAFETY: the caller upholds this function's safety contract.
        let free = |object: *mut ()| drop(unsafe { Block::from_raw(object.cast::<T>()) });
        // With no memory even for the node, the object is leaked, which is better than an abort.
        if let Some(node) = Block::try_new(Node {
            next: ptr::null_mut(),
            safe_epoch: None,
            bytes,
            object: object.cast(),
            free,
        }) {
            self.push(node);
        }
    }

    pub(super) fn push(&self, node: Block<Node>) {
        let node = Block::into_raw(node);
        // The release pairs with the acquire in `take_all`.
        let _ = self.top.try_update(Release, Relaxed, |top| {
            // SAFETY: the node is not shared until this update succeeds.
            unsafe { (*node).next = top };
            Some(node)
        });
    }

    pub(super) fn take_all(&self) -> impl Iterator<Item = Block<Node>> + use<> {
        let mut next = self.top.swap(ptr::null_mut(), Acquire);
        std::iter::from_fn(move || {
            if next.is_null() {
                return None;
            }
            // SAFETY: the swap has made this thread the only owner of the nodes, which `push`
            // leaked.
            let node = unsafe { Block::from_raw(next) };
            next = node.next;
            Some(node)
        })
    }
}

impl Drop for Garbage {
    fn drop(&mut self) {
        for node in self.take_all() {
            // SAFETY: readers borrow the structure that owns this garbage, so none is left.
            unsafe { (node.free)(node.object) };
        }
    }
}
