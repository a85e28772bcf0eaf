//! One open connection. Nothing is resent, and the connection must be dropped after it returns a
//! fault.

use std::io::{self, Read, Write};
use std::time::Instant;

use redis::{Cmd, Value};
use rustls::{ClientConnection, Stream};

use super::reply::ReplyBuffer;
use super::socket::{Socket, is_retryable};
use super::{Fault, WakeSignal};

pub(in crate::redis::store) struct Connection {
    socket: Socket,
    tls: Option<ClientConnection>,
    replies: ReplyBuffer,
}

impl Connection {
    /// Creates a connection on `socket`, and completes any `tls` handshake by the socket's
    /// deadline.
    pub(super) fn new(
        mut socket: Socket,
        mut tls: Option<ClientConnection>,
    ) -> Result<Self, Fault> {
        while let Some(tls) = tls.as_mut().filter(|tls| tls.is_handshaking()) {
            match tls.complete_io(&mut socket) {
                Err(error) if is_retryable(&error) => socket.wait(libc::POLLIN, socket.deadline)?,
                result => _ = result?,
            }
        }
        Ok(Self {
            socket,
            tls,
            replies: ReplyBuffer::default(),
        })
    }

    pub(in crate::redis::store) fn send(
        &mut self,
        commands: &[u8],
        deadline: Instant,
    ) -> Result<(), Fault> {
        self.socket.deadline = deadline;
        Ok(match &mut self.tls {
            Some(tls) => {
                let mut stream = Stream::new(tls, &mut self.socket);
                stream.write_all(commands).and_then(|()| stream.flush())
            }
            None => self.socket.write_all(commands),
        }?)
    }

    /// Buffers the bytes that have arrived, without blocking.
    pub(in crate::redis::store) fn read(&mut self) -> Result<(), Fault> {
        loop {
            let buffer = self.replies.reserve_space();
            let read = match &mut self.tls {
                Some(tls) => Stream::new(tls, &mut self.socket).read(buffer),
                None => self.socket.read(buffer),
            };
            match read {
                Ok(0) => return Err(io::Error::other("the connection was closed").into()),
                Ok(len) => self.replies.mark_filled(len),
                Err(error) => {
                    return if is_retryable(&error) {
                        Ok(())
                    } else {
                        Err(error.into())
                    };
                }
            }
            // `poll` reports bytes that are left in the socket, but not those that TLS has already
            // decrypted.
            if self.tls.as_ref().is_none_or(|tls| tls.wants_read()) {
                return Ok(());
            }
        }
    }

    /// Returns the next buffered reply. A server's error reply is an `Ok` value.
    pub(in crate::redis::store) fn take_reply(&mut self) -> Result<Option<Value>, Fault> {
        self.replies.take_reply()
    }

    /// Waits for input, for `wake_signal` or until `deadline`, and buffers any input.
    pub(in crate::redis::store) fn wait(
        &mut self,
        wake_signal: Option<&WakeSignal>,
        deadline: Instant,
    ) -> Result<(), Fault> {
        let is_readable = match wake_signal {
            Some(wake_signal) => wake_signal.wait_with_socket(Some(&self.socket), deadline),
            None => self.socket.wait(libc::POLLIN, deadline).is_ok(),
        };
        if is_readable { self.read() } else { Ok(()) }
    }

    /// Pipelines `commands`, and returns their replies.
    pub(in crate::redis::store) fn execute_all(
        &mut self,
        commands: &[Cmd],
        deadline: Instant,
    ) -> Result<Vec<Value>, Fault> {
        self.send(
            &commands
                .iter()
                .flat_map(Cmd::get_packed_command)
                .collect::<Vec<_>>(),
            deadline,
        )?;
        let mut replies = Vec::new();
        while replies.len() < commands.len() {
            match self.take_reply()? {
                Some(reply) => replies.push(reply),
                None if Instant::now() >= deadline => return Err(Fault::timeout()),
                None => self.wait(None, deadline)?,
            }
        }
        Ok(replies)
    }

    pub(in crate::redis::store) fn execute(
        &mut self,
        command: &Cmd,
        deadline: Instant,
    ) -> Result<Value, Fault> {
        Ok(self
            .execute_all(std::slice::from_ref(command), deadline)?
            .remove(0))
    }
}
