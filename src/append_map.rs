//! A hash trie whose values are never removed, so references to them stay valid.
//!
//! A value is in the first node on its hash's path that was empty when it was inserted. Each link
//! is set once, by a [`OnceBox`], so neither a lookup nor an insert takes a lock.

use std::iter;

use crate::sync::OnceBox;

/// Each level of the trie is selected by this many bits of a hash.
const LEVEL_BITS: u32 = 2;

pub(crate) struct AppendMap<V> {
    root: OnceBox<Node<V>>,
}

struct Node<V> {
    hash: u64,
    children: [OnceBox<Node<V>>; 1 << LEVEL_BITS],
    value: V,
}

impl<V> Node<V> {
    /// Returns the child link that the low bits of `path` select, and rotates the next bits there.
    #[inline(always)]
    fn descend(&self, path: &mut u64) -> &OnceBox<Self> {
        let link = &self.children[*path as usize % self.children.len()];
        *path = path.rotate_right(LEVEL_BITS);
        link
    }
}

impl<V> Default for AppendMap<V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<V> AppendMap<V> {
    pub(crate) fn new() -> Self {
        Self {
            root: OnceBox::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.root.get().is_none()
    }

    /// Returns the value that has `hash` and satisfies `is_match`.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64, is_match: impl Fn(&V) -> bool) -> Option<&V> {
        let mut path = hash;
        let mut node = self.root.get()?;
        while node.hash != hash || !is_match(&node.value) {
            node = node.descend(&mut path).get()?;
        }
        Some(&node.value)
    }

    /// Returns the value that has `hash` and satisfies `is_match`. If there is none, inserts
    /// `value`, which must satisfy it.
    pub(crate) fn get_or_insert(&self, hash: u64, is_match: impl Fn(&V) -> bool, value: V) -> &V {
        debug_assert!(is_match(&value));
        let mut new_node = Some(Box::new(Node {
            hash,
            children: Default::default(),
            value,
        }));
        let mut path = hash;
        let mut link = &self.root;
        loop {
            new_node = new_node.and_then(|node| link.set(node).err());
            let node = link.get().expect("this thread or another has set the link");
            if node.hash == hash && is_match(&node.value) {
                return &node.value;
            }
            link = node.descend(&mut path);
        }
    }

    /// Returns every value, in no particular order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &V> + Clone {
        let mut unvisited = Vec::from_iter(self.root.get());
        iter::from_fn(move || {
            let node = unvisited.pop()?;
            unvisited.extend(node.children.iter().filter_map(OnceBox::get));
            Some(&node.value)
        })
    }

    /// Returns the values on one `path` from the root, whose number is logarithmic in the map's
    /// size. Consecutive numbers as paths reach every value.
    pub(crate) fn iter_path(&self, mut path: u64) -> impl Iterator<Item = &V> {
        iter::successors(self.root.get(), move |node| node.descend(&mut path).get())
            .map(|node| &node.value)
    }
}

#[cfg(all(test, not(limitry_loom)))]
mod tests {
    use super::*;

    #[test]
    fn concurrent_inserts_of_one_key_return_one_value() {
        let map = AppendMap::new();
        // Keys that are equal modulo 50 have the same hash.
        let insert_all = |thread_index: usize| -> Vec<usize> {
            let insert = |key: u64| {
                let is_match = |&(other, _): &(u64, usize)| other == key;
                map.get_or_insert(key % 50, is_match, (key, thread_index)).1
            };
            (0..500).map(insert).collect()
        };
        let [first, second] = std::thread::scope(|scope| {
            [0, 1]
                .map(|thread_index| scope.spawn(move || insert_all(thread_index)))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(first, second);
        assert_eq!(map.iter().count(), 500);
        assert!(map.find(7, |&(key, _)| key == 57).is_some());
        assert!(map.find(7, |&(key, _)| key == 557).is_none());
    }
}
