//! A switch's peers in tests: DPDK's programs, network namespaces and frame generators.

mod dpdk;
mod forwarder;
mod generator;
mod namespace;
mod ring;
mod testpmd;

pub use dpdk::Dpdk;
pub use forwarder::Forwarder;
pub use generator::{Generator, Station};
pub use namespace::Namespace;
pub use testpmd::{Testpmd, VirtioUser};
