//! Caches a handle for each of a limit's plan names.

use std::hash::BuildHasher;
use std::sync::OnceLock;

use crate::registry::state::plan_numbers::UNNUMBERED_PLAN;

/// A hash trie of one limit handle's plan handles. Nodes are never removed, so references stay
/// valid and reads need no lock.
pub(super) struct PlanHandles<Handle> {
    root: OnceLock<Box<TrieNode<Handle>>>,
    unnumbered: OnceLock<Box<Handle>>,
}

struct TrieNode<Handle> {
    name: Box<str>,
    handle: Handle,
    /// The next two bits of a name's hash select the child.
    next: [OnceLock<Box<TrieNode<Handle>>>; 4],
}

impl<Handle> PlanHandles<Handle> {
    pub(super) fn new() -> Self {
        Self {
            root: OnceLock::new(),
            unnumbered: OnceLock::new(),
        }
    }

    /// Returns the handle for the plan `name`. If there is none yet, calls `get_number` and then
    /// `create_handle`.
    #[inline]
    pub(super) fn get_or_insert(
        &self,
        name: &str,
        get_number: impl FnOnce() -> Option<usize>,
        create_handle: impl Fn(usize) -> Handle,
    ) -> &Handle {
        let mut hash = foldhash::fast::FixedState::default().hash_one(name);
        let mut link = &self.root;
        let number = std::cell::LazyCell::new(get_number);
        loop {
            let node = match link.get() {
                Some(node) => node,
                None => match *number {
                    Some(number) => {
                        let handle = create_handle(number);
                        link.get_or_init(|| {
                            Box::new(TrieNode {
                                name: name.into(),
                                handle,
                                next: Default::default(),
                            })
                        })
                    }
                    None => {
                        return self
                            .unnumbered
                            .get_or_init(|| create_handle(UNNUMBERED_PLAN).into());
                    }
                },
            };
            if *node.name == *name {
                return &node.handle;
            }
            link = &node.next[hash as usize % 4];
            hash = hash.rotate_right(2);
        }
    }
}
