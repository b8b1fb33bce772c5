//! virtio-blk, virtio-scsi and virtio-net, served over vhost-user or in a VMM's own process.
//!
//! [`Cores`] are the threads. A [`Blk`] puts any [`bdev::Bdev`] behind a socket, and its queues
//! are spread over the cores as a VMM starts them. A [`Scsi`] controller does that for many.
//! A [`Nic`] puts a switch's port behind a socket, and a [`HostPort`] joins one to the host.
//!
//! Two features fit the devices into rust-vmm instead. With `virtio-queue`, each has a method
//! `in_process`, which serves a VMM's own queues. With `vhost-user-backend`, `Blk::into_backend`
//! makes a `VhostUserBackend`.
//!
//! | Module | Job |
//! |---|---|
//! | `blk`, `scsi`, `net` | The devices. Each implements `device::Device`, and knows no transport |
//! | `disk` | What blk and SCSI share: the check that a guest gets the disk which it had |
//! | `vhost_user`, `in_process` | The transports |
//! | `worker` | The poller that runs one queue of requests on one core |
//!
//! ```
//! use std::os::unix::net::UnixListener;
//! use std::sync::Arc;
//!
//! use bdev::{BlockSize, Ram};
//! use executor::PollMode;
//! use virtio_devices::{Blk, Cores, Endpoint};
//!
//! let cores = Cores::start(&executor::allowed_cpus()?[..1], PollMode::Adaptive)?;
//! let disk = Arc::new(Ram::new(64 << 20, BlockSize::B512)?);
//!
//! let dir = tempfile::tempdir()?;
//! let socket = Endpoint::Listen(UnixListener::bind(dir.path().join("vda.sock"))?);
//! let server = Blk::new(disk).serial("scratch").serve("vda", &cores, socket)?;
//!
//! assert!(!server.status().connected);
//! server.stop()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod blk;
mod device;
mod disk;
mod error;
#[cfg(feature = "virtio-queue")]
mod in_process;
mod interrupts;
mod net;
mod report;
mod running;
mod scsi;
mod vhost_user;
mod worker;

#[cfg(feature = "vhost-user-backend")]
pub use blk::backend::BlkBackend;
#[cfg(feature = "virtio-queue")]
pub use blk::in_process::InProcessBlk;
pub use blk::{Blk, BlkServer};
pub use error::ServeError;
#[cfg(feature = "virtio-queue")]
pub use in_process::{QueueSetup, ServedQueue};
#[cfg(feature = "virtio-queue")]
pub use net::in_process::InProcessNic;
pub use net::{HostPort, HostStatus, Nic, NicServer};
pub use queue_runtime::{
    CoreStatus, Cores, Direction, DiskStats, Histogram, Limit, OpStats, Refusal,
};
#[doc(hidden)]
pub use queue_runtime::{Frozen, Handover, HandoverError};
pub use report::{DeviceStatus, QueueStatus};
#[cfg(feature = "virtio-queue")]
pub use scsi::in_process::InProcessScsi;
pub use scsi::{Lun, LunAddress, Scsi, ScsiError, ScsiServer};
pub use vhost_user::Endpoint;
