//! The back end's side of the vhost-user protocol (QEMU's `docs/interop/vhost-user.rst`).
//!
//! A `server` accepts a front end at its `endpoint`, a `connection` frames the bytes, `message`
//! decodes them, and a `session` acts on them by changing `memory` and `vrings`. A `handover`
//! describes a session to another process.

mod backend_req;
mod connection;
mod driver_state;
mod endpoint;
mod error;
mod eventfd;
mod handover;
mod memory;
mod message;
mod migration;
mod server;
mod session;
mod vrings;
mod watchdog;

pub use endpoint::Endpoint;
pub(crate) use eventfd::{EventFd, InterruptThread};
pub(crate) use server::Server;
pub(crate) use watchdog::Watchdog;
