//! Snapshots, clones and reverting. Each copies a list of leaves, and no data.

use std::sync::Arc;
use std::time::Duration;

use super::Pool;
use super::volumes::{changeable, new_record};
use crate::format::{Kind, Record, random_id};
use crate::map::{Map, Mappings};
use crate::space::Reservation;
use crate::volume::VolumeState;
use crate::{Error, Provisioning, Volume};

/// How long writes are held up for a snapshot before the snapshot fails.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);

/// Volumes whose changes wait until this is dropped.
struct Frozen<'a>(&'a [Arc<VolumeState>]);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|volume| volume.lock().thaw());
    }
}

impl Pool {
    /// Takes snapshots, each given as a volume's name and the snapshot's. All are of one instant,
    /// with every write that had completed by then, and all or none survive a crash. Writes pause
    /// until those in flight have ended, and reads go on.
    pub fn snapshot(&self, pairs: &[(&str, &str)]) -> Result<(), Error> {
        let _change = self.lock_for_change()?;
        let (catalog, shared) = (self.catalog(), self.shared());
        let names: Vec<_> = pairs.iter().map(|&(_, name)| name).collect();
        catalog.admit(&names)?;
        let volumes: Result<Vec<_>, _> = pairs.iter().map(|(name, _)| catalog.get(name)).collect();
        drop(catalog);
        let volumes = volumes?;
        let ids: Result<Vec<_>, _> =
            volumes.iter().map(|it| Ok(changeable(it)?.record.id)).collect();
        let ids: Vec<u64> = ids?;

        let losses = shared.health.losses();
        volumes.iter().for_each(|volume| volume.lock().freeze());
        let frozen = Frozen(&volumes);
        let epoch = shared.epochs.advance();
        let has_drained = || shared.epochs.has_passed(epoch, |id| ids.contains(&id));
        shared.wait_for(Some(FREEZE_TIMEOUT), || has_drained().then_some(Ok(())))?;
        self.take_snapshots(&volumes, &names)?;
        drop(frozen);
        let undo = || names.iter().for_each(|name| drop(self.catalog().delete(name)));
        let has_thick = volumes.iter().any(|volume| volume.lock().record.kind == Kind::Thick);
        self.store_or_undo(has_thick, undo)?;
        self.check_losses(losses).inspect_err(|_| undo())
    }

    fn take_snapshots(&self, volumes: &[Arc<VolumeState>], names: &[&str]) -> Result<(), Error> {
        let (mut catalog, shared) = (self.catalog(), self.shared());
        // All is reserved at once, and then handed to the volumes and their snapshots.
        let (mut needed, mut held) = (Reservation::default(), Reservation::default());
        for map in volumes.iter().map(|volume| volume.lock()) {
            needed.pages += map.reservation_as(Kind::Snapshot, 0).pages;
            if map.record.kind == Kind::Thick {
                needed.clusters += u64::from(map.clusters()) - map.reservation.clusters;
            }
        }
        shared.reserve(&mut held, needed)?;

        let taken = volumes.iter().zip(names).try_for_each(|(volume, name)| {
            let mut map = volume.lock();
            let record = Record {
                family: map.record.family,
                parent: map.record.parent,
                source: map.record.id,
                content: map.record.content,
                has_fine_granule: map.record.has_fine_granule,
                ..new_record(&mut catalog, name, Kind::Snapshot, map.record.size)
            };
            let mut snapshot = Map::new(shared, record, Mappings::default());
            map.cancel_copies();
            map.give_up_homes();
            snapshot.replace_mappings(map.mappings());
            snapshot.update_reservation();
            snapshot.is_tentative = true;
            map.seal();
            map.record.parent = snapshot.record.id;
            map.update_reservation();
            map.touch();
            drop(map);
            VolumeState::new(snapshot, shared.geometry).map(|snapshot| catalog.add(snapshot))
        });
        shared.space().update_reservation(&mut held, Reservation::default());
        taken
    }

    /// Makes a volume that starts with the size and the data of a snapshot.
    pub fn create_clone(
        &self,
        snapshot: &str,
        name: &str,
        how: Provisioning,
    ) -> Result<Volume, Error> {
        let _change = self.lock_for_change()?;
        let (origin, mappings) = self.contents_of(snapshot)?;
        let record = new_record(&mut self.catalog(), name, how.kind(), origin.size);
        let Record { family, id: parent, content, .. } = origin;
        self.add(Record { family, parent, content, ..record }, mappings)
    }

    /// Gives a volume that has no channel open the data of a snapshot, its own or a relative's.
    /// It does not shrink, and all snapshots stay.
    pub fn revert(&self, name: &str, snapshot: &str) -> Result<(), Error> {
        let _change = self.lock_for_change()?;
        let volumes = [self.catalog().get(name)?];
        let (origin, mappings) = self.contents_of(snapshot)?;
        let mut map = changeable(&volumes[0])?;
        if map.record.family != origin.family {
            return Err(Error::Unrelated { volume: name.to_owned(), snapshot: origin.name });
        } else if map.is_in_use() {
            return Err(Error::InUse(name.to_owned()));
        }
        // A channel that opens from here on must not write before this is durable.
        map.freeze();
        let is_smaller = map.record.size < origin.size;
        drop(map);
        let _frozen = Frozen(&volumes);
        if is_smaller {
            self.grow(&volumes[0], origin.size)?;
        }

        let mut map = changeable(&volumes[0])?;
        if map.is_in_use() {
            return Err(Error::InUse(name.to_owned()));
        }
        let reservation = Reservation { pages: map.pages_with(&mappings), ..map.reservation };
        map.reserve(reservation)?;
        map.replace_mappings(mappings);
        (map.record.parent, map.record.incarnation) = (origin.id, random_id());
        map.set_content(origin.content);
        map.awaits_commit = true;
        // A thick volume's new promise is met by the clusters that it has just given up.
        map.update_reservation();
        drop(map);
        self.commit_and_reclaim()?;
        // The writes that the volume may have lost are gone now in any case.
        volumes[0].lock().forget_loss();
        Ok(())
    }

    fn contents_of(&self, snapshot: &str) -> Result<(Record, Mappings), Error> {
        let volume = self.catalog().get(snapshot)?;
        let map = volume.usable()?;
        match map.record.kind {
            Kind::Snapshot => Ok((map.record.clone(), map.mappings())),
            _ => Err(Error::NotSnapshot(snapshot.to_owned())),
        }
    }
}
