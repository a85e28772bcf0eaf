//! The pool of small blocks and the runs of pages, by themselves. A page has four lines, and a
//! region four pages.

#![allow(unsafe_code)]

#[path = "../../src/memory/runs.rs"]
mod runs;
#[path = "../../src/memory/pool.rs"]
mod shipped;

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::{NonNull, null_mut};
use std::rc::Rc;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use runs::{Pages, Runs};
use shipped::{CACHE_LINE_BYTES, Pool};

use crate::check_model;
use crate::sync::AtomicPtr;

const PAGE_BYTES: usize = 4 * CACHE_LINE_BYTES;
const REGION_PAGES: usize = 4;

#[derive(Default)]
struct Memory {
    mappings: Vec<(*mut u8, Layout)>,
    /// Loom reports two uses of a line that are not ordered.
    lines: HashMap<usize, Rc<UnsafeCell<()>>>,
    lines_in_use: Vec<usize>,
}

std::thread_local! {
    /// Loom runs all of a model's threads on one OS thread.
    static MEMORY: RefCell<Memory> = RefCell::default();
}

fn iter_lines(start: NonNull<u8>, bytes: usize) -> impl Iterator<Item = usize> {
    (start.addr().get()..)
        .step_by(CACHE_LINE_BYTES)
        .take(bytes / CACHE_LINE_BYTES)
}

fn write_line(line: usize) {
    let cell = MEMORY.with_borrow_mut(|memory| {
        assert!(
            !memory.lines_in_use.contains(&line),
            "line {line:#x} is already in use"
        );
        memory
            .lines
            .entry(line)
            .or_insert_with(|| Rc::new(UnsafeCell::new(())))
            .clone()
    });
    cell.with_mut(|_| ());
}

struct CheckedPages;

impl Pages for CheckedPages {
    fn get_page_size() -> usize {
        PAGE_BYTES
    }

    fn map(bytes: usize) -> Option<NonNull<u8>> {
        let layout = Layout::from_size_align(bytes, PAGE_BYTES).unwrap();
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(layout) };
        MEMORY.with_borrow_mut(|memory| memory.mappings.push((start, layout)));
        NonNull::new(start)
    }

    unsafe fn unmap(start: NonNull<u8>, bytes: usize) {
        let mapping = (
            start.as_ptr(),
            Layout::from_size_align(bytes, PAGE_BYTES).unwrap(),
        );
        MEMORY.with_borrow_mut(|memory| {
            let index = memory.mappings.iter().position(|&other| other == mapping);
            memory
                .mappings
                .remove(index.expect("unmap takes an entire mapping"));
        });
        // SAFETY: `map` allocated the memory, with that layout.
        unsafe { dealloc(mapping.0, mapping.1) };
    }

    unsafe fn discard(start: NonNull<u8>, bytes: usize) {
        iter_lines(start, bytes).for_each(write_line);
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { start.write_bytes(0, bytes) };
    }
}

/// Writes the `bytes` at `start`, and marks them as in use until `work` has run.
fn use_memory_during(start: NonNull<u8>, bytes: usize, work: impl FnOnce()) {
    for line in iter_lines(start, bytes) {
        write_line(line);
        MEMORY.with_borrow_mut(|memory| memory.lines_in_use.push(line));
    }
    work();
    MEMORY.with_borrow_mut(|memory| {
        memory
            .lines_in_use
            .retain(|&line| iter_lines(start, bytes).all(|own| own != line))
    });
}

fn use_block(pool: &Pool<CheckedPages>, count: usize) {
    let block = pool.allocate(count * CACHE_LINE_BYTES).unwrap();
    use_memory_during(block, count * CACHE_LINE_BYTES, || ());
    // SAFETY: the block came from `allocate`, with that size.
    unsafe { pool.free(block, count * CACHE_LINE_BYTES) };
}

fn use_run(runs: &Runs<CheckedPages>, pages: usize, work: impl FnOnce()) {
    let run = runs.allocate(pages * PAGE_BYTES).unwrap();
    // SAFETY: the run belongs to this thread until it is freed, and has that size.
    unsafe {
        assert_eq!(
            run.add(pages * PAGE_BYTES - 1).replace(1),
            0,
            "a page that was not zeroed"
        );
        use_memory_during(run, pages * PAGE_BYTES, work);
        runs.free(run, pages * PAGE_BYTES);
    }
}

/// Asserts that no page has leaked, by allocating each region entirely. Then frees the model's
/// memory.
fn assert_all_vacant(runs: &Runs<CheckedPages>) {
    let mappings = || MEMORY.with_borrow(|memory| memory.mappings.len());
    let old_mapping_count = mappings();
    for _ in 0..old_mapping_count {
        _ = runs.allocate(REGION_PAGES * PAGE_BYTES).unwrap();
    }
    let new_mapping_count = mappings();
    for (start, layout) in MEMORY.take().mappings {
        // SAFETY: `map` allocated the mapping, and it is not used again.
        unsafe { dealloc(start, layout) };
    }
    assert_eq!(
        new_mapping_count, old_mapping_count,
        "some pages have leaked"
    );
}

#[test]
fn a_page_is_closed_and_used_again_while_its_blocks_are_freed() {
    check_model(3, || {
        let pool = Arc::new(Pool {
            cursor: AtomicPtr::new(null_mut()),
            runs: Runs::new(),
        });
        // This creates the first region, since the race for that has a model of its own.
        use_run(&pool.runs, 1, || ());
        let workers = [[1, 2], [2, 2]].map(|counts| {
            let pool = pool.clone();
            loom::thread::spawn(move || {
                for count in counts {
                    use_block(&pool, count);
                }
            })
        });
        for worker in workers {
            worker.join().unwrap();
        }
        // This closes the last page.
        use_block(&pool, 3);
        assert_all_vacant(&pool.runs);
    });
}

#[test]
fn runs_are_taken_and_freed_while_regions_are_added() {
    check_model(3, || {
        let runs = Arc::new(Runs::new());
        let other = runs.clone();
        // Three pages and two do not fit one region.
        let worker = loom::thread::spawn(move || use_run(&other, 2, || use_run(&other, 1, || ())));
        use_run(&runs, 3, || ());
        use_run(&runs, 1, || ());
        worker.join().unwrap();
        assert_all_vacant(&runs);
    });
}
