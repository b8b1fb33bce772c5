//! An Ethernet switch that copies each frame once, from the sender's memory to the receiver's.
//!
//! A [`Switch`] has no thread of its own. A thread that has frames from a [`Port`] hands them to
//! one of its [`Ingress`]es, and that call does the whole transfer for the burst:
//!
//! 1. It copies the first 64 bytes of each [`Frame`]. That copy is both checked and delivered.
//! 2. It checks VLANs and source addresses, learns, and looks the destinations up.
//! 3. It takes each destination's queue once, and gives its [`Sink`] the [`Packet`]s, with tags
//!    added and offloads finished as that port needs.
//!
//! Any number of threads do this at once, while others change the configuration. A sink never
//! waits: what it has no room for is dropped, and counted with a [`Reason`].
//!
//! A kind of port is a [`Sink`] and a [`Source`], which a [`RxPoller`] polls on an executor. [`virtio`]
//! has those of a guest's NIC, and [`host`] those of TAP devices and existing interfaces.
//! [`tunnel`] has ports to other hosts, whose periodic work runs in a [`Maintenance`] pool.
//!
//! Another process can take over a switch with no port closed: ports `save` their descriptors as a
//! [`Saved`] for it to `adopt`, and [`Switch::save_macs`] passes the learned addresses.
//!
//! ```
//! use std::time::Instant;
//! use vswitch::{Frame, Packet, PortConfig, Reason, Sink, Switch, SwitchConfig};
//!
//! struct Inbox(Vec<Vec<u8>>);
//!
//! impl Sink for Inbox {
//!     fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
//!         let mut bytes = vec![0; packet.size()];
//!         packet.read(&mut bytes);
//!         Ok(self.0.push(bytes))
//!     }
//! }
//!
//! let switch = Switch::new(SwitchConfig::new())?;
//! let guest = switch.add_port("guest", PortConfig::new().vlan(10))?;
//! let uplink = switch.add_port("uplink", PortConfig::new().trunk([10, 20]))?;
//! let inbox = uplink.attach(0, Inbox(Vec::new()));
//!
//! let mut bytes = [&[0xff; 6][..], &[2, 0, 0, 0, 0, 1], &[0x88, 0xb5], b"hello"].concat();
//! guest.ingress(0).forward([Frame::from(&mut bytes[..])], Instant::now());
//!
//! assert_eq!(&inbox.detach().unwrap().0[0][12..], b"\x81\x00\x00\x0a\x88\xb5hello");
//! assert_eq!(switch.fdb(Instant::now())[0].port, "guest");
//! # Ok::<(), vswitch::ConfigError>(())
//! ```

#![deny(unsafe_code)]

mod capture;
mod config;
mod egress;
mod fdb;
mod flow;
mod frame;
mod handover;
mod ingress;
mod ingress_filter;
mod limit;
mod mac;
mod maintenance;
mod offload;
mod port;
mod ports;
mod rx_poller;
mod stats;
mod switch;
mod table;
mod vlan;

pub use capture::Capture;
pub use config::{ConfigError, MAX_MTU, PortConfig, SwitchConfig};
pub use egress::Sink;
pub use frame::{Frame, Packet};
pub use handover::{Saved, SavedMacs};
pub use ingress::Ingress;
pub use limit::Quota;
pub use mac::{MacAddr, ParseMacError};
pub use maintenance::{Maintenance, Task};
pub use offload::{Offload, Offloads};
pub use port::{Attached, MAX_QUEUES, Port};
pub use ports::{host, tunnel, virtio};
pub use rx_poller::{RxPoller, Source};
pub use stats::{PortStats, Reason};
pub use switch::{FdbEntry, Switch};
