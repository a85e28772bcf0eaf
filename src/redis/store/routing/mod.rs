//! Which server has which key, and whether keys may share a script call.

mod discovery;
mod probe;
mod routes;

pub(super) use discovery::Discovery;
pub(super) use probe::prepare_connection;
pub(super) use routes::{ExtraKeys, Layout, Routes, Slots};
