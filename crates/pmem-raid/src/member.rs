//! The devices that an array is given.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use bdev::{Bdev, Extent};

use crate::Pmem;
use crate::pmem::host;
use crate::pmem::media::Media;

/// A device for an array, under the name that errors and the status give it.
#[derive(Clone, Debug)]
pub struct Member {
    name: String,
    /// Or why there is none.
    bdev: Result<Arc<dyn Bdev>, String>,
    media: Option<Arc<Media>>,
    file: Option<Arc<File>>,
    node: Option<u32>,
}

impl Member {
    /// Any block device.
    pub fn new(name: &str, bdev: Arc<dyn Bdev>) -> Self {
        Self { bdev: Ok(bdev), ..Self::missing(name, "") }
    }

    /// Persistent memory. An array of only such members works on their mappings directly.
    pub fn pmem(name: &str, pmem: Arc<Pmem>) -> Self {
        let (media, node) = (pmem.media.clone(), pmem.node());
        Self { file: Some(media.file.clone()), media: Some(media), node, ..Self::new(name, pmem) }
    }

    /// A file, whose holes need not be read to know that it is blank.
    pub fn file(name: &str, file: Arc<bdev::File>) -> Self {
        let handle = file.as_fd().try_clone_to_owned().ok().map(|fd| Arc::new(File::from(fd)));
        let node = handle.as_deref().and_then(host::node_of);
        Self { file: handle, node, ..Self::new(name, file) }
    }

    /// One that could not be opened, and why.
    pub fn missing(name: &str, why: &str) -> Self {
        Self { name: name.into(), bdev: Err(why.into()), media: None, file: None, node: None }
    }

    /// Says which NUMA node it is on, where Linux does not.
    #[must_use]
    pub fn on_node(self, node: u32) -> Self {
        Self { node: Some(node), ..self }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn device(&self) -> Result<Arc<Device>, String> {
        Ok(Arc::new(Device {
            name: self.name.clone(),
            bdev: self.bdev.clone()?,
            media: self.media.clone(),
            file: self.file.clone(),
            node: self.node,
            next_copy: 0.into(),
            read_errors: 0.into(),
            repaired: 0.into(),
        }))
    }
}

/// A member that is there.
#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) bdev: Arc<dyn Bdev>,
    pub(crate) media: Option<Arc<Media>>,
    file: Option<Arc<File>>,
    pub(crate) node: Option<u32>,
    /// The older of its two superblocks.
    pub(crate) next_copy: AtomicUsize,
    /// In rows.
    pub(crate) read_errors: AtomicU64,
    pub(crate) repaired: AtomicU64,
}

impl Device {
    pub(crate) fn size(&self) -> u64 {
        self.bdev.info().size()
    }

    /// It may block.
    pub(crate) fn extent(&self, offset: u64) -> Extent {
        match &self.file {
            Some(file) => Extent::in_file(file, offset, self.size()),
            None => self.bdev.extent(offset),
        }
    }
}
