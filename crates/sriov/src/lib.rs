//! SR-IOV network cards: what a host has, how its virtual functions (VFs) are set up, and whether
//! they would beat a software switch. No frame passes through this crate.
//!
//! A [`Pf`] is a physical function, known by its interface's name. [`Pf::apply`] takes the VFs that
//! it should have, and changes only what differs from that, through sysfs and rtnetlink. It refuses
//! to destroy or rebind a VF that someone holds, and puts everything back if the card refuses a
//! setting. Nothing is undone when a value is dropped: VFs outlive the process that made them.
//!
//! ```no_run
//! use sriov::{Driver, Pf, VfConfig};
//!
//! let tagged = VfConfig::new().vlan(7, 0);
//! let passed = VfConfig::new().mac([2, 0, 0, 0, 0, 0x11]).driver(Driver::vfio());
//!
//! let pf = Pf::find("eth0")?;
//! pf.apply(&[], &[tagged, passed])?;
//! println!("-device vfio-pci,host={}", pf.vf_address(1)?);
//! # Ok::<(), sriov::Error>(())
//! ```
//!
//! The [`advisor`] is arithmetic, and needs no card. A VF wins to and from the wire, and loses
//! along a chain of VMs, where every hop crosses PCIe twice:
//!
//! ```
//! use sriov::advisor::{Chain, Hardware, Layout};
//!
//! let best = |vms| Hardware::reference().advise(&[Chain::new(vms, 256)]).map(|it| it.best);
//! assert_eq!(best(1)?, Layout::Vf);
//! assert_eq!(best(6)?, Layout::Switch);
//! # Ok::<(), sriov::advisor::OutOfRange>(())
//! ```

#![forbid(unsafe_code)]

pub mod advisor;
mod config;
mod error;
#[cfg(test)]
mod fake;
mod holder;
mod interface;
mod netlink;
mod pci;
mod pf;
mod setup;
mod system;
mod vfio;

pub use config::{Driver, LinkState, Settings, VfConfig};
pub use error::Error;
pub use holder::Holder;
pub use interface::Interface;
pub use pci::{Function, PcieLink};
pub use pf::{MAX_VFS, Pf, Vf};
pub use setup::Undo;
