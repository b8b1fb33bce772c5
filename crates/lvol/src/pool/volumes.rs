//! Making, changing and deleting one volume.

use std::time::SystemTime;

use bdev::IoError;
use parking_lot::MutexGuard;
use uuid::Uuid;

use super::{Catalog, Pool, deferred};
use crate::backing::fill_holes;
use crate::format::{Kind, Record, random_id};
use crate::map::{Map, Mappings};
use crate::volume::VolumeState;
use crate::{Error, Provisioning, Volume};

impl Provisioning {
    pub(super) fn kind(self) -> Kind {
        match self {
            Self::Thin => Kind::Thin,
            Self::Thick => Kind::Thick,
        }
    }
}

/// The record of a volume with no relatives.
pub(super) fn new_record(catalog: &mut Catalog, name: &str, kind: Kind, size: u64) -> Record {
    let id = catalog.next_id;
    catalog.next_id += 1;
    Record {
        id,
        uuid: Uuid::new_v4(),
        name: name.to_owned(),
        kind,
        #[expect(clippy::cast_possible_truncation, reason = "a false relative only costs space")]
        family: id as u32,
        size,
        created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
        parent: 0,
        source: 0,
        sequence: 0,
        content: random_id(),
        incarnation: 0,
        has_fine_granule: true,
    }
}

/// The map of a sound volume that is not a snapshot.
pub(super) fn changeable(volume: &VolumeState) -> Result<MutexGuard<'_, Map>, Error> {
    let map = volume.usable()?;
    match map.record.kind {
        Kind::Snapshot => Err(Error::IsSnapshot(map.record.name.clone())),
        _ => Ok(map),
    }
}

impl Pool {
    /// Makes a volume of `size` bytes that reads as zeros. It has the pool's block size.
    pub fn create(&self, name: &str, size: u64, how: Provisioning) -> Result<Volume, Error> {
        let _change = self.lock_for_change()?;
        self.shared().geometry.volume_info(size)?;
        let record = new_record(&mut self.catalog(), name, how.kind(), size);
        self.add(record, Mappings::default())
    }

    pub(super) fn add(&self, record: Record, mappings: Mappings) -> Result<Volume, Error> {
        let mut catalog = self.catalog();
        catalog.admit(&[&record.name])?;
        let (name, kind) = (record.name.clone(), record.kind);
        let mut map = Map::new(self.shared(), record, Mappings::default());
        map.replace_mappings(mappings);
        let reserved = map.reserve(map.reservation_as(map.record.kind, map.record.size));
        // The snapshot still has the leaves, so no reference ends here.
        reserved.inspect_err(|_| drop(map.delete()))?;
        let volume = VolumeState::new(map, self.shared().geometry)?;
        catalog.add(volume.clone());
        drop(catalog);
        self.store_or_undo(kind == Kind::Thick, || drop(self.catalog().delete(&name)))?;
        Ok(self.handle(volume))
    }

    /// Grows a volume, in use or not. What is added reads as zeros.
    pub fn resize(&self, name: &str, size: u64) -> Result<(), Error> {
        let _change = self.lock_for_change()?;
        let volume = self.catalog().get(name)?;
        self.grow(&volume, size)
    }

    pub(super) fn grow(&self, volume: &VolumeState, size: u64) -> Result<(), Error> {
        self.shared().geometry.volume_info(size)?;
        let map = changeable(volume)?;
        if size < map.record.size {
            return Err(Error::Shrinks { name: map.record.name.clone(), size: map.record.size });
        }
        let kind = map.record.kind;
        drop(map);
        self.reshape(volume, kind, size)?;
        // This cannot fail, since the size was checked to be whole blocks.
        let _ = volume.shape.grow(size);
        Ok(())
    }

    /// Makes a volume thin or thick. No data moves.
    pub fn set_provisioning(&self, name: &str, how: Provisioning) -> Result<(), Error> {
        let _change = self.lock_for_change()?;
        let volume = self.catalog().get(name)?;
        let size = changeable(&volume)?.record.size;
        if how == Provisioning::Thick {
            let filled = fill_holes(self.base(), self.shared(), volume.owned().iter());
            filled.map_err(|_| Error::BaseFull(size))?;
        }
        self.reshape(&volume, how.kind(), size)
    }

    fn reshape(&self, volume: &VolumeState, kind: Kind, size: u64) -> Result<(), Error> {
        let mut map = volume.lock();
        let (before, reservation) =
            ((map.record.kind, map.record.size), map.reservation_as(kind, size));
        let promises_more = reservation.clusters > map.reservation.clusters;
        map.reserve(reservation)?;
        (map.record.kind, map.record.size) = (kind, size);
        if kind != before.0 {
            map.update_reservation();
        }
        map.touch();
        drop(map);
        self.store_or_undo(promises_more, || {
            let mut map = volume.lock();
            (map.record.kind, map.record.size) = before;
            map.update_reservation();
            map.touch();
        })
    }

    /// Says that a volume's data came from elsewhere, so that it has no
    /// [content id](bdev::Bdev::content_id) until it is next changed.
    pub fn forget_content_id(&self, name: &str) -> Result<(), Error> {
        let _change = self.lock_for_change()?;
        let volume = self.catalog().get(name)?;
        changeable(&volume)?.set_content(0);
        self.shared().commit().map(drop).map_err(deferred)
    }

    /// Renames a volume or snapshot, in use or not.
    pub fn rename(&self, name: &str, new_name: &str) -> Result<(), Error> {
        let _change = self.lock_for_change()?;
        self.catalog().rename(name, new_name)?;
        self.store_or_undo(false, || drop(self.catalog().rename(new_name, name)))
    }

    /// Fails if the pool is in no state to delete anything. A pool can delete while its base is
    /// full.
    pub fn check_deletion(&self) -> Result<(), Error> {
        match self.check_base() {
            Err(Error::Failed(IoError::NoSpace)) => Ok(()),
            outcome => outcome,
        }
    }

    /// Deletes a volume or snapshot that has no channel open. No other volume changes, whatever it
    /// shares with the deleted one.
    pub fn delete(&self, name: &str) -> Result<(), Error> {
        let _change = self.0.change_lock.lock();
        self.check_deletion()?;
        self.catalog().delete(name)?;
        self.commit_and_reclaim()
    }
}
