//! A limit on a manual clock, in the process, a host file or Redis.

use limitry::{Limit, ManualClock, Registry};
use tempfile::TempDir;

use crate::parse_rules;
use crate::server::Server;
use crate::support::calendar::parse_utc_seconds;
use crate::support::secs;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Process,
    HostFile,
    Redis,
}

/// The limit `api` in one backend. Its clock starts on 2027-01-10.
pub struct Fixture {
    pub backend: Backend,
    pub registry: Registry,
    pub limit: Limit,
    pub clock: ManualClock,
    pub backend_section: String,
    pub server: Option<Server>,
    _directory: TempDir,
}

impl Fixture {
    pub fn new(backend: Backend, fields: &str) -> Self {
        let directory = TempDir::new_in("/dev/shm").unwrap();
        let server = (backend == Backend::Redis).then(|| Server::start(&[]));
        let backend_section = match &server {
            Some(server) => format!("redis = {{ url = '{}', deadline = '10s' }}\n", server.url()),
            None if backend == Backend::HostFile => {
                format!(
                    "host = {{ path = {:?}, max_keys = 20000 }}\n",
                    directory.path().join("limits")
                )
            }
            None => String::new(),
        };
        let clock = ManualClock::new();
        clock.set(secs(parse_utc_seconds("2027-01-10T00:00")));
        let text = format!("{backend_section}[limit.api]\n{fields}");
        let registry = Registry::with_clock_and_backends(text, &clock).unwrap();
        let limit = registry.limit("api");
        Self {
            backend,
            registry,
            limit,
            clock,
            backend_section,
            server,
            _directory: directory,
        }
    }

    pub fn reload(&self, fields: &str) {
        self.registry
            .reload(format!("{}[limit.api]\n{fields}", self.backend_section))
            .unwrap();
    }

    pub fn with_rules(&self, text: &str) -> Limit {
        self.limit.with_rules(&parse_rules(text)).unwrap()
    }

    /// Returns the limit in another process, for a backend that is shared.
    pub fn open_again(&self, fields: &str) -> Limit {
        let text = format!("{}[limit.api]\n{fields}", self.backend_section);
        Registry::with_clock_and_backends(text, &self.clock)
            .unwrap()
            .limit("api")
    }
}

pub fn run_in_each_backend(fields: &str, test: impl Fn(&Fixture)) {
    for backend in [Backend::Process, Backend::HostFile, Backend::Redis] {
        println!("in {backend:?}");
        test(&Fixture::new(backend, fields));
    }
}
