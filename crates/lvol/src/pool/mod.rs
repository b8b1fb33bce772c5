//! A pool, as its managers see it.

mod catalog;
mod options;
mod snapshots;
mod volumes;

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use bdev::{Bdev, BlockSize, IoError};
use uuid::Uuid;

pub(crate) use catalog::Catalog;
pub use options::Options;

use crate::format::Geometry;
use crate::shared::{Shared, lock};
use crate::volume::VolumeState;
use crate::{Error, Volume};

/// An open pool. Clones are the same pool. When the last of them, of its volumes and of their
/// channels is dropped, it flushes and closes, which blocks.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    catalog: Arc<Mutex<Catalog>>,
    base: Arc<dyn Bdev>,
    uuid: Uuid,
    /// Held from the start of a change until it is durable.
    manager: Mutex<()>,
    keeper: Option<JoinHandle<()>>,
}

/// How a pool's bytes are used, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The sum of the next four.
    pub size: u64,
    /// Clusters that hold data.
    pub used: u64,
    /// What is kept for thick volumes.
    pub reserved: u64,
    /// Metadata, and what is kept for it.
    pub metadata: u64,
    /// What thin volumes can still take.
    pub free: u64,
    /// Whether it has reached the [warning level](Pool::set_warning_level).
    pub is_low: bool,
    /// Why it can no longer store changes, if so. Flushes and new clusters then fail.
    pub failure: Option<IoError>,
}

impl Usage {
    pub(crate) fn of(shared: &Shared) -> Self {
        let space = shared.space();
        let (total, used, free) = (u64::from(space.total()), space.data(), space.available());
        let reserved = space.promised().min(total - used - free);
        let clusters = [total, used, reserved, total - used - reserved - free, free];
        let [size, used, reserved, metadata, free] = clusters.map(|it| shared.geometry.bytes(it));
        let failure = shared.health().err();
        let usage = Self { size, used, reserved, metadata, free, is_low: false, failure };
        Self { is_low: usage.percent() >= shared.warning_level.load(Ordering::Relaxed), ..usage }
    }

    /// How much of the pool is not free, rounded down.
    pub fn percent(&self) -> u8 {
        let percent = u128::from(self.size - self.free) * 100 / u128::from(self.size.max(1));
        u8::try_from(percent).unwrap_or(u8::MAX)
    }
}

impl Pool {
    /// The way to make or open one.
    pub fn options() -> Options {
        Options::new()
    }

    /// Fails unless a pool can have clusters of this size.
    #[doc(hidden)]
    pub fn check_cluster_size(size: u64) -> Result<(), Error> {
        Geometry::new(BlockSize::B512, size).map(drop)
    }

    /// Its identity.
    pub fn uuid(&self) -> Uuid {
        self.0.uuid
    }

    /// The unit of allocation, in bytes.
    pub fn cluster_size(&self) -> u64 {
        self.shared().geometry.cluster_size().into()
    }

    /// How its space is used. This waits for no I/O.
    pub fn usage(&self) -> Usage {
        Usage::of(self.shared())
    }

    /// Sets how full it gets before it warns, in percent. That is 80 on opening.
    pub fn set_warning_level(&self, percent: u8) {
        self.shared().warning_level.store(percent, Ordering::Relaxed);
        self.shared().keeper.ring();
    }

    /// Sets whether clusters that become free are discarded from the base, as they are on opening.
    pub fn set_passes_discards(&self, passes: bool) {
        self.shared().passes_discards.store(passes, Ordering::Relaxed);
    }

    /// The volume or snapshot of that name, damaged or not.
    pub fn volume(&self, name: &str) -> Result<Volume, Error> {
        self.catalog().get(name).map(|state| self.handle(state))
    }

    /// All volumes and snapshots, in the order of their names.
    pub fn volumes(&self) -> Vec<Volume> {
        self.catalog().by_name().map(|state| self.handle(state.clone())).collect()
    }

    /// Whether a damaged volume has lost its record, and is listed under a made-up name. A volume
    /// that seems to be missing may then be that one.
    #[doc(hidden)]
    pub fn has_nameless_volumes(&self) -> bool {
        self.catalog().all().any(|(_, volume)| volume.lock().record.uuid.is_nil())
    }

    /// Takes up what its base has grown by. Writes that were held go on.
    pub fn refresh(&self) -> Result<(), Error> {
        let (shared, clusters) =
            (self.shared(), self.shared().geometry.clusters_in(self.base().info()));
        if clusters > shared.space().total() {
            let _manager = self.manage()?;
            shared.space().grow(clusters);
            shared.commit()?;
        }
        Ok(())
    }

    /// Makes every completed change of every volume durable.
    pub fn flush(&self) -> Result<(), Error> {
        let _manager = self.manage()?;
        let dirty = self.catalog().dirty(self.shared());
        let dirty: Vec<_> = dirty.into_iter().map(|(_, volume)| volume).collect();
        self.settle(&dirty, None)?;
        self.shared().commit().map(drop)
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    pub(crate) fn base(&self) -> &dyn Bdev {
        &*self.0.base
    }

    pub(crate) fn name_of(&self, id: u64) -> Option<String> {
        self.catalog().name_of(id).cloned()
    }

    fn catalog(&self) -> MutexGuard<'_, Catalog> {
        lock(&self.0.catalog)
    }

    fn handle(&self, state: Arc<VolumeState>) -> Volume {
        Volume { state, pool: self.clone() }
    }

    fn manage(&self) -> Result<MutexGuard<'_, ()>, Error> {
        let manager = lock(&self.0.manager);
        self.shared().health().map(|()| manager).map_err(Error::Failed)
    }

    /// Waits until the fills that these volumes have are complete.
    fn settle(&self, volumes: &[Arc<VolumeState>], limit: Option<Duration>) -> Result<(), Error> {
        let marks: Vec<_> = volumes.iter().map(|volume| volume.lock().ask_settle()).collect();
        self.shared().keeper.ring();
        volumes.iter().zip(marks).try_for_each(|(volume, mark)| {
            let failed = |cause| Error::Io { action: "fill a cluster on", cause };
            let outcome = || volume.lock().settled(mark).map(|outcome| outcome.map_err(failed));
            self.shared().wait_for(limit, outcome)
        })
    }

    /// Commits, and gives the space that this frees a moment to show.
    fn commit_and_reclaim(&self) -> Result<(), Error> {
        let (shared, number) = (self.shared(), self.shared().commit()?);
        let is_done = || shared.reclaimed.load(Ordering::Acquire) >= number;
        // The change is made, however long a slow request keeps its clusters.
        let _ = shared.wait_for(Some(Duration::from_secs(2)), || is_done().then_some(Ok(())));
        self.catalog().recount();
        Ok(())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Release);
        self.shared.keeper.ring();
        drop(self.keeper.take().map(JoinHandle::join));
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("uuid", &self.uuid()).finish_non_exhaustive()
    }
}
