//! Exposes to the models the containers of `src/memory`, which are private to the crate.

use crate::memory::{self, pin};

pub struct Stack(memory::Stack<usize>);

impl Default for Stack {
    fn default() -> Self {
        Self(memory::Stack::new())
    }
}

impl Stack {
    pub fn push(&self, value: usize) {
        self.0.push(value);
    }

    pub fn take_all(&self) -> Vec<usize> {
        self.0.take_all().collect()
    }
}

pub struct Lazy<T>(memory::Lazy<T>);

impl<T: Send + Sync> Default for Lazy<T> {
    fn default() -> Self {
        Self(memory::Lazy::new())
    }
}

impl<T: Send + Sync> Lazy<T> {
    pub fn get_or_create(&self, create: impl FnOnce() -> T) -> &T {
        self.0.get_or_init(|| Some(create())).unwrap()
    }
}

pub struct Latest<T>(memory::Latest<T>);

impl<T: Send + Sync + 'static> Default for Latest<T> {
    fn default() -> Self {
        memory::register_current_thread();
        Self(memory::Latest::new())
    }
}

impl<T: Send + Sync + 'static> Latest<T> {
    pub fn set(&self, value: T) {
        self.0.set(value, &pin()).unwrap();
    }

    /// Calls `read` on any value, while pinned.
    pub fn read_value<R>(&self, read: impl FnOnce(&T) -> R) -> Option<R> {
        self.0.get(&pin()).map(read)
    }
}
