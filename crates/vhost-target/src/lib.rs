//! Serves virtual machines their disks and network over vhost-user, from polling cores.
//!
//! This is the library under the `vhost-target` daemon. Without the default `daemon` feature it
//! needs neither tokio nor clap.
//!
//! [`Cores`] are the threads. A [`Blk`] puts any `bdev::Bdev` behind a socket, and its queues
//! are spread over the cores as a VMM starts them. A [`Scsi`] controller does that for many.
//! A [`Nic`] puts a switch's port behind a socket, and a [`HostPort`] joins one to the host.
//!
//! | Feature | Adds |
//! |---|---|
//! | `engine` | The module `engine`, which runs whole topologies as the daemon does |
//! | `virtio-queue` | `Blk::in_process`, `Scsi::in_process` and `Nic::in_process`, on a VMM's own queues |
//! | `vhost-user-backend` | `Blk::into_backend`, which makes a `VhostUserBackend` |
//!
//! ```
//! use std::os::unix::net::UnixListener;
//! use std::sync::Arc;
//!
//! use bdev::{BlockSize, Ram};
//! use executor::PollMode;
//! use vhost_target::{Blk, Cores, Endpoint};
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

#[cfg(feature = "engine")]
pub mod engine;

#[cfg(feature = "vhost-user-backend")]
pub use virtio_devices::BlkBackend;
pub use virtio_devices::{
    Blk, BlkServer, CoreStatus, Cores, DeviceStatus, Direction, DiskStats, Endpoint, Histogram,
    HostPort, HostStatus, Limit, Lun, LunAddress, Nic, NicServer, OpStats, QueueStatus, Refusal,
    Scsi, ScsiError, ScsiServer, ServeError,
};
#[doc(hidden)]
pub use virtio_devices::{Frozen, Handover, HandoverError};
#[cfg(feature = "virtio-queue")]
pub use virtio_devices::{InProcessBlk, InProcessNic, InProcessScsi, QueueSetup, ServedQueue};
