//! The disks that an export offers, which are looked up anew for each client.

use std::sync::Arc;

use bdev::Bdev;
use lvol::{Pool, Volume};
use nbd::{Changes, Export, Exports};

/// The snapshots of a pool, or only the ones that were taken of one volume.
pub(super) struct Snapshots {
    pub(super) pool: Pool,
    pub(super) of: Option<String>,
}

impl Snapshots {
    /// The name of `volume`, if it is one of these snapshots.
    fn admit(&self, volume: &Volume) -> Option<String> {
        let it = volume.info().read_only().then(|| volume.describe())?;
        (it.damage.is_none() && (self.of.is_none() || self.of == it.source)).then_some(it.name)
    }

    fn get(&self, name: &str) -> Option<Volume> {
        self.pool.volume(name).ok().filter(|volume| self.admit(volume).is_some())
    }

    fn relatives(&self, volume: &Volume) -> Vec<String> {
        let (own, all) = (volume.describe().name, self.pool.volumes());
        let related = all.iter().filter(|other| other.is_related_to(volume));
        related.filter_map(|other| self.admit(other)).filter(|name| *name != own).collect()
    }

    fn changes_of(&self, volume: Volume, snapshot: &str) -> Option<Changes> {
        let older = self.get(snapshot).filter(|older| older.is_related_to(&volume))?;
        Some(Changes::new(older.disk_id(), move |offset| volume.changed_since(&older, offset)))
    }
}

impl Exports for Snapshots {
    fn names(&self) -> Vec<String> {
        self.pool.volumes().iter().filter_map(|volume| self.admit(volume)).collect()
    }

    fn find(&self, name: &str) -> Option<Export> {
        self.get(name).map(|snapshot| Export::new(Arc::new(snapshot)))
    }

    fn snapshots(&self, name: &str) -> Vec<String> {
        self.get(name).map(|snapshot| self.relatives(&snapshot)).unwrap_or_default()
    }

    fn changes(&self, name: &str, snapshot: &str) -> Option<Changes> {
        self.changes_of(self.get(name)?, snapshot)
    }
}

/// One bdev, under its own name and as the default.
pub(super) struct Single {
    pub(super) name: String,
    pub(super) export: Export,
    /// If the bdev is a volume, that volume and its pool's snapshots.
    pub(super) volume: Option<(Volume, Snapshots)>,
}

impl Exports for Single {
    fn names(&self) -> Vec<String> {
        vec![self.name.clone()]
    }

    fn find(&self, name: &str) -> Option<Export> {
        (name.is_empty() || name == self.name).then(|| self.export.clone())
    }

    fn snapshots(&self, _: &str) -> Vec<String> {
        self.volume.as_ref().map(|(volume, all)| all.relatives(volume)).unwrap_or_default()
    }

    fn changes(&self, _: &str, snapshot: &str) -> Option<Changes> {
        self.volume.as_ref().and_then(|(volume, all)| all.changes_of(volume.clone(), snapshot))
    }
}
