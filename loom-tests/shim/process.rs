//! Replaces `src/memory/process.rs`. Both fences are real ones, which is what the OS's fence
//! amounts to. A model can turn both off, and then nothing is collected.

use crossbeam_utils::CachePadded;
use loom_shim::HAS_PIN_FENCES;

use super::domain::{Domain, FIRST_EPOCH, ThreadRecord};
use crate::sync::{AtomicPtr, AtomicU64, SeqCst, fence};

/// The domain of one execution of a model. It frees its records, because loom creates a domain for
/// each of very many executions.
struct Execution(Domain);

impl Drop for Execution {
    fn drop(&mut self) {
        let records: Vec<*const ThreadRecord> =
            self.0.iter_records().map(std::ptr::from_ref).collect();
        for record in records {
            // SAFETY: `register` allocated the record, and the execution's threads have ended.
            drop(unsafe { super::Block::from_raw(record.cast_mut()) });
        }
    }
}

loom::lazy_static! {
    static ref EXECUTION: Execution = Execution(Domain {
        epoch: CachePadded::new(AtomicU64::new(FIRST_EPOCH)),
        records: AtomicPtr::new(std::ptr::null_mut()),
        garbage: super::Garbage::new(),
    });
}

loom::thread_local! {
    static RECORD: &'static ThreadRecord = get_domain().register();
}

pub(crate) fn register_current_thread() {
    get_record();
}

pub(super) fn get_domain() -> &'static Domain {
    &EXECUTION.0
}

pub(super) fn get_record() -> &'static ThreadRecord {
    RECORD.with(|record| *record)
}

pub(super) fn get_fenceless_record() -> Option<&'static ThreadRecord> {
    Some(get_record())
}

pub(super) fn fence_compiler_only() {
    run_reader_fence();
}

pub(super) fn run_reader_fence() {
    if HAS_PIN_FENCES.get() {
        fence(SeqCst);
    }
}

pub(super) fn run_collector_fence() -> bool {
    run_reader_fence();
    HAS_PIN_FENCES.get()
}

pub(crate) fn get_fork_count() -> u64 {
    0
}
