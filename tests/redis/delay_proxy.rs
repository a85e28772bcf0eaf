//! A TCP proxy that adds latency. It has one thread, so that many connections cost little more than
//! one. The benchmarks and the soak test use it too.

#![allow(unsafe_code, dead_code)]

use std::collections::{HashMap, VecDeque};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

pub struct DelayProxy {
    pub url: String,
    delay: Arc<Mutex<Duration>>,
}

impl DelayProxy {
    /// Starts a proxy for the server on loopback `port`, which holds each request for `delay`.
    pub fn new(port: u16, delay: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let url = format!("redis://{}", listener.local_addr().expect("an address"));
        let delay = Arc::new(Mutex::new(delay));
        let shared_delay = Arc::downgrade(&delay);
        std::thread::spawn(move || run_proxy(&listener, port, &shared_delay));
        Self { url, delay }
    }

    pub fn set(&self, delay: Duration) {
        *self.delay.lock().expect("no panic") = delay;
    }
}

fn poll_readable(
    sockets: impl Iterator<Item = RawFd>,
    timeout: Duration,
) -> impl Iterator<Item = RawFd> {
    let mut entries: Vec<_> = sockets
        .map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        })
        .collect();
    let start = entries.as_mut_ptr();
    let count = entries.len() as _;
    // SAFETY: `start` points to `count` entries, and the timeout is valid for the call.
    unsafe {
        #[cfg(target_os = "linux")]
        libc::ppoll(
            start,
            count,
            &libc::timespec {
                tv_sec: 0,
                tv_nsec: timeout.subsec_nanos().into(),
            },
            std::ptr::null(),
        );
        #[cfg(not(target_os = "linux"))]
        libc::poll(start, count, timeout.as_micros().div_ceil(1000) as _);
    }
    entries
        .into_iter()
        .filter(|entry| entry.revents != 0)
        .map(|entry| entry.fd)
}

fn run_proxy(listener: &TcpListener, port: u16, delay: &Weak<Mutex<Duration>>) {
    // For each descriptor: its socket, the socket that it forwards to, and whether it is a
    // client's.
    let mut sockets = HashMap::<RawFd, (Arc<TcpStream>, Arc<TcpStream>, bool)>::new();
    let (mut delayed_writes, mut buffer) = (
        VecDeque::<(Instant, Arc<TcpStream>, Vec<u8>)>::new(),
        vec![0; 1 << 16],
    );
    while let Some(shared_delay) = delay.upgrade() {
        let timeout = delayed_writes
            .front()
            .map_or(Duration::MAX, |(due_at, ..)| {
                due_at.saturating_duration_since(Instant::now())
            });
        let descriptors = sockets
            .keys()
            .copied()
            .chain([listener.as_raw_fd()])
            .collect::<Vec<_>>();
        for ready in poll_readable(
            descriptors.into_iter(),
            timeout.min(Duration::from_millis(10)),
        ) {
            let delay = *shared_delay.lock().expect("no panic");
            if ready == listener.as_raw_fd() {
                let (Ok((client, _)), Ok(server)) =
                    (listener.accept(), TcpStream::connect(("127.0.0.1", port)))
                else {
                    continue;
                };
                let client = Arc::new(client);
                let server = Arc::new(server);
                for (source, target, is_client) in
                    [(&client, &server, true), (&server, &client, false)]
                {
                    let _ = source.set_nodelay(true);
                    sockets.insert(
                        source.as_raw_fd(),
                        (source.clone(), target.clone(), is_client),
                    );
                }
            } else if let Some((source, target, is_client)) = sockets.get(&ready).cloned() {
                match (&*source).read(&mut buffer) {
                    Ok(len @ 1..) if is_client => delayed_writes.push_back((
                        Instant::now() + delay,
                        target,
                        buffer[..len].to_vec(),
                    )),
                    Ok(len @ 1..) => _ = (&*target).write_all(&buffer[..len]),
                    _ => {
                        sockets.remove(&ready);
                        sockets.remove(&target.as_raw_fd());
                    }
                }
            }
        }
        while let Some((_, target, bytes)) =
            delayed_writes.pop_front_if(|(due_at, ..)| *due_at <= Instant::now())
        {
            let _ = (&*target).write_all(&bytes);
        }
    }
}
