//! The library behind a socket, driven by rust-vmm's vhost-user front end and our own ring driver.
//! Unlike a guest, this pair can see every status byte and used length, and can misbehave.

#[cfg(feature = "vhost-user-backend")]
mod adapters;
mod allocation;
mod arrival;
mod cache;
#[cfg(feature = "daemon")]
mod daemon;
mod growth;
mod handover;
mod holding;
mod identity;
mod lifecycle;
mod memory;
mod messages;
mod migration;
mod net;
mod pacing;
mod privileged;
mod requests;
mod scsi;
mod target;
mod vmm;

const LAYOUTS: [u64; 2] = [0, driver::PACKED];
