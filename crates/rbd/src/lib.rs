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
mod image;
mod library;
mod options;

use std::io;
use std::sync::Arc;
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
}

impl Rbd {
    /// The first step in opening one.
    pub fn options() -> Options {
        Options::default()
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
        let size = within(self.timeout, move || image.size()).map_err(io::Error::other)?;
        let block = u64::from(self.info().block_size().bytes());
        self.shape.grow(size - size % block).map_err(io::Error::other)
    }

    fn is_remote(&self) -> bool {
        true
    }
}
