//! The one sector whose replacement commits a change.

use std::ops::Range;

use bdev::BlockSize;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Geometry, LOG_SLOT, MAX_LOG, Page, Root, page_of};
use crate::Error;

/// The offsets of the two superblocks.
pub(crate) const SLOTS: [u64; 2] = [0, 64 << 10];

/// The bytes of the header that a lease under the pool may use. The pool ignores them.
pub(crate) const LEASE: Range<u64> = 32 << 10..36 << 10;
/// The bytes of the header in which the pool tries out what a discard does.
pub(crate) const SCRATCH: Range<u64> = 96 << 10..128 << 10;

const MAGIC: [u8; 8] = *b"VHT-POOL";
const VERSION: u32 = 2;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Superblock {
    magic: [u8; 8],
    version: U32,
    /// The CRC-32 of all 512 bytes, with this field as zeros.
    crc: U32,
    /// Compatible features. A writer clears those that it does not know.
    compatible: U64,
    /// Incompatible features. A reader refuses the pool if it does not know one.
    incompatible: U64,
    pub(crate) uuid: [u8; 16],
    pub(crate) generation: U64,
    /// Names the journal that goes with this pool.
    pub(crate) session: U64,
    block_size: U32,
    cluster_size: U32,
    pub(crate) clusters: U32,
    reserved: U32,
    /// The number that the next volume gets.
    pub(crate) next_id: U64,
    pub(crate) directory: Root,
    pub(crate) bitmap: Root,
    /// This field and the next four are 0 if the last writer did not know them.
    pub(crate) flags: U32,
    /// No cluster from this one on has ever held data.
    pub(crate) high_water: U32,
    /// Changes whenever the pool may have lost unflushed writes without knowing whose.
    pub(crate) cache_epoch: U64,
    /// The boot in which the pool is open without a journal, and so commits each new cluster before
    /// it acknowledges the write. Otherwise 0.
    pub(crate) write_through: U64,
    /// The start and end of the longest runs of free clusters that are allocated in the base.
    backed: [[U32; 2]; 32],
    /// Where the log begins and ends. This field and the next are 0 in version 1.
    log: [U64; 2],
    /// Names the records of the log that follow this checkpoint.
    pub(crate) log_id: U64,
    unused: [u8; 72],
}

const _: () = assert!(size_of::<Superblock>() == 512);

/// What the two slots hold.
pub(crate) struct Copies {
    pub(crate) newest: Superblock,
    pub(crate) geometry: Geometry,
    /// The offset of the slot that holds no valid superblock, if any.
    pub(crate) broken: Option<u64>,
    /// The offset of the slot that a next commit may tear.
    pub(crate) spare: u64,
}

impl Superblock {
    /// The pool was not closed with all of its changes stored.
    pub(crate) const IS_OPEN: u32 = 1;
    /// Every writer has kept the volumes' content ids.
    pub(crate) const HAS_IDS: u32 = 2;
    /// A volume may have been overwritten since its content id was stored.
    pub(crate) const HAS_STALE_IDS: u32 = 4;

    /// The log has changes of a damaged volume, which no checkpoint has.
    pub(crate) const KEEPS_LOG: u32 = 8;
    /// Under either of these flags, the log may have records.
    pub(crate) const HAS_LOG: u32 = Self::IS_OPEN | Self::KEEPS_LOG;

    pub(crate) fn version(&self) -> u32 {
        self.version.get()
    }

    /// The bytes of the log, which may be none.
    pub(crate) fn log(&self) -> Range<u64> {
        self.log[0].get()..self.log[1].get()
    }

    pub(crate) fn set_log(&mut self, bytes: Range<u64>) {
        self.log = [bytes.start.into(), bytes.end.into()];
    }

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }

    pub(crate) fn backed(&self) -> impl Iterator<Item = Range<u32>> {
        self.backed.iter().map(|[start, end]| start.get()..end.get())
    }

    pub(crate) fn set_backed(&mut self, mut runs: Vec<Range<u32>>) {
        runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
        runs.resize(self.backed.len(), 0..0);
        for (stored, run) in self.backed.iter_mut().zip(runs) {
            *stored = [run.start.into(), run.end.into()];
        }
    }

    /// The superblock of an empty pool.
    pub(crate) fn new(geometry: Geometry, clusters: u32) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            uuid: uuid::Uuid::new_v4().into_bytes(),
            block_size: geometry.block.bytes().into(),
            cluster_size: geometry.cluster_size().into(),
            clusters: clusters.into(),
            next_id: 1.into(),
            ..Self::new_zeroed()
        }
    }

    pub(crate) fn encode(mut self) -> Page {
        (self.version, self.compatible, self.unused) = (VERSION.into(), 0.into(), [0; _]);
        self.crc = self.checksum().into();
        page_of(self.as_bytes())
    }

    fn checksum(mut self) -> u32 {
        self.crc = 0.into();
        crc32fast::hash(self.as_bytes())
    }

    /// Chooses the newer valid superblock. Returns `None` if neither slot has the magic number.
    pub(crate) fn choose(slots: &[Page; 2]) -> Result<Option<Copies>, Error> {
        let read = slots.each_ref().map(|page| Self::read_from_prefix(page).ok().map(|(it, _)| it));
        let claimed = read.map(|block| block.filter(|block| block.magic == MAGIC));
        if claimed.iter().all(Option::is_none) {
            return Ok(None);
        }
        let sound = claimed
            .map(|block| block.filter(|block| cfg!(fuzzing) || block.crc == block.checksum()));
        let age = |slot: usize| sound[slot].map(|block| block.generation.get());
        let slot = usize::from(age(1) > age(0));
        let newest = sound[slot].ok_or(Error::PoolDamaged("superblock"))?;

        let (version, features) = (newest.version.get(), newest.incompatible.get());
        if !(1..=VERSION).contains(&version) || features != 0 {
            return Err(Error::Unsupported { version, features });
        }
        let geometry = newest.geometry().ok_or(Error::PoolDamaged("superblock"))?;
        let spare = SLOTS[1 - slot];
        let broken = sound[1 - slot].is_none().then_some(spare);
        Ok(Some(Copies { newest, geometry, broken, spare }))
    }

    fn geometry(&self) -> Option<Geometry> {
        let block = BlockSize::try_from(self.block_size.get()).ok()?;
        let geometry = Geometry::new(block, self.cluster_size.get().into()).ok()?;
        let sizes = geometry.first_cluster() + 1..=Geometry::MAX_POOL_CLUSTERS;
        let can_count_on = self.generation.get().max(self.next_id.get()) < 1 << 63;
        let (log, room) =
            (self.log(), super::geometry::HEADER..=geometry.bytes(self.clusters.get()));
        let has_sound_log = log == (0..0)
            || [log.start, log.end]
                .iter()
                .all(|it| room.contains(it) && it.is_multiple_of(LOG_SLOT))
                && (log.start..=log.start + MAX_LOG).contains(&log.end);
        (sizes.contains(&self.clusters.get()) && can_count_on && has_sound_log).then_some(geometry)
    }
}
