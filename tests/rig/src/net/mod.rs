//! What stands around a switch: DPDK's programs, network namespaces and a frame generator.

mod dpdk;
mod generator;
mod namespace;
mod ring;
mod testpmd;

pub use dpdk::Dpdk;
pub use generator::{Generator, Station};
pub use namespace::Namespace;
pub use testpmd::{Testpmd, VirtioUser};
