//! An nginx on loopback with the module loaded, and its workers' counters.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use limitry_benches::program::get_build_path;
use tempfile::TempDir;

const START_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Server {
    master: Child,
    worker_pids: Vec<String>,
    pub address: SocketAddr,
    _directory: TempDir,
}

impl Server {
    /// Starts nginx with a host file and `rules` in its rules file, `zones` in its http block and
    /// `locations` in its server block. Each of the `worker_count` workers is bound to one CPU.
    pub fn start(worker_count: usize, rules: &str, zones: &str, locations: &str) -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").expect("cannot create a directory");
        let path = directory.path();
        let address = TcpListener::bind("127.0.0.1:0")
            .and_then(|listener| listener.local_addr())
            .expect("cannot find a free port");
        let module = get_build_path("ngx_http_limitry_module.so");
        let rules = format!("host.path = {:?}\n{rules}", path.join("limits"));
        let configuration = format!(
            "load_module {module:?};
            daemon off;
            pid nginx.pid;
            worker_processes {worker_count};
            worker_cpu_affinity auto;
            events {{}}
            http {{
                access_log off;
                client_body_temp_path temp;
                proxy_temp_path temp;
                fastcgi_temp_path temp;
                scgi_temp_path temp;
                uwsgi_temp_path temp;
                keepalive_requests 1000000000;
                limitry_rules rules.toml;
                {zones}
                server {{
                    listen {address} reuseport;
                    location = /status {{ stub_status; }}
                    {locations}
                }}
            }}"
        );
        // If the master is root, the workers are another user.
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))
            .and_then(|()| fs::write(path.join("rules.toml"), rules))
            .and_then(|()| fs::write(path.join("nginx.conf"), configuration))
            .expect("cannot write nginx's configuration");
        let master = Command::new(get_build_path("nginx/usr/sbin/nginx"))
            .args(["-c", "nginx.conf", "-p"])
            .arg(path)
            .spawn()
            .expect("cannot start nginx; `make bench` unpacks it");
        let mut server = Self {
            master,
            worker_pids: Vec::new(),
            address,
            _directory: directory,
        };
        server.wait_for_workers(worker_count);
        server
    }

    fn wait_for_workers(&mut self, worker_count: usize) {
        let children_path = format!("/proc/{0}/task/{0}/children", self.master.id());
        let start = Instant::now();
        while self.worker_pids.len() < worker_count {
            assert!(
                start.elapsed() < START_TIMEOUT,
                "nginx has not started {worker_count} workers in {START_TIMEOUT:?}"
            );
            std::thread::sleep(Duration::from_millis(10));
            let children = fs::read_to_string(&children_path).unwrap_or_default();
            self.worker_pids = children.split_whitespace().map(String::from).collect();
        }
    }

    /// Returns the number of requests that the workers have read, including one for each call.
    pub fn read_request_count(&self) -> u64 {
        let mut response = String::new();
        TcpStream::connect(self.address)
            .and_then(|mut stream| {
                stream.write_all(b"GET /status HTTP/1.0\r\n\r\n")?;
                stream.read_to_string(&mut response)
            })
            .expect("cannot get /status");
        // The line of headings "server accepts handled requests" precedes a line with three counts.
        response
            .split_once("requests")
            .and_then(|(_, counts)| counts.split_whitespace().nth(2)?.parse().ok())
            .unwrap_or_else(|| panic!("/status has no request count: {response}"))
    }

    /// Returns the user and system time of all threads of the workers.
    pub fn read_cpu_time_ns(&self) -> u64 {
        let mut total_ns = 0;
        for pid in &self.worker_pids {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("a worker has exited");
            for thread in threads.flatten() {
                // Unlike the clock ticks in `stat`, the first field of `schedstat` is nanoseconds.
                total_ns += fs::read_to_string(thread.path().join("schedstat"))
                    .ok()
                    .and_then(|text| text.split(' ').next()?.parse::<u64>().ok())
                    .expect("cannot read a worker's schedstat");
            }
        }
        total_ns
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        send_signal(&self.master, libc::SIGTERM);
        let _ = self.master.wait();
    }
}

/// Sends `signal` to `child`, which must not have been waited for.
#[expect(unsafe_code)]
pub fn send_signal(child: &Child, signal: libc::c_int) {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(child.id().cast_signed(), signal) };
}
