//! The public API of an open pool.

mod catalog;
mod inflate;
mod options;
mod snapshots;
mod usage;
mod volumes;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use bdev::{Bdev, BlockSize, IoError};
use parking_lot::{Mutex, MutexGuard};
use uuid::Uuid;

pub(crate) use catalog::{Catalog, Deleted};
pub use inflate::Inflation;
pub use options::Options;
pub use usage::Usage;

use crate::backing::{back_promises, measure};
use crate::format::Geometry;
use crate::shared::Shared;
use crate::volume::VolumeState;
use crate::{Error, Volume};

/// An open pool. Clones are the same pool. The pool flushes and closes, which blocks, when its last
/// clone, volume and channel are dropped.
#[derive(Clone)]
pub struct Pool(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    catalog: Arc<Mutex<Catalog>>,
    base: Arc<dyn Bdev>,
    uuid: Uuid,
    cache_epoch: u64,
    /// Held from the start of a change until it is durable.
    change_lock: Mutex<()>,
    commit_thread: Option<JoinHandle<()>>,
}

/// Converts the error of a change that cannot be undone, and so stays although its commit failed.
fn deferred(error: Error) -> Error {
    if let Error::Failed(cause) = error { Error::Deferred(cause) } else { error }
}

impl Pool {
    /// The options with which a pool is made or opened.
    pub fn options() -> Options {
        Options::new()
    }

    /// Fails unless a pool can have clusters of this size.
    #[doc(hidden)]
    pub fn check_cluster_size(size: u64) -> Result<(), Error> {
        Geometry::new(BlockSize::B512, size).map(drop)
    }

    /// The pool's UUID.
    pub fn uuid(&self) -> Uuid {
        self.0.uuid
    }

    /// The size of a cluster, in bytes.
    pub fn cluster_size(&self) -> u64 {
        self.shared().geometry.cluster_size().into()
    }

    /// The unit in which thin volumes take space, in bytes.
    pub fn subcluster_size(&self) -> u64 {
        self.shared().geometry.subcluster_size().into()
    }

    /// Converts a pool of version 1 soon, if it was [resumed](Options::resume) in an upgrade that
    /// can no longer fail.
    pub fn end_upgrade(&self) {
        if self.shared().health.awaits_upgrade() {
            self.shared().health.allow_conversion();
            self.shared().commit_thread.notify();
        }
    }

    /// How the pool's space is used. This waits for no I/O.
    pub fn usage(&self) -> Usage {
        Usage::of(self.shared())
    }

    /// Like [`usage`](Self::usage), but asks the base for its free space now, where `usage` may be
    /// a second old. This may block.
    pub fn measure(&self) -> Usage {
        measure(self.base(), self.shared());
        self.usage()
    }

    /// Sets how full the pool gets before it warns, in percent. The default is 80.
    pub fn set_warning_level(&self, percent: u8) {
        self.shared().warning_level.store(percent, Ordering::Relaxed);
        self.shared().commit_thread.notify();
    }

    /// Sets whether clusters that become free are discarded from the base, as they are on opening.
    pub fn set_passes_discards(&self, passes: bool) {
        self.shared().passes_discards.store(passes, Ordering::Relaxed);
    }

    /// The volume or snapshot of that name, damaged or not.
    pub fn volume(&self, name: &str) -> Result<Volume, Error> {
        self.catalog().get(name).map(|state| self.handle(state))
    }

    /// The volume or snapshot with this UUID, whatever its name is now.
    pub fn volume_by_uuid(&self, uuid: Uuid) -> Option<Volume> {
        self.catalog().by_uuid(uuid).map(|state| self.handle(state))
    }

    /// All volumes and snapshots, in the order of their names.
    pub fn volumes(&self) -> Vec<Volume> {
        self.catalog().by_name().map(|state| self.handle(state.clone())).collect()
    }

    /// The names of the volumes and snapshots that begin with `prefix`.
    pub fn names_starting_with(&self, prefix: &str) -> Vec<String> {
        let catalog = self.catalog();
        catalog.names_from(prefix).take_while(|name| name.starts_with(prefix)).cloned().collect()
    }

    /// Whether a damaged volume has lost its record, and is listed under a made-up name. A volume
    /// that seems to be missing may then be that one.
    #[doc(hidden)]
    pub fn has_nameless_volumes(&self) -> bool {
        let catalog = self.catalog();
        catalog.has_damage && catalog.all().any(|(_, volume)| volume.lock().record.uuid.is_nil())
    }

    /// Grows the pool to fill its base. Writes that were held go on.
    pub fn refresh(&self) -> Result<(), Error> {
        let (shared, clusters) =
            (self.shared(), self.shared().geometry.clusters_in(self.base().info()));
        if clusters > shared.space().total() {
            let _change = self.0.change_lock.lock();
            shared.space().grow(clusters);
            // A pool that is opened fills its base, so no crash undoes this.
            drop(shared.commit_or_flush());
            measure(self.base(), shared);
        }
        Ok(())
    }

    /// Makes every completed change of every volume durable.
    pub fn flush(&self) -> Result<(), Error> {
        let _change = self.lock_for_change()?;
        let losses = self.shared().health.losses();
        let all =
            Vec::from_iter(self.catalog().all().map(|(_, it)| (it.clone(), it.lock().mark())));
        // A pool of version 1 that closes leaves the changes in the journal that it found them in.
        let shared = self.shared();
        if !shared.dirty.lock().is_empty() && !shared.is_draining.load(Ordering::Acquire) {
            shared.health.allow_conversion();
        }
        shared.commit_or_flush()?;
        self.check_losses(losses)?;
        all.into_iter().for_each(|(volume, mark)| volume.lock().flushed(mark));
        Ok(())
    }

    /// Flushes for the last time, and from now on does not wait for a base that is away. If the
    /// base is away or full, this still succeeds as long as the journal keeps what is not stored.
    pub fn flush_to_close(&self) -> Result<(), Error> {
        let shared = self.shared();
        shared.is_draining.store(true, Ordering::Release);
        shared.commit_thread.notify();
        match self.flush() {
            Err(error)
                if error.is_transient()
                    && (shared.journal.is_working() || shared.journal.is_missing()) =>
            {
                let label = &shared.label;
                tracing::warn!("{label}: its last changes are left in its journal: {error}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    pub(crate) fn cache_epoch(&self) -> u64 {
        self.0.cache_epoch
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
        self.0.catalog.lock()
    }

    fn handle(&self, state: Arc<VolumeState>) -> Volume {
        Volume { state, pool: self.clone() }
    }

    fn lock_for_change(&self) -> Result<MutexGuard<'_, ()>, Error> {
        let change_lock = self.0.change_lock.lock();
        self.check_base().map(|()| change_lock)
    }

    /// Fails if a commit is bound to fail, so that nothing is changed in vain.
    pub fn check_base(&self) -> Result<(), Error> {
        if !self.base().is_reachable() {
            return Err(Error::Failed(IoError::Unavailable));
        }
        self.shared().health.failure().map_or(Ok(()), |_| self.shared().commit_or_flush().map(drop))
    }

    /// Fails if a flush has failed since `losses` was read.
    fn check_losses(&self, losses: u64) -> Result<(), Error> {
        let is_sound = self.shared().health.losses() == losses;
        is_sound.then_some(()).ok_or(Error::Io { action: "flush", cause: IoError::WritesLost })
    }

    /// Makes a change durable, or else takes it back. If it `promises_more` to thick volumes, the
    /// base has to allocate that first.
    fn store_or_undo(&self, promises_more: bool, undo: impl FnOnce()) -> Result<(), Error> {
        let shared = self.shared();
        let backed = if promises_more { back_promises(self.base(), shared) } else { Ok(()) };
        if let Err(error) = backed.and_then(|()| shared.commit()) {
            undo();
            match error {
                // The commit thread tries again by itself.
                Error::Failed(_) => {}
                _ => drop(self.commit_and_reclaim()),
            }
            return Err(error);
        }
        measure(self.base(), shared);
        Ok(())
    }

    /// Commits, and waits a moment for the space that the commit frees.
    fn commit_and_reclaim(&self) -> Result<(), Error> {
        let (shared, number) = (self.shared(), self.shared().commit().map_err(deferred)?);
        let is_done = || shared.reclaimed.load(Ordering::Acquire) >= number;
        // The change is made, however long a slow request keeps its clusters.
        let _ = shared.wait_for(Some(Duration::from_secs(2)), || is_done().then_some(Ok(())));
        if shared.space().promised() > 0 {
            self.catalog().recount();
        }
        Ok(())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.is_draining.store(true, Ordering::Release);
        self.shared.is_closing.store(true, Ordering::Release);
        self.shared.commit_thread.notify();
        drop(self.commit_thread.take().map(JoinHandle::join));
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("uuid", &self.uuid()).finish_non_exhaustive()
    }
}
