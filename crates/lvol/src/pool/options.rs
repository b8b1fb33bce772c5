//! Making and opening a pool.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use bdev::Bdev;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{Owner, Pool};
use crate::commit_thread::CommitThread;
use crate::format::{Geometry, LEASE, SCRATCH, SLOTS, Superblock};
use crate::store::{Disk, Transfer};
use crate::{Contents, Error, probe};

/// Beyond its header, a pool needs this many clusters to hold any data.
const FEWEST_CLUSTERS: u32 = 15;

/// How to make or open a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    cluster_size: u64,
    pub(crate) journal_dir: Option<PathBuf>,
    pub(crate) discards_journal: bool,
    pub(crate) is_restored: bool,
    pub(crate) is_resumed: bool,
    pub(crate) label: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Open,
    Create,
    Overwrite,
}

impl Options {
    pub(super) fn new() -> Self {
        Self {
            cluster_size: 1 << 20,
            journal_dir: None,
            discards_journal: false,
            is_restored: false,
            is_resumed: false,
            label: "pool".to_owned(),
        }
    }

    /// The cluster size of a new pool: a power of two from 16 KiB to 64 MiB. 1 MiB by default.
    /// Volumes take space in subclusters, which have 4 KiB, or 1/256 of a cluster above 1 MiB.
    pub fn cluster_size(self, cluster_size: u64) -> Self {
        Self { cluster_size, ..self }
    }

    /// An existing folder on a local filesystem, in which the pool keeps a file of up to 2 MiB while
    /// it is open. If the process is killed, the next one that is given the same folder loses no
    /// completed write. Without it, being killed is like a power failure. While the folder is full,
    /// each first write waits for a commit instead.
    pub fn journal_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { journal_dir: Some(dir.into()), ..self }
    }

    /// Says that the base lacks writes which it had completed. The journal describes such writes,
    /// so it is not replayed, and the next flush of each volume fails.
    pub fn discard_journal(self, discards_journal: bool) -> Self {
        Self { discards_journal, ..self }
    }

    /// Says that the base is a copy which was put back on purpose. If the journal is discarded, the
    /// volumes then get another [cache epoch](Bdev::cache_epoch), and no flush of a new guest fails.
    pub fn restored(self, is_restored: bool) -> Self {
        Self { is_restored, ..self }
    }

    /// Says that the pool's guests are waiting for it, as in an upgrade. It then also opens if its
    /// [journal's folder](Self::journal_dir) cannot be used, and works as if that were full. A pool
    /// of version 1 stays that until [`Pool::end_upgrade`], or until a change needs version 2.
    pub fn resume(self, is_resumed: bool) -> Self {
        Self { is_resumed, ..self }
    }

    /// The pool's name in the log.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Opens the pool on `base`, and grows it to fill the base, which must have no other user.
    pub fn open(self, base: Arc<dyn Bdev>) -> Result<Pool, Error> {
        self.start(base, Start::Open)
    }

    /// Makes a pool on `base`, which must be [blank](Contents::Blank).
    pub fn create(self, base: Arc<dyn Bdev>) -> Result<Pool, Error> {
        self.start(base, Start::Create)
    }

    /// Makes a pool on `base`, and destroys whatever that holds.
    pub fn overwrite(self, base: Arc<dyn Bdev>) -> Result<Pool, Error> {
        self.start(base, Start::Overwrite)
    }

    fn start(self, base: Arc<dyn Bdev>, start: Start) -> Result<Pool, Error> {
        if base.info().read_only() {
            return Err(Error::ReadOnlyBase);
        }
        let (report, started) = mpsc::channel();
        let thread_base = base.clone();
        let keep = move || {
            let opened = Disk::open(&*thread_base).and_then(|mut disk| {
                if start != Start::Open {
                    self.format(&*thread_base, &mut disk, start == Start::Overwrite)?;
                }
                CommitThread::open(thread_base, disk, &self)
            });
            match opened {
                Ok(commit_thread) => {
                    let parts = (commit_thread.shared.clone(), commit_thread.catalog.clone());
                    drop(report.send(Ok((parts, commit_thread.store.superblock))));
                    commit_thread.run();
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let thread =
            thread::Builder::new().name("pool".into()).spawn(keep).map_err(Error::Start)?;
        let ((shared, catalog), superblock) = match started.recv() {
            Ok(Ok(started)) => started,
            Ok(Err(error)) => {
                // The thread holds the base, which the caller may want to open again at once.
                drop(thread.join());
                return Err(error);
            }
            Err(ended) => return Err(Error::Start(io::Error::other(ended))),
        };
        let (change_lock, commit_thread) = (Mutex::new(()), Some(thread));
        let uuid = Uuid::from_bytes(superblock.uuid);
        let cache_epoch = superblock.cache_epoch.get() ^ base.cache_epoch();
        Ok(Pool(Arc::new(Owner {
            shared,
            catalog,
            base,
            uuid,
            cache_epoch,
            change_lock,
            commit_thread,
        })))
    }

    fn format(&self, base: &dyn Bdev, disk: &mut Disk, is_forced: bool) -> Result<(), Error> {
        let geometry = Geometry::new(base.info().block_size(), self.cluster_size)?;
        let clusters = geometry.clusters_in(base.info());
        let fewest = geometry.first_cluster() + FEWEST_CLUSTERS;
        let contents = probe::contents(disk, base);
        let is_blank = matches!(contents, Ok(Contents::Blank));
        if !is_forced {
            match contents? {
                Contents::Blank => {}
                Contents::Pool(_) => return Err(Error::Occupied("a pool")),
                Contents::Other(what) => return Err(Error::Occupied(what)),
            }
        }
        if clusters < fewest {
            return Err(Error::BaseTooSmall(geometry.bytes(fewest)));
        }

        let mut superblock = Superblock::new(geometry, clusters);
        superblock.high_water = if is_blank { geometry.first_cluster() } else { clusters }.into();
        let page = &superblock.encode();
        // Old signatures go first. Then a power failure leaves no superblock, or a new one.
        let header = [0..LEASE.start, LEASE.end..SCRATCH.end].map(Transfer::zero);
        let steps =
            [&header[..], &[Transfer::Flush], &SLOTS.map(|at| Transfer::Write { at, page })];
        let outcome = steps.into_iter().try_for_each(|step| disk.run_all(step.iter().copied()));
        outcome.map_err(|cause| Error::Io { action: "write to", cause })
    }
}
