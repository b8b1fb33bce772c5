//! Making, changing and deleting one volume.

use std::mem;
use std::sync::{Arc, MutexGuard};
use std::time::SystemTime;

use uuid::Uuid;

use super::catalog::Deleted;
use super::{Catalog, Pool};
use crate::format::{Kind, LEAF, Record};
use crate::map::{Condition, Leaves, Map, Route};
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
    }
}

/// The map of a sound volume that is no snapshot.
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
        let _manager = self.manage()?;
        self.shared().geometry.volume_info(size)?;
        let record = new_record(&mut self.catalog(), name, how.kind(), size);
        self.add(record, Leaves::new())
    }

    pub(super) fn add(&self, record: Record, leaves: Leaves) -> Result<Volume, Error> {
        let mut catalog = self.catalog();
        catalog.admit(&[&record.name])?;
        let mut map = Map::new(self.shared(), record, Leaves::new());
        map.replace_leaves(leaves);
        map.book(map.booking_as(map.record.kind, map.record.size))?;
        let volume = VolumeState::new(map, self.shared().geometry)?;
        catalog.add(volume.clone());
        drop(catalog);
        self.shared().commit().map(|_| self.handle(volume))
    }

    /// Grows a volume, in use or not. What is added reads as zeros.
    pub fn resize(&self, name: &str, size: u64) -> Result<(), Error> {
        let _manager = self.manage()?;
        let volume = self.catalog().get(name)?;
        self.grow(&volume, size)
    }

    pub(super) fn grow(&self, volume: &VolumeState, size: u64) -> Result<(), Error> {
        self.shared().geometry.volume_info(size)?;
        let mut map = changeable(volume)?;
        if size < map.record.size {
            return Err(Error::Shrinks { name: map.record.name.clone(), size: map.record.size });
        }
        let booking = map.booking_as(map.record.kind, size);
        map.book(booking)?;
        map.record.size = size;
        map.touch();
        drop(map);
        self.shared().commit()?;
        // The size is whole blocks, which is all that this checks.
        let _ = volume.shape.grow(size);
        Ok(())
    }

    /// Makes a volume thin or thick. No data moves.
    pub fn set_provisioning(&self, name: &str, how: Provisioning) -> Result<(), Error> {
        let _manager = self.manage()?;
        let volume = self.catalog().get(name)?;
        let mut map = changeable(&volume)?;
        let booking = map.booking_as(how.kind(), map.record.size);
        map.book(booking)?;
        map.record.kind = how.kind();
        map.touch();
        drop(map);
        self.shared().commit().map(drop)
    }

    /// Gives a volume, in use or not, its own copy of each cluster that it shares, and ends its tie
    /// to its parent. If the pool fills up meanwhile, the copies that were made stay.
    pub fn inflate(&self, name: &str) -> Result<(), Error> {
        let _manager = self.manage()?;
        let volume = self.catalog().get(name)?;
        let (geometry, map) = (self.shared().geometry, changeable(&volume)?);
        let leaves: Vec<_> = map.leaves.keys().copied().collect();
        let owned: u64 = leaves.iter().map(|&number| map.owned_in(number)).sum();
        let room = self.shared().space().available() + map.booking.clusters;
        let lacking = map.allocated().saturating_sub(owned + room);
        drop(map);
        if lacking > 0 {
            return Err(Error::NoSpace(geometry.bytes(lacking)));
        }

        let volumes = [volume.clone()];
        for index in leaves.into_iter().flat_map(|number| number * LEAF..(number + 1) * LEAF) {
            loop {
                let outcome = volume.lock().start_copy(index);
                match outcome {
                    Ok(()) => break,
                    Err(Route::Wait) if self.shared().journal.is_crowded() => {
                        self.settle(&volumes, None).and_then(|()| self.shared().commit())?;
                    }
                    Err(Route::Full) => {
                        volume.lock().ring();
                        return Err(Error::NoSpace(self.cluster_size()));
                    }
                    Err(_) => self.settle(&volumes, None)?,
                }
            }
        }
        self.settle(&volumes, None)?;
        let mut map = volume.lock();
        map.record.parent = 0;
        map.touch();
        drop(map);
        self.commit_and_reclaim()
    }

    /// Renames a volume or snapshot, in use or not.
    pub fn rename(&self, name: &str, new_name: &str) -> Result<(), Error> {
        let _manager = self.manage()?;
        let mut catalog = self.catalog();
        let volume = catalog.get(name)?;
        catalog.check_name(new_name)?;
        let mut map = volume.usable()?;
        let index = catalog.remove(name, map.record.id);
        new_name.clone_into(&mut map.record.name);
        map.touch();
        drop(map);
        index.into_iter().for_each(|index| catalog.insert(index, Arc::clone(&volume)));
        drop(catalog);
        self.shared().commit().map(drop)
    }

    /// Deletes a volume or snapshot that has no channel open. No other is changed by that, whatever
    /// it shares with them.
    pub fn delete(&self, name: &str) -> Result<(), Error> {
        let _manager = self.manage()?;
        let mut catalog = self.catalog();
        let volume = catalog.get(name)?;
        let mut map = volume.lock();
        if map.is_in_use() {
            return Err(Error::InUse(name.to_owned()));
        }
        let (id, parent) = (map.record.id, map.record.parent);
        let (mut changes, booking) = (map.delete(), mem::take(&mut map.booking));
        drop(map);

        let (index, mut has_damage) = (catalog.remove(name, id).unwrap_or_default(), false);
        for (_, other) in catalog.all() {
            let mut other = other.lock();
            if let Condition::Damaged(_) = other.condition {
                has_damage = true;
            } else if other.record.parent == id {
                other.record.parent = parent;
                other.touch();
            }
        }
        catalog.has_damage = has_damage;
        if !has_damage {
            changes.retired.clusters.append(&mut catalog.quarantine);
        }
        catalog.deleted.push(Deleted { index, changes, booking });
        drop(catalog);
        self.commit_and_reclaim()
    }
}
