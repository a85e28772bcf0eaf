//! The process-wide state of reclamation: the one domain, each thread's record, and the two fences.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use crossbeam_utils::CachePadded;
use once_cell::race::OnceBox;

use super::Garbage;
use super::domain::{Domain, FIRST_EPOCH, ThreadRecord};
use crate::sync::{AtomicBool, AtomicPtr, AtomicU64, Relaxed, SeqCst, compiler_fence, fence, hint};

static DOMAIN: Domain = Domain {
    epoch: CachePadded::new(AtomicU64::new(FIRST_EPOCH)),
    records: AtomicPtr::new(ptr::null_mut()),
    garbage: Garbage {
        top: AtomicPtr::new(ptr::null_mut()),
        bytes: hint::AtomicUsize::new(0),
    },
};

/// The fork count. Written only in a new child process, which has one thread.
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);

/// Returns the number of forks between this process and the one that first used the library.
pub(crate) fn get_fork_count() -> u64 {
    FORK_COUNT.load(Relaxed)
}

thread_local! {
    static RECORD: Cell<Option<&'static ThreadRecord>> = const { Cell::new(None) };
    /// The calling thread's record if the OS fences readers, and otherwise `None`.
    static FENCELESS_RECORD: Cell<Option<&'static ThreadRecord>> = const { Cell::new(None) };
}

struct ProcessState {
    /// Releases a record when its thread ends. Registering a `thread_local!` destructor would take
    /// the dynamic loader's lock.
    exit_key: libc::pthread_key_t,
    /// False if `exit_key` could not be created, and once it is deleted. This flag guards no
    /// memory.
    has_exit_key: AtomicBool,
    /// Whether the OS fences readers for the collector. This flag changes only in a new child,
    /// which has one thread.
    has_os_fence: AtomicBool,
}

/// Registers the calling thread, as its first pin would. In a process that has threads, the first
/// registration takes some milliseconds in the kernel, so constructors call this.
pub(crate) fn register_current_thread() {
    get_record();
}

static PROCESS: OnceBox<ProcessState> = OnceBox::new();

fn get_process_state() -> &'static ProcessState {
    PROCESS.get_or_init(|| {
        let mut key = 0;
        // SAFETY: `key` is valid for the write, and the handlers may run any number of times.
        let has_key = unsafe {
            libc::pthread_atfork(None, None, Some(handle_fork_in_child));
            libc::atexit(handle_unload);
            libc::pthread_key_create(&raw mut key, Some(handle_thread_exit)) == 0
        };
        Box::new(ProcessState {
            exit_key: key,
            has_exit_key: AtomicBool::new(has_key),
            has_os_fence: AtomicBool::new(os::register()),
        })
    })
}

extern "C" fn handle_fork_in_child() {
    FORK_COUNT.fetch_add(1, Relaxed);
    DOMAIN.release_other_records(RECORD.get());
    // Under some kernels, such as gVisor, a child does not inherit the registration. If it cannot
    // have its own, readers fence for themselves from here on, and this thread is the only one to
    // update.
    if let Some(process) = PROCESS.get()
        && process.has_os_fence.load(Relaxed)
        && !os::register()
    {
        process.has_os_fence.store(false, Relaxed);
        FENCELESS_RECORD.take();
    }
}

/// Runs at `exit`, and at the `dlclose` of a plugin that holds this code, after which a thread that
/// ends must not call into it.
extern "C" fn handle_unload() {
    if get_process_state().has_exit_key.swap(false, Relaxed) {
        // SAFETY: the key was created, and is deleted once.
        unsafe { libc::pthread_key_delete(get_process_state().exit_key) };
    }
}

extern "C" fn handle_thread_exit(_: *mut c_void) {
    FENCELESS_RECORD.take();
    if let Some(record) = RECORD.take() {
        record.release();
    }
}

#[inline(always)]
pub(super) fn get_domain() -> &'static Domain {
    &DOMAIN
}

#[inline(always)]
pub(super) fn get_record() -> &'static ThreadRecord {
    RECORD.get().unwrap_or_else(register_thread)
}

#[inline(always)]
pub(super) fn get_fenceless_record() -> Option<&'static ThreadRecord> {
    FENCELESS_RECORD.get()
}

/// The reader's half of a fence whose other half the OS runs.
#[inline(always)]
pub(super) fn fence_compiler_only() {
    compiler_fence(SeqCst);
}

#[cold]
fn register_thread() -> &'static ThreadRecord {
    let record = DOMAIN.register();
    RECORD.set(Some(record));
    FENCELESS_RECORD.set(
        get_process_state()
            .has_os_fence
            .load(Relaxed)
            .then_some(record),
    );
    if get_process_state().has_exit_key.load(Relaxed) {
        // SAFETY: the key was created, and its destructor ignores the value.
        unsafe {
            libc::pthread_setspecific(get_process_state().exit_key, ptr::from_ref(record).cast())
        };
    }
    record
}

#[inline(always)]
pub(super) fn run_reader_fence() {
    if get_fenceless_record().is_some() {
        fence_compiler_only()
    } else {
        fence(SeqCst)
    }
}

/// Pairs with every [`run_reader_fence`]. Returns false if the system call failed, and then nothing
/// may be freed.
pub(super) fn run_collector_fence() -> bool {
    fence(SeqCst);
    // A process that was copied without `fork`'s handlers may have lost its registration.
    !get_process_state().has_os_fence.load(Relaxed) || os::fence_all_threads() || os::register()
}

#[cfg(target_os = "linux")]
mod os {
    fn membarrier(command: libc::c_int) -> bool {
        // SAFETY: the call takes no pointer.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
    }

    /// Registers the process for `membarrier`, and then fences all threads to verify that it works.
    pub(super) fn register() -> bool {
        membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) && fence_all_threads()
    }

    pub(super) fn fence_all_threads() -> bool {
        membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    pub(super) fn register() -> bool {
        false
    }

    pub(super) fn fence_all_threads() -> bool {
        false
    }
}
