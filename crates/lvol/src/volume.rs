//! A volume or snapshot, as its users see it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use bdev::{Bdev, Channel, Extent, Info, Opening, Shape, WriteClaim, checked};
use uuid::Uuid;

use crate::channel::VolumeChannel;
use crate::format::{Geometry, Kind};
use crate::map::{Condition, Map};
use crate::shared::{Shared, lock};
use crate::{Error, Pool};

/// When a volume takes its space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provisioning {
    /// As it is written. Its writes wait while the pool is full.
    Thin,
    /// At once, and again for each snapshot, so that it can always be written in full.
    Thick,
}

/// What the pool keeps of a volume.
pub(crate) struct VolumeState {
    pub(crate) shape: Shape,
    is_dirty: Arc<AtomicBool>,
    map: Mutex<Map>,
}

impl VolumeState {
    pub(crate) fn new(map: Map, geometry: Geometry) -> Result<Arc<Self>, Error> {
        let info = geometry.volume_info(map.record.size)?;
        let shape = Shape::new(info.with_read_only(map.record.kind == Kind::Snapshot));
        Ok(Arc::new(Self { shape, is_dirty: map.dirty_flag(), map: Mutex::new(map) }))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Map> {
        lock(&self.map)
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

    /// Whether it has a change that is not durable.
    #[inline]
    pub(crate) fn is_dirty(&self) -> bool {
        self.is_dirty.load(Ordering::Acquire)
    }
}

/// A volume, or a snapshot, which is a read-only one. It keeps its pool open.
#[derive(Clone)]
pub struct Volume {
    pub(crate) state: Arc<VolumeState>,
    pub(crate) pool: Pool,
}

/// A volume at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// Unique in its pool.
    pub name: String,
    /// Its identity, through renaming and reverting.
    pub uuid: Uuid,
    /// In bytes.
    pub size: u64,
    /// The bytes of its clusters, shared or not.
    pub allocated: u64,
    /// `None` for a snapshot.
    pub provisioning: Option<Provisioning>,
    /// The name of the snapshot that it last had all in common with.
    pub parent: Option<String>,
    /// For a snapshot, the name of the volume that it was taken of, while that exists.
    pub source: Option<String>,
    /// When it was made, to the second.
    pub created: SystemTime,
    /// Whether it has a channel open.
    pub in_use: bool,
    /// Whether a write waits for the pool to have space.
    pub held: bool,
    /// What is wrong with its metadata. A damaged volume can only be deleted.
    pub damage: Option<String>,
}

impl Volume {
    /// What it is now.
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
            allocated: self.shared().geometry.bytes(allocated),
            provisioning: match record.kind {
                Kind::Thin => Some(Provisioning::Thin),
                Kind::Thick => Some(Provisioning::Thick),
                Kind::Snapshot => None,
            },
            parent: self.pool.name_of(record.parent),
            source: self.pool.name_of(record.source),
            created: created.unwrap_or(SystemTime::UNIX_EPOCH),
            in_use,
            held,
            damage: if let Condition::Damaged(why) = condition { Some(why) } else { None },
        }
    }

    /// The bytes of the clusters that it shares with no other, which deleting it would free.
    /// This reads its whole map.
    pub fn exclusive(&self) -> u64 {
        let leaves: Vec<_> = self.state.lock().leaves.keys().copied().collect();
        let owned = leaves.into_iter().map(|number| self.state.lock().owned_in(number));
        self.shared().geometry.bytes(owned.sum::<u64>())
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
