//! Loom's atomics, with a way to stop a thread just before any one of its atomic operations.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

pub use loom::sync::atomic::fence;
use loom::thread::ThreadId;

struct Stop {
    thread: ThreadId,
    steps_left: usize,
    action: Box<dyn FnOnce()>,
}

// Loom runs all of a model's threads on one real thread, so this is shared within a model.
std::thread_local! {
    static STOP: RefCell<Option<Stop>> = const { RefCell::new(None) };
    static HAS_STOP: Cell<bool> = const { Cell::new(false) };
    /// If false, a pin has no fence and no garbage is collected.
    pub static HAS_PIN_FENCES: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work`, and `action` after its first `steps` atomic operations. Returns whether it got that
/// far.
pub fn stop_after(steps: usize, action: impl FnOnce() + 'static, work: impl FnOnce()) -> bool {
    STOP.set(Some(Stop {
        thread: loom::thread::current().id(),
        steps_left: steps,
        action: Box::new(action),
    }));
    HAS_STOP.set(true);
    work();
    HAS_STOP.set(false);
    STOP.take().is_none()
}

/// Counts one atomic operation of the current thread, and runs the stop's action if it is due.
fn count_step() {
    if !HAS_STOP.get() {
        return;
    }
    let is_reached = |stop: &mut Stop| {
        if stop.thread != loom::thread::current().id() {
            return false;
        }
        if stop.steps_left == 0 {
            return true;
        }
        stop.steps_left -= 1;
        false
    };
    if let Some(stop) = STOP.with_borrow_mut(|stop| stop.take_if(is_reached)) {
        (stop.action)();
    }
}

/// Detects a use after free, which loom misses if the thread was stopped until after the drop.
struct Canary(std::sync::atomic::AtomicU64);

const ALIVE: u64 = u64::from_be_bytes(*b"is alive");

impl Drop for Canary {
    fn drop(&mut self) {
        self.0.store(0, Relaxed);
    }
}

macro_rules! stoppable {
    ($name:ident $(<$type:ident>)?, $value:ty) => {
        pub struct $name$(<$type>)?(loom::sync::atomic::$name$(<$type>)?, Canary);

        impl$(<$type>)? $name$(<$type>)? {
            #[track_caller]
            pub fn new(value: $value) -> Self {
                Self(loom::sync::atomic::$name::new(value), Canary(ALIVE.into()))
            }
        }

        impl$(<$type>)? Deref for $name$(<$type>)? {
            type Target = loom::sync::atomic::$name$(<$type>)?;

            fn deref(&self) -> &Self::Target {
                count_step();
                assert_eq!(self.1.0.load(Relaxed), ALIVE, "an atomic was used after it was freed");
                &self.0
            }
        }
    };
}

stoppable!(AtomicBool, bool);
stoppable!(AtomicU64, u64);
stoppable!(AtomicUsize, usize);
stoppable!(AtomicPtr<T>, *mut T);
