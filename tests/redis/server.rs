//! A server on a free loopback port, which stops with the test.

#![allow(unsafe_code, dead_code)]

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use redis::FromRedisValue;

pub struct Server {
    pub port: u16,
    child: Option<Child>,
    directory: tempfile::TempDir,
}

/// Returns a free port below the ephemeral range, so that a stopped server's port stays free. A
/// cluster node also uses the port that is 10,000 higher.
pub fn find_free_port() -> u16 {
    static ALLOCATED_COUNT: AtomicU32 = AtomicU32::new(0);
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let next = || {
        11_000
            + ((std::process::id() * 397 + ALLOCATED_COUNT.fetch_add(1, Relaxed)) % 10_000) as u16
    };
    std::iter::repeat_with(next)
        .find(|&port| is_free(port) && is_free(port + 10_000))
        .unwrap()
}

impl Server {
    /// Starts a server whose configuration file has the lines in `settings`.
    pub fn start(settings: &[&str]) -> Self {
        let mut server = Self::stopped(settings);
        server.restart();
        server
    }

    pub fn stopped(settings: &[&str]) -> Self {
        let port = find_free_port();
        let directory = tempfile::tempdir().unwrap();
        let start = format!(
            "port {port}\nbind 127.0.0.1\ndir {}\n",
            directory.path().display()
        );
        std::fs::write(directory.path().join("conf"), start + &settings.join("\n")).unwrap();
        Self {
            port,
            child: None,
            directory,
        }
    }

    /// Kills the server if it is running, and starts it with no data.
    pub fn restart(&mut self) {
        self.kill();
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        let is_sentinel = std::fs::read_to_string(self.path("conf"))
            .unwrap()
            .contains("sentinel monitor");
        command.arg(self.path("conf")).args(if is_sentinel {
            &["--sentinel"][..]
        } else {
            &["--save", ""]
        });
        self.child = Some(
            command
                .stdout(Stdio::null())
                .spawn()
                .expect("redis-server, which `make test` installs"),
        );
        let ping = || {
            let mut stream = TcpStream::connect(("127.0.0.1", self.port)).ok()?;
            stream
                .write_all(b"PING\r\n")
                .and_then(|()| stream.read_exact(&mut [0]))
                .ok()
        };
        let is_up = (0..5000).any(|_| {
            std::thread::sleep(Duration::from_millis(2));
            ping().is_some()
        });
        assert!(is_up, "the server did not start");
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }

    pub fn suspend(&self) {
        self.signal(libc::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&self, signal: libc::c_int) {
        let child_id = self.child.as_ref().unwrap().id().cast_signed();
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::kill(child_id, signal) }, 0);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connection(&self) -> redis::Connection {
        redis::Client::open(self.url())
            .unwrap()
            .get_connection()
            .unwrap()
    }

    /// Runs `command_text`, which has a space between arguments, and returns the reply.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command_text: &str) -> T {
        let mut command = redis::Cmd::new();
        for word in command_text.split(' ') {
            let _ = command.arg(word);
        }
        command.query(&mut self.connection()).unwrap()
    }

    #[track_caller]
    pub fn execute(&self, command_text: &str) {
        self.query::<redis::Value>(command_text);
    }

    /// Returns the stored keys of limits, sorted.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.query("KEYS *");
        keys.retain(|key| !key.contains(":#"));
        keys.sort();
        keys
    }

    /// Returns how many times `command` has run, including within scripts.
    pub fn count_calls(&self, command: &str) -> u64 {
        let statistics: String = self.query("INFO commandstats");
        let rest = statistics
            .split_once(&format!("cmdstat_{command}:calls="))
            .map_or("0,", |(_, rest)| rest);
        rest.split(',').next().unwrap().parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
