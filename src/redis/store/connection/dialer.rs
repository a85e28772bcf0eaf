//! Opens connections, and logs in.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redis::Value;

use super::socket::Socket;
use super::url::Login;
use super::{Address, Connection, Fault, Location, tls};
use crate::StoreErrorKind::{Authentication, Tls};
use crate::sync::lock;

/// The timeout for connecting, and for each command that no caller waits for. It allows recovery
/// within 2 s.
pub(in crate::redis::store) const SETUP_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for detecting whether a server uses TLS.
const SCHEME_PROBE_TIMEOUT: Duration = Duration::from_millis(300);

pub(in crate::redis::store) struct Dialer {
    pub(in crate::redis::store) location: Arc<Location>,
    /// The hostname that a cluster has announced for each address.
    hostnames: Mutex<HashMap<Address, String>>,
}

impl Dialer {
    pub(in crate::redis::store) fn new(location: Arc<Location>) -> Self {
        Self {
            location,
            hostnames: Mutex::default(),
        }
    }

    pub(in crate::redis::store) fn set_hostnames(&self, hostnames: HashMap<Address, String>) {
        *lock(&self.hostnames) = hostnames;
    }

    pub(in crate::redis::store) fn connect_to_primary(
        &self,
        address: &Address,
    ) -> Result<Box<Connection>, Fault> {
        self.open_connection(address, &self.location.login)
    }

    /// Connects to `address` with the sentinels' login if the URL names sentinels, and otherwise
    /// with the primary's.
    pub(in crate::redis::store) fn connect_to_seed(
        &self,
        address: &Address,
    ) -> Result<Box<Connection>, Fault> {
        self.open_connection(
            address,
            self.location
                .sentinel
                .as_ref()
                .map_or(&self.location.login, |(_, login)| login),
        )
    }

    fn open_connection(&self, address: &Address, login: &Login) -> Result<Box<Connection>, Fault> {
        let Location {
            tls, seeds, family, ..
        } = &*self.location;
        // Clusters and sentinels announce IP addresses, even if the certificates have only
        // hostnames.
        let announced_hostname = lock(&self.hostnames).get(address).cloned();
        let hosts = address
            .get_host()
            .into_iter()
            .chain(announced_hostname.as_deref())
            .chain(seeds.iter().filter_map(Address::get_host));
        let tls = tls
            .as_ref()
            .map(|tls| tls.create_session(hosts))
            .transpose()?;
        let socket = Socket::connect(address, *family, SETUP_TIMEOUT)?;
        let deadline = socket.deadline;
        let mut connection = Box::new(Connection::new(socket, tls)?);
        if let Some(password) = &login.password
            && let Value::ServerError(error) = connection.execute(
                redis::cmd("AUTH").arg(&login.user).arg(password.load()),
                deadline,
            )?
        {
            // The server's message is not included, because it can quote the password.
            let has_detail = |detail| error.details().is_some_and(|text| text.contains(detail));
            return Err(match error.code() {
                "WRONGPASS" => {
                    Fault::misconfiguration(Authentication, "the user or the password is wrong")
                }
                _ if has_detail("max number of clients") => {
                    Fault::outage("the server has too many clients")
                }
                _ if has_detail("without any password") => Fault::misconfiguration(
                    Authentication,
                    "the server has no password, but the URL has one",
                ),
                _ => Fault::misconfiguration(Authentication, "the server refused the password"),
            });
        }
        if login.database != 0
            && let Value::ServerError(error) =
                connection.execute(redis::cmd("SELECT").arg(login.database), deadline)?
        {
            let fault = Fault::from(&error);
            let is_misconfiguration = fault.is_misconfiguration
                || fault.message.contains("DB index")
                || fault.message.contains("SELECT");
            return Err(Fault {
                is_misconfiguration,
                ..fault
            });
        }
        Ok(connection)
    }

    /// Returns a fault if the server at `address` uses TLS and the URL does not, or the reverse.
    /// Sends no credentials.
    pub(in crate::redis::store) fn detect_wrong_scheme(&self, address: &Address) -> Option<Fault> {
        // A Redis reply starts with `+` or `-`, and a TLS alert or handshake with 0x15 or 0x16.
        let (greeting, expected_bytes, message) = match self.location.tls {
            Some(_) => (
                b"*1\r\n$4\r\nPING\r\n".to_vec(),
                *b"+-",
                "the server does not speak TLS, so the URL must begin with redis://",
            ),
            None => (
                tls::create_client_hello(address.get_host()?)?,
                [0x15, 0x16],
                "the server speaks TLS, so the URL must begin with rediss://",
            ),
        };
        let mut socket =
            Socket::connect(address, self.location.family, SCHEME_PROBE_TIMEOUT).ok()?;
        let mut first_byte = [0];
        socket.write_all(&greeting).ok()?;
        socket
            .wait(libc::POLLIN, Instant::now() + SCHEME_PROBE_TIMEOUT)
            .and_then(|()| socket.read(&mut first_byte))
            .ok()?;
        expected_bytes
            .contains(&first_byte[0])
            .then(|| Fault::misconfiguration(Tls, message))
    }
}
