//! A [`bdev::Bdev`] on an image in a Ceph cluster.
//!
//! `librbd.so.1` is loaded when the first image is opened, so building needs no Ceph, and a program
//! that opens none needs none to run. Each channel makes librbd's asynchronous calls on its own
//! thread, and librbd's threads wake it with the results. librbd's cache is off, so a write that
//! has completed is on the cluster.
//!
//! ```no_run
//! use conformance::User;
//! use rbd::Rbd;
//!
//! let disk = Rbd::options().config("/etc/ceph/ceph.conf").user("vms").open("rbd", "vm1-root")?;
//! User::new(&disk, true).write(0, &[1; 512])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod channel;
mod error;
mod fence;
mod image;
mod library;
mod options;
mod presence;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bdev::{Bdev, Channel, Info, Opening, Shape, checked};

use self::channel::RbdChannel;
pub use self::error::Error;
use self::image::{Image, within};
pub use self::options::Options;

/// An open image or snapshot. While the cluster is away, its requests wait.
#[derive(Debug)]
pub struct Rbd {
    image: Arc<Image>,
    shape: Shape,
    timeout: Duration,
    disk_id: Option<u64>,
}

impl Rbd {
    /// The first step in opening an image.
    pub fn options() -> Options {
        Options::default()
    }

    /// The address by which the cluster knows this client.
    pub fn address(&self) -> Option<String> {
        self.image.address()
    }

    /// Whether the last look has found the image gone. Only a read-only image can be removed.
    pub fn is_removed(&self) -> bool {
        self.image.is_removed.load(Relaxed)
    }

    /// Whether another client has had this one blocklisted, so that every request fails.
    pub fn is_blocklisted(&self) -> bool {
        self.image.is_blocklisted.load(Relaxed)
    }
}

impl Bdev for Rbd {
    fn info(&self) -> Info {
        self.shape.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(checked(&self.shape, opening, RbdChannel::new(self.image.clone(), opening)))
    }

    fn refresh(&self) -> io::Result<()> {
        let image = self.image.clone();
        let size = within(self.timeout, move || image.refresh().and_then(|()| image.size()));
        let size = size.map_err(io::Error::other)?;
        let block = u64::from(self.info().block_size().bytes());
        self.shape.grow(size - size % block).map_err(io::Error::other)
    }

    fn is_remote(&self) -> bool {
        true
    }

    /// The user has taken the image over, so Ceph is told to refuse whoever had it before.
    fn set_lease_range(&self, _: Range<u64>) {
        if self.info().read_only() {
            return;
        }
        let image = self.image.clone();
        if let Err(error) = within(self.timeout, move || image.take_over()) {
            tracing::warn!("only its lease keeps other writers off {:?}: {error}", self.image.name);
        }
    }

    fn disk_id(&self) -> Option<u64> {
        self.disk_id
    }
}
