//! A pool's volumes by name. Whatever changes under one hold of its lock is in one commit.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;
use uuid::Uuid;

use crate::Error;
use crate::format::{Kind, MAX_VOLUMES, Record, is_valid_name};
use crate::map::{Changes, Condition, Retired};
use crate::space::Reservation;
use crate::volume::VolumeState;

/// A deleted volume, which the next commit is to drop.
pub(crate) struct Deleted {
    pub(crate) index: u32,
    pub(crate) family: u32,
    pub(crate) changes: Changes,
    pub(crate) reservation: Reservation,
}

pub(crate) struct Catalog {
    /// The volumes, by their page in the directory.
    volumes: BTreeMap<u32, Arc<VolumeState>>,
    indexes: BTreeMap<String, u32>,
    names: HashMap<u64, String>,
    uuids: HashMap<Uuid, u32>,
    pub(crate) next_id: u64,
    pub(crate) deleted: Vec<Deleted>,
    pub(crate) has_damage: bool,
    /// References that stand in for those of damaged volumes, until no damaged volume is left.
    pub(crate) quarantine: Retired,
}

impl Catalog {
    pub(crate) fn new(next_id: u64) -> Self {
        Self {
            volumes: BTreeMap::new(),
            indexes: BTreeMap::new(),
            names: HashMap::new(),
            uuids: HashMap::new(),
            next_id,
            deleted: Vec::new(),
            has_damage: false,
            quarantine: Retired::default(),
        }
    }

    pub(crate) fn insert(&mut self, index: u32, volume: Arc<VolumeState>) {
        let map = volume.lock();
        self.indexes.insert(map.record.name.clone(), index);
        self.uuids.insert(map.record.uuid, index);
        self.names.insert(map.record.id, map.record.name.clone());
        drop(map);
        self.volumes.insert(index, volume);
    }

    /// Adds a volume for which [`admit`](Self::admit) has found room.
    pub(super) fn add(&mut self, volume: Arc<VolumeState>) {
        let end = self.volumes.last_key_value().map_or(0, |(last, _)| last + 1);
        let has_gap = self.volumes.len() < end as usize;
        let gap =
            has_gap.then(|| (0..).zip(self.volumes.keys()).find(|(index, used)| index != *used));
        self.insert(gap.flatten().map_or(end, |(index, _)| index), volume);
    }

    /// Removes a volume from the lists, and returns its page in the directory.
    fn remove(&mut self, name: &str, id: u64, uuid: Uuid) -> Option<u32> {
        self.uuids.remove(&uuid);
        self.names.remove(&id);
        self.indexes.remove(name).inspect(|index| drop(self.volumes.remove(index)))
    }

    /// Has the next commit drop a volume that has no channel open.
    pub(crate) fn delete(&mut self, name: &str) -> Result<(), Error> {
        let volume = self.get(name)?;
        let mut map = volume.lock();
        if map.is_in_use() {
            return Err(Error::InUse(name.to_owned()));
        }
        let Record { id, uuid, parent, kind, family, .. } = map.record;
        let (mut changes, reservation) = (map.delete(), mem::take(&mut map.reservation));
        drop(map);

        let (index, mut has_damage) = (self.remove(name, id, uuid).unwrap_or_default(), false);
        // Only a snapshot can be a parent.
        let affects_others = kind == Kind::Snapshot || self.has_damage;
        for (_, other) in self.all().take_while(|_| affects_others) {
            let mut other = other.lock();
            if let Condition::Damaged(_) = other.condition {
                has_damage = true;
            } else if other.record.parent == id {
                other.record.parent = parent;
                other.touch();
            }
        }
        self.has_damage = has_damage;
        if !has_damage {
            changes.retired.append(&mut self.quarantine);
        }
        self.deleted.push(Deleted { index, family, changes, reservation });
        Ok(())
    }

    pub(super) fn rename(&mut self, name: &str, new_name: &str) -> Result<(), Error> {
        let volume = self.get(name)?;
        self.check_name(new_name)?;
        let mut map = volume.usable()?;
        let index = self.remove(name, map.record.id, map.record.uuid);
        new_name.clone_into(&mut map.record.name);
        map.touch();
        drop(map);
        index.into_iter().for_each(|index| self.insert(index, Arc::clone(&volume)));
        Ok(())
    }

    pub(super) fn check_name(&self, name: &str) -> Result<(), Error> {
        if !is_valid_name(name) {
            Err(Error::BadName)
        } else if self.indexes.contains_key(name) {
            Err(Error::NameTaken(name.to_owned()))
        } else {
            Ok(())
        }
    }

    /// Checks that volumes with these names can be added.
    pub(super) fn admit(&self, names: &[&str]) -> Result<(), Error> {
        if self.volumes.len() + names.len() > MAX_VOLUMES as usize {
            return Err(Error::TooManyVolumes(self.volumes.len()));
        }
        let mut sorted = names.to_vec();
        sorted.sort_unstable();
        if let Some(twice) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::NameTaken(twice[0].to_owned()));
        }
        names.iter().try_for_each(|name| self.check_name(name))
    }

    pub(super) fn get(&self, name: &str) -> Result<Arc<VolumeState>, Error> {
        let volume = self.indexes.get(name).and_then(|index| self.volumes.get(index));
        volume.cloned().ok_or_else(|| Error::NoSuchVolume(name.chars().take(256).collect()))
    }

    pub(super) fn by_uuid(&self, uuid: Uuid) -> Option<Arc<VolumeState>> {
        self.volumes.get(self.uuids.get(&uuid)?).cloned()
    }

    pub(super) fn name_of(&self, id: u64) -> Option<&String> {
        self.names.get(&id)
    }

    pub(super) fn names_from(&self, first: &str) -> impl Iterator<Item = &String> {
        self.indexes.range(first.to_owned()..).map(|(name, _)| name)
    }

    pub(super) fn by_name(&self) -> impl Iterator<Item = &Arc<VolumeState>> {
        self.indexes.values().filter_map(|index| self.volumes.get(index))
    }

    /// Updates the reservations of thick volumes, some of whose clusters may no longer be shared.
    pub(crate) fn recount(&self) {
        let maps = self.volumes.values().map(|volume| volume.lock());
        maps.filter(|map| map.record.kind == Kind::Thick)
            .for_each(|mut map| map.update_reservation());
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (u32, &Arc<VolumeState>)> {
        self.volumes.iter().map(|(&index, volume)| (index, volume))
    }

    /// The volumes whose ids are in a list, each with its page in the directory.
    pub(crate) fn listed(&self, ids: &Mutex<BTreeSet<u64>>) -> Vec<(u32, Arc<VolumeState>)> {
        let find = |id| {
            let index = self.indexes.get(self.names.get(id)?)?;
            Some((*index, self.volumes.get(index)?.clone()))
        };
        ids.lock().iter().filter_map(find).collect()
    }
}
