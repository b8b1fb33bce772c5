//! The devices that an array is given.

use std::fs::File;
use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::task::Poll;

use bdev::{Bdev, Extent};
use lease::Leased;
use parking_lot::{Mutex, MutexGuard};

use crate::Pmem;
use crate::pmem::host;
use crate::pmem::media::Media;
use crate::shared::Waiters;

/// A device for an array, under the name that errors and the status give it.
#[derive(Clone, Debug)]
pub struct Member {
    name: String,
    /// The bdev, or why it could not be opened.
    bdev: Result<Arc<dyn Bdev>, String>,
    media: Option<Arc<Media>>,
    file: Option<Arc<File>>,
    node: Option<u32>,
    pub(crate) is_excluded: bool,
}

impl Member {
    /// A member on any block device.
    pub fn new(name: &str, bdev: Arc<dyn Bdev>) -> Self {
        Self { bdev: Ok(bdev), ..Self::missing(name, "") }
    }

    /// A member on persistent memory. An array of only such members works on their mappings
    /// directly.
    pub fn pmem(name: &str, pmem: Arc<Pmem>) -> Self {
        let (media, node) = (pmem.media.clone(), pmem.node());
        Self { file: Some(media.file.clone()), media: Some(media), node, ..Self::new(name, pmem) }
    }

    /// A member on a file, whose holes need not be read to know that it is blank.
    pub fn file(name: &str, file: Arc<bdev::File>) -> Self {
        let handle = file.as_fd().try_clone_to_owned().ok().map(|fd| Arc::new(File::from(fd)));
        let node = handle.as_deref().and_then(host::node_of);
        Self { file: handle, node, ..Self::new(name, file) }
    }

    /// A member that could not be opened, and why.
    pub fn missing(name: &str, why: &str) -> Self {
        let (name, bdev) = (name.into(), Err(why.into()));
        Self { name, bdev, media: None, file: None, node: None, is_excluded: false }
    }

    /// A member to start without, whatever it holds. Replicas that might lack an acknowledged write
    /// start all the same if every absent one is excluded.
    pub fn excluded(name: &str) -> Self {
        Self { is_excluded: true, ..Self::missing(name, "it is excluded") }
    }

    /// Says which NUMA node the member is on, where Linux does not.
    #[must_use]
    pub fn on_node(self, node: u32) -> Self {
        Self { node: Some(node), ..self }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn device(&self) -> Result<Arc<Device>, String> {
        let bdev = self.bdev.clone()?;
        Ok(Arc::new(Device {
            name: self.name.clone(),
            is_remote: bdev.is_remote(),
            connection: bdev.reconnect_generation().into(),
            bdev,
            media: self.media.clone(),
            file: self.file.clone(),
            node: self.node,
            next_copy: 0.into(),
            read_errors: 0.into(),
            repaired: 0.into(),
            is_doubtful: false.into(),
            is_fenced: false.into(),
            lease: Lease::default(),
            is_monitored: false.into(),
            abandoned_io: 0.into(),
            drained: Waiters::default(),
        }))
    }
}

/// A member whose bdev is open.
#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) bdev: Arc<dyn Bdev>,
    pub(crate) media: Option<Arc<Media>>,
    file: Option<Arc<File>>,
    pub(crate) node: Option<u32>,
    /// Which of the two superblock copies is the older, and so is written next.
    pub(crate) next_copy: AtomicUsize,
    /// The rows that could not be read.
    pub(crate) read_errors: AtomicU64,
    /// The unreadable rows that were written again.
    pub(crate) repaired: AtomicU64,
    pub(crate) is_remote: bool,
    /// The connection over which the superblock was read. Another connection may lead to another
    /// disk.
    connection: AtomicU64,
    /// Whether a replica may lack more than its backlog says.
    pub(crate) is_doubtful: AtomicBool,
    /// Whether another writer or another disk was found, and has yet to be looked into.
    pub(crate) is_fenced: AtomicBool,
    pub(crate) lease: Lease,
    /// Whether the device has a replica monitor.
    pub(crate) is_monitored: AtomicBool,
    /// How many channels have requests that no one waits for, and that may yet take effect.
    pub(crate) abandoned_io: AtomicUsize,
    /// Woken when abandoned requests end, and when the monitor ends.
    pub(crate) drained: Waiters,
}

/// A device's lease, while it has one.
#[derive(Debug, Default)]
pub(crate) struct Lease(Mutex<Option<Arc<Leased>>>);

impl Lease {
    fn lock(&self) -> MutexGuard<'_, Option<Arc<Leased>>> {
        self.0.lock()
    }

    pub(crate) fn get(&self) -> Option<Arc<Leased>> {
        self.lock().clone()
    }

    pub(crate) fn set(&self, lease: Arc<Leased>) {
        *self.lock() = Some(lease);
    }

    pub(crate) fn take(&self) -> Option<Arc<Leased>> {
        self.lock().take()
    }
}

impl Drop for Lease {
    /// Releases the lease on a thread. A polling core may be the last to drop a device, and must
    /// not wait.
    fn drop(&mut self) {
        if let Some(lease) = self.take() {
            drop(std::thread::Builder::new().name("raid-lease".into()).spawn(|| drop(lease)));
        }
    }
}

impl Device {
    /// The bdev that requests go to: the lease, if the device has one.
    pub(crate) fn io(&self) -> Arc<dyn Bdev> {
        match self.lease.get() {
            Some(lease) => lease,
            None => self.bdev.clone(),
        }
    }

    pub(crate) fn size(&self) -> u64 {
        self.bdev.info().size()
    }

    /// Notes the present connection, before the superblock is read over it.
    pub(crate) fn note_connection(&self) {
        self.connection.store(self.bdev.reconnect_generation(), SeqCst);
    }

    pub(crate) fn has_reconnected(&self) -> bool {
        self.is_remote && self.bdev.reconnect_generation() != self.connection.load(SeqCst)
    }

    /// Whether requests reach the disk whose superblock was read.
    pub(crate) fn is_connected(&self) -> bool {
        !self.is_remote || self.bdev.is_reachable() && !self.has_reconnected()
    }

    pub(crate) fn has_abandoned_io(&self) -> bool {
        self.abandoned_io.load(SeqCst) > 0
    }

    /// Waits until the device has no abandoned requests.
    pub(crate) async fn await_drained(&self) {
        poll_fn(|cx| {
            self.drained.add(cx.waker());
            if self.has_abandoned_io() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    /// The allocation of the device from `offset` on. This may block.
    pub(crate) fn extent(&self, offset: u64) -> Extent {
        match &self.file {
            Some(file) => Extent::in_file(file, offset, self.size()),
            None => self.bdev.extent(offset),
        }
    }
}
