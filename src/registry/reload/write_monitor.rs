//! Detects whether a program is in the middle of writing a file.
//!
//! On Linux, inotify reports each write and the close that ends them. That needs no ownership of
//! the file, and sends no signal. If inotify is unavailable, or the writer is on another machine,
//! no writer is detected.

#[cfg(target_os = "linux")]
pub(crate) use linux::WriteMonitor;

#[cfg(not(target_os = "linux"))]
pub(crate) struct WriteMonitor;

#[cfg(not(target_os = "linux"))]
impl WriteMonitor {
    pub(crate) fn new(_: &std::path::Path) -> Self {
        Self
    }

    pub(crate) fn is_being_written(&mut self, _: &std::path::Path) -> bool {
        false
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::path::Path;

    use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

    /// Watches both a file and its directory. A recreated file may be written before it can be
    /// watched, which only the directory reports. A bind-mounted file is written through another
    /// directory, which only the file reports.
    pub(crate) struct WriteMonitor {
        inotify: Option<Inotify>,
        file_watch: Option<WatchDescriptor>,
        directory_watch: Option<WatchDescriptor>,
        is_open: bool,
    }

    impl WriteMonitor {
        pub(crate) fn new(path: &Path) -> Self {
            let mut monitor = Self {
                inotify: Inotify::init().ok(),
                file_watch: None,
                directory_watch: None,
                is_open: false,
            };
            monitor.is_being_written(path);
            monitor
        }

        /// Returns whether the file that `path` now resolves to has been written, and not yet
        /// closed.
        pub(crate) fn is_being_written(&mut self, path: &Path) -> bool {
            let Some(inotify) = &mut self.inotify else {
                return false;
            };
            let path = path.canonicalize().unwrap_or_else(|_| path.into());
            let mask = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::EXCL_UNLINK;
            // Returns whether `path` now resolves to another inode than `watch` did.
            let renew_watch = |watch: &mut Option<WatchDescriptor>, path: &Path| {
                let old = std::mem::replace(watch, inotify.watches().add(path, mask).ok());
                let Some(stale) = old.filter(|old| Some(old) != watch.as_ref()) else {
                    return false;
                };
                let _ = inotify.watches().remove(stale);
                true
            };
            renew_watch(&mut self.directory_watch, path.parent().unwrap_or(&path));
            if renew_watch(&mut self.file_watch, &path) {
                self.is_open = false;
            }
            let mut buffer = [0; 4096];
            while let Ok(events) = inotify.read_events(&mut buffer) {
                for event in events {
                    let watch = Some(event.wd);
                    let is_target_file = watch == self.file_watch
                        || watch == self.directory_watch && event.name == path.file_name();
                    if is_target_file || event.mask.contains(EventMask::Q_OVERFLOW) {
                        self.is_open = event.mask.contains(EventMask::MODIFY);
                    }
                }
            }
            self.is_open
        }
    }
}
