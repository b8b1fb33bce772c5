//! The back end's side of the vhost-user protocol (QEMU's `docs/interop/vhost-user.rst`).
//!
//! A `server` takes a front end from its `door`, a `connection` frames the bytes, `message` decodes
//! them, and a `session` acts on them by changing `memory` and `vrings`. A `handover` describes a
//! session to another process.

mod connection;
mod door;
mod driver_state;
mod error;
mod eventfd;
mod handover;
mod memory;
mod message;
mod migration;
mod news;
mod server;
mod session;
mod vrings;
mod watchdog;

pub use door::Endpoint;
pub(crate) use eventfd::{Courier, EventFd};
pub(crate) use server::Server;
