//! Logs from a separate thread, so that a slow logger blocks no caller and no connection.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use log::Level;

use crate::sync::lock;

/// While the logger is blocked, further messages are dropped.
const MAX_QUEUED_MESSAGES: usize = 64;

/// A thread runs exactly while the queue has messages, and removes each only after logging it.
#[derive(Clone, Default)]
pub(super) struct BackgroundLogger(Arc<Mutex<VecDeque<(Level, String)>>>);

impl BackgroundLogger {
    /// Queues `message`. `spawn` starts a thread that runs its argument, and returns whether that
    /// succeeded.
    pub(super) fn log(
        &self,
        level: Level,
        message: String,
        spawn: impl FnOnce(Box<dyn FnOnce() + Send>) -> bool,
    ) {
        let mut queue = lock(&self.0);
        let logger = self.clone();
        let should_log = level <= log::max_level() && queue.len() < MAX_QUEUED_MESSAGES;
        if should_log && (!queue.is_empty() || spawn(Box::new(move || logger.write_messages()))) {
            queue.push_back((level, message));
        }
    }

    fn write_messages(&self) {
        let mut next = lock(&self.0).front().cloned();
        while let Some((level, message)) = next {
            log::log!(level, "{message}");
            let mut queue = lock(&self.0);
            queue.pop_front();
            next = queue.front().cloned();
        }
    }
}
