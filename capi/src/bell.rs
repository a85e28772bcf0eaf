//! The notifier through which queries wake an event loop.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use crate::key::borrow_slice_mut;
use crate::status::{
    Failure, Status, create_handle, destroy_handle, limitry_error, limitry_status, write_result,
};

/// An event-loop notifier: a queue of the tags of queries that are ready to be polled, and a file
/// descriptor that is readable while the queue is not empty. Use one per event loop. A forked child
/// must create its own.
pub struct limitry_bell(Arc<Notifier>);

/// The socket holds one byte exactly while `tags` is not empty, so a batch of notifications costs
/// one write.
struct Notifier {
    tags: Mutex<VecDeque<u64>>,
    /// The reader and the writer, unless the caller takes the tags without being notified.
    sockets: Option<(UnixStream, UnixStream)>,
}

impl Notifier {
    fn new() -> std::io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self {
            tags: Mutex::default(),
            sockets: Some((reader, writer)),
        })
    }

    fn lock_tags(&self) -> MutexGuard<'_, VecDeque<u64>> {
        self.tags.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A waker that appends `tag` to the queue of `notifier`.
struct TagWaker {
    notifier: Arc<Notifier>,
    tag: u64,
}

impl Wake for TagWaker {
    fn wake(self: Arc<Self>) {
        let mut tags = self.notifier.lock_tags();
        if tags.is_empty()
            && let Some((_, writer)) = &self.notifier.sockets
        {
            // If the write fails, the query is still polled when its timer expires.
            let _ = (&*writer).write(&[0]);
        }
        tags.push_back(self.tag);
    }
}

impl limitry_bell {
    pub(crate) fn create_waker(&self, tag: u64) -> Waker {
        Arc::new(TagWaker {
            notifier: self.0.clone(),
            tag,
        })
        .into()
    }
}

/// Creates an event-loop notifier and stores its handle in `bell`. `error` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bell_new(
    bell: Option<&mut MaybeUninit<*mut limitry_bell>>,
    error: Option<&mut MaybeUninit<limitry_error>>,
) -> limitry_status {
    let to_failure = |error| {
        Failure(
            Status::System,
            format!("cannot create the socket pair for a limitry_bell: {error}"),
        )
    };
    create_handle(bell, error, || {
        Ok(limitry_bell(Notifier::new().map_err(to_failure)?.into()))
    })
}

/// Creates a notifier that has no file descriptor. It suits the queries of a load shedder, which only
/// other calls on that shedder make ready: call `limitry_bell_take` after each of those.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bell_new_without_fd(
    bell: Option<&mut MaybeUninit<*mut limitry_bell>>,
) -> limitry_status {
    create_handle(bell, None, || {
        Ok(limitry_bell(Arc::new(Notifier {
            tags: Mutex::default(),
            sockets: None,
        })))
    })
}

/// Frees `bell`, which may be NULL. Remove its file descriptor from the event loop first.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bell_free(bell: Option<Box<limitry_bell>>) {
    destroy_handle(bell);
}

/// Stores in `fd` the file descriptor to watch for readability. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn limitry_bell_fd(
    bell: Option<&limitry_bell>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> limitry_status {
    write_result(fd, || match &bell.ok_or(Status::Null)?.0.sockets {
        Some((reader, _)) => Ok(reader.as_raw_fd()),
        None => Err(Status::BadArgument),
    })
}

/// Dequeues up to `capacity` tags into `tags` without blocking, and stores their number in `count`.
/// The file descriptor stays readable until the queue is empty. A tag may belong to a query that
/// has since been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limitry_bell_take(
    bell: Option<&limitry_bell>,
    tags: *mut MaybeUninit<u64>,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> limitry_status {
    write_result(count, || {
        let bell = &bell.ok_or(Status::Null)?.0;
        // SAFETY: the C API contract in limitry.h.
        let slots = unsafe { borrow_slice_mut(tags, capacity as u64) }?;
        let mut queue = bell.lock_tags();
        let count = slots.len().min(queue.len());
        for (tag, slot) in queue.drain(..count).zip(slots) {
            slot.write(tag);
        }
        if count > 0
            && queue.is_empty()
            && let Some((reader, _)) = &bell.sockets
        {
            let _ = (&*reader).read(&mut [0]);
        }
        Ok(count)
    })
}
