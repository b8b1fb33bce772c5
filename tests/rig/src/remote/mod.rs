//! Other people's storage servers, on Unix sockets and loopback.

mod ceph;
mod certificates;
mod nbd;

pub use ceph::Ceph;
pub use certificates::make_certificates;
pub use nbd::{NbdServer, free_port};
