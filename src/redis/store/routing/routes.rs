//! Which primary has which slot.

use std::ops::RangeInclusive;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::redis::script::{SLOT_COUNT, get_slot};
use crate::redis::store::connection::Address;

/// Which keys a script call may have beside a limit's key, if no other call needs to find them
/// without that key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::redis::store) enum ExtraKeys {
    /// A proxy refuses any call that has several keys.
    None,
    SameSlot,
    Any,
}

#[derive(Clone)]
pub(in crate::redis::store) enum Layout {
    /// One address has every key. `can_mix_keys` is false for a proxy that distributes keys among
    /// shards.
    Single {
        address: Address,
        can_mix_keys: bool,
        extra_keys: ExtraKeys,
    },
    Cluster(Vec<(Address, RangeInclusive<u16>)>),
}

/// For each cluster slot, whether one primary owns it. Empty if the servers are not a cluster.
pub(in crate::redis::store) struct Slots(Vec<bool>);

impl Slots {
    pub(in crate::redis::store) const ALL: Self = Self(Vec::new());

    pub(in crate::redis::store) fn contains(&self, slot: u16) -> bool {
        self.0
            .get(usize::from(slot))
            .is_none_or(|&is_owned| is_owned)
    }

    /// Returns the first of `create_name(0)`, `create_name(1)` and so on whose slot this primary
    /// owns.
    pub(in crate::redis::store) fn find_owned_key(
        &self,
        create_name: impl Fn(usize) -> Vec<u8>,
    ) -> Vec<u8> {
        let max_attempts = if self.0.contains(&true) {
            16 * SLOT_COUNT
        } else {
            0
        };
        (0..max_attempts)
            .map(&create_name)
            .find(|key| self.0[usize::from(get_slot(key))])
            .unwrap_or_else(|| create_name(0))
    }
}

/// Maps cluster slots to links. `L` is the link to one primary.
pub(in crate::redis::store) struct Routes<L>(RwLock<Table<L>>);

struct Table<L> {
    links: Vec<(Address, Arc<L>)>,
    /// For each slot, an index into `links`. Empty unless the servers are a cluster.
    owners: Vec<u16>,
    can_mix_keys: bool,
    extra_keys: ExtraKeys,
    is_closed: bool,
}

impl<L> Table<L> {
    const EMPTY: Self = Self {
        links: Vec::new(),
        owners: Vec::new(),
        can_mix_keys: false,
        extra_keys: ExtraKeys::None,
        is_closed: false,
    };

    fn find_index(&self, address: &Address) -> Option<usize> {
        self.links
            .iter()
            .position(|(link_address, _)| link_address == address)
    }

    fn find_or_open(
        &mut self,
        address: &Address,
        open: impl FnOnce() -> Option<Arc<L>>,
    ) -> Option<usize> {
        if self.find_index(address).is_none() && !self.is_closed {
            self.links.push((address.clone(), open()?));
        }
        self.find_index(address)
    }

    fn assign_slots(&mut self, slots: RangeInclusive<u16>, index: usize) {
        self.owners.resize(SLOT_COUNT, 0);
        self.can_mix_keys = false;
        self.extra_keys = ExtraKeys::SameSlot;
        for slot in slots {
            self.owners[usize::from(slot) % SLOT_COUNT] = index as u16;
        }
    }
}

impl<L> Routes<L> {
    pub(in crate::redis::store) fn new() -> Self {
        Self(RwLock::new(Table::EMPTY))
    }

    fn read(&self) -> RwLockReadGuard<'_, Table<L>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table<L>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(in crate::redis::store) fn is_cluster(&self) -> bool {
        !self.read().owners.is_empty()
    }

    /// Whether different keys may share a script call.
    pub(in crate::redis::store) fn can_mix_keys(&self) -> bool {
        self.read().can_mix_keys
    }

    pub(in crate::redis::store) fn disable_key_mixing(&self) {
        let mut table = self.write();
        table.can_mix_keys = false;
        table.extra_keys = table.extra_keys.min(ExtraKeys::SameSlot);
    }

    pub(in crate::redis::store) fn get_extra_keys(&self) -> ExtraKeys {
        self.read().extra_keys
    }

    pub(in crate::redis::store) fn get_links(&self) -> Vec<Arc<L>> {
        self.read()
            .links
            .iter()
            .map(|(_, link)| link.clone())
            .collect()
    }

    pub(in crate::redis::store) fn with_link<T>(
        &self,
        slot: u16,
        visit: impl FnOnce(&Arc<L>) -> T,
    ) -> Option<T> {
        let table = self.read();
        let index = table
            .owners
            .get(usize::from(slot))
            .map_or(0, |&owner| owner.into());
        table.links.get(index).map(|(_, link)| visit(link))
    }

    pub(in crate::redis::store) fn get_slots(&self, address: &Address) -> Slots {
        let table = self.read();
        let index = table.find_index(address);
        Slots(
            table
                .owners
                .iter()
                .map(|&owner| Some(owner.into()) == index)
                .collect(),
        )
    }

    /// Returns the link to `address`, which `open` creates if there is none. A `slot` that has
    /// moved there is assigned to it.
    pub(in crate::redis::store) fn get_or_open_link(
        &self,
        address: &Address,
        slot: Option<u16>,
        open: impl FnOnce() -> Option<Arc<L>>,
    ) -> Option<Arc<L>> {
        let mut table = self.write();
        let index = table.find_or_open(address, open)?;
        if let Some(slot) = slot {
            table.assign_slots(slot..=slot, index);
        }
        Some(table.links[index].1.clone())
    }

    /// Keeps the links that are in `layout`, opens the missing ones with `open`, and returns those
    /// removed. `None` closes the routes permanently.
    pub(in crate::redis::store) fn set_layout(
        &self,
        layout: Option<&Layout>,
        open: impl Fn(&Address) -> Option<Arc<L>>,
    ) -> Vec<Arc<L>> {
        let mut table = self.write();
        let mut next = Table {
            is_closed: table.is_closed || layout.is_none(),
            ..Table::EMPTY
        };
        let link = |address| {
            table
                .find_index(address)
                .map(|index| table.links[index].1.clone())
                .or_else(|| open(address))
        };
        match layout {
            Some(Layout::Single {
                address,
                can_mix_keys,
                extra_keys,
            }) => {
                next.extra_keys = *extra_keys;
                next.can_mix_keys =
                    next.find_or_open(address, || link(address)).is_some() && *can_mix_keys;
            }
            Some(Layout::Cluster(ranges)) => {
                for (address, slots) in ranges {
                    if let Some(index) = next.find_or_open(address, || link(address)) {
                        next.assign_slots(slots.clone(), index);
                    }
                }
            }
            None => {}
        }
        let old = std::mem::replace(&mut *table, next).links.into_iter();
        old.filter(|(address, _)| table.find_index(address).is_none())
            .map(|(_, link)| link)
            .collect()
    }
}
