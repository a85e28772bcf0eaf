//! One connection to one server: its address, login, TLS and errors.

mod address;
mod dialer;
mod fault;
mod password;
mod reply;
mod session;
mod socket;
mod tls;
mod url;

pub(super) use address::Address;
pub(super) use dialer::{Dialer, SETUP_TIMEOUT};
pub(super) use fault::{Fault, is_redirection};
pub(super) use session::Connection;
pub(super) use socket::WakeSignal;
pub(super) use url::Location;
