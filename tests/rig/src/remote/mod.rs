//! Other people's storage servers, on Unix sockets and loopback.

mod ceph;
mod certificates;
mod client;
mod nbd;

pub use ceph::Ceph;
pub use certificates::make_certificates;
pub use client::{NbdClient, NbdRequest};
pub use nbd::{NbdServer, free_port};
