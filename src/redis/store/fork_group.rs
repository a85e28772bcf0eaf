//! The processes that share a store through `fork`.
//!
//! A child has none of the store's threads until its first call, so it would neither be counted as
//! a node nor learn the node count. A fork group therefore shares a page of memory. Each child adds
//! its process ID there when it is forked. Members that have threads register the others in Redis,
//! and store the last node count in the page for them.
//!
//! The page only raises counts, and guards no memory, so relaxed ordering is enough.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use crate::redis::script::generate_random;

/// A member is stored as its process ID times `PID_MULTIPLIER`, plus its state. Zero is a free
/// entry.
const PID_MULTIPLIER: u32 = 4;
/// The state of a process that was just forked. It may be about to call `exec`, so it is not
/// registered yet.
const NEW: u32 = 0;
/// The state of a process that has no store threads. Active members register it.
const IDLE: u32 = 1;
/// The state of a process that has its own store threads.
const ACTIVE: u32 = 2;

struct Page {
    /// One more than the number of nodes outside this group, or 0 if they have never been counted.
    other_nodes_plus_one: AtomicU64,
    members: [AtomicU32; 4000],
}

/// The pages of this process's first 256 stores. For further stores, a child is counted only from
/// its first call.
static PAGES: [AtomicPtr<Page>; 256] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

pub(super) struct ForkGroup {
    page: NonNull<Page>,
    id: u64,
    /// The node count that this process last stored in the page.
    last_node_count: AtomicU64,
}

// SAFETY: the page is all atomics.
unsafe impl Send for ForkGroup {}
// SAFETY: the page is all atomics.
unsafe impl Sync for ForkGroup {}

extern "C" fn register_after_fork() {
    for entry in &PAGES {
        // SAFETY: a page is removed from `PAGES` before it is unmapped, and the child has only this
        // thread.
        if let Some(page) = unsafe { entry.load(Acquire).as_ref() } {
            page.set_own_state(NEW);
        }
    }
}

fn is_alive(member: u32) -> bool {
    // SAFETY: `kill` takes no pointer, and signal 0 only checks that the process exists.
    let can_signal = unsafe { libc::kill((member / PID_MULTIPLIER).cast_signed(), 0) } == 0;
    let exists = can_signal || std::io::Error::last_os_error().raw_os_error() == Some(libc::EPERM);
    // A process that has called `exec` on another program, or is a zombie, is not a node.
    let read_executable = |pid: &str| std::fs::read_link(format!("/proc/{pid}/exe"));
    exists
        && match (
            read_executable("self"),
            read_executable(&(member / PID_MULTIPLIER).to_string()),
        ) {
            (Ok(own_path), Ok(member_path)) => own_path == member_path,
            (Ok(_), Err(error)) => error.kind() != std::io::ErrorKind::NotFound || !can_signal,
            (Err(_), _) => true,
        }
}

impl Page {
    fn find_own_entry(&self) -> Option<&AtomicU32> {
        let pid = std::process::id();
        self.members
            .iter()
            .find(|member| member.load(Relaxed) / PID_MULTIPLIER == pid)
    }

    fn set_own_state(&self, state: u32) {
        let member = std::process::id() * PID_MULTIPLIER + state;
        if let Some(entry) = self.find_own_entry() {
            entry.store(member, Relaxed);
            return;
        }
        for entry in &self.members {
            if entry.compare_exchange(0, member, Relaxed, Relaxed).is_ok() {
                return;
            }
        }
    }

    /// Returns each live member's entry and value, and frees the entries of processes that have
    /// exited.
    fn iter_live_members(&self) -> impl Iterator<Item = (&AtomicU32, u32)> {
        self.members
            .iter()
            .map(|entry| (entry, entry.load(Relaxed)))
            .filter(|&(entry, member)| {
                member != 0
                    && (is_alive(member)
                        || entry.compare_exchange(member, 0, Relaxed, Relaxed).is_err())
            })
    }
}

impl ForkGroup {
    pub(super) fn new() -> Option<Self> {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            // SAFETY: the handler only uses atomics.
            unsafe { libc::pthread_atfork(None, None, Some(register_after_fork)) };
        });
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing, and its zeros are a page with no
        // members.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), size_of::<Page>(), protection, flags, -1, 0) };
        let page = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)?;
        for entry in &PAGES {
            if entry
                .compare_exchange(ptr::null_mut(), page.as_ptr(), Release, Relaxed)
                .is_ok()
            {
                break;
            }
        }
        Some(Self {
            page,
            id: generate_random(),
            last_node_count: AtomicU64::new(0),
        })
    }

    fn get_page(&self) -> &Page {
        // SAFETY: the page stays mapped until `self` is dropped.
        unsafe { self.page.as_ref() }
    }

    /// Marks this process as one that registers itself, and returns the node count if the group
    /// knows it.
    pub(super) fn join(&self) -> Option<u64> {
        self.get_page().set_own_state(ACTIVE);
        Some(
            self.get_page()
                .other_nodes_plus_one
                .load(Relaxed)
                .checked_sub(1)?
                + self.count_members(),
        )
    }

    pub(super) fn count_members(&self) -> u64 {
        self.get_page().iter_live_members().count() as u64
    }

    /// Returns the names of the nodes that this process registers, with its own last. `node_count`
    /// is the latest count, which includes the nodes of the previous registration.
    pub(super) fn list_node_names(&self, node_count: u64) -> Vec<String> {
        let mut registered_count = 0;
        let mut node_names = Vec::new();
        let format_name = |pid: u32| format!("{:016x}-{pid}", self.id);
        for (entry, member) in self.get_page().iter_live_members() {
            match member % PID_MULTIPLIER {
                NEW => _ = entry.compare_exchange(member, member + IDLE, Relaxed, Relaxed),
                IDLE => node_names.push(format_name(member / PID_MULTIPLIER)),
                _ => {}
            }
            registered_count += u64::from(member % PID_MULTIPLIER != NEW);
        }
        // Until `node_count` changes, it lacks the members that are now registered for the first
        // time.
        if self.last_node_count.swap(node_count, Relaxed) != node_count {
            self.get_page()
                .other_nodes_plus_one
                .store(node_count.saturating_sub(registered_count) + 1, Relaxed);
        }
        node_names.push(format_name(std::process::id()));
        node_names
    }

    pub(super) fn leave(&self) {
        if let Some(entry) = self.get_page().find_own_entry() {
            entry.store(0, Relaxed);
        }
    }
}

impl Drop for ForkGroup {
    fn drop(&mut self) {
        self.leave();
        for entry in &PAGES {
            if entry
                .compare_exchange(self.page.as_ptr(), ptr::null_mut(), Relaxed, Relaxed)
                .is_ok()
            {
                break;
            }
        }
        // SAFETY: `new` mapped the page, and nothing refers to it any more.
        unsafe { libc::munmap(self.page.as_ptr().cast(), size_of::<Page>()) };
    }
}
