//! The gates that the load shedder is compared with in the simulations.

use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use limitry_benches::program::Program;

use crate::GO_PROGRAM;
use crate::gate::{Caller, Decisions, Gate};

/// A semaphore with no queue.
pub struct FixedGate {
    pub limit: u32,
    pub in_flight: u32,
}

impl Gate for FixedGate {
    fn start_call(&mut self, index: usize, _: Caller, _: f64, decisions: &mut Decisions) {
        let is_admitted = self.in_flight < self.limit;
        self.in_flight += u32::from(is_admitted);
        decisions.push_back((index, is_admitted));
    }

    fn end_call(&mut self, _: usize, _: f64, _: &mut Decisions) {
        self.in_flight -= 1;
    }

    fn get_limit(&self) -> u32 {
        self.limit
    }
}

/// One command and its reply, in memory that is shared with `benches/go/overload/simulate.go`. A pipe
/// would take 20 times as long for each of the simulations' millions of calls.
#[repr(C)]
struct Mailbox {
    /// The command that the Go program must run next. It resets this to 0 when it has replied.
    command: AtomicU64,
    index: AtomicU64,
    now_nanos: AtomicU64,
    is_admitted: AtomicU64,
    limit: AtomicU64,
}

#[derive(Clone, Copy)]
enum Command {
    Acquire = 1,
    Release = 2,
    Exit = 3,
}

/// A Go library, on the simulated clock of a child program.
pub struct GoGate {
    mailbox: &'static Mailbox,
    _program: Program,
}

impl GoGate {
    pub fn start(name: &str) -> Self {
        let file = tempfile::NamedTempFile::new().expect("cannot create the mailbox");
        let size = size_of::<Mailbox>();
        file.as_file()
            .set_len(size as u64)
            .expect("cannot size the mailbox");
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the mapping is never removed, its zeros are a valid `Mailbox`, and both programs
        // access it only atomically.
        let mailbox = unsafe {
            let null = std::ptr::null_mut();
            let address = libc::mmap(
                null,
                size,
                protection,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            assert_ne!(address, libc::MAP_FAILED, "cannot map the mailbox");
            &*address.cast::<Mailbox>()
        };
        let path = file.path().to_str().expect("the path is not UTF-8");
        Self {
            mailbox,
            _program: Program::start(GO_PROGRAM, &["simulate", name, path]),
        }
    }

    fn run_command(&self, command: Command, index: usize, now: f64) {
        let mailbox = self.mailbox;
        mailbox.index.store(index as u64, Relaxed);
        mailbox.now_nanos.store((now * 1e9) as u64, Relaxed);
        mailbox.command.store(command as u64, Release);
        while mailbox.command.load(Acquire) != 0 {
            std::hint::spin_loop();
        }
    }
}

impl Gate for GoGate {
    fn start_call(&mut self, index: usize, _: Caller, now: f64, decisions: &mut Decisions) {
        self.run_command(Command::Acquire, index, now);
        decisions.push_back((index, self.mailbox.is_admitted.load(Relaxed) != 0));
    }

    fn end_call(&mut self, index: usize, now: f64, _: &mut Decisions) {
        self.run_command(Command::Release, index, now);
    }

    fn get_limit(&self) -> u32 {
        self.mailbox.limit.load(Relaxed) as u32
    }
}

impl Drop for GoGate {
    fn drop(&mut self) {
        self.run_command(Command::Exit, 0, 0.0);
    }
}
