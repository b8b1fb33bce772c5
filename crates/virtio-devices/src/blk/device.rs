//! What a driver sees of a disk: its features and its configuration space.

use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bdev::{Bdev, Opening};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_CONFIG_WCE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH,
    VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_WRITE_ZEROES,
};
use zerocopy::IntoBytes;

use super::handler::BlkHandler;
use super::wire::{Config, ID_BYTES, Sectors};
use crate::device::{Device, Handler};
use crate::disk::{GuestDisk, GuestMeter};
use crate::interrupts::Coalescing;
use crate::report::Report;

/// With its header and status, a request then fits QEMU's default ring of 128 descriptors.
const MAX_SEGMENTS: u32 = 126;

/// The most that one discard or write of zeroes covers: 1 GiB.
pub(super) const MAX_EXTENT_SECTORS: u32 = 1 << 21;

/// The cache mode that the driver believes in. These values are kept in the in-flight log.
const WRITE_THROUGH: u64 = 1;
const WRITE_BACK: u64 = 2;

/// What a disk's queues share with it.
#[derive(Debug)]
pub(super) struct Disk {
    pub(super) serial: [u8; ID_BYTES],
    pub(super) read_only: bool,
    pub(super) write_cache: bool,
    pub(super) cache_mode: AtomicU64,
    pub(super) meter: Arc<GuestMeter>,
    pub(super) coalescing: Coalescing,
    pub(super) report: Arc<Report>,
}

impl Disk {
    /// Whether each write must be durable when it completes (5.2.5, 5.2.6.2).
    ///
    /// Where the mode that the driver chose is unknown, the safe one is used.
    #[inline]
    pub(super) fn writes_through(&self, features: u64) -> bool {
        if features >> VIRTIO_BLK_F_FLUSH & 1 == 0 {
            true
        } else if features >> VIRTIO_BLK_F_CONFIG_WCE & 1 == 0 {
            !self.write_cache
        } else {
            self.cache_mode.load(Relaxed) != WRITE_BACK
        }
    }
}

pub(super) struct BlkDevice {
    pub(super) bdev: Arc<dyn Bdev>,
    pub(super) queues: u16,
    pub(super) disk: Arc<Disk>,
}

impl Device for BlkDevice {
    fn kind(&self) -> &'static str {
        "blk"
    }

    fn features(&self) -> u64 {
        let always = 1 << VIRTIO_BLK_F_SEG_MAX
            | 1 << VIRTIO_BLK_F_BLK_SIZE
            | 1 << VIRTIO_BLK_F_FLUSH
            | 1 << VIRTIO_BLK_F_CONFIG_WCE
            | 1 << VIRTIO_BLK_F_MQ;
        if self.disk.read_only {
            always | 1 << VIRTIO_BLK_F_RO
        } else {
            always | 1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES
        }
    }

    fn max_queues(&self) -> u16 {
        self.queues
    }

    fn is_near(&self, node: u32) -> bool {
        self.bdev.is_near(node)
    }

    fn disks(&self) -> Vec<GuestDisk> {
        let (bdev, meter) = (self.bdev.clone(), self.disk.meter.clone());
        vec![GuestDisk { key: 0, serial: 0, prefix: String::new(), bdev, meter }]
    }

    fn read_config(&self) -> Vec<u8> {
        let info = self.bdev.info();
        let config = Config {
            capacity: (info.size() / u64::from(Sectors::BYTES)).into(),
            seg_max: MAX_SEGMENTS.into(),
            blk_size: info.block_size().bytes().into(),
            writeback: (self.driver_state() == WRITE_BACK).into(),
            num_queues: self.queues.into(),
            max_discard_sectors: MAX_EXTENT_SECTORS.into(),
            max_discard_seg: 1.into(),
            discard_sector_alignment: (info.granule() / Sectors::BYTES).into(),
            max_write_zeroes_sectors: MAX_EXTENT_SECTORS.into(),
            max_write_zeroes_seg: 1.into(),
            write_zeroes_may_unmap: 1,
            ..Config::default()
        };
        config.as_bytes().into()
    }

    /// Only `writeback` can change. A front end may write the fields around it as they are.
    fn write_config(&self, offset: usize, bytes: &[u8]) -> bool {
        let position = offset_of!(Config, writeback).checked_sub(offset);
        let Some(&writeback) = position.and_then(|position| bytes.get(position)) else {
            return false;
        };
        self.set_driver_state(if writeback == 0 { WRITE_THROUGH } else { WRITE_BACK });
        true
    }

    fn driver_state(&self) -> u64 {
        self.disk.cache_mode.load(Relaxed)
    }

    fn set_driver_state(&self, state: u64) {
        self.disk.cache_mode.store(state, Relaxed);
    }

    fn initial_driver_state(&self) -> u64 {
        if self.disk.write_cache { WRITE_BACK } else { WRITE_THROUGH }
    }

    fn coalescing(&self) -> Coalescing {
        self.disk.coalescing.clone()
    }

    fn open_queue(
        &self,
        _: u16,
        features: u64,
        opening: &Opening<'_>,
    ) -> io::Result<Box<dyn Handler>> {
        let channel = self.disk.meter.open(&*self.bdev, opening)?;
        Ok(Box::new(BlkHandler::new(self.disk.clone(), features, channel, opening.depth())))
    }
}
