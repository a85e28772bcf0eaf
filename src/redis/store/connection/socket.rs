//! A socket that never blocks past a deadline, and a signal that interrupts a wait on it.
//!
//! The `redis` crate's sockets time each read separately, so a server that sends byte by byte would
//! outlast any deadline. Their TLS writes also raise `SIGPIPE`, which terminates a C program.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr, Type};

use super::Address;

/// A non-blocking socket. A read returns only the bytes that have already arrived.
pub(super) struct Socket {
    raw: socket2::Socket,
    /// The deadline for writes.
    pub(super) deadline: Instant,
}

/// Waits for `events`, for a signal or until `deadline`, and returns which are ready. A negative
/// descriptor is ignored.
fn poll<const N: usize>(events: [(RawFd, libc::c_short); N], deadline: Instant) -> [bool; N] {
    let mut entries = events.map(|(fd, events)| libc::pollfd {
        fd,
        events,
        revents: 0,
    });
    let start = entries.as_mut_ptr();
    let timeout = deadline.saturating_duration_since(Instant::now());
    // SAFETY: `start` points to `N` entries, and `timeout` is valid for the call.
    unsafe {
        #[cfg(target_os = "linux")]
        {
            let timeout = libc::timespec {
                tv_sec: timeout.as_secs() as _,
                tv_nsec: timeout.subsec_nanos().into(),
            };
            libc::ppoll(start, N as _, &raw const timeout, std::ptr::null());
        }
        #[cfg(not(target_os = "linux"))]
        libc::poll(start, N as _, timeout.as_micros().div_ceil(1000) as _);
    }
    entries.map(|entry| entry.revents != 0)
}

impl Socket {
    pub(super) fn connect(
        address: &Address,
        is_allowed_address: fn(&SocketAddr) -> bool,
        timeout: Duration,
    ) -> io::Result<Self> {
        let candidates = match address {
            Address::Tcp(host, port) => (&**host, *port)
                .to_socket_addrs()?
                .filter(is_allowed_address)
                .map(SockAddr::from)
                .collect(),
            Address::Unix(path) => vec![SockAddr::unix(path)?],
        };
        let mut result = Err(ErrorKind::AddrNotAvailable.into());
        for candidate in &candidates {
            result = result.or_else(|_: io::Error| {
                let raw = socket2::Socket::new(candidate.domain(), Type::STREAM, None)?;
                raw.connect_timeout(candidate, timeout / candidates.len() as u32)?;
                raw.set_nonblocking(true)?;
                if !candidate.is_unix() {
                    raw.set_tcp_nodelay(true)?;
                }
                Ok(Self {
                    raw,
                    deadline: Instant::now() + timeout,
                })
            });
        }
        result
    }

    /// Waits for `events` until `deadline`. Polls once more after it, so a thread that is scheduled
    /// late misses nothing.
    pub(super) fn wait(&self, events: libc::c_short, deadline: Instant) -> io::Result<()> {
        loop {
            let has_expired = Instant::now() >= deadline;
            match poll([(self.raw.as_raw_fd(), events)], deadline) {
                [true] => return Ok(()),
                _ if has_expired => return Err(ErrorKind::TimedOut.into()),
                _ => {}
            }
        }
    }
}

pub(super) fn is_retryable(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.raw.read(buffer)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.raw.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
                Err(error) if is_retryable(&error) => self.wait(libc::POLLOUT, self.deadline)?,
                result => return result,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Wakes one thread from `poll`. A notification that precedes the wait is not lost.
pub(in crate::redis::store) struct WakeSignal {
    sender: socket2::Socket,
    receiver: socket2::Socket,
}

impl WakeSignal {
    pub(in crate::redis::store) fn new() -> io::Result<Self> {
        let (sender, receiver) = socket2::Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        sender.set_nonblocking(true)?;
        receiver.set_nonblocking(true)?;
        Ok(Self { sender, receiver })
    }

    pub(in crate::redis::store) fn notify(&self) {
        // If the buffer is full, a notification is already pending.
        let _ = self.sender.send_with_flags(&[0], libc::MSG_NOSIGNAL);
    }

    pub(in crate::redis::store) fn wait(&self, deadline: Instant) {
        self.wait_with_socket(None, deadline);
    }

    /// Waits for a notification, for input on `socket` or until `deadline`. Returns whether
    /// `socket` is readable.
    pub(super) fn wait_with_socket(&self, socket: Option<&Socket>, deadline: Instant) -> bool {
        let socket = socket.map_or(-1, |socket| socket.raw.as_raw_fd());
        let [is_notified, is_readable] = poll(
            [self.receiver.as_raw_fd(), socket].map(|fd| (fd, libc::POLLIN)),
            deadline,
        );
        if is_notified {
            let _ = (&self.receiver).read(&mut [0; 64]);
        }
        is_readable
    }
}
