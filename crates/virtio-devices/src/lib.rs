//! virtio-blk, virtio-scsi and virtio-net, served over vhost-user or in a VMM's own process.
//!
//! [`Cores`] are the threads. A [`Blk`] puts any [`bdev::Bdev`] behind a socket, and its queues
//! are spread over the cores as a VMM starts them. A [`Scsi`] controller does that for many.
//! A [`Nic`] puts a switch's port behind a socket, and a [`HostPort`] joins one to the host.
//!
//! Two features fit a [`Blk`] into rust-vmm instead. With `virtio-queue`, `Blk::in_process` serves a
//! VMM's own queues, and with `vhost-user-backend`, `Blk::into_backend` makes a `VhostUserBackend`.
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
pub use blk::in_process::{InProcessBlk, QueueSetup, ServedQueue};
pub use blk::{Blk, BlkServer};
pub use error::ServeError;
pub use net::{HostPort, HostStatus, Nic, NicServer};
pub use queue_runtime::{
    CoreStatus, Cores, Direction, DiskStats, Histogram, Limit, OpStats, Refusal,
};
#[doc(hidden)]
pub use queue_runtime::{Frozen, Handover, HandoverError};
pub use report::{DeviceStatus, QueueStatus};
pub use scsi::{Lun, LunAddress, Scsi, ScsiError, ScsiServer};
pub use vhost_user::Endpoint;
