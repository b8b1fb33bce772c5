//! A handle on a running pool, which also knows the bdev that serves each volume.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use engine::topology::{Id, Problem};
use lvol::{Pool, Volume};
use parking_lot::{Mutex, MutexGuard};
use uuid::Uuid;

use super::pool_problem;

/// What a method or a job uses a pool through. It holds no instance, so the pool can begin to stop,
/// which ends the waits for its storage. The stop ends once all handles are dropped.
#[derive(Clone)]
pub(crate) struct PoolHandle {
    /// Declared first, so that the pool is let go of before the stop learns of it.
    pool: Pool,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// The bdev that has each volume. An entry counts while its `Weak` lives.
    served: Mutex<HashMap<Uuid, (Id, Weak<Volume>)>>,
    is_stopping: AtomicBool,
    import_turn: Mutex<()>,
}

impl PoolHandle {
    pub(super) fn new(pool: Pool) -> Self {
        Self { pool, shared: Arc::default() }
    }

    /// Gives a volume to one bdev, so that the rules on sharing a bdev hold for the volume.
    pub(crate) fn serve(&self, volume: Volume, bdev: &Id) -> Result<Arc<Volume>, Problem> {
        let (uuid, name, volume) = (volume.uuid(), volume.name(), Arc::new(volume));
        let mut served = self.shared.served.lock();
        if served.get(&uuid).is_some_and(|(_, holder)| holder.strong_count() > 0) {
            let cause = format!("another bdev already stands for volume {name:?}");
            return Err(Problem::new(cause, "use that one").under("volume"));
        }
        if served.len() == served.capacity() {
            served.retain(|_, (_, holder)| holder.strong_count() > 0);
            let live = served.len();
            served.reserve(live);
        }
        served.insert(uuid, (bdev.clone(), Arc::downgrade(&volume)));
        Ok(volume)
    }

    /// The running bdev that serves `volume`.
    pub(super) fn server_of(&self, volume: &Volume) -> Option<Id> {
        let (uuid, served) = (volume.uuid(), self.shared.served.lock());
        served.get(&uuid).filter(|(_, holder)| holder.strong_count() > 0).map(|(id, _)| id.clone())
    }

    /// Whether the pool has begun to stop, so that an error may be no more than that.
    pub(super) fn is_stopping(&self) -> bool {
        self.shared.is_stopping.load(SeqCst)
    }

    /// Imports write in turns, so that no two of their calls count on the same free space.
    pub(super) fn import_turn(&self) -> MutexGuard<'_, ()> {
        self.shared.import_turn.lock()
    }

    /// Flushes the pool, waits for the other handles, and closes it.
    pub(super) fn close(self) -> Result<(), Problem> {
        self.shared.is_stopping.store(true, SeqCst);
        let flushed = self.pool.flush_to_close().map_err(pool_problem);
        while Arc::strong_count(&self.shared) > 1 {
            thread::sleep(Duration::from_millis(1));
        }
        flushed
    }
}

impl Deref for PoolHandle {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.pool
    }
}
