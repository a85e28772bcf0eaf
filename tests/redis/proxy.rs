//! A proxy in front of a test's server, which can drop or delay traffic.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::server::Server;

pub const REQUEST_DELAY: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Pass,
    /// Nothing passes either way, and the sockets stay open.
    Partition,
    /// The next decision reaches the server, and the connection is closed instead of forwarding its
    /// reply.
    DropOneReply,
    /// Every connection is closed, so the server is unreachable and keeps its data.
    Refuse,
    /// The client's connection is closed at the next decision, which reaches the server only after
    /// [`REQUEST_DELAY`].
    DelayOneRequest,
    /// Replies come a byte at a time, 20 ms apart.
    ByteByByte,
    /// Requests reach the server, and every reply is discarded.
    DropReplies,
    /// Each read of replies is forwarded after 250 ms.
    DelayReplies,
}

pub struct Proxy {
    pub url: String,
    mode: Arc<Mutex<Mode>>,
}

impl Proxy {
    pub fn new(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let port = server.port;
        let mode = Arc::new(Mutex::new(Mode::Pass));
        let shared_mode = mode.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else {
                    return;
                };
                let socket_pairs = [
                    (client.try_clone().unwrap(), server.try_clone().unwrap()),
                    (server, client),
                ];
                for (index, (source, target)) in socket_pairs.into_iter().enumerate() {
                    let mode = shared_mode.clone();
                    thread::spawn(move || forward_bytes(source, target, index == 1, &mode));
                }
            }
        });
        Self { url, mode }
    }

    pub fn set(&self, mode: Mode) {
        *self.mode.lock().unwrap() = mode;
    }
}

fn forward_bytes(
    mut source: TcpStream,
    mut target: TcpStream,
    are_replies: bool,
    mode: &Mutex<Mode>,
) {
    target.set_nodelay(true).unwrap();
    let mut buffer = [0; 1 << 16];
    while let Ok(len @ 1..) = source.read(&mut buffer) {
        let current_mode = *mode.lock().unwrap();
        let write_result = match current_mode {
            Mode::Partition => Ok(()),
            Mode::Refuse => break,
            Mode::DropReplies if are_replies => Ok(()),
            Mode::DelayReplies if are_replies => {
                thread::sleep(Duration::from_millis(250));
                target.write_all(&buffer[..len])
            }
            Mode::DelayOneRequest if buffer[..len].windows(3).any(|bytes| bytes == b":t:") => {
                *mode.lock().unwrap() = Mode::Pass;
                let _ = source.shutdown(Shutdown::Both);
                thread::sleep(REQUEST_DELAY);
                target.write_all(&buffer[..len])
            }
            // Only a decision's reply is a string.
            Mode::DropOneReply if are_replies && buffer[0] == b'$' => {
                *mode.lock().unwrap() = Mode::Pass;
                break;
            }
            Mode::ByteByByte if are_replies => buffer[..len].chunks(1).try_for_each(|byte| {
                thread::sleep(Duration::from_millis(20));
                target.write_all(byte)
            }),
            _ => target.write_all(&buffer[..len]),
        };
        if write_result.is_err() {
            break;
        }
    }
    let _ = (
        target.shutdown(Shutdown::Both),
        source.shutdown(Shutdown::Both),
    );
}
