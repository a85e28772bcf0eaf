//! Keeps a limit's name in the catalog while the program has a handle on it.

use std::sync::Arc;

use super::catalog::Catalog;
use crate::registry::state::entry::Entry;
use crate::sync::lock;

/// A counted reference to a limit name, shared by one handle and its clones. An undefined name is
/// removed with its last reference.
pub(crate) struct NameReference {
    name: String,
    catalog: Arc<Catalog>,
}

impl NameReference {
    pub(crate) fn acquire(name: &str, catalog: &Arc<Catalog>) -> (Self, Arc<Entry>) {
        let mut contents = lock(&catalog.contents);
        lock(&catalog.names).add_reference(name);
        let entry = contents
            .limits
            .entry(name.into())
            .or_insert_with(|| Entry::new(name, &catalog.clock, catalog.host.clone()));
        let reference = Self {
            name: name.into(),
            catalog: catalog.clone(),
        };
        (reference, entry.clone())
    }
}

impl Drop for NameReference {
    fn drop(&mut self) {
        let mut contents = lock(&self.catalog.contents);
        let mut names = lock(&self.catalog.names);
        names.remove_reference(&self.name);
        if !names.is_needed(&self.name) {
            contents.limits.remove(&self.name);
        }
    }
}
