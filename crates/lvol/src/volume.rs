//! A volume or snapshot, as its users see it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use bdev::{Bdev, Channel, Extent, Info, Opening, Shape, WriteClaim, checked};
use parking_lot::{Mutex, MutexGuard};
use uuid::Uuid;

use crate::activity::Activity;
use crate::channel::VolumeChannel;
use crate::format::{Geometry, Kind, LEAF, Mask, Piece};
use crate::map::{Condition, Map};
use crate::shared::Shared;
use crate::space::Runs;
use crate::{Error, Pool};

/// When a volume takes its space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provisioning {
    /// Space is taken as the volume is written. Its writes wait while the pool is full.
    Thin,
    /// Space is reserved at once, and again for each snapshot, so that the whole volume can always
    /// be written.
    Thick,
}

/// What the pool keeps of a volume.
pub(crate) struct VolumeState {
    pub(crate) shape: Shape,
    pub(crate) activity: Arc<Activity>,
    map: Mutex<Map>,
}

impl VolumeState {
    pub(crate) fn new(map: Map, geometry: Geometry) -> Result<Arc<Self>, Error> {
        let is_fine = map.record.has_fine_granule;
        let granule = if is_fine { geometry.subcluster_size() } else { geometry.cluster_size() };
        let info = geometry.volume_info(map.record.size)?.with_granule(granule);
        let shape = Shape::new(info.with_read_only(map.record.kind == Kind::Snapshot));
        Ok(Arc::new(Self { shape, activity: map.activity.clone(), map: Mutex::new(map) }))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Map> {
        self.map.lock()
    }

    /// The map, unless it is damaged or deleted.
    pub(crate) fn usable(&self) -> Result<MutexGuard<'_, Map>, Error> {
        let map = self.lock();
        let name = || map.record.name.clone();
        match &map.condition {
            Condition::Damaged(why) => Err(Error::Damaged { name: name(), damage: why.clone() }),
            Condition::Deleted => Err(Error::NoSuchVolume(name())),
            Condition::Sound | Condition::Frozen => Ok(map),
        }
    }

    /// Shows `visit` each mapping as a piece, with its subclusters that the volume owns. The map is
    /// locked for one leaf's clusters at a time.
    pub(crate) fn for_each_reference(&self, mut visit: impl FnMut(Piece, Mask)) {
        let mut next = 0;
        loop {
            let map = self.lock();
            let start = map.next_mapped(next);
            if start >= map.clusters() {
                return;
            }
            next = (start + 1).next_multiple_of(LEAF);
            map.references(start..next).for_each(|(piece, owned)| visit(piece, owned));
        }
    }

    /// The pool's clusters that the volume has to itself. This reads its whole map.
    pub(crate) fn owned(&self) -> Runs {
        self.lock().kept_clusters().collect()
    }

    /// Whether the volume has a change that is not durable.
    #[inline]
    pub(crate) fn is_dirty(&self) -> bool {
        self.activity.is_dirty.load(Ordering::Acquire)
    }
}

/// A volume, or a snapshot, which is a read-only volume. It keeps its pool open.
#[derive(Clone)]
pub struct Volume {
    pub(crate) state: Arc<VolumeState>,
    pub(crate) pool: Pool,
}

/// A volume at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The volume's name, which is unique in its pool.
    pub name: String,
    /// The volume's UUID, which a rename or a revert keeps.
    pub uuid: Uuid,
    /// The volume's size in bytes.
    pub size: u64,
    /// The bytes of the volume's subclusters, shared or not.
    pub allocated: u64,
    /// Whether the volume is thin or thick, or `None` for a snapshot.
    pub provisioning: Option<Provisioning>,
    /// The name of the snapshot that the volume last shared all its clusters with.
    pub parent: Option<String>,
    /// For a snapshot, the name of the volume that it was taken of, while that exists.
    pub source: Option<String>,
    /// When the volume was made, to the second.
    pub created: SystemTime,
    /// Whether the volume has a channel open.
    pub in_use: bool,
    /// Whether a write waits for space, in the pool or in the storage under it.
    pub held: bool,
    /// Whether the volume may have lost writes, which its next flush will report.
    pub has_lost_writes: bool,
    /// What is wrong with the volume's metadata. A damaged volume can only be deleted.
    pub damage: Option<String>,
}

impl Volume {
    /// The pool that the volume is in.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The volume's name now. This is cheaper than [`describe`](Self::describe).
    pub fn name(&self) -> String {
        self.state.lock().record.name.clone()
    }

    /// The volume's UUID, which a rename or a revert keeps. It is nil if the volume's record is lost.
    pub fn uuid(&self) -> Uuid {
        self.state.lock().record.uuid
    }

    /// Describes the volume as it is now.
    pub fn describe(&self) -> Description {
        let map = self.state.lock();
        let (record, allocated) = (map.record.clone(), map.allocated());
        let (condition, in_use, held) = (map.condition.clone(), map.is_in_use(), map.is_held);
        drop(map);
        let created = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(record.created));
        Description {
            name: record.name,
            uuid: record.uuid,
            size: record.size,
            allocated: self.shared().geometry.offset_of(allocated),
            provisioning: match record.kind {
                Kind::Thin => Some(Provisioning::Thin),
                Kind::Thick => Some(Provisioning::Thick),
                Kind::Snapshot => None,
            },
            parent: self.pool.name_of(record.parent),
            source: self.pool.name_of(record.source),
            created: created.unwrap_or(SystemTime::UNIX_EPOCH),
            in_use,
            held: held || self.state.activity.awaits_space(),
            has_lost_writes: self.state.activity.has_loss.load(Ordering::Acquire),
            damage: if let Condition::Damaged(why) = condition { Some(why) } else { None },
        }
    }

    /// The bytes of the subclusters that the volume shares with no other, which deleting it would
    /// free. This reads its whole map.
    pub fn exclusive(&self) -> u64 {
        let mut count = 0;
        self.state.for_each_reference(|_, owned| count += u64::from(owned.count()));
        self.shared().geometry.offset_of(count)
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        self.pool.shared()
    }
}

impl Bdev for Volume {
    fn info(&self) -> Info {
        self.state.shape.info()
    }

    fn base(&self) -> Option<&dyn Bdev> {
        Some(self.pool.base())
    }

    /// A pool caches, so it is never on storage that changes hands.
    fn claim_writing(&self) -> Option<WriteClaim> {
        None
    }

    /// A pool has one writer, so no other host writes its volumes.
    fn is_exclusive(&self) -> bool {
        true
    }

    fn free_space(&self) -> Option<u64> {
        let is_thin = self.state.lock().record.kind == Kind::Thin;
        is_thin.then(|| self.pool.measure().free)
    }

    fn unallocated(&self) -> Option<u64> {
        Some(self.info().size().saturating_sub(self.describe().allocated))
    }

    /// A volume reports each loss once, and only its pool may clear a failure of the base.
    fn clear_flush_failure(&self) {}

    fn disk_id(&self) -> Option<u64> {
        let map = self.state.lock();
        let (high, low) = map.record.uuid.as_u64_pair();
        Some(high ^ low ^ map.record.incarnation)
    }

    fn cache_epoch(&self) -> u64 {
        self.pool.cache_epoch()
    }

    fn content_id(&self) -> Option<u64> {
        self.state.lock().content_id()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(checked(&self.state.shape, opening, VolumeChannel::open(self, opening)?))
    }

    fn extent(&self, offset: u64) -> Extent {
        self.state.lock().extent(offset).at_most(self.info().size().saturating_sub(offset))
    }
}

impl fmt::Debug for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Volume").field("info", &self.info()).finish_non_exhaustive()
    }
}
